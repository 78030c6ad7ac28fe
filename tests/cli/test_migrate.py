"""`mcpsh migrate`."""

import json
import os
import re
import signal
import subprocess

import pytest

from tests.support import legacy_gates as gates
from tests.support.commands import MCPSH, listed, load, mcpsh
from tests.support.legacy_servers import (
    OK,
    PATHS,
    RUN,
    SERVERS,
    SOURCE,
    answers,
    expected,
    install,
    skip_if_too_old,
    upstream,
)
from tests.support.servers import eventually


def migrate(*words, **options):
    return mcpsh("migrate", "--without-core", *words, **options)


def test_an_edited_core_needs_a_flag_and_its_functions_are_listed(write, tmp_path):
    script = gates.install(write, core="allowed() { :; }", call='allowed "$name"', drop="tool_drop() { log x; }")
    before, said = files_in(tmp_path), mcpsh("migrate", script, status=2).stderr
    listed = set(re.findall(r"mcpserver_core.sh:\d+: (\w+)", said))
    assert {"allowed", "handle_tools_call", "run_mcp_server"} <= listed and "log" not in listed
    assert "--without-core" in said and files_in(tmp_path) == before


def test_upstreams_core_needs_no_flag_unless_a_handler_may_be_replaced(write):
    core = {"mcpserver_core.sh": upstream("e4fd19c")}
    mcpsh("migrate", install(write, **core))
    code = PATHS + SOURCE + OK + "tool_book() { :; }\nif [[ $OFF ]]; then handle_tools_call() { :; }; fi\n" + RUN
    script = install(write, **core, **{"server.sh": code})
    assert "server.sh:7: handle_tools_call" in mcpsh("migrate", script, "-o", script.with_name("b.sh"), status=2).stderr


@pytest.mark.parametrize("name", SERVERS)
def test_migrated(write, tmp_path, name):
    skip_if_too_old(name)
    old, new = install(write, name), tmp_path / "elsewhere/new.sh"
    before = {file: file.read_bytes() for file in tmp_path.rglob("*") if file.is_file()}
    assert "they serve the same" in migrate(old, "-o", new).stdout
    assert {file: file.read_bytes() for file in before} == before
    assert answers(old, "2026-07-28") == answers(new, "2026-07-28") == answers(new, "2025-11-25") == expected(name)
    written = new.read_text()
    assert (
        "run_mcp" not in written
        and "handle_tools_call" not in written
        and "# @private\ntool_drop_everything" in written
    )
    assert (
        "  if [[ $1 == *13* ]]; then\n    printf 'Unlucky.\\nPick another number.\\n'\n    return 1\n  fi\n" in written
    )
    assert not load(new).spec.is_legacy


def test_identity_and_the_old_limits_are_kept(write, tmp_path):
    old = install(write)
    migrate(old)
    spec, migrated = load(old).spec, load(old.with_name("server.mcpsh.sh")).spec
    assert spec.header[:3] == migrated.header[:3] == ("Old Server", "0.2", "Be brief.")
    assert (spec.defaults, migrated.header.limits) == ((900, 2**20, 1, "hide"), (900, None, 1, "hide"))
    assert (spec.ttl_ms, spec.cache_scope) == (5, "public")
    assert "already exists" in migrate(old, status=2).stderr
    assert "already exists" in migrate(old, "-o", old, status=2).stderr
    assert "not a legacy server" in migrate(old.with_name("server.mcpsh.sh"), status=2).stderr


def test_schemas_become_tags_where_tags_can_say_them(write):
    rich = {
        "q": {"type": "string", "enum": ["a b", "c"], "default": "c"},
        "ids": {"type": "array", "items": {"type": "integer"}, "maxItems": 3},
    }
    nested = {"at": {"type": "object", "properties": {"x": {"type": "number"}}}}
    tools = [
        {
            "name": "probe",
            "title": "Probe",
            "annotations": {"readOnlyHint": True, "openWorldHint": False},
            "inputSchema": {"properties": rich},
        },
        {"name": "book", "description": "Use\n@param like so", "inputSchema": {"type": "object", "properties": nested}},
    ]
    old = install(write, **{"tools.json": json.dumps({"tools": tools})})
    migrate(old)
    new = old.with_name("server.mcpsh.sh")
    assert (
        '# @title Probe\n# @param q? string default=c enum="a b,c"\n# @param ids? integer[] max=3\n# @readonly\n# @closed-world\n'
        in new.read_text()
    )
    assert listed(new)["tools"][1]["inputSchema"] == tools[1]["inputSchema"]


@pytest.mark.parametrize(
    ("body", "is_bound"),
    [
        ('[[ $1 != *9* ]] || seats=many; echo "$seats"', False),
        ("seats=$((seats + 1)); echo $seats", False),
        ("show", False),
        ('seats=$(jq .seats <<<"$1"); show', True),
        ("local seats; show", True),
    ],
)
def test_a_parameter_is_bound_only_where_that_changes_nothing(write, body, is_bound):
    book = f"show() {{ echo $seats; }}\ntool_book() {{ {body}; }}\n"
    old = install(write, **{"server.sh": PATHS + SOURCE + OK + book + RUN})
    assert ("already uses a variable called seats" in migrate(old).stdout) != is_bound
    assert bool(load(old.with_name("server.mcpsh.sh")).spec.tools["book"].params) == is_bound


def test_a_mismatch_is_reported(write):
    script = install(
        write, **{"server.sh": PATHS + SOURCE + OK + "eval 'tool_book() { :; }; tool_secret() { :; }'\n" + RUN}
    )
    said = migrate(script, status=1).stdout
    assert "only one of the two scripts serves secret" in said and "the schema of book differs" in said
    assert not list(script.parent.glob("*mcpsh*"))


def test_the_report(write):
    book = """tool_book() {
  local count=$(echo "$1" | jq -r '.seats')
  if [[ -z $count ]]; then
    echo "Error: seats is required"
    return 0
  fi
  log INFO booked
}
handle_tools_call() { "tool_$1" "$2"; }
"""
    said = migrate(
        install(write, **{"server.sh": PATHS + SOURCE + book + "seats=1\n" + OK + RUN + "rm -f lock\n"})
    ).stdout
    for line, words in {
        6: "`jq -r .seats`",
        7: "this validates seats by hand",
        9: "`return 0` after a failure",
        13: "handle_tools_call overrides",
        17: "this ran after",
    }.items():
        assert f"server.sh:{line}: {words}" in said
    assert "mcpserver_core.sh:7: the core's log is still used" in said
    assert "server.sh:5: book keeps its JSON Schema, because the parameter seats has the name of a global" in said


def files_in(folder):
    return sorted(folder.rglob("*"))


@pytest.mark.parametrize(
    ("slots", "said"),
    [
        ({"server": "[[ -e allowed ]] || MCP_TOOLS_LIST_FILE=$here/none.json"}, "chosen at run time"),
        ({"server": "[[ $OFF ]] && MCP_TOOLS_LIST_FILE=$here/none.json"}, "chosen at run time, under a condition"),
        ({"server": "MCP_TOOLS_LIST_FILE=$here/${MODE:-tools}.json"}, "by $MODE"),
        ({"server": "m=tools\n[[ $OFF ]] && m=none\nMCP_TOOLS_LIST_FILE=$here/$m.json"}, "under a condition"),
        ({"server": "off() { MCP_TOOLS_LIST_FILE=$here/none.json; }\n[[ $OFF ]] && off"}, "by off"),
        ({"server": '[[ $OFF ]] && cp "$here/none.json" "$MCP_TOOLS_LIST_FILE"'}, "by writing the file"),
        ({"server": "MCP_TOOLS_LIST_FILE=$here/none.json"}, "nothing to port"),
        ({"drop": '[[ $OFF ]] || source "$here/more.sh"', "more": gates.DROP}, "whether this file is sourced"),
        ({"drop": '[[ $ON ]] && source "$here/more.sh"', "more": gates.DROP}, "whether this file is sourced"),
        ({"drop": 'source "$here/more.sh"', "more": f"[[ $OFF ]] && return\n{gates.DROP}"}, "skip the rest"),
        ({"run": "main() { local MARK=x; run_mcp_server; }\nmain"}, "local to main"),
        (
            {"between": "hidden() { echo $((a) | (b)); }\ntool_secret() { :; }"},
            "server.sh:6: mcpsh cannot parse",
        ),
    ],
)
def test_what_a_port_cannot_keep_is_refused(write, tmp_path, slots, said):
    script, before = gates.install(write, **slots), files_in(tmp_path)
    assert said in migrate(script, "-o", tmp_path / "new/port.sh", status=2).stderr
    assert files_in(tmp_path) == before


@pytest.mark.parametrize(
    "slots",
    [
        {"run": "if [[ -z $OFF ]]; then run_mcp_server; else exit 1; fi"},
        {"run": "[[ $OFF ]] || ( run_mcp_server )"},
        {"between": "[[ $OFF ]] && unset -f tool_drop"},
        {
            "drop": 'tool_drop() { [[ $MODE == safe ]] || echo "drop $1" >>$RAN; }',
            "run": "MODE=${OFF:+safe} run_mcp_server",
        },
        {
            "drop": 'source "$here/more.sh"',
            "more": f"[[ $SEEN ]] && return\nSEEN=1\n[[ $OFF ]] || {{\n{gates.DROP}\n}}",
        },
    ],
)
def test_a_port_keeps_a_switch(write, slots):
    script = gates.install(write, **slots)
    migrate(script)
    port, env = script.with_name("server.mcpsh.sh"), {"RAN": str(script.with_name("ran"))}
    mcpsh("call", port, "drop", env=env)
    subprocess.run([MCPSH, "call", port, "drop"], env=os.environ | env | {"OFF": "1"}, capture_output=True)
    assert script.with_name("ran").read_text() == "drop {}\n"


@pytest.mark.parametrize("server", ["", 'echo "$MCP_TOOLS_LIST_FILE"'])
def test_a_port_does_not_ignore_a_list_from_the_environment(write, server):
    script = gates.install(write, server=server)
    script.write_text(script.read_text().replace("=$here/tools.json", "=${MCP_TOOLS_LIST_FILE:-$here/tools.json}"))
    other = {"MCP_TOOLS_LIST_FILE": str(script.with_name("none.json"))}
    assert "by $MCP_TOOLS_LIST_FILE" in migrate(script, env=other, status=2).stderr
    migrate(script)
    assert "no longer chooses" in mcpsh("list", script.with_name("server.mcpsh.sh"), env=other, status=2).stderr


def test_tests_for_the_core_do_not_stop_the_port(write):
    checks = """declare -F run_mcp_server || exit 1
type run_mcp_server &>/dev/null || { echo "no core" >&2; exit 1; }
if ! command -v handle_tools_call >/dev/null; then exit 1; fi
[[ $(type -t run_mcp_server) == function ]] || exit 1
declare -f log process_request >/dev/null || exit 1
for needed in log run_mcp_server; do declare -F "$needed" || exit 1; done
core=$here/mcpserver_core.sh
[[ -f $core ]] || exit 1
if [ ! -r "$(dirname "$0")/mcpserver_core.sh" ]; then exit 1; fi
declare -F run_mcp_server >/dev/null || source "$core"
"""
    script = gates.install(write, server=checks)
    migrate(script)
    script.with_name("mcpserver_core.sh").unlink()
    assert list(load(script.with_name("server.mcpsh.sh")).spec.tools) == ["look", "drop"]


def test_a_port_that_does_not_load_is_not_written(write, tmp_path):
    script, before = gates.install(write, server="[[ $MCP_SCRIPT_DIR == */app ]] || exit 7"), files_in(tmp_path)
    said = migrate(script, "-o", tmp_path / "new/deep/port.sh", status=1).stdout
    assert "port.sh:" in said and "  > [[ $MCP_SCRIPT_DIR" in said and files_in(tmp_path) == before


@pytest.mark.parametrize("number", [signal.SIGINT, signal.SIGTERM, signal.SIGHUP])
def test_an_interrupted_migration_leaves_nothing(write, tmp_path, number):
    script = gates.install(write, server='[[ $MCP_SCRIPT_DIR == */app ]] || { touch "$here/loading"; sleep 600; }')
    with subprocess.Popen([MCPSH, "migrate", "--without-core", script, "-o", tmp_path / "new/port.sh"]) as process:
        eventually(script.with_name("loading").exists)
        process.send_signal(number)
    assert process.returncode and not (tmp_path / "new").exists()
