"""Follows a script's `source` commands by reading its text, for when no code may run.

It knows the usual ways to spell a path: the script's own folder, a variable that is assigned or inherited, and a loop
over a glob. A path that only running the script would give is not followed.
"""

import glob
import os
import re
from collections import defaultdict
from collections.abc import Iterator, Mapping
from contextlib import suppress
from itertools import islice
from pathlib import Path

from mcpsh.base.errors import ScriptError
from mcpsh.script.scanner import SourceFile

_WORD = r"""(?:"[^"]*"|'[^']*'|[^\s;&|()<>"'])++"""
_START = r"(?:^|[;&|({!)]|\b(?:if|then|else|do|builtin|command)\s|=\S*\s)\s*+"
_SOURCE = rf"{_START}(?:source|\.)\s+(?:--\s+)?({_WORD})"
_EVALUATED_FILE = rf"""\beval\s+"?\$\((?:<\s*|cat\s+)({_WORD})\s*\)"""
_ASSIGNMENT = rf"\b(\w+)\+?=(?:\(([^()]*)\)|({_WORD}))|\bfor\s+(\w+)\s+in\s([^;]*)"
_VARIABLE = r"\$(?:(\w+)|\{(\w+)(?:\[[^]]*\])?(?::?[-=]((?:[^{}]|\{[^{}]*\})*)|[^{}]*)\})"
_UNKNOWN = "${__unknown}"
_MAX_FILES = 200
_MAX_PATHS = 200  # that one word may stand for
_MAX_EXPANSIONS = 8  # of variables in one word


def sourced_files(script: SourceFile, cwd: Path, environment: Mapping[str, str]) -> Iterator[SourceFile]:
    """Yield each file that a script plainly sources, and those that they source in turn."""
    values: dict[str, list[str]] = defaultdict(list)
    inherited = {**environment, "MCP_SCRIPT_DIR": str(script.path.parent)}
    sources, seen = [script], {script.path}
    for source in sources:  # which grows as it goes
        lines = [_without_substitutions(line) for _, line in source.code]
        for name, array, word, counter, words in (each for line in lines for each in re.findall(_ASSIGNMENT, line)):
            values[name or counter] += re.findall(_WORD, array or word or words)
        written = [word for line in lines for word in re.findall(_SOURCE, line)]
        written += [word for _, line in source.code for word in re.findall(_EVALUATED_FILE, line)]
        folders = [source.path.parent, script.path.parent, cwd]
        for pattern in (each for word in written for each in islice(_expand(word, values, inherited), _MAX_PATHS)):
            on_path = [] if "/" in pattern else [cwd / each for each in inherited.get("PATH", "").split(os.pathsep)]
            for file in _files_matching(pattern, [*folders, *on_path]):
                if file not in seen and len(seen) < _MAX_FILES:
                    seen.add(file)
                    with suppress(ScriptError):
                        sources.append(SourceFile(file))
                        yield sources[-1]


def _files_matching(pattern: str, folders: list[Path]) -> Iterator[Path]:
    """Yield the real path of each regular file that a glob matches, from any of these folders."""
    for folder in dict.fromkeys(folders) if "\0" not in pattern else ():
        found = (folder / name for name in sorted(glob.glob(pattern, root_dir=folder)))
        yield from (file.resolve() for file in found if os.path.isfile(file))


def _without_substitutions(line: str) -> str:
    """Replace each `$(…)` with the path that it plainly prints, or else with an unknown variable."""

    def printed(found: re.Match[str]) -> str:
        command, *words = [word.strip("\"'") for word in re.findall(_WORD, found[1]) if word[0] != "-"] or [""]
        if words and command in ("cd", "realpath", "readlink", "ls"):
            return str(words[0])
        if words and command == "dirname" and words[0].startswith(_UNKNOWN):
            return f"{words[0]}/.."
        return f"{words[0]}/*" if words and command == "find" else _UNKNOWN

    for _ in range(_MAX_EXPANSIONS):
        line = re.sub(r"\$\(([^()]*)\)", printed, line) if "$(" in line else line
    return line


def _expand(word: str, values: Mapping[str, list[str]], inherited: Mapping[str, str]) -> Iterator[str]:
    """Yield the globs that a word may stand for. An unknown variable at its start is taken for the script's folder."""
    words = [(re.sub(r"^~(?=/)", "$HOME", word), 0)]
    for each, expansions in islice(words, _MAX_PATHS * _MAX_EXPANSIONS):  # which grows as it goes
        each = re.sub("[\"']", "", each)
        if not (found := re.search(_VARIABLE, each)):
            yield re.sub(r"\{[^{}]*,[^{}]*\}", "*", each)
        elif expansions < _MAX_EXPANSIONS:
            name, before, after = found[1] or found[2], each[: found.start()], each[found.end() :]
            known = [*values.get(name, ()), *filter(None, [glob.escape(inherited.get(name, "")), found[3]])]
            for value in dict.fromkeys(known or ([] if before else ["."])):
                words.append((before + re.sub(r"^~(?=/)", "${HOME}", value) + after, expansions + 1))
