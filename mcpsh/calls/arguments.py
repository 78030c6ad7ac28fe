"""Turns what a client sent into what a function gets: repaired, validated, and bound to variables."""

import os
from collections.abc import Callable, Iterator, Mapping, Sequence
from pathlib import Path
from typing import Any, NamedTuple

from mcpsh.base import jsontext, text
from mcpsh.base.jsontext import Json
from mcpsh.calls.failures import Failed, Failure, not_configured
from mcpsh.schema.messages import Fault, faults_of, wrong_value
from mcpsh.schema.params import Param, root_variable, untyped
from mcpsh.schema.repair import repair
from mcpsh.script.specs import ANY_OBJECT, ToolSpec

_MOST_FAULTS_SHOWN = 50
_QUICK_VALUES = 200


class Bound(NamedTuple):
    values: Json
    argument: str  # $1
    variables: dict[str, str | list[str]]


class Roots(NamedTuple):
    """What a `root=` is relative to."""

    cwd: Path
    settings: Mapping[str, str]

    def resolve(self, root: str) -> Path | None:
        variable, rest = root_variable(root)
        start = self.settings.get(variable) if variable else ""
        if start is None or (variable and not start):
            return None
        return Path(os.path.realpath(self.cwd / os.path.expanduser(start + rest)))


def is_quick_to_check(entry: ToolSpec, arguments: Json) -> bool:
    """Whether `bind` is sure to take so little time that it can run on the event loop."""
    if entry.input.has_patterns:
        return False
    budget = _QUICK_VALUES
    values: list[Any] = [arguments]
    for value in values:  # which grows as it goes
        if isinstance(value, dict | list):
            budget -= len(value)
            if budget >= 0:
                values += value.values() if isinstance(value, dict) else value
        elif isinstance(value, str):
            budget -= len(value) // 256  # it may be JSON in a string
    return budget >= 0


def bind(entry: ToolSpec, arguments: Json, roots: Callable[[], Roots]) -> Bound:
    """Raises Failed, naming every fault at once."""
    document = entry.input.document
    values, faults = arguments, []
    if document is not ANY_OBJECT:
        values = repair(arguments, document, document)
        faults = faults_of(entry.input.errors(values))
    rejected = {fault.path[0] for fault in faults if fault.path}
    for param in entry.params:
        if param.name not in values and "default" in param.schema:
            values[param.name] = param.schema["default"]
        if param.name in values and param.name not in rejected:
            values[param.name] = _checked(param, values[param.name], entry.name, roots, faults)
    as_json = jsontext.compact(values)
    if not is_unicode(as_json):
        broken = (name for name, value in values.items() if not is_unicode(name + jsontext.compact(value)))
        faults += [wrong_value([name], values[name], "text with no lone surrogate") for name in broken]
    if faults:
        raise Failed(_invalid_input(entry, faults))
    variables = {param.name: as_variable(param, values.get(param.name)) for param in entry.params}
    if flagged := [param for param in entry.params if param.flag]:
        variables["MCP_ARGV"] = [word for param in flagged for word in _as_options(param, values.get(param.name))]
    return Bound(values, as_json, variables)


def _as_options(param: Param, value: Any) -> Iterator[str]:
    assert param.flag
    for item in value or () if param.is_array else [value]:
        if item is True:
            yield param.flag
        elif item is not None and item is not False:
            yield from [param.flag + as_word(item)] if param.flag.endswith("=") else [param.flag, as_word(item)]


def as_variable(param: Param, value: Any) -> str | list[str]:
    return [as_word(item) for item in value or ()] if param.is_array else as_word(value)


def as_word(value: Any) -> str:
    return "" if value is None else untyped(value)


def is_unicode(words: str) -> bool:
    try:
        words.encode()
    except UnicodeEncodeError:
        return False
    return True


def _checked(param: Param, value: Any, tool: str, roots: Callable[[], Roots], faults: list[Fault]) -> Any:
    """Apply the rules that JSON Schema cannot state."""
    root = roots().resolve(param.root) if param.root else None
    if param.root and not root:
        raise Failed(not_configured(tool, [f"the setting in root={param.root}"]))

    def check(item: Any, path: Sequence[str | int]) -> Any:
        if not isinstance(item, str) or not is_unicode(item):
            return item
        if broken := next(broken_rules(param.kind, item), None):
            faults.append(wrong_value(path, item, broken))
        elif root and (resolved := _under(root, item)):
            return resolved
        elif root:
            faults.append(wrong_value(path, item, "a path inside the served folder, relative to it"))
        return item

    if isinstance(value, list):
        return [check(item, [param.name, index]) for index, item in enumerate(value)]
    return check(value, [param.name])


def broken_rules(kind: str, word: str) -> Iterator[str]:
    if "\0" in word:
        yield "text with no NUL character"
    if kind == "operand" and word.startswith("-"):
        yield 'a string that does not begin with "-"'


def _under(root: Path, path: str) -> str | None:
    if len(path) > 4096:
        return None
    resolved = os.path.realpath(root / path)
    # At a symlink loop realpath gives up and only tidies the rest, which may leave a link unresolved.
    is_resolved = not any(os.path.islink(part) for part in [Path(resolved), *Path(resolved).parents])
    return resolved if is_resolved and Path(resolved).is_relative_to(root) else None


def _invalid_input(entry: ToolSpec, faults: list[Fault]) -> Failure:
    said = " ".join(map(str, faults[:_MOST_FAULTS_SHOWN]))
    properties = entry.input.document.get("properties", {})
    names = [str(fault.path[0]) for fault in faults[:_MOST_FAULTS_SHOWN] if fault.path]
    meant = filter(None, (name if name in properties else text.nearest(name, properties) for name in names))
    expected = {name: properties[name] for name in meant}
    message = f"Invalid input: {entry.name}. {said} Correct this and call {entry.name} again."
    detail = "rejected: " + ", ".join(expected) if expected else None
    return Failure("invalid_input", (message,), detail, expected=expected)
