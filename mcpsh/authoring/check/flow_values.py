"""The state of the taint analysis: what is known of each string and variable, and what a test proves about them."""

import re
import string
import warnings
from collections import ChainMap
from collections.abc import Callable, Iterable, Iterator, Mapping
from dataclasses import dataclass, field, replace
from enum import Flag, auto
from fnmatch import fnmatchcase
from functools import lru_cache
from itertools import pairwise
from typing import NamedTuple, Protocol

from tree_sitter import Node

from mcpsh.base.errors import ParseError
from mcpsh.schema import patterns
from mcpsh.script import syntax
from mcpsh.script.syntax import text_of, variable_in

_ATOM = re.compile(r"\(\?(?:[:=!]|<[=!])|\{[\d,]+\}|\[\^?\]?(?:\\.|[^\]])*\]|\\.|.", re.DOTALL)
_WINDOW = "@"  # holds "FIRST LAST": which of the numbered values are the positional parameters now

COMPARISONS = {"-eq", "-ne", "-lt", "-le", "-gt", "-ge"}


class Risk(Flag):
    """A way in which untrusted text could do harm."""

    PROGRAM = auto()  # an outsider chooses how it starts, so it could name any program
    CODE = auto()  # it may hold shell syntax
    ARITHMETIC = auto()  # it may be more than a number
    TRAVERSAL = auto()  # it may hold ../
    IN_FOLDER = auto()  # the ../ may follow a folder that the path was meant to stay in
    FROM_URI = auto()  # this and FROM_ANSWER only say where it came from
    FROM_ANSWER = auto()


NONE = Risk(0)
PATH = Risk.TRAVERSAL | Risk.IN_FOLDER
TEXT = Risk.PROGRAM | Risk.CODE | Risk.ARITHMETIC | Risk.TRAVERSAL
ALL = TEXT | PATH


class JsonShape(Protocol):
    """What is known of the parts of a JSON value."""

    def at(self, key: str | None) -> "Value":
        """Return a property, or any item if `key` is None."""

    def named(self, key: str) -> "Value":
        """Return any property of this name, at any depth."""


@dataclass(frozen=True)
class Value:
    """What is known of a string before the script runs."""

    risks: Risk = NONE
    literal: str | None = None  # its text, if that is certain
    json: JsonShape | None = None  # set if it is JSON that fits a schema
    name: str = field(default="", compare=False)  # how the code last spelt the risky part

    def without(self, risks: Risk) -> "Value":
        return replace(self, risks=self.risks & ~risks) if self.risks & risks else self

    def transformed(self) -> "Value":
        """Return a value with the same risks, but unknown text."""
        return Value(self.risks, name=self.name)


UNKNOWN = Value()
EMPTY = Value(literal="")


Changes = dict[str, Value]
Proof = dict[str, Risk] | None  # the risks ruled out for each variable, or None for an impossible branch


def union(values: Iterable[Value]) -> Value:
    """Return a value that may be any one of these."""
    options = list(dict.fromkeys(values))
    risky = [value for value in options if value.risks & ALL or value.json]
    if len(options) == 1 or len(risky) == 1:
        return (risky or options)[0]
    risks = NONE
    for value in risky:
        risks |= value.risks
    return Value(risks, name=risky[0].name if risky else "")


def concatenate(values: Iterable[Value], between: str = "") -> Value:
    parts = [value for value in values if value.literal != ""]
    if len(parts) < 2:
        return parts[0] if parts else EMPTY
    if all(part.literal is not None for part in parts):
        text = between.join(str(part.literal) for part in parts)
        return Value(literal=text) if len(text) < 1000 else UNKNOWN
    risks, name, follows_slash = NONE, "", False
    for index, part in enumerate(parts):
        if part.risks & ALL:
            risks |= part.risks & ~Risk.PROGRAM if index else part.risks
            risks |= Risk.IN_FOLDER if follows_slash and Risk.TRAVERSAL in part.risks else NONE
            name = name or part.name
        follows_slash = not between and (follows_slash or "/" in (part.literal or ""))
    return Value(risks, name=name)


@lru_cache(maxsize=1024)
def ruled_out_by_match(pattern: str) -> Risk:
    """Return the risks that a text cannot have if this regular expression matches it."""
    try:
        atoms = _ATOM.findall(patterns.without_posix_classes(pattern))
    except ParseError:  # a pattern in bash code need not be valid in a schema
        return NONE
    depth = 0
    for before, atom, after in zip(["", *atoms], atoms, [*atoms[1:], ""], strict=False):
        depth += atom.startswith("(") - (atom == ")")
        if atom == "|" and not depth and (before, after) != ("$", "^"):
            return NONE
    if atoms[:1] != ["^"] or atoms[-1:] != ["$"]:
        return NONE
    classes = [atom for atom in atoms if atom not in "^$|)*+?" and not atom.startswith(("(", "{"))]
    if all(re.fullmatch(r"[^.]|\\\W", atom) for atom in classes) and not {"*", "+"} & set(atoms):
        return ALL  # a list of choices
    try:
        with warnings.catch_warnings(action="ignore"):  # Python warns of [[ and the like in a pattern
            admitted = {character for atom in set(classes) for character in re.findall(atom, string.printable)}
    except re.error:
        return NONE
    has_letters = any(character.isalpha() for character in admitted)
    return (
        (NONE if admitted & set(";&|<>()$`\n") else Risk.CODE)
        | (NONE if has_letters else Risk.ARITHMETIC | Risk.PROGRAM)
        | (NONE if {".", "/"} <= admitted and not re.search(r"\(\?![^)]*\\\.\\\.", pattern) else PATH)
    )


def ruled_out_by_mismatch(pattern: str) -> Risk:
    """Return the risks that a text cannot have if this glob or regular expression does not match it."""
    if found := re.fullmatch(r"\*?\[[!^](.+)\]\*?", pattern):
        return ruled_out_by_match(f"^[{found[1]}]*$")
    if re.fullmatch(r"""\*?(?:\\'|"'")\*?""", pattern):  # the author is about to put it in single quotes
        return Risk.CODE
    bare = re.sub(r"""["'\\]""", "", pattern)
    return PATH if ".." in bare or bare in ("*/*", "/") else NONE


class VariableScope:
    """The variables of one function call. A branch records only its changes, so many variables do not slow it."""

    def __init__(self, caller: "VariableScope | None", variables: Changes, argument_count: int) -> None:
        self.caller = caller
        self.inherited: Changes = {}  # what it has read of its callers' variables
        self.locals = {_WINDOW}
        self.is_reachable = True  # False after `return` and the like
        self._values = ChainMap({}, {**variables, _WINDOW: Value(literal=f"0 {argument_count}")})
        self._numbered = argument_count
        self._derived_from: dict[str, str] = {}  # the one variable that all its risks came from
        self._derivatives: dict[str, list[str]] = {}
        self._jump_targets: dict[str, tuple[int, list[Changes]]] = {}

    def get(self, key: str) -> Value:
        if key in self._values:
            return self._values[key]
        if not self.caller or key in self.locals or key.isdigit():
            return UNKNOWN
        if key not in self.inherited:
            self.inherited[key] = self.caller.get(key)
        return self.inherited[key]

    def set(self, key: str, value: Value, derived_from: str = "") -> None:
        self._values[key] = value
        self._derived_from[key] = derived_from
        for other in self._derivatives.pop(key, ()):
            self._derived_from[other] = ""
        if derived_from:
            self._derivatives.setdefault(derived_from, []).append(key)

    def forget_text(self, key: str) -> None:
        if self.get(key).literal is not None:
            self.set(key, UNKNOWN)

    def rule_out(self, key: str, risks: Risk) -> None:
        """Remove risks from a variable, from those derived from it and, if it is a plain copy, from its original."""
        value = self.get(key)
        if not value.risks & risks:
            return
        self._values[key] = value.without(risks)
        for other in self._derivatives.get(key, ()):
            if self._derived_from[other] == key:
                self.rule_out(other, risks)
        if (original := self._derived_from.get(key)) and self.get(original) == value:
            self.rule_out(original, risks)

    def positional_keys(self) -> list[str] | None:
        """Return the keys of `$1`, `$2` and so on, or None if branches have shifted by different amounts."""
        window = self.get(_WINDOW).literal
        return [str(index + 1) for index in range(*map(int, window.split()))] if window else None

    def key_of(self, name: str) -> str:
        if not name.isdigit():
            return name
        keys = self.positional_keys() or []
        return keys[int(name) - 1] if 0 < int(name) <= len(keys) else ""

    def positional(self) -> list[Value]:
        if (keys := self.positional_keys()) is not None:
            return [self.get(key) for key in keys]
        # The positions are unknown. Drop the risks that a wrong guess would falsely report for numbers and names.
        anything = union(self.get(str(index + 1)) for index in range(self._numbered)).transformed()
        return [anything.without(Risk.ARITHMETIC | Risk.PROGRAM | Risk.TRAVERSAL | Risk.IN_FOLDER)]

    def read(self, name: str) -> Value:
        if name.isdigit() and name != "0" and not self.key_of(name):
            value = self.positional()[0] if self.positional_keys() is None else EMPTY
        else:
            value = self.get(self.key_of(name))
        return replace(value, name=f"${name}") if value.risks else value

    def shift(self, count: str) -> None:
        if (window := self.get(_WINDOW).literal) and count.isdigit():
            first, last = map(int, window.split())
            self.set(_WINDOW, Value(literal=f"{min(first + int(count), last)} {last}"))
        else:
            self.set(_WINDOW, UNKNOWN)

    def set_positional(self, values: list[Value]) -> None:
        first = self._numbered
        for value in values:
            self._numbered += 1
            self.set(str(self._numbered), value)
        self.set(_WINDOW, Value(literal=f"{first} {self._numbered}"))

    def explore(self, walk: Callable[[], object]) -> Changes | None:
        """Walk a branch without applying it. Return its changes, or None if it does not reach its end."""
        changes: Changes = {}
        self._values.maps.insert(0, changes)
        was_reachable = self.is_reachable
        walk()
        del self._values.maps[0]
        is_reachable, self.is_reachable = self.is_reachable, was_reachable
        return changes if is_reachable else None

    def merge(self, branches: Iterable[Changes | None]) -> None:
        """Continue from where these branches meet."""
        arriving = [branch for branch in branches if branch is not None]
        self.is_reachable = self.is_reachable and bool(arriving)
        changed: dict[str, list[Value]] = {}
        for branch in arriving:
            for key, value in branch.items():
                changed.setdefault(key, []).append(value)
        for key, values in changed.items():
            self._values[key] = union(values if len(values) == len(arriving) else [*values, self.get(key)])

    def jump_target(self, jump: str, walk: Callable[[], object]) -> None:
        """Walk code whose end is where `break`, `continue` or `return` jumps to."""
        outer = self._jump_targets.copy()
        jumps: list[Changes] = []
        self._jump_targets[jump] = len(self._values.maps), jumps
        end = self.explore(walk)
        self._jump_targets = outer
        self.merge([end, *jumps])

    def jump(self, jump: str) -> None:
        if self.is_reachable and jump in self._jump_targets:
            depth, jumps = self._jump_targets[jump]
            jumps.append(dict(ChainMap(*self._values.maps[:-depth])))
        self.is_reachable = False

    def changes(self) -> Changes:
        """Return the changes to variables that are not local."""
        return {key: value for key, value in self._values.maps[0].items() if key not in self.locals}


def tokens_of(test: Node) -> Iterator[Node]:
    """Yield the tokens of a test as a flat list, because the parser gets the precedence of || and =~ wrong."""
    for child in test.children:
        if child.type in ("binary_expression", "unary_expression"):
            yield from tokens_of(child)
        elif child.type not in ("[[", "]]", "[", "]", "(", ")", "comment"):
            yield child


def all_of(proofs: list[Proof]) -> Proof:
    found: dict[str, Risk] = {}
    for proof in proofs:
        if proof is None:
            return None
        found |= {name: found.get(name, NONE) | risks for name, risks in proof.items()}
    return found


def one_of(proofs: list[Proof]) -> Proof:
    possible = [proof for proof in proofs if proof is not None]
    if not possible:
        return None
    found = possible[0]
    for proof in possible[1:]:
        found = {name: risks & proof[name] for name, risks in found.items() if name in proof}
    return found


class Conditions(NamedTuple):
    """Works out which risks a test rules out when it holds, and when it does not."""

    scope: VariableScope
    constants: Mapping[str, str]  # the script's globals, for `=~ $PATTERN`

    def assume(self, proof: Proof) -> None:
        self.scope.is_reachable = self.scope.is_reachable and proof is not None
        for name, risks in (proof or {}).items():
            self.scope.rule_out(self.scope.key_of(name), risks)

    def proof(self, statement: Node, holds: bool) -> Proof:
        children = syntax.children_of(statement)
        match statement.type:
            case "negated_command":
                return self.proof(children[0], not holds)
            case "redirected_statement":
                return self.proof(children[0], holds)
            case "list":
                combine = all_of if (statement.children[1].type == "&&") == holds else one_of
                # A command in the list may change what an earlier test read, so no branch is impossible.
                return combine([self.proof(child, holds) for child in children]) or {}
            case "test_command":
                return self._of_test(list(tokens_of(statement)), holds)
            case "command" if syntax.name_of(statement) == "test":
                return self._of_test(syntax.arguments_of(statement), holds)
            case "command" | "pipeline" if holds:
                return self._of_grep(statement)
        return {}

    def _of_grep(self, statement: Node) -> Proof:
        found = re.fullmatch(
            r"""(?:(?:echo|printf \S+) "\$\{?(\w+)\}?" *\| *)?grep(?: -[EPq]+)+ '([^']+)'(?: *<<< *"\$\{?(\w+)\}?")?""",
            text_of(statement),
        )
        # One good line satisfies grep, and the others can still hold code.
        return {found[1] or found[3] or "": ruled_out_by_match(found[2]) & ~Risk.CODE} if found else {}

    def _of_test(self, tokens: list[Node], holds: bool) -> Proof:
        texts = [text_of(token) for token in tokens]
        for operator, is_all in (("||", not holds), ("&&", holds)):
            if operator in texts:
                cuts = [-1, *(index for index, text in enumerate(texts) if text == operator), len(texts)]
                proofs = [self._of_test(tokens[start + 1 : end], holds) for start, end in pairwise(cuts)]
                return all_of(proofs) if is_all else one_of(proofs)
        match texts:
            case ["!", *_]:
                return self._of_test(tokens[1:], not holds)
            case [_] if tokens[0].type == "parenthesized_expression":
                return self._of_test(list(tokens_of(tokens[0])), holds)
            case ["-z" | "-n" as operator, _]:
                return self.of_glob(tokens[1], "''", holds == (operator == "-z"))
            case [_, "=" | "==" | "!=" as operator, *pattern] if not {"-a", "-o"} & set(pattern):
                return self.of_glob(tokens[0], "".join(pattern), holds == (operator != "!="))
            case [_, "=~", _]:
                return self._of_regex(tokens[0], tokens[2], holds)
            case [_, operator, _] if operator in COMPARISONS and holds:  # `[` fails on a non-number
                return {name: ALL for name in map(variable_in, tokens[::2]) if name}
        return {}

    def _of_regex(self, subject: Node, pattern: Node, holds: bool) -> Proof:
        name, text = variable_in(subject), text_of(pattern)
        if not name:
            return self._of_membership(subject, text, holds)
        if holder := variable_in(pattern):
            text = self.scope.read(holder).literal or self.constants.get(holder, "")
        return {name: ruled_out_by_match(text) if holds else ruled_out_by_mismatch(text)}

    def of_glob(self, subject: Node, pattern: str, holds: bool) -> Proof:
        name = variable_in(subject)
        if not name:
            return self._of_membership(subject, pattern, holds)
        literal, bare = self.scope.read(name).literal, re.sub("[\"']", "", pattern)
        if literal is not None and re.fullmatch(r"""[\w*.:/=-]*|(["'])[\w.:/=-]*\1""", pattern):
            return {} if fnmatchcase(literal, bare) == holds else None
        if not holds:
            return {name: ruled_out_by_mismatch(pattern)}
        is_fixed = not re.search(r"[*?\[(]", pattern) and not self._is_risky(pattern)
        if choices := re.fullmatch(r"@\([\w|.-]+\)|\+\((\[.+\])\)", pattern):
            return {name: ruled_out_by_match(f"^{choices[1]}+$") if choices[1] else ALL}
        return {name: ALL} if is_fixed else {}

    def _of_membership(self, subject: Node, pattern: str, holds: bool) -> Proof:
        """Return what a test such as `[[ " $allowed " == *" $name "* ]]` proves."""
        is_member = holds and not self._is_risky(text_of(subject))
        return dict.fromkeys(re.findall(r"\$\{?(\w+)", pattern), ALL) if is_member else {}

    def _is_risky(self, text: str) -> bool:
        return any(self.scope.read(name).risks & ALL for name in re.findall(r"\$\{?(\w+)", text))
