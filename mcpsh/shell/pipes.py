"""Reading pipes and FIFOs on the event loop."""

import asyncio
import os
import selectors
import stat
from collections.abc import Callable
from contextlib import ExitStack

from mcpsh.shell.files import open_as, unlink

_CHUNK_BYTES = 65536
_MAX_LINE_LENGTH = 65536
_HAS_KQUEUE = selectors.DefaultSelector is getattr(selectors, "KqueueSelector", None)
_FULL_FIFO_BYTES = 4096  # fewer than this cannot have kept a writer waiting
_SHORTEST_POLL_SECONDS = 0.001
_MAX_POLL_SECONDS = 0.02


class PipeReader:
    """Hands what arrives on a non-blocking pipe or FIFO to a function."""

    def __init__(self, descriptor: int, on_end: Callable[[], None] = lambda: None) -> None:
        self._descriptor = descriptor
        self._on_end = on_end
        self._loop = asyncio.get_running_loop()
        self._deliver: Callable[[bytes], None] = _ignore
        self._is_watched = False
        self.is_reading = False  # whether it has been started, and some process still has the pipe open for writing
        self.bytes_read = 0

    def start(self, deliver: Callable[[bytes], None], watch: bool = True) -> None:
        """Begin to deliver. Until it is watched, only `drain` reads."""
        self._deliver, self.is_reading = deliver, True
        if watch:
            self.watch()

    def watch(self) -> None:
        """Have the event loop read whatever arrives."""
        if self.is_reading and not self._is_watched:
            self._loop.add_reader(self._descriptor, self._read)
            self._is_watched = True

    def stop(self) -> None:
        if self._is_watched:
            self._loop.remove_reader(self._descriptor)
        self._deliver, self.is_reading, self._is_watched = _ignore, False, False

    def discard(self) -> None:
        """Go on reading, but drop what arrives."""
        self._deliver = _ignore

    def drain(self) -> None:
        """Read what is there now. This also finds the end of a FIFO, which kqueue does not announce."""
        for _ in range(32):  # this is bounded, as a background process may write for ever
            if not (self.is_reading and self._read()):
                return

    def _read(self) -> bool:
        try:
            chunk = os.read(self._descriptor, _CHUNK_BYTES)
        except BlockingIOError:
            return False
        if chunk:
            self.bytes_read += len(chunk)
            self._deliver(chunk)
        else:
            self.stop()
            self._on_end()
        return bool(chunk)


def _ignore(chunk: bytes) -> None:
    pass


class _PolledReader(PipeReader):
    """A reader for macOS that also polls, less often the longer nothing has come.

    kqueue hears of a write to a FIFO only when that returns, and one of over 8,192 bytes returns only when we have
    read some of it.
    """

    def watch(self) -> None:
        if self._is_watched or not self.is_reading:
            return
        super().watch()
        self._heard_at = self._loop.time()
        self._was_full = False
        self._bytes_seen = self.bytes_read
        self._timer = self._loop.call_later(_SHORTEST_POLL_SECONDS, self._poll)

    def stop(self) -> None:
        if self._is_watched:
            self._timer.cancel()
        super().stop()

    def _poll(self) -> None:
        self._read()
        if not self.is_reading:
            return
        now = self._loop.time()
        if news := self.bytes_read - self._bytes_seen:
            self._heard_at, self._was_full, self._bytes_seen = now, news >= _FULL_FIFO_BYTES, self.bytes_read
        quiet = now - self._heard_at
        pause = min(max(quiet / 4, _SHORTEST_POLL_SECONDS), _MAX_POLL_SECONDS)
        if self._was_full and quiet < _SHORTEST_POLL_SECONDS:
            os.sched_yield()  # to the writer, which is about to fill it again
            pause = 0
        self._timer = self._loop.call_later(pause, self._poll)


def make_fifo_to_read(path: str, on_end: Callable[[], None], resources: ExitStack) -> PipeReader:
    """Make a FIFO and return its reader. `resources` closes and deletes it."""
    os.mkfifo(path, 0o600)
    try:
        descriptor = open_as(stat.S_ISFIFO, path, os.O_RDONLY)
        resources.callback(os.close, descriptor)
        reader = (_PolledReader if _HAS_KQUEUE else PipeReader)(descriptor, on_end)
        resources.callback(reader.stop)
    finally:
        resources.callback(unlink, path)  # this runs before the close, so that nobody opens it with no reader
    return reader


class LineSplitter:
    """Turns chunks into lines, breaking any line that would grow without bound."""

    def __init__(self, on_line: Callable[[bytes], None]) -> None:
        self._on_line = on_line
        self._rest = b""

    def feed(self, chunk: bytes) -> None:
        *lines, self._rest = (self._rest + chunk).split(b"\n")
        for line in lines:
            self._on_line(line)
        if len(self._rest) > _MAX_LINE_LENGTH:
            self.flush()

    def flush(self) -> None:
        rest, self._rest = self._rest, b""
        if rest:
            self._on_line(rest)
