"""Runs a call through a legacy server's own main loop, and reconciles the loop's answer with what the tool printed."""

from functools import partial
from typing import Any

from mcpsh.base import jsontext
from mcpsh.base.jsontext import MAX_MESSAGE_BYTES, Json
from mcpsh.calls.failures import SERVER_FAULT, Failure, too_large
from mcpsh.calls.helpers import handle_helper
from mcpsh.calls.result import RunResult
from mcpsh.loading.main_loop import Exchange, MainLoop, error_text
from mcpsh.shell.request import Ending, OutputEnd, RunRequest


async def run_through_loop(loop: MainLoop, request: RunRequest, arguments: Json, run: RunResult) -> None:
    """Ask the loop to call a tool, and fill in `run` as if the tool had given the loop's answer itself."""
    tool, exchange = run.tool, Exchange(run.on_stderr)
    params = {"name": tool.spec.function.removeprefix("tool_"), "arguments": arguments}
    stderr = tool.script.config.settings.stderr
    await loop.ask(request, "tools/call", params, exchange, partial(handle_helper, run), tool.spec.function, stderr)
    if not exchange.answer:
        run.on_exit(exchange.ending, exchange.status, OutputEnd.WHOLE)
        if exchange.ending is Ending.EXITED and not run.failure:
            run.failure = _no_answer(run, exchange)
        return
    is_error, said, blocks = _read(exchange.answer)
    raw = exchange.tool_output or b""
    is_the_same = "".join(raw.decode(errors="replace").split()) == "".join(said.split())  # a core may flatten it
    run.on_stdout(raw if is_the_same else said.encode(errors="replace"))
    for block in blocks:
        run.add_item("user", run.ctx.redactor.mask_json(block), 0)
    status = exchange.tool_status
    run.is_refused = status is None or (is_error and not status)
    run.on_exit(Ending.EXITED, 1 if run.is_refused else status, OutputEnd.WHOLE)


def _read(answer: Json) -> tuple[bool, str, list[Json]]:
    """Return whether an answer is an error, its text, and its other content blocks."""
    if answer.get("error"):
        return True, error_text(answer), []
    result = answer.get("result")
    if not (isinstance(result, dict) and isinstance(content := result.get("content"), list)):
        return isinstance(result, dict) and result.get("isError") is True, _text_of(result), []
    content = content or list(filter(None, [result.get("structuredContent")]))
    texts = [_text_of(block) for block in content if not _is_media(block)]
    return result.get("isError") is True, "\n".join(texts), list(filter(_is_media, content))


def _is_media(block: Any) -> bool:
    """Return whether this is a whole content block of another type than text."""
    match block:
        case (
            {"type": "image" | "audio", "data": str(), "mimeType": str()}
            | {"type": "resource_link", "uri": str(), "name": str()}
            | {"type": "resource", "resource": {"uri": str(), "text": str()} | {"uri": str(), "blob": str()}}
        ):
            return True
    return False


def _text_of(value: Any) -> str:
    value = value.get("text", value) if isinstance(value, dict) and value.get("type") == "text" else value
    return value if isinstance(value, str) else jsontext.compact(value)


def _no_answer(run: RunResult, exchange: Exchange) -> Failure:
    name = run.tool.name
    if exchange.is_too_large:
        return too_large(name, MAX_MESSAGE_BYTES)
    cause = f"the server's main loop {exchange.why_no_answer(run.ctx.redactor)}"
    happened = "did not run, because" if exchange.tool_output is None else "ran, but"
    return Failure("internal_error", (f"{name} {happened} {cause}\n{SERVER_FAULT}",), cause)
