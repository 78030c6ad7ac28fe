"""Who is calling, as the transport established it, and what they may use."""

from collections.abc import Iterable
from fnmatch import fnmatchcase
from typing import NamedTuple

from mcpsh.config.kinds import OWNER
from mcpsh.script.specs import ToolSpec

REQUEST_VARIABLES = {"MCP_CALLER", "MCP_CALLER_SCOPES", "TRACEPARENT", "TRACESTATE"}  # what a tool is told


class Origin(NamedTuple):
    """Where a request came from. Only the address is more than its own word."""

    address: str | None = None
    forwarded_for: str | None = None
    client: str | None = None


class Grant(NamedTuple):
    """What a token stands for."""

    name: str
    scopes: frozenset[str]
    digest: str = ""  # of the token
    expires: float | None = None
    steps_up: bool = False  # its client can get more scopes, so it is shown what needs them


class Caller(NamedTuple):
    grant: Grant | None = None  # the server's owner needs none, and has every scope
    origin: Origin = Origin()
    read_only: bool = False
    enable: tuple[str, ...] = ()
    disable: tuple[str, ...] = ()
    sees_all_jobs: bool = False

    @property
    def name(self) -> str:
        """Sessions, `requestState`, jobs and paged output belong to it."""
        return self.grant.name if self.grant else OWNER

    @property
    def steps_up(self) -> bool:
        return bool(self.grant and self.grant.steps_up)

    def has(self, scopes: Iterable[str]) -> bool:
        return not self.grant or self.grant.scopes.issuperset(scopes)

    def is_shown(self, entry: ToolSpec) -> bool:
        return not self.refusal(entry) and (self.has(entry.scopes) or self.steps_up)

    def refusal(self, entry: ToolSpec) -> str | None:
        """Why the operator lets nobody use it."""
        if entry.kind != "tool":
            return None
        if self.read_only and not entry.is_read_only:
            return "this server is running read-only"
        if matches(entry, self.disable) or (self.enable and not matches(entry, self.enable)):
            return "the server's operator has disabled it"
        return None


def matches(tool: ToolSpec, globs: Iterable[str]) -> bool:
    """By the tool's name. A pattern that starts with tool_ plainly means the function's, too."""
    return any(
        fnmatchcase(tool.name, glob) or (glob.startswith("tool_") and fnmatchcase(tool.function, glob))
        for glob in globs
    )
