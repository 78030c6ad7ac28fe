"""Writes a project's tasks as a tool script, and remembers which of the user's lines each line came from."""

import hashlib
import os
import re
import shlex
from collections.abc import Iterable, Iterator
from pathlib import Path

from mcpsh.base import text
from mcpsh.base.errors import Diagnostic, Location, ScriptError
from mcpsh.script.scanner import Translation
from mcpsh.script.tags import Tag
from mcpsh.sources.project import Project, Task, error_at, subject_of

Line = tuple[str, Location]

_INHERITED = ("confirm", "approve", "scope", "env")  # these also hold for a task that runs the one that has them
# A function with no @param would ignore any argument, such as a dry_run that a model has made up.
_REFUSE_ARGUMENTS = "[[ $1 == '{}' ]] || mcp_fail invalid_input 'This task takes no arguments.'"
_REFUSE_EDITS = (
    '[[ $(task_files) == "$files_at_load" ]] || mcp_fail user_action_required '
    "'The file has changed since the server read it. Ask the user to restart the server, or to give it --watch.'"
)
_FILE_TAGS = ("icon", "output-schema")


def script_to_serve(project: Project) -> Translation:
    """Return a script whose text changes whenever one of the project's files does, and only then."""
    names = [os.path.relpath(file, project.folder) for file in project.files]
    if any(task.takes_any_text for task in project.tasks):
        # It is spelt out, since a sandbox's other shells run this line later, when the files may have changed.
        content = re.sub(rb"\W", lambda it: b"\\x%02x" % it[0][0], b"".join(project.files.values()).rstrip(b"\n"))
        project.setup += [f"task_files() {{ cat -- {shlex.join(names)}; }}", f"files_at_load=$'{content.decode()}'"]
    for task in (task for task in project.tasks if task.body):
        task.body[:0] = [_REFUSE_EDITS] * task.takes_any_text
        task.body[:0] = [_REFUSE_ARGUMENTS] * (not (task.tag("param") or task.tag("resource")))
    digest = hashlib.sha256()
    for name, content in zip(names, project.files.values(), strict=True):
        digest.update(b"%b\0%d\0%b" % (os.fsencode(name), len(content), content))
    return _script(project, project.path.parent, [], ["", f"# The digest of its source: {digest.hexdigest()}"])


def script_to_edit(project: Project, file: Path) -> Translation:
    opening = ["#!/usr/bin/env -S mcpsh serve", "# shellcheck shell=bash"]
    return _script(project, file.parent, [*opening, f"# The tasks of {text.one_line(project.path.name)}."], [])


def _script(project: Project, home: Path, opening: list[str], closing: list[str]) -> Translation:
    """Return the script as it would be in the folder `home`."""
    where, served = Location(project.path), _served_tasks(project)
    header = project.header + [Tag("stderr", "merge", where)] * all(tag.name != "stderr" for tag in project.header)
    folder = os.path.relpath(project.folder, home)
    setup = ["", f'cd "$MCP_SCRIPT_DIR"{f"/{shlex.quote(folder)}" * (folder != ".")} || exit', *project.setup]
    lines = [*((line, where) for line in opening), *_tag_lines(header, home), *((line, where) for line in setup)]
    guarded = {task for task in project.tasks if any(map(task.tag, _INHERITED))}
    for name, task in served.items():
        lines += _function(name, task, _inherited_tags(task, guarded) if guarded else (), home)
    lines += ((line, where) for line in closing)
    script = Translation("".join(f"{line}\n" for line, _ in lines).encode(errors="surrogateescape"))
    script.origins = [origin for line, origin in lines for _ in line.split("\n")]
    script.path, script.files, script.warnings = project.path, project.files, project.warnings
    script.awaited = project.awaited
    return script


def _served_tasks(project: Project) -> dict[str, Task]:
    """Return the tasks by the names of their tools, or raise ScriptError."""
    served: dict[str, Task] = {}
    for task in (task for task in project.tasks if task.body and not task.tag("private")):
        name = re.sub(r"[^A-Za-z0-9_-]", "_", task.name)
        if (other := served.setdefault(name, task)) is not task:
            cause = f"{text.shorten(task.name)} and {text.shorten(other.name)}, at {other.where}, would both be {name}"
            raise error_at(task.where, cause, "Rename one. A tool's name keeps only letters, digits, - and _.")
    if not served:
        no_task = Diagnostic(Location(project.path), "there is no task to serve", project.how_to_add_one)
        raise ScriptError(*project.warnings, no_task)
    return served


def _inherited_tags(task: Task, guarded: set[Task]) -> Iterator[Tag]:
    """Yield the guards and settings of the tasks that run with this one. Otherwise it would be a way around them."""
    found = [(each, tag) for each in task.with_needs()[1:] if each in guarded for tag in each.tags]
    if (confirms := [(each, tag) for each, tag in found if tag.name == "confirm"]) and not task.tag("confirm"):
        asked = " ".join(re.sub(r"[{}$]", "", tag.line) or f"Run {each.name}?" for each, tag in confirms)
        names = ", ".join(each.name for each, _ in confirms)
        yield Tag("confirm", f"{task.name} also runs {names}. {asked}", task.where)
    said = set(map(subject_of, task.tags))
    for _, tag in found:  # a to= secret goes only with the requests of the task that declares it
        if tag.name in _INHERITED[1:] and subject_of(tag) not in said and " to=" not in tag.text:
            said.add(subject_of(tag))
            yield tag


def _function(name: str, task: Task, guards: Iterable[Tag], home: Path) -> Iterator[Line]:
    kind = next(filter(task.tag, ("prompt", "resource")), "tool")
    if schema := task.tag("input-schema"):
        raise error_at(schema.where, "the arguments of an @input-schema would not reach a task", "Use @param.")
    if kind == "tool":
        task.add_default("background")
    if kind != "tool" or task.tag("returns") or task.tag("output-schema"):  # stdout is then data
        task.add_default("stderr", "tail")
    yield "", task.where
    yield from ((_comment(line), task.where) for line in task.description.split("\n"))
    yield from _tag_lines([*guards, *task.tags], home)
    yield "\n".join([f"{kind}_{name}() {{", *(f"  {line}" for line in task.body), "}"]), task.where


def _tag_lines(tags: Iterable[Tag], home: Path) -> Iterator[Line]:
    for name, words, where in tags:
        if name in _FILE_TAGS and os.path.isfile(file := where.file.parent / words.strip("\"'")):
            words = os.path.relpath(file, home)
        yield "\n".join(map(_comment, f"@{name} {words}".replace("\n", "\n    ").split("\n"))), where


def _comment(line: str) -> str:
    return f"# {text.one_line(line.expandtabs(4))}".rstrip()
