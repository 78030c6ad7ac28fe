"""Defines the job store's database interface and migrations, and implements the interface for SQLite."""

import fcntl
import os
import sqlite3
import threading
import time
from abc import ABC, abstractmethod
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, contextmanager, suppress
from pathlib import Path
from typing import Any

from mcpsh.base.errors import McpshError

Run = Callable[..., list[Any]]  # runs a statement, with a ? for each value that follows, and returns its rows

# The steps that build a store. One that has been released never changes; add another. A step that older releases
# cannot work with puts its number in mcpsh_version. After any other, the jobs that they are running still finish.
MIGRATIONS = [
    [
        """CREATE TABLE mcpsh_jobs (
            id TEXT PRIMARY KEY, script TEXT NOT NULL, caller TEXT NOT NULL, state TEXT NOT NULL,
            created DOUBLE PRECISION NOT NULL, expires DOUBLE PRECISION, record TEXT NOT NULL)""",
        "CREATE INDEX mcpsh_jobs_by_expiry ON mcpsh_jobs (expires)",
        "CREATE INDEX mcpsh_jobs_by_caller ON mcpsh_jobs (script, caller, created)",
        # A job's request, output and result, and output that is being paged. Each is kept in chunks.
        """CREATE TABLE mcpsh_texts (
            id TEXT PRIMARY KEY, job TEXT, caller TEXT NOT NULL, is_output INTEGER NOT NULL, size BIGINT NOT NULL,
            is_whole INTEGER NOT NULL, expires DOUBLE PRECISION)""",
        "CREATE INDEX mcpsh_texts_by_job ON mcpsh_texts (job)",
        "CREATE INDEX mcpsh_texts_by_expiry ON mcpsh_texts (expires)",
        """CREATE TABLE mcpsh_chunks (
            text TEXT NOT NULL REFERENCES mcpsh_texts ON DELETE CASCADE, stop BIGINT NOT NULL, data BYTEA NOT NULL,
            PRIMARY KEY (text, stop))""",
        "INSERT INTO mcpsh_version VALUES (1)",
    ],
    [
        # Each requestState that a server has taken back, until it expires.
        "CREATE TABLE mcpsh_used_states (nonce TEXT PRIMARY KEY, expires DOUBLE PRECISION NOT NULL)",
        "CREATE INDEX mcpsh_used_states_by_expiry ON mcpsh_used_states (expires)",
    ],
    [
        "ALTER TABLE mcpsh_jobs ADD COLUMN details TEXT",
        "CREATE INDEX mcpsh_jobs_by_state ON mcpsh_jobs (script, state, caller)",
        "CREATE TABLE mcpsh_workers (id TEXT PRIMARY KEY, versions TEXT NOT NULL, seen DOUBLE PRECISION NOT NULL)",
    ],
]

_BUSY_SECONDS = 10.0
_DATABASE_FILE, _LOCK_FILE = "jobs.db", "opening.lock"


class StoreError(McpshError):
    """A failure of the job store. `is_transient` means that a retry may succeed."""

    def __init__(self, place: str, cause: object, fix: str, is_transient: bool = False) -> None:
        super().__init__(f"the job store {place}: {cause}", fix)
        self.is_transient = is_transient


class CommitUnconfirmed(StoreError):
    """The connection failed during COMMIT, so the transaction may have been stored."""


class Database(ABC):
    """A blocking connection to SQLite or Postgres. It connects on first use, and again after an error."""

    def __init__(self) -> None:
        self._connection: Any = None
        self._lock = threading.Lock()  # held for each transaction

    @abstractmethod
    def transaction(self, writes: bool) -> AbstractContextManager[Run]:
        """Open a transaction, or raise StoreError. Writers take turns, across all processes."""

    @abstractmethod
    def now(self, run: Run) -> float: ...

    @abstractmethod
    def has_table(self, name: str) -> bool:
        """Return whether a table exists. Call it inside a transaction."""

    def shrink(self) -> None:  # noqa: B027
        """Give the space of deleted rows back to the disk, if the database does not do that by itself."""

    def close(self) -> None:
        with self._lock:
            self._disconnect()

    def _disconnect(self) -> None:
        connection, self._connection = self._connection, None
        if connection:
            connection.close()

    def _steps_taken(self, run: Run) -> int:
        tables = [table for table in ("mcpsh_version", "mcpsh_steps") if self.has_table(table)]
        return max((number for table in tables for (number,) in run(f"SELECT * FROM {table}")), default=0)

    def _migrate(self, run: Run) -> None:
        """Take the missing steps. Call it in a write transaction, so that a failure changes nothing."""
        run("CREATE TABLE IF NOT EXISTS mcpsh_version (version INTEGER NOT NULL)")
        run("CREATE TABLE IF NOT EXISTS mcpsh_steps (step INTEGER NOT NULL)")
        taken = self._steps_taken(run)
        for number, step in enumerate(MIGRATIONS[taken:], taken + 1):
            for statement in step:
                run(statement)
            run("INSERT INTO mcpsh_steps VALUES (?)", number)


def check_version(run: Run, place: str) -> None:
    """Raise StoreError if a newer mcpsh has changed the store in a way that this one cannot work with."""
    if (version := run("SELECT max(version) FROM mcpsh_version")[0][0]) > len(MIGRATIONS):
        cause = f"it is of version {version}, and this mcpsh knows only up to {len(MIGRATIONS)}"
        raise StoreError(place, cause, "Upgrade mcpsh, or give it another --store.")


def is_a_store(folder: Path) -> bool:
    return os.path.exists(folder / _DATABASE_FILE) and os.path.exists(folder / _LOCK_FILE)


class Sqlite(Database):
    """The database for one machine: a SQLite file in a private folder."""

    _connection: sqlite3.Connection | None

    def __init__(self, folder: Path) -> None:
        super().__init__()
        self.folder = folder
        self._file = folder / _DATABASE_FILE
        self._opened: os.stat_result | None = None

    def now(self, run: Run) -> float:
        return time.time()

    def has_table(self, name: str) -> bool:
        return bool(self._run("SELECT 1 FROM sqlite_master WHERE name = ?", name))

    def shrink(self) -> None:
        with self._lock, suppress(sqlite3.Error, OSError):  # it takes a moment with no other writer, and some room
            self._connected().executescript("VACUUM; PRAGMA wal_checkpoint(TRUNCATE)")

    @contextmanager
    def transaction(self, writes: bool) -> Iterator[Run]:
        with self._lock:
            try:
                connection = self._connected()
                with connection:
                    connection.execute("BEGIN IMMEDIATE" if writes else "BEGIN")
                    check_version(self._run, str(self._file))
                    yield self._run
            except (sqlite3.Error, OSError) as error:
                self._disconnect()
                raise self.explained(error) from None

    def explained(self, error: Exception) -> StoreError:
        """Convert an error to a StoreError that has a fix."""
        name = getattr(error, "sqlite_errorname", "")
        if name.startswith("SQLITE_BUSY"):
            return StoreError(str(self._file), error, "Find the process that holds it.", is_transient=True)
        fix = "Check its permissions and its disk's space."
        if name.startswith(("SQLITE_CORRUPT", "SQLITE_NOTADB")):
            fix = "Move the file away; its jobs go with it."
        return StoreError(str(self._file), error, f"{fix} --store names another folder.")

    def _run(self, statement: str, *values: object) -> list[Any]:
        assert self._connection
        return self._connection.execute(statement, values).fetchall()

    def _connected(self) -> sqlite3.Connection:
        with suppress(FileNotFoundError):  # if the file was moved, no other process would find our new jobs in it
            if self._connection and self._opened and os.path.samestat(self._opened, self._file.stat()):
                return self._connection
        self._disconnect()
        self.folder.mkdir(mode=0o700, parents=True, exist_ok=True)
        # SQLite does not wait for a change of journal mode, so processes that start together take turns.
        with open(self.folder / _LOCK_FILE, "wb", opener=lambda path, flags: os.open(path, flags, 0o600)) as turn:
            if not self._file.exists():
                fcntl.flock(turn, fcntl.LOCK_EX)
            if not self._file.exists():
                self._create()
        self._opened = self._file.stat()
        connection = self._connection = self._open(self._file)
        if self._steps_taken(self._run) < len(MIGRATIONS):
            with connection:
                connection.execute("BEGIN IMMEDIATE")
                self._migrate(self._run)
        return connection

    def _create(self) -> None:
        """Build the database under a temporary name, so that it is private and complete as soon as it exists."""
        draft = self._file.with_suffix(".new")
        os.close(os.open(draft, os.O_WRONLY | os.O_CREAT | os.O_TRUNC, 0o600))
        connection = self._connection = self._open(draft)
        with connection:
            connection.execute("BEGIN")
            self._migrate(self._run)
        connection.execute("PRAGMA journal_mode = WAL")
        self._disconnect()
        for suffix in ("-wal", "-shm"):  # SQLite would mistake those left by a moved database for this one's
            Path(f"{self._file}{suffix}").unlink(missing_ok=True)
        draft.rename(self._file)

    @staticmethod
    def _open(file: Path) -> sqlite3.Connection:
        connection = sqlite3.connect(file, timeout=_BUSY_SECONDS, isolation_level=None, check_same_thread=False)
        connection.execute("PRAGMA foreign_keys = ON")
        return connection
