"""What a server does for its jobs unasked: it starts those approved elsewhere, and cancels those of removed callers."""

import asyncio
import logging
from contextlib import suppress
from typing import TYPE_CHECKING

from mcpsh.calls.caller import Origin, RequestRecord
from mcpsh.calls.context import Services
from mcpsh.calls.failures import Failed
from mcpsh.config.kinds import OWNER
from mcpsh.jobs.approvals import Approvals
from mcpsh.jobs.service import JobService

if TYPE_CHECKING:
    from mcpsh.auth import Authority

_PAUSE_SECONDS = 0.5


def warn_of_approvers(server: Services, authority: "Authority | None") -> None:
    for scope in server.registry.approval_scopes:
        if not authority:
            said = "nobody can approve a call, as every caller is the owner; serve with --callers or --oauth-issuer"
            server.log.write(logging.WARNING, said, scope=scope)
        elif not authority.may_grant(scope):
            said = f"no caller has the scope {scope}, so only `mcpsh jobs --approve` can approve a call"
            server.log.write(logging.WARNING, said)


async def look_after_jobs(server: Services, jobs: JobService, authority: "Authority | None") -> None:
    """Run until cancelled. A store that fails is left to the calls to report."""
    approvals, doubted = Approvals(server, jobs), set[str]()
    while True:
        with suppress(Failed):
            removed: set[str] = set()
            if authority and server.settings.callers:
                await authority.refresh()
                removed = set(filter(authority.is_removed, await jobs.callers_with_waiting_jobs() - {OWNER}))
            # It takes two looks, as an editor may empty the file before it writes it.
            for name in removed & doubted:
                for job in await jobs.cancel_waiting(name):
                    detail = "its caller was removed"
                    server.log.write(logging.INFO, "job", tool=job.tool, outcome="cancelled", id=job.id, detail=detail)
                    server.report(RequestRecord(name, Origin(), "cancelled", detail=detail, job=job.id))
            is_settled, doubted = removed <= doubted, removed
            if server.registry.approval_scopes and is_settled:
                await approvals.start_approved()
        await asyncio.sleep(_PAUSE_SECONDS)
