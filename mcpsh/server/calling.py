"""The methods that run a function: tools/call, prompts/get, resources/read and completion/complete."""

from typing import Any

from mcpsh.base import jsontext, text
from mcpsh.base.jsontext import Json
from mcpsh.calls import elicitation, failures
from mcpsh.calls.agents import without_added
from mcpsh.calls.arguments import as_word
from mcpsh.calls.call import Accepted, Runner, audit, call_tool, recorded, refuse, run_tool
from mcpsh.calls.elicitation import Elicitation
from mcpsh.calls.failures import Failed, Failure, Success
from mcpsh.calls.paging import Budget
from mcpsh.calls.rendering import block_for, tool_result
from mcpsh.schema.patterns import MatchTimeout
from mcpsh.script.registry import APPROVE_TOOL, READ_TOOL
from mcpsh.script.specs import ToolSpec
from mcpsh.server import listing
from mcpsh.server.request import SCOPES_KEY, RecordedError, RequestContext
from mcpsh.wire import content, jsonrpc
from mcpsh.wire.jsonrpc import INVALID_PARAMS, RpcError

_MAX_COMPLETIONS = 100


async def tools_call(ctx: RequestContext) -> Json:
    """Call a tool. An unknown one is a protocol error, and all else a result (MCP server/tools, "Error Handling")."""
    name, settings = ctx.params["name"], ctx.server.settings
    of_a_script = ctx.server.registry.tools.get(name)
    if not (tool := of_a_script or listing.builtin_tools(ctx).get(name)):
        message = f"Unknown tool: {text.shorten(name, 200)}. Re-run tools/list and retry."
        failure = await refuse(ctx, "tool", name, Failure("unknown_tool", (message,)))
        if settings.unknown_tool == "result":
            return tool_result(ctx, ctx.revision, failure, ctx.id)
        raise RecordedError(INVALID_PARAMS, failure.messages[0])
    arguments = without_added(ctx.params.get("arguments") or {}, tool.input.written, settings.ignore_argument)
    verdict = await (_call(ctx, tool, arguments) if of_a_script else _call_builtin(ctx, tool, arguments))
    if isinstance(verdict, dict):
        return verdict
    return tool_result(ctx, ctx.revision, verdict, ctx.id, listing.shows_structure(tool, ctx.revision))


async def prompts_get(ctx: RequestContext) -> Json:
    prompt = _find(ctx, "prompt", ctx.params["name"])
    verdict = await _call(ctx, prompt, ctx.params.get("arguments") or {})
    if isinstance(verdict, dict):
        return verdict
    if isinstance(verdict, Failure):
        raise _as_error(ctx, verdict)
    messages = [{"role": item["role"], "content": block_for(item["content"], ctx.revision)} for item in verdict.items]
    printed = [{"role": "user", "content": content.text_block(verdict.text)}] if verdict.text else []
    return jsontext.present(description=prompt.description or None, messages=messages + printed)


async def resources_read(ctx: RequestContext) -> Json:
    uri = ctx.params["uri"]
    not_found = INVALID_PARAMS if ctx.revision.is_stateless else jsonrpc.RESOURCE_NOT_FOUND
    try:
        match = ctx.server.registry.resource_at(uri)
    except MatchTimeout as error:
        raise RpcError(INVALID_PARAMS, f"The URI is too long: {error}. Send a shorter one.") from None
    if not match:
        raise RpcError(not_found, f"Resource not found: {text.shorten(uri, 200)}", {"uri": uri})
    resource, arguments = match
    verdict = await _call(ctx, resource, arguments)
    if isinstance(verdict, dict):
        return verdict
    if isinstance(verdict, Failure):
        raise _as_error(ctx, verdict, not_found, uri=uri)
    blocks = (item["content"] for item in verdict.items)
    contents = [{**block["resource"], "uri": uri} for block in blocks if block["type"] == "resource"]
    printed = {"text": verdict.text} if verdict.base64 is None else {"blob": verdict.base64}
    hints = {"ttlMs": 0, "cacheScope": "private"} if ctx.revision.is_stateless else {}
    return {"contents": contents or [{"uri": uri, "mimeType": resource.mime_type or "text/plain", **printed}], **hints}


async def complete(ctx: RequestContext) -> Json:
    """Suggest the lines of the `@complete` function, or the `enum=` choices, that start with what was typed."""
    reference, name, typed = ctx.params["ref"], ctx.params["argument"]["name"], ctx.params["argument"]["value"]
    kind, key = ("prompt", "name") if reference["type"] == "ref/prompt" else ("resource", "uri")
    tool = _find(ctx, kind, reference.get(key) or "")
    if not ctx.caller.has(needed := tool.completer_scopes.get(name, tool.scopes)):
        failure = await refuse(ctx, "completion", tool.name, failures.out_of_scope(tool.name, needed))
        raise _step_up_error(ctx, failure) if ctx.caller.steps_up else _as_error(ctx, failure)
    if name in tool.completers:
        filled = ((ctx.params.get("context") or {}).get("arguments") or {}) | {name: typed}
        given = {each.name: filled[each.name] for each in tool.params if filled.get(each.name) or each.name == name}
        outcome = await call_tool(ctx, tool, given, completing=name)
        choices = outcome.text.splitlines() if isinstance(outcome, Success) else []
    else:
        choices = [
            as_word(choice) for each in tool.params if each.name == name for choice in each.schema.get("enum", ())
        ]
    values = [choice for choice in dict.fromkeys(choices) if choice and choice.lower().startswith(typed.lower())]
    has_more = len(values) > _MAX_COMPLETIONS
    return {"completion": {"values": values[:_MAX_COMPLETIONS], "total": len(values), "hasMore": has_more}}


async def _call(
    ctx: RequestContext, tool: ToolSpec, arguments: Json, run: Runner = run_tool
) -> Success | Failure | Json:
    """Make the call and return its verdict. For a question or a job, return the finished result instead."""
    server = ctx.server
    if ctx.revision.is_stateless and (sealed := ctx.params.get("requestState")) is not None:
        try:
            await _resume(ctx, tool, arguments, sealed)
        except elicitation.BadState as error:
            message = f"The requestState {error}. For a new call, send the request without it and its inputResponses."
            raise RpcError(INVALID_PARAMS, message) from None
        except Failed as failed:
            return await refuse(ctx, tool.kind, tool.name, failed.failure)
    outcome = Accepted(ctx.elicitation.job) if ctx.elicitation.job else await call_tool(ctx, tool, arguments, run=run)
    for output in ctx.spooled if server.shares_output else ():
        await server.jobs.share(output, ctx.caller)
    if isinstance(outcome, Success):
        return outcome
    if isinstance(outcome, Failure):
        if outcome.missing_capabilities and ctx.revision.is_stateless:
            data = {"requiredCapabilities": outcome.missing_capabilities}
            raise RecordedError(jsonrpc.MISSING_CAPABILITY, outcome.messages[0], data)
        if outcome.needed_scopes and ctx.caller.steps_up:
            raise _step_up_error(ctx, outcome)
        return outcome
    if isinstance(outcome, Elicitation):
        requests = {key: question.request(ctx.redactor) for key, question in outcome.open.items()}
        result: Json = {"resultType": "input_required", "inputRequests": requests}
    else:
        from mcpsh.server import jobs

        result = await jobs.result_for_call(ctx, outcome.job_id)
        ctx.elicitation.job = outcome.job_id  # a retry must find this job, and not start another
    if "inputRequests" in result:
        ctx.elicitation.call_id = ctx.id
        result["requestState"] = elicitation.seal(ctx.elicitation, server.state_key, _subject(ctx, tool, arguments))
    return result


async def _resume(ctx: RequestContext, tool: ToolSpec, arguments: Json, sealed: str) -> None:
    """Take up a call's questions from its `requestState`, which is good only once. Raises BadState or Failed."""
    ctx.elicitation, state = elicitation.unseal(sealed, ctx.server.state_key, _subject(ctx, tool, arguments))
    # A state that names a job starts nothing, and the job itself takes each of its answers only once.
    if not ctx.elicitation.job and not await ctx.server.use_state(state, tool.name):
        raise elicitation.BadState("has been used already, so its call may have run")
    ctx.id = ctx.elicitation.call_id or ctx.id
    await ctx.elicitation.take_responses(ctx.params.get("inputResponses") or {})


async def _call_builtin(ctx: RequestContext, tool: ToolSpec, arguments: Json) -> Success | Failure | Json:
    """Call one of mcpsh's own tools, which need no script."""
    if tool is APPROVE_TOOL:
        from mcpsh.server.approving import run_approve

        return await _call(ctx, tool, arguments, run_approve)
    if tool is not READ_TOOL:
        from mcpsh.server import jobs

        return await jobs.call_job_tool(ctx, tool, arguments)
    from mcpsh.calls import read_tool

    async def read() -> Success:
        server = ctx.server
        audit(ctx)
        elsewhere = server.jobs.find_output if server.shares_output or server.registry.background else None
        return await read_tool.read(
            server.spool, elsewhere, ctx.caller, Budget.of(server.settings.max_output), arguments
        )

    return await recorded(ctx, "tool", tool.name, arguments, read())


def _subject(ctx: RequestContext, tool: ToolSpec, arguments: Json) -> Json:
    """Return what a `requestState` is good for (MCP 2026-07-28 basic/patterns/mrtr, "Server Requirements")."""
    return {"server": ctx.server.registry.name, "caller": ctx.caller.name, tool.kind: tool.key, "arguments": arguments}


def _find(ctx: RequestContext, kind: str, key: str) -> ToolSpec:
    if tool := ctx.server.registry.find(kind, key):
        return tool
    raise RpcError(INVALID_PARAMS, f"Unknown {kind}: {text.shorten(key, 200)}. Re-run {kind}s/list and retry.")


def _step_up_error(ctx: RequestContext, failure: Failure) -> RpcError:
    """Return the error that tells a client which scopes to ask for. HTTP sends it as a 403."""
    return _as_error(ctx, failure, INVALID_PARAMS, **{SCOPES_KEY: list(failure.needed_scopes)})


def _as_error(ctx: RequestContext, failure: Failure, not_found: int = INVALID_PARAMS, **data: Any) -> RpcError:
    """Return a failure as a JSON-RPC error with the same facts, for prompts and resources, which have no `isError`."""
    code = {"invalid_input": INVALID_PARAMS, "resource_not_found": not_found}.get(failure.code, jsonrpc.INTERNAL_ERROR)
    return RecordedError(code, "\n".join(failure.messages), {**data, failures.META_KEY: failure.meta(ctx.id)})
