"""Stores jobs in Postgres, for workers on several machines.

procrastinate's queue only wakes a worker: the job's record says what may run. Heartbeats show that a worker is alive.
"""

import math
import re
import time
from collections.abc import Collection, Iterator
from contextlib import contextmanager, suppress
from functools import partial
from pathlib import Path
from typing import Any

import procrastinate
import procrastinate.schema
import psycopg
from procrastinate.exceptions import AlreadyEnqueued, ProcrastinateException
from psycopg.conninfo import conninfo_to_dict, make_conninfo

from mcpsh.jobs import database, record
from mcpsh.jobs.database import CommitUnconfirmed, Database, Run, StoreError
from mcpsh.jobs.record import ACTIVE, Job
from mcpsh.jobs.store import Store

TASK = "mcpsh.run"

_TRANSIENT = psycopg.OperationalError, psycopg.InternalError, ProcrastinateException
_WRITERS_LOCK = 0x6D63707368  # "mcpsh"
_CONNECTION_DEFAULTS = {
    "connect_timeout": 5,
    "keepalives_idle": 10,
    "keepalives_interval": 5,
    "tcp_user_timeout": 30_000,
}
# A process that is frozen in a transaction must not hold up the others for long.
_TIMEOUTS = "SET LOCAL idle_in_transaction_session_timeout = '5s'; SET LOCAL statement_timeout = '20s'"
# Nothing is kept in a session, as a pooler such as PgBouncer may give each transaction another.
CONNECTION_OPTIONS: dict[str, Any] = {"prepare_threshold": None}
# procrastinate keeps no record of its migrations. Tables that have none of ours must be those of its version 3.4.
_FIRST_QUEUE_STEP = "03.04.00_50_post_add_retry_failed_job_procedure.sql"

SILENT_SECONDS = 30.0  # without a heartbeat for this long, a worker counts as dead
_RECONNECT_SECONDS = 10.0  # the time that a worker gets for a heartbeat after an outage


class Postgres(Database):
    """A connection that reconnects when needed, and creates or migrates the tables when it does."""

    _connection: psycopg.Connection[Any] | None

    def __init__(self, url: str) -> None:
        super().__init__()
        try:
            given = conninfo_to_dict(url)
        except psycopg.Error:  # its message may repeat the password
            raise StoreError("URL", "it cannot be read", "Write postgresql://USER@HOST:PORT/DATABASE.") from None
        self.conninfo = make_conninfo(
            url, **{key: value for key, value in _CONNECTION_DEFAULTS.items() if key not in given}
        )
        self.place = f"postgresql://{given.get('host', '')}:{given.get('port', 5432)}/{given.get('dbname', '')}"
        self._queue = procrastinate.App(connector=procrastinate.SyncPsycopgConnector())  # it uses our connection
        self._has_failed = False
        self._reconnected_at = -math.inf

    def now(self, run: Run) -> float:
        return float(run("SELECT extract(epoch FROM clock_timestamp())")[0][0])

    def has_table(self, name: str) -> bool:
        return bool(self._run("SELECT to_regclass(?)", name)[0][0])

    def could_hear_workers(self, run: Run) -> bool:
        """Return whether workers have had time for a heartbeat. The uptime hides a failover or a broken network."""
        [(uptime,)] = run("SELECT extract(epoch FROM clock_timestamp() - pg_postmaster_start_time())")
        return bool(uptime > SILENT_SECONDS) and time.monotonic() - self._reconnected_at > _RECONNECT_SECONDS

    @contextmanager
    def transaction(self, writes: bool) -> Iterator[Run]:
        with self._lock:
            error_type = StoreError
            try:
                with self._connected().transaction():
                    self._run(_TIMEOUTS + f"; SELECT pg_advisory_xact_lock({_WRITERS_LOCK})" * writes)
                    database.check_version(self._run, self.place)
                    yield self._run
                    error_type = CommitUnconfirmed
            except (psycopg.Error, ProcrastinateException) as error:
                self._disconnect()
                self._has_failed = True
                cause = " ".join(str(error.__cause__ or error).split())
                fix = "Check the database, and the URL in --store."
                raise error_type(self.place, cause, fix, isinstance(error, _TRANSIENT)) from None

    def wake_worker(self, job: Job) -> None:
        """Queue the job, inside the current transaction. Only workers with the job's version listen on its queue."""
        assert self._connection
        if job.holder:  # it has waited at a question, and its executor sees its turn come
            return
        with suppress(AlreadyEnqueued), self._connection.transaction():
            task = self._queue.configure_task(
                TASK, queue=job.version, queueing_lock=job.id, connection=self._connection
            )
            task.defer(id=job.id)

    def _run(self, statement: str, *values: object) -> list[Any]:
        assert self._connection
        query = statement.replace("?", "%s") if values else statement
        cursor = self._connection.execute(query.encode(), values or None)
        return cursor.fetchall() if cursor.description else []

    def _connected(self) -> psycopg.Connection[Any]:
        if self._connection:
            with suppress(psycopg.Error):  # the database may have restarted
                self._connection.execute("")
                return self._connection
            self._disconnect()
            self._has_failed = True
        connection = self._connection = psycopg.connect(self.conninfo, autocommit=True, **CONNECTION_OPTIONS)
        if self._has_failed:
            self._has_failed, self._reconnected_at = False, time.monotonic()
        # Looking first lets a role work that may not create tables, and keeps readers from waiting for a writer.
        if self._steps_taken(self._run) < len(database.MIGRATIONS) or self._queue_step() < _queue_steps()[-1].name:
            try:
                with connection.transaction():
                    self._run(f"{_TIMEOUTS}; SET LOCAL statement_timeout = 0")  # a migration may take long
                    self._run("SELECT pg_advisory_xact_lock(?)", _WRITERS_LOCK)
                    self._migrate(self._run)
                    self._migrate_queue()
            except StoreError:
                self._disconnect()
                raise
        return connection

    def _queue_step(self) -> str:
        """Return the name of procrastinate's last migration that we have recorded."""
        rows = self._run("SELECT name FROM mcpsh_queue_steps") if self.has_table("mcpsh_queue_steps") else []
        return max((name for (name,) in rows), default="")

    def _migrate_queue(self) -> None:
        """Create procrastinate's tables, or apply those of its own migrations that they lack."""
        steps, schema = _queue_steps(), self._queue.schema_manager.get_schema()
        last = self._queue_step()
        if not self.has_table("procrastinate_jobs"):
            self._run(schema)
            last = steps[-1].name
        elif not last and self._has_functions(re.findall(r"CREATE FUNCTION (\w+)", schema)):
            last = steps[-1].name
        elif not (last or self._has_functions(["procrastinate_retry_job_v2"])):
            fix = "Apply procrastinate's migrations to them, or give mcpsh a database of its own."
            raise StoreError(self.place, "another program made its tables with a procrastinate older than 3.4", fix)
        for step in steps:
            if step.name > (last or _FIRST_QUEUE_STEP):
                self._run(step.read_text(encoding="utf-8"))
        self._run("CREATE TABLE IF NOT EXISTS mcpsh_queue_steps (name TEXT PRIMARY KEY)")
        self._run("INSERT INTO mcpsh_queue_steps VALUES (?) ON CONFLICT DO NOTHING", steps[-1].name)

    def _has_functions(self, names: list[str]) -> bool:
        query = "SELECT DISTINCT proname FROM pg_proc WHERE proname = ANY(?) AND pg_function_is_visible(oid)"
        return len(self._run(query, names)) == len(set(names))


def _queue_steps() -> list[Path]:
    return sorted(Path(procrastinate.schema.SchemaManager.get_migrations_path()).glob("*.sql"))


class PostgresStore(Store):
    """Leaves jobs in Postgres for `mcpsh worker` processes to take."""

    database: Postgres
    heartbeat_seconds = 2.0

    def __init__(self, url: str) -> None:
        super().__init__(Postgres(url))
        self.on_turn.append(self.database.wake_worker)

    def settled(self, jobs: list[Job]) -> list[Job]:
        jobs = super().settled(jobs)
        if not any(job.state in ACTIVE for job in jobs):
            return jobs
        with self.database.transaction(writes=False) as run:
            now, could_report = self.database.now(run), self.database.could_hear_workers(run)
            offered = run("SELECT versions FROM mcpsh_workers WHERE seen > ?", now - SILENT_SECONDS)
        versions = {version for (words,) in offered for version in words.split()}

        def settle(job: Job) -> Job:
            silence, lacks_worker = now - job.updated, not job.holder and job.version not in versions
            is_over = could_report and silence > SILENT_SECONDS if job.holder else lacks_worker and silence > job.ttl
            if job.state in ACTIVE and (is_over or not (job.holder or job.has_settings)):
                job = self.change(job.id, partial(_abandoned, job.updated)) or job
            return job._replace(lacks_worker=lacks_worker)

        return list(map(settle, jobs))

    def advertise(self, worker: str, versions: Collection[str]) -> None:
        """Record that a worker is alive and takes these versions, and drop what dead workers have left behind."""
        with self.database.transaction(writes=True) as run:
            now = self.database.now(run)
            run("DELETE FROM mcpsh_workers WHERE id = ? OR seen < ?", worker, now - SILENT_SECONDS)
            run("INSERT INTO mcpsh_workers VALUES (?, ?, ?)", worker, " ".join(versions), now)
            run(
                """DELETE FROM procrastinate_jobs WHERE task_name = ?
                    AND NOT EXISTS (SELECT FROM mcpsh_jobs WHERE mcpsh_jobs.id = args->>'id')""",
                TASK,
            )


def _abandoned(last_heard: float, job: Job) -> Job:
    if job.updated != last_heard:
        return job
    return record.restarted_or_lost(job) if job.holder and job.has_settings else record.lost(job)
