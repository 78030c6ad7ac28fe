"""On one machine each job has a runner of its own: a detached process that is the host of that one call.

Its proof of life is a flock, which is taken before the job is stored and handed down to it. So whoever can take that
lock knows that no runner is left, and is the only one to act on it.
"""

import fcntl
import hashlib
import json
import os
import pickle
import subprocess
import sys
from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager
from functools import partial
from pathlib import Path
from typing import NamedTuple

from mcpsh.base.jsontext import Json
from mcpsh.calls.loaded import LoadedScript
from mcpsh.config.resolving import Config, ScriptConfig, for_scripts
from mcpsh.jobs import record
from mcpsh.jobs.database import Sqlite
from mcpsh.jobs.record import Job
from mcpsh.jobs.store import Store
from mcpsh.script.specs import ToolSpec

_RUNNER = "mcpsh.server.job_runner"


class WorkerConfig(NamedTuple):
    """What a runner is told, through a pipe, as it holds secrets."""

    config: Config  # with the one script
    content: bytes
    folder: Path


class Runners:
    def __init__(self, folder: Path, known: Callable[[], Mapping[str, WorkerConfig]]) -> None:
        """`known` gives the orders for each version that this process can start."""
        self._database = Sqlite(folder)
        self.store = Store(self._database)
        self._known = known

    @staticmethod
    def script_name(served: ScriptConfig, script: LoadedScript) -> str:
        return json.dumps([str(script.path), served.prefix])

    @staticmethod
    def version(served: ScriptConfig, script: LoadedScript, entry: ToolSpec) -> str:
        """A runner inherits its server's directory and settings, so those are part of what is run."""
        secret = {env.name for env in script.spec.env_of(entry) if env.may_be_secret}
        values = {name: value for name, value in script.settings_of(entry).items() if name not in secret}
        return hashlib.sha256(
            json.dumps([script.fingerprint, served.prefix, str(script.cwd), values]).encode()
        ).hexdigest()[:32]

    def submit(self, job: Job, request: Json, most_unfinished: int) -> Job:
        with self._lock_of(job.id) as lock:
            assert lock is not None
            try:
                job = self.store.add(job, request, most_unfinished)
            except BaseException:
                self.forget(job.id)
                raise
            self._start(job, lock)
        return job

    def settled(self, job: Job) -> Job:
        """As it is, unless its runner is gone."""
        if job.is_final:
            return job
        with self._lock_of(job.id) as lock:
            if lock is None:
                return job
            job = self.store.change(job.id, partial(record.abandoned, job.version in self._known())) or job
            if job.is_final:
                self.forget(job.id)
            else:
                self._start(job, lock)
        return job

    def forget(self, id: str) -> None:
        (self._database.folder / f"{id}.lock").unlink(missing_ok=True)

    @contextmanager
    def _lock_of(self, id: str) -> Iterator[int | None]:
        """Its descriptor, or None if another has it."""
        try:
            self._database.folder.mkdir(mode=0o700, parents=True, exist_ok=True)
            descriptor = os.open(self._database.folder / f"{id}.lock", os.O_WRONLY | os.O_CREAT, 0o600)
        except OSError as error:
            raise self._database.explained(error) from None
        try:
            try:
                fcntl.flock(descriptor, fcntl.LOCK_EX | fcntl.LOCK_NB)
            except BlockingIOError:
                yield None
            else:
                yield descriptor
        finally:
            os.close(descriptor)

    def _start(self, job: Job, lock: int) -> None:
        """The process forks and exits at once. If it cannot start, the lock is free, and the next look tries again."""
        try:
            subprocess.run(
                [sys.executable, "-P", "-X", "utf8", "-m", _RUNNER, job.id, str(lock)],
                input=pickle.dumps(self._known()[job.version]),
                stdout=subprocess.DEVNULL,
                stderr=subprocess.DEVNULL,
                pass_fds=[lock],
                env=for_scripts(os.environ),
                start_new_session=True,
            )
        except (OSError, KeyError):  # no process to be had, or a reload has just replaced that version
            return
