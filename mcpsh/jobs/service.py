"""`JobService`: where a server's jobs are submitted, looked up, answered and cancelled."""

import asyncio
import logging
import math
import os
import re
from collections import Counter
from collections.abc import Callable, Iterator, Mapping
from contextlib import ExitStack, contextmanager
from functools import partial
from itertools import repeat
from typing import TypeVar, TypeVarTuple

from mcpsh.base import jsontext, text
from mcpsh.base.errors import McpshError, ShuttingDown, missing_extra
from mcpsh.base.jsontext import Json
from mcpsh.base.redactor import Redactor
from mcpsh.base.waiting import in_thread, uninterrupted
from mcpsh.calls.caller import Caller
from mcpsh.calls.context import CallContext, Services
from mcpsh.calls.elicitation import StateId
from mcpsh.calls.failures import Failed, Failure, not_configured, not_started
from mcpsh.calls.paging import Expired, Readable
from mcpsh.config.resolving import Config, real_path
from mcpsh.jobs import record
from mcpsh.jobs.database import CommitUnconfirmed, StoreError
from mcpsh.jobs.executor import JobExecutor
from mcpsh.jobs.local import LocalStore
from mcpsh.jobs.process import JobProcess
from mcpsh.jobs.record import NO_CALLER, UNFINISHED, Job, JobResult, State
from mcpsh.jobs.runner import JobRunner, request_of
from mcpsh.jobs.store import Store, StoreFull, find_output, share_output
from mcpsh.jobs.versions import is_unchanged, script_name, shares_limit_with_jobs, slot_of, version_of
from mcpsh.jobs.watcher import Watcher
from mcpsh.loading.script import Tool

T = TypeVar("T")
Arguments = TypeVarTuple("Arguments")
MAX_LISTED = 50
_MAX_APPROVED_BYTES = 65536
_ID = re.compile("(job|out-)[0-9a-f]{16,20}")


class JobService:
    """The jobs of one server. It opens no store until it is used.

    Its methods raise Failed, in words for a model. Making one raises McpshError if an extra is missing.
    """

    def __init__(self, server: Services, config: Config, operator: Caller, is_detached: bool) -> None:
        """A server that `is_detached` from whoever started it can outlive them, and so runs its local jobs itself."""
        self.server = server
        self._config = config
        self.operator = operator
        self._settings = config.settings
        self.store, callers = _open_store(config), config.settings.callers
        self.has_workers = not isinstance(self.store, LocalStore)
        self.admits_by = str(real_path(callers.parent) / callers.name) if callers else self._settings.oauth_issuer
        self.watcher = Watcher(self.store, server.log)
        self._key = config.secrets.get("state_key") or os.urandom(32).hex()  # for secret arguments
        self.runner = JobRunner(server, self.store, self.watcher, self._key)
        with_key = config._replace(secrets={**config.secrets, "state_key": self._key})
        self._process = None if self.has_workers or is_detached else JobProcess(server, with_key)

    async def prepare(self) -> None:
        """Get ready to take jobs. Raises McpshError if that can never work, and only logs a store that is down."""
        try:
            # The process starts now, so that a later edit of a file cannot reach its load.
            await (self._process.start() if self._process else self.store.run(self.store.get, ""))
        except McpshError as error:
            if isinstance(error, StoreError) and not error.is_transient:
                raise
            self.server.log.write(logging.WARNING, "background jobs cannot be used for now", detail=str(error))

    async def in_store(self, method: Callable[[*Arguments], T], *arguments: *Arguments) -> T:
        """Call a method that uses the store."""
        with explained():
            return await self.store.run(method, *arguments)

    def script_names(self) -> list[str]:
        """Return the name that each script has in the store."""
        return list(map(script_name, self._config.scripts, self.server.registry.specs, repeat(self.has_workers)))

    def tools(self, name: str | None = None) -> Iterator[Tool]:
        """Yield the background tools that the operator allows, or the one of this name."""
        for spec in self.server.registry.background:
            if name in (None, spec.name) and not self.operator.refusal(spec):
                yield from filter(None, [self.server.mount_of(spec).script.tool("tool", spec.name)])

    def tool_for(self, job: Job) -> Tool | None:
        """Return the tool that may run a job, if this server has it with the job's code and settings."""
        return next((tool for tool in self.tools(job.tool) if version_of(tool) == job.version), None)

    async def submit(self, ctx: CallContext, tool: Tool) -> Job:
        """Return the job for a call that has passed every check, once it is safely stored."""
        scope = tool.spec.approval_scope
        answers = [answer.value for answer in ctx.elicitation.answers]
        if not ctx.secret_arguments:
            _refuse_secrets(self.server.redactor, [ctx.arguments, answers])
        elif (scope or self.has_workers) and "state_key" not in self._config.secrets:
            raise Failed(not_configured(tool.name, ["MCPSH_STATE_KEY, with which a job's secret argument is stored"]))
        job = self._new_job(tool, ctx.caller.name)._replace(version=version_of(tool), ttl=self._settings.job_ttl)
        if scope:
            _check_readable(ctx, answers)
            if not await in_thread(is_unchanged, tool.script):  # then no approval could ever run it
                cause = f"{tool.script.served.path.name} has been edited since the server loaded it"
                message = f"{tool.name} did not run, because {cause}. Ask the user to restart the server."
                raise Failed(Failure("user_action_required", (message,)))
            job = job._replace(state=State.PENDING, approval_scope=scope)
        add = partial(self.store.add, job, await request_of(ctx, tool, self._key), self._settings.max_jobs)
        with explained(f"{tool.name} did not run"):
            try:
                return await (self.store.run(add) if scope else self.enqueue(job, tool, add))
            except StoreFull as error:
                raise Failed(not_started(tool.name, "server_busy", str(error), 10)) from None
            except CommitUnconfirmed as error:
                message = (
                    f"The server lost its store of jobs while it was accepting {tool.name}, which may yet run as the "
                    f"job {job.id}. In 5 s, call mcpsh_wait with that id. Start it again only if there is no such job."
                )
                failure = Failure("retryable_transient_error", (message,), str(error), unsafe_to_repeat=True)
                raise Failed(failure) from None

    async def enqueue(self, job: Job, tool: Tool, write: Callable[[], Job]) -> Job:
        """Have `write` put a job in the store's queue, and see to it that something will run it."""

        async def enqueue() -> Job:
            if self._process:
                return await self._process.run(job, self.store, write)
            queued = await self.store.run(self.store.linked, job.id, write)
            if not self.has_workers:
                self.runner.run(queued, tool)
            return queued

        return await uninterrupted(self.runner.spawn(enqueue()))

    async def slot_for_call(self, caller: str, tool: Tool) -> "ExitStack[None]":
        """Wait until a foreground call may run. If it shares a `@concurrency` with jobs, it takes a turn among them."""
        slot: ExitStack[None] = ExitStack()
        with slot:
            slot.enter_context(await self.server.limiter.slot(caller, tool))
            if shares_limit_with_jobs(tool):
                await self._hold_slot(tool, slot)
            return slot.pop_all()

    async def find(self, id: str, caller: Caller, to_approve: bool = False) -> Job:
        """Return a job by its id. Another caller's is as unknown as one that has expired, except `to_approve` it."""

        def look() -> Job | None:
            job = self.store.get(id) if _ID.fullmatch(id) else None
            is_request = job and to_approve and job.approval_scope and job.script in self.script_names()
            return self.store.settled([job])[0] if job and (is_request or self._may_see(caller, job)) else None

        if job := await self.in_store(look):
            return job
        message = f"There is no job {text.quoted(id)}; it may have expired. Find the ids with mcpsh_jobs."
        raise Failed(Failure("resource_not_found", (message,)))

    async def latest(self, caller: Caller) -> list[Job]:
        """Return the caller's latest jobs. Those that are not over come first."""

        def look() -> list[Job]:
            jobs = self.store.latest(self.script_names(), None if caller.sees_all_jobs else caller.name, MAX_LISTED)
            return self.store.settled([job for job in jobs if self._may_see(caller, job)])

        return await self.in_store(look)

    async def in_states(self, *states: State) -> list[Job]:
        """Return every caller's jobs that are in one of these states."""
        found = await self.in_store(self.store.in_states, self.script_names(), states)
        return [job for job in found if job.caller != NO_CALLER]

    async def count_by_state(self) -> Counter[str]:
        """Return how many jobs are in each state that is not final."""
        jobs = await self.in_states(*UNFINISHED)
        return Counter({str(state): sum(job.state == state for job in jobs) for state in UNFINISHED})

    async def cancel(self, job: Job) -> Job:
        return await self.in_store(self.store.change, job.id, record.cancelled) or job

    async def answer(self, job: Job, responses: Mapping[str, Json]) -> None:
        _refuse_secrets(self.server.redactor, dict(responses))
        await self.in_store(self.store.change, job.id, partial(record.answered, responses))

    async def use_state(self, state: StateId, name: str) -> bool:
        """Mark the `requestState` of a call of `name` as used, for all who share the store. False if it was before."""
        with explained(f"{name} did not run"):
            return await self.store.run(self.store.use_state, state.nonce, state.expires)

    async def result(self, job: Job) -> JobResult:
        if not (stored := await self.in_store(self.store.document, job.id, "result")):
            raise Failed(Failure("resource_not_found", (f"The result of job {job.id} has just expired.",)))
        return JobResult.from_json(stored)

    async def output(self, job: Job, offset: int, size: int) -> bytes:
        """Return a part of the output that a job had when it was read."""
        size = min(size, job.output_size - offset)
        return await self.in_store(self.store.read, job.id, offset, size) if size > 0 else b""

    def find_output(self, id: str, caller: str) -> Readable:
        """Return an output that the store keeps, for mcpsh_read. This blocks, and raises Expired."""
        if not _ID.fullmatch(id):
            raise Expired
        with explained():
            return find_output(self.store.database, id, caller)

    async def share(self, output: Readable, caller: Caller) -> None:
        """Copy a spooled output to the store, for other replicas. If that fails, this one can still read it."""
        try:
            await self.store.run(share_output, self.store.database, output, caller.name, self._settings.job_ttl)
        except (StoreError, Expired) as error:
            message = "other replicas cannot read this output"
            self.server.log.write(logging.WARNING, message, id=output.id, detail=str(error))

    async def close(self) -> None:
        if self._process:
            self._process.close()
        self.runner.cancel()
        self.watcher.close()
        await self.store.close()

    def _new_job(self, tool: Tool, caller: str) -> Job:
        script, spec, id = tool.script, tool.spec, f"job{os.urandom(10).hex()}"
        name, slot = script_name(script.served, script.spec, self.has_workers), slot_of(script, spec)
        job = Job(id, name, caller, tool.name, "", slot, tool.limits.concurrency, spec.is_idempotent, 0)
        return job._replace(has_settings=True, admitted_by=self.admits_by)

    async def _hold_slot(self, tool: Tool, until: "ExitStack[None]") -> None:
        """Take a slot in the store, as a row that no caller sees, so that the jobs of other processes count too."""
        holder, has_turn = os.urandom(8).hex(), asyncio.get_running_loop().create_future()
        row = self._new_job(tool, NO_CALLER)._replace(holder=holder, is_idempotent=False)

        async def hold(_: JobExecutor) -> None:
            has_turn.set_result(None)
            await asyncio.Event().wait()

        async def add() -> asyncio.Task[None]:
            added = await self.store.run(self.store.linked, row.id, partial(self.store.add, row, {}, math.inf))
            task = self.runner.execute(added, holder, hold)
            until.callback(self.runner.executors[row.id].is_stopped.set)
            return task

        try:
            holding = await uninterrupted(self.runner.spawn(add()))
        except (StoreError, StoreFull) as error:  # then no job can start either, so only those that run here count
            if any(each.job.slot == row.slot and each.job.caller for each in self.runner.executors.values()):
                raise Failed(not_started(tool.name, "server_busy", "a job has its slot", 5, str(error))) from None
            return
        await asyncio.wait([holding, has_turn], return_when=asyncio.FIRST_COMPLETED)
        if not has_turn.done():
            raise ShuttingDown

    def _may_see(self, caller: Caller, job: Job) -> bool:
        tool = self.server.registry.tools.get(job.tool)
        is_allowed = not tool or (caller.has(tool.scopes) and not caller.refusal(tool))
        is_theirs = job.caller == caller.name or (caller.sees_all_jobs and job.caller != NO_CALLER)
        return is_theirs and job.script in self.script_names() and is_allowed


def _refuse_secrets(redactor: Redactor, value: object) -> None:
    if redactor.mask_json(value) != value:
        message = "A value holds a secret, and a job would have to store it. Leave it out."
        raise Failed(Failure("invalid_input", (message,)))


def _check_readable(ctx: CallContext, answers: list[str]) -> None:
    """Raise Failed unless an approver can read all of a call. A secret argument would mask its text in the others."""
    shown = {name: value for name, value in ctx.arguments.items() if name not in ctx.secret_arguments}
    _refuse_secrets(ctx.redactor, [shown, answers])
    if len(jsontext.compact_digits([ctx.arguments, answers]).encode()) > _MAX_APPROVED_BYTES:
        message = f"The arguments are over {_MAX_APPROVED_BYTES // 1024} KiB, which is more than an approver can read."
        raise Failed(Failure("invalid_input", (f"{message} Send less.",)))


@contextmanager
def explained(what: str = "The job cannot be reached") -> Iterator[None]:
    """Turn a fault of the store into a failure that a model can act on."""
    try:
        yield
    except McpshError as error:
        said = f"{what}, because the server's store of jobs is not working."
        if isinstance(error, StoreError) and error.is_transient:
            failure = Failure("retryable_transient_error", (f"{said} Retry in 5 s.",), str(error), retry_after=5)
            raise Failed(failure) from None
        raise Failed(Failure("not_configured", (f"{said} Tell the user that its log says why.",), str(error))) from None


def _open_store(config: Config) -> Store:
    if not isinstance(where := config.settings.store, str):
        return LocalStore(where.absolute() if where else config.default_store)
    try:
        from mcpsh.jobs.postgres import PostgresStore
    except ImportError as error:
        raise missing_extra("a Postgres store", "postgres", error) from None
    return PostgresStore(where)
