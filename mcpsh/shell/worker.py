"""The life of a lane. An event that its state has no row for is ignored: a script can write to our descriptors.

The host's side of one lane: its files, its state, and the orders that it takes.

One call on a lane, from its start until nothing more is to be heard of it.
"""

import enum
import os
import time
from collections.abc import Callable
from contextlib import ExitStack, suppress

import anyio

from mcpsh.shell import files, filters, pipes, process_tree, waiting
from mcpsh.shell.process_tree import GRACE_SECONDS, ProcessTree
from mcpsh.shell.request import Command, Ending, Exit, Receiver, encode_request
from mcpsh.shell.waiting import Deadline, Waiter


class SlotState(enum.StrEnum):
    ORDERED = enum.auto()  # the foreman has yet to fork it
    FORKING = enum.auto()
    READY = enum.auto()  # its worker waits for a call
    RUNNING = enum.auto()
    STOPPING = enum.auto()  # a helper is ending the worker from a subshell
    FINISHED = enum.auto()  # the worker has exited, but others may still write to its output
    STOPPED = enum.auto()  # the same after STOPPING, and those others must end too
    HANDING_OVER = enum.auto()
    DISCARDING = enum.auto()  # it reads the output of its last call's jobs, and needs the host no more
    SPENT = enum.auto()  # someone killed its idle worker
    CLOSED = enum.auto()


class SlotEvent(enum.StrEnum):
    # From bash, by the word that announces each
    BORN = "lane"
    FORKED = "worker"
    STOP_BEGAN = "stopping"
    EXITED = "exit"
    TOOK_OUTPUT = "discarding"
    # From the host
    START = enum.auto()
    FORK_AGAIN = enum.auto()
    HAND_OVER = enum.auto()
    CLOSE = enum.auto()


TRANSITIONS: dict[tuple[SlotState, SlotEvent], SlotState] = {
    (SlotState.ORDERED, SlotEvent.BORN): SlotState.FORKING,
    (SlotState.FORKING, SlotEvent.FORKED): SlotState.READY,
    (SlotState.READY, SlotEvent.START): SlotState.RUNNING,
    (SlotState.READY, SlotEvent.EXITED): SlotState.SPENT,
    (SlotState.RUNNING, SlotEvent.EXITED): SlotState.FINISHED,
    (SlotState.RUNNING, SlotEvent.STOP_BEGAN): SlotState.STOPPING,
    (SlotState.STOPPING, SlotEvent.EXITED): SlotState.STOPPED,
    (SlotState.FINISHED, SlotEvent.FORK_AGAIN): SlotState.FORKING,
    (SlotState.FINISHED, SlotEvent.HAND_OVER): SlotState.HANDING_OVER,
    (SlotState.STOPPED, SlotEvent.FORK_AGAIN): SlotState.FORKING,
    (SlotState.STOPPED, SlotEvent.HAND_OVER): SlotState.HANDING_OVER,
    (SlotState.HANDING_OVER, SlotEvent.TOOK_OUTPUT): SlotState.DISCARDING,
}
TRANSITIONS.update(((state, SlotEvent.CLOSE), SlotState.CLOSED) for state in SlotState if state is not SlotState.CLOSED)


_HAND_OVER_SECONDS = 1.0
_SMALL_REQUEST_BYTES = 65536
_FORK, _FORK_APART_FROM_JOBS, _DISCARD = b"f\n", b"j\n", b"d\n"


class WorkerSlot:
    """Holds four descriptors, so that 32 lanes fit macOS's limit of 256."""

    def __init__(self, folder: str, number: int, on_move: Callable[["WorkerSlot", SlotState], None]) -> None:
        """`on_move` hears of each change of state, and is given the old one."""
        self.number = number
        self.state = SlotState.ORDERED
        self.since = time.monotonic()
        self.pid = 0
        self.worker = 0
        self.status: int | None = None  # the worker's
        self.bell = Waiter()  # rings for each event from bash, and for the end of a finished worker's output
        self._on_move = on_move
        self._request_size = 0
        path = f"{folder}/lane-{number}"
        with ExitStack() as resources:
            self._request = os.open(f"{path}.request", os.O_WRONLY | os.O_CREAT | os.O_EXCL, 0o600)
            resources.callback(os.close, self._request)
            resources.callback(files.unlink, f"{path}.request")
            self.stdout = pipes.make_fifo_to_read(f"{path}.out", self._on_output_end, resources)
            self.stderr = pipes.make_fifo_to_read(f"{path}.err", self._on_output_end, resources)
            self._orders = pipes.make_fifo_to_write(f"{path}.orders", resources)
            self._resources = resources.pop_all()

    def _may(self, event: SlotEvent) -> bool:
        return (self.state, event) in TRANSITIONS

    def _move(self, event: SlotEvent) -> None:
        old, self.state, self.since = self.state, TRANSITIONS[self.state, event], time.monotonic()
        self._on_move(self, old)

    def hear(self, event: SlotEvent, value: int) -> None:
        if not self._may(event):
            return
        if event is SlotEvent.BORN:
            self.pid = value
        elif event is SlotEvent.FORKED:
            self.worker, self.status = value, None
        elif event is SlotEvent.EXITED:
            self.status = value
        self._move(event)
        self.bell.ring()

    def _on_output_end(self) -> None:
        if self.status is not None:
            self.bell.ring()

    def output_is_held(self) -> bool:
        """Whether anyone could still write to it, after reading what is there."""
        self.stdout.drain()
        self.stderr.drain()
        return self.stdout.is_reading or self.stderr.is_reading

    def start(self, command: Command) -> None:
        """Raises OSError only if the call has not started."""
        request, first_lines = encode_request(command, self.worker)
        self._request_size = len(request)
        if os.pwrite(self._request, request, 0) < len(request):
            raise OSError("no space left for the request")
        os.write(self._orders, b"%d\n" % first_lines)
        self._move(SlotEvent.START)

    def _erase_request(self) -> None:
        """So that no later call can read its arguments."""
        if self._request_size > _SMALL_REQUEST_BYTES:
            os.ftruncate(self._request, 1)  # to 0 would make ext4 flush the file
        else:
            os.pwrite(self._request, bytes(self._request_size), 0)

    def fork_again(self) -> bool:
        """Order the next worker. False if the lane is dead, or if anyone could still write to its FIFOs."""
        if not self._may(SlotEvent.FORK_AGAIN) or self.output_is_held():
            return False
        try:
            os.write(self._orders, _FORK_APART_FROM_JOBS if process_tree.exists(-self.worker) else _FORK)
            self._erase_request()
        except OSError:
            return False
        self._move(SlotEvent.FORK_AGAIN)
        return True

    async def hand_over_output(self) -> None:
        """Leave the lane behind as the reader for the background jobs of its last call."""
        if self._may(SlotEvent.HAND_OVER):
            with suppress(OSError):
                os.write(self._orders, _DISCARD)
                self._move(SlotEvent.HAND_OVER)
                await self.bell.wait_until(lambda: self.state is SlotState.DISCARDING, _HAND_OVER_SECONDS)

    def close(self) -> None:
        """The lane and its idle worker read the end of their orders, and exit."""
        if self._may(SlotEvent.CLOSE):
            self._resources.close()
            self._move(SlotEvent.CLOSE)


_KILLED = 137  # a call that was killed did not end by itself, so its jobs do not run on
_STRAGGLER_SECONDS = 0.1  # for whatever outlives the function by a moment, before we look at what it is
_STATUS_SECONDS = 0.25  # for the lane to report a worker that we have ended
_EXIT_TRAP_SECONDS = 3.0  # for a worker that a helper is stopping from a subshell


class Run:
    def __init__(
        self, lane: WorkerSlot, command: Command, receiver: Receiver, session: ProcessTree, scratch: str
    ) -> None:
        self.receiver = receiver
        self.leftovers: set[str] = set()  # the names of files that bash has made for this call, beside its scratch
        self._lane = lane
        self._id = command.id
        self._session = session
        self._scratch = scratch
        self._countdown = Deadline(command.timeout)
        self._ending = Ending.EXITED
        self._jobs: filters.Jobs | None = None

    def on_stopping(self) -> None:
        self._lane.hear(SlotEvent.STOP_BEGAN, 0)
        self._countdown.left = min(self._countdown.left, _EXIT_TRAP_SECONDS)

    def interrupt(self) -> None:
        if self._lane.status is None:
            self._ending = Ending.INTERRUPTED
        self._countdown.left = 0
        self._lane.bell.ring()

    async def finish(self) -> Exit:
        """However this ends, also by cancellation, the worker is gone afterwards."""
        lane = self._lane
        lane.stdout.start(self.receiver.stdout)
        lane.stderr.start(self.receiver.stderr)
        ended_by_itself = False
        try:
            await self._wait_for_exit()
            if lane.state is SlotState.FINISHED and lane.status != _KILLED:
                gave_up = await self._is_held_after_a_moment() and await filters.wait(
                    lane, self._find_filters, self._countdown
                )
                ended_by_itself = True
                return Exit(self._ending, lane.status, gave_up)
        finally:
            if not ended_by_itself:
                with anyio.CancelScope(shield=True):
                    await self._end_processes()
        await self._is_held_after_a_moment()
        return Exit(self._ending, lane.status)

    async def _wait_for_exit(self) -> None:
        lane = self._lane
        for pause in self._countdown.pauses():
            await lane.bell.wait(pause)
            if lane.status is not None or self._ending is Ending.INTERRUPTED:
                return
            if not process_tree.exists(lane.pid):
                self._ending = Ending.LOST
                return
        if lane.state is not SlotState.STOPPING:
            self._ending = Ending.TIMED_OUT

    async def _end_processes(self) -> None:
        lane = self._lane
        # TERM could end the stopping subshell first, and let its parent run on.
        grace = 0 if lane.state in (SlotState.STOPPING, SlotState.STOPPED) else GRACE_SECONDS
        await self._session.end_call(self._id, lane.worker, grace)
        if self._ending is not Ending.LOST:
            await lane.bell.wait_until(lambda: lane.status is not None, _STATUS_SECONDS)

    async def _is_held_after_a_moment(self) -> bool:
        lane = self._lane
        if lane.output_is_held():
            await lane.bell.wait_until(lambda: not lane.output_is_held(), _STRAGGLER_SECONDS)
        return lane.output_is_held()

    async def _find_filters(self) -> list[filters.Filter] | None:
        scan = await self._session.scan()
        if not scan:
            return None
        groups = scan.groups_of_call(self._id, {self._lane.worker})
        members = [process for group in groups for process in scan.members[group]]
        shell = next((process.name for process in scan.members.get(self._lane.pid, ())), b"bash")
        try:
            if not self._jobs:
                report = files.take_text(f"{self._scratch}.jobs")
                self._jobs = filters.Jobs.parse(report, self._session.only_jobs_ignore_keyboard)
            return await waiting.in_thread(filters.find, members, shell, self._jobs)
        except OSError:
            return None
