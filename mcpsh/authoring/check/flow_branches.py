"""The base classes of `FunctionWalker`, which expand words and walk branches and loops for the taint analysis."""

import re
from abc import ABC, abstractmethod
from collections.abc import Callable, Iterable
from dataclasses import replace
from functools import partial

from tree_sitter import Node

from mcpsh.authoring.check import flow_sinks, flow_values
from mcpsh.authoring.check.flow_sinks import Sink, Word
from mcpsh.authoring.check.flow_values import (
    PATH,
    UNKNOWN,
    Changes,
    Conditions,
    Proof,
    Risk,
    Value,
    VariableScope,
    concatenate,
    ruled_out_by_mismatch,
    union,
)
from mcpsh.script import syntax
from mcpsh.script.syntax import name_of, text_of

_ALL_ARGUMENTS = re.compile(r'"?\$(?:@|\{@(?::(\d+))?\}|\{1\+"\$@"\})"?|\$\*')

Walk = Callable[[], None]


class WordExpander(ABC):
    """Turns words into values, and reports the expansions that evaluate their text."""

    scope: VariableScope
    associative: set[str]  # the arrays whose subscripts are not arithmetic

    @abstractmethod
    def report(self, sink: Sink, word: Word) -> None: ...

    @abstractmethod
    def output_of(self, statements: Iterable[Node]) -> Value: ...

    def words(self, nodes: Iterable[Node]) -> list[Word]:
        """Expand a list of words. An array stays one word, since its length is not known."""
        found = []
        for node in nodes:
            if spread := _ALL_ARGUMENTS.fullmatch(text_of(node)):
                values = self.scope.positional()[max(int(spread[1] or 1) - 1, 0) :]
                found += [Word(node, replace(value, name="$@")) for value in values]
            else:
                found.append(Word(node, self.expand(node)))
        return found

    def expand(self, node: Node) -> Value:
        text = text_of(node)
        match node.type:
            case "word" | "number" | "string_content" | "variable_name" if not node.named_children:
                return Value(literal=text)
            case "raw_string":
                return Value(literal=text[1:-1])
            case "string" | "concatenation" | "command_name":
                return concatenate([self.expand(child) for child in node.named_children])
            case "array":
                return concatenate([word.value for word in self.words(node.named_children)], " ").transformed()
            case "heredoc_body":
                return self._here_document(node)
            case "simple_expansion":
                return self._variable(text.strip()[1:])
            case "expansion":
                return self._expansion(node)
            case "command_substitution" if re.fullmatch(r"\$\(cd .*&& *pwd(?: -P)?\)", text.strip()):
                pass  # this resolves a path, usually in order to check it
            case "command_substitution" | "process_substitution":
                return replace(self.output_of(node.named_children), literal=None)
            case "arithmetic_expansion":
                self.arithmetic(node.named_children)
            case _:
                for child in node.named_children:
                    self.expand(child)
        return UNKNOWN

    def _variable(self, name: str) -> Value:
        if name in ("@", "*"):
            return replace(concatenate(self.scope.positional(), " "), name=f"${name}")
        return self.scope.read(name)

    def _here_document(self, body: Node) -> Value:
        parts = [self.expand(child) for child in body.named_children]
        if body.parent and not re.match(r"<<-? *[\"'\\]", text_of(body.parent)):
            # The parser overlooks a variable that starts an indented line.
            parts += map(self.scope.read, re.findall(r"^[ \t]*\$\{?(\w+)", text_of(body), re.MULTILINE))
        return concatenate([UNKNOWN, *parts], " ")

    def _expansion(self, node: Node) -> Value:
        if not node.named_children:
            return UNKNOWN
        target, *operands = node.named_children
        self.subscript(target)
        name = text_of(target).partition("[")[0]
        value, written = self._variable(name), node.text or b""
        before = written[: target.start_byte - node.start_byte].strip()
        operation = written[target.end_byte - node.start_byte : -1].decode()
        if before == b"${!" and not text_of(node).endswith(("[@]}", "[*]}", "@}", "*}")):
            self.report(flow_sinks.NAME, Word(node, value))
        if re.match(r":[^-=?+]", operation):
            self.arithmetic(operands)
            operands = []
        other = concatenate([self.expand(operand) for operand in operands])
        if before != b"${":
            return UNKNOWN
        if operation == "@P":
            self.report(flow_sinks.PROMPT, Word(node, value))
        result = _apply_operator(value, operation, other)
        if re.match(":?=", operation):
            self.scope.set(name, result)
        return result

    def subscript(self, node: Node) -> None:
        if node.type == "subscript" and (index := node.child_by_field_name("index")):
            if name_of(node) in self.associative:
                self.expand(index)
            else:
                self.arithmetic([index])

    def arithmetic(self, nodes: Iterable[Node]) -> None:
        """Report each variable in an arithmetic expression. Bash evaluates its text, with or without a `$`."""
        for node in nodes:
            if node.type in ("word", "variable_name"):
                for name in re.findall(r"(?<![\w#])[A-Za-z_]\w*", text_of(node)):
                    self.report(flow_sinks.ARITHMETIC, Word(node, self.scope.read(name)))
                    self.scope.forget_text(name)  # `((count++))` changes it
            elif node.type in ("variable_assignment", "binary_expression") and node.children[1].type == "=":
                self.arithmetic(node.named_children[1:])
                self.scope.set(text_of(node.children[0]), UNKNOWN)
            elif node.type == "subscript":
                self.arithmetic(node.named_children[:1])
                self.subscript(node)
            elif node.type.endswith(("_expression", "concatenation")) or node.type == "number":
                self.arithmetic(node.named_children)
            else:
                self.report(flow_sinks.ARITHMETIC, Word(node, self.expand(node)))


def _apply_operator(value: Value, operation: str, operand: Value) -> Value:
    """Return the value of `${name OPERATION}`."""
    if not operation or re.match(r":?\?", operation):
        return value
    if re.match(r":?[-=]", operation):
        return value if value.literal else union([value, operand])
    if re.match(r":?\+", operation):
        return operand.transformed()
    value = value.transformed()
    if operation == "@Q":
        return value.without(Risk.CODE)
    if operation == "##*/":
        return value.without(PATH)
    if removed := re.match(r"//((?:\\.|\[.*?\]|[^/])+\]?)", operation):
        value = value.without(ruled_out_by_mismatch(removed[1]))
    return concatenate([value, operand.transformed()], " ") if operation.startswith("/") else value


class BranchWalker(WordExpander):
    """Walks each branch of `&&`, `if`, `case` and loops, assuming what the tests that lead to it prove."""

    _conditions: Conditions

    @abstractmethod
    def _walk(self, node: Node) -> None: ...

    def _walk_all(self, statements: Iterable[Node]) -> None:
        for statement in statements:
            self._walk(statement)

    def _proof(self, conditions: list[Node], holds: bool) -> Proof:
        last = next((each for each in reversed(conditions) if each.type != "comment"), None)
        return self._conditions.proof(last, holds) if last else {}

    def _branch(self, proof: Proof, walk: Walk | None = None) -> Changes | None:
        def assume_and_walk() -> None:
            self._conditions.assume(proof)
            if walk and self.scope.is_reachable:
                walk()

        return self.scope.explore(assume_and_walk)

    def _choose(self, conditions: list[Node], holds: bool, then: Walk, otherwise: Walk | None = None) -> None:
        proofs = self._proof(conditions, holds), self._proof(conditions, not holds)
        self.scope.merge([self._branch(proofs[0], then), self._branch(proofs[1], otherwise)])

    def _if(self, children: list[Node]) -> None:
        then = next((index for index, child in enumerate(children) if child.type == "then"), 0)
        conditions = [child for child in children[:then] if child.is_named]
        clauses = [child for child in children[then:] if child.type in ("elif_clause", "else_clause")]
        body = [child for child in children[then:] if child.is_named and not child.type.endswith("_clause")]
        self._walk_all(conditions)
        otherwise = partial(self._if, clauses[0].children + clauses[1:]) if clauses else None
        if then:
            self._choose(conditions, True, partial(self._walk_all, body), otherwise)
        else:
            self._walk_all(body)

    def _case(self, children: list[Node]) -> None:
        subject, branches, falls_through = children[0], [], False
        unmatched: Proof = {}
        self.expand(subject)
        for item in children[1:]:
            patterns = item.children_by_field_name("value")
            texts = [text_of(pattern) for pattern in patterns]
            matched = flow_values.one_of([self._conditions.of_glob(subject, text, True) for text in texts])
            body = partial(self._walk_all, [child for child in item.named_children if child not in patterns])
            branches.append(self._branch({} if falls_through else flow_values.all_of([unmatched, matched]), body))
            falls_through = falls_through or text_of(item).endswith("&")
            missed = [None if text == "*" else self._conditions.of_glob(subject, text, False) for text in texts]
            unmatched = flow_values.all_of([unmatched, *missed])
        self.scope.merge([*branches, self._branch(unmatched)])

    def _loop(self, loop: Node) -> None:
        """Walk a loop twice, as one round can affect the next, and once more for each argument that it may shift."""
        body, variable = loop.child_by_field_name("body"), text_of(loop.child_by_field_name("variable"))
        head = [child for child in loop.named_children if child != body]
        shifts = body and any(syntax.commands(body, "shift"))
        holds = text_of(loop.children[0]) != "until"
        for round_ in range(2 + (len(self.scope.positional()) if shifts else 0)):
            if loop.type == "while_statement":
                self._walk_all(head)
            elif loop.type == "c_style_for_statement":
                self.arithmetic(head)
            else:
                has_list = any(child.type == "in" for child in loop.children)
                items = [word.value for word in self.words(head[1:])] if has_list else self.scope.positional()
                self.scope.set(variable, replace(union(items), literal=None))
            conditions = head if loop.type == "while_statement" else []
            if round_ or not (variable and any(word.type in ("word", "number") for word in head)):  # the loop may end
                self._choose(conditions, holds, partial(self._walk_all, []), partial(self.scope.jump, "break"))
            self.scope.jump_target("continue", partial(self._walk_all, [body] if body else []))
