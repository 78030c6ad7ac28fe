"""`JobExecutor` holds one job while this process runs it, and `JobContext` makes that an ordinary call."""

import asyncio
import logging
import math
import os
import time
from collections.abc import Callable, Coroutine, Mapping
from contextlib import nullcontext, suppress
from typing import Any, ParamSpec, TypeVar

from mcpsh.base import jsontext
from mcpsh.base.errors import McpshError, ShuttingDown
from mcpsh.base.jsontext import Json
from mcpsh.base.log import Log
from mcpsh.calls.call import call_tool, refuse
from mcpsh.calls.caller import Caller, Grant, Origin
from mcpsh.calls.context import CallContext, Services
from mcpsh.calls.elicitation import Answer, Question, cipher
from mcpsh.calls.failures import Failed, Failure, Success
from mcpsh.calls.output import LiveOutput
from mcpsh.calls.paging import Expired, character_start
from mcpsh.config.kinds import OWNER
from mcpsh.jobs import record
from mcpsh.jobs.database import StoreError
from mcpsh.jobs.record import MAX_OUTPUT_BYTES, Job, JobResult, State
from mcpsh.jobs.store import Report, Store, share_output
from mcpsh.jobs.versions import version_of
from mcpsh.jobs.watcher import Watcher
from mcpsh.loading.script import LoadedScript, Tool
from mcpsh.script.specs import ToolSpec

P = ParamSpec("P")
T = TypeVar("T")
Work = Callable[["JobExecutor"], Coroutine[Any, Any, JobResult | None]]

_REPORT_SECONDS = 0.2  # between reports of news
_QUESTION_SECONDS = 3600.0
_RETRY_SECONDS = 24 * 3600.0  # how long a store that fails is tried again


class JobExecutor:
    """Claims one job, and reports on it until it is over. If the store fails, the tool runs on and the reports wait."""

    def __init__(self, job: Job, name: str, store: Store, watcher: Watcher, log: Log) -> None:
        self.job = job
        self.store = store
        self.is_interrupted = False  # by a shutdown that does not wait for jobs
        self.progress: Json | None = None
        self.live: LiveOutput | None = None
        self.has_news = asyncio.Event()
        self._name = name
        self._watcher = watcher
        self._log = log
        self._unsent = bytearray()
        self._sent_bytes = job.output_size  # that of a worker before us
        self._stopped = asyncio.Event()

    async def run(self, work: Work, heartbeat_seconds: float) -> None:
        """Do `work`, and store its result. It is cancelled if the job is, or if the job is no longer ours."""
        working = asyncio.create_task(work(self))
        others = [self._stopped.wait(), self._wait_until_withdrawn(), self._keep_reporting(heartbeat_seconds)]
        tasks = [working, *map(asyncio.create_task, others)]
        try:
            await asyncio.wait(tasks, return_when=asyncio.FIRST_COMPLETED)
        finally:
            for task in tasks[:3]:
                task.cancel()
            await asyncio.wait([working])  # the job keeps its slot, and its heartbeat, until its processes are gone
            tasks[3].cancel()
        await self._report(None if working.cancelled() else working.result(), is_last=True)

    def stop(self) -> None:
        self._stopped.set()

    async def claim(self, waits: bool = True) -> bool:
        """Start the job when its turn comes. Return False if it is not ours to start."""
        async for job in self._watcher.follow(self.job, math.inf if waits else 0):
            if self.is_interrupted:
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
            if job.state == State.QUEUED or self.is_interrupted:
                break
        if job.state == State.QUEUED and await self.claim():
            return job.responses
        if self.is_interrupted:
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

    async def _keep_reporting(self, heartbeat_seconds: float) -> None:
        while True:
            with suppress(TimeoutError):
                async with asyncio.timeout(None if heartbeat_seconds == math.inf else heartbeat_seconds):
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


def request_of(ctx: CallContext, key: str) -> Json:
    """Return what a job keeps of its call. The names are a stored format.

    If an argument is secret, the real arguments and answers are in `sealed`, encrypted with `key`.
    """
    values: Json = {"arguments": ctx.arguments, "answers": [answer._asdict() for answer in ctx.elicitation.answers]}
    if ctx.secret_arguments:
        sealed = cipher(os.fsencode(key)).encrypt(jsontext.compact_ascii(values).encode(), ctx.caller.name.encode())
        masked = {"arguments": ctx.masked_arguments, "answers": ctx.redactor.mask_json(values["answers"])}
        values = {**masked, "sealed": sealed.hex()}
    return {
        **values,
        "call_id": ctx.id,
        "capabilities": ctx.capabilities,
        "is_model": ctx.is_model,
        "scopes": ctx.caller.grant and sorted(ctx.caller.grant.scopes),
        "display_name": ctx.caller.grant.display_name if ctx.caller.grant else "",
        "origin": ctx.server.redactor.mask_json(ctx.caller.origin._asdict()),
        "trace_context": ctx.trace_context,
    }


def caller_of(job: Job, request: Json) -> Caller:
    """Return who made a job, as they were when it was accepted."""
    grant = Grant(job.caller, frozenset(request["scopes"] or ()), display_name=request["display_name"])
    return Caller(None if job.caller == OWNER else grant, Origin(**request["origin"]))


async def call_as_job(
    server: Services, tool: Tool, executor: JobExecutor, key: str, on_shell: Callable[[LoadedScript], None]
) -> JobResult | None:
    """Call the tool of a job that has been claimed, and return the job's result."""
    job, store = executor.job, executor.store
    if not (request := await executor.retrying(store.document, job.id, "request")):
        return None  # it has been given up meanwhile
    if "sealed" in request:
        from nacl.exceptions import CryptoError

        try:
            opened = cipher(os.fsencode(key)).decrypt(bytes.fromhex(request["sealed"]), job.caller.encode())
        except CryptoError:
            message = f"{job.tool} did not run, because its secret argument was stored under another MCPSH_STATE_KEY."
            failure = await refuse(
                JobContext(server, executor, tool, request, on_shell),
                "tool",
                job.tool,
                Failure("not_configured", (message,)),
            )
            return JobResult(failure, None, "")
        request |= jsontext.parse(opened.decode())
    while True:
        ctx = JobContext(server, executor, tool, request, on_shell)
        verdict = await call_tool(ctx, tool.spec, request["arguments"])
        if not ctx.was_lost:
            break
        if not await executor.try_again():
            return None
    assert isinstance(verdict, Success | Failure)
    for output in ctx.spooled:
        with suppress(Expired):
            await executor.retrying(share_output, store.database, output, job.caller, job.ttl)
    return JobResult(verdict, ctx.status, ctx.stderr[-8000:])


class JobContext(CallContext):
    """The context of a job, made from its stored request. A task has no log messages, so those go only to our log."""

    is_job = True

    def __init__(
        self,
        server: Services,
        executor: JobExecutor,
        tool: Tool,
        request: Json,
        on_shell: Callable[[LoadedScript], None],
    ) -> None:
        job = executor.job
        caller = caller_of(job, request)
        super().__init__(server, caller, request["capabilities"], request["is_model"], request["trace_context"])
        self.id, self.call_id, self.approver = job.id, request["call_id"], job.approver
        self.elicitation.answers = [Answer(**answer) for answer in request["answers"]]
        self._executor = executor
        self._script = tool.script
        self._on_shell = on_shell

    def on_shell(self, script: LoadedScript) -> None:
        self._on_shell(script)

    async def script_for(self, spec: ToolSpec) -> LoadedScript:
        """Return the load that accepted the job. If its shell has died, only a new load of the same version will do."""
        if self._executor.is_interrupted:
            raise ShuttingDown
        if self._script.shell.is_accepting:
            return self._script
        mount = next(mount for mount in self.server.mounts if mount.script.identity is self._script.identity)
        stale = record.outdated(self._executor.job)
        try:
            script = await mount.live_script(for_a_job=True)
        except McpshError as error:
            raise Failed(stale._replace(detail=str(error))) from None
        if not (tool := script.tool("tool", spec.name)) or version_of(tool) != self._executor.job.version:
            raise Failed(stale)
        return script

    async def slot_for(self, tool: Tool) -> nullcontext[None]:
        return nullcontext()  # the job has waited for its turn in the store

    def progress(self, done: float, total: float | None, message: str | None) -> None:
        self._executor.progress = jsontext.present(done=done, total=total, message=message and message[:1000])
        self._executor.has_news.set()

    def on_lines(self, lines: str) -> None:
        self._executor.add_output(lines)

    def on_output(self, live: LiveOutput) -> None:
        self._executor.live = live
        self._executor.has_news.set()

    async def ask(self, questions: Mapping[str, Question]) -> Mapping[str, Json]:
        # A key is never used twice in a task's life (ext-tasks, "Task Update Requests").
        keys = {f"{key}-{os.urandom(3).hex()}": key for key in questions}
        requests = {new: questions[old].request(self.redactor) for new, old in keys.items()}
        return {keys[key]: response for key, response in (await self._executor.ask(requests)).items()}
