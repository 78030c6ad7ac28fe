"""The method table."""

from collections.abc import Awaitable, Callable
from typing import NamedTuple

from mcpsh.base.jsontext import Json
from mcpsh.server import invoking, listing, subscribing
from mcpsh.server.exchange import Exchange
from mcpsh.wire import protocol


class Method(NamedTuple):
    params: protocol.Params
    now: Callable[[Exchange], Json] | None = None  # answered before the next message is read
    later: Callable[[Exchange], Awaitable[Json]] | None = None
    needs: str = "tools"  # the list, or the extension, that the server must offer


async def _of_tasks(exchange: Exchange) -> Json:
    from mcpsh.server.jobs import serve_task  # a server with no jobs starts without all that

    return await serve_task(exchange)


_SHARED = {
    "tools/list": Method(protocol.PAGE, listing.tools),
    "tools/call": Method(protocol.NAMED, later=invoking.call_tool),
    "prompts/list": Method(protocol.PAGE, listing.prompts, needs="prompts"),
    "prompts/get": Method(protocol.NAMED, later=invoking.get_prompt, needs="prompts"),
    "resources/list": Method(protocol.PAGE, listing.resources, needs="resources"),
    "resources/templates/list": Method(protocol.PAGE, listing.resource_templates, needs="resources"),
    "resources/read": Method(protocol.URI, later=invoking.read_resource, needs="resources"),
    "completion/complete": Method(protocol.COMPLETE, later=invoking.complete),
}
STATELESS = _SHARED | {
    "server/discover": Method(protocol.NONE, listing.discover),
    "subscriptions/listen": Method(protocol.LISTEN, later=subscribing.listen),
    "tasks/get": Method(protocol.TASK, later=_of_tasks, needs="tasks"),
    "tasks/update": Method(protocol.TASK_UPDATE, later=_of_tasks, needs="tasks"),
    "tasks/cancel": Method(protocol.TASK, later=_of_tasks, needs="tasks"),
}
HANDSHAKE = _SHARED | {
    "initialize": Method(protocol.INITIALIZE, listing.initialize),
    "ping": Method(protocol.NONE, lambda exchange: {}),
    "logging/setLevel": Method(protocol.LEVEL, subscribing.set_log_level),
    "resources/subscribe": Method(protocol.URI, subscribing.subscribe, needs="resources"),
    "resources/unsubscribe": Method(protocol.URI, subscribing.unsubscribe, needs="resources"),
}
ANY = STATELESS | HANDSHAKE
BEFORE_HANDSHAKE = ("initialize", "ping")
