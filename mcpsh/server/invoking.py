"""The methods that run a function."""

from collections.abc import Callable
from functools import partial
from typing import Any

from mcpsh.base import jsontext, text
from mcpsh.base.jsontext import Json
from mcpsh.calls import elicitation, failures, read_tool
from mcpsh.calls.agents import without_added
from mcpsh.calls.call import Accepted, Call, JobSpec, suggest
from mcpsh.calls.classify import Success
from mcpsh.calls.elicitation import Elicitation
from mcpsh.calls.failures import Failure
from mcpsh.calls.paging import Budget
from mcpsh.schema.patterns import OutOfTime
from mcpsh.script.registry import READ_TOOL
from mcpsh.script.specs import ToolSpec
from mcpsh.server import listing, results
from mcpsh.server.exchange import Exchange, FailedCall
from mcpsh.server.scoping import SCOPES_KEY
from mcpsh.wire import content, jsonrpc
from mcpsh.wire.jsonrpc import INVALID_PARAMS, RpcError

_MOST_COMPLETIONS = 100


async def call_tool(exchange: Exchange) -> Json:
    """An unknown tool is a protocol error, and all else a result (MCP server/tools, "Error Handling")."""
    name, arguments = exchange.params["name"], exchange.params.get("arguments") or {}
    of_a_script = exchange.registry.find("tool", name)
    entry = of_a_script or listing.own_tools_of(exchange).get(name)
    if not entry:
        message = f"Unknown tool: {text.shorten(name, 200)}. Re-run tools/list and retry."
        call = Call(exchange.server.host, exchange, "tool", name, {})
        failure = call.refuse(Failure("unknown_tool", (message,)))
        if exchange.settings.unknown_tool == "result":
            return results.of_tool(exchange, failure, call.id)
        raise FailedCall(INVALID_PARAMS, failure.messages[0])

    def show(verdict: Success | Failure, call_id: str = "") -> Json:
        return results.of_tool(exchange, verdict, call_id, listing.shows_structure(entry, exchange.revision))

    arguments = without_added(arguments, entry.input.written, exchange.settings.ignore_argument)
    if of_a_script:
        return await _perform(exchange, entry, arguments, show, show)
    if entry is not READ_TOOL:
        from mcpsh.server.jobs import call_own_tool

        return await call_own_tool(exchange, entry, arguments)
    server, budget = exchange.server, Budget.of(exchange.settings.max_output)
    elsewhere = server.jobs.find_output if server.shares_output or exchange.registry.background else None
    call = Call(server.host, exchange, "tool", name, arguments)
    read = partial(read_tool.read, server.host.spool, elsewhere, exchange.caller, budget, arguments)
    return show(await call.perform_our_own(read), call.id)


async def get_prompt(exchange: Exchange) -> Json:
    entry = _find(exchange, "prompt", exchange.params["name"])

    def show(success: Success) -> Json:
        printed = [{"role": "user", "content": content.text_block(success.text)}] if success.text else []
        messages = [
            {"role": i["role"], "content": results.block_for(i["content"], exchange.revision)} for i in success.items
        ]
        return jsontext.present(description=entry.description or None, messages=messages + printed)

    return await _perform(exchange, entry, exchange.params.get("arguments") or {}, show, _raise)


async def read_resource(exchange: Exchange) -> Json:
    uri = exchange.params["uri"]
    not_found = INVALID_PARAMS if exchange.revision.is_stateless else jsonrpc.RESOURCE_NOT_FOUND
    try:
        match = exchange.registry.resource_at(uri)
    except OutOfTime as error:
        raise RpcError(INVALID_PARAMS, f"The URI is too long: {error}. Send a shorter one.") from None
    if not match:
        raise RpcError(not_found, f"Resource not found: {text.shorten(uri, 200)}", {"uri": uri})
    entry, arguments = match

    def show(success: Success) -> Json:
        blocks = (item["content"] for item in success.items)
        contents = [{**block["resource"], "uri": uri} for block in blocks if block["type"] == "resource"]
        printed = {"text": success.text} if success.base64 is None else {"blob": success.base64}
        hints = {"ttlMs": 0, "cacheScope": "private"} if exchange.revision.is_stateless else {}
        return {"contents": contents or [{"uri": uri, "mimeType": entry.mime_type or "text/plain", **printed}], **hints}

    def fail(failure: Failure, call_id: str) -> Json:
        return _raise(failure, call_id, not_found, uri=uri)

    return await _perform(exchange, entry, arguments, show, fail)


async def complete(exchange: Exchange) -> Json:
    server, reference, argument = exchange.server, exchange.params["ref"], exchange.params["argument"]
    kind, key = ("prompt", "name") if reference["type"] == "ref/prompt" else ("resource", "uri")
    entry = _find(exchange, kind, reference.get(key) or "")
    if not exchange.caller.has(needed := entry.completer_scopes.get(argument["name"], entry.scopes)):
        call = Call(server.host, exchange, "completion", entry.name, {})
        return _deny(exchange, call.refuse(failures.out_of_scope(entry.name, needed)), call.id, _raise)
    given = ((exchange.params.get("context") or {}).get("arguments") or {}) | {argument["name"]: argument["value"]}
    values = await suggest(server.host, exchange, server.mount_of(entry), entry, argument["name"], given)
    return {
        "completion": {
            "values": values[:_MOST_COMPLETIONS],
            "total": len(values),
            "hasMore": len(values) > _MOST_COMPLETIONS,
        }
    }


def _find(exchange: Exchange, kind: str, key: str) -> ToolSpec:
    if entry := exchange.registry.find(kind, key):
        return entry
    raise RpcError(INVALID_PARAMS, f"Unknown {kind}: {text.shorten(key, 200)}. Re-run {kind}s/list and retry.")


async def _perform(
    exchange: Exchange,
    entry: ToolSpec,
    arguments: Json,
    on_success: Callable[[Success], Json],
    on_failure: Callable[[Failure, str], Json],
) -> Json:
    server = exchange.server
    # What a `requestState` is good for (MCP 2026-07-28 basic/patterns/mrtr, "Server Requirements").
    subject = {
        "server": exchange.registry.name,
        "caller": exchange.caller.name,
        entry.kind: entry.key,
        "arguments": arguments,
    }
    dialogue = await _dialogue_so_far(exchange, subject)
    job_id, jobs = dialogue.job, []

    async def hand_over(handover: JobSpec) -> Accepted:
        from mcpsh.server.jobs import begin

        jobs.append(await begin(exchange, handover))
        return Accepted(jobs[0].id)

    call = Call(server.host, exchange, entry.kind, entry.name, arguments, hand_over=hand_over)
    result = Accepted(job_id) if job_id else await call.perform(server.mount_of(entry), entry, dialogue)
    for output in call.errand.outputs if server.shares_output else ():
        await server.jobs.share(output, exchange.caller)
    if isinstance(result, Accepted):
        from mcpsh.server.jobs import first_reply, resume

        reply = await (first_reply(exchange, jobs[0]) if jobs else resume(exchange, result.job_id))
        if "inputRequests" in reply:  # the retry must find this job, and not start another
            dialogue.job = result.job_id
            reply["requestState"] = elicitation.seal(dialogue, server.state_key, subject)
        return reply
    if isinstance(result, Success):
        return on_success(result)
    if isinstance(result, Elicitation):
        return {
            "resultType": "input_required",
            "inputRequests": {key: exchange.request_for(question) for key, question in result.open.items()},
            "requestState": elicitation.seal(result, server.state_key, subject),
        }
    if result.missing_capabilities and exchange.revision.is_stateless:
        raise FailedCall(
            jsonrpc.MISSING_CAPABILITY, result.messages[0], {"requiredCapabilities": result.missing_capabilities}
        )
    return _deny(exchange, result, call.id, on_failure) if result.needed_scopes else on_failure(result, call.id)


def _deny(exchange: Exchange, failure: Failure, call_id: str, on_failure: Callable[[Failure, str], Json]) -> Json:
    """A client that can step up needs an error, which HTTP sends as a 403."""
    if exchange.caller.steps_up:
        return _raise(failure, call_id, INVALID_PARAMS, **{SCOPES_KEY: list(failure.needed_scopes)})
    return on_failure(failure, call_id)


async def _dialogue_so_far(exchange: Exchange, subject: Json) -> Elicitation:
    sealed, responses = exchange.params.get("requestState"), exchange.params.get("inputResponses") or {}
    if sealed is None or not exchange.revision.is_stateless:
        exchange.loose_answers = responses
        return Elicitation()
    try:
        dialogue = elicitation.unseal(sealed, exchange.server.state_key, subject)
    except elicitation.BadState as error:
        raise RpcError(INVALID_PARAMS, f"The requestState {error}. Send the request again without it.") from None
    await dialogue.hear(responses)
    return dialogue


def _raise(failure: Failure, call_id: str, not_found: int = INVALID_PARAMS, **data: Any) -> Json:
    """Prompts and resources have no `isError`, so their failures are errors that carry the same facts."""
    code = {"invalid_input": INVALID_PARAMS, "resource_not_found": not_found}.get(failure.code, jsonrpc.INTERNAL_ERROR)
    raise FailedCall(code, "\n".join(failure.messages), {**data, failures.META_KEY: failure.meta(call_id)})
