"""The stdio transport: one JSON-RPC message a line."""

import asyncio
import os
import select
import stat
import threading
import time
from collections import deque
from collections.abc import Callable
from contextlib import suppress

from mcpsh.base.errors import McpshError
from mcpsh.base.jsontext import Json
from mcpsh.server.dispatcher import Dispatcher
from mcpsh.server.server import McpServer
from mcpsh.wire import jsonrpc
from mcpsh.wire.jsonrpc import LineFramer, Outlet, Reply, RpcError

_MAX_BACKLOG_BYTES = 16 * 2**20  # past this, no new work starts until the client reads
_LAST_WORDS_SECONDS = 3.0
_PROBE_SECONDS = 1.0


def take_wire() -> tuple[int, int]:
    """Move stdin and stdout to new descriptors and return those, so that nothing else can use the client's streams."""
    source, sink = os.dup(0), os.dup(1)
    with open(os.devnull, "rb") as nothing:
        os.dup2(nothing.fileno(), 0)
    os.dup2(2, 1)
    return source, sink


async def serve(server: McpServer, wire: tuple[int, int], stop: asyncio.Event) -> None:
    """Serve until stdin has ended and all is answered, or until soon after `stop` is set or the client has gone."""
    writer = _StdoutWriter(wire[1], stop.set, server.is_detached)
    dispatcher = Dispatcher(server, server.owner, writer.send)
    reader = _StdinReader(wire[0], writer, dispatcher)

    async def answer_all() -> None:
        await reader.read_to_end()
        dispatcher.end_input()
        await dispatcher.wait_until_idle()
        await writer.flush()

    answering, stopping = asyncio.create_task(answer_all()), asyncio.create_task(stop.wait())
    try:
        await asyncio.wait([answering, stopping], return_when=asyncio.FIRST_COMPLETED)
        if not answering.done():
            reader.stop()
            server.stop()
            await asyncio.wait([answering], timeout=_LAST_WORDS_SECONDS)
        if answering.done():
            answering.result()
    finally:
        answering.cancel()
        stopping.cancel()
        dispatcher.cancel_all()
        writer.close()


def can_be_polled(descriptor: int) -> bool:
    """Return False for a plain file or /dev/null: epoll refuses those, and kqueue never tells of their end."""
    mode = os.fstat(descriptor).st_mode
    return stat.S_ISFIFO(mode) or stat.S_ISSOCK(mode) or os.isatty(descriptor)


class _StdoutWriter(Outlet):
    """Writes without blocking, so that cancellations and signals get through while the client is not reading."""

    def __init__(self, descriptor: int, on_reader_gone: Callable[[], None], outlives_client: bool) -> None:
        self._descriptor = descriptor
        self._on_reader_gone = on_reader_gone
        self._loop = asyncio.get_running_loop()
        self._backlog: deque[memoryview] = deque()
        self._backlog_bytes = 0
        self._emptied = asyncio.Event()
        self._was_blocking = os.get_blocking(descriptor)
        self._closing: int | None = None  # closing it ends the thread, whose wait would keep the client's pipe open
        mode = os.fstat(descriptor).st_mode
        if stat.S_ISFIFO(mode) or stat.S_ISSOCK(mode):  # not a terminal, whose flags the user's shell shares
            os.set_blocking(descriptor, False)
            closed, self._closing = os.pipe() if outlives_client else (None, None)
            threading.Thread(target=self._wait_for_hangup, args=[mode, closed], name="stdout", daemon=True).start()

    @property
    def is_backed_up(self) -> bool:
        return self._backlog_bytes > _MAX_BACKLOG_BYTES

    def send(self, message: Json) -> None:
        if "id" in message or not self.is_backed_up:  # a tool can make notifications without end
            self.finish(message)

    def finish(self, reply: Reply) -> None:
        if not reply:
            return
        data = jsonrpc.encode(reply) + b"\n"
        self._backlog.append(memoryview(data))
        self._backlog_bytes += len(data)
        if len(self._backlog) == 1:
            self._write()
            if self._backlog:
                self._loop.add_writer(self._descriptor, self._on_writable)

    async def wait_until_reading(self) -> None:
        if self._backlog_bytes > _MAX_BACKLOG_BYTES:
            await self.flush()

    async def flush(self) -> None:
        if self._backlog:
            await self._emptied.wait()

    def close(self) -> None:
        self._loop.remove_writer(self._descriptor)
        os.set_blocking(self._descriptor, self._was_blocking)
        if self._closing is not None:
            os.close(self._closing)

    def _on_writable(self) -> None:
        self._write()
        if not self._backlog:
            self._loop.remove_writer(self._descriptor)
            self._emptied.set()
            self._emptied = asyncio.Event()

    def _write(self) -> None:
        try:
            while self._backlog:
                written = os.write(self._descriptor, self._backlog[0])
                self._backlog_bytes -= written
                if written == len(self._backlog[0]):
                    self._backlog.popleft()
                else:
                    self._backlog[0] = self._backlog[0][written:]
        except BlockingIOError:
            pass
        except OSError:
            self._backlog.clear()
            self._backlog_bytes = 0
            self._on_reader_gone()

    def _wait_for_hangup(self, mode: int, closed: int | None) -> None:
        """Watch, in a thread, for the client to close its end. Otherwise only the next write would show it."""
        waiter = select.poll()
        waiter.register(self._descriptor, select.POLLHUP)
        if closed is not None:
            waiter.register(closed, select.POLLIN)
        if not dict(waiter.poll()).get(self._descriptor, 0) & (select.POLLHUP | select.POLLERR):
            return
        with suppress(OSError):  # macOS says POLLHUP also when the peer has only stopped writing to a socket
            while stat.S_ISSOCK(mode):
                with suppress(BlockingIOError):
                    os.write(self._descriptor, b"")  # this raises OSError once the peer has stopped reading
                time.sleep(_PROBE_SECONDS)
        with suppress(RuntimeError):  # the loop has closed
            self._loop.call_soon_threadsafe(self._on_reader_gone)


class _StdinReader:
    """Passes each message to the dispatcher as it arrives, and pauses while the client is not reading its replies."""

    def __init__(self, descriptor: int, writer: _StdoutWriter, dispatcher: Dispatcher) -> None:
        self._descriptor = descriptor
        self._writer = writer
        self._dispatcher = dispatcher
        self._framer = LineFramer()
        self._paused = asyncio.Event()
        self._at_end = False
        self._fault: Exception | None = None

    async def read_to_end(self) -> None:
        loop, is_always_ready = asyncio.get_running_loop(), not can_be_polled(self._descriptor)
        while not self._at_end:
            self._paused.clear()
            if is_always_ready:
                self._read()
                await asyncio.sleep(0)
            else:
                loop.add_reader(self._descriptor, self._read)
                try:
                    await self._paused.wait()
                finally:
                    loop.remove_reader(self._descriptor)
            if not self._at_end:
                await self._writer.wait_until_reading()
        if self._fault:
            raise McpshError(f"cannot take in a message: {self._fault!r}", "Check the server's memory limit.")

    def stop(self) -> None:
        self._at_end = True
        self._paused.set()

    def _read(self) -> None:
        try:
            chunk = os.read(self._descriptor, 65536)
        except BlockingIOError:
            return
        except OSError:
            chunk = b""
        try:
            for line in self._framer.feed(chunk or b"\n"):
                self._accept(line)
        except Exception as error:  # such as MemoryError. The event loop would only log it, and a request is lost
            self._fault = error
        if self._fault or not chunk:
            self.stop()
        elif self._writer.is_backed_up:
            self._paused.set()

    def _accept(self, line: bytes | RpcError) -> None:
        try:
            if isinstance(line, RpcError):
                raise line
            message = jsonrpc.decode(line)
        except RpcError as error:
            self._writer.finish(error.reply())
        else:
            self._dispatcher.accept(message, self._writer)
