"""A second person's approval. A call of an `@approve` tool is a job that stays pending until another caller decides.

A decision only changes the record. A server then starts an approved job, if it has the job's code and settings.
"""

import logging
import time
from contextlib import suppress
from functools import partial

from mcpsh.base import jsontext, text
from mcpsh.base.errors import McpshError
from mcpsh.base.jsontext import Json
from mcpsh.base.waiting import in_thread
from mcpsh.calls.caller import Caller, CallRecord
from mcpsh.calls.elicitation import ASK
from mcpsh.calls.failures import Failed, Failure, out_of_scope
from mcpsh.jobs import record
from mcpsh.jobs.record import Job, JobResult, State
from mcpsh.jobs.runner import caller_of
from mcpsh.jobs.service import JobService
from mcpsh.jobs.versions import is_unchanged

_ADOPTION_SECONDS = 5.0  # how long an approved job is left to other servers, which may have its version


class _TooLate(Exception):
    """Someone else has changed the job's state first."""


class Approvals:
    """The requests for approval in a server's store. Its methods raise Failed."""

    def __init__(self, jobs: JobService) -> None:
        self._jobs = jobs

    async def open_to(self, caller: Caller) -> list[Job]:
        """Return the pending requests that a caller may decide, the oldest first."""
        pending = (job for job in await self._jobs.in_states(State.PENDING) if self._is_ours(job, caller))
        allowed = (job for job in pending if job.caller != caller.name and caller.has([job.approval_scope or ""]))
        return sorted(allowed, key=lambda job: job.created)

    async def find(self, id: str, caller: Caller) -> Job:
        """Return a request that a caller may decide now, or raise Failed with the reason why they may not."""
        job = await self._jobs.find(id, caller, to_approve=True)
        if not job.approval_scope:
            raise Failed(Failure("invalid_input", (f"The job {job.id} needs no approval.",)))
        if job.caller == caller.name:
            message = f"Nobody decides on their own call. Ask someone else who has the scope {job.approval_scope}."
            raise Failed(Failure("permission_denied", (message,)))
        if not caller.has([job.approval_scope]):
            raise Failed(out_of_scope(f"Approving {job.tool}", [job.approval_scope]))
        if not (caller.sees_all_jobs or self._is_ours(job, caller)):
            message = f"The request {job.id} was made on a server with other callers or tools. Decide on it there."
            raise Failed(Failure("permission_denied", (message,)))
        if job.state != State.PENDING:
            raise Failed(_no_longer_open(job))
        return job

    async def describe(self, job: Job) -> str:
        """Return who asks for what, in full. Each value is JSON on one line, so none can pass for a line of ours."""
        request = await self._request_of(job)
        caller = caller_of(job, request)
        name = caller.name if caller.display_name == caller.name else f"{caller.display_name} ({caller.name})"
        lines = [f"Requester: {name}", f"Tool: {job.tool}"]
        lines.append(f"Arguments: {jsontext.compact_digits(request['arguments'])}")
        if answers := {each["words"][0]: each["value"] for each in request["answers"] if each["helper"] == ASK}:
            lines.append(f"Answers: {jsontext.compact(answers)}")
        return "\n".join(map(_visible, lines))

    async def decide(self, job: Job, approver: Caller, is_approved: bool) -> Job:
        """Record a decision on a pending job. Of several at once, only the first counts."""
        request = await self._request_of(job)
        message = f"{text.one_line(approver.display_name)} denied this call of {job.tool}, so it did not run."
        denial = Failure("permission_denied", (f"{message} Tell the user, and do not call it again unless they ask.",))
        state = State.APPROVED if is_approved else State.COMPLETED
        with suppress(_TooLate):
            job = await self._jobs.in_store(self._move, job, state, denial, approver.name)
            self._report(job, request, None if is_approved else denial)
            return job
        raise Failed(_no_longer_open(await self._jobs.find(job.id, approver, to_approve=True)))

    async def start(self, job: Job, has_last_word: bool) -> bool:
        """Queue an approved job, and return True. If its code or settings are not ours, fail it instead."""
        tool = self._jobs.tool_for(job)
        is_runnable = await in_thread(is_unchanged, tool.script) if tool else False
        with suppress(_TooLate):  # another server has it
            if tool and is_runnable:
                with suppress(Failed):  # the process for jobs has loaded other code
                    with suppress(McpshError):  # the next look tries again
                        await self._jobs.enqueue(job, tool, partial(self._move, job, State.QUEUED))
                    return True
            if has_last_word or time.time() - job.updated > _ADOPTION_SECONDS:
                request, stale = await self._request_of(job), record.outdated(job)
                self._report(await self._jobs.in_store(self._move, job, State.COMPLETED, stale), request, stale)
            return False
        return True

    async def start_approved(self) -> None:
        """Start the jobs that were approved elsewhere, such as on the command line."""
        for job in await self._jobs.in_states(State.APPROVED):
            if self._is_ours(job, self._jobs.operator):
                await self.start(job, has_last_word=False)

    def _is_ours(self, job: Job, caller: Caller) -> bool:
        """Return whether a request is this server's business. Others of the same script may share its store."""
        tool = self._jobs.server.registry.tools.get(job.tool)
        has_its_callers = self._jobs.has_workers or job.admitted_by in (None, self._jobs.admits_by)
        return has_its_callers and not (tool and caller.refusal(tool))

    def _move(self, job: Job, state: State, failure: Failure | None = None, approver: str | None = None) -> Job:
        """Give a job its next state, with this failure if that completes it. Raises _TooLate. This blocks."""
        was_in_time = False

        def move(now: Job) -> Job:
            nonlocal was_in_time
            was_in_time = now.state == job.state
            return now._replace(state=state, approver=approver or now.approver) if was_in_time else now

        if (moved := self._jobs.store.change(job.id, move, failure and JobResult(failure))) and was_in_time:
            return moved
        raise _TooLate

    async def _request_of(self, job: Job) -> Json:
        if request := await self._jobs.in_store(self._jobs.store.document, job.id, "request"):
            return request
        now = await self._jobs.in_store(self._jobs.store.get, job.id)
        raise Failed(_no_longer_open(now or job))

    def _report(self, job: Job, request: Json, failure: Failure | None) -> None:
        """Record what became of a request, as a record of the call that made it."""
        caller, arguments = caller_of(job, request), request["arguments"]
        outcome = failure.code if failure else "approved"
        said = CallRecord(
            job.id, caller, "tool", job.tool, arguments, outcome, bool(failure), logging.INFO, 0, None, None, "", None
        )
        self._jobs.server.report(said._replace(call_id=request["call_id"], approver=job.approver))


def _visible(line: str) -> str:
    """Escape each character that a reader would not see, such as a line break or a zero-width space."""
    return "".join(each if each.isprintable() else jsontext.compact_ascii(each)[1:-1] for each in line)


def _no_longer_open(job: Job) -> Failure:
    if job.approver:
        cause = "has been denied" if job.outcome == "permission_denied" and not job.has_started else "has been approved"
    else:
        cause = "was cancelled" if job.state == State.CANCELLED else "has expired"
    return Failure("stale_state", (f"The request {job.id} {cause} already, so nothing was changed.",))
