"""The job store for one machine: SQLite, and file locks that show whose jobs are still alive.

The process that runs a server's jobs holds a flock on a file in the store's folder, and ID.lock links to that file
for each of its jobs. So a process that can take a job's lock knows that nothing will run the job or report on it.
"""

import fcntl
import os
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from pathlib import Path

from mcpsh.jobs import record
from mcpsh.jobs.database import Sqlite
from mcpsh.jobs.record import ACTIVE, Job
from mcpsh.jobs.store import Store


class LocalStore(Store):
    """Keeps jobs in SQLite."""

    database: Sqlite

    def __init__(self, folder: Path) -> None:
        super().__init__(Sqlite(folder))
        self._folder = folder
        self._lock_file = folder / f"process-{os.urandom(8).hex()}.lock"

    def own_lock(self) -> Path:
        """Return the file of this process's lock, after taking it if this is the first time or it was deleted."""
        with self._explained():
            if not self._lock_file.exists():
                self._folder.mkdir(mode=0o700, parents=True, exist_ok=True)
                for left in self._folder.glob("process-*.lock"):  # by a process that was killed
                    if not _is_held(left):
                        left.unlink(missing_ok=True)
                self._unlock()
                draft = self._lock_file.with_suffix(".new")  # so that nobody finds it before it is held
                self.lock = os.open(draft, os.O_WRONLY | os.O_CREAT, 0o600)
                fcntl.flock(self.lock, fcntl.LOCK_EX)
                draft.rename(self._lock_file)
        return self._lock_file

    def linked(self, id: str, write: Callable[[], Job], lock: Path | None = None) -> Job:
        link = self._folder / f"{id}.lock"
        with self._explained():
            if link.is_symlink() and not _is_held(link):  # by a server that died while it was starting the job
                self.unlink(id)
            link.symlink_to((lock or self.own_lock()).name)
        try:
            return write()
        except BaseException:
            self.unlink(id)
            raise

    def settled(self, jobs: list[Job]) -> list[Job]:
        def settle(job: Job) -> Job:
            if job.state not in ACTIVE or _is_held(self._folder / f"{job.id}.lock"):
                return job
            job = self.change(job.id, record.lost) or job
            self.unlink(job.id)
            return job

        with self._explained():
            return super().settled(list(map(settle, jobs)))

    def unlink(self, id: str) -> None:
        with suppress(OSError):
            os.unlink(self._folder / f"{id}.lock")

    async def close(self) -> None:
        await super().close()
        self._unlock()

    def _unlock(self) -> None:
        if self.lock is not None:
            with suppress(OSError):
                os.unlink(self._lock_file)
            os.close(self.lock)
            self.lock = None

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
