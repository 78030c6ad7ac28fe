"""`JobExecutor` holds one job while this process runs it."""

import asyncio
import logging
import math
import time
from collections.abc import Callable, Coroutine, Mapping
from contextlib import suppress
from typing import Any, ParamSpec, TypeVar

from mcpsh.base.jsontext import Json
from mcpsh.base.log import Log
from mcpsh.calls.failures import Failed, Failure
from mcpsh.calls.output import LiveOutput
from mcpsh.calls.paging import character_start
from mcpsh.jobs import record
from mcpsh.jobs.database import StoreError
from mcpsh.jobs.record import MAX_OUTPUT_BYTES, Job, JobResult, State
from mcpsh.jobs.store import Report, Store
from mcpsh.jobs.watcher import Watcher

P = ParamSpec("P")
T = TypeVar("T")
Work = Callable[["JobExecutor"], Coroutine[Any, Any, JobResult | None]]

_REPORT_SECONDS = 0.2  # between reports of news
_QUESTION_SECONDS = 3600.0
_RETRY_SECONDS = 24 * 3600.0  # how long a store that fails is tried again


class JobExecutor:
    """Claims one job, and reports on it until it is over. If the store fails, the tool runs on and the reports wait."""

    def __init__(
        self, job: Job, name: str, store: Store, watcher: Watcher, log: Log, is_interrupted: Callable[[], bool]
    ) -> None:
        self.job = job
        self.store = store
        self.is_interrupted = is_interrupted  # by a shutdown that does not wait for it
        self.progress: Json | None = None
        self.live: LiveOutput | None = None
        self.has_news, self.is_stopped = asyncio.Event(), asyncio.Event()
        self._name = name
        self._watcher = watcher
        self._log = log
        self._unsent = bytearray()
        self._sent_bytes = job.output_size  # that of a worker before us

    async def run(self, work: Work, waits: bool) -> None:
        """Claim the job, do `work`, and store its result. That is cancelled if the job is, or is no longer ours."""

        async def claim_and_work() -> JobResult | None:
            return await work(self) if await self._claim(waits) else None

        working = asyncio.create_task(claim_and_work())
        others = [self.is_stopped.wait(), self._wait_until_withdrawn(), self._keep_reporting()]
        tasks = [working, *map(asyncio.create_task, others)]
        try:
            await asyncio.wait(tasks, return_when=asyncio.FIRST_COMPLETED)
        finally:
            for task in tasks[:3]:
                task.cancel()
            await asyncio.wait([working])  # the job keeps its slot, and its heartbeat, until its processes are gone
            tasks[3].cancel()
        await self._report(None if working.cancelled() else working.result(), is_last=True)

    async def _claim(self, waits: bool = True) -> bool:
        """Start the job when its turn comes. Return False if it is not ours to start."""
        async for job in self._watcher.follow(self.job, math.inf if waits else 0):
            if self.is_interrupted():
                break
            if job.state != State.RUNNING or job.holder != self._name:
                if not (claimed := await self.retrying(self.store.claim, job.id, self._name)):
                    break
                job = claimed
            if job.state == State.RUNNING:
                self.job = job
                return True
        return False

    async def ask(self, requests: Mapping[str, Json]) -> Mapping[str, Json]:
        """Store questions and return their responses, or raise Failed. The job's slot is free meanwhile."""

        def asking(job: Job) -> Job:
            is_ours = job.is_held_by(self._name) and job.state == State.RUNNING and not job.is_cancelling
            return job._replace(state=State.ASKING, questions=requests) if is_ours else job

        job = await self.retrying(self.store.change, self.job.id, asking) or self.job
        async for job in self._watcher.follow(job, _QUESTION_SECONDS):  # noqa: B020
            if job.state == State.QUEUED or self.is_interrupted():
                break
        if job.state == State.QUEUED and await self._claim():
            return job.responses
        if self.is_interrupted():
            message = f"{job.tool} did not finish, because its host shut down while it was waiting at a question."
            raise Failed(Failure("retryable_transient_error", (message,), unsafe_to_repeat=not job.is_idempotent))
        message = "A question got no answer in an hour, so the job did not finish. Ask the user how to go on."
        raise Failed(Failure("user_action_required", (message,)))

    async def try_again(self) -> bool:
        """Count another try after a run whose outcome is unknown, if that is safe. Otherwise mark the job lost."""

        def again(job: Job) -> Job:
            if not job.is_held_by(self._name):
                return job
            return job._replace(tries=job.tries + 1) if job.may_run_again else record.lost(job)

        job = await self.retrying(self.store.change, self.job.id, again)
        return bool(job and job.is_held_by(self._name))

    def add_output(self, lines: str) -> None:
        data = lines.encode(errors="replace")
        room = MAX_OUTPUT_BYTES - self._sent_bytes - len(self._unsent)
        self._unsent += data[: character_start(data, room)] if room > 3 else b""

    async def retrying(self, method: Callable[P, T], *arguments: P.args, **keywords: P.kwargs) -> T:
        """Call a method of the store, again and again for as long as the store fails."""
        deadline, has_warned = time.monotonic() + _RETRY_SECONDS, False
        while True:
            try:
                return await self.store.run(method, *arguments, **keywords)
            except StoreError as error:
                if time.monotonic() > deadline:
                    raise
                if not has_warned:
                    self._log.write(logging.WARNING, "the store fails; trying again", id=self.job.id, detail=str(error))
                has_warned = True
                await asyncio.sleep(1)

    async def _wait_until_withdrawn(self) -> None:
        async for job in self._watcher.follow(self.job):
            if job.is_final or job.is_cancelling or (self.job.holder == self._name != job.holder):
                return

    async def _keep_reporting(self) -> None:
        while True:
            with suppress(TimeoutError):
                async with asyncio.timeout(self.store.heartbeat_seconds):
                    await self.has_news.wait()
                await asyncio.sleep(_REPORT_SECONDS)  # so a short job makes no report but its last
            await self._report()

    async def _report(self, ended: JobResult | None = None, is_last: bool = False) -> None:
        self.has_news.clear()
        last_line, stderr = (self.live.last_line(), self.live.stderr()) if self.live and not ended else ("", "")
        news = Report(self.progress, self._sent_bytes, bytes(self._unsent), last_line, stderr)
        await self.retrying(self.store.report, self.job.id, self._name, news, ended, is_last)
        self._sent_bytes += len(news.output)
        del self._unsent[: len(news.output)]
