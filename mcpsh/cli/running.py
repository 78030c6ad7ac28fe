"""Runs a command's coroutine, with its signals handled and its log attached."""

import asyncio
import gc
import logging
import signal
import socket
import sys
from collections.abc import Callable, Coroutine, Iterator
from contextlib import contextmanager, suppress
from typing import TYPE_CHECKING, Any, TypeVar

from mcpsh.base.log import Log, describe, writing_log
from mcpsh.cli import front
from mcpsh.config.settings import Settings

if TYPE_CHECKING:
    from mcpsh.server.server import McpServer

T = TypeVar("T")


class Signals:
    """The signals TERM, INT and HUP. The first one cancels the command, unless that has set `is_handled`."""

    def __init__(self) -> None:
        self.stop = asyncio.Event()
        self.hurry = asyncio.Event()  # set by a second signal
        self.is_handled = False
        self.status = 0  # the command's exit status, if it is cancelled or leaves jobs behind
        self.on_direct_signal: Callable[[], None] = lambda: None  # for one that did not come through the front


def run(main: Callable[[Signals], Coroutine[Any, Any, T]]) -> T:
    """Run `main` on a new event loop. If a signal cancels it, exit with that signal's status."""
    gc.freeze()
    gc.enable()
    try:
        return asyncio.run(_supervise(main))
    except BaseExceptionGroup as group:
        error: BaseException = group
        while isinstance(error, BaseExceptionGroup) and len(error.exceptions) == 1:
            error = error.exceptions[0]
        raise error from None


async def _supervise(main: Callable[[Signals], Coroutine[Any, Any, T]]) -> T:
    signals, loop = Signals(), asyncio.get_running_loop()
    seen_from: set[str] = set()  # what signals all our processes reaches us twice, and that is no second signal

    def on_signal(number: int, source: str) -> None:
        (signals.hurry if source in seen_from else signals.stop).set()
        seen_from.add(source)
        if source == "direct":
            signals.on_direct_signal()
        if not signals.is_handled:
            signals.status = 128 + number
            task.cancel()

    def on_front(line: socket.socket) -> None:
        numbers = b""
        with suppress(ConnectionError):
            numbers = line.recv(16)
        if not numbers:
            loop.remove_reader(line)
        for number in numbers or [signal.SIGHUP] * 2 * (not front.is_released):  # it was killed, so calls end now
            on_signal(number, "front")

    # This comes before bash starts, which would inherit an ignored signal and could never undo that.
    for number in front.SIGNALS:
        loop.add_signal_handler(number, on_signal, number, "direct")
    if front.line:
        loop.add_reader(front.line, on_front, front.line)
    task = asyncio.create_task(main(signals))
    await asyncio.wait([task])
    if task.cancelled():
        sys.exit(signals.status)
    return task.result()


def outlive_front(server: "McpServer", signals: Signals) -> None:
    """Have a server let its front go when only jobs are left, and end those on a signal that is meant for it."""
    server.on_lingering = lambda: front.release(signals.status, server.settings.audit_log, server.settings.log_file)
    signals.on_direct_signal = server.end_jobs


@contextmanager
def logging_to(log: Log, settings: Settings, default_level: str | None) -> Iterator[None]:
    """Write the log, and that of libraries, where the settings say. With no `default_level`, they must ask for it."""
    level = settings.log_level or default_level
    if not (level or settings.log_file):
        yield
        return
    logging.getLogger().addHandler(_LibraryLogHandler(log))
    with writing_log(log, level, settings.log_file, settings.log_format):
        yield


class _LibraryLogHandler(logging.Handler):
    def __init__(self, log: Log) -> None:
        super().__init__()
        self._log = log

    def emit(self, record: logging.LogRecord) -> None:
        error = record.exc_info and record.exc_info[1]
        self._log.write(record.levelno, record.getMessage(), detail=describe(error) if error else None)
