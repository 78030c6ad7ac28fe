"""What an HTTP request must pass before it is served: Host, Origin, the token, limits, and headers that agree."""

import asyncio
import base64
import hmac
import ipaddress
import os
import re
from collections.abc import Callable, Iterable, Iterator
from contextlib import suppress
from typing import Any
from urllib.parse import urlsplit

from starlette.datastructures import Headers
from starlette.requests import Request

from mcpsh.auth import Authority, BadToken, IssuerUnreachable, looks_like_jwt, peers
from mcpsh.base import jsontext, text
from mcpsh.base.jsontext import MAX_MESSAGE_BYTES, Json
from mcpsh.calls.caller import Caller, Grant, Origin
from mcpsh.config.settings import Settings
from mcpsh.server.request import SCOPES_KEY
from mcpsh.server.server import McpServer
from mcpsh.wire import jsonrpc
from mcpsh.wire.jsonrpc import HEADER_MISMATCH, INVALID_REQUEST, Reply, RpcError
from mcpsh.wire.protocol import STATELESS, VERSION_KEY

_WELL_KNOWN = "/.well-known/oauth-protected-resource"
_OPENID_SCOPES = ("openid", "profile", "email", "address", "phone", "offline_access")  # these never have a prefix
_LOOPBACK_NAMES = ("localhost", "127.0.0.1", "::1")
_PROXY_HEADER = re.compile(rb"forwarded|(real|client|connecting)-ip|^via$")
_MAX_TOKEN_LENGTH = 16_384
_MAX_FORWARDING_LENGTH = 200
_STALL_SECONDS = 5.0
_BODY_SECONDS = 60.0
VERSION_HEADER = "MCP-Protocol-Version"
SESSION_HEADER = "Mcp-Session-Id"
_NAME_FIELDS = {"tools/call": "name", "prompts/get": "name", "resources/read": "uri"}
_NAME_FIELDS |= dict.fromkeys(("tasks/get", "tasks/update", "tasks/cancel"), "taskId")


class Challenges:
    """Tells a client how to get in, with the challenges of RFC 6750 and the metadata of RFC 9728."""

    def __init__(self, server: McpServer) -> None:
        self._server = server
        self._resource = server.settings.resource
        parts = urlsplit(self._resource or "")
        own_path = _WELL_KNOWN + parts.path.rstrip("/")
        self.metadata_paths = {own_path, _WELL_KNOWN} if self._resource else set()
        self._metadata_url = f"{parts.scheme}://{parts.netloc}{own_path}" if self._resource else None

    def metadata(self) -> Json:
        return jsontext.present(
            resource=self._resource,
            authorization_servers=[self._server.settings.oauth_issuer],
            scopes_supported=self._to_ask_for(self._least_scopes()) or None,
            bearer_methods_supported=["header"],
            resource_name=self._server.registry.title or self._server.registry.name,
        )

    def for_a_token(self, had_one: bool) -> dict[str, str]:
        if not self._resource:
            return self._header()
        scope = " ".join(self._to_ask_for(self._least_scopes()))
        return self._header(error="invalid_token" if had_one else None, scope=scope)

    def for_more_scopes(self, reply: Reply) -> dict[str, str] | None:
        """Return the challenge for a reply that asks for more scopes. It names them all, so one step-up is enough."""
        data = reply.get("error", {}).get("data") if self._resource and isinstance(reply, dict) else None
        needed = data and data.get(SCOPES_KEY)
        return self._header(error="insufficient_scope", scope=" ".join(self._to_ask_for(needed))) if needed else None

    def _to_ask_for(self, needed: list[str]) -> list[str]:
        """Return the scopes that a client should ask the issuer for, as the issuer spells them."""
        settings = self._server.settings
        prefix = settings.oauth_scope_prefix or ""
        # An issuer refuses a scope that it does not know, such as one that only the callers file gives.
        scopes = [*settings.oauth_scope, *(needed if settings.steps_up else ())]
        return list(dict.fromkeys(s if s in _OPENID_SCOPES else prefix + s.removeprefix(prefix) for s in scopes))

    def _least_scopes(self) -> list[str]:
        """Return the scopes without which nothing can be used. We list no others, as a client asks for them all."""
        lists = self._server.registry.lists.values()
        needs = [set(entry.scopes) for entries in lists for entry in entries.values()]
        return sorted(set.intersection(*needs)) if needs else []

    def _header(self, **parameters: str | None) -> dict[str, str]:
        parameters["resource_metadata"] = self._metadata_url
        said = ", ".join(f'{name}="{value}"' for name, value in parameters.items() if value)
        return {"WWW-Authenticate": f"Bearer {said}".rstrip()}


class Refusal(Exception):
    """An HTTP error status, with a JSON-RPC error as its body."""

    def __init__(self, status: int, why: str | RpcError, headers: dict[str, str] | None = None) -> None:
        super().__init__(why)
        self.status = status
        self.error = RpcError(INVALID_REQUEST, why) if isinstance(why, str) else why
        self.headers = headers or {}


def _host_name(url: str) -> str | None:
    try:
        return None if "@" in url else urlsplit(url).hostname
    except ValueError:
        return None


def is_loopback(host: str) -> bool:
    try:
        address = ipaddress.ip_address(host)
    except ValueError:
        return False
    return (getattr(address, "ipv4_mapped", None) or address).is_loopback


def goes_by_user(settings: Settings, has_token: bool) -> bool:
    """Return whether callers are admitted by their user id, as they are unless the operator has chosen another way."""
    return not (has_token or settings.has_named_callers or settings.no_auth)


def _why_not_our_user(request: Request) -> str | None:
    """Return why a request cannot be taken for one of the server's own user or of root, or None if it can."""
    client, server = request.scope.get("client"), request.scope.get("server")
    # A proxy speaks for others. ASGI servers also copy these headers to `client`, where they could name our own socket.
    if any(_PROXY_HEADER.search(name) for name, _ in request.headers.raw):
        return "came through a proxy"
    if not (client and server and is_loopback(server[0])):  # ASGI does not tell who is behind a Unix socket
        return "did not come to a loopback address"
    if (user := peers.user_of(client, server)) is None:
        return "is from a user who cannot be identified"
    return None if user in (0, os.geteuid()) else f"is from the user with the id {user}"


class Access:
    """Decides who a request comes from, and whether they may come in."""

    def __init__(self, server: McpServer) -> None:
        settings = server.settings
        self._owner = server.owner
        self._token = server.token
        self._authority = server.authority
        self._header = settings.oauth_header
        self.challenges = Challenges(server)
        self._goes_by_user = goes_by_user(settings, bool(server.token))
        own = [settings.http[0].lower() if settings.http else None, _host_name(settings.resource or "")]
        self._hosts = {*_LOOPBACK_NAMES, *own, *(_host_name(f"//{name}") for name in settings.allow_host)}
        self._hosts -= {"0.0.0.0", "::", None}
        self.origins = [origin.lower().rstrip("/") for origin in settings.allow_origin]

    async def caller_of(self, request: Request) -> Caller:
        """Return the sender of a request, or raise Refusal."""
        self._check_host_and_origin(request)
        if self._goes_by_user and (fault := _why_not_our_user(request)):
            message = f"With no token, only the server's own user may call, and this request {fault}."
            raise Refusal(403, f"{message} The operator can set MCPSH_TOKEN, or admit everyone with --no-auth.")
        token = self._token_of(request.headers)
        if self._token and not hmac.compare_digest(token.encode("latin-1"), os.fsencode(self._token)):
            raise self._no_entry("is missing or wrong", had_one=bool(token))
        grant = await self._grant_of(self._authority, token) if self._authority else None
        return self._owner._replace(grant=grant, origin=origin_of(request))

    def is_revoked(self, caller: Caller) -> bool:
        return bool(self._authority and caller.grant and self._authority.is_revoked(caller.grant))

    def check_still_admitted(self, caller: Caller) -> None:
        """Raise Refusal if the caller has been revoked since their token was checked. A body may take a minute."""
        if self.is_revoked(caller):
            raise self._no_entry("has been withdrawn")

    def _token_of(self, headers: Headers) -> str:
        """Return the bearer token. With --oauth-header a JWT counts only there, and a named token comes as usual."""
        scheme, _, token = headers.get("authorization", "").partition(" ")
        token = token.strip() if scheme.lower() == "bearer" else ""
        if self._header and (self._header in headers or looks_like_jwt(token)):
            return re.sub("(?i)^bearer +", "", headers.get(self._header, ""))
        return token

    async def _grant_of(self, authority: Authority, token: str) -> Grant:
        if not token:
            raise self._no_entry("is missing", had_one=False)
        if len(token) > _MAX_TOKEN_LENGTH:
            raise self._no_entry(f"is over {_MAX_TOKEN_LENGTH} characters")
        try:
            return await authority.grant_of(token)
        except BadToken as error:
            raise self._no_entry(str(error)) from None
        except IssuerUnreachable:
            message = "The token cannot be checked, as its issuer is out of reach. Retry shortly."
            raise Refusal(503, message, {"Retry-After": "5"}) from None

    def _no_entry(self, fault: str, had_one: bool = True) -> Refusal:
        how = f"{self._header}: TOKEN" if self._header else "Authorization: Bearer TOKEN"
        message = f"The token {fault}. Send it as `{how}`."
        return Refusal(401, message, self.challenges.for_a_token(had_one))

    def _check_host_and_origin(self, request: Request) -> None:
        """Raise Refusal for a foreign Host or Origin. A web page can reach loopback, but cannot choose these two.

        MCP basic/transports/streamable-http, "Security & Endpoint".
        """
        host, origin = request.headers.get("host", ""), request.headers.get("origin")
        if "*" not in self._hosts and _host_name(f"//{host}") not in self._hosts:
            message = f"The Host {text.quoted(host)} is not allowed. The operator can add it with --allow-host."
            raise Refusal(403, message)
        if origin is None or _host_name(origin) in _LOOPBACK_NAMES:
            return
        if not {"*", origin.lower()}.intersection(self.origins):
            message = f"The Origin {text.quoted(origin)} is not allowed. The operator can add it with --allow-origin."
            raise Refusal(403, message)


def origin_of(request: Request) -> Origin:
    """Return where a request came from. A proxy adds its word after the client's, so the end is what is kept."""
    forwarded_for = ", ".join(request.headers.getlist("x-forwarded-for"))[-_MAX_FORWARDING_LENGTH:]
    return Origin(request.client and request.client.host, forwarded_for or None)


async def read_body(request: Request) -> bytes:
    if request.headers.get("content-type", "").partition(";")[0].strip().lower() != "application/json":
        raise Refusal(415, "Send the message with `Content-Type: application/json`.")
    if int(request.headers.get("content-length", 0)) > MAX_MESSAGE_BYTES:
        raise Refusal(413, jsonrpc.too_large(b"", b""))
    body = bytearray()
    clock = asyncio.get_running_loop().time
    latest = clock() + _BODY_SECONDS
    with suppress(TimeoutError):
        async with asyncio.timeout(_STALL_SECONDS) as patience:
            async for chunk in request.stream():
                if len(body) + len(chunk) > MAX_MESSAGE_BYTES:
                    raise Refusal(413, jsonrpc.too_large(bytes((body or chunk)[: jsonrpc.EDGE_BYTES]), b""))
                if body and chunk:
                    patience.reschedule(min(latest, clock() + _STALL_SECONDS))
                body += chunk
        return bytes(body)
    raise Refusal(408, "The request's body did not arrive in time.", {"Connection": "close"})


def check_mirrored(headers: Headers, expected: Iterable[tuple[str, Any]]) -> None:
    """Raise RpcError unless the headers agree with the body, since proxies route by the headers alone."""
    for name, value in expected:
        sent = headers.getlist(name)
        if not sent and value is not None:
            raise RpcError(HEADER_MISMATCH, f"Header mismatch: {name} is missing. Send it as {text.quoted(value)}.")
        if sent and (len(sent) > 1 or not _agrees(_decoded(name, sent[0].strip(" \t")), value)):
            said = f"{name} is {text.quoted(', '.join(sent))}, but the body has {text.quoted(value)}"
            raise RpcError(HEADER_MISMATCH, f"Header mismatch: {said}.")


def check_batch(messages: list[Any]) -> None:
    """Refuse a stateless request in a batch, where it would escape the header checks and its token's expiry."""
    metas = (jsonrpc.meta_of(each.get("params")) for each in messages if isinstance(each, dict))
    if any(meta.get(VERSION_KEY) == STATELESS.name for meta in metas):
        raise RpcError(INVALID_REQUEST, f"Invalid request: {STATELESS.name} has no batches. Send each request alone.")


def _decoded(name: str, header: str) -> str | None:
    if not re.fullmatch(r"[\t -~]*", header):
        return None
    wrapped = re.fullmatch(r"=\?base64\?(.*)\?=", header) if name not in (VERSION_HEADER, "Mcp-Method") else None
    try:
        return base64.b64decode(wrapped[1], validate=True).decode() if wrapped else header
    except ValueError:
        return None


def _agrees(header: str | None, value: Any) -> bool:
    if header is None or value is None or isinstance(value, str):
        return header is not None and header == value
    try:
        parsed = jsontext.parse(header)  # so that 42.0 equals 42
    except ValueError:
        return False
    return bool(parsed == value) and isinstance(parsed, bool) == isinstance(value, bool)


def mirrored_values(
    request: jsonrpc.Request, schema_of_tool: Callable[[str], Json | None]
) -> Iterator[tuple[str, Any]]:
    """Yield each header that a stateless request must have, with its value, or None if it must be absent.

    MCP 2026-07-28 basic/transports/streamable-http, "Request Metadata".
    """
    yield "Mcp-Method", request.method
    name = request.params.get(_NAME_FIELDS.get(request.method))
    if isinstance(name, str):
        yield "Mcp-Name", name
        if request.method == "tools/call":
            yield from _marked(schema_of_tool(name), request.params.get("arguments"))


def _marked(schema: Any, value: Any) -> Iterator[tuple[str, Any]]:
    if isinstance(schema, dict):
        if "x-mcp-header" in schema:
            yield f"Mcp-Param-{schema['x-mcp-header']}", value
        for name, part in schema.get("properties", {}).items():
            yield from _marked(part, value.get(name) if isinstance(value, dict) else None)
