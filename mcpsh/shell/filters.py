"""Waits for the filters that still hold a finished function's output, as in `exec > >(tee log)`, but for no job.

Both are orphans by then. A filter reads a pipe, is not in the worker's last list of jobs, and does not ignore the
keyboard's signals as bash makes jobs do. A job may keep a filter's input open for ever, so a filter is waited for
only while it has something to do.
"""

import math
import re
from collections import defaultdict
from collections.abc import Awaitable, Callable
from typing import TYPE_CHECKING, NamedTuple

from mcpsh.shell import process_tree
from mcpsh.shell.process_tree import Feed, Process
from mcpsh.shell.waiting import Deadline

if TYPE_CHECKING:
    from mcpsh.shell.worker import WorkerSlot

_DOUBT_SECONDS = 1.0  # for a busy process that may be a job, and for a system that will not say
_SILENT_PROGRAM_SECONDS = 5.0  # a program that sleeps on may be a daemon that was started through a pipe
# While a job feeds the filters, more than this is the job's output and not the function's:
_FED_SECONDS = 10.0
_FED_BYTES = 2**20
_FULL_PIPE_BYTES = 4096  # after so much, a sleeping filter may only have been waiting for us to read


class Jobs(NamedTuple):
    """What tells a call's jobs from its filters."""

    listed: set[int] | None  # None if the worker left no list
    ignore_keyboard: bool  # whether only jobs do

    @classmethod
    def parse(cls, report: str | None, only_jobs_ignore_keyboard: bool) -> "Jobs":
        """`report` is what `trap -p INT; jobs -l` printed."""
        if report is None:
            return cls(None, only_jobs_ignore_keyboard)
        listed = {int(pid) for pid in re.findall(r"^(?:\[\d+\][+-]?)? +(\d+) ", report, re.MULTILINE)}
        return cls(listed, only_jobs_ignore_keyboard and not report.startswith("trap -- '' "))


class Filter(NamedTuple):
    is_busy: bool
    is_fed: bool  # someone may still write to it
    patience: float  # for how long it may sleep in silence
    may_hold_output: bool  # even while it sleeps
    is_doubtful: bool = False


def find(members: list[Process], shell: bytes, jobs: Jobs) -> list[Filter]:
    """Among the processes of one call. `shell` is the name that bash's subshells have. This blocks."""
    children = defaultdict(list)
    pids = {process.pid for process in members}
    for process in members:
        children[process.parent if process.parent in pids else 0].append(process)
    # A fork of anything but bash is a program that put itself in the background, as xclip does.
    roots = [p for p in children[0] if p.pid not in (jobs.listed or ()) and (p.name == shell or not p.is_fork)]
    feeds = process_tree.feeds([root.pid for root in roots])
    has_company = sum(feed is not Feed.NONE for feed in feeds.values()) < len(children[0])
    found = []
    for root in roots:
        tree = [root]
        for process in tree:
            tree += children[process.pid]
        feed, is_shell = feeds[root.pid], root.name == shell
        is_busy = any(process.is_runnable or process.name == b"sleep" for process in tree)
        if root.ignores_keyboard and jobs.ignore_keyboard:
            # A job that the list lacks, or a filter that shields itself from Ctrl-C.
            is_doubtful = feed is not Feed.NONE and jobs.listed is not None and any(p.is_runnable for p in tree)
        elif feed is Feed.NONE:
            is_doubtful = is_shell and root.is_runnable and not root.has_worked  # it may not have its pipe yet
        else:
            is_tee = all(p.name == b"tee" or (p.name == shell and children[p.pid]) for p in tree)
            found.append(_judge(feed, is_busy, is_shell, is_tee, has_company))
            continue
        if is_doubtful:
            found.append(Filter(is_busy=True, is_fed=False, patience=0, may_hold_output=False, is_doubtful=True))
    return found


def _judge(feed: Feed, is_busy: bool, is_shell: bool, is_tee: bool, has_company: bool) -> Filter:
    if feed is Feed.IDLE or (feed is Feed.UNKNOWN and is_tee):
        return Filter(is_busy, is_fed=True, patience=0, may_hold_output=not is_tee)  # POSIX forbids tee to buffer
    if feed is Feed.UNKNOWN and has_company:
        return Filter(is_busy, is_fed=True, patience=_DOUBT_SECONDS, may_hold_output=True)
    patience = math.inf if is_shell else _SILENT_PROGRAM_SECONDS
    return Filter(is_busy, is_fed=feed is Feed.FLOWING, patience=patience, may_hold_output=True)


async def wait(lane: "WorkerSlot", look: Callable[[], Awaitable[list[Filter] | None]], countdown: Deadline) -> bool:
    """Whether output that a filter may hold had to be given up. `look` gives None if it cannot see."""

    def received() -> int:
        return lane.stdout.bytes_read + lane.stderr.bytes_read

    at_start = last_received = received()
    began = last_stirred = countdown.left
    was_calm = False
    for pause in countdown.pauses(0.01, 0.1):
        before = received()
        found = await look()
        if not lane.output_is_held():
            return False
        waited = began - countdown.left
        if found is None:
            if waited > _DOUBT_SECONDS:
                return True
        else:
            found = [each for each in found if not (each.is_doubtful and waited > _DOUBT_SECONDS)]
            certain = [each for each in found if not each.is_doubtful]
            if not certain and countdown.left <= 0:
                return False
            is_calm = not found or not (any(each.is_busy for each in found) or received() - before >= _FULL_PIPE_BYTES)
            if not is_calm or received() != last_received:
                last_stirred, last_received = countdown.left, received()
            # Twice, since a scan is no snapshot: output can slip from one process to the next behind its back.
            if is_calm and was_calm and all(each.patience <= last_stirred - countdown.left for each in found):
                return any(each.may_hold_output for each in found)
            was_calm = is_calm
            is_fed = certain and all(each.is_fed for each in certain)
            if is_fed and (waited > _FED_SECONDS or received() - at_start > _FED_BYTES):
                return True
        await lane.bell.wait(pause)
        if not lane.output_is_held():
            return False
    return True
