"""Several scripts in one server, and the header of a sourced file."""

import os
import signal

import pytest

from tests.support.commands import listed, load, mcpsh
from tests.support.servers import Stdio, accept, eventually, meet

ONE = """# @server one 1.0
# @instructions Use a.
# @timeout 300ms
# @env PIN default=pin-4711 secret
set -u
WHO=one
# @param code string
tool_a() { eval "$code"; }
"""
TWO = '# @server two 2.0\n# @instructions Use b.\nWHO=two\n# @param code string\ntool_b() { eval "$code"; }\n'


@pytest.fixture
def scripts(write):
    return write(ONE, "one.sh"), write(TWO, "other/two.sh")


def test_each_script_keeps_its_own_shell_header_options_and_globals(transport, revision, scripts):
    with transport(*scripts, revision=revision) as server:
        assert [tool["name"] for tool in server.result("tools/list")["tools"]] == ["a", "b"]
        code = 'echo "$WHO ${-//[^u]} ${MCP_SCRIPT_DIR##*/} ${PIN:+set}"'
        assert server.run(code, "b").text == "two  other "
        assert server.run("sleep 0.4; echo pin-4711", "b").text == "***"
        assert server.run("sleep 100", "a").code == "timeout"
        assert eventually(lambda: server.run(code, "a").texts[0] == f"one u {scripts[0].parent.name} set")


def test_the_servers_identity(scripts, write):
    both = listed(*scripts)
    assert (both["serverInfo"], both["instructions"]) == (
        {"name": "one-two", "version": "0.0.0"},
        "one: Use a.\ntwo: Use b.",
    )
    alone = listed(write('[[scripts]]\npath = "one.sh"', "a.toml"))
    assert (alone["serverInfo"], alone["instructions"]) == ({"name": "one", "version": "1.0"}, "Use a.")
    named = listed(write('name = "ops"\nversion = "3"\ninstructions = "Go."\n[[scripts]]\npath = "one.sh"', "a.toml"))
    assert (named["serverInfo"], named["instructions"]) == ({"name": "ops", "version": "3"}, "Go.")


@pytest.mark.parametrize("command", [["serve"], ["list"], ["install", "--client", "cursor", "--print"]])
@pytest.mark.parametrize(
    ("block", "said"),
    [("#", "the tool same"), ("# @prompt", "the prompt tool_same"), ("# @resource a://b", "the resource a://b")],
)
def test_a_shared_name_stops_the_load_and_names_both_places(write, tmp_path, command, block, said):
    trap = f"trap 'echo >>{tmp_path}/ended' EXIT"
    one, two = (
        write(f"{trap}{gap}\n{block}\ntool_same() {{ :; }}", name) for gap, name in (("", "1.sh"), ("\n", "2.sh"))
    )
    stderr = mcpsh(*command, one, two, status=2).stderr
    assert f"{two}:4: {said} is already served from {one}:3\n  fix: " in stderr
    assert (tmp_path / "ended").read_text() == "\n\n"


def test_the_problems_of_all_scripts_come_at_once(write, scripts, tmp_path):
    stderr = mcpsh("serve", write("tool_x() {", "x.sh"), *scripts, tmp_path / "none.sh", status=2).stderr
    assert "x.sh:2: syntax error" in stderr and "none.sh: cannot read the script" in stderr


def test_a_script_that_dies_or_reloads_leaves_the_others_alone(scripts, write, tmp_path):
    with Stdio(*scripts, "--watch", "--cwd", tmp_path) as server:
        shell = server.run("echo $$", "b").text
        running = server.start_call("b", code="touch began; until [ -e go ]; do sleep 0.02; done; echo done")
        eventually((tmp_path / "began").exists)
        write("tool_a() { echo $$; }", "one.sh")
        server.logged(message="reloaded")
        os.kill(int(server.call("a").text), signal.SIGKILL)
        server.logged(level="WARNING", script=str(scripts[0]))
        assert server.call("a").text
        write("tool_a() { :; }; exit 1", "one.sh")
        server.logged(level="ERROR")
        (tmp_path / "go").touch()
        assert (server.finish(running).text, server.run("echo $$", "b").text) == ("done", shell)


def test_a_tool_can_move_to_another_script_in_either_order(write):
    one, two = write("tool_a() { :; }; tool_moved() { echo one; }", "1.sh"), write("tool_b() { :; }", "2.sh")
    with Stdio(one, two, "--watch") as server:
        server.call("b")
        write("tool_b() { :; }; tool_moved() { echo two; }", "2.sh")
        assert "already served" in server.logged(level="ERROR")["detail"]
        assert server.call("moved").text == "one"
        write("tool_a() { :; }", "1.sh")
        server.logged(message="reloaded", script=str(two))
        assert server.call("moved").text == "two"


def test_two_scripts_can_swap_their_names(write):
    first, second = write("tool_a() { echo 1; }", "1.sh"), write("tool_b() { echo 2; }", "2.sh")
    with Stdio(first, second, "--watch") as server:
        assert server.call("a").text == "1"
        write("tool_b() { echo 1; }", "1.sh")
        server.logged(level="ERROR")
        write("tool_a() { echo 2; }", "2.sh")
        for script in (first, second):
            server.logged(message="reloaded", script=str(script))
        assert [server.call(name).text for name in "ab"] == ["2", "1"]


def test_a_confirmation_is_good_for_one_copy_of_a_script_only(write):
    write("# @confirm\ntool_drop() { echo dropped; }")
    config = write("".join(f'[[scripts]]\npath = "tools.sh"\nprefix = "{p}"\n' for p in ("test_", "live_")), "a.toml")
    with Stdio(config) as server:
        asked = server.call("test_drop")
        assert asked["inputRequests"]["confirm"]["params"]["message"] == "Run test_drop?"
        answer = {"inputResponses": {"confirm": accept(confirm=True)}, "requestState": asked["requestState"]}
        assert "not issued" in server.error("tools/call", name="live_drop", **answer)["message"]
        assert server.result("tools/call", name="test_drop", **answer).text == "dropped"


def test_one_scripts_concurrency_does_not_hold_up_another(write, tmp_path):
    scripts = [write(f"# @concurrency 1\n\ntool_{name}() {{ {meet(tmp_path, 2)}; }}", f"{name}.sh") for name in "ab"]
    with Stdio(*scripts) as server:
        assert [server.finish(id).text for id in [server.start_call(name) for name in "ab"]] == ["", ""]


LIBRARY = """#!/bin/bash
# The library.
# @stderr hide
# @max-output 20
# @env PLACE default=here

tool_first() { echo private >&2; false; }
tool_long() { printf %0100d 0; }
# @max-output 200
tool_own() { printenv PLACE; printf %0100d 0; }
"""


def test_the_header_of_a_sourced_file_holds_for_its_functions(write):
    write(LIBRARY, "lib.sh")
    write("# @requires not-installed\n\ntool_needy() { :; }\ntool_needy_too() { :; }", "needy.sh")
    main = 'source "$MCP_SCRIPT_DIR/lib.sh"; source "$MCP_SCRIPT_DIR/needy.sh"\ntool_main() { echo "[${PLACE-}]" >&2; tool_long; false; }'
    with Stdio(write("# @max-output 150\n\n" + main)) as server:
        assert server.result("tools/list")["tools"][0]["description"] == "The library."
        assert server.call("first").texts == ["first exited with status 1 and no output."]
        assert "80 of 100 bytes cut" in server.call("long").text
        assert server.call("own").text == "here\n" + "0" * 100
        assert server.call("needy").code == server.call("needy_too").code == "not_configured"
        assert server.call("main").texts == ["0" * 100, "[]"]


@pytest.mark.parametrize(
    ("library", "said"),
    [
        ("# @stderr hid\n", "lib.sh:1: 'hid' is not a mode"),
        ("# @stderr hid\nset -u\n", "lib.sh:1: 'hid' is not a mode"),
        ("# @requires bash 4.0 or later\nset -u\n", "lib.sh:1: @requires cannot check a version"),
        ("# @env region\nset -u\n# @param region? string\n", "lib.sh:3: the parameter region has the name of an @env"),
    ],
)
def test_a_wrong_tag_in_a_sourced_header_stops_the_load(write, library, said):
    write(library + "tool_a() { :; }", "lib.sh")
    assert said in mcpsh("list", write('source "$MCP_SCRIPT_DIR/lib.sh"'), status=2).stderr


@pytest.mark.parametrize(
    ("stray", "said"),
    [
        ("@progress 80% done", "tools.sh:2: '80% done' is not a mode"),
        ("@ok-status 1\nset -u\n#", "tools.sh:2: @ok-status does nothing here"),
        ("@title A\n# @title B\nset -u\n#", "tools.sh:3: @title is already given"),
    ],
)
def test_a_stray_tag_in_the_header_stops_the_load(write, stray, said):
    script = write(f"# @env WORD default=kept\n# {stray}\n\ntool_a() {{ :; }}\ntool_b() {{ echo $WORD; }}")
    assert said in mcpsh("list", script, status=2).stderr


def test_a_scripts_opening_comment_may_describe_its_own_arguments(write):
    assert load(write("# Usage.\n# @param $1 the folder\nset -u\ntool_a() { :; }")).spec.tools


def test_the_header_of_a_library_that_serves_nothing_is_left_alone(write):
    write("# @timeout whenever\n# @requires bash 4\n\nhelp() { :; }", "lib.sh")
    loaded = load(write('source "$MCP_SCRIPT_DIR/lib.sh"\ntool_a() { :; }'))
    assert not loaded.spec.warnings and not loaded.all_missing()
