"""Validates OAuth access tokens that are JWTs (MCP 2026-07-28 basic/authorization, "Token Handling"; RFC 9068)."""

import http.client
import json
import logging
import math
import time
import urllib.error
import urllib.request
from collections.abc import Set
from contextlib import suppress
from pathlib import Path
from typing import Any, NamedTuple
from urllib.parse import urlsplit

import anyio
import jwt
from anyio import to_thread

from mcpsh.auth import BadToken, IssuerUnreachable, looks_like_jwt
from mcpsh.auth.callers import Callers
from mcpsh.auth.rules import values_of
from mcpsh.base import __version__, jsontext, text
from mcpsh.base.errors import McpshError, ParseError
from mcpsh.base.jsontext import Json
from mcpsh.base.log import Log
from mcpsh.calls.caller import Grant
from mcpsh.config import kinds
from mcpsh.config.settings import Settings

_ALGORITHMS_BY_KEY_TYPE = {
    "RSA": ("RS256", "RS384", "RS512", "PS256", "PS384", "PS512"),
    "EC": ("ES256", "ES384", "ES512"),
    "OKP": ("EdDSA",),
}
_ALGORITHMS = {name for names in _ALGORITHMS_BY_KEY_TYPE.values() for name in names}  # never `none` or HMAC

_FRESH_SECONDS = 300.0
_RETRY_SECONDS = 15.0
_PAUSE_SECONDS = 1.0  # between fetches, as anyone can send a token that names an unknown key
_FETCH_SECONDS = 5.0
_MAX_BYTES = 2**20
_SKEW_SECONDS = 30  # for a token from an issuer whose clock is ahead
_MAX_CACHED = 1000
_TOKEN_ERRORS: dict[type[Exception], str] = {
    jwt.ExpiredSignatureError: "has expired",
    jwt.ImmatureSignatureError: "is not valid yet",
    jwt.InvalidIssuerError: "is from another issuer",
    jwt.MissingRequiredClaimError: "lacks one of the claims iss, exp and sub",
}


class Key(NamedTuple):
    """One of the issuer's public keys."""

    id: str | None
    algorithms: tuple[str, ...]
    public: Any


class AccessTokens:
    """The Authority for an OAuth issuer. If there is a callers file too, it decides which tokens get in."""

    def __init__(self, settings: Settings, log: Log) -> None:
        assert settings.oauth_issuer and settings.resource
        self._settings = settings
        self._resources = [settings.resource.rstrip("/") + end for end in ("", "/")]
        self._callers = Callers(settings.callers, log, settings.oauth_issuer) if settings.callers else None
        self._issuer = Issuer(settings.oauth_issuer, settings.oauth_jwks, log)
        self._cache: dict[str, tuple[Key, Grant]] = {}  # checking a signature costs a tenth of a call

    async def grant_of(self, token: str) -> Grant:
        if self._callers and not looks_like_jwt(token):
            return await self._callers.grant_of(token)
        try:
            grant = await self._verified(token)
            return await self._callers.admit(grant) if self._callers else grant
        except BadToken as error:
            raise BadToken(f"{error}{_summary(token)}") from None

    def is_revoked(self, grant: Grant) -> bool:
        return bool(self._callers and self._callers.is_revoked(grant))

    def is_removed(self, name: str, seen_at: float = 0) -> bool:
        return bool(self._callers and self._callers.is_removed(name, seen_at))

    def has_lost(self, name: str, scopes: Set[str], seen_at: float = 0) -> bool:
        return bool(self._callers and self._callers.has_lost(name, scopes, seen_at))

    def may_grant(self, scope: str) -> bool:
        return not self._callers or self._callers.may_grant(scope)

    async def refresh(self) -> None:
        await self._issuer.refresh()
        if self._callers:
            await self._callers.refresh()

    async def _verified(self, token: str) -> Grant:
        cached = self._cache.get(token)
        if not cached or cached[0] not in self._issuer.keys:
            cached = await self._check(token)
            if len(self._cache) >= _MAX_CACHED:
                self._cache.clear()
            self._cache[token] = cached
        if (cached[1].expires or 0) <= time.time():
            raise BadToken(_TOKEN_ERRORS[jwt.ExpiredSignatureError])
        return cached[1]

    async def _check(self, token: str) -> tuple[Key, Grant]:
        # Check the claims first. That needs no key, so a bad token gets its 401 even while the issuer is down.
        self._check_audience(self._claims(token, None) or {})
        try:
            header = jwt.get_unverified_header(token)
        except jwt.PyJWTError:  # older versions check `kid` only here
            raise BadToken("is not a well-formed JWT") from None
        if not isinstance(algorithm := header.get("alg"), str) or algorithm not in _ALGORITHMS:
            raise BadToken("is not signed with a public-key algorithm")
        for key in await self._issuer.keys_for(header.get("kid"), algorithm):
            if claims := self._claims(token, key):
                return key, self._grant(claims)
        raise BadToken("is not signed by the issuer")

    def _claims(self, token: str, key: Key | None) -> Json | None:
        """Return the validated claims, or None if `key` did not sign them. With no key, skip the signature."""
        options: Any = {f"verify_{claim}": True for claim in ("exp", "nbf", "iss", "sub")}
        options |= {"verify_signature": bool(key), "require": ["iss", "exp", "sub"]}
        options |= {"verify_iat": False, "verify_aud": False}
        try:
            return jwt.decode(
                token,
                key.public if key else "",
                key.algorithms if key else None,
                options,
                issuer=self._issuer.url,
                leeway=_SKEW_SECONDS,
            )
        except (jwt.InvalidSignatureError, jwt.InvalidKeyError):
            return None
        except (jwt.PyJWTError, ValueError, TypeError, OverflowError, RecursionError) as error:
            raise BadToken(_TOKEN_ERRORS.get(type(error), "is not a well-formed JWT")) from None

    def _check_audience(self, claims: Json) -> None:
        ours, given = self._settings.oauth_audience, claims.get("aud")
        accepted: list[str | None] = [ours] if ours else [*self._resources]
        if ours and claims.get("client_id") == ours:  # Cognito sets aud only if the client has named a resource
            accepted += [None, *self._resources]
        if not any(each in accepted for each in (given if isinstance(given, list) else [given])):
            raise BadToken(f"is for another audience than {accepted[0]}")

    def _grant(self, claims: Json) -> Grant:
        settings = self._settings
        if "cnf" in claims:
            raise BadToken("is bound to a key of its client, which this server cannot check")
        if claims.get("token_use") == "id" and not settings.oauth_header:  # Cognito's, whose aud is the client's id
            raise BadToken("is an ID token, and not an access token")
        if not _is_name(claims["sub"]):
            raise BadToken("has a subject that cannot name a caller")
        # RFC 9068 has one string in `scope`. Entra ID has one in `scp`, and Okta a list.
        given = {name: _words(claims[name]) for name in ("scope", "scp") if isinstance(claims.get(name), str | list)}
        if not (given or self._callers):  # GitHub, for one, signs such a token for anyone and any audience
            raise BadToken("has no scope, so only a rule in a --callers file could admit it")
        words = filter(kinds.is_scope, (word for each in given.values() for word in each))
        scopes = frozenset(filter(None, (word.removeprefix(settings.oauth_scope_prefix or "") for word in words)))
        if claims.get("email_verified") in (False, "false"):  # the user may have typed anyone's address
            claims.pop("email", None)
        names = values_of(claims, settings.oauth_name_claim) if settings.oauth_name_claim else ()
        return Grant(
            claims["sub"],
            scopes,
            expires=int(claims["exp"]),
            steps_up=settings.steps_up,
            display_name=next(filter(_is_name, names), ""),
            claims=json.dumps(claims | given),
        )


def _is_name(name: str) -> bool:
    try:
        return bool(kinds.check_caller(name))
    except ParseError:
        return False


def _words(claim: str | list[Any]) -> list[Any]:
    return claim.split(" ") if isinstance(claim, str) else claim


def _summary(token: str) -> str:
    """Return what a refused token says of itself, from which an operator can correct a flag or a rule."""
    with suppress(jwt.PyJWTError, ValueError, TypeError, RecursionError):
        claims = jwt.decode(token, options={"verify_signature": False})
        said = (f"{name} {text.shorten(json.dumps(claims.get(name)), 200)}" for name in ("iss", "aud", "sub"))
        return f" (it has {', '.join(said)})"
    return ""


class Issuer:
    """A cache of an issuer's signing keys, which it fetches in a thread."""

    def __init__(self, url: str, jwks: Path | str | None, log: Log) -> None:
        self.url = url
        self._jwks = jwks
        try:
            self.keys = _fetch_keys(url, jwks) if isinstance(jwks, Path) else []
        except ValueError as error:
            raise McpshError(str(error), 'Give --oauth-jwks a JSON Web Key Set: {"keys": […]}.') from None
        self._log = log
        self._fetching = anyio.Lock()
        self._threads = anyio.CapacityLimiter(2)
        self._began = self._ended = -math.inf  # the times of the last fetch
        self._error: str | None = None  # why the last fetch failed

    async def keys_for(self, id: object, algorithm: str) -> list[Key]:
        """Return the matching keys, or raise IssuerUnreachable. An unknown key may be new, so wait for a fetch."""

        def matching() -> list[Key]:
            return [key for key in self.keys if id in (None, key.id) and algorithm in key.algorithms]

        if not matching():
            await self._fetch_after(time.monotonic())
            if self._error and not matching():
                raise IssuerUnreachable
        return matching()

    async def refresh(self) -> None:
        await self._fetch_after(time.monotonic() - (_RETRY_SECONDS if self._error else _FRESH_SECONDS))

    async def _fetch_after(self, moment: float) -> None:
        """Fetch the keys, unless that has been done since `moment`."""
        async with self._fetching:
            if (self._ended if self._error else self._began) >= moment:
                return
            await anyio.sleep(max(0, self._ended + _PAUSE_SECONDS - time.monotonic()))
            began, failure = time.monotonic(), None
            try:
                with anyio.fail_after(_FETCH_SECONDS):
                    self.keys = await to_thread.run_sync(
                        _fetch_keys, self.url, self._jwks, abandon_on_cancel=True, limiter=self._threads
                    )
            except (OSError, ValueError, http.client.HTTPException, ParseError, McpshError) as error:
                failure = str(error) or "it did not answer in time"
            if failure and failure != self._error:
                self._log.write(logging.ERROR, "cannot get the issuer's keys", known=len(self.keys), detail=failure)
            elif not failure and (self._error or self._ended < 0):
                self._log.write(logging.INFO, "got the issuer's keys", keys=len(self.keys))
            self._began, self._ended, self._error = began, time.monotonic(), failure


def _fetch_keys(issuer: str, jwks: Path | str | None) -> list[Key]:
    if not jwks:
        metadata = _fetch_metadata(issuer)
        if (name := metadata.get("issuer")) != issuer:  # RFC 8414, 3.3
            raise ValueError(f"it calls itself {text.quoted(name)}; give exactly that to --oauth-issuer")
        jwks = str(metadata.get("jwks_uri"))
    document = text.read_json(jwks, "the file of --oauth-jwks") if isinstance(jwks, Path) else _fetch_json(jwks)
    listed = document.get("keys") if isinstance(document, dict) else None
    keys = list(filter(None, map(_parse_key, listed))) if isinstance(listed, list) else []
    if not keys:
        raise ValueError(f"{jwks} lists no public key for signatures")
    return keys


def _fetch_metadata(issuer: str) -> Json:
    """Try the URLs of MCP 2026-07-28 basic/authorization/authorization-server-discovery, in its order."""
    parts = urlsplit(issuer.rstrip("/"))
    root, failures = f"{parts.scheme}://{parts.netloc}", []
    urls = [f"{root}/.well-known/{name}{parts.path}" for name in ("oauth-authorization-server", "openid-configuration")]
    for url in dict.fromkeys([*urls, f"{root}{parts.path}/.well-known/openid-configuration"]):
        try:
            if "jwks_uri" in (metadata := _fetch_json(url)):
                return metadata
            failures.append(f"{url} has no jwks_uri")
        except ValueError as error:
            failures.append(str(error))
    raise ValueError("; ".join(failures))


def _fetch_json(url: str) -> Json:
    # Kubernetes answers 406 unless the key set's own type is among these.
    headers = {"Accept": "application/json, application/jwk-set+json", "User-Agent": f"mcpsh/{__version__}"}
    try:
        with urllib.request.urlopen(
            urllib.request.Request(kinds.parse_secure_url(url), headers=headers), timeout=_FETCH_SECONDS
        ) as response:
            kinds.parse_secure_url(response.url)  # a redirect may have left TLS
            document = jsontext.parse(response.read(_MAX_BYTES).decode())
    except urllib.error.HTTPError as error:
        error.close()
        raise ValueError(f"{url} answers {error.code}") from None
    except ValueError:
        document = None
    if not isinstance(document, dict):
        raise ValueError(f"{url} gives no JSON object")
    return document


def _parse_key(jwk: Any) -> Key | None:
    """Parse a public signing key. Return None for any other kind, which is to be ignored (RFC 7517, 5)."""
    try:
        algorithms = tuple(name for name in _ALGORITHMS_BY_KEY_TYPE[jwk["kty"]] if jwk.get("alg", name) == name)
        is_usable = algorithms and jwk.get("use", "sig") == "sig" and "d" not in jwk
        return Key(jwk.get("kid"), algorithms, jwt.PyJWK(jwk).key) if is_usable else None
    except (jwt.PyJWTError, LookupError, TypeError, ValueError):
        return None
