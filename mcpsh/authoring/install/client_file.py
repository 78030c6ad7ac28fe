"""Edits a client's config file, in TOML or in JSON with comments, and leaves the rest of the file as it is."""

import difflib
import json
import re
import tomllib
from collections.abc import Collection, Iterator
from typing import Any, NamedTuple, NoReturn

import tomlkit
from tomlkit.exceptions import TOMLKitError

from mcpsh.authoring.install.clients import BOM, COMMENTS, TRAILING_COMMAS, ClientApp, InstallTarget
from mcpsh.base.jsontext import Json

_STRING = r'"(?:[^"\\]|\\.)*"'
_COMMENT = rf"({_STRING})|//[^\n]*|/\*.*?\*/"
_TRAILING_COMMA = rf"({_STRING})|,(?=\s*[}}\]])"
_decoder = json.JSONDecoder()


class _Member(NamedTuple):
    name: str
    key_start: int
    start: int  # of its value
    end: int


class ClientFile:
    """A client's config file. Its methods raise ValueError or OSError if the file cannot be understood.

    What the client could not read is repaired if that loses nothing. `repairs` says how.
    """

    def __init__(self, target: InstallTarget) -> None:
        path, table, accepts = target.replaces or target.file, target.client.table, target.client.accepts
        assert path
        self._table = table
        self._is_toml = target.client.is_toml
        self._encoding = "utf-8"
        self.repairs: list[str] = []
        self._text = self._decode(path.read_bytes() if path.exists() else b"", accepts)
        self._content = self._load(self._text)
        if not self._is_toml:
            self._fit_json(accepts)
        if not isinstance(self._content, dict) or not isinstance(self._content.get(table, {}), dict):
            raise ValueError(f"it is not an object with an object under {table!r}")
        self.servers: Json = self._content.get(table, {})

    def with_server(self, name: str, entry: Json) -> bytes:
        """Return the file's content with this entry added or replaced."""
        text = self._edit_toml(name, entry) if self._is_toml else with_value(self._text, [self._table, name], entry)
        return self._checked(text, {**self.servers, name: entry})

    def without_server(self, name: str) -> bytes:
        """Return the file's content without this entry."""
        text = self._edit_toml(name, None) if self._is_toml else _without_member(self._text, self._table, name)
        return self._checked(text, {other: entry for other, entry in self.servers.items() if other != name})

    def _checked(self, text: str, servers: Json) -> bytes:
        """Encode an edited text, after making sure that it has these servers and that nothing else has changed."""
        if "\r\n" in self._text:
            text = text.replace("\r\n", "\n").replace("\n", "\r\n")
        if {self._table: {}, **self._load(text)} != {**self._content, self._table: servers}:
            raise ValueError("it is laid out in a way that cannot be edited safely")
        return text.encode(self._encoding)

    def _decode(self, data: bytes, accepts: Collection[str]) -> str:
        encoding = json.detect_encoding(data)  # Windows PowerShell saves UTF-16, or UTF-8 with a byte order mark
        if encoding == "utf-8-sig" and BOM in accepts:
            self._encoding = encoding
        elif encoding == "utf-8-sig":
            self.repairs.append(f"removed {BOM}")
        elif encoding != "utf-8":
            self.repairs.append(f"changed {encoding[:6].upper()} to UTF-8")
        try:
            return data.decode(encoding)
        except UnicodeDecodeError as error:
            line = error.object[: error.start].count(b"\n") + 1
            raise ValueError(f"line {line} is not UTF-8 text, and the client reads only that") from None

    def _fit_json(self, accepts: Collection[str]) -> None:
        """Remove the trailing commas that the client would reject. Comments are the user's to remove."""
        uncommented = _blank_out(_COMMENT, self._text)
        if COMMENTS not in accepts and uncommented != self._text:
            lines = enumerate(zip(self._text.split("\n"), uncommented.split("\n"), strict=True), 1)
            line = next(number for number, (written, blanked) in lines if written != blanked)
            raise ValueError(f"line {line} has a comment, and the client reads only strict JSON")
        commas = {found.start() for found in re.finditer(_TRAILING_COMMA, uncommented, re.DOTALL) if not found[1]}
        if commas and TRAILING_COMMAS not in accepts:
            self._text = "".join(character for index, character in enumerate(self._text) if index not in commas)
            self.repairs.append(f"removed {TRAILING_COMMAS}")

    def _load(self, text: str) -> Any:
        try:
            return tomllib.loads(text) if self._is_toml else loads(text)
        except RecursionError:
            raise ValueError("it is nested too deeply") from None

    def _edit_toml(self, name: str, entry: Json | None) -> str:
        try:
            document = tomlkit.parse(self._text)
            if entry is None:
                del document[self._table][name]
                return _with_comments_of(self._text, tomlkit.dumps(document))
            _update_table(document.setdefault(self._table, tomlkit.table(is_super_table=True)), {name: entry})
        except TOMLKitError as error:
            raise ValueError(f"it is laid out in a way that cannot be edited safely: {error}") from None
        return tomlkit.dumps(document)


def _with_comments_of(old: str, new: str) -> str:
    """Put back the comment lines that `new` lacks. tomlkit deletes those above the next table along with a table."""
    before, after, lines = old.splitlines(True), new.splitlines(True), []
    for change, start, end, new_start, new_end in difflib.SequenceMatcher(None, before, after).get_opcodes():
        lines += after[new_start:new_end]
        lines += (line for line in before[start:end] if change != "equal" and line.lstrip().startswith("#"))
    return "".join(lines)


def _update_table(table: Any, values: Json) -> None:
    """Update a TOML table key by key, so that the comments inside it stay."""
    for key, value in values.items():
        if isinstance(value, dict) and isinstance(table.get(key), dict):
            for gone in table[key].keys() - value.keys():
                del table[key][gone]
            _update_table(table[key], value)
        elif table.get(key) != value:
            table[key] = value


def snippet(client: ClientApp, name: str, entry: Json) -> str:
    """Return the entry as text to paste into a config file."""
    content = {client.table: {name: entry}}
    return tomlkit.dumps(content).rstrip("\n") if client.is_toml else json.dumps(content, indent=2, ensure_ascii=False)


def loads(text: str) -> Any:
    """Parse JSON that may have comments and trailing commas."""
    strict = _strict_json(text)
    return json.loads(strict, parse_constant=_refuse_constant) if strict.strip() else {}


def _refuse_constant(name: str) -> NoReturn:
    raise ValueError(f"it has the value {name}, which JSON does not allow")


def with_value(text: str, path: list[str], value: Any) -> str:
    """Return the JSON text with `value` at `path`. The text must parse, and have only objects along `path`."""
    if not _strict_json(text).strip():
        text += "\n{}\n" if text.strip() else "{}\n"
    strict = _strict_json(text)
    unit = next(iter(re.findall(r'^([ \t]+)"', strict, re.MULTILINE)), "  ")
    opening = strict.index("{")
    for depth, name in enumerate(path, 1):
        members = list(_members(strict, opening))
        member = next((each for each in reversed(members) if each.name == name), None)
        if member and depth < len(path):
            opening = member.start
            continue
        for outer in reversed(path[depth:]):
            value = {outer: value}
        written = json.dumps(value, indent=unit, ensure_ascii=False).replace("\n", "\n" + unit * depth)
        if member:
            return text[: member.start] + written + text[member.end :]
        # Insert it first in its object: then we add the comma, and no comment moves.
        after = (
            "," if members else "" if "\n" in text[opening : strict.index("}", opening)] else "\n" + unit * (depth - 1)
        )
        return f"{text[: opening + 1]}\n{unit * depth}{json.dumps(name)}: {written}{after}{text[opening + 1 :]}"
    raise ValueError("the path is empty")


def _without_member(text: str, table: str, name: str) -> str:
    """Return the JSON text without `name` in the object `table`, and without the comma that went with it."""
    strict, uncommented = _strict_json(text), _blank_out(_COMMENT, text)
    opening = {each.name: each.start for each in _members(strict, strict.index("{"))}[table]
    _, start, _, end = {each.name: each for each in _members(strict, opening)}[name]
    before, after = text[:start], text[end:]
    if found := re.match(r"\s*,", uncommented[end:]):
        after = after[: found.end() - 1] + after[found.end() :]
    elif (comma := len(uncommented[:start].rstrip()) - 1) != opening:
        before = before[:comma] + before[comma + 1 :]
    if re.match(r"[ \t]*\r?\n", after):  # it had its lines to itself
        before = before.rstrip(" \t").removesuffix("\n").removesuffix("\r")
    return before + after


def _members(strict: str, opening: int) -> Iterator[_Member]:
    key = re.compile(rf"[\s,]*({_STRING})\s*:\s*")
    position = opening + 1
    while found := key.match(strict, position):
        _, position = _decoder.raw_decode(strict, found.end())
        yield _Member(json.loads(found[1]), found.start(1), found.end(), position)


def _strict_json(text: str) -> str:
    return _blank_out(_TRAILING_COMMA, _blank_out(_COMMENT, text))


def _blank_out(pattern: str, text: str) -> str:
    """Replace each match outside a string with spaces, so that offsets and line numbers still hold."""
    return re.sub(pattern, lambda found: found[1] or re.sub(r"[^\n]", " ", found[0]), text, flags=re.DOTALL)
