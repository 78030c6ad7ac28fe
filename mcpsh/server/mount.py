"""One script of a server, through its generations: a new one follows each reload, and each death of its shell.

A call leases the generation that it starts on. One that has been replaced is closed when its last lease ends.
"""

import logging
from collections.abc import AsyncIterator, Callable
from contextlib import asynccontextmanager, suppress

import anyio
from anyio import to_thread
from anyio.abc import TaskGroup

from mcpsh.base.errors import McpshError, ShuttingDown
from mcpsh.calls import helpers
from mcpsh.calls.context import Host, Relay
from mcpsh.calls.loaded import LoadedScript
from mcpsh.calls.notes import Notes
from mcpsh.loading.loader import Loader
from mcpsh.script.registry import NameClash
from mcpsh.script.specs import ScriptSpec
from mcpsh.shell.request import HelperMessage


class _Generation:
    def __init__(self, script: LoadedScript) -> None:
        self.script = script
        self.shell = script.shell
        self.leases = 0
        self.is_retired = False
        self.unused = anyio.Event()
        self.closed = anyio.Event()

    @property
    def is_live(self) -> bool:
        return not self.is_retired and self.shell.takes_commands

    def retire(self) -> None:
        self.is_retired = True
        self.settle()

    def settle(self) -> None:
        if self.is_retired and not self.leases:
            self.unused.set()


class Mount:
    def __init__(
        self,
        loader: Loader,
        first: LoadedScript,
        host: Host,
        tasks: TaskGroup,
        publish: Callable[["Mount", ScriptSpec], None],
    ) -> None:
        """`publish` puts a new catalogue in the server's directory, or raises NameClash."""
        self.path = loader.path
        self._loader = loader
        self._host = host
        self._log = host.log
        self._tasks = tasks
        self._publish = publish
        self._loading = anyio.Lock()
        self._is_stopping = False
        self._generations: set[_Generation] = set()
        self._has_overlapped = False  # whether a copy that holds resources was loaded beside another
        self.has_clashed = False
        self._may_fit_now = False
        self._current = self._adopt(first)

    @property
    def script(self) -> LoadedScript:
        return self._current.script

    @property
    def spec(self) -> ScriptSpec:
        return self.script.spec

    @property
    def is_live(self) -> bool:
        return self._current.is_live

    @property
    def is_idle(self) -> bool:
        return not any(generation.leases for generation in self._generations)

    @property
    def wants_reload(self) -> bool:
        """Whether what stood in the way of the last reload is gone."""
        return self._may_fit_now or (self._has_overlapped and self.is_idle and len(self._generations) <= 1)

    def hear_of_new_names(self) -> None:
        self._may_fit_now = self.has_clashed

    @asynccontextmanager
    async def lease(self) -> AsyncIterator[LoadedScript]:
        if not self.is_live:
            async with self._loading:
                if not (self.is_live or self._is_stopping):
                    await self._replace()
        if self._is_stopping:
            raise ShuttingDown
        generation = self._current
        generation.leases += 1
        try:
            yield generation.script
        finally:
            generation.leases -= 1
            generation.settle()

    async def reload(self) -> None:
        """Raises McpshError, and goes on with the last good version, if the script does not load."""
        async with self._loading:
            old, self._has_overlapped, self.has_clashed, self._may_fit_now = self._current, False, False, False
            if self._is_stopping:
                return
            if old.script.holds_resources and old.is_live:
                await self._make_way(old)
            try:
                await self._replace()
            except McpshError:
                if old.is_retired:
                    with suppress(McpshError):  # then the next call tries again
                        await self._replace(old.script.content)
                raise

    async def _make_way(self, old: _Generation) -> None:
        """The old shell's lock would stop the new one, and its EXIT trap would undo the new one's set-up."""
        from mcpsh.loading.loader import check_edits

        await to_thread.run_sync(check_edits, old.script)
        if self.is_idle:
            old.retire()
            await old.closed.wait()
        else:
            self._has_overlapped = True

    def stop(self) -> None:
        """End the running calls, and refuse the others. Each still gets its answer."""
        self._is_stopping = True
        for generation in self._generations:
            generation.shell.interrupt()

    async def _replace(self, content: bytes | None = None) -> None:
        script = await self._loader.load(content)
        try:
            self._publish(self, script.spec)
        except NameClash:
            self.has_clashed = True
            await script.shell.close()
            raise
        old, self._current = self._current, self._adopt(script)
        old.retire()

    def _adopt(self, script: LoadedScript) -> _Generation:
        generation = _Generation(script)
        self._generations.add(generation)
        self._tasks.start_soon(self._keep, generation)
        script.shell.listen(lambda said: self._on_output(script, said))
        for diagnostic in (*script.spec.left_out, *script.spec.warnings):
            self._log.warn_of(diagnostic)
        for missing in script.all_missing():
            self._log.write(logging.WARNING, f"missing {missing}; calls that need it fail with not_configured")
        return generation

    async def _keep(self, generation: _Generation) -> None:
        async def notice_death() -> None:
            status = await generation.shell.wait_for_death()
            message = "the resident shell died; the next call starts a new one"
            self._log.write(logging.WARNING, message, script=str(self.path), status=status)

        try:
            async with anyio.create_task_group() as watching:
                watching.start_soon(notice_death)
                await generation.unused.wait()
                watching.cancel_scope.cancel()
        finally:
            await generation.shell.close()
            self._generations.discard(generation)
            generation.closed.set()

    def _on_output(self, script: LoadedScript, said: str | HelperMessage) -> None:
        """From outside any call."""
        if isinstance(said, str):
            self._log.write(logging.INFO, "script", text=said)
            return
        notes = Notes(None, Relay(self._host), self._host.redactor, script.shell.locate)
        helpers.hear(said, notes)
        if notes.misuse:
            self._log.warn_of(notes.misuse)
