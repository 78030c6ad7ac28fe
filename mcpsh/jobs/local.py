"""The job backend for one machine: a SQLite store, and file locks that show whose jobs are still alive.

The process that runs a server's jobs holds a flock on a file in the store's folder, and ID.lock links to that file
for each of its jobs. So a process that can take a job's lock knows that nothing will run the job or report on it.
"""

import fcntl
import json
import os
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from pathlib import Path

from mcpsh.config.resolving import ScriptConfig, real_path
from mcpsh.jobs import record
from mcpsh.jobs.backend import Backend
from mcpsh.jobs.database import Sqlite
from mcpsh.jobs.record import ACTIVE, Job
from mcpsh.jobs.store import Store
from mcpsh.loading.script import LoadedScript
from mcpsh.script.specs import ScriptSpec


class LocalBackend(Backend):
    """Keeps jobs in SQLite."""

    def __init__(self, folder: Path) -> None:
        self.database = Sqlite(folder)
        self.store = Store(self.database)
        self._lock: int | None = None  # the descriptor of this process's lock, once it has had a job
        self._folder = folder
        self._lock_name = f"process-{os.urandom(8).hex()}.lock"

    def script_name(self, served: ScriptConfig, spec: ScriptSpec) -> str:
        return json.dumps([str(real_path(served.path)), served.prefix])

    def own_lock(self) -> str:
        """Return the name of this process's lock, after taking it if this is the first time or it was deleted."""
        with self._explained():
            if not (self._folder / self._lock_name).exists():
                self._folder.mkdir(mode=0o700, parents=True, exist_ok=True)
                for left in self._folder.glob("process-*.lock"):  # by a process that was killed
                    if not _is_held(left):
                        left.unlink(missing_ok=True)
                self.close()
                draft = self._folder / f"{self._lock_name}.new"  # so that nobody finds it before it is held
                self._lock = os.open(draft, os.O_WRONLY | os.O_CREAT, 0o600)
                fcntl.flock(self._lock, fcntl.LOCK_EX)
                draft.rename(self._folder / self._lock_name)
        return self._lock_name

    def share_lock(self, script: LoadedScript) -> None:
        """Have a shell's processes keep our lock if we die, so that a job's slot is not free while its tool runs."""
        if self._lock is not None:
            script.shell.hold_until_gone(self._lock)

    def linked(self, id: str, write: Callable[[], Job], lock_name: str | None = None) -> Job:
        link = self._folder / f"{id}.lock"
        with self._explained():
            if link.is_symlink() and not _is_held(link):  # by a server that died while it was starting the job
                self.unlink(id)
            link.symlink_to(lock_name or self.own_lock())
        try:
            return write()
        except BaseException:
            self.unlink(id)
            raise

    def settled(self, jobs: list[Job]) -> list[Job]:
        """Return the jobs, after marking as lost those whose process has died."""

        def settle(job: Job) -> Job:
            if job.state not in ACTIVE or _is_held(self._folder / f"{job.id}.lock"):
                return job
            job = self.store.change(job.id, record.lost) or job
            self.unlink(job.id)
            return job

        with self._explained():
            return list(map(settle, jobs))

    def unlink(self, id: str) -> None:
        with suppress(OSError):
            os.unlink(self._folder / f"{id}.lock")

    def close(self) -> None:
        if self._lock is not None:
            with suppress(OSError):
                os.unlink(self._folder / self._lock_name)
            os.close(self._lock)
            self._lock = None

    @contextmanager
    def _explained(self) -> Iterator[None]:
        try:
            yield
        except OSError as error:
            raise self.database.explained(error) from None


def _is_held(lock: Path) -> bool:
    try:
        with open(lock, "rb", buffering=0) as file:
            fcntl.flock(file, fcntl.LOCK_SH | fcntl.LOCK_NB)
    except FileNotFoundError:
        return False
    except BlockingIOError:
        return True
    return False
