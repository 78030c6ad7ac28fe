"""The methods by which a client asks to be told things: changes and log messages."""

import anyio
from anyio import to_thread

from mcpsh.base.jsontext import Json
from mcpsh.server import scoping
from mcpsh.server.exchange import Exchange
from mcpsh.server.session import change_notification
from mcpsh.wire.jsonrpc import INVALID_PARAMS, RpcError
from mcpsh.wire.protocol import SUBSCRIPTION_KEY

_MOST_SUBSCRIPTIONS = 1000
_LONGEST_URI = 8192


async def listen(exchange: Exchange) -> Json:
    """Runs until the client cancels it, or the server ends."""
    wanted, offered = exchange.params["notifications"], exchange.server.offered_lists()
    lists = [name for name in offered if wanted.get(f"{name}ListChanged")]
    uris = wanted.get("resourceSubscriptions") or [] if "resources" in offered else []
    if uris and exchange.caller.grant:  # matching a thousand long ones to the templates can take a second
        uris = await to_thread.run_sync(scoping.followable, exchange.caller, exchange.registry, uris)
    agreed: Json = {f"{name}ListChanged": True for name in lists} | ({"resourceSubscriptions": uris} if uris else {})
    tag = {"_meta": {SUBSCRIPTION_KEY: exchange.request.id}}
    followed = {*lists, *(uri for uri in uris if ":" in uri)}

    if (ids := wanted.get("taskIds")) and exchange.registry.background:
        from mcpsh.server.jobs import known_among, notify_of

        agreed["taskIds"] = await known_among(exchange, ids)

    def on_change(changed: str) -> None:
        if (
            changed in followed
            and not exchange.is_cancelled
            and (changed in lists or scoping.may_follow(exchange.caller, exchange.registry, changed))
        ):
            exchange.outlet.send(change_notification(changed, tag))

    # It must come before any notification (MCP 2026-07-28 basic/patterns/subscriptions).
    exchange.notify("notifications/subscriptions/acknowledged", {**tag, "notifications": agreed})
    exchange.server.subscribe(on_change)
    try:
        async with anyio.create_task_group() as following:
            if agreed.get("taskIds"):
                following.start_soon(notify_of, exchange, agreed["taskIds"], tag)
            await exchange.session.wait_for_end_of_input()
            following.cancel_scope.cancel()
    finally:
        exchange.server.unsubscribe(on_change)
    return dict(tag)


def subscribe(exchange: Exchange) -> Json:
    uri, subscribed = exchange.params["uri"], exchange.session.subscribed
    if len(subscribed) >= _MOST_SUBSCRIPTIONS or len(uri) > _LONGEST_URI:
        raise RpcError(
            INVALID_PARAMS, f"A session may follow {_MOST_SUBSCRIPTIONS} URIs of up to {_LONGEST_URI} characters."
        )
    if not scoping.may_follow(exchange.caller, exchange.registry, uri):
        raise scoping.refusal_to_follow(exchange.caller, exchange.registry, [uri])
    subscribed.add(uri)
    return {}


def unsubscribe(exchange: Exchange) -> Json:
    subscribed = exchange.session.subscribed
    subscribed.discard(exchange.params["uri"])
    return {}


def set_log_level(exchange: Exchange) -> Json:
    exchange.session.log_level = exchange.params["level"]
    return {}
