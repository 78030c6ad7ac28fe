"""Finds what in a legacy server's main loop can refuse a call or hide a tool.

mcpsh never runs that loop. So each such gate either becomes a hook that it does run, or stops the load.
"""

import re
from collections.abc import Collection, Iterator, Mapping
from pathlib import Path
from typing import NamedTuple

from tree_sitter import Node

from mcpsh.base import text
from mcpsh.base.errors import Diagnostic, Location, ScriptError
from mcpsh.script import legacy
from mcpsh.script.legacy import functions, routes
from mcpsh.script.legacy.conditions import Doubt, Judge
from mcpsh.script.legacy.functions import (
    Assigned,
    Frame,
    Function,
    Functions,
    Values,
    assignments,
    locals_of,
    name_of,
    variables_in,
    words_of,
)
from mcpsh.script.legacy.hooks import BEFORE_HOOK, Hook, Hooks
from mcpsh.script.legacy.routes import Route
from mcpsh.script.scanner import SourceFile
from mcpsh.script.syntax import find, text_of
from mcpsh.shell.manifest import Manifest

_WAIVER = "# mcpsh: not a gate"
_OR_WAIVE = f" If it guards nothing, write `{_WAIVER}` above that line."
_CALL_FIX = (
    "Move the check into the tools, or into a function that is asked just before the call, as in "
    '`allowed "$name" "$arguments" || return`.' + _OR_WAIVE
)
_LIST_FIX = (
    f"Remove that code. Before {legacy.MAIN_LOOP}, set {legacy.TOOLS_VARIABLE} to a file that holds the list to serve."
    + _OR_WAIVE
)
_LISTS = "handle_tools_list"
_MOVE_FIX = f"Do that before {legacy.MAIN_LOOP} is called." + _OR_WAIVE
_CANCEL_HOOK = re.compile(r"""\$\{?\w+\}?"?_cancel\b""")
_ERREXIT = re.compile(r"\bset\s+(?:-\w*e|.*-o errexit)")
_FILTERED_INPUT = re.compile(
    rf"(?:^|[;&|] *)(?! *(?:tee|cat)\b)[^|;&#]*\| *{legacy.MAIN_LOOP}\b|^\s*{legacy.MAIN_LOOP}\b.*<\((?!tee|cat)"
)


class Core(NamedTuple):
    """What has to be kept of a core's ways."""

    hooks: Hooks
    merges_stderr: bool | None  # None if it has no command that calls a tool


def read(sources: Mapping[Path, SourceFile], manifest: Manifest, tools_file: Path, names: Collection[str]) -> Core:
    """`names` are those of the tools to serve. Raises ScriptError for a gate that cannot be honoured."""
    functions = Functions(sources, manifest)
    if not (loop := functions.get(legacy.MAIN_LOOP)):
        return Core(Hooks((Hook(BEFORE_HOOK, ("name", "arguments")),) if functions.get(BEFORE_HOOK) else ()), None)
    return _Search(functions, loop, manifest, tools_file, names).core()


class _Search:
    def __init__(
        self, functions: Functions, loop: Function, manifest: Manifest, tools_file: Path, names: Collection[str]
    ) -> None:
        self._functions = functions
        self._loop = Frame(loop)
        self._names = names
        self._values = Values(functions)
        self._judge = Judge(functions, self._values, manifest.variables, tools_file, names)
        self._machinery = functions.reachable(loop.name)
        self._routes = routes.find(self._loop, functions, self._values)
        self._steps = [Assigned(*step) for route in self._routes for step in route.frame.outwards(route.command)]
        code = [line for source in functions.sources.values() for _, line in source.code]
        self._has_errexit = any(map(_ERREXIT.search, code)) or bool(
            re.match(r"#!.* -\w*e", next(iter(functions.sources.values())).lines[0])
        )
        self._inherits_errexit = any("inherit_errexit" in line for line in code)
        self._diagnostics: dict[Location, Diagnostic] = {}

    def core(self) -> Core:
        self._check_input()
        self._check_list()
        self._check_choice_of_list()
        self._check_every_tool_is_reached()
        hooks = [tuple(dict.fromkeys(self._hooks_on(route))) for route in self._routes]
        if len(set(hooks)) > 1:
            route = self._routes[0]
            self._refuse(route.frame.place(route.command), "the core asks a hook before some calls only", _CALL_FIX)
        if self._diagnostics:
            raise ScriptError(*self._diagnostics.values())
        on_cancel = any(_CANCEL_HOOK.search(function.text) for function in self._machinery)
        merges = all(map(routes.merges_stderr, self._routes)) if self._routes else None
        return Core(Hooks(hooks[0] if hooks else (), on_cancel), merges)

    def _refuse(self, where: Location, cause: str, fix: str) -> None:
        lines = self._functions.sources[where.file].lines
        is_waived = _WAIVER in "".join(lines[where.line - 1 : where.line]) or lines[where.line - 2].strip() == _WAIVER
        if not is_waived:
            self._diagnostics.setdefault(where, Diagnostic(where, cause, fix))

    def _subject(self, function: Function) -> str:
        overrides = self._functions.replaced(function.name)
        return f"{function.name}, which overrides the core's," if overrides else function.name

    def _check_input(self) -> None:
        for path, source in self._functions.sources.items():
            for number, line in source.code:
                if legacy.MAIN_LOOP in line and _FILTERED_INPUT.search(line.replace("||", ";")):
                    self._refuse(Location(path, number), "requests pass a filter that mcpsh would go round", _CALL_FIX)

    def _check_list(self) -> None:
        handlers: list[Assigned] = []
        for frame, command in routes.commands_under(self._loop, self._functions):
            if name_of(command) == _LISTS and (callee := self._functions.enter(frame, command)):
                if not callee.function.tree:
                    return self._unreadable(callee.function)
                handlers.insert(0, Assigned(callee, callee.function.tree.children_by_field_name("body")[0]))
            items = (parent for _, parent in functions.climb(command) if parent.type == "case_item")
            handlers += [Assigned(frame, item) for item in items if re.match(r"\W*tools/list\W*\)", text_of(item))]
        for frame, node in dict.fromkeys(handlers):
            try:
                self._judge.of_list(node, frame)
            except Doubt as doubt:
                cause = f"{self._subject(frame.function)} makes a tool list that depends on {doubt}"
                self._refuse(frame.place(node), f"{cause}, and mcpsh never runs it", _LIST_FIX)
                break
        return None

    def _check_choice_of_list(self) -> None:
        for function in self._machinery:
            for name, node in assignments(function.tree) if function.tree else ():
                if name == legacy.TOOLS_VARIABLE and name not in variables_in(node):
                    cause = f"{function.name} chooses the tool list, and mcpsh never runs it"
                    self._refuse(Frame(function).place(node), cause, _LIST_FIX)

    def _check_every_tool_is_reached(self) -> None:
        for function in self._machinery:
            if not function.tree and (not self._routes or routes.CALLS_A_TOOL.search(function.text)):
                self._unreadable(function)
        if not self._routes:
            for function in self._machinery:
                for replaced in self._functions.replaced(function.name):
                    if routes.find(Frame(replaced), self._functions, self._values):
                        self._refuse(function.where, f"{self._subject(function)} calls no tool", _CALL_FIX)
            for path, source in self._functions.sources.items() if not self._diagnostics else ():
                for number, line in source.code:
                    if routes.CALLS_A_TOOL.search(line):
                        self._refuse(
                            Location(path, number), "the main loop never reaches this call of a tool", _CALL_FIX
                        )
        elif all(route.only for route in self._routes):
            route = self._routes[0]
            for name in set(self._names) - {each.only for each in self._routes}:
                cause = f"{route.frame.function.name} calls tools by name, and {name} is not among them"
                self._refuse(route.frame.function.where, cause, "Take it off the tool list, or call it there.")

    def _unreadable(self, function: Function) -> None:
        cause = f"mcpsh cannot parse {function.name}, so it cannot tell whether that refuses calls"
        self._refuse(function.where, cause, "Write it more plainly, and without eval." + _OR_WAIVE)

    def _hooks_on(self, route: Route) -> Iterator[Hook]:
        for frame, step in reversed(list(route.frame.outwards(route.command))):
            self._check_state(frame, step)
            hooks = {
                node: hook for node in self._commands_before(step) if (hook := self._hook(node, frame, step, route))
            }
            asked = {node for node, hook in hooks.items() if hook.function == BEFORE_HOOK}
            for at, decider in self._deciders(frame, step):
                for part in _parts(decider):
                    try:
                        self._judge.of_call(part, at, route)
                    except Doubt as doubt:
                        entry = [node for each, node in at.outwards(part) if each == frame]
                        if covering := {node for node in hooks if functions.holds(entry[0], node)}:
                            asked |= covering
                        else:
                            self._doubt(at, part, doubt)
            asked |= {node for node, hook in hooks.items() if self._is_optional(hook, frame)}
            for node in sorted(asked, key=lambda each: each.start_byte):
                if reason := self._why_unsound(hooks[node], node, frame, step):
                    cause = f"mcpsh cannot ask {hooks[node].function} as the core does, because it {reason}"
                    self._refuse(frame.place(node), cause, "Change that, or move the check into the tools.")
                yield hooks[node]
        for word in words_of(route.command)[route.skipped :]:  # the core may swap the tool, or rewrite its arguments
            try:
                self._judge.of_call(word, route.frame, route)
            except Doubt as doubt:
                self._doubt(route.frame, route.command, doubt)

    def _doubt(self, frame: Frame, node: Node, doubt: Doubt) -> None:
        code = text.shorten(text_of(node).split("\n")[0].strip(), 80)
        cause = f"{self._subject(frame.function)} may refuse or change a call at `{code}`, which depends on {doubt}"
        self._refuse(frame.place(node), f"{cause}, and mcpsh never runs it", _CALL_FIX)

    def _commands_before(self, step: Node) -> Iterator[Node]:
        return (command for statement in functions.earlier(step) for command in find(statement, "command"))

    def _deciders(self, frame: Frame, step: Node) -> Iterator[Assigned]:
        """All that has a say in whether `step` is reached."""
        conditions = list(functions.enclosing(step))
        yield from (Assigned(frame, each) for each in conditions if not self._only_picks_a_route(each, frame))
        for statement in functions.earlier(step):
            if self._has_errexit and statement not in conditions and self._can_trip_errexit(statement, frame):
                yield Assigned(frame, statement)
            for jump in functions.jumps(statement, self._functions.exits):
                if not any(self._has_route(each, frame) for each in functions.earlier(jump, statement)):
                    yield from self._causes(jump, statement, frame)
                    if jump == statement and name_of(jump) in functions.JUMPS:
                        self._doubt(frame, jump, Doubt("nothing"))

    def _causes(self, jump: Node, statement: Node, frame: Frame) -> Iterator[Assigned]:
        yield from (Assigned(frame, each) for each in functions.enclosing(jump, statement))
        if jump.type == "expansion":
            yield Assigned(frame, jump)
        elif callee := self._functions.enter(frame, jump):
            if not (tree := callee.function.tree):
                return self._unreadable(callee.function)
            for inner in functions.jumps(tree.children_by_field_name("body")[0], self._functions.exits):
                yield from self._causes(inner, tree, callee)
        return None

    def _has_route(self, node: Node, frame: Frame) -> bool:
        steps = (step for at, step in self._steps if at == frame)
        return any(functions.holds(node, step) for step in steps)

    def _only_picks_a_route(self, condition: Node, frame: Frame) -> bool:
        choice = condition.parent
        if not choice or choice.type != "if_statement":
            return False
        clauses = [each for each in choice.named_children if each.type in ("elif_clause", "else_clause")]
        branches = [functions.statements_of(each) for each in (choice, *clauses)]
        if not clauses and choice.parent:
            branches.append([each for each in choice.parent.named_children if each.start_byte >= choice.end_byte])
        elif clauses[-1].type != "else_clause":
            return False
        return all(any(self._has_route(each, frame) for each in branch) for branch in branches)

    def _can_trip_errexit(self, statement: Node, frame: Frame) -> bool:
        """Bash turns errexit off in a command substitution, unless it is told not to."""
        above = (parent.type for _, node in frame.outwards(statement) for _, parent in functions.climb(node))
        is_off = "command_substitution" in above and not (
            self._inherits_errexit or _ERREXIT.search(frame.function.text)
        )
        callee = self._functions.get(name_of(statement)) if statement.type == "command" else None
        is_a_check = callee and re.search(r"\breturn +[1-9]|\]\]?;?\s*\}$|\bgrep -\w*q", callee.text)
        return not is_off and bool(is_a_check or statement.type == "test_command")

    def _check_state(self, frame: Frame, step: Node) -> None:
        """What the loop sets up for a tool or a hook is missing under mcpsh."""
        statements = [Assigned(frame, each) for each in functions.earlier(step)] + [Assigned(frame, step)]
        for command in self._commands_before(step):
            if name_of(command) != BEFORE_HOOK and not functions.is_forked(command):
                called = self._functions.reachable(name_of(command))
                statements += [Assigned(Frame(each), each.tree) for each in called if each.tree and not frame.caller]
        for at, statement in statements:
            for node in find(statement, "unset_command", "function_definition"):
                if re.match(r"unset -f .*tool_|(?:function +)?tool_", text_of(node)):
                    self._refuse(
                        at.place(node), f"{at.function.name} changes the tools, and mcpsh never runs it", _MOVE_FIX
                    )
            for name, node in assignments(statement):
                if self._is_for_tools(name, node, at):
                    self._refuse(
                        at.place(node),
                        f"{at.function.name} sets {name} for the tools, and mcpsh never runs it",
                        _MOVE_FIX,
                    )

    def _is_for_tools(self, name: str, node: Node, frame: Frame) -> bool:
        if not name.isupper() or name in ("IFS", "MCP_CALL_TMPDIR", "REPLY") or re.search("LOG|_ID$", name):
            return False
        if re.fullmatch(rf'{name}="?\$\{{{name}:?-"*\}}"?', text_of(node)):
            return False
        starts = [BEFORE_HOOK, *(f"tool_{each}" for each in self._names)]
        readers = (function for start in starts for function in self._functions.reachable(start))
        read = re.compile(rf"\$\{{?{name}\b")
        return any(read.search(each.text) and f"{name}=" not in each.text for each in readers if each != frame.function)

    def _hook(self, command: Node, frame: Frame, step: Node, route: Route) -> Hook | None:
        """What to run in place of `command`, if that hands a function nothing but the name and the arguments."""
        name = name_of(command)
        roles = [route.role_of(word, frame, self._values) for word in words_of(command)[1:]]
        if text_of(command) == f'{name} "$@"' and frame.call and frame.caller:
            roles = [route.role_of(word, frame.caller, self._values) for word in words_of(frame.call)[1:]]
        hook = Hook(name, tuple(filter(None, roles)), is_forked=functions.is_forked(command, _shared(command, step)))
        if None in roles or not (self._functions.get(name) or self._is_optional(hook, frame)):
            if name == BEFORE_HOOK and self._functions.get(name):
                self._doubt(frame, command, Doubt("more than the tool's name and arguments"))
            return None
        if functions.stops(command, False, step):
            return hook
        if functions.stops(command, True, step):
            return None
        statement = next(each for each in functions.earlier(step) if functions.holds(each, command))
        after = text_of(statement)[command.end_byte - statement.start_byte :] + text_of(statement.next_named_sibling)
        if name == BEFORE_HOOK:
            is_heeded = "$?" in after or self._has_errexit or any(functions.jumps(statement, self._functions.exits))
            return hook._replace(status_decides=is_heeded and not re.match(r"[^\n;]*\|\| *(?:true|:)", after))
        is_bare = command == statement and "$?" not in after and not self._has_errexit
        return hook._replace(status_decides=False) if is_bare and self._functions.exits(command) else None

    def _is_optional(self, hook: Hook, frame: Frame) -> bool:
        """Whether the core asks it only if the server defines it."""
        probe = rf"\b(?:declare -[fF]|typeset -f|type(?: -t)?|command -v) +\"?{re.escape(hook.function)}\b"
        return hook.function.isidentifier() and bool(re.search(probe, frame.function.text))

    def _why_unsound(self, hook: Hook, command: Node, frame: Frame, step: Node) -> str | None:
        parts = self._functions.reachable(hook.function)
        trees = [each.tree for each in parts if each.tree]
        own = {name for tree in trees for name in locals_of(tree)}
        code = "\n".join(each.text for each in parts)
        read = set(re.findall(r"\$\{?[#!]?([A-Za-z_]\w*)", code)) | {
            name for each in trees for name in variables_in(each)
        }
        written = {name for tree in trees for name, _ in assignments(tree)} | set(re.findall(r"\+\+(\w+)", code))
        is_in_the_loops_shell = not any(functions.is_forked(node) for _, node in frame.outwards(command))
        for name in sorted(filter(str.isidentifier, read - own)):
            if name in written and is_in_the_loops_shell and name not in _set_first(parts):
                return f"keeps ${name} from one call to the next"
            if name not in written and self._values.of(name, frame):
                return f"reads the core's ${name}"
        for name in sorted(written - own) if not hook.is_forked else ():
            if name in variables_in(step):
                return f"changes the core's ${name}"
        if _ERREXIT.search(code) and not functions.stops(command, False, step):
            return "counts on errexit"
        return None


def _set_first(functions: list[Function]) -> set[str]:
    """The variables whose first mention is a plain assignment."""
    first: dict[str, bool] = {}
    for line in (line for function in functions for line in re.split(r"[\n;]", function.text)):
        found = re.match(r"\s*(?:\w+\(\) *\{ *)?(?:export |for )?(\w+)(?:=| in )(.*)", line)
        if found and not re.search(rf"\b{found[1]}\b", found[2]):
            first.setdefault(found[1], True)
        for word in re.findall(r"\w+", line):
            first.setdefault(word, False)
    return {name for name, is_assigned in first.items() if is_assigned}


def _shared(one: Node, other: Node) -> Node | None:
    """The highest node that holds `one` and not `other`."""
    return next((child for child, parent in functions.climb(one) if functions.holds(parent, other)), None)


def _parts(condition: Node) -> Iterator[Node]:
    """The commands and tests that a condition joins."""
    if condition.type in ("list", "negated_command"):
        for child in condition.named_children:
            yield from _parts(child)
    elif condition.type == "redirected_statement" and condition.named_children[0].type == "list":
        yield from _parts(condition.named_children[0])
        yield from condition.named_children[1:]
    else:
        yield condition
