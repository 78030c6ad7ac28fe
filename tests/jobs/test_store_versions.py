"""The store is a format that users keep: an old one opens whole, and an upgrade is all or nothing."""

import json
import subprocess
import sys
from contextlib import ExitStack

import pytest

from mcpsh.calls.elicitation import Answer
from mcpsh.calls.failures import Failure, Success
from mcpsh.jobs.database import MIGRATIONS
from mcpsh.jobs.record import Job, JobResult
from tests.support.chaos import SCRIPT, Tasks, until_exists
from tests.support.commands import mcpsh
from tests.support.releases import RELEASE_0_2_0, install_release
from tests.support.servers import eventually, is_alive, of_each

ADD_A_COLUMN = "ALTER TABLE mcpsh_jobs ADD COLUMN added TEXT"


def next_release(step, *words):
    """Run a mcpsh that has one more step."""
    code = f"import mcpsh.cli, mcpsh.jobs.database as d; d.MIGRATIONS.append({step!r}); mcpsh.cli.main()"
    return subprocess.run([sys.executable, "-c", code, *words], capture_output=True, text=True, timeout=100)


@pytest.fixture(scope="module")
def released(tmp_path_factory):
    return install_release(RELEASE_0_2_0, tmp_path_factory.mktemp("release"))


def test_a_store_of_0_2_0_opens_whole_while_that_release_runs_a_job(released, write, store, tmp_path):
    script = write(SCRIPT.replace("# @background\ntool_run", "# @background\n# @concurrency 1\ntool_run"))
    with Tasks(script, *store.flags, "--audience", "model", program=released) as old, ExitStack() as old_worker:
        old_worker.enter_context(store.worked_by(script, program=released))
        succeeded, failed = (
            old.begin("echo built; echo é ok"),
            old.begin("mcp_fail resource_not_found 'No such branch.'"),
        )
        old.outcome(failed)
        running = old.begin(f"echo begun; touch {tmp_path}/begun; {until_exists(tmp_path / 'go')}; echo ended")
        eventually((tmp_path / "begun").exists)
        cancelled, queued = old.begin("true"), old.begin(f"touch {tmp_path}/ran")
        old.result("tasks/cancel", taskId=cancelled)
        for runner in of_each(old.processes(), lambda each: queued in each.cmdline() and each):
            if runner:
                runner.kill()
                eventually(lambda runner=runner: not is_alive(runner.pid))

        with Tasks(script, *store.flags, "--audience", "model") as server:
            assert server.outcome(succeeded).text == "built\né ok"
            assert server.outcome(failed).texts[0].startswith("No such branch.")
            assert store.sql("SELECT * FROM mcpsh_used_states") == []
            assert server.task(cancelled)["status"] == "cancelled"
            assert "never started" in (said := server.task(queued)["error"]["message"]) and "safe to call" in said
            new = server.begin("echo new")
            assert server.task(running)["status"] == server.task(new)["status"] == "working"
            (tmp_path / "go").touch()
            assert server.outcome(running).text == "begun\nended"
            assert "begun" in server.call("mcpsh_read", id=running).text
            old_worker.close()
            with store.worked_by(script):
                assert server.outcome(new).text == "new"
    assert not (tmp_path / "ran").exists()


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
    assert mcpsh(*show).stdout == "kept\n"

    newer = len(MIGRATIONS) + 1
    store.sql("INSERT INTO mcpsh_version VALUES (?)", newer)  # as a step does that older releases cannot work with
    assert f"version {newer}" in mcpsh(*show, status=2).stderr


def test_the_names_of_stored_fields_stay():
    """If this fails, add a step to MIGRATIONS. A result and a job's details may gain a field that has a default."""
    assert set(Job._fields[: Job._fields.index("has_settings")]) == set(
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
