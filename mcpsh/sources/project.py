"""What the reader of a source fills in: a `Project` with its tasks, and the comments that go with each."""

import re
import shlex
import shutil
import subprocess
from collections.abc import Collection, Iterable, Mapping, Sequence
from pathlib import Path

from mcpsh.base import text
from mcpsh.base.errors import Diagnostic, Location, ScriptError
from mcpsh.schema import params
from mcpsh.script import tags
from mcpsh.script.scanner import Block, SourceFile
from mcpsh.script.tags import Tag

_RUNNER_SECONDS = 30
_LICENCE = re.compile(
    r"(?i)copyright\b.*\d{4}|\(c\) \d{4}|SPDX-|licen[sc]ed under|under the licen[sc]e|\blicen[sc]e:|\bwarrant(y|ies)\b"
    r"|all rights reserved|permission (is hereby|notice)|is free software|/licenses/|governed by an? .*licen[sc]e"
)
_COMMENTED_TAG = r"(?<!\S)#+[ \t*-]*@([\w-]+)(?![\w/.-]):?\s*(.*)"
_RECIPE_LINES = 3


class Task:
    """One thing that a source can run. It is served once it has a `body`."""

    def __init__(self, name: str, where: Location) -> None:
        self.name = name  # as its runner knows it
        self.where = where
        self.description = ""
        self.tags: list[Tag] = []
        self.needs: list[Task] = []  # the tasks that its runner runs with it
        self.body: list[str] = []  # lines of bash
        self.takes_any_text = False  # which is safe only as long as its recipe stays as it is

    @property
    def quoted_name(self) -> str:
        return f"'{self.name}'" if self.name in ("do", "done", "then", "fi", "esac") else shlex.quote(self.name)

    def add_comments(self, block: Block) -> None:
        """Take a block's description and its tags of ours, except where an earlier block has said the same."""
        if not self.description:
            self.description = "\n\n".join(
                each for each in block.description.split("\n\n") if not _LICENCE.search(each)
            )
        said = set(map(subject_of, self.tags))
        self.tags += [tag for tag in block.tags if is_for_us(tag) and subject_of(tag) not in said]

    def tag(self, name: str) -> Tag | None:
        return next((tag for tag in self.tags if tag.name == name), None)

    def add_default(self, name: str, words: str = "") -> None:
        if not self.tag(name):
            self.tags.append(Tag(name, words, self.where))

    def describe_by(self, recipe: Iterable[str]) -> None:
        """Show the start of the recipe, if there is no description."""
        if not self.description:
            lines = [line for each in recipe if (line := each.strip().lstrip("@-+")) and not line.startswith("#")]
            shown = [text.shorten(" ".join(line.split()), 200) for line in lines[:_RECIPE_LINES]]
            shown += ["…"] * (len(lines) > _RECIPE_LINES)
            needs = text.shorten(", ".join(each.name for each in self.needs or [self]), 200)
            self.description = as_prose("Runs: " + "\n".join(shown)) if shown else f"Runs {needs}."

    def with_needs(self) -> "list[Task]":
        """Return this task and all that run with it."""
        found, seen = [self], {self}
        for task in found:  # which grows as it goes
            found += [each for each in dict.fromkeys(task.needs) if each not in seen]
            seen.update(task.needs)
        return found


class Project:
    """A source, as far as it has been read."""

    def __init__(self, path: Path, environment: Mapping[str, str]) -> None:
        self.path = path
        self.folder = path.parent  # where the tasks run
        self.environment = environment
        self.files: dict[Path, bytes] = {}  # all that was read
        self.awaited: list[str] = []  # globs for the files that it would read too, if they were there
        self.header: list[Tag] = []
        self.setup: list[str] = []  # lines of top-level bash
        self.tasks: list[Task] = []
        self.warnings: list[Diagnostic] = []
        self.how_to_add_one = ""  # the fix for a source with no task

    def read_lines(self, file: Path) -> list[str]:
        self.files[file] = text.read_bytes(file, "this file")
        return text.decode(self.files[file]).split("\n")

    def leave_out(self, task: Task, cause: str, fix: str) -> None:
        self.warnings.append(Diagnostic(task.where, f"{text.shorten(task.name)} is left out: {cause}", fix))

    def withhold(self, task: Task, name: str, where: Location, can_do_without: bool) -> bool:
        """Say why a parameter that would be run as code is not offered, and return whether its task still is."""
        cause, fix = (
            f"{name} would be run as a command or as code",
            f"List its choices: `# @param {name} word enum=a,b`.",
        )
        if can_do_without:
            self.warnings.append(Diagnostic(where, f"{task.name} is served without a parameter: its {cause}", fix))
        else:
            self.leave_out(task, f"its {cause}", fix)
        return can_do_without

    def require(self, runner: str, fix: str) -> str:
        """Return the path of the program that runs the tasks, or raise ScriptError."""
        if not (found := shutil.which(runner, path=self.environment.get("PATH"))):
            raise error_at(Location(self.path), f"cannot find {runner}, which runs these tasks", fix)
        self.header.append(Tag("requires", runner, Location(self.path)))
        return found

    def require_version(self, runner: str, title: str, oldest: tuple[int, int]) -> str:
        """Do the same for a runner whose `--version` starts with `title` and reads no file of the project."""
        fix = f"Install {title} {oldest[0]}.{oldest[1]} or later, and put it on PATH as {runner}."
        program = self.require(runner, fix)
        found = re.match(rf"{title} (\d+)\.(\d+)", self.ask(program, "--version").stdout)
        if not found or (int(found[1]), int(found[2])) < oldest:
            cause = f"{program} is {found[0]}, which is too old" if found else f"{program} is not {title}"
            raise error_at(Location(self.path), cause, fix)
        return program

    def ask(self, *command: str) -> subprocess.CompletedProcess[str]:
        """Run a command of the runner's own, which runs no task."""
        try:
            return subprocess.run(
                command,
                stdin=subprocess.DEVNULL,
                capture_output=True,
                encoding="utf-8",
                errors="replace",
                cwd=self.folder,
                env=self.environment,
                timeout=_RUNNER_SECONDS,
            )
        except (OSError, subprocess.TimeoutExpired) as error:
            raise error_at(Location(self.path), f"cannot run {command[0]}: {error}", "Install it again.") from None

    def read_comments(self, file: Path, lines: Sequence[str], starts: Mapping[int, Sequence[Task]]) -> None:
        """Give each task the comments above the line that starts it, by the rules for a script's functions.

        The header of the source itself becomes the script's, and that of an included file holds for its tasks.
        """
        as_script = (
            "tool_task() {" if number in starts else line if line.startswith("#") else line.strip() and ":"
            for number, line in enumerate(lines, 1)
        )
        source = SourceFile(file, "\n".join(as_script))
        header = [tag for block in source.header_blocks for tag in block.tags]
        taken = list(header)
        for number, tasks in starts.items():
            if (block := source.block_above(number)) and not source.is_header(block):
                taken += block.tags
                for task in tasks:
                    task.add_comments(block)
        if file == self.path:
            self.header += filter(is_for_us, header)
        else:
            self.header += (tag for tag in header if tag.name == "shared-param")
            header = [tag for tag in header if tag.name not in tags.SERVER_TAGS]
            for task in (task for tasks in starts.values() for task in tasks):
                task.add_comments(Block(0, 0, "", header))
        fix = "Put it directly above a task, on a line of its own. If it is only prose, put it in backticks."
        refuse_lost_tags(file, lines, taken, tags.KNOWN_TAGS, fix)


def refuse_lost_tags(file: Path, lines: Sequence[str], taken: Iterable[Tag], names: Collection[str], fix: str) -> None:
    """Raise ScriptError if a comment starts with one of these tags, and no task has taken it."""
    in_place = {tag.where.line for tag in taken}
    for number, line in enumerate(lines, 1):
        if "@" in line and number not in in_place and (found := re.search(_COMMENTED_TAG, line)):
            tag = Tag(tags.our_name(found[1]) or "", found[2], Location(file, number))
            is_a_command = tag.name in ("env", "timeout") and re.search(r"\t|  ", line[: found.start(1)])
            if tag.name in names and tag.is_ours and not is_a_command:  # a silent line of a recipe starts with @ too
                raise error_at(tag.where, f"this @{tag.name} belongs to no task", fix)


def is_for_us(tag: Tag) -> bool:
    """Return whether a tag is ours or a near miss, which the load will report. JSDoc's and the like are neither."""
    if tag.is_ours or tag.name not in tags.TAGS:
        return bool(tags.meant_by(tag.name))
    typed = re.match(r"\w+\??\s+(\w+)", tag.text)
    return tag.text.removesuffix("?").isidentifier() or bool(typed and text.nearest(typed[1], params.JSON_TYPES, 0.75))


def as_prose(words: str) -> str:
    """Return text that was not written as a comment, in a form in which nothing is taken for a tag."""
    return re.sub(
        r"(?<![\w`])@ ?([\w-]+)(?![\w/.-])", lambda it: f"`{it[0]}`" if tags.meant_by(it[1]) else it[0], words
    )


def error_at(where: Location, cause: str, fix: str) -> ScriptError:
    return ScriptError(Diagnostic(where, cause, fix))


def subject_of(tag: Tag) -> tuple[str, str]:
    """Return what a tag is about. Of two tags with one subject, a task keeps the first."""
    if tag.name in ("param", "env"):
        return "variable", re.split(r"[\s?]", tag.text)[0]
    may_repeat = tag.name == "approve" or tag.name not in tags.TAGS or tags.TAGS[tag.name].repeats
    return tag.name, tag.text if may_repeat else ""
