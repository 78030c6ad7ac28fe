"""Takes one client's messages, routes each request to its method's handler, and sends the reply."""

import asyncio
import logging
from collections.abc import Awaitable, Callable
from typing import TYPE_CHECKING, Any, NamedTuple

from mcpsh.base import jsontext, log, text
from mcpsh.base.jsontext import Json
from mcpsh.calls.caller import Caller, RequestRecord
from mcpsh.script.registry import BUILTIN_NAMES
from mcpsh.server import calling, listing, subscriptions
from mcpsh.server.request import RecordedError, RequestContext, Session
from mcpsh.server.server import McpServer
from mcpsh.wire import jsonrpc, protocol
from mcpsh.wire.jsonrpc import INVALID_PARAMS, INVALID_REQUEST, Id, Outlet, Reply, Request, RpcError
from mcpsh.wire.protocol import CAPABILITIES_KEY, CLIENT_INFO_KEY, SERVER_INFO_KEY, STATELESS, VERSION_KEY

if TYPE_CHECKING:
    from mcpsh.telemetry.tracing import Operation

_MAX_BATCH_SIZE = 1024


class Method(NamedTuple):
    """A method of the protocol. It has one of the two handlers, and either returns the result or raises RpcError."""

    params: protocol.Params
    now: Callable[[RequestContext], Json] | None = None  # answers before the next message is read
    later: Callable[[RequestContext], Awaitable[Json]] | None = None  # runs in a task of its own
    needs: str = "tools"  # the list, or the extension, that the server must offer


async def _serve_task(ctx: RequestContext) -> Json:
    from mcpsh.server import jobs  # a server with no jobs starts without all that

    return await jobs.serve_task(ctx)


_SHARED_METHODS = {
    "tools/list": Method(protocol.PAGE, listing.tools),
    "tools/call": Method(protocol.NAMED, later=calling.tools_call),
    "prompts/list": Method(protocol.PAGE, listing.prompts, needs="prompts"),
    "prompts/get": Method(protocol.NAMED, later=calling.prompts_get, needs="prompts"),
    "resources/list": Method(protocol.PAGE, listing.resources, needs="resources"),
    "resources/templates/list": Method(protocol.PAGE, listing.resource_templates, needs="resources"),
    "resources/read": Method(protocol.URI, later=calling.resources_read, needs="resources"),
    "completion/complete": Method(protocol.COMPLETE, later=calling.complete),
}
_STATELESS_METHODS = _SHARED_METHODS | {
    "server/discover": Method(protocol.NONE, listing.discover),
    "subscriptions/listen": Method(protocol.LISTEN, later=subscriptions.listen),
    "tasks/get": Method(protocol.TASK, later=_serve_task, needs="tasks"),
    "tasks/update": Method(protocol.TASK_UPDATE, later=_serve_task, needs="tasks"),
    "tasks/cancel": Method(protocol.TASK, later=_serve_task, needs="tasks"),
}
_HANDSHAKE_METHODS = _SHARED_METHODS | {
    "initialize": Method(protocol.INITIALIZE, listing.initialize),
    "ping": Method(protocol.NONE, lambda ctx: {}),
    "logging/setLevel": Method(protocol.LEVEL, subscriptions.set_log_level),
    "resources/subscribe": Method(protocol.URI, subscriptions.subscribe, needs="resources"),
    "resources/unsubscribe": Method(protocol.URI, subscriptions.unsubscribe, needs="resources"),
}
_ALL_METHODS = _STATELESS_METHODS | _HANDSHAKE_METHODS


class Dispatcher:
    """The server's side of one client: a stdio stream, an HTTP session, or one stateless HTTP request."""

    def __init__(self, server: McpServer, caller: Caller, notify: Callable[[Json], None]) -> None:
        """`notify` takes the messages that belong to no request."""
        self._server = server
        self._session = Session(server, caller, notify)
        self._in_flight: dict[Id | None, tuple[RequestContext, asyncio.Task[None]]] = {}

    @property
    def is_busy(self) -> bool:
        return bool(self._in_flight)

    @property
    def caller(self) -> Caller:
        return self._session.caller

    def accept(self, message: Any, outlet: Outlet, caller: Caller | None = None) -> None:
        """Handle one message. It calls `outlet.finish` exactly once, now or later, with the reply if there is one.

        This never waits. So a handshake is in force, and a request can be cancelled, before the next message is read.
        Over HTTP each message comes with a token of its own, so `caller` may have other scopes than before.
        """
        if caller:
            self._session.caller = caller
        revision = self._session.revision
        if isinstance(message, list) and revision and revision.has_batches and 0 < len(message) <= _MAX_BATCH_SIZE:
            batch = _Batch(outlet, len(message))
            for index, each in enumerate(message):
                self._accept_one(each, _BatchOutlet(batch, index))
        else:
            self._accept_one(message, outlet)

    def end_input(self) -> None:
        self._session.end_input()

    def cancel_all(self) -> None:
        for id in list(self._in_flight):
            self._cancel(id)

    async def wait_until_idle(self) -> None:
        if self._in_flight:
            await asyncio.wait([task for _, task in self._in_flight.values()])

    def _accept_one(self, message: Any, outlet: Outlet) -> None:
        try:
            request = jsonrpc.read(message)
        except RpcError as error:
            outlet.finish(error.reply())
            return
        if isinstance(request, Request) and request.id is not None:
            self._start(request, outlet)
            return
        if not isinstance(request, Request):
            self._session.on_response(request)
        elif request.method == "notifications/cancelled" and isinstance(request.params, dict):
            self._cancel(jsonrpc.as_id(request.params.get("requestId")))
        outlet.finish(None)

    def _start(self, request: Request, outlet: Outlet) -> None:
        caller = self._caller_of(request)
        try:
            method, ctx = self._route(request, outlet, caller)
        except Exception as error:
            outlet.finish(self._error_reply(request, caller, error))
            return
        span = _begin_span(ctx) if self._server.tracing else None
        if method.later:
            self._in_flight[request.id] = ctx, self._server.spawn(self._handle(method.later, ctx, span))
            return
        assert method.now
        try:
            reply = _reply(ctx, method.now(ctx))
        except Exception as error:
            reply = self._error_reply(request, caller, error)
        if span:
            span.end(reply)
        outlet.finish(reply)

    async def _handle(
        self, handler: Callable[[RequestContext], Awaitable[Json]], ctx: RequestContext, span: "Operation | None"
    ) -> None:
        reply = None
        try:
            if not ctx.is_cancelled:
                reply = _reply(ctx, await handler(ctx))
        except Exception as error:
            reply = self._error_reply(ctx.request, ctx.caller, error)
        finally:
            ctx.flush_progress()
            if ctx.is_cancelled:  # it gets no reply (MCP basic/patterns/cancellation, "Behavior Requirements")
                reply = None
            else:
                del self._in_flight[ctx.request.id]
            if span:
                span.end(reply)
            try:
                ctx.outlet.finish(reply)
            except MemoryError as error:
                ctx.outlet.finish(self._error_reply(ctx.request, ctx.caller, error))

    def _cancel(self, id: Id | None) -> None:
        if id in self._in_flight:
            ctx, task = self._in_flight.pop(id)
            ctx.is_cancelled = True
            task.get_loop().call_soon(task.cancel)  # a task that is cancelled before its first step runs no `finally`

    def _caller_of(self, request: Request) -> Caller:
        """Return the caller, with the name that the client gives itself."""
        caller, info = self._session.caller, request.meta.get(CLIENT_INFO_KEY) or self._session.client_info
        name = info.get("name") if isinstance(info, dict) else None
        origin = caller.origin
        if (name := name if isinstance(name, str) else None) != origin.client:
            caller = self._session.caller = caller._replace(origin=origin._replace(client=name))
        return caller

    def _route(self, request: Request, outlet: Outlet, caller: Caller) -> tuple[Method, RequestContext]:
        """Return a request's method and context, or raise the first of the protocol's errors that applies."""
        if request.id in self._in_flight:
            raise RpcError(INVALID_REQUEST, "Invalid request: another request with this id is still in flight.")
        version = request.meta.get(VERSION_KEY)
        if isinstance(version, str) and version != STATELESS.name:
            raise unsupported_version(version)
        # A version in `_meta` chooses the stateless era, whatever came before (MCP 2026-07-28 basic/versioning).
        revision = STATELESS if version is not None else self._session.revision
        methods = _ALL_METHODS if not revision else _STATELESS_METHODS if revision.is_stateless else _HANDSHAKE_METHODS
        method = methods.get(request.method)
        is_model = self._server.is_for_a_model(caller.origin.client)
        if not method or not self._server.offers(method.needs, is_model):
            raise RpcError(jsonrpc.METHOD_NOT_FOUND, f"Method not found: {text.shorten(request.method)}")
        if not revision and request.method in ("initialize", "ping"):
            revision = protocol.NEWEST_HANDSHAKE
        has_meta = isinstance(version, str) and isinstance(request.meta.get(CAPABILITIES_KEY), dict)
        if not revision or (revision.is_stateless and not has_meta):
            raise RpcError(
                INVALID_PARAMS,
                f'Send "{VERSION_KEY}": "{STATELESS.name}" and "{CAPABILITIES_KEY}": {{}} in params._meta, '
                "or begin with initialize.",
            )
        method.params.check(request.params)
        return method, RequestContext(request, revision, self._session, outlet, caller, is_model)

    def _error_reply(self, request: Request, caller: Caller, error: Exception) -> Json:
        server = self._server
        method = text.shorten(server.redactor.mask(request.method))
        if not isinstance(error, RpcError):
            server.log.write(logging.ERROR, "fault in the host", method=method, detail=log.describe(error))
            error = RpcError(jsonrpc.INTERNAL_ERROR, "Internal error. The server's log has the details.")
        if not isinstance(error, RecordedError):
            server.report(RequestRecord(caller.name, caller.origin, "refused", method, detail=str(error)))
        return error.reply(request.id)


def unsupported_version(requested: str) -> RpcError:
    message = f"Unsupported protocol version {text.quoted(requested)}. Send {STATELESS.name}, or begin with initialize."
    return RpcError(jsonrpc.UNSUPPORTED_VERSION, message, {"requested": requested, "supported": [STATELESS.name]})


def _reply(ctx: RequestContext, result: Json) -> Json:
    if ctx.revision.is_stateless:
        meta = {SERVER_INFO_KEY: ctx.server.registry.name_and_version, **result.get("_meta", {})}
        result = {"resultType": "complete", **result, "_meta": meta}
    return {"jsonrpc": "2.0", "id": ctx.request.id, "result": result}


def _begin_span(ctx: RequestContext) -> "Operation":
    """Start a request's span, with the attributes of OpenTelemetry's conventions for MCP."""
    server, method, caller, mask = ctx.server, ctx.request.method, ctx.caller, ctx.server.redactor.mask
    assert server.tracing
    kind = {"tools/call": "tool", "prompts/get": "prompt"}.get(method)
    name, uri = ctx.params.get("name"), ctx.params.get("uri")
    target = name if kind and (server.registry.find(kind, str(name)) or name in BUILTIN_NAMES) else None
    shared = {
        "mcp.method.name": method,
        "mcp.protocol.version": ctx.revision.name,
        "network.transport": "tcp" if caller.origin.address else "pipe",
        "gen_ai.operation.name": "execute_tool" if kind == "tool" else None,
        f"gen_ai.{kind}.name": target,
    }
    own = {
        "jsonrpc.request.id": text.shorten(mask(str(ctx.request.id))),
        "mcp.resource.uri": text.shorten(mask(uri), 500) if isinstance(uri, str) else None,
        "client.address": caller.origin.address,
        "enduser.id": caller.grant and caller.name,
    }
    span = server.tracing.begin(target, jsontext.present(**shared), jsontext.present(**own), ctx.trace_context)
    if server.tracing.exports_spans:  # or the tool's spans would have a parent that nobody gets
        ctx.trace_context = span.trace_context()
    return span


class _Batch:
    """Collects the replies to a batch, which only revision 2025-03-26 has, and sends them together."""

    def __init__(self, outlet: Outlet, size: int) -> None:
        self.outlet = outlet
        self._size = size
        self._replies: dict[int, Reply] = {}

    def add(self, index: int, reply: Reply) -> None:
        self._replies[index] = reply
        if len(self._replies) == self._size:
            self.outlet.finish([each for _, each in sorted(self._replies.items()) if isinstance(each, dict)] or None)


class _BatchOutlet(Outlet):
    """The outlet for one message of a batch."""

    def __init__(self, batch: _Batch, index: int) -> None:
        self._batch = batch
        self._index = index

    def send(self, message: Json) -> None:
        self._batch.outlet.send(message)

    def finish(self, reply: Reply) -> None:
        self._batch.add(self._index, reply)

    def max_result_bytes(self) -> int | None:
        return self._batch.outlet.max_result_bytes()

    async def wait_until_reading(self) -> None:
        await self._batch.outlet.wait_until_reading()
