"""Deadlines that count only the time in which the host could have heard the answer.

Keeps scans, subprocesses and slow file work off the event loop.

Each gets a thread of its own: in a shared pool, ending a call could queue behind other people's slow work.
"""

import asyncio
import threading
import time
from collections.abc import Callable, Iterator
from contextlib import suppress
from typing import TypeVar, TypeVarTuple

_LONGEST_PAUSE = 0.25
_LATENESS = 0.01  # of a timer, on a host that is running
_LAST_LOOK = 0.001


class Deadline:
    """The host may be stopped, as by Ctrl-Z or a frozen container, while what it waits for ends or is held up by it.

    So waiting goes in pauses, and one that lasts longer than asked costs only what the host spent working.
    """

    def __init__(self, seconds: float) -> None:
        self.left = seconds

    def pauses(self, first: float = _LONGEST_PAUSE, longest: float = _LONGEST_PAUSE) -> Iterator[float]:
        """Wait for at most each of these, and look again after each."""
        pause, longest = first, min(longest, max(self.left / 4, _LATENESS))
        while self.left > 0:
            pause = min(pause, longest, self.left)
            began, worked = time.monotonic(), time.process_time()
            yield pause
            self.left -= min(time.monotonic() - began, pause + _LATENESS + time.process_time() - worked)
            pause *= 2
        yield _LAST_LOOK  # a loop that resumes after a stop runs its timers before it reads its pipes


class Waiter:
    """Wakes the one task that waits for something to change. Cheaper than an event in a cancel scope."""

    def __init__(self) -> None:
        self._loop = asyncio.get_running_loop()
        self._waiter: asyncio.Future[None] | None = None

    def ring(self) -> None:
        if self._waiter and not self._waiter.done():
            self._waiter.set_result(None)

    async def wait(self, seconds: float) -> None:
        self._waiter = self._loop.create_future()
        timer = self._loop.call_later(seconds, self.ring)
        try:
            await self._waiter
        finally:
            timer.cancel()

    async def wait_until(self, condition: Callable[[], bool], seconds: float) -> None:
        for pause in Deadline(seconds).pauses():
            if condition():
                return
            await self.wait(pause)


T = TypeVar("T")
Arguments = TypeVarTuple("Arguments")


def start_thread(function: Callable[[*Arguments], T], *arguments: *Arguments) -> asyncio.Future[T] | None:
    """None if threads have run out."""
    loop = asyncio.get_running_loop()
    future: asyncio.Future[T] = loop.create_future()

    def settle(setter: Callable[..., object], outcome: object) -> None:
        with suppress(RuntimeError):  # the loop has closed
            loop.call_soon_threadsafe(lambda: future.cancelled() or setter(outcome))

    def work() -> None:
        try:
            settle(future.set_result, function(*arguments))
        except Exception as error:
            settle(future.set_exception, error)

    try:
        threading.Thread(target=work, daemon=True).start()
    except RuntimeError:
        return None
    return future


async def in_thread(function: Callable[[*Arguments], T], *arguments: *Arguments) -> T:
    """On the loop after all if threads have run out. If this is cancelled, the function runs on unheard."""
    future = start_thread(function, *arguments)
    return await future if future else function(*arguments)
