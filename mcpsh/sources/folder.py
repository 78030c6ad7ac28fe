"""Reads the executables of a folder by their header comments. Few scripts handle `--help`, so none is asked."""

import os
import re
import shlex
from itertools import combinations
from pathlib import Path

from mcpsh.base import text
from mcpsh.base.errors import Location
from mcpsh.script.scanner import SourceFile
from mcpsh.script.tags import Tag
from mcpsh.sources import parameters
from mcpsh.sources.parameters import Place
from mcpsh.sources.project import Project, Task, error_at, refuse_lost_tags

_INSIDE_A_PROJECT = ("script", "scripts", "bin", "tools", "hack")  # people run these from the folder above
_PREAMBLE = re.compile(r"""set\s+[-+].*|["']use strict["'];?|use (?:strict|warnings);|<\?php""")
_DIRECTIVE = re.compile(r"#\s*(?:.*coding[:=]|vim?:|frozen_string_literal:|(?:eslint|pylint|ruff|mypy|flake8)\b|/// )")
_BLOCK_ENDS = {'"""': '"""', "'''": "'''", "/*": "*/"}
_GUARDS = ("confirm", "approve", "scope", "sandbox", "ask")  # further down, other tags may document a function
_INTERPRETER = r"#!\s*(?:\S*/env\s+(?:(?:-\S+|\w+=\S*)\s+)*)?([\w/.+-]+)"


def read(project: Project) -> None:
    project.how_to_add_one = "Put an executable file in this folder, or name its Makefile, justfile or package.json."
    if project.path.name not in _INSIDE_A_PROJECT:
        project.folder = project.path
    try:
        files = sorted(project.path.iterdir())
    except OSError as error:
        raise error_at(Location(project.path), f"cannot list it: {error.strerror}", "Check its permissions.") from None
    for file in files:
        if file.name.startswith(".") or file.name.endswith("~") or not file.is_file():
            continue
        task = Task(file.name, Location(file))
        if not os.access(file, os.R_OK):
            project.leave_out(task, "it cannot be read", "Check its permissions.")
        elif os.access(file, os.X_OK) or _has_shebang(file):
            _read_file(project, task, file)


def _has_shebang(file: Path) -> bool:
    with file.open("rb") as opened:
        return opened.read(2) == b"#!"


def _read_file(project: Project, task: Task, file: Path) -> None:
    content = project.files[file] = text.read_bytes(file, "this file")
    lines = [] if b"\0" in content[:1024] else text.decode(content).split("\n")
    header = _header(lines)
    blocks = SourceFile(file, "\n".join(header)).blocks
    for block in blocks:
        task.add_comments(block)
    if task.tag("private"):
        return
    if any(re.match(r"(?:function\s+)?tool_[\w-]+\s*\(\)", line) for line in lines):
        project.leave_out(task, "it is a tool script", "Serve it by its own path.")
    elif not os.access(file, os.X_OK):
        project.leave_out(task, "it is not executable", "Run chmod +x on it, or tag it @private.")
    elif re.match(rb"\xef\xbb\xbf#!|#![^\n]*\r", content):
        project.leave_out(task, "the system cannot read its #! line", "Save it with LF line ends and no BOM.")
    elif lines and not (lines[0].startswith("#!") or file.suffix in ("", ".sh", ".bash")):
        project.leave_out(task, "it has no #! line", "Add one, or run chmod -x on it.")
    else:
        comments = [re.sub(r"(?<!\S)//", "#", line) if "@" in line else "" for line in lines]
        taken = [tag for block in blocks for tag in block.tags]
        refuse_lost_tags(file, comments, taken, _GUARDS, "Move it into the comment at the top of the file.")
        if own_name := re.match(rf"\S*{re.escape(file.name)}(?::| -+) +", task.description):
            task.description = task.description[own_name.end() :].replace("\n" + " " * own_name.end(), "\n")
        task.describe_by(line for line in lines[len(header) :] if not re.match(r"\s*(?:\w+ )?\w+ ?=", line))
        if found := re.match(_INTERPRETER, "".join(lines[:1])):
            task.tags += [Tag("requires", found[1], Location(file, 1))] * (Path(found[1]).name not in ("sh", "bash"))
        _write_command(project, task, f"./{os.path.relpath(file, project.folder)}")
        project.tasks.append(task)


def _write_command(project: Project, task: Task, path: str) -> None:
    declared = [each.for_place(Place.DATA) for each in parameters.take_declared(task, task.tags)]
    parameters.offer(task, declared)
    operands = [each for each in declared if "flag" not in each.keys]
    for first, later in combinations(operands, 2):
        if parameters.may_be_absent(first) and not (first.is_array or later.is_optional):
            cause = f"without its optional {first.name}, its {later.name} would slip into that place"
            project.leave_out(task, cause, f"Give {first.name} a default= or a flag=, or move it to the end.")
            return
    options = ['"${MCP_ARGV[@]}"'] * (operands != declared)
    task.body = [
        *parameters.gap_checks(operands),
        " ".join([shlex.quote(path), *options, *map(parameters.as_words, operands)]),
    ]


def _header(lines: list[str]) -> list[str]:
    """Return the lines before a file's code, with a comment or a docstring of any language as a bash comment."""
    header, end = [], ""
    for line in map(str.strip, lines):
        if not end and (opening := re.match(r"""r?("{3}|'{3})|(/\*)+""", line)):
            end, line = _BLOCK_ENDS[opening[1] or opening[2]], line[opening.end() :]
        if end:
            words, is_last, _ = line.partition(end)
            header.append(f"# {words.lstrip('* ') if end == '*/' else words}")
            end = "" if is_last else end
        elif line.startswith(("#", "//")):
            header.append("" if _DIRECTIVE.match(line) else re.sub("^//+", "#", line))
        elif line and not _PREAMBLE.fullmatch(line):
            break
        else:
            header.append("")
    return header
