"""A worker slot, and one run of a function in it.

A slot is a small bash process that keeps one worker forked ahead of time and reports that worker's exit status.
The host talks to it through a request file and three FIFOs.
"""

import asyncio
import enum
import os
import time
from collections.abc import Callable
from contextlib import ExitStack, suppress

from mcpsh.base.waiting import Deadline, Waiter, in_thread, uninterrupted
from mcpsh.shell import files, pipes, process_tree
from mcpsh.shell.process_tree import GRACE_SECONDS, ProcessTree
from mcpsh.shell.request import Ending, HelperMessage, OutputEnd, RunListener, RunRequest, encode_request

_HAND_OVER_SECONDS = 1.0
_SMALL_REQUEST_BYTES = 65536
_FORK, _FORK_AFTER_BACKGROUND, _DISCARD = b"f\n", b"b\n", b"d\n"  # the orders that runtime.bash takes
_KILLED = 137  # a call that was killed did not end by itself, so its background processes do not run on
_STRAGGLER_SECONDS = 0.1  # for whatever outlives the function by a moment, before we look at what it is
_STATUS_SECONDS = 0.25  # for the slot to report a worker that we have ended
_EXIT_TRAP_SECONDS = 3.0  # for a worker that a helper is stopping from a subshell


class SlotState(enum.StrEnum):
    ORDERED = enum.auto()  # the fork server has yet to fork it
    FORKING = enum.auto()
    READY = enum.auto()  # its worker waits for a call
    RUNNING = enum.auto()
    STOPPING = enum.auto()  # a helper is ending the worker from a subshell
    FINISHED = enum.auto()  # the worker has exited, but other processes may still write to its output
    STOPPED = enum.auto()  # the same after STOPPING, and those other processes must end too
    HANDING_OVER = enum.auto()
    DISCARDING = enum.auto()  # it reads the output of its last call's background processes, and is not used again
    SPENT = enum.auto()  # someone killed its idle worker
    CLOSED = enum.auto()


class SlotEvent(enum.StrEnum):
    # These come from bash, which announces each by its value.
    BORN = "slot"
    FORKED = "worker"
    STOP_BEGAN = "stopping"
    EXITED = "exit"
    TOOK_OUTPUT = "discarding"
    # These come from the host.
    START = enum.auto()
    FORK_AGAIN = enum.auto()
    HAND_OVER = enum.auto()
    CLOSE = enum.auto()


# An event that has no row for the slot's state is ignored, because a script can write to our descriptors.
TRANSITIONS: dict[tuple[SlotState, SlotEvent], SlotState] = {
    (SlotState.ORDERED, SlotEvent.BORN): SlotState.FORKING,
    (SlotState.FORKING, SlotEvent.FORKED): SlotState.READY,
    (SlotState.FORKING, SlotEvent.EXITED): SlotState.SPENT,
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
    **{(state, SlotEvent.CLOSE): SlotState.CLOSED for state in SlotState if state is not SlotState.CLOSED},
}


class WorkerSlot:
    """The host's side of one slot. It holds four descriptors, so that 32 slots fit macOS's limit of 256."""

    def __init__(self, folder: str, number: int, on_move: Callable[["WorkerSlot", SlotState], None]) -> None:
        """Make the slot's files. `on_move` is called with the old state after each change of state."""
        self.number = number
        self.state = SlotState.ORDERED
        self.ready_since = 0.0
        self.pid = 0
        self.worker = 0  # the worker's pid, which is also its process group
        self.status: int | None = None  # the worker's exit status
        self.waiter = Waiter()  # woken by each event from bash, and by the end of a finished worker's output
        self._on_move = on_move
        self._request_size = 0
        path = f"{folder}/slot-{number}"
        with ExitStack() as resources:
            self._request = os.open(f"{path}.request", os.O_WRONLY | os.O_CREAT | os.O_EXCL, 0o600)
            resources.callback(os.close, self._request)
            resources.callback(files.unlink, f"{path}.request")
            self.stdout = pipes.make_fifo_to_read(f"{path}.out", self._on_output_end, resources)
            self.stderr = pipes.make_fifo_to_read(f"{path}.err", self._on_output_end, resources)
            self._orders = files.make_fifo_to_write(f"{path}.orders", resources)
            self._resources = resources.pop_all()

    def on_event(self, event: SlotEvent, value: int) -> None:
        if not self._may(event):
            return
        if event is SlotEvent.EXITED:
            self.status = value
        elif event is SlotEvent.FORKED:
            self.worker, self.status, self.ready_since = value, None, time.monotonic()
        elif event is SlotEvent.BORN:
            self.pid = value
        self._move(event)
        self.waiter.wake()

    def start(self, request: RunRequest, scratch: str) -> None:
        """Give the waiting worker its request. Raises OSError only if the function has not started."""
        content, first_lines = encode_request(request, scratch)
        self._request_size = len(content)
        if os.pwrite(self._request, content, 0) < len(content):
            raise OSError("no space left for the request")
        os.write(self._orders, b"%d\n" % first_lines)
        self._move(SlotEvent.START)

    def output_is_held(self) -> bool:
        """Read the output that is there, and return whether any process could still write more."""
        for reader in (self.stdout, self.stderr):
            if reader.is_reading:
                reader.drain()
        return self.stdout.is_reading or self.stderr.is_reading

    def fork_again(self, has_background: bool) -> bool:
        """Order the next worker. Return False if the slot is dead."""
        if not self._may(SlotEvent.FORK_AGAIN):
            return False
        try:
            os.write(self._orders, _FORK_AFTER_BACKGROUND if has_background else _FORK)
            self._erase_request()
        except OSError:
            return False
        self._move(SlotEvent.FORK_AGAIN)
        return True

    async def hand_over_output(self) -> None:
        """Leave the slot behind to read the output of its last call's background processes, and close it."""
        try:
            if self._may(SlotEvent.HAND_OVER):
                with suppress(OSError):
                    os.write(self._orders, _DISCARD)
                    self._move(SlotEvent.HAND_OVER)
                    await self.waiter.wait_until(lambda: self.state is SlotState.DISCARDING, _HAND_OVER_SECONDS)
        finally:
            self.close()

    def close(self) -> None:
        """Delete the slot's files. Its process and its idle worker then read the end of their orders, and exit."""
        if self._may(SlotEvent.CLOSE):
            self._resources.close()
            self._move(SlotEvent.CLOSE)

    def _may(self, event: SlotEvent) -> bool:
        return (self.state, event) in TRANSITIONS

    def _move(self, event: SlotEvent) -> None:
        old, self.state = self.state, TRANSITIONS[self.state, event]
        self._on_move(self, old)

    def _on_output_end(self) -> None:
        if self.status is not None:
            self.waiter.wake()

    def _erase_request(self) -> None:
        """Overwrite the request file, so that no later call can read the arguments."""
        if self._request_size > _SMALL_REQUEST_BYTES:
            os.ftruncate(self._request, 1)  # to 0 would make ext4 flush the file
        else:
            os.pwrite(self._request, bytes(self._request_size), 0)


class Run:
    """One run of a function in a slot, from its start until its output has ended."""

    def __init__(
        self,
        slot: WorkerSlot,
        request: RunRequest,
        listener: RunListener,
        on_message: Callable[[HelperMessage], None],
        tree: ProcessTree,
        scratch: str,
    ) -> None:
        self.slot = slot
        self.scratch = scratch  # the path of the call's $MCP_CALL_TMPDIR
        self._on_message = on_message
        self.leftovers: set[str] = set()  # the names of files that bash has made for this run, beside `scratch`
        self._id = request.id
        self._listener = listener
        self._tree = tree
        self._deadline = Deadline(request.timeout)
        self._ending = Ending.EXITED

    def on_message(self, message: HelperMessage) -> None:
        """Pass on a helper's message, after the output that came before it."""
        if message.helper != "mcp_secret":  # the tool has gone on, and may have printed the value already
            self.slot.output_is_held()
        self._on_message(message)

    def on_stopping(self) -> None:
        """Note that a helper such as `mcp_fail` is ending the worker from a subshell."""
        self.slot.on_event(SlotEvent.STOP_BEGAN, 0)
        self._deadline.left = min(self._deadline.left, _EXIT_TRAP_SECONDS)

    def interrupt(self) -> None:
        if self.slot.status is None:
            self._ending = Ending.INTERRUPTED
        self._deadline.left = 0
        self.slot.waiter.wake()

    async def finish(self, quick_seconds: float) -> None:
        """Wait for the function and its output. However this ends, also by cancellation, the worker is gone."""
        slot, output = self.slot, OutputEnd.WHOLE
        slot.stdout.start(self._listener.on_stdout, watch=False)
        slot.stderr.start(self._listener.on_stderr, watch=False)
        try:
            # A quick call's output waits in the FIFOs until its exit. Watching them would cost a fifth of our time.
            await slot.waiter.wait(min(quick_seconds, self._deadline.left))
            if slot.status is None or slot.output_is_held():
                slot.stdout.watch()
                slot.stderr.watch()
                self._deadline.left -= quick_seconds
                await self._wait_for_exit()
            ended_by_itself = slot.state is SlotState.FINISHED and slot.status != _KILLED
            if ended_by_itself and slot.output_is_held() and await self._is_still_held():
                if await self._wait_for_filters():
                    output = OutputEnd.GIVEN_UP
                elif slot.output_is_held():
                    output = OutputEnd.STILL_OPEN
        except (asyncio.CancelledError, Exception):
            slot.stdout.watch()
            slot.stderr.watch()
            await uninterrupted(self._end_processes())
            raise
        if not ended_by_itself:
            await uninterrupted(self._end_processes())
            await self._is_still_held()
        self._listener.on_exit(self._ending, slot.status, output)

    def _has_ended(self) -> bool:
        return self.slot.status is not None or self._ending is Ending.INTERRUPTED

    async def _wait_for_exit(self) -> None:
        slot = self.slot
        for pause in self._deadline.pauses():
            if not self._has_ended():
                await slot.waiter.wait(pause)
            if self._has_ended():
                return
            if not process_tree.exists(slot.pid):
                self._ending = Ending.LOST
                return
        if slot.state is not SlotState.STOPPING:
            self._ending = Ending.TIMED_OUT

    async def _end_processes(self) -> None:
        slot = self.slot
        # TERM could end the stopping subshell first, and let its parent run on.
        grace = 0 if slot.state in (SlotState.STOPPING, SlotState.STOPPED) else GRACE_SECONDS
        await self._tree.end_call(self._id, slot.worker, grace)
        if self._ending is not Ending.LOST:
            await slot.waiter.wait_until(lambda: slot.status is not None, _STATUS_SECONDS)

    async def _is_still_held(self) -> bool:
        """Give the output a moment to end, and return whether a process still holds it."""
        slot = self.slot
        await slot.waiter.wait_until(lambda: not slot.output_is_held(), _STRAGGLER_SECONDS)
        return slot.output_is_held()

    async def _wait_for_filters(self) -> bool:
        """Wait for process substitutions such as `>(tee log)`. Return whether some output had to be given up."""
        from mcpsh.shell.filters import FilterWatch  # few calls get here

        slot = self.slot
        watch = FilterWatch(
            f"{os.path.dirname(self.scratch)}/call-{self._id}.jobs",
            self._tree,
            self._deadline,
            slot.stdout,
            slot.stderr,
        )
        for pause in self._deadline.pauses(0.01, 0.1):
            watch.begin_scan()
            scan = await self._tree.scan()
            found = await in_thread(watch.find_filters, scan, self._id, slot.worker, slot.pid) if scan else None
            if not slot.output_is_held():
                return False
            if (gave_up := watch.verdict(found)) is not None:
                return gave_up
            await slot.waiter.wait(pause)
            if not slot.output_is_held():
                return False
        return True
