"""Room for so many calls at once, shared fairly among callers.

Decides when a call may run, and under which limits.
"""

import math
import time
from collections import Counter, deque
from collections.abc import AsyncIterator, Iterable
from contextlib import asynccontextmanager
from typing import TypeVar

import anyio

from mcpsh.calls.failures import Failed, not_started
from mcpsh.config.settings import STDERR_MODES, Limits, Settings, StatedLimits
from mcpsh.script.specs import ScriptSpec, ToolSpec

_RESERVED_PART = 8


class Slots:
    """A slot that comes free goes to the waiting caller who has the fewest. Each caller's own calls keep their order.

    Where there are several callers, an eighth of the slots is kept for those who have fewer than that. So a call need
    not wait even for one of another's to end.
    """

    def __init__(self, total: int, has_many_callers: bool) -> None:
        self.taken = 0
        self._total = total
        self._has_many_callers = has_many_callers
        self._held: Counter[str] = Counter()
        self._waiting: dict[str, deque[anyio.Event]] = {}  # whoever was served last comes last

    def resize(self, total: int) -> None:
        if total != self._total:
            self._total = total
            self._hand_out()

    def take_now(self, caller: str) -> bool:
        if has_room := self._has_room_for(caller):
            self.taken += 1
            self._held[caller] += 1
        return has_room

    async def wait_for_one(self, caller: str) -> None:
        """After `take_now` has failed."""
        turn = anyio.Event()
        self._waiting.setdefault(caller, deque()).append(turn)
        try:
            await turn.wait()
        except BaseException:
            self.release(caller) if turn.is_set() else self._leave_queue(caller, turn)
            raise

    def release(self, caller: str) -> None:
        self.taken -= 1
        self._held[caller] -= 1
        if not self._held[caller]:
            del self._held[caller]
        if caller in self._waiting:
            self._waiting[caller] = self._waiting.pop(caller)
        self._hand_out()

    def _has_room_for(self, caller: str) -> bool:
        reserved = self._total // _RESERVED_PART if self._has_many_callers else 0
        return self._total - self.taken > (reserved if self._held[caller] >= reserved else 0)

    def _hand_out(self) -> None:
        while self._waiting and self.take_now(caller := min(self._waiting, key=self._held.__getitem__)):
            turn = self._waiting[caller][0]
            self._leave_queue(caller, turn)
            turn.set()

    def _leave_queue(self, caller: str, turn: anyio.Event) -> None:
        self._waiting[caller].remove(turn)
        if not self._waiting[caller]:
            del self._waiting[caller]


Number = TypeVar("Number", int, float)

_MOST_BUCKETS = 10_000


def _stricter(tag: Number | None, flag: Number | None) -> Number | None:
    return min(tag, flag) if tag and flag else tag or flag


class Limiter:
    """One for a server. It outlives reloads, so that calls on old code and new share their slots."""

    def __init__(self, settings: Settings) -> None:
        self._flags = settings.limits
        self._max_queued = settings.max_queued
        self._rate, self._caller_rate = settings.rate_limit, settings.caller_rate_limit
        self._is_shared = settings.has_named_callers
        self._all_slots = Slots(self._flags.concurrency or Limits().concurrency, self._is_shared)
        self._slots: dict[object, Slots] = {}
        self._queued: Counter[str] = Counter()
        self._bucket = _Bucket(self._rate) if self._rate else None
        self._buckets: dict[str, _Bucket] = {}  # by caller, the longest unused first

    @property
    def running(self) -> int:
        return self._all_slots.taken

    @property
    def queued(self) -> int:
        return self._queued.total()

    def fit_to(self, specs: Iterable[ScriptSpec]) -> None:
        """With no flag, the cap on all calls together is the default, or the largest `@concurrency` above that."""
        tagged = (each.tagged_limits(entry).concurrency or 0 for each in specs for entry in each.entries)
        self._all_slots.resize(self._flags.concurrency or max(Limits().concurrency, *tagged, 0))

    def stated_limits(self, entry: ToolSpec, spec: ScriptSpec) -> StatedLimits:
        """Between a tag and a flag, the stricter wins."""
        tags, flags = spec.tagged_limits(entry), self._flags
        return StatedLimits(
            _stricter(tags.timeout, flags.timeout),
            _stricter(tags.max_output, flags.max_output),
            _stricter(tags.concurrency, flags.concurrency),
            min(filter(None, (tags.stderr, flags.stderr)), key=STDERR_MODES.index, default=None),
        )

    def check_rate(self, name: str, caller: str) -> None:
        """A call that one limit refuses counts against neither."""
        buckets = [(self._bucket, "the server's")] if self._bucket else []
        if self._caller_rate:
            self._buckets[caller] = self._buckets.pop(caller, _Bucket(self._caller_rate))
            buckets.insert(0, (self._buckets[caller], "your"))
            if len(self._buckets) > _MOST_BUCKETS:
                del self._buckets[next(iter(self._buckets))]
        for bucket, whose in buckets:
            if wait := bucket.wait():
                raise Failed(not_started(name, "rate_limited", f"{whose} rate limit is used up", wait))
        for bucket, _ in buckets:
            bucket.tokens -= 1

    @asynccontextmanager
    async def slot(self, script: object, entry: ToolSpec, concurrency: int, caller: str) -> AsyncIterator[None]:
        """Wait in the queue. The functions under one `@concurrency` tag share its slots."""
        owner = entry.function if entry.limits.concurrency else entry.file_limits.concurrency and entry.where.file
        own = self._slots.get((script, owner)) or self._slots.setdefault((script, owner), Slots(1, self._is_shared))
        own.resize(concurrency)
        held = []
        try:
            for slots in (own, self._all_slots):
                if not slots.take_now(caller):
                    await self._wait(slots, caller, entry.name)
                held.append(slots)
            yield
        finally:
            for slots in held:
                slots.release(caller)

    async def _wait(self, slots: Slots, caller: str, name: str) -> None:
        if self._queued[caller] >= self._max_queued:
            raise Failed(not_started(name, "server_busy", "the server's queue is full", 1))
        self._queued[caller] += 1
        try:
            await slots.wait_for_one(caller)
        finally:
            self._queued -= Counter([caller])


class _Bucket:
    """A token bucket that holds one second's worth of calls."""

    def __init__(self, rate: float) -> None:
        self.tokens = math.inf
        self._rate = rate
        self._counted_at = time.monotonic()

    def wait(self) -> float:
        """The seconds until it has a token."""
        now = time.monotonic()
        self.tokens = min(max(self._rate, 1.0), self.tokens + (now - self._counted_at) * self._rate)
        self._counted_at = now
        return max(0, math.ceil((1 - self.tokens) / self._rate * 100) / 100)
