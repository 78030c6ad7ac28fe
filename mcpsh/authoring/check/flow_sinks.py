"""The sources and sinks of the taint analysis: where untrusted text enters, and the commands that run or repeat it."""

import re
from collections.abc import Iterator
from dataclasses import replace
from functools import cached_property
from itertools import cycle, dropwhile, pairwise
from typing import Any, NamedTuple

from tree_sitter import Node

from mcpsh.authoring.check.flow_values import (
    ALL,
    EMPTY,
    NONE,
    PATH,
    TEXT,
    UNKNOWN,
    Risk,
    Value,
    concatenate,
    ruled_out_by_match,
    union,
)
from mcpsh.base.errors import ParseError
from mcpsh.schema import params
from mcpsh.schema.params import Param
from mcpsh.schema.publishing import objects_in
from mcpsh.script.specs import ToolSpec
from mcpsh.script.syntax import text_of

_NON_TEXT_TYPES = {"integer", "number", "boolean", "null"}
_FORMATS = {"date": "^[0-9-]+$", "ipv4": "^[0-9.]+$"} | dict.fromkeys(("date-time", "uuid", "ipv6"), r"^[\w:.+-]+$")
_JQ_KEY = r"""\.?\["([^"]+)"\]|\."([^"]+)"|\.([A-Za-z_]\w*)|\.?\[-?\d*\]"""
_JQ_HARMLESS = re.compile(r"length|tonumber|floor|ceil|round|type|not|has\(.*\)|@uri|@base64")

_RUN = Risk.CODE | Risk.PROGRAM
_DIRECTLY = "Run the command directly, with the value as a quoted argument."
_CHOICES = "Limit it with enum=, or choose with a case statement."

_SHELLS = re.compile(r"(?:\S*/)?(?:ba|da|z|k)?sh")
_WRAPPERS = {"command", "builtin", "exec", "nohup", "time", "env", "sudo", "nice", "timeout"}
_OPEN_FILES = {
    *("cat", "head", "tail", "tee", "ls", "cd", "cp", "mv", "rm", "ln", "mkdir", "rmdir", "touch", "chmod", "find"),
    *("stat", "wc", "du", "base64", "source", ".", "mcp_attach"),
}
_OPEN_LAST_OPERAND = {"grep", "sed", "awk", "jq"}
_OPEN_NO_FILE = re.compile(r"echo|printf|test|basename|dirname|realpath|readlink|mcp_\w+")
_FILTERS = {"cat", "cut", "head", "rev", "sort", "tail", "tee", "tr", "uniq"}


class Word(NamedTuple):
    """A word of a command, with its value."""

    node: Node
    value: Value

    @property
    def text(self) -> str:
        return self.value.literal or ""


class Sink(NamedTuple):
    """A place where untrusted text does harm, and the advice to give for it."""

    name: str
    risks: Risk  # any one of these makes a finding
    fix: str
    rule: str = "evaluated-param"


EVAL = Sink("eval", _RUN, _DIRECTLY)
PROMPT = Sink("a prompt expansion", Risk.CODE, "Leave out @P, which runs any $(command) in the value.")
ARITHMETIC = Sink(
    "arithmetic",
    Risk.ARITHMETIC,
    "Declare it as an integer. In arithmetic, a value such as a[$(command)] runs the command.",
)
NAME = Sink("a variable's name", Risk.CODE, "Limit it with enum=. A name such as a[$(command)] runs the command.")
_SHELL = Sink("bash -c", _RUN, """Pass it as an argument: bash -c 'program "$1"' _ "$value".""")
_SHELL_INPUT = Sink("a shell's input", _RUN, _DIRECTLY)
_TRAP = Sink("trap", _RUN, "Put the trap's code in single quotes, so that the variable is expanded when it runs.")
_SSH = Sink("the remote shell of ssh", _RUN, """Quote it for that shell: "$(printf %q "$value")".""")
_WORD_LIST = Sink("compgen -W", Risk.CODE, "Print the words with printf instead: compgen expands them again.")
_INTERPRETER = Sink("an interpreter's code", Risk.CODE, "Pass it as an argument, or in the environment.")
COMMAND = Sink("the name of a command", Risk.PROGRAM, _CHOICES)
_SCRIPT = Sink("the name of a script to run", Risk.PROGRAM, _CHOICES)
_FILE = Sink(
    "a path, where ../ leads out of the folder",
    PATH,
    "Give it a @param of the type path with root=, or one with a pattern= that allows no slash.",
    "unconfined-path",
)
_TAKE_CODE = {  # for each sink: the programs, and their option that takes code
    _SHELL: (re.compile(rf"{_SHELLS.pattern}|su|runuser|flock"), re.compile(r"-\w*c")),
    _INTERPRETER: (re.compile(r"(?:\S*/)?(?:python[\d.]*|perl|ruby|node|osascript)"), re.compile(r"-[lnp]*[ce]")),
    _WORD_LIST: (re.compile("compgen"), re.compile("-W")),
}


def entry_points(tool: ToolSpec) -> Iterator[tuple[str, dict[str, Value]]]:
    """Yield each function that mcpsh calls for the tool, with the variables that it is given."""
    origin = Risk.FROM_URI if tool.uri else NONE
    variables = {param.name: _of_param(param, origin) for param in tool.params}
    variables["MCP_ARGV"] = union(variables[param.name] for param in tool.params if param.flag)
    schema = tool.input.written
    answers = {name: answer_value([*words]) for name, _, *words in tool.asks}
    yield tool.function, variables | answers | {"1": SchemaShape(schema, schema, origin).value}
    for name, function in tool.completers.items():  # what has been typed so far fits no schema yet
        typed = {**schema, "properties": {**schema.get("properties", {}), name: {}}}
        yield function, variables | {name: Value(TEXT | origin), "1": SchemaShape(typed, typed, origin).value}


def answer_value(words: list[str | None]) -> Value:
    """Return the value of an answer to a question with this `TYPE KEY=VALUE…`."""
    kind, *keys = words or ["string"]
    try:
        known = dict(key.split("=", 1) for key in keys if key and "=" in key)
        return _of_param(params.build("answer", kind or "string", known, ""), Risk.FROM_ANSWER)
    except ParseError:
        return Value(TEXT | Risk.FROM_ANSWER)


def _of_param(param: Param, origin: Risk) -> Value:
    value = SchemaShape(param.schema, param.schema, origin).value
    if param.is_array or param.kind != "object":
        value = value.transformed()
    item = param.schema.get("items", param.schema)
    value = value.without(ruled_out_by_match(_FORMATS.get(item.get("format"), "")))  # only tags enforce formats
    return value.without(Risk.TRAVERSAL | Risk.PROGRAM) if param.kind == "path" else value


class SchemaShape:
    """The `JsonShape` of any JSON that fits a schema."""

    def __init__(self, schema: Any, root: Any, origin: Risk, references: tuple[str, ...] = ()) -> None:
        self._schema = schema if isinstance(schema, dict) else {"enum": []} if schema is False else {}
        self._root, self._origin, self._references = root, origin, references

    def _inner(self, schema: Any, *references: str) -> "SchemaShape":
        return SchemaShape(schema, self._root, self._origin, (*self._references, *references))

    @cached_property
    def _constraints(self) -> list["SchemaShape"]:
        """The other schemas that the value must fit, from `allOf` and `$ref`."""
        found = [self._inner(part) for part in self._schema.get("allOf", ())]
        reference = self._schema.get("$ref")
        if isinstance(reference, str) and reference.startswith("#/") and reference not in self._references:
            target = self._root
            for key in reference.split("/")[1:]:
                target = target.get(key) if isinstance(target, dict) else None
            found.append(self._inner(target, reference))
        return found

    @cached_property
    def _alternatives(self) -> list["SchemaShape"]:
        return [self._inner(part) for key in ("anyOf", "oneOf") for part in self._schema.get(key, ())]

    @cached_property
    def value(self) -> Value:
        risks = self._own_risks()
        for other in self._constraints:
            risks &= other.value.risks
        if self._alternatives:
            risks &= union(each.value for each in self._alternatives).risks
        return Value(risks | self._origin if risks else NONE, json=self)

    def _own_risks(self) -> Risk:
        schema, risks = self._schema, NONE
        if "enum" in schema or "const" in schema:
            return NONE
        kinds = schema.get("type", "any")
        for kind in {kinds} - _NON_TEXT_TYPES if isinstance(kinds, str) else set(kinds) - _NON_TEXT_TYPES:
            if kind == "array":
                risks |= self._inner(schema.get("items")).value.risks
            elif kind == "object" and schema.get("additionalProperties") is False and "patternProperties" not in schema:
                risks |= union(self._inner(part).value for part in schema.get("properties", {}).values()).risks
            else:
                risks |= TEXT & ~ruled_out_by_match(schema.get("pattern", "") if kind == "string" else "")
        return risks & ALL

    def at(self, key: str | None) -> Value:
        schema, properties = self._schema, self._schema.get("properties", {})
        if key in properties:
            return self._inner(properties[key]).value
        if key is None and "items" in schema:
            return self._inner(schema["items"]).value
        stated = [each.at(key) for each in self._constraints]
        if self._alternatives:
            stated.append(union(each.at(key) for each in self._alternatives if each.value.risks))
        if stated:
            return min(stated, key=lambda value: value.risks.value)
        if key is None or "patternProperties" in schema:
            return self.value.transformed()
        return self._inner(schema.get("additionalProperties")).value if self.value.risks else UNKNOWN

    @cached_property
    def _by_name(self) -> dict[str, list[Any]]:
        found: dict[str, list[Any]] = {}
        for part in objects_in(self._root):
            for key, schema in part["properties"].items() if isinstance(part.get("properties"), dict) else ():
                found.setdefault(key, []).append(schema)
        return found

    def named(self, key: str) -> Value:
        return union(self._inner(each).value for each in self._by_name[key]) if key in self._by_name else self.at(key)


def without_wrappers(words: list[Word]) -> list[Word]:
    """Return the command without a leading `exec`, `env NAME=VALUE` and the like."""
    while len(words) > 1 and words[0].text in _WRAPPERS and not words[1].text.startswith("-"):
        rest = words[2 if words[0].text == "timeout" else 1 :]
        words = list(dropwhile(lambda word: re.match(r'"?\w+=', text_of(word.node)), rest))
    return words


def sinks_of(words: list[Word], stdin: Value) -> Iterator[tuple[Sink, Word]]:
    """Yield each sink of a builtin or a program, with the word that reaches it."""
    name, arguments = words[0].text, words[1:]
    operands = [word for word in arguments if not word.text.startswith("-")]
    yield COMMAND, words[0]
    for sink, (programs, option) in _TAKE_CODE.items():
        start = next((index for index, word in enumerate(words) if programs.fullmatch(word.text)), len(words))
        yield from [(sink, code) for flag, code in pairwise(words[start:]) if option.fullmatch(flag.text)][:1]
    if name == "eval":
        yield from _as_one_line(EVAL, arguments)
    elif name == "ssh":
        yield from _as_one_line(_SSH, _after_host(arguments))
    elif name == "let":
        yield from ((ARITHMETIC, word) for word in arguments)
    elif name == "trap":
        yield from ((_TRAP, word) for word in operands[:1])
    elif name in ("source", ".") or (_SHELLS.fullmatch(name) and not _has_option(arguments, r"-\w*[cn]")):
        if not operands or operands[0].text == "/dev/stdin" or _has_option(arguments, "-s"):
            yield _SHELL_INPUT, Word(words[0].node, stdin)
        else:
            yield _SHELL_INPUT if operands[0].node.type == "process_substitution" else _SCRIPT, operands[0]
    for word in arguments:
        is_opened = name in _OPEN_FILES or (name in _OPEN_LAST_OPERAND and len(operands) > 1 and word is operands[-1])
        if is_opened or (Risk.FROM_URI | Risk.IN_FOLDER in word.value.risks and not _OPEN_NO_FILE.fullmatch(name)):
            yield from path_sinks(word)


def path_sinks(word: Word) -> Iterator[tuple[Sink, Word]]:
    """Yield the path sink if the word follows a folder or comes from a URI. Otherwise any path may be intended."""
    if word.value.risks & (Risk.IN_FOLDER | Risk.FROM_URI):
        yield _FILE, word


def _has_option(arguments: list[Word], pattern: str) -> bool:
    return any(re.fullmatch(pattern, word.text) for word in arguments)


def _as_one_line(sink: Sink, words: list[Word]) -> Iterator[tuple[Sink, Word]]:
    yield from ((sink, word) for word in words[:1])
    yield from ((sink, Word(node, value.without(Risk.PROGRAM))) for node, value in words[1:])


def _after_host(arguments: list[Word]) -> list[Word]:
    rest = iter(arguments)
    for word in rest:
        if re.fullmatch(r"-\w*[BbcDEeFIiJLlmOopQRSWw]", word.text):
            next(rest, None)
        elif not word.text.startswith("-") and not re.match(r'"?-|\$|.*\[@\]', text_of(word.node)):
            break
    return list(rest)


def output_of_command(words: list[Word], stdin: Value) -> Value:
    """Return what a command prints, if it is known to repeat its input. Any other output counts as harmless."""
    name, arguments = words[0].text, words[1:]
    if name == "echo":
        return concatenate((word.value for word in dropwhile(lambda word: word.text in ("-n", "-e"), arguments)), " ")
    if name == "printf":
        return printf_output(arguments)
    if name == "jq":
        return _jq_output(arguments, stdin)
    if name in ("basename", "dirname"):
        return (
            union(word.value for word in arguments).transformed().without(PATH if name == "basename" else Risk.PROGRAM)
        )
    if name in _FILTERS and not (name == "tr" and _has_option(arguments, "-[ds]*c[ds]*")):
        return stdin if name in ("cat", "tee") else stdin.transformed()
    return UNKNOWN


def printf_output(arguments: list[Word]) -> Value:
    template, *values = [word.value for word in arguments if word.text != "--"] or [EMPTY]
    if template.literal is None:
        return concatenate([template, *values])
    fields = re.findall(r"((?:%%|[^%])*)%[-+ #\d.]*([a-zA-Z])", template.literal)
    parts = []
    for (before, kind), value in zip(cycle(fields), values):
        shown = value if kind in "sb" else value.without(Risk.CODE) if kind == "q" else UNKNOWN
        parts += [Value(literal=before), shown]
    return replace(concatenate(parts), literal=None)


def _jq_output(arguments: list[Word], stdin: Value) -> Value:
    rest, program, variables = iter(arguments), None, {}
    for word in rest:
        if word.text in ("--arg", "--argjson"):
            name, value = next(rest, word), next(rest, word)
            variables[name.text] = value.text
        elif re.fullmatch(r"-\w*n\w*|--null-input", word.text):
            return UNKNOWN
        elif not word.text.startswith("-"):
            if program:
                return UNKNOWN  # it reads a file
            program = word
    text = program.value.literal if program else "."
    if text is not None:
        text = re.sub(r"\[\$(\w+)\]", lambda key: f'["{variables[key[1]]}"]' if variables.get(key[1]) else "[]", text)
    return _jq_program_output(stdin, text)


def _jq_program_output(given: Value, program: str | None) -> Value:
    """Return what a jq program prints. Beyond plain paths, that is taken to be any of the fields that it names."""
    for stage in re.findall(r'(?:"(?:\\.|[^"\\])*"|\([^()]*\)|[^|])+', program) if program else ():
        stage = stage.strip()
        path = re.fullmatch(rf"\(?(?P<keys>(?:(?:{_JQ_KEY})\??)+|\.)\s*(?://\s*[^.]*)?\)?", stage)
        if _JQ_HARMLESS.fullmatch(stage):
            given = UNKNOWN
        elif path:
            for keys in re.findall(_JQ_KEY, path["keys"]):
                given = given.json.at("".join(keys) or None) if given.json else given
        elif not stage.startswith("select("):
            names = ["".join(keys) for keys in re.findall(rf"(?:{_JQ_KEY})(?![\w.\[])", stage)]
            if given.json and names and all(names):
                given = union(map(given.json.named, names))
            given = given.transformed().without(Risk.CODE | Risk.PROGRAM if "@sh" in stage else NONE)
    return replace(given, literal=None)
