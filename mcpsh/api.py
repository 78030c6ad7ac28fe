"""The public Python API. It installs no signal handler, keeps no global state, and never exits the process."""

import asyncio
import logging
import os
from collections.abc import AsyncIterator, Callable, Mapping, Sequence
from contextlib import AbstractAsyncContextManager, ExitStack, asynccontextmanager
from pathlib import Path
from typing import TYPE_CHECKING, Any, Generic, Self, TypeVar

import anyio

from mcpsh.base import jsontext, log
from mcpsh.base.errors import McpshError
from mcpsh.base.jsontext import Json
from mcpsh.config import resolving
from mcpsh.config.resolving import Config
from mcpsh.schema.messages import faults_of
from mcpsh.schema.repair import repair
from mcpsh.schema.validation import Schema
from mcpsh.server.local_client import LocalClient
from mcpsh.server.server import McpServer
from mcpsh.wire import jsonrpc

if TYPE_CHECKING:
    from starlette.types import ASGIApp, Receive, Scope, Send

T = TypeVar("T")


__all__ = ["McpshError", "Server", "asgi_app"]


class Server:
    """Scripts, or one .toml file, served inside this process. Any flag is a keyword: `max_output="50k"`.

    `async with` loads them, and at its end stops all that they started. Raises McpshError.
    """

    def __init__(self, *scripts: str | os.PathLike[str], **settings: object) -> None:
        config = _configure(scripts, settings)
        self._held = _HeldOpen(lambda: _running(config))

    async def __aenter__(self) -> Self:
        if self._held.is_started:
            raise McpshError("this Server is already running", "Enter it once, or make another.")
        await self._held.start()
        return self

    async def __aexit__(self, *_: object) -> None:
        await self._held.stop()

    async def call(
        self, name: str, arguments: Mapping[str, Any] | None = None, *, answers: Mapping[str, Any] | None = None
    ) -> dict[str, Any]:
        """Return a tool's result, as a client gets it. A failure of the tool is a result too, with `isError`.

        `answers` has a value for each question by its name, such as `{"confirm": True}`. Any other is declined.
        """
        return await self.request("tools/call", {"name": name, "arguments": _as_dict(arguments)}, answers=answers)

    async def list(self) -> dict[str, Any]:
        """Return the `tools`, `prompts`, `resources` and `resourceTemplates`, as a client gets them."""
        return _copied(await self._client().lists())

    async def request(
        self, method: str, params: Mapping[str, Any] | None = None, *, answers: Mapping[str, Any] | None = None
    ) -> dict[str, Any]:
        """Return the result of any method, such as `prompts/get`. A JSON-RPC error raises McpshError."""

        given = _copied(_as_dict(answers, "answers"))

        async def fill_form(form: Json) -> Json:
            fields = form.get("requestedSchema", {}).get("properties", {})
            content = {name: repair(value, fields[name], {}) for name, value in given.items() if name in fields}
            if faults := faults_of(Schema({"properties": fields}, checks_formats=True).errors(content)):
                raise McpshError(f"an answer does not fit its question. {faults[0]}")
            return {"action": "accept", "content": content} if content else {"action": "decline"}

        reply = await self._client().converse(method, _copied(_as_dict(params)), fill_form)
        if "error" in reply:
            raise McpshError(reply["error"]["message"])
        return _copied(reply["result"])

    def _client(self) -> LocalClient:
        if not self._held.value:
            raise McpshError("this Server is not running", "Use it inside `async with`.")
        return LocalClient(self._held.value)


def asgi_app(*scripts: str | os.PathLike[str], **settings: object) -> "Application":
    """Return an ASGI application with /mcp and /healthz, to serve or to mount. It takes what `Server` takes."""
    from mcpsh.auth import peers
    from mcpsh.transports.http_access import goes_by_user

    config = _configure(scripts, settings)
    if goes_by_user(config.settings, "token" in config.secrets):
        peers.require_support("Set MCPSH_TOKEN, token_file or callers. To admit every request, pass no_auth=True.")
    return Application(config)


def _configure(scripts: Sequence[str | os.PathLike[str]], settings: Mapping[str, object]) -> Config:
    if not scripts or not all(isinstance(script, str | os.PathLike) for script in scripts):
        raise McpshError("there is no path to serve", 'Give each as an argument: ("a.sh", "b.sh"), or ("ops.toml").')
    if any("\0" in os.fspath(script) for script in scripts):
        raise McpshError("a path holds a NUL byte", "Give the name of a file.")
    if settings.get("http") is not None:
        raise McpshError("http: the API listens nowhere", "Give mcpsh.asgi_app(…) to an ASGI server.")
    given = {name: value for name, value in settings.items() if value is not None}
    paths = [Path(script).absolute() for script in scripts]  # the program may change its folder before it starts us
    return resolving.resolve(paths, given, os.environ, is_serving=True, spell=str)


@asynccontextmanager
async def _running(config: Config) -> AsyncIterator[McpServer]:
    """Run a server. Its log goes to the logger `mcpsh`, unless a setting asks for one of its own."""
    server, settings = McpServer(config), config.settings
    with ExitStack() as stack:
        if settings.log_file or settings.log_level:
            stack.enter_context(log.writing_log(server.log, settings.log_level, settings.log_file, settings.log_format))
        else:
            logger = logging.getLogger("mcpsh")
            least = min(logger.getEffectiveLevel(), logging.INFO)
            server.log.send_to(lambda record: logger.log(record.level, "%s", record.words()), least)
        async with server.running(is_serving=True):
            yield server


class _HeldOpen(Generic[T]):
    """Keeps a context manager open in a task of its own.

    So any task may start or stop it, and the host program's exceptions never pass through our task groups.
    """

    def __init__(self, manager: Callable[[], AbstractAsyncContextManager[T]]) -> None:
        self.value: T | None = None
        self._manager = manager
        self._task: asyncio.Task[None] | None = None

    @property
    def is_started(self) -> bool:
        return bool(self._task and not self._task.done())

    async def start(self) -> T:
        """Enter the context manager, or wait for the start that is under way. After a failure, it tries again."""
        is_first = not self.is_started
        if is_first:
            self._settled, self._released = asyncio.Event(), asyncio.Event()
            self._task = asyncio.create_task(self._hold())
        task = self._task
        assert task
        try:
            await self._settled.wait()
        except BaseException:
            if is_first:
                await self.stop()
            raise
        if self.value is None:
            await asyncio.wait([task])
            if not task.cancelled():
                task.result()  # which raises what went wrong
            raise McpshError("the server was stopped while it was starting")
        return self.value

    async def stop(self) -> None:
        if self._task and not self._task.done():
            self._released.set()
            if self.value is None:
                self._task.get_loop().call_soon(self._task.cancel)  # after its first step, so that `finally` runs
            with anyio.CancelScope(shield=True):  # the program may run us inside a cancel scope of its own
                await asyncio.wait([self._task])
            if not self._task.cancelled():
                self._task.result()

    async def _hold(self) -> None:
        try:
            async with self._manager() as self.value:
                self._settled.set()
                await self._released.wait()
                self.value = None
        finally:
            self.value = None
            self._settled.set()


class Application:
    """An ASGI application. It loads its scripts at start-up or, if it is mounted, at its first request."""

    def __init__(self, config: Config) -> None:
        self._config = config
        self._held = _HeldOpen(self._serving)

    @asynccontextmanager
    async def lifespan(self, _outer_app: object = None) -> AsyncIterator[None]:
        """Run while an outer application does. A wrong script then stops its start, and its end drains calls."""
        await self._held.start()
        try:
            yield
        finally:
            await self._held.stop()

    async def __call__(self, scope: "Scope", receive: "Receive", send: "Send") -> None:
        if scope["type"] == "lifespan":
            await self._follow_lifespan(receive, send)
        elif scope["type"] == "http":
            application = self._held.value or await self._held.start()
            await application(scope, receive, send)
        else:
            await send({"type": "websocket.close"})

    async def _follow_lifespan(self, receive: "Receive", send: "Send") -> None:
        await receive()
        try:
            async with self.lifespan():
                await send({"type": "lifespan.startup.complete"})
                await receive()
        except McpshError as error:
            await send({"type": "lifespan.startup.failed", "message": f"mcpsh: {error}"})
        else:
            await send({"type": "lifespan.shutdown.complete"})

    @asynccontextmanager
    async def _serving(self) -> AsyncIterator["ASGIApp"]:
        from mcpsh.transports.http import Endpoint

        async with _running(self._config) as server:
            endpoint = Endpoint(server)
            yield endpoint.application()
            endpoint.drain()
            await endpoint.finish_calls()


def _as_dict(given: Mapping[str, Any] | None, what: str = "arguments") -> Json:
    if not isinstance(given, Mapping | None):
        raise McpshError(f"the {what} are a {type(given).__name__}", "Pass a dict.")
    return dict(given or {})


def _copied(value: Json) -> Json:
    """Copy a value through JSON, as on the wire, so that neither side can change the other's objects."""
    try:
        copy: Json = jsonrpc.decode(jsontext.compact_ascii(value).encode())
    except (TypeError, RecursionError, jsonrpc.RpcError) as error:
        raise McpshError(f"a value is not JSON: {error}", "Pass strings, numbers, lists and dicts.") from None
    return copy
