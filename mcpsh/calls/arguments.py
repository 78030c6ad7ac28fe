"""Turns what a client sent into what a function gets: repaired, validated, and bound to variables."""

import os
import re
from collections.abc import Iterator, Mapping, Sequence
from pathlib import Path
from typing import Any, NamedTuple

from mcpsh.base import jsontext, text
from mcpsh.base.jsontext import Json
from mcpsh.base.waiting import in_thread
from mcpsh.calls.failures import Failed, Failure, not_configured
from mcpsh.config.kinds import local_path
from mcpsh.loading.script import Tool
from mcpsh.schema.messages import Violation, faults_of, wrong_value
from mcpsh.schema.params import WORD, Param, root_variable, untyped
from mcpsh.schema.repair import repair
from mcpsh.script.specs import ToolSpec

_MAX_FAULTS_SHOWN = 50
_QUICK_VALUES = 200
_MAX_PATH_LENGTH = 4096


class Arguments(NamedTuple):
    """The valid arguments of a call, in the three forms that are needed."""

    values: Json
    as_json: str  # $1
    variables: dict[str, str | list[str]]


async def validate(tool: Tool, given: Json) -> Arguments:
    """Return a call's arguments, checked in a thread if that could be slow. Raises Failed."""
    if tool.spec.input.has_patterns or not _is_small(given):
        return await in_thread(bind, tool.spec, given, tool.script.cwd, tool.settings)
    return bind(tool.spec, given, tool.script.cwd, tool.settings)


def bind(tool: ToolSpec, given: Json, cwd: Path = Path(), settings: Mapping[str, str] = {}) -> Arguments:
    """Return the arguments, or raise Failed with every fault at once. A `root=` may use `cwd` and `settings`."""
    schema = tool.input
    faults: list[Violation] = []
    if schema.surely_accepts(given):
        values = dict(given)
    else:
        is_too_long = jsontext.number_out_of_range(given) is not None  # a repair would write the others out
        values = dict(given) if is_too_long else repair(given, schema.document, schema.document)
        faults = faults_of(schema.errors(values))
    rejected = {fault.path[0] for fault in faults if fault.path} if faults else ()
    for param in tool.params:
        if param.name not in values and "default" in param.schema:
            values[param.name] = param.schema["default"]
        if param.name in values and param.name not in rejected:
            root = _resolve_root(tool.name, param.root, cwd, settings) if param.root else None
            values[param.name] = _checked(values[param.name], [param.name], param, root, faults)
            if tool.uri and not (root or "pattern" in param.schema) and ".." in str(values[param.name]).split("/"):
                faults.append(wrong_value([param.name], values[param.name], 'text with no ".." between its slashes'))
    as_json = jsontext.compact_digits(values)
    if not is_unicode(as_json):
        broken = (name for name, value in values.items() if not is_unicode(name + jsontext.compact(value)))
        faults += [wrong_value([name], values[name], "text with no lone surrogate") for name in broken]
    if faults:
        raise Failed(_invalid_input(tool, faults))
    variables: dict[str, str | list[str]] = {}
    options: list[str] = []
    for param in tool.params:
        value = values.get(param.name)
        variables[param.name] = list(map(as_word, value or ())) if param.is_array else as_word(value)
        if param.flag or param.off_flag:
            options += _as_options(param, value)
            variables["MCP_ARGV"] = options
    return Arguments(values, as_json, variables)


def as_word(value: Any) -> str:
    """Return a value as a bash variable holds it."""
    return "" if value is None else untyped(value)


def is_unicode(words: str) -> bool:
    try:
        words.encode()
    except UnicodeEncodeError:
        return False
    return True


def broken_rule(kind: str, word: str) -> str | None:
    """Return what a word of this parameter type should have been, if it breaks a rule that JSON Schema cannot state."""
    if "\0" in word:
        return "text with no NUL character"
    if kind == "operand" and word.startswith("-"):
        return 'a string that does not begin with "-"'
    if kind == "word" and not re.fullmatch(WORD, word):
        return "one word of ASCII letters, digits and _./:,=@+%- that does not begin with @, +, % or -"
    return None


def _is_small(given: Json) -> bool:
    """Return whether the arguments are sure to be checked so quickly that it can be done on the event loop."""
    budget = _QUICK_VALUES
    values: list[Any] = [given]
    for value in values:  # which grows as it goes
        if isinstance(value, str):
            budget -= len(value) // 256  # it may be JSON in a string
        elif isinstance(value, (dict, list)):
            budget -= len(value)
            if budget >= 0:
                values += value.values() if isinstance(value, dict) else value
    return budget >= 0


def _as_options(param: Param, value: Any) -> Iterator[str]:
    """Yield the words that an argument adds to MCP_ARGV."""
    flag, items = param.flag or "", value or [] if param.is_array else [value]
    if items and param.items == "list":
        yield from [flag, *map(as_word, items)]
        return
    for item in [",".join(map(as_word, items))] if items and param.items == "comma" else items:
        if isinstance(item, bool):
            yield from filter(None, [flag if item else param.off_flag])
        elif item is not None:
            yield from [flag + as_word(item)] if flag.endswith("=") else [flag, as_word(item)]


def _checked(value: Any, path: Sequence[str | int], param: Param, root: Path | None, faults: list[Violation]) -> Any:
    """Return a value with any path in it resolved, and add the rules that it breaks to `faults`."""
    if isinstance(value, list):
        return [_checked(item, [*path, index], param, root, faults) for index, item in enumerate(value)]
    if not isinstance(value, str) or not is_unicode(value):
        return value
    # Only the first item of a list follows its flag, so a program would take a later "-x" for an option.
    expected = broken_rule("operand" if param.items == "list" and param.kind == "string" else param.kind, value)
    word = _under(root, value) if root and not expected else value
    if word is None:
        expected = "a path inside the served folder, relative to it"
    elif param.items == "comma" and "," in word:
        expected = "a value with no comma"
    if expected:
        faults.append(wrong_value(path, value, expected))
    return word or value


def _resolve_root(tool: str, root: str, cwd: Path, settings: Mapping[str, str]) -> Path:
    variable, rest = root_variable(root)
    folder = local_path(os.path.expanduser((settings.get(variable, "") if variable else "") + rest))
    if folder is None or (variable and not settings.get(variable)):
        raise Failed(not_configured(tool, [f"a folder on this machine for root={root}"]))
    return Path(os.path.realpath(cwd / folder))


def _under(root: Path, written: str) -> str | None:
    """Return a path as an absolute one, or None if it is not inside `root`.

    A symlink at its end is kept, so that `rm` and `mv` act on the link. The link and its target must both be inside.
    """
    path = local_path(written) if len(written) <= _MAX_PATH_LENGTH else None
    target = None if path is None else _real_path_under(root, root / path)
    if path is None or target is None:
        return None
    folder, name = os.path.split(os.path.join(root, path))  # pathlib would drop the slash of "link/"
    if not os.path.islink(os.path.join(os.path.realpath(folder), name)) or name in ("", ".", ".."):
        return target
    if inside := _real_path_under(root, Path(folder)):
        return os.path.join(inside, name)
    return target if target == str(root) else None  # the root itself may be known by a link


def _real_path_under(root: Path, path: Path) -> str | None:
    resolved = os.path.realpath(path)
    # At a symlink loop realpath gives up and only tidies the rest, which may leave a link unresolved.
    is_resolved = not any(os.path.islink(part) for part in [Path(resolved), *Path(resolved).parents])
    return resolved if is_resolved and Path(resolved).is_relative_to(root) else None


def _invalid_input(tool: ToolSpec, faults: list[Violation]) -> Failure:
    said = " ".join(map(str, faults[:_MAX_FAULTS_SHOWN]))
    properties = tool.input.document.get("properties", {})
    names = [str(fault.path[0]) for fault in faults[:_MAX_FAULTS_SHOWN] if fault.path]
    meant = filter(None, (name if name in properties else text.nearest(name, properties) for name in names))
    expected = {name: properties[name] for name in meant}
    message = f"Invalid input: {tool.name}. {said} Correct this and call {tool.name} again."
    detail = "rejected: " + ", ".join(expected) if expected else None
    return Failure("invalid_input", (message,), detail, expected=expected)
