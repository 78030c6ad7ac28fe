"""What the commands refuse or warn of before anything can go wrong."""

import subprocess
import sys

import pytest

from tests.support.commands import mcpsh


@pytest.mark.parametrize("command", [["list"], ["serve"], ["call", "a"], ["migrate"]])
def test_a_script_that_cannot_define_a_tool_is_not_run(write, tmp_path, command):
    script = write("#!/bin/bash\n# Like the source says, this is no tool_.\nfind . -name none\ntouch ran\n")
    assert "defines no tools" in mcpsh(command[0], script, *command[1:], status=2, cwd=tmp_path).stderr
    assert not (tmp_path / "ran").exists()


@pytest.mark.parametrize(
    "line",
    [
        "source lib.sh",
        'source "$(dirname "$0")/lib.sh"; tool_dir=/opt; echo "$MCP_HOME"',
        'eval "$(echo :)"',
        'source "./$1.sh"',
        "# @param $1 The folder\n# @stderr What went wrong",
    ],
)
def test_an_ordinary_script_is_not_run(write, tmp_path, line):
    write("helper() { :; }\nsource ./prune.sh", "lib.sh")
    write("tool_a() { :; }")
    script = write(f"touch ran\n{line}", "prune.sh")
    assert "`# @server NAME`" in mcpsh("list", script, status=2, cwd=tmp_path).stderr
    assert not (tmp_path / "ran").exists()


@pytest.mark.parametrize(
    "code",
    [
        'for file in "$MCP_SCRIPT_DIR"/lib/*.sh; do source "$file"; done',
        'for name in a; do\n  . "${BASH_SOURCE[0]%/*}/lib/$name.sh"\ndone',
        'files=("$MCP_SCRIPT_DIR"/lib/{a,a}.sh)\nfor each in "${files[@]}"; do . "$each"; done',
        'HERE="$(cd "$(dirname "${BASH_SOURCE[0]}")/.." && pwd)"\nsource "$HERE/my app/lib/a.sh"',
        'source "$(dirname "$(readlink -f "${BASH_SOURCE[0]}")")/outer.sh"',
        'source "${PLUGINS:-$MCP_SCRIPT_DIR/lib}/a.sh"',
        'source "$INHERITED"',
        'source ~/"my app"/lib/a.sh',
        'for n in a; do eval "tool_$n() { :; }"; done',
        'name=tool_$(echo a); eval "$name() { :; }"',
        '# @server mine\nload() { source "$1"; }\nload "$INHERITED"',
    ],
)
def test_a_script_whose_tools_are_elsewhere_is_run(write, tmp_path, code):
    library = write("tool_a() { :; }", "my app/lib/a.sh")
    write('source "$MCP_SCRIPT_DIR/lib/a.sh"', "my app/outer.sh")
    environment = {"INHERITED": str(library), "HOME": str(tmp_path)}
    assert mcpsh("list", write(code, "my app/tools.sh"), env=environment).stdout.startswith("a\t")


@pytest.mark.parametrize(("typed", "offered"), [("p_", ["p_a", "p_b"]), ("p_b c", ["city="])])
def test_completion_runs_no_code(write, tmp_path, typed, offered):
    write('touch ran\nsource "$MCP_SCRIPT_DIR/lib.sh"\ntool_a() { :; }\n# @private\ntool_c() { :; }')
    write("touch ran\n# @param city string\ntool_b() { :; }", "lib.sh")
    write('[[scripts]]\npath = "tools.sh"\nprefix = "p_"', "ops.toml")
    words = f"mcpsh call ops.toml {typed}"
    asking = {"_MCPSH_COMPLETE": "bash_complete", "COMP_WORDS": words, "COMP_CWORD": str(words.count(" "))}
    assert mcpsh(env=asking, cwd=tmp_path).stdout.split() == [f"plain,{word}" for word in offered]
    assert not (tmp_path / "ran").exists()


@pytest.mark.parametrize("command", ["call", "jobs"])
def test_a_second_script_is_not_taken_for_a_tool_or_a_job(write, command):
    assert "takes one script" in mcpsh(command, write("tool_a() { :; }"), write("", "more.sh"), status=2).stderr


@pytest.mark.parametrize("line", [". ./lib.sh", "true && . ./lib.sh", "if . ./lib.sh; then :; fi", 'eval "$(<lib.sh)"'])
def test_a_script_that_only_includes_its_tools_is_run(write, tmp_path, line):
    write("tool_a() { :; }", "lib.sh")
    assert mcpsh("list", write(line), cwd=tmp_path).stdout.startswith("a\t")


@pytest.mark.parametrize(
    ("platform", "folder", "cwd", "warned"),
    [
        ("darwin", "Documents/a", ".", "tools.sh is in Documents"),
        ("darwin", "a", "Desktop", "Desktop is in Desktop"),
        ("darwin", "a", ".", None),
        ("linux", "Documents", ".", None),
    ],
)
def test_install_warns_of_the_folders_that_macos_guards(write, tmp_path, platform, folder, cwd, warned):
    script = write("tool_a() { :; }", f"{folder}/tools.sh")
    (tmp_path / cwd).mkdir(exist_ok=True)
    code = f"import sys, mcpsh.cli.install, anyio._backends._asyncio; sys.platform = {platform!r}; mcpsh.cli.main()"
    command = [sys.executable, "-c", code, "install", script, "--client", "cursor"]
    done = subprocess.run(command, cwd=tmp_path / cwd, env={"HOME": str(tmp_path)}, capture_output=True, text=True)
    assert done.returncode == 0 and (warned in done.stderr if warned else not done.stderr)
