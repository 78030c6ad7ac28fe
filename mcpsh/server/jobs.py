"""The tasks extension: a job as a client that declares it sees one (modelcontextprotocol/ext-tasks).

A job for a client without the tasks extension: its result if that comes in time, and otherwise a handle.
"""

import logging
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path

import anyio

from mcpsh.base import jsontext
from mcpsh.base.jsontext import Json
from mcpsh.calls import arguments, elicitation, failures, paging
from mcpsh.calls.call import Call, JobSpec
from mcpsh.calls.classify import Success
from mcpsh.calls.events import RequestEnded
from mcpsh.calls.failures import Failed, Failure
from mcpsh.calls.paging import Budget
from mcpsh.jobs.executor import LOOK_SECONDS, MOST_OUTPUT_BYTES
from mcpsh.jobs.record import Job, State, line_of, status_of, timestamp, without_a_result
from mcpsh.script.registry import CANCEL_TOOL, JOBS_TOOL, WAIT_TOOL
from mcpsh.script.specs import ToolSpec
from mcpsh.server import results
from mcpsh.server.exchange import Exchange
from mcpsh.wire import jsonrpc
from mcpsh.wire.jsonrpc import RpcError
from mcpsh.wire.protocol import TASKS

_STATUSES = {
    State.QUEUED: "working",
    State.RUNNING: "working",
    State.ASKING: "input_required",
    State.COMPLETED: "completed",  # also with isError
    State.CANCELLED: "cancelled",
    State.LOST: "failed",
}
_POLL_MS = 500


def missing_extension() -> RpcError:
    message = f"This needs a client that declares the extension {TASKS}."
    return RpcError(jsonrpc.MISSING_CAPABILITY, message, {"requiredCapabilities": {"extensions": {TASKS: {}}}})


def task_created(job: Job) -> Json:
    return {"resultType": "task", **_summary(job)}


async def serve_task(exchange: Exchange) -> Json:
    """tasks/get, tasks/update or tasks/cancel."""
    with _as_rpc_errors(exchange):
        job = await exchange.jobs.find(exchange.params["taskId"], exchange.caller)
        if exchange.request.method == "tasks/get":
            return await _detailed(exchange, job)
        if exchange.request.method == "tasks/update":
            await exchange.jobs.answer(job, exchange.params["inputResponses"])
        else:
            await exchange.jobs.cancel(job)
        caller = exchange.caller
        exchange.server.report(RequestEnded(caller.name, caller.origin, "ok", exchange.request.method, job=job.id))
        return {}


async def known_among(exchange: Exchange, ids: list[str]) -> list[str]:
    if not exchange.takes_tasks:
        raise missing_extension()
    known = []
    for id in dict.fromkeys(ids):
        with suppress(Failed):
            known.append((await exchange.jobs.find(id, exchange.caller)).id)
    return known


async def notify_of(exchange: Exchange, ids: list[str], tag: Json) -> None:
    """Each task as it is now, and then each change until it is over."""
    last: dict[str, object] = dict.fromkeys(ids)
    while last:
        for id in list(last):
            try:
                job = await exchange.jobs.find(id, exchange.caller)
                if last[id] != (seen := (job.state, status_of(job), list(job.questions))):
                    exchange.notify("notifications/tasks", {**await _detailed(exchange, job), **tag})
                    last[id] = seen
                if job.is_final:
                    del last[id]
            except Failed as failed:
                if failed.failure.code == "resource_not_found":  # a store that fails may be back for the next look
                    del last[id]
        await anyio.sleep(_POLL_MS / 2000)


@contextmanager
def _as_rpc_errors(exchange: Exchange) -> Iterator[None]:
    if not exchange.takes_tasks:
        raise missing_extension()
    try:
        yield
    except Failed as failed:
        failure, log = failed.failure, exchange.server.log
        if failure.outcome.level <= logging.INFO:
            raise RpcError(jsonrpc.INVALID_PARAMS, failure.messages[0]) from None
        log.write(failure.outcome.level, exchange.request.method, outcome=failure.code, detail=failure.detail)
        raise RpcError(
            jsonrpc.INTERNAL_ERROR,
            failure.messages[0],
            {failures.META_KEY: failure.meta(exchange.params["taskId"][:40])},
        ) from None


def _summary(job: Job) -> Json:
    """Its time to live counts from its creation, and grows for as long as it runs."""
    return jsontext.present(
        taskId=job.id,
        status=_STATUSES[State(job.state)],
        statusMessage=status_of(job),
        createdAt=timestamp(job.created),
        lastUpdatedAt=timestamp(job.updated),
        ttlMs=round((job.updated - job.created + job.ttl) * 1000),
        pollIntervalMs=_POLL_MS,
    )


async def _detailed(exchange: Exchange, job: Job) -> Json:
    task = _summary(job)
    if job.state == State.ASKING:
        return task | {"inputRequests": dict(job.questions)}
    if job.state == State.LOST:
        failure = without_a_result(job)
        error = {"code": jsonrpc.INTERNAL_ERROR, "message": failure.messages[0]}
        return task | {"error": error | {"data": {failures.META_KEY: failure.meta(job.id)}}}
    if job.state == State.COMPLETED:
        ended = await exchange.jobs.result(job)
        return task | {"result": {"resultType": "complete", **results.of_tool(exchange, ended.verdict, job.id, True)}}
    return task


_JOB_KEY = "mcpsh/job"
_CANCEL_SECONDS = 5.0


async def begin(exchange: Exchange, handover: JobSpec) -> Job:
    """Raises Failed."""
    entry = handover.entry
    if entry.background == "required" and not exchange.takes_tasks:
        message = f"{entry.name} runs only as a task, and this client does not support the extension {TASKS}."
        hint = "Do not retry. Tell the user that it needs another client."
        missing: Json = {"extensions": {TASKS: {}}}
        raise Failed(Failure("capability_unsupported", (message,), hint=hint, missing_capabilities=missing))
    return await exchange.jobs.submit(handover)


async def first_reply(exchange: Exchange, job: Job) -> Json:
    return task_created(job) if exchange.takes_tasks else await follow(exchange, job, 0, exchange.settings.job_wait)


async def resume(exchange: Exchange, id: str) -> Json:
    """For the retry of a call that brings answers for its job."""
    return await call_own_tool(exchange, WAIT_TOOL, {"id": id})


async def call_own_tool(exchange: Exchange, entry: ToolSpec, given: Json) -> Json:
    jobs, call = exchange.jobs, Call(exchange.server.host, exchange, "tool", entry.name, given)
    reply: Json = {}

    async def work() -> Success:
        values = arguments.bind(entry, given, lambda: arguments.Roots(Path(), {})).values
        if entry is JOBS_TOOL:
            lines = ["  ".join(line_of(job)) for job in await jobs.latest(exchange.caller)]
            return Success("\n".join(lines) or "There are no jobs.", [])
        job = await jobs.find(values["id"], exchange.caller)
        if entry is CANCEL_TOOL:
            return Success(await _cancel(exchange, job), [])
        longest = exchange.settings.job_wait
        reply.update(await follow(exchange, job, values["offset"], min(values.get("seconds", longest), longest)))
        return Success("", [])

    verdict = await call.perform_our_own(work)
    return reply or results.of_tool(exchange, verdict, call.id)


async def _cancel(exchange: Exchange, job: Job) -> str:
    was_over, job = job.is_final, await exchange.jobs.cancel(job)
    with anyio.move_on_after(_CANCEL_SECONDS):
        while not job.is_final:
            await anyio.sleep(LOOK_SECONDS / 2)
            job = await exchange.jobs.find(job.id, exchange.caller)
    if job.state == State.CANCELLED and not was_over:
        return f"The job {job.id} was cancelled." + " Its work may be partly done." * bool(job.holder)
    if job.is_final:
        return f"The job {job.id} was already over: {status_of(job)}."
    return f"The job {job.id} is being cancelled. Call {WAIT_TOOL.name} to see it end."


async def follow(exchange: Exchange, job: Job, offset: int, seconds: float) -> Json:
    """A tool's result, or in 2026-07-28 the job's questions. A store that fails meanwhile still leaves the handle."""
    jobs, deadline, pause = exchange.jobs, anyio.current_time() + seconds, 0.02
    if responses := exchange.params.get("inputResponses"):
        with suppress(Failed):  # then they are asked for again
            await jobs.answer(job, responses)
            job = await jobs.find(job.id, exchange.caller)
    while True:
        with suppress(Failed):
            if job.is_final:
                return await _final(exchange, job)
            if job.progress:
                exchange.progress(job.progress["done"], job.progress.get("total"), job.progress.get("message"))
            lacking = any(elicitation.missing_for(each, exchange.capabilities) for each in job.questions.values())
            if job.questions and not lacking:
                if exchange.revision.is_stateless:
                    return {"resultType": "input_required", "inputRequests": dict(job.questions)}
                await _ask(exchange, job)
        if (left := deadline - anyio.current_time()) <= 0 or exchange.server.is_stopping:
            return await _handle(exchange, job, offset)
        await anyio.sleep(min(pause, left))
        pause = min(pause * 1.3, LOOK_SECONDS)
        with suppress(Failed):
            job = await jobs.find(job.id, exchange.caller)


async def _ask(exchange: Exchange, job: Job) -> None:
    """The runner judges the answers. A client that gives none has declined."""
    for key, request in job.questions.items():
        response = await exchange.ask(request)
        if response is None and exchange.session.has_ended:
            return
        await exchange.jobs.answer(job, {key: response if isinstance(response, dict) else {"action": "cancel"}})


async def _final(exchange: Exchange, job: Job) -> Json:
    verdict = (await exchange.jobs.result(job)).verdict if job.state == State.COMPLETED else without_a_result(job)
    failure, log = verdict if isinstance(verdict, Failure) else None, exchange.server.log
    level, outcome = (failure.outcome.level, failure.code) if failure else (logging.INFO, "ok")
    log.write(level, "job", tool=job.tool, outcome=outcome, id=job.id, detail=failure and failure.detail)
    # Handshake clients take only an object there.
    is_object = isinstance(verdict, Success) and all(isinstance(value, dict) for value in verdict.structured)
    revision = exchange.revision
    return results.of_tool(exchange, verdict, job.id, revision.is_stateless or (revision.has_structure and is_object))


async def _handle(exchange: Exchange, job: Job, offset: int) -> Json:
    offset, page = min(offset, job.output_size), Budget().share(0.9)
    try:
        data = await exchange.jobs.output(job, offset, page.size + 4)
    except Failed:
        data = b""
    shown = paging.head_of(data, page) if data else b""
    next_call = jsontext.compact({"id": job.id, "offset": offset + len(shown)})
    said = (
        f"{job.tool} has not finished. It goes on as the job {job.id}, which is {status_of(job)}. "
        f"Do not start it again. For more of its output, and then its result, call {WAIT_TOOL.name} with "
        f"{next_call}. To stop it, call {CANCEL_TOOL.name} with that id."
    )
    if job.output_size >= MOST_OUTPUT_BYTES - 3 and offset + len(shown) == job.output_size:
        said += " No more of its output is kept until it ends."
    heading = "New output" if offset else "Output so far"
    said += f"\n\n{heading}:\n{shown.decode(errors='replace').rstrip()}" if shown.strip() else ""
    return results.of_tool(exchange, Success(said, []), job.id) | {"_meta": {_JOB_KEY: {"id": job.id}}}
