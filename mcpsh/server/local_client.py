"""A client in the same process, so that the commands and the Python API take the same path as anyone's request."""

import asyncio
import itertools
from collections.abc import Awaitable, Callable
from contextlib import AbstractContextManager, nullcontext
from typing import TYPE_CHECKING, Any, Protocol

from mcpsh.base import jsontext
from mcpsh.base.errors import McpshError
from mcpsh.base.jsontext import Json
from mcpsh.calls.failures import Failed
from mcpsh.script.registry import WAIT_TOOL
from mcpsh.server.dispatcher import Dispatcher
from mcpsh.server.server import McpServer
from mcpsh.wire.jsonrpc import Outlet, Reply
from mcpsh.wire.protocol import CAPABILITIES_KEY, STATELESS, TASKS, VERSION_KEY

if TYPE_CHECKING:
    from mcpsh.jobs.record import Job

OnProgress = Callable[[Json], None]  # takes the params of each progress notification
ShowProgress = Callable[[], AbstractContextManager[OnProgress | None]]  # is entered while no question is open
FillForm = Callable[[Json], Awaitable[Json]]  # takes an elicitation's params, and gives its result

_CAPABILITIES: Json = {"elicitation": {}, "extensions": {TASKS: {}}}
_READ_BYTES = 2**20
_LISTS = {
    "tools": "tools/list",
    "prompts": "prompts/list",
    "resources": "resources/list",
    "resourceTemplates": "resources/templates/list",
}


class JobFollower(Protocol):
    """Shows a job's output as it comes."""

    def begin(self, job_id: str) -> None: ...

    def show(self, output: bytes) -> None: ...


class LocalClient(Outlet):
    """Makes one request at a time as the server's owner, answers its questions, and follows a job to its end."""

    def __init__(self, server: McpServer, follower: JobFollower | None = None) -> None:
        self._server = server
        self._follower = follower
        self._followed_bytes = 0
        self._dispatcher = Dispatcher(server, server.owner, self.send)
        self._ids = itertools.count(1)
        self._on_progress: OnProgress | None = None

    def send(self, message: Json) -> None:
        if self._on_progress:
            self._on_progress(message["params"])

    def finish(self, reply: Reply) -> None:
        if not self._reply.done():
            self._reply.set_result(reply)

    async def converse(
        self, method: str, params: Json, fill_form: FillForm, progress: ShowProgress = nullcontext
    ) -> Json:
        """Make a request, and repeat it while it has questions. Return the last reply, with its `result` or `error`."""
        retry: Json = {}
        while True:
            with progress() as self._on_progress:
                reply = await self._request(method, **params, **retry)
            if reply.get("result", {}).get("resultType") == "task":
                if self._follower:
                    self._follower.begin(reply["result"]["taskId"])
                return await self.follow(reply["result"]["taskId"], fill_form, progress)
            if method == "tasks/get" or not (questions := reply.get("result", {}).get("inputRequests")):
                return reply
            answers = {key: await fill_form(question["params"]) for key, question in questions.items()}
            retry = {"inputResponses": answers, "requestState": reply["result"].get("requestState")}

    async def follow(self, job_id: str, fill_form: FillForm, progress: ShowProgress = nullcontext) -> Json:
        """Wait for a job, answering its questions, and return the reply with its result."""
        while True:
            try:
                with progress() as on_progress:
                    job = await self._until_it_ends_or_asks(job_id, on_progress)
                if job.is_final or not job.questions:
                    break
                answers = {key: await fill_form(question["params"]) for key, question in job.questions.items()}
                await self._server.jobs.answer(job, answers)
            except Failed as failed:
                if not failed.failure.retryable:
                    break
                await asyncio.sleep(1)
        return await self._request("tools/call", name=WAIT_TOOL.name, arguments={"id": job_id, "seconds": 0})

    async def lists(self) -> Json:
        """Return the tools, prompts, resources and templates, with all their pages."""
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

    async def _until_it_ends_or_asks(self, job_id: str, on_progress: OnProgress | None) -> "Job":
        jobs, owner, shown = self._server.jobs, self._server.owner, None
        async for job in jobs.watcher.follow(await jobs.find(job_id, owner)):
            while self._follower and (output := await jobs.output(job, self._followed_bytes, _READ_BYTES)):
                self._followed_bytes += len(output)
                self._follower.show(output)
            if on_progress and job.progress and job.progress != shown:
                shown = job.progress
                on_progress(
                    jsontext.present(progress=shown["done"], total=shown.get("total"), message=shown.get("message"))
                )
            if job.is_final or job.questions:
                break
            if job.state == "approved" and self._server.mounts:  # on the command line, and there may be no other server
                from mcpsh.jobs.approvals import Approvals

                await Approvals(jobs).start(job, has_last_word=False)
        return job

    async def _request(self, method: str, **params: Any) -> Json:
        id = next(self._ids)
        meta = {VERSION_KEY: STATELESS.name, CAPABILITIES_KEY: _CAPABILITIES, "progressToken": id}
        self._reply: asyncio.Future[Reply] = asyncio.get_running_loop().create_future()
        self._dispatcher.accept(
            {"jsonrpc": "2.0", "id": id, "method": method, "params": {**params, "_meta": meta}}, self
        )
        try:
            reply = await self._reply
        finally:
            self._dispatcher.cancel_all()
        if not isinstance(reply, dict):
            raise McpshError("the server was stopped before it answered")
        return reply
