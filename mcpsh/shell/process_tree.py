"""What the system says about processes: through /proc, or where there is none, as on macOS, through ps and lsof.

Everything here but `exists` is slow, and raises OSError when descriptors have run out.

Finds and ends the processes that a script started. The one owner of process clean-up.

Everything a script starts stays in the resident shell's session, unless it left on purpose with setsid.

Cleans up after a host that died.

It waits as a small bash, in a session of its own and as an orphan, so that what kills the host's group or tree
misses it. Only then does it become a Python, which has nothing but the standard library and this package.
"""

import asyncio
import enum
import os
import select
import shutil
import signal
import socket
import stat
import subprocess
import sys
from collections import defaultdict
from collections.abc import Awaitable, Callable, Iterable, Iterator
from contextlib import suppress
from pathlib import Path
from typing import NamedTuple

from mcpsh.shell import files, waiting
from mcpsh.shell.waiting import Deadline

HAS_PROC = os.path.exists("/proc/self/stat")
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


class Feed(enum.Enum):
    """A process's stdin."""

    NONE = enum.auto()  # no pipe, or the process has nowhere to pass it on to
    IDLE = enum.auto()  # an empty pipe that has a writer
    FLOWING = enum.auto()  # a pipe that has a writer, and unread bytes
    ENDED = enum.auto()  # a pipe that has no writer
    UNKNOWN = enum.auto()  # it may be any pipe


def exists(pid: int) -> bool:
    try:
        os.kill(pid, 0)
    except OSError:
        return False
    return True


def in_session(session: int) -> list[Process]:
    """The session's processes, less zombies."""
    return list(_from_proc(session) if HAS_PROC else from_ps(session))


def is_member(pid: int, session: int) -> bool:
    try:
        return os.getsid(pid) == session
    except OSError:
        return False


def _from_proc(session: int) -> Iterator[Process]:
    for pid in (int(name) for name in os.listdir("/proc") if name.isdigit()):
        if is_member(pid, session):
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


def from_ps(session: int) -> Iterator[Process]:
    columns = [word for column in ("pid", "ppid", "pgid", "stat", "ucomm") for word in ("-o", f"{column}=")]
    lines = _output_of("/bin/ps", "-A", *columns)
    if not lines:
        raise OSError("ps listed nothing")
    for pid, parent, group, state, *name in map(bytes.split, lines):
        if not state.startswith(b"Z") and is_member(int(pid), session):
            yield Process(int(pid), int(parent), int(group), b" ".join(name), state[:1] in b"RDU")


def call_id_of(pid: int) -> bytes | None:
    """Which call started this program. Only /proc tells."""
    with suppress(OSError):
        if HAS_PROC:
            return (b"\0" + _read(f"/proc/{pid}/environ")).partition(b"\0MCP_CALL_ID=")[2].partition(b"\0")[0]
    return None


def feeds(pids: list[int]) -> dict[int, Feed]:
    return {pid: _feed_from_proc(pid) for pid in pids} if HAS_PROC or not pids else _feeds_from_lsof(pids)


def _feed_from_proc(pid: int) -> Feed:
    try:
        stdin = _poll_pipe(f"/proc/{pid}/fd/0", os.O_RDONLY)
        if stdin is None:
            return Feed.NONE
        stdout = _poll_pipe(f"/proc/{pid}/fd/1", os.O_WRONLY)
        if (stdout or 0) & select.POLLERR or (stdout is None and not _is_pipe(f"/proc/{pid}/fd/2")):
            return Feed.NONE
    except OSError:  # another user's, as under sudo
        return Feed.UNKNOWN
    return Feed.ENDED if stdin & select.POLLHUP else Feed.FLOWING if stdin & select.POLLIN else Feed.IDLE


def _is_pipe(path: str) -> bool:
    try:
        return stat.S_ISFIFO(os.stat(path).st_mode)
    except FileNotFoundError:
        return False


def _poll_pipe(path: str, mode: int) -> int | None:
    """None if it is no pipe. This takes nothing out of it."""
    if not _is_pipe(path):
        return None
    descriptor = os.open(path, mode | os.O_NONBLOCK)
    try:
        poll = select.poll()
        poll.register(descriptor, select.POLLIN)
        return sum(events for _, events in poll.poll(0))
    finally:
        os.close(descriptor)


def _feeds_from_lsof(pids: list[int]) -> dict[int, Feed]:
    lsof = shutil.which("lsof", path="/usr/sbin:/usr/bin")
    lines = _output_of(lsof, "-nPw", "-Fpft", "-a", "-d0", "-p", ",".join(map(str, pids))) if lsof else []
    found, pid = dict.fromkeys(pids, Feed.UNKNOWN), 0
    for line in lines:
        if line.startswith(b"p"):
            pid = int(line[1:])
        elif line.startswith(b"t") and line[1:] not in (b"PIPE", b"FIFO"):
            found[pid] = Feed.NONE
    return found


def _output_of(*command: str) -> list[bytes]:
    return subprocess.run(command, stdin=subprocess.DEVNULL, capture_output=True).stdout.splitlines()


def _read(path: str) -> bytes:
    with open(path, "rb", buffering=0) as file:
        return file.readall()


GRACE_SECONDS = 1.0  # between TERM and KILL
_CALL_DYING_SECONDS = 0.1  # after KILL, which a process may be out of the reach of
_SESSION_DYING_SECONDS = 3.0  # longer, as the next shell may need a lock that these hold


class Scan:
    """A session's process groups at one moment, indexed so that a call finds its own without a search."""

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
                self._made_by_call[call_id_of(process.pid)].add(process.group)

    def groups_of_call(self, call_id: str, known: set[int]) -> set[int]:
        """The live groups among those that are known to be the call's, and those that its processes made."""
        groups, new = set[int](), known | self._made_by_call.get(call_id.encode(), set())
        while new:
            groups |= new
            new = {made for group in new for made in self._made_by_group.get(group, ())} - groups
        return {group for group in groups if group in self.members}


class ProcessTree:
    def __init__(self, leader: int, is_confined: bool = False) -> None:
        self.leader = leader
        self._is_confined = is_confined
        self.only_jobs_ignore_keyboard = False  # in bash 3.2, process substitutions do too
        self._scanning = asyncio.Lock()
        self._scans_begun = 0
        self._latest: tuple[int, Scan | None] = 0, None

    def own(self, groups: Iterable[int]) -> list[int]:
        """Of groups that the shell has named, those that we may signal. A confined one may name anybody's."""
        return [group for group in groups if not self._is_confined or is_member(group, self.leader)]

    async def scan(self) -> Scan | None:
        """One that began after this was called, shared by all who asked meanwhile. None without descriptors."""
        too_old = self._scans_begun
        async with self._scanning:
            if self._latest[0] <= too_old:
                self._scans_begun += 1
                try:
                    self._latest = self._scans_begun, await waiting.in_thread(Scan, self.leader)
                except OSError:
                    self._latest = self._scans_begun, None
            return self._latest[1]

    async def end_call(self, call_id: str, worker: int, grace: float) -> None:
        groups = {worker}

        async def live_groups() -> set[int]:
            nonlocal groups
            scan = await self.scan()
            groups = scan.groups_of_call(call_id, groups) if scan else _existing(self.own(groups))
            return groups

        await _end(live_groups, grace, _CALL_DYING_SECONDS)

    async def end(self, spare_leader: bool = False) -> None:
        async def live_groups() -> set[int]:
            scan = await self.scan()
            groups = set(scan.members) if scan else _existing([self.leader])
            return groups - {self.leader} if spare_leader else groups

        await _end(live_groups, GRACE_SECONDS, _SESSION_DYING_SECONDS)


async def _end(live_groups: Callable[[], Awaitable[set[int]]], grace: float, dying: float) -> None:
    """TERM the groups, then KILL what is left."""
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


def _existing(groups: Iterable[int]) -> set[int]:
    return {group for group in groups if exists(-group)}


def signal_groups(groups: Iterable[int], *signals: signal.Signals) -> None:
    for group in groups:
        for number in signals:
            with suppress(ProcessLookupError, PermissionError):  # macOS gives EPERM for a group of zombies
                os.killpg(group, number)


_WAIT = 'trap "" INT HUP TERM; { read -r || exec "$@"; } <&0 &'
_CLEAN_UP = f"import sys; sys.path.append(sys.argv[1]); import {__name__} as it; it.clean_up(*sys.argv[2:])"
_LEAVING_SECONDS = 2.0


class Watchdog:
    """Starting it and dismissing it both block."""

    def __init__(self, bash: str, session: int, folder: str) -> None:
        clean_up = [sys.executable, "-I", "-S", "-c", _CLEAN_UP, str(Path(__file__).parents[2]), str(session), folder]
        self._line, theirs = socket.socketpair()
        with theirs:
            try:
                subprocess.run(
                    [bash, "--norc", "-c", _WAIT, "mcpsh-watchdog", *clean_up],
                    stdin=theirs.fileno(),
                    stdout=subprocess.DEVNULL,
                    stderr=subprocess.DEVNULL,
                    cwd="/",
                    env={},
                    start_new_session=True,
                )
            except OSError:
                self._line.close()
                raise

    def dismiss(self) -> None:
        with self._line, suppress(OSError):
            self._line.settimeout(_LEAVING_SECONDS)
            self._line.sendall(b"\n")
            self._line.recv(1)


def clean_up(leader: str, folder: str) -> None:
    asyncio.run(_end_orphans(ProcessTree(int(leader))))
    files.remove_folder(folder)


async def _end_orphans(session: ProcessTree) -> None:
    # The resident shell has seen its pipe close, and is running the script's EXIT trap.
    await session.end(spare_leader=True)
    for pause in Deadline(GRACE_SECONDS).pauses(0.02, 0.02):
        scan = await session.scan()
        if scan and not any(process.pid == session.leader for process in scan.members.get(session.leader, ())):
            break
        await asyncio.sleep(pause)
    await session.end()
