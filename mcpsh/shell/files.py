"""Files in a shell's private folder, which the script can also reach and may have changed."""

import os
import shutil
import stat
from collections.abc import Callable
from contextlib import ExitStack, suppress
from typing import BinaryIO


def open_as(is_expected: Callable[[int], bool], path: str, flags: int) -> int:
    """Open a file whose mode passes `is_expected`. A sandboxed script may have put a link or a FIFO in its place."""
    descriptor = os.open(path, flags | os.O_NOFOLLOW | os.O_NONBLOCK)
    if not is_expected(os.fstat(descriptor).st_mode):
        os.close(descriptor)
        raise OSError(f"{path} was replaced")
    return descriptor


def make_fifo_to_write(path: str, resources: ExitStack, keep_name: bool = False) -> int:
    """Make a FIFO and return a descriptor for writing to it. `resources` closes it, and by default deletes it."""
    os.mkfifo(path, 0o600)
    if not keep_name:
        resources.callback(unlink, path)
    reader = open_as(stat.S_ISFIFO, path, os.O_RDONLY)  # a FIFO opens for writing only while it has a reader
    try:
        writer = open_as(stat.S_ISFIFO, path, os.O_WRONLY)
    finally:
        os.close(reader)
    resources.callback(os.close, writer)
    return writer


def take(path: str) -> BinaryIO:
    """Open a file for reading, and delete its name."""
    try:
        return open(open_as(stat.S_ISREG, path, os.O_RDONLY), "rb")
    except PermissionError:  # the script's umask
        _chmod(path, 0o600)
        return open(open_as(stat.S_ISREG, path, os.O_RDONLY), "rb")
    finally:
        unlink(path)


def take_text(path: str) -> str | None:
    """Read a file and delete it. Return None if there is no such file."""
    with suppress(FileNotFoundError), take(path) as file:
        return os.fsdecode(file.read())
    return None


def unlink(path: str) -> None:
    with suppress(OSError, ValueError):  # a script may name a file with a NUL
        os.unlink(path)


def remove_folder(folder: str) -> None:
    """Delete a folder with all that is in it, whatever modes a tool gave its contents."""
    try:
        os.rmdir(folder)
        return
    except OSError:
        shutil.rmtree(folder, ignore_errors=True)
    unlink(folder)  # a tool put a file or a link in its place
    if os.path.isdir(folder) and not os.path.islink(folder):  # a tool left folders that may not be written
        with suppress(OSError):
            _chmod(folder, 0o700)
            for _, children, _, parent in os.fwalk(folder):
                for child in children:
                    if not stat.S_ISLNK(os.lstat(child, dir_fd=parent).st_mode):
                        _chmod(child, 0o700, parent)
        shutil.rmtree(folder, ignore_errors=True)


def _chmod(path: str, mode: int, parent: int | None = None) -> None:
    """Change a mode without following a link, which could lead out of a sandbox on macOS."""
    os.chmod(path, mode, dir_fd=parent, follow_symlinks=os.chmod not in os.supports_follow_symlinks)
