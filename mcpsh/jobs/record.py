"""Defines the job record, its state changes and its descriptions. The store applies a change in one transaction.

    pending ─> approved ─> queued ─> running ─> completed, cancelled or lost
                             ^         │
                             └ asking <┘

Only a call of an `@approve` tool begins as pending. A job can end in any state, without having run.
A final state never changes, and only the executor that holds a job may report on it. So a worker that froze and was
given up for lost can do no harm when it comes back.
"""

import enum
import time
from collections.abc import Mapping
from typing import Any, NamedTuple

from mcpsh.base import text
from mcpsh.base.jsontext import Json
from mcpsh.calls.failures import Failure, Success

_MAX_TRIES = 3
MAX_OUTPUT_BYTES = 16 * 2**20  # that are kept of a job while it runs


class State(enum.StrEnum):
    PENDING = enum.auto()  # it waits for approval
    APPROVED = enum.auto()  # no server has queued it yet
    QUEUED = enum.auto()
    RUNNING = enum.auto()
    ASKING = enum.auto()
    COMPLETED = enum.auto()  # it has a result, which may be a failure
    CANCELLED = enum.auto()
    LOST = enum.auto()  # its process is gone, and its outcome unknown


FINAL = (State.COMPLETED, State.CANCELLED, State.LOST)
UNFINISHED = tuple(state for state in State if state not in FINAL)
ACTIVE = (State.QUEUED, State.RUNNING, State.ASKING)  # a process has to be alive for these
WAITING = tuple(state for state in UNFINISHED if state != State.RUNNING)
NO_CALLER = ""  # marks a row that only holds a slot, for a foreground call that shares a limit with jobs


class Job(NamedTuple):
    """A background call. The field names are a released storage format."""

    id: str
    script: str  # only servers of this script see it
    caller: str
    tool: str
    version: str  # a digest of the code and the settings that it was accepted under, and may only run with
    slot: str  # the jobs of one slot share `concurrency`
    concurrency: int
    is_idempotent: bool
    ttl: float
    state: str = State.QUEUED
    created: float = 0.0  # by the store's clock
    updated: float = 0.0
    turn: int = 0  # its round in the slot's queue, so that a caller with many jobs does not hold up the others
    holder: str | None = None  # the id of the executor that started it
    tries: int = 1
    is_cancelling: bool = False
    progress: Json | None = None
    questions: Mapping[str, Json] = {}  # the unanswered ones, as MCP requests
    responses: Mapping[str, Json] = {}
    output_size: int = 0
    outcome: str | None = None  # once it is completed: ok, or a failure's code
    # The fields from here on are stored apart, as the job's details.
    has_settings: bool = False  # whether `version` covers the settings, which that of 0.2.0 did not
    last_line: str = ""  # of its output, while that line is unfinished
    stderr: str = ""  # the end of it so far
    admitted_by: str | None = None  # the callers file, or else the issuer, of the server that accepted it
    approval_scope: str | None = None
    approver: str | None = None  # who approved or denied it
    lacks_worker: bool = False  # whether no live worker has its version. Each look at the job works this out anew

    @property
    def is_final(self) -> bool:
        return self.state in FINAL

    @property
    def expires(self) -> float | None:
        return self.updated + self.ttl if self.is_final else None

    @property
    def has_started(self) -> bool:
        return bool(self.holder) or self.tries > 1

    @property
    def may_run_again(self) -> bool:
        return self.is_idempotent and not (self.is_cancelling or self.approver) and self.tries < _MAX_TRIES

    def is_held_by(self, holder: str) -> bool:
        return self.holder == holder and not self.is_final


def cancelled(job: Job) -> Job:
    """Return the job cancelled. A running job is only marked, and ends when its executor has stopped the tool."""
    if job.state == State.RUNNING:
        return job._replace(is_cancelling=True)
    return job._replace(state=State.CANCELLED, questions={}, responses={})


def answered(responses: Mapping[str, Json], job: Job) -> Job:
    """Return the job with these responses, ignoring those to questions that are not open."""
    given = {key: response for key, response in responses.items() if key in job.questions}
    if not given:
        return job
    still_open = {key: question for key, question in job.questions.items() if key not in given}
    state = State.ASKING if still_open else State.QUEUED
    return job._replace(state=state, questions=still_open, responses={**job.responses, **given})


def lost(job: Job) -> Job:
    return job._replace(state=State.LOST, questions={}, responses={})


def restarted_or_lost(job: Job) -> Job:
    """Return the job after its worker has died: queued again if that is safe, or else lost."""
    if not job.may_run_again:
        return lost(job)
    return lost(job)._replace(state=State.QUEUED, holder=None, tries=job.tries + 1, progress=None)


class JobResult(NamedTuple):
    """The result of a completed job, with the exit status and stderr that only the operator sees."""

    verdict: Success | Failure
    status: int | None = None
    stderr: str = ""

    @property
    def outcome(self) -> str:
        return self.verdict.code if isinstance(self.verdict, Failure) else "ok"

    def to_json(self) -> Json:
        kind = "failure" if isinstance(self.verdict, Failure) else "success"
        return {kind: self.verdict._asdict(), "status": self.status, "stderr": self.stderr}

    @classmethod
    def from_json(cls, stored: Any) -> "JobResult":
        """Read a stored result, ignoring fields that a newer replica added. Renaming a field needs a migration."""
        kind, fields = (Failure, stored["failure"]) if "failure" in stored else (Success, stored["success"])
        verdict = kind(**{name: value for name, value in fields.items() if name in kind._fields})
        return cls(verdict, stored["status"], stored["stderr"])


def timestamp(seconds: float) -> str:
    return time.strftime("%Y-%m-%dT%H:%M:%SZ", time.gmtime(seconds))


def status_of(job: Job) -> str:
    """Describe a job's state for a model or a person."""
    if job.state == State.COMPLETED:
        return "succeeded" if job.outcome == "ok" else f"failed: {job.outcome}"
    if job.state == State.RUNNING and job.is_cancelling:
        return "being cancelled"
    if job.state == State.RUNNING and job.progress:
        amount = " of ".join(f"{job.progress[key]:g}" for key in ("done", "total") if key in job.progress)
        said = ": " + text.shorten(job.progress["message"], 200) if "message" in job.progress else ""
        return f"running ({amount}{said})"
    if job.state == State.QUEUED and job.lacks_worker:
        return "waiting for a worker, as none that is running has the same code and settings as the server"
    return {
        State.PENDING: f"waiting for approval by another caller who has the scope {job.approval_scope}",
        State.APPROVED: "approved, and waiting for a server to start it",
        State.QUEUED: "waiting for its turn",
        State.RUNNING: "running",
        State.ASKING: "waiting for the user's answer",
        State.CANCELLED: "cancelled",
        State.LOST: "lost; its outcome is unknown" if job.has_started else "lost before it started",
    }[State(job.state)]


def line_of(job: Job) -> list[str]:
    """Return a job's row in a list of jobs."""
    return [job.id, job.tool, timestamp(job.created), status_of(job)]


def without_a_result(job: Job) -> Failure:
    """Return the failure to report for a cancelled or lost job."""
    subject = f"The job {job.id} of {job.tool}"
    if job.state == State.CANCELLED:
        done = "Its work may be partly done." if job.has_started else "It had not started."
        return Failure("job_cancelled", (f"{subject} was cancelled. {done} Start it again only if the user asks.",))
    if not job.has_started:
        cause = "no process was left that had the code and the settings that it was accepted with"
        return Failure("job_lost", (f"{subject} never started, because {cause}. It is safe to call it again.",))
    advice = "It is safe to call it again." if job.is_idempotent else "Check its state before you call it again."
    message = f"{subject} lost the process that was running it, so its outcome is unknown. {advice}"
    return Failure("job_lost", (message,), unsafe_to_repeat=not job.is_idempotent)


def expired(job: Job) -> Failure:
    if job.approver:
        message = f"{job.tool} was approved, but no server started it in time. It is safe to call it again."
        return Failure("stale_state", (message,))
    message = f"Nobody approved this call of {job.tool} in time, so it did not run. Ask the user how to go on."
    return Failure("permission_denied", (message,))


def outdated(job: Job) -> Failure:
    """Return the failure of a job whose code or settings are no longer the server's."""
    cause = "the server's code or settings have changed since it was accepted"
    return Failure("stale_state", (f"{job.tool} did not run, because {cause}. It is safe to call it again.",))
