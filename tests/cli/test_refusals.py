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
