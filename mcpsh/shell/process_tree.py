"""Finds and ends the processes that a script started. All process clean-up goes through here.

Everything that a script starts stays in the resident shell's Unix session, unless it leaves on purpose with setsid.
The facts come from /proc or, where there is none, as on macOS, from ps.
"""

import asyncio
import os
import signal
import subprocess
from collections import defaultdict
from collections.abc import Awaitable, Callable, Iterable, Iterator
from contextlib import suppress
from typing import NamedTuple

from mcpsh.base.waiting import Deadline, in_thread
from mcpsh.shell import files

HAS_PROC = os.path.exists("/proc/self/stat")
GRACE_SECONDS = 1.0  # between TERM and KILL
_CALL_DYING_SECONDS = 0.1  # after KILL, which a process may be out of the reach of
_SESSION_DYING_SECONDS = 3.0  # this is longer, as the next shell may need a lock that these processes hold
_FORKED_WITHOUT_EXEC = 0x40
_INT_AND_QUIT = 1 << (signal.SIGINT - 1) | 1 << (signal.SIGQUIT - 1)


class Process(NamedTuple):
    pid: int
    parent: int
    group: int
    name: bytes
    is_runnable: bool  # or waiting for a disk
    # Only /proc tells these:
    is_fork: bool = False  # it has started no program of its own
    has_worked: bool = False  # for longer than starting up takes
    ignores_keyboard: bool = False  # INT and QUIT


class Scan:
    """A session's process groups at one moment, indexed so that a call finds its own without a search.

    Making one blocks, and raises OSError when descriptors have run out.
    """

    def __init__(self, session: int) -> None:
        self.members: dict[int, list[Process]] = defaultdict(list)
        self._made_by_group: dict[int, set[int]] = defaultdict(set)
        self._made_by_call: dict[bytes | None, set[int]] = defaultdict(set)
        found = in_session(session)
        group_of = {process.pid: process.group for process in found}
        for process in found:
            self.members[process.group].append(process)
            if process.parent in group_of:
                self._made_by_group[group_of[process.parent]].add(process.group)
            else:  # an orphan has no ancestor left to say whose it is
                self._made_by_call[_call_id_of(process.pid)].add(process.group)

    def groups_of_call(self, call_id: str, known: set[int]) -> set[int]:
        """Return a call's live process groups: the `known` ones, and those that its processes made."""
        groups, new = set[int](), known | self._made_by_call.get(call_id.encode(), set())
        while new:
            groups |= new
            new = {made for group in new for made in self._made_by_group.get(group, ())} - groups
        return {group for group in groups if group in self.members}


class ProcessTree:
    """All the processes of one resident shell."""

    def __init__(self, leader: int, is_confined: bool = False) -> None:
        self.leader = leader
        self.only_background_ignores_keyboard = False  # in bash 3.2, process substitutions do too
        self._is_confined = is_confined
        self._scanning = asyncio.Lock()
        self._scans_begun = 0
        self._latest: tuple[int, Scan | None] = 0, None

    def own(self, groups: Iterable[int]) -> list[int]:
        """Return those of `groups` that we may signal. A sandboxed shell could name anybody's."""
        return [group for group in groups if not self._is_confined or _is_member(group, self.leader)]

    async def scan(self) -> Scan | None:
        """Return a fresh scan, or None if descriptors have run out. Calls that ask at the same time share one."""
        too_old = self._scans_begun
        async with self._scanning:
            if self._latest[0] <= too_old:
                self._scans_begun += 1
                try:
                    self._latest = self._scans_begun, await in_thread(Scan, self.leader)
                except OSError:
                    self._latest = self._scans_begun, None
            return self._latest[1]

    async def end_call(self, call_id: str, worker: int, grace: float) -> None:
        """End every process of one call."""
        groups = {worker}

        async def live_groups() -> set[int]:
            nonlocal groups
            scan = await self.scan()
            groups = scan.groups_of_call(call_id, groups) if scan else _existing(self.own(groups))
            return groups

        await _end(live_groups, grace, _CALL_DYING_SECONDS)

    async def end(self, spare_leader: bool = False) -> None:
        """End every process of the shell."""

        async def live_groups() -> set[int]:
            scan = await self.scan()
            groups = set(scan.members) if scan else _existing([self.leader])
            return groups - {self.leader} if spare_leader else groups

        await _end(live_groups, GRACE_SECONDS, _SESSION_DYING_SECONDS)


def clean_up(leader: str, folder: str) -> None:
    """End a shell's processes and remove its folder. The watchdog runs this when the host has died."""
    asyncio.run(_end_after_exit_trap(ProcessTree(int(leader))))
    files.remove_folder(folder)


def exists(pid: int) -> bool:
    """Return whether there is such a process or, for a negative number, such a process group."""
    try:
        os.kill(pid, 0)
    except OSError:
        return False
    return True


def signal_groups(groups: Iterable[int], *signals: signal.Signals) -> None:
    for group in sorted(groups):  # the older first, or a shell could go on with the output of a killed $(…)
        for number in signals:
            with suppress(ProcessLookupError, PermissionError):  # macOS gives EPERM for a group of zombies
                os.killpg(group, number)


def in_session(session: int) -> list[Process]:
    """Return the processes of a Unix session, less zombies."""
    return list(_from_proc(session) if HAS_PROC else from_ps(session))


def from_ps(session: int) -> Iterator[Process]:
    columns = [word for column in ("pid", "ppid", "pgid", "stat", "ucomm") for word in ("-o", f"{column}=")]
    lines = output_of("/bin/ps", "-A", *columns)
    if not lines:
        raise OSError("ps listed nothing")
    for pid, parent, group, state, *name in map(bytes.split, lines):
        if not state.startswith(b"Z") and _is_member(int(pid), session):
            yield Process(int(pid), int(parent), int(group), b" ".join(name), state[:1] in b"RDU")


def output_of(*command: str) -> list[bytes]:
    return subprocess.run(command, stdin=subprocess.DEVNULL, capture_output=True).stdout.splitlines()


def _from_proc(session: int) -> Iterator[Process]:
    for pid in (int(name) for name in os.listdir("/proc") if name.isdigit()):
        if _is_member(pid, session):
            with suppress(FileNotFoundError, ProcessLookupError, IndexError):
                name, _, rest = _read(f"/proc/{pid}/stat").partition(b"(")[2].rpartition(b")")
                field = [b"", b"", b"", *rest.split()]  # numbered as in proc(5)
                if field[3] not in b"ZX" and int(field[5]) > 0:  # one that is just being reaped has the group -1
                    yield Process(
                        pid,
                        parent=int(field[4]),
                        group=int(field[5]),
                        name=name,
                        is_runnable=field[3] in b"RD",
                        is_fork=bool(int(field[9]) & _FORKED_WITHOUT_EXEC),
                        has_worked=sum(map(int, field[14:18])) > 1,
                        ignores_keyboard=int(field[33]) & _INT_AND_QUIT == _INT_AND_QUIT,
                    )


def _is_member(pid: int, session: int) -> bool:
    try:
        return os.getsid(pid) == session
    except OSError:
        return False


def _call_id_of(pid: int) -> bytes | None:
    """Return the id of the call that started a program, from its environment. Only /proc tells."""
    with suppress(OSError):
        if HAS_PROC:
            return (b"\0" + _read(f"/proc/{pid}/environ")).partition(b"\0MCP_CALL_ID=")[2].partition(b"\0")[0]
    return None


def _read(path: str) -> bytes:
    with open(path, "rb", buffering=0) as file:
        return file.readall()


def _existing(groups: Iterable[int]) -> set[int]:
    return {group for group in groups if exists(-group)}


async def _end(live_groups: Callable[[], Awaitable[set[int]]], grace: float, dying: float) -> None:
    """Send TERM to the groups, and after `grace` seconds KILL to what is left."""
    groups = await live_groups()
    if grace:
        signal_groups(groups, signal.SIGTERM, signal.SIGCONT)  # a stopped process cannot act on TERM
    # KILL is sent again and again, for whatever was forked meanwhile.
    for seconds, signals in ((grace, []), (dying, [signal.SIGKILL])):
        for pause in Deadline(seconds).pauses(0.002, 0.1):
            if not groups:
                return
            signal_groups(groups, *signals)
            await asyncio.sleep(pause)
            groups = await live_groups()


async def _end_after_exit_trap(tree: ProcessTree) -> None:
    # The resident shell has seen its pipe close, and is running the script's EXIT trap.
    await tree.end(spare_leader=True)
    for pause in Deadline(GRACE_SECONDS).pauses(0.02, 0.02):
        scan = await tree.scan()
        if scan and not any(process.pid == tree.leader for process in scan.members.get(tree.leader, ())):
            break
        await asyncio.sleep(pause)
    await tree.end()
