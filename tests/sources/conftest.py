import os

import pytest

from mcpsh import sources
from tests.support import needs
from tests.support.commands import load

RUNNERS = {"justfile": "just", "Makefile": "make", "package.json": "npm"}


@pytest.fixture
def source(write):
    """Write a source, and skip the test if its runner is missing."""

    def source(name, content):
        if runner := RUNNERS.get(name.rpartition("/")[2]):
            needs.runner(runner)
        path = write(content, name)
        if path.read_bytes().startswith(b"#!"):
            path.chmod(0o755)
        return path

    return source


@pytest.fixture
def tools(source):
    """The tools of a source, by name."""
    return lambda name, content: load(source(name, content)).spec.tools


@pytest.fixture
def translated():
    return lambda path: sources.translate(path, os.environ)
