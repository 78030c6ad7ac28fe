"""Decides how a run ended. One pure function over what was recorded."""

import re
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

from mcpsh.base import jsontext
from mcpsh.base.jsontext import Json
from mcpsh.calls.failures import SERVER_FAULT, Failure, internal_error, too_large
from mcpsh.calls.running import RunRecord
from mcpsh.config.settings import Limits
from mcpsh.schema.fields import tidy_result
from mcpsh.schema.messages import faults_of
from mcpsh.script.specs import ToolSpec
from mcpsh.shell.request import Ending
from mcpsh.wire import content

GAVE_UP = "[… a program that was passing the output on had not finished, so the end of it may be missing …]"
_CRASHES = {126, 127, *range(132, 138), 139}  # cannot run, not found, and signals that only faults send
_STDERR_TAIL = 2000
_SIGPIPE = "status 141 is SIGPIPE: under `set -o pipefail`, a reader such as `head` closed a pipe early"
_TRACE_OR_FRAME = re.compile(
    r"""^(?: \++\ .*                                                        # bash -x
           | Traceback\ \(most\ recent\ call\ last\):
           | \ \ File\ ".*",\ line\ \d+.* (?:\n\ {4}.*)*                    # Python
           | [ \t]+ at\ .* (?:\)|:\d+) (?:\ \{)? | \t\.\.\.\ \d+\ more      # JavaScript, Java
           | [ \t]+ from\ \S+:\d+:in\ .*                                    # Ruby
           | goroutine\ \d+\ \[.*\]: (?:\n\S.*\n\t.*)*                      # Go
         )(?:\n|\Z)""",
    re.VERBOSE | re.MULTILINE,
)


class Success(NamedTuple):
    text: str
    items: Sequence[Json]  # each a `role` and a `content` block
    structured: tuple[Any, ...] = ()  # one value, which may be null, or none
    base64: str | None = None  # what was printed, where that is not text
    paged: Json | None = None  # the `id` and `bytes` of a text that was cut


def classify(entry: ToolSpec, limits: Limits, run: RunRecord) -> Success | Failure:
    name = entry.name
    if run.misuse:
        return internal_error(name, run.misuse, run.stdout)
    if run.failure:
        return Failure(**run.failure)
    if run.ending in (Ending.TIMED_OUT, Ending.INTERRUPTED):
        return _cut_short(entry, limits, run)
    if run.ending == Ending.LOST or run.status is None:
        return internal_error(name, "the process that was waiting for the function was killed", run.stdout)
    if run.has_too_many_rows:  # whatever the status: the program that gave them may have been cut off
        return too_large(entry.name, limits.max_output)
    if run.status == 0 or (run.status in entry.ok_statuses and not run.complaints):
        return _success(entry, limits, run)
    if run.status in _CRASHES or run.complaints:
        detail = run.complaints[-1] if run.complaints else f"crashed with status {run.status}"
        return internal_error(name, detail, run.stdout)
    said = filter(None, (run.stdout, stderr_tail(limits, run), GAVE_UP if run.gave_up_output else ""))
    messages = tuple(said) or (f"{name} exited with status {run.status} and no output.",)
    return Failure("tool_error", messages, _SIGPIPE if run.status == 141 else None, is_plain=True)


def blame_sandbox(
    verdict: Success | Failure, entry: ToolSpec, run: RunRecord, explain: Callable[[str], str | None]
) -> Success | Failure:
    """A function that failed on a denial is blocked. One that gave a code of its own knows better."""
    if isinstance(verdict, Success) or run.failure or run.misuse or run.ending != Ending.EXITED or not run.status:
        return verdict
    if not (detail := explain("\n".join([run.stdout[-_STDERR_TAIL:], run.stderr, *run.complaints]))):
        return verdict
    said = verdict.messages if verdict.is_plain else filter(None, [run.stdout])
    message = f"{entry.name} failed, because the server's sandbox does not allow something that it tried."
    return Failure("policy_blocked", (*said, message), detail, paged=verdict.paged)


def stderr_tail(limits: Limits, run: RunRecord) -> str:
    return readable_stderr(run)[-_STDERR_TAIL:] if limits.stderr == "tail" else ""


def readable_stderr(run: RunRecord) -> str:
    """Less what only the operator can use: bash's diagnostics, trace lines and stack frames."""
    said, complaints = _TRACE_OR_FRAME.sub("", run.stderr), tuple(set(run.complaints))
    if complaints:
        said = "\n".join(line for line in said.split("\n") if not line.rstrip().endswith(complaints))
    return said.rstrip("\n")


def _success(entry: ToolSpec, limits: Limits, run: RunRecord) -> Success | Failure:
    if run.stdout_base64 is not None and run.stdout_is_cut:
        return internal_error(entry.name, "binary output is over the limit; raise @max-output, or use mcp_attach")
    if entry.kind == "resource" and run.gave_up_output:  # its contents have no place for a marker
        return internal_error(entry.name, "a program that was passing the output on did not finish")
    marks = [{"role": "user", "content": content.text_block(GAVE_UP)}] if run.gave_up_output else []
    success = Success(run.stdout, [*run.items, *marks], base64=run.stdout_base64)
    if not entry.output:
        return success
    if run.output_fault:
        return _invalid_output(entry, run.output_fault)
    value: Any = run.fields
    if run.stdout and not value:
        try:
            value, success = jsontext.parse(run.stdout), success._replace(text="")
        except ValueError:
            why = "It was longer than the output limit." if run.stdout_is_cut else "It is not JSON."
            return _invalid_output(entry, why)
    elif len(jsontext.compact(value).encode(errors="replace")) > limits.max_output:
        return too_large(entry.name, limits.max_output)
    value = tidy_result(value, entry.output.written)
    if faults := faults_of(entry.output.errors(value), "field"):
        return _invalid_output(entry, " ".join(map(str, faults)))
    return success._replace(structured=(value,))


def _cut_short(entry: ToolSpec, limits: Limits, run: RunRecord) -> Failure:
    if run.ending == Ending.TIMED_OUT:
        code, happened = "timeout", f"timed out after {limits.timeout:g} s"
    else:
        code, happened = "retryable_transient_error", "was stopped because the server is shutting down"
    advice = (
        "It is safe to retry now, if possible with a smaller request"
        if entry.is_idempotent
        else "Check its state before you retry"
    )
    message = f"{entry.name} {happened}, and its work may be partly done. {advice}."
    so_far = f"\n\nOutput so far:\n{run.stdout}" if run.stdout else ""
    return Failure(code, (message + so_far,), happened, unsafe_to_repeat=not entry.is_idempotent)


def _invalid_output(entry: ToolSpec, why: str) -> Failure:
    message = f"Tool produced invalid structured output for {entry.name}: {why} {SERVER_FAULT}"
    return Failure("invalid_output", (message,), f"{entry.where}: {why}")
