"""A job runs with the code, settings and folder that it was accepted with, or not at all."""

import json
import os
import pty
import select
import signal
import subprocess
from subprocess import PIPE

import psutil
import pytest

import mcpsh as api
from tests.support.chaos import FINAL, TAKES_TASKS, Tasks, Worker, until_exists
from tests.support.commands import MCPSH, mcpsh
from tests.support.servers import PATIENCE, Http, Stdio, eventually, is_alive, pid_in

SCRIPT = """\
# @server deploys
# @env TARGET
# @env KEY? secret
# @concurrency 1

source "$MCP_SCRIPT_DIR/lib.sh"
echo loaded >>"$MCP_SCRIPT_DIR/loads"

# @param code string
# @background
tool_run() { eval "$code"; }

# @param code string
tool_now() { eval "$code"; }
"""
STAGING, PRODUCTION = {"TARGET": "staging"}, {"TARGET": "production"}


@pytest.fixture
def script(write):
    write("version() { echo old; }\n", "lib.sh")
    return write(SCRIPT)


def hold(server, folder, before=":"):
    """Start a job that runs until the file `go` exists, and return its id and its tool's pid."""
    id = server.begin(f"{before}; cd {folder}; echo $BASHPID >new; mv new pid; {until_exists('go')}")
    return id, pid_in(folder / "pid")


def test_nothing_starts_the_jobs_of_a_server_that_is_gone(script, folder, tmp_path):
    with Tasks(script, *folder.flags, env=STAGING) as server:
        running, _ = hold(server, tmp_path)
        queued = server.begin(f"echo $TARGET >{tmp_path}/ran")
        server.kill_everything()
    listing = mcpsh("jobs", script, *folder.flags, env=PRODUCTION).stdout
    assert "lost before it started" in listing and "lost; its outcome is unknown" in listing
    assert (tmp_path / "loads").read_text() == "loaded\n"
    with Tasks(script, *folder.flags, env=STAGING) as server:
        assert "safe to call it again" in server.task(queued)["error"]["message"]
        assert "outcome is unknown" in server.task(running)["error"]["message"]
    assert not (tmp_path / "ran").exists() and not list(folder.place.glob("job*.lock"))


def test_a_waiting_job_is_no_process_and_keeps_its_code_through_edits(script, folder, tmp_path, write):
    with Tasks(script, *folder.flags, env=STAGING) as server:
        hold(server, tmp_path)
        ids = [server.begin("version; echo $TARGET") for _ in range(20)]
        assert server.programs().count("mcpsh") == 1 and len(server.processes()) < 15
        write("version() { echo new; \n", "lib.sh")
        script.unlink()
        (tmp_path / "go").touch()
        assert {server.outcome(id).text for id in ids} == {"old\nstaging"}
    assert (tmp_path / "loads").read_text() == "loaded\n"


def test_a_reload_does_not_change_a_waiting_job(script, folder, tmp_path, write):
    with Tasks(script, *folder.flags, "--watch", env=STAGING) as server:
        hold(server, tmp_path)
        before = server.begin("version")
        write("version() { echo new; }\n", "lib.sh")
        server.logged(message="reloaded")
        after = server.begin("version")
        (tmp_path / "go").touch()
        assert [server.outcome(id).text for id in (before, after)] == ["old", "new"]


@pytest.mark.parametrize("library", ["version() { echo old; }\n", "version() { echo new; }\n", "version() {\n"])
def test_after_its_shell_dies_a_job_runs_only_on_the_same_code(script, folder, tmp_path, write, library):
    with Tasks(script, *folder.flags, env=STAGING) as server:
        hold(server, tmp_path, f"echo $$ >{tmp_path}/shell")
        id = server.begin("version")
        write(library, "lib.sh")
        os.kill(pid_in(tmp_path / "shell"), signal.SIGKILL)
        server.logged(message="the resident shell died; the next call starts a new one")
        (tmp_path / "go").touch()
        result = server.outcome(id)
    if "old" in library:
        assert result.text == "old"
    else:
        assert result.code == "stale_state" and "safe to call it again" in result.texts[0]


@pytest.mark.parametrize("way", ["its process group", "its tree"])
def test_jobs_outlive_a_kill_and_then_nothing_is_left(script, folder, tmp_path, way):
    with Tasks(script, *folder.flags, env=STAGING) as server:
        hold(server, tmp_path)
        queued = server.begin("echo $TARGET")
        server.expected_status = -signal.SIGKILL
        for process in psutil.Process(server.process.pid).children(recursive=True) if way == "its tree" else ():
            process.kill()
        os.killpg(server.process.pid, signal.SIGKILL)
        server.disconnect()
        assert not server.is_reading  # its client has seen the end of its output
        (tmp_path / "go").touch()
    assert mcpsh("jobs", script, queued, *folder.flags).stdout == "staging\n"


def test_term_to_the_lingering_process_ends_its_jobs(script, folder, tmp_path):
    with Tasks(script, *folder.flags, env=STAGING) as server:
        (running, _), queued = hold(server, tmp_path), server.begin("true")
        server.process.stdin.close()
        server.process.wait(PATIENCE)
        server.host().terminate()
    assert "shut" in mcpsh("jobs", script, running, *folder.flags, status=1).stdout
    assert "never started" in mcpsh("jobs", script, queued, *folder.flags, status=1).stdout


@pytest.mark.parametrize("difference", ["a setting", "a secret", "a sourced file", "top-level code", "a tag"])
def test_a_worker_that_differs_takes_no_job(script, database, write, difference):
    env = STAGING | {"KEY": "correct-horse"}
    other_env = env | {"a setting": PRODUCTION, "a secret": {"KEY": "battery-staple"}}.get(difference, {})
    write(f"version() {{ echo {'new' if difference == 'a sourced file' else 'old'}; }}\n", "other/lib.sh")
    edits = {"top-level code": ("source", "HOST=prod; source"), "a tag": ("concurrency 1", "concurrency 2")}
    other = write(SCRIPT.replace(*edits.get(difference, ("", ""))), "other/tools.sh")
    with Tasks(script, *database.flags, env=env) as server, Worker(other, *database.flags, env=other_env):
        id = server.begin("echo $TARGET")
        assert "none that is running has the same code and settings" in server.task(id)["statusMessage"]
        if difference == "a secret":
            with Worker(script, *database.flags, env=env):
                assert server.outcome(id).text == "staging"


def test_only_a_job_that_has_no_worker_waits_in_vain(script, database, tmp_path):
    with Tasks(script, *database.flags, env=STAGING) as server, Worker(script, *database.flags, env=STAGING):
        hold(server, tmp_path)
        id = server.begin("echo late")
        database.sql("UPDATE mcpsh_jobs SET record = jsonb_set(record::jsonb, '{updated}', '1')::text WHERE id = ?", id)
        assert server.task(id)["statusMessage"] == "waiting for its turn"
        (tmp_path / "go").touch()
        assert server.outcome(id).text == "late"


def test_a_call_and_a_job_share_a_limit_across_processes(script, store, tmp_path):
    with (
        Tasks(script, *store.flags, env=STAGING) as one,
        Tasks(script, *store.flags, env=STAGING) as other,
        store.worked_by(script, env=STAGING),
    ):
        hold(one, tmp_path)
        calls = [(each, each.start_call("now", code=f"ls {tmp_path}/go")) for each in (one, other)]
        eventually(lambda: len(store.records()) == 3)
        assert len(other.call("mcpsh_jobs").text.splitlines()) == 1
        (tmp_path / "go").touch()
        assert not any(server.finish(call)["isError"] for server, call in calls)

        call = other.start_call("now", code=f"cd {tmp_path}; touch begun; {until_exists('over')}")
        eventually((tmp_path / "begun").exists)
        id = one.begin(f"ls {tmp_path}/over")
        assert one.task(id)["statusMessage"] == "waiting for its turn"
        (tmp_path / "over").touch()
        assert not other.finish(call)["isError"] and not one.outcome(id)["isError"]


def test_a_call_that_waits_behind_a_job_is_answered_when_its_server_stops(script, folder, tmp_path):
    with Tasks(script, *folder.flags, env=STAGING) as server:
        hold(server, tmp_path)
        call = server.start_call("now", code="true")
        eventually(lambda: len(folder.records()) == 2)
        server.process.terminate()
        assert server.finish(call).code == "retryable_transient_error"
        (tmp_path / "go").touch()


def test_a_call_that_shares_a_limit_works_without_a_store(script, folder):
    folder.place.touch()
    with Tasks(script, *folder.flags, env=STAGING) as server:
        assert server.run("echo fine", "now").text == "fine"


def test_jobs_take_no_slot_from_calls_that_have_no_limit(write, folder, tmp_path):
    script = write(SCRIPT.replace("# @concurrency 1\n", "").replace("source", ": "))
    with Tasks(script, *folder.flags, "--max-concurrent", "1", env=STAGING) as server:
        hold(server, tmp_path)
        assert server.run("echo fine", "now").text == "fine"
        (tmp_path / "go").touch()


def test_a_slot_is_free_only_when_the_dead_servers_tool_is_gone(script, folder, tmp_path):
    with Tasks(script, *folder.flags, env=STAGING) as one, Tasks(script, *folder.flags, env=STAGING) as other:
        _, pid = hold(one, tmp_path, "trap '' TERM")
        id = other.begin(f"[[ ! -e /proc/{pid} || $(</proc/{pid}/stat) == *') Z '* ]]")
        one.kill_host()
        assert not other.outcome(id)["isError"] and not is_alive(pid)


def test_files_of_one_name_have_limits_of_their_own(write, folder, tmp_path):
    for name in "ab":
        write(
            f'# @concurrency 1\n\n# @param code string\n# @background\ntool_{name}() {{ eval "$code"; }}\n',
            f"{name}/lib.sh",
        )
    with Tasks(write('for each in a b; do source "$MCP_SCRIPT_DIR/$each/lib.sh"; done'), *folder.flags) as server:
        waiting = server.begin(until_exists(tmp_path / "go"), "a")
        server.begin(f"touch {tmp_path}/go", "b")
        assert server.when(waiting, *FINAL)["status"] == "completed"


def test_unnamed_scripts_of_one_name_have_limits_of_their_own(write, database, tmp_path):
    text = '# @concurrency 1\n\n# @param code string\n# @background\ntool_NAME() { eval "$code"; }\n'
    one, other = (write(text.replace("NAME", name), f"{name}/tools.sh") for name in "ab")
    with Tasks(one, other, *database.flags) as server, Worker(one, other, *database.flags):
        waiting = server.begin(until_exists(tmp_path / "go"), "a")
        server.begin(f"touch {tmp_path}/go", "b")
        assert server.when(waiting, *FINAL)["status"] == "completed"


WITH_A_TRAP = """\
WORK=$MCP_SCRIPT_DIR/work OWN=$(mktemp -d "$MCP_SCRIPT_DIR/own.XXXXXX")
mkdir -p "$WORK"
clean_up() { rm -rf "$FOLDER"; }
trap clean_up EXIT

# @param code string
# @background
tool_run() { eval "$code"; }
"""


def test_the_last_copy_runs_the_exit_trap(write, folder, tmp_path):
    script, work = write(WITH_A_TRAP.replace("FOLDER", "WORK")), tmp_path / "work"
    with Tasks(script, *folder.flags) as old:
        hold(old, tmp_path)
        for command in (["jobs"], ["list"], ["check"], ["call", "run", "code=true"]):
            subprocess.run([MCPSH, command[0], script, *command[1:], *folder.flags], capture_output=True)
            assert work.exists(), command
        old.process.stdin.close()
        old.process.wait(PATIENCE)
        with Tasks(script, *folder.flags) as new:
            new.result("tools/list")
            (tmp_path / "go").touch()
            eventually(lambda: not old.processes())
            assert work.exists()
    assert not work.exists()


def test_each_copy_runs_an_exit_trap_that_is_its_own(write, folder, tmp_path):
    script = write(WITH_A_TRAP.replace("FOLDER", "OWN"))
    with Tasks(script, *folder.flags) as server:
        own = server.outcome(server.begin("echo $OWN")).text
        mcpsh("call", script, "run", "code=true", *folder.flags)
        assert [str(each) for each in tmp_path.glob("own.*")] == [own]


def test_a_reload_during_a_call_leaves_the_exit_trap_until_no_call_runs(write, tmp_path):
    text = WITH_A_TRAP.replace("FOLDER", "WORK").replace("# @background\n", "")
    with Stdio(write(text), "--watch", "--cwd", tmp_path) as server:
        first = server.start_call("run", code=f"touch begun; {until_exists('go')}; echo $$")
        eventually((tmp_path / "begun").exists)
        write(text + "# edited\n")
        server.logged(message="reloaded")
        second = server.start_call("run", code=f"touch work/kept; {until_exists('over')}; ls work")
        eventually((tmp_path / "work/kept").exists)
        (tmp_path / "go").touch()
        old_shell = server.finish(first).text
        assert server.run("sleep 0.2").text == "" and is_alive(old_shell)
        (tmp_path / "over").touch()
        assert server.finish(second).text == "kept"
        eventually(lambda: not is_alive(old_shell))
        assert server.run("ls -d work").text == "work"


def test_the_audit_log_on_stdout_has_a_job_that_ends_after_its_server(script, folder, tmp_path):
    with Http(script, *folder.flags, "--audit-log", "/dev/stdout", env=STAGING, capabilities=TAKES_TASKS) as server:
        id = server.run(until_exists(tmp_path / "go"))["taskId"]
        server.process.terminate()
        server.process.wait(PATIENCE)
        (tmp_path / "go").touch()
        records = [json.loads(line) for line in server.process.stdout]
    assert "ok" in [each["outcome"] for each in records if id in each.values()]


def test_call_gives_up_its_streams_when_only_the_job_is_left(script, folder, tmp_path):
    command = [MCPSH, "call", script, "run", f"code=echo begun; {until_exists(tmp_path / 'go')}", *folder.flags]
    leaked = [os.eventfd(0)] if hasattr(os, "eventfd") else []  # which looks like the event loop's own descriptor
    with subprocess.Popen(command, stdout=PIPE, stderr=PIPE, env=os.environ | STAGING, pass_fds=leaked) as call:
        assert call.stdout.readline() == b"begun\n"
        call.terminate()
        call.communicate(timeout=PATIENCE)
        (tmp_path / "go").touch()
    for each in leaked:
        os.close(each)
    assert call.returncode == 128 + signal.SIGTERM
    mcpsh("jobs", script, *folder.records(), "--follow", *folder.flags)


def test_call_shows_its_result_though_the_store_is_slow_to_take_back_its_slot(script, folder, tmp_path):
    code = f"code=touch {tmp_path}/begun; {until_exists(tmp_path / 'go')}; echo said; return 3"
    command = [MCPSH, "call", script, "now", code, *folder.flags]
    with subprocess.Popen(command, stdout=PIPE, stderr=PIPE, env=os.environ | STAGING) as call:
        eventually((tmp_path / "begun").exists)
        with folder.connected() as other:
            other.execute("BEGIN IMMEDIATE")
            (tmp_path / "go").touch()
            assert b"said" in call.communicate(timeout=PATIENCE)[0] and call.returncode == 1
    eventually(lambda: not list(folder.place.glob("process-*")))


def test_a_call_that_is_suspended_takes_no_answer_from_the_terminal(script, folder):
    command = [MCPSH, "call", script, "run", "code=mcp_ask who Who?; echo $who", *folder.flags]
    ours, theirs = pty.openpty()
    with (
        open(ours, "wb", buffering=0) as keyboard,
        open(theirs, "rb", buffering=0) as terminal,
        subprocess.Popen(command, stdin=terminal, stdout=PIPE, stderr=PIPE, env=os.environ | STAGING) as call,
    ):
        next(line for line in call.stderr if b"Who?" in line)
        call.send_signal(signal.SIGSTOP)
        os.waitpid(call.pid, os.WUNTRACED)
        try:
            keyboard.write(b"for the shell\n")
            mcpsh("jobs", script, *folder.flags)  # time enough for a thief
            assert select.select([terminal], [], [], 0)[0] and terminal.readline() == b"for the shell\n"
        finally:
            call.send_signal(signal.SIGCONT)
        keyboard.write(b"Ann\n")
        assert call.communicate(timeout=PATIENCE)[0] == b"Ann\n"


@pytest.fixture
def anyio_backend():
    return "asyncio"


@pytest.mark.anyio
async def test_the_jobs_of_a_python_program_outlive_its_server(script, folder, tmp_path, write):
    import anyio

    write("raise SystemExit", "poison/sitecustomize.py")
    settings = write(f"TARGET=staging\nPYTHONPATH={tmp_path}/poison\n", "settings.env")
    async with api.Server(script, store=folder.place, env_file=settings) as server, anyio.create_task_group() as calls:
        write("version() { echo new; }\n", "lib.sh")
        code = f"touch {tmp_path}/begun; {until_exists(tmp_path / 'go')}; version; echo $TARGET"
        calls.start_soon(server.call, "run", {"code": code})
        await anyio.to_thread.run_sync(eventually, (tmp_path / "begun").exists)
        calls.cancel_scope.cancel()
    (tmp_path / "go").touch()
    [id] = folder.records()
    assert mcpsh("jobs", script, id, "--follow", *folder.flags).stdout == "old\nstaging\n"
    eventually(lambda: not list(folder.place.glob("process-*")))
