"""`JobExecutor`: runs one job in this process, as an ordinary call whose client is the store."""

import asyncio
import logging
import os
import time
from collections.abc import Callable, Mapping
from contextlib import suppress
from typing import ParamSpec, TypeVar

import anyio

from mcpsh.base import jsontext
from mcpsh.base.jsontext import Json
from mcpsh.base.log import Log
from mcpsh.calls.call import call_tool
from mcpsh.calls.caller import Caller, Grant, Origin
from mcpsh.calls.context import CallContext, Services
from mcpsh.calls.elicitation import Answer, Question
from mcpsh.calls.failures import Failed, Failure, Success, internal_error
from mcpsh.calls.paging import Expired, character_start
from mcpsh.config.kinds import OWNER
from mcpsh.jobs.database import StoreError
from mcpsh.jobs.record import MAX_OUTPUT_BYTES, Job, JobResult, State
from mcpsh.jobs.store import MAX_BYTES, Store, share_output

P = ParamSpec("P")
T = TypeVar("T")


LOOK_SECONDS = 0.2
_REPORT_SECONDS = 2.0  # when there is no news
_QUESTION_SECONDS = 3600.0
_RETRY_SECONDS = 24 * 3600.0  # how long a store that fails is tried again


class JobExecutor:
    """Claims one job, runs it and reports on it. If the store fails, the tool runs on and the reports wait."""

    def __init__(self, store: Store, id: str, log: Log, is_stopping: Callable[[], bool]) -> None:
        self._store = store
        self._id = id
        self._log = log
        self._is_stopping = is_stopping
        self._name = os.urandom(8).hex()
        self._progress: Json | None = None
        self._unsent = bytearray()
        self._sent_bytes = 0
        self._has_news = False
        self._reported_at = time.monotonic()

    async def claim(self) -> Job | None:
        """Try to start the job. Return it, still queued if its turn has not come, or None if it is not ours."""
        job = await self._retrying(self._store.claim, self._id, self._name)
        if job and job.state == State.RUNNING and not self._sent_bytes:
            self._sent_bytes = job.output_size  # that of a runner before us
        return job

    async def perform(self, job: Job, server: Services) -> None:
        """Run a job that has been claimed, and store its result."""
        if not (tool := server.registry.find("tool", job.tool)):
            await self.finish(JobResult(internal_error(job.tool, "the script no longer serves it")))
            return
        request = await self._retrying(self._store.document, self._id, "request")
        if not request:
            return  # it has been given up meanwhile
        ctx = JobContext(server, self, job, request)
        async with anyio.create_task_group() as reporting:
            call = asyncio.create_task(call_tool(ctx, tool, request["arguments"]))
            reporting.start_soon(self._keep_reporting, call.cancel)
            try:
                await asyncio.wait([call])
            finally:
                call.cancel()
            for output in ctx.spooled:
                with suppress(Expired):
                    await self._retrying(share_output, self._store.database, output, job.caller, job.ttl, MAX_BYTES)
            reporting.cancel_scope.cancel()
        verdict = None if call.cancelled() else call.result()
        assert isinstance(verdict, Success | Failure | None)
        await self.finish(verdict and JobResult(verdict, ctx.status, ctx.stderr[-8000:]))

    async def finish(self, ended: JobResult | None) -> None:
        """Store the job's result or, with None, that it was cancelled."""
        await self._report()

        def final(job: Job) -> Job:
            if not job.is_held_by(self._name):
                return job
            job = job._replace(questions={}, responses={})
            return (
                job._replace(state=State.COMPLETED, outcome=ended.outcome)
                if ended
                else job._replace(state=State.CANCELLED)
            )

        await self._retrying(self._store.change, self._id, final, ended)

    def note_progress(self, progress: Json) -> None:
        self._progress, self._has_news = progress, True

    def note_output(self, lines: str) -> None:
        data = lines.encode(errors="replace")
        room = MAX_OUTPUT_BYTES - self._sent_bytes - len(self._unsent)
        self._unsent += data[: character_start(data, room)] if room > 3 else b""
        self._has_news = True

    async def ask(self, requests: Mapping[str, Json]) -> Mapping[str, Json]:
        """Store questions and return their responses, or raise Failed. The job's slot is free meanwhile."""

        def asking(job: Job) -> Job:
            is_ours = job.is_held_by(self._name) and job.state == State.RUNNING and not job.is_cancelling
            return job._replace(state=State.ASKING, questions=requests) if is_ours else job

        await self._retrying(self._store.change, self._id, asking)
        deadline = time.monotonic() + _QUESTION_SECONDS
        while not ((job := await self._retrying(self._store.get, self._id)) and job.state == State.QUEUED):
            if time.monotonic() > deadline:
                message = "A question got no answer in an hour, so the job did not finish. Ask the user how to go on."
                raise Failed(Failure("user_action_required", (message,)))
            await self._pause(job)
        while not ((claimed := await self.claim()) and claimed.state == State.RUNNING):
            await self._pause(claimed)
        return job.responses

    async def _pause(self, job: Job | None) -> None:
        """Sleep briefly, or raise Failed if the host is stopping. No process is running whose end would tell us."""
        if job and self._is_stopping():
            message = f"{job.tool} did not finish, because its host shut down while it was waiting at a question."
            raise Failed(Failure("retryable_transient_error", (message,), unsafe_to_repeat=not job.is_idempotent))
        await anyio.sleep(LOOK_SECONDS)

    async def _keep_reporting(self, cancel: Callable[[], object]) -> None:
        while True:
            await anyio.sleep(LOOK_SECONDS)
            if self._has_news or time.monotonic() - self._reported_at > _REPORT_SECONDS:
                job = await self._report()
            else:
                job = await self._retrying(self._store.get, self._id)
            if not job or job.is_cancelling or not job.is_held_by(self._name):
                cancel()

    async def _report(self) -> Job | None:
        output, self._has_news, self._reported_at = bytes(self._unsent), False, time.monotonic()
        job = await self._retrying(self._store.report, self._id, self._name, self._progress, self._sent_bytes, output)
        self._sent_bytes += len(output)
        del self._unsent[: len(output)]
        return job

    async def _retrying(self, method: Callable[P, T], *arguments: P.args, **keywords: P.kwargs) -> T:
        deadline, has_warned = time.monotonic() + _RETRY_SECONDS, False
        while True:
            try:
                return await self._store.run(method, *arguments, **keywords)
            except StoreError as error:
                if time.monotonic() > deadline:
                    raise
                if not has_warned:
                    self._log.write(logging.WARNING, "the store fails; trying again", id=self._id, detail=str(error))
                has_warned = True
                await anyio.sleep(1)


class JobContext(CallContext):
    """The context of a job, made from its stored request. A task has no log messages, so those go only to our log."""

    is_job = True

    def __init__(self, server: Services, executor: JobExecutor, job: Job, request: Json) -> None:
        grant = None if job.caller == OWNER else Grant(job.caller, frozenset(request["scopes"]))
        caller = Caller(grant, Origin(**request.get("origin", {})))
        super().__init__(server, caller, request["capabilities"], request["is_model"], request.get("trace_context", {}))
        self.id = job.id
        self.elicitation.answers = [Answer(**answer) for answer in request["answers"]]
        self._executor = executor

    def progress(self, done: float, total: float | None, message: str | None) -> None:
        self._executor.note_progress(jsontext.present(done=done, total=total, message=message and message[:1000]))

    def on_output(self, lines: str) -> None:
        self._executor.note_output(lines)

    async def ask(self, questions: Mapping[str, Question]) -> Mapping[str, Json]:
        # A key is never used twice in a task's life (ext-tasks, "Task Update Requests").
        keys = {f"{key}-{os.urandom(3).hex()}": key for key in questions}
        requests = {new: questions[old].request(self.server.redactor) for new, old in keys.items()}
        return {keys[key]: response for key, response in (await self._executor.ask(requests)).items()}
