"""Runs a command's coroutine, with its signals handled and its log attached."""

import asyncio
import gc
import logging
import signal
import sys
from collections.abc import Callable, Coroutine, Iterator
from contextlib import contextmanager
from typing import Any, TypeVar

from mcpsh.base.log import Log, describe, writing_log
from mcpsh.config.settings import Settings

T = TypeVar("T")


class Signals:
    """The signals TERM, INT and HUP. The first one cancels the command, unless that has set `is_handled`."""

    def __init__(self) -> None:
        self.stop = asyncio.Event()
        self.hurry = asyncio.Event()  # set by a second signal
        self.is_handled = False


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
    signals, received = Signals(), list[int]()

    def on_signal(number: int) -> None:
        received.append(number)
        (signals.hurry if signals.stop.is_set() else signals.stop).set()
        if not signals.is_handled:
            task.cancel()

    # This comes before bash starts, which would inherit an ignored signal and could never undo that.
    for number in (signal.SIGTERM, signal.SIGINT, signal.SIGHUP):
        asyncio.get_running_loop().add_signal_handler(number, on_signal, number)
    task = asyncio.create_task(main(signals))
    await asyncio.wait([task])
    if task.cancelled():
        sys.exit(128 + received[-1])
    return task.result()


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
