"""One script of a running server, kept loaded through reloads and the deaths of its shell."""

import asyncio
import logging
from collections.abc import Callable, Container
from contextlib import suppress
from functools import partial
from typing import TYPE_CHECKING

from mcpsh.base.errors import McpshError, SandboxWidened, ShuttingDown
from mcpsh.base.log import Log
from mcpsh.base.waiting import in_thread, uninterrupted
from mcpsh.loading.loader import Loader, check_edits
from mcpsh.loading.script import LoadedScript
from mcpsh.script.registry import NameClash
from mcpsh.script.specs import ScriptSpec
from mcpsh.shell.request import HelperMessage

if TYPE_CHECKING:
    from mcpsh.loading.shells import ExtraShells


class Mount:
    """Holds the current load of a script, and the replaced loads on which calls are still running."""

    def __init__(
        self,
        loader: Loader,
        first: LoadedScript,
        log: Log,
        publish: Callable[["Mount", ScriptSpec], None],
        on_message: Callable[[LoadedScript, HelperMessage], None],
    ) -> None:
        """`publish` puts a new spec in the registry, or raises NameClash. `on_message` takes top-level helpers."""
        self.path = loader.path
        self.has_clashed = False  # whether the last reload failed over a name that another script has
        self._loader = loader
        self._log = log
        self._publish = publish
        self._on_message = on_message
        self._loading = asyncio.Lock()
        self._is_stopping = False
        self._open: dict[LoadedScript, asyncio.Task[None] | None] = {}  # each with the task that is closing it
        self._has_overlapped = False  # whether a copy that holds resources was loaded beside another
        self._may_fit_now = False
        self._extras: dict[LoadedScript, ExtraShells] = {}
        self.script = self._adopt(first)

    @property
    def is_live(self) -> bool:
        return self.script.shell.is_accepting and not self.script.on_unused

    @property
    def is_idle(self) -> bool:
        return not any(script.leases for script in self._open)

    @property
    def wants_reload(self) -> bool:
        """Whether what stood in the way of the last reload is gone."""
        return self._may_fit_now or (self._has_overlapped and self.is_idle)

    def on_names_changed(self) -> None:
        self._may_fit_now = self.has_clashed

    async def live_script(self, for_a_job: bool = False) -> LoadedScript:
        """Return the current load, after loading the script again if its shell has died. Jobs outlast a `stop`."""
        if not self.is_live:
            async with self._loading:
                if not self.is_live and (for_a_job or not self._is_stopping):
                    await self._revive()
        if self._is_stopping and not for_a_job:
            raise ShuttingDown
        return self.script

    def has_loaded(self, script: LoadedScript) -> bool:
        return script.identity is self._loader

    def extras_of(self, script: LoadedScript) -> "ExtraShells":
        """Return the other shells of a load on which the caller holds a lease."""
        if script not in self._extras:
            from mcpsh.loading.shells import ExtraShells

            self._extras[script] = ExtraShells(script, self._loader, self._on_output)
        return self._extras[script]

    async def reload(self) -> None:
        """Load the script again. If that raises McpshError, the last good version goes on serving."""
        async with self._loading:
            old, self._has_overlapped, self.has_clashed, self._may_fit_now = self.script, False, False, False
            if self._is_stopping:
                return
            if self.is_live and any(script.manifest.holds_resources for script in self._open):
                # The old shell's lock would stop the new one, and its EXIT trap would undo the new one's set-up.
                await in_thread(check_edits, old)
                self._has_overlapped = not self.is_idle
                if self.is_idle:
                    self._retire(old)
                    await asyncio.wait(map(self._close, list(self._open)))
            try:
                await self._replace()
            except McpshError:
                if old.on_unused:
                    with suppress(McpshError):  # then the next call tries again
                        await self._replace(old.content)
                raise

    def stop(self, spared: Container[str] | None) -> None:
        """End the running calls, and refuse the others, except those whose ids are `spared`. Each gets its answer."""
        self._is_stopping = True
        for script in self._open:
            script.shell.interrupt(spared)
        for extras in self._extras.values():
            extras.interrupt(spared)

    async def close(self) -> None:
        self._is_stopping = True
        await uninterrupted(asyncio.gather(*map(self._close, list(self._open))))

    async def _revive(self) -> None:
        """Replace a shell that has died. If the file now asks for a wider sandbox, load the version that was served."""
        try:
            await self._replace()
        except SandboxWidened as error:
            message = "the changed script does not load; serving the last good version"
            self._log.write(logging.ERROR, message, detail=str(error))
            await self._replace(self.script.content)

    async def _replace(self, content: bytes | None = None) -> None:
        script = await self._loader.load(content)
        try:
            self._publish(self, script.spec)
        except NameClash:
            self.has_clashed = True
            await script.shell.close()
            raise
        old, self.script = self.script, self._adopt(script)
        self._retire(old)

    def _adopt(self, script: LoadedScript) -> LoadedScript:
        self._open[script] = None
        self._loader.in_service = script
        script.shell.exited.add_done_callback(partial(self._on_death, script))
        script.shell.prepare_worker()
        script.shell.listen(partial(self._on_output, script))
        for warning in (*script.spec.left_out, *script.spec.warnings):
            self._log.warn_of(warning)
        for missing in script.all_missing():
            self._log.write(logging.WARNING, f"missing {missing}; calls that need it fail with not_configured")
        return script

    def _retire(self, script: LoadedScript) -> None:
        """Close a load as soon as no call is using it."""
        if not script.on_unused:
            script.on_unused = partial(self._close_soon, script)
            if not script.leases:
                script.on_unused()

    def _close_soon(self, script: LoadedScript) -> None:
        # An EXIT trap could undo what the next load relies on, so such a copy stays until the reload that is then due.
        if script in self._open and not (script.manifest.exit_trap and script.shell.is_accepting):
            self._close(script)

    def _close(self, script: LoadedScript) -> asyncio.Task[None]:
        if not (task := self._open[script]):
            task = self._open[script] = asyncio.create_task(self._close_shells(script))
            task.add_done_callback(lambda _: self._open.pop(script))
        return task

    async def _close_shells(self, script: LoadedScript) -> None:
        if extras := self._extras.pop(script, None):
            await extras.close()  # first, as only the script's own shell runs its EXIT trap
        await script.shell.close()

    def _on_death(self, script: LoadedScript, exited: asyncio.Future[int]) -> None:
        if script in self._open and not self._open[script]:
            message = "the resident shell died; the next call starts a new one"
            self._log.write(logging.WARNING, message, script=str(self.path), status=exited.result())

    def _on_output(self, script: LoadedScript, said: str | HelperMessage) -> None:
        """Handle what the script said outside any call."""
        if isinstance(said, str):
            self._log.write(logging.INFO, "script", text=said)
        else:
            self._on_message(script, said)
