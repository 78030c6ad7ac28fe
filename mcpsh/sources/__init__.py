"""Translates a justfile, a Makefile, a package.json or a folder of executables into an ordinary tool script.

A reader finds the source's tasks, and `writing` makes a function of each. None of the project's code is run.
"""

import importlib
from collections.abc import Mapping
from pathlib import Path

from mcpsh.config.resolving import real_path, source_kind
from mcpsh.script.scanner import Translation
from mcpsh.sources import writing
from mcpsh.sources.project import Project


def translate(path: Path, environment: Mapping[str, str]) -> Translation:
    """Return the script that is served for a source. Raises ScriptError."""
    return writing.script_to_serve(_read(path, environment))


def translate_for_editing(path: Path, environment: Mapping[str, str], file: Path) -> Translation:
    """Return the same tools as a script that will be saved as `file`. Raises ScriptError."""
    return writing.script_to_edit(_read(path, environment), file.resolve())


def _read(path: Path, environment: Mapping[str, str]) -> Project:
    project = Project(real_path(path), environment)
    importlib.import_module(f"{__name__}.{source_kind(path)}").read(project)
    return project
