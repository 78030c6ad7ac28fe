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


@pytest.mark.parametrize(
    "top_level",
    [
        'rm -r "$MCP_STATE_DIR$PWD/kept"',
        'if true; then\n  a=${MCP_STATE_DIR}\nfi\nrm -r "$a$PWD/kept"',
        "printf '%s' a >\"$MCP_STATE_DIR$PWD/kept\"",
        'clean() { rm -r "$MCP_STATE_DIR$PWD/kept"; }\nclean',
        'where() { echo "$MCP_STATE_DIR$PWD"; }\nrm -r "$(where)/kept"',
        'for i in {1..999}; do a=$i; done\nrm -r "$MCP_STATE_DIR$PWD/kept"',
        'set -eu\nmkdir "$MCP_STATE_DIR$PWD/made"',
    ],
    ids=["plain", "indented", "after quotes", "in a function", "in a subshell", "after a long loop", "strict"],
)
def test_using_it_during_the_load_is_refused_and_does_no_harm(bash, write, tmp_path, top_level):
    kept = write("as it was", "kept")
    done = mcpsh("list", write(f"{top_level}\n{SCRIPT}"), "--bash", bash, "--cwd", tmp_path, status=2)
    assert "$MCP_STATE_DIR is used while the script loads" in done.stderr
    assert kept.read_text() == "as it was" and not (tmp_path / "made").exists()


def test_the_refusal_names_the_line(call, write):
    assert "tools.sh:2: $MCP_STATE_DIR is used" in call(write(f'\na="$MCP_STATE_DIR/a"\n{SCRIPT}'), "count", status=2)


@pytest.mark.parametrize(
    "top_level",
    [
        'clean() { rm -r "$MCP_STATE_DIR$PWD/kept"; }\ntrap clean EXIT',
        "[[ -z $MCP_STATE_DIR ]]; a=${MCP_STATE_DIR:-none} b=$MCP_STATE_DIRS c='$MCP_STATE_DIR' d=\\$MCP_STATE_DIR",
        "cat >helper <<'END'\necho $MCP_STATE_DIR\nEND",
        "eval 'tool_b() { echo $MCP_STATE_DIR; }'",
    ],
    ids=["exit trap", "not expanded", "here-document", "eval"],
)
def test_naming_it_during_the_load_is_harmless(bash, write, tmp_path, top_level):
    kept = write("as it was", "kept")
    assert "count" in mcpsh("list", write(f"{top_level}\n{SCRIPT}"), "--bash", bash, "--cwd", tmp_path).stdout
    assert kept.exists()


def test_a_folder_that_cannot_be_made_fails_the_call(call, write):
    assert "Set XDG_STATE_HOME" in call(write(SCRIPT), "count", status=1, XDG_STATE_HOME="/dev/null")


def test_it_is_made_again_after_it_has_been_deleted(bash, write):
    with Stdio(
        write(f"tool_count() {{ {COUNT}; }}\ntool_where() {{ echo $MCP_STATE_DIR; }}"), "--bash", bash
    ) as server:
        server.call("count")
        shutil.rmtree(server.call("where").text)
        assert server.call("count").text == "1"


def test_an_empty_setting_of_that_name_is_no_folder(call, write, tmp_path):
    script = write(f"# @env MCP_STATE_DIR? Where\n\n{SCRIPT}")
    assert Path(call(script, "where")).is_relative_to(tmp_path / "state")


def test_a_server_that_a_tool_starts_has_folders_of_its_own(call, write):
    outer = call(write(SCRIPT, "outer.sh"), "where", "--as", "ada")
    assert call(script := write(SCRIPT), "where", MCP_STATE_DIR=outer) == call(script, "where") != outer
