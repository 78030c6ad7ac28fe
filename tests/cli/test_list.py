"""`mcpsh list`, in a pipe and in a terminal."""

import re

from tests.support.commands import in_terminal, listed, mcpsh
from tests.support.servers import KIT


def test_list():
    assert mcpsh("list", KIT, "--read-only").stdout == "echo\ttool, read-only\ttext: string\tReturn the text.\n"
    lines = mcpsh("list", KIT).stdout
    assert "confirmed\ttool, asks first\t" in lines and 'colour?: red|green = "red"' in lines
    assert listed(KIT)["serverInfo"] == {"name": "kit", "version": "1.2.3"}
    page = mcpsh("list", KIT, "--markdown").stdout
    assert (
        "| `text` | a string | yes | Any text |" in page
        and "| `stale_state` | capability | Read the current state" in page
    )


def test_it_marks_a_job_and_leaves_no_record_in_the_audit_log(write):
    audit = write("", "audit")
    lines = mcpsh("list", write("# @background\ntool_a() { :; }"), "--audit-log", audit).stdout
    assert lines.startswith("a\ttool, job\t") and not audit.read_text()


def test_a_terminal_gets_a_table_and_no_color_is_honoured():
    colour = re.compile(r"\x1b\[(\d+;)*3\d")
    assert "Description" in (shown := in_terminal("list", KIT)) and colour.search(shown)
    assert not colour.search(
        in_terminal("list", KIT, NO_COLOR="1") + in_terminal("call", KIT, "run", "code=false", NO_COLOR="1")
    )


def test_an_empty_list_says_why(write):
    assert "No tool is left by --read-only" in mcpsh("list", write("tool_a() { :; }"), "--read-only").stderr


def test_shared_parameters_in_a_file_of_their_own(write, bash):
    write("# @shared-param svc string The service\n", "shared.sh")
    script = 'source "$MCP_SCRIPT_DIR/shared.sh"\n\n# @param svc%s\ntool_a() { :; }'
    assert "svc: string" in mcpsh("list", write(script % ""), "--bash", bash).stdout
    assert "svc is a shared parameter" in mcpsh("list", write(script % " The one to stop"), status=2).stderr
