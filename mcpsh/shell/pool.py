"""The private folder that holds a resident shell's FIFOs, messages and per-call folders.

The lanes of one resident shell: forked on demand, reused, and retired when idle.
"""

import asyncio
import itertools
import os
import signal
import stat
import tempfile
import time
from collections import deque
from collections.abc import Callable
from contextlib import suppress
from typing import NamedTuple

import anyio

from mcpsh.base.errors import McpshError, NotStarted
from mcpsh.shell import files, process_tree, waiting
from mcpsh.shell.process_tree import ProcessTree, signal_groups
from mcpsh.shell.request import Command, Exit, Receiver
from mcpsh.shell.waiting import Deadline, Waiter
from mcpsh.shell.worker import Run, SlotEvent, SlotState, WorkerSlot

_SWEEP_SECONDS = 0.1


class RunFolder:
    def __init__(self) -> None:
        try:
            self.path = os.path.abspath(tempfile.mkdtemp(prefix="mcpsh-"))
        except OSError as error:
            fix = "Free some space, or set TMPDIR."
            raise McpshError(f"cannot make a temporary folder: {error}", fix) from None
        self._was_restored = False
        self._numbers = itertools.count()
        self._rubbish: list[str] = []
        self._spare: list[str] = []  # rubbish that may serve again until it is swept
        self._sweeper: asyncio.Task[None] | None = None

    @property
    def is_the_first(self) -> bool:
        return not self._was_restored and os.path.isdir(self.path)

    def restore(self) -> None:
        """Make the folder again if a system cleaner deleted it. Bash knows it only by this path."""
        try:
            found = os.lstat(self.path)
        except FileNotFoundError:
            os.mkdir(self.path, 0o700)
            self._was_restored = True
            return
        if not stat.S_ISDIR(found.st_mode) or found.st_uid != os.geteuid():
            raise PermissionError(f"{self.path} was deleted, and another user has taken its name")

    def make_scratch(self, call_id: str) -> str:
        """In a burst of calls it renames an empty one, as making one and deleting it both wait for the disk."""
        self.restore()
        scratch = f"{self.path}/call-{call_id}"
        if self._spare:
            rubbish = self._spare.pop()
            with suppress(OSError):
                if _is_as_new(rubbish):
                    os.rename(rubbish, scratch)
                    return scratch
            self._rubbish.append(rubbish)
        os.mkdir(scratch, 0o700)
        return scratch

    def remove_scratch(self, scratch: str, may_serve_again: bool) -> None:
        """It loses its name now, and a thread deletes it: even an empty folder can wait for the disk."""
        rubbish = f"{self.path}/rubbish-{next(self._numbers)}"
        try:
            os.rename(scratch, rubbish)
        except OSError:
            rubbish, may_serve_again = scratch, False
        (self._spare if may_serve_again else self._rubbish).append(rubbish)
        self._sweeper = self._sweeper or asyncio.create_task(self._sweep())

    async def _sweep(self) -> None:
        while self._rubbish or self._spare:
            await asyncio.sleep(_SWEEP_SECONDS)
            batch, self._rubbish, self._spare = self._rubbish + self._spare, [], []
            await waiting.in_thread(list, map(files.remove_folder, batch))
        self._sweeper = None

    async def remove(self) -> None:
        self._rubbish, self._spare = [], []
        if self._sweeper:
            self._sweeper.cancel()
        await waiting.in_thread(files.remove_folder, self.path)


def _is_as_new(folder: str) -> bool:
    found = os.lstat(folder)
    return (found.st_mode, found.st_uid) == (stat.S_IFDIR | 0o700, os.geteuid()) and not os.listdir(folder)


_KEPT_LANES = 2  # one serves while the other forks its next worker
_IDLE_SECONDS = 1.0
_FORK_SECONDS = 5.0  # how long a call waits for a worker
_CHECK_SECONDS = 0.05
_LANE_EVENTS = {
    event.encode(): event for event in (SlotEvent.BORN, SlotEvent.FORKED, SlotEvent.EXITED, SlotEvent.TOOK_OUTPUT)
}


class ShellGone(NotStarted):
    """The resident shell has died. Another one can run the job."""


class ForkServer(NamedTuple):
    orders: int  # a descriptor
    dismiss: Callable[[], None]  # closes it
    on_lost: Callable[[], None]


class Pool:
    def __init__(self, folder: RunFolder, session: ProcessTree, foreman: ForkServer) -> None:
        self._folder = folder
        self._session = session
        self._foreman = foreman
        self._numbers = itertools.count(1)
        self._lanes: dict[int, WorkerSlot] = {}
        self._by_state: dict[SlotState, dict[int, WorkerSlot]] = {
            state: {} for state in SlotState
        }  # each in order of arrival
        self._ready = self._by_state[SlotState.READY]
        self._waiting: deque[Waiter] = deque()
        self._retirement: asyncio.TimerHandle | None = None
        self.runs: dict[str, Run] = {}  # by call id
        self.is_open = True

    def on_event(self, kind: bytes, number: int, value: int) -> None:
        if kind in _LANE_EVENTS and number in self._lanes and 0 <= value < 2**31:
            self._lanes[number].hear(_LANE_EVENTS[kind], value)

    def _on_move(self, lane: WorkerSlot, old: SlotState) -> None:
        del self._by_state[old][lane.number]
        if lane.state is SlotState.CLOSED:
            del self._lanes[lane.number]
            return
        self._by_state[lane.state][lane.number] = lane
        if lane.state is SlotState.SPENT:
            lane.close()
        elif lane.state is SlotState.READY:
            if self._waiting:
                self._waiting[0].ring()
            if len(self._ready) > _KEPT_LANES and not self._retirement:
                self._retire_idle_lanes()

    def _retire_idle_lanes(self) -> None:
        for lane in list(self._ready.values())[:-_KEPT_LANES]:
            if time.monotonic() - lane.since > _IDLE_SECONDS:
                lane.close()
        self._retirement = None
        if len(self._ready) > _KEPT_LANES:
            self._retirement = asyncio.get_running_loop().call_later(_IDLE_SECONDS / 4, self._retire_idle_lanes)

    def _in(self, *states: SlotState) -> list[WorkerSlot]:
        return [lane for state in states for lane in self._by_state[state].values()]

    async def run(self, command: Command, receiver: Receiver) -> Exit:
        """Raises NotStarted, or runs the command exactly once."""
        scratch, left_no_process = None, False
        try:
            try:
                scratch = self._folder.make_scratch(command.id)
                lane = await self._start(command)
            except OSError as error:
                raise NotStarted(str(error)) from error
            run = self.runs[command.id] = Run(lane, command, receiver, self._session, scratch)
            try:
                ended = await run.finish()
                left_no_process = not (run.leftovers or lane.output_is_held() or process_tree.exists(-lane.worker))
                return ended
            finally:
                del self.runs[command.id]
                for name in run.leftovers:
                    files.unlink(f"{self._folder.path}/{name}")
                await self._release(lane)
        finally:
            if scratch:
                self._folder.remove_scratch(scratch, may_serve_again=left_no_process)

    async def _start(self, command: Command) -> WorkerSlot:
        while True:
            if self._waiting or not self._ready:
                await self._wait_for_lane()
            lane = next(reversed(self._ready.values()))  # the newest, so that the others grow idle
            try:
                lane.start(command)
            except OSError as error:
                lane.close()  # and with it what was written of the request
                if not isinstance(error, BrokenPipeError):  # which means that it was killed while idle
                    raise
            else:
                return lane

    async def _wait_for_lane(self) -> None:
        """First come, first served."""
        bell = Waiter()
        self._waiting.append(bell)
        try:
            for pause in Deadline(_FORK_SECONDS).pauses(_CHECK_SECONDS, _CHECK_SECONDS):
                if not self.is_open:
                    raise ShellGone("the resident shell has ended")
                self._grow()
                await bell.wait(pause)
                if self._ready and self._waiting[0] is bell:
                    return
                if self._waiting[0] is bell:
                    self._close_dead_lanes()
            for lane in self._in(SlotState.ORDERED, SlotState.FORKING):
                signal_groups(self._session.own([lane.pid] if lane.pid else []), signal.SIGKILL)
                lane.close()
            raise NotStarted(f"bash forked no worker in {_FORK_SECONDS:g} s")
        finally:
            self._waiting.remove(bell)
            if self._waiting and self._ready:
                self._waiting[0].ring()

    def _grow(self) -> None:
        coming = sum(len(self._by_state[state]) for state in (SlotState.ORDERED, SlotState.FORKING, SlotState.READY))
        try:
            if coming < len(self._waiting) or len(self._lanes) < _KEPT_LANES:
                self._add_lane()
            elif self._by_state[SlotState.ORDERED]:
                os.write(self._foreman.orders, b"\n")  # no order, but it fails if the foreman has died
        except BrokenPipeError:
            self.close()
            self._foreman.on_lost()
        except OSError:
            if not self._lanes:  # otherwise one of them may come free in time
                raise

    def _add_lane(self) -> None:
        self._folder.restore()
        lane = WorkerSlot(self._folder.path, next(self._numbers), self._on_move)
        self._lanes[lane.number] = self._by_state[lane.state][lane.number] = lane
        try:
            os.write(self._foreman.orders, b"%d\n" % lane.number)
        except OSError:
            lane.close()
            raise

    def _close_dead_lanes(self) -> None:
        for lane in self._in(SlotState.FORKING):
            if not process_tree.exists(lane.pid):
                lane.close()

    async def _release(self, lane: WorkerSlot) -> None:
        if self.is_open and lane.fork_again():
            return
        if lane.output_is_held():
            with anyio.CancelScope(shield=True):
                await lane.hand_over_output()
        lane.close()

    def close(self) -> None:
        """Take no more commands, and let the foreman exit. Those that are running keep their lanes."""
        self.is_open = False
        self._foreman.dismiss()
        for lane in self._in(SlotState.ORDERED, SlotState.FORKING, SlotState.READY):
            lane.close()
        for bell in self._waiting:
            bell.ring()
