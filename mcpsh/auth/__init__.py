"""Turns a token into a named caller: from a file, or from an OAuth issuer."""

from typing import Protocol

from mcpsh.calls.caller import Grant


class BadToken(Exception):
    """Its message completes "The token …", and quotes nothing of it."""


class CannotTell(Exception):
    """The token may be good, but what would show that is out of reach."""


class Authority(Protocol):
    async def grant_of(self, token: str) -> Grant:
        """Raises BadToken or CannotTell."""

    def has_withdrawn(self, grant: Grant) -> bool: ...
    async def refresh(self) -> None:
        """Learn what has changed, if it is time to."""
