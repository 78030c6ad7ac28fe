"""No failure reads as a success, no verdict misleads, and nothing normal is taken for a failure."""

import shutil
import subprocess
import sys

import pytest

from tests.support import needs
from tests.support.commands import mcpsh
from tests.support.servers import KIT, Stdio

MISSING = "cat: /missing: No such file or directory"
FAILING = {
    "cat /missing | mcp_rows rows": MISSING,
    "cat /missing | sort | mcp_rows rows; echo '{}' >/dev/null": MISSING,
    "cat /missing | grep x | mcp_rows rows": MISSING,
    "cat /missing |\n  sort |\n  mcp_rows rows": MISSING,
    "{ echo a; cat /missing; } | mcp_rows rows": MISSING,
    "cd / && cat /missing | mcp_rows rows": MISSING,
    '[[ -d /usr ]] && mcp_set rows "$(cat /missing)"': MISSING,
    "cat /missing | sed 's/type/test/' 2>/dev/null | mcp_rows rows": MISSING,
    "cat /missing | while read -r line; do echo $line; done | mcp_rows rows": MISSING,
    "(cd /; cat /missing | grep x | mcp_rows rows)": MISSING,
    "cat /missing | mcp_rows rows || mcp_fail stale_state Never.": MISSING,
    "(exit 22) | sort 2>/dev/null | mcp_rows rows": "exited with status 22",
    "down | mcp_rows rows": "the database is down",
    "(exit 22) | mcp_rows rows": "exited with status 22",
    "set -o pipefail; cat /missing | mcp_rows rows; true": MISSING,
    "(cat /missing | mcp_rows rows)": MISSING,
    "mcp_rows rows < <(cat /missing)": MISSING,
    'mcp_rows rows <<<"$(cat /missing)"': MISSING,
    'mcp_set rows "$(cat /missing)"': MISSING,
    "mcp_set rows $(down)": "the database is down",
    'false; mcp_set rows "$(cat /missing)"': MISSING,
    'mcp_set rows "$(echo a; cat /missing)"': MISSING,
    """eval 'mcp_set rows "$(cat /missing)"'""".replace("mcp_set", "mcp_''set"): MISSING,
}
NORMAL = {
    "grep nothing /dev/null | mcp_rows rows": [],
    "echo searching >&2; grep nothing /dev/null | mcp_rows rows": [],
    "{ echo 50% >&2; echo a; } | grep nothing | mcp_rows rows": [],
    "echo /dev/null | xargs grep nothing | mcp_rows rows": [],
    "echo searching >&2; grep nothing /dev/null | awk '\n{ print $1 }\n' |\n# a comment\nmcp_rows rows": [],
    "echo searching >&2; search | mcp_rows rows": [],
    "echo no errors yet >&2; cd / && ls /missing 2>/dev/null | mcp_rows rows": [],
    "cat /missing | mcp_rows rows || true": [],
    'echo asking >&2; mcp_set rows "$(printenv NOT_SET)"': [""],
    'cat /missing; mcp_set rows "$(printenv NOT_SET)"': [""],
    'cat /missing; mcp_set rows "$(cat /other 2>/dev/null)"': [""],
    "yes | head -n 2 | mcp_rows rows": ["y", "y"],
    "{ echo working >&2; echo a; } | mcp_rows rows": ["a"],
    "ls /missing 2>/dev/null | mcp_rows rows": [],
    "echo looking >&2; for f in /missing; do [[ -e $f ]] && echo $f; done | mcp_rows rows": [],
    "cat /missing; mcp_rows rows </dev/null": [],
    "cat /missing; (grep nothing /dev/null | mcp_rows rows)": [],
    "set -o pipefail; cat /missing | mcp_rows rows || true": [],
    "echo a | mcp_rows rows & (sleep 0.3; echo b) | mcp_rows rows & wait": ["a", "b"],
    'mcp_set rows "$(grep nothing /dev/null)"': [""],
    'cat /missing; mcp_set rows "$(grep nothing /dev/null)"': [""],
    'cat /missing; mcp_set rows ""': [""],
    'cat /missing; mcp_set rows ""; mcp_set other "$(true)"': [""],
    'mcp_set rows "$(echo inactive; exit 3)"': ["inactive"],
    'mcp_set rows "$(cat /missing 2>/dev/null)"': [""],
}
CASES = [*FAILING, *NORMAL]


@pytest.fixture(scope="module")
def fed(tmp_path_factory, bash):
    """Call the tool that has this code. Each is written out, as the text of a statement counts."""
    script, tags = tmp_path_factory.mktemp("feeds") / "tools.sh", "# @returns rows string[]\n# @returns other? string\n"
    tools = "".join(f"{tags}tool_t{number}() {{\n  {code}\n}}\n" for number, code in enumerate(CASES))
    script.write_text(
        'odd() { [[ -d / ]] && :; }\ndown() { echo "the database is down" >&2; return 1; }\nsearch() { grep x /dev/null; }\n'
        + tools
    )
    with Stdio(script, "--bash", bash) as server:
        yield lambda code: server.call(f"t{CASES.index(code)}")


@pytest.mark.parametrize("code", FAILING)
def test_a_helper_does_not_hide_the_failure_of_what_fed_it(fed, code):
    result = fed(code)
    assert result.code == "tool_error" and FAILING[code] in result.texts[0]


@pytest.mark.parametrize("code", NORMAL)
def test_nor_does_it_invent_one(fed, code):
    result = fed(code)
    assert not result["isError"] and result["structuredContent"]["rows"] == NORMAL[code]


def test_the_script_still_sees_how_its_pipeline_ended(write, bash):
    script = write("# @returns rows string[]\ntool_a() { false | mcp_rows rows; mcp_set rows $? ${PIPESTATUS[@]}; }")
    assert mcpsh("call", script, "a", "--bash", bash).stdout == '{"rows":["0","1","0"]}\n'


def test_wait_still_gives_statuses_and_lets_a_trap_run(write, bash):
    code = """set -e; (exit 3) & wait $! || echo "$?"; trap 'echo trapped' USR1
      sleep 600 >/dev/null 2>&1 & long=$!; { while sleep 0.05; do kill -USR1 $$; done; } >/dev/null 2>&1 &
      wait $long || { trap '' USR1; echo woken; }"""
    lines = mcpsh("call", write(f"tool_a() {{ {code}; }}"), "a", "--bash", bash).stdout.split()
    assert list(dict.fromkeys(lines)) == ["3", "trapped", "woken"]


def aside(stderr):
    return f"[run exited with status 0, and its stderr ended with:]\n{stderr}"


@pytest.mark.parametrize(
    ("code", "stdout", "said"),
    [
        ("cat /missing; echo done", "done", aside(MISSING)),
        ("cat /missing | grep -c x; true", "0", aside(MISSING)),
        ("kubectll apply; echo done", "done", aside("kubectll: command not found")),
        ("jqq . | sort", "", aside("jqq: command not found")),
        ("cd /missing; echo deployed", "deployed", aside("cd: /missing: No such file or directory")),
        ('"$MCP_SCRIPT_DIR/gone"; echo on', "on", aside("gone: No such file or directory")),
        ("(echo $((1 +* hush))); echo on", "on", aside("bash reported an error in the tool's own code")),
        ("printf '  at step 3 (last)\\n+ new\\n- old' >&2; echo done", "done", aside("at step 3 (last)\n+ new\n- old")),
        ("seq 500 >&2; echo done", "done", aside("\n".join(map(str, range(491, 501))))),
        (
            "(sleep 600; echo ok) &",
            "",
            "[Something that run started is still running. Its further output is not shown.]",
        ),
        ("sleep 600 >/dev/null 2>&1 & echo started", "started", ""),
    ],
)
def test_a_model_learns_what_a_terminal_would_have_shown_and_a_program_gets_stdout(model, kit, code, stdout, said):
    assert model.run(code).text == f"{stdout}\n{said}".strip()
    assert kit.run(code).texts == [stdout]


def test_stderr_stays_hidden_where_it_was_hidden(write):
    code = "tool_a() { cat /missing; kubectll; echo done; }"
    assert mcpsh("call", write(f"# @stderr hide\n{code}"), "a", "--audience", "model").stdout == "done\n"
    listed = write('{"tools": [{"name": "a"}]}', "list.json")
    legacy = write(f"MCP_TOOLS_LIST_FILE={listed}\n{code}")
    assert mcpsh("call", legacy, "a", "--audience", "model", "--stderr", "tail").stdout == "done\n"


def test_call_shows_stderr_and_all_the_output_unless_a_limit_is_set(write):
    script = write("tool_a() { seq 500000; echo note >&2; }\n# @max-output 1k\ntool_b() { seq 500000; }")
    done = mcpsh("call", script, "a")
    assert done.stdout == "".join(f"{n}\n" for n in range(1, 500_001)) and "note" in done.stderr
    assert "bytes cut" in mcpsh("call", script, "b").stdout
    assert "bytes cut" in mcpsh("call", script, "a", "--max-output", "2m").stdout


def test_status_141_is_explained(model, kit):
    for server in (model, kit):
        assert "its reader, such as `head`" in server.run("set -o pipefail; seq 500000 | head -3").texts[-1]


@pytest.mark.parametrize(
    ("code", "value", "said"),
    [
        ('cd "$at" || return 1', "nowhere", "There is no such folder: nowhere"),
        ('set -e; cd "$MCP_SCRIPT_DIR/$at"', "a/b/", "There is no such folder: a/b/"),
        ('cd "$at" || return 1', "/etc/passwd", "Not a directory: /etc/passwd"),
        ('cd "$at" || return 1', "-x", "invalid option: -x"),
        ('wc -l <"$at.txt"', "notes", "There is no such file or folder: notes"),
        ("cd /misconfigured || return 1", "fine", None),
        ('"$at"', "/missing", None),
    ],
)
def test_a_missing_file_is_the_requests_fault_if_the_request_named_it(write, bash, code, value, said):
    with Stdio(write(f"# @param at string\ntool_a() {{ {code}; }}"), "--bash", bash) as server:
        result = server.call("a", at=value)
    assert (result.code, result.texts[-1]) == ("tool_error", said) if said else result.code == "internal_error"


@pytest.mark.parametrize(
    "code",
    [
        "set -e\ntool_a() {\n  grep -q hush /dev/null\n  echo no\n}",
        "tool_a() {\n  set -euo pipefail\n  grep -q hush /dev/null\n  echo no\n}",
        "set -e\ninner() {\n  grep -q hush /dev/null\n  :\n}\ntool_a() ( false || :; inner )",
    ],
)
def test_the_operator_and_not_the_model_learns_where_errexit_struck(write, bash, code):
    script, said = write(code), "tools.sh:3: `grep -q hush /dev/null` failed with status 1"
    with Stdio(script, "--bash", bash) as server:
        result = server.call("a")
        assert said in server.record_of(result)["detail"] and "hush" not in str(result)
    assert said in mcpsh("call", script, "a", "--bash", bash, status=1).stderr


def test_finding_that_out_changes_nothing_for_the_tool(write, bash):
    script = write("""tool_a() { false word | (exit 3); echo "$? ${PIPESTATUS[*]}"; false word; echo $_; set -e; }""")
    assert mcpsh("call", script, "a", "--bash", bash).stdout == "3 1 3\nword\n"


@pytest.mark.parametrize(
    ("code", "said"),
    [
        ("ulimit -t 1; while :; do :; done", "`ulimit -t`"),
        ("ulimit -S -t 1; sh -c 'while :; do :; done' || return", "`ulimit -t`"),
        ('ulimit -f 1; head -c 99999 /dev/zero >"$MCP_CALL_TMPDIR/big" || return 1', "`ulimit -f`"),
    ],
)
def test_a_limit_that_was_hit_is_named(write, code, said):
    with Stdio(write(f"tool_a() {{ ulimit -c 0; {code}; }}")) as server:
        result = server.call("a")
    assert result.code == "tool_error" and said in result.texts[-1]


def test_no_editor_starts_unless_the_script_names_one(write, tmp_path):
    needs.program("git")
    editor = write("#!/bin/sh\nsleep 600", "editor")
    editor.chmod(0o755)
    write(f"[core]\neditor = {editor}\n[user]\nname = A\nemail = a@example.com", ".gitconfig")
    commit = 'git init -q "$MCP_CALL_TMPDIR"; cd "$MCP_CALL_TMPDIR"; git commit -q --allow-empty'
    env = {"HOME": str(tmp_path), **dict.fromkeys(("EDITOR", "VISUAL", "GIT_EDITOR", "GIT_PAGER"), str(editor))}
    with Stdio(KIT, env=env) as server:
        assert "problem with the editor" in server.run(commit).texts[0]
        assert server.run(f'export EDITOR="sed -i.old 1s/^/mine/"; {commit}; git log --format=%s').text == "mine"
    declared = write("# @env VISUAL\n\ntool_a() { echo $VISUAL; }")
    assert mcpsh("call", declared, "a", env={"VISUAL": "vi"}).stdout == "vi\n"


def test_what_python_printed_before_it_hung_is_shown(write, tmp_path):
    code = "import os, signal; print('so far'); os.kill(os.getppid(), signal.SIGTERM); os._exit(1)"
    with Stdio(KIT, env={"PYTHONUNBUFFERED": ""}) as server:
        assert server.run(f'{sys.executable} -c "{code}"; :').texts[0] == "so far"


def test_each_call_starts_in_the_folder_of_that_name(write, bash, tmp_path):
    folder, script = tmp_path / "work", write("tool_a() { cat file; }")
    write("old", "work/file")
    with Stdio(script, "--cwd", folder, "--bash", bash) as server:
        assert server.call("a").text == "old"
        folder.rename(tmp_path / "moved")
        assert server.call("a").code == "not_configured"
        for words in ("new", "newer"):
            shutil.rmtree(folder, ignore_errors=True)
            write(words, "work/file")
            assert server.call("a").text == words


@pytest.mark.parametrize(
    "line", ["MCP_CALLER=me", "export MCP_CALLER_SCOPES=all", "MCP_CALL_ID=1", "# @env MCP_CALLER?\n"]
)
def test_a_variable_that_each_call_would_replace_stops_the_load(write, line):
    assert "tools.sh:1: mcpsh sets MCP_CALL" in mcpsh("list", write(f"{line}\ntool_a() {{ :; }}"), status=2).stderr


def test_the_api_leaves_an_ignored_sigint_alone_and_its_tools_can_still_be_interrupted(write):
    program = """
import asyncio, signal, sys, mcpsh
async def main():
    async with mcpsh.Server(sys.argv[1]) as server:
        print((await server.call("a"))["content"][0]["text"], signal.getsignal(signal.SIGINT) is signal.SIG_IGN)
signal.signal(signal.SIGINT, signal.SIG_IGN)
asyncio.run(main())
"""
    script = write(f"tool_a() {{ {sys.executable} -c 'import signal; print(signal.getsignal(2) is signal.SIG_IGN)'; }}")
    assert subprocess.check_output([sys.executable, "-c", program, script], text=True) == "False True\n"


def test_a_resources_variable_cannot_climb_out_of_its_folder(write, tmp_path):
    write("page", "pages/a..b"), write("private", "secret")
    script = write('# @resource book://{page}\nresource_page() { cat "$MCP_SCRIPT_DIR/pages/$page"; }')
    assert mcpsh("call", script, "book://a..b").stdout == "page\n"
    assert 'no ".."' in mcpsh("call", script, "book://..%2Fsecret", status=1).stdout
