"""Runs the jobs of this process, each as an ordinary call on the load of the script that accepted it."""

import asyncio
import logging
import os
from collections.abc import Container, Coroutine, Mapping
from contextlib import ExitStack, nullcontext, suppress
from functools import partial
from typing import Any, TypeVar

from mcpsh.base import jsontext
from mcpsh.base.errors import McpshError, ShuttingDown
from mcpsh.base.jsontext import Json
from mcpsh.base.log import describe
from mcpsh.base.waiting import in_thread
from mcpsh.calls.call import call_tool, refuse
from mcpsh.calls.caller import Caller, Grant, Origin
from mcpsh.calls.context import CallContext, Services
from mcpsh.calls.elicitation import Answer, Question, cipher
from mcpsh.calls.failures import Failed, Failure, Success
from mcpsh.calls.output import LiveOutput
from mcpsh.calls.paging import Expired
from mcpsh.config.kinds import OWNER
from mcpsh.jobs import record
from mcpsh.jobs.executor import JobExecutor, Work
from mcpsh.jobs.record import NO_CALLER, Job, JobResult
from mcpsh.jobs.store import Store, share_output
from mcpsh.jobs.versions import digest_of_task_files, is_unchanged, version_of
from mcpsh.jobs.watcher import Watcher
from mcpsh.loading.script import LoadedScript, Tool
from mcpsh.script.specs import ToolSpec

T = TypeVar("T")
_LAST_REPORTS_SECONDS = 10.0  # after that the store must be down, and jobs that were told to end give up reporting


class JobRunner:
    """Gives each job an executor and a task. A server does not exit while it has any."""

    def __init__(self, server: Services, store: Store, watcher: Watcher, key: str) -> None:
        """`key` opens the secret arguments of jobs."""
        self.executors: dict[str, JobExecutor] = {}  # by the job's id
        self.tasks: set[asyncio.Task[Any]] = set()
        self._server = server
        self._store = store
        self._watcher = watcher
        self._key = key
        self._is_stopping = self._ends_jobs = False

    def run(self, job: Job, tool: Tool, waits: bool = True) -> asyncio.Task[None]:
        """Run a queued job when its turn comes or, unless it `waits`, only if its turn has come."""
        lease = ExitStack()
        lease.enter_context(tool.script)
        task = self.execute(job, os.urandom(8).hex(), partial(call_as_job, self._server, tool, self._key), waits)
        task.add_done_callback(lambda _: lease.close())
        return task

    def execute(self, job: Job, holder: str, work: Work, waits: bool = True) -> asyncio.Task[None]:
        def is_interrupted() -> bool:
            return self._ends_jobs or (self._is_stopping and job.caller == NO_CALLER)

        executor = JobExecutor(job, holder, self._store, self._watcher, self._server.log, is_interrupted)
        self.executors[job.id] = executor

        async def execute() -> None:
            try:
                await executor.run(work, waits)
            except Exception as error:  # it will be found lost, and the other jobs go on
                self._server.log.write(logging.ERROR, "fault in the host", id=job.id, detail=describe(error))
            finally:
                del self.executors[job.id]
                self._store.unlink(job.id)

        return self.spawn(execute())

    def spawn(self, work: Coroutine[Any, Any, T]) -> asyncio.Task[T]:
        """Run `work` in a task that the server's exit waits for."""
        self.tasks.add(task := asyncio.create_task(work))
        task.add_done_callback(self.tasks.discard)
        return task

    def stop(self, ends_jobs: bool) -> Container[str] | None:
        """End the calls that wait among jobs, and perhaps the jobs that wait. Return the ids of those that go on."""
        self._is_stopping, self._ends_jobs = True, ends_jobs
        self._watcher.wake_all()  # and calls that wait for a job give its handle
        if not ends_jobs:
            return self.executors
        asyncio.get_running_loop().call_later(_LAST_REPORTS_SECONDS, self.cancel)
        return None

    def cancel(self) -> None:
        for task in self.tasks:
            task.cancel()

    async def wait(self) -> None:
        while self.tasks:
            await asyncio.wait(self.tasks)


async def request_of(ctx: CallContext, tool: Tool, key: str) -> Json:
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
        "task_files": await digest_of_task_files(tool.script),
    }


def caller_of(job: Job, request: Json) -> Caller:
    """Return who made a job, as they were when it was accepted."""
    grant = Grant(job.caller, frozenset(request["scopes"] or ()), display_name=request["display_name"])
    return Caller(None if job.caller == OWNER else grant, Origin(**request["origin"]))


async def call_as_job(server: Services, tool: Tool, key: str, executor: JobExecutor) -> JobResult | None:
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
            ctx = JobContext(server, executor, tool, request)
            return JobResult(await refuse(ctx, "tool", job.tool, Failure("not_configured", (message,))))
        request |= jsontext.parse(opened.decode())
    while True:
        ctx = JobContext(server, executor, tool, request)
        verdict = await call_tool(ctx, tool.spec, request["arguments"])
        if not ctx.was_lost:
            break
        if not await executor.try_again():
            return None
    assert isinstance(verdict, Success | Failure)
    for output in ctx.spooled:
        with suppress(Expired):
            await executor.retrying(share_output, store.database, output, job.caller, job.ttl, job.id)
    return JobResult(verdict, ctx.status, ctx.stderr[-8000:])


class JobContext(CallContext):
    """The context of a job, made from its stored request. A task has no log messages, so those go only to our log."""

    is_job = True

    def __init__(self, server: Services, executor: JobExecutor, tool: Tool, request: Json) -> None:
        job = executor.job
        caller = caller_of(job, request)
        super().__init__(server, caller, request["capabilities"], request["is_model"], request["trace_context"])
        self.id, self.call_id, self.approver = job.id, request["call_id"], job.approver
        self.elicitation.answers = [Answer(**answer) for answer in request["answers"]]
        self._executor = executor
        self._script = tool.script
        self._task_files = request.get("task_files")

    def on_shell(self, script: LoadedScript) -> None:
        if (lock := self._executor.store.lock) is not None:  # if we die, the job's slot waits for its tool's end
            script.shell.hold_until_gone(lock)

    async def script_for(self, spec: ToolSpec) -> LoadedScript:
        """Return the load that accepted the job. If its shell has died, only a new load of the same version will do."""
        job, script = self._executor.job, self._script
        if await digest_of_task_files(script) != self._task_files:
            raise Failed(record.outdated(job))
        if job.approver and not await in_thread(is_unchanged, script):  # which also finds a new include
            raise Failed(record.outdated(job))
        if self._executor.is_interrupted():
            raise ShuttingDown
        if not script.shell.is_accepting:
            mount = next(mount for mount in self.server.mounts if mount.has_loaded(script))
            try:
                script = await mount.live_script(for_a_job=True)
            except McpshError as error:
                raise Failed(record.outdated(job)._replace(detail=str(error))) from None
            if not (tool := script.tool("tool", spec.name)) or version_of(tool) != job.version:
                raise Failed(record.outdated(job))
        self.on_shell(script)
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
