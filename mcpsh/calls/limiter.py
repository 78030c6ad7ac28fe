"""Decides when a call may run: rate limits, concurrency limits, and a queue for each caller."""

import asyncio
import math
import time
from collections import Counter, deque
from collections.abc import Iterable
from typing import NamedTuple

from mcpsh.calls.failures import Failed, not_started
from mcpsh.config.settings import Limits, Settings
from mcpsh.loading.script import Tool
from mcpsh.script.specs import ScriptSpec

_MAX_BUCKETS = 10_000


class Limiter:
    """The limits of one server. It outlives reloads, so that calls on old code and new share their slots."""

    def __init__(self, settings: Settings) -> None:
        self._settings = settings
        self._all_calls = FairSemaphore(settings.max_concurrent or Limits().concurrency)
        self._by_tag: dict[object, FairSemaphore] = {}
        self._queued: Counter[str] = Counter()
        self._bucket = _TokenBucket(settings.rate_limit) if settings.rate_limit else None
        self._buckets: dict[str, _TokenBucket] = {}  # by caller, the longest unused first

    @property
    def running(self) -> int:
        return self._all_calls.in_use

    @property
    def queued(self) -> int:
        return self._queued.total()

    def resize_for(self, specs: Iterable[ScriptSpec]) -> None:
        """Set the limit on all calls together: the flag, or else the default or the largest `@concurrency`."""
        tagged = (spec.tagged_limits(tool).concurrency or 0 for spec in specs for tool in spec.entries)
        self._all_calls.resize(self._settings.max_concurrent or max(Limits().concurrency, *tagged, 0))

    def check_rate(self, caller: str, name: str) -> None:
        """Count a call against the rate limits, or raise Failed. A call that one refuses counts against neither."""
        buckets = [(self._bucket, "the server's")] if self._bucket else []
        if rate := self._settings.caller_rate_limit:
            self._buckets[caller] = self._buckets.pop(caller, _TokenBucket(rate))
            buckets.insert(0, (self._buckets[caller], "your"))
            if len(self._buckets) > _MAX_BUCKETS:
                del self._buckets[next(iter(self._buckets))]
        for bucket, whose in buckets:
            if wait := bucket.seconds_to_wait():
                raise Failed(not_started(name, "rate_limited", f"{whose} rate limit is used up", wait))
        for bucket, _ in buckets:
            bucket.tokens -= 1

    async def slot(self, caller: str, tool: Tool) -> "Slot":
        """Wait in the caller's queue until the tool may run. Raises Failed if that queue is full."""
        own = self._by_tag.get(tool.limited_by) or self._by_tag.setdefault(tool.limited_by, FairSemaphore(1))
        own.resize(tool.limits.concurrency)
        if not own.try_acquire(caller):
            await self._wait(own, caller, tool.name)
        try:
            if not self._all_calls.try_acquire(caller):
                await self._wait(self._all_calls, caller, tool.name)
        except BaseException:
            own.release(caller)
            raise
        return Slot(caller, own, self._all_calls)

    async def _wait(self, semaphore: "FairSemaphore", caller: str, name: str) -> None:
        if self._queued[caller] >= self._settings.max_queued:
            raise Failed(not_started(name, "server_busy", "the server's queue is full", 1))
        self._queued[caller] += 1
        try:
            await semaphore.wait(caller)
        finally:
            self._queued -= Counter([caller])


class Slot(NamedTuple):
    """A call's right to run. As a context manager, it gives that up at the end."""

    caller: str
    of_tool: "FairSemaphore"
    of_server: "FairSemaphore"

    def __enter__(self) -> None:
        pass

    def __exit__(self, *_: object) -> None:
        self.of_tool.release(self.caller)
        self.of_server.release(self.caller)


class FairSemaphore:
    """A semaphore at which callers take turns.

    A slot that comes free goes to the waiting caller who has the fewest. Each caller's own calls keep their order.
    """

    def __init__(self, total: int) -> None:
        self.in_use = 0
        self._total = total
        self._held: dict[str, int] = {}
        self._waiting: dict[str, deque[asyncio.Event]] = {}  # whoever was served last comes last

    def resize(self, total: int) -> None:
        if total != self._total:
            self._total = total
            self._hand_out()

    def try_acquire(self, caller: str) -> bool:
        if self.in_use >= self._total:
            return False
        self.in_use += 1
        self._held[caller] = self._held.get(caller, 0) + 1
        return True

    async def wait(self, caller: str) -> None:
        """Wait for a slot, after `try_acquire` has failed."""
        turn = asyncio.Event()
        self._waiting.setdefault(caller, deque()).append(turn)
        try:
            await turn.wait()
        except BaseException:
            self.release(caller) if turn.is_set() else self._leave_queue(caller, turn)
            raise

    def release(self, caller: str) -> None:
        self.in_use -= 1
        self._held[caller] -= 1
        if not self._held[caller]:
            del self._held[caller]
        if self._waiting:
            if caller in self._waiting:
                self._waiting[caller] = self._waiting.pop(caller)
            self._hand_out()

    def _hand_out(self) -> None:
        while self._waiting and self.try_acquire(
            caller := min(self._waiting, key=lambda name: self._held.get(name, 0))
        ):
            turn = self._waiting[caller][0]
            self._leave_queue(caller, turn)
            turn.set()

    def _leave_queue(self, caller: str, turn: asyncio.Event) -> None:
        self._waiting[caller].remove(turn)
        if not self._waiting[caller]:
            del self._waiting[caller]


class _TokenBucket:
    """A rate limit that allows a burst of one second's calls."""

    def __init__(self, rate: float) -> None:
        self.tokens = math.inf
        self._rate = rate
        self._counted_at = time.monotonic()

    def seconds_to_wait(self) -> float:
        now = time.monotonic()
        self.tokens = min(max(self._rate, 1.0), self.tokens + (now - self._counted_at) * self._rate)
        self._counted_at = now
        return max(0, math.ceil((1 - self.tokens) / self._rate * 100) / 100)
