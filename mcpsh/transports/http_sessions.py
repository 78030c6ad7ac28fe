"""What stays open over HTTP: the response to a request, and the sessions of handshake clients."""

import asyncio
import re
import secrets
import time
from collections import Counter, deque
from collections.abc import Callable, Iterable
from contextlib import suppress
from typing import IO, NamedTuple

from starlette.responses import Response
from starlette.types import ASGIApp, Receive, Scope, Send

from mcpsh.auth import Authority
from mcpsh.base.jsontext import Json
from mcpsh.calls.caller import Caller, Grant
from mcpsh.server.dispatcher import Dispatcher
from mcpsh.server.server import McpServer
from mcpsh.transports.http_access import Refusal
from mcpsh.transports.http_backlog import Backlog
from mcpsh.wire import jsonrpc
from mcpsh.wire.jsonrpc import Outlet, Reply

_KEEP_ALIVE_SECONDS = 15.0
_MAX_WAITING_BYTES = 16 * 2**20
_MAX_EVENT_BYTES = 2**20  # the official Python client drops one that is larger
_ENVELOPE_BYTES = 2**15  # for all of a result but its main text
_SSE_HEADERS = [(b"content-type", b"text/event-stream"), (b"cache-control", b"no-cache"), (b"x-accel-buffering", b"no")]
_STATUSES = {jsonrpc.METHOD_NOT_FOUND: 404, jsonrpc.INTERNAL_ERROR: 200}
_IDLE_SECONDS = 3600.0
_REVOCATION_CHECK_SECONDS = 0.5


def json_response(reply: Reply, status: int, headers: dict[str, str] | None = None) -> Response:
    if not reply:
        return Response(status_code=202)
    return Response(jsonrpc.encode(reply), status, headers, "application/json")


def _status_of(reply: Reply, in_session: bool) -> int:
    """Return a reply's HTTP status. In a session, 404 means that it is gone, so only a broken envelope gets one."""
    code = reply["error"]["code"] if isinstance(reply, dict) and "error" in reply else None
    if code is None or (in_session and code != jsonrpc.INVALID_REQUEST):
        return 200
    return _STATUSES.get(code, 400)


class Stream(Outlet):
    """The response to one request: plain JSON if the reply comes first, and otherwise server-sent events.

    It is an ASGI application. The status line waits for the first message, because some errors need a 400.
    """

    def __init__(self, backlog: Backlog, in_session: bool, accept: str = "*/*", starts_at_once: bool = False) -> None:
        self.on_disconnect: Callable[[], None] = lambda: None
        self.on_finish: Callable[[], object] = lambda: None
        self.challenge: Callable[[Reply], dict[str, str] | None] = lambda reply: None
        self._backlog = backlog
        self._in_session = in_session
        self._accepts_events = "text/event-stream" in accept or "/*" in accept
        self._is_events = "text/event-stream" in accept and not re.search(r"application/(json|\*)|\*/\*", accept)
        self._starts_at_once = starts_at_once
        self._is_streaming = False
        self._events: deque[bytes] = deque()
        self._waiting_bytes = 0
        self._ending: IO[bytes] | None = None  # the last events and the reply, once a stream has them
        self.reply: Reply = None
        self._changed = asyncio.Event()
        self.is_over = False

    def send(self, message: Json) -> None:
        is_needed = "id" in message
        if not self.is_over and (is_needed or (self._accepts_events and self._waiting_bytes < _MAX_WAITING_BYTES)):
            self._is_events = True
            self._events.append(_event(message))
            self._waiting_bytes += len(self._events[-1])
            self._changed.set()

    def max_result_bytes(self) -> int | None:
        return _MAX_EVENT_BYTES - _ENVELOPE_BYTES if self._is_events else None

    def whole_response(self, headers: dict[str, str] | None = None) -> ASGIApp:
        """Return the response for a reply that nothing came before. A client that accepts only events gets one."""
        reply, self.reply = self.reply, None
        if challenge := self.challenge(reply):
            return json_response(reply, 403, challenge)
        status = _status_of(reply, self._in_session)
        if reply and status == 200 and self._is_events:
            return self._backlog.paced(Response(_event(reply), status, headers, "text/event-stream"))
        return self._backlog.paced(json_response(reply, status, headers))

    def finish(self, reply: Reply) -> None:
        if not self.is_over:  # or the client has gone
            self.reply = reply
            if self._is_streaming:  # now, as the stream may be stuck on a client that does not read
                self._hold_ending()
        self.is_over = True
        self._changed.set()
        self.on_finish()

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        async def notice_disconnect() -> None:
            while (await receive())["type"] != "http.disconnect":
                pass
            if not self.is_over:
                self.is_over = True
                self._changed.set()
                self.on_disconnect()

        watcher = asyncio.create_task(notice_disconnect())  # much cheaper than a task group
        try:
            if not self._starts_at_once:
                await self._changed.wait()
            if self.reply and not self._events:
                await self.whole_response()(scope, receive, send)
            else:
                await self._stream(send)
        finally:
            watcher.cancel()
            self._is_streaming = False
            self._events.clear()
            if self._ending:
                self._backlog.drop(self._ending)

    async def _stream(self, send: Send) -> None:
        self._is_streaming = True
        await send({"type": "http.response.start", "status": 200, "headers": _SSE_HEADERS})
        while not self.is_over:
            self._changed.clear()
            if not await self._backlog.send(self._backlog.hold(self._take() or b":\n\n"), send, is_last=False):
                return
            with suppress(TimeoutError):
                await asyncio.wait_for(self._changed.wait(), _KEEP_ALIVE_SECONDS)
        await self._backlog.send(self._ending or self._hold_ending(), send, is_last=True)

    def _hold_ending(self) -> IO[bytes]:
        reply, self.reply = self.reply, None
        self._ending = self._backlog.hold(self._take() + (_event(reply) if reply else b""))
        return self._ending

    def _take(self) -> bytes:
        events = b"".join(self._events)
        self._events.clear()
        self._waiting_bytes = 0
        return events


def _event(message: Json | list[Json]) -> bytes:
    return b"event: message\ndata: " + jsonrpc.encode(message) + b"\n\n"


class HttpSession:
    """The session of one handshake client."""

    def __init__(self, server: McpServer, caller: Caller) -> None:
        self.id = secrets.token_urlsafe(24)
        self.dispatcher = Dispatcher(server, caller, self._notify)
        self.name = caller.name
        self.used_at = time.monotonic()
        self._stream: Stream | None = None
        self.listener = caller  # who opened that stream

    @property
    def is_listening(self) -> bool:
        return bool(self._stream and not self._stream.is_over)

    def listen(self, caller: Caller, backlog: Backlog) -> Stream:
        """Open the stream for messages that belong to no request. It replaces any older one."""
        self.stop_listening()
        self.listener = caller
        self._stream = Stream(backlog, in_session=True, starts_at_once=True)
        self._stream.on_disconnect = self.touch  # listening was a use
        return self._stream

    def touch(self) -> None:
        self.used_at = time.monotonic()

    def end_input(self) -> None:
        self.dispatcher.end_input()
        self.stop_listening()

    def stop_listening(self) -> None:
        if self._stream:
            self._stream.finish(None)

    def _notify(self, message: Json) -> None:
        if self._stream:
            self._stream.send(message)


class Sessions:
    """All the sessions, bounded in number and in idle time."""

    def __init__(self, limit: int) -> None:
        self._limit = limit
        self._by_id: dict[str, HttpSession] = {}  # least recently used first

    def end_input(self) -> None:
        for session in self._by_id.values():
            session.end_input()

    def all(self) -> list[HttpSession]:
        return list(self._by_id.values())

    def add(self, session: HttpSession) -> None:
        """Add a session. Room is made at the cost of whoever has the most. A caller's first always gets in."""
        if len(self._by_id) >= self._limit:
            held = Counter(each.name for each in self._by_id.values())
            may_lose = {name for name in held if name == session.name or held[name] > held[session.name]}
            idle = [each for each in self._by_id.values() if each.name in may_lose and not each.dispatcher.is_busy]
            if idle:
                self.remove(min(idle, key=lambda each: (-held[each.name], each.is_listening)))
            elif held[session.name]:
                session.end_input()
                raise Refusal(503, "The server has no room for another session. Retry shortly.", {"Retry-After": "1"})
        self._by_id[session.id] = session

    def find(self, id: str, caller: Caller) -> HttpSession:
        session, now = self._by_id.get(id), time.monotonic()
        if (
            session
            and now - session.used_at > _IDLE_SECONDS
            and not (session.is_listening or session.dispatcher.is_busy)
        ):
            self.remove(session)
        if not session or id not in self._by_id or session.name != caller.name:
            # MCP 2025-11-25 basic/transports, "Session Management"
            raise Refusal(404, "The session is unknown or has ended. Begin a new one with initialize.")
        session = self._by_id[id] = self._by_id.pop(id)
        session.touch()
        return session

    def remove(self, session: HttpSession) -> None:
        del self._by_id[session.id]
        session.end_input()
        session.dispatcher.cancel_all()


class Running(NamedTuple):
    """A request that has not been answered yet."""

    dispatcher: Dispatcher
    caller: Caller
    is_in_session: bool


async def enforce_revocation(authority: Authority, sessions: Sessions, running: Iterable[Running]) -> None:
    """End what is still open once its token no longer holds, since a token is checked only when a request arrives.

    A revoked token loses everything. An expired one loses only its streams, as its client will have a new one.
    """
    doubted: set[Grant] = set()
    while True:
        await authority.refresh()
        callers = [each.caller for each in running]
        callers += [caller for each in sessions.all() for caller in (each.dispatcher.caller, each.listener)]
        # It takes two looks, as an editor may empty the file before it writes it.
        withdrawn = {caller.grant for caller in callers if caller.grant and authority.is_revoked(caller.grant)}
        gone, doubted = withdrawn & doubted, withdrawn
        for session in sessions.all():
            if session.dispatcher.caller.grant in gone:
                sessions.remove(session)
            elif session.listener.grant in gone or _has_expired(session.listener):
                session.stop_listening()
        for dispatcher, caller, is_in_session in running:
            if caller.grant in gone:
                dispatcher.cancel_all()
            elif _has_expired(caller) and not is_in_session:
                dispatcher.end_input()
        await asyncio.sleep(_REVOCATION_CHECK_SECONDS)


def _has_expired(caller: Caller) -> bool:
    return bool(caller.grant and caller.grant.expires and caller.grant.expires <= time.time())
