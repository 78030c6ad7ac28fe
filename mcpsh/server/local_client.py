"""A client in the same process, so that the commands and the Python API take the same path as anyone's request."""

import itertools
from collections.abc import Awaitable, Callable
from contextlib import AbstractContextManager, nullcontext
from typing import TYPE_CHECKING, Any, Protocol

import anyio

from mcpsh.base import jsontext
from mcpsh.base.errors import McpshError
from mcpsh.base.jsontext import Json
from mcpsh.calls.failures import Failed
from mcpsh.script.registry import WAIT_TOOL
from mcpsh.server.dispatcher import Dispatcher
from mcpsh.server.server import Server
from mcpsh.wire.protocol import CAPABILITIES_KEY, STATELESS, TASKS, VERSION_KEY

if TYPE_CHECKING:
    from mcpsh.jobs.record import Job

Watcher = Callable[[Json], None]  # takes the params of each progress notification
Watching = Callable[[], AbstractContextManager[Watcher | None]]
FillForm = Callable[[Json], Awaitable[Json]]

_CAPABILITIES: Json = {"elicitation": {}, "extensions": {TASKS: {}}}
_LOOK_SECONDS = 0.05
_READ_BYTES = 2**20

_LISTS = {
    "tools": "tools/list",
    "prompts": "prompts/list",
    "resources": "resources/list",
    "resourceTemplates": "resources/templates/list",
}


class Follower(Protocol):
    def begin(self, job_id: str) -> None: ...
    def show(self, output: bytes) -> None: ...


class LocalClient:
    """It makes one request at a time, and follows a job to its end."""

    def __init__(self, server: Server, follower: Follower | None = None) -> None:
        self._server = server
        self._follower = follower
        self._followed_bytes = 0
        self._dispatcher = Dispatcher(server, server.owner, self.send)
        self._ids = itertools.count(1)
        self._watcher: Watcher | None = None

    def send(self, message: Json) -> None:
        if self._watcher:
            self._watcher(message["params"])

    def room(self) -> None:
        """A result of any size can reach it."""

    async def wait_until_reading(self) -> None:
        """It reads each message as it is sent."""

    async def converse(self, method: str, params: Json, fill_form: FillForm, watching: Watching = nullcontext) -> Json:
        """The whole last reply, with its `result` or its `error`. The request is repeated while it has questions."""
        retry: Json = {}
        while True:
            with watching() as self._watcher:
                reply = await self._request(method, **params, **retry)
            if reply.get("result", {}).get("resultType") == "task":
                if self._follower:
                    self._follower.begin(reply["result"]["taskId"])
                return await self.follow(reply["result"]["taskId"], fill_form, watching)
            if method == "tasks/get" or not (questions := reply.get("result", {}).get("inputRequests")):
                return reply
            answers = {key: await fill_form(question["params"]) for key, question in questions.items()}
            retry = {"inputResponses": answers, "requestState": reply["result"].get("requestState")}

    async def follow(self, job_id: str, fill_form: FillForm, watching: Watching = nullcontext) -> Json:
        """The reply with the job's result."""
        while True:
            try:
                with watching() as watcher:
                    job = await self._until_it_ends_or_asks(job_id, watcher)
                if job.is_final:
                    break
                answers = {key: await fill_form(question["params"]) for key, question in job.questions.items()}
                await self._server.jobs.answer(job, answers)
            except Failed as failed:
                if not failed.failure.retryable:
                    break
                await anyio.sleep(1)
        return await self._request("tools/call", name=WAIT_TOOL.name, arguments={"id": job_id, "seconds": 0})

    async def _until_it_ends_or_asks(self, job_id: str, watcher: Watcher | None) -> "Job":
        jobs, progress = self._server.jobs, None
        while True:
            job = await jobs.find(job_id, self._server.owner)
            while self._follower and (output := await jobs.output(job, self._followed_bytes, _READ_BYTES)):
                self._followed_bytes += len(output)
                self._follower.show(output)
            if watcher and job.progress and job.progress != progress:
                progress = job.progress
                watcher(
                    jsontext.present(
                        progress=progress["done"], total=progress.get("total"), message=progress.get("message")
                    )
                )
            if job.is_final or job.questions:
                return job
            await anyio.sleep(_LOOK_SECONDS)

    async def lists(self) -> Json:
        """All four, each whole."""
        lists: Json = {key: [] for key in _LISTS}
        for key, method in _LISTS.items():
            page: Json = {"nextCursor": None}
            # Asking for one that the server lacks would put a refusal in its audit log.
            while "nextCursor" in page and method.partition("/")[0] in self._server.offered_lists():
                reply = await self._request(method, cursor=page["nextCursor"])
                if "error" in reply:
                    raise McpshError(reply["error"]["message"])
                page = reply["result"]
                lists[key] += page[key]
        return lists

    async def _request(self, method: str, **params: Any) -> Json:
        id = next(self._ids)
        meta = {VERSION_KEY: STATELESS.name, CAPABILITIES_KEY: _CAPABILITIES, "progressToken": id}
        message = {"jsonrpc": "2.0", "id": id, "method": method, "params": {**params, "_meta": meta}}
        reply = self._dispatcher.accept(message, self)
        reply = await reply() if callable(reply) else reply
        assert isinstance(reply, dict)
        return reply
