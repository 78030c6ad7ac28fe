"""Masks secrets in all that leaves a server.

A secret is found as it is, in base64 or hex, and with any of its characters in URL, JSON, HTML or shell escapes, even
nested ones. The pattern for that is slow to compile and to run, so a search first reduces the text to a *skeleton*, in
which escapes leave a secret's words whole. The pattern runs only if the skeleton has more of them than plain matches
account for.
"""

import binascii
import re
import string
from collections.abc import Callable, Iterable, Iterator, MutableMapping
from contextlib import suppress
from functools import cached_property
from typing import Any
from urllib.parse import unquote
from weakref import WeakValueDictionary

from mcpsh.base import jsontext
from mcpsh.base.text import quoted

MASK = "***"
_SHORTEST_PART = 4
_SHORTEST_ENCODED = 6  # the base64 of a shorter secret would turn up by chance
_SHORTEST_LINE = 8  # shorter lines of a key file, such as "}", would mask ordinary text
_MAX_LENGTH = 65536  # a longer value is not taken apart, encoded or remembered
_MAX_PARTS = 200
_MAX_REMEMBERED = 256
_PATTERN_END = 128  # the pattern of a long secret spells out this many characters at each end
_WIDEST_ESCAPE = 12  # the most bytes that one byte of a secret can become, as in %255Cu002f
# A search samples 4 bytes in every 16 of a skeleton. So it sees any word of 19, however many secrets there are.
_STRIDE, _SAMPLE = 16, 4
_NOT_IN_SKELETON = b"\\ \t\r\nrn"  # base64 is wrapped in lines, which JSON ends with \n
_BASE64 = string.ascii_letters + string.digits + "+/_-"
_HEAD = "[A-Za-z0-9]{1,8}"
_WRAPPED_LINE = r"(?:[\w+/-]{56}|(?: [0-9a-fA-F]{2}){16})\r?\n"  # the next line may go on with an encoded secret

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
# The shape of a caller's token, which a model may paste into an argument. The server keeps none to compare with.
# In the line's JSON, a match must not start inside an escape such as \u000e. Looking behind only after "eyJ"
# is several times as fast: arguments may be megabytes long, and the event loop waits.
_TOKEN = re.compile(r"mcpsh_[\w-]{43}|eyJ(?:(?<![\w-]eyJ)|(?<=\\[nrt]eyJ))[\w-]++\.eyJ[\w-]++\.[\w-]*", re.ASCII)
# Credentials that nobody declared, as `curl -v` and tracing print them. The group is what is masked.
_HEADERS = ("authorization", "cookie", "apikey", "api-key", "access-key", "auth-key", "-token", "-secret")
_AFTER_HEADER = "|".join(f"(?<={name}: )|(?<={name}[\"']: )" for name in _HEADERS)
_CREDENTIALS = (
    rf""": (?i:{_AFTER_HEADER})["']?+(?i:bearer |basic |token )?+((?:="[^"\n]*"|[^\r\n"'\]\\])+)""",
    r"://[^\s/:@]*:([^\s/@]+)@",
)
# The secret parts of a compound secret, such as a URL, a connection string or JSON.
_SECRET_NAME = "(?i:pass(?:word|wd|phrase)?|pwd|secret|token|key|sig(?:nature)?|auth|credentials?)"
_SECRET_PARTS = (
    r"://[^\s/:@]*:(\S{1,512})@",
    r"://([^\s/:@]{16,})[:@]",
    r"\A(?:[\w.@+-]+:(?!//)|Bearer |Basic )(\S+)\Z",
    rf"""{_SECRET_NAME}(?:=|: )["']?([^\s;&"']+)""",
    rf'{_SECRET_NAME}"\s*:\s*("(?:[^"\\]|\\.)*")',
    r"(?:/|=)((?=[A-Za-z]*\d)[A-Za-z0-9]{20,})(?=[/?&#]|\Z)",  # as at the end of a webhook's URL
)

Span = tuple[int, int]


class Redactor:
    """A set of secrets to mask, in addition to those of its `parent`.

    A server has one, and each call has its own below that. One that is `for_stderr` also masks what looks like a
    credential, which in other output may be just data.
    """

    def __init__(self, parent: "Redactor | None" = None, for_stderr: bool = False) -> None:
        self._parents: tuple[Redactor, ...] = (parent, *parent._parents) if parent else ()
        self._for_stderr = for_stderr
        self._kept: dict[str, _Index] = {}
        self._latest: dict[str, _Index] = {}  # what was remembered, the oldest first
        self._remembered: MutableMapping[str, _Index] = {} if parent else WeakValueDictionary()  # while anyone holds it
        self._index: _Index | None = None  # replaced and never changed, as threads may be reading it

    @property
    def reach(self) -> int:
        """How many bytes to keep beyond a cut, so that a secret split by the cut is still found. 0 with no secrets."""
        reach = 8192 * self._for_stderr
        for each in (self, *self._parents):
            reach = max(reach, each._index.reach) if each._index else reach
        return reach

    @property
    def spellings(self) -> list["_Spelling"]:
        return [spelling for each in (self, *self._parents) if each._index for spelling in each._index.spellings]

    def add(self, *secrets: str) -> None:
        """Mask these for as long as this redactor lasts, so also after a reload."""
        if new := {each: _Index(_spellings_of(each)) for each in secrets if each.strip() and each not in self._kept}:
            self._kept |= new
            self._reindex()

    def add_json(self, value: Any) -> None:
        """Add a value and the strings in it, each also as an error message would shorten it."""
        values = [value]
        for each in values:  # which grows as it goes
            if isinstance(each, dict | list) and len(values) < _MAX_PARTS:
                values += list(each.values() if isinstance(each, dict) else each)[:_MAX_PARTS]
        values = [each for each in values if each not in (None, [], {}) and not isinstance(each, bool)]
        self.add(*(each if isinstance(each, str) else jsontext.compact_digits(each) for each in values))
        self.add(*(cut.lstrip('"') for cut in map(quoted, values) if cut.endswith("…")))

    def remember(self, secret: str) -> None:
        """Mask a value that was obtained while serving. Other calls mask the latest of these, if they are not short."""
        if not _SHORTEST_LINE <= len(secret.strip()) <= _MAX_LENGTH:
            self.add(secret)
            return
        root = self._parents[-1] if self._parents else self
        known = root._latest.pop(secret, None) or root._remembered.get(secret)
        root._remembered[secret] = self._latest[secret] = root._latest[secret] = known or _Index(_spellings_of(secret))
        if len(root._latest) > _MAX_REMEMBERED:
            del root._latest[next(iter(root._latest))]
        if not known:
            root._reindex()

    def _reindex(self) -> None:
        groups = (*self._kept.values(), *self._remembered.values())
        self._index = _Index([each for group in groups for each in group.spellings])

    def mask(self, text: str, start: int = 0, end: int | None = None) -> str:
        """Return `text[start:end]` with every secret masked, even one that lies only partly in that range."""
        spans = self.spans(text)
        return _mask_spans(text, spans, start, len(text) if end is None else end) if spans else text[start:end]

    def mask_unfinished(self, text: str) -> str:
        """Mask a text that will go on, and leave out an end that may turn out to be the start of a secret."""
        end = len(text)
        for value in (spelling.value for spelling in self.spellings):
            starts = re.finditer(re.escape(value[0]), tail := text[-len(value) :])
            begun = (len(tail) - at.start() for at in starts if value.startswith(tail[at.start() :]))
            end = min(end, len(text) - next((size for size in begun if size < len(value)), 0))
        shown = self.mask(text, 0, end)
        # With escapes or wrapping, only its first word is sure to be as written. A short one says little by itself.
        last_word = shown.rsplit(" ", 1)[-1]
        escaped_from = len(shown) - len(last_word) * bool(re.search(r"""[%\\&'"+]""", last_word))
        heads = {(found[0], " " in each.value) for each in self.spellings if (found := re.search(_HEAD, each.value))}
        places = [shown.find(head, 0 if len(head) == 8 or has_spaces else escaped_from) for head, has_spaces in heads]
        places += [found.start() for found in re.finditer(_WRAPPED_LINE, shown) if heads]
        return shown[: min((at for at in places if at >= 0), default=None)]

    def spans(self, text: str) -> list[Span]:
        """Return the positions of the secrets in order, merging those that overlap."""
        found = [span for each in (self, *self._parents) if each._index for span in each._index.spans(text)]
        if self._for_stderr and ":" in text:
            found += [match.span(1) for pattern in _CREDENTIALS for match in re.finditer(pattern, text)]
        merged: list[Span] = []
        for first, last in sorted(found):
            if merged and first < merged[-1][1]:
                merged[-1] = merged[-1][0], max(last, merged[-1][1])
            else:
                merged.append((first, last))
        return merged

    def mask_bytes(self, data: bytes) -> bytes:
        return self.mask(data.decode(errors="surrogateescape")).encode(errors="surrogateescape") if self.reach else data

    def mask_json(self, value: Any) -> Any:
        return self._mask_json(value) if self.reach else value

    def _mask_json(self, value: Any) -> Any:
        if isinstance(value, list | tuple):
            return [self._mask_json(item) for item in value]
        if isinstance(value, dict):
            return {self.mask(key): self._mask_json(item) for key, item in value.items()}
        return self.mask(value) if isinstance(value, str) else value


class MaskedStream:
    """A filter that masks text arriving in pieces, by holding back what could be the start of a secret."""

    def __init__(self, redactor: Redactor, write: Callable[[str], None]) -> None:
        self._redactor = redactor
        self._write = write
        self.pending = ""

    def feed(self, piece: str) -> None:
        text, reach = self.pending + piece, self._redactor.reach
        safe = len(text)
        if reach:
            least, safe = len(text) - reach if len(text) > 2 * reach else 0, text.rfind("\n") + 1
            while safe > least and ends_in_a_wrapped_line(text[max(0, safe - 58) : safe]):
                safe = text.rfind("\n", 0, safe - 1) + 1
            safe = max(least, self._start_of_unfinished(text, safe, reach))
        spans = self._redactor.spans(text) if safe and reach else []
        safe = next((first for first, last in spans if first < safe < last), safe)
        self.pending = text[safe:]
        if safe:
            self._write(_mask_spans(text, spans, 0, safe))

    def close(self) -> None:
        self._write(self._redactor.mask(self.pending))

    def _start_of_unfinished(self, text: str, end: int, reach: int) -> int:
        """Return where a secret of several lines may have begun that is not over at `end`, or else `end`."""
        firsts = (each.first_line for each in self._redactor.spellings if each.first_line)
        found = (text.find(line, max(0, end - reach), end) for line in firsts)
        return min((text.rfind("\n", 0, at) + 1 for at in found if at >= 0), default=end)


def ends_in_a_wrapped_line(text: str) -> bool:
    return bool(re.search(rf"{_WRAPPED_LINE}\Z", text))


def without_tokens(line: str) -> str:
    """Mask anything in a log line that looks like an mcpsh token or a JWT."""
    return _TOKEN.sub(MASK, line)


class _Index:
    """Some spellings, arranged so that one pass over a text rules most of them out."""

    def __init__(self, spellings: list["_Spelling"]) -> None:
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


class _Spelling:
    """A secret, a part of one or an encoding of one, and the search for it."""

    def __init__(self, value: str, is_encoded: bool = False) -> None:
        self.value = value
        self.first_line = value.partition("\n")[0] if "\n" in value else ""
        self._is_encoded = is_encoded
        # A word after % or a backslash is left out, as it may be taken for an escape.
        words = map(_skeleton, re.findall(r"(?<![%\\A-Za-z0-9])[A-Za-z0-9]+", value[:_MAX_LENGTH]))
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


def _spellings_of(secret: str) -> list[_Spelling]:
    secret = secret.encode(errors="surrogateescape").decode(errors="replace").strip()
    if len(secret) > _MAX_LENGTH:
        return [_Spelling(secret)]
    values = [secret, *list(dict.fromkeys(_parts_of(secret)))[:_MAX_PARTS]]
    lines = [line for line in secret.splitlines() if len(line) >= _SHORTEST_LINE][:_MAX_PARTS]
    encoded = {each for value in values if len(value) >= _SHORTEST_ENCODED for each in _encodings_of(value.encode())}
    return [*map(_Spelling, {*values, *lines}), *(_Spelling(each, is_encoded=True) for each in encoded)]


def _parts_of(secret: str) -> Iterator[str]:
    """Yield what is secret in a URL, a connection string or JSON, both as it is written and as it is meant."""
    for part in (found[1] for pattern in _SECRET_PARTS for found in re.finditer(pattern, secret)):
        with suppress(ValueError):
            part = jsontext.parse(part).encode(errors="replace").decode() if part[0] == '"' else part
        lines = [line for line in part.splitlines() if len(line) >= _SHORTEST_LINE]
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


def _mask_spans(text: str, spans: list[Span], start: int, end: int) -> str:
    pieces, position = [], start
    for first, last in spans:
        if last > start and first < end:
            pieces += [text[position : max(position, first)], MASK]
            position = last
    return "".join([*pieces, text[position:end]])
