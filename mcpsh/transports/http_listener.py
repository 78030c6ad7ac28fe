"""The HTTP listener of `serve --http`: it accepts and bounds connections, and drains them at shutdown.

It uses uvicorn's HTTP protocol without its main loop, which wakes ten times a second, never times out
a connection that sends nothing, and at shutdown drops connections whose request is still on its way. That class is no
public API, so pyproject.toml bounds uvicorn's version.
"""

import asyncio
import errno
import logging
import math
import resource
import socket
from collections.abc import Callable
from contextlib import suppress

import uvicorn
from uvicorn.protocols.http.h11_impl import H11Protocol
from uvicorn.server import ServerState

from mcpsh.auth import peers
from mcpsh.base.errors import McpshError
from mcpsh.base.waiting import poll_until
from mcpsh.config.settings import Settings
from mcpsh.server.server import McpServer
from mcpsh.transports.http import Endpoint
from mcpsh.transports.http_access import goes_by_user, is_loopback

_IDLE_SECONDS = 75.0  # to send a whole request head. Load balancers count on an idle connection for 60
_CROWDED_IDLE_SECONDS = 10.0  # the same, when another connection needs its place
_STALL_SECONDS = 60.0  # to take some of a response. A slow reader's own buffers hide its progress for long
_UNSENT_BYTES = 32768
_LATE_REQUEST_SECONDS = 0.5  # for a connection that was open when the drain began
_DESCRIPTORS_FOR_CALLS = 170
_MAX_CONNECTIONS = 2048


def listen(settings: Settings, has_token: bool) -> socket.socket:
    """Open the listening socket. Raises McpshError if that fails, or would let strangers in."""
    assert settings.http
    address = "{}:{}".format(*settings.http)
    try:
        found = socket.getaddrinfo(*settings.http, type=socket.SOCK_STREAM)
        family, _, _, _, where = min(found, key=lambda each: each[0] != socket.AF_INET)
        if goes_by_user(settings, has_token):
            fix = "Set MCPSH_TOKEN, --token-file or --callers. To admit whoever can reach the port, pass --no-auth."
            if not is_loopback(str(where[0])):
                cause = "whoever can reach it could run the tools"
                raise McpshError(f"refusing to serve on {address} with no token: {cause}", fix)
            peers.require_support(fix)
        return socket.create_server(where, family=family, backlog=1024)
    except (OSError, UnicodeError) as error:
        in_use = isinstance(error, OSError) and error.errno == errno.EADDRINUSE
        cause = "the port is already in use" if in_use else str(error)
        raise McpshError(f"cannot listen on {address}: {cause}", "Choose another address with --http.") from None


class _Connection(H11Protocol):
    """One connection, which is closed if it is idle, stalls, or is one too many."""

    _timer: asyncio.TimerHandle | None = None
    _waits_since = math.inf  # for a request, unless one has come since

    def connection_made(self, transport: asyncio.Transport) -> None:  # type: ignore[override]
        super().connection_made(transport)
        connection = transport.get_extra_info("socket")
        connection.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
        with suppress(AttributeError, OSError):  # megabytes queued in the kernel would hide a slow reader's progress
            connection.setsockopt(socket.IPPROTO_TCP, socket.TCP_NOTSENT_LOWAT, _UNSENT_BYTES)
        self._wait_for_request()
        spare = resource.getrlimit(resource.RLIMIT_NOFILE)[0] - _DESCRIPTORS_FOR_CALLS
        if len(self.connections) > min(max(spare, 16), _MAX_CONNECTIONS) and not self._make_room():
            transport.write(b"HTTP/1.1 503 Too Many Connections\r\nRetry-After: 1\r\nContent-Length: 0\r\n\r\n")
            transport.close()

    def connection_lost(self, exc: Exception | None) -> None:
        super().connection_lost(exc)
        self._cancel_timer()

    def on_response_complete(self) -> None:
        super().on_response_complete()
        if not self.flow.write_paused:
            self._wait_for_request()

    def pause_writing(self) -> None:
        super().pause_writing()
        self._drop_if_stalled(None)

    def resume_writing(self) -> None:
        super().resume_writing()
        self._wait_for_request()

    def _wait_for_request(self) -> None:
        self._waits_since = self.loop.time()
        self._set_timer(_IDLE_SECONDS, self._close_if_idle)

    def _is_idle(self) -> bool:
        return (self.cycle is None or self.cycle.response_complete) and not self.flow.write_paused

    def _make_room(self) -> bool:
        """Close the connection that has been idle for longest, if one has been for long. Return whether one was."""
        idle = (each for each in self.connections if isinstance(each, _Connection) and each._is_idle())
        oldest = min(idle, key=lambda each: each._waits_since)  # this connection is among them
        if self.loop.time() - oldest._waits_since < _CROWDED_IDLE_SECONDS:
            return False
        self.connections.discard(oldest)  # at once, so that the next to arrive does not count on it too
        oldest.transport.abort()
        return True

    def _drop_if_stalled(self, unsent_before: int | None) -> None:
        unsent = self.transport.get_write_buffer_size()
        if unsent == unsent_before:
            self.transport.abort()
        else:
            self._set_timer(_STALL_SECONDS, lambda: self._drop_if_stalled(unsent))

    def _close_if_idle(self) -> None:
        if self._is_idle():
            self.transport.abort()

    def _set_timer(self, seconds: float, action: Callable[[], None]) -> None:
        self._cancel_timer()
        self._timer = self.loop.call_later(seconds, action)

    def _cancel_timer(self) -> None:
        if self._timer:
            self._timer.cancel()


async def serve(server: McpServer, listener: socket.socket, stop: asyncio.Event, hurry: asyncio.Event) -> None:
    """Serve until `stop`. Calls in flight then get the drain time to finish, or until `hurry`."""
    loop, state = asyncio.get_running_loop(), ServerState()
    endpoint = Endpoint(server)
    config = uvicorn.Config(
        endpoint.application(), http="h11", ws="none", lifespan="off", log_config=None, access_log=False,
        proxy_headers=False, timeout_keep_alive=int(_IDLE_SECONDS),
    )  # fmt: skip

    def connect() -> _Connection:
        return _Connection(config, state, {})

    config.load()
    accepting = await loop.create_server(connect, sock=listener.dup(), backlog=1024)
    host, port = listener.getsockname()[:2]
    url = f"http://[{host}]:{port}/mcp" if ":" in host else f"http://{host}:{port}/mcp"
    server.log.write(logging.INFO, "listening", url=url, auth=_auth_name(server))
    await stop.wait()

    server.log.write(logging.INFO, "draining", requests=len(endpoint.running))
    loop.remove_reader(accepting.sockets[0].fileno())
    await asyncio.sleep(0.01)  # connections that asyncio has just accepted still need their server
    accepting.close()
    for late in _close_listener(listener):
        await loop.connect_accepted_socket(connect, late)
    endpoint.drain()
    await poll_until(lambda: not state.connections, _LATE_REQUEST_SECONDS)
    for connection in list(state.connections):
        connection.shutdown()
    await endpoint.finish_calls(lambda: bool(state.connections), hurry.is_set)


def _auth_name(server: McpServer) -> str:
    ways = {"token": server.token, "oauth": server.settings.oauth_issuer, "callers": server.settings.callers}
    return next((name for name, setting in ways.items() if setting), "none" if server.settings.no_auth else "user")


def _close_listener(listener: socket.socket) -> list[socket.socket]:
    """Close the listener, and return the connections that the kernel had accepted, which closing would reset."""
    waiting = []
    with listener, suppress(OSError):
        listener.setblocking(False)
        while True:
            waiting.append(listener.accept()[0])
    return waiting
