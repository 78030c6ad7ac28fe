"""`JobService`: where a server's jobs are submitted, looked up, answered and cancelled."""

import logging
import math
import os
import re
import time
from collections import Counter
from collections.abc import AsyncIterator, Callable, Iterator, Mapping
from contextlib import contextmanager
from functools import partial
from pathlib import Path
from typing import TYPE_CHECKING

import anyio

from mcpsh.base import text
from mcpsh.base.errors import missing_extra
from mcpsh.base.jsontext import Json
from mcpsh.base.log import Log
from mcpsh.base.redactor import Redactor
from mcpsh.calls.caller import Caller
from mcpsh.calls.context import CallContext
from mcpsh.calls.elicitation import StateId
from mcpsh.calls.failures import Failed, Failure, not_started
from mcpsh.calls.paging import Expired, Readable
from mcpsh.config.resolving import Config, ScriptConfig
from mcpsh.jobs import record
from mcpsh.jobs.database import CommitUnconfirmed, StoreError
from mcpsh.jobs.record import FINAL, Job, JobResult, State
from mcpsh.jobs.runners import Runners, WorkerConfig
from mcpsh.jobs.store import MAX_BYTES, StoreFull, find_output, read_text, share_output
from mcpsh.loading.script import LoadedScript, Tool
from mcpsh.script.specs import ToolSpec

if TYPE_CHECKING:
    from mcpsh.jobs.postgres import Workers

_MAX_LISTED = 50
_MAX_POLL_SECONDS = 0.2
_ID = re.compile("(job|out-)[0-9a-f]{16,20}")


class JobService:
    """The jobs of one server. It opens no store until it is used.

    Its methods raise Failed, in words for a model. Making one raises McpshError if an extra is missing.
    """

    def __init__(self, config: Config, scripts: Callable[[], list[LoadedScript]], log: Log, redactor: Redactor) -> None:
        self._config = config
        self._settings = config.settings
        self._scripts = scripts
        self._log = log
        self._redactor = redactor
        where = self._settings.store
        self._folder = where.absolute() if isinstance(where, Path) else config.default_store
        self.backend = _workers(where) if isinstance(where, str) else Runners(self._folder, self._worker_configs)
        self.store = self.backend.store

    def tools(self) -> Iterator[tuple[ScriptConfig, LoadedScript, ToolSpec]]:
        for served, script in zip(self._config.scripts, self._scripts(), strict=True):
            yield from ((served, script, tool) for tool in script.spec.tools.values() if tool.background)

    def script_names(self) -> set[str]:
        return set(map(self.backend.script_name, self._config.scripts, self._scripts()))

    async def submit(self, ctx: CallContext, tool: Tool) -> Job:
        """Return the job for a call that has passed every check, once it is safely stored."""
        script, spec, answers = tool.script, tool.spec, ctx.elicitation.answers
        served = next(served for served, _, each in self.tools() if each.name == spec.name)
        request = {  # these names are a stored format
            "arguments": ctx.arguments,
            "answers": [answer._asdict() for answer in answers],
            "capabilities": ctx.capabilities,
            "is_model": ctx.is_model,
            "scopes": ctx.caller.grant and sorted(ctx.caller.grant.scopes),
            "origin": self._redactor.mask_json(ctx.caller.origin._asdict()),
            "trace_context": ctx.trace_context,
        }
        self._refuse_secrets([ctx.arguments, [answer.value for answer in answers]])
        owner = spec.function if spec.limits.concurrency else spec.file_limits.concurrency and spec.where.file.name
        id = f"job{os.urandom(10).hex()}"

        def store_it() -> Job:
            job = Job(
                id,
                self.backend.script_name(served, script),
                ctx.caller.name,
                spec.name,
                self.backend.version(served, script, spec),
                owner or "",
                tool.limits.concurrency,
                spec.is_idempotent,
                self._settings.job_ttl,
            )
            return self.backend.submit(job, request, self._settings.max_jobs)

        with _explained(f"{spec.name} did not run"):
            try:
                return await self.store.run(store_it)
            except StoreFull as error:
                await self.sweep()  # in case the room is taken by jobs whose runners are gone
                raise Failed(not_started(spec.name, "server_busy", str(error), 10)) from None
            except CommitUnconfirmed as error:
                message = (
                    f"The server lost its store of jobs while it was accepting {spec.name}, which may yet run as the "
                    f"job {id}. In 5 s, call mcpsh_wait with that id. Start it again only if there is no such job."
                )
                raise Failed(
                    Failure("retryable_transient_error", (message,), str(error), unsafe_to_repeat=True)
                ) from None

    async def find(self, id: str, caller: Caller) -> Job:
        """Return a job by its id. Another caller's is as unknown as one that has expired."""

        def look() -> Job | None:
            job = self.store.get(id) if _ID.fullmatch(id) else None
            return self.backend.settled(job) if job and self._may_see(caller, job) else None

        with _explained():
            if job := await self.store.run(look):
                return job
        message = f"There is no job {text.quoted(id)}; it may have expired. Find the ids with mcpsh_jobs."
        raise Failed(Failure("resource_not_found", (message,)))

    async def poll(
        self, job: Job, caller: Caller, seconds: float = math.inf, rides_out_faults: bool = True
    ) -> AsyncIterator[Job]:
        """Yield a job, and then again and again as it is by then, until `seconds` have passed or it has expired."""
        deadline, pause = time.monotonic() + seconds, 0.02
        yield job
        while (left := deadline - time.monotonic()) > 0:
            await anyio.sleep(min(pause, left))
            pause = min(pause * 1.3, _MAX_POLL_SECONDS)
            try:
                job = await self.find(job.id, caller)
            except Failed as failed:
                if failed.failure.code == "resource_not_found":
                    return
                if not rides_out_faults:
                    raise
            yield job

    async def latest(self, caller: Caller) -> list[Job]:
        """Return the caller's latest jobs. Those that are not over come first."""

        def look() -> list[Job]:
            jobs = self.store.latest(self.script_names(), None if caller.sees_all_jobs else caller.name, _MAX_LISTED)
            return [self.backend.settled(job) for job in jobs if self._may_see(caller, job)]

        with _explained():
            return await self.store.run(look)

    async def count_by_state(self) -> Counter[str]:
        """Return how many jobs are in each state that is not final."""
        with _explained():
            jobs = await self.store.run(self.store.unfinished, self.script_names())
        return Counter({str(state): sum(job.state == state for job in jobs) for state in set(State) - set(FINAL)})

    async def cancel(self, job: Job) -> Job:
        with _explained():
            return await self.store.run(self.store.change, job.id, record.cancelled) or job

    async def answer(self, job: Job, responses: Mapping[str, Json]) -> None:
        self._refuse_secrets(dict(responses))
        with _explained():
            await self.store.run(self.store.change, job.id, partial(record.answered, responses))

    async def use_state(self, state: StateId, name: str) -> bool:
        """Mark the `requestState` of a call of `name` as used, for all who share the store. False if it was before."""
        with _explained(f"{name} did not run"):
            return await self.store.run(self.store.use_state, state.nonce, state.expires)

    async def result(self, job: Job) -> JobResult:
        with _explained():
            stored = await self.store.run(self.store.document, job.id, "result")
        if not stored:
            raise Failed(Failure("resource_not_found", (f"The result of job {job.id} has just expired.",)))
        return JobResult.from_json(stored)

    async def output(self, job: Job, offset: int, size: int) -> bytes:
        def look() -> bytes:
            with self.store.database.transaction(writes=False) as run:
                return read_text(run, job.id, offset, size)

        with _explained():
            return await self.store.run(look) if offset < job.output_size else b""

    def find_output(self, id: str, caller: str) -> Readable:
        """Return an output that the store keeps, for mcpsh_read. This blocks, and raises Expired."""
        if not _ID.fullmatch(id):
            raise Expired
        with _explained():
            return find_output(self.store.database, id, caller)

    async def share(self, output: Readable, caller: Caller) -> None:
        """Copy a spooled output to the store, for other replicas. If that fails, this one can still read it."""
        try:
            await self.store.run(
                share_output, self.store.database, output, caller.name, self._settings.job_ttl, MAX_BYTES
            )
        except (StoreError, Expired) as error:
            self._log.write(logging.WARNING, "other replicas cannot read this output", id=output.id, detail=str(error))

    async def sweep(self) -> None:
        """Deal with the jobs whose runners are gone, though nobody has asked after them."""

        def look() -> None:
            for job in self.store.unfinished(self.script_names()):
                self.backend.settled(job)

        try:
            await self.store.run(look)
        except StoreError as error:
            self._log.write(logging.WARNING, "background jobs cannot be used for now", detail=str(error))

    async def close(self) -> None:
        with anyio.CancelScope(shield=True):
            await self.store.run(self.store.database.close)

    def _may_see(self, caller: Caller, job: Job) -> bool:
        tools = (tool for _, _, tool in self.tools() if tool.name == job.tool)
        is_allowed = all(caller.has(tool.scopes) and not caller.refusal(tool) for tool in tools)
        return (caller.sees_all_jobs or job.caller == caller.name) and job.script in self.script_names() and is_allowed

    def _refuse_secrets(self, value: object) -> None:
        if self._redactor.mask_json(value) != value:
            message = "A value holds one of the server's secrets, and a job would have to store it. Leave it out."
            raise Failed(Failure("invalid_input", (message,)))

    def _worker_configs(self) -> dict[str, WorkerConfig]:
        configs = {}
        for served, script, tool in self.tools():
            logs = {
                name: file.absolute() for name in ("log_file", "audit_log") if (file := getattr(self._settings, name))
            }
            settings = self._settings._replace(watch=False, bash=script.bash, enable=(), disable=(), **logs)
            config = self._config._replace(
                scripts=[served._replace(path=script.path)], settings=settings, warnings=(), trace=False
            )
            configs[Runners.version(served, script, tool)] = WorkerConfig(config, script.content, self._folder)
        return configs


@contextmanager
def _explained(what: str = "The job cannot be reached") -> Iterator[None]:
    """Turn a fault of the store into a failure that a model can act on."""
    try:
        yield
    except StoreError as error:
        said = f"{what}, because the server's store of jobs is not working."
        if error.is_transient:
            raise Failed(
                Failure("retryable_transient_error", (f"{said} Retry in 5 s.",), str(error), retry_after=5)
            ) from None
        raise Failed(Failure("not_configured", (f"{said} Tell the user that its log says why.",), str(error))) from None


def _workers(url: str) -> "Workers":
    try:
        from mcpsh.jobs.postgres import Workers
    except ImportError as error:
        raise missing_extra("a Postgres store", "postgres", error) from None
    return Workers(url)
