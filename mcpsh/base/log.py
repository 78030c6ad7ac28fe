"""One server's log: records with no secrets, and the writer that takes them to a file or to stderr."""

import logging
import os
import re
import select
import threading
import time
import traceback
from collections import deque
from collections.abc import Callable, Iterator
from contextlib import closing, contextmanager, suppress
from functools import lru_cache
from pathlib import Path
from typing import Any, NamedTuple

from mcpsh.base import jsontext, text
from mcpsh.base.errors import Diagnostic, McpshError
from mcpsh.base.jsontext import Json
from mcpsh.base.redactor import Redactor, without_tokens

LEVELS = {"debug": logging.DEBUG, "info": logging.INFO, "warning": logging.WARNING, "error": logging.ERROR}
_PLAIN_VALUE = re.compile(r"[\w./:@+-]+", re.ASCII)
_MAX_BACKLOG_BYTES = 16 * 2**20
_BATCH_SECONDS = 0.05  # waking the thread for every record would cost each call a thread switch
_CLOSING_SECONDS = 0.5  # how long a blocked log may delay the end
_STDERR = 2


class Record(NamedTuple):
    """One entry of the log, already masked."""

    time: float
    level: int
    message: str
    fields: Json

    def words(self) -> str:
        """Return the message and the fields, on one line."""
        line = self.message
        for name, value in self.fields.items():
            is_plain = isinstance(value, (int, float)) or (isinstance(value, str) and _PLAIN_VALUE.fullmatch(value))
            line += f" {name}={value if is_plain else jsontext.compact(value)}"
        return text.one_line(line)

    def line(self, as_json: bool) -> str:
        stamp, level = timestamp(self.time), logging.getLevelName(self.level)
        if as_json:
            return jsontext.compact_ascii({"time": stamp, "level": level, "message": self.message, **self.fields})
        return f"{stamp} {level} {self.words()}"


class Log:
    """Masks each record, and hands it to whoever keeps or shows it."""

    def __init__(self, redactor: Redactor) -> None:
        self._redactor = redactor
        self._for_text = Redactor(redactor, for_stderr=True)  # the field `text` is what a script has printed
        self._sinks: list[tuple[int, Callable[[Record], None]]] = []

    def send_to(self, sink: Callable[[Record], None], least_level: int) -> None:
        self._sinks.append((least_level, sink))

    def write(self, level: int, message: str, debug: Json | None = None, /, **fields: Any) -> None:
        """Log `message` with the `fields` that are not None. The `debug` fields show only at that level."""
        for least_level, sink in self._sinks:
            if level >= least_level:
                shown = fields | debug if debug and least_level <= logging.DEBUG else fields
                shown = {name: value for name, value in shown.items() if value is not None}
                if self._redactor.reach:  # it has secrets
                    shown = {name: self._redactor.mask_json(value) for name, value in shown.items()}
                if "text" in shown:
                    shown["text"] = self._for_text.mask(shown["text"])
                sink(Record(time.time(), level, self._redactor.mask(message), shown))

    def warn_of(self, diagnostic: Diagnostic) -> None:
        self.write(logging.WARNING, diagnostic.sentence)


def timestamp(seconds: float) -> str:
    return f"{_whole_seconds(int(seconds))}.{int(seconds % 1 * 1000):03}Z"


@lru_cache(1)
def _whole_seconds(seconds: int) -> str:
    return time.strftime("%Y-%m-%dT%H:%M:%S", time.gmtime(seconds))


def describe(error: BaseException) -> str:
    """Return an exception as text for the log: ours by their message, and others with their traceback."""
    try:
        return str(error) if isinstance(error, McpshError) else "".join(traceback.format_exception(error))
    except OSError:  # it imports modules as it goes, and descriptors have run out
        return repr(error)


@contextmanager
def writing_log(log: Log, level: str | None, file: Path | None, style: str) -> Iterator[None]:
    """Write the log's records to `file`, or to stderr, for as long as the block lasts."""
    with closing(_LogWriter(file, as_json=style == "json")) as writer:
        log.send_to(writer.write, LEVELS[level or "info"])
        yield


class _LogWriter:
    """Writes records from a thread, so that a stalled reader stalls nothing else. It counts any that it has to drop."""

    def __init__(self, file: Path | None, as_json: bool) -> None:
        self._as_json = as_json
        self._lines: deque[bytes] = deque()
        self._queued_bytes = 0  # each counter has one writing thread, so neither needs a lock
        self._written_bytes = 0
        self._dropped = 0
        self._work = threading.Event()
        self._is_closing = False
        self._file = AppendedFile(file) if file else None
        try:
            self._descriptor = self._file.descriptor() if self._file else _STDERR
        except OSError as error:
            self._file, self._descriptor = None, _STDERR
            self._warn("cannot open the log file; logging here", file=str(file), cause=error.strerror)
        self._thread = threading.Thread(target=self._write_until_closed, name="log", daemon=True)
        self._thread.start()

    def write(self, record: Record) -> None:
        if self._queued_bytes - self._written_bytes > _MAX_BACKLOG_BYTES:
            self._dropped += 1
            return
        if self._dropped:
            dropped, self._dropped = self._dropped, 0
            self._warn("the log was not being read; records were dropped", records=dropped)
        line = without_tokens(record.line(self._as_json)).encode() + b"\n"
        self._queued_bytes += len(line)
        self._lines.append(line)
        if not self._work.is_set():
            self._work.set()

    def close(self) -> None:
        self._is_closing = True
        self._work.set()
        self._thread.join(_CLOSING_SECONDS)

    def _warn(self, message: str, **fields: object) -> None:
        self.write(Record(time.time(), logging.WARNING, message, fields))

    def _write_until_closed(self) -> None:
        while self._lines or not self._is_closing:
            self._work.wait()
            self._work.clear()
            batch = b"".join(self._lines.popleft() for _ in range(len(self._lines)))
            self._write(memoryview(batch))
            self._written_bytes += len(batch)
            if not self._is_closing:
                time.sleep(_BATCH_SECONDS)
        if self._file:
            self._file.close()

    def _write(self, data: memoryview) -> None:
        with suppress(OSError):  # after a rotation, the old file is better than none
            self._descriptor = self._file.descriptor() if self._file and data else self._descriptor
        while data:
            try:
                data = data[os.write(self._descriptor, data) :]
            except BlockingIOError:
                waiter = select.poll()
                waiter.register(self._descriptor, select.POLLOUT)
                waiter.poll()
            except OSError:
                return  # a full disk or a closed pipe: there is nowhere left to complain


class AppendedFile:
    """A file that lines are added to, and that follows a rotation."""

    def __init__(self, path: Path) -> None:
        self.path = path.absolute()
        self._opened: tuple[int, os.stat_result] | None = None

    def descriptor(self) -> int:
        """Return a descriptor for the file that now has the name. It never blocks. Raises OSError."""
        with suppress(FileNotFoundError):
            if self._opened and os.path.samestat(self._opened[1], os.stat(self.path)):
                return self._opened[0]
        descriptor = os.open(self.path, os.O_WRONLY | os.O_APPEND | os.O_CREAT | os.O_NONBLOCK, 0o600)
        self.close()
        self._opened = descriptor, os.fstat(descriptor)
        return descriptor

    def close(self) -> None:
        if self._opened:
            os.close(self._opened[0])
        self._opened = None
