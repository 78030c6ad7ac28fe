"""Stores jobs in Postgres, for workers on several machines.

procrastinate's queue only wakes a worker: the job's record says what may run. Heartbeats show that a worker is alive.
"""

import hashlib
import json
import math
import re
import time
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from functools import lru_cache
from typing import Any

import procrastinate
import psycopg
from procrastinate.exceptions import AlreadyEnqueued, ProcrastinateException
from psycopg.conninfo import conninfo_to_dict, make_conninfo

from mcpsh.base.jsontext import Json
from mcpsh.config.resolving import ScriptConfig
from mcpsh.jobs import database, record
from mcpsh.jobs.database import CommitUnconfirmed, Database, Run, StoreError
from mcpsh.jobs.record import Job
from mcpsh.jobs.store import Store
from mcpsh.loading.script import LoadedScript
from mcpsh.script.specs import ToolSpec
from mcpsh.script.syntax import SyntaxTree, text_of

TASK = "mcpsh.run"

_WRITERS_LOCK = 0x6D63707368  # "mcpsh"
_CONNECTION_DEFAULTS = {
    "connect_timeout": 5,
    "keepalives_idle": 10,
    "keepalives_interval": 5,
    "tcp_user_timeout": 30_000,
}
# A process that is frozen in a transaction must not hold up the others for long.
_SESSION_TIMEOUTS = "SET idle_in_transaction_session_timeout = '5s'; SET statement_timeout = '20s'"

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

    def uptime(self, run: Run) -> float:
        return float(run("SELECT extract(epoch FROM clock_timestamp() - pg_postmaster_start_time())")[0][0])

    def seconds_since_outage(self) -> float:
        """Return the time since this process reconnected. The uptime hides a failover or a broken network."""
        return time.monotonic() - self._reconnected_at

    @contextmanager
    def transaction(self, writes: bool) -> Iterator[Run]:
        with self._lock:
            error_type = StoreError
            try:
                with self._connected().transaction():
                    if writes:
                        self._run("SELECT pg_advisory_xact_lock(?)", _WRITERS_LOCK)
                    database.check_version(database.version(self._run), self.place)
                    yield self._run
                    error_type = CommitUnconfirmed
            except (psycopg.Error, ProcrastinateException) as error:
                self._disconnect()
                self._has_failed = True
                cause = " ".join(str(error.__cause__ or error).split())
                is_transient = isinstance(
                    error, psycopg.OperationalError | psycopg.InternalError | ProcrastinateException
                )
                raise error_type(
                    self.place, cause, "Check the database, and the URL in --store.", is_transient
                ) from None

    def wake_worker(self, job: Job) -> None:
        """Queue the job, inside the current transaction. Only workers with the job's version listen on its queue."""
        assert self._connection
        with suppress(AlreadyEnqueued), self._connection.transaction():
            task = self._queue.configure_task(
                TASK, queue=job.version, queueing_lock=job.id, connection=self._connection
            )
            task.defer(id=job.id)

    def _run(self, statement: str, *values: object) -> list[Any]:
        assert self._connection
        cursor = self._connection.execute(statement.replace("?", "%s").encode(), values or None)
        return cursor.fetchall() if cursor.description else []

    def _connected(self) -> psycopg.Connection[Any]:
        if self._connection:
            with suppress(psycopg.Error):  # the database may have restarted
                self._connection.execute("")
                return self._connection
            self._disconnect()
            self._has_failed = True
        connection = self._connection = psycopg.connect(self.conninfo, autocommit=True)
        if self._has_failed:
            self._has_failed, self._reconnected_at = False, time.monotonic()
        connection.execute(_SESSION_TIMEOUTS)
        # Looking first lets a role work that may not create tables, and keeps readers from waiting for a writer.
        if not self._has_table("mcpsh_version") or database.version(self._run) < len(database.MIGRATIONS):
            with connection.transaction():
                self._run("SELECT pg_advisory_xact_lock(?)", _WRITERS_LOCK)
                self._run("SET LOCAL statement_timeout = 0")  # a migration may take long
                database.bring_up_to_date(self._run, self.place)
                if not self._has_table("procrastinate_jobs"):
                    connection.execute(self._queue.schema_manager.get_schema().encode())
        return connection

    def _has_table(self, name: str) -> bool:
        return bool(self._run("SELECT to_regclass(?)", name)[0][0])


class Workers:
    """The job backend that leaves jobs in Postgres for `mcpsh worker` processes to take."""

    def __init__(self, url: str) -> None:
        self.database = Postgres(url)
        self.store = Store(self.database, self.database.wake_worker)

    @staticmethod
    def script_name(served: ScriptConfig, script: LoadedScript) -> str:
        """Return a name for the script that, unlike its path, is the same on every machine."""
        return json.dumps([script.spec.header.name, served.prefix])

    @staticmethod
    def version(served: ScriptConfig, script: LoadedScript, tool: ToolSpec) -> str:
        """Return a digest of the tool's function, the functions that it names, and its schemas.

        It covers the whole script if that cannot be parsed. Databases store it, so the formula must not change.
        """
        functions = _function_texts("\n".join(line for source in script.sources.values() for line in source.lines))
        names = [tool.function] if tool.function in functions else []
        for name in names:  # the list grows during the loop
            names += [
                word
                for word in dict.fromkeys(re.findall(r"[\w:.-]+", functions[name]))
                if word in functions and word not in names
            ]
        code = [*map(functions.get, names), *script.sandbox_terms] if names else script.fingerprint
        schemas = tool.input.written, tool.output and tool.output.written
        return hashlib.sha256(
            json.dumps([Workers.script_name(served, script), tool.name, code, schemas]).encode()
        ).hexdigest()[:32]

    def submit(self, job: Job, request: Json, most_unfinished: int) -> Job:
        """Store the job. Raise CommitUnconfirmed if there is no telling whether it was stored."""
        try:
            return self.store.add(job, request, most_unfinished)
        except CommitUnconfirmed as error:
            try:  # a write waits for the unconfirmed transaction to end
                stored = self.store.change(job.id, lambda same: same)
            except StoreError:
                raise error from None
            return stored or self.store.add(job, request, most_unfinished)

    def settled(self, job: Job) -> Job:
        """Return the job. If its worker has gone silent, or none ever took it, first mark it abandoned."""
        if job.is_final:
            return job
        with self.database.transaction(writes=False) as run:
            silence = self.database.now(run) - job.updated
            uptime = self.database.uptime(run)
        # No worker could send a heartbeat while the database was down.
        could_report = uptime > SILENT_SECONDS and self.database.seconds_since_outage() > _RECONNECT_SECONDS
        if not (could_report and silence > SILENT_SECONDS if job.holder else silence > job.ttl):
            return job

        def abandon(now: Job) -> Job:
            return record.abandoned(bool(now.holder), now) if now.updated == job.updated else now

        return self.store.change(job.id, abandon) or job


@lru_cache(4)
def _function_texts(code: str) -> dict[str, str]:
    """Return the text of all the definitions of each function, or nothing if the code has a parse error."""
    tree = SyntaxTree.of_text(code)
    texts: dict[str, str] = {}
    for _, node, _ in () if any(root.has_error for root in tree.roots.values()) else tree.definitions:
        if name := text_of(node.child_by_field_name("name")):  # whole, even if it has a [
            texts[name] = texts.get(name, "") + text_of(node)
    return texts
