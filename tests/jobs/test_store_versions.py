"""The store is a format that users keep: an old one opens whole, and an upgrade is all or nothing."""

import json
import subprocess
import sys

from mcpsh.calls.elicitation import Answer
from mcpsh.calls.failures import Failure, Success
from mcpsh.jobs.database import MIGRATIONS
from mcpsh.jobs.record import Job, JobResult
from tests.support.chaos import SCRIPT, Backdoor, Tasks
from tests.support.commands import mcpsh
from tests.support.needs import ROOT

ADD_A_COLUMN = "ALTER TABLE mcpsh_jobs ADD COLUMN added TEXT"


def next_release(step, *words):
    """Run a mcpsh that has one more step."""
    code = f"import mcpsh.cli, mcpsh.jobs.database as d; d.MIGRATIONS.append({step!r}); mcpsh.cli.main()"
    return subprocess.run([sys.executable, "-c", code, *words], capture_output=True, text=True, timeout=100)


def test_a_store_of_version_1_opens_whole(write, tmp_path):
    script, store = write(SCRIPT), Backdoor(tmp_path / "store")
    store.place.mkdir()
    with store.connected() as connection:
        dump = (ROOT / "tests/fixtures/store-v1.sql").read_text()
        connection.executescript(dump.replace("/srv/tools.sh", str(script)) + "PRAGMA journal_mode = WAL;")
    listed = [line.split("\t") for line in mcpsh("jobs", script, *store.flags).stdout.splitlines()]
    assert [(tool, status) for _, tool, _, status in listed] == [
        ("run", "lost; its outcome is unknown"),
        ("run", "cancelled"),
        ("run", "failed: resource_not_found"),
        ("run", "succeeded"),
    ]
    lost, cancelled, failed, succeeded = (line[0] for line in listed)
    with Tasks(script, *store.flags, "--audience", "model") as server:
        assert server.outcome(server.begin("echo new")).text == "new"
        assert server.outcome(succeeded).text == "built\né ok"
        assert server.outcome(failed).texts[0] == "No such branch."
        assert server.task(cancelled)["status"] == "cancelled"
        assert "outcome is unknown" in server.task(lost)["error"]["message"]
        assert "begun" in server.call("mcpsh_read", id=lost).text


def test_an_upgrade_is_all_or_nothing_and_keeps_the_jobs(write, store):
    script = write(SCRIPT)
    with Tasks(script, *store.flags) as server, store.worked_by(script):
        id = server.begin("echo kept")
        server.outcome(id)
    show, before = ["jobs", script, id, *store.flags], store.sql("SELECT * FROM mcpsh_jobs")

    failed = next_release([ADD_A_COLUMN, "DELETE FROM mcpsh_texts", "SELECT * FROM no_such_table"], *show)
    assert failed.returncode == 2 and "no_such_table" in failed.stderr and "Traceback" not in failed.stderr
    assert store.sql("SELECT * FROM mcpsh_jobs") == before
    assert mcpsh(*show).stdout == "kept\n"

    for _ in range(2):  # the step would fail if it ran again
        assert next_release([ADD_A_COLUMN], *show).stdout == "kept\n"
    assert store.sql("SELECT * FROM mcpsh_jobs") == [(*before[0], None)]
    assert f"version {len(MIGRATIONS) + 1}" in mcpsh(*show, status=2).stderr


def test_the_names_of_stored_fields_stay():
    """If this fails, add a step to MIGRATIONS. Only a result may gain a field without one, if it has a default."""
    assert set(Job._fields) == set(
        """id script caller tool version slot concurrency is_idempotent ttl state created updated turn holder tries
        is_cancelling progress questions responses output_size outcome""".split()
    )
    assert set(Answer._fields) == set("key helper words value accepted".split())
    assert set(Success._fields) >= set("text items structured base64 paged".split())
    assert set(Failure._fields) >= set(
        """code messages detail hint retry_after failure_class unsafe_to_repeat is_plain expected data
        missing_capabilities paged""".split()
    )


def test_a_result_from_a_newer_replica_can_be_read():
    stored = json.loads(json.dumps(JobResult(Success("done", [])).to_json()))
    stored["success"]["added_later"] = 1
    assert JobResult.from_json(stored).verdict.text == "done"
