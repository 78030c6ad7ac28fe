"""Validates OAuth access tokens that are JWTs (MCP 2026-07-28 basic/authorization, "Token Handling"; RFC 9068)."""

import http.client
import logging
import math
import time
import urllib.error
import urllib.request
from typing import Any, NamedTuple
from urllib.parse import urlsplit

import anyio
import jwt
from anyio import to_thread

from mcpsh.auth import BadToken, IssuerUnreachable
from mcpsh.base import __version__, jsontext, text
from mcpsh.base.errors import ParseError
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
    jwt.InvalidAudienceError: "is for another audience",
    jwt.InvalidIssuerError: "is from another issuer",
    jwt.MissingRequiredClaimError: "lacks one of the claims iss, aud, exp and sub",
}


class Key(NamedTuple):
    """One of the issuer's public keys."""

    id: str | None
    algorithms: tuple[str, ...]
    public: Any


class AccessTokens:
    """The Authority for an OAuth issuer."""

    def __init__(self, settings: Settings, log: Log) -> None:
        assert settings.oauth_issuer and settings.resource
        resource = settings.resource.rstrip("/")
        self._audiences = [settings.oauth_audience] if settings.oauth_audience else [resource, f"{resource}/"]
        self._issuer = Issuer(settings.oauth_issuer, log)
        self._cache: dict[str, tuple[Key, Grant]] = {}  # checking a signature costs a tenth of a call

    async def grant_of(self, token: str) -> Grant:
        cached = self._cache.get(token)
        if not cached or cached[0] not in self._issuer.keys:
            cached = await self._check(token)
            if len(self._cache) >= _MAX_CACHED:
                self._cache.clear()
            self._cache[token] = cached
        if (cached[1].expires or 0) <= time.time():
            raise BadToken(_TOKEN_ERRORS[jwt.ExpiredSignatureError])
        return cached[1]

    def is_revoked(self, grant: Grant) -> bool:
        """Return False: a JWT cannot be revoked, and only expires."""
        return False

    async def refresh(self) -> None:
        await self._issuer.refresh()

    async def _check(self, token: str) -> tuple[Key, Grant]:
        # Check the claims first. That needs no key, so a bad token gets its 401 even while the issuer is down.
        self._claims(token, None)
        try:
            header = jwt.get_unverified_header(token)
        except jwt.PyJWTError:  # older versions check `kid` only here
            raise BadToken("is not a well-formed JWT") from None
        if not isinstance(algorithm := header.get("alg"), str) or algorithm not in _ALGORITHMS:
            raise BadToken("is not signed with a public-key algorithm")
        for key in await self._issuer.keys_for(header.get("kid"), algorithm):
            if claims := self._claims(token, key):
                return key, _grant(claims)
        raise BadToken("is not signed by the issuer")

    def _claims(self, token: str, key: Key | None) -> Json | None:
        """Return the validated claims, or None if `key` did not sign them. With no key, skip the signature."""
        options: Any = {f"verify_{claim}": True for claim in ("exp", "nbf", "aud", "iss", "sub")}
        options |= {"verify_signature": bool(key), "verify_iat": False, "require": ["iss", "aud", "exp", "sub"]}
        try:
            return jwt.decode(
                token,
                key.public if key else "",
                key.algorithms if key else None,
                options,
                audience=self._audiences,
                issuer=self._issuer.url,
                leeway=_SKEW_SECONDS,
            )
        except (jwt.InvalidSignatureError, jwt.InvalidKeyError):
            return None
        except (jwt.PyJWTError, ValueError, TypeError, OverflowError, RecursionError) as error:
            raise BadToken(_TOKEN_ERRORS.get(type(error), "is not a well-formed JWT")) from None


def _grant(claims: Json) -> Grant:
    if "cnf" in claims:
        raise BadToken("is bound to a key of its client, which this server cannot check")
    try:
        name = kinds.check_caller(claims["sub"])
    except ParseError:
        raise BadToken("has a subject that cannot name a caller") from None
    # RFC 9068 has one string in `scope`. Entra ID has one in `scp`, and Okta a list.
    given = [claims.get("scope"), claims.get("scp")]
    words = (word for each in given if isinstance(each, str | list) for word in _words(each))
    return Grant(name, frozenset(filter(kinds.is_scope, words)), expires=int(claims["exp"]), steps_up=True)


def _words(claim: str | list[Any]) -> list[Any]:
    return claim.split(" ") if isinstance(claim, str) else claim


class Issuer:
    """A cache of an issuer's signing keys, which it fetches in a thread."""

    def __init__(self, url: str, log: Log) -> None:
        self.url = url
        self.keys: list[Key] = []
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
                        _fetch_keys, self.url, abandon_on_cancel=True, limiter=self._threads
                    )
            except (OSError, ValueError, http.client.HTTPException, ParseError) as error:
                failure = str(error) or "it did not answer in time"
            if failure and failure != self._error:
                self._log.write(logging.ERROR, "cannot get the issuer's keys", known=len(self.keys), detail=failure)
            elif not failure and (self._error or self._ended < 0):
                self._log.write(logging.INFO, "got the issuer's keys", keys=len(self.keys))
            self._began, self._ended, self._error = began, time.monotonic(), failure


def _fetch_keys(issuer: str) -> list[Key]:
    metadata = _fetch_metadata(issuer)
    if metadata.get("issuer") != issuer:  # RFC 8414, 3.3
        raise ValueError(f"it calls itself {text.quoted(metadata.get('issuer'))}; give exactly that to --oauth-issuer")
    listed = _fetch_json(str(metadata.get("jwks_uri"))).get("keys")
    keys = list(filter(None, map(_parse_key, listed))) if isinstance(listed, list) else []
    if not keys:
        raise ValueError("its jwks_uri lists no public key for signatures")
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
    headers = {"Accept": "application/json", "User-Agent": f"mcpsh/{__version__}"}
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
