"""A resident shell, from its top-level code to the end of all that it started."""

import os
import signal
import subprocess

import pytest

from mcpsh.shell import process_tree
from tests.support import needs
from tests.support.sandboxes import IS_SANDBOXED
from tests.support.servers import KIT, Stdio, eventually, is_alive, pid_in


def test_a_hostile_script_cannot_break_the_runtime(serve, write):
    script = write(
        """
set -euo pipefail -C -a
shopt -s expand_aliases nocasematch nullglob
alias exit='echo aliased'
printf() { echo wrong; }; read() { return 9; }; wait() { :; }; trap() { :; }; eval() { :; }
readonly IFS=x
TMOUT=1
declare -i amount
# @param amount string
# @param maybe? string
tool_show() { echo "$amount|$maybe|$1"; mcp_log info fine; }
tool_strict() { false | true; echo reached; }
tool_unset() { echo "$never_set"; }
[[ ${BASH_SOURCE[0]} == "$0" ]] && echo "the main guard fired" >"$MCP_SCRIPT_DIR/fired"
""".replace("declare -i amount", "((BASH_VERSINFO[0] < 4)) || declare -i amount")
    )
    with serve(script, env={"maybe": "leftover"}) as server:
        assert server.call("show", amount="1+x1").text == '1+x1||{"amount":"1+x1"}'
        assert server.call("strict").texts == ["strict exited with status 1 and no output."]
        assert server.call("unset").code == "internal_error"
    assert not script.with_name("fired").exists()


def test_top_level_code_and_its_exit_trap_run_once(serve, write, tmp_path):
    script = write("echo start >>events; trap 'echo stop >>events' EXIT; echo hello\ntool_a() { cat events; }\n")
    with serve(script, "--cwd", tmp_path) as server:
        assert [server.call("a").text for _ in range(3)] == ["start"] * 3
        server.logged(message="script", text="hello")
    assert (tmp_path / "events").read_text() == "start\nstop\n"


def test_the_environment_is_inherited_less_our_own_variables():
    with Stdio(KIT, env={"OTHER": "kept", "MCPSH_TIMEOUT": "50"}) as server:
        said = server.run('echo "${OTHER-gone} ${MCPSH_TIMEOUT-gone} $MCP_SCRIPT_DIR"').text
    assert said == f"{'gone' if IS_SANDBOXED else 'kept'} gone {KIT.parent}"


@pytest.mark.parametrize("sent", [signal.SIGKILL, signal.SIGTERM, signal.SIGINT, signal.SIGHUP])
def test_nothing_outlives_the_host(serve, tmp_path, sent):
    with serve(KIT) as server:
        job = server.run("(trap '' TERM; sleep 1000) & echo $!").text
        id = server.start_call("hang", file=str(tmp_path / "pid"))
        child = pid_in(tmp_path / "pid")
        assert is_alive(job)
        server.process.send_signal(sent)
        if sent == signal.SIGKILL:
            server.expected_status = -sent
        else:
            assert "shutting down" in server.finish(id).texts[0]
        server.process.wait()
    assert not is_alive(job) and not is_alive(child)


def test_a_process_that_left_with_setsid_is_spared():
    needs.program("setsid")
    with Stdio(KIT) as server:
        pid = int(server.run("env -u TMPDIR setsid sleep 100 >/dev/null 2>&1 & echo $!; sleep 0.2").text)
    assert is_alive(pid)
    os.kill(pid, signal.SIGKILL)


def test_ps_finds_a_session_as_proc_does():
    """macOS has only the first way."""
    needs.program("/bin/ps")
    with subprocess.Popen(["sleep", "100"], start_new_session=True) as child:
        asleep = child.pid, os.getpid(), child.pid, b"sleep", False
        try:
            for find in (process_tree.from_ps, process_tree.in_session):
                eventually(lambda find=find: [each[:5] for each in find(child.pid)] == [asleep])
        finally:
            child.kill()
