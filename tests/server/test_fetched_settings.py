"""`from=` on a setting: when its command runs, and what becomes of its output."""

import json

import pytest

from tests.support.commands import mcpsh
from tests.support.servers import Stdio, eventually, shortened
from tests.support.team import Team, write_callers

FETCH = "from='echo $MCP_CALLER >>runs; . ./get'"
SCRIPT = f"""
# @env TOKEN secret {FETCH}  A token

echo "loaded with <$TOKEN>"

# @param code string
tool_run() {{ eval "$code"; }}

# @env BRIEF ttl=1ms from='echo >>brief; wc -l <brief'
tool_brief() {{ echo $((BRIEF)); }}
"""


def test_calls_that_arrive_together_share_one_run_for_each_caller(write, tmp_path):
    write('sleep 0.2; printf "value-of-%s\\r\\n" "$MCP_CALLER"', "get")
    callers = write_callers(tmp_path / "callers.toml", ada="", bob="")
    with Team(tmp_path, "--callers", callers, script=write(SCRIPT)) as team:
        assert team.logged(message="script")["text"] == "loaded with <>" and not (tmp_path / "runs").exists()
        ada, bob = team.caller("ada"), team.caller("bob")
        code = 'echo "${TOKEN#value-of-}" "$(printenv TOKEN)"'
        calls = [ada.start_call("run", code=code) for _ in range(32)]
        assert {ada.finish(id).text for id in calls} == {"ada ***"}
        assert (bob.run(code).text, ada.run(code).text) == ("bob ***", "ada ***")
        assert (tmp_path / "runs").read_text().split() == ["ada", "bob"]
        assert ada.call("brief").text == "1" and eventually(lambda: ada.call("brief").text == "2")


def test_a_variable_that_is_set_wins(write, tmp_path):
    done = mcpsh("call", write(SCRIPT), "run", "code=echo ${#TOKEN}", env={"TOKEN": "given"}, cwd=tmp_path)
    assert done.stdout == "5\n" and not (tmp_path / "runs").exists()


def test_a_missing_command_is_not_blamed_on_a_file_of_ours(write):
    script = write("# @env TOKEN from='not-installed auth token'\ntool_a() { :; }")
    assert "status 127: not-installed: command not found" in mcpsh("call", script, "a", status=1).stderr


def test_a_command_that_goes_wrong_is_tried_again(write, tmp_path):
    wrapper = shortened("mcpsh.loading.fetching", COMMAND_SECONDS=1)
    with Stdio(write(SCRIPT), cwd=tmp_path, wrapper=wrapper) as server:
        for command, logged in (
            ("echo half-a-token | tee /dev/stderr; echo 'Cookie: a=b' >&2; exit 3", "status 3: ***\nCookie: ***"),
            ("echo ' '", "printed nothing"),
            ("printf 'a\\0b'", "a NUL"),
            ("echo Enter a PIN >&2; sleep 100", "did not finish in 1 s: Enter a PIN"),
        ):
            write(command, "get")
            result = server.run("touch ran")
            assert result.code == "not_configured" and "TOKEN" not in json.dumps(result)
            assert logged in server.record_of(result)["detail"] and not (tmp_path / "ran").exists()
        assert "sleep" not in server.programs()
        write("echo a-whole-token", "get")
        assert server.run("echo $TOKEN ${#TOKEN}").text == "*** 13"


@pytest.mark.parametrize(
    ("tag", "said"),
    [
        ("@env A ttl=1m", "ttl= needs from="),
        ("@env A from=a ttl=soon", "not a duration"),
        ("@env A from=a default=b", "contradicts"),
        ("@env A from=", "has no value"),
        ("@env A form='a b'", "Write from="),
        ('@env A from="cat $FILE"', "single quotes"),
        ("@env A secret from=gh auth token to=localhost", "to= comes after the text"),
        ("@env A to=https://localhost", "is no host"),
        ("@env A to=*.localhost", "is no host"),
        ("@env A to=localhost header='A: b'", "only a name"),
        ("@env A secret to=localhost", "needs a sandbox that grants localhost"),
        ("@param a string secret default=b", "show its value"),
    ],
)
def test_wrong_keys_stop_the_load(write, tag, said):
    script = write(f'echo "<${{A:0:4}}>"\n# {tag}\ntool_a() {{ :; }}')
    done = mcpsh("list", script, env={"A": "real-value"} if "to=" in tag else {}, status=2)
    assert said in done.stderr and "tools.sh:2" in done.stderr and "<real>" not in done.stderr
