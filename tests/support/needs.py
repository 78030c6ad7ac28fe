"""What some tests need beyond Python and bash. Without it they skip, and say what would let them run."""

import os
import shutil
import subprocess
import sys
from collections import Counter
from importlib.util import find_spec
from pathlib import Path

import pytest

from mcpsh.sandbox import kernel

ROOT = Path(__file__).parents[2]
BASHES = ["bash", *os.environ.get("TEST_BASHES", "").split(":")]
_INSTALL = "install "


def summary(reasons):
    """A line for each reason to skip, with one for all the missing programs."""
    counts = Counter(reasons)
    if programs := sorted(reason for reason in counts if reason.startswith(_INSTALL)):
        together = _INSTALL + ", ".join(reason.removeprefix(_INSTALL) for reason in programs)
        counts[together] = sum(map(counts.pop, programs))
    return [f"{count:4} skipped: {reason}" for reason, count in counts.most_common()]


def missing(name):
    pytest.skip(_INSTALL + name)


def program(name):
    return shutil.which(name) or shutil.which(name, path="/usr/sbin") or missing(name)


def runner(name):
    """make, npm, or a just that has all the syntax of the fixtures."""
    if name == "just" and int(subprocess.check_output([program(name), "--version"]).split(b".")[1]) < 48:
        missing("just 1.48 or later")
    return program(name)


def another_bash():
    pytest.skip("set TEST_BASHES to the path of another bash, such as 4.4, to repeat these on it")


def linux():
    if sys.platform != "linux":
        pytest.skip("needs Linux")


def what_a_sandbox_lacks():
    if sys.platform != "linux" or kernel.landlock_abi() < 6:
        return "needs Linux 6.12 or later, with Landlock"
    return None if find_spec("nono_py") else "needs the extra `sandbox`"


def sandbox():
    if reason := what_a_sandbox_lacks():
        pytest.skip(reason)


def node_modules(least_version=20):
    version = subprocess.check_output([program("node"), "--version"], text=True)
    if int(version[1:].split(".")[0]) < least_version:
        missing("node 22 or later")
    folder = ROOT / "tests/node/node_modules"
    return folder if folder.is_dir() else pytest.skip("run `npm install --prefix tests/node`")


def namespaces(unshare, *words):
    """Skips unless this `unshare` command works."""
    linux()
    if subprocess.run([program(unshare), *words], capture_output=True).returncode:
        pytest.skip("needs a system that lets you make user namespaces")
