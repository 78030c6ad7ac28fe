"""Recognises a server written for the pure-bash SDK. `translating` reads what it declares."""

import re
from collections.abc import Collection, Iterable, Iterator
from itertools import chain, islice
from pathlib import Path

from mcpsh.script.scanner import SourceFile
from mcpsh.shell.manifest import Manifest

MAIN_LOOP = "run_mcp_server"
TOOLS_VARIABLE = "MCP_TOOLS_LIST_FILE"
CONFIG_VARIABLE = "MCP_CONFIG_FILE"

_SETS_TOOL_LIST = re.compile(rf"^\s*(?:\w+ )?{TOOLS_VARIABLE}=")
_CALLS_MAIN_LOOP = re.compile(rf"(?:^|[;&|){{]|\bthen|\belse)\s*{MAIN_LOOP}\b")
_SOURCES_CORE = re.compile(r"(?:^|\s)(?:source|\.)\s.*mcpserver_core\.sh")
# Strings and comments. One is prose if it has a space outside its command substitutions. A path seldom has.
_PROSE = r"""\\.|'[^']*'|"(?:\\.|\$\((?:[^()]|\([^()]*\))*\)|[^"\\])*"|(?<!\S)#.*"""
_OWN_FOLDER = r"BASH_SOURCE|\$\{?0\b|MCP_SCRIPT_DIR"
_PLAIN_SOURCE = r"""(?:source|\.) +"?(?P<folder>\$\(.*\)|\$\{.*\}|\$\w+)"?/(?P<path>[\w./-]+)"?\s*(?:\|\|.*)?"""
_TOP_LEVEL_SIGN = (
    rf"(?m)^(?:(?:\w+ )?{TOOLS_VARIABLE}=|(?:function +)?{MAIN_LOOP}\b|(?:source|\.) .*mcpserver_core\.sh)"
)
_FILES_TO_TRY = 8


def _has(source: SourceFile, *signs: re.Pattern[str]) -> bool:
    lines = [line for _, line in source.code]
    if not any(sign.search(line) for line in lines if "mcp" in line.lower() for sign in signs):
        return False
    code = re.sub(_PROSE, _unless_prose, "\n".join(lines))
    return any(sign.search(line) for line in code.split("\n") for sign in signs)


def _unless_prose(string: re.Match[str]) -> str:
    before = string.string[max(0, string.start() - 7) : string.start()]
    is_run = before.endswith(("source ", ". ", "eval "))
    return string[0] if is_run or not re.search(r"\s", re.sub(r"\$\(.*\)", "", string[0])) else '""'


def looks_legacy(source: SourceFile) -> bool:
    """Guess from a script's text whether it uses the legacy SDK. That decides whether its main guards fire."""
    if _has(source, _SETS_TOOL_LIST, _CALLS_MAIN_LOOP, _SOURCES_CORE):
        return True
    return any(map(_has_top_level_sign, islice(plainly_sourced(source), _FILES_TO_TRY)))


def plainly_sourced(source: SourceFile) -> Iterator[Path]:
    """Yield the files that unindented lines source by a path from the script's own folder."""
    for _, line in source.code:
        if line.startswith(("source ", ". ")) and (found := re.fullmatch(_PLAIN_SOURCE, line)):
            setting = found["folder"].strip("${}") + "="
            settings = (each for _, each in source.code if setting in each and ".." not in each)
            if any(re.search(_OWN_FOLDER, each) for each in chain([found["folder"]], settings)):
                yield source.path.parent / found["path"]


def _has_top_level_sign(file: Path) -> bool:
    try:
        content = file.read_text(errors="replace") if file.is_file() else ""
    except OSError:
        return False
    if not any(word in content for word in (TOOLS_VARIABLE, MAIN_LOOP, "mcpserver_core")):
        return False
    code = "\n".join(line for _, line in SourceFile(file, content).code)
    return bool(re.search(_TOP_LEVEL_SIGN, re.sub(_PROSE, _unless_prose, code)))


def is_legacy(manifest: Manifest, changed_variables: Collection[str], sources: Iterable[SourceFile]) -> bool:
    """Return whether a loaded script uses the legacy SDK. Missing that would serve functions that its list omits."""
    if manifest.takeover or MAIN_LOOP in manifest.functions or TOOLS_VARIABLE in changed_variables:
        return True
    # The script may have set it to just the value that it inherited.
    lines = (line for source in sources for _, line in source.code)
    return TOOLS_VARIABLE in manifest.variables and any(map(_SETS_TOOL_LIST.search, lines))
