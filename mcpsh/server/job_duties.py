"""What a server does for its jobs unasked: it starts those approved elsewhere, and cancels those no longer allowed."""

import asyncio
import logging
from contextlib import suppress
from typing import TYPE_CHECKING

from mcpsh.calls.caller import Origin, RequestRecord
from mcpsh.calls.context import Services
from mcpsh.calls.failures import Failed
from mcpsh.config.kinds import OWNER
from mcpsh.jobs.approvals import Approvals
from mcpsh.jobs.record import WAITING, Job
from mcpsh.jobs.service import JobService

if TYPE_CHECKING:
    from mcpsh.auth import Authority

_PAUSE_SECONDS = 0.5


async def look_after_jobs(server: Services, jobs: JobService, authority: "Authority | None", takes_more: bool) -> None:
    """Run until cancelled. A store that fails is left to the calls to report."""
    approvals, doubted, known_scopes = Approvals(jobs), set[str](), set[str]()
    while True:
        for scope in sorted({*server.registry.approval_scopes} - known_scopes) if takes_more else ():
            known_scopes.add(scope)
            _warn_of_approvers(server, authority, scope)
        with suppress(Failed):
            revoked = await _revoked_jobs(jobs, authority) if authority and server.settings.callers else []
            # It takes two looks, as an editor may empty the file before it writes it.
            for job in (job for job in revoked if job.id in doubted):
                await jobs.cancel(job)
                detail = "its caller was removed, or lost a scope that it needs"
                server.log.write(logging.INFO, "job", tool=job.tool, outcome="cancelled", id=job.id, detail=detail)
                server.report(RequestRecord(job.caller, Origin(), "cancelled", detail=detail, job=job.id))
            doubted = {job.id for job in revoked}
            if server.registry.approval_scopes and takes_more and not revoked:
                await approvals.start_approved()
        await asyncio.sleep(_PAUSE_SECONDS)


async def _revoked_jobs(jobs: JobService, authority: "Authority") -> list[Job]:
    """Return the waiting jobs whose callers have left our callers file, or have lost a scope of the job's tool."""
    await authority.refresh()
    needs = {tool.name: set(tool.scopes) for tool in jobs.server.registry.background}

    def is_revoked(caller: str, scopes: set[str], seen_at: float = 0) -> bool:
        return authority.is_removed(caller, seen_at) or authority.has_lost(caller, scopes, seen_at)

    names = await jobs.in_store(jobs.store.callers_in, jobs.script_names(), WAITING)
    if not any(is_revoked(name, set().union(*needs.values())) for name in names - {OWNER}):
        return []
    ours = (job for job in await jobs.in_states(*WAITING) if job.admitted_by == jobs.admits_by and job.caller != OWNER)
    return [job for job in ours if is_revoked(job.caller, needs.get(job.tool, set()), job.created)]


def _warn_of_approvers(server: Services, authority: "Authority | None", scope: str) -> None:
    if not authority:
        said = "nobody can approve a call, as every caller is the owner; serve with --callers or --oauth-issuer"
        server.log.write(logging.WARNING, said, scope=scope)
    elif not authority.may_grant(scope):
        said = f"no caller has the scope {scope}, so only `mcpsh jobs --approve` can approve a call"
        server.log.write(logging.WARNING, said)
