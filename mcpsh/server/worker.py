"""`mcpsh worker`: takes jobs from Postgres, and runs each in the script's resident shell."""

import asyncio
import logging
from contextlib import suppress

import anyio
import procrastinate
from anyio.abc import TaskGroup

from mcpsh.base.errors import McpshError
from mcpsh.base.log import describe
from mcpsh.config.settings import Limits
from mcpsh.jobs.database import StoreError
from mcpsh.jobs.executor import JobExecutor
from mcpsh.jobs.postgres import TASK, Workers
from mcpsh.jobs.record import State
from mcpsh.server.server import McpServer

_SWEEP_SECONDS = 5.0
_LAST_WORDS_SECONDS = 10.0
# This deletes what a killed worker had fetched, and what was queued for a job that has since expired.
_TIDY = """DELETE FROM procrastinate_jobs WHERE task_name = ?
    AND NOT EXISTS (SELECT FROM mcpsh_jobs WHERE mcpsh_jobs.id = args->>'id')"""


class Worker:
    """Takes jobs and runs them in tasks of its own, since procrastinate's loop ends when the database goes."""

    def __init__(self, server: McpServer, stop: asyncio.Event, hurry: asyncio.Event) -> None:
        jobs, workers = server.jobs, server.jobs.backend
        assert isinstance(workers, Workers)
        self._server = server
        self._log = server.log
        self._jobs = jobs
        self._store = workers.store
        self._conninfo = workers.database.conninfo
        self._versions = self._versions_now()
        self._stop = stop
        self._hurry = hurry
        self._capacity = server.settings.max_concurrent or Limits().concurrency
        self._slots = anyio.Semaphore(self._capacity)
        self._last_runs: dict[str, anyio.Event] = {}  # by job

    async def work(self) -> None:
        """Work until stopped. Raises McpshError if the store cannot be used at the start, or the script changes."""
        await self._store.run(self._remind)
        async with anyio.create_task_group() as jobs:
            fetching = asyncio.create_task(self._fetch_forever(jobs))
            async with anyio.create_task_group() as sweeping:
                sweeping.start_soon(self._sweep_forever)
                self._log.write(logging.INFO, "working", tools=len(self._versions))
                await self._stop.wait()
                sweeping.cancel_scope.cancel()
            self._log.write(logging.INFO, "draining", jobs=self._capacity - self._slots.value)
            fetching.cancel()
            with anyio.move_on_after(self._server.settings.drain):
                while self._slots.value < self._capacity and not self._hurry.is_set():
                    await anyio.sleep(0.02)
            self._server.stop()
            jobs.cancel_scope.deadline = anyio.current_time() + _LAST_WORDS_SECONDS
            await asyncio.wait([fetching], timeout=2)  # with the database down it would wait to sign off
        if self._versions_now() != self._versions:
            raise McpshError("the script has changed since this worker started", "Start the worker again.")

    async def _fetch_forever(self, jobs: TaskGroup) -> None:
        async def on_woken(id: str) -> None:
            done = anyio.Event()
            jobs.start_soon(self._run, id, done)
            await done.wait()  # so that no more are fetched than can run

        while not self._stop.is_set():
            # With autocommit, a worker that freezes holds no row of the queue, for which every writer would wait.
            connector = procrastinate.PsycopgConnector(
                conninfo=self._conninfo, min_size=1, max_size=4, configure=lambda each: each.set_autocommit(True)
            )
            app = procrastinate.App(connector=connector)
            app.task(name=TASK)(on_woken)
            cause = "it stopped listening"
            try:
                async with app.open_async():
                    await app.run_worker_async(
                        queues=list(self._versions),
                        concurrency=self._capacity,
                        install_signal_handlers=False,
                        shutdown_graceful_timeout=0,
                        fetch_job_polling_interval=1,
                        delete_jobs="always",
                    )
            except Exception as error:
                cause = repr(error.__cause__ or error)
            if not self._stop.is_set():
                self._log.write(logging.WARNING, "lost the queue; connecting again", detail=cause)
                await anyio.sleep(1)

    async def _run(self, id: str, done: anyio.Event) -> None:
        earlier, self._last_runs[id] = self._last_runs.get(id), done
        try:
            if earlier:  # it was given up while we were frozen, and its folder and processes go by the same id
                await earlier.wait()
            async with self._slots:
                executor = JobExecutor(self._store, id, self._log, lambda: self._server.is_stopping)
                await self._stop_if_changed()
                job = None if self._stop.is_set() else await executor.claim()
                if job and job.state == State.RUNNING:  # otherwise, whoever frees its slot wakes a worker
                    await executor.perform(job, self._server)
        except Exception as error:  # it will be found lost, and the other jobs go on
            self._log.write(logging.ERROR, "fault in the host", id=id, detail=describe(error))
        finally:
            done.set()
            if self._last_runs[id] is done:
                del self._last_runs[id]

    async def _stop_if_changed(self) -> None:
        """Stop if the script is no longer the same. A shell that has died is replaced by one that reads it again."""
        for mount in {self._server.mount_of(tool) for _, _, tool in self._jobs.tools()}:
            if not mount.is_live and not self._stop.is_set():
                await mount.live_script()
        if self._versions_now() != self._versions:
            self._stop.set()

    def _versions_now(self) -> set[str]:
        return {Workers.version(*tool) for tool in self._jobs.tools() if not self._server.owner.refusal(tool[2])}

    async def _sweep_forever(self) -> None:
        while True:
            await self._jobs.sweep()
            await anyio.sleep(_SWEEP_SECONDS)
            with suppress(StoreError):  # the sweep says so
                await self._store.run(self._remind)

    def _remind(self) -> None:
        self._store.remind(self._jobs.script_names())
        with self._store.database.transaction(writes=True) as run:
            run(_TIDY, TASK)
