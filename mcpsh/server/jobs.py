"""Jobs as clients see them.

A client that declares the tasks extension (modelcontextprotocol/ext-tasks) gets a task. Any other gets the job's
result if that comes in time, and otherwise a handle for mcpsh_wait and mcpsh_cancel.
"""

import logging
from contextlib import suppress

from mcpsh.base import jsontext
from mcpsh.base.jsontext import Json
from mcpsh.calls import arguments, elicitation, failures, paging
from mcpsh.calls.call import audit, recorded
from mcpsh.calls.caller import RequestRecord
from mcpsh.calls.failures import Failed, Failure, Success
from mcpsh.calls.paging import Budget
from mcpsh.calls.rendering import tool_result
from mcpsh.jobs.record import MAX_OUTPUT_BYTES, Job, State, line_of, status_of, timestamp, without_a_result
from mcpsh.script.registry import CANCEL_TOOL, JOBS_TOOL, WAIT_TOOL
from mcpsh.script.specs import ToolSpec
from mcpsh.server.approving import list_requests
from mcpsh.server.request import RequestContext
from mcpsh.wire import jsonrpc
from mcpsh.wire.jsonrpc import RpcError
from mcpsh.wire.protocol import TASKS

_TASK_STATUSES: dict[str, str] = {  # in any other state a task is working
    State.ASKING: "input_required",
    State.COMPLETED: "completed",  # also with isError
    State.CANCELLED: "cancelled",
    State.LOST: "failed",
}
_POLL_MS = 500
_JOB_KEY = "mcpsh/job"
_CANCEL_SECONDS = 5.0


async def result_for_call(ctx: RequestContext, job_id: str) -> Json:
    """Return the result of a call that was just accepted as a job, or of a retry that brings answers for one."""
    if not ctx.job:
        return await call_job_tool(ctx, WAIT_TOOL, {"id": job_id})
    if ctx.takes_tasks:
        return {"resultType": "task", **_task_summary(ctx.job)}
    tool = ctx.server.registry.tools.get(ctx.name)
    stated = tool.job_wait if tool else None
    return await _follow(ctx, ctx.job, 0, ctx.server.settings.job_wait if stated is None else stated)


async def call_job_tool(ctx: RequestContext, tool: ToolSpec, given: Json) -> Json:
    """Return the result of mcpsh_jobs, mcpsh_cancel or mcpsh_wait."""
    jobs, longest = ctx.server.jobs, ctx.server.settings.job_wait
    of_job: Json = {}

    async def work() -> Success:
        audit(ctx)
        values = arguments.bind(tool, given).values
        if tool is JOBS_TOOL:
            lines = ["  ".join(line_of(job)) for job in await jobs.latest(ctx.caller)]
            requests = await list_requests(ctx) if ctx.server.registry.approval_scopes else ""
            return Success("\n\n".join(filter(None, ["\n".join(lines), requests])) or "There are no jobs.", [])
        job = await jobs.find(values["id"], ctx.caller)
        if tool is CANCEL_TOOL:
            return Success(await _cancel(ctx, job), [])
        of_job.update(await _follow(ctx, job, values["offset"], min(values.get("seconds", longest), longest)))
        return Success("", [])

    verdict = await recorded(ctx, "tool", tool.name, given, work())
    return of_job or tool_result(ctx, ctx.revision, verdict, ctx.id)


async def serve_task(ctx: RequestContext) -> Json:
    """Handle tasks/get, tasks/update or tasks/cancel."""
    _require_tasks(ctx)
    jobs, method, id = ctx.server.jobs, ctx.request.method, ctx.params["taskId"]
    try:
        job = await jobs.find(id, ctx.caller)
        if method == "tasks/get":
            return await _task_in_full(ctx, job)
        await (jobs.answer(job, ctx.params["inputResponses"]) if method == "tasks/update" else jobs.cancel(job))
    except Failed as failed:
        failure = failed.failure
        if failure.kind.level <= logging.INFO:
            raise RpcError(jsonrpc.INVALID_PARAMS, failure.messages[0]) from None
        ctx.server.log.write(failure.kind.level, method, outcome=failure.code, detail=failure.detail)
        data = {failures.META_KEY: failure.meta(id[:40])}
        raise RpcError(jsonrpc.INTERNAL_ERROR, failure.messages[0], data) from None
    ctx.server.report(RequestRecord(ctx.caller.name, ctx.caller.origin, "ok", method, job=job.id))
    return {}


async def find_tasks(ctx: RequestContext, ids: list[str]) -> list[Job]:
    """Return those of the jobs that exist and are the caller's."""
    _require_tasks(ctx)
    found = []
    for id in dict.fromkeys(ids):
        with suppress(Failed):
            found.append(await ctx.server.jobs.find(id, ctx.caller))
    return found


async def notify_of_task(ctx: RequestContext, first: Job, tag: Json) -> None:
    """Tell a subscriber of a task as it is now, and then of each change until it is over."""
    last = None
    async for job in ctx.server.jobs.watcher.follow(first):
        with suppress(Failed):
            if last != (seen := (job.state, status_of(job), list(job.questions))):
                ctx.notify("notifications/tasks", {**await _task_in_full(ctx, job), **tag})
                last = seen
            if job.is_final:
                return


def _require_tasks(ctx: RequestContext) -> None:
    if not ctx.takes_tasks:
        message = f"This needs a client that declares the extension {TASKS}."
        raise RpcError(jsonrpc.MISSING_CAPABILITY, message, {"requiredCapabilities": {"extensions": {TASKS: {}}}})


def _task_summary(job: Job) -> Json:
    return jsontext.present(
        taskId=job.id,
        status=_TASK_STATUSES.get(job.state, "working"),
        statusMessage=status_of(job),
        createdAt=timestamp(job.created),
        lastUpdatedAt=timestamp(job.updated),
        ttlMs=round((job.updated - job.created + job.ttl) * 1000),  # it counts from the start, so it grows as it runs
        pollIntervalMs=_POLL_MS,
    )


async def _task_in_full(ctx: RequestContext, job: Job) -> Json:
    task = _task_summary(job)
    if job.state == State.ASKING:
        return task | {"inputRequests": dict(job.questions)}
    if job.state == State.LOST:
        failure = without_a_result(job)
        error = {"code": jsonrpc.INTERNAL_ERROR, "message": failure.messages[0]}
        return task | {"error": error | {"data": {failures.META_KEY: failure.meta(job.id)}}}
    if job.state == State.COMPLETED:
        verdict = (await ctx.server.jobs.result(job)).verdict
        return task | {"result": {"resultType": "complete", **tool_result(ctx, ctx.revision, verdict, job.id, True)}}
    return task


async def _cancel(ctx: RequestContext, first: Job) -> str:
    async for job in ctx.server.jobs.watcher.follow(await ctx.server.jobs.cancel(first), _CANCEL_SECONDS):
        if job.is_final:
            break
    if job.state == State.CANCELLED and not first.is_final:
        return f"The job {job.id} was cancelled." + " Its work may be partly done." * job.has_started
    if job.is_final:
        return f"The job {job.id} was already over: {status_of(job)}."
    return f"The job {job.id} is being cancelled. Call {WAIT_TOOL.name} to see it end."


async def _follow(ctx: RequestContext, first: Job, offset: int, seconds: float) -> Json:
    """Wait for a job, and return its result, its questions or else a handle. A store that fails leaves the handle."""
    jobs = ctx.server.jobs
    if responses := ctx.params.get("inputResponses"):
        with suppress(Failed):  # then they are asked for again
            await jobs.answer(first, responses)
            first = await jobs.find(first.id, ctx.caller)
    async for job in jobs.watcher.follow(first, seconds):
        with suppress(Failed):
            if job.is_final:
                return await _final_result(ctx, job)
            if job.progress:
                ctx.progress(job.progress["done"], job.progress.get("total"), job.progress.get("message"))
            if job.questions and not any(elicitation.missing_for(q, ctx.capabilities) for q in job.questions.values()):
                if ctx.revision.is_stateless:
                    return {"resultType": "input_required", "inputRequests": dict(job.questions)}
                await _relay_questions(ctx, job)
        if ctx.server.is_stopping:
            break
    return await _handle(ctx, job, offset)


async def _relay_questions(ctx: RequestContext, job: Job) -> None:
    """Ask a handshake client the job's questions. One that gives no answer has declined."""
    for key, request in job.questions.items():
        response = await ctx.send_request(request)
        if response is None and ctx.session.input_ended.is_set():
            return
        await ctx.server.jobs.answer(job, {key: response if isinstance(response, dict) else {"action": "cancel"}})


async def _final_result(ctx: RequestContext, job: Job) -> Json:
    verdict = (await ctx.server.jobs.result(job)).verdict if job.state == State.COMPLETED else without_a_result(job)
    failure, revision = verdict if isinstance(verdict, Failure) else None, ctx.revision
    level, outcome = (failure.kind.level, failure.code) if failure else (logging.INFO, "ok")
    ctx.server.log.write(level, "job", tool=job.tool, outcome=outcome, id=job.id, detail=failure and failure.detail)
    # Handshake clients take only an object as structured content.
    is_object = isinstance(verdict, Success) and all(isinstance(value, dict) for value in verdict.structured)
    return tool_result(ctx, revision, verdict, job.id, revision.is_stateless or (revision.has_structure and is_object))


async def _handle(ctx: RequestContext, job: Job, offset: int) -> Json:
    """Return the result that says that a job goes on, with its output from `offset`."""
    offset, page = min(offset, job.output_size), Budget().share(0.7)
    try:
        data = await ctx.server.jobs.output(job, offset, page.size + 4)
    except Failed:
        data = b""
    shown = paging.head_of(data, page) if data else b""
    next_call = jsontext.compact({"id": job.id, "offset": offset + len(shown)})
    said = (
        f"{job.tool} has not finished. It goes on as the job {job.id}, which is {status_of(job)}. "
        f"Do not start it again. For more of its output, and then its result, call {WAIT_TOOL.name} with "
        f"{next_call}. To stop it, call {CANCEL_TOOL.name} with that id."
    )
    if job.output_size >= MAX_OUTPUT_BYTES - 3 and offset + len(shown) == job.output_size:
        said += " No more of its output is kept until it ends."
    is_all = offset + len(shown) == job.output_size
    if output := (shown.decode(errors="replace") + job.last_line * is_all).rstrip():
        said += f"\n\n{'New output' if offset else 'Output so far'}:\n{output}"
    if job.stderr:
        said += f"\n\nThe end of its stderr so far:\n{job.stderr}"
    return tool_result(ctx, ctx.revision, Success(said, []), job.id) | {"_meta": {_JOB_KEY: {"id": job.id}}}
