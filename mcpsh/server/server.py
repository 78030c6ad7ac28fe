"""A server: it loads its scripts, holds all that their calls share, and shuts them down."""

import asyncio
import logging
import os
from collections.abc import AsyncIterator, Callable, Coroutine, Sequence
from contextlib import AsyncExitStack, asynccontextmanager
from functools import partial
from itertools import zip_longest
from typing import TYPE_CHECKING, Any, TypeVar

from mcpsh.base.errors import Diagnostic, ScriptError, missing_extra
from mcpsh.base.log import describe
from mcpsh.base.waiting import in_thread, poll_until, uninterrupted
from mcpsh.calls import agents
from mcpsh.calls.caller import Caller, unmatched_globs
from mcpsh.calls.context import Services
from mcpsh.calls.elicitation import StateId, UsedStates
from mcpsh.calls.helpers import handle_top_level_helper
from mcpsh.calls.paging import READER
from mcpsh.config.resolving import Config, ScriptConfig
from mcpsh.loading.loader import Loader, close_together, load_together
from mcpsh.loading.mount import Mount
from mcpsh.loading.script import LoadedScript
from mcpsh.loading.starting import StartedScript, guess_spec
from mcpsh.script.registry import Registry
from mcpsh.script.specs import LISTS, Header, ScriptSpec, ToolSpec
from mcpsh.telemetry import start_tracing

if TYPE_CHECKING:
    from mcpsh.auth import Authority
    from mcpsh.jobs.service import JobService
    from mcpsh.telemetry.audit import Audit
    from mcpsh.telemetry.tracing import Tracing

T = TypeVar("T")
_LAST_ANSWERS_SECONDS = 3.0
_LAST_REPORTS_SECONDS = 0.1  # for a job, or a call's slot among jobs, that is just ending


class McpServer(Services):
    """One MCP server, on any transport or none. Two in one process share nothing."""

    def __init__(self, config: Config, is_detached: bool = False) -> None:
        """A server that `is_detached` from whoever started it runs its own jobs, and lingers until they have ended."""
        super().__init__(config.settings)
        settings = config.settings
        for secret in config.secrets.values():
            self.redactor.add(secret)
        self.token = config.secrets.get("token")
        self.state_key = os.fsencode(config.secrets.get("state_key", "")) or os.urandom(32)
        self.owner = Caller(read_only=settings.read_only, enable=settings.enable, disable=settings.disable)
        self.shares_output = isinstance(settings.store, str)  # with the other replicas, through Postgres
        self.is_stopping = False
        self.authority: Authority | None = None  # this and `tracing` exist only while it is serving clients
        self.tracing: Tracing | None = None
        self.audit: Audit | None = None
        if settings.audit_log:
            from mcpsh.telemetry import audit

            self.audit = audit.Audit(settings.audit_log, self.redactor, self.log)
            self.before_run.append(self.audit.before)
            self.observers.append(self.audit.after)
        self.on_lingering: Callable[[], None] = lambda: None  # called when nothing but jobs keeps it from exiting
        self._config = config
        self.is_detached = is_detached
        self._ends_jobs = False
        self._used_states = UsedStates()
        self._jobs: JobService | None = None
        self._tasks: set[asyncio.Task[Any]] = set()

    @property
    def jobs(self) -> "JobService":
        if not self._jobs:
            from mcpsh.jobs.service import JobService

            self._jobs = JobService(self, self._config, self.owner, self.is_detached)
        return self._jobs

    @property
    def scripts(self) -> list[LoadedScript]:
        return [mount.script for mount in self.mounts]

    @asynccontextmanager
    async def running(
        self, contents: Sequence[bytes] = (), started: Sequence[StartedScript | None] = (), is_serving: bool = False
    ) -> AsyncIterator[None]:
        """Load the scripts, and at the end stop all that they started. Raises McpshError if they do not load.

        `contents` stand in for what their files now hold, and `started` are loads that have already begun. A server
        that `is_serving` is there for clients and not for a command: it admits callers and sends telemetry.
        """
        async with AsyncExitStack() as stack:
            stack.push_async_callback(lambda: uninterrupted(self._close()))
            if is_serving and self.settings.has_named_callers:
                self.authority = self._make_authority()
            if is_serving and self.audit:
                self.audit.open()
            if self.shares_output:
                _ = self.jobs  # a missing extra, or a wrong URL, stops the start
            await self._load(contents, started)
            if is_serving:
                self.tracing = start_tracing(self._config.environment, self.registry, self.log)
                if self.registry.background and not self.is_detached:
                    await self.jobs.prepare()
                self.spawn(self._look_after_jobs())
            if self.settings.watch:
                from mcpsh.loading.watching import reload_on_change

                for mount in self.mounts:
                    self.spawn(reload_on_change(mount, self.log))
            yield
            self.stop()
            await poll_until(lambda: self._has_jobs or all(each.is_idle for each in self.mounts), _LAST_ANSWERS_SECONDS)

    @asynccontextmanager
    async def looking(self) -> AsyncIterator[None]:
        """Let the owner at everyone's jobs. The scripts are only read, so no tool can be called."""
        self._set_registry(list(map(self._spec_to_look_at, self._config.scripts)))
        self.owner = self.owner._replace(sees_all_jobs=True)
        try:
            yield
        finally:
            await uninterrupted(self._close())

    def spawn(self, work: Coroutine[Any, Any, T]) -> asyncio.Task[T]:
        """Run `work` in a task that is cancelled when the server closes."""
        task = asyncio.get_running_loop().create_task(work)
        self._tasks.add(task)
        task.add_done_callback(self._on_task_done)
        return task

    def stop(self) -> None:
        """End the running calls, and refuse the others. Each still gets its answer. Jobs go on, unless `end_jobs`."""
        self.is_stopping = True
        spared = self._jobs.runner.stop(self._ends_jobs) if self._jobs else None
        for mount in self.mounts:
            mount.stop(spared)

    def end_jobs(self) -> None:
        """Have a stop, past or future, end the jobs that this process runs too. Each stores a failure that says so."""
        self._ends_jobs = True
        if self.is_stopping:
            self.stop()

    async def use_state(self, state: StateId, name: str) -> bool:
        """Mark the `requestState` of a call of `name` as used. Return False if it was before. Raises Failed.

        A key that the operator gave outlives this process and is shared with others, so the marks go in the store.
        """
        if "state_key" in self._config.secrets:
            return await self.jobs.use_state(state, name)
        return self._used_states.use(state)

    def is_for_a_model(self, client_name: str | None) -> bool:
        """Return whether a model reads this client's results. None can if a script has taken the paging tool's name."""
        if self.settings.audience == "auto":
            is_model = client_name is not None and agents.is_agent(client_name[:200])
        else:
            is_model = self.settings.audience == "model"
        return is_model and READER not in self.registry.tools

    def listed_for(self, who: Caller, name: str) -> list[ToolSpec]:
        """Return what a caller is shown of one of the LISTS."""
        return [tool for tool in self.registry.lists[name].values() if who.is_shown(tool)]

    def has_jobs_for(self, who: Caller) -> bool:
        return who.sees_all_jobs or any(map(who.is_shown, self.registry.background)) or self.may_approve(who)

    def may_approve(self, who: Caller) -> bool:
        return any(who.has([scope]) or who.steps_up for scope in self.registry.approval_scopes)

    def offers(self, needed: str, is_model: bool) -> bool:
        """Return whether it offers a list, or `tasks`. Some agents take -32601 for a list as a failed server."""
        if needed == "tasks":
            return bool(self.registry.background)
        return needed == "tools" or is_model or needed in self.offered_lists()

    def offered_lists(self) -> list[str]:
        """Return the lists that it has. Under --watch, an edit may add the first prompt or resource at any time."""
        return [name for name in LISTS if name == "tools" or self.settings.watch or self.registry.lists[name]]

    async def _load(self, contents: Sequence[bytes], started: Sequence[StartedScript | None]) -> None:
        for warning in self._config.warnings:
            self.log.write(logging.WARNING, warning)
        loaders = [Loader(script, self._config, self.redactor) for script in self._config.scripts]
        loads = zip_longest(loaders, contents, started)
        scripts = await load_together(loader.load(content, begun) for loader, content, begun in loads)
        try:
            self._set_registry([script.spec for script in scripts])
        except BaseException:
            await close_together(scripts)
            raise
        on_message = partial(handle_top_level_helper, self)
        self.mounts = [Mount(*each, self.log, self._publish, on_message) for each in zip(loaders, scripts, strict=True)]
        self._warn_of_names()

    @property
    def _has_jobs(self) -> bool:
        return bool(self._jobs and self._jobs.runner.tasks)

    async def _close(self) -> None:
        self.is_stopping = True
        for task in self._tasks:
            task.cancel()
        await asyncio.gather(*self._tasks, return_exceptions=True)
        if self._has_jobs:
            self.stop()
            patience = _LAST_REPORTS_SECONDS if self.is_detached else _LAST_ANSWERS_SECONDS
            await poll_until(lambda: not self._has_jobs, patience)
        if self._has_jobs and self.is_detached:
            self.on_lingering()
            watching = self.spawn(self._look_after_jobs())  # a caller may yet be removed
            await self.jobs.runner.wait()
            watching.cancel()
        await asyncio.gather(*(mount.close() for mount in self.mounts))
        self.spool.close()
        if self._jobs:
            await self._jobs.close()
        if self.audit:
            self.audit.close()
        if self.tracing:
            await in_thread(self.tracing.close)

    def _on_task_done(self, task: asyncio.Task[Any]) -> None:
        self._tasks.discard(task)
        if not task.cancelled() and (error := task.exception()):
            self.log.write(logging.ERROR, "fault in the host", detail=describe(error))

    def _make_authority(self) -> "Authority":
        """Return what turns a token into a named caller: the callers file, an OAuth issuer, or both."""
        if self.settings.callers and not self.settings.oauth_issuer:
            from mcpsh.auth.callers import Callers

            return Callers(self.settings.callers, self.log)
        try:
            from mcpsh.auth.oauth import AccessTokens
        except ImportError as error:
            raise missing_extra("--oauth-issuer", "oauth", error) from None
        return AccessTokens(self.settings, self.log)

    def _spec_to_look_at(self, script: ScriptConfig) -> ScriptSpec:
        """Return what a script seems to offer. A bad edit of a Makefile must not keep its jobs from being cancelled."""
        try:
            return guess_spec(script, self._config)
        except ScriptError as error:
            if not os.path.exists(script.path):
                raise
            self.log.warn_of(error.diagnostics[-1])
            return ScriptSpec(Header(script.path.stem), {}, {}, {}, (script.path,))

    def _set_registry(self, specs: list[ScriptSpec]) -> None:
        self.registry = Registry(specs, self._config.identity)
        self.limiter.resize_for(specs)

    def _publish(self, changed: Mount, spec: ScriptSpec) -> None:
        """Put a reloaded script's spec in the registry, and tell the clients. Raises NameClash."""
        old = self.registry
        specs = {mount: spec if mount is changed else mount.script.spec for mount in self.mounts}
        # An edit that waits for a name gives up its old ones, or two scripts could never swap theirs.
        for waiting in (mount for mount in self.mounts if mount.has_clashed and mount is not changed):
            for other in (other for mount, other in list(specs.items()) if mount is not waiting):
                specs[waiting] = specs[waiting].without_names_of(other)
        self._set_registry(list(specs.values()))
        for name in self.registry.changed_since(old):
            self.announce(name)
            for mount in self.mounts:
                mount.on_names_changed()

    async def _look_after_jobs(self) -> None:
        while not (self.registry.approval_scopes or (self.registry.background and self.settings.callers)):
            if not self.settings.watch:  # then no edit will give it anything to do
                return
            await asyncio.sleep(0.5)
        from mcpsh.server.job_duties import look_after_jobs

        await look_after_jobs(self, self.jobs, self.authority, takes_more=not self.is_stopping)

    def _warn_of_names(self) -> None:
        tools = self.registry.tools
        if READER in tools:
            cause = f"{READER} is the name of mcpsh's own tool, so no result is fitted to a model"
            self.log.warn_of(Diagnostic(tools[READER].where, cause, "Rename it."))
        for warning in unmatched_globs(self.settings, self.registry):
            self.log.write(logging.WARNING, warning)
