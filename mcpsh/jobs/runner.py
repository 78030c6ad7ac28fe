"""`JobRunner`: the jobs that this process is running or has queued, each on the load of the script that accepted it."""

import asyncio
import logging
import os
from collections.abc import Coroutine
from contextlib import ExitStack
from typing import TYPE_CHECKING, Any, TypeVar

from mcpsh.base.log import describe
from mcpsh.calls.context import Services
from mcpsh.jobs.executor import JobExecutor, Work, call_as_job
from mcpsh.jobs.local import LocalBackend
from mcpsh.jobs.record import Job, JobResult
from mcpsh.jobs.watcher import Watcher
from mcpsh.loading.script import LoadedScript, Tool

if TYPE_CHECKING:
    from mcpsh.jobs.postgres import PostgresBackend

T = TypeVar("T")


class JobRunner:
    """Gives each job an executor and a task. A server does not exit while it has any."""

    def __init__(self, server: Services, backend: "LocalBackend | PostgresBackend", watcher: Watcher, key: str) -> None:
        """`key` opens the secret arguments of jobs."""
        self.executors: dict[str, JobExecutor] = {}  # by the job's id
        self.tasks: set[asyncio.Task[Any]] = set()
        self._server = server
        self._backend = backend
        self._watcher = watcher
        self._key = key
        self._is_interrupted = False

    def run(self, job: Job, tool: Tool, waits: bool = True) -> asyncio.Task[None]:
        """Run a queued job when its turn comes or, unless it `waits`, only if its turn has come."""

        async def work(executor: JobExecutor) -> JobResult | None:
            if not await executor.claim(waits):
                return None
            hold_lock(tool.script)
            return await call_as_job(self._server, tool, executor, self._key, hold_lock)

        def hold_lock(script: LoadedScript) -> None:
            if isinstance(self._backend, LocalBackend) and self._backend.lock is not None:
                script.shell.hold_until_gone(self._backend.lock)  # if we die, the slot waits for the tool's end

        lease = ExitStack()
        lease.enter_context(tool.script)
        task = self.execute(job, os.urandom(8).hex(), work)
        task.add_done_callback(lambda _: lease.close())
        return task

    def execute(self, job: Job, holder: str, work: Work) -> asyncio.Task[None]:
        backend = self._backend
        executor = self.executors[job.id] = JobExecutor(job, holder, backend.store, self._watcher, self._server.log)
        executor.is_interrupted = self._is_interrupted

        async def execute() -> None:
            try:
                await executor.run(work, backend.heartbeat_seconds)
            except Exception as error:  # it will be found lost, and the other jobs go on
                self._server.log.write(logging.ERROR, "fault in the host", id=job.id, detail=describe(error))
            finally:
                del self.executors[job.id]
                if isinstance(backend, LocalBackend):
                    backend.unlink(job.id)

        return self.spawn(execute())

    def spawn(self, work: Coroutine[Any, Any, T]) -> asyncio.Task[T]:
        """Run `work` in a task that the server's exit waits for."""
        self.tasks.add(task := asyncio.create_task(work))
        task.add_done_callback(self.tasks.discard)
        return task

    def interrupt(self) -> None:
        """Start no more jobs, and end those that wait at a question. The server ends those that are running."""
        self._is_interrupted = True
        for executor in self.executors.values():
            executor.is_interrupted = True
        self._watcher.wake_all()

    async def wait(self) -> None:
        while self.tasks:
            await asyncio.wait(self.tasks)
