"""Decides whether a run succeeded, and if not, with which failure."""

import re
from typing import Any

from mcpsh.base import jsontext
from mcpsh.base.waiting import in_thread
from mcpsh.calls import diagnosis
from mcpsh.calls.elicitation import NeedsInput
from mcpsh.calls.failures import SERVER_FAULT, Failure, Success, internal_error, too_large
from mcpsh.calls.result import Feed, RunResult
from mcpsh.schema.fields import tidy_result
from mcpsh.schema.messages import faults_of
from mcpsh.schema.validation import Schema
from mcpsh.script.specs import ToolSpec
from mcpsh.shell.request import Ending
from mcpsh.wire import content

GAVE_UP = "[… a program that was passing the output on had not finished, so the end of it may be missing …]"
_CRASHES = {126, 127, *range(132, 138), 139}  # cannot run, not found, and signals that only faults send
_STDERR_TAIL = 2000
_SIGPIPE = "status 141 is SIGPIPE: under `set -o pipefail`, a reader such as `head` closed a pipe early"
_TRACE = r"(?m)^\++ .*(?:\n|\Z)"  # of bash -x
_STACK_FRAME = r"""(?mx)
    ^(?: Traceback\ \(most\ recent\ call\ last\):
       | \ \ File\ ".*",\ line\ \d+.* (?:\n\ {4}.*)*                    # Python
       | [ \t]+ at\ .* \D:\d+ (?::\d+)? \)? (?:\ \{)?                   # JavaScript, Java
       | [ \t]+ at\ .* \( (?:Native\ Method|Unknown\ Source|native|<anonymous>|index\ \d+) \)
       | \t\.\.\.\ \d+\ more
       | [ \t]+ from\ \S+:\d+:in\ .*                                    # Ruby
       | goroutine\ \d+\ \[.*\]: (?:\n\S.*\n\t.*)*                      # Go
     )(?:\n|\Z)"""


async def classify(run: RunResult) -> Success | Failure:
    """Return the verdict on a run. Raises NeedsInput if it stopped at a question."""
    tool = run.tool
    if run.misuse:
        return internal_error(tool.name, run.misuse.sentence, run.stdout)
    if run.questions:
        raise NeedsInput(run.questions)
    if run.failure:
        return run.failure
    if run.ending is Ending.TIMED_OUT or run.ending is Ending.INTERRUPTED:
        return _cut_short(run)
    if run.ending is Ending.LOST or run.status is None:
        return internal_error(tool.name, "the process that was waiting for the function was killed", run.stdout)
    if run.status in tool.spec.ok_statuses and (suspects := [each for each in run.feeds if each.is_suspect]):
        run.status = await in_thread(_status_of_failed_feed, run, suspects) or run.status
    verdict: Success | Failure
    if run.has_too_many_rows:  # whatever the status: the program that gave them may have been cut off
        verdict = too_large(tool.name, tool.limits.max_output)
    elif run.status == 0 or (run.status in tool.spec.ok_statuses and not run.bash_errors):
        verdict = _success(run)
        if tool.spec.output and isinstance(verdict, Success):  # validating it can take long
            verdict = await in_thread(_with_structure, run, verdict, tool.spec.output)
    else:
        verdict = _failure(run)
    return _blamed_on_sandbox(run, verdict) if run.status and isinstance(verdict, Failure) else verdict


def readable_stderr(run: RunResult) -> str:
    """Return stderr without what only the operator can use: bash's errors, trace lines and stack frames."""
    said, errors = run.stderr and re.sub(_STACK_FRAME, "", run.stderr), tuple(set(run.bash_errors))
    if "+ " in said and not re.search(r"(?m)^- ", said):  # beside lines that begin with a minus, they are a diff
        said = re.sub(_TRACE, "", said)
    if errors:
        said = "\n".join(line for line in said.split("\n") if not line.rstrip().endswith(errors))
    return said.rstrip("\n")


def _status_of_failed_feed(run: RunResult, suspects: list[Feed]) -> int | None:
    """Return the status of a command that failed while it fed a helper. That failure is the call's."""
    from mcpsh.calls import feeds

    return feeds.failed_status(suspects, run.tool.script.syntax_tree, run.tool.spec.ok_statuses)


def _success(run: RunResult) -> Success | Failure:
    name = run.tool.name
    if run.stdout_base64 is not None and run.stdout_is_cut:
        return internal_error(name, "binary output is over the limit; raise @max-output, or use mcp_attach")
    if not run.gave_up_output:
        return Success(run.stdout, run.items, (), run.stdout_base64)
    if run.tool.spec.kind == "resource":  # its contents have no place for a marker
        return internal_error(name, "a program that was passing the output on did not finish")
    marker = {"role": "user", "content": content.text_block(GAVE_UP)}
    return Success(run.stdout, [*run.items, marker], (), run.stdout_base64)


def _with_structure(run: RunResult, success: Success, schema: Schema) -> Success | Failure:
    """Add the structured result, from the helpers' fields or from printed JSON, if it fits its schema."""
    spec, limit = run.tool.spec, run.tool.limits.max_output
    if run.output_fault:
        return _invalid_output(spec, run.output_fault)
    value: Any = run.fields
    if run.stdout and not value:
        try:
            value, success = jsontext.parse(run.stdout), success._replace(text="")
        except ValueError:
            why = "It was longer than the output limit." if run.stdout_is_cut else "It is not JSON."
            return _invalid_output(spec, why)
    elif len(jsontext.compact(value).encode(errors="replace")) > limit:
        return too_large(spec.name, limit)
    value = tidy_result(value, schema.written)
    if faults := faults_of(schema.errors(value), "field"):
        return _invalid_output(spec, " ".join(map(str, faults)))
    return success._replace(structured=(value,))


def _failure(run: RunResult) -> Failure:
    """Return the failure of a function that exited with a status other than 0."""
    name, explanation = run.tool.name, diagnosis.explain_status(run)
    detail = run.bash_errors[-1] if run.bash_errors else _SIGPIPE if run.status == 141 else None
    if run.errexit and run.errexit[0] == run.status:
        detail = "; ".join(filter(None, (run.errexit[1], detail)))
    # A file that the arguments name is the request's fault. Any other error of bash's is the script's.
    run.explanation = [explanation] if explanation else [] if run.status in _CRASHES else diagnosis.wrong_files(run)
    if (run.status in _CRASHES or run.bash_errors) and not run.explanation:
        return internal_error(name, detail or f"crashed with status {run.status}", run.stdout)
    stderr = readable_stderr(run)[-_STDERR_TAIL:] if run.tool.limits.stderr == "tail" else ""
    said = tuple(filter(None, (run.stdout, stderr, GAVE_UP if run.gave_up_output else "", *run.explanation)))
    messages = said or (f"{name} exited with status {run.status} and no output.",)
    return Failure("tool_error", messages, detail, is_plain=True)


def _blamed_on_sandbox(run: RunResult, failure: Failure) -> Failure:
    """Return `policy_blocked` in place of a failure that the sandbox seems to have caused."""
    script = run.tool.script
    if not script.sandbox:
        return failure
    last_words = "\n".join([run.stdout[-_STDERR_TAIL:], run.stderr, *run.bash_errors])
    if not (detail := script.sandbox.explain(last_words, script.cwd, script.sandbox.refused_hosts(run.began))):
        return failure
    if run.tool.spec.is_read_only and "write=" in detail:
        detail += ", in a @sandbox of the function's own, as it is @readonly"
    said = failure.messages if failure.is_plain else filter(None, [run.stdout])
    message = f"{run.tool.name} failed, because the server's sandbox does not allow something that it tried."
    return Failure("policy_blocked", (*said, message), detail)


def _cut_short(run: RunResult) -> Failure:
    tool = run.tool
    if run.ending is Ending.TIMED_OUT:
        code, happened = "timeout", f"timed out after {tool.timeout(run.ctx.is_job):g} s"
    else:
        code, happened = "retryable_transient_error", "was stopped because the server is shutting down"
    advice = (
        "It is safe to retry now, if possible with a smaller request"
        if tool.spec.is_idempotent
        else "Check its state before you retry"
    )
    message = f"{tool.name} {happened}, and its work may be partly done. {advice}."
    so_far = f"\n\nOutput so far:\n{run.stdout}" if run.stdout else ""
    return Failure(code, (message + so_far,), happened, unsafe_to_repeat=not tool.spec.is_idempotent)


def _invalid_output(tool: ToolSpec, why: str) -> Failure:
    message = f"Tool produced invalid structured output for {tool.name}: {why} {SERVER_FAULT}"
    return Failure("invalid_output", (message,), f"{tool.where}: {why}")
