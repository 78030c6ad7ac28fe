# ruff: noqa: RUF001
"""The errors that come from bash: its own messages, and the settings that stop a load."""

import itertools
import re
from collections.abc import Iterable
from typing import NamedTuple

# This is "line" in each language that bash speaks.
_LINE = (
    "line|Zeile|ligne|línea|línia|linha|liña|riga|regel|linje|rad|rivi|linia|linija|řádek|riadok|sor"
    "|satır|baris|dòng|строка|рядок|ред|γραμμή|行|列|줄"
)
BASH_ERROR_PLACE = rf"(?:[a-z -]+: )?(?:(?:{_LINE}):? ?(?P<line>\d+)|第? ?\d+ ?(?:行|번째 줄|\. sor))\s?[:：] ?"


def bash_error_pattern(files: Iterable[str], last_parts: Iterable[str]) -> re.Pattern[str]:
    """Return a pattern for bash's own errors, such as `tools.sh: line 9: x: unbound variable`.

    It matches only the script's files, since other programs say `line 3:` of their own input.
    The group `nameless` is set where bash names no file, and so any other bash could have said it.
    """
    known, later = sorted(set(files)), sorted(set(last_parts))
    names = [*_branches(known), *([f"^(?:.*/)?(?:{'|'.join(_branches(later))})"] if later else [])]
    nameless = r"^(?P<nameless>(?:\S*/)?bash|environment)"
    return re.compile(rf"(?:{'|'.join(names)}|{nameless}): (?:{BASH_ERROR_PLACE}|fork: ).*\n?", re.MULTILINE)


def _branches(words: list[str]) -> Iterable[str]:
    """Yield patterns that together match the sorted words. No two begin alike, so 500 cost as little as one."""
    for _, alike in itertools.groupby(words, lambda word: word[:1]):
        group = list(alike)
        first, last = min(group), max(group)  # all the others share what these two do
        start = next((first[:index] for index, letter in enumerate(first) if letter != last[index]), first)
        rests = [word[len(start) :] for word in group]
        yield re.escape(start) + (f"(?:{'|'.join(_branches(rests))})" if len(rests) > 1 else "")


class LoadError(NamedTuple):
    """Something that a script can set at its top level, and that the runtime can neither undo nor work under."""

    command: str  # a pattern for the command that is to blame
    cause: str
    fix: str


def _read_only(name: str) -> LoadError:
    cause = f"the script makes {name} read-only, and mcpsh sets it for each call"
    return LoadError(rf"(readonly|declare|typeset) .*\b{name}\b", cause, "Give your variable another name.")


# The keys are the words with which loading.bash refuses.
LOAD_ERRORS = {
    "restricted": LoadError(
        r"set .*-\w*r",
        "the script turns on restricted mode (`set -r`), in which mcpsh cannot capture output",
        "Move `set -r` into the functions that need it.",
    ),
    "descriptors": LoadError(
        r"ulimit .*-\w*n|exec .*5[67][<>]",
        "the script closes descriptor 56 or 57, or puts them out of reach with `ulimit -n`",
        "Leave descriptors 55 to 57 to mcpsh, or move that command into the functions that need it.",
    ),
    "limits": LoadError(
        r"ulimit ",
        "bash cannot fork or write a file after loading the script, as under a low `ulimit`",
        "Move `ulimit` into the functions that need it, and check that the temporary folder has room.",
    ),
    "FUNCNEST": LoadError(
        r".*\bFUNCNEST\b",
        "the script fixes FUNCNEST so low that mcpsh cannot call a function",
        "Make it 32 or more.",
    ),
    "MCP_STATE_DIR": LoadError(
        r"(?s).*MCP_STATE_DIR",
        "$MCP_STATE_DIR is used while the script loads, but only a call has one, as each caller has their own",
        "Use it only in the functions that are served.",
    ),
    **{
        name: _read_only(name)
        for name in ("REPLY", "MCP_CALL_ID", "MCP_CALL_TMPDIR", "MCP_CALLER", "MCP_CALLER_SCOPES")
    },
}
