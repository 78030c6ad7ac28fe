"""`Watcher`: tells the tasks of one process when the jobs that they follow change."""

import asyncio
import logging
import math
from collections.abc import AsyncIterator
from contextlib import suppress

from mcpsh.base.log import Log
from mcpsh.jobs.database import StoreError
from mcpsh.jobs.record import ACTIVE, Job, State
from mcpsh.jobs.store import Store, free_to_start

_FIRST_PAUSE, _LONGEST_PAUSE = 0.01, 0.25


class Watcher:
    """A change that this process makes is passed on at once. One loop looks in the store for those of the others."""

    def __init__(self, store: Store, log: Log) -> None:
        self._store = store
        self._log = log
        self._loop = asyncio.get_running_loop()
        self._jobs: dict[str, Job | None] = {}  # None once it has expired
        self._followers: dict[str, set[asyncio.Event]] = {}
        self._looking: asyncio.Task[None] | None = None
        self._pause = _FIRST_PAUSE
        store.on_seen = lambda job: self._update(job.id, job)
        store.on_turn.append(self._on_turn)

    async def follow(self, first: Job, seconds: float = math.inf) -> AsyncIterator[Job]:
        """Yield a job now, after each change and when its turn comes, until it expires or `seconds` have passed."""
        id, woken, deadline = first.id, asyncio.Event(), self._loop.time() + seconds
        self._jobs.setdefault(id, first)
        self._followers.setdefault(id, set()).add(woken)
        self._pause = _FIRST_PAUSE
        self._looking = self._looking or asyncio.create_task(self._keep_looking())
        try:
            while job := self._jobs[id]:
                woken.clear()
                yield job
                with suppress(TimeoutError):
                    async with asyncio.timeout_at(None if deadline == math.inf else deadline):
                        await woken.wait()
                if not woken.is_set():
                    return
        finally:
            self._followers[id].remove(woken)
            if not self._followers[id]:
                del self._followers[id], self._jobs[id]

    def wake_all(self) -> None:
        for id in self._followers:
            self._wake(id)

    def close(self) -> None:
        if self._looking:
            self._looking.cancel()

    def _wake(self, id: str) -> None:
        for woken in self._followers.get(id, ()):
            woken.set()

    def _on_turn(self, job: Job) -> None:
        if job.id in self._followers:
            self._loop.call_soon_threadsafe(self._wake, job.id)

    def _update(self, id: str, job: Job | None) -> None:
        if self._jobs.get(id, job) != job:
            self._jobs[id] = job
            self._wake(id)

    async def _keep_looking(self) -> None:
        has_warned = False
        while self._followers:
            await asyncio.sleep(self._pause)
            self._pause = min(self._pause * 1.3, _LONGEST_PAUSE)
            followed = [job for job in self._jobs.values() if job and not job.is_final]
            try:
                found, may_start = await self._store.run(self._look, followed) if followed else ({}, [])
            except StoreError as error:
                if not has_warned:
                    self._log.write(logging.WARNING, "the store fails; trying again", detail=str(error))
                has_warned = True
                continue
            has_warned = False
            for job in followed:
                self._update(job.id, found.get(job.id))
            for job in may_start:
                self._wake(job.id)
        self._looking = None

    def _look(self, followed: list[Job]) -> tuple[dict[str, Job], list[Job]]:
        """Return the followed jobs as they now are, and the jobs whose turn has come."""
        queues = {job.script for job in followed if job.state == State.QUEUED}
        active = self._store.in_states(queues, ACTIVE) if queues else []
        rest = {job.id for job in followed} - {job.id for job in active}
        others = self._store.settled(self._store.get_all(rest)) if rest else []
        return {job.id: job for job in (*active, *others)}, list(free_to_start(active))
