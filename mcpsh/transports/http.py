"""The Streamable HTTP transport as an ASGI application: the /mcp endpoint, and the routes beside it."""

import logging
from collections import Counter
from collections.abc import Awaitable, Callable
from contextlib import suppress
from functools import partial
from typing import Any

from starlette.middleware.cors import CORSMiddleware
from starlette.requests import ClientDisconnect, Request
from starlette.responses import JSONResponse, PlainTextResponse, Response
from starlette.routing import Route, Router
from starlette.types import ASGIApp, Receive, Scope, Send

from mcpsh.base.jsontext import Json
from mcpsh.base.waiting import poll_until
from mcpsh.calls.caller import Caller, RequestRecord
from mcpsh.calls.failures import Failed
from mcpsh.server.dispatcher import Dispatcher, unsupported_version
from mcpsh.server.server import McpServer
from mcpsh.transports.http_access import (
    SESSION_HEADER,
    VERSION_HEADER,
    Access,
    Refusal,
    check_batch,
    check_mirrored,
    mirrored_values,
    origin_of,
    read_body,
)
from mcpsh.transports.http_backlog import Backlog
from mcpsh.transports.http_sessions import HttpSession, Running, Sessions, Stream, enforce_revocation, json_response
from mcpsh.wire import jsonrpc, protocol
from mcpsh.wire.jsonrpc import RpcError

Respond = Callable[[Request, Caller], Awaitable[ASGIApp]]

_LAST_WORDS_SECONDS = 3.0
_MAX_OPEN = 256  # requests of one named caller, so that nobody takes all the connections
_SEES_ALL = "mcpsh:metrics"  # so that a scraper needs no right to call anything


class _Guarded:
    """A route for admitted callers. Starlette would take a plain function for one that cannot stream."""

    def __init__(self, serve: Callable[[Respond, Request, Send], Awaitable[None]], respond: Respond) -> None:
        self._serve = partial(serve, respond)

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        await self._serve(Request(scope, receive), send)


class Endpoint:
    """Serves one server over HTTP, to stateless clients and to those with a session."""

    def __init__(self, server: McpServer) -> None:
        self._server = server
        self._settings = server.settings
        self._access = Access(server)
        self._sessions = Sessions(self._settings.max_sessions)
        self._backlog = Backlog()
        self._is_draining = False
        self._open: Counter[str] = Counter()  # requests, by caller
        self.running: dict[Stream, Running] = {}
        if server.authority:
            server.spawn(enforce_revocation(server.authority, self._sessions, self.running.values()))
        elif any(script.spec.scopes for script in server.scripts):
            server.log.write(logging.WARNING, "@scope keeps nobody out without --callers or --oauth-issuer")

    def application(self) -> ASGIApp:
        mcp = _Guarded(self._serve, self._respond)
        routes = [Route("/mcp", mcp), Route("/mcp/", mcp), Route("/healthz", self._health)]
        routes += [Route(path, self._metadata) for path in self._access.challenges.metadata_paths]
        if self._settings.metrics:
            routes.append(Route("/metrics", _Guarded(self._serve, MetricsRoute(self._server).page), methods=["GET"]))
        if not self._access.origins:
            return Router(routes)
        return CORSMiddleware(
            Router(routes),
            allow_origins=self._access.origins,
            allow_methods=["GET", "POST", "DELETE"],
            allow_headers=["*"],
            expose_headers=[SESSION_HEADER, "WWW-Authenticate"],
        )

    def drain(self) -> None:
        """End whatever only waits for a client. Calls run on."""
        self._is_draining = True
        self._sessions.end_input()
        for running in self.running.values():
            running.dispatcher.end_input()

    async def finish_calls(
        self, is_sending: Callable[[], bool] = lambda: False, is_hurried: Callable[[], bool] = lambda: False
    ) -> None:
        """Give the calls in flight the drain time, then stop them."""
        await poll_until(lambda: is_hurried() or not (self.running or is_sending()), self._settings.drain)
        self._server.stop()
        await poll_until(lambda: not (self.running or is_sending()), _LAST_WORDS_SECONDS)

    async def _health(self, request: Request) -> Response:
        return PlainTextResponse("draining\n", 503) if self._is_draining else PlainTextResponse("ok\n")

    async def _metadata(self, request: Request) -> Response:
        return JSONResponse(self._access.challenges.metadata())

    async def _serve(self, respond: Respond, request: Request, send: Send) -> None:
        """Admit a request and send its response. A refusal is always raised before anything has been sent."""
        caller = None
        try:
            caller = await self._access.caller_of(request)
            self._open[caller.name] += 1
            try:
                await (await respond(request, caller))(request.scope, request.receive, send)
            finally:
                self._open[caller.name] -= 1
                if not self._open[caller.name]:
                    del self._open[caller.name]
        except (Refusal, RpcError) as error:
            refusal = error if isinstance(error, Refusal) else Refusal(400, error)
            who, origin = caller and caller.name, origin_of(request)
            self._server.report(RequestRecord(who, origin, "refused", status=refusal.status, detail=str(refusal.error)))
            response = json_response(refusal.error.reply(), refusal.status, refusal.headers)
            await response(request.scope, request.receive, send)
        except ClientDisconnect:
            return

    async def _respond(self, request: Request, caller: Caller) -> ASGIApp:
        if request.method == "POST":
            body = await read_body(request)
            self._access.check_still_admitted(caller)
            return self._post(request, caller, jsonrpc.decode(body))
        if request.method not in ("GET", "DELETE") or SESSION_HEADER not in request.headers:
            raise Refusal(405, "Send messages with POST. GET and DELETE need a session.", {"Allow": "POST"})
        session = self._session_of(request, caller)
        if request.method == "GET" and self._is_draining:
            raise Refusal(503, "The server is shutting down.", {"Connection": "close"})
        if request.method == "GET":
            self._check_room(caller)
            return session.listen(caller, self._backlog)
        self._sessions.remove(session)
        return Response()

    def _post(self, request: Request, caller: Caller, message: Any) -> ASGIApp:
        envelope = None if isinstance(message, list) else jsonrpc.read(message)
        asked = envelope if isinstance(envelope, jsonrpc.Request) and envelope.id is not None else None
        if asked or not envelope:  # an answer or a cancellation ends something, so it always gets through
            self._check_room(caller)
        if not envelope:
            check_batch(message)
        try:
            if asked and isinstance(version := asked.meta.get(protocol.VERSION_KEY), str):
                check_mirrored(request.headers, [(VERSION_HEADER, version)])
                if version == protocol.STATELESS.name:
                    mirrored = mirrored_values(asked, partial(self._schema_of_tool, caller))
                    check_mirrored(request.headers, mirrored)
            elif asked and asked.method == "initialize":
                return self._initialize(request, caller, message)
            elif SESSION_HEADER in request.headers:
                return self._dispatch(request, caller, message, self._session_of(request, caller))
        except RpcError as error:
            error.id = asked.id if asked else error.id
            raise
        return self._dispatch(request, caller, message, None)

    def _check_room(self, caller: Caller) -> None:
        if caller.grant and self._open[caller.name] > _MAX_OPEN:
            message = f"You have {_MAX_OPEN} requests open. Wait for one to end."
            raise Refusal(429, message, {"Retry-After": "1", "Connection": "close"})

    def _schema_of_tool(self, caller: Caller, name: str) -> Json | None:
        tool = self._server.registry.find("tool", name)
        return tool.input.document if tool and caller.has(tool.scopes) else None

    def _initialize(self, request: Request, caller: Caller, message: Any) -> ASGIApp:
        session = HttpSession(self._server, caller)
        stream = Stream(self._backlog, True, request.headers.get("accept", "*/*"))
        session.dispatcher.accept(message, stream)
        assert isinstance(stream.reply, dict)
        if "error" in stream.reply:
            return json_response(stream.reply, 400)
        self._sessions.add(session)
        return stream.whole_response({SESSION_HEADER: session.id})

    def _session_of(self, request: Request, caller: Caller) -> HttpSession:
        version = request.headers.get(VERSION_HEADER)
        if version and version not in protocol.HANDSHAKE:
            raise unsupported_version(version)
        return self._sessions.find(request.headers[SESSION_HEADER], caller)

    def _dispatch(self, request: Request, caller: Caller, message: Any, session: HttpSession | None) -> ASGIApp:
        dispatcher = session.dispatcher if session else Dispatcher(self._server, caller, lambda _: None)
        stream = Stream(self._backlog, bool(session), request.headers.get("accept", "*/*"))
        stream.challenge = self._access.challenges.for_more_scopes
        dispatcher.accept(message, stream, caller)
        if stream.is_over:
            return stream.whole_response()
        # A disconnect cancels in 2026-07-28 (basic/transports/streamable-http, "Cancellation"), but not before.
        if not session:
            stream.on_disconnect = dispatcher.cancel_all
        if self._is_draining:
            dispatcher.end_input()
        self.running[stream] = Running(dispatcher, caller, bool(session))
        stream.on_finish = partial(self.running.pop, stream, None)
        return stream


class MetricsRoute:
    """Serves /metrics, for Prometheus."""

    def __init__(self, server: McpServer) -> None:
        from mcpsh.telemetry.metrics import Metrics  # only --metrics pays for the import

        self._server = server
        self._metrics = Metrics(lambda kind, name: server.registry.scopes_of(kind, name) is not None)
        server.observers.append(self._metrics.observe)

    async def page(self, request: Request, caller: Caller) -> Response:
        server, jobs = self._server, Counter[str]()

        def is_shown(kind: str, name: str) -> bool:
            scopes = server.registry.scopes_of(kind, name)
            return caller.has([_SEES_ALL]) or (scopes is not None and caller.has(scopes))

        if server.registry.background:
            with suppress(Failed):  # a store that is down leaves a gap, and not a zero
                jobs = await server.jobs.count_by_state()
        limiter = server.limiter
        page = self._metrics.page(limiter.running, limiter.queued, jobs, is_shown)
        return Response(page, headers={"Content-Type": self._metrics.CONTENT_TYPE})
