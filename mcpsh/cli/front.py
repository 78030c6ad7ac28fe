"""Detaches a server from whoever started it, so that its jobs outlive them.

The process that was started stays behind as the *front*. It passes signals on, and exits with the server's status.
The server goes on in a session of its own, with the same streams, so no message passes through the front.
"""

import os
import signal
import socket
import sys
from collections.abc import Callable, Iterable
from contextlib import suppress
from pathlib import Path
from typing import NoReturn

SIGNALS = (signal.SIGTERM, signal.SIGINT, signal.SIGHUP)

line: socket.socket | None = None  # to the front, in a detached server. Each byte from there is a signal's number
is_released = False
_inherited: list[os.stat_result] = []


def detach(own: int | None = None) -> None:
    """Return in a new process that no signal to this one's group or tree can reach. Call it before any thread starts.

    All that is open now counts as the front's, for `release`, except the descriptor `own`.
    """
    global line
    _inherited.extend(file for descriptor, file in _open_files().items() if descriptor != own)
    to_front, to_server = socket.socketpair()
    signal.pthread_sigmask(signal.SIG_BLOCK, SIGNALS)
    if child := os.fork():
        to_front.close()
        os.waitpid(child, 0)
        _pass_signals_to(lambda number: to_server.send(bytes([number])))
        _exit_with_status_from(to_server)
    os.setsid()
    if os.fork():
        os._exit(0)
    signal.pthread_sigmask(signal.SIG_UNBLOCK, SIGNALS)
    to_server.close()
    line = to_front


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
    with open(os.devnull, "r+b") as nothing:
        for descriptor, file in _open_files().items():
            if _is_among(file, _inherited) and not _is_among(file, kept):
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
