"""Fits a verdict to a model, whose client may drop `isError`, keep one block, or refuse an empty one.

The last step for a result. Stdout was spooled as it arrived; this is for whatever else makes it too long.
"""

from collections.abc import Callable

from mcpsh.base import jsontext
from mcpsh.base.jsontext import Json
from mcpsh.calls.classify import GAVE_UP, Success, readable_stderr
from mcpsh.calls.failures import Failure, too_large
from mcpsh.calls.paging import Budget, Output, Transcript
from mcpsh.calls.running import RunRecord
from mcpsh.config.settings import Limits
from mcpsh.script.specs import ToolSpec
from mcpsh.wire import content

_CUT_SHORT = ("timeout", "retryable_transient_error")
_OF_STDERR = Budget(2600, 200)  # what a cut stdout leaves of the budget


def fit(
    verdict: Success | Failure,
    entry: ToolSpec,
    limits: Limits,
    budget: Budget,
    run: RunRecord,
    begin_output: Callable[[], Output],
) -> Success | Failure:
    if isinstance(verdict, Failure):
        return _failure(verdict, entry, limits, budget, run, begin_output) if entry.kind == "tool" else verdict
    items = [
        {**item, "content": content.for_a_model(item["content"], item.get("uri"))}
        for item in verdict.items
        if item["content"].get("text", "-").strip()
    ]
    success = verdict._replace(items=items, text=verdict.text if verdict.text.strip() else "", paged=run.paged)
    if entry.kind != "tool":
        return success if entry.kind == "prompt" else verdict
    for value in success.structured:
        room = max(budget, Budget()).size - (LEAST_TEXT_BYTES if success.text or items else 0)
        if len(jsontext.compact(value).encode(errors="replace")) > room:
            return too_large(entry.name, room)
    if success.text or success.structured or items:
        return success
    said = "" if limits.stderr == "hide" else readable_stderr(run)
    return success._replace(text=said if said.strip() else f"{entry.name} succeeded with no output.")


def _failure(
    failure: Failure,
    entry: ToolSpec,
    limits: Limits,
    budget: Budget,
    run: RunRecord,
    begin_output: Callable[[], Output],
) -> Failure:
    is_cut_json = failure.code == "invalid_output" and run.stdout_is_cut and not (run.fields or run.output_fault)
    if (is_cut_json or failure.code == "result_too_large") and not run.failure:
        return too_large(entry.name, budget.size)
    parts = list(failure.messages)
    stderr = Transcript(_OF_STDERR, begin_output)
    if limits.stderr == "tail" and (failure.is_plain or failure.code in _CUT_SHORT) and not run.failure:
        stderr.feed(readable_stderr(run))
    tail = stderr.text(end_matters=True)
    if failure.is_plain:
        closing = f"{entry.name} failed with exit status {run.status}."
        parts = [run.stdout, tail, GAVE_UP if run.gave_up_output else "", closing]
    elif run.failure and not run.misuse:  # in its author's words, which need not sound like a failure
        return failure._replace(messages=[f"{parts[0]}\n{entry.name} failed: {failure.code}."])
    elif tail:
        parts.append(f"\nStderr so far:\n{tail}")
    return failure._replace(
        messages=["\n".join(part for part in parts if part.strip())], paged=run.paged or stderr.paged
    )


LEAST_TEXT_BYTES = 3_000  # what a structured result must leave for the text beside it
_LONGEST_FAILURE_BLOCK = 4_000


def within(verdict: Success | Failure, budget: Budget, begin_output: Callable[[], Output]) -> Success | Failure:
    """If its texts do not fit together, they become one text, which is cut."""
    if isinstance(verdict, Failure):
        return failure_within(verdict, budget, begin_output)
    texts = [verdict.text, *(_text_of(item["content"]) for item in verdict.items)]
    fixed = sum(len(jsontext.compact(value).encode(errors="replace")) for value in verdict.structured)
    if cut := _cut(texts, fixed, budget, begin_output):
        others = [item for item in verdict.items if not _text_of(item["content"])]
        return verdict._replace(text=cut.text(end_matters=False), items=others, paged=cut.paged)
    return verdict


def failure_within(failure: Failure, budget: Budget, begin_output: Callable[[], Output]) -> Failure:
    if len(_json_block(failure)) > _LONGEST_FAILURE_BLOCK:
        lines = [f"{key}: {value}" for key, value in failure.data.items()]
        failure = failure._replace(messages=["\n".join([*failure.messages, *lines])], data={}, expected={})
    cut = _cut(list(failure.messages), len(_json_block(failure)), budget, begin_output)
    return failure._replace(messages=[cut.text(end_matters=True)], paged=cut.paged) if cut else failure


def _cut(texts: list[str], taken: int, budget: Budget, begin_output: Callable[[], Output]) -> Transcript | None:
    budget = max(budget, Budget())  # a smaller limit is that of stdout alone
    transcript = Transcript(Budget(budget.size - taken, budget.lines + 50), begin_output)
    transcript.feed("\n".join(filter(None, texts)))
    return transcript if transcript.is_cut else None


def _json_block(failure: Failure) -> bytes:
    return b"" if failure.is_plain else failure.texts("0" * 16)[-1].encode(errors="replace")


def _text_of(block: Json) -> str:
    if "text" in block.get("resource", ()):
        return "{uri}:\n{text}".format(**block["resource"])
    return "{name}: {uri}".format(**block) if block["type"] == "resource_link" else block.get("text", "")
