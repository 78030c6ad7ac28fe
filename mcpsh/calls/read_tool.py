"""The tool `mcpsh_read`: the next page of a spooled output, or its matching lines."""

import math
import re
import time
from collections.abc import Callable, Iterator
from functools import partial
from typing import TYPE_CHECKING

from mcpsh.base import text
from mcpsh.base.jsontext import Json
from mcpsh.base.waiting import in_thread, uninterrupted
from mcpsh.calls import arguments, paging
from mcpsh.calls.caller import Caller
from mcpsh.calls.failures import Failed, Failure, Success
from mcpsh.calls.paging import READER, Budget, Expired, Readable, Spool, character_start
from mcpsh.script.registry import READ_TOOL
from mcpsh.wire import content

if TYPE_CHECKING:
    import regex

_PAGE = 0.9  # of the budget; the marker has the rest
_BLOCK_BYTES = 2**18
_OVERLAP_BYTES = 1024  # where a block ends inside a line
_EXCERPT = 500  # characters on each side of a match
_COUNT = re.compile(r"([^\w\].-]?)\{\s*(\d+)")  # with what comes before it, unless that is plainly one character
_RECURSION = re.compile(r"\\.|(\(\?(?:R|[+-]?\d+|(?:&|P[>&])\w+)\))")  # one that never ends takes 500 MB
_MAX_REPEATS = 10_000  # `regex` builds a pattern with its repeats written out
_MATCH_SECONDS = 2.0
_SEARCH_SECONDS = 10.0


Finder = Callable[[str, str], Readable]  # by an id and its owner. It may block, and raises Expired


async def read(spool: Spool, elsewhere: Finder | None, caller: Caller, budget: Budget, given: Json) -> Success:
    """Return the page that `given` asks for, from the spool or from `elsewhere`. Raises Failed."""

    def find(id: str) -> Readable:
        try:
            return spool.find(id, caller.name)
        except Expired:
            if not elsewhere:
                raise
            return elsewhere(id, caller.name)

    values = arguments.bind(READ_TOOL, given).values
    async with spool.readers:
        return await uninterrupted(in_thread(partial(_read, find, budget, **values)))


def _read(find: Callable[[str], Readable], budget: Budget, id: str, offset: int, pattern: str | None = None) -> Success:
    try:
        output = find(id)
        if offset >= output.size:
            raise _invalid(f"offset: got {offset}, but the output has {output.size} bytes. Send a smaller one, or 0.")
        start = max(0, offset - 3)
        start += character_start(output.read(start, 4), offset - start)
        page = budget.share(_PAGE)
        shown, note = _search(output, start, pattern, page) if pattern else _page(output, start, page)
    except Expired:
        message = (
            f"There is no output {text.quoted(id)}; it may have expired. "
            "Send the id exactly as its marker gives it, or call the tool again for a new one."
        )
        raise Failed(Failure("resource_not_found", (message,))) from None
    paged = {"id": output.id, "bytes": output.size}
    if not shown.strip():  # some model APIs refuse a blank block
        return Success(shown + note, [], paged=paged)
    return Success(shown, [{"role": "user", "content": content.text_block(note)}], paged=paged)


def _page(output: Readable, start: int, budget: Budget) -> tuple[str, str]:
    page = paging.head_of(output.read(start, budget.size + 4), budget)
    end = start + len(page)
    then = _end_of(output) if end == output.size else f"To read on, {paging.next_call(output.id, end)}."
    return page.decode(), f"[… That was from byte {start} to {end} of {output.size}. {then} …]"


def _search(output: Readable, start: int, pattern: str, budget: Budget) -> tuple[str, str]:
    lines: list[str] = []
    size, deadline = 0, time.monotonic() + _SEARCH_SECONDS
    then = _end_of(output)
    try:
        for offset, line in _matches(output, start, _compiled(pattern)):
            shown = f"{offset}: {line}\n" if line is not None else ""
            size += len(shown.encode())
            is_full = lines and (size > budget.size or len(lines) >= budget.lines)
            if is_full or (time.monotonic() > deadline and offset > start):
                then = f"To search on, {paging.next_call(output.id, offset, pattern)}."
                break
            lines += filter(None, [shown])
    except (TimeoutError, MemoryError, RuntimeError):
        raise _invalid("pattern: matching ran out of time. Send a simpler one, such as plain words.") from None
    found = f"Matches: {len(lines)}. Each follows its offset; send that with no pattern to read from there."
    return "".join(lines), f"[… {found if lines else f'Nothing from byte {start} on has matched.'} {then} …]"


def _matches(output: Readable, start: int, pattern: "regex.Pattern[str]") -> Iterator[tuple[int, str | None]]:
    """Yield each matching line with its offset, or an excerpt of it. None marks how far the search has come."""
    while start < output.size:
        yield start, None
        data = paging.head_of(output.read(start, _BLOCK_BYTES + 4), Budget(_BLOCK_BYTES, _BLOCK_BYTES))
        block, position, offset = data.decode(), 0, start
        while position < len(block) and (found := _find(pattern, block, position, len(block))):
            if found.start() == len(block) and block.endswith("\n"):
                break  # that is the next block's first line
            at = max(position, found.start())  # \K in a lookbehind starts a match before the search
            first = max(position, at - _EXCERPT, block.rfind("\n", position, at) + 1)
            line_end = end if (end := block.find("\n", at)) >= 0 else len(block)
            last = min(line_end, at + _EXCERPT)
            offset += len(block[position:first].encode())
            if found.end() <= line_end or _find(pattern, block, first, line_end):
                yield offset, block[first:last]
            position = last + (last == line_end)
            offset += len(block[first:position].encode())
        is_mid_line = not data.endswith(b"\n") and start + len(data) < output.size
        start = max(offset, start + (character_start(data, len(data) - _OVERLAP_BYTES) if is_mid_line else len(data)))


def _find(pattern: "regex.Pattern[str]", block: str, start: int, end: int) -> "regex.Match[str] | None":
    return pattern.search(block, start, end, concurrent=True, timeout=_MATCH_SECONDS)


def _compiled(pattern: str) -> "regex.Pattern[str]":
    import regex

    # Only the counts of groups, which may be nested, can multiply others.
    counts = [(after_group, max(1, int(count))) for after_group, count in _COUNT.findall(pattern)]
    factor = math.prod(count for after_group, count in counts if after_group)
    if factor * max(1, sum(count for after_group, count in counts if not after_group)) > _MAX_REPEATS:
        raise _invalid("pattern: its repeat counts are too large. Send one with + or * instead.")
    if any(_RECURSION.findall(pattern)):
        raise _invalid("pattern: it calls itself or one of its groups. Send one with + or * instead.")
    try:
        return regex.compile(pattern, regex.MULTILINE, cache_pattern=False)
    except (regex.error, ValueError, OverflowError, RecursionError) as error:
        raise _invalid(f"pattern: it is no regular expression ({error}). Put \\ before any of .[]()*+?|{{}}.") from None


def _end_of(output: Readable) -> str:
    return "That is the end of the output." if output.is_whole else "The rest of the output was too long to keep."


def _invalid(fault: str) -> Failed:
    return Failed(Failure("invalid_input", (f"Invalid input: {READER}. {fault}",)))
