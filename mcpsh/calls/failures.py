"""The verdict on a call: a `Success`, or a `Failure` whose code says what the model should do about it."""

import logging
import time
from collections.abc import Iterable, Mapping, Sequence
from typing import Any, NamedTuple

from mcpsh.base import jsontext
from mcpsh.base.jsontext import Json
from mcpsh.base.redactor import Redactor

META_KEY = "io.modelcontextprotocol/toolFailure"  # SEP-3313
SERVER_FAULT = "The request was fine; tell the user if this keeps failing."


class FailureKind(NamedTuple):
    """What a group of failure codes has in common: who has to act, how it is logged and what the model is told."""

    failure_class: str
    level: int
    guidance: str

    @property
    def is_transient(self) -> bool:
        return self.failure_class == "reliability"


CHANGE_REQUEST = FailureKind(
    "capability", logging.INFO, "Change the request as the message says. Do not repeat it as it is."
)
REFUSED = FailureKind("governance", logging.INFO, "Do not retry or work around this. Tell the user what is needed.")
REFRESH = FailureKind("capability", logging.INFO, "Read the current state again, then retry with it.")
TRANSIENT = FailureKind("reliability", logging.WARNING, "Wait, then retry the same request.")
BROKEN = FailureKind(
    "capability", logging.ERROR, "Do not change the request. Tell the user that the server needs attention."
)

OUTCOMES = {
    "tool_error": CHANGE_REQUEST,
    "invalid_input": CHANGE_REQUEST,
    "resource_not_found": CHANGE_REQUEST,
    "capability_unsupported": CHANGE_REQUEST,
    "unknown_tool": CHANGE_REQUEST,
    "result_too_large": CHANGE_REQUEST,
    "auth_required": REFUSED,
    "permission_denied": REFUSED,
    "policy_blocked": REFUSED,
    "user_action_required": REFUSED,
    "job_cancelled": REFUSED,
    "stale_state": REFRESH,
    "retryable_transient_error": TRANSIENT,
    "rate_limited": TRANSIENT,
    "timeout": TRANSIENT,
    "server_busy": TRANSIENT,
    "job_lost": TRANSIENT,
    "internal_error": BROKEN,
    "not_configured": BROKEN,
    "invalid_output": BROKEN,
}
KIND_OF_CLASS = {"capability": CHANGE_REQUEST, "governance": REFUSED, "reliability": TRANSIENT}
_CHECK_FIRST = "The work may be partly done. Check its state before you call again."


class Success(NamedTuple):
    """A successful call. A job stores it, so the field names are a stored format."""

    text: str
    items: Sequence[Json]  # each has a `role` and a `content` block
    structured: tuple[Any, ...] = ()  # one value, which may be null, or none
    base64: str | None = None  # what was printed, where that is not text
    paged: Json | None = None  # the `id` and `bytes` of a text that was cut


class Failure(NamedTuple):
    """A failed call. A job stores it, so the field names are a stored format."""

    code: str
    messages: Sequence[str]  # for the model, one text block each
    detail: str | None = None  # for the operator only
    hint: str | None = None
    retry_after: float | None = None
    failure_class: str | None = None  # an author's choice
    unsafe_to_repeat: bool = False
    is_plain: bool = False  # only a non-zero exit, whose output stands alone
    expected: Mapping[str, object] = {}
    data: Mapping[str, str] = {}
    missing_capabilities: Mapping[str, Json] = {}
    paged: Json | None = None  # the `id` and `bytes` of a text that was cut
    needed_scopes: Sequence[str] = ()

    @property
    def kind(self) -> FailureKind:
        usual = OUTCOMES.get(self.code, CHANGE_REQUEST)
        return usual if self.failure_class in (None, usual.failure_class) else KIND_OF_CLASS[self.failure_class]

    @property
    def retryable(self) -> bool | None:
        return not self.unsafe_to_repeat if self.kind.is_transient else None

    @property
    def guidance(self) -> str:
        return self.hint or (_CHECK_FIRST if self.retryable is False else self.kind.guidance)

    def masked(self, redactor: Redactor) -> "Failure":
        """Return it with its secrets masked. A failure that comes from a run is masked already."""
        mask = redactor.mask_json
        return self._replace(messages=mask(self.messages), detail=mask(self.detail), expected=mask(self.expected))

    def meta(self, correlation_id: str) -> Json:
        """Return the classification that goes under META_KEY."""
        wait = self.retry_after if self.retryable else None
        return jsontext.present(
            **{"class": self.kind.failure_class},
            code=self.code,
            correlationId=correlation_id,
            agentGuidance=self.guidance,
            retryable=self.retryable,
            retryNotBefore=None if wait is None else int((time.time() + wait) * 1000) + 1,
        )

    def texts(self, correlation_id: str) -> list[str]:
        """Return the text blocks. Few clients show `_meta` to the model, so its facts follow the message as JSON."""
        if self.is_plain:
            return list(self.messages)
        block = jsontext.present(
            v=1,
            error=self.code,
            retryable=self.retryable,
            retry_after_seconds=self.retry_after if self.retryable else None,
            hint=self.guidance,
            expected=dict(self.expected) or None,
            data=dict(self.data) or None,
            correlation_id=correlation_id,
        )
        return [*self.messages, jsontext.compact(block)]


class Failed(Exception):
    """Ends a call from wherever the failure is found."""

    def __init__(self, failure: Failure) -> None:
        super().__init__(failure.code)
        self.failure = failure


def internal_error(name: str, detail: str, output: str = "") -> Failure:
    message = f"{name} failed because of a fault in the server. {SERVER_FAULT}"
    return Failure("internal_error", (output, message) if output else (message,), detail)


def not_configured(name: str, missing: Iterable[object]) -> Failure:
    message = f"{name} cannot run, because the server is not fully set up. Tell the user that its log says why."
    return Failure("not_configured", (message,), detail="missing " + ", ".join(map(str, missing)))


def out_of_scope(name: str, scopes: Sequence[str]) -> Failure:
    needs = f"the scope{'s' * (len(scopes) > 1)} {' and '.join(scopes)}"
    message = f"Permission denied: {name} needs {needs}. Tell the user, who can ask the server's operator."
    return Failure("permission_denied", (message,), needed_scopes=scopes)


def too_large(name: str, limit: int) -> Failure:
    message = f"{name} ran, but its result is over the limit of {limit} bytes. Ask for less, such as fewer rows."
    return Failure("result_too_large", (message,), "raise @max-output to allow more")


def not_started(name: str, code: str, reason: str, seconds: float, detail: str | None = None) -> Failure:
    message = f"{name} did not run, because {reason}. Retry in {seconds:g} s."
    return Failure(code, (message,), detail or None, retry_after=seconds)
