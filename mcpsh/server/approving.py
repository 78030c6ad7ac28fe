"""Approvals as clients see them: `mcpsh_approve`, and the requests that `mcpsh_jobs` lists."""

from contextlib import suppress

from mcpsh.calls import arguments
from mcpsh.calls.call import audit
from mcpsh.calls.context import CallContext
from mcpsh.calls.elicitation import APPROVE, NeedsInput, Question
from mcpsh.calls.failures import Failed, Failure, Success
from mcpsh.calls.paging import Budget
from mcpsh.jobs import record
from mcpsh.jobs.approvals import Approvals
from mcpsh.script.registry import APPROVE_TOOL
from mcpsh.script.specs import ToolSpec
from mcpsh.server.request import RequestContext


async def run_approve(ctx: CallContext, tool: ToolSpec, _completing: str | None) -> Success:
    """Run mcpsh_approve once. The decision is the user's answer, and no argument can stand in for it."""
    assert isinstance(ctx, RequestContext)
    approvals = Approvals(ctx.server.jobs)
    job = await approvals.find(arguments.bind(tool, ctx.arguments).values["id"], ctx.caller)
    message = f"Approve this call? Yes runs it, and no denies it.\n{await approvals.describe(job)}"
    question = Question(APPROVE, ["approve", message, "boolean"])
    if not (answer := next((each for each in ctx.elicitation.answers if each.words == question.words), None)):
        raise NeedsInput([question])
    if answer.value == "cancel":
        message = f"The user did not decide, so the request {job.id} is still open. Ask them how to go on."
        raise Failed(Failure("user_action_required", (message,)))
    audit(ctx)
    is_approved = answer.value == "true"
    job = await approvals.decide(job, ctx.caller, is_approved)
    if not is_approved:
        return Success(f"The user denied the request {job.id}, so {job.tool} did not run.", [])
    if not await approvals.start(job, has_last_word=True):
        raise Failed(record.outdated(job))
    return Success(
        f"The user approved the request {job.id}. {job.tool} now runs, and its requester gets the result.", []
    )


async def list_requests(ctx: RequestContext) -> str:
    """Return the requests that the caller may decide, as many as a model can read at once."""
    approvals, room, shown = Approvals(ctx.server.jobs), Budget().share(0.7).size, list[str]()
    waiting = await approvals.open_to(ctx.caller)
    for job in waiting:
        if room <= 0:
            shown.append(f"{len(waiting) - len(shown)} newer requests are not shown.")
            break
        with suppress(Failed):  # someone has just decided on it
            shown.append(f"Request: {job.id}, made at {record.timestamp(job.created)}\n{await approvals.describe(job)}")
            room -= len(shown[-1])
    heading = f"These calls wait for approval. To let the user decide on one, call {APPROVE_TOOL.name} with its id."
    return "\n\n".join([heading, *shown]) if shown else ""
