"""The stdio transport. The wire moves off descriptors 0 and 1 first, so nothing else can write to it."""

import asyncio
import os
import select
import stat
import threading
import time
from collections import deque
from collections.abc import Callable
from contextlib import suppress

import anyio
from anyio.abc import TaskGroup

from mcpsh.base.errors import McpshError
from mcpsh.base.jsontext import Json
from mcpsh.server.dispatcher import Dispatcher, Pending, Reply
from mcpsh.server.server import Server
from mcpsh.wire import jsonrpc
from mcpsh.wire.jsonrpc import LineFramer, RpcError

_MAX_BACKLOG_BYTES = 16 * 2**20  # past this, no new work starts until the client reads
_LAST_WORDS_SECONDS = 3.0
_PROBE_SECONDS = 1.0


def take_wire() -> tuple[int, int]:
    source, sink = os.dup(0), os.dup(1)
    with open(os.devnull, "rb") as nothing:
        os.dup2(nothing.fileno(), 0)
    os.dup2(2, 1)
    return source, sink


def can_be_polled(descriptor: int) -> bool:
    """Not a plain file or /dev/null: epoll refuses those, and kqueue never tells of their end."""
    mode = os.fstat(descriptor).st_mode
    return stat.S_ISFIFO(mode) or stat.S_ISSOCK(mode) or os.isatty(descriptor)


class _StdoutWriter:
    """Writes without blocking, so that cancellations and signals get through while the client is not reading."""

    def __init__(self, descriptor: int, on_reader_gone: Callable[[], None]) -> None:
        self._descriptor = descriptor
        self._on_reader_gone = on_reader_gone
        self._loop = asyncio.get_running_loop()
        self._backlog: deque[memoryview] = deque()
        self._backlog_bytes = 0
        self._emptied = anyio.Event()
        self._was_blocking = os.get_blocking(descriptor)
        mode = os.fstat(descriptor).st_mode
        if stat.S_ISFIFO(mode) or stat.S_ISSOCK(mode):  # not a terminal, whose flags the user's shell shares
            os.set_blocking(descriptor, False)
            threading.Thread(target=self._wait_for_hangup, args=[mode], name="stdout", daemon=True).start()

    @property
    def is_backed_up(self) -> bool:
        return self._backlog_bytes > _MAX_BACKLOG_BYTES

    def send(self, message: Json | list[Json]) -> None:
        if self.is_backed_up and isinstance(message, dict) and "id" not in message:
            return  # a notification: a tool can make those without end
        data = jsonrpc.encode(message) + b"\n"
        self._backlog.append(memoryview(data))
        self._backlog_bytes += len(data)
        if len(self._backlog) == 1:
            self._write()
            if self._backlog:
                self._loop.add_writer(self._descriptor, self._on_writable)

    def room(self) -> None:
        """A line may be of any length."""

    async def wait_until_reading(self) -> None:
        if self.is_backed_up:
            await self.flush()

    async def flush(self) -> None:
        if self._backlog:
            await self._emptied.wait()

    def close(self) -> None:
        os.set_blocking(self._descriptor, self._was_blocking)

    def _on_writable(self) -> None:
        self._write()
        if not self._backlog:
            self._loop.remove_writer(self._descriptor)
            self._emptied.set()
            self._emptied = anyio.Event()

    def _write(self) -> None:
        try:
            while self._backlog:
                written = os.write(self._descriptor, self._backlog[0])
                self._backlog_bytes -= written
                self._backlog[0] = self._backlog[0][written:]
                if not self._backlog[0]:
                    self._backlog.popleft()
        except BlockingIOError:
            pass
        except OSError:
            self._backlog.clear()
            self._backlog_bytes = 0
            self._on_reader_gone()

    def _wait_for_hangup(self, mode: int) -> None:
        """Otherwise only the next write would show that the reader is gone."""
        waiter = select.poll()
        waiter.register(self._descriptor, select.POLLHUP)
        if not any(events & (select.POLLHUP | select.POLLERR) for _, events in waiter.poll()):
            return
        with suppress(OSError):  # macOS says POLLHUP also when the peer has only stopped writing to a socket
            while stat.S_ISSOCK(mode):
                self._probe()
        with suppress(RuntimeError):  # the loop has closed
            self._loop.call_soon_threadsafe(self._on_reader_gone)

    def _probe(self) -> None:
        """Writing nothing raises OSError once the peer has stopped reading."""
        with suppress(BlockingIOError):
            os.write(self._descriptor, b"")
        time.sleep(_PROBE_SECONDS)


class _StdinReader:
    """Passes on each message as it arrives, and pauses while the client is not reading its replies."""

    def __init__(self, descriptor: int, writer: _StdoutWriter, dispatcher: Dispatcher, requests: TaskGroup) -> None:
        self._descriptor = descriptor
        self._writer = writer
        self._dispatcher = dispatcher
        self._requests = requests
        self._framer = LineFramer()
        self._paused = anyio.Event()
        self._at_end = False
        self._fault: Exception | None = None

    async def read_to_end(self) -> None:
        loop, is_always_ready = asyncio.get_running_loop(), not can_be_polled(self._descriptor)
        while not self._at_end:
            await self._writer.wait_until_reading()
            self._paused = anyio.Event()
            if is_always_ready:
                self._read()
                await anyio.sleep(0)
                continue
            loop.add_reader(self._descriptor, self._read)
            try:
                await self._paused.wait()
            finally:
                loop.remove_reader(self._descriptor)
        if self._fault:
            raise McpshError(f"cannot take in a message: {self._fault!r}", "Check the server's memory limit.")

    def _read(self) -> None:
        try:
            chunk = os.read(self._descriptor, 65536)
        except BlockingIOError:
            return
        except OSError:
            chunk = b""
        self._at_end = not chunk
        try:
            for line in self._framer.feed(chunk or b"\n"):
                reply = self._accept(line)
                if callable(reply):
                    self._requests.start_soon(self._finish, reply, name="request")
                elif reply:
                    self._writer.send(reply)
        except Exception as error:  # such as MemoryError. The event loop would only log it, and a request is lost
            self._fault, self._at_end = error, True
        if self._at_end or self._writer.is_backed_up:
            self._paused.set()

    def _accept(self, line: bytes | RpcError) -> Reply | Pending:
        try:
            return (
                line.reply()
                if isinstance(line, RpcError)
                else self._dispatcher.accept(jsonrpc.decode(line), self._writer)
            )
        except RpcError as error:
            return error.reply()

    async def _finish(self, pending: Pending) -> None:
        if reply := await pending():
            self._writer.send(reply)


async def serve(server: Server, wire: tuple[int, int], stop: anyio.Event) -> None:
    """Return when stdin has ended and all is answered, or soon after `stop` is set or stdout's reader goes."""
    source, sink = wire
    writer = _StdoutWriter(sink, stop.set)
    dispatcher = Dispatcher(server, server.owner, writer.send)
    reading = anyio.CancelScope()

    async def wind_down() -> None:
        await stop.wait()
        reading.cancel()
        server.stop()
        await anyio.sleep(_LAST_WORDS_SECONDS)
        everything.cancel_scope.cancel()

    try:
        async with anyio.create_task_group() as everything:
            everything.start_soon(wind_down)
            async with anyio.create_task_group() as requests:
                with reading:
                    await _StdinReader(source, writer, dispatcher, requests).read_to_end()
                dispatcher.end_input()
            await writer.flush()
            everything.cancel_scope.cancel()
    finally:
        writer.close()
