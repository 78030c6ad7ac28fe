"""A store that fails gives a classified failure or a clear exit, and forgets no job that it has accepted."""

import asyncio
import shutil
import socket
from pathlib import Path

import pytest
from procrastinate.schema import migrations_path

import mcpsh as api
from mcpsh.jobs.store import MAX_BYTES
from tests.support.chaos import FINAL, SCRIPT, Backdoor, Tasks, Worker, until_exists
from tests.support.commands import mcpsh
from tests.support.postgres import Postgres
from tests.support.servers import PATIENCE, SECRET, accept, eventually


def assert_refused(server, code, cause):
    result = server.run("echo never")
    assert result.code == code and "did not run" in result.texts[0]
    assert cause in server.record_of(result)["detail"]
    assert server.run("echo fine", "now").text == "fine"


def test_a_store_that_cannot_be_made_works_once_it_can(script, folder):
    folder.place.touch()
    with Tasks(script, *folder.flags) as server:
        assert_refused(server, "not_configured", "Check its permissions")
        folder.place.unlink()
        assert server.outcome(server.begin("echo ok")).text == "ok"


def test_a_full_disk_refuses_only_what_does_not_fit(script, folder):
    with Tasks(script, *folder.flags, wrapper=["bash", "-c", 'ulimit -f 600; exec "$@"', "-"]) as server:
        id = server.begin("echo before")
        assert server.outcome(id).text == "before"
        assert server.run(": " + "x" * 700_000).code == "not_configured"
        assert server.outcome(id).text == "before"
        assert server.outcome(server.begin("echo after")).text == "after"
    assert len(folder.records()) == 2 and not list(folder.place.glob("job*.lock"))


def test_a_corrupt_store_is_left_alone_until_it_is_moved_away(script, folder, write):
    file = write("no database " * 1000, "store/jobs.db")
    with Tasks(script, *folder.flags) as server:
        assert_refused(server, "not_configured", "Move the file away")
        assert file.read_text() == "no database " * 1000
        file.unlink()
        assert server.outcome(server.begin("echo ok")).text == "ok"


@pytest.mark.parametrize("remove", [shutil.rmtree, lambda place: (place / "jobs.db").unlink()], ids=["folder", "file"])
def test_a_store_that_is_deleted_under_a_server_is_made_anew(script, folder, remove):
    with Tasks(script, *folder.flags) as server:
        server.outcome(server.begin("echo old"))
        remove(folder.place)
        id = server.begin("echo new")
        assert server.outcome(id).text == "new"
    assert list(folder.records()) == [id]


def test_a_store_that_is_deleted_under_a_python_program_is_made_anew(script, folder):
    async def call_twice():
        async with api.Server(script, store=folder.place) as server:
            await server.call("run", {"code": "true"})
            shutil.rmtree(folder.place)
            return await server.call("run", {"code": "sleep 0.3; echo again"})

    assert asyncio.run(call_twice())["content"][0]["text"] == "again"
    eventually(lambda: not list(folder.place.glob("process-*")))


def test_a_damaged_record_does_not_stop_a_server(script, folder):
    with Tasks(script, *folder.flags) as server:
        server.outcome(server.begin("true"))
    folder.sql("UPDATE mcpsh_jobs SET record = '{', expires = NULL, state = 'queued'")
    with Tasks(script, *folder.flags) as server:
        assert_refused(server, "not_configured", "damaged record")


def test_a_locked_store_holds_up_nothing_else_and_loses_no_result(script, folder, tmp_path):
    with Tasks(script, *folder.flags) as server:
        id = server.begin(f"touch {tmp_path}/begun; {until_exists(tmp_path / 'go')}; echo done")
        eventually((tmp_path / "begun").exists)
        with folder.connected() as other:
            other.execute("BEGIN IMMEDIATE")
            waiting = server.start_call("run", code="true")
            (tmp_path / "go").touch()
            assert server.run("echo fine", "now").text == "fine"
            assert server.finish(waiting).code == "retryable_transient_error"
            assert server.task(id)["status"] == "working"
        assert server.outcome(id).text == "done"


def test_a_store_of_a_newer_version_is_not_touched(script, store):
    with Tasks(script, *store.flags) as server:
        server.call("mcpsh_jobs")
        store.sql("INSERT INTO mcpsh_version VALUES (99)")
        assert_refused(server, "not_configured", "version 99")
    if store.is_postgres:
        assert "Upgrade mcpsh" in mcpsh("worker", script, *store.flags, status=2).stderr
    assert not store.records()


def test_postgres_down_at_the_start(script):
    with socket.socket() as deaf:  # it holds the port, and does not listen
        deaf.bind(("127.0.0.1", 0))
        flags = "--store", f"postgresql://test:pa55word@127.0.0.1:{deaf.getsockname()[1]}/jobs"
        said = mcpsh("worker", script, *flags, status=2).stderr
        assert "refused" in said and "fix: Check the database" in said
        with Tasks(script, *flags) as server:
            assert_refused(server, "retryable_transient_error", "refused")
            assert "pa55word" not in said + str(server.log())


def test_postgres_down_in_mid_job(script, postgres, database, tmp_path):
    with Tasks(script, *database.flags) as server, Worker(script, *database.flags) as worker:
        id = server.begin(f"echo run >>{tmp_path}/runs; {until_exists(tmp_path / 'go')}; echo done")
        eventually((tmp_path / "runs").exists)
        with postgres.down():
            (tmp_path / "go").touch()
            worker.logged(message="call", outcome="ok")
            assert "Retry" in server.error("tasks/get", taskId=id)["message"]
            assert_refused(server, "retryable_transient_error", "connection")
        assert server.outcome(id).text == "done"
        assert server.outcome(server.begin("echo next")).text == "next"
    assert (tmp_path / "runs").read_text() == "run\n"


def test_a_worker_stops_on_term_while_postgres_is_down(script, postgres, database):
    with Worker(script, *database.flags) as worker, postgres.down():
        worker.process.terminate()
        worker.process.wait(PATIENCE)


@pytest.mark.parametrize("crashes", [False, True])
def test_a_connection_that_dies_at_commit_never_says_did_not_run(script, crashes):
    """A commit that waits for a standby is stored, but not yet confirmed."""
    with Postgres() as postgres:
        database = Backdoor(postgres.new_database())
        with Tasks(script, *database.flags) as server:
            server.call("mcpsh_jobs")
            database.sql("ALTER SYSTEM SET synchronous_standby_names = 'absent'")
            postgres.stop()
            postgres.start()
            call = server.start_call("run", code="true")
            waiting = "SELECT pid FROM pg_stat_activity WHERE wait_event = 'SyncRep'"
            [(pid,)] = eventually(lambda: database.sql(waiting))
            if crashes:
                with postgres.down():
                    result = server.finish(call)
                assert result.failure["retryable"] is False and "may yet run" in result.texts[0]
            else:
                database.sql("SELECT pg_terminate_backend(?)", pid)
                result = server.finish(call)
            [id] = database.records()
            assert id in (result.texts[0] if crashes else result["taskId"])


def test_a_role_that_may_not_create_tables_can_use_them(script, database):
    mcpsh("jobs", script, *database.flags)
    database.sql("CREATE ROLE modest LOGIN; REVOKE CREATE ON SCHEMA public FROM PUBLIC")
    database.sql("GRANT ALL ON ALL TABLES IN SCHEMA public TO modest")
    database.sql("GRANT ALL ON ALL SEQUENCES IN SCHEMA public TO modest")
    flags = "--store", database.place.replace("test@", "modest@")
    with Tasks(script, *flags) as server, Worker(script, *flags):
        assert server.outcome(server.begin("echo ok")).text == "ok"


def test_jobs_that_wait_are_bounded(script, store):
    with Tasks(script, *store.flags, "--max-jobs", "1") as server:
        first = server.begin("sleep 1000")
        refusal = server.run("true")
        assert refusal.code == "server_busy" and refusal.failure["retryable"]
        server.result("tasks/cancel", taskId=first)
        server.when(first, "cancelled")
        server.result("tasks/cancel", taskId=server.begin("true"))


def test_a_full_store_gives_up_its_oldest_jobs(script, store):
    def large():
        return server.run(": " + "x" * 5_000_000)  # which has the store measured

    with Tasks(script, *store.flags) as server, store.worked_by(script):
        oldest, older, newest = (server.outcome(id := server.begin("echo kept")) and id for _ in range(3))
        store.sql("UPDATE mcpsh_texts SET size = ? WHERE id = ?", MAX_BYTES, f"{older}.result")
        server.outcome(large()["taskId"])
        assert not {oldest, older} & store.records().keys() and server.outcome(newest).text == "kept"
        assert not store.sql("SELECT 1 FROM mcpsh_texts WHERE job IN (?, ?)", oldest, older)

        running = server.begin("sleep 1000")
        store.sql("UPDATE mcpsh_texts SET size = ? WHERE id = ?", MAX_BYTES, running)
        refusal = large()
        assert refusal.code == "server_busy" and "full" in refusal.texts[0]
        server.result("tasks/cancel", taskId=running)
        server.when(running, "cancelled")


def test_a_list_says_when_it_is_cut_short(script, tmp_path):
    flags = "--store", tmp_path / "store"
    with Tasks(script, *flags) as server:
        ids = [server.begin("true") for _ in range(49)]
        assert mcpsh("jobs", script, *flags).stderr == ""
        ids += [server.begin("true") for _ in range(2)]
        listing = mcpsh("jobs", script, *flags)
        assert len(listing.stdout.splitlines()) == 50 and "stops at 50 jobs" in listing.stderr
        assert not any(server.outcome(id)["isError"] for id in ids)


def test_purge_deletes_only_the_finished_jobs_of_its_script(script, store, write):
    other = write(SCRIPT.replace("@server jobs", "@server other"), "other.sh")
    paging = Tasks(script, *store.flags, "--audience", "model")
    with paging as server, Tasks(other, *store.flags) as of_other, store.worked_by(script):
        first, _, _ = (server.outcome(id := server.begin("seq 100000")) and id for _ in range(3))
        running, theirs = server.begin("sleep 1000"), of_other.begin("sleep 1000")
        of_other.result("tasks/cancel", taskId=theirs)
        assert "has not finished" in mcpsh("jobs", script, running, "--purge", *store.flags, status=2).stderr
        assert mcpsh("jobs", script, first, "--purge", *store.flags).stderr == "Deleted 1 finished job.\n"
        assert mcpsh("jobs", script, "--purge", *store.flags).stderr == "Deleted 2 finished jobs.\n"
        assert store.records().keys() == {running, theirs}
        assert store.sql("SELECT sum(size) FROM mcpsh_texts")[0][0] < 10_000
        server.result("tasks/cancel", taskId=running)
        server.when(running, "cancelled")


def test_postgres_works_through_a_pooler_in_transaction_mode(script, postgres):
    with (
        postgres.pooled(postgres.new_database()) as url,
        Tasks(script, "--store", url) as server,
        Worker(script, "--store", url) as worker,
    ):
        ids = [server.begin(f"echo {n}") for n in range(20)]
        assert [server.outcome(id).text for id in ids] == [str(n) for n in range(20)]
        assert not [line for line in server.log() + worker.log() if line["level"] != "INFO"]


def older_queue(database, last):
    """Make procrastinate's tables as they were after one of its migrations."""
    steps = [step for step in sorted(migrations_path.glob("*.sql")) if step.name[:8] <= last]
    with database.connected() as connection:
        for step in steps:
            connection.execute(step.read_text())
    return steps[-1].name


def test_procrastinates_migrations_are_applied_to_our_queue(script, database):
    last = older_queue(database, "03.01.00")
    database.sql(f"CREATE TABLE mcpsh_queue_steps AS SELECT '{last}'::text AS name")
    with Tasks(script, *database.flags) as server, Worker(script, *database.flags):
        assert server.outcome(server.begin("echo ok")).text == "ok"


def test_another_programs_older_queue_stops_the_start(script, database):
    older_queue(database, "02.14.01")
    for command in ("serve", "worker"):
        assert "procrastinate older than" in mcpsh(command, script, *database.flags, status=2).stderr
    assert database.sql("SELECT to_regclass('mcpsh_jobs')") == [(None,)]


def test_no_secret_is_stored(script, store):
    def stored():
        chunks = b"".join(data for (data,) in store.sql("SELECT data FROM mcpsh_chunks"))
        files = b"" if store.is_postgres else b"".join(map(Path.read_bytes, store.place.glob("jobs.db*")))
        return str(store.records()).encode() + chunks + files

    code = """echo "$JOB_SECRET"; printf %s "${JOB_SECRET:0:5}"; sleep 0.3; echo "${JOB_SECRET:5}"
        yes "$JOB_SECRET" | head -n 20000; echo "$JOB_SECRET" >&2; mcp_progress 1 2 "$JOB_SECRET"
        mcp_ask name "Is it $JOB_SECRET?"; mcp_fail tool_error "$JOB_SECRET" """
    with Tasks(script, *store.flags, "--audience", "model") as server, store.worked_by(script):
        assert server.run(f"echo {SECRET}").code == "invalid_input"
        id = server.begin(code)
        [key] = server.when(id, "input_required", *FINAL)["inputRequests"]
        eventually(lambda: store.records()[id]["progress"])
        assert "secret" in server.error("tasks/update", taskId=id, inputResponses={key: accept(name=SECRET)})["message"]
        midway = stored()
        server.result("tasks/update", taskId=id, inputResponses={key: accept(name="no")})
        assert server.outcome(id).code == "tool_error"
        assert b"Is it ***?" in midway and SECRET.encode() not in midway + stored()
