"""One resident bash, from the loading of its script to the end of everything that it started."""

import asyncio
import os
import re
import subprocess
from collections import deque
from collections.abc import Callable, Container
from contextlib import suppress
from pathlib import Path

from mcpsh.base import text
from mcpsh.base.errors import Diagnostic, Location, McpshError, ScriptError
from mcpsh.base.redactor import MaskedStream, Redactor
from mcpsh.base.waiting import Waiter, in_thread, start_thread, uninterrupted
from mcpsh.shell import RUNTIME_FILES, files, manifest
from mcpsh.shell.errors import LOAD_ERRORS
from mcpsh.shell.launch import Spawned
from mcpsh.shell.manifest import Manifest, TraceStep
from mcpsh.shell.pipes import LineSplitter, PipeReader
from mcpsh.shell.pool import Pool, ShellGone
from mcpsh.shell.process_tree import ProcessTree
from mcpsh.shell.request import HelperMessage, RunListener, RunRequest, read_message

LOAD_SECONDS = 30.0
_EXIT_TRAP_SECONDS = 5.0
_DYING_SECONDS = 1.0
_EXIT_POLL_SECONDS = 0.05


class BashProcess:
    """A resident shell on the event loop. Whoever makes one must close it, whether or not it loads."""

    def __init__(self, spawned: Spawned, redactor: Redactor) -> None:
        self.launch = spawned.launch
        self.backlog: deque[str | HelperMessage] = deque(maxlen=1000)  # what it said before anyone listened
        self.exited = _watch(spawned.process)  # gives its exit status
        self.should_run_exit_trap: Callable[[], bool] = lambda: True  # asked once, when it is closed
        self._spawned = spawned
        self._redactor = redactor
        self._tree = ProcessTree(spawned.process.pid, is_confined=bool(self.launch.confinement))
        self._pool = Pool(spawned, self._tree)
        self.folder = self._pool.folder
        self._waiter = Waiter()
        self._listener: Callable[[str | HelperMessage], None] = self.backlog.append
        self._masked: MaskedStream | None = None
        self._is_ready = False
        self._load_error: str | None = None  # a key of LOAD_ERRORS
        self._trace = bytearray()
        self._paths = dict.fromkeys(spawned.script_names, self.launch.script)  # by bash's name for each file
        self._folders = [str(self.launch.cwd)]  # where the script has been while loading, the latest first
        self._output_lines = LineSplitter(lambda line: self._listener(text.readable(line)))
        self._readers = [PipeReader(each) for each in (spawned.events, spawned.output, spawned.trace)]
        self._events, self._output, self._trace_reader = self._readers
        self._events.start(LineSplitter(self._on_event).feed)
        self._output.start(self._output_lines.feed)
        self._trace_reader.start(self._trace.extend)
        self.exited.add_done_callback(self._on_exit)

    async def wait_until_loaded(self) -> Manifest:
        """Wait until the script has been sourced, and return what it defined. Raises McpshError."""
        await self._waiter.wait_until(lambda: self._is_ready or self.exited.done(), LOAD_SECONDS)
        for reader in self._readers:
            reader.drain()
        self._output_lines.flush()
        has_background = self._trace_reader.is_reading  # the shell has closed its own end
        self._trace_reader.discard()
        files.unlink(f"{self._spawned.folder}/orders")
        try:
            if self._load_error in LOAD_ERRORS or not self._is_ready:
                raise ScriptError(await in_thread(self._explain_failed_load, self.last_words()))
            found = await in_thread(self._read_manifest)
        except OSError as error:
            raise McpshError(f"cannot start {self.launch.bash}: {error}") from None
        self._tree.only_background_ignores_keyboard = not found.is_bash_3
        return found._replace(holds_resources=found.holds_resources or has_background)

    @property
    def is_accepting(self) -> bool:
        return self._pool.is_open

    @property
    def has_background(self) -> bool:
        return self._pool.has_background()

    async def run(
        self, request: RunRequest, listener: RunListener, on_message: Callable[[HelperMessage], None]
    ) -> None:
        """Run the function exactly once, or raise NotStarted."""
        if self.launch.confinement and not self.folder.is_original:  # the kernel granted that, and not its name
            self._pool.close()
            self._spawned.lifeline.close()
            raise ShellGone("the sandbox's folder was deleted")
        await self._pool.run(request, listener, on_message)

    def listen(self, listener: Callable[[str | HelperMessage], None]) -> None:
        """Pass on the lines and helper messages that come from outside any call."""

        def pass_on(lines: str) -> None:
            for line in lines.splitlines():
                listener(line)

        stream = self._masked = MaskedStream(self._redactor, pass_on)  # as a secret may be wrapped over two lines
        self._listener = lambda said: stream.feed(f"{said}\n") if isinstance(said, str) else listener(said)
        while self.backlog:
            self._listener(self.backlog.popleft())
        stream.close()

    def prepare_worker(self) -> None:
        self._pool.prepare()

    def interrupt(self, spared: Container[str] | None = None) -> None:
        """Take no more runs, and end those that have started, except those whose ids are `spared`."""
        self._pool.only_for = spared
        if spared is None:
            self._pool.close()
        for id, run in self._pool.runs.items():
            if id not in (spared or ()):
                run.interrupt()

    def hold_until_gone(self, descriptor: int) -> None:
        """Keep a descriptor open until all our processes have ended, even if the host is killed."""
        self._spawned.watchdog.hold(descriptor)

    async def close(self) -> None:
        """Let the script's EXIT trap run, then end whatever is left, and so free whatever it held."""
        await uninterrupted(self._close())

    @property
    def file_names(self) -> list[str]:
        """The names that bash has for the files that it has loaded."""
        return [*filter(None, self._paths), *RUNTIME_FILES]

    def locate(self, name: str) -> Path:
        """Return the file that bash calls `name`. A relative name was relative to wherever the script was then."""
        if name not in self._paths:
            candidates = (os.path.join(folder, name) for folder in self._folders[: 1 if os.path.isabs(name) else None])
            self._paths[name] = Path(self._folders[0], next(filter(os.path.isfile, candidates), name)).resolve()
        return self._paths[name]

    def last_words(self) -> str:
        """Return the end of what the script printed while loading, for an error message."""
        said = self._redactor.mask("\n".join(line for line in self.backlog if isinstance(line, str)))
        return "".join(f"\n  | {text.shorten(line, 500)}" for line in said.splitlines()[-10:])

    async def _close(self) -> None:
        with self._spawned.resources:
            if not self.should_run_exit_trap():
                self._spawned.process.kill()
            self._spawned.lifeline.close()
            self._pool.close()
            await self._waiter.wait_until(self.exited.done, _EXIT_TRAP_SECONDS if self._is_ready else 0)
            await self._tree.end()
            await self._waiter.wait_until(self.exited.done, _DYING_SECONDS)
            self._output.drain()
            self._output_lines.flush()
            if self._masked:
                self._masked.close()
            for reader in self._readers:
                reader.stop()
            await self._pool.remove()
            await in_thread(self._spawned.watchdog.dismiss)

    def _on_exit(self, _: object) -> None:
        self._pool.close()  # runs that have started go on
        self._waiter.wake()

    def _on_event(self, line: bytes) -> None:
        """Handle one line of `KIND SUBJECT VALUE` from the runtime."""
        with suppress(ValueError):  # a script can write anything to a descriptor that it inherited
            kind, subject, value = line.split(b" ", 2)
            if kind in (b"message", b"leaving", b"stopping"):
                self._on_helper_event(kind, subject.decode(), value.decode())
            elif kind == b"ready":
                self._is_ready = True
                self._waiter.wake()
            elif kind == b"refused":
                self._load_error = value.decode()
            else:
                self._pool.on_event(kind, int(subject), int(value))

    def _on_helper_event(self, kind: bytes, call_id: str, name: str) -> None:
        run = self._pool.runs.get(call_id)
        if kind == b"message":
            (run.on_message if run else self._listener)(read_message(self._spawned.folder, name))
        elif run and kind == b"leaving":
            run.leftovers.add(os.path.basename(name))
        elif run:
            run.on_stopping()

    def _take_trace(self) -> list[TraceStep]:
        """Parse the load trace, and learn from it which files bash's names stand for."""
        steps, self._trace = manifest.parse_trace(self._trace), bytearray()
        self._folders = list(dict.fromkeys([*(step.folder for step in reversed(steps)), *self._folders]))
        for sourced in manifest.sourced_files(steps, ()):
            self._paths.setdefault(sourced.file, Path(sourced.by.folder, sourced.file).resolve())
        return steps

    def _read_manifest(self) -> Manifest:
        script = text.decode(self.launch.content)
        return manifest.read_manifest(
            self._spawned.folder, self._take_trace(), self.locate, script, self.launch.takeover
        )

    def _explain_failed_load(self, last_words: str) -> Diagnostic:
        steps = self._take_trace()
        if error := LOAD_ERRORS.get(self._load_error or files.take_text(f"{self._spawned.folder}/refused") or ""):
            culprit = next((step for step in reversed(steps) if re.match(error.command, step.command)), None)
            return Diagnostic(self._place_of(culprit), error.cause, error.fix)
        if self.exited.done():
            cause = f"the script exited with status {self.exited.result()} while loading"
            fix = "Top-level code must reach the end of the file. Mend that command, or move it into a tool."
        else:
            cause = f"the script was still loading after {LOAD_SECONDS:g} s"
            fix = "Top-level code must finish. Move slow work into a tool, or start it in the background."
        last = manifest.last_of_script(steps)
        if last and not last.command:
            cause += ", in or after the loop that was at this line"
        return Diagnostic(self._place_of(last), cause + last_words, fix)

    def _place_of(self, step: TraceStep | None) -> Location:
        return Location(self.locate(step.file), step.line) if step else Location(self.launch.script)


def _watch(process: subprocess.Popen[bytes]) -> asyncio.Future[int]:
    """Return a future for the exit status of a process."""

    async def poll() -> int:
        while (status := process.poll()) is None:
            await asyncio.sleep(_EXIT_POLL_SECONDS)
        return status

    return start_thread(process.wait) or asyncio.create_task(poll())
