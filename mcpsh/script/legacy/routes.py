"""Finds the ways from a legacy server's main loop to the command that calls a tool."""

import re
from collections.abc import Iterator
from typing import NamedTuple

from tree_sitter import Node

from mcpsh.script.legacy import functions
from mcpsh.script.legacy.functions import (
    Assigned,
    Frame,
    Functions,
    Values,
    name_of,
    sole_variable,
    variables_in,
    words_of,
)
from mcpsh.script.syntax import text_of

CALLS_A_TOOL = re.compile(r"""\btool_"?\$\{?(\w+)\b(?!\}?"?_cancel)""")
_LAUNCHERS = ("eval", "exec", "time", "timeout", "bash", "env")
_FIELD = re.compile(r"""\bjq (?:-\w+ )*['"]?(?:\.params)?\.(name|arguments)(?: // \S+?)?['"]?(?:\)| <<<)""")


class Route(NamedTuple):
    frame: Frame
    command: Node
    roles: dict[object, str]  # "name" and "arguments", by the origin of the variable that holds each
    only: str | None = None  # the tool, if the command spells it out
    skipped: int = 0  # the words before the tool's, as in `timeout 9`

    def role_of(self, word: Node | None, frame: Frame, values: Values) -> str | None:
        if not (variable := sole_variable(text_of(word))):
            return None
        origin = values.origin(variable, frame)
        field = len(origin[1]) == 1 and _FIELD.search(text_of(origin[1][0].node))
        return self.roles.get(origin) or (field[1] if field else None)


def find(loop: Frame, functions: Functions, values: Values) -> list[Route]:
    commands = list(commands_under(loop, functions))
    routes = [route for frame, command in commands if (route := _route(frame, command, functions, values))]
    # A fork may look its functions up in a table.
    return routes or [Route(frame, each, {}) for frame, each in commands if sole_variable(name_of(each))]


def commands_under(frame: Frame, functions: Functions) -> Iterator[Assigned]:
    """Less those of functions that have nothing to do with tools, as a large library has many."""
    for command in frame.function.commands():
        yield Assigned(frame, command)
        if callee := functions.enter(frame, command):
            is_of_tools = any("tool" in each.name + each.text for each in functions.reachable(name_of(command)))
            is_handed_one = "tool_" in frame.function.text or frame.function.name.startswith("handle_")
            if is_of_tools or is_handed_one or not frame.caller:
                yield from commands_under(callee, functions)


def _route(frame: Frame, command: Node, functions: Functions, values: Values) -> Route | None:
    words = words_of(command)
    if name_of(command).startswith("tool_") and functions.get(name_of(command)):
        return Route(frame, command, {}, name_of(command).removeprefix("tool_"))
    if not any("tool_" in each.function.text for each, _ in frame.outwards(command)):
        return None
    for index, word in enumerate(words if name_of(command) in _LAUNCHERS else words[:1]):
        for value in values.trail(word, frame) if variables_in(word) else ():
            if "_cancel" in text_of(value.node):
                break
            if found := CALLS_A_TOOL.search(text_of(value.node)):
                roles: dict[object, str] = {values.origin(found[1], value.frame): "name"}
                if arguments := sole_variable("".join(map(text_of, words[index + 1 : index + 2]))):
                    roles[values.origin(arguments, frame)] = "arguments"
                return Route(frame, command, roles, skipped=index)
    return None


def merges_stderr(route: Route) -> bool:
    """Whether the tool's stderr goes where its stdout does."""
    out, error = "out", "error"
    for redirection in reversed([each for _, node in route.frame.outwards(route.command) for each in _around(node)]):
        found = re.fullmatch(r"([12&]?)>[>|]?(&?)\s*(.+)", redirection)
        if found:
            stream, is_copy, place = found[1], found[2], re.sub(r"""["'{}]""", "", found[3])
            copies = {"1": out, "2": error} if is_copy else {"/dev/stdout": out, "/dev/fd/1": out, "/dev/stderr": error}
            is_both = stream == "&" or (is_copy and not stream and place.startswith(("$", "/")))
            place = copies.get(place, place)
            out, error = (place, place) if is_both else (out, place) if stream == "2" else (place, error)
    return out == error


def _around(node: Node) -> Iterator[str]:
    """The redirections that hold for `node`, the last to be made first. A capture counts as one."""
    yield from map(text_of, reversed(node.children_by_field_name("redirect")))
    is_last = True  # the grammar hangs the redirections of a list's last command on the whole list
    for child, parent in functions.climb(node):
        for statement in functions.earlier(child, parent):
            if text_of(statement).startswith("exec "):
                yield from map(text_of, reversed(statement.children_by_field_name("redirect")))
        if parent.type in ("redirected_statement", "function_definition") and is_last:
            yield from map(text_of, reversed(parent.children_by_field_name("redirect")))
        pipe = child.next_sibling.type if parent.type == "pipeline" and child.next_sibling else None
        if pipe == "|&":
            yield "2>&1"
        if pipe or parent.type in ("command_substitution", "process_substitution"):
            yield f">capture-{parent.id}"
        is_last = parent.type not in ("list", "pipeline") or (is_last and child == parent.named_children[-1])
