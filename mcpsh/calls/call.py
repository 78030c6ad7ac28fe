"""The call path. `run_tool` is the whole of one run, and `call_tool` is the loop and the record around it."""

import asyncio
import logging
import time
from collections.abc import Awaitable, Callable, Mapping
from functools import partial
from typing import NamedTuple, TypeVar

from mcpsh.base import log
from mcpsh.base.errors import McpshError, NotStarted
from mcpsh.base.jsontext import Json
from mcpsh.calls import failures
from mcpsh.calls.arguments import Arguments, validate
from mcpsh.calls.caller import CallRecord
from mcpsh.calls.classify import classify
from mcpsh.calls.context import CallContext
from mcpsh.calls.elicitation import MAX_ROUNDS, Elicitation, NeedsInput, supported_by
from mcpsh.calls.failures import Failed, Failure, Success
from mcpsh.calls.helpers import handle_helper
from mcpsh.calls.rendering import render, render_refusal
from mcpsh.calls.result import RunResult
from mcpsh.loading.script import LoadedScript, Tool
from mcpsh.script.specs import ToolSpec
from mcpsh.shell.pool import ShellGone
from mcpsh.shell.request import RunRequest

_MAX_SHELLS = 5


class Accepted(NamedTuple):
    """The outcome of a call that was stored as a job."""

    job_id: str


# An Elicitation has open questions, which the client answers in a new request.
Outcome = Success | Failure | Accepted | Elicitation
Runner = Callable[[CallContext, ToolSpec, str | None], Awaitable[Outcome]]  # `run_tool`, or a tool of our own
T = TypeVar("T", bound=Outcome)
_OUTCOME_NAMES = {Success: "ok", Elicitation: "input_required", Accepted: "accepted"}


async def run_tool(ctx: CallContext, spec: ToolSpec, completing: str | None) -> Success | Failure | Accepted:
    """Run a function once. Raises Failed, NotStarted, or NeedsInput if there is a question for the client."""
    with await ctx.script_for(spec) as script:
        ctx.script, tool = script, find_tool(script, spec, completing)
        authorize(ctx, tool.spec)  # a new shell has read the script again, so its guards may have changed
        if missing := tool.missing():
            raise Failed(failures.not_configured(tool.name, missing))
        if tool.spec.background and not ctx.is_job:
            return await accept_job(ctx, tool)
        with await ctx.slot_for(tool):
            await ctx.wait_until_reading()
            args = await validate(tool, ctx.arguments)  # after the queue, so that a path is checked just before its use
            ctx.elicitation.confirm(tool.spec, args.values)
            audit(ctx)
            exports: dict[str, str] = {}
            if tool.sandbox or tool.fetched or script.keeps_state:
                tool, exports = await for_caller(ctx, tool, completing)
            with tool.script:
                run = RunResult(ctx, tool)
                await execute(run_request(ctx, tool, args, exports), args, run)
                await run.finish()
        return render(ctx, run, await classify(run))


async def call_tool(
    ctx: CallContext, spec: ToolSpec, arguments: Json, completing: str | None = None, run: Runner = run_tool
) -> Outcome:
    """Call a tool, a prompt or a resource, or else the completer of its parameter `completing`. It never raises."""
    kind = "completion" if completing else spec.kind
    if spec.has_secret_params:
        ctx.hide_secret_arguments(spec, arguments)
    return await recorded(ctx, kind, spec.name, arguments, _run_until_done(ctx, spec, completing, run))


async def _run_until_done(ctx: CallContext, spec: ToolSpec, completing: str | None, run: Runner) -> Outcome:
    """Run the function, and run it again after each answer from the client and if its shell has died."""
    authorize(ctx, spec)
    if not ctx.is_job:  # a job was counted when it was accepted
        ctx.server.limiter.check_rate(ctx.caller.name, spec.name)
    dead_shells = 0
    while dead_shells < _MAX_SHELLS:
        try:
            return await run(ctx, spec, completing)
        except ShellGone:
            dead_shells += 1
        except NeedsInput as needed:
            ctx.elicitation.ask(spec.name, needed.questions, ctx.capabilities)
            if ctx.elicitation.rounds > MAX_ROUNDS:
                why = "a question needs a valid answer, and the same words in every replay"
                return failures.internal_error(spec.name, f"no result after {MAX_ROUNDS} rounds; {why}")
            if not (responses := await ctx.ask(ctx.elicitation.open)):
                return ctx.elicitation
            await ctx.elicitation.take_responses(responses)
    raise NotStarted(f"{_MAX_SHELLS} shells in a row ended before they could run it")


async def recorded(ctx: CallContext, kind: str, name: str, arguments: Json, work: Awaitable[T]) -> T | Failure:
    """Await the `work` of one call. Turn whatever goes wrong into a Failure, and report exactly one CallRecord."""
    ctx.kind, ctx.name, ctx.arguments = kind, name, arguments
    began = time.monotonic()
    outcome: T | Failure | None = None  # it stays None if the call is cancelled
    try:
        outcome = await work
    except Failed as failed:
        outcome = render_refusal(ctx, failed.failure)
    except NotStarted as error:
        outcome = render_refusal(
            ctx, failures.not_started(name, "retryable_transient_error", error.reason, 1, str(error))
        )
    except Exception as error:
        outcome = render_refusal(ctx, failures.internal_error(name, log.describe(error)))
    finally:
        asyncio.get_running_loop().call_soon(_report, ctx, outcome, time.monotonic() - began)  # the reply goes first
    return outcome


async def refuse(ctx: CallContext, kind: str, name: str, failure: Failure) -> Failure:
    """Record a call that fails before there is any function to run."""

    async def fail() -> Failure:
        raise Failed(failure)

    return await recorded(ctx, kind, name, {}, fail())


def find_tool(script: LoadedScript, spec: ToolSpec, completing: str | None) -> Tool:
    """Return the function to run, as this load of the script has it."""
    if not (tool := script.tool(spec.kind, spec.key)):
        raise McpshError(f"{spec.function} is no longer served by the script")
    return tool.completer(completing) if completing else tool


def authorize(ctx: CallContext, tool: ToolSpec) -> None:
    """Raise Failed unless the operator's flags and the caller's scopes allow this tool."""
    if reason := ctx.caller.refusal(tool):
        message = f"Tool unavailable: {tool.name}. Reason: {reason}. Use another tool, or tell the user."
        raise Failed(Failure("policy_blocked", (message,)))
    if not ctx.caller.has(tool.scopes):
        raise Failed(failures.out_of_scope(tool.name, tool.scopes))


def audit(ctx: CallContext) -> None:
    """Write a call's first audit record, once, before anything runs. Raises Failed if that cannot be done."""
    if not ctx.has_started:
        for check in ctx.server.before_run:
            check(ctx)
        ctx.has_started = True


async def accept_job(ctx: CallContext, tool: Tool) -> Accepted:
    """Check a call of a background tool as far as that can be done now, and store it as a job."""
    args = await validate(tool, ctx.arguments)
    ctx.elicitation.confirm(tool.spec, args.values)
    audit(ctx)
    if tool.spec.approval_scope:  # the approver must see what would run, with its defaults and repairs
        ctx.arguments = args.values
    return Accepted(await ctx.submit_job(tool))


async def for_caller(ctx: CallContext, tool: Tool, completing: str | None) -> tuple[Tool, dict[str, str]]:
    """Return the tool as the shell for its sandbox and caller has it, and the variables that depend on the caller."""
    from mcpsh.script import state  # a plain script does without it

    mount = next(each for each in ctx.server.mounts if each.has_loaded(tool.script))
    extras, caller = mount.extras_of(tool.script), ctx.caller
    try:
        values = {
            env.name: await extras.fetch(env, caller.name, caller.display_name, ctx.redactor) for env in tool.fetched
        }
        folder = state.make_folder(tool.script.declared, caller.name) if tool.script.keeps_state else None
        script = await extras.script_for(tool, caller.name, values, folder) if tool.sandbox else tool.script
    except NotStarted:
        raise
    except McpshError as error:
        raise Failed(failures.not_configured(tool.name, ())._replace(detail=str(error))) from None
    ctx.on_shell(script)
    visible = {name: value for name, value in values.items() if name not in script.withheld}
    visible |= {"MCP_STATE_DIR": str(folder.path)} if folder else {}
    return (tool if script is tool.script else find_tool(script, tool.spec, completing)), visible


def run_request(ctx: CallContext, tool: Tool, args: Arguments, for_this_caller: Mapping[str, str]) -> RunRequest:
    """Return what the worker needs: the function, and its arguments, answers and environment as variables."""
    spec, caller = tool.spec, ctx.caller
    variables = args.variables | ctx.elicitation.variables()
    if ctx.capabilities and (supported := supported_by(ctx.capabilities)):
        variables["__mcpsh_capabilities"] = " ".join(supported)
    if spec.wrapper:
        variables |= {"__mcpsh_wrapped": spec.function, "__mcpsh_wrapped_argument": args.as_json}
    scopes = " ".join(sorted(caller.grant.scopes)) if caller.grant else tool.owner_scopes
    exports = {**tool.exports, **for_this_caller, "MCP_CALLER": caller.display_name, "MCP_CALLER_SCOPES": scopes}
    for key, value in ctx.trace_context.items():
        if key.upper() not in variables:
            exports[key.upper()] = value
    try:
        changes_folder = tool.script.cwd_was_replaced()
    except OSError:
        raise Failed(failures.not_configured(tool.name, [f"the working directory {tool.script.cwd}"])) from None
    argument = spec.wrapper or args.as_json
    return RunRequest(ctx.id, tool.setup, argument, variables, exports, tool.timeout(ctx.is_job), changes_folder)


def execute(request: RunRequest, args: Arguments, run: RunResult) -> Awaitable[None]:
    """Run the function in a worker. For a legacy server with an edited core, that server's own main loop calls it."""
    script = run.tool.script
    if not script.main_loop:
        return script.shell.run(request, run, partial(handle_helper, run))
    from mcpsh.calls.through_loop import run_through_loop

    return run_through_loop(script.main_loop, request, args.values, run)


def _report(ctx: CallContext, outcome: Outcome | None, seconds: float) -> None:
    failure = outcome if isinstance(outcome, Failure) else None
    ctx.server.report(
        CallRecord(
            ctx.id,
            ctx.caller,
            ctx.kind,
            ctx.name,
            ctx.masked_arguments if ctx.secret_arguments else ctx.arguments,  # each log masks the server's secrets
            failure.code if failure else _OUTCOME_NAMES.get(type(outcome), "cancelled"),
            failure is not None,
            failure.kind.level if failure else logging.INFO,
            round(seconds * 1000, 1),
            ctx.status,
            ctx.redactor.mask_json(failure.detail) if failure else ctx.bash_error,  # bash carries on after some errors
            ctx.stderr,
            ctx.job_id,
            ctx.masked_answers if ctx.elicitation.answers else None,
            ctx.script,
            ctx.call_id,
            ctx.approver,
        )
    )
