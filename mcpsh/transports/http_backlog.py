"""Holds large HTTP responses until their clients have read them, so that clients who do not read cost little memory."""

import io
import tempfile
from contextlib import ExitStack, suppress
from typing import IO

from starlette.responses import Response
from starlette.types import ASGIApp, Receive, Scope, Send

_CHUNK_BYTES = 2**18
_MEMORY_BYTES = 32 * 2**20
_MAX_BYTES = 2**30


class Backlog:
    """The unsent bodies of one server. The first few stay in memory, and the others wait in files with no name."""

    def __init__(self) -> None:
        self._sizes: dict[IO[bytes], int] = {}  # the one that has waited longest for its client comes first
        self._has_overflowed = False

    def hold(self, data: bytes) -> IO[bytes]:
        """Return a body to `send` or `drop`. Room is made by dropping those that have waited longest."""
        body: IO[bytes] = io.BytesIO(data)
        if len(data) <= _CHUNK_BYTES:
            return body
        while self._sizes and sum(self._sizes.values()) + len(data) > _MAX_BYTES:
            self.drop(next(iter(self._sizes)))
        if sum(self._sizes.values()) + len(data) > _MEMORY_BYTES:
            self._has_overflowed = True
            with suppress(OSError), ExitStack() as on_error:  # a full disk must not lose the result
                file = on_error.enter_context(tempfile.TemporaryFile())
                file.write(data)
                file.seek(0)
                body = file
                on_error.pop_all()
        self._sizes[body] = len(data)
        return body

    def drop(self, body: IO[bytes]) -> None:
        self._sizes.pop(body, None)
        body.close()
        if self._has_overflowed and not self._sizes:
            self._has_overflowed = False
            _return_free_memory()

    async def send(self, body: IO[bytes], send: Send, is_last: bool) -> bool:
        """Send a body as fast as its client reads. Return False if it was dropped, which leaves it unfinished."""
        try:
            while not body.closed:
                chunk = body.read(_CHUNK_BYTES)
                has_more = len(chunk) == _CHUNK_BYTES
                await send({"type": "http.response.body", "body": chunk, "more_body": has_more or not is_last})
                if not has_more:
                    return True
                if body in self._sizes:
                    self._sizes[body] = self._sizes.pop(body)
            return False
        finally:
            self.drop(body)

    def paced(self, response: Response) -> ASGIApp:
        """Return an application that sends a response, and keeps a large body here meanwhile."""
        if len(response.body) <= _CHUNK_BYTES:
            return response
        start = {"type": "http.response.start", "status": response.status_code, "headers": response.raw_headers}
        body = self.hold(bytes(response.body))

        async def respond(scope: Scope, receive: Receive, send: Send) -> None:
            try:
                await send(start)
                await self.send(body, send, is_last=True)
            finally:
                self.drop(body)

        return respond


def _return_free_memory() -> None:
    """Give freed memory back to the system. glibc would keep all that a burst of large results once needed."""
    with suppress(ImportError, AttributeError, OSError):  # other C libraries have no such function
        import ctypes

        ctypes.CDLL(None).malloc_trim(0)
