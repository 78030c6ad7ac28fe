"""What a call needs from the layers above it: its server, its script and its client."""

import os
from collections.abc import Callable, Mapping
from contextlib import AbstractAsyncContextManager
from typing import Any, NamedTuple, Protocol

from mcpsh.base.jsontext import Json
from mcpsh.base.log import Log
from mcpsh.base.redactor import Redactor
from mcpsh.calls.caller import Caller
from mcpsh.calls.elicitation import Question
from mcpsh.calls.events import CallStarting, Event
from mcpsh.calls.limiter import Limiter
from mcpsh.calls.loaded import LoadedScript
from mcpsh.calls.paging import Output, Spool
from mcpsh.wire.protocol import LOG_LEVELS


class Host(NamedTuple):
    """What all the calls of one server share."""

    limiter: Limiter
    redactor: Redactor
    log: Log
    announce: Callable[[str], None]  # that a list or a resource has changed
    report: Callable[[Event], None]
    spool: Spool
    trace: bool = False
    audit: Callable[[CallStarting], None] = lambda call: None  # raises Failed if the call must not run


class ScriptSource(Protocol):
    def lease(self) -> AbstractAsyncContextManager[LoadedScript]:
        """The script as it is now, on a live shell that stays open until the block ends. Raises NotStarted."""


class Client(Protocol):
    """The other end of one request."""

    caller: Caller
    capabilities: Mapping[str, Any]
    is_model: bool  # its audience
    trace_context: Mapping[str, str]  # traceparent and tracestate

    def progress(self, done: float, total: float | None, message: str | None) -> None: ...
    def log(self, level: str, message: str) -> None: ...
    def room(self) -> int | None:
        """The most bytes of JSON that its result may take, if the way to it has a limit."""

    async def wait_until_reading(self) -> None:
        """Return when the client has taken enough of what it was sent."""

    async def answer(self, questions: Mapping[str, Question]) -> Mapping[str, Json]:
        """The responses that can be had now. With none, the open questions are the call's result."""


class Errand:
    """What belongs to one call, through all its attempts."""

    def __init__(self, id: str | None = None, follow: Callable[[str], None] | None = None) -> None:
        self.id = id or os.urandom(8).hex()
        self.follow = follow  # takes the output as it comes. Only a job has it
        self.outputs: list[Output] = []  # what was spooled


class Relay(NamedTuple):
    """Passes a run's events on to the server and to the client. Code outside any call has only the server."""

    host: Host
    client: Client | None = None
    name: str | None = None
    errand: Errand | None = None
    may_cut: bool = False  # whether the text may be cut to reach the client, as nobody has stated a limit

    def progress(self, done: float, total: float | None, message: str | None) -> None:
        if self.client:
            self.client.progress(done, total, message)

    def log(self, level: str, message: str) -> None:
        self.host.log.write(
            LOG_LEVELS[level], "mcp_log", name=self.name, text=message, id=self.errand and self.errand.id
        )
        if self.client:
            self.client.log(level, message)

    def output(self, lines: str) -> None:
        if self.errand and self.errand.follow:
            self.errand.follow(lines)

    def changed(self, subject: str) -> None:
        self.host.announce(subject)

    def begin_output(self) -> Output:
        assert self.client and self.errand
        self.errand.outputs.append(self.host.spool.begin(self.client.caller.name))
        return self.errand.outputs[-1]

    def room(self) -> int | None:
        return self.client.room() if self.client and self.may_cut else None
