"""`mcpsh jobs`, which looks at the store. It reads the scripts for their names, and runs none of their code."""

import sys
from contextlib import nullcontext
from functools import partial
from pathlib import Path

import click

from mcpsh.base.errors import McpshError
from mcpsh.calls.failures import Failed
from mcpsh.cli import options, running, terminal
from mcpsh.config.kinds import OWNER
from mcpsh.config.resolving import Config
from mcpsh.jobs.approvals import Approvals
from mcpsh.jobs.record import MAX_OUTPUT_BYTES, UNFINISHED, State, line_of
from mcpsh.jobs.service import MAX_LISTED
from mcpsh.server.local_client import LocalClient
from mcpsh.server.server import McpServer


@click.command("jobs", cls=options.ByTopic)
@options.script_argument
@click.argument("id", required=False)
@click.option("--follow", is_flag=True, help="Show the job's output as it comes, and then its result.")
@click.option("--cancel", is_flag=True, help="Stop the job.")
@click.option("--purge", is_flag=True, help="Delete the finished jobs, or the one with this ID.")
@click.option("--approve", is_flag=True, help="Approve the call that waits for that, as the owner.")
@click.option("--deny", is_flag=True, help="Deny it.")
@options.configured()
def jobs_command(
    config: Config, id: str | None, follow: bool, cancel: bool, purge: bool, approve: bool, deny: bool
) -> None:
    """List the background jobs, or show the one with this ID.

    Exits with 1 if that job has failed, was lost, or was cancelled by someone else.
    """
    if (follow or cancel or approve or deny) and not id:
        raise click.UsageError(
            "--follow, --cancel, --approve and --deny need a job's ID. Run this with no flag for a list."
        )
    if cancel + purge + approve + deny > 1 or (follow and purge):
        raise click.UsageError("Give only one of --cancel, --purge, --approve and --deny.")
    options.refuse_a_second_script(id or "")
    server = McpServer(config)
    terminal.show_warnings(server.log, config.settings)

    async def look(_: running.Signals) -> bool:
        async with server.looking():
            try:
                if purge:
                    return await _purge(server, id)
                if id and (approve or deny):
                    await _decide(server, id, approve)
                    if not follow:
                        return True
                return await _show(server, config, id, follow, cancel) if id else await _list(server)
            except Failed as failed:
                if failed.failure.code == "resource_not_found":
                    raise McpshError(f"there is no job {id}", "`mcpsh jobs` with no ID lists them.") from None
                raise McpshError(failed.failure.detail or failed.failure.messages[0]) from None

    with running.logging_to(server.log, config.settings, None):
        sys.exit(0 if running.run(look) else 1)


async def _list(server: McpServer) -> bool:
    jobs = await server.jobs.latest(server.owner)
    for job in jobs:
        click.echo("\t".join(line_of(job) + [job.caller] * (job.caller != OWNER)))
    if not (jobs or server.registry.background):
        raise McpshError("there is no @background tool, so there are no jobs", "Name the script that has one.")
    if not jobs:
        terminal.remark("There are no jobs.")
    if len(jobs) == MAX_LISTED:
        terminal.remark(f"The list stops at {MAX_LISTED} jobs. Those that have not finished come first.")
    return True


async def _purge(server: McpServer, id: str | None) -> bool:
    jobs = server.jobs
    if id and not (await jobs.find(id, server.owner)).is_final:
        raise McpshError(f"the job {id} has not finished", "Wait for it, or stop it with --cancel.")
    await jobs.in_states(*UNFINISHED)  # which finds those that are lost
    count = await jobs.in_store(jobs.store.purge, jobs.script_names(), id)
    terminal.remark(f"Deleted {count} finished job{'s' * (count != 1)}.")
    return True


async def _decide(server: McpServer, id: str, is_approved: bool) -> None:
    approvals = Approvals(server.jobs)
    job = await approvals.find(id, server.owner)
    if server.audit:
        server.audit.open()
    click.echo(await approvals.describe(job))
    terminal.remark("\t".join(line_of(await approvals.decide(job, server.owner, is_approved))))


async def _show(server: McpServer, config: Config, id: str, follow: bool, cancel: bool) -> bool:
    jobs = server.jobs
    job = await jobs.find(id, server.owner)
    if cancel:
        job = await jobs.cancel(job)
    if not (follow or cancel or job.is_final):
        terminal.remark("\t".join(line_of(job)))
        if job.state == State.PENDING:
            click.echo(await Approvals(jobs).describe(job))
        click.echo(await jobs.output(job, 0, MAX_OUTPUT_BYTES), nl=False)
        click.echo(job.last_line, nl=bool(job.last_line))
        for line in ("--- stderr", job.stderr) if job.stderr else ():
            terminal.remark(line)
        return True
    entry = server.registry.find("tool", job.tool)
    live = terminal.LiveOutput(config, is_aside=bool(entry and entry.output))
    client = LocalClient(server, live if follow or (job.is_final and not job.outcome and not cancel) else None)
    reply = await client.follow(
        id, terminal.fill_form, partial(terminal.progress_display, job.tool) if follow else nullcontext
    )
    job = await jobs.find(id, server.owner)
    if not cancel:
        terminal.show_result(live.rest_of(reply["result"]), job.tool, Path())
    for line in ("\t".join(line_of(job)), *await terminal.explanation(server, id)):
        terminal.remark(line)
    return cancel or job.outcome == "ok"
