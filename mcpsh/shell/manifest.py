"""What a script turned out to define, read from the files that loading.bash writes and from the load trace.

The load trace is what tracing.bash saw while the script was sourced: where it got to, and which files it sourced.
"""

import itertools
import math
import os
import re
from collections.abc import Callable, Collection, Iterator, Mapping
from contextlib import suppress
from pathlib import Path
from typing import NamedTuple

from mcpsh.base.errors import Location
from mcpsh.shell import RUNTIME, SOURCE_THE_SCRIPT, files

_RUNTIME = f"{RUNTIME}/"
_COMPUTED_WITH_ARGUMENTS = r"(?:builtin |command )?(?:source|\.) \S*\$.* "
# This is all that may follow a takeover without running anything at shutdown.
_NOTHING_MORE = r'(?:[\s;}]|#.*|"?\$[@*?]"?|\b(?:fi|exit(?: \d+)?)\b)*+'


class TraceStep(NamedTuple):
    """One command that was about to run while the script loaded. Files are as bash names them."""

    file: str  # empty after the script's end
    line: int
    function: str  # "source" at a file's top level
    last_word: str  # $_, which after a `source` with no arguments is its file
    command: str  # empty where the trap looked away
    depth: int
    folder: str
    # Only for what may be a `source`: how far the innermost sourced file had come
    frame_file: str
    frame_line: int


class Sourced(NamedTuple):
    """A file that the script sourced, and the step that did it."""

    file: str
    by: TraceStep
    number: int  # grows with time


def parse_trace(trace: bytes | bytearray) -> list[TraceStep]:
    fields = iter(os.fsdecode(bytes(trace)).split("\0"))
    steps = []
    for file, line, function, word, command, depth, folder, frame, at in zip(*[fields] * 9, strict=False):
        with suppress(ValueError):  # a script can write anything to a descriptor that it inherited
            steps.append(TraceStep(file, int(line), function, word, command, int(depth), folder, frame, int(at)))
    return steps


def last_of_script(steps: list[TraceStep]) -> TraceStep | None:
    """Return the last step before the EXIT trap, whose commands bash numbers afresh."""
    last = None
    for step in steps:
        if step.file == "environment":  # an exported function, which has no lines
            continue
        if not step.file or step.command == SOURCE_THE_SCRIPT:
            break
        # Bash 3.2 counts from 0. Others count from 1, and may leave BASH_COMMAND as it was.
        is_first = step.line == 0 or (last and last.line > step.line == 1 and step.command == last.command)
        if last and is_first and step.depth <= last.depth:
            break
        last = step
    return last


def sourced_files(steps: list[TraceStep], with_functions: Collection[str]) -> list[Sourced]:
    """Return the sourced files in order. One that only defines functions leaves no step, but is in `with_functions`."""
    found = {
        number: after.file
        for number, (step, after) in enumerate(itertools.pairwise(steps))
        if after.function == "source" and after.depth > step.depth
    }
    unplaced = set(with_functions) - set(found.values()) - {step.file for step in steps if step.function == "source"}
    by_last_part = {os.path.basename(file): file for file in sorted(unplaced, reverse=True)}
    silent = [number for number in _source_commands(steps) if number not in found]
    for number in silent:
        # Our RETURN trap is a step too, so $_ comes one later.
        words = [step.last_word for step in steps[number + 2 : number + 3]]
        last_parts = map(os.path.basename, [*words, *re.findall(r"[^\s\"']+", steps[number].command)])
        if file := next(filter(unplaced.__contains__, [*words, *map(by_last_part.get, last_parts)]), None):
            found[number] = file
            unplaced.remove(file)
    # What is left was sourced by a computed name and with arguments, most likely in a loop over a glob.
    nameless = [n for n in silent if n not in found and re.match(_COMPUTED_WITH_ARGUMENTS, steps[n].command)]
    found.update(zip(nameless, sorted(unplaced), strict=False))
    for number in (n for n in silent if n not in found and n + 2 < len(steps)):  # it may hold nothing but tags
        step, word = steps[number], steps[number + 2].last_word
        is_named = word.endswith((".sh", ".bash")) and os.path.basename(word) in step.command
        if is_named and os.path.isfile(os.path.join(step.folder, word)):
            found[number] = word
    return [Sourced(found[number], steps[number], number) for number in sorted(found)]


def _source_commands(steps: list[TraceStep]) -> Iterator[int]:
    """Yield the index of each `source` step, once. In our RETURN trap, BASH_COMMAND may be that command again."""
    running: dict[int, TraceStep] = {}  # by depth
    for number, step in enumerate(steps):
        began = running.pop(step.depth, None)
        if step.frame_file and not (began and began[:2] == step[:2]):
            running[step.depth] = step
            yield number


class Inclusion(NamedTuple):
    """A sourced file, by its real path."""

    file: Path
    at: Location  # of the `source` command


class Takeover(NamedTuple):
    """The point at which a legacy script called its main loop, and we took over."""

    line: int  # of the entry script's command that led to it
    original: Location | None  # where the script defined the function that was replaced


class Manifest(NamedTuple):
    """What a script had defined when it finished loading."""

    functions: Mapping[str, Location]  # in the order of their definition
    variables: Mapping[str, str]  # for an array, its first element
    inclusions: list[Inclusion]
    takeover: Takeover | None
    traits: list[str]  # settings of the script that `setup_code` has to respect
    helpers: list[str]  # the names of the runtime's helpers
    holds_resources: bool  # an EXIT trap, a descriptor or a process: a second copy could clash with it
    tagged_texts: Collection[str] = ()  # the commands' last arguments that may hold tags, as those of `eval` can
    exit_trap: str = ""  # as `trap -p` prints it, if it does anything

    @property
    def is_bash_3(self) -> bool:
        return self.variables.get("BASH_VERSINFO") == "3"


def read_manifest(
    folder: str, steps: list[TraceStep], locate: Callable[[str], Path], script: str, main_loop: str
) -> Manifest:
    """Read the manifest. `locate` turns bash's name for a file into a path, and `script` is the script's text."""
    fields = _take(folder, "variables").split("\0")
    variables = dict(zip(fields[::2], fields[1::2], strict=False))
    lines = [line for line in _take(folder, "functions").split("\n") if line and not line.startswith("__mcpsh_")]
    places = {name: (file, line) for name, line, file in map(_definition, lines)}
    sourced = sourced_files(steps, {file for file, _ in places.values() if not file.startswith(_RUNTIME)})
    inclusions = [Inclusion(_resolve(each, locate), Location(locate(each.by.file), each.by.line)) for each in sourced]
    positions = _positions(sourced)
    order = sorted(places, key=lambda name: (*positions.get(places[name][0], ()), places[name][1], math.inf))
    takeover = None
    exit_trap = trap if re.match(r"trap -- '[^']", trap := _take(folder, "exit-trap")) else ""
    holds_resources = "__mcpsh_holds" in variables or bool(exit_trap)
    if "__mcpsh_taken_at" in variables:
        _, line, file = _definition(variables.get("__mcpsh_original", ""))
        takeover = Takeover(int(variables["__mcpsh_taken_at"]), Location(locate(file), line) if file else None)
        rest = "\n".join(script.split("\n")[takeover.line - 1 :]).partition(main_loop)[2]
        holds_resources |= variables["__mcpsh_taken_depth"] != "1" or not re.fullmatch(_NOTHING_MORE, rest)
    return Manifest(
        {name: Location(locate(places[name][0]), places[name][1]) for name in order},
        {name: value for name, value in variables.items() if not name.startswith("__mcpsh_")},
        inclusions,
        takeover,
        variables.get("__mcpsh_traits", "").split(),
        variables.get("__mcpsh_helpers", "").split(),
        holds_resources,
        {step.last_word for step in steps if "@" in step.last_word and "#" in step.last_word},
        exit_trap,
    )


def _take(folder: str, name: str) -> str:
    return files.take_text(f"{folder}/{name}") or ""


def _definition(line: str) -> tuple[str, int, str]:
    name, number, file = [*line.split(" ", 2), "0", ""][:3]
    return name, int(number), file


def _resolve(sourced: Sourced, locate: Callable[[str], Path]) -> Path:
    """Return the path of a sourced file. Two files may have had the same relative name, from different folders."""
    is_relative = not sourced.file.startswith("/") and os.path.isfile(f"{sourced.by.folder}/{sourced.file}")
    return locate(f"{sourced.by.folder}/{sourced.file}" if is_relative else sourced.file)


def _positions(sourced: list[Sourced]) -> dict[str, tuple[int, ...]]:
    """Return where each file would first stand in the entry script, if every `source` were replaced by its file."""
    first: dict[str, tuple[int, ...]] = {}
    latest: dict[str, tuple[int, ...]] = {}
    for file, by, number in sourced:
        latest[file] = (*latest.get(by.frame_file or by.file, ()), by.frame_line or by.line, number)
        first.setdefault(file, latest[file])
    return first
