"""Tells the filters that still hold a finished function's output from its background processes.

A filter is a process substitution, as in `exec > >(tee log)`, and the call waits for it. A background process was
started with `&`, and the call does not. Both are orphans by then. A filter reads a pipe, is not in the worker's
last `jobs` list, and does not ignore the keyboard's signals as background processes do. A background process may
keep a filter's input open for ever, so a filter is waited for only while it has something to do.
"""

import enum
import math
import os
import re
import select
import shutil
import stat
from collections import defaultdict
from functools import cached_property
from typing import NamedTuple

from mcpsh.base.waiting import Deadline
from mcpsh.shell import files, process_tree
from mcpsh.shell.pipes import PipeReader
from mcpsh.shell.process_tree import Process, ProcessTree, Scan

_DOUBT_SECONDS = 1.0  # for a busy process that may be a background one, and for a system that will not say
_SILENT_PROGRAM_SECONDS = 5.0  # a program that sleeps on may be a daemon that was started through a pipe
# While a background process feeds the filters, more than this is its output and not the function's:
_FED_SECONDS = 10.0
_FED_BYTES = 2**20
_FULL_PIPE_BYTES = 4096  # after so much, a sleeping filter may only have been waiting for us to read


class Stdin(enum.Enum):
    """What a process's stdin is."""

    NO_PIPE = enum.auto()  # or the process has nowhere to pass its input on to
    IDLE = enum.auto()  # an empty pipe that has a writer
    FLOWING = enum.auto()  # a pipe that has a writer, and unread bytes
    ENDED = enum.auto()  # a pipe that has no writer
    UNKNOWN = enum.auto()  # it may be any pipe


class Filter(NamedTuple):
    is_busy: bool
    is_fed: bool  # someone may still write to it
    patience: float  # for how long it may sleep in silence
    may_hold_output: bool  # even while it sleeps
    is_doubtful: bool = False  # it may be a background process after all


class FilterWatch:
    """Decides, scan by scan, whether one run's filters are still worth waiting for."""

    def __init__(self, report_file: str, tree: ProcessTree, deadline: Deadline, *outputs: PipeReader) -> None:
        """`report_file` has what `trap -p INT; jobs -l` printed at the worker's end, if it got that far."""
        self._report_file = report_file
        self._tree = tree
        self._deadline = deadline
        self._outputs = outputs
        self._bytes_at_start = self._bytes_before_scan = self._bytes_when_active = self._bytes_read()
        self._began = self._last_active = deadline.left
        self._was_calm = False

    def begin_scan(self) -> None:
        self._bytes_before_scan = self._bytes_read()

    def find_filters(self, scan: Scan, call_id: str, worker: int, slot: int) -> list[Filter] | None:
        """Return the filters among a call's processes, or None if the system will not say. This blocks."""
        members = [process for group in scan.groups_of_call(call_id, {worker}) for process in scan.members[group]]
        shell = next((process.name for process in scan.members.get(slot, ())), b"bash")
        try:
            return _find(members, shell, *self._background)
        except OSError:
            return None

    def verdict(self, found: list[Filter] | None) -> bool | None:
        """Return None to go on waiting, and otherwise whether output that a filter may hold is being given up."""
        left, received = self._deadline.left, self._bytes_read()
        waited = self._began - left
        if found is None:
            return True if waited > _DOUBT_SECONDS else None
        found = [each for each in found if not (each.is_doubtful and waited > _DOUBT_SECONDS)]
        certain = [each for each in found if not each.is_doubtful]
        if not certain and left <= 0:
            return False
        is_busy = any(each.is_busy for each in found) or received - self._bytes_before_scan >= _FULL_PIPE_BYTES
        is_calm = not (found and is_busy)
        if not is_calm or received != self._bytes_when_active:
            self._last_active, self._bytes_when_active = left, received
        # It takes two calm scans, since a scan is no snapshot: output can slip from one process to the next.
        if is_calm and self._was_calm and all(each.patience <= self._last_active - left for each in found):
            return any(each.may_hold_output for each in found)
        self._was_calm = is_calm
        is_fed = certain and all(each.is_fed for each in certain)
        return True if is_fed and (waited > _FED_SECONDS or received - self._bytes_at_start > _FED_BYTES) else None

    def _bytes_read(self) -> int:
        return sum(output.bytes_read for output in self._outputs)

    @cached_property
    def _background(self) -> tuple[set[int] | None, bool]:
        """The pids that the worker listed, if it did, and whether only background processes ignore the keyboard."""
        report, only_they_do = files.take_text(self._report_file), self._tree.only_background_ignores_keyboard
        if report is None:
            return None, only_they_do
        listed = {int(pid) for pid in re.findall(r"^(?:\[\d+\][+-]?)? +(\d+) ", report, re.MULTILINE)}
        return listed, only_they_do and not report.startswith("trap -- '' ")


def _find(members: list[Process], shell: bytes, listed: set[int] | None, trusts_keyboard: bool) -> list[Filter]:
    """Return the filters among `members`. `shell` is the name that bash's subshells have."""
    children = defaultdict(list)
    pids = {process.pid for process in members}
    for process in members:
        children[process.parent if process.parent in pids else 0].append(process)
    # A fork of anything but bash is a program that put itself in the background, as xclip does.
    roots = [p for p in children[0] if p.pid not in (listed or ()) and (p.name == shell or not p.is_fork)]
    stdins = _stdins([root.pid for root in roots])
    has_company = sum(stdin is not Stdin.NO_PIPE for stdin in stdins.values()) < len(children[0])
    found = []
    for root in roots:
        tree = [root]
        for process in tree:
            tree += children[process.pid]
        stdin, is_shell = stdins[root.pid], root.name == shell
        is_busy = any(process.is_runnable or process.name == b"sleep" for process in tree)
        if root.ignores_keyboard and trusts_keyboard:
            # This is a background process that the list lacks, or a filter that shields itself from Ctrl-C.
            is_doubtful = stdin is not Stdin.NO_PIPE and listed is not None and any(p.is_runnable for p in tree)
        elif stdin is Stdin.NO_PIPE:
            is_doubtful = is_shell and root.is_runnable and not root.has_worked  # it may not have its pipe yet
        else:
            is_tee = all(p.name == b"tee" or (p.name == shell and children[p.pid]) for p in tree)
            found.append(_judge(stdin, is_busy, is_shell, is_tee, has_company))
            continue
        if is_doubtful:
            found.append(Filter(is_busy=True, is_fed=False, patience=0, may_hold_output=False, is_doubtful=True))
    return found


def _judge(stdin: Stdin, is_busy: bool, is_shell: bool, is_tee: bool, has_company: bool) -> Filter:
    if stdin is Stdin.IDLE or (stdin is Stdin.UNKNOWN and is_tee):
        return Filter(is_busy, is_fed=True, patience=0, may_hold_output=not is_tee)  # POSIX forbids tee to buffer
    if stdin is Stdin.UNKNOWN and has_company:
        return Filter(is_busy, is_fed=True, patience=_DOUBT_SECONDS, may_hold_output=True)
    patience = math.inf if is_shell else _SILENT_PROGRAM_SECONDS
    return Filter(is_busy, is_fed=stdin is Stdin.FLOWING, patience=patience, may_hold_output=True)


def _stdins(pids: list[int]) -> dict[int, Stdin]:
    if process_tree.HAS_PROC or not pids:
        return {pid: _stdin_from_proc(pid) for pid in pids}
    lsof = shutil.which("lsof", path="/usr/sbin:/usr/bin")
    lines = process_tree.output_of(lsof, "-nPw", "-Fpft", "-a", "-d0", "-p", ",".join(map(str, pids))) if lsof else []
    found, pid = dict.fromkeys(pids, Stdin.UNKNOWN), 0
    for line in lines:
        if line.startswith(b"p"):
            pid = int(line[1:])
        elif line.startswith(b"t") and line[1:] not in (b"PIPE", b"FIFO"):
            found[pid] = Stdin.NO_PIPE
    return found


def _stdin_from_proc(pid: int) -> Stdin:
    try:
        stdin = _poll_pipe(f"/proc/{pid}/fd/0", os.O_RDONLY)
        if stdin is None:
            return Stdin.NO_PIPE
        stdout = _poll_pipe(f"/proc/{pid}/fd/1", os.O_WRONLY)
        if (stdout or 0) & select.POLLERR or (stdout is None and not _is_pipe(f"/proc/{pid}/fd/2")):
            return Stdin.NO_PIPE
    except OSError:  # it is another user's, as under sudo
        return Stdin.UNKNOWN
    return Stdin.ENDED if stdin & select.POLLHUP else Stdin.FLOWING if stdin & select.POLLIN else Stdin.IDLE


def _is_pipe(path: str) -> bool:
    try:
        return stat.S_ISFIFO(os.stat(path).st_mode)
    except FileNotFoundError:
        return False


def _poll_pipe(path: str, mode: int) -> int | None:
    """Return a pipe's poll events without taking anything out of it, or None if it is no pipe."""
    if not _is_pipe(path):
        return None
    descriptor = os.open(path, mode | os.O_NONBLOCK)
    try:
        poll = select.poll()
        poll.register(descriptor, select.POLLIN)
        return sum(events for _, events in poll.poll(0))
    finally:
        os.close(descriptor)
