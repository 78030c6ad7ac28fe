"""Writes the user's files so that nothing of theirs is lost."""

import itertools
import os
import signal
import sys
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager, suppress
from functools import partial
from pathlib import Path
from typing import BinaryIO

from mcpsh.base.errors import McpshError


def create_script(path: Path, content: str) -> None:
    """Create an executable file and its folders. It never overwrites, and leaves nothing behind if it fails."""
    with _cleanup_stack() as undo:
        _create_script(path, content, undo)
        undo.pop_all()


@contextmanager
def temporary_script(path: Path, content: str) -> Iterator[Path]:
    """Create a hidden script beside where `path` would be. Remove it afterwards, with any folder made for it."""
    if os.path.lexists(path):
        raise _exists_error(path)
    trial = path.with_name(f".mcpsh-trial-{os.getpid()}.sh")
    with _cleanup_stack() as undo:
        _create_script(trial, content, undo)
        yield trial


def replace_with_backup(path: Path, content: bytes, is_private: bool) -> Path | None:
    """Replace the file, and return the path of its backup if it existed. That may hold secrets, so it is private."""
    backup = None
    path.parent.mkdir(parents=True, exist_ok=True)
    if path.exists():
        names = (
            path.with_name(f"{path.name}.bak{f'.{number}' if number > 1 else ''}") for number in itertools.count(1)
        )
        backup = next(name for name in names if not os.path.lexists(name))
        old = path.read_bytes()
        with _open_new(backup, 0o600) as file:
            file.write(old)
        if is_private:
            path.chmod(path.stat().st_mode & 0o700)
    write_atomically(path, content)
    return backup


def write_atomically(path: Path, content: bytes, mode: int = 0o600) -> None:
    """Replace the file, keeping its mode and owner. A new file is private by default, as it may hold secrets."""
    temporary = path.with_name(f".mcpsh-{os.urandom(8).hex()}")
    with _cleanup_stack() as undo, _open_new(temporary, 0o600 if path.exists() else mode) as file:
        undo.callback(temporary.unlink, missing_ok=True)
        file.write(content)
        file.flush()
        with suppress(FileNotFoundError, PermissionError):
            old = path.stat()
            os.fchmod(file.fileno(), old.st_mode & 0o777)
            os.fchown(file.fileno(), old.st_uid, old.st_gid)
        os.fsync(file.fileno())
        os.replace(temporary, path)


@contextmanager
def reporting_errors(path: Path) -> Iterator[None]:
    """Turn a failure to write `path` into a McpshError."""
    try:
        yield
    except FileExistsError as error:
        raise _exists_error(error.filename) from None
    except OSError as error:
        raise McpshError(f"cannot write {path}: {error.strerror}", "Choose a folder that you may write to.") from None


@contextmanager
def _cleanup_stack() -> Iterator[ExitStack]:
    """Yield an ExitStack whose callbacks run even if a signal ends the command."""
    with ExitStack() as handlers, ExitStack() as undo:
        for number in (signal.SIGTERM, signal.SIGHUP):
            handlers.callback(signal.signal, number, signal.signal(number, lambda got, _: sys.exit(128 + got)))
        yield undo


def _create_script(path: Path, content: str, undo: ExitStack) -> None:
    with reporting_errors(path):
        for folder in reversed(path.parents):
            if not folder.is_dir():
                folder.mkdir()
                undo.callback(_remove_if_empty, folder)
        with _open_new(path, 0o777) as file:
            undo.callback(path.unlink, missing_ok=True)
            file.write(content.encode())


def _exists_error(path: Path) -> McpshError:
    return McpshError(f"{path} already exists", "Choose another name, or move it away.")


def _remove_if_empty(folder: Path) -> None:
    with suppress(OSError):
        folder.rmdir()


def _open_new(path: Path, mode: int) -> BinaryIO:
    return open(path, "xb", opener=partial(os.open, mode=mode))
