"""Tells a core that mcpsh can stand in for from one that it has to run. The core is the old SDK's own file."""

import hashlib
import re
from collections.abc import Iterator, Mapping
from pathlib import Path

from mcpsh.base.errors import Diagnostic, Location
from mcpsh.script.legacy import MAIN_LOOP
from mcpsh.script.scanner import SourceFile, defined_on
from mcpsh.shell.manifest import Manifest

# The SHA-256 of mcpserver_core.sh at each commit of muthuishere/mcp-server-bash-sdk that changed it.
_UPSTREAM = {
    "46fc44ffa062009cd906203ce4fbf1b6b1e7156073bab677721cf321c4a2c380",  # 2f5632c
    "9f4f471ab13e25df435c4561745fefa978cd6eb3db2446c3cf92e96c14d5149a",  # 788019f
    "543ba39fb49eaae32db18c9b4bf9979aac19df85e7077ff0d85c9301edeb47f5",  # 7c12bab
    "a5d817f45191cb9dc3a902d8a8c95a7dde46f56699584e0fbbf2ace02a2e2166",  # e4fd19c
}
_FILTERED_LOOP = rf"""(?x)
      (?:^|[;&|]\ *) (?!\ *(?:tee|cat)\b) [^|;&#]+ \|\ *{MAIN_LOOP}\b
    | (?:^|[;&|\s]) {MAIN_LOOP}\b (?:[^|;&#]|>&)* (?:\|(?!\|)&?|(?:<\ *<|(?<!2)>\ *>)\() (?!\ *(?:tee|cat)\b)"""
_FILTERED_SHELL = r"\bexec\b[^;#]*(?:(?<![2-9])> *>|(?<![1-9])< *<)\((?! *(?:tee|cat)\b)"


def needs_own_loop(sources: Mapping[Path, SourceFile], manifest: Manifest) -> bool:
    """Return whether a server has a core that is not upstream's, or has replaced one of that core's functions."""
    if not (manifest.takeover and (loop := manifest.takeover.original)):
        return False
    core = sources.get(loop.file)
    if not core or hashlib.sha256("\n".join(core.lines).encode(errors="replace")).hexdigest() not in _UPSTREAM:
        return True

    names = {name for _, line in core.code if not line[0].isspace() and (name := defined_on(line))} - {MAIN_LOOP}
    return any(name not in manifest.functions or manifest.functions[name].file != loop.file for name in names)


def filters_around_loop(sources: Mapping[Path, SourceFile]) -> Iterator[Diagnostic]:
    """Yield an error for each program that is piped into the main loop or out of it, as we would bypass that."""
    cause = f"the messages of {MAIN_LOOP} pass a filter, which mcpsh would bypass"
    fix = f"Move the filter into the function {MAIN_LOOP}, around its loop."
    for source in sources.values():
        for number, line in source.code:
            where = Location(source.path, number)
            is_piped = MAIN_LOOP in line and not defined_on(line) and re.search(_FILTERED_LOOP, line)
            if is_piped or ("exec" in line and re.search(_FILTERED_SHELL, line) and _is_outside_calls(where, sources)):
                yield Diagnostic(where, cause, fix)


def _is_outside_calls(where: Location, sources: Mapping[Path, SourceFile]) -> bool:
    """Return whether a line is in no function that the main loop or a tool runs."""
    from mcpsh.script import syntax

    tree = syntax.SyntaxTree(sources)
    run = tree.reachable([MAIN_LOOP, *(name for name in tree.functions if name.startswith("tool_"))])
    spans = (
        (path, syntax.line_of(node), syntax.last_line_of(node))
        for path, node, _ in map(tree.functions.__getitem__, run)
    )
    return not any(path == where.file and first <= where.line <= last for path, first, last in spans)
