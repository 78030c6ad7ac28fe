"""JSON-RPC 2.0 envelopes and error codes.

Splits a byte stream into one message a line, without ever holding more than the limit.
"""

import re
from collections.abc import Iterator
from contextlib import suppress
from typing import Any, NamedTuple, Protocol

import msgspec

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
EDGE_BYTES = 1024  # how much of each end of an unparsed message is searched for its id

_LINE_ENDS_TO_SOME = {chr(code).encode(): b"\\u%04x" % code for code in (0x85, 0x2028, 0x2029)}
_SCALAR = rb'(?:"(?:[^"\\]|\\.)*"|-?\d+)'
_MEMBER = rb'\s*"\w+"\s*:\s*' + _SCALAR + rb"\s*"
_ID = rb'\s*"id"\s*:\s*(' + _SCALAR + rb")\s*"
_ID_FIRST = rb"\s*\{(?:" + _MEMBER + rb",)*" + _ID + rb"[,}]"
_ID_LAST = rb"," + _ID + rb"(?:," + _MEMBER + rb")*\}\s*\Z"


class Outlet(Protocol):
    """Where a transport takes messages for the client."""

    def send(self, message: Json) -> None: ...
    async def wait_until_reading(self) -> None: ...
    def room(self) -> int | None:
        """The most bytes that a result's content may take from now on, if there is a limit."""


class RpcError(Exception):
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

    @property
    def meta(self) -> Json:
        meta = self.params.get("_meta") if isinstance(self.params, dict) else None
        return meta if isinstance(meta, dict) else {}


class Response(NamedTuple):
    id: Id | None
    result: Any  # None after an error


def decode(data: bytes) -> Any:
    try:
        return jsontext.parse(data.decode().removeprefix("\ufeff"))
    except jsontext.TooDeep as error:
        raise RpcError(INVALID_REQUEST, f"The message is {error}.", id=_find_id(data, data)) from None
    except MemoryError:
        raise RpcError(INTERNAL_ERROR, "The server has no memory for this message.", id=_find_id(data, data)) from None
    except UnicodeDecodeError:
        raise RpcError(PARSE_ERROR, "Parse error: the message is not UTF-8.") from None
    except ValueError as error:
        raise RpcError(PARSE_ERROR, f"Parse error: the message is not JSON ({str(error).partition(';')[0]}).") from None


def encode(message: Json | list[Json]) -> bytes:
    """msgspec is ten times as fast as Python's encoder, but cannot write a lone surrogate or a subclass of str."""
    try:
        data = msgspec.json.encode(message)
    except (UnicodeEncodeError, TypeError):
        return jsontext.compact_ascii(message).encode()
    for character, escape in () if data.isascii() else _LINE_ENDS_TO_SOME.items():
        data = data.replace(character, escape)
    return data


def too_large(head: bytes, tail: bytes) -> RpcError:
    return RpcError(INVALID_REQUEST, f"The message is over {MAX_MESSAGE_BYTES // 2**20} MiB.", id=_find_id(head, tail))


def _find_id(head: bytes, tail: bytes) -> Id | None:
    """Clients put the id before the params or after them, so it can be read without parsing those."""
    found = re.match(_ID_FIRST, head[:EDGE_BYTES]) or re.search(_ID_LAST, tail[-EDGE_BYTES:])
    with suppress(ValueError):
        return as_id(jsontext.parse(found[1].decode())) if found else None
    return None


def as_id(value: Any) -> Id | None:
    return value if type(value) in (str, int) else None


def read(message: Any) -> Request | Response:
    if not isinstance(message, dict):
        raise RpcError(INVALID_REQUEST, "Invalid request: a message must be a JSON object.")
    id, method = as_id(message.get("id")), message.get("method")
    if isinstance(method, str) and "id" not in message:
        return Request(None, method, message.get("params"))
    if "method" not in message and ("result" in message or "error" in message):
        return Response(id, message.get("result"))
    if message.get("jsonrpc") != "2.0":
        raise RpcError(INVALID_REQUEST, 'Invalid request: "jsonrpc" must be "2.0".', id=id)
    if not isinstance(method, str):
        raise RpcError(INVALID_REQUEST, 'Invalid request: "method" must be a string.', id=id)
    if id is None:
        raise RpcError(INVALID_REQUEST, 'Invalid request: "id" must be a string or an integer.')
    return Request(id, method, message.get("params"))


def notification(method: str, params: Json) -> Json:
    return {"jsonrpc": "2.0", "method": method, "params": params}


class LineFramer:
    def __init__(self, limit: int = MAX_MESSAGE_BYTES) -> None:
        self._limit = limit
        self._line = bytearray()
        self._oversize_head: bytes | None = None  # while set, `_line` keeps only the latest bytes

    def feed(self, chunk: bytes) -> Iterator[bytes | RpcError]:
        """Each line that the chunk completes, less blank ones, or the error for a line over the limit."""
        *ends, start = chunk.split(b"\n")
        for end in ends:
            self._add(end)
            line, head = bytes(self._line), self._oversize_head
            self._line, self._oversize_head = bytearray(), None
            if head is not None:
                yield too_large(head, line)
            elif line and not line.isspace():
                yield line
        self._add(start)

    def _add(self, piece: bytes) -> None:
        self._line += piece
        if self._oversize_head is None and len(self._line) > self._limit:
            self._oversize_head = bytes(self._line[:EDGE_BYTES])
        if self._oversize_head is not None:
            self._line = self._line[-EDGE_BYTES:]
