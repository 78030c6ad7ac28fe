"""Takes one client's messages and decides how each one ends.

`accept` never waits. So a handshake is in force, and a request can be cancelled, before the next
message is read.
"""

import logging
from collections.abc import Awaitable, Callable
from functools import partial
from typing import TYPE_CHECKING, Any

import anyio

from mcpsh.base import log, text
from mcpsh.base.jsontext import Json
from mcpsh.calls.caller import Caller
from mcpsh.calls.events import RequestEnded
from mcpsh.server import listing, methods, telemetry
from mcpsh.server.exchange import Exchange, FailedCall
from mcpsh.server.server import Server
from mcpsh.server.session import Session
from mcpsh.wire import jsonrpc, protocol
from mcpsh.wire.jsonrpc import INVALID_PARAMS, INVALID_REQUEST, Id, Outlet, Request, RpcError
from mcpsh.wire.protocol import CAPABILITIES_KEY, CLIENT_INFO_KEY, STATELESS, VERSION_KEY

if TYPE_CHECKING:
    from mcpsh.telemetry.tracing import Operation

Reply = Json | list[Json] | None
Pending = Callable[[], Awaitable[Reply]]  # the transport must run it; a cancelled request gives None

_LARGEST_BATCH = 1024


class Dispatcher:
    def __init__(self, server: Server, caller: Caller, notify: Callable[[Json], None]) -> None:
        """`notify` takes the messages that belong to no request."""
        self._server = server
        self._log = server.log
        self._session = Session(server, caller, notify)
        self._in_flight: dict[Id | None, tuple[Exchange, anyio.CancelScope]] = {}

    @property
    def is_busy(self) -> bool:
        return bool(self._in_flight)

    @property
    def caller(self) -> Caller:
        return self._session.caller

    def accept(self, message: Any, outlet: Outlet, caller: Caller | None = None) -> Reply | Pending:
        """Over HTTP each message comes with a token of its own, so `caller` may have other scopes than before."""
        self._session.caller = caller or self.caller
        revision = self._session.revision
        if isinstance(message, list) and revision and revision.has_batches and 0 < len(message) <= _LARGEST_BATCH:
            return partial(_gather, [self._accept_one(each, outlet) for each in message])
        return self._accept_one(message, outlet)

    def end_input(self) -> None:
        self._session.end_input()

    def cancel_all(self) -> None:
        for id in list(self._in_flight):
            self._cancel(id)

    def _cancel(self, id: Id | None) -> None:
        if id in self._in_flight:
            exchange, scope = self._in_flight.pop(id)
            exchange.is_cancelled = True
            scope.cancel()

    def _accept_one(self, message: Any, outlet: Outlet) -> Json | Pending | None:
        try:
            request = jsonrpc.read(message)
        except RpcError as error:
            return error.reply()
        if isinstance(request, jsonrpc.Response):
            self._session.on_response(request)
            return None
        if request.id is None:
            if request.method == "notifications/cancelled" and isinstance(request.params, dict):
                self._cancel(jsonrpc.as_id(request.params.get("requestId")))
            return None
        try:
            method, exchange = self._route(request, outlet)
        except Exception as error:
            return self._error_reply(request, self._caller_of(request), error)
        operation = self._server.tracing and telemetry.begin(self._server.tracing, exchange)
        if method.now:
            try:
                reply = _reply(exchange, method.now(exchange))
            except Exception as error:
                reply = self._error_reply(request, exchange.caller, error)
            if operation:
                operation.end(reply)
            return reply
        assert method.later
        scope = anyio.CancelScope()
        self._in_flight[request.id] = exchange, scope
        pending = partial(self._finish, method.later, exchange, scope)
        return partial(_traced, pending, operation) if operation else pending

    def _caller_of(self, request: Request) -> Caller:
        caller, info = self.caller, self._client_info(request)
        name = info.get("name") if isinstance(info, dict) else None
        return caller._replace(origin=caller.origin._replace(client=name)) if isinstance(name, str) else caller

    def _client_info(self, request: Request) -> object:
        return request.meta.get(CLIENT_INFO_KEY) or self._session.client_info

    def _route(self, request: Request, outlet: Outlet) -> tuple[methods.Method, Exchange]:
        """The protocol's errors, in the order in which they are checked."""
        if request.id in self._in_flight:
            raise RpcError(INVALID_REQUEST, "Invalid request: another request with this id is still in flight.")
        meta = request.meta
        version = meta.get(VERSION_KEY)
        if isinstance(version, str) and version != STATELESS.name:
            raise unsupported_version(version)
        # A version in `_meta` chooses the stateless era, whatever came before (MCP 2026-07-28 basic/versioning).
        revision = STATELESS if version is not None else self._session.revision
        table = methods.ANY if not revision else methods.STATELESS if revision.is_stateless else methods.HANDSHAKE
        method = table.get(request.method)
        is_model = self._server.is_for_a_model(self._client_info(request))
        if not method or not self._server.offers(method.needs, is_model):
            raise RpcError(jsonrpc.METHOD_NOT_FOUND, f"Method not found: {text.shorten(request.method)}")
        if not revision and request.method in methods.BEFORE_HANDSHAKE:
            revision = protocol.NEWEST_HANDSHAKE
        if not revision or (
            revision.is_stateless and not (isinstance(version, str) and isinstance(meta.get(CAPABILITIES_KEY), dict))
        ):
            raise RpcError(
                INVALID_PARAMS,
                f'Send "{VERSION_KEY}": "{STATELESS.name}" and "{CAPABILITIES_KEY}": {{}} in params._meta, '
                "or begin with initialize.",
            )
        params = method.params.check(request.params)
        return method, Exchange(request, params, revision, self._session, outlet, self._caller_of(request), is_model)

    async def _finish(
        self, handle: Callable[[Exchange], Awaitable[Json]], exchange: Exchange, scope: anyio.CancelScope
    ) -> Json | None:
        if exchange.is_cancelled:
            return None
        reply = None
        try:
            with scope:
                reply = _reply(exchange, await handle(exchange))
        except Exception as error:
            reply = self._error_reply(exchange.request, exchange.caller, error)
        finally:
            exchange.finish()
        if exchange.is_cancelled:  # it gets no reply (MCP basic/patterns/cancellation, "Behavior Requirements")
            return None
        del self._in_flight[exchange.request.id]
        return reply

    def _error_reply(self, request: Request, caller: Caller, error: Exception) -> Json:
        method = text.shorten(self._server.redactor.mask(request.method))
        if not isinstance(error, RpcError):
            self._log.write(logging.ERROR, "fault in the host", method=method, detail=log.describe(error))
            error = RpcError(jsonrpc.INTERNAL_ERROR, "Internal error. The server's log has the details.")
        if not isinstance(error, FailedCall):
            self._server.report(RequestEnded(caller.name, caller.origin, "refused", method, detail=str(error)))
        return error.reply(request.id)


async def _traced(pending: Callable[[], Awaitable[Json | None]], operation: "Operation") -> Reply:
    reply = None
    try:
        reply = await pending()
    finally:
        operation.end(reply)
    return reply


def unsupported_version(requested: str) -> RpcError:
    message = f"Unsupported protocol version {text.quoted(requested)}. Send {STATELESS.name}, or begin with initialize."
    return RpcError(jsonrpc.UNSUPPORTED_VERSION, message, {"requested": requested, "supported": [STATELESS.name]})


def _reply(exchange: Exchange, result: Json) -> Json:
    if exchange.revision.is_stateless:
        meta = {protocol.SERVER_INFO_KEY: listing.server_name(exchange.registry), **result.get("_meta", {})}
        result = {"resultType": "complete", **result, "_meta": meta}
    return {"jsonrpc": "2.0", "id": exchange.request.id, "result": result}


async def _gather(parts: list[Json | Pending | None]) -> Reply:
    replies: list[Reply] = [None if callable(part) else part for part in parts]

    async def finish(index: int, pending: Pending) -> None:
        replies[index] = await pending()

    async with anyio.create_task_group() as tasks:
        for index, part in enumerate(parts):
            if callable(part):
                tasks.start_soon(finish, index, part)
    return [reply for reply in replies if isinstance(reply, dict)] or None
