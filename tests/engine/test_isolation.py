"""No ordinary way of cleaning up reaches another call, and no call can read what an earlier one was given."""

import psutil
import pytest

from mcpsh.shell.worker import TRANSITIONS, SlotEvent, SlotState
from tests.support import needs
from tests.support.servers import KIT, eventually, is_alive, pid_in

KILL_TREE = 'tree() { for child in $(pgrep -P "$1"); do tree "$child"; done; kill -9 "$1"; }'


@pytest.mark.parametrize(
    "idiom",
    [
        "trap 'kill $!' EXIT",
        "env kill -9 $!",
        "kill -9 -- -$!",
        "pkill -9 -P $!",
        "pkill -9 -P $$",
        "kill -9 $(pgrep -P $$)",
        f"{KILL_TREE}; tree $$",
        f"{KILL_TREE}; tree $!",
        "kill -9 $(jobs -p)",
        "kill -9 %%",
        "trap 'kill 0' EXIT",
        "env kill -- -$$",
    ],
)
def test_a_clean_up_idiom_stays_in_its_call(kit_on_each_bash, tmp_path, idiom):
    needs.program("pgrep")
    server = kit_on_each_bash
    hanging = [server.start_call("hang", file=str(tmp_path / name)) for name in "ab"]
    children = [pid_in(tmp_path / name) for name in "ab"]
    jobs = [int(server.run("sleep 1000 >/dev/null 2>&1 & echo $!").text) for _ in range(2)]
    for id in [server.start_call("run", code=idiom) for _ in range(4)]:  # on used slots and on new ones
        server.finish(id)
    assert all(map(is_alive, children + jobs))
    for pid in children + jobs:
        psutil.Process(pid).terminate()
    assert [server.finish(id).text for id in hanging] == ["", ""]


def test_the_inherited_last_job_is_set_and_is_nobody(serve, write):
    script = write("set -u; sleep 1000 &\ntool_a() { kill -0 $! 2>/dev/null || echo nobody; }")
    with serve(script) as server:
        assert [server.call("a").text for _ in range(4)] == ["nobody"] * 4


def test_the_scripts_exit_trap_still_knows_its_own_last_job(serve, write, tmp_path):
    script = write("sleep 1000 & echo $! >job\ntrap 'echo $! >seen' EXIT\ntool_a() { :; }")
    with serve(script, "--cwd", tmp_path) as server:
        server.call("a")
    assert (tmp_path / "seen").read_text() == (tmp_path / "job").read_text()


def test_programs_can_be_interrupted_though_the_host_was_started_as_a_job(serve):
    with serve(KIT, wrapper=["sh", "-c", 'trap "" INT QUIT; exec "$@"', "sh"]) as server:
        assert server.run("sh -c 'trap \"echo caught\" INT QUIT; kill -INT $$; kill -QUIT $$'").text == "caught\ncaught"


@pytest.mark.parametrize("padding", [0, 100_000])
def test_arguments_are_not_left_in_a_file(kit_on_each_bash, padding):
    kit_on_each_bash.call("echo", text=f"pin-4711{' ' * padding}pin-4711")
    search = 'cat "$MCP_CALL_TMPDIR"/../slot-*.request 2>/dev/null | grep -ac "pin-47[1]1" || true'
    assert kit_on_each_bash.run(search).text == "0"


def test_nothing_outlives_a_host_whose_whole_tree_is_killed(serve, tmp_path):
    with serve(KIT) as server:
        server.start_call("hang", file=str(tmp_path / "pid"))
        child = pid_in(tmp_path / "pid")
        host = psutil.Process(server.process.pid)
        for process in [host, *host.children(recursive=True)]:
            process.kill()
        server.expected_status = -9
        eventually(lambda: not is_alive(child))


def test_a_slot_can_reach_every_state_and_be_closed_in_each():
    reached = {SlotState.ORDERED}
    while new := {after for (before, _), after in TRANSITIONS.items() if before in reached} - reached:
        reached |= new
    assert reached == set(SlotState)
    assert all(TRANSITIONS[state, SlotEvent.CLOSE] is SlotState.CLOSED for state in reached - {SlotState.CLOSED})
    assert [state for state, event in TRANSITIONS if event is SlotEvent.START] == [SlotState.READY]
