"""Detaches a server from whoever started it, so that its jobs outlive them.

The process that was started stays behind as the *front*. It passes signals on, and exits with the server's status.
The server goes on in a session of its own, with the same streams, so no message passes through the front.
"""

import os
import signal
import socket
import sys
import threading
from collections.abc import Callable, Iterable
from contextlib import suppress
from pathlib import Path
from typing import NoReturn

SIGNALS = (signal.SIGTERM, signal.SIGINT, signal.SIGHUP)

line: socket.socket | None = None  # to the front, in a detached server. Each byte from there is a signal's number
is_released = False
_keyboard: socket.socket | None = None  # to the front, which answers each byte with a line from the terminal
_inherited: dict[int, os.stat_result] = {}


def detach(own: int | None = None) -> None:
    """Return in a new process that no signal to this one's group or tree can reach. Call it before any thread starts.

    All that is open now counts as the front's, for `release`, except the descriptor `own`.
    """
    global line, _keyboard
    _inherited.update((descriptor, file) for descriptor, file in _open_files().items() if descriptor != own)
    to_front, to_server = socket.socketpair()
    keyboard, reader = socket.socketpair()
    signal.pthread_sigmask(signal.SIG_BLOCK, SIGNALS)
    if child := os.fork():
        to_front.close()
        os.waitpid(child, 0)
        if os.isatty(0):
            threading.Thread(target=_pass_lines_to, args=[reader]).start()
        _pass_signals_to(lambda number: to_server.send(bytes([number])))
        _exit_with_status_from(to_server)
    os.setsid()
    if os.fork():
        os._exit(0)
    signal.pthread_sigmask(signal.SIG_UNBLOCK, SIGNALS)
    to_server.close()
    reader.close()
    line, _keyboard = to_front, keyboard


def source_of_a_line() -> int:
    """Return the descriptor from which to read the next line of stdin.

    Only the front may read a terminal. Job control does not reach a detached process, which after Ctrl-Z would take
    what is typed at the shell for its answer.
    """
    if not (_keyboard and os.isatty(0)):
        return 0
    with suppress(OSError):
        _keyboard.send(b"?")
    return _keyboard.fileno()


def release(status: int, *still_written: Path | None) -> None:
    """Let the front exit with this status, and give up the streams that it was started with, unless they are named."""
    global is_released
    if not line or is_released:
        return
    is_released = True
    kept = [os.stat(file) for file in (os.devnull, *still_written) if file and os.path.exists(file)]
    for stream in (sys.stdout, sys.stderr):
        with suppress(OSError, ValueError):
            stream.flush()
    # The streams have been copied. Others go by their numbers, since unlike files can look the same: on Linux, an
    # inherited eventfd and the event loop's own epoll do.
    streams = [file for descriptor, file in _inherited.items() if descriptor <= 2]
    with open(os.devnull, "r+b") as nothing:
        for descriptor, file in _open_files().items():
            if (descriptor in _inherited or _is_among(file, streams)) and not _is_among(file, kept):
                os.dup2(nothing.fileno(), descriptor, inheritable=descriptor <= 2)
    with suppress(OSError):
        line.send(bytes([status & 255]))


def exit(status: int) -> NoReturn:
    release(status)
    sys.exit(status)


def stay_behind_as_init() -> None:
    """Fork, return in the child, and stay behind to reap orphans, as process 1 of a container must.

    The server itself cannot do that, as it would take exit statuses that its own code is waiting for.
    """
    signal.pthread_sigmask(signal.SIG_BLOCK, SIGNALS)  # process 1 loses a signal that has no handler yet
    if child := os.fork():
        _pass_signals_to(lambda number: os.kill(child, number))
    signal.pthread_sigmask(signal.SIG_UNBLOCK, SIGNALS)
    while child:
        pid, status = os.wait()
        if pid == child:
            code = os.waitstatus_to_exitcode(status)
            os._exit(code if code >= 0 else 128 - code)


def _pass_signals_to(send: Callable[[int], object]) -> None:
    def pass_on(number: int, _: object) -> None:
        with suppress(OSError):
            send(number)

    for number in SIGNALS:
        signal.signal(number, pass_on)
    signal.pthread_sigmask(signal.SIG_UNBLOCK, SIGNALS)


def _pass_lines_to(server: socket.socket) -> None:
    with suppress(OSError), server, open(0, "rb", buffering=0, closefd=False) as terminal:
        while server.recv(1) and (typed := terminal.readline()).endswith(b"\n"):
            server.sendall(typed)


def _exit_with_status_from(server: socket.socket) -> NoReturn:
    with suppress(OSError):
        if status := server.recv(1):
            os._exit(status[0])
    with suppress(OSError):
        os.write(2, b"mcpsh: the server's process has died\n")
    os._exit(1)


def _open_files() -> dict[int, os.stat_result]:
    found = {}
    for descriptor in map(int, os.listdir("/dev/fd")):
        with suppress(OSError):  # the listing's own is closed by now
            found[descriptor] = os.fstat(descriptor)
    return found


def _is_among(file: os.stat_result, others: Iterable[os.stat_result]) -> bool:
    return any(os.path.samestat(file, each) for each in others)
