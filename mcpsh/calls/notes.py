"""What the helpers of one run have said so far, and one use of a helper as its handler gets it."""

import re
from collections.abc import Callable, Collection, Iterable
from pathlib import Path
from typing import NamedTuple

from mcpsh.base import jsontext, text
from mcpsh.base.errors import Diagnostic, Location, ParseError
from mcpsh.base.jsontext import MAX_MESSAGE_BYTES, Json
from mcpsh.base.redactor import Redactor
from mcpsh.calls.running import Invocation, RunEvents
from mcpsh.schema.fields import put_field

FieldPath = tuple[str, ...]


class WrongWords(Exception):
    """A helper's words are wrong in a way that its usage line explains."""


class WrongOutput(Exception):
    """What was passed for a field does not fit it."""


class TooManyRows(Exception):
    """They cannot fit the output limit, so they are not worth reading."""


class Use(NamedTuple):
    words: list[str]  # readable and masked
    raw: list[bytes]
    attachment: bytes
    where: Location

    @property
    def size(self) -> int:
        return len(self.attachment) + sum(map(len, self.raw)) + 100


class Notes:
    def __init__(
        self, invocation: Invocation | None, events: RunEvents, redactor: Redactor, locate: Callable[[str], Path]
    ) -> None:
        """With no invocation, these are the notes of code that runs outside any call."""
        self._invocation = invocation
        self.events = events
        self.redactor = redactor
        self.locate = locate
        self.misuse: Diagnostic | None = None
        self.failure: Json | None = None
        self.questions: list[list[str]] = []
        self.items: list[Json] = []
        self.fields: Json = {}
        self.output_fault: str | None = None
        self.has_too_many_rows = False
        self._field_sizes: dict[FieldPath, int] = {}
        self._unread_rows: dict[FieldPath, list[Callable[[], Iterable[object]]]] = {}
        self._kept_bytes = 0

    @property
    def is_in_a_call(self) -> bool:
        return self._invocation is not None

    @property
    def invocation(self) -> Invocation:
        assert self._invocation
        return self._invocation

    def add_item(self, role: str, block: Json, size: int, uri: str | None = None) -> None:
        self._keep(size)
        self.items.append({"role": role, "content": block, "uri": uri})

    def set_field(self, path: FieldPath, value: object, size: int) -> None:
        self._keep(size - self._field_sizes.get(path, 0))  # a value that is replaced no longer counts
        self._field_sizes[path] = size
        self._unread_rows.pop(path, None)
        put_field(self.fields, path, value)

    def drop_field(self, path: FieldPath) -> None:
        self._kept_bytes -= self._field_sizes.pop(path, 0)
        owner: object = self.fields
        for step in path[:-1]:
            owner = owner.get(step) if isinstance(owner, dict) else None
        if isinstance(owner, dict):
            owner.pop(path[-1], None)

    def add_rows(self, path: FieldPath, read: Callable[[], Iterable[object]], size: int) -> None:
        """Reading takes too long for the event loop, so it waits for `finish`."""
        if self._kept_bytes + size > MAX_MESSAGE_BYTES:
            self.has_too_many_rows = True
            return
        self._keep(size)
        self._unread_rows.setdefault(path, []).append(read)

    @property
    def has_slow_work(self) -> bool:
        return bool(self._unread_rows) and not self.has_too_many_rows

    def finish(self) -> None:
        room = self.invocation.max_output
        try:
            for path, batches in self._unread_rows.items():
                rows: list[object] = []
                put_field(self.fields, path, rows)
                for row in (row for read in batches for row in read()):
                    room -= len(jsontext.compact(row)) + 1
                    if room < 0:
                        raise TooManyRows
                    rows.append(row)
        except WrongOutput as wrong:
            self.output_fault = str(wrong)
        except TooManyRows:
            self.has_too_many_rows = True

    def _keep(self, size: int) -> None:
        if self._kept_bytes + size > MAX_MESSAGE_BYTES:
            fix = "Return less, or a link with mcp_link."
            raise ParseError(f"the result is over {MAX_MESSAGE_BYTES // 2**20} MiB", fix)
        self._kept_bytes += size


def flags_in(words: list[str], known: Collection[str]) -> list[tuple[str, str]]:
    """Each flag and its value. One whose value is empty, as from an unset variable, counts as not given."""
    flags = []
    remaining = iter(words)
    for word in remaining:
        flag, sign, attached = word.partition("=")
        if flag not in known:
            raise WrongWords(f"{text.quoted(word)} is not one of its flags, which come last")
        value = attached if sign else next(remaining, None)
        if value is None:
            raise WrongWords(f"{flag} needs a value")
        if value.strip():
            flags.append((flag, value))
    return flags


def number_in(word: str) -> float | None:
    """As shell tools print them: `wc` pads its counts, and `bc` drops the zero before the point."""
    if not re.fullmatch(r"\s*-?(\d{1,18}|\d{0,18}\.\d+)\s*", word, re.ASCII):
        return None
    return float(word) if "." in word else int(word)
