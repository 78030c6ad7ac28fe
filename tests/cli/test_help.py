"""Finding one's way: the help, completion and the starter script."""

import os
import re

import pytest

from mcpsh import __version__
from mcpsh.cli import COMMANDS
from mcpsh.config.settings import OPTIONS, flag
from tests.support.commands import load, mcpsh
from tests.support.servers import KIT


def test_version_and_help():
    assert mcpsh("--version").stdout == f"mcpsh {__version__}\n"
    assert all(
        f"  {command} " in mcpsh("--help").stdout and "Options:" in mcpsh(command, "-h").stdout for command in COMMANDS
    )


def test_serve_groups_its_flags_with_a_newcomers_first():
    shown = mcpsh("serve", "--help").stdout
    assert sorted(re.findall(r"(?m)^  (--[\w-]+)", shown)) == sorted(map(flag, OPTIONS))
    places = [shown.index(words) for words in ("Tools:", "--watch", "Limits:", "--timeout", "--store", "--callers")]
    assert places == sorted(places)


@pytest.mark.parametrize(
    ("typed", "offered"),
    [
        ("ca", ["call"]),
        (f"call {KIT} b", ["brief", "brief_idempotent", "bound", "book"]),
        (f"call {KIT} book n", ["numTickets="]),
    ],
)
def test_shell_completion(typed, offered):
    asking = {"_MCPSH_COMPLETE": "bash_complete", "COMP_WORDS": f"mcpsh {typed}", "COMP_CWORD": str(len(typed.split()))}
    assert mcpsh(env=asking).stdout.split() == [f"plain,{word}" for word in offered]


def test_the_starter_passes_check_and_runs(tmp_path):
    script = tmp_path / "my tools.sh"
    mcpsh("new", script)
    assert "no findings" in mcpsh("check", script, "--strict").stdout
    assert mcpsh("call", script, "greet", "name=Ada", "times=2").stdout == "Hello, Ada!\nHello, Ada!\n"
    assert load(script).spec.header.limits.timeout < 60
    assert os.access(script, os.X_OK) and "already exists" in mcpsh("new", script, status=2).stderr
