"""One request in flight, and the client behind it as a call sees it."""

import os
from collections.abc import Mapping
from functools import partial
from typing import TYPE_CHECKING, Any

from mcpsh.base import jsontext
from mcpsh.base.jsontext import Json
from mcpsh.calls import elicitation
from mcpsh.calls.caller import Caller
from mcpsh.calls.elicitation import CONFIRM, Question
from mcpsh.calls.failures import Failed, Failure
from mcpsh.script.registry import Registry
from mcpsh.server.progress import Progress
from mcpsh.server.session import Session
from mcpsh.wire import jsonrpc, protocol
from mcpsh.wire.jsonrpc import Outlet, Request, RpcError
from mcpsh.wire.protocol import CAPABILITIES_KEY, LOG_LEVEL_KEY, LOG_LEVELS, TASKS, Revision

if TYPE_CHECKING:
    from mcpsh.jobs.service import JobService

_SEVERITY = {level: rank for rank, level in enumerate(LOG_LEVELS)}


class FailedCall(RpcError):
    """The error for a call that has been reported already."""


class Exchange:
    def __init__(
        self,
        request: Request,
        params: Json,
        revision: Revision,
        session: Session,
        outlet: Outlet,
        caller: Caller,
        is_model: bool,
    ) -> None:
        self.request = request
        self.params = params
        self.revision = revision
        self.session = session
        self.server = session.server
        self.settings = self.server.settings
        self.caller = caller
        self.outlet = outlet
        self.is_model = is_model
        self.is_cancelled = False
        self.loose_answers: Json = {}  # those that came without state, and so without their questions
        self._meta = request.meta
        self.trace_context: Mapping[str, str] = protocol.trace_context_of(self._meta)
        self._progress: Progress | None = None
        self.capabilities: Mapping[str, Any] = (
            self._meta[CAPABILITIES_KEY] if revision.is_stateless else session.capabilities
        )

    @property
    def registry(self) -> Registry:
        return self.server.registry

    @property
    def jobs(self) -> "JobService":
        return self.server.jobs

    @property
    def takes_tasks(self) -> bool:
        extensions = self.capabilities.get("extensions")
        return self.revision.is_stateless and isinstance(extensions, dict) and isinstance(extensions.get(TASKS), dict)

    def notify(self, method: str, params: Json) -> None:
        if not self.is_cancelled:
            self.outlet.send(jsonrpc.notification(method, params))

    def progress(self, done: float, total: float | None, message: str | None) -> None:
        if (token := self._meta.get("progressToken")) is not None:
            self._progress = self._progress or Progress(partial(self.notify, "notifications/progress"))
            message = message if self.revision.has_annotations else None
            self._progress.report(jsontext.present(progressToken=token, progress=done, total=total, message=message))

    def finish(self) -> None:
        """No progress may follow the reply."""
        if self._progress:
            self._progress.flush()

    def log(self, level: str, message: str) -> None:
        wanted = self._meta.get(LOG_LEVEL_KEY) if self.revision.is_stateless else self.session.log_level
        if wanted and _SEVERITY[level] >= _SEVERITY[wanted]:
            self.notify("notifications/message", {"level": level, "data": message})

    def room(self) -> int | None:
        return self.outlet.room()

    async def wait_until_reading(self) -> None:
        await self.outlet.wait_until_reading()

    def request_for(self, question: Question) -> Json:
        return question.request(self.server.redactor)

    async def ask(self, request: Json) -> Any:
        """In the handshake era. The client's result, or None."""
        if self.revision.has_elicitation_ids and request["params"].get("mode") == "url":
            request = request | {"params": {"elicitationId": os.urandom(16).hex(), **request["params"]}}
        return await self.session.ask(request, self.outlet, elicitation.LIFETIME_SECONDS)

    async def answer(self, questions: Mapping[str, Question]) -> Mapping[str, Json]:
        if self.revision.is_stateless:
            usable = [key for key, question in questions.items() if question.helper != CONFIRM]
            return {key: self.loose_answers.pop(key) for key in usable if key in self.loose_answers}
        answers = {}
        for key, question in questions.items():
            result = await self.ask(self.request_for(question))
            if not isinstance(result, dict) or not await question.read(result):
                message = "A question got no valid answer, so the call did not finish. Ask the user how to go on."
                raise Failed(Failure("user_action_required", (message,)))
            answers[key] = result
        return answers
