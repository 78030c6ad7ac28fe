"""Finds tags in the text from which a script made functions, as with `eval`, so that the load can stop.

Bash keeps no comments, so such a function would be served without its parameters or its guards.
"""

import re
from collections import Counter
from collections.abc import Collection, Iterator, Mapping
from pathlib import Path

from mcpsh.base.errors import Diagnostic, Location
from mcpsh.script import tags
from mcpsh.script.scanner import Block, SourceFile, defined_on

_TAG = r"(?:(?<![\w$#{])|(?<=\\n))#+[ \t*-]*@([\w-]+)(?![\w/.-])[ \t]*([^\\\"']*)"
_DEFINITION = r"\bfunction\s+([^\s(){};&|]+)|(?<![^\s;&|{])([^\s(){};&|]+)\s*\(\s*\)"
_FIX = "Write the function out under its tags, or write the generated text to a file and source that."


def tags_in_text(
    evaluated: str,
    sources: Mapping[Path, SourceFile],
    functions: Mapping[str, tuple[Location, Block | None]],
    served: Collection[str],
) -> Iterator[Diagnostic]:
    """Yield an error for each tag of an evaluated text, unless the reader has found it in a file too."""
    source = SourceFile(Path(), evaluated)
    is_other_kind = source.blocks_with("prompt", "resource")
    defined = dict.fromkeys(map("".join, re.findall(_DEFINITION, evaluated)))
    made = [name for name in defined if name in functions and (name in served or is_other_kind)]
    if not made:
        return
    of_helpers = (source.block_above(n) for n, line in source.code if defined_on(line) not in (None, *made))
    ignored = {number for block in of_helpers if block for number in range(block.first, block.last + 1)} | source.quoted
    written = Counter(name for n, line in source.comment_lines if n not in ignored for name in _tags_on(line))
    read = Counter(tag.name for name in made if (block := functions[name][1]) for tag in block.tags)
    file, hint = functions[made[0]][0]  # bash counts the lines of the text on from the `eval`
    line = max((number for number, code in sources[file].code if number <= hint and "eval" in code), default=hint)
    for name in written - read:
        yield _error(name, Location(file, line), f"the text that made {made[0]}")


def tags_above_eval(source: SourceFile) -> Iterator[Diagnostic]:
    """Yield an error for each tag that stands above an `eval` as if that were the function."""
    for block in source.blocks:
        if re.match(r"[^#]*\beval\s", "".join(source.lines[block.last : block.last + 1])):
            is_of_a_function = defined_on(source.lines[block.last]) or source.is_header(block)
            for tag in () if is_of_a_function else block.tags:
                if tag.is_ours and tag.name not in tags.SERVER_TAGS:
                    yield _error(tag.name, tag.where, "the comment above this eval")


def tags_in_pipes(source: SourceFile, read: Collection[Block]) -> Iterator[Diagnostic]:
    """Yield an error for each tag outside the blocks that were `read`. Nothing shows which of them a pipe carried."""
    for number, line in source.comment_lines:
        if not any(block.first <= number <= block.last for block in read):
            yield from (_error(name, Location(source.path, number), "generated text") for name in _tags_on(line))


def _tags_on(line: str) -> Iterator[str]:
    for word, rest in re.findall(_TAG, line) if "@" in line else ():
        tag = tags.Tag(tags.meant_by(word) or word, rest, Location(Path()))
        if tag.is_ours and tag.name not in tags.SERVER_TAGS:
            yield tag.name


def _error(name: str, where: Location, place: str) -> Diagnostic:
    return Diagnostic(where, f"the @{name} in {place} would be lost", _FIX)
