"""Turns a bearer token into a named caller, using a callers file, an OAuth issuer or both."""

from collections.abc import Set
from typing import Protocol

from mcpsh.calls.caller import Grant


class BadToken(Exception):
    """The token is invalid. The message completes "The token …", and never quotes it."""


class IssuerUnreachable(Exception):
    """The token could not be checked, because its issuer is unreachable."""


class Authority(Protocol):
    """A source of callers and their scopes."""

    async def grant_of(self, token: str) -> Grant:
        """Return the caller and scopes of a token, or raise BadToken or IssuerUnreachable."""

    def is_revoked(self, grant: Grant) -> bool:
        """Return whether a token has lost its place, or one of its scopes, since it was granted."""

    def is_removed(self, name: str, seen_at: float = 0) -> bool:
        """Return whether a caller, whom some server admitted at this time, has been taken out of the callers file."""

    def has_lost(self, name: str, scopes: Set[str], seen_at: float = 0) -> bool:
        """Return whether the callers file has taken one of these scopes from a caller who had them at this time."""

    def may_grant(self, scope: str) -> bool:
        """Return whether any caller could have this scope."""

    async def refresh(self) -> None:
        """Reload the callers or keys, if a reload is due."""


def looks_like_jwt(token: str) -> bool:
    return token.count(".") == 2
