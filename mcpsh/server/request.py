"""The context of a client's request, and the session that the handshake revisions keep between requests."""

import asyncio
import itertools
import math
import os
from collections.abc import Awaitable, Callable, Mapping
from contextlib import AbstractContextManager
from functools import partial
from typing import TYPE_CHECKING, Any

from mcpsh.base import jsontext
from mcpsh.base.jsontext import Json
from mcpsh.base.waiting import uninterrupted
from mcpsh.calls.caller import Caller
from mcpsh.calls.context import CallContext
from mcpsh.calls.elicitation import LIFETIME_SECONDS, Question, unsupported
from mcpsh.calls.failures import Failed, Failure
from mcpsh.loading.script import Tool
from mcpsh.script.registry import Registry
from mcpsh.script.specs import LISTS
from mcpsh.server.server import McpServer
from mcpsh.wire import jsonrpc
from mcpsh.wire.jsonrpc import Id, Outlet, Request, RpcError
from mcpsh.wire.protocol import CAPABILITIES_KEY, LOG_LEVEL_KEY, LOG_LEVELS, TASKS, Revision, trace_context_of

if TYPE_CHECKING:
    from mcpsh.jobs.record import Job

SCOPES_KEY = "requiredScopes"  # in an error's data. HTTP makes a challenge of it
_SEVERITY = {level: rank for rank, level in enumerate(LOG_LEVELS)}
_PROGRESS_BURST = 20
_PROGRESS_PER_SECOND = 10


class RecordedError(RpcError):
    """The error for a call whose CallRecord has been reported already."""


class RequestContext(CallContext):
    """The context of one JSON-RPC request. Every method's handler gets one, whether or not it makes a call."""

    server: McpServer
    is_cancelled = False
    job: "Job | None" = None  # set if the call was accepted as one
    _progress: "_ProgressThrottle | None" = None

    def __init__(
        self, request: Request, revision: Revision, session: "Session", outlet: Outlet, caller: Caller, is_model: bool
    ) -> None:
        capabilities = request.meta[CAPABILITIES_KEY] if revision.is_stateless else session.capabilities
        super().__init__(session.server, caller, capabilities, is_model, trace_context_of(request.meta))
        self.request = request
        self.params: Json = request.params or {}
        self.revision = revision
        self.session = session
        self.outlet = outlet

    @property
    def takes_tasks(self) -> bool:
        """Whether the client has declared the tasks extension."""
        extensions = self.capabilities.get("extensions")
        return self.revision.is_stateless and isinstance(extensions, dict) and isinstance(extensions.get(TASKS), dict)

    def slot_for(self, tool: Tool) -> Awaitable["AbstractContextManager[object, None]"]:
        if self.server.registry.background:
            return self.server.jobs.slot_for_call(self.caller.name, tool)
        return self.server.limiter.slot(self.caller.name, tool)

    def notify(self, method: str, params: Json) -> None:
        if not self.is_cancelled:
            self.outlet.send(jsonrpc.notification(method, params))

    def progress(self, done: float, total: float | None, message: str | None) -> None:
        if (token := self.request.meta.get("progressToken")) is not None:
            self._progress = self._progress or _ProgressThrottle(partial(self.notify, "notifications/progress"))
            message = message if self.revision.has_annotations else None
            self._progress.report(jsontext.present(progressToken=token, progress=done, total=total, message=message))

    def flush_progress(self) -> None:
        """Send any progress that is waiting, since none may follow the reply."""
        if self._progress:
            self._progress.flush()

    def log(self, level: str, message: str) -> None:
        super().log(level, message)
        wanted = self.request.meta.get(LOG_LEVEL_KEY) if self.revision.is_stateless else self.session.log_level
        if wanted and _SEVERITY[level] >= _SEVERITY[wanted]:
            self.notify("notifications/message", {"level": level, "data": message})

    def max_result_bytes(self) -> int | None:
        return self.outlet.max_result_bytes()

    async def wait_until_reading(self) -> None:
        await self.outlet.wait_until_reading()

    async def ask(self, questions: Mapping[str, Question]) -> Mapping[str, Json]:
        if self.revision.is_stateless:
            # Responses that came without a requestState answer nothing that was asked, and can be sent any number of
            # times. The conformance suite wants them taken, so they count as values, but never as consent.
            loose = self.params.get("inputResponses") or {} if self.params.get("requestState") is None else {}
            return {
                key: loose.pop(key) for key, each in questions.items() if key in loose and not each.asks_for_consent
            }
        answers = {}
        for key, question in questions.items():
            result = await self.send_request(question.request(self.redactor))
            if not isinstance(result, dict) or not await question.read(result):
                message = "A question got no valid answer, so the call did not finish. Ask the user how to go on."
                raise Failed(Failure("user_action_required", (message,)))
            answers[key] = result
        return answers

    async def send_request(self, request: Json) -> Any:
        """Send a handshake client a request of ours, and return its result or None."""
        if self.revision.has_elicitation_ids and request["params"].get("mode") == "url":
            request = request | {"params": {"elicitationId": os.urandom(16).hex(), **request["params"]}}
        return await self.session.send_request(request, self.outlet)

    async def submit_job(self, tool: Tool) -> str:
        if tool.spec.background == "required" and not self.takes_tasks:
            message = f"{tool.name} runs only as a task, and this client does not support the extension {TASKS}."
            raise Failed(unsupported(message, {"extensions": {TASKS: {}}}))

        async def submit() -> str:
            self.job = await self.server.jobs.submit(self, tool)
            self.job_id = self.job.id
            return self.job.id

        return await uninterrupted(submit())  # so that the record of a cancelled call still names its job


class Session:
    """What one client and the server remember about each other. A stateless request needs none of it."""

    def __init__(self, server: McpServer, caller: Caller, notify: Callable[[Json], None]) -> None:
        self.server = server
        self.caller = caller  # as of its latest request
        self.revision: Revision | None = None  # until `initialize`
        self.capabilities: Json = {}
        self.client_info: object = None
        self.log_level: str | None = None
        self.subscribed: set[str] = set()
        self.input_ended = asyncio.Event()
        self._notify = notify
        self._ids = itertools.count(1)
        self._asked: dict[Id | None, asyncio.Future[Any]] = {}

    def begin(self, revision: Revision, capabilities: Json, client_info: object) -> None:
        self.client_info = client_info
        self.revision = revision
        self.capabilities = {k: v for k, v in capabilities.items() if k != "elicitation" or revision.has_structure}
        self.server.subscribers.add(self._on_change)

    def end_input(self) -> None:
        """Note that nothing more will come from the client, and release whatever waits for it."""
        self.server.subscribers.discard(self._on_change)
        self.input_ended.set()
        for id in self._asked:
            self.on_response(jsonrpc.Response(id, None))

    async def send_request(self, request: Json, outlet: Outlet) -> Any:
        """Return the client's result for a request of ours, or None if it gave an error or nothing in time."""
        if self.input_ended.is_set():
            return None
        id = f"mcpsh-{next(self._ids)}"
        result = self._asked[id] = asyncio.get_running_loop().create_future()
        outlet.send({"jsonrpc": "2.0", "id": id, **request})
        try:
            await asyncio.wait([result], timeout=LIFETIME_SECONDS)
            return result.result() if result.done() else None
        finally:
            if not result.done():
                outlet.send(jsonrpc.notification("notifications/cancelled", {"requestId": id}))
            del self._asked[id]

    def on_response(self, response: jsonrpc.Response) -> None:
        if (result := self._asked.get(response.id)) and not result.done():
            result.set_result(response.result)

    def _on_change(self, changed: str) -> None:
        is_followed = changed in self.subscribed and may_follow(self.caller, self.server.registry, changed)
        if is_followed or changed in self.server.offered_lists():
            self._notify(change_notification(changed, {}))


def may_follow(caller: Caller, registry: Registry, uri: str) -> bool:
    """Return whether a caller's scopes let them hear of changes to a resource."""
    return not caller.grant or caller.has(registry.scopes_for_uri(uri))


def change_notification(changed: str, params: Json) -> Json:
    if changed in LISTS:
        return jsonrpc.notification(f"notifications/{changed}/list_changed", params)
    return jsonrpc.notification("notifications/resources/updated", {**params, "uri": changed})


class _ProgressThrottle:
    """Sends one request's progress, which must increase and should not flood (MCP basic/patterns/progress).

    Past the rate, a report waits for its turn and a newer one takes its place. So the last is never lost.
    """

    def __init__(self, send: Callable[[Json], None]) -> None:
        self._send = send
        self._loop = asyncio.get_running_loop()
        self._done = -math.inf  # it lasts across replays
        self._free_at = 0.0  # when all that has been sent would have gone out at the steady rate
        self._waiting: Json | None = None
        self._timer: asyncio.TimerHandle | None = None

    def report(self, params: Json) -> None:
        if params["progress"] <= self._done:
            return
        self._done, self._waiting = params["progress"], params
        turn = self._free_at - _PROGRESS_BURST / _PROGRESS_PER_SECOND
        if turn <= self._loop.time():
            self.flush()
        elif not self._timer:
            self._timer = self._loop.call_at(turn, self.flush)

    def flush(self) -> None:
        if self._timer:
            self._timer.cancel()
        params, self._waiting, self._timer = self._waiting, None, None
        if params:
            self._free_at = max(self._free_at, self._loop.time()) + 1 / _PROGRESS_PER_SECOND
            self._send(params)
