"""Who is calling and what they may use, and the records that say what became of their requests."""

import logging
from collections.abc import Iterable, Iterator
from fnmatch import fnmatchcase
from typing import NamedTuple

from mcpsh.base import text
from mcpsh.base.jsontext import Json
from mcpsh.base.log import Log
from mcpsh.config.kinds import OWNER
from mcpsh.config.settings import Settings
from mcpsh.loading.script import LoadedScript
from mcpsh.script.registry import APPROVE_TOOL, Registry
from mcpsh.script.specs import ToolSpec

_AS_TOOL_NAME = str.maketrans(":/. ", "____")
_LOGGED_STDERR = 8000
_LOGGED_STATUSES = (401, 403, 429, 503)  # clients meet the others in their ordinary course


class Origin(NamedTuple):
    """Where a request came from. `forwarded_for` and `client` are only the client's own word."""

    address: str | None = None
    forwarded_for: str | None = None
    client: str | None = None
    made_by: str | None = None  # the owner, if they made it in a caller's name with `mcpsh call --as`


class Grant(NamedTuple):
    """The name and the scopes that a token stands for."""

    name: str
    scopes: frozenset[str]
    digest: str = ""  # of the token
    expires: float | None = None
    steps_up: bool = False  # whether its client can get more scopes, and so is shown the tools that need them
    display_name: str = ""  # from --oauth-name-claim. It can change and need not be unique, so nothing belongs to it
    claims: str = ""  # of an OAuth token, as JSON
    from_rules: frozenset[str] = frozenset()  # the scopes that the callers file gave for those claims


class Caller(NamedTuple):
    """The sender of a request, as the transport established it, with the operator's limits on what anyone may use."""

    grant: Grant | None = None  # the server's owner needs none, and has every scope
    origin: Origin = Origin()
    read_only: bool = False
    enable: tuple[str, ...] = ()
    disable: tuple[str, ...] = ()
    sees_all_jobs: bool = False

    @property
    def name(self) -> str:
        """The name to which sessions, `requestState`, jobs and paged output belong."""
        return self.grant.name if self.grant else OWNER

    @property
    def display_name(self) -> str:
        """The name that people read, and that a tool gets as $MCP_CALLER."""
        return (self.grant and self.grant.display_name) or self.name

    @property
    def steps_up(self) -> bool:
        return bool(self.grant and self.grant.steps_up)

    def has(self, scopes: Iterable[str]) -> bool:
        return not self.grant or self.grant.scopes.issuperset(scopes)

    def is_shown(self, tool: ToolSpec) -> bool:
        return not self.refusal(tool) and (self.has(tool.scopes) or self.steps_up)

    def refusal(self, tool: ToolSpec) -> str | None:
        """Return why the operator lets nobody use a tool, or None if it may be used."""
        if tool.kind != "tool" or tool is APPROVE_TOOL:  # for that, the tool that is approved counts
            return None
        if self.read_only and not tool.is_read_only:
            return "this server is running read-only"
        if (self.disable and matches(tool, self.disable)) or (self.enable and not matches(tool, self.enable)):
            return "the server's operator has disabled it"
        return None


def matches(tool: ToolSpec, globs: Iterable[str]) -> bool:
    """Return whether a glob matches the tool's name, its function's, or that of its task, such as db:drop."""
    return any(
        fnmatchcase(tool.name, glob)
        or fnmatchcase(tool.name, glob.translate(_AS_TOOL_NAME))
        or (glob.startswith("tool_") and fnmatchcase(tool.function, glob))
        for glob in globs
    )


def unmatched_globs(settings: Settings, registry: Registry) -> Iterator[str]:
    """Yield a warning for each --enable and --disable that matches no tool."""
    for flag, globs in (("--enable", settings.enable), ("--disable", settings.disable)):
        for glob in globs:
            if not any(matches(tool, [glob]) for tool in registry.tools.values()):
                nearest = text.nearest(glob.removeprefix("tool_"), registry.tools, 0)
                yield f"{flag} {glob} matches no tool. The nearest is {nearest}."


class CallRecord(NamedTuple):
    """What became of one call, for the log, the audit log and the metrics."""

    id: str
    caller: Caller
    kind: str  # tool, prompt, resource or completion
    name: str
    arguments: Json
    outcome: str  # ok, input_required, accepted (as a job), cancelled, or a failure's code
    is_failure: bool
    level: int
    ms: float
    status: int | None
    detail: str | None  # for the operator
    stderr: str
    job: str | None  # that it was accepted as
    answers: Json | None = None
    script: LoadedScript | None = None
    call_id: str | None = None  # for a job, the `id` of the call that made it
    approver: str | None = None

    def write_to(self, log: Log) -> None:
        fields: Json = {self.kind: text.shorten(self.name, 200), "outcome": self.outcome, "ms": self.ms, "id": self.id}
        if self.caller.grant:
            fields |= {"caller": self.caller.name, "caller_name": self.caller.grant.display_name or None}
        if self.approver:
            fields["approver"] = self.approver
        if self.is_failure or self.job or self.detail:
            fields["status"] = self.status if self.is_failure else None
            fields["detail"] = f"as the job {self.job}" if self.job else self.detail
            fields["stderr"] = self.stderr[-_LOGGED_STDERR:] or None if self.is_failure else None
        log.write(self.level, "call", {"arguments": self.arguments, "stderr": self.stderr or None}, **fields)


class RequestRecord(NamedTuple):
    """What became of a request that is no call, if it was refused or changed a job."""

    caller: str | None  # None if it was not recognised
    origin: Origin
    outcome: str
    method: str | None = None
    status: int | None = None  # of HTTP
    detail: str | None = None
    job: str | None = None

    def write_to(self, log: Log) -> None:
        log.write(
            logging.INFO if self.status in _LOGGED_STATUSES else logging.DEBUG,
            "request",
            method=self.method,
            outcome=self.outcome,
            status=self.status,
            caller=self.caller,
            address=self.origin.address,
            detail=self.detail,
        )
