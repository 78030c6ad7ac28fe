"""The extra shells of one load of a script, and the commands that fetch its `from=` settings.

The kernel confines a process for good, and a proxy reads its secrets once. So there is a shell for each combination of
sandbox, named caller and `to=` values, and a new one after a file is saved beside the script. It starts on first use,
has the code of the load, and never runs an EXIT trap.
"""

import asyncio
import time
from collections.abc import Callable, Container, Coroutine, Mapping
from contextlib import suppress
from functools import partial
from typing import TYPE_CHECKING, Any, TypeVar

from mcpsh.base.errors import McpshError
from mcpsh.base.redactor import Redactor
from mcpsh.config.kinds import OWNER
from mcpsh.loading.loader import Loader
from mcpsh.loading.script import LoadedScript, Tool
from mcpsh.script.specs import Env, Injection
from mcpsh.shell.request import HelperMessage

if TYPE_CHECKING:
    from mcpsh.sandbox.confinement import Sandbox
    from mcpsh.script.state import StateFolder

T = TypeVar("T")
MAX_SHELLS = 32  # more exist only while more than this many are running calls
IDLE_SECONDS = 300.0
_PROXY_SECONDS = 6 * 3600  # its certificate lasts for a day, and a call that starts late needs the rest


class ExtraShells:
    """Starts, shares and ends them. Calls that need the same thing at the same time wait for one task."""

    def __init__(
        self, script: LoadedScript, loader: Loader, on_output: Callable[[LoadedScript, str | HelperMessage], None]
    ) -> None:
        self._script = script
        self._loader = loader
        self._on_output = on_output
        self._own_key = script.sandbox and (script.sandbox, OWNER, script.sandbox.injections, 0, script.sandbox.state)
        self._shells: dict[object, tuple[asyncio.Task[LoadedScript], float]] = {}  # the longest unused first
        self._values: dict[object, asyncio.Task[tuple[str, float]]] = {}  # by command and caller
        self._saved: dict[Sandbox, frozenset[object]] = {}
        self._tasks: set[asyncio.Task[Any]] = set()
        self._sweeper: asyncio.Task[None] | None = None
        self._interruption: tuple[Container[str] | None] | None = None

    async def fetch(self, env: Env, caller: str, display_name: str, redactor: Redactor) -> str:
        """Return the value of a `from=` setting, and have a call's `redactor` mask it. Raises McpshError."""
        key = env.command, caller, display_name
        task = self._values.get(key)
        if not task or (task.done() and _age_of(task) >= env.ttl):
            longest = max(each.ttl for each in self._script.spec.env)
            self._values = {k: each for k, each in self._values.items() if not each.done() or _age_of(each) < longest}
            task = self._values[key] = self._spawn(self._run_command(env, display_name))
        value, _ = task.result() if task.done() else await asyncio.shield(task)
        if env.may_be_secret:
            redactor.remember(value)
        return value

    async def script_for(
        self, tool: Tool, caller: str, fetched: Mapping[str, str], state: "StateFolder | None"
    ) -> LoadedScript:
        """Return the copy of the script in which a caller's call of a sandboxed tool runs. Raises McpshError."""
        assert tool.sandbox
        injections: tuple[Injection, ...] = ()
        age = 0
        if tool.routed:
            injections = tool.sandbox.injections_for(tool.routed, {**self._script.withheld, **fetched})
            age = int((time.time() - self._script.loaded_at) // _PROXY_SECONDS) if injections else 0
        key, sandbox = (
            (tool.sandbox, caller, injections, age, state),
            partial(tool.sandbox.for_a_shell, injections, state),
        )
        if saved := self._saved_files(tool.sandbox):
            with suppress(McpshError):  # as when one is a sourced file. The shell from before has the same rights
                return await self._shell((key, saved), sandbox)
        return self._script if key == self._own_key else await self._shell(key, sandbox)

    def _saved_files(self, sandbox: "Sandbox") -> frozenset[object]:
        """Return the new files that calls should see. They wait while a new shell would lose a lock or a process."""
        if (now := sandbox.new_entries()) != (last := self._saved.get(sandbox, frozenset())):
            shells = (copy.shell for copy in (self._script, *self._loaded().values()))
            if self._script.manifest.holds_resources or any(shell.has_background for shell in shells):
                return last
            self._saved[sandbox] = now
        return now

    async def _shell(self, key: object, sandbox: Callable[[], "Sandbox"]) -> LoadedScript:
        task, _ = self._shells.get(key, (None, 0))
        if not task or (task.done() and (task.exception() or not task.result().shell.is_accepting)):
            self._end(key)
            self._make_room()
            task = self._spawn(self._start(sandbox()))
            self._sweeper = self._sweeper or self._spawn(self._sweep())
        self._shells.pop(key, None)
        self._shells[key] = task, time.monotonic()
        return task.result() if task.done() else await asyncio.shield(task)

    def interrupt(self, spared: Container[str] | None) -> None:
        self._interruption = (spared,)
        for copy in self._loaded().values():
            copy.shell.interrupt(spared)

    async def close(self) -> None:
        for task in self._tasks:
            task.cancel()
        await asyncio.gather(*self._tasks, return_exceptions=True)
        await asyncio.gather(*(copy.shell.close() for copy in self._loaded().values()))

    async def _start(self, sandbox: "Sandbox") -> LoadedScript:
        copy = await self._loader.load_copy(self._script, sandbox)
        copy.shell.listen(partial(self._on_output, copy))
        if self._interruption:
            copy.shell.interrupt(*self._interruption)
        return copy

    async def _run_command(self, env: Env, caller: str) -> tuple[str, float]:
        from mcpsh.loading.fetching import run_command

        return await run_command(env, caller, self._script, self._loader.redactor), time.time()

    def _loaded(self) -> dict[object, LoadedScript]:
        done = ((key, task) for key, (task, _) in self._shells.items() if task.done() and not task.cancelled())
        return {key: task.result() for key, task in done if not task.exception()}

    def _make_room(self) -> None:
        """End the longest unused shells, and last of all those in which something runs that a call left behind."""
        idle = {key: copy for key, copy in self._loaded().items() if not copy.leases}
        too_many = max(0, len(self._shells) + 1 - MAX_SHELLS)
        for key in sorted(idle, key=lambda key: idle[key].shell.has_background)[:too_many]:
            self._end(key)

    async def _sweep(self) -> None:
        while self._shells:
            await asyncio.sleep(IDLE_SECONDS / 4)
            in_use = {key for key, copy in self._loaded().items() if copy.leases or copy.shell.has_background}
            for key, (task, used_at) in list(self._shells.items()):
                if task.done() and key not in in_use and time.monotonic() - used_at > IDLE_SECONDS:
                    self._end(key)
        self._sweeper = None

    def _end(self, key: object) -> None:
        """Forget a shell that has loaded or failed to, and close it after any calls that are still running in it."""
        if copy := self._loaded().get(key):
            self._spawn(_close_when_unused(copy))
        self._shells.pop(key, None)

    def _spawn(self, work: Coroutine[Any, Any, T]) -> asyncio.Task[T]:
        self._tasks.add(task := asyncio.create_task(work))
        task.add_done_callback(self._tasks.discard)
        task.add_done_callback(lambda _: task.cancelled() or task.exception())  # its callers may all have left
        return task


def _age_of(task: asyncio.Task[tuple[str, float]]) -> float:
    """Return the seconds since a value was fetched. They count while a laptop sleeps, as a token's lifetime does."""
    return float("inf") if task.exception() else abs(time.time() - task.result()[1])


async def _close_when_unused(copy: LoadedScript) -> None:
    unused = asyncio.Event()
    copy.on_unused = unused.set
    try:
        if copy.leases:
            await unused.wait()
    finally:
        await copy.shell.close()
