"""A server: its mounts, and all that their calls share. Two in one process share nothing."""

import logging
import os
from collections.abc import AsyncIterator, Callable, Sequence
from contextlib import asynccontextmanager
from functools import partial
from itertools import zip_longest
from typing import TYPE_CHECKING

import anyio
from anyio import to_thread

from mcpsh.base import text
from mcpsh.base.errors import Diagnostic, missing_extra
from mcpsh.base.log import Log
from mcpsh.base.redactor import Redactor
from mcpsh.calls import agents, caller
from mcpsh.calls.caller import Caller
from mcpsh.calls.context import Host
from mcpsh.calls.events import Event
from mcpsh.calls.limiter import Limiter
from mcpsh.calls.loaded import LoadedScript
from mcpsh.calls.paging import READER, Spool
from mcpsh.config.resolving import Config
from mcpsh.config.settings import Settings
from mcpsh.loading.loader import Loader, close_together, load_together
from mcpsh.script.registry import Registry
from mcpsh.script.specs import LISTS, ScriptSpec, ToolSpec
from mcpsh.server import telemetry
from mcpsh.server.mount import Mount

if TYPE_CHECKING:
    from mcpsh.auth import Authority
    from mcpsh.jobs.service import JobService
    from mcpsh.telemetry.audit import Audit
    from mcpsh.telemetry.tracing import Tracing

_LAST_ANSWERS_SECONDS = 3.0


class Server:
    registry: Registry  # while it is running

    def __init__(self, config: Config, trace: bool = False) -> None:
        self._config = config
        self.settings = settings = config.settings
        self.redactor = Redactor()
        for secret in config.secrets.values():
            self.redactor.add(secret)
        self.log = Log(self.redactor)
        self.token = config.secrets.get("token")
        self.state_key = os.fsencode(config.secrets.get("state_key", "")) or os.urandom(32)
        self.owner = Caller(read_only=settings.read_only, enable=settings.enable, disable=settings.disable)
        self._listeners: set[Callable[[str], None]] = set()
        self.observers: list[Callable[[Event], None]] = [lambda event: event.write_to(self.log)]
        self._limiter = Limiter(settings)
        self._spool = Spool()
        self.host = Host(self._limiter, self.redactor, self.log, self._announce, self.report, self._spool, trace)
        self.audit: Audit | None = None
        if settings.audit_log:
            from mcpsh.telemetry import audit

            self.audit = audit.Audit(settings.audit_log, self.redactor, self.log)
            self.host = self.host._replace(audit=self.audit.before)
            self.observers.append(self.audit.after)
        self.authority: Authority | None = None  # these two only while it is serving
        self.tracing: Tracing | None = None
        self._mounts: list[Mount] = []
        self._jobs: JobService | None = None
        self.is_stopping = False
        self.shares_output = isinstance(settings.store, str)  # with the other replicas, through Postgres

    @property
    def jobs(self) -> "JobService":
        if not self._jobs:
            from mcpsh.jobs.service import JobService

            self._jobs = JobService(
                self._config, lambda: [mount.script for mount in self._mounts], self.log, self.redactor
            )
        return self._jobs

    @asynccontextmanager
    async def running(self, contents: Sequence[bytes] = (), is_serving: bool = False) -> AsyncIterator[None]:
        """Raises McpshError if the scripts do not load.

        `contents` stand in for what their files now hold. One that `is_serving` is there for clients, and not for a
        command: it admits callers, sends telemetry, and looks after the jobs of earlier servers.
        """
        try:
            if is_serving:
                self._prepare_for_callers()
            async with self._mounted(contents, is_serving):
                yield
        finally:
            if self.audit:
                self.audit.close()
            if self.tracing:
                with anyio.CancelScope(shield=True):
                    await to_thread.run_sync(self.tracing.close)

    def _prepare_for_callers(self) -> None:
        if self.settings.has_named_callers:
            self.authority = _authority(self.settings, self.log)
        if self.audit:
            self.audit.open()

    @asynccontextmanager
    async def _mounted(self, contents: Sequence[bytes], is_serving: bool) -> AsyncIterator[None]:
        if self.shares_output:
            _ = self.jobs  # a missing extra, or a wrong URL, stops the start
        for warning in self._config.warnings:
            self.log.write(logging.WARNING, warning)
        loaders = [Loader(script, self._config, self.redactor) for script in self._config.scripts]
        loads = [partial(loader.load, content) for loader, content in zip_longest(loaders, contents)]
        scripts = await load_together(loads)
        try:
            self._set_registry([script.spec for script in scripts])
        except BaseException:
            await close_together(scripts)
            raise
        async with anyio.create_task_group() as tasks:
            try:
                self._mounts = [
                    Mount(loader, script, self.host, tasks, self._publish)
                    for loader, script in zip(loaders, scripts, strict=True)
                ]
                self._warn_of_names()
                if is_serving:
                    self.tracing = telemetry.start(self._config.environment, self.registry, self.log)
                if is_serving and self.registry.background:
                    tasks.start_soon(self.jobs.sweep)
                if self.settings.watch:
                    from mcpsh.server import watching

                    for mount in self._mounts:
                        tasks.start_soon(watching.reload_on_change, mount, self.log)
                yield
                self.stop()
                with anyio.move_on_after(_LAST_ANSWERS_SECONDS):
                    while not all(mount.is_idle for mount in self._mounts):
                        await anyio.sleep(0.01)
            finally:
                tasks.cancel_scope.cancel()
                self._spool.close()
                if self._jobs:
                    await self._jobs.close()

    def stop(self) -> None:
        """End the running calls, and refuse the others. Each still gets its answer. Jobs go on."""
        self.is_stopping = True
        for mount in self._mounts:
            mount.stop()

    def report(self, event: Event) -> None:
        for observe in self.observers:
            observe(event)

    def subscribe(self, listener: Callable[[str], None]) -> None:
        """It is told the name of each list that changes, and the URI of each resource."""
        self._listeners.add(listener)

    def unsubscribe(self, listener: Callable[[str], None]) -> None:
        self._listeners.discard(listener)

    @property
    def scripts(self) -> list[LoadedScript]:
        return [mount.script for mount in self._mounts]

    def mount_of(self, entry: ToolSpec) -> Mount:
        return self._mounts[self.registry.origin_of(entry)]

    def is_for_a_model(self, client_info: object) -> bool:
        """The audience of a client. A script that has taken the name of our paging tool leaves only programs."""
        name = client_info.get("name") if isinstance(client_info, dict) else None
        if self.settings.audience == "auto":
            is_model = isinstance(name, str) and agents.is_agent(name[:200])
        else:
            is_model = self.settings.audience == "model"
        return is_model and READER not in self.registry.tools

    def listed_for(self, who: Caller, name: str) -> list[ToolSpec]:
        """One of the LISTS."""
        return [entry for entry in self.registry.lists[name].values() if who.is_shown(entry)]

    def has_jobs_for(self, who: Caller) -> bool:
        return any(map(who.is_shown, self.registry.background))

    def offers(self, needed: str, is_model: bool) -> bool:
        """A list, or `tasks`. Some agents take -32601 for a list as a sign that the whole server has failed."""
        if needed == "tasks":
            return bool(self.registry.background)
        return needed == "tools" or is_model or needed in self.offered_lists()

    def offered_lists(self) -> list[str]:
        """Under --watch, an edit may add the first prompt or resource at any time."""
        return [name for name in LISTS if name == "tools" or self.settings.watch or self.registry.lists[name]]

    def _set_registry(self, specs: list[ScriptSpec]) -> None:
        self.registry = Registry(specs, self._config.identity)
        self._limiter.fit_to(specs)

    def _publish(self, changed: Mount, spec: ScriptSpec) -> None:
        old = self.registry
        specs = {mount: spec if mount is changed else mount.spec for mount in self._mounts}
        # An edit that waits for a name gives up its old ones, or two scripts could never swap theirs.
        for waiting in (mount for mount in self._mounts if mount.has_clashed and mount is not changed):
            for other in (other for mount, other in list(specs.items()) if mount is not waiting):
                specs[waiting] = specs[waiting].without_names_of(other)
        self._set_registry(list(specs.values()))
        for name in self.registry.changed_since(old):
            self._announce(name)
            for mount in self._mounts:
                mount.hear_of_new_names()

    def _warn_of_names(self) -> None:
        tools = self.registry.tools
        if READER in tools:
            cause = f"{READER} is the name of mcpsh's own tool, so no result is fitted to a model"
            self.log.warn_of(Diagnostic(tools[READER].where, cause, "Rename it."))
        for flag, globs in (("--enable", self.owner.enable), ("--disable", self.owner.disable)):
            for glob in globs:
                if not any(caller.matches(tool, [glob]) for tool in tools.values()):
                    nearest = text.nearest(glob.removeprefix("tool_"), tools, 0)
                    self.log.write(logging.WARNING, f"{flag} {glob} matches no tool. The nearest is {nearest}.")

    def _announce(self, changed: str) -> None:
        for listener in list(self._listeners):
            listener(changed)


def _authority(settings: Settings, log: Log) -> "Authority":
    """Return what turns a token into a named caller: the callers file, or an OAuth issuer. Raises McpshError."""
    if settings.callers:
        from mcpsh.auth.callers import Callers

        return Callers(settings.callers, log)
    try:
        from mcpsh.auth.oauth import AccessTokens
    except ImportError as error:
        raise missing_extra("--oauth-issuer", "oauth", error) from None
    return AccessTokens(settings, log)
