"""Waiting on the asyncio event loop: deadlines, wake-ups, threads and clean-up that must not be cancelled."""

import asyncio
import contextvars
import threading
import time
from collections.abc import Awaitable, Callable, Iterator
from contextlib import suppress
from typing import TypeVar, TypeVarTuple

T = TypeVar("T")
Arguments = TypeVarTuple("Arguments")

_MAX_PAUSE = 0.25
_TIMER_LATENESS = 0.01  # how late a timer may be on a host that is running
_LAST_PAUSE = 0.001


class Deadline:
    """A time limit that counts only the time in which the host was running.

    The host may be stopped, as by Ctrl-Z or a frozen container, while what it waits for ends or is held up by it.
    So waiting goes in short pauses, and one that lasts longer than asked costs only the time that the host worked.
    """

    def __init__(self, seconds: float) -> None:
        self.left = seconds

    def pauses(self, first: float = _MAX_PAUSE, longest: float = _MAX_PAUSE) -> Iterator[float]:
        """Yield pauses that double up to `longest`. Wait for at most each one, and check again after it."""
        pause, longest = first, min(longest, max(self.left / 4, _TIMER_LATENESS))
        while self.left > 0:
            pause = min(pause, longest, self.left)
            began, worked = time.monotonic(), time.process_time()
            yield pause
            self.left -= min(time.monotonic() - began, pause + _TIMER_LATENESS + time.process_time() - worked)
            pause *= 2
        yield _LAST_PAUSE  # a loop that resumes after a stop runs its timers before it reads its pipes


class Waiter:
    """Lets one task sleep until it is woken or a timeout passes. It is cheaper than an event with a timeout."""

    def __init__(self) -> None:
        self._loop = asyncio.get_running_loop()
        self._future: asyncio.Future[None] | None = None

    def wake(self) -> None:
        if self._future and not self._future.done():
            self._future.set_result(None)

    async def wait(self, seconds: float) -> None:
        self._future = self._loop.create_future()
        timer = self._loop.call_later(seconds, self.wake)
        try:
            await self._future
        finally:
            timer.cancel()

    async def wait_until(self, condition: Callable[[], bool], seconds: float) -> None:
        """Wait until `condition` holds, checking it at each wake-up, or until `seconds` have passed."""
        for pause in Deadline(seconds).pauses():
            if condition():
                return
            await self.wait(pause)


async def poll_until(condition: Callable[[], bool], seconds: float) -> None:
    """Wait until `condition` holds, or until `seconds` have passed. It is for shutdown, where nothing wakes us."""
    for pause in Deadline(seconds).pauses(0.002, 0.02):
        if condition():
            return
        await asyncio.sleep(pause)


async def uninterrupted(work: Awaitable[T]) -> T:
    """Await `work` to its end. A cancellation that comes meanwhile is raised afterwards."""
    task, cancellation = asyncio.ensure_future(work), None
    while not task.done():
        try:
            await asyncio.wait([task])
        except asyncio.CancelledError as error:
            cancellation = error
    if cancellation:
        task.exception()  # or asyncio would log it as never retrieved
        raise cancellation
    return task.result()


def start_thread(function: Callable[[*Arguments], T], *arguments: *Arguments) -> asyncio.Future[T] | None:
    """Run a blocking function in a new thread. Return its future, or None if threads have run out.

    There is no shared pool, because ending a call could then queue behind other callers' slow work.
    """
    loop, context = asyncio.get_running_loop(), contextvars.copy_context()
    future: asyncio.Future[T] = loop.create_future()

    def settle(setter: Callable[..., object], outcome: object) -> None:
        with suppress(RuntimeError):  # the loop has closed
            loop.call_soon_threadsafe(lambda: future.cancelled() or setter(outcome))

    def work() -> None:
        try:
            settle(future.set_result, context.run(function, *arguments))
        except Exception as error:
            settle(future.set_exception, error)

    try:
        threading.Thread(target=work, daemon=True).start()
    except RuntimeError:
        return None
    return future


async def in_thread(function: Callable[[*Arguments], T], *arguments: *Arguments) -> T:
    """Run a blocking function in a thread, or here if threads have run out. A cancellation does not stop it."""
    future = start_thread(function, *arguments)
    return await future if future else function(*arguments)
