"""`JobRunner`: the jobs that this process is running or has queued, each on the load of the script that accepted it."""

import asyncio
import logging
import os
from collections.abc import Container, Coroutine
from contextlib import ExitStack
from functools import partial
from typing import Any, TypeVar

from mcpsh.base.log import describe
from mcpsh.calls.context import Services
from mcpsh.jobs.backend import Backend
from mcpsh.jobs.calling import call_as_job
from mcpsh.jobs.executor import JobExecutor, Work
from mcpsh.jobs.record import NO_CALLER, Job
from mcpsh.jobs.watcher import Watcher
from mcpsh.loading.script import Tool

T = TypeVar("T")
_LAST_REPORTS_SECONDS = 10.0  # after that the store must be down, and jobs that were told to end give up reporting


class JobRunner:
    """Gives each job an executor and a task. A server does not exit while it has any."""

    def __init__(self, server: Services, backend: Backend, watcher: Watcher, key: str) -> None:
        """`key` opens the secret arguments of jobs."""
        self.executors: dict[str, JobExecutor] = {}  # by the job's id
        self.tasks: set[asyncio.Task[Any]] = set()
        self._server = server
        self._backend = backend
        self._watcher = watcher
        self._key = key
        self._is_stopping = self._ends_jobs = False

    def run(self, job: Job, tool: Tool, waits: bool = True) -> asyncio.Task[None]:
        """Run a queued job when its turn comes or, unless it `waits`, only if its turn has come."""
        lease = ExitStack()
        lease.enter_context(tool.script)
        task = self.execute(job, partial(call_as_job, self._server, tool, self._key), waits)
        task.add_done_callback(lambda _: lease.close())
        return task

    def execute(self, job: Job, work: Work, waits: bool = True) -> asyncio.Task[None]:
        def is_interrupted() -> bool:
            return self._ends_jobs or (self._is_stopping and job.caller == NO_CALLER)

        name = job.holder if job.caller == NO_CALLER and job.holder else os.urandom(8).hex()
        executor = JobExecutor(job, name, self._backend, self._watcher, self._server.log, is_interrupted)
        self.executors[job.id] = executor

        async def execute() -> None:
            try:
                await executor.run(work, waits)
            except Exception as error:  # it will be found lost, and the other jobs go on
                self._server.log.write(logging.ERROR, "fault in the host", id=job.id, detail=describe(error))
            finally:
                del self.executors[job.id]
                self._backend.unlink(job.id)

        return self.spawn(execute())

    def spawn(self, work: Coroutine[Any, Any, T]) -> asyncio.Task[T]:
        """Run `work` in a task that the server's exit waits for."""
        self.tasks.add(task := asyncio.create_task(work))
        task.add_done_callback(self.tasks.discard)
        return task

    def stop(self, ends_jobs: bool) -> Container[str] | None:
        """End the calls that wait among jobs, and perhaps the jobs that wait. Return the ids of those that go on."""
        self._is_stopping, self._ends_jobs = True, ends_jobs
        self._watcher.wake_all()  # and calls that wait for a job give its handle
        if not ends_jobs:
            return self.executors
        asyncio.get_running_loop().call_later(_LAST_REPORTS_SECONDS, self.cancel)
        return None

    def cancel(self) -> None:
        for task in self.tasks:
            task.cancel()

    async def wait(self) -> None:
        while self.tasks:
            await asyncio.wait(self.tasks)
