"""Stores jobs and their texts, with the same SQL for SQLite and Postgres.

A text is a long value: a request, a result or output. It has one row in mcpsh_texts and its data in mcpsh_chunks.
"""

import asyncio
import json
import math
import time
from collections import Counter
from collections.abc import Callable, Collection, Iterator
from concurrent.futures import ThreadPoolExecutor
from functools import lru_cache, partial
from pathlib import Path
from typing import NamedTuple, ParamSpec, TypeVar

from mcpsh.base import jsontext
from mcpsh.base.jsontext import Json
from mcpsh.calls.paging import Expired, Readable
from mcpsh.jobs.database import CommitUnconfirmed, Database, Run, StoreError
from mcpsh.jobs.record import ACTIVE, NO_CALLER, UNFINISHED, Job, JobResult, State, expired

MAX_BYTES = 2**30
_MAX_JOBS = 100_000
_CHUNK_BYTES = 2**18
_COPY_BYTES = 2**22  # the most to copy in one transaction, since other writers wait for it
# Measuring the store reads all of it, so a process does that only after it has added so much, or after so long.
_TIDY_BYTES, _TIDY_SECONDS = 2**22, 60.0
_BYTES_OF_A_JOB = 2**14  # as far as that count goes
_DETAILS = Job._fields[Job._fields.index("has_settings") :]
_SELECT = "SELECT record, details FROM mcpsh_jobs WHERE"

P = ParamSpec("P")
T = TypeVar("T")


class StoreFull(Exception):
    """The store cannot take another job. The message tells the model why."""


class Report(NamedTuple):
    """What a running job has done since its last report. Storing one twice is harmless."""

    progress: Json | None
    offset: int  # at which `output` starts
    output: bytes
    last_line: str
    stderr: str


class Store:
    """The jobs in a database. Its methods block, so async code calls them through `run`.

    A subclass knows whose jobs are still alive: by heartbeats, or else by locks.
    """

    heartbeat_seconds: float | None = None
    lock: int | None = None  # the descriptor of this process's lock

    def __init__(self, database: Database) -> None:
        self.database = database
        self.on_turn: list[Callable[[Job], None]] = []  # called in the transaction that lets a queued job start
        self.on_seen: Callable[[Job], None] = lambda job: None  # called with each job that `run` returns
        self._thread = ThreadPoolExecutor(1, "store")
        self._tidied_at, self._added_bytes = -math.inf, 0

    async def run(self, method: Callable[P, T], *arguments: P.args, **keywords: P.kwargs) -> T:
        """Call a method in a thread, one at a time, so that a stuck store blocks nothing else. May raise StoreError."""
        result = await asyncio.wrap_future(self._thread.submit(partial(method, *arguments, **keywords)))
        if isinstance(result, Job):
            self.on_seen(result)
        return result

    async def close(self) -> None:
        await self.run(self.database.close)
        self._thread.shutdown(wait=False)

    def linked(self, id: str, write: Callable[[], Job], lock: Path | None = None) -> Job:
        """Tie a job to a process's lock, by default ours, and then have `write` make it active."""
        return write()

    def unlink(self, id: str) -> None:
        """Undo `linked`."""

    def settled(self, jobs: list[Job]) -> list[Job]:
        """Return the jobs, after ending requests that have expired and those that no live process will finish."""

        def expire(job: Job) -> Job:
            is_over = job.state in (State.PENDING, State.APPROVED) and time.time() > job.updated + job.ttl
            return job._replace(state=State.COMPLETED) if is_over else job

        return [
            (expire(job) is not job and self.change(job.id, expire, JobResult(expired(job)))) or job for job in jobs
        ]

    def add(self, job: Job, request: Json, most_unfinished: float) -> Job:
        """Store a new job, or raise StoreFull."""
        try:
            return self._add(job, request, most_unfinished)
        except StoreFull:
            self.in_states([job.script], UNFINISHED)  # the room may be taken by jobs whose processes are gone
        except CommitUnconfirmed as error:
            try:  # a write waits for the unconfirmed transaction to end
                if stored := self.change(job.id, lambda same: same):
                    return stored
            except StoreError:
                raise error from None
        return self._add(job, request, most_unfinished)

    def _add(self, job: Job, request: Json, most_unfinished: float) -> Job:
        data = jsontext.compact_ascii(request).encode()
        with self.database.transaction(writes=True) as run:
            now = self.database.now(run)
            query = f"SELECT count(*) FROM mcpsh_jobs WHERE script = ? AND state IN {_list(UNFINISHED)} AND caller = ?"
            if (own := run(query, job.script, *UNFINISHED, job.caller)[0][0]) >= most_unfinished:
                raise StoreFull(f"{own} jobs are already running or waiting")
            self._added_bytes += len(data) + _BYTES_OF_A_JOB
            if self._added_bytes > _TIDY_BYTES or now - self._tidied_at > _TIDY_SECONDS:
                if not _make_room(run, now, MAX_BYTES - len(data)):
                    raise StoreFull("the store of jobs is full")
                self._tidied_at, self._added_bytes = now, 0
            active = _in_states(run, [job.script], ACTIVE)
            job = job._replace(created=now, updated=now, turn=_next_turn(job, active))
            columns = "id, script, caller, state, created, record, details"
            values = job.id, job.script, job.caller, job.state, now, *_serialize(job)
            run(f"INSERT INTO mcpsh_jobs ({columns}) VALUES {_list(values)}", *values)
            _append_text(run, _begin_text(run, f"{job.id}.request", job.caller, job.id), data)
            _begin_text(run, job.id, job.caller, job.id, is_output=True)
            self._announce_turns(active, [*active, job])
        return job

    def get(self, id: str) -> Job | None:
        """Return the job, or None if it is unknown or has expired."""
        return next(iter(self.get_all([id])), None)

    def get_all(self, ids: Collection[str]) -> list[Job]:
        with self.database.transaction(writes=False) as run:
            query = f"{_SELECT} id IN {_list(ids)} AND (expires IS NULL OR expires >= ?)"
            return [_parse(*row) for row in run(query, *ids, self.database.now(run))]

    def latest(self, scripts: Collection[str], caller: str | None, most: int) -> list[Job]:
        """Return the newest jobs, unfinished ones first. With no `caller`, return everyone's."""
        with self.database.transaction(writes=False) as run:
            query = f"""{_SELECT} script IN {_list(scripts)} AND caller {"=" if caller else "<>"} ?
                AND (expires IS NULL OR expires >= ?) ORDER BY expires IS NULL DESC, created DESC LIMIT ?"""
            return [_parse(*row) for row in run(query, *scripts, caller or NO_CALLER, self.database.now(run), most)]

    def in_states(self, scripts: Collection[str], states: Collection[State]) -> list[Job]:
        """Return the scripts' jobs that are in one of these states, once they are settled."""
        with self.database.transaction(writes=False) as run:
            found = _in_states(run, scripts, states)
        return [job for job in self.settled(found) if job.state in states]

    def callers_in(self, scripts: Collection[str], states: Collection[State]) -> set[str]:
        """Return the callers who have a job in one of these states."""
        query = f"SELECT DISTINCT caller FROM mcpsh_jobs WHERE script IN {_list(scripts)} AND state IN {_list(states)}"
        with self.database.transaction(writes=False) as run:
            return {caller for (caller,) in run(query, *scripts, *states)} - {NO_CALLER}

    def document(self, id: str, name: str) -> Json | None:
        """Return a job's `request` or its `result`."""
        data = self.read(f"{id}.{name}", 0, MAX_BYTES)
        document: Json | None = json.loads(data, parse_float=jsontext.number) if data else None
        return document

    def read(self, id: str, offset: int, size: int) -> bytes:
        """Return a part of a text. A job's output has the job's id."""
        with self.database.transaction(writes=False) as run:
            return _read_text(run, id, offset, size)

    def claim(self, id: str, holder: str) -> Job | None:
        """Return the job, marked running if its turn has come. Return None if `holder` may no longer start it."""
        with self.database.transaction(writes=True) as run:
            job = _find(run, id)
            if not job or job.is_final or job.holder not in (None, holder):
                return None
            if job.state == State.QUEUED and job in free_to_start(_in_states(run, [job.script], ACTIVE)):
                return self._write(run, job, job._replace(state=State.RUNNING, holder=holder, responses={}))
            return job

    def change(self, id: str, change: Callable[[Job], Job], ended: JobResult | None = None) -> Job | None:
        """Apply `change` to a job that is not final. Store `ended` if the change completes the job."""
        with self.database.transaction(writes=True) as run:
            job = _find(run, id)
            if not job or job.is_final or (changed := change(job)) is job:
                return job
            return self._write(run, job, changed, ended)

    def report(self, id: str, holder: str, news: Report, ended: JobResult | None, is_last: bool) -> Job | None:
        """Store the holder's news of a job, which is also a heartbeat. The last has a result, or else cancels it."""
        with self.database.transaction(writes=True) as run:
            old = _find(run, id)
            if not old or not old.is_held_by(holder):
                return old
            _append_text(run, id, news.output[old.output_size - news.offset :])
            self._added_bytes += len(news.output)
            size = max(old.output_size, news.offset + len(news.output))
            job = old._replace(progress=news.progress, output_size=size, last_line=news.last_line, stderr=news.stderr)
            if is_last:
                job = job._replace(state=State.COMPLETED if ended else State.CANCELLED, questions={}, responses={})
            return self._write(run, old, job, ended)

    def purge(self, scripts: Collection[str], id: str | None) -> int:
        """Delete the scripts' finished jobs, or the one with this id, and return how many there were."""
        with self.database.transaction(writes=True) as run:
            finished = f"FROM mcpsh_jobs WHERE script IN {_list(scripts)} AND expires IS NOT NULL"
            finished, values = (f"{finished} AND id = ?", [*scripts, id]) if id else (finished, [*scripts])
            [(count,)] = run(f"SELECT count(*) {finished} AND expires >= ?", *values, self.database.now(run))
            run(f"DELETE FROM mcpsh_texts WHERE job IN (SELECT id {finished})", *values)
            run(f"DELETE {finished}", *values)
        self.database.shrink()
        return int(count)

    def remind(self, scripts: Collection[str]) -> None:
        """Announce again the jobs that can start, in case the process that was to start one has died."""
        with self.database.transaction(writes=True) as run:
            self._announce_turns([], _in_states(run, scripts, ACTIVE))

    def use_state(self, nonce: str, expires: float) -> bool:
        """Mark a `requestState` as used. Return False if it may have been used before."""
        with self.database.transaction(writes=True) as run:
            now = self.database.now(run)
            run("DELETE FROM mcpsh_used_states WHERE expires < ?", now)
            # The store's clock decides, as a replica whose own is slow would take a state whose mark is gone.
            if expires < now or run("SELECT 1 FROM mcpsh_used_states WHERE nonce = ?", nonce):
                return False
            run("INSERT INTO mcpsh_used_states VALUES (?, ?)", nonce, expires)
        return True

    def _write(self, run: Run, old: Job, job: Job, ended: JobResult | None = None) -> Job:
        job = job._replace(updated=self.database.now(run))
        if ended and job.state == State.COMPLETED:
            job, data = job._replace(outcome=ended.outcome), jsontext.compact_ascii(ended.to_json()).encode()
            _append_text(run, _begin_text(run, f"{job.id}.result", job.caller, job.id), data)
            self._added_bytes += len(data)
        values = job.state, job.expires, *_serialize(job), job.id
        run("UPDATE mcpsh_jobs SET state = ?, expires = ?, record = ?, details = ? WHERE id = ?", *values)
        if job.is_final:
            run("DELETE FROM mcpsh_texts WHERE id = ?", f"{job.id}.request")
            run("UPDATE mcpsh_texts SET expires = ? WHERE job = ?", job.expires, job.id)
        if job.state != old.state and job.state != State.RUNNING:
            active = _in_states(run, [job.script], ACTIVE)
            self._announce_turns([old, *(each for each in active if each.id != job.id)], active)
        return job

    def _announce_turns(self, before: list[Job], after: list[Job]) -> None:
        """Announce the jobs that a change to the active ones has set free to start."""
        were_free = {job.id for job in free_to_start(before)}
        for job in free_to_start(after):
            for announce in self.on_turn if job.id not in were_free else ():
                announce(job)


def free_to_start(active: list[Job]) -> Iterator[Job]:
    """Yield the queued jobs that may start. Each version queues apart, since one may never get a worker."""
    running = Counter((job.script, job.slot) for job in active if job.state == State.RUNNING)
    ahead: Counter[tuple[str, str, str]] = Counter()
    for job in sorted(active, key=lambda job: (job.turn, job.created)):
        if job.state == State.QUEUED:
            if running[job.script, job.slot] + ahead[job.script, job.slot, job.version] < job.concurrency:
                yield job
            ahead[job.script, job.slot, job.version] += 1


def _next_turn(new: Job, active: list[Job]) -> int:
    """Return a new job's turn: the one after its caller's last, or else the one now being served."""
    in_slot = [job for job in active if job.slot == new.slot]
    own = [job.turn + 1 for job in in_slot if job.caller == new.caller]
    return max(own) if own else min((job.turn for job in in_slot), default=0)


def _serialize(job: Job) -> tuple[str, str]:
    """Return a job's record and its details. Older releases refuse a record that has a field they do not know."""
    record = job._asdict()
    details = {name: record.pop(name) for name in _DETAILS}
    return json.dumps(record), json.dumps(details)


@lru_cache(2048)  # the same waiting jobs are read at every change to their queue
def _parse(record: str, details: str | None) -> Job:
    try:
        known = {name: value for name, value in json.loads(details or "{}").items() if name in _DETAILS}
        return Job(**json.loads(record), **known)
    except (ValueError, TypeError, AttributeError) as error:
        fix = "Delete its row in mcpsh_jobs, or give another --store."
        raise StoreError("has a damaged record", error, fix) from None


def _find(run: Run, id: str) -> Job | None:
    return next((_parse(*row) for row in run(f"{_SELECT} id = ?", id)), None)


def _in_states(run: Run, scripts: Collection[str], states: Collection[State]) -> list[Job]:
    rows = run(f"{_SELECT} script IN {_list(scripts)} AND state IN {_list(states)}", *scripts, *states)
    return [_parse(*row) for row in rows]


def _list(values: Collection[object]) -> str:
    """Return an SQL list with a placeholder for each value."""
    return f"({', '.join('?' * len(values)) or 'NULL'})"


class StoredOutput(NamedTuple):
    """Output in the store, which is read a page at a time."""

    database: Database
    id: str
    size: int
    is_whole: bool

    def read(self, offset: int, size: int) -> bytes:
        with self.database.transaction(writes=False) as run:
            data = _read_text(run, self.id, offset, size)
        if not data and offset < self.size:
            raise Expired
        return data


def share_output(database: Database, output: Readable, caller: str, ttl: float, job: str | None = None) -> None:
    """Copy output from this process's spool to the store, so that any process can page through it."""
    with database.transaction(writes=True) as run:
        now = database.now(run)
        run("DELETE FROM mcpsh_texts WHERE id = ?", output.id)  # left by an attempt that failed halfway
        if not _make_room(run, now, MAX_BYTES - output.size):
            return
        _begin_text(run, output.id, caller, job, is_output=True)
        run("UPDATE mcpsh_texts SET expires = ?, is_whole = 0 WHERE id = ?", now + ttl, output.id)
    for start in range(0, output.size, _COPY_BYTES):
        with database.transaction(writes=True) as run:
            _append_text(run, output.id, output.read(start, _COPY_BYTES))
            if start + _COPY_BYTES >= output.size:
                run("UPDATE mcpsh_texts SET is_whole = ? WHERE id = ?", int(output.is_whole), output.id)


def find_output(database: Database, id: str, caller: str) -> StoredOutput:
    """Return the caller's stored output, or raise Expired."""
    query = """SELECT size, is_whole FROM mcpsh_texts
        WHERE id = ? AND caller = ? AND is_output = 1 AND (expires IS NULL OR expires >= ?)"""
    with database.transaction(writes=False) as run:
        for size, is_whole in run(query, id, caller, database.now(run)):
            return StoredOutput(database, id, size, bool(is_whole))
    raise Expired


def _begin_text(run: Run, id: str, caller: str, job: str | None = None, is_output: bool = False) -> str:
    run("INSERT INTO mcpsh_texts VALUES (?, ?, ?, ?, 0, 1, NULL)", id, job, caller, int(is_output))
    return id


def _append_text(run: Run, id: str, data: bytes) -> None:
    for (size,) in run("SELECT size FROM mcpsh_texts WHERE id = ?", id) if data else ():
        for start in range(0, len(data), _CHUNK_BYTES):
            chunk = data[start : start + _CHUNK_BYTES]
            run("INSERT INTO mcpsh_chunks VALUES (?, ?, ?)", id, size + start + len(chunk), chunk)
        run("UPDATE mcpsh_texts SET size = ? WHERE id = ?", size + len(data), id)


def _read_text(run: Run, id: str, offset: int, size: int) -> bytes:
    query = "SELECT stop, data FROM mcpsh_chunks WHERE text = ? AND stop > ? AND stop < ? ORDER BY stop"
    chunks = run(query, id, offset, offset + size + _CHUNK_BYTES)
    skip = offset - (chunks[0][0] - len(chunks[0][1])) if chunks else 0
    return b"".join(data for _, data in chunks)[skip : skip + size]


def _make_room(run: Run, now: float, most_bytes: int) -> bool:
    """Delete what has expired, and then the oldest finished jobs and output until the store is within its limits."""
    run("DELETE FROM mcpsh_texts WHERE expires < ?", now)
    run("DELETE FROM mcpsh_jobs WHERE expires < ?", now)
    if (extra_jobs := run("SELECT count(*) FROM mcpsh_jobs")[0][0] + 1 - _MAX_JOBS) > 0:
        for (id,) in run("SELECT id FROM mcpsh_jobs WHERE expires IS NOT NULL ORDER BY expires LIMIT ?", extra_jobs):
            run("DELETE FROM mcpsh_texts WHERE job = ?", id)
            run("DELETE FROM mcpsh_jobs WHERE id = ?", id)
            extra_jobs -= 1
    extra_bytes = run("SELECT coalesce(sum(size), 0) FROM mcpsh_texts")[0][0] - most_bytes
    finished = "SELECT id, job, is_output, size FROM mcpsh_texts WHERE expires IS NOT NULL ORDER BY expires, 3 DESC"
    for id, job, is_output, size in run(finished) if extra_bytes > 0 else ():
        run("DELETE FROM mcpsh_texts WHERE id = ?", id)
        if not is_output:  # a job goes with its result
            run("DELETE FROM mcpsh_jobs WHERE id = ?", job)
        if (extra_bytes := extra_bytes - size) <= 0:
            break
    return bool(extra_bytes <= 0 and extra_jobs <= 0)
