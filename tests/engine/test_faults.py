"""Faults in mid-call. A call that is hit gets a classified failure, none runs twice, and the server recovers."""

import resource
import shutil
import signal
import subprocess
import sys
from pathlib import Path

import psutil
import pytest

from tests.support import needs
from tests.support.sandboxes import open_place
from tests.support.servers import KIT, Stdio, eventually, meet, pid_in


def shell_of(server):
    return psutil.Process(int(server.run("echo $$").text))


def fork_server_with_two_idle_slots(server):
    slot = int(server.run("sh -c 'ps -o ppid= -p $PPID'; true").text)
    fork_server = psutil.Process(slot).parent()
    for id in [server.start_call("run", code=meet('"$MCP_CALL_TMPDIR/.."', 2)) for _ in range(2)]:
        server.finish(id)
    eventually(lambda: len(fork_server.children()) == 2 and len(fork_server.children(recursive=True)) == 4)
    return fork_server


def recovers(server):
    return (
        eventually(lambda: not server.call("count")["isError"])
        and [server.call("count").text for _ in range(4)] == ["1"] * 4
    )


@pytest.mark.parametrize("victim", ["worker", "slot"])
def test_a_killed_worker_or_slot(serve, tmp_path, victim):
    with serve(KIT) as server:
        id = server.start_call("run", code=f"echo run >>{tmp_path}/runs; file={tmp_path}/pid tool_hang")
        worker = psutil.Process(pid_in(tmp_path / "pid")).parent()
        (worker if victim == "worker" else worker.parent()).kill()
        assert server.finish(id).code == "internal_error"
        assert recovers(server) and not server.programs()
    assert (tmp_path / "runs").read_text() == "run\n"


@pytest.mark.parametrize("depth", [1, 2])
def test_killed_idle_slots_and_workers(serve, depth):
    with serve(KIT) as server:
        for slot in fork_server_with_two_idle_slots(server).children():
            (slot if depth == 1 else slot.children()[0]).kill()
        assert recovers(server)


def test_a_killed_resident_shell_is_replaced_and_running_calls_finish(serve, tmp_path):
    with serve(KIT) as server:
        old = shell_of(server)
        id = server.start_call(
            "run", code=f"cd {tmp_path}; echo run >>runs; until [ -e go ]; do sleep 0.02; done; echo done"
        )
        eventually((tmp_path / "runs").exists)
        old.kill()
        assert {server.finish(each).text for each in [server.start_call("count") for _ in range(8)]} == {"1"}
        server.logged(level="WARNING")
        assert shell_of(server) != old
        (tmp_path / "go").touch()
        assert server.finish(id).text == "done"
        eventually(lambda: len(list(server.temporary.iterdir())) == 1)
    assert (tmp_path / "runs").read_text() == "run\n"


def test_a_restart_that_fails_is_tried_again(write, tmp_path):
    script = write("[ ! -e broken ] || exit 1\ntool_count() { echo 1; }\ntool_run() { echo $$; }")
    with Stdio(script, "--cwd", tmp_path) as server:
        resident = shell_of(server)
        write("", "broken")
        resident.kill()
        server.logged(level="WARNING")
        assert "exited with status 1" in server.record_of(server.call("count"))["detail"]
        (tmp_path / "broken").unlink()
        assert recovers(server)


@pytest.mark.parametrize("what", ["folder", "files"])
def test_a_cleaner_deletes_the_temporary_folder(serve, tmp_path, what):
    with serve(KIT) as server:
        id = server.start_call(
            "run", code=f"cd {tmp_path}; touch began; until [ -e go ]; do sleep 0.02; done; echo done"
        )
        eventually((tmp_path / "began").exists)
        [folder] = server.temporary.iterdir()
        if what == "folder":
            shutil.rmtree(folder)
        for file in folder.glob("slot-*"):
            file.unlink()
        (tmp_path / "go").touch()
        assert server.finish(id).text == "done"
        assert [server.run("mcp_fail fine Fine.").code for _ in range(4)] == ["fine"] * 4


def test_a_full_temporary_folder():
    needs.linux()
    unshare = [needs.program("unshare"), "--map-root-user", "--mount"]
    needs.namespaces(*unshare, "mount", "-t", "tmpfs", "none", "/mnt")
    with Stdio(
        KIT, wrapper=[*unshare, "sh", "-c", 'mount -t tmpfs -o size=1m none "$TMPDIR" && exec "$@"', "sh"]
    ) as server:
        hit = server.run('cat /dev/zero >"$MCP_CALL_TMPDIR/../filler" 2>/dev/null; mcp_log info lost; echo done')
        assert hit.code == "internal_error"
        refused = server.call("echo", text="x" * 100_000)
        assert (refused.code, refused.failure["retryable"]) == ("retryable_transient_error", True)
        [filler] = Path(f"/proc/{server.process.pid}/root{server.temporary}").glob("*/filler")
        filler.unlink()
        assert recovers(server) and server.call("echo", text="x" * 100_000).text == "x" * 100_000


def test_256_descriptors_hold_the_default_concurrency(transport, tmp_path):
    with transport(KIT, wrapper=["sh", "-c", 'ulimit -n 256 && exec "$@"', "sh"]) as server:
        code = f"sleep 100 & {meet(tmp_path, 32)}; echo met"
        for _ in range(4):  # background jobs that hold their output cost the host no descriptor
            assert {server.finish(id).text for id in [server.start_call("run", code=code) for _ in range(32)]} == {
                "met"
            }


def test_descriptors_run_out():
    needs.linux()
    with Stdio(KIT) as server:
        server.call("echo", text="")
        limits = resource.prlimit(server.process.pid, resource.RLIMIT_NOFILE)
        resource.prlimit(server.process.pid, resource.RLIMIT_NOFILE, (3, limits[1]))
        codes = ["sleep 0.05; echo done", "mcp_log info x", "sleep 1000"] * 3
        results = [server.finish(id) for id in [server.start_call("brief", code=code) for code in codes]]
        assert {each.code if each["isError"] else each.text for each in results} <= {
            "done",
            "internal_error",
            "timeout",
            "retryable_transient_error",
        }
        resource.prlimit(server.process.pid, resource.RLIMIT_NOFILE, limits)
        assert recovers(server) and not server.programs()
        eventually(lambda: not list(server.temporary.glob("*/tmp-*")))


def test_fork_fails():
    needs.linux()
    # The limit does not bind root.
    with open_place(as_nobody=True) as place, place.serve(shutil.copy(KIT, place / "app")) as server:
        assert server.run("ulimit -Su 1; /bin/true; /bin/true").code == "internal_error"
        fork_server = fork_server_with_two_idle_slots(server)
        for shell in (fork_server, *fork_server.children()):
            subprocess.run([*place.as_user, needs.program("prlimit"), f"--pid={shell.pid}", "--nproc=1:"], check=True)
        results = [server.call("count") for _ in range(3)]
        assert [result.text for result in results[:2]] == ["1", "1"]  # their workers were forked ahead
        assert (results[2].code, results[2].failure["retryable"]) == ("retryable_transient_error", True)
        subprocess.run([*place.as_user, "prlimit", f"--pid={fork_server.pid}", "--nproc=10000:"], check=True)
        assert recovers(server)


def test_a_killed_fork_server_is_replaced_along_with_its_shell(serve, tmp_path):
    with serve(KIT) as server:
        fork_server_with_two_idle_slots(server).kill()
        ids = [server.start_call("run", code=f"{meet(tmp_path, 4)}; echo met") for _ in range(4)]
        assert {server.finish(id).text for id in ids} == {"met"}


def test_threads_run_out(tmp_path):
    """A stack that is larger than the address space stands in for a limit, which would stop bash too."""
    no_more = "lambda *_: threading.stack_size(2**60)"
    code = f"import signal, sys, threading, mcpsh.cli; signal.signal(signal.SIGUSR1, {no_more}); del sys.argv[0]; mcpsh.cli.main()"
    with Stdio(KIT, wrapper=[sys.executable, "-c", code]) as server:
        server.run("true")
        server.process.send_signal(signal.SIGUSR1)
        assert server.run("exec > >(sleep 0.3; cat); echo late").text == "late"
        assert server.run("sleep 1000 & sleep 1000", "brief").code == "timeout"
        assert not server.programs()
        eventually(lambda: not list(server.temporary.glob("*/tmp-*")))
