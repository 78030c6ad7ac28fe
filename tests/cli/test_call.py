"""`mcpsh call`, in a pipe and in a terminal."""

import json
import re
import signal
import subprocess

import pytest

from tests.support.commands import MCPSH, in_terminal, mcpsh
from tests.support.servers import KIT, is_alive, pid_in


def test_values_are_typed_by_the_schema():
    done = mcpsh(
        "call", KIT, "book", "numTickets=2", "seats=1", "seats=2", "branch=a=1", "window=true", "--args", '{"price": 3}'
    )
    assert json.loads(done.stdout) == {
        "price": 3,
        "numTickets": 2,
        "seats": [1, 2],
        "branch": "a=1",
        "window": True,
        "colour": "red",
    }
    assert done.stderr == ""


def test_json_output_is_the_clients_result():
    assert json.loads(mcpsh("call", KIT, "structured", "code=mcp_set count 1", "--json").stdout)[
        "structuredContent"
    ] == {"count": 1}


def test_a_failure_shows_the_models_text_then_stderr_and_the_level():
    done = mcpsh("call", KIT, "hidden", "code=echo out; echo err >&2; false", status=1)
    assert (done.stdout, done.stderr) == ("out\n", "--- stderr\nerr\n--- tool_error, logged at INFO\n")
    assert "internal_error, logged at ERROR" in mcpsh("call", KIT, "run", "code=no_such_program", status=1).stderr


def test_a_terminal_shows_stderr_once():
    assert in_terminal("call", KIT, "run", "code=echo oops >&2; false").count("oops") == 1


def test_a_success_shows_stderr_too():
    assert mcpsh("call", KIT, "run", "code=echo chatter >&2").stderr == "--- stderr\nchatter\n"
    assert "mcp_progres: command not found" in mcpsh("call", KIT, "run", "code=mcp_progres 1; echo done").stderr


@pytest.mark.parametrize(
    ("words", "said"),
    [
        (["ecko"], "Did you mean echo?"),
        (["echo", "hello"], "not NAME=VALUE"),
        (["echo", "{}"], "Give JSON with --args"),
        (["echo", "text=a", "text=b"], "not an array"),
        (["echo", "--args", "{"], "not JSON"),
        (["echo", "--args", "[]"], "JSON object"),
    ],
)
def test_a_wrong_command_line(words, said):
    assert said in mcpsh("call", KIT, *words, status=2).stderr


def test_trace(bash):
    done = mcpsh("call", KIT, "run", "code=mcp_progress 1; echo $KIT_SECRET", "--trace", "--bash", bash)
    assert re.search(r"^\++ kit\.sh:\d+: echo \*\*\*$", done.stderr, re.MULTILINE) and "__mcpsh" not in done.stderr


def test_progress_and_questions_in_a_pipe():
    done = mcpsh(
        "call",
        KIT,
        "confirmed",
        "what=it",
        "code=mcp_ask n Count? int; mcp_progress $n 9 Going; echo $n",
        stdin="y\nmany\n4\n",
    )
    assert done.stdout == "4\n"
    assert all(words in done.stderr for words in ("Really delete it?", 'got "many"', "progress: 4/9 Going"))
    assert "declined" in mcpsh("call", KIT, "confirmed", "what=it", "code=echo ran", status=1).stdout


def test_progress_and_questions_in_a_terminal():
    shown = in_terminal(
        "call", KIT, "confirmed", "what=it", "code=mcp_progress 1 2 '[b]Copying'; sleep 0.5; echo ran", typed="y\n"
    )
    assert all(words in shown for words in ("Really delete it?", "50%", "[b]Copying", "ran"))


def test_ctrl_c_stops_the_call(tmp_path):
    with subprocess.Popen([MCPSH, "call", KIT, "hang", f"file={tmp_path}/pid"], stderr=subprocess.PIPE) as process:
        child = pid_in(tmp_path / "pid")
        process.send_signal(signal.SIGINT)
        assert (process.communicate()[1], process.returncode) == (b"", 130)
    assert not is_alive(child)


def test_attachments_are_saved_without_overwriting(write, tmp_path):
    write("mine", "a.txt")
    mcpsh(
        "call",
        KIT,
        "run",
        "code=mcp_attach <(echo new) --uri x://../../a.txt; mcp_attach <(printf 'GIF89a\\377')",
        cwd=tmp_path,
    )
    assert {file.name: file.read_bytes() for file in tmp_path.iterdir()} == {
        "a.txt": b"mine",
        "a-2.txt": b"new\n",
        "run.gif": b"GIF89a\xff",
    }


def test_prompts_and_resources(write):
    script = write(
        "tool_a() { echo tool; }\n# @prompt\n# @param x string\nprompt_a() { echo $x; }\n# @resource r://{id}\nr() { echo $id; return $id; }"
    )
    assert mcpsh("call", script, "a", "x=hi", "--prompt").stdout == "user:\nhi\n"
    assert [mcpsh("call", script, f"r://{id}", status=id).stdout for id in (0, 1)] == ["0\n", "1\n"]
    assert mcpsh("list", script).stdout == "a\ttool\t\t\na\tprompt\tx: string\t\nr://{id}\tresource\t\t\n"


SHOP = """\
# Book seats.
# @param show string enum=owl,tide     The show
# @param seats integer default=1 max=4  How many
# @param note? string
# @returns who string  The caller
# @scope shop:write
tool_book() { mcp_set who "$MCP_CALLER $MCP_CALLER_SCOPES"; }

# @background
# @scope shop:write
tool_later() { echo "$MCP_CALLER"; }

# @resource shop://{page}
resource_page() { :; }
"""
HELP = """\
Usage: mcpsh call tools.sh book show=VALUE [seats=VALUE] [note=VALUE]

  Book seats.

  Needs shop:write

Parameters:
  show   The show  [one of "owl", "tide"; required]
  seats  How many  [an integer, at most 4; default 1]
  note   [a string; optional]

Returns:
  who  The caller  [a string; required]
"""


def test_the_help_of_one_tool(write, tmp_path):
    write(SHOP)
    assert mcpsh("call", "tools.sh", "book", "show=owl", "--help", cwd=tmp_path).stdout == HELP
    assert "tools.sh shop://{page}" in mcpsh("call", "-h", "tools.sh", "shop://a", cwd=tmp_path).stdout
    assert "Did you mean book?" in mcpsh("call", "tools.sh", "boko", "--help", cwd=tmp_path, status=2).stderr
    assert "--trace" in mcpsh("call", "tools.sh", "--help", cwd=tmp_path).stdout


def test_a_call_as_another_caller(write, tmp_path):
    audit = tmp_path / "audit"
    call = "call", write(SHOP), "--audit-log", audit, "--store", tmp_path / "store"
    assert "permission_denied" in mcpsh(*call, "book", "show=owl", "--as", "ada", status=1).stderr
    allowed = "--as", "ada", "--scope", "shop:write", "--scope", "other"
    assert json.loads(mcpsh(*call, "book", "show=owl", *allowed).stdout) == {"who": "ada other shop:write"}
    assert mcpsh(*call, "later", *allowed).stdout == "ada\n"
    records = [json.loads(line) for line in audit.read_text().splitlines()]
    assert len(records) > 5 and {(each["caller"], each["made_by"]) for each in records} == {("ada", "owner")}
    mcpsh(*call, "book", "show=owl")
    assert "made_by" not in audit.read_text().splitlines()[-1]
    assert "needs --as" in mcpsh(*call, "book", "--scope", "a", status=2).stderr
    assert "cannot be the name" in mcpsh(*call, "book", "--as", "a\nb", status=2).stderr
