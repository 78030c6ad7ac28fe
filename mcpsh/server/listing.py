"""How the server and its catalogue look to a client of each revision."""

import re
from collections.abc import Callable, Sequence
from functools import partial

from mcpsh.base import jsontext
from mcpsh.base.jsontext import Json
from mcpsh.schema import publishing
from mcpsh.script.registry import JOB_TOOLS, READ_TOOL, Registry
from mcpsh.script.specs import ToolSpec
from mcpsh.server.exchange import Exchange
from mcpsh.wire.jsonrpc import INVALID_PARAMS, RpcError
from mcpsh.wire.protocol import HANDSHAKE, NEWEST_HANDSHAKE, SERVER_INFO_KEY, STATELESS, TASKS, Revision


def server_name(registry: Registry) -> Json:
    """The little that every stateless result repeats."""
    return {"name": registry.name, "version": registry.version}


def server_info(registry: Registry, revision: Revision = STATELESS) -> Json:
    title = registry.title if revision.has_structure else None
    details = {"websiteUrl": registry.website, "icons": list(registry.icons) or None} if revision.has_icons else {}
    return server_name(registry) | jsontext.present(title=title, **details)


def initialize(exchange: Exchange) -> Json:
    # A version that we lack is answered with our newest (MCP 2025-11-25 basic/lifecycle, "Version Negotiation").
    revision = HANDSHAKE.get(exchange.params["protocolVersion"], NEWEST_HANDSHAKE)
    exchange.session.begin(revision, exchange.params.get("capabilities") or {}, exchange.params.get("clientInfo"))
    introduction = _introduction(exchange, revision)
    return {"protocolVersion": revision.name, "serverInfo": server_info(exchange.registry, revision), **introduction}


def discover(exchange: Exchange) -> Json:
    return {
        "supportedVersions": [STATELESS.name],
        **_introduction(exchange, STATELESS),
        **_cache_hints(exchange),
        "_meta": {SERVER_INFO_KEY: server_info(exchange.registry)},
    }


def _introduction(exchange: Exchange, revision: Revision) -> Json:
    server, caller = exchange.server, exchange.caller
    capabilities: Json = {name: {"listChanged": True} for name in server.offered_lists()}
    if "resources" in capabilities:
        capabilities["resources"]["subscribe"] = True
    if len(capabilities) > 1 and revision.has_annotations:
        capabilities["completions"] = {}
    if server.registry.background and revision.is_stateless:
        capabilities["extensions"] = {TASKS: {}}
    instructions = server.registry.instructions_for(lambda scopes: caller.steps_up or caller.has(scopes))
    return jsontext.present(capabilities={**capabilities, "logging": {}}, instructions=instructions)


def _cache_hints(exchange: Exchange) -> Json:
    if not exchange.revision.is_stateless:
        return {}
    registry = exchange.registry
    is_only_for_agents = exchange.is_model and exchange.settings.audience == "auto"
    scope = "private" if is_only_for_agents or registry.background or exchange.caller.grant else registry.cache_scope
    return {"ttlMs": 0 if exchange.settings.watch else registry.ttl_ms, "cacheScope": scope}


def _listed(exchange: Exchange, name: str) -> list[ToolSpec]:
    return exchange.server.listed_for(exchange.caller, name)


def tools(exchange: Exchange) -> Json:
    # Clients refuse a success that does not fit the listed schema, as a job's handle would not.
    entries = [
        tool._replace(output=None) if tool.background and not exchange.takes_tasks else tool
        for tool in (*_listed(exchange, "tools"), *own_tools_of(exchange).values())
    ]
    return _page(exchange, "tools", entries, partial(_tool, is_model=exchange.is_model))


def own_tools_of(exchange: Exchange) -> dict[str, ToolSpec]:
    for_jobs = JOB_TOOLS if exchange.server.has_jobs_for(exchange.caller) else {}
    return for_jobs | ({READ_TOOL.name: READ_TOOL} if exchange.is_model else {})


def prompts(exchange: Exchange) -> Json:
    return _page(exchange, "prompts", _listed(exchange, "prompts"), partial(_prompt, is_model=exchange.is_model))


def resources(exchange: Exchange) -> Json:
    fixed = [entry for entry in _listed(exchange, "resources") if not entry.params]
    return _page(exchange, "resources", fixed, _resource)


def resource_templates(exchange: Exchange) -> Json:
    templates = [entry for entry in _listed(exchange, "resources") if entry.params]
    return _page(exchange, "resourceTemplates", templates, _resource)


def _page(
    exchange: Exchange, key: str, entries: Sequence[ToolSpec], show: Callable[[ToolSpec, Revision], Json]
) -> Json:
    """A cursor is an offset, so that any replica can follow it. A wrong one is -32602 (MCP utilities/pagination)."""
    cursor = exchange.params.get("cursor")
    found = re.fullmatch(rf"{key}-([1-9][0-9]{{0,8}})", cursor or "")
    start = int(found[1]) if found else 0
    if cursor and not 0 < start < len(entries):
        raise RpcError(INVALID_PARAMS, "Invalid cursor. List again from the start, without one.")
    end = start + exchange.settings.page_size
    more = {"nextCursor": f"{key}-{end}"} if end < len(entries) else {}
    return {key: [show(entry, exchange.revision) for entry in entries[start:end]], **more, **_cache_hints(exchange)}


def _named(entry: ToolSpec, revision: Revision) -> Json:
    title = entry.title if revision.has_structure else None
    icons = list(entry.icons) if revision.has_icons and entry.icons else None
    return jsontext.present(name=entry.name, title=title, description=entry.description or None, icons=icons)


def shows_structure(entry: ToolSpec, revision: Revision) -> bool:
    """Handshake clients drop the whole list over one schema that is not an object's."""
    if not entry.output or not revision.has_structure:
        return False
    return revision.is_stateless or entry.output.document.get("type") == "object"


def _tool(entry: ToolSpec, revision: Revision, is_model: bool) -> Json:
    schema = publishing.with_constraints_described(entry.input.document) if is_model else entry.input.document
    tool = {**_named(entry, revision), "inputSchema": _schema(schema, revision)}
    if entry.output and shows_structure(entry, revision):
        tool["outputSchema"] = _schema(entry.output.document, revision)
    annotations = {**entry.annotations, **jsontext.present(title=None if revision.has_structure else entry.title)}
    if annotations and revision.has_annotations:
        tool["annotations"] = annotations
    return tool


def _schema(document: Json, revision: Revision) -> Json:
    """The handshake revisions allow only objects as the schemas of properties."""
    properties = document.get("properties", {})
    if revision.is_stateless or not any(isinstance(part, bool) for part in properties.values()):
        return document
    spelt_out: Json = {
        name: {} if part is True else {"not": {}} if part is False else part for name, part in properties.items()
    }
    return {**document, "properties": spelt_out}


def _prompt(entry: ToolSpec, revision: Revision, is_model: bool) -> Json:
    schema = publishing.with_constraints_described(entry.input.document) if is_model else entry.input.document
    required = schema.get("required", ())
    arguments = [
        jsontext.present(
            name=name,
            description=part.get("description") if isinstance(part, dict) else None,
            required=name in required,
        )
        for name, part in schema.get("properties", {}).items()
    ]
    return {**_named(entry, revision), "arguments": arguments}


def _resource(entry: ToolSpec, revision: Revision) -> Json:
    assert entry.uri
    address = {"uriTemplate" if entry.params else "uri": entry.uri.text}
    return {**address, **_named(entry, revision), **jsontext.present(mimeType=entry.mime_type)}
