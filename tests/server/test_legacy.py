"""Servers for the pure-bash SDK, unmodified."""

import json

import pytest

from tests.support import needs
from tests.support.commands import load, mcpsh
from tests.support.legacy_servers import (
    CONFIG,
    OK,
    OTHERS,
    PATHS,
    RUN,
    SERVERS,
    SOURCE,
    TOOLS,
    answers,
    expected,
    install,
    probe,
    skip_if_too_old,
    upstream,
)
from tests.support.servers import Stdio, meet


@pytest.mark.parametrize("name", SERVERS)
def test_unmodified(write, bash, name):
    skip_if_too_old(name, bash)
    assert answers(install(write, name), "2025-06-18", "--bash", bash) == expected(name)


@pytest.mark.parametrize("commit", ["2f5632c", "788019f", "7c12bab", "e4fd19c"])
def test_only_an_unchanged_upstream_core_is_stood_in_for(write, tmp_path, commit):
    needs.program("jq")
    files = {
        "assets/tools_list.json": TOOLS,
        "assets/mcpserverconfig.json": CONFIG,
        "mcpserver_core.sh": upstream(commit),
    }
    code = PATHS + SOURCE + OTHERS + probe("echo '{\"a\":'; echo '1}'")

    def went_through_the_loop(**changed):
        script = install(write, **files | {"server.sh": code + RUN} | changed)
        assert mcpsh("call", script, "probe").stdout == '{"a":\n1}\n'
        return (tmp_path / "app/mcpserver.log").exists() and not (tmp_path / "app/mcpserver.log").unlink()

    assert not went_through_the_loop()
    assert went_through_the_loop(**{"mcpserver_core.sh": upstream(commit) + b"\n# edited\n"})
    assert went_through_the_loop(**{"server.sh": code + 'read_json_file() { jq -c . "$1"; }\n' + RUN})


@pytest.mark.parametrize("name", ["plain", "main guard", "strict mode with traps", "saved on Windows"])
def test_with_upstreams_core(write, bash, name):
    script = install(write, name, **{"mcpserver_core.sh": upstream("e4fd19c"), "tools.json": "\ufeff" + TOOLS})
    assert answers(script, "2025-06-18", "--bash", bash) == expected(name)


def test_flags_override_the_old_limits(write, tmp_path):
    code = f"{meet(tmp_path, 2)}; echo met >&2; false"
    script = install(write, **{"server.sh": PATHS + SOURCE + OTHERS + probe(code) + RUN})
    with Stdio(script, "--max-concurrent", "2", "--stderr", "tail", "--cwd", tmp_path) as server:
        assert [server.finish(id).texts for id in [server.start_call("probe") for _ in range(2)]] == [["met"]] * 2


def test_the_rest_of_the_script_runs_at_shutdown(write, bash, tmp_path):
    script = install(write, **{"server.sh": PATHS + SOURCE + OTHERS + OK + RUN + 'touch "$HERE/after"'})
    with Stdio(script, "--bash", bash) as server:
        assert server.call("probe").text == "ok" and not (tmp_path / "app/after").exists()
    assert (tmp_path / "app/after").exists()


def test_unlisted_functions_stay_unlisted_when_the_list_comes_from_the_environment(write):
    script = install(write, **{"server.sh": "MCP_TOOLS_LIST_FILE=${MCP_TOOLS_LIST_FILE:-none}\n" + OTHERS + OK})
    assert list(load(script, MCP_TOOLS_LIST_FILE="tools.json").spec.tools) == ["probe", "book"]


def test_a_script_that_only_mentions_the_old_sdk_is_not_legacy(write):
    script = write(
        'tool_a() { echo "no more; run_mcp_server is gone"; }\n[[ $0 != "$BASH_SOURCE" ]] || tool_guard() { :; }'
    )
    assert list(load(script, MCP_TOOLS_LIST_FILE="/inherited").spec.tools) == ["a"]


@pytest.mark.parametrize(
    ("changed", "said"),
    [
        ({"server.sh": PATHS + 'source "$HERE/gone/mcpserver_core.sh"\n' + OK + RUN}, "server.sh:4: cannot source"),
        ({"server.sh": "set -e\n" + PATHS + 'source "$HERE/gone.sh"\n' + OK + RUN}, "gone.sh: No such file"),
        ({"server.sh": PATHS + SOURCE + OK}, "never reaches run_mcp_server"),
        ({"server.sh": OK + RUN}, "has no tool list"),
        (
            {"server.sh": PATHS.replace("tools.json", "none.json") + SOURCE + OK + RUN},
            "none.json: the file for MCP_TOOLS_LIST_FILE does not exist",
        ),
        ({"tools.json": '{\n  "tools": [,]\n}'}, "line 2 column 13"),
        ({"tools.json": '{"tools": 3}'}, "tools: Input should be a valid list"),
        ({"config.json": "[]"}, "config.json: it is not a JSON object"),
        ({"tools.json": '{"tools": [{"name": "ghost"}]}'}, "there is no function tool_ghost"),
    ],
)
def test_bad_input(write, changed, said):
    stderr = mcpsh("serve", install(write, **changed, **{"mcpserver_core.sh": upstream("e4fd19c")}), status=2).stderr
    assert said in stderr and "fix: " in stderr


def test_one_broken_entry_does_not_take_the_others_down(write):
    broken = [5, {"name": "ghost"}, {"name": "drop_everything", "inputSchema": {"properties": {"a": {"type": "text"}}}}]
    done = mcpsh("list", install(write, **{"tools.json": json.dumps({"tools": broken + json.loads(TOOLS)["tools"]})}))
    assert [line.split("\t")[0] for line in done.stdout.splitlines()] == ["probe", "book"]
    assert done.stderr.count("is not served") == 3


@pytest.mark.parametrize(
    ("script", "is_legacy"),
    [
        ('tool_a() { echo "it is gone; run_mcp_server too"; }', False),
        ("tool_a() { echo 'then source mcpserver_core.sh'; } # or; run_mcp_server", False),
        ('tool_a() { echo "Set this:\nMCP_TOOLS_LIST_FILE=tools.json\n"; }', False),
        ('source "${0%/*}/unused.sh"\ntool_a() { :; }', False),
        ('source "$(dirname "$0")/all.sh"\n' + OK + '[[ $0 == "$BASH_SOURCE" ]] && start', True),
        ('DIR=$(cd "$(dirname "${BASH_SOURCE[0]}")" && pwd)\n. "$DIR/paths.sh"\n' + OK, True),
    ],
)
def test_a_script_is_sourced_once(write, tmp_path, script, is_legacy):
    libraries = {
        "all.sh": PATHS + SOURCE + "start() { run_mcp_server; }",
        "paths.sh": PATHS,
        "unused.sh": "old() {\n  run_mcp_server\n}",
    }
    entry = install(write, **libraries, **{"server.sh": f"echo >>{tmp_path}/loads\n{script}\n"})
    assert load(entry).spec.is_legacy == is_legacy and (tmp_path / "loads").read_text() == "\n"
