"""Reads from a bash syntax tree what decides whether a command runs, and where variables get their values."""

import re
from collections.abc import Iterator

from tree_sitter import Node

from mcpsh.script.syntax import arguments_of, commands, find, name_of, text_of, variables_read

_BLOCKS = ("program", "compound_statement", "subshell", "command_substitution", "do_group", "case_item")
_BRANCHES = ("if_statement", "elif_clause", "else_clause")
_LOOPS = ("while_statement", "for_statement", "c_style_for_statement")
_NO_STATEMENTS = ("comment", "elif_clause", "else_clause")
_FORKS = ("subshell", "command_substitution", "process_substitution", "pipeline")
_LOCAL = r"(?:local|declare|typeset)\b(?! -\w*[gfF])"


def climb(node: Node, top: Node | None = None) -> Iterator[tuple[Node, Node]]:
    """Yield each child and its parent, from `node` up to `top` or to the function that holds it."""
    while node != top and node.type != "function_definition" and node.parent:
        yield node, node.parent
        node = node.parent


def is_forked(node: Node, top: Node | None = None) -> bool:
    return any(parent.type in _FORKS for _, parent in climb(node, top))


def enclosing(node: Node, top: Node | None = None) -> Iterator[Node]:
    """Yield the conditions, `case` items and `for` loops that `node` stands under."""
    for child, parent in climb(node, top):
        if parent.type in ("if_statement", "elif_clause", "while_statement") and child not in _conditions_of(parent):
            yield from _conditions_of(parent)
            for clause in parent.named_children:
                if clause.type == "elif_clause" and clause.end_byte <= child.start_byte:
                    yield from _conditions_of(clause)
        elif parent.type == "list" and child != parent.named_children[0]:
            yield parent.named_children[0]
        elif parent.type in ("case_item", "for_statement") and child not in parent.children_by_field_name("value"):
            yield parent


def earlier(node: Node) -> Iterator[Node]:
    """Yield the statements that have run when `node` is reached, the nearest first."""
    for child, parent in climb(node):
        if parent.type in (*_BLOCKS, *_BRANCHES, "list", "while_statement"):
            skipped = parent.children_by_field_name("value")
            if child.type in ("elif_clause", "else_clause"):
                skipped = [each for each in parent.named_children if each not in _conditions_of(parent)]
            before = [each for each in parent.named_children if each.end_byte <= child.start_byte]
            yield from (each for each in reversed(before) if each not in skipped and each.type not in _NO_STATEMENTS)


def jumps(statement: Node) -> Iterator[Node]:
    """Yield each `return`, `continue` and `break` in a statement that can skip the statements after it."""
    for node in commands(statement, "return", "continue", "break"):
        within = {parent.type for _, parent in climb(node, statement)}
        stays_inside = name_of(node) != "return" and within.intersection(_LOOPS) and not arguments_of(node)
        if not ("function_definition" in within or is_forked(node, statement) or stays_inside):
            yield node


def variables_in(node: Node) -> list[str]:
    """Return the variables that the code reads."""
    patterns = " ".join(map(text_of, find(node, "regex", "extglob_pattern")))  # the parser does not look into these
    return [*(name for name, _ in variables_read(node)), *re.findall(r"\$\{?(\w+)", patterns)]


def assignments(tree: Node) -> Iterator[tuple[str, Node]]:
    """Yield each variable that the code sets, with the statement that does it."""
    for node in find(tree, "variable_assignment", "for_statement", "command", "postfix_expression"):
        if node.type == "variable_assignment":
            yield name_of(node), node
        elif node.type == "for_statement":
            yield text_of(node.child_by_field_name("variable")), node
        elif node.type == "postfix_expression":
            yield text_of(node.named_children[0]), node
        elif name_of(node) in ("read", "mapfile", "readarray"):
            yield from ((text_of(word), node) for word in arguments_of(node) if text_of(word).isidentifier())
        elif name_of(node) == "printf" and text_of(node).split()[1:2] == ["-v"]:
            yield text_of(node).split()[2], node


def locals_of(function: Node) -> set[str]:
    declarations = [each for each in find(function, "declaration_command") if re.match(_LOCAL, text_of(each))]
    return {name_of(child) or text_of(child) for each in declarations for child in each.named_children}


def _conditions_of(branch: Node) -> list[Node]:
    end = next((child.start_byte for child in branch.children if child.type in ("then", "do_group")), 0)
    return [child for child in branch.named_children if child.end_byte <= end and child.type != "comment"]
