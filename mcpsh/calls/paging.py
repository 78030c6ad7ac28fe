"""Paging: a model gets the two ends of a long text, and all of it is spooled on disk for `mcpsh_read`."""

import asyncio
import os
import tempfile
from collections.abc import Callable
from contextlib import suppress
from typing import IO, NamedTuple, Protocol

from mcpsh.base import jsontext
from mcpsh.base.jsontext import Json

MAX_BYTES_PER_OUTPUT = 64 * 2**20
MAX_TOTAL_BYTES = 512 * 2**20
_MAX_OUTPUTS = 10_000
READER = "mcpsh_read"
# Some clients keep only about 4,000 characters of each end, so the marker stays that near to one. An eighth of the
# budget is left for the marker, and for what a failure adds.
_LONG_END, _SHORT_END = 0.77, 0.1


class Expired(Exception):
    """There is no such output, or it is no longer kept."""


class Readable(Protocol):
    """An output, in the spool or in the store of jobs."""

    @property
    def id(self) -> str: ...
    @property
    def size(self) -> int: ...
    @property
    def is_whole(self) -> bool: ...
    def read(self, offset: int, size: int) -> bytes:
        """Return up to `size` bytes. Raises Expired."""


class Spool:
    """One file that holds all the long outputs of a server, as a ring, so the oldest is the first to go.

    The file has no name: tools cannot open it, and however the server ends, nothing is left. A position counts all
    bytes ever written, and the file holds the last `capacity` of them.
    """

    def __init__(self, capacity: int = MAX_TOTAL_BYTES, max_per_output: int = MAX_BYTES_PER_OUTPUT) -> None:
        self.max_per_output = max_per_output
        self.readers = asyncio.Semaphore(2)  # so that searches leave the processor to calls
        self._capacity = capacity
        self._file: IO[bytes] | None = None
        self._first = self._end = 0  # of what is held
        self._outputs: dict[str, SpooledOutput] = {}  # oldest first

    def begin(self, owner: str) -> "SpooledOutput":
        while self._outputs:
            oldest = next(iter(self._outputs.values()))
            if not oldest.is_lost and len(self._outputs) < _MAX_OUTPUTS:
                break
            del self._outputs[oldest.id]
        output = SpooledOutput(self, owner)
        self._outputs[output.id] = output
        return output

    def find(self, id: str, owner: str) -> "SpooledOutput":
        """Return an output, or raise Expired. Another caller's is as unknown as one that has expired."""
        output = self._outputs.get(id)
        if not output or output.owner != owner or output.is_lost:
            raise Expired
        return output

    def holds(self, position: int) -> bool:
        return position >= self._first

    def write(self, data: bytes) -> int:
        """Append `data` and return its position. On OSError all is dropped, as calls need the disk more."""
        position, rest = self._end, memoryview(data)
        self._first = max(self._first, position + len(data) - self._capacity)  # first, as a thread may be reading
        try:
            self._file = self._file or tempfile.TemporaryFile(prefix="mcpsh-")  # noqa: SIM115
            while rest:
                offset = self._end % self._capacity
                written = os.pwrite(self._file.fileno(), rest[: self._capacity - offset], offset)
                self._end, rest = self._end + written, rest[written:]
        except OSError:
            self._first = self._end = (self._end // self._capacity + 1) * self._capacity
            with suppress(OSError):
                if self._file:
                    self._file.truncate(0)
            raise
        return position

    def read(self, position: int, size: int) -> bytes:
        assert self._file
        offset = position % self._capacity
        before_the_wrap = min(size, self._capacity - offset)
        descriptor = self._file.fileno()
        data = os.pread(descriptor, before_the_wrap, offset) + os.pread(descriptor, size - before_the_wrap, 0)
        if not self.holds(position):
            raise Expired
        return data

    def close(self) -> None:
        if self._file:
            self._file.close()


class SpooledOutput:
    """One text in the spool."""

    def __init__(self, spool: Spool, owner: str) -> None:
        self.id = f"out-{os.urandom(8).hex()}"
        self.owner = owner
        self.size = 0
        self.is_whole = True  # otherwise only its start was kept
        self.fault: str | None = None  # why it could not be written
        self._spool = spool
        self._extents: list[tuple[int, int]] = []  # a position and a size each, as calls write in turns

    @property
    def is_lost(self) -> bool:
        return bool(self.fault or (self._extents and not self._spool.holds(self._extents[0][0])))

    def append(self, data: bytes) -> None:
        """Add whole UTF-8 characters."""
        if self.is_lost or not self.is_whole:
            return
        if len(data) > (room := self._spool.max_per_output - self.size):
            data, self.is_whole = data[: character_start(data, room)], False
        try:
            position = self._spool.write(data)
        except OSError as error:
            self.fault = error.strerror or str(error)
            return
        self.size += len(data)
        if self._extents and sum(self._extents[-1]) == position:
            self._extents[-1] = self._extents[-1][0], self._extents[-1][1] + len(data)
        else:
            self._extents.append((position, len(data)))

    def read(self, offset: int, size: int) -> bytes:
        """Return up to `size` bytes. Raises Expired."""
        pieces = []
        for position, length in self._extents:
            if offset < length and size:
                pieces.append(self._spool.read(position + offset, min(size, length - offset)))
                size -= len(pieces[-1])
            offset = max(0, offset - length)
        return b"".join(pieces)


def character_start(data: bytes | bytearray, index: int) -> int:
    """Return the start of the UTF-8 character that has a byte at `index`."""
    while 0 < index < len(data) and data[index] & 0xC0 == 0x80:
        index -= 1
    return index


class Budget(NamedTuple):
    """How much text a model gets at once. Clients count both bytes and lines."""

    size: int = 32_000  # in bytes
    lines: int = 1_900  # opencode cuts at 2,000

    @classmethod
    def of(cls, stated_limit: int | None) -> "Budget":
        """Return the budget for a `max-output`. Whoever states one above the default knows their client."""
        usual = cls()
        if not stated_limit:
            return usual
        return cls(stated_limit, stated_limit if stated_limit > usual.size else usual.lines)

    def holds(self, data: bytes | bytearray) -> bool:
        return len(data) <= self.size and data.count(b"\n") <= self.lines

    def share(self, fraction: float) -> "Budget":
        return Budget(max(4, int(self.size * fraction)), max(1, int(self.lines * fraction)))  # a character at least


def head_of(data: bytes | bytearray, budget: Budget) -> bytes:
    """Return as many whole lines as fit, or else as much of the first one."""
    if budget.holds(data):
        return bytes(data)
    head = bytes(data[: character_start(data, budget.size)])
    *lines, rest = head.split(b"\n", budget.lines)
    return head[: len(head) - len(rest)] if lines else head


def tail_of(data: bytes | bytearray, budget: Budget) -> bytes:
    """Return as many whole lines as fit, or else as much of the last one. `data` must not fit."""
    start = max(0, len(data) - budget.size)
    while start < len(data) and character_start(data, start) != start:
        start += 1
    tail = bytes(data[start:])
    rest, *lines = tail.rsplit(b"\n", budget.lines + 1)
    return tail[len(rest) + 1 :] if any(lines) else tail


def next_call(id: str, offset: int, pattern: str | None = None) -> str:
    return f"call {READER} with {jsontext.compact(jsontext.present(id=id, offset=offset, pattern=pattern))}"


class Transcript:
    """A text for a model: whole if it fits, and otherwise its two ends, with all of it spooled."""

    def __init__(
        self, budget: Budget, begin_output: Callable[[], SpooledOutput], whole_up_to: Budget | None = None
    ) -> None:
        self._budget = budget
        self._whole_up_to = whole_up_to or budget
        self._begin_output = begin_output
        self._output: SpooledOutput | None = None
        self._head = b""
        self._data = bytearray()  # once it is spooled, only the end
        self._total = 0

    @property
    def is_cut(self) -> bool:
        return self._output is not None

    @property
    def paged(self) -> Json | None:
        """The `id` and `bytes` of the spooled text, for the result."""
        output = self._output
        return {"id": output.id, "bytes": output.size} if output and not output.is_lost else None

    def feed(self, piece: str) -> None:
        data = piece.encode(errors="replace")
        self._total += len(data)
        self._data += data
        if self._output:
            self._output.append(data)
            del self._data[: -self._budget.size - 4]
        elif not self._whole_up_to.holds(self._data):
            self._output, self._head = self._begin_output(), bytes(self._data[: self._budget.size + 4])
            self._output.append(bytes(self._data))

    def text(self, end_matters: bool) -> str:
        """Return the text to show, less its trailing newlines. If it is cut, the end that matters is the longer."""
        if not self._output:
            return self._data.decode().rstrip("\n")
        head = head_of(self._head, self._budget.share(_SHORT_END if end_matters else _LONG_END))
        tail = tail_of(self._data, self._budget.share(_LONG_END if end_matters else _SHORT_END))
        tail = tail if len(head) + len(tail) < self._total else b""  # under a limit of a few bytes
        left_out = f"{self._total - len(head) - len(tail)} of {self._total} bytes are not shown here"
        marker = f"[… {left_out}. {_how_to_go_on(self._output, len(head))} …]"
        return "\n".join([head.decode().removesuffix("\n"), marker, tail.decode()]).rstrip("\n")


def _how_to_go_on(output: SpooledOutput, offset: int) -> str:
    if output.is_lost:
        why = f"the server could not write to its disk ({output.fault})" if output.fault else "others took the room"
        return f"They were not kept, because {why}. To see them, ask the tool for less."
    start_only = "" if output.is_whole else f" Only the first {output.size} bytes were kept."
    return (
        f'To read on, {next_call(output.id, offset)}. To find lines, add "pattern", a regular expression.{start_only}'
    )
