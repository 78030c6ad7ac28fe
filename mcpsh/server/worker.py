"""`mcpsh worker`: takes jobs from Postgres, and runs each in the script's resident shell."""

import asyncio
import logging
import os
from contextlib import suppress

import procrastinate

from mcpsh.base.errors import McpshError
from mcpsh.base.waiting import poll_until
from mcpsh.config.settings import Limits
from mcpsh.jobs.database import StoreError
from mcpsh.jobs.postgres import CONNECTION_OPTIONS, TASK, PostgresStore
from mcpsh.jobs.record import UNFINISHED
from mcpsh.jobs.versions import version_of
from mcpsh.server.server import McpServer

_SWEEP_SECONDS = 5.0


class Worker:
    """Takes jobs and gives them to the server's runner, since procrastinate's loop ends when the database goes."""

    def __init__(self, server: McpServer, stop: asyncio.Event, hurry: asyncio.Event) -> None:
        assert isinstance(server.jobs.store, PostgresStore)
        self._server = server
        self._log = server.log
        self._jobs, self._store = server.jobs, server.jobs.store
        self._name = os.urandom(8).hex()
        self._versions = self._versions_now()
        self._stop = stop
        self._hurry = hurry
        self._capacity = server.settings.max_concurrent or Limits().concurrency
        self._slots = asyncio.Semaphore(self._capacity)
        self._last_runs: dict[str, asyncio.Task[None]] = {}  # by job

    async def work(self) -> None:
        """Work until stopped. Raises McpshError if the store cannot be used at the start, or the script changes."""
        runner = self._jobs.runner
        await self._store.run(self._sweep)
        fetching, sweeping = asyncio.create_task(self._fetch_forever()), asyncio.create_task(self._sweep_forever())
        self._log.write(logging.INFO, "working", tools=len(self._versions))
        await self._stop.wait()
        self._log.write(logging.INFO, "draining", jobs=len(runner.executors))
        fetching.cancel()
        sweeping.cancel()
        signing_off = asyncio.create_task(self._store.run(self._store.advertise, self._name, ()))
        await poll_until(lambda: not runner.tasks or self._hurry.is_set(), self._server.settings.drain)
        self._server.end_jobs()
        self._server.stop()
        await runner.wait()
        await asyncio.wait([fetching], timeout=2)  # with the database down it would wait to sign off
        with suppress(StoreError):
            await signing_off
        if self._versions_now() != self._versions:
            raise McpshError("the script has changed since this worker started", "Start the worker again.")

    async def _fetch_forever(self) -> None:
        async def on_woken(id: str) -> None:
            task = self._last_runs[id] = self._jobs.runner.spawn(self._run(id, self._last_runs.get(id)))
            await asyncio.wait([task])  # so that no more are fetched than can run

        while not self._stop.is_set():
            # With autocommit, a worker that freezes holds no row of the queue, for which every writer would wait.
            connector = procrastinate.PsycopgConnector(
                conninfo=self._store.database.conninfo,
                min_size=1,
                max_size=4,
                kwargs=CONNECTION_OPTIONS,
                configure=lambda each: each.set_autocommit(True),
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
                await asyncio.sleep(1)

    async def _run(self, id: str, earlier: asyncio.Task[None] | None) -> None:
        """Run a job if its turn has come. Otherwise whoever frees its slot, or the next sweep, wakes a worker again."""
        try:
            if earlier:  # it was given up while we were frozen, and its folder and processes go by the same id
                await asyncio.wait([earlier])
            async with self._slots:
                await self._stop_if_changed()
                job = await self._store.run(self._store.get, id)
                if job and not self._stop.is_set() and (tool := self._jobs.tool_for(job)):
                    await asyncio.wait([self._jobs.runner.run(job, tool, waits=False)])
        except McpshError as error:
            self._log.write(logging.WARNING, "cannot start a job for now", id=id, detail=str(error))
        finally:
            if self._last_runs[id] is asyncio.current_task():
                del self._last_runs[id]

    async def _stop_if_changed(self) -> None:
        """Stop if the script is no longer the same. A shell that has died is replaced by one that reads it again."""
        dead = [mount for mount in self._server.mounts if not mount.is_live]
        for mount in dead if not self._stop.is_set() else ():
            await mount.live_script()
        if dead and self._versions_now() != self._versions:
            self._stop.set()

    def _versions_now(self) -> set[str]:
        return set(map(version_of, self._jobs.tools()))

    async def _sweep_forever(self) -> None:
        while True:
            await asyncio.sleep(_SWEEP_SECONDS)
            try:
                await self._store.run(self._sweep)
            except StoreError as error:
                self._log.write(logging.WARNING, "background jobs cannot be used for now", detail=str(error))

    def _sweep(self) -> None:
        self._store.advertise(self._name, self._versions)
        self._store.in_states(self._jobs.script_names(), UNFINISHED)  # which settles them
        self._store.remind(self._jobs.script_names())
