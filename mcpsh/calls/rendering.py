"""The last step of a call: words its verdict for whoever reads it, and gives it the shape of an MCP result.

A program gets the verdict as it is. A model's client may drop `isError`, keep only one block, refuse an empty one
or cut a long one, so a model gets one text that says all, within a budget.
"""

from mcpsh.base import jsontext
from mcpsh.base.jsontext import Json
from mcpsh.calls import diagnosis
from mcpsh.calls.classify import GAVE_UP, readable_stderr
from mcpsh.calls.context import CallContext
from mcpsh.calls.failures import META_KEY, Failure, Success, too_large
from mcpsh.calls.paging import Budget, Transcript
from mcpsh.calls.result import RunResult
from mcpsh.shell.request import OutputEnd
from mcpsh.wire import content, jsonrpc
from mcpsh.wire.protocol import Revision

_CUT_SHORT = ("timeout", "retryable_transient_error")
_STDERR_BUDGET = Budget(2600, 200)  # what a cut stdout leaves of the budget
_LEAST_TEXT_BYTES = 3_000  # what a structured result must leave for the text beside it
_MAX_FAILURE_BLOCK_LENGTH = 4_000
_ASIDE_LINES, _ASIDE_LENGTH = 10, 1000  # of stderr, beside a success
_OUTPUT_KEY = "mcpsh/output"
_NO_ROOM_FOR_A_COPY = "The result is in structuredContent. It is too large to send as text as well."


def render(ctx: CallContext, run: RunResult, verdict: Success | Failure) -> Success | Failure:
    """Return the verdict on a run as its reader should get it."""
    if not ctx.is_model:
        return verdict
    if not run.budget:  # a prompt or a resource
        is_prompt = run.tool.spec.kind == "prompt"
        return _without_blanks(verdict) if is_prompt and isinstance(verdict, Success) else verdict
    if isinstance(verdict, Success):
        verdict = _success_for_model(run, run.budget, _without_blanks(verdict))
    else:
        verdict = _failure_for_model(run, run.budget, verdict)
    if isinstance(verdict, Success):
        return _success_within(ctx, run.budget, verdict)
    return _failure_within(ctx, run.budget, verdict)


def render_refusal(ctx: CallContext, failure: Failure) -> Failure:
    """Return a failure that no run produced, as its reader should get it."""
    failure = failure.masked(ctx.redactor)
    return _failure_within(ctx, Budget(), failure) if ctx.is_model and ctx.kind == "tool" else failure


def tool_result(
    ctx: CallContext, revision: Revision, verdict: Success | Failure, call_id: str, shows_structure: bool = False
) -> Json:
    """Return the result of `tools/call` for a rendered verdict."""
    meta = {_OUTPUT_KEY: verdict.paged} if verdict.paged else {}
    if isinstance(verdict, Failure):
        blocks = [content.text_block(words) for words in verdict.texts(call_id)]
        return {"content": blocks, "isError": True, "_meta": {META_KEY: verdict.meta(call_id), **meta}}
    blocks = [content.text_block(verdict.text)] if verdict.text else []
    result: Json = {"content": blocks, "isError": False}
    for value in verdict.structured:
        # Structured content should come as text too, for older clients (MCP server/tools, "Structured Content").
        copy = jsontext.compact(value)
        if shows_structure:
            result["structuredContent"] = value
            if (room := ctx.max_result_bytes()) and len(jsonrpc.encode({"copy": copy, **result, "content": []})) > room:
                copy = _NO_ROOM_FOR_A_COPY
        blocks.append(content.text_block(copy))
    for item in verdict.items:
        blocks.append(block_for(item["content"], revision))
    if not blocks:
        blocks.append(content.text_block(""))
    return result | {"_meta": meta} if meta else result


def block_for(block: Json, revision: Revision) -> Json:
    """Return a content block, or the nearest thing to it that the revision knows."""
    if block["type"] == "audio" and not revision.has_annotations:
        resource = {"uri": "attachment:///audio", "mimeType": block["mimeType"], "blob": block["data"]}
        return {"type": "resource", "resource": resource}
    if block["type"] == "resource_link" and not revision.has_structure:
        return content.text_block(_text_of(block))
    return block


def _without_blanks(success: Success) -> Success:
    """Drop or replace the blocks that a model's API would refuse."""
    items = [
        {**item, "content": content.for_a_model(item["content"], item.get("uri"))}
        for item in success.items
        if item["content"].get("text", "-").strip()
    ]
    return success._replace(items=items, text=success.text if success.text.strip() else "")


def _success_for_model(run: RunResult, budget: Budget, success: Success) -> Success | Failure:
    name = run.tool.name
    for value in success.structured:
        room = max(budget, Budget()).size - (_LEAST_TEXT_BYTES if success.text or success.items else 0)
        if _size(value) > room:
            return too_large(name, room)
    has_result, asides = bool(success.text or success.structured or success.items), []
    is_hidden = run.tool.limits.stderr == "hide"
    stderr = "" if is_hidden else readable_stderr(run)
    if not (has_result or run.bash_errors) and stderr.strip():
        success = success._replace(text=stderr)
    elif not (is_hidden or run.tool.script.spec.is_legacy):  # legacy tools do not expect stderr to be shown
        lines = [*stderr.strip().splitlines()[-_ASIDE_LINES:], *diagnosis.readable_bash_errors(run)[-_ASIDE_LINES:]]
        if said := "\n".join(lines)[-_ASIDE_LENGTH:]:
            asides.append(f"[{name} exited with status {run.status}, and its stderr ended with:]\n{said}")
    if run.output_end is OutputEnd.STILL_OPEN:
        asides.append(f"[Something that {name} started is still running. Its further output is not shown.]")
    words = "\n".join(filter(None, (success.text, *asides)))
    return success._replace(text=words or ("" if has_result else f"{name} succeeded with no output."), paged=run.paged)


def _failure_for_model(run: RunResult, budget: Budget, failure: Failure) -> Failure:
    """Return a failure as one text that says in words that the tool failed."""
    name = run.tool.name
    is_cut_json = failure.code == "invalid_output" and run.stdout_is_cut and not (run.fields or run.output_fault)
    if (is_cut_json or failure.code == "result_too_large") and not run.failure:
        return too_large(name, budget.size)
    parts = list(failure.messages)
    stderr = Transcript(_STDERR_BUDGET, run.ctx.begin_spooling)
    if run.tool.limits.stderr == "tail" and (failure.is_plain or failure.code in _CUT_SHORT) and not run.failure:
        stderr.feed(readable_stderr(run))
    tail = stderr.text(end_matters=True)
    if failure.is_plain:
        how = ": this is the server's own answer, and not the tool's" if run.is_refused else ""
        closing = f"{name} failed{how or f' with exit status {run.status}'}."
        parts = [run.stdout, tail, GAVE_UP if run.gave_up_output else "", closing, *run.explanation]
    elif run.failure and not run.misuse:  # it is in its author's words, which need not sound like a failure
        return failure._replace(messages=[f"{parts[0]}\n{name} failed: {failure.code}."])
    elif tail:
        parts.append(f"\nStderr so far:\n{tail}")
    joined = "\n".join(part for part in parts if part.strip())
    return failure._replace(messages=[joined], paged=run.paged or stderr.paged)


def _success_within(ctx: CallContext, budget: Budget, success: Success) -> Success:
    """Join a result's texts into one and cut it, if together they are over the budget."""
    texts = [success.text, *(_text_of(item["content"]) for item in success.items)]
    if cut := _cut(ctx, budget, texts, sum(map(_size, success.structured))):
        others = [item for item in success.items if not _text_of(item["content"])]
        return success._replace(text=cut.text(end_matters=False), items=others, paged=cut.paged)
    return success


def _failure_within(ctx: CallContext, budget: Budget, failure: Failure) -> Failure:
    if _json_block_size(failure) > _MAX_FAILURE_BLOCK_LENGTH:
        lines = [f"{key}: {value}" for key, value in failure.data.items()]
        failure = failure._replace(messages=["\n".join([*failure.messages, *lines])], data={}, expected={})
    cut = _cut(ctx, budget, list(failure.messages), _json_block_size(failure))
    return failure._replace(messages=[cut.text(end_matters=True)], paged=cut.paged) if cut else failure


def _cut(ctx: CallContext, budget: Budget, texts: list[str], taken: int) -> Transcript | None:
    """Spool the texts if they do not fit beside `taken` other bytes. Return None if they do."""
    budget = max(budget, Budget())  # a smaller limit is that of stdout alone
    transcript = Transcript(Budget(budget.size - taken, budget.lines + 50), ctx.begin_spooling)
    transcript.feed("\n".join(filter(None, texts)))
    return transcript if transcript.is_cut else None


def _size(value: object) -> int:
    return len(jsontext.compact(value).encode(errors="replace"))


def _json_block_size(failure: Failure) -> int:
    return 0 if failure.is_plain else len(failure.texts("0" * 16)[-1].encode(errors="replace"))


def _text_of(block: Json) -> str:
    if "text" in block.get("resource", ()):
        return "{uri}:\n{text}".format(**block["resource"])
    return "{name}: {uri}".format(**block) if block["type"] == "resource_link" else block.get("text", "")
