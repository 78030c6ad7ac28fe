"""The methods by which a client asks to be told of changes and log messages."""

from collections.abc import Iterable

from mcpsh.base.jsontext import Json
from mcpsh.base.waiting import in_thread
from mcpsh.server.request import SCOPES_KEY, RequestContext, change_notification, may_follow
from mcpsh.wire.jsonrpc import INVALID_PARAMS, RpcError
from mcpsh.wire.protocol import SUBSCRIPTION_KEY

_MAX_SUBSCRIPTIONS = 1000
_MAX_URI_LENGTH = 8192


async def listen(ctx: RequestContext) -> Json:
    """Send the notifications that the client asks for, until it cancels the request or the server ends."""
    server, wanted, offered = ctx.server, ctx.params["notifications"], ctx.server.offered_lists()
    lists = [name for name in offered if wanted.get(f"{name}ListChanged")]
    uris = wanted.get("resourceSubscriptions") or [] if "resources" in offered else []
    if uris and ctx.caller.grant:  # matching a thousand long ones to the templates can take a second
        uris = await in_thread(_followable, ctx, uris)
    agreed: Json = {f"{name}ListChanged": True for name in lists} | ({"resourceSubscriptions": uris} if uris else {})
    tag = {"_meta": {SUBSCRIPTION_KEY: ctx.request.id}}
    followed = {*lists, *(uri for uri in uris if ":" in uri)}
    tasks = []
    if (ids := wanted.get("taskIds")) and server.registry.background:
        from mcpsh.server import jobs

        tasks = await jobs.find_tasks(ctx, ids)
        agreed["taskIds"] = [job.id for job in tasks]

    def on_change(changed: str) -> None:
        is_allowed = changed in followed and (changed in lists or may_follow(ctx.caller, server.registry, changed))
        if is_allowed and not ctx.is_cancelled:
            ctx.outlet.send(change_notification(changed, tag))

    # This must come before any notification (MCP 2026-07-28 basic/patterns/subscriptions).
    ctx.notify("notifications/subscriptions/acknowledged", {**tag, "notifications": agreed})
    server.subscribers.add(on_change)
    notifiers = [server.spawn(jobs.notify_of_task(ctx, job, tag)) for job in tasks]
    try:
        await ctx.session.input_ended.wait()
    finally:
        server.subscribers.discard(on_change)
        for notifier in notifiers:
            notifier.cancel()
    return dict(tag)


def subscribe(ctx: RequestContext) -> Json:
    uri, subscribed = ctx.params["uri"], ctx.session.subscribed
    if len(subscribed) >= _MAX_SUBSCRIPTIONS or len(uri) > _MAX_URI_LENGTH:
        message = f"A session may follow {_MAX_SUBSCRIPTIONS} URIs of up to {_MAX_URI_LENGTH} characters."
        raise RpcError(INVALID_PARAMS, message)
    if not may_follow(ctx.caller, ctx.server.registry, uri):
        raise _denial(ctx, [uri])
    subscribed.add(uri)
    return {}


def unsubscribe(ctx: RequestContext) -> Json:
    ctx.session.subscribed.discard(ctx.params["uri"])
    return {}


def set_log_level(ctx: RequestContext) -> Json:
    ctx.session.log_level = ctx.params["level"]
    return {}


def _followable(ctx: RequestContext, uris: list[str]) -> list[str]:
    """Return the URIs that the caller may follow. If its client can get more scopes, raise RpcError for the rest."""
    allowed = [uri for uri in uris if may_follow(ctx.caller, ctx.server.registry, uri)]
    if allowed != uris and ctx.caller.steps_up:
        raise _denial(ctx, uris)
    return allowed


def _denial(ctx: RequestContext, uris: Iterable[str]) -> RpcError:
    needed = sorted({scope for uri in uris for scope in ctx.server.registry.scopes_for_uri(uri)})
    message = f"Permission denied: following that needs the scopes {' '.join(needed)}."
    return RpcError(INVALID_PARAMS, message, {SCOPES_KEY: needed} if ctx.caller.steps_up else None)
