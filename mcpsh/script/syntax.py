"""Parses bash with tree-sitter, and finds functions, commands and variables. An ordinary load does not import it."""

import re
from collections.abc import Callable, Iterable, Iterator, Mapping
from functools import cached_property
from itertools import pairwise
from pathlib import Path
from typing import NamedTuple

import tree_sitter_bash
from tree_sitter import Language, Node, Parser

from mcpsh.base.errors import Location
from mcpsh.script.scanner import SourceFile, defined_on

_BASH = Language(tree_sitter_bash.language())
_EXTGLOB = rb"[@!?*+]\((?:[^\s()]|\([^\s()]*\))+\)"

# Valid bash that the grammar rejects, each with a rewrite of the same length that it accepts.
_WORKAROUNDS: dict[bytes, Callable[[bytes], bytes]] = {
    rb"\(\(.*?\)\)": lambda text: re.sub(rb"\d+#(?=\$)", lambda base: base[0][:-1] + b"+", text),  # no extglob in here
    _EXTGLOB: lambda pattern: re.sub(rb"[^\w$\"'{}\\]", b".", pattern),
    rb"\\[\\?*]": lambda escape: b"__",
    rb"(?:>[>&]? *[^\s<>|;&]+ +)<<<": lambda redirections: redirections[:-2] + b"  ",
    rb"\bfor \w+ do\b": lambda loop: loop[:-3] + b";do",
    rb"(?<=[\d\s])<>": lambda both_ways: b">>",
}
_REJECTED = re.compile(b"|".join(b"(%s)" % pattern for pattern in _WORKAROUNDS))

_WRAPPERS = {"command", "builtin", "exec", "nohup", "time"}  # their first argument is the real command

_COMMAND_LINE = re.compile(r"^(\s*(?:if|elif|while|until)\b|).*?(; *(?:then|do)|)$")
_MAX_LINES_TRIED = 50


def parse(code: str) -> Node:
    """Return the root node. Byte offsets, lines and the nodes' text are those of `code`."""
    written = code.encode()
    # The grammar rejects ${text:$offset}, but takes ${text: offset}, which means the same.
    buffer = bytearray(re.sub(rb"(\$\{[\w@*]+(?:\[[@*]\])?:)\$(?=[A-Za-z_])", rb"\1 ", written))
    parser = Parser(_BASH)  # not shared, because loads run in threads
    root = parser.parse(buffer).root_node
    if root.has_error:
        buffer = bytearray(_REJECTED.sub(_apply_workaround, buffer))
        root = parser.parse(buffer).root_node
    buffer[:] = written  # nodes read their text from it
    return root


def _apply_workaround(found: re.Match[bytes]) -> bytes:
    rewrite = list(_WORKAROUNDS.values())[(found.lastindex or 1) - 1]
    return rewrite(bytes(found[0]))


def text_of(node: Node | None) -> str:
    return node.text.decode() if node and node.text else ""


def line_of(node: Node) -> int:
    return node.start_point[0] + 1


def last_line_of(node: Node) -> int:
    return node.end_point[0] + 1


def find(root: Node, *types: str) -> Iterator[Node]:
    """Yield the nodes of these types, in the order of the text."""
    stack = [root]
    while stack:
        node = stack.pop()
        if node.type in types:
            yield node
        stack += reversed(node.children)


def ancestors(node: Node) -> Iterator[Node]:
    while node.parent:
        node = node.parent
        yield node


def enclosing_function(node: Node) -> Node | None:
    return next((each for each in ancestors(node) if each.type == "function_definition"), None)


def children_of(node: Node) -> list[Node]:
    """Return the named children, without comments."""
    return [child for child in node.named_children if child.type != "comment"]


def name_of(node: Node) -> str:
    """Return the name of a command, a function or an assigned variable."""
    return text_of(node.child_by_field_name("name")).partition("[")[0]


def arguments_of(command: Node) -> list[Node]:
    return command.children_by_field_name("argument")


def commands(root: Node, *names: str) -> Iterator[Node]:
    return (command for command in find(root, "command") if name_of(command) in names)


def commands_run(root: Node) -> Iterator[tuple[str, Node]]:
    """Yield each command that has a literal name, with that name. It looks through `exec` and the like."""
    for command in find(root, "command"):
        words = [name_of(command), *map(text_of, arguments_of(command))]
        name = next((word for word in words if word not in _WRAPPERS), "")
        # The parser takes the end of `x=$a/.$b.c` for a command, though no space comes before it.
        is_glued = any(child.end_byte == after.start_byte for child, after in pairwise(command.children[:2]))
        if re.fullmatch(r"[A-Za-z_][\w.:+-]*", name) and not (
            is_glued and command.children[0].type == "variable_assignment"
        ):
            yield name, command


def variables_read(root: Node) -> Iterator[tuple[str, Node]]:
    stack = [(root, root.parent)]  # Node.parent is slow: it searches from the root
    while stack:
        node, parent = stack.pop()
        stack += [(child, node) for child in reversed(node.children)]
        if node.type not in ("variable_name", "special_variable_name"):
            continue
        is_target = parent and parent.type == "variable_assignment" and parent.child_by_field_name("name") == node
        if not is_target and not (parent and parent.type in ("declaration_command", "for_statement")):
            yield text_of(node), node


def variable_in(word: Node | None) -> str | None:
    """Return the variable's name, if the word is one variable and nothing else."""
    found = re.fullmatch(r'"?\$(?:(\w+)|\{(\w+)(?::?-|:?\?[^}]*)?\})"?', text_of(word).strip())
    return found[1] or found[2] if found else None


def variables_assigned(root: Node) -> set[str]:
    names = {name_of(node) for node in find(root, "variable_assignment")}
    for node in find(root, "declaration_command", "for_statement"):
        names |= {text_of(child) for child in node.children if child.type == "variable_name"}
    for command in commands(root, "read", "mapfile", "readarray", "getopts", "printf"):
        names |= {text_of(word) for word in arguments_of(command) if word.type == "word"}
    return names


def unparsable_line(fragment: Node) -> int:
    """Return the line whose removal lets the fragment parse. The parser itself may blame a whole function."""
    blamed = fragment
    while inner := next((child for child in blamed.children if child.has_error), None):
        blamed = inner
    lines, first = text_of(fragment).split("\n"), blamed.start_point[0] - fragment.start_point[0]
    for index in range(first, min(len(lines), first + _MAX_LINES_TRIED)):
        emptied = _COMMAND_LINE.sub(r"\1 :\2", lines[index], 1)
        if not parse("\n".join([*lines[:index], emptied, *lines[index + 1 :], ""])).has_error:
            return line_of(fragment) + index
    return line_of(blamed)


class Fragment(NamedTuple):
    """A function, or a piece of top-level code that holds no function."""

    path: Path
    node: Node
    function: str = ""  # its name, if it is one

    def locate(self, node: Node) -> Location:
        return Location(self.path, line_of(node))


class SyntaxTree:
    """The parsed files of one script, and the functions in them.

    A line that the parser rejects can swallow the functions around it, so such a file is parsed again piece by piece.
    Those pieces keep their line numbers but not their byte offsets, so code that edits by offset turns `recover` off.
    """

    def __init__(self, sources: Mapping[Path, SourceFile], recover: bool = True) -> None:
        self.roots = {path: parse("\n".join(source.lines)) for path, source in sources.items()}
        self.fragments = [
            Fragment(path, node, name)
            for path, root in self.roots.items()
            for node, name in (_recover(sources[path]) if recover and root.has_error else _split(root))
        ]
        self._callees: dict[str, list[str]] = {}

    @classmethod
    def of_text(cls, code: str) -> "SyntaxTree":
        """Parse code that is in no file, without recovery."""
        return cls({Path(): SourceFile(Path(), code)}, recover=False)

    @cached_property
    def definitions(self) -> list[Fragment]:
        """Every function definition in the order of the text, nested and replaced ones included."""
        found = []
        for fragment in self.fragments:
            nodes = find(fragment.node, "function_definition")
            inside = [Fragment(fragment.path, node, name_of(node)) for node in nodes]
            is_unparsed = fragment.function and fragment not in inside  # only the scanner saw a function here
            found += [fragment, *inside] if is_unparsed else inside
        return found

    @cached_property
    def functions(self) -> dict[str, Fragment]:
        """The last definition of each name."""
        return {each.function: each for each in self.definitions if each.function}

    def names_defined_in(self, path: Path) -> set[str]:
        return {each.function for each in self.definitions if each.path == path}

    def reachable(self, names: Iterable[str]) -> list[str]:
        """Return these functions, and all that they call directly or indirectly."""
        found = [name for name in dict.fromkeys(names) if name in self.functions]
        seen = set(found)
        for name in found:  # the list grows during the loop
            found += [callee for callee in self.callees(name) if callee not in seen]
            seen.update(self.callees(name))
        return found

    def callees(self, function: str) -> list[str]:
        if function not in self._callees:
            self._callees[function] = self._find_callees(function)
        return self._callees[function]

    def _find_callees(self, function: str) -> list[str]:
        return list(
            dict.fromkeys(name for name, _ in commands_run(self.functions[function].node) if name in self.functions)
        )

    def external_commands(self) -> set[str]:
        """Return the commands that are not functions of the script."""
        return {name for root in self.roots.values() for name, _ in commands_run(root)} - self.functions.keys()


def _split(root: Node) -> Iterator[tuple[Node, str]]:
    stack = [root]
    while stack:
        node = stack.pop()
        if node.type == "function_definition":
            yield node, name_of(node)
        elif any(find(node, "function_definition")):
            stack += reversed(node.children)
        elif node.is_named or node.is_missing:
            yield node, ""


def _recover(source: SourceFile) -> list[tuple[Node, str]]:
    """Split a file that has a parse error, parsing each broken function apart from the rest."""
    found: list[tuple[Node, str]] = []
    rest = list(source.lines)
    spans = [span for span in _function_spans(source) if span[2]]
    for name, first, ends in spans:
        if all(parse("\n".join(source.lines[first - 1 : last])).has_error for last in ends):
            found.append((_parse_alone(source, first, ends[-1]), name))
            rest[first - 1 : ends[-1]] = [":", *[""] * (ends[-1] - first)]
    found += _split(parse("\n".join(rest)))
    # An error in top-level code may also have swallowed valid functions.
    names = {name for _, name in found}
    found += [(_parse_alone(source, first, ends[0]), name) for name, first, ends in spans if name not in names]
    return sorted(found, key=lambda piece: piece[0].start_point[0])


def _parse_alone(source: SourceFile, first: int, last: int) -> Node:
    tree = parse("\n" * (first - 1) + "\n".join(source.lines[first - 1 : last]))
    return tree.children[0] if [child.type for child in tree.children] == ["function_definition"] else tree


def _function_spans(source: SourceFile) -> list[tuple[str, int, list[int]]]:
    """Return each function's name, first line and possible last lines, judged by indentation."""
    spans: list[tuple[str, int, list[int]]] = []
    margin = 0
    for number, line in source.code:
        indent = len(line) - len(line.lstrip())
        name = None if re.match(r"\s*function \w+ *\(\w", line) else defined_on(line)  # skip awk's functions
        if name and (not spans or spans[-1][2] or indent <= margin):
            spans.append((name, number, [number] if line.partition(" #")[0].rstrip().endswith("}") else []))
            margin = indent
        elif spans and indent == margin and line.lstrip().startswith(("}", ")")):
            spans[-1][2].append(number)
    return spans
