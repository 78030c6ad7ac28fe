"""$MCP_STATE_DIR."""

import shutil
from pathlib import Path

import pytest

from tests.support.commands import mcpsh
from tests.support.servers import Stdio

COUNT = 'echo >>"$MCP_STATE_DIR/calls"; echo $(($(wc -l <"$MCP_STATE_DIR/calls")))'
SCRIPT = f"tool_count() {{ {COUNT}; }}\n# @background\ntool_later() {{ {COUNT}; }}\ntool_where() {{ printenv MCP_STATE_DIR; }}\n"


@pytest.fixture
def call(tmp_path):
    def run(script, *words, status=0, **env):
        done = mcpsh("call", script, *words, env={"XDG_STATE_HOME": str(tmp_path / "state")} | env, status=status)
        return done.stderr if status else done.stdout.strip()

    return run


def test_it_lasts_and_is_apart_for_each_script_and_caller(call, write, tmp_path):
    script = write(SCRIPT)
    assert [call(script, tool) for tool in ("count", "later", "count")] == ["1", "2", "3"]
    assert [call(script, tool, "--as", "ada") for tool in ("later", "count")] == ["1", "2"]
    assert call(write(SCRIPT, "other/tools.sh"), "count") == "1"
    twice = write('[[scripts]]\npath = "tools.sh"\nprefix = "staging_"', "server.toml")
    assert call(twice, "staging_count") == "1"
    own = Path(call(script, "where"))
    folders = {Path(call(script, "where", "--as", name)) for name in ("..", "../a", "/" * 255, "Owner", "ada")}
    assert len(folders | {own}) == 6 and {folder.parent for folder in folders} == {own.parent}
    assert own.is_relative_to(tmp_path / "state/mcpsh")
    assert {folder.stat().st_mode & 0o777 for folder in (own, *own.parents[:3])} == {0o700}


def test_it_is_made_only_for_a_script_that_needs_it(call, write, tmp_path):
    assert call(write("tool_a() { env | grep -c '^MCP_STATE' || :; }"), "a") == "0"
    where = "tool_a() { echo $MCP_STATE_DIR; }"
    assert call(write(where), "a", MCP_STATE_DIR="/theirs") == "/theirs"
    assert call(write(f"MCP_STATE_DIR=${{MCP_STATE_DIR:-/old}}\nlog=$MCP_STATE_DIR/log\n{where}"), "a") == "/old"
    assert call(write(f"# @env MCP_STATE_DIR default=/declared\n{where}"), "a") == "/declared"
    assert not (tmp_path / "state").exists()


def test_it_is_never_empty_in_silence(call, write):
    assert "tools.sh:1: $MCP_STATE_DIR is empty here" in call(
        write(f'a="$MCP_STATE_DIR/a"\n{SCRIPT}'), "count", status=2
    )
    assert "Set XDG_STATE_HOME" in call(write(SCRIPT), "count", status=1, XDG_STATE_HOME="/dev/null")


def test_it_is_made_again_after_it_has_been_deleted(bash, write):
    with Stdio(
        write(f"tool_count() {{ {COUNT}; }}\ntool_where() {{ echo $MCP_STATE_DIR; }}"), "--bash", bash
    ) as server:
        server.call("count")
        shutil.rmtree(server.call("where").text)
        assert server.call("count").text == "1"
