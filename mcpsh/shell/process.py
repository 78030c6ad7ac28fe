"""One resident bash, from its start to the end of everything that it started."""

import asyncio
import os
import re
from collections import deque
from collections.abc import Callable
from contextlib import ExitStack, suppress
from pathlib import Path

import anyio

from mcpsh.base import text
from mcpsh.base.errors import Diagnostic, Location, McpshError, ScriptError
from mcpsh.base.redactor import Redactor
from mcpsh.shell import files, manifest, pipes, waiting
from mcpsh.shell.launch import (
    RUNTIME_FILES,
    Ends,
    Launch,
    check_syntax,
    name_as_zero,
    spawn,
    stage,
    stop_passing_on_ignored_signals,
    watch,
)
from mcpsh.shell.manifest import LOAD_ERRORS, TraceStep, last_of_script, parse_trace, sourced_files
from mcpsh.shell.pipes import LineSplitter, PipeReader
from mcpsh.shell.pool import ForkServer, Pool, RunFolder, ShellGone
from mcpsh.shell.process_tree import ProcessTree, Watchdog
from mcpsh.shell.request import Command, Exit, HelperMessage, Receiver, read_message
from mcpsh.shell.waiting import Waiter

LOAD_SECONDS = 30.0
_EXIT_TRAP_SECONDS = 5.0
_DYING_SECONDS = 1.0


class BashProcess:
    def __init__(self, launch: Launch, redactor: Redactor) -> None:
        self.launch = launch
        self._redactor = redactor
        self.backlog: deque[str | HelperMessage] = deque(maxlen=1000)  # what it said before anyone listened
        self._listener: Callable[[str | HelperMessage], None] = self.backlog.append
        self._resources = ExitStack()
        self._lifeline = ExitStack()  # closing it lets the shell go on to its EXIT trap
        self._bell = Waiter()
        self._output_lines = LineSplitter(lambda line: self._listener(text.readable(line)))
        self._folder: RunFolder | None = None
        self._death: asyncio.Future[int] | None = None
        self._watchdog: Watchdog | None = None
        self._is_ready = False
        self._obstacle: str | None = None
        self._trail = bytearray()
        self._paths: dict[str, Path] = {}  # by bash's name for each file
        self._folders = [str(launch.cwd)]  # where the script has been while loading, the latest first

    async def start(self) -> manifest.Manifest:
        """Source the script. Call `close` afterwards, whether or not this worked."""
        launch = self.launch
        self._folder = folder = RunFolder()
        try:
            await waiting.in_thread(check_syntax, launch.bash, launch.script, text.as_unix(launch.content))
            with ExitStack() as while_loading:
                with anyio.CancelScope(shield=True):  # or `close` would not know of what a thread has started
                    trail_reader = await self._spawn(folder, while_loading)
                await self._bell.wait_until(lambda: self._is_ready or self._has_died, LOAD_SECONDS)
                for reader in (self._events, self._output, trail_reader):
                    reader.drain()
                self._output_lines.flush()
                has_jobs = trail_reader.is_reading  # the shell has closed its own end
            if not self._is_ready:
                raise ScriptError(await waiting.in_thread(self._why_not_ready, folder.path, self.last_words()))
            found = await waiting.in_thread(self._read_manifest, folder.path)
        except OSError as error:
            raise McpshError(f"cannot start {launch.bash}: {error}") from None
        self._session.only_jobs_ignore_keyboard = found.variables.get("BASH_VERSINFO") != "3"
        return found._replace(holds_resources=found.holds_resources or has_jobs)

    async def _spawn(self, folder: RunFolder, while_loading: ExitStack) -> PipeReader:
        launch = self.launch
        staged = await waiting.in_thread(stage, launch.script, launch.content, folder.path, launch.cwd)
        self._paths.update(dict.fromkeys((name_as_zero(launch, staged), staged.name), launch.script))
        stop_passing_on_ignored_signals()
        if launch.confinement:
            self._resources.callback(launch.confinement.close)
        line_to_foreman = self._resources.enter_context(ExitStack())
        orders = pipes.make_fifo_to_write(f"{folder.path}/orders", line_to_foreman)
        while_loading.callback(files.unlink, f"{folder.path}/orders")
        with ExitStack() as theirs:
            their_lifeline, lifeline = os.pipe()
            theirs.callback(os.close, their_lifeline)
            self._lifeline.callback(os.close, lifeline)
            self._output, their_output = _open_pipe(self._resources, theirs)
            self._events, their_events = _open_pipe(self._resources, theirs)
            trail_reader, their_trail = _open_pipe(while_loading, theirs)
            ends = Ends(their_lifeline, their_events, their_output, their_trail)
            process = await waiting.in_thread(spawn, launch, staged, folder.path, ends)
        self._session = ProcessTree(process.pid, is_confined=bool(launch.confinement))
        self._pool = Pool(folder, self._session, ForkServer(orders, line_to_foreman.close, self._lifeline.close))
        self._death = watch(process)
        self._death.add_done_callback(lambda _: self._bell.ring())
        self._output.start(self._output_lines.feed)
        trail_reader.start(self._trail.extend)
        self._events.start(LineSplitter(self._on_event).feed)
        self._watchdog = await waiting.in_thread(Watchdog, launch.bash, process.pid, folder.path)
        return trail_reader

    @property
    def _has_died(self) -> bool:
        return bool(self._death and self._death.done())

    def _take_steps(self) -> list[TraceStep]:
        steps, self._trail = parse_trace(self._trail), bytearray()
        self._folders = list(dict.fromkeys([*(step.folder for step in reversed(steps)), *self._folders]))
        for sourced in sourced_files(steps, ()):
            self._paths.setdefault(sourced.file, Path(sourced.by.folder, sourced.file).resolve())
        return steps

    def _read_manifest(self, folder: str) -> manifest.Manifest:
        script = text.decode(self.launch.content)
        return manifest.read_manifest(folder, self._take_steps(), self.locate, script, self.launch.takeover)

    def _why_not_ready(self, folder: str, last_words: str) -> Diagnostic:
        steps = self._take_steps()
        if obstacle := LOAD_ERRORS.get(self._obstacle or files.take_text(f"{folder}/refused") or ""):
            culprit = next((step for step in reversed(steps) if re.match(obstacle.command, step.command)), None)
            return Diagnostic(self._place_of(culprit), obstacle.cause, obstacle.fix)
        if self._death and self._death.done():
            cause = f"the script exited with status {self._death.result()} while loading"
            fix = "Top-level code must reach the end of the file. Mend that command, or move it into a tool."
        else:
            cause = f"the script was still loading after {LOAD_SECONDS:g} s"
            fix = "Top-level code must finish. Move slow work into a tool, or start it in the background."
        last = last_of_script(steps)
        if last and not last.command:
            cause += ", in or after the loop that was at this line"
        return Diagnostic(self._place_of(last), cause + last_words, fix)

    def _place_of(self, step: TraceStep | None) -> Location:
        return Location(self.locate(step.file), step.line) if step else Location(self.launch.script)

    def last_words(self) -> str:
        """The end of what the script printed while loading, for an error message."""
        lines = [text.shorten(self._redactor.mask(line), 500) for line in self.backlog if isinstance(line, str)][-10:]
        return "".join(f"\n  | {line}" for line in lines)

    def _on_event(self, line: bytes) -> None:
        with suppress(ValueError):  # a script can write anything to a descriptor that it inherited
            kind, subject, value = line.split(b" ", 2)
            if kind in (b"message", b"leaving", b"stopping"):
                self._on_helper(kind, subject.decode(), value.decode())
            elif kind == b"ready":
                self._is_ready = True
                self._bell.ring()
            elif kind == b"refused":
                self._obstacle = value.decode()
            else:
                self._pool.on_event(kind, int(subject), int(value))

    def _on_helper(self, kind: bytes, call_id: str, name: str) -> None:
        assert self._folder
        run = self._pool.runs.get(call_id)
        if kind == b"message":
            (run.receiver.message if run else self._listener)(read_message(self._folder.path, name))
        elif run and kind == b"leaving":
            run.leftovers.add(os.path.basename(name))
        elif run:
            run.on_stopping()

    @property
    def file_names(self) -> list[str]:
        """What bash calls the files that it has loaded."""
        return [*filter(None, self._paths), *RUNTIME_FILES]

    def locate(self, name: str) -> Path:
        """The file that bash calls `name`. A relative one was relative to wherever the script was then."""
        if name not in self._paths:
            candidates = (os.path.join(folder, name) for folder in self._folders[: 1 if os.path.isabs(name) else None])
            self._paths[name] = Path(self._folders[0], next(filter(os.path.isfile, candidates), name)).resolve()
        return self._paths[name]

    def listen(self, listener: Callable[[str | HelperMessage], None]) -> None:
        """Pass on the lines and helper messages that come from outside any call."""
        self._listener = listener
        while self.backlog:
            listener(self.backlog.popleft())

    @property
    def takes_commands(self) -> bool:
        return self._pool.is_open

    async def run(self, command: Command, receiver: Receiver) -> Exit:
        """Raises NotStarted, or runs the command exactly once."""
        if self.launch.confinement and self._folder:
            if not self._folder.is_the_first:  # the kernel granted that folder, and not its name
                self._pool.close()
                self._lifeline.close()
                raise ShellGone("the sandbox's folder was deleted")
            command = command._replace(exports={"TMPDIR": f"{self._folder.path}/call-{command.id}", **command.exports})
        return await self._pool.run(command, receiver)

    def interrupt(self) -> None:
        """Take no more commands, and end those that are running."""
        self._pool.close()
        for run in self._pool.runs.values():
            run.interrupt()

    async def wait_for_death(self) -> int:
        """Its exit status. Commands that are running go on."""
        assert self._death
        status = await asyncio.shield(self._death)
        self._pool.close()
        return status

    async def close(self) -> None:
        """Let the script's EXIT trap run, then end whatever is left, and so free whatever it held."""
        with anyio.CancelScope(shield=True), self._resources:
            self._lifeline.close()
            if self._death:
                self._pool.close()
                await self._bell.wait_until(lambda: self._has_died, _EXIT_TRAP_SECONDS if self._is_ready else 0)
                await self._session.end()
                await self._bell.wait_until(lambda: self._has_died, _DYING_SECONDS)
                self._output.drain()
                self._output_lines.flush()
            if self._folder:
                await self._folder.remove()
            if self._watchdog:
                await waiting.in_thread(self._watchdog.dismiss)


def _open_pipe(ours: ExitStack, theirs: ExitStack) -> tuple[PipeReader, int]:
    reading, writing = os.pipe()
    theirs.callback(os.close, writing)
    os.set_blocking(reading, False)
    reader = PipeReader(reading)
    ours.callback(reader.close)
    return reader, writing
