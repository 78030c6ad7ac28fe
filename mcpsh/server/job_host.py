"""A server with no client, which runs jobs: the runner of one job, or a worker."""

import logging
import signal
from contextlib import ExitStack, closing, suppress

import anyio

from mcpsh.base import log
from mcpsh.base.errors import McpshError
from mcpsh.calls.failures import internal_error
from mcpsh.jobs.database import StoreError
from mcpsh.jobs.executor import LOOK_SECONDS, JobExecutor
from mcpsh.jobs.record import Ended, Job, State
from mcpsh.jobs.runners import Runners, WorkerConfig
from mcpsh.server.server import Server


async def run_one(id: str, orders: WorkerConfig) -> None:
    server, settings = Server(orders.config), orders.config.settings
    known: dict[str, WorkerConfig] = {}
    runners = Runners(orders.folder, lambda: known)
    holder = JobExecutor(runners.store, id, server.log, lambda: server.is_stopping)
    with ExitStack() as stack:
        stack.enter_context(closing(runners.store.database))
        if settings.log_file:
            stack.enter_context(log.writing_log(server.log, settings.log_level, settings.log_file, settings.log_format))
        while (job := await holder.claim()) and job.state != State.RUNNING:
            known[job.version] = orders
            await _wait_for_a_turn(job, runners)
        if job:
            await _load_and_perform(server, orders.content, holder, job)
        runners.forget(id)


async def _wait_for_a_turn(job: Job, runners: Runners) -> None:
    """Until the queue moves. With no server left, only we would see that the runner ahead of us has died."""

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


async def _load_and_perform(server: Server, content: bytes, holder: JobExecutor, job: Job) -> None:
    async def stop_on_a_signal() -> None:
        async for _ in signals:
            server.stop()

    with anyio.open_signal_receiver(signal.SIGTERM, signal.SIGINT, signal.SIGHUP) as signals:
        try:
            async with server.running([content]), anyio.create_task_group() as tasks:
                tasks.start_soon(stop_on_a_signal)
                await perform(server, holder, job)
                tasks.cancel_scope.cancel()
        except McpshError as error:  # from the load; what comes later is in a group
            server.log.write(logging.ERROR, "the script does not load", id=job.id, detail=log.describe(error))
            await holder.finish(Ended(internal_error(job.tool, str(error))))


async def perform(server: Server, holder: JobExecutor, job: Job) -> None:
    if entry := server.registry.find("tool", job.tool):
        await holder.perform(job, server.host, server.mount_of(entry), entry)
    else:
        await holder.finish(Ended(internal_error(job.tool, "the script no longer serves it")))
