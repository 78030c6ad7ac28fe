"""An earlier release, taken from this repository's history."""

import subprocess
import sys

import pytest

from tests.support.needs import ROOT

RELEASE_0_2_0 = "1a152a8"


def install_release(commit, folder):
    """Unpack a release into a folder, and return its `mcpsh` command. It uses this environment's libraries."""
    packed = subprocess.run(["git", "-C", ROOT, "archive", commit, "mcpsh"], capture_output=True)
    if packed.returncode:
        pytest.skip("needs a clone that has the project's history")
    subprocess.run(["tar", "-x", "-C", folder], input=packed.stdout, check=True)
    command = folder / "mcpsh-command"
    command.write_text(f'#!/bin/sh\nPYTHONPATH={folder} exec {sys.executable} -P -m mcpsh "$@"\n')
    command.chmod(0o755)
    return command
