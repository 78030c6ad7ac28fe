"""Runs a command's coroutine, with signals handled and our errors unwrapped.

Where a command's log goes.

Loads scripts only to see what they define. Their shells are closed again.
"""

import gc
import logging
import signal
import sys
from collections.abc import Awaitable, Callable, Iterator
from contextlib import contextmanager
from typing import NamedTuple, TypeVar

import anyio

from mcpsh.base.log import Log, describe, writing_log
from mcpsh.base.redactor import Redactor
from mcpsh.calls.loaded import LoadedScript
from mcpsh.cli import terminal
from mcpsh.config.resolving import Config
from mcpsh.config.settings import Settings
from mcpsh.loading.loader import Loader, close_together, load_together
from mcpsh.script.registry import Registry

T = TypeVar("T")


class Signals:
    """The first TERM, INT or HUP cancels the command, unless it has taken charge of stopping."""

    def __init__(self) -> None:
        self.stop = anyio.Event()
        self.hurry = anyio.Event()  # a second signal
        self.is_handled = False


def run(main: Callable[[Signals], Awaitable[T]]) -> T:
    gc.freeze()
    gc.enable()
    try:
        return anyio.run(_supervise, main)
    except BaseExceptionGroup as group:
        error: BaseException = group
        while isinstance(error, BaseExceptionGroup) and len(error.exceptions) == 1:
            error = error.exceptions[0]
        raise error from None


async def _supervise(main: Callable[[Signals], Awaitable[T]]) -> T:
    signals = Signals()
    received = 0

    async def listen() -> None:
        nonlocal received
        async for received in receiver:  # noqa: B007
            (signals.hurry if signals.stop.is_set() else signals.stop).set()
            if not signals.is_handled:
                tasks.cancel_scope.cancel()

    # Before bash starts: it would inherit an ignored SIGINT, and could never undo that.
    with anyio.open_signal_receiver(signal.SIGTERM, signal.SIGINT, signal.SIGHUP) as receiver:
        async with anyio.create_task_group() as tasks:
            tasks.start_soon(listen)
            result = await main(signals)
            tasks.cancel_scope.cancel()
            return result
    sys.exit(128 + received)


class _FromLibraries(logging.Handler):
    def __init__(self, log: Log) -> None:
        super().__init__()
        self._log = log

    def emit(self, record: logging.LogRecord) -> None:
        error = record.exc_info and record.exc_info[1]
        self._log.write(record.levelno, record.getMessage(), detail=describe(error) if error else None)


@contextmanager
def logging_to(log: Log, settings: Settings, usual_level: str | None) -> Iterator[None]:
    """With no `usual_level`, only if a setting asks for a log."""
    level = settings.log_level or usual_level
    if not (level or settings.log_file):
        yield
        return
    logging.getLogger().addHandler(_FromLibraries(log))
    with writing_log(log, level, settings.log_file, settings.log_format):
        yield


class Inspected(NamedTuple):
    scripts: list[LoadedScript]
    registry: Registry


def inspect_scripts(config: Config) -> Inspected:
    warn_of(config)
    scripts = load_scripts(config, Redactor())
    return Inspected(scripts, Registry([script.spec for script in scripts], config.identity))


def warn_of(config: Config) -> None:
    for warning in config.warnings:
        terminal.remark(f"warning: {warning}", "yellow")


def show_sandbox(script: LoadedScript) -> None:
    """On stderr, so that what a command prints can still be parsed."""
    if script.sandbox:
        terminal.remark(f"{script.path.name}: sandbox: {script.sandbox}")


def load_scripts(config: Config, redactor: Redactor, despite_wrong_tags: bool = False) -> list[LoadedScript]:
    log = Log(redactor)

    def on_output(said: object) -> None:
        if isinstance(said, str):
            log.write(logging.INFO, "script", text=said)

    async def load_and_close(_: Signals) -> list[LoadedScript]:
        loaders = [Loader(script, config, redactor) for script in config.scripts]
        scripts = await load_together(
            [loader.load_despite_wrong_tags if despite_wrong_tags else loader.load for loader in loaders]
        )
        for script in scripts:
            script.shell.listen(on_output)
            log.write(logging.INFO, "loaded", script=str(script.path), tools=len(script.spec.tools))
        await close_together(scripts)
        return scripts

    with logging_to(log, config.settings, None):
        return run(load_and_close)
