"""`CallContext`, the one object that describes a request, and the `Services` that all requests share."""

import os
from collections.abc import Awaitable, Callable, Collection, Mapping
from contextlib import AbstractContextManager
from typing import Any

from mcpsh.base.jsontext import Json
from mcpsh.base.log import Log
from mcpsh.base.redactor import MASK, Redactor
from mcpsh.calls.caller import Caller, CallRecord, RequestRecord
from mcpsh.calls.elicitation import Elicitation, Question
from mcpsh.calls.limiter import Limiter
from mcpsh.calls.output import LiveOutput
from mcpsh.calls.paging import Spool, SpooledOutput
from mcpsh.config.settings import Settings
from mcpsh.loading.mount import Mount
from mcpsh.loading.script import LoadedScript, Tool
from mcpsh.script.registry import Registry
from mcpsh.script.specs import ToolSpec
from mcpsh.wire.protocol import LOG_LEVELS


class Services:
    """All that the calls of one server share. The server adds the starting and the stopping."""

    registry: Registry  # set once the scripts have loaded, and replaced by each reload

    def __init__(self, settings: Settings) -> None:
        self.settings = settings
        self.redactor = Redactor()
        self.log = Log(self.redactor)
        self.limiter = Limiter(settings)
        self.spool = Spool()
        self.mounts: list[Mount] = []
        self.before_run: list[Callable[[CallContext], None]] = []  # each may stop the call by raising Failed
        self.observers: list[Callable[[CallRecord | RequestRecord], None]] = []
        self.subscribers: set[Callable[[str], None]] = set()

    def mount_of(self, tool: ToolSpec) -> Mount:
        return self.mounts[self.registry.origin_of(tool)]

    def report(self, record: CallRecord | RequestRecord) -> None:
        """Pass a record to the log and to the observers, such as the audit log and the metrics."""
        record.write_to(self.log)
        for observe in self.observers:
            observe(record)

    def announce(self, changed: str) -> None:
        """Tell the subscribers that a list has changed, by its name, or a resource, by its URI."""
        for subscriber in list(self.subscribers):
            subscriber(changed)


class CallContext:
    """One request, from its arrival to its reply, through all its questions and replays.

    The methods reach the client. Here they do nothing, and a subclass gives them a way: `RequestContext` for a
    client's request, and `JobContext` for a job, whose client is the store.
    """

    is_job = False
    # These are set when the request turns out to be a call.
    kind = name = ""
    arguments: Json
    secret_arguments: Collection[str] = ()  # their names
    has_started = False  # whether `before_run` has passed it
    # These are from the latest run of its function, for its record.
    status: int | None = None
    was_lost = False  # whether the shell that was to report its status died
    stderr = ""
    bash_error: str | None = None
    script: LoadedScript | None = None
    job_id: str | None = None  # the job that it was accepted as
    # These are only for a job.
    call_id: str | None = None  # the `id` of the call that made it
    approver: str | None = None

    def __init__(
        self,
        server: Services,
        caller: Caller,
        capabilities: Mapping[str, Any],
        is_model: bool,
        trace_context: Mapping[str, str],
    ) -> None:
        self.server = server
        self.caller = caller
        self.capabilities = capabilities  # the client's
        self.is_model = is_model  # whether a model reads the result, and not a program
        self.trace_context = trace_context  # traceparent and tracestate
        self.id = os.urandom(8).hex()
        self.redactor = Redactor(server.redactor)  # it masks all that this request sends or records
        self.elicitation = Elicitation()
        self.spooled: list[SpooledOutput] = []

    @property
    def masked_arguments(self) -> Json:
        """The arguments, as a log may have them."""
        masked: Json = self.redactor.mask_json(self.arguments)
        return masked | dict.fromkeys(self.secret_arguments, MASK) if self.secret_arguments else masked

    @property
    def masked_answers(self) -> Json:
        """The answers so far by their questions' names, as a log may have them. One that was declined is None."""
        return {
            each.key: self.redactor.mask(each.value) if each.accepted else None for each in self.elicitation.answers
        }

    def hide_secret_arguments(self, tool: ToolSpec, arguments: Json) -> None:
        """Mask the `secret` arguments from now on, and the unknown ones, which may be those under a wrong name."""
        self.secret_arguments = arguments.keys() - {param.name for param in tool.params if not param.is_secret}
        for name in self.secret_arguments:
            self.redactor.add_json(arguments[name])

    def script_for(self, spec: ToolSpec) -> Awaitable[LoadedScript]:
        """Return the load of the script that is to run this call."""
        return self.server.mount_of(spec).live_script()

    def slot_for(self, tool: Tool) -> Awaitable["AbstractContextManager[object, None]"]:
        """Wait until the call may run, and return what holds its place while it does."""
        return self.server.limiter.slot(self.caller.name, tool)

    def on_shell(self, script: LoadedScript) -> None:
        """Note the copy of the script in which the call is about to run, if that may not be the load itself."""

    def begin_spooling(self) -> SpooledOutput:
        """Return a place for output that is too long to show at once."""
        self.spooled.append(self.server.spool.begin(self.caller.name))
        return self.spooled[-1]

    def log(self, level: str, message: str) -> None:
        """Pass on what the tool said with `mcp_log`."""
        self.server.log.write(LOG_LEVELS[level], "mcp_log", name=self.name, text=message, id=self.id)

    def progress(self, done: float, total: float | None, message: str | None) -> None:
        """Tell the client how far the tool has come."""

    def on_lines(self, lines: str) -> None:
        """Take the lines of a job's stdout as they come."""

    def on_output(self, live: LiveOutput) -> None:
        """Note that a job has printed something."""

    def max_result_bytes(self) -> int | None:
        """Return the most bytes of JSON that can still reach the client, if the way there has a limit."""
        return None

    async def wait_until_reading(self) -> None:
        """Wait until the client has taken enough of what it was sent."""

    async def ask(self, questions: Mapping[str, Question]) -> Mapping[str, Json]:
        """Return the responses that can be had now. With none, the open questions become the call's result."""
        return {}

    async def submit_job(self, tool: Tool) -> str:
        """Store this call as a job, and return the job's id. Raises Failed."""
        raise NotImplementedError
