"""The runner of one job on SQLite: a server with no client, which waits for the job's turn and runs it."""

import logging
import signal
from contextlib import ExitStack, closing, suppress

import anyio

from mcpsh.base import log
from mcpsh.base.errors import McpshError
from mcpsh.calls.failures import internal_error
from mcpsh.jobs.database import StoreError
from mcpsh.jobs.executor import LOOK_SECONDS, JobExecutor
from mcpsh.jobs.record import Job, JobResult, State
from mcpsh.jobs.runners import Runners, WorkerConfig
from mcpsh.server.server import McpServer


async def run_one(id: str, worker: WorkerConfig) -> None:
    server, settings = McpServer(worker.config), worker.config.settings
    known: dict[str, WorkerConfig] = {}
    runners = Runners(worker.folder, lambda: known)
    executor = JobExecutor(runners.store, id, server.log, lambda: server.is_stopping)
    with ExitStack() as stack:
        stack.enter_context(closing(runners.store.database))
        if settings.log_file:
            stack.enter_context(log.writing_log(server.log, settings.log_level, settings.log_file, settings.log_format))
        while (job := await executor.claim()) and job.state != State.RUNNING:
            known[job.version] = worker
            await _wait_for_a_turn(job, runners)
        if job:
            await _load_and_perform(server, worker.content, executor, job)
        runners.forget(id)


async def _wait_for_a_turn(job: Job, runners: Runners) -> None:
    """Wait until the queue moves. With no server left, only we would see that the runner ahead of us has died."""

    def look() -> list[tuple[str, str]]:
        others = [each for each in runners.store.unfinished([job.script]) if each.slot == job.slot]
        ahead = [each for each in others if each.place_in_line <= job.place_in_line or each.state == State.RUNNING]
        return [(each.id, each.state) for each in (*map(runners.settled, ahead[: job.concurrency]), *ahead)]

    with suppress(StoreError):
        first = await runners.store.run(look)
        for _ in range(5):  # it may have moved just before the first look
            await anyio.sleep(LOOK_SECONDS)
            if await runners.store.run(look) != first:
                return


async def _load_and_perform(server: McpServer, content: bytes, executor: JobExecutor, job: Job) -> None:
    async def stop_on_a_signal() -> None:
        async for _ in signals:
            server.stop()

    with anyio.open_signal_receiver(signal.SIGTERM, signal.SIGINT, signal.SIGHUP) as signals:
        try:
            async with server.running([content]), anyio.create_task_group() as tasks:
                tasks.start_soon(stop_on_a_signal)
                await executor.perform(job, server)
                tasks.cancel_scope.cancel()
        except McpshError as error:  # from the load; what comes later is in a group
            server.log.write(logging.ERROR, "the script does not load", id=job.id, detail=log.describe(error))
            await executor.finish(JobResult(internal_error(job.tool, str(error))))
