"""The worker slots of one resident shell, and the temporary folders of their calls."""

import asyncio
import itertools
import os
import signal
import stat
import time
from collections import deque
from collections.abc import Callable, Container
from contextlib import suppress

from mcpsh.base.errors import NotStarted, ShuttingDown
from mcpsh.base.waiting import Deadline, Waiter, in_thread
from mcpsh.shell import files, process_tree
from mcpsh.shell.launch import Spawned
from mcpsh.shell.process_tree import ProcessTree
from mcpsh.shell.request import HelperMessage, RunListener, RunRequest
from mcpsh.shell.worker import Run, SlotEvent, SlotState, WorkerSlot

_KEPT_SLOTS = 2  # one serves while the other forks its next worker
_IDLE_SECONDS = 1.0  # after which any other slot is closed
_FORK_SECONDS = 5.0  # how long a call waits for a worker
_CHECK_SECONDS = 0.05
_SWEEP_SECONDS = 0.1
_QUICK_SECONDS, _MAX_QUICK_SECONDS = 0.002, 0.02  # what a quick call takes, for each that is running and at most
_SLOT_EVENTS = {
    each.encode(): each for each in (SlotEvent.BORN, SlotEvent.FORKED, SlotEvent.EXITED, SlotEvent.TOOK_OUTPUT)
}


class ShellGone(NotStarted):
    """The resident shell has died before the function started, so another shell may run it."""


class Pool:
    """Gives each run a worker slot. Slots are forked on demand, reused, and closed when they are idle."""

    def __init__(self, spawned: Spawned, tree: ProcessTree) -> None:
        self.folder = RunFolder(spawned.folder)
        self.runs: dict[str, Run] = {}  # by call id
        self.is_open = True
        self.only_for: Container[str] | None = None  # the ids that it still runs, once the server is stopping
        self._spawned = spawned
        self._tree = tree
        self._loop = asyncio.get_running_loop()
        self._numbers = itertools.count(1)
        self._slots: dict[int, WorkerSlot] = {}
        self._by_state: dict[SlotState, dict[int, WorkerSlot]] = {state: {} for state in SlotState}  # oldest first
        self._ready = self._by_state[SlotState.READY]
        self._waiting: deque[Waiter] = deque()
        self._idle_timer: asyncio.TimerHandle | None = None
        self._groups_left: list[int] = []  # of the calls that left processes running
        self._hand_overs: set[asyncio.Task[None]] = set()

    async def run(
        self, request: RunRequest, listener: RunListener, on_message: Callable[[HelperMessage], None]
    ) -> None:
        """Run the function exactly once, or raise NotStarted."""
        run = None
        while not run:
            try:
                if self._waiting or not self._ready:
                    await self._wait_for_slot()
                if self.only_for is not None and request.id not in self.only_for:
                    raise ShuttingDown
                run = self._start(request, listener, on_message)
            except OSError as error:
                raise NotStarted(str(error)) from error
        self.runs[request.id] = run
        try:
            await run.finish(min(_QUICK_SECONDS * len(self.runs), _MAX_QUICK_SECONDS))
        finally:
            del self.runs[request.id]
            run.slot.stdout.discard()
            run.slot.stderr.discard()
            self._loop.call_soon(self._clean_up, run)  # the reply goes first

    def has_background(self) -> bool:
        """Return whether a process that a finished call started is still running."""
        self._groups_left = [group for group in self._groups_left if process_tree.exists(-group)]
        return bool(self._groups_left)

    def on_event(self, kind: bytes, number: int, value: int) -> None:
        """Pass an event from bash to the slot that it names."""
        if kind in _SLOT_EVENTS and number in self._slots and 0 <= value < 2**31:
            self._slots[number].on_event(_SLOT_EVENTS[kind], value)

    def prepare(self) -> None:
        """Order the first slot, so that the first call need not wait for it."""
        with suppress(OSError):  # that call will try again, and say what is wrong
            self._add_slot()

    def close(self) -> None:
        """Take no more runs, and let the fork server exit. Runs that have started keep their slots."""
        self.is_open = False
        self._spawned.fork_server_line.close()
        for slot in self._in(SlotState.ORDERED, SlotState.FORKING, SlotState.READY):
            slot.close()
        for waiter in self._waiting:
            waiter.wake()

    async def remove(self) -> None:
        """Release all that is left, once the shell's processes have ended."""
        for task in self._hand_overs:
            task.cancel()
        for slot in self._in(SlotState.HANDING_OVER, SlotState.DISCARDING):
            slot.close()
        await self.folder.remove()

    def _start(
        self, request: RunRequest, listener: RunListener, on_message: Callable[[HelperMessage], None]
    ) -> Run | None:
        """Start the function in a ready slot. Return None if that slot was killed while it was idle."""
        scratch = self.folder.make_scratch()
        if self._spawned.launch.confinement:
            request = request._replace(exports={"TMPDIR": scratch, **request.exports})
        slot = next(reversed(self._ready.values()))  # the newest, so that the others grow idle
        try:
            slot.start(request, scratch.rpartition("/")[2])
        except OSError as error:
            slot.close()  # and with it what was written of the request
            self.folder.remove_scratch(scratch, is_reusable=True)
            if isinstance(error, BrokenPipeError):
                return None
            raise
        return Run(slot, request, listener, on_message, self._tree, scratch)

    def _clean_up(self, run: Run) -> None:
        """Order the slot's next worker, and remove the run's files."""
        slot = run.slot
        is_held, has_background = slot.output_is_held(), process_tree.exists(-slot.worker)
        if has_background:
            self._groups_left = [*self._groups_left[-100:], slot.worker]
        if is_held:
            self._hand_overs.add(task := self._loop.create_task(slot.hand_over_output()))
            task.add_done_callback(self._hand_overs.discard)
        elif not (self.is_open and slot.fork_again(has_background)):
            slot.close()
        for name in run.leftovers:
            files.unlink(f"{self.folder.path}/{name}")
        self.folder.remove_scratch(run.scratch, is_reusable=not (run.leftovers or is_held or has_background))

    def _on_move(self, slot: WorkerSlot, old: SlotState) -> None:
        del self._by_state[old][slot.number]
        if slot.state is SlotState.CLOSED:
            del self._slots[slot.number]
            return
        self._by_state[slot.state][slot.number] = slot
        if slot.state is SlotState.READY:
            if self._waiting:
                self._waiting[0].wake()
            if len(self._ready) > _KEPT_SLOTS and not self._idle_timer:
                self._close_idle_slots()
        elif slot.state is SlotState.SPENT:
            slot.close()

    def _close_idle_slots(self) -> None:
        for slot in list(self._ready.values())[:-_KEPT_SLOTS]:
            if time.monotonic() - slot.ready_since > _IDLE_SECONDS:
                slot.close()
        has_spare = len(self._ready) > _KEPT_SLOTS
        self._idle_timer = self._loop.call_later(_IDLE_SECONDS / 4, self._close_idle_slots) if has_spare else None

    def _in(self, *states: SlotState) -> list[WorkerSlot]:
        return [slot for state in states for slot in self._by_state[state].values()]

    async def _wait_for_slot(self) -> None:
        """Wait until a slot is ready, in the order of arrival."""
        waiter = Waiter()
        self._waiting.append(waiter)
        try:
            for pause in Deadline(_FORK_SECONDS).pauses(_CHECK_SECONDS, _CHECK_SECONDS):
                if not self.is_open:
                    raise ShellGone("the resident shell has ended")
                self._grow()
                await waiter.wait(pause)
                if self._waiting[0] is waiter:
                    if self._ready:
                        return
                    self._close_dead_slots()
            for slot in self._in(SlotState.ORDERED, SlotState.FORKING):
                process_tree.signal_groups(self._tree.own([slot.pid] if slot.pid else []), signal.SIGKILL)
                slot.close()
            raise NotStarted(f"bash forked no worker in {_FORK_SECONDS:g} s")
        finally:
            self._waiting.remove(waiter)
            if self._waiting and self._ready:
                self._waiting[0].wake()

    def _grow(self) -> None:
        """Order another slot if those on their way are too few for the runs that wait."""
        coming = sum(len(self._by_state[state]) for state in (SlotState.ORDERED, SlotState.FORKING, SlotState.READY))
        try:
            if coming < len(self._waiting) or len(self._slots) < _KEPT_SLOTS:
                self._add_slot()
            elif self._by_state[SlotState.ORDERED]:
                os.write(self._spawned.fork_orders, b"\n")  # this is no order, but fails if the fork server has died
        except BrokenPipeError:
            self.close()
            self._spawned.lifeline.close()
        except OSError:
            if not self._slots:  # otherwise one of them may come free in time
                raise

    def _add_slot(self) -> None:
        self.folder.restore()
        slot = WorkerSlot(self.folder.path, next(self._numbers), self._on_move)
        self._slots[slot.number] = self._by_state[slot.state][slot.number] = slot
        try:
            os.write(self._spawned.fork_orders, b"%d\n" % slot.number)
        except OSError:
            slot.close()
            raise

    def _close_dead_slots(self) -> None:
        for slot in self._in(SlotState.FORKING):
            if not process_tree.exists(slot.pid):
                slot.close()


class RunFolder:
    """A shell's private folder, which holds its FIFOs, its helpers' messages and each call's $MCP_CALL_TMPDIR."""

    def __init__(self, path: str) -> None:
        self.path = path
        self._was_restored = False
        self._as_made = stat.S_IFDIR | 0o700, os.geteuid()
        self._pending_deletes: list[str] = []
        self._reusable: list[str] = []  # these await deletion too, but a call may take one first
        self._sweeper: asyncio.Task[None] | None = None

    @property
    def is_original(self) -> bool:
        """Whether it is still the folder that was made at the start, and not a later one of that name."""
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

    def make_scratch(self) -> str:
        """Return an empty folder for a call. In a burst it is a used one, as making and deleting wait for the disk."""
        if self._reusable:
            return self._reusable.pop()
        self.restore()
        os.mkdir(scratch := self._new_name(), 0o700)
        return scratch

    def remove_scratch(self, scratch: str, is_reusable: bool) -> None:
        """Rename a call's folder now, and have a thread delete it soon."""
        renamed = self._new_name()
        try:
            os.rename(scratch, renamed)
            scratch, found = renamed, os.lstat(renamed)
            is_reusable = is_reusable and (found.st_mode, found.st_uid) == self._as_made and not os.listdir(renamed)
        except OSError:
            is_reusable = False
            self._pending_deletes += self._reusable  # a cleaner may have taken those too
            self._reusable = []
        (self._reusable if is_reusable else self._pending_deletes).append(scratch)
        self._sweeper = self._sweeper or asyncio.create_task(self._sweep())

    async def remove(self) -> None:
        self._pending_deletes, self._reusable = [], []
        if self._sweeper:
            self._sweeper.cancel()
        await in_thread(files.remove_folder, self.path)

    def _new_name(self) -> str:
        """Return a name that no earlier call can have taken, or can be watching."""
        return f"{self.path}/tmp-{os.urandom(6).hex()}"

    async def _sweep(self) -> None:
        while self._pending_deletes or self._reusable:
            await asyncio.sleep(_SWEEP_SECONDS)
            batch, self._pending_deletes, self._reusable = self._pending_deletes + self._reusable, [], []
            await in_thread(list, map(files.remove_folder, batch))
        self._sweeper = None
