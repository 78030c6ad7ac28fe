"""An OAuth issuer's signing keys: discovered, kept, and fetched again in a thread when they may have changed.

Checks OAuth access tokens that are JWTs (MCP 2026-07-28 basic/authorization, "Token Handling"; RFC 9068).
"""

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

from mcpsh.auth import BadToken, CannotTell
from mcpsh.base import __version__, jsontext, text
from mcpsh.base.errors import ParseError
from mcpsh.base.jsontext import Json
from mcpsh.base.log import Log
from mcpsh.calls.caller import Grant
from mcpsh.config import kinds
from mcpsh.config.settings import Settings

_BY_KEY_TYPE = {
    "RSA": ("RS256", "RS384", "RS512", "PS256", "PS384", "PS512"),
    "EC": ("ES256", "ES384", "ES512"),
    "OKP": ("EdDSA",),
}
ALGORITHMS = {name for names in _BY_KEY_TYPE.values() for name in names}  # never `none`, nor a shared secret's

_FRESH_SECONDS = 300.0
_RETRY_SECONDS = 15.0
_PAUSE_SECONDS = 1.0  # between fetches, as anyone can send a token that names an unknown key
_FETCH_SECONDS = 5.0
_MOST_BYTES = 2**20


class Key(NamedTuple):
    id: str | None
    algorithms: tuple[str, ...]
    public: Any


class Issuer:
    def __init__(self, url: str, log: Log) -> None:
        self.url = url
        self.keys: list[Key] = []
        self._log = log
        self._fetching = anyio.Lock()
        self._threads = anyio.CapacityLimiter(2)
        self._began = self._ended = -math.inf  # the last fetch
        self._fault: str | None = None  # why that failed

    async def keys_for(self, id: object, algorithm: str) -> list[Key]:
        """One that is unknown may be new, so it waits for the next fetch. Raises CannotTell."""

        def fitting() -> list[Key]:
            return [key for key in self.keys if id in (None, key.id) and algorithm in key.algorithms]

        if not fitting():
            await self._fetch_after(time.monotonic())
            if self._fault and not fitting():
                raise CannotTell
        return fitting()

    async def refresh(self) -> None:
        await self._fetch_after(time.monotonic() - (_RETRY_SECONDS if self._fault else _FRESH_SECONDS))

    async def _fetch_after(self, moment: float) -> None:
        async with self._fetching:
            if (self._ended if self._fault else self._began) >= moment:
                return
            await anyio.sleep(max(0, self._ended + _PAUSE_SECONDS - time.monotonic()))
            began, fault = time.monotonic(), None
            try:
                with anyio.fail_after(_FETCH_SECONDS):
                    self.keys = await to_thread.run_sync(_keys, self.url, abandon_on_cancel=True, limiter=self._threads)
            except (OSError, ValueError, http.client.HTTPException, ParseError) as error:
                fault = str(error) or "it did not answer in time"
            if fault and fault != self._fault:
                self._log.write(logging.ERROR, "cannot get the issuer's keys", known=len(self.keys), detail=fault)
            elif not fault and (self._fault or self._ended < 0):
                self._log.write(logging.INFO, "got the issuer's keys", keys=len(self.keys))
            self._began, self._ended, self._fault = began, time.monotonic(), fault


def _keys(issuer: str) -> list[Key]:
    metadata = _metadata(issuer)
    if metadata.get("issuer") != issuer:  # RFC 8414, 3.3
        raise ValueError(f"it calls itself {text.quoted(metadata.get('issuer'))}; give exactly that to --oauth-issuer")
    listed = _get(str(metadata.get("jwks_uri"))).get("keys")
    keys = list(filter(None, map(_parse_key, listed))) if isinstance(listed, list) else []
    if not keys:
        raise ValueError("its jwks_uri lists no public key for signatures")
    return keys


def _metadata(issuer: str) -> Json:
    """The places and their order are those of MCP 2026-07-28 basic/authorization/authorization-server-discovery."""
    parts = urlsplit(issuer.rstrip("/"))
    root, faults = f"{parts.scheme}://{parts.netloc}", []
    places = [
        f"{root}/.well-known/{name}{parts.path}" for name in ("oauth-authorization-server", "openid-configuration")
    ]
    for url in dict.fromkeys([*places, f"{root}{parts.path}/.well-known/openid-configuration"]):
        try:
            if "jwks_uri" in (metadata := _get(url)):
                return metadata
            faults.append(f"{url} has no jwks_uri")
        except ValueError as error:
            faults.append(str(error))
    raise ValueError("; ".join(faults))


def _get(url: str) -> Json:
    headers = {"Accept": "application/json", "User-Agent": f"mcpsh/{__version__}"}
    try:
        with urllib.request.urlopen(
            urllib.request.Request(kinds.parse_secure_url(url), headers=headers), timeout=_FETCH_SECONDS
        ) as response:
            kinds.parse_secure_url(response.url)  # a redirect may have left TLS
            document = jsontext.parse(response.read(_MOST_BYTES).decode())
    except urllib.error.HTTPError as error:
        error.close()
        raise ValueError(f"{url} answers {error.code}") from None
    except ValueError:
        document = None
    if not isinstance(document, dict):
        raise ValueError(f"{url} gives no JSON object")
    return document


def _parse_key(jwk: Any) -> Key | None:
    """Keys of other kinds are passed over (RFC 7517, 5)."""
    try:
        algorithms = tuple(name for name in _BY_KEY_TYPE[jwk["kty"]] if jwk.get("alg", name) == name)
        is_usable = algorithms and jwk.get("use", "sig") == "sig" and "d" not in jwk
        return Key(jwk.get("kid"), algorithms, jwt.PyJWK(jwk).key) if is_usable else None
    except (jwt.PyJWTError, LookupError, TypeError, ValueError):
        return None


_SKEW_SECONDS = 30  # for a token from an issuer whose clock is ahead
_MOST_REMEMBERED = 1000
_FAULTS: dict[type[Exception], str] = {
    jwt.ExpiredSignatureError: "has expired",
    jwt.ImmatureSignatureError: "is not valid yet",
    jwt.InvalidAudienceError: "is for another audience",
    jwt.InvalidIssuerError: "is from another issuer",
    jwt.MissingRequiredClaimError: "lacks one of the claims iss, aud, exp and sub",
}


class AccessTokens:
    def __init__(self, settings: Settings, log: Log) -> None:
        assert settings.oauth_issuer and settings.resource
        resource = settings.resource.rstrip("/")
        self._audiences = [settings.oauth_audience] if settings.oauth_audience else [resource, f"{resource}/"]
        self._issuer = Issuer(settings.oauth_issuer, log)
        self._checked: dict[str, tuple[Key, Grant]] = {}  # a signature takes as long as a tenth of a call

    async def grant_of(self, token: str) -> Grant:
        checked = self._checked.get(token)
        if not checked or checked[0] not in self._issuer.keys:
            checked = await self._check(token)
            if len(self._checked) >= _MOST_REMEMBERED:
                self._checked.clear()
            self._checked[token] = checked
        if (checked[1].expires or 0) <= time.time():
            raise BadToken(_FAULTS[jwt.ExpiredSignatureError])
        return checked[1]

    def has_withdrawn(self, grant: Grant) -> bool:
        """A JWT cannot be withdrawn. It only expires."""
        return False

    async def refresh(self) -> None:
        await self._issuer.refresh()

    async def _check(self, token: str) -> tuple[Key, Grant]:
        # What fails on its own claims needs no key, so it gets its 401 even while the issuer is down.
        self._claims(token, None)
        try:
            header = jwt.get_unverified_header(token)
        except jwt.PyJWTError:  # older versions check `kid` only here
            raise BadToken("is not a well-formed JWT") from None
        if not isinstance(algorithm := header.get("alg"), str) or algorithm not in ALGORITHMS:
            raise BadToken("is not signed with a public-key algorithm")
        for key in await self._issuer.keys_for(header.get("kid"), algorithm):
            if claims := self._claims(token, key):
                return key, _grant(claims)
        raise BadToken("is not signed by the issuer")

    def _claims(self, token: str, key: Key | None) -> Json | None:
        """None if the signature is not this key's. With no key, all else is checked."""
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
            raise BadToken(_FAULTS.get(type(error), "is not a well-formed JWT")) from None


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
