"""Runs one job that this process has claimed, as an ordinary call whose client is the store."""

import logging
import os
import time
from collections.abc import Callable, Mapping
from typing import ParamSpec, TypeVar

import anyio

from mcpsh.base import jsontext
from mcpsh.base.jsontext import Json
from mcpsh.base.log import Log
from mcpsh.calls.call import Call
from mcpsh.calls.caller import Caller, Grant, Origin
from mcpsh.calls.classify import Success
from mcpsh.calls.context import Errand, Host, ScriptSource
from mcpsh.calls.elicitation import Answer, Elicitation, Question
from mcpsh.calls.events import CallEnded, Event
from mcpsh.calls.failures import Failed, Failure
from mcpsh.calls.paging import Expired, character_start
from mcpsh.config.kinds import OWNER
from mcpsh.jobs.database import StoreError
from mcpsh.jobs.record import Ended, Job, State
from mcpsh.jobs.store import MOST_BYTES, Store, share_output
from mcpsh.script.specs import ToolSpec

P = ParamSpec("P")
T = TypeVar("T")

MOST_OUTPUT_BYTES = 16 * 2**20
LOOK_SECONDS = 0.2
_REPORT_SECONDS = 2.0  # when there is no news
_QUESTION_SECONDS = 3600.0
_STUBBORN_SECONDS = 24 * 3600.0  # how long a store that fails is tried again


class JobExecutor:
    """What one process does with one job. If the store fails, the tool runs on and its news waits."""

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
        """None if the job is over or another's. One that is still queued has to wait for its turn."""
        job = await self._insist(self._store.claim, self._id, self._name)
        if job and job.state == State.RUNNING and not self._sent_bytes:
            self._sent_bytes = job.output_size  # that of a runner before us
        return job

    async def perform(self, job: Job, host: Host, source: ScriptSource, entry: ToolSpec) -> None:
        request = await self._insist(self._store.document, self._id, "request")
        if not request:
            return  # it has been given up meanwhile
        events: list[CallEnded] = []

        def report(event: Event) -> None:
            assert isinstance(event, CallEnded)
            events.append(event)
            host.report(event)

        client = _StoreAsClient(self, job.caller, request, host)
        call = Call(
            host._replace(report=report),
            client,
            "tool",
            entry.name,
            request["arguments"],
            Errand(job.id, self._note_output),
        )
        dialogue, verdict = Elicitation(), None
        dialogue.answers = [Answer(**answer) for answer in request["answers"]]
        async with anyio.create_task_group() as reporting:
            with anyio.CancelScope() as running:
                reporting.start_soon(self._keep_reporting, running)
                verdict = await call.perform(source, entry, dialogue)
            for output in call.errand.outputs:
                try:
                    await self._insist(share_output, self._store.database, output, job.caller, job.ttl, MOST_BYTES)
                except Expired:
                    continue
            reporting.cancel_scope.cancel()
        assert isinstance(verdict, Success | Failure | None)
        await self.finish(verdict and Ended(verdict, events[-1].status, events[-1].stderr[-8000:]))

    async def finish(self, ended: Ended | None) -> None:
        """With none, it was cancelled."""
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

        await self._insist(self._store.change, self._id, final, ended)

    def note_progress(self, progress: Json) -> None:
        self._progress, self._has_news = progress, True

    def _note_output(self, lines: str) -> None:
        data = lines.encode(errors="replace")
        room = MOST_OUTPUT_BYTES - self._sent_bytes - len(self._unsent)
        self._unsent += data[: character_start(data, room)] if room > 3 else b""
        self._has_news = True

    async def ask(self, requests: Mapping[str, Json]) -> Mapping[str, Json]:
        """Its slot is free meanwhile. Raises Failed if no answers come."""

        def asking(job: Job) -> Job:
            is_ours = job.is_held_by(self._name) and job.state == State.RUNNING and not job.is_cancelling
            return job._replace(state=State.ASKING, questions=requests) if is_ours else job

        await self._insist(self._store.change, self._id, asking)
        deadline = time.monotonic() + _QUESTION_SECONDS
        while not ((job := await self._insist(self._store.get, self._id)) and job.state == State.QUEUED):
            if time.monotonic() > deadline:
                message = "A question got no answer in an hour, so the job did not finish. Ask the user how to go on."
                raise Failed(Failure("user_action_required", (message,)))
            await self._pause(job)
        while not ((claimed := await self.claim()) and claimed.state == State.RUNNING):
            await self._pause(claimed)
        return job.responses

    async def _pause(self, job: Job | None) -> None:
        """Between two runs of the function there is no process whose end would tell us to stop."""
        if job and self._is_stopping():
            message = f"{job.tool} did not finish, because its host shut down while it was waiting at a question."
            raise Failed(Failure("retryable_transient_error", (message,), unsafe_to_repeat=not job.is_idempotent))
        await anyio.sleep(LOOK_SECONDS)

    async def _keep_reporting(self, running: anyio.CancelScope) -> None:
        while True:
            await anyio.sleep(LOOK_SECONDS)
            if self._has_news or time.monotonic() - self._reported_at > _REPORT_SECONDS:
                job = await self._report()
            else:
                job = await self._insist(self._store.get, self._id)
            if not job or job.is_cancelling or not job.is_held_by(self._name):
                running.cancel()

    async def _report(self) -> Job | None:
        output, self._has_news, self._reported_at = bytes(self._unsent), False, time.monotonic()
        job = await self._insist(self._store.report, self._id, self._name, self._progress, self._sent_bytes, output)
        self._sent_bytes += len(output)
        del self._unsent[: len(output)]
        return job

    async def _insist(self, method: Callable[P, T], *arguments: P.args, **keywords: P.kwargs) -> T:
        deadline, has_warned = time.monotonic() + _STUBBORN_SECONDS, False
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


class _StoreAsClient:
    def __init__(self, holder: JobExecutor, caller: str, request: Json, host: Host) -> None:
        grant = None if caller == OWNER else Grant(caller, frozenset(request["scopes"]))
        self.caller = Caller(grant, Origin(**request.get("origin", {})))
        self.trace_context = request.get("trace_context", {})
        self.capabilities = request["capabilities"]
        self.is_model = request["is_model"]
        self._holder = holder
        self._redactor = host.redactor

    def progress(self, done: float, total: float | None, message: str | None) -> None:
        self._holder.note_progress(jsontext.present(done=done, total=total, message=message and message[:1000]))

    def log(self, level: str, message: str) -> None:
        """A task has no log messages (ext-tasks, "Task Status Notifications")."""

    def room(self) -> None:
        """The store takes a result of any size."""

    async def wait_until_reading(self) -> None:
        """The store never falls behind by more than the output that is kept."""

    async def answer(self, questions: Mapping[str, Question]) -> Mapping[str, Json]:
        # A key is never used twice in a task's life (ext-tasks, "Task Update Requests").
        keys = {f"{key}-{os.urandom(3).hex()}": key for key in questions}
        responses = await self._holder.ask({new: questions[old].request(self._redactor) for new, old in keys.items()})
        return {keys[key]: response for key, response in responses.items()}
