"""Finds a secret in a text, however it is spelt.

A secret is found as it is, in base64 or hex, and with any of its characters in URL, JSON, HTML or shell escapes, even
nested ones. The pattern for that is slow to compile and to run, so a search first reduces the text to a *skeleton*, in
which escapes leave a secret's words whole. The pattern runs only if the skeleton has more of them than plain matches
account for.
"""

import binascii
import re
import string
from collections.abc import Iterable, Iterator
from contextlib import suppress
from functools import cached_property
from urllib.parse import unquote

from mcpsh.base import jsontext

SHORTEST_LINE = 8  # shorter lines of a key file, such as "}", would mask ordinary text
MAX_LENGTH = 65536  # a longer value is not taken apart, encoded or remembered
MAX_PARTS = 200
_SHORTEST_PART = 4
_SHORTEST_ENCODED = 6  # the base64 of a shorter secret would turn up by chance
_PATTERN_END = 128  # the pattern of a long secret spells out this many characters at each end
_WIDEST_ESCAPE = 12  # the most bytes that one byte of a secret can become, as in %255Cu002f
# A search samples 4 bytes in every 16 of a skeleton. So it sees any word of 19, however many secrets there are.
_STRIDE, _SAMPLE = 16, 4
_NOT_IN_SKELETON = b"\\ \t\r\nrn"  # base64 is wrapped in lines, which JSON ends with \n
_BASE64 = string.ascii_letters + string.digits + "+/_-"

_PERCENT = "%(?:25){0,3}"
_BACKSLASH = rf"(?:\\|{_PERCENT}5[Cc])"
# Shells and JSON rewrite quotes and backslashes as runs of the same, such as '\'' and '"'"'.
_HTML_QUOTE = "&(?:quot|apos|#0*3[49]|#x2[27]);"
_QUOTING = (
    rf"""(?:[\\'"]|{_HTML_QUOTE}|{_PERCENT}(?:5[Cc]|2[27])|{_BACKSLASH}(?:(?:u00|x)(?:5[Cc]|2[27])|134|04[27]))"""
)
_LETTER_ESCAPES = {"\a": "a", "\b": "b", "\t": "t", "\n": "n", "\v": "v", "\f": "f", "\r": "r", "\x1b": "[eE]"}
_ENTITIES = {"&": "amp", "<": "lt", ">": "gt"}
_ALPHANUMERIC_CODE = "(?:3[0-9]|[46][1-9A-Fa-f]|[57][0-9Aa])"
_AFTER_BACKSLASH = f"(?:(?:u00|x){_ALPHANUMERIC_CODE}|0[67][0-7]|1[0-7][0-7])"
# By their first character, since a pattern that starts with a literal one is searched for much faster.
_ESCAPED_ALPHANUMERIC = {
    "%": f"{_PERCENT}(?:{_ALPHANUMERIC_CODE}|5[Cc]{_AFTER_BACKSLASH}?)",
    "\\": rf"\\{_AFTER_BACKSLASH}",
}
# The last group of each is a secret part of a URL, a connection string or JSON. A port, a user's name and a setting
# such as auth=true are not, and masking them would spoil ordinary output.
_PASSWORD, _KEY = "(?i:pass(?:word|wd|phrase)?|pwd|secret)", "(?i:token|key|sig(?:nature)?|auth|credentials?)"
_WORD = "[A-Z]?[a-z]{1,11}"
_SECRET_PARTS = (
    r"://(?!([^\s/:@]+):\1@)[^\s/:@]*:(\S{1,512})@",
    r"://(([^\s/:@]+):\2)@",  # a password that is also the user's name, as in postgres:postgres
    r"://([^\s/:@]{16,})(?::|:x|:x-oauth-basic)?@",
    r"\A(?:[\w.@+-]+:(?!//)|Bearer |Basic )(?!\d{1,5}(?:/|\Z))(\S+)\Z",
    rf"""(?:{_PASSWORD}(?:=|: )["']?+|{_KEY}(?:=|: )["']?+(?!{_WORD}(?![^\s;&"'])))([^\s;&"']+)""",
    rf'(?:{_PASSWORD}"\s*:\s*|{_KEY}"\s*:\s*(?!"{_WORD}"))("(?:[^"\\]|\\.)*")',
    r"(?:/|=)((?=[A-Za-z]*\d)[A-Za-z0-9]{20,})(?=[/?&#]|\Z)",  # as at the end of a webhook's URL
)

Span = tuple[int, int]


class Index:
    """Some spellings, arranged so that one pass over a text rules most of them out."""

    def __init__(self, spellings: list["Spelling"]) -> None:
        self.spellings = spellings
        self.reach = max(_WIDEST_ESCAPE * len(each.value.encode()) for each in spellings)
        self._shortest = min(len(each.value) for each in spellings)
        self._unsampled = [each for each in spellings if not each.samples]
        self._samples = frozenset().union(*(each.samples for each in spellings))

    def spans(self, text: str) -> Iterator[Span]:
        if len(text) < self._shortest:
            return
        skeleton = _skeleton(text)
        for first, pattern in _ESCAPED_ALPHANUMERIC.items():
            if first in text and re.search(pattern, text):
                skeleton += b"," + _skeleton(re.sub("|".join(_ESCAPED_ALPHANUMERIC.values()), _unescaped, text))
                break
        whole = memoryview(skeleton)[: len(skeleton) // _SAMPLE * _SAMPLE]
        seen = self._samples.intersection(whole.cast("I")[:: _STRIDE // _SAMPLE])
        sampled = [each for each in self.spellings if not seen.isdisjoint(each.samples)] if seen else []
        for spelling in self._unsampled + sampled:
            if not spelling.words or spelling.words[0] in skeleton:
                yield from spelling.spans(text, skeleton)


class Spelling:
    """A secret, a part of one or an encoding of one, and the search for it."""

    def __init__(self, value: str, is_encoded: bool = False) -> None:
        self.value = value
        self.first_line = value.partition("\n")[0] if "\n" in value else ""
        self._is_encoded = is_encoded
        # A word after % or a backslash is left out, as it may be taken for an escape.
        words = map(_skeleton, re.findall(r"(?<![%\\A-Za-z0-9])[A-Za-z0-9]+", value[:MAX_LENGTH]))
        self.words = sorted(set(filter(None, words)), key=len, reverse=True)[:8]
        longest = self.words[0] if self.words and len(self.words[0]) >= _STRIDE + _SAMPLE - 1 else b""
        samples = b"".join(longest[at : at + _SAMPLE] for at in range(_STRIDE))
        self.samples = frozenset(memoryview(samples).cast("I"))
        self._edges_may_be_escaped = not value[0].isalnum() or value[-1] in "\\'\"&"  # around a plain match

    def spans(self, text: str, skeleton: bytes) -> list[Span]:
        found, start = [], text.find(self.value)
        while start >= 0:
            found.append((start, start + len(self.value)))
            start = text.find(self.value, start + len(self.value))
        own, plain = _skeleton(self.value), 0 if self._edges_may_be_escaped else len(found)
        if all(skeleton.count(word) > plain * own.count(word) for word in self.words):
            found += [match.span() for match in self._escaped_pattern.finditer(text)]
        return list(_with_neighbours(text, found)) if self._is_encoded else found

    @cached_property
    def _escaped_pattern(self) -> re.Pattern[str]:
        if (between := len(self.value) - 2 * _PATTERN_END) <= 0:
            return re.compile(self._pattern_of(self.value))
        head, tail = self._pattern_of(self.value[:_PATTERN_END]), self._pattern_of(self.value[-_PATTERN_END:])
        return re.compile(f"{head}(?s:.{{{between},{_WIDEST_ESCAPE * 4 * between}}}?){tail}")

    def _pattern_of(self, value: str) -> str:
        parts: list[str] = []
        for found in re.finditer(r"""([\\'"]+)|.""", value, re.DOTALL):
            if found[1]:
                parts.append(f"{_QUOTING}{{{len(found[1])},{128 * len(found[1])}}}")
            elif self._is_encoded and found[0].isalnum():
                parts.append(found[0])
            else:
                parts.append(_character_pattern(found[0], is_first=not parts))
        return (r"(?:\s|\\+[rn])*+" * self._is_encoded).join(parts)


def spellings_of(secret: str) -> list[Spelling]:
    secret = secret.encode(errors="surrogateescape").decode(errors="replace").strip()
    if len(secret) > MAX_LENGTH:
        return [Spelling(secret)]
    values = [secret, *list(dict.fromkeys(_parts_of(secret)))[:MAX_PARTS]]
    lines = [line for line in secret.splitlines() if len(line) >= SHORTEST_LINE][:MAX_PARTS]
    encoded = {each for value in values if len(value) >= _SHORTEST_ENCODED for each in _encodings_of(value.encode())}
    return [*map(Spelling, {*values, *lines}), *(Spelling(each, is_encoded=True) for each in encoded)]


def _parts_of(secret: str) -> Iterator[str]:
    """Yield what is secret in a URL, a connection string or JSON, both as it is written and as it is meant."""
    for part in (found[found.lastindex or 0] for pattern in _SECRET_PARTS for found in re.finditer(pattern, secret)):
        with suppress(ValueError):
            part = jsontext.parse(part).encode(errors="replace").decode() if part[0] == '"' else part
        lines = [line for line in part.splitlines() if len(line) >= SHORTEST_LINE]
        yield from (each.strip() for each in (part, unquote(part), *lines) if len(each.strip()) >= _SHORTEST_PART)


def _encodings_of(secret: bytes) -> Iterator[str]:
    """Yield a secret in hex, and the characters that it alone decides in base64, at each of the three alignments."""
    yield from (secret.hex(), secret.hex().upper())
    for offset in range(3):
        encoded = binascii.b2a_base64(bytes(offset) + secret).decode()
        decided = encoded[(offset * 8 + 5) // 6 : (offset + len(secret)) * 8 // 6]
        yield from (decided, decided.replace("+", "-").replace("/", "_"))


def _with_neighbours(text: str, spans: Iterable[Span]) -> Iterator[Span]:
    """Widen each span to the encoded text around it, which holds the secret's outer bits and often more of it."""
    for first, last in spans:
        before, after = text[max(0, first - 1024) : first], text[last : last + 1024]
        yield (
            first - len(before) + len(before.rstrip(_BASE64)),
            last + len(after) - len(after.lstrip(_BASE64).lstrip("=")),
        )


def _skeleton(text: str) -> bytes:
    return text.encode(errors="replace").translate(None, _NOT_IN_SKELETON)


def _unescaped(found: re.Match[str]) -> str:
    is_octal = re.search(r"(?:\\|5[Cc])[0-7]{3}\Z", found[0])
    return chr(int(found[0][-3:], 8) if is_octal else int(found[0][-2:], 16))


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
    code = ord(character)
    in_html = (
        ""
        if character.isalnum() and code < 128
        else f"&(?:#0*{code}|#(?i:x0*{code:x})|{_ENTITIES.get(character, '(?!)')});|"
    )
    return f"(?:{in_html}{plain}|{in_url}|{escape}(?:{'|'.join(escaped)}))"
