"""What is known of a string before the script runs.

The variables of one run of a function, along the way through it that is being followed.

What a test proves about the variables in it, when it holds and when it does not.
"""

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
from mcpsh.script.syntax import text_of


class Risk(Flag):
    PROGRAM = auto()  # an outsider chooses how it starts, so it could name any program
    CODE = auto()  # it may hold shell syntax
    SUM = auto()  # it may be more than a number
    CLIMB = auto()  # it may hold ../
    IN_FOLDER = auto()  # and that comes after a folder that it was meant to stay in
    FROM_URI = auto()  # these two only say where it came from
    FROM_ANSWER = auto()


NONE = Risk(0)
PATH = Risk.CLIMB | Risk.IN_FOLDER
TEXT = Risk.PROGRAM | Risk.CODE | Risk.SUM | Risk.CLIMB
ALL = TEXT | PATH


class Json(Protocol):
    def at(self, key: str | None) -> "Value":
        """A property, or with None any item."""

    def named(self, key: str) -> "Value":
        """Any property of this name, at any depth."""


@dataclass(frozen=True)
class Value:
    risks: Risk = NONE
    literal: str | None = None  # its text, if that is certain
    json: Json | None = None  # if it is JSON that fits a schema
    name: str = field(default="", compare=False)  # how the code last spelt the risky part

    def without(self, risks: Risk) -> "Value":
        return replace(self, risks=self.risks & ~risks) if self.risks & risks else self

    def altered(self) -> "Value":
        return Value(self.risks, name=self.name)


UNKNOWN = Value()
EMPTY = Value(literal="")


def either(values: Iterable[Value]) -> Value:
    options = list(dict.fromkeys(values))
    risky = [value for value in options if value.risks & ALL or value.json]
    if len(options) == 1 or len(risky) == 1:
        return (risky or options)[0]
    risks = NONE
    for value in risky:
        risks |= value.risks
    return Value(risks, name=risky[0].name if risky else "")


def joined(values: Iterable[Value], between: str = "") -> Value:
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
            risks |= Risk.IN_FOLDER if follows_slash and Risk.CLIMB in part.risks else NONE
            name = name or part.name
        follows_slash = not between and (follows_slash or "/" in (part.literal or ""))
    return Value(risks, name=name)


_ATOM = re.compile(r"\(\?(?:[:=!]|<[=!])|\{[\d,]+\}|\[\^?\]?(?:\\.|[^\]])*\]|\\.|.", re.DOTALL)


@lru_cache(maxsize=1024)
def ruled_out_by(pattern: str) -> Risk:
    """The risks that no text has in which this regular expression is found."""
    try:
        atoms = _ATOM.findall(patterns.without_posix_classes(pattern))
    except ParseError:  # bash's own patterns are held to no rules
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
        with warnings.catch_warnings(action="ignore"):  # of [[ and the like, whose meaning Python may change
            admitted = {character for atom in set(classes) for character in re.findall(atom, string.printable)}
    except re.error:
        return NONE
    has_letters = any(character.isalpha() for character in admitted)
    return (
        (NONE if admitted & set(";&|<>()$`\n") else Risk.CODE)
        | (NONE if has_letters else Risk.SUM | Risk.PROGRAM)
        | (NONE if {".", "/"} <= admitted and not re.search(r"\(\?![^)]*\\\.\\\.", pattern) else PATH)
    )


def ruled_out_without(pattern: str) -> Risk:
    """The risks that no text has in which this glob, or regular expression, is not found."""
    if found := re.fullmatch(r"\*?\[[!^](.+)\]\*?", pattern):
        return ruled_out_by(f"^[{found[1]}]*$")
    if re.fullmatch(r"""\*?(?:\\'|"'")\*?""", pattern):  # the author is about to put it in single quotes
        return Risk.CODE
    bare = re.sub(r"""["'\\]""", "", pattern)
    return PATH if ".." in bare or bare in ("*/*", "/") else NONE


Changes = dict[str, Value]
_WINDOW = "@"  # holds "FIRST LAST": which of the numbered values are the positional parameters now


class Scope:
    """A branch records only what it changes, so its cost does not grow with the number of variables."""

    def __init__(self, caller: "Scope | None", variables: Changes, argument_count: int) -> None:
        self.caller = caller
        self.inherited: Changes = {}  # what it has read of its callers' variables
        self.locals = {_WINDOW}
        self.is_live = True  # no longer, after `return` and the like
        self._values = ChainMap({}, {**variables, _WINDOW: Value(literal=f"0 {argument_count}")})
        self._numbered = argument_count
        self._made_from: dict[str, str] = {}  # for those whose risks all came from one other variable
        self._made_into: dict[str, list[str]] = {}
        self._landings: dict[str, tuple[int, list[Changes]]] = {}

    def get(self, key: str) -> Value:
        if key in self._values:
            return self._values[key]
        if not self.caller or key in self.locals or key.isdigit():
            return UNKNOWN
        if key not in self.inherited:
            self.inherited[key] = self.caller.get(key)
        return self.inherited[key]

    def set(self, key: str, value: Value, made_from: str = "") -> None:
        self._values[key] = value
        self._made_from[key] = made_from
        for other in self._made_into.pop(key, ()):
            self._made_from[other] = ""
        if made_from:
            self._made_into.setdefault(made_from, []).append(key)

    def forget_text(self, key: str) -> None:
        if self.get(key).literal is not None:
            self.set(key, UNKNOWN)

    def rule_out(self, key: str, risks: Risk) -> None:
        """A test holds for what was made from the variable too, and if that is a plain copy, for its original."""
        value = self.get(key)
        if not value.risks & risks:
            return
        self._values[key] = value.without(risks)
        for other in self._made_into.get(key, ()):
            if self._made_from[other] == key:
                self.rule_out(other, risks)
        if (original := self._made_from.get(key)) and self.get(original) == value:
            self.rule_out(original, risks)

    def positional_keys(self) -> list[str] | None:
        """None if the branches have shifted by different amounts."""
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
        # Which argument is where is a guess now, and it is the numbers and names that a wrong guess would blame.
        anything = either(self.get(str(index + 1)) for index in range(self._numbered)).altered()
        return [anything.without(Risk.SUM | Risk.PROGRAM | Risk.CLIMB | Risk.IN_FOLDER)]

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

    def aside(self, follow: Callable[[], object]) -> Changes | None:
        """Follows a way without taking it. Gives what it changes, or None if it leads elsewhere."""
        changes: Changes = {}
        self._values.maps.insert(0, changes)
        was_live = self.is_live
        follow()
        del self._values.maps[0]
        is_live, self.is_live = self.is_live, was_live
        return changes if is_live else None

    def merge(self, ways: Iterable[Changes | None]) -> None:
        """Goes on from where these ways meet."""
        arriving = [way for way in ways if way is not None]
        self.is_live = self.is_live and bool(arriving)
        changed: dict[str, list[Value]] = {}
        for way in arriving:
            for key, value in way.items():
                changed.setdefault(key, []).append(value)
        for key, values in changed.items():
            self._values[key] = either(values if len(values) == len(arriving) else [*values, self.get(key)])

    def landing(self, leap: str, follow: Callable[[], object]) -> None:
        """Follows code from which `break`, `continue` or `return` leaps to its end."""
        outer = self._landings.copy()
        leaps: list[Changes] = []
        self._landings[leap] = len(self._values.maps), leaps
        end = self.aside(follow)
        self._landings = outer
        self.merge([end, *leaps])

    def leap(self, leap: str) -> None:
        if self.is_live and leap in self._landings:
            depth, leaps = self._landings[leap]
            leaps.append(dict(ChainMap(*self._values.maps[:-depth])))
        self.is_live = False

    def changes(self) -> Changes:
        """To what is not its own."""
        return {key: value for key, value in self._values.maps[0].items() if key not in self.locals}


COMPARISONS = {"-eq", "-ne", "-lt", "-le", "-gt", "-ge"}
Proof = dict[str, Risk] | None  # the risks that each variable is rid of, or None if this cannot happen


def variable_in(word: Node | None) -> str | None:
    """If the word is one variable and nothing else."""
    found = re.fullmatch(r'"?\$(?:(\w+)|\{(\w+)(?::?-|:?\?[^}]*)?\})"?', text_of(word).strip())
    return found[1] or found[2] if found else None


def tokens_of(test: Node) -> Iterator[Node]:
    """In a flat row, as the parser gets the precedence of || and =~ wrong."""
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


class Guards(NamedTuple):
    scope: Scope
    constants: Mapping[str, str]  # the script's globals, for `=~ $PATTERN`

    def assume(self, proof: Proof) -> None:
        self.scope.is_live = self.scope.is_live and proof is not None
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
                # A side that is no test may have changed what an earlier one read, so nothing is impossible.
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
        return {found[1] or found[3] or "": ruled_out_by(found[2]) & ~Risk.CODE} if found else {}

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
            case [_, operator, _] if operator in COMPARISONS and holds:  # `[` fails on what is no number
                return {name: ALL for name in map(variable_in, tokens[::2]) if name}
        return {}

    def _of_regex(self, subject: Node, pattern: Node, holds: bool) -> Proof:
        name, text = variable_in(subject), text_of(pattern)
        if not name:
            return self._of_membership(subject, text, holds)
        if holder := variable_in(pattern):
            text = self.scope.read(holder).literal or self.constants.get(holder, "")
        return {name: ruled_out_by(text) if holds else ruled_out_without(text)}

    def of_glob(self, subject: Node, pattern: str, holds: bool) -> Proof:
        name = variable_in(subject)
        if not name:
            return self._of_membership(subject, pattern, holds)
        literal, bare = self.scope.read(name).literal, re.sub("[\"']", "", pattern)
        if literal is not None and re.fullmatch(r"""[\w*.:/=-]*|(["'])[\w.:/=-]*\1""", pattern):
            return {} if fnmatchcase(literal, bare) == holds else None
        if not holds:
            return {name: ruled_out_without(pattern)}
        is_fixed = not re.search(r"[*?\[(]", pattern) and not self._is_risky(pattern)
        if choices := re.fullmatch(r"@\([\w|.-]+\)|\+\((\[.+\])\)", pattern):
            return {name: ruled_out_by(f"^{choices[1]}+$") if choices[1] else ALL}
        return {name: ALL} if is_fixed else {}

    def _of_membership(self, subject: Node, pattern: str, holds: bool) -> Proof:
        """As in `[[ " $allowed " == *" $name "* ]]`."""
        is_member = holds and not self._is_risky(text_of(subject))
        return dict.fromkeys(re.findall(r"\$\{?(\w+)", pattern), ALL) if is_member else {}

    def _is_risky(self, text: str) -> bool:
        return any(self.scope.read(name).risks & ALL for name in re.findall(r"\$\{?(\w+)", text))
