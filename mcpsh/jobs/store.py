"""Stores jobs and their texts, with the same SQL for SQLite and Postgres.

A text is a long value: a request, a result or output. It has one row in mcpsh_texts and its data in mcpsh_chunks.
"""

import json
from collections import Counter
from collections.abc import Callable, Collection, Iterator
from functools import partial
from typing import NamedTuple, ParamSpec, TypeVar

import anyio
from anyio import to_thread

from mcpsh.base import jsontext
from mcpsh.base.jsontext import Json
from mcpsh.calls.paging import Expired, Readable
from mcpsh.jobs.database import Database, Run, StoreError
from mcpsh.jobs.record import Job, JobResult, State

MAX_BYTES = 2**30
_MAX_JOBS = 100_000
_CHUNK_BYTES = 2**18
_COPY_BYTES = 2**22  # the most to copy in one transaction, since other writers wait for it

P = ParamSpec("P")
T = TypeVar("T")


class StoreFull(Exception):
    """The store cannot take another job. The message tells the model why."""


class Store:
    """The jobs in a database. Its methods block, so async code calls them through `run`."""

    def __init__(self, database: Database, on_queued: Callable[[Job], None] = lambda job: None) -> None:
        """Set up the store. It calls `on_queued`, inside the transaction, for each job that can now start."""
        self.database = database
        self._on_queued = on_queued
        self._thread = anyio.CapacityLimiter(1)

    async def run(self, method: Callable[P, T], *arguments: P.args, **keywords: P.kwargs) -> T:
        """Call a method in a thread, one at a time, so that a stuck store blocks nothing else. May raise StoreError."""
        return await to_thread.run_sync(partial(method, *arguments, **keywords), limiter=self._thread)

    def add(self, job: Job, request: Json, most_unfinished: int) -> Job:
        """Queue a new job, or raise StoreFull."""
        data = jsontext.compact_ascii(request).encode()
        with self.database.transaction(writes=True) as run:
            now = self.database.now(run)
            run("DELETE FROM mcpsh_jobs WHERE expires < ?", now)
            [(kept,)] = run("SELECT count(*) FROM mcpsh_jobs")
            unfinished = _unfinished(run, [job.script])
            if (own := sum(each.caller == job.caller for each in unfinished)) >= most_unfinished:
                raise StoreFull(f"{own} jobs are already running or waiting")
            if not _make_room(run, now, MAX_BYTES - len(data)) or kept >= _MAX_JOBS:
                raise StoreFull("the store of jobs is full")
            job = job._replace(created=now, updated=now, turn=_next_turn(job, unfinished))
            values = job.id, job.script, job.caller, job.state, now, json.dumps(job._asdict())
            run(
                "INSERT INTO mcpsh_jobs (id, script, caller, state, created, record) VALUES (?, ?, ?, ?, ?, ?)", *values
            )
            _append_text(run, _begin_text(run, f"{job.id}.request", job.caller, job.id), data)
            _begin_text(run, job.id, job.caller, job.id, is_output=True)
            self._on_queued(job)
        return job

    def get(self, id: str) -> Job | None:
        """Return the job, or None if it is unknown or has expired."""
        with self.database.transaction(writes=False) as run:
            job, now = _find(run, id), self.database.now(run)
        return job if job and (job.expires or now) >= now else None

    def latest(self, scripts: Collection[str], caller: str | None, most: int) -> list[Job]:
        """Return the newest jobs, unfinished ones first. With no `caller`, return everyone's."""
        whose, values = ("AND caller = ?", [*scripts, caller]) if caller else ("", [*scripts])
        with self.database.transaction(writes=False) as run:
            query = f"""SELECT record FROM mcpsh_jobs WHERE script IN ({_placeholders(scripts)}) {whose}
                AND (expires IS NULL OR expires >= ?) ORDER BY expires IS NULL DESC, created DESC LIMIT ?"""
            return [_parse_job(*row) for row in run(query, *values, self.database.now(run), most)]

    def unfinished(self, scripts: Collection[str]) -> list[Job]:
        with self.database.transaction(writes=False) as run:
            return _unfinished(run, scripts)

    def document(self, id: str, name: str) -> Json | None:
        """Return a job's `request` or its `result`."""
        with self.database.transaction(writes=False) as run:
            data = read_text(run, f"{id}.{name}", 0, MAX_BYTES)
        document: Json | None = json.loads(data, parse_float=jsontext.number) if data else None
        return document

    def claim(self, id: str, holder: str) -> Job | None:
        """Return the job, marked running if its turn has come. Return None if `holder` may no longer start it."""
        with self.database.transaction(writes=True) as run:
            job = _find(run, id)
            if not job or job.is_final or job.holder not in (None, holder):
                return None
            if job.state == State.QUEUED and job in _free_to_start(_unfinished(run, [job.script])):
                return self._write(run, job, job._replace(state=State.RUNNING, holder=holder, responses={}))
            return job

    def change(self, id: str, change: Callable[[Job], Job], ended: JobResult | None = None) -> Job | None:
        """Apply `change` to a job that is not final. Store `ended` if the change completes the job."""
        with self.database.transaction(writes=True) as run:
            job = _find(run, id)
            if not job or job.is_final or (changed := change(job)) is job:
                return job
            if ended and changed.state == State.COMPLETED:
                result = _begin_text(run, f"{id}.result", job.caller, id)
                _append_text(run, result, jsontext.compact_ascii(ended.to_json()).encode())
            return self._write(run, job, changed)

    def report(self, id: str, holder: str, progress: Json | None, offset: int, output: bytes) -> Job | None:
        """Record a heartbeat, with progress and the output from `offset` on. Repeating a report is harmless."""
        with self.database.transaction(writes=True) as run:
            job = _find(run, id)
            if not job or not job.is_held_by(holder):
                return job
            _append_text(run, id, output[job.output_size - offset :])
            size = max(job.output_size, offset + len(output))
            return self._write(run, job, job._replace(progress=progress, output_size=size))

    def remind(self, scripts: Collection[str]) -> None:
        """Announce again the jobs that can start, in case the process that was to start one has died."""
        with self.database.transaction(writes=True) as run:
            self._announce_ready(run, scripts)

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

    def _write(self, run: Run, old: Job, job: Job) -> Job:
        job = job._replace(updated=self.database.now(run))
        values = job.state, job.expires, json.dumps(job._asdict()), job.id
        run("UPDATE mcpsh_jobs SET state = ?, expires = ?, record = ? WHERE id = ?", *values)
        if job.is_final:
            run("DELETE FROM mcpsh_texts WHERE id = ?", f"{job.id}.request")
            run("UPDATE mcpsh_texts SET expires = ? WHERE job = ?", job.expires, job.id)
        if job.state != old.state and job.state != State.RUNNING:
            self._announce_ready(run, [job.script], job.slot)
        return job

    def _announce_ready(self, run: Run, scripts: Collection[str], slot: str | None = None) -> None:
        for job in _free_to_start(_unfinished(run, scripts)):
            if slot in (None, job.slot) and not job.holder:
                self._on_queued(job)


def _next_turn(new: Job, unfinished: list[Job]) -> int:
    """Return a new job's turn: the one after its caller's last, or else the one now being served."""
    in_slot = [job for job in unfinished if job.slot == new.slot]
    own = [job.turn + 1 for job in in_slot if job.caller == new.caller]
    return max(own) if own else min((job.turn for job in in_slot), default=0)


def _free_to_start(unfinished: list[Job]) -> Iterator[Job]:
    """Yield the queued jobs that may start. Each version queues apart, since one may never get a worker."""
    running = Counter((job.script, job.slot) for job in unfinished if job.state == State.RUNNING)
    ahead: Counter[tuple[str, str, str]] = Counter()
    for job in unfinished:
        if job.state == State.QUEUED:
            if running[job.script, job.slot] + ahead[job.script, job.slot, job.version] < job.concurrency:
                yield job
            ahead[job.script, job.slot, job.version] += 1


def _parse_job(record: str) -> Job:
    try:
        return Job(**json.loads(record))
    except (ValueError, TypeError) as error:
        raise StoreError(
            "has a damaged record", error, "Delete its row in mcpsh_jobs, or give another --store."
        ) from None


def _find(run: Run, id: str) -> Job | None:
    return next((_parse_job(*row) for row in run("SELECT record FROM mcpsh_jobs WHERE id = ?", id)), None)


def _unfinished(run: Run, scripts: Collection[str]) -> list[Job]:
    query = f"SELECT record FROM mcpsh_jobs WHERE expires IS NULL AND script IN ({_placeholders(scripts)})"
    return sorted((_parse_job(*row) for row in run(query, *scripts)), key=lambda job: job.place_in_line)


def _placeholders(values: Collection[object]) -> str:
    return ", ".join("?" * len(values)) or "NULL"


class StoredOutput(NamedTuple):
    """Output in the store, which is read a page at a time."""

    database: Database
    id: str
    size: int
    is_whole: bool

    def read(self, offset: int, size: int) -> bytes:
        with self.database.transaction(writes=False) as run:
            data = read_text(run, self.id, offset, size)
        if not data and offset < self.size:
            raise Expired
        return data


def share_output(database: Database, output: Readable, caller: str, ttl: float, most_bytes: int) -> None:
    """Copy output from this process's spool to the store, so that any process can page through it."""
    with database.transaction(writes=True) as run:
        now = database.now(run)
        run("DELETE FROM mcpsh_texts WHERE id = ?", output.id)  # left by an attempt that failed halfway
        if not _make_room(run, now, most_bytes - output.size):
            return
        _begin_text(run, output.id, caller, is_output=True)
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


def read_text(run: Run, id: str, offset: int, size: int) -> bytes:
    query = "SELECT stop, data FROM mcpsh_chunks WHERE text = ? AND stop > ? AND stop < ? ORDER BY stop"
    chunks = run(query, id, offset, offset + size + _CHUNK_BYTES)
    skip = offset - (chunks[0][0] - len(chunks[0][1])) if chunks else 0
    return b"".join(data for _, data in chunks)[skip : skip + size]


def _make_room(run: Run, now: float, most_bytes: int) -> bool:
    """Try to shrink the texts to `most_bytes` by deleting finished output, oldest first. Results stay until expiry."""
    run("DELETE FROM mcpsh_texts WHERE expires < ?", now)
    excess = run("SELECT coalesce(sum(size), 0) FROM mcpsh_texts")[0][0] - most_bytes
    spare = "SELECT id, size FROM mcpsh_texts WHERE is_output = 1 AND expires IS NOT NULL ORDER BY expires"
    for id, size in run(spare) if excess > 0 else ():
        run("DELETE FROM mcpsh_texts WHERE id = ?", id)
        if (excess := excess - size) <= 0:
            break
    return bool(excess <= 0)
