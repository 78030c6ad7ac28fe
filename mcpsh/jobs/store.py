"""The store's long values: requests, results and output. Each is a row of its own, and its chunks.

Keeps job records and their texts, in the same SQL for both databases.

The methods block. `Store.run` calls them one at a time in a thread, so a store that is stuck holds up nothing else.
"""

import json
import math
from collections import Counter
from collections.abc import Callable, Collection, Iterator
from functools import partial
from typing import NamedTuple, ParamSpec, TypeVar

import anyio
from anyio import to_thread

from mcpsh.base.jsontext import Json
from mcpsh.calls.paging import Expired, Readable
from mcpsh.config.kinds import OWNER
from mcpsh.jobs.database import Database, Run, StoreError
from mcpsh.jobs.record import Ended, Job, State

_CHUNK_BYTES = 2**18
_COPIED_AT_ONCE = 2**22  # in one transaction, for which other writers wait


def begin_text(run: Run, id: str, caller: str, job: str | None = None, is_output: bool = False) -> str:
    run("INSERT INTO mcpsh_texts VALUES (?, ?, ?, ?, 0, 1, NULL)", id, job, caller, int(is_output))
    return id


def append_text(run: Run, id: str, data: bytes) -> None:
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


def make_room(run: Run, now: float, most_bytes: int) -> bool:
    """The output of what has finished goes first, oldest first. A result stays until it expires."""
    run("DELETE FROM mcpsh_texts WHERE expires < ?", now)
    excess = run("SELECT coalesce(sum(size), 0) FROM mcpsh_texts")[0][0] - most_bytes
    spare = "SELECT id, size FROM mcpsh_texts WHERE is_output = 1 AND expires IS NOT NULL ORDER BY expires"
    for id, size in run(spare) if excess > 0 else ():
        run("DELETE FROM mcpsh_texts WHERE id = ?", id)
        if (excess := excess - size) <= 0:
            break
    return bool(excess <= 0)


def share_output(database: Database, output: Readable, caller: str, ttl: float, most_bytes: int) -> None:
    """Copy output from this process's spool, so that any other can page through it."""
    with database.transaction(writes=True) as run:
        now = database.now(run)
        run("DELETE FROM mcpsh_texts WHERE id = ?", output.id)  # from a try that failed halfway
        if not make_room(run, now, most_bytes - output.size):
            return
        begin_text(run, output.id, caller, is_output=True)
        run("UPDATE mcpsh_texts SET expires = ?, is_whole = 0 WHERE id = ?", now + ttl, output.id)
    for start in range(0, output.size, _COPIED_AT_ONCE):
        with database.transaction(writes=True) as run:
            append_text(run, output.id, output.read(start, _COPIED_AT_ONCE))
            if start + _COPIED_AT_ONCE >= output.size:
                run("UPDATE mcpsh_texts SET is_whole = ? WHERE id = ?", int(output.is_whole), output.id)


class StoredOutput(NamedTuple):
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


def find_output(database: Database, id: str, caller: str) -> StoredOutput:
    """Raises Expired."""
    query = """SELECT size, is_whole FROM mcpsh_texts
        WHERE id = ? AND caller = ? AND is_output = 1 AND (expires IS NULL OR expires >= ?)"""
    with database.transaction(writes=False) as run:
        for size, is_whole in run(query, id, caller, database.now(run)):
            return StoredOutput(database, id, size, bool(is_whole))
    raise Expired


P = ParamSpec("P")
T = TypeVar("T")

MOST_BYTES = 2**30
MOST_JOBS_KEPT = 100_000


class NoRoom(Exception):
    """Its message is a reason, for the model."""


class Store:
    def __init__(self, database: Database, on_queued: Callable[[Job], None] = lambda job: None) -> None:
        """`on_queued` is called inside the transaction, for each job that can now start."""
        self.database = database
        self._on_queued = on_queued
        self._thread = anyio.CapacityLimiter(1)

    async def run(self, method: Callable[P, T], *arguments: P.args, **keywords: P.kwargs) -> T:
        """Raises StoreError."""
        return await to_thread.run_sync(partial(method, *arguments, **keywords), limiter=self._thread)

    def add(self, job: Job, request: Json, most_unfinished: int) -> Job:
        """Raises NoRoom."""
        data = json.dumps(request).encode()
        with self.database.transaction(writes=True) as run:
            now = self.database.now(run)
            run("DELETE FROM mcpsh_jobs WHERE expires < ?", now)
            [(kept,)] = run("SELECT count(*) FROM mcpsh_jobs")
            unfinished = _unfinished(run, [job.script])
            if len(unfinished) >= _room_for(job.caller, unfinished, most_unfinished):
                raise NoRoom(f"{len(unfinished)} jobs are already running or waiting")
            if not make_room(run, now, MOST_BYTES - len(data)) or kept >= MOST_JOBS_KEPT:
                raise NoRoom("the store of jobs is full")
            job = job._replace(created=now, updated=now, turn=_next_turn(job, unfinished))
            values = job.id, job.script, job.caller, job.state, now, json.dumps(job._asdict())
            run(
                "INSERT INTO mcpsh_jobs (id, script, caller, state, created, record) VALUES (?, ?, ?, ?, ?, ?)", *values
            )
            append_text(run, begin_text(run, f"{job.id}.request", job.caller, job.id), data)
            begin_text(run, job.id, job.caller, job.id, is_output=True)
            self._on_queued(job)
        return job

    def get(self, id: str) -> Job | None:
        """Unless it has expired."""
        with self.database.transaction(writes=False) as run:
            job, now = _find(run, id), self.database.now(run)
        return job if job and (job.expires or now) >= now else None

    def latest(self, scripts: Collection[str], caller: str | None, most: int) -> list[Job]:
        """With no `caller`, everyone's."""
        whose, values = ("AND caller = ?", [*scripts, caller]) if caller else ("", [*scripts])
        with self.database.transaction(writes=False) as run:
            query = f"""SELECT record FROM mcpsh_jobs WHERE script IN ({_marks(scripts)}) {whose}
                AND (expires IS NULL OR expires >= ?) ORDER BY expires IS NULL DESC, created DESC LIMIT ?"""
            return [_job(*row) for row in run(query, *values, self.database.now(run), most)]

    def unfinished(self, scripts: Collection[str]) -> list[Job]:
        with self.database.transaction(writes=False) as run:
            return _unfinished(run, scripts)

    def document(self, id: str, name: str) -> Json | None:
        """A job's `request` or its `result`."""
        with self.database.transaction(writes=False) as run:
            data = read_text(run, f"{id}.{name}", 0, MOST_BYTES)
        document: Json | None = json.loads(data) if data else None
        return document

    def claim(self, id: str, holder: str) -> Job | None:
        """Start it, if its slot has room and its turn has come. None if it is not this holder's to start any more."""
        with self.database.transaction(writes=True) as run:
            job = _find(run, id)
            if not job or job.is_final or job.holder not in (None, holder):
                return None
            if job.state == State.QUEUED and job in _free_to_start(_unfinished(run, [job.script])):
                return self._write(run, job, job._replace(state=State.RUNNING, holder=holder, responses={}))
            return job

    def change(self, id: str, change: Callable[[Job], Job], ended: Ended | None = None) -> Job | None:
        """`ended` is stored if the change completes the job. A job that is final stays as it is."""
        with self.database.transaction(writes=True) as run:
            job = _find(run, id)
            if not job or job.is_final or (changed := change(job)) is job:
                return job
            if ended and changed.state == State.COMPLETED:
                result = begin_text(run, f"{id}.result", job.caller, id)
                append_text(run, result, json.dumps(ended.to_json()).encode())
            return self._write(run, job, changed)

    def report(self, id: str, holder: str, progress: Json | None, offset: int, output: bytes) -> Job | None:
        """A sign of life, with the output from `offset` on. Sending the same again does no harm."""
        with self.database.transaction(writes=True) as run:
            job = _find(run, id)
            if not job or not job.is_held_by(holder):
                return job
            append_text(run, id, output[job.output_size - offset :])
            size = max(job.output_size, offset + len(output))
            return self._write(run, job, job._replace(progress=progress, output_size=size))

    def remind(self, scripts: Collection[str]) -> None:
        """For whoever was to start a job, and died first."""
        with self.database.transaction(writes=True) as run:
            self._announce_turns(run, scripts)

    def _write(self, run: Run, old: Job, job: Job) -> Job:
        job = job._replace(updated=self.database.now(run))
        values = job.state, job.expires, json.dumps(job._asdict()), job.id
        run("UPDATE mcpsh_jobs SET state = ?, expires = ?, record = ? WHERE id = ?", *values)
        if job.is_final:
            run("DELETE FROM mcpsh_texts WHERE id = ?", f"{job.id}.request")
            run("UPDATE mcpsh_texts SET expires = ? WHERE job = ?", job.expires, job.id)
        if job.state != old.state and job.state != State.RUNNING:
            self._announce_turns(run, [job.script], job.slot)
        return job

    def _announce_turns(self, run: Run, scripts: Collection[str], slot: str | None = None) -> None:
        for job in _free_to_start(_unfinished(run, scripts)):
            if slot in (None, job.slot) and not job.holder:
                self._on_queued(job)


def _room_for(caller: str, unfinished: list[Job], most: int) -> int:
    """The last eighth is kept for named callers who have fewer than that."""
    reserved = 0 if caller == OWNER else math.ceil(most / 8)
    return most - reserved if sum(job.caller == caller for job in unfinished) >= reserved else most


def _next_turn(new: Job, unfinished: list[Job]) -> int:
    """The one after its caller's last, or else the one that is now being served."""
    rivals = [job for job in unfinished if job.slot == new.slot]
    own = [job.turn + 1 for job in rivals if job.caller == new.caller]
    return max(own) if own else min((job.turn for job in rivals), default=0)


def _free_to_start(unfinished: list[Job]) -> Iterator[Job]:
    """One of another version may be waiting for a worker that never comes, so it holds no place in the queue."""
    running = Counter((job.script, job.slot) for job in unfinished if job.state == State.RUNNING)
    ahead: Counter[tuple[str, str, str]] = Counter()
    for job in unfinished:
        if job.state == State.QUEUED:
            if running[job.script, job.slot] + ahead[job.script, job.slot, job.version] < job.concurrency:
                yield job
            ahead[job.script, job.slot, job.version] += 1


def _job(record: str) -> Job:
    try:
        return Job(**json.loads(record))
    except (ValueError, TypeError) as error:
        raise StoreError(
            "has a damaged record", error, "Delete its row in mcpsh_jobs, or give another --store."
        ) from None


def _find(run: Run, id: str) -> Job | None:
    return next((_job(*row) for row in run("SELECT record FROM mcpsh_jobs WHERE id = ?", id)), None)


def _unfinished(run: Run, scripts: Collection[str]) -> list[Job]:
    query = f"SELECT record FROM mcpsh_jobs WHERE expires IS NULL AND script IN ({_marks(scripts)})"
    return sorted((_job(*row) for row in run(query, *scripts)), key=lambda job: job.place_in_line)


def _marks(values: Collection[object]) -> str:
    return ", ".join("?" * len(values)) or "NULL"
