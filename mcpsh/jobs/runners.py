"""Runs each job of a SQLite store in its own detached process, called a runner.

A runner holds a flock, which is taken before the job is stored and then inherited. So a process that gets the lock
knows that the runner has died, and is the only one to act on that.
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
from mcpsh.config.resolving import Config, ScriptConfig, for_scripts
from mcpsh.jobs import record
from mcpsh.jobs.database import Sqlite
from mcpsh.jobs.record import Job
from mcpsh.jobs.store import Store
from mcpsh.loading.script import LoadedScript
from mcpsh.script.specs import ToolSpec

_RUNNER_MODULE = "mcpsh.server.job_runner"


class WorkerConfig(NamedTuple):
    """What a runner needs to load its script. It is sent through a pipe, as it holds secrets."""

    config: Config  # with only the job's script
    content: bytes
    folder: Path


class Runners:
    """The job backend for one machine. `known` returns a config for each version that this process can start."""

    def __init__(self, folder: Path, known: Callable[[], Mapping[str, WorkerConfig]]) -> None:
        self._database = Sqlite(folder)
        self.store = Store(self._database)
        self._configs = known

    @staticmethod
    def script_name(served: ScriptConfig, script: LoadedScript) -> str:
        return json.dumps([str(script.path), served.prefix])

    @staticmethod
    def version(served: ScriptConfig, script: LoadedScript, tool: ToolSpec) -> str:
        """Hash all that decides what a job does, including the directory and settings that its runner inherits."""
        secret = {env.name for env in script.spec.env_of(tool) if env.may_be_secret}
        values = {name: value for name, value in script.settings_of(tool).items() if name not in secret}
        return hashlib.sha256(
            json.dumps([script.fingerprint, served.prefix, str(script.cwd), values]).encode()
        ).hexdigest()[:32]

    def submit(self, job: Job, request: Json, most_unfinished: int) -> Job:
        with self._try_lock(job.id) as lock:
            assert lock is not None
            try:
                job = self.store.add(job, request, most_unfinished)
            except BaseException:
                self.forget(job.id)
                raise
            self._start(job, lock)
        return job

    def settled(self, job: Job) -> Job:
        """Return the job. If its runner has died, first restart it or mark it lost."""
        if job.is_final:
            return job
        with self._try_lock(job.id) as lock:
            if lock is None:
                return job
            job = self.store.change(job.id, partial(record.abandoned, job.version in self._configs())) or job
            if job.is_final:
                self.forget(job.id)
            else:
                self._start(job, lock)
        return job

    def forget(self, id: str) -> None:
        """Delete a job's lock file."""
        (self._database.folder / f"{id}.lock").unlink(missing_ok=True)

    @contextmanager
    def _try_lock(self, id: str) -> Iterator[int | None]:
        """Take a job's lock and yield its descriptor, or yield None if it is already held."""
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
        """Start a runner, which detaches at once. On failure the lock is freed, so the next `settled` tries again."""
        try:
            subprocess.run(
                [sys.executable, "-P", "-X", "utf8", "-m", _RUNNER_MODULE, job.id, str(lock)],
                input=pickle.dumps(self._configs()[job.version]),
                stdout=subprocess.DEVNULL,
                stderr=subprocess.DEVNULL,
                pass_fds=[lock],
                env=for_scripts(os.environ),
                start_new_session=True,
            )
        except (OSError, KeyError):  # the fork failed, or a reload has just replaced that version
            return
