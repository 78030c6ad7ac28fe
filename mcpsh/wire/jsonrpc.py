"""JSON-RPC 2.0: its envelopes and error codes, and messages as lines of bytes."""

import re
from abc import ABC, abstractmethod
from collections.abc import Iterator
from contextlib import suppress
from typing import Any, NamedTuple

from mcpsh.base import jsontext
from mcpsh.base.jsontext import MAX_MESSAGE_BYTES, Json

PARSE_ERROR = -32700
INVALID_REQUEST = -32600
METHOD_NOT_FOUND = -32601
INVALID_PARAMS = -32602
INTERNAL_ERROR = -32603
RESOURCE_NOT_FOUND = -32002  # in the handshake revisions only
HEADER_MISMATCH = -32020
MISSING_CAPABILITY = -32021
UNSUPPORTED_VERSION = -32022

Id = str | int
Reply = Json | list[Json] | None  # a list answers a batch, and None a notification or a cancelled request
EDGE_BYTES = 1024  # how much of each end of an unparsed message is searched for its id

_OTHER_LINE_ENDS = "\x85\u2028\u2029"  # some clients split lines at these too
_SCALAR = rb'(?:"(?:[^"\\]|\\.)*"|-?\d+)'
_MEMBER = rb'\s*"\w+"\s*:\s*' + _SCALAR + rb"\s*"
_ID = rb'\s*"id"\s*:\s*(' + _SCALAR + rb")\s*"
_ID_FIRST = rb"\s*\{(?:" + _MEMBER + rb",)*" + _ID + rb"[,}]"
_ID_LAST = rb"," + _ID + rb"(?:," + _MEMBER + rb")*\}\s*\Z"


class Outlet(ABC):
    """The way back to the client for one message, which a transport provides."""

    @abstractmethod
    def send(self, message: Json) -> None:
        """Send a notification or a request of ours, before the reply."""

    @abstractmethod
    def finish(self, reply: Reply) -> None:
        """Send the reply, if there is one."""

    def max_result_bytes(self) -> int | None:
        """Return the most bytes that a result's content may take from now on, if there is a limit."""
        return None

    async def wait_until_reading(self) -> None:  # noqa: B027
        """Wait until the client has taken enough of what it was sent."""


class RpcError(Exception):
    """A protocol fault, which is sent as a JSON-RPC error."""

    def __init__(self, code: int, message: str, data: Json | None = None, id: Id | None = None) -> None:
        super().__init__(message)
        self.code = code
        self.id = id
        self._error = jsontext.present(code=code, message=message, data=data)

    def reply(self, id: Id | None = None) -> Json:
        return {"jsonrpc": "2.0", "id": self.id if id is None else id, "error": self._error}


class Request(NamedTuple):
    id: Id | None  # None in a notification
    method: str
    params: Any
    meta: Json  # the `_meta` of its params, or {}


class Response(NamedTuple):
    id: Id | None
    result: Any  # None after an error


def decode(data: bytes) -> Any:
    """Return the JSON value of a message. Raises RpcError."""
    try:
        return jsontext.parse(data.decode().removeprefix("\ufeff"), any_number=True)
    except jsontext.TooDeep as error:
        raise RpcError(INVALID_REQUEST, f"The message is {error}.", id=_find_id(data, data)) from None
    except MemoryError:
        raise RpcError(INTERNAL_ERROR, "The server has no memory for this message.", id=_find_id(data, data)) from None
    except UnicodeDecodeError:
        raise RpcError(PARSE_ERROR, "Parse error: the message is not UTF-8.") from None
    except ValueError as error:
        raise RpcError(PARSE_ERROR, f"Parse error: the message is not JSON ({str(error).partition(';')[0]}).") from None


def encode(message: Json | list[Json]) -> bytes:
    """Return a message as one line of UTF-8, without the newline."""
    line = jsontext.compact(message)
    for character in () if line.isascii() else _OTHER_LINE_ENDS:
        line = line.replace(character, f"\\u{ord(character):04x}")
    return line.encode(errors="backslashreplace")  # which writes a lone surrogate just as JSON escapes it


def meta_of(params: Any) -> Json:
    meta = params.get("_meta") if isinstance(params, dict) else None
    return meta if isinstance(meta, dict) else {}


def too_large(head: bytes, tail: bytes) -> RpcError:
    return RpcError(INVALID_REQUEST, f"The message is over {MAX_MESSAGE_BYTES // 2**20} MiB.", id=_find_id(head, tail))


def _find_id(head: bytes, tail: bytes) -> Id | None:
    """Find the id of a message that cannot be parsed. Clients put it before the params or after them."""
    found = re.match(_ID_FIRST, head[:EDGE_BYTES]) or re.search(_ID_LAST, tail[-EDGE_BYTES:])
    with suppress(ValueError):
        return as_id(jsontext.parse(found[1].decode())) if found else None
    return None


def as_id(value: Any) -> Id | None:
    return value if type(value) in (str, int) else None


def read(message: Any) -> Request | Response:
    """Return what a decoded message is. Raises RpcError."""
    if not isinstance(message, dict):
        raise RpcError(INVALID_REQUEST, "Invalid request: a message must be a JSON object.")
    id, method, params = as_id(message.get("id")), message.get("method"), message.get("params")
    if isinstance(method, str) and "id" not in message:
        return Request(None, method, params, meta_of(params))
    if "method" not in message and ("result" in message or "error" in message):
        return Response(id, message.get("result"))
    if message.get("jsonrpc") != "2.0":
        raise RpcError(INVALID_REQUEST, 'Invalid request: "jsonrpc" must be "2.0".', id=id)
    if not isinstance(method, str):
        raise RpcError(INVALID_REQUEST, 'Invalid request: "method" must be a string.', id=id)
    if id is None:
        raise RpcError(INVALID_REQUEST, 'Invalid request: "id" must be a string or an integer.')
    return Request(id, method, params, meta_of(params))


def notification(method: str, params: Json) -> Json:
    return {"jsonrpc": "2.0", "method": method, "params": params}


class LineFramer:
    """Splits a byte stream into one message a line, without ever holding more than the limit."""

    def __init__(self, limit: int = MAX_MESSAGE_BYTES) -> None:
        self._limit = limit
        self._line = bytearray()
        self._oversize_head: bytes | None = None  # while set, `_line` keeps only the latest bytes

    def feed(self, chunk: bytes) -> Iterator[bytes | RpcError]:
        """Yield each line that the chunk completes, less blank ones, or the error for a line over the limit."""
        *ends, start = chunk.split(b"\n")
        for end in ends:
            if not self._line and end.startswith(b"{") and len(end) <= self._limit:  # as nearly always
                yield end
                continue
            self._add(end)
            line, head = bytes(self._line), self._oversize_head
            self._line, self._oversize_head = bytearray(), None
            if head is not None:
                yield too_large(head, line)
            elif line and not line.isspace():
                yield line
        if start:
            self._add(start)

    def _add(self, piece: bytes) -> None:
        self._line += piece
        if self._oversize_head is None and len(self._line) > self._limit:
            self._oversize_head = bytes(self._line[:EDGE_BYTES])
        if self._oversize_head is not None:
            self._line = self._line[-EDGE_BYTES:]
