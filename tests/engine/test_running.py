"""How functions run, on each bash under test."""

import os
import time
from contextlib import suppress
from pathlib import Path

import psutil
import pytest

from tests.support import needs
from tests.support.sandboxes import IS_SANDBOXED
from tests.support.servers import KIT, eventually, is_alive, meet, pid_in


@pytest.fixture
def server(kit_on_each_bash):
    """Whatever a test does, the server must then answer, with nothing left over."""
    server = kit_on_each_bash
    server.run("true")
    yield server
    assert server.call("echo", text="still here").text == "still here"
    eventually(lambda: not server.programs())
    # The host has 10 descriptors, and a shell 7. Each shell may keep two slots of four descriptors and four files.
    shells = 1 + IS_SANDBOXED  # there, the read-only `echo` has its own
    eventually(lambda: len(list(server.temporary.glob("*/*"))) <= 8 * shells)
    eventually(lambda: psutil.Process(server.process.pid).num_fds() <= 10 + (7 + 8) * shells)


@pytest.mark.parametrize(
    ("code", "text"),
    [
        ("cat; read -r line || echo eof", "eof"),
        ("echo one; exit 0; echo two", "one"),
        ("exec echo replaced", "replaced"),
        ("printf 'a\\n\\nb\\n\\n\\n'", "a\n\nb"),
        ("printf 'a\\377b\\0c'", "a\ufffdb\ufffdc"),
        ("printf '\\033[1;31mred\\033[0m \\033]0;title\\007plain'", "red plain"),
        ("exec > >(sleep 0.01; tr a-z A-Z); echo late", "LATE"),
        ("{ : </dev/tty; } 2>/dev/null || echo no terminal", "no terminal"),
        ("trap 'echo cleaned' EXIT; echo done", "done\ncleaned"),
        ("trap 'echo cleaned' EXIT; exit", "cleaned"),
        ("f() { (exit 3); exit; }; (f) || echo $?; set -e; ! true; (exit) || echo $?", "3\n1"),
        ("sleep 0.01 & wait; echo waited", "waited"),
        ("env | grep -c ^code= || true", "0"),
        ("true", ""),
    ],
)
def test_output(server, code, text):
    assert server.run(code).text == text


@pytest.mark.parametrize("code", ["kill $$", "kill 0", "kill -TERM -- -$$"])
def test_a_tool_that_kills_itself_ends_only_its_call(server, code):
    shell = server.run("echo $$").text
    assert server.run(f"{code}; sleep 5; echo survived").code == "tool_error"
    assert server.run("echo $$").text == shell


def test_nothing_reaches_the_next_call(server):
    state = 'echo "$PWD $- ${leak-} $(umask)"; type -t leaked || true'
    before = server.run(state).text
    server.run("cd /; set -efu; leak=1; umask 077; leaked() { :; }")
    assert [server.run(state).text for _ in range(3)] == [before] * 3
    assert [server.call("count").text for _ in range(3)] == ["1"] * 3


def test_each_call_has_a_private_folder_that_is_removed(server):
    code = 'cd "$MCP_CALL_TMPDIR" && ls -A && mkdir -p a/b && chmod 500 a && ls -ld . | cut -c1-10 && pwd'
    mode, folder = server.run(code).text.split("\n")
    assert mode == "drwx------"
    eventually(lambda: not Path(folder).exists())  # just after the reply


@pytest.mark.parametrize("mess", ["touch .left", "chmod 755 .", "rmdir $PWD; ln -s /tmp $PWD"])
def test_in_a_burst_each_folder_is_as_new(server, mess):
    code = f'cd "$MCP_CALL_TMPDIR"; ls -A; ls -ld "$PWD" | cut -c1-10; {mess}'
    assert {server.run(code).text for _ in range(10)} == {"drwx------"}


def test_a_job_that_stays_in_its_folder_writes_into_no_later_one(server, tmp_path):
    os.mkfifo(tmp_path / "go")
    os.mkfifo(tmp_path / "done")
    job = f"{{ read -r <{tmp_path}/go; touch late || true; echo >{tmp_path}/done; }} >/dev/null 2>&1 &"
    server.run(f'cd "$MCP_CALL_TMPDIR"; {job}')
    assert server.run(f'echo >{tmp_path}/go; read -r <{tmp_path}/done; ls -A "$MCP_CALL_TMPDIR"').text == ""


def test_calls_run_at_the_same_time(server, tmp_path):
    code = f"{meet(tmp_path, 32)}; echo met"
    ids = [server.start_call("run", code=code) for _ in range(32)]
    assert {server.finish(id).text for id in ids} == {"met"}


def test_a_background_job_does_not_hold_the_reply_or_reach_another_call(server, tmp_path):
    job = f"cd {tmp_path}; until [ -e go ]; do echo noise; sleep 0.01; done; seq 100000; seq 100000 >&2; touch alive"
    assert "started" in server.run(f"({job}) & echo started").text
    assert {server.run("sleep 0.02; echo mine").text for _ in range(5)} == {"mine"}
    (tmp_path / "go").touch()
    eventually((tmp_path / "alive").exists)


@pytest.mark.parametrize(
    "code",
    [
        "trap '' TERM; (sleep 1000 & sleep 1000) & sleep 1000",
        "sh -c 'kill -STOP $$'",
        "while :; do :; done",
        "yes",
        "timeout 1000 sleep 1000",
        "(timeout 1000 sleep 1000 &); sleep 1000",
    ],
)
def test_a_timeout_ends_the_whole_tree(serve, server, code):
    if code.startswith("(timeout") and not serve.has_proc:
        code = "(sleep 1000 &); sleep 1000"  # only /proc tells whose an orphan in another group is
    if "timeout" in code:
        needs.program("timeout")
        needs.linux()
    assert server.run(code, "brief").code == "timeout"
    assert not server.programs()


def test_cancelling_runs_the_exit_trap_and_gives_no_reply(server, tmp_path):
    id = server.start_call("run", code=f"trap 'touch {tmp_path}/trapped' EXIT; file={tmp_path}/pid tool_hang")
    child = pid_in(tmp_path / "pid")
    server.cancel(id)
    eventually(lambda: not is_alive(child) and (tmp_path / "trapped").exists())
    server.logged(outcome="cancelled")
    server.run("true")
    assert not [message for message in server.unclaimed if message.get("id") == id]


def test_a_flood_keeps_head_and_tail_in_bounded_memory(serve):
    needs.linux()
    with serve(KIT) as server:
        text = server.run("echo first; head -c 200000000 /dev/zero | tr '\\0' x; echo; echo last").text
        status = Path(f"/proc/{server.process.pid}/status").read_text()
    assert text.startswith("first\nxx") and text.endswith("xx\nlast")
    assert f"[… {200_000_012 - 2**20} of 200000012 bytes cut …]" in text
    assert int(status.split("VmHWM:")[1].split()[0]) < 150_000


def test_a_5_mb_argument(server):
    code = 'printf %s "$text" | wc -c'
    assert int(server.call("bound", code=code, text="é\n" + "x" * 5_000_000).text) == 5_000_003
    assert int(server.call("bound", code=code, text="ab").text) == 2


@pytest.mark.parametrize("before", ["", "echo -n; sleep 0.1;", "exec > >(cat);"])
@pytest.mark.parametrize("size", [9000, 1_000_000])
def test_one_write_that_is_larger_than_a_fifo(server, tmp_path, before, size):
    (tmp_path / "file").write_text("x" * size)
    assert server.run(f"{before} cat {tmp_path}/file >&2; cat {tmp_path}/file").text == "x" * size


def test_the_same_with_descriptors_above_1023(serve, tmp_path):
    (tmp_path / "file").write_text("x" * 100_000)
    fill = 'ulimit -Sn 2048; for ((n = 3; n < 1100; n++)); do ((n == 10)) || eval "exec $n</dev/null"; done; exec "$@"'
    with serve(KIT, wrapper=["bash", "-c", fill, "bash"]) as server:
        assert server.run(f"cat {tmp_path}/file").text == "x" * 100_000


def test_an_idle_server_never_wakes(serve):
    needs.linux()
    with serve(KIT) as server:
        server.run("seq 100000; sleep 1000 &")

        def switches():
            threads = Path(f"/proc/{server.process.pid}/task").glob("*/status")
            with suppress(OSError):  # a thread has just ended
                return [line for thread in threads for line in thread.read_text().split("\n") if "ctxt" in line]

        def sleeps_through_a_second():
            before = switches()
            time.sleep(1)
            return before and switches() == before

        eventually(sleeps_through_a_second)


@pytest.mark.parametrize("top_level", ["", "trap : EXIT"])
@pytest.mark.parametrize("trap", ["", "trap 'echo cleaned >>ended' EXIT"])
def test_a_cancelled_call_never_runs_a_command_with_half_of_its_words(serve, write, tmp_path, top_level, trap):
    script = write(f'{top_level}\ntool_a() {{ {trap}\n mkdir -p "ran/$(echo >>begun; sleep 1000)"; }}')
    begun, ended = write("", "begun"), write("", "ended")
    with serve(script, "--cwd", tmp_path) as server:
        for count in range(1, 9):
            id = server.start_call("a")
            eventually(lambda: begun.stat().st_size == count and "sleep" in server.programs())  # noqa: B023
            server.cancel(id)
            eventually(lambda: sum(line.get("outcome") == "cancelled" for line in server.log()) == count)  # noqa: B023
    assert not (tmp_path / "ran").exists() and ended.read_text() == "cleaned\n" * 8 * bool(trap)
