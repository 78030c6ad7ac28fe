"""Where `@scope` holds, and that one which would guard nothing stops the load."""

import pytest

from mcpsh.base.errors import ScriptError
from tests.support.commands import load, mcpsh
from tests.support.team import TEAM, Team

TOOL = "tool_a() { :; }\n"


def test_the_headers_and_the_functions_own_add_up(write):
    write("# @scope lib\n\n# @scope own\ntool_b() { :; }\ntool_c() { :; }\n", "lib.sh")
    script = write(f"# @scope all\n\nsource ./lib.sh\n# @Scope: x, y  (why)\n# @scope z # why\n{TOOL}")
    scopes = {name: " ".join(tool.scopes) for name, tool in load(script).spec.tools.items()}
    assert scopes == {"a": "all x y z", "b": "all lib own", "c": "all lib"}


@pytest.mark.parametrize(
    ("script", "library", "cause"),
    [
        (f"# @scope\n{TOOL}", "", "no scope is named"),
        (f'# @scope "admin"\n{TOOL}', "", "cannot be a scope"),
        (f"# @scopes admin\n{TOOL}", "", "Write @scope"),
        (f"# @scpoe admin\n\n{TOOL}", "", "Write @scope"),
        (f"# Drops it. @scope admin\n{TOOL}", "", "does not start its line"),
        (f"# A server. @scope admin\n\n{TOOL}", "", "does not start its line"),
        (f"# @confirm Sure? @scope admin\n{TOOL}", "", "does not start its line"),
        (f"# @readonly @scope admin\n{TOOL}", "", "does not start its line"),
        (f"{TOOL}# @scope admin\nhelper() {{ :; }}\n", "", "would guard nothing"),
        (f"{TOOL}# @scope admin\nx=1\ntool_b() {{ :; }}\n", "", "would guard nothing"),
        ("tool_b() {\n  # @scope admin\n  :\n}\n", "", "would guard nothing"),
        (f"source ./lib.sh\n{TOOL}", "# @scope admin\n\nx=1\n", "would guard nothing"),
        ("source ./lib.sh\n", f"# @scpoe admin\n\nx=1\n{TOOL}", "Write @scope"),
        ("source ./lib.sh\n", f"# @scope\n\nx=1\n{TOOL}", "no scope is named"),
        (f"MCP_TOOLS_LIST_FILE=list.json\n# @scope admin\n{TOOL}", "", "mcpsh migrate"),
        (f'# Drops it. @scope "admin"\n{TOOL}', "", "does not start its line"),
        ("tool_a() { # @scope admin\n  :\n}\n", "", "would not be read"),
        ("source ./lib.sh\n", "tool_a() { :; }  #@scope: admin\n", "would not be read"),
        (f"# @scope(admin)\n{TOOL}", "", "would not be read"),
        (f"# @ scope admin\n{TOOL}", "", "would not be read"),
        (f"# A licence.\n\n# A server.\n# @scope admin\n\n{TOOL}tool_b() {{ :; }}\n", "", "or of the whole script"),
    ],
    ids=range(21),
)
def test_a_scope_that_would_not_hold_stops_the_load(write, script, library, cause):
    write(library, "lib.sh")
    write('{"tools": [{"name": "a"}]}', "list.json")
    with pytest.raises(ScriptError, match=cause):
        load(write(script))


@pytest.mark.parametrize(
    "script",
    [
        f"# Install @scope/name.\n# @param name string As in @scope/name, with its @scope\n# @readonly for @scope/x\n{TOOL}",
        f"# See `@scope admin`.\n{TOOL}",
        f"{TOOL}# @scope admin\n# @private\ntool_b() {{ :; }}\n",
        f"{TOOL}\n# @scope admin\n# tool_b() {{ :; }}\n",
        f"{TOOL}x='\n# @scope admin\n'\n",
        "tool_a() { echo 'x # @scope admin'; }\nx=1 # @scope/name\n",
    ],
    ids=range(6),
)
def test_prose_is_no_scope(write, script):
    assert load(write(script)).spec.tools["a"].scopes == ()


def test_a_scope_holds_in_what_looks_like_a_here_document(write):
    script = write(f"usage='\nrun <<EOF\n'\n# @scope admin\n{TOOL}: <<EOF\nEOF\n")
    assert load(script).spec.tools["a"].scopes == ("admin",)


def test_scopes_that_no_caller_can_lack_get_a_warning(tmp_path):
    with Team(tmp_path) as server:
        assert "@scope" in server.logged(level="WARNING")["message"]


def test_list_shows_what_a_tool_needs():
    assert "drop\ttool, needs db:read db:write\t" in mcpsh("list", TEAM).stdout


def test_the_owner_has_every_scope(tmp_path):
    who = 'code=echo "$MCP_CALLER: $MCP_CALLER_SCOPES"'
    assert mcpsh("call", TEAM, "run", who, env={"MCP_CALLER": "ada"}).stdout == "owner: db:read db:write\n"
    assert mcpsh("call", TEAM, "drop", "table=t").stdout == "dropped t\n"
