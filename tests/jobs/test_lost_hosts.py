"""What becomes of a job when its server or its worker is killed, frozen, stopped or out of date."""

import signal
from contextlib import contextmanager

import psutil
import pytest

from tests.support.chaos import FINAL, SCRIPT, Tasks, Worker, until_exists
from tests.support.servers import FAILURE, PATIENCE, eventually, is_alive, pid_in


@pytest.fixture
def database(database):
    database.set_uptime(3600)
    return database


def first_time_waits(folder, name):
    """Bash that writes its pid to the file `name`, and waits for the file `go`. A second run ends at once."""
    return (
        f"cd {folder}; echo run >>{name}.runs; [[ ! -e {name} ]] || {{ echo second; exit; }}; "
        f"echo $BASHPID >{name}.new; mv {name}.new {name}; {until_exists('go')}; echo first"
    )


def begin_both(server, folder):
    """A plain job and an idempotent one, once they run, and their tools' pids."""
    ids = [server.begin(first_time_waits(folder, tool), tool) for tool in ("run", "again")]
    return *ids, [pid_in(folder / tool) for tool in ("run", "again")]


def assert_only_the_idempotent_one_reran(server, plain, idempotent, folder):
    error = server.when(plain, *FINAL)["error"]
    assert "outcome is unknown" in error["message"] and error["data"][FAILURE]["retryable"] is False
    assert server.outcome(idempotent).text == "second"
    assert [(folder / f"{tool}.runs").read_text().count("run") for tool in ("run", "again")] == [1, 2]


@contextmanager
def frozen(worker):
    worker.process.send_signal(signal.SIGSTOP)
    try:
        eventually(lambda: psutil.Process(worker.process.pid).status() == psutil.STATUS_STOPPED)
        yield
    finally:
        worker.process.send_signal(signal.SIGCONT)


def test_a_killed_server_takes_its_tools_along_and_no_other_starts_them(script, folder, tmp_path):
    with Tasks(script, *folder.flags) as server:
        *ids, pids = begin_both(server, tmp_path)
        server.kill_host()
    assert not any(map(is_alive, pids))
    with Tasks(script, *folder.flags) as server:
        errors = [server.when(id, *FINAL)["error"] for id in ids]
    assert [error["data"][FAILURE]["retryable"] for error in errors] == [False, True]
    assert [(tmp_path / f"{tool}.runs").read_text() for tool in ("run", "again")] == ["run\n"] * 2


def test_a_job_whose_shell_is_killed_is_lost_or_started_again_by_its_server(script, folder, tmp_path):
    with Tasks(script, *folder.flags) as server:
        plain, idempotent, pids = begin_both(server, tmp_path)
        for pid in pids:
            psutil.Process(pid).parent().kill()
        assert_only_the_idempotent_one_reran(server, plain, idempotent, tmp_path)
        assert not any(map(is_alive, pids))


def test_a_killed_worker_takes_its_tools_along(script, database, tmp_path):
    with Tasks(script, *database.flags) as server:
        with Worker(script, *database.flags) as worker:
            plain, idempotent, pids = begin_both(server, tmp_path)
            worker.kill()
        assert not any(map(is_alive, pids))
        database.age()
        with Worker(script, *database.flags):
            eventually(lambda: all(job["state"] in ("lost", "completed") for job in database.records().values()))
        assert_only_the_idempotent_one_reran(server, plain, idempotent, tmp_path)


@pytest.mark.parametrize("tools_end", [False, True])
def test_a_frozen_worker_that_comes_back_changes_nothing(script, database, tmp_path, tools_end):
    with Tasks(script, *database.flags) as server:
        with Worker(script, *database.flags) as worker:
            plain, idempotent, pids = begin_both(server, tmp_path)
            with frozen(worker):
                eventually(lambda: database.age() or server.task(plain)["status"] == "failed")
                eventually(lambda: database.age() or "waiting" in server.task(idempotent)["statusMessage"])
                with Worker(script, *database.flags):
                    server.outcome(idempotent)
                before = database.records()
                if tools_end:
                    (tmp_path / "go").touch()
                    eventually(lambda: not any(map(is_alive, pids)))
            eventually(lambda: not any(map(is_alive, pids)))
            assert server.outcome(server.begin("echo still works")).text == "still works"
        assert before.items() <= database.records().items()
        assert_only_the_idempotent_one_reran(server, plain, idempotent, tmp_path)


def test_a_worker_that_was_given_up_can_run_the_same_job_again(script, database, tmp_path):
    with Tasks(script, *database.flags) as server, Worker(script, *database.flags) as worker:
        id = server.begin("trap '' TERM; " + first_time_waits(tmp_path, "pid"), "again")
        pid_in(tmp_path / "pid")
        with frozen(worker):
            eventually(lambda: database.age() or "waiting" in server.task(id)["statusMessage"])
        assert not server.outcome(id)["isError"]


@pytest.mark.parametrize("outage", ["restart", "failover"])
def test_silence_during_an_outage_is_not_held_against_a_worker(script, database, tmp_path, outage):
    with Tasks(script, *database.flags) as server, Worker(script, *database.flags) as worker:
        id = server.begin(first_time_waits(tmp_path, "pid"))
        pid_in(tmp_path / "pid")
        with frozen(worker):
            if outage == "restart":
                database.set_uptime(1)
            else:
                others = "datname = current_database() AND pid <> pg_backend_pid()"
                database.sql(f"SELECT pg_terminate_backend(pid, 30000) FROM pg_stat_activity WHERE {others}")
            database.age()
            assert server.task(id)["status"] == "working"
        (tmp_path / "go").touch()
        assert server.outcome(id).text == "first"


def test_on_term_a_worker_finishes_its_jobs_and_takes_no_more(script, database, tmp_path):
    with Tasks(script, *database.flags) as server:
        with Worker(script, *database.flags) as worker:
            running = server.begin(first_time_waits(tmp_path, "pid"))
            pid_in(tmp_path / "pid")
            worker.process.terminate()
            worker.logged(message="draining", jobs=1)
            later = server.begin("echo later")
            (tmp_path / "go").touch()
            worker.process.wait(PATIENCE)
        assert server.outcome(running).text == "first"
        assert database.records()[later]["holder"] is None
        with Worker(script, *database.flags):
            assert server.outcome(later).text == "later"


def test_a_job_that_outlasts_the_drain_is_ended_and_says_so(script, database, tmp_path):
    with Tasks(script, *database.flags) as server:
        with Worker(script, *database.flags, "--drain", "10ms"):
            running = server.begin(first_time_waits(tmp_path, "pid"))
            pid_in(tmp_path / "pid")
            asking = server.begin("mcp_ask name Who?")
            server.when(asking, "input_required")
        assert server.outcome(running).failure["retryable"] is False
        assert server.outcome(asking).failure["retryable"] is False


def test_a_worker_whose_new_shell_reads_an_edited_script_exits(script, database, write):
    copy = write(SCRIPT, "copy.sh")
    with Tasks(script, *database.flags) as server, Worker(copy, *database.flags) as worker:
        shell = psutil.Process(int(server.outcome(server.begin("echo $$")).text))
        copy.write_text(SCRIPT.replace("tool_run() {", "tool_run() { echo edited;"))
        shell.kill()
        worker.logged(message="the resident shell died; the next call starts a new one")
        id = server.begin("echo same")
        worker.process.wait(PATIENCE)
        worker.expected_status, said = 2, worker.folder / "stderr"
        assert "the script has changed" in said.read_text()
        said.write_text("")
        assert database.records()[id]["holder"] is None
