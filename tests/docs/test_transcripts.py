"""The manual's examples run, and print what it shows."""

import os
import re
import subprocess

import pytest

from tests.support import docs, needs
from tests.support.commands import MCPSH
from tests.support.legacy_servers import upstream


@pytest.mark.parametrize(
    ("page", "script"),
    [
        ("../README.md", "tools.sh"),
        ("tutorial.md", "todo.sh"),
        ("reference.md", None),
        ("bundles.md", None),
        ("tasks.md", None),
        ("secrets.md", None),
        *((page, None) for page in ("jobs.md", "migrating.md", "servers.md", "python.md", "testing.md")),
    ],
)
def test_transcripts(write, tmp_path, page, script):
    """A block of code goes to the file that its first line names, or to the page's script. `…` stands for any text."""
    if page == "migrating.md":
        write(upstream("e4fd19c"), "mcpserver_core.sh")
    json_files = iter(["config.json", "tools.json"])
    env = {**os.environ, "HOME": str(tmp_path), "PATH": f"{os.path.dirname(MCPSH)}:{os.environ['PATH']}"}
    commands = 0
    for language, text in docs.blocks(page):
        if language in ("bash", "toml", "python"):
            with (tmp_path / (script or text.split()[1])).open("a") as file:
                file.write(text + "\n")
        elif language in ("make", "just"):
            needs.program(language)
            write(text, text.split()[1])
        elif language == "json":
            write(text, next(json_files))
        for command, shown in (
            re.findall(r"^\$ (.*)\n((?:(?!\$ ).*\n)*)", text, re.MULTILINE) if language == "console" else ()
        ):
            if command.startswith("bats "):
                needs.program("bats")
            done = subprocess.run(command, shell=True, cwd=tmp_path, env=env, capture_output=True, text=True)
            assert re.fullmatch(re.escape(shown).replace("…", ".*"), done.stdout, re.DOTALL), done.stdout + done.stderr
            commands += 1
    assert commands
