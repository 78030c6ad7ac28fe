"""The methods that describe the server and list what it offers, in the form of each revision."""

import re
from collections.abc import Callable, Sequence
from functools import partial

from mcpsh.base import jsontext
from mcpsh.base.jsontext import Json
from mcpsh.schema import publishing
from mcpsh.script.registry import APPROVE_TOOL, JOB_TOOLS, READ_TOOL, Registry
from mcpsh.script.specs import ToolSpec
from mcpsh.server.request import RequestContext
from mcpsh.wire.jsonrpc import INVALID_PARAMS, RpcError
from mcpsh.wire.protocol import HANDSHAKE, NEWEST_HANDSHAKE, SERVER_INFO_KEY, STATELESS, TASKS, Revision


def server_info(registry: Registry, revision: Revision = STATELESS) -> Json:
    title = registry.title if revision.has_structure else None
    details = {"websiteUrl": registry.website, "icons": list(registry.icons) or None} if revision.has_icons else {}
    return registry.name_and_version | jsontext.present(title=title, **details)


def initialize(ctx: RequestContext) -> Json:
    # A version that we lack is answered with our newest (MCP 2025-11-25 basic/lifecycle, "Version Negotiation").
    revision = HANDSHAKE.get(ctx.params["protocolVersion"], NEWEST_HANDSHAKE)
    ctx.session.begin(revision, ctx.params.get("capabilities") or {}, ctx.params.get("clientInfo"))
    introduction = _introduction(ctx, revision)
    return {"protocolVersion": revision.name, "serverInfo": server_info(ctx.server.registry, revision), **introduction}


def discover(ctx: RequestContext) -> Json:
    return {
        "supportedVersions": [STATELESS.name],
        **_introduction(ctx, STATELESS),
        **_cache_hints(ctx),
        "_meta": {SERVER_INFO_KEY: server_info(ctx.server.registry)},
    }


def _introduction(ctx: RequestContext, revision: Revision) -> Json:
    server, caller = ctx.server, ctx.caller
    capabilities: Json = {name: {"listChanged": True} for name in server.offered_lists()}
    if "resources" in capabilities:
        capabilities["resources"]["subscribe"] = True
    if len(capabilities) > 1 and revision.has_annotations:
        capabilities["completions"] = {}
    if server.registry.background and revision.is_stateless:
        capabilities["extensions"] = {TASKS: {}}
    instructions = server.registry.instructions_for(lambda scopes: caller.steps_up or caller.has(scopes))
    return jsontext.present(capabilities={**capabilities, "logging": {}}, instructions=instructions)


def _cache_hints(ctx: RequestContext) -> Json:
    if not ctx.revision.is_stateless:
        return {}
    registry = ctx.server.registry
    is_only_for_agents = ctx.is_model and ctx.server.settings.audience == "auto"
    scope = "private" if is_only_for_agents or registry.background or ctx.caller.grant else registry.cache_scope
    return {"ttlMs": 0 if ctx.server.settings.watch else registry.ttl_ms, "cacheScope": scope}


def _listed(ctx: RequestContext, name: str) -> list[ToolSpec]:
    return ctx.server.listed_for(ctx.caller, name)


def tools(ctx: RequestContext) -> Json:
    # Clients refuse a success that does not fit the listed schema, as a job's handle would not.
    specs = [
        tool._replace(output=None) if tool.background and not ctx.takes_tasks else tool
        for tool in (*_listed(ctx, "tools"), *builtin_tools(ctx).values())
        if tool is not APPROVE_TOOL or ctx.server.may_approve(ctx.caller)
    ]
    return _page(ctx, "tools", specs, partial(_tool, is_model=ctx.is_model))


def builtin_tools(ctx: RequestContext) -> dict[str, ToolSpec]:
    """Return those of mcpsh's own tools that this client can call."""
    for_jobs = JOB_TOOLS if ctx.server.has_jobs_for(ctx.caller) else {}
    for_approvals = {APPROVE_TOOL.name: APPROVE_TOOL} if ctx.server.registry.approval_scopes else {}
    return for_jobs | for_approvals | ({READ_TOOL.name: READ_TOOL} if ctx.is_model else {})


def prompts(ctx: RequestContext) -> Json:
    return _page(ctx, "prompts", _listed(ctx, "prompts"), partial(_prompt, is_model=ctx.is_model))


def resources(ctx: RequestContext) -> Json:
    fixed = [spec for spec in _listed(ctx, "resources") if not spec.params]
    return _page(ctx, "resources", fixed, _resource)


def resource_templates(ctx: RequestContext) -> Json:
    templates = [spec for spec in _listed(ctx, "resources") if spec.params]
    return _page(ctx, "resourceTemplates", templates, _resource)


def _page(ctx: RequestContext, key: str, specs: Sequence[ToolSpec], show: Callable[[ToolSpec, Revision], Json]) -> Json:
    """Return one page of a list (MCP utilities/pagination). A cursor is an offset, so any replica can follow it."""
    cursor = ctx.params.get("cursor")
    found = re.fullmatch(rf"{key}-([1-9][0-9]{{0,8}})", cursor or "")
    start = int(found[1]) if found else 0
    if cursor and not 0 < start < len(specs):
        raise RpcError(INVALID_PARAMS, "Invalid cursor. List again from the start, without one.")
    end = start + ctx.server.settings.page_size
    more = {"nextCursor": f"{key}-{end}"} if end < len(specs) else {}
    return {key: [show(spec, ctx.revision) for spec in specs[start:end]], **more, **_cache_hints(ctx)}


def _named(spec: ToolSpec, revision: Revision) -> Json:
    title = spec.title if revision.has_structure else None
    icons = list(spec.icons) if revision.has_icons and spec.icons else None
    return jsontext.present(name=spec.name, title=title, description=spec.description or None, icons=icons)


def shows_structure(spec: ToolSpec, revision: Revision) -> bool:
    """Return whether a tool's output schema is shown. Handshake clients drop the list over one that is no object's."""
    if not spec.output or not revision.has_structure:
        return False
    return revision.is_stateless or spec.output.document.get("type") == "object"


def _tool(spec: ToolSpec, revision: Revision, is_model: bool) -> Json:
    schema = publishing.with_constraints_described(spec.input.document) if is_model else spec.input.document
    tool = {**_named(spec, revision), "inputSchema": _schema(schema, revision)}
    if spec.output and shows_structure(spec, revision):
        tool["outputSchema"] = _schema(spec.output.document, revision)
    annotations = {**spec.annotations, **jsontext.present(title=None if revision.has_structure else spec.title)}
    if annotations and revision.has_annotations:
        tool["annotations"] = annotations
    return tool


def _schema(document: Json, revision: Revision) -> Json:
    """Return a schema as the revision allows it. The handshake ones take only objects as schemas of properties."""
    properties = document.get("properties", {})
    if revision.is_stateless or not any(isinstance(part, bool) for part in properties.values()):
        return document
    spelt_out: Json = {
        name: {} if part is True else {"not": {}} if part is False else part for name, part in properties.items()
    }
    return {**document, "properties": spelt_out}


def _prompt(spec: ToolSpec, revision: Revision, is_model: bool) -> Json:
    schema = publishing.with_constraints_described(spec.input.document) if is_model else spec.input.document
    required = schema.get("required", ())
    arguments = [
        jsontext.present(
            name=name,
            description=part.get("description") if isinstance(part, dict) else None,
            required=name in required,
        )
        for name, part in schema.get("properties", {}).items()
    ]
    return {**_named(spec, revision), "arguments": arguments}


def _resource(spec: ToolSpec, revision: Revision) -> Json:
    assert spec.uri
    address = {"uriTemplate" if spec.params else "uri": spec.uri.text}
    return {**address, **_named(spec, revision), **jsontext.present(mimeType=spec.mime_type)}
