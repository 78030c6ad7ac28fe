"""The shape of a tool's result."""

from mcpsh.base import jsontext
from mcpsh.base.jsontext import Json
from mcpsh.calls import failures
from mcpsh.calls.classify import Success
from mcpsh.calls.failures import Failure
from mcpsh.server.exchange import Exchange
from mcpsh.wire import content, jsonrpc
from mcpsh.wire.protocol import Revision

_OUTPUT_KEY = "mcpsh/output"
_NO_ROOM_FOR_A_COPY = "The result is in structuredContent. It is too large to send as text as well."


def of_tool(exchange: Exchange, verdict: Success | Failure, call_id: str, shows_structure: bool = False) -> Json:
    meta = {_OUTPUT_KEY: verdict.paged} if verdict.paged else {}
    if isinstance(verdict, Failure):
        blocks = [content.text_block(words) for words in verdict.texts(call_id)]
        return {"content": blocks, "isError": True, "_meta": {failures.META_KEY: verdict.meta(call_id), **meta}}
    # Structured content should come as text too, for older clients (MCP server/tools, "Structured Content").
    copies = [jsontext.compact(value) for value in verdict.structured]
    structure = {"structuredContent": verdict.structured[0]} if copies and shows_structure else {}
    if structure and (room := exchange.room()) and len(jsonrpc.encode({"copies": copies, **structure})) > room:
        copies = [_NO_ROOM_FOR_A_COPY]
    blocks = [content.text_block(words) for words in (verdict.text, *copies) if words]
    blocks += [block_for(item["content"], exchange.revision) for item in verdict.items]
    return {
        "content": blocks or [content.text_block("")],
        "isError": False,
        **structure,
        **({"_meta": meta} if meta else {}),
    }


def block_for(block: Json, revision: Revision) -> Json:
    """The nearest thing that the revision knows."""
    if block["type"] == "audio" and not revision.has_annotations:
        resource = {"uri": "attachment:///audio", "mimeType": block["mimeType"], "blob": block["data"]}
        return {"type": "resource", "resource": resource}
    if block["type"] == "resource_link" and not revision.has_structure:
        return content.text_block(f"{block['name']}: {block['uri']}")
    return block
