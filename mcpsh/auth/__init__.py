"""Turns a bearer token into a named caller, using a callers file or an OAuth issuer."""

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

    def is_revoked(self, grant: Grant) -> bool: ...
    async def refresh(self) -> None:
        """Reload the callers or keys, if a reload is due."""
