"""Reads from a bash syntax tree what decides whether a command runs.

The syntax trees of the functions that a legacy server ended up with, and chains of calls between them.

Follows the variables of a legacy core back to where they get their values.
"""

import re
from collections.abc import Callable, Iterator, Mapping
from functools import lru_cache
from pathlib import Path
from typing import NamedTuple

from tree_sitter import Node

from mcpsh.base.errors import Location
from mcpsh.script import legacy, syntax
from mcpsh.script.scanner import SourceFile, defined_on
from mcpsh.script.syntax import find, text_of
from mcpsh.shell.manifest import Manifest

BLOCKS = ("program", "compound_statement", "subshell", "command_substitution", "do_group", "case_item")
BRANCHES = ("if_statement", "elif_clause", "else_clause")
LOOPS = ("while_statement", "for_statement", "c_style_for_statement")
JUMPS = ("return", "exit", "continue", "break")
_NO_STATEMENTS = ("comment", "elif_clause", "else_clause")
_FORKS = ("subshell", "command_substitution", "process_substitution", "pipeline")


def words_of(command: Node) -> list[Node]:
    """Its name and its arguments."""
    words = [*command.children_by_field_name("name"), *command.children_by_field_name("argument")]
    is_prefixed = len(words) > 1 and text_of(words[0]) in ("builtin", "command") and text_of(words[1])[0] != "-"
    return words[1:] if is_prefixed else words


def name_of(node: Node) -> str:
    """Of a command, a function or an assigned variable."""
    words = words_of(node)
    return text_of(words[0]).partition("[")[0] if words else ""


def climb(node: Node, top: Node | None = None) -> Iterator[tuple[Node, Node]]:
    """Each child and its parent, from `node` up to `top` or to the function that holds it."""
    while node != top and node.type != "function_definition" and node.parent:
        yield node, node.parent
        node = node.parent


def holds(outer: Node, inner: Node) -> bool:
    return outer.start_byte <= inner.start_byte and inner.end_byte <= outer.end_byte


def is_forked(node: Node, top: Node | None = None) -> bool:
    return any(parent.type in _FORKS for _, parent in climb(node, top))


def conditions_of(branch: Node) -> list[Node]:
    end = next((child.start_byte for child in branch.children if child.type in ("then", "do_group")), 0)
    return [child for child in branch.named_children if child.end_byte <= end and child.type != "comment"]


def statements_of(block: Node) -> list[Node]:
    """Those that run one after another. For an `if`, those after `then`."""
    heads = [*conditions_of(block), *block.children_by_field_name("value")]
    return [child for child in block.named_children if child.type not in _NO_STATEMENTS and child not in heads]


def enclosing(node: Node, top: Node | None = None) -> Iterator[Node]:
    """The conditions, `case` items and `for` loops that `node` stands under."""
    for child, parent in climb(node, top):
        if parent.type in ("if_statement", "elif_clause", "while_statement") and child not in conditions_of(parent):
            yield from conditions_of(parent)
            for clause in parent.named_children:
                if clause.type == "elif_clause" and clause.end_byte <= child.start_byte:
                    yield from conditions_of(clause)
        elif parent.type == "list" and child != parent.named_children[0]:
            yield parent.named_children[0]
        elif parent.type in ("case_item", "for_statement") and child not in parent.children_by_field_name("value"):
            yield parent


def earlier(node: Node, top: Node | None = None) -> Iterator[Node]:
    """The statements that have run when `node` is reached, nearest first."""
    for child, parent in climb(node, top):
        if parent.type in (*BLOCKS, *BRANCHES, "list", "while_statement"):
            skipped = parent.children_by_field_name("value")
            if child.type in ("elif_clause", "else_clause"):
                skipped = statements_of(parent)
            before = [each for each in parent.named_children if each.end_byte <= child.start_byte]
            yield from (each for each in reversed(before) if each not in skipped and each.type not in _NO_STATEMENTS)


def jumps(statement: Node, exits: Callable[[Node], bool]) -> Iterator[Node]:
    """What in `statement` can skip the statements after it. `exits` says whether another command may."""
    for node in find(statement, "command", "expansion"):
        within = [parent.type for _, parent in climb(node, statement)]
        if "function_definition" in within or is_forked(node, statement):
            continue
        if node.type == "expansion":
            if any(child.type in ("?", ":?") for child in node.children):
                yield node
        elif name_of(node) in ("continue", "break"):
            if len(words_of(node)) > 1 or not set(within) & set(LOOPS):
                yield node
        elif name_of(node) in JUMPS or exits(node):
            yield node


def stops(node: Node, succeeds: bool, target: Node) -> bool:
    """Whether `target` is sure not to be reached once the command `node` has succeeded, or failed."""
    for child, parent in climb(node):
        others = [each for each in parent.named_children if each != child and each.type != "comment"]
        if parent.type == "negated_command":
            succeeds = not succeeds
        elif parent.type == "list":
            if child == parent.named_children[0]:
                if any(each.type == "&&" for each in parent.children) == succeeds:
                    return _always_jumps(others[-1]) and not holds(others[-1], target)
                if holds(others[-1], target):
                    return True
        elif parent.type == "if_statement" and conditions_of(parent)[-1:] == [child]:
            then = statements_of(parent)
            otherwise = [each for each in others if each.type in ("elif_clause", "else_clause")]
            taken, skipped = (then, otherwise) if succeeds else (otherwise, then)
            if any(holds(each, target) for each in taken):
                return False
            return any(holds(each, target) for each in skipped) or any(map(_always_jumps, taken))
        elif parent.type == "command_substitution" and not others:
            continue
        elif parent.type not in ("redirected_statement", "variable_assignment", "string"):
            return False
    return False


def _always_jumps(statement: Node) -> bool:
    if statement.type in ("compound_statement", "else_clause"):
        return any(map(_always_jumps, statements_of(statement)))
    return statement.type == "command" and name_of(statement) in JUMPS


class Function(NamedTuple):
    name: str
    where: Location
    tree: Node | None  # None if it cannot be parsed, or `eval` made it
    text: str

    def commands(self) -> list[Node]:
        return _commands(self.tree) if self.tree else []


class Frame(NamedTuple):
    """A function, and how it came to be called."""

    function: Function
    call: Node | None = None  # a command of the caller
    caller: "Frame | None" = None

    def outwards(self, node: Node) -> Iterator[tuple["Frame", Node]]:
        """This frame with `node`, then each caller with its call."""
        yield self, node
        if self.caller and self.call:
            yield from self.caller.outwards(self.call)

    def place(self, node: Node) -> Location:
        return Location(self.function.where.file, syntax.line_of(node))


class Functions:
    def __init__(self, sources: Mapping[Path, SourceFile], manifest: Manifest) -> None:
        self.sources = sources
        self._places = {name: where for name, where in manifest.functions.items() if where.file in sources}
        if manifest.takeover and manifest.takeover.original and manifest.takeover.original.file in sources:
            self._places[legacy.MAIN_LOOP] = manifest.takeover.original
        self._in_file: dict[Path, list[Node]] = {}
        self._found: dict[str, Function] = {}
        self._reachable: dict[str, list[Function]] = {}

    def get(self, name: str) -> Function | None:
        """The definition that was in force when the main loop was called."""
        if name in self._places and name not in self._found:
            self._found[name] = self._read(name, self._places[name])
        return self._found.get(name)

    def reachable(self, name: str) -> list[Function]:
        """The function, and all that it calls or sets as a trap, apart from tools."""
        if name not in self._reachable:
            found = self._reachable[name] = list(filter(None, [self.get(name)]))
            for function in found:  # which grows as it goes
                for callee in dict.fromkeys(_mentioned(function)):
                    if not callee.startswith("tool_") and (each := self.get(callee)) and each not in found:
                        found.append(each)
        return self._reachable[name]

    def enter(self, frame: Frame, command: Node) -> Frame | None:
        """None for a program, and for a function that is already running."""
        callee = self.get(name_of(command))
        if not callee or any(each.function == callee for each, _ in frame.outwards(command)):
            return None
        return Frame(callee, command, frame)

    def exits(self, command: Node) -> bool:
        """Whether it calls a function that may end the shell."""
        return any(_may_exit(each) for each in self.reachable(name_of(command)))

    def replaced(self, name: str) -> list[Function]:
        """Its other definitions."""
        files = [path for path, source in self.sources.items() if any(name in line for line in source.lines)]
        found = [_function(name, path, node) for path in files for node in self._trees(path) if name_of(node) == name]
        return [each for each in found if each != self.get(name)]

    def _trees(self, file: Path) -> list[Node]:
        if file not in self._in_file:
            root = syntax.parse("\n".join(self.sources[file].lines))
            self._in_file[file] = list(syntax.find(root, "function_definition"))
            if root.has_error:  # which may have swallowed the functions around it
                self._in_file[file] = [each for each in self._in_file[file] if not each.has_error]
                self._in_file[file] += _one_by_one(self.sources[file], set(map(syntax.line_of, self._in_file[file])))
        return self._in_file[file]

    def _read(self, name: str, where: Location) -> Function:
        for node in self._trees(where.file):
            if name_of(node) == name and syntax.line_of(node) <= where.line <= node.end_point[0] + 1:
                return _function(name, where.file, node)
        # A wrapper keeps what it wraps with: eval "old_$(declare -f name)"
        for _, line in self.sources[where.file].code:
            copied = re.search(r"\beval\b.*\b(?:declare|typeset) -f (\w+)", line)
            if copied and name != copied[1] and (name in line or name.replace(copied[1], "$(") in line):
                originals = self.replaced(copied[1])
                if len(originals) == 1:
                    return originals[0]._replace(name=name)
        source = self.sources[where.file]
        start = source.definition_line(name, where.line)
        return Function(name, where, None, _definition_at(source, start) if start else "")


@lru_cache(maxsize=256)
def _may_exit(function: Function) -> bool:
    if not (body := function.tree and function.tree.child_by_field_name("body")):
        return not function.text or bool(re.search(r"\bexit\b|:\?", function.text))
    return any(name_of(each) in ("exit", "") for each in jumps(body, lambda _: False))


@lru_cache(maxsize=256)
def _commands(function: Node) -> list[Node]:
    return list(syntax.find(function, "command"))


def _one_by_one(source: SourceFile, known: set[int]) -> Iterator[Node]:
    for number, line in source.code:
        if defined_on(line) and number not in known:
            root = syntax.parse("\n" * (number - 1) + _definition_at(source, number))
            yield from (node for node in root.named_children[:1] if node.type == "function_definition")


def _definition_at(source: SourceFile, number: int) -> str:
    """Up to the brace that is indented as its first line is, or else to the end of the file."""
    first, *rest = source.lines[number - 1 :]
    end = first[: len(first) - len(first.lstrip())] + "}"
    length = next((index + 1 for index, line in enumerate(rest) if line.startswith(end)), len(rest))
    return first if first.rstrip().endswith("}") else "\n".join([first, *rest[:length]])


def _function(name: str, file: Path, node: Node) -> Function:
    return Function(name, Location(file, syntax.line_of(node)), None if node.has_error else node, text_of(node))


def _mentioned(function: Function) -> Iterator[str]:
    if not function.tree:
        yield from re.findall(r"\w+", function.text)
    for command in function.commands():
        yield from re.findall(r"\w+", text_of(command)) if name_of(command) == "trap" else [name_of(command)]


_LOCAL = r"(?:local|declare|typeset)\b(?! -\w*[gfF])"
_ONE_VARIABLE = re.compile(r"""("?)\$(?:(\w+)|\{(\w+)(?::?-(?:""|\\?\{\\?\})?)?\})\1""")


class Assigned(NamedTuple):
    frame: Frame
    node: Node  # an assignment, a command that reads into the variable, a `for` loop, or a caller's argument


def variables_in(node: Node) -> list[str]:
    """Those that it reads."""
    names = []
    for each in find(node, "variable_name", "special_variable_name", "regex", "extglob_pattern"):
        parent = each.parent
        if each.type in ("regex", "extglob_pattern"):
            names += re.findall(r"\$\{?(\w+)", text_of(each))
        elif parent and parent.type not in ("declaration_command", "for_statement", "unset_command"):
            is_target = parent.type == "variable_assignment" and parent.child_by_field_name("name") == each
            names += [] if is_target else [text_of(each)]
    return names


def sole_variable(code: str) -> str | None:
    found = _ONE_VARIABLE.fullmatch(code)
    return found[2] or found[3] if found else None


def assignments(tree: Node) -> Iterator[tuple[str, Node]]:
    for node in find(tree, "variable_assignment", "for_statement", "command", "postfix_expression"):
        if node.type == "variable_assignment":
            yield name_of(node), node
        elif node.type == "for_statement":
            yield text_of(node.child_by_field_name("variable")), node
        elif node.type == "postfix_expression":
            yield text_of(node.named_children[0]), node
        elif name_of(node) in ("read", "mapfile", "readarray"):
            yield from ((text_of(word), node) for word in words_of(node)[1:] if text_of(word).isidentifier())
        elif name_of(node) == "printf" and text_of(node).split()[1:2] == ["-v"]:
            yield text_of(node).split()[2], node


def locals_of(tree: Node) -> set[str]:
    declarations = [each for each in find(tree, "declaration_command") if re.match(_LOCAL, text_of(each))]
    return {name_of(child) or text_of(child) for each in declarations for child in each.named_children}


class Values:
    def __init__(self, functions: Functions) -> None:
        self._functions = functions
        self._known: dict[tuple[str, Frame], list[Assigned]] = {}
        self._tables: dict[Node, tuple[list[tuple[str, Node]], set[str]]] = {}

    def of(self, name: str, frame: Frame) -> list[Assigned]:
        """Empty if the variable comes from outside the core's functions."""
        if (name, frame) not in self._known:
            is_argument = name.isdigit() or name in ("@", "*")
            self._known[name, frame] = list((self._passed if is_argument else self._assigned)(name, frame))
        return self._known[name, frame]

    def trail(self, node: Node, frame: Frame) -> Iterator[Assigned]:
        """`node`, and all that flows into it through variables."""
        found, seen = [Assigned(frame, node)], {node}
        for value in found:  # which grows as it goes
            yield value
            for name in variables_in(value.node) if value.node.type != "for_statement" else ():
                new = [each for each in self.of(name, value.frame) if each.node not in seen]
                found += new
                seen.update(each.node for each in new)

    def origin(self, name: str, frame: Frame) -> tuple[str, tuple[Assigned, ...]]:
        """The same for two variables if one is only a copy of the other."""
        for _ in range(20):
            values = self.of(name, frame)
            source = len(values) == 1 and (values[0].node.child_by_field_name("value") or values[0].node)
            if not (source and (copied := sole_variable(text_of(source)))):
                break
            name, frame = copied, values[0].frame
        return name, tuple(self.of(name, frame))

    def _passed(self, name: str, frame: Frame) -> Iterator[Assigned]:
        if frame.call and frame.caller and name != "0":
            words = words_of(frame.call)[1:]
            if [text_of(word) for word in words] == ['"$@"']:
                yield from self._passed(name, frame.caller)
            else:
                is_shifted = any(name_of(command) == "shift" for command in frame.function.commands())
                chosen = words[int(name) - 1 : int(name)] if name.isdigit() and not is_shifted else words
                yield from (Assigned(frame.caller, word) for word in chosen)

    def _assigned(self, name: str, frame: Frame) -> Iterator[Assigned]:
        at: Frame | None = frame
        while at:
            yield from self._set_within(name, at, set())
            if name in self._table(at)[1]:
                return
            at = at.caller

    def _set_within(self, name: str, frame: Frame, calls: set[Node]) -> Iterator[Assigned]:
        """By the function, or by one that it calls in the same shell."""
        yield from (Assigned(frame, node) for each, node in self._table(frame)[0] if each == name)
        for command in frame.function.commands():
            callee = self._functions.enter(frame, command)
            if not callee or command in calls or name in self._table(callee)[1] or is_forked(command):
                continue
            if any(name in each.text for each in self._functions.reachable(callee.function.name)):
                calls.add(command)
                yield from self._set_within(name, callee, calls)

    def _table(self, frame: Frame) -> tuple[list[tuple[str, Node]], set[str]]:
        tree = frame.function.tree
        if tree and tree not in self._tables:
            self._tables[tree] = list(assignments(tree)), locals_of(tree)
        return self._tables[tree] if tree else ([], set())
