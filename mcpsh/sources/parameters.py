"""Offers a task's parameters with types that keep a model's value from being parsed as code."""

import enum
import re
import shlex
from collections.abc import Iterable, Iterator, Sequence, Set
from itertools import pairwise
from typing import NamedTuple

from mcpsh.base.errors import ParseError, ScriptError
from mcpsh.schema import params
from mcpsh.script.tags import Tag
from mcpsh.sources.project import Task, error_at

# These variables of the environment decide what code a command runs.
RUNS_CODE = re.compile(
    r"PATH|BASH_ENV|(?:DY)?LD_\w+|PYTHON(?:PATH|HOME)|NODE_(?:OPTIONS|PATH)|PERL5(?:OPT|LIB)|RUBY(?:OPT|LIB)"
    r"|JAVA_TOOL_OPTIONS|GIT_(?:SSH(?:_COMMAND)?|ASKPASS|EXTERNAL_DIFF|CONFIG\w*)|(?:GIT_)?(?:EDITOR|PAGER)"
)


class Place(enum.IntEnum):
    """Where a value goes, from the safest to the least safe."""

    DATA = enum.auto()  # it arrives byte for byte, so it may be any text
    TEMPLATE = enum.auto()  # it is pasted into a command line, so it must be a word
    CODE = enum.auto()  # it says what is run, so it must be one of the author's choices


class Declared(NamedTuple):
    """A `@param` or an `@ask`, taken apart so that it can be written again with another type or more keys."""

    tag: Tag
    name: str
    kind: str
    is_array: bool
    is_optional: bool
    keys: dict[str, str | None]  # None for one of the author's, which is in `rest`
    rest: str  # all that follows the type, as it was written

    @classmethod
    def read(cls, tag: Tag) -> "Declared":
        try:
            param = params.parse(tag.text)
        except ParseError as error:
            raise ScriptError(error.at(tag.where)) from None
        rest = "".join(tag.text.split(None, 2)[2:])
        rules = {*param.schema, *param.schema.get("items", ()), *["flag"] * bool(param.flag or param.off_flag)}
        keys = dict.fromkeys("min" if rule.startswith("min") else rule for rule in rules)
        return cls(tag, param.name, param.kind, param.is_array, not param.required and tag.name != "ask", keys, rest)

    @property
    def variable(self) -> str:
        """Its name as a tool's parameter. Bash allows no hyphen, and acts on some names, such as ENV."""
        name = self.name.replace("-", "_")
        return name.lower() + "_" * name.islower() if params.is_reserved(name) else name

    @property
    def choices(self) -> list[str]:
        schema = params.parse(self.written().text).schema if "enum" in self.keys else {}
        return list(map(params.untyped, schema.get("items", schema).get("enum", ())))

    def fits(self, place: Place) -> bool:
        return place is not Place.CODE or "enum" in self.keys

    def for_place(self, place: Place) -> "Declared":
        """Return it with the type and the keys that make its values safe there."""
        kind, keys, rest = self.kind, self.keys, self.rest
        if "enum" in keys:
            return self
        if place is Place.TEMPLATE and kind in ("path", "object"):
            cause = f"{self.name} is pasted into a command line, where a {kind} could be parsed as code"
            raise error_at(self.tag.where, cause, "Make it a word. In a justfile, {{quote(…)}} takes any value.")
        if place is Place.TEMPLATE and kind in ("string", "operand"):
            kind, rest = "word", f"{rest} (one word, with no spaces or quotes)".lstrip()
        elif kind == "string" and "pattern" not in keys:
            kind = "operand"
        elif kind in ("integer", "number"):  # a negative one could pass for an option
            kind, keys = ("word", {"pattern": "^[0-9.]+$", **keys}) if self.is_array else (kind, {"min": "0", **keys})
        if kind in ("string", "operand") and may_be_absent(self) and not (self.is_array or "flag" in keys):
            keys = {"min": "1", **keys}  # an empty one would pass for none
        return self._replace(kind=kind, keys=keys, rest=rest)

    def with_default(self, value: str) -> "Declared":
        """Return it with a `default=`, unless it has one or a tag cannot say this one."""
        keys = {"default": value, **self.keys}
        if not value and keys.get("min") == "1":
            del keys["min"]
        try:
            is_kept = params.untyped(params.parse(self._replace(keys=keys).written().text).schema["default"]) == value
        except ParseError:
            return self
        return self._replace(keys=keys) if is_kept and value.isprintable() else self

    def written(self) -> Tag:
        name = self.variable + "?" * (self.is_optional and "default" not in self.keys)
        keys = (f"{key}={_quoted(value)}" for key, value in self.keys.items() if value is not None)
        return self.tag._replace(text=" ".join([name, self.kind + "[]" * self.is_array, *keys, self.rest]))


def take_declared(task: Task, header: Iterable[Tag]) -> list[Declared]:
    """Remove a task's `@param` and `@ask` tags, and return them. `offer` puts them back."""
    found = [tag for tag in task.tags if tag.name in ("param", "ask")]
    task.tags = [tag for tag in task.tags if tag not in found]
    shared = {each.name: each for each in (Declared.read(tag) for tag in header if tag.name == "shared-param")}
    declared = []
    for tag in found:
        if each := shared.get(tag.text.removesuffix("?")):
            declared.append(each._replace(tag=tag, is_optional=each.is_optional or tag.text.endswith("?")))
        elif shared or len(tag.text.split()) > 1:  # a name alone may be another tool's tag
            declared.append(Declared.read(tag))
    return declared


def offer(task: Task, offered: Iterable[Declared]) -> None:
    """Give a task the tags of these parameters, before its others."""
    renamed = {each.name: each.variable for each in offered}
    if confirm := task.tag("confirm"):
        words = re.sub(r"(?<=\{)[\w-]+(?=\})", lambda name: renamed.get(name[0], name[0]), confirm.text)
        task.tags[task.tags.index(confirm)] = confirm._replace(text=words)
    task.tags[:0] = map(Declared.written, offered)


def refuse_flags(declared: Iterable[Declared], fix: str) -> None:
    for each in declared:
        if "flag" in each.keys:
            raise error_at(each.tag.where, "flag= is only for an executable's parameters", fix)


def refuse_misread_boolean(each: Declared, compared_with: Set[str]) -> None:
    """Raise ScriptError if a task would take `false` for yes, or `true` for no. "" stands for a test of emptiness."""
    others = compared_with - {"true", "false"}
    if each.kind == "boolean" and others and ("" in others or "true" not in compared_with):
        word = max(others)
        test = f"compares it with {word}" if word else "tests whether it is empty"
        fix = f"Declare it as `{each.name}? word enum={word or 1}`, or compare it with true."
        raise error_at(each.tag.where, f"the boolean {each.name} is true or false, but the file {test}", fix)


def compared_in_shell(reference: str, code: str) -> set[str]:
    """Return the words with which shell code compares a value, which the pattern `reference` stands for."""
    value = rf"""["']?{reference}["']?"""
    words = re.findall(rf"""{value} +(?:[!=]?=|-eq|-ne) +["']?(\w*)(?!\$)["' ]""", code)
    return {*words, *[""] * bool(re.search(rf"(?:\[|test) +(?:! +)?-[nz] +{value}", code))}


def may_be_absent(each: Declared) -> bool:
    return each.is_optional and "default" not in each.keys


def as_words(each: Declared) -> str:
    """Return the bash that passes a parameter as operands: none if it is absent."""
    if each.is_array:
        return f'"${{{each.variable}[@]}}"'
    return f'${{{each.variable}:+"${each.variable}"}}' if may_be_absent(each) else f'"${each.variable}"'


def gap_checks(operands: Sequence[Declared]) -> Iterator[str]:
    """Yield the bash that refuses a call in which an operand would slip into the place of an absent one."""
    for first, second in pairwise(operands):
        if may_be_absent(first) and not first.is_array and second.is_optional:
            is_absent = f"${{#{second.variable}[@]}} == 0" if second.is_array else f"-z ${second.variable}"
            message = shlex.quote(f"To give {second.variable}, give {first.variable} too.")
            yield f"[[ -n ${first.variable} || {is_absent} ]] || mcp_fail invalid_input {message}"


def _quoted(value: str) -> str:
    return value if re.fullmatch(r"[\w./:,=@+%-]+", value) else f"'{value}'"
