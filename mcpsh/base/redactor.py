"""Masks secrets in all that leaves a server. `spellings` finds them."""

import re
from collections.abc import Callable, Iterator, MutableMapping
from typing import Any
from weakref import WeakValueDictionary

from mcpsh.base import jsontext
from mcpsh.base.spellings import MAX_LENGTH, MAX_PARTS, SHORTEST_LINE, Index, Span, Spelling, spellings_of
from mcpsh.base.text import quoted

MASK = "***"
_MAX_REMEMBERED = 256
_HEAD = "[A-Za-z0-9]{1,8}"
_WRAPPED_LINE = r"(?:[\w+/-]{56}|(?: [0-9a-fA-F]{2}){16})\r?\n"  # the next line may go on with an encoded secret

# The shape of a caller's token, which a model may paste into an argument. The server keeps none to compare with.
# In the line's JSON, a match must not start inside an escape such as \u000e. Looking behind only after "eyJ"
# is several times as fast: arguments may be megabytes long, and the event loop waits.
_TOKEN = re.compile(r"mcpsh_[\w-]{43}|eyJ(?:(?<![\w-]eyJ)|(?<=\\[nrt]eyJ))[\w-]++\.eyJ[\w-]++\.[\w-]*", re.ASCII)
# Credentials that nobody declared, as `curl -v` and tracing print them
_HEADERS = ("authorization", "cookie", "apikey", "api-key", "access-key", "auth-key", "-token", "-secret")
_AFTER_HEADER = "|".join(f"(?<={name}: )|(?<={name}[\"']: )" for name in _HEADERS)
_HEADER_VALUE = rf""": (?i:{_AFTER_HEADER})["']?+(?i:bearer |basic |token )?+((?:="[^"\n]*"|[^\r\n"'\]\\])+)"""
_URL_PASSWORD = r"://[^\s/:@]*:([^\s/@]+)@"
# Errors and YAML have that form too, as in "get-token: command not found" and "id-token: write".
_SURELY_A_HEADER = r"""(?i)(?:(?:[<>] |\[|(?:-H|--header)\W+)[\w-]+|["']: ["']|: \W?(?:bearer|basic|token) )\Z"""
_PLAIN_WORDS = r"(?:[A-Z]?[a-z]{1,11}|[A-Z]{1,5})(?:[\s:,;.)]*\Z|[:,]? [a-z]{1,12}\b(?![\w+/=.-]))|\$\{"


class Redactor:
    """A set of secrets to mask, in addition to those of its `parent`.

    A server has one, and each call has its own below that. One that is `for_stderr` also masks what looks like a
    credential, which in other output may be just data.
    """

    def __init__(self, parent: "Redactor | None" = None, for_stderr: bool = False) -> None:
        self._parents: tuple[Redactor, ...] = (parent, *parent._parents) if parent else ()
        self._for_stderr = for_stderr
        self._kept: dict[str, Index] = {}
        self._latest: dict[str, Index] = {}  # what was remembered, the oldest first
        self._remembered: MutableMapping[str, Index] = {} if parent else WeakValueDictionary()  # while anyone holds it
        self._index: Index | None = None  # replaced and never changed, as threads may be reading it

    @property
    def reach(self) -> int:
        """How many bytes to keep beyond a cut, so that a secret split by the cut is still found. 0 with no secrets."""
        reach = 8192 * self._for_stderr
        for each in (self, *self._parents):
            reach = max(reach, each._index.reach) if each._index else reach
        return reach

    @property
    def spellings(self) -> list[Spelling]:
        return [spelling for each in (self, *self._parents) if each._index for spelling in each._index.spellings]

    def add(self, *secrets: str) -> None:
        """Mask these for as long as this redactor lasts, so also after a reload."""
        if new := {each: Index(spellings_of(each)) for each in secrets if each.strip() and each not in self._kept}:
            self._kept |= new
            self._reindex()

    def add_json(self, value: Any) -> None:
        """Add a value and the strings in it, each also as an error message would shorten it."""
        values = [value]
        for each in values:  # which grows as it goes
            if isinstance(each, dict | list) and len(values) < MAX_PARTS:
                values += list(each.values() if isinstance(each, dict) else each)[:MAX_PARTS]
        values = [each for each in values if each not in (None, [], {}) and not isinstance(each, bool)]
        self.add(*(each if isinstance(each, str) else jsontext.compact_digits(each) for each in values))
        self.add(*(cut.lstrip('"') for cut in map(quoted, values) if cut.endswith("…")))

    def remember(self, secret: str) -> None:
        """Mask a value that was obtained while serving. Other calls mask the latest of these, if they are not short."""
        if not SHORTEST_LINE <= len(secret.strip()) <= MAX_LENGTH:
            self.add(secret)
            return
        root = self._parents[-1] if self._parents else self
        known = root._latest.pop(secret, None) or root._remembered.get(secret)
        root._remembered[secret] = self._latest[secret] = root._latest[secret] = known or Index(spellings_of(secret))
        if len(root._latest) > _MAX_REMEMBERED:
            del root._latest[next(iter(root._latest))]
        if not known:
            root._reindex()

    def _reindex(self) -> None:
        groups = (*self._kept.values(), *self._remembered.values())
        self._index = Index([each for group in groups for each in group.spellings])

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
            found += _credentials_in(text)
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
            while safe > least and re.search(rf"{_WRAPPED_LINE}\Z", text[max(0, safe - 58) : safe]):
                safe = text.rfind("\n", 0, safe - 1) + 1
            safe = max(least, self._start_of_unfinished(text, safe, reach))
        spans = self._redactor.spans(text) if safe and reach else []
        safe = next((first for first, last in spans if first < safe < last), safe)
        self.pending = text[safe:]
        if safe:
            self._write(_mask_spans(text, spans, 0, safe))

    def close(self) -> None:
        rest, self.pending = self.pending, ""
        self._write(self._redactor.mask(rest))

    def _start_of_unfinished(self, text: str, end: int, reach: int) -> int:
        """Return where a secret of several lines may have begun that is not over at `end`, or else `end`."""
        firsts = (each.first_line for each in self._redactor.spellings if each.first_line)
        found = (text.find(line, max(0, end - reach), end) for line in firsts)
        return min((text.rfind("\n", 0, at) + 1 for at in found if at >= 0), default=end)


def without_tokens(line: str) -> str:
    """Mask anything in a log line that looks like an mcpsh token or a JWT."""
    return _TOKEN.sub(MASK, line)


def _credentials_in(text: str) -> Iterator[Span]:
    yield from (found.span(1) for found in re.finditer(_URL_PASSWORD, text))
    for found in re.finditer(_HEADER_VALUE, text):
        leads = (text[max(0, end - 64) : end] for end in (found.start(), found.start(1)))
        if not re.match(_PLAIN_WORDS, found[1]) or any(re.search(_SURELY_A_HEADER, lead) for lead in leads):
            yield found.span(1)


def _mask_spans(text: str, spans: list[Span], start: int, end: int) -> str:
    pieces, position = [], start
    for first, last in spans:
        if last > start and first < end:
            pieces += [text[position : max(position, first)], MASK]
            position = last
    return "".join([*pieces, text[position:end]])
