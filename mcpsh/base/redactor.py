"""Masks one server's secrets in its results and its log.

A secret is found whether its characters are literal or in URL, JSON or shell escapes, even nested ones. The pattern
for that is slow to compile, so substring searches try to rule the secret out first.
"""

import re
from collections.abc import Callable, Iterator
from functools import cached_property
from typing import Any

MASK = "***"
_SHORTEST_SECRET_LINE = 8  # shorter lines of a key file, such as "}", would mask ordinary text
_WIDEST_ESCAPE = 12  # the most bytes that one byte of a secret can become, as in %255Cu002f

_PERCENT = "%(?:25){0,3}"
_BACKSLASH = rf"(?:\\|{_PERCENT}5[Cc])"
# Shells and JSON rewrite quotes and backslashes as runs of the same, such as '\'' and '"'"'.
_QUOTING = rf"""(?:[\\'"]|{_PERCENT}(?:5[Cc]|2[27])|{_BACKSLASH}(?:(?:u00|x)(?:5[Cc]|2[27])|134|04[27]))"""
_LETTER_ESCAPES = {"\a": "a", "\b": "b", "\t": "t", "\n": "n", "\v": "v", "\f": "f", "\r": "r", "\x1b": "[eE]"}
_ALPHANUMERIC_CODE = "(?:3[0-9]|[46][1-9A-Fa-f]|[57][0-9Aa])"
_ESCAPED_ALPHANUMERIC = (
    rf"{_PERCENT}{_ALPHANUMERIC_CODE}|{_BACKSLASH}(?:(?:u00|x){_ALPHANUMERIC_CODE}|0[67][0-7]|1[0-7][0-7])"
)
# The shape of a caller's token, which a model may paste into an argument. The server keeps none to compare with.
# In the line's JSON, a match must not start inside an escape such as \u000e. Looking behind only after "eyJ"
# is several times as fast: arguments may be megabytes long, and the event loop waits.
_TOKEN = re.compile(r"mcpsh_[\w-]{43}|eyJ(?:(?<![\w-]eyJ)|(?<=\\[nrt]eyJ))[\w-]++\.eyJ[\w-]++\.[\w-]*", re.ASCII)

Span = tuple[int, int]


class Redactor:
    """A set of secrets to mask. It only grows, so a value that was secret before a reload stays masked."""

    def __init__(self) -> None:
        self._secrets: dict[str, _Secret] = {}
        self.reach = 0  # how many bytes to keep beyond a cut, so that a secret split by the cut is still found
        self.spans_lines = False  # whether any secret has a newline

    def add(self, secret: str) -> None:
        secret = secret.encode(errors="surrogateescape").decode(errors="replace").strip()
        lines = [line for line in secret.splitlines() if len(line) >= _SHORTEST_SECRET_LINE]
        new = {value: _Secret(value) for value in (secret, *lines) if value and value not in self._secrets}
        self._secrets = self._secrets | new  # a new dict, as other threads may be reading the old one
        self.spans_lines |= "\n" in secret
        self.reach = max(self.reach, _WIDEST_ESCAPE * len(secret.encode()))

    def mask(self, text: str, start: int = 0, end: int | None = None) -> str:
        """Return `text[start:end]` with every secret masked, even one that lies only partly in that range."""
        if not self._secrets:
            return text[start:end]
        return _mask_spans(text, self.spans(text), start, len(text) if end is None else end)

    def spans(self, text: str) -> list[Span]:
        """Return the positions of the secrets in order, merging those that overlap."""
        bare: str | None = text
        if "%" in text or "\\" in text:
            bare = None if re.search(_ESCAPED_ALPHANUMERIC, text) else _without_backslashes(text)
        merged: list[Span] = []
        for first, last in sorted(span for secret in self._secrets.values() for span in secret.spans(text, bare)):
            if merged and first < merged[-1][1]:
                merged[-1] = merged[-1][0], max(last, merged[-1][1])
            else:
                merged.append((first, last))
        return merged

    def mask_bytes(self, data: bytes) -> bytes:
        if not self._secrets:
            return data
        return self.mask(data.decode(errors="surrogateescape")).encode(errors="surrogateescape")

    def mask_json(self, value: Any) -> Any:
        if isinstance(value, str):
            return self.mask(value)
        if self._secrets and isinstance(value, list | tuple):
            return [self.mask_json(item) for item in value]
        if self._secrets and isinstance(value, dict):
            return {self.mask(key): self.mask_json(item) for key, item in value.items()}
        return value


class MaskedStream:
    """A filter that masks text arriving in pieces, by holding back what could be the start of a secret."""

    def __init__(self, redactor: Redactor, write: Callable[[str], None]) -> None:
        self._redactor = redactor
        self._write = write
        self._pending = ""

    def feed(self, piece: str) -> None:
        text, reach = self._pending + piece, self._redactor.reach
        safe = len(text) - reach if len(text) > 2 * reach else 0
        safe = safe if self._redactor.spans_lines else max(safe, text.rfind("\n") + 1)
        spans = self._redactor.spans(text) if safe and reach else []
        safe = next((first for first, last in spans if first < safe < last), safe)
        self._pending = text[safe:]
        if safe:
            self._write(_mask_spans(text, spans, 0, safe))

    def close(self) -> None:
        self._write(self._redactor.mask(self._pending))


def without_tokens(line: str) -> str:
    """Mask anything in a log line that looks like an mcpsh token or a JWT."""
    return _TOKEN.sub(MASK, line)


class _Secret:
    """One secret value, and the search for it."""

    def __init__(self, value: str) -> None:
        self.value = value
        self._words = sorted(set(re.findall("[A-Za-z0-9]+", value)), key=len, reverse=True)
        self._edges_may_be_escaped = not value[0].isalnum() or value[-1] in "\\'\""  # around a plain match

    def spans(self, text: str, bare: str | None) -> Iterator[Span]:
        """Yield each match. `bare` is `text` without backslashes, or None if it has escaped letters or digits."""
        if bare is not None and not all(word in bare for word in self._words):
            return
        start = text.find(self.value)
        while start >= 0:
            yield start, start + len(self.value)
            start = text.find(self.value, start + len(self.value))
        rest = _without_backslashes(text.replace(self.value, " "))
        if bare is None or self._edges_may_be_escaped or all(word in rest for word in self._words):
            yield from (found.span() for found in self._escaped_pattern.finditer(text))

    @cached_property
    def _escaped_pattern(self) -> re.Pattern[str]:
        parts = []
        for found in re.finditer(r"""([\\'"]+)|.""", self.value, re.DOTALL):
            if found[1]:
                parts.append(f"{_QUOTING}{{{len(found[1])},{128 * len(found[1])}}}")
            else:
                parts.append(_character_pattern(found[0], is_first=not parts))
        return re.compile("".join(parts))


def _character_pattern(character: str, is_first: bool) -> str:
    """Return a regex that matches one character, literal or escaped."""
    octets, units = character.encode(), character.encode("utf-16-be").hex(" ", 2).split()
    escape = f"{_BACKSLASH}{{1,8}}"
    plain = re.escape(character) if character != " " else rf"(?:[ +]|{_PERCENT}2[Bb])"
    in_url = "".join(f"{_PERCENT}(?i:{octet:02x})" for octet in octets)
    escaped = [
        escape.join(f"(?i:u{unit})" for unit in units),
        escape.join(f"(?:x(?i:{octet:02x})|{octet:03o})" for octet in octets),
        *filter(None, [_LETTER_ESCAPES.get(character)]),
    ]
    if not (is_first and character.isalnum()):  # a backslash before a secret is no part of it
        escaped += [plain, in_url]
    return f"(?:{plain}|{in_url}|{escape}(?:{'|'.join(escaped)}))"


def _without_backslashes(text: str) -> str:
    return re.sub(f"{_PERCENT}5[Cc]", "", text.replace("\\", ""))


def _mask_spans(text: str, spans: list[Span], start: int, end: int) -> str:
    pieces, position = [], start
    for first, last in spans:
        if last > start and first < end:
            pieces += [text[position : max(position, first)], MASK]
            position = last
    return "".join([*pieces, text[position:end]])
