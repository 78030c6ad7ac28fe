"""Whether OpenTelemetry is asked for, and what it is told of a request."""

import logging
from collections.abc import Mapping
from typing import TYPE_CHECKING

from mcpsh.base import jsontext, text
from mcpsh.base.errors import missing_extra
from mcpsh.base.log import Log
from mcpsh.script.registry import BUILTIN_NAMES, Registry

if TYPE_CHECKING:
    from mcpsh.server.exchange import Exchange
    from mcpsh.telemetry.tracing import Operation, Tracing

_NAMED = {"tools/call": "tool", "prompts/get": "prompt"}


def start(environ: Mapping[str, str], registry: Registry, log: Log) -> "Tracing | None":
    """The variables may be meant for the tools alone, so a fault here does not stop the server."""
    exporters = {signal: _exporters_of(signal.upper(), environ) for signal in ("traces", "metrics")}
    if not any(exporters.values()) or environ.get("OTEL_SDK_DISABLED", "").strip().lower() == "true":
        return None
    try:
        from mcpsh.telemetry.tracing import Tracing

        return Tracing(exporters, registry.name, registry.version)
    except Exception as error:  # the SDK and its exporters raise all kinds for a variable that they cannot use
        cause = missing_extra("OpenTelemetry", "otel", error) if isinstance(error, ImportError) else error
        log.write(logging.WARNING, "OTEL_* asks for telemetry, but none is sent", detail=str(cause))
        return None


def _exporters_of(signal: str, environ: Mapping[str, str]) -> list[str]:
    has_endpoint = environ.get("OTEL_EXPORTER_OTLP_ENDPOINT") or environ.get(f"OTEL_EXPORTER_OTLP_{signal}_ENDPOINT")
    named = environ.get(f"OTEL_{signal}_EXPORTER") or ("otlp" if has_endpoint else "")
    return [name for name in named.lower().replace(",", " ").split() if name != "none"]


def begin(tracing: "Tracing", exchange: "Exchange") -> "Operation":
    method, caller, mask = exchange.request.method, exchange.caller, exchange.server.redactor.mask
    kind, name, uri = _NAMED.get(method), exchange.params.get("name"), exchange.params.get("uri")
    target = name if kind and (exchange.registry.find(kind, str(name)) or name in BUILTIN_NAMES) else None
    shared = {
        "mcp.method.name": method,
        "mcp.protocol.version": exchange.revision.name,
        "network.transport": "tcp" if caller.origin.address else "pipe",
        "gen_ai.operation.name": "execute_tool" if kind == "tool" else None,
        f"gen_ai.{kind}.name": target,
    }
    own = {
        "jsonrpc.request.id": text.shorten(mask(str(exchange.request.id))),
        "mcp.resource.uri": text.shorten(mask(uri), 500) if isinstance(uri, str) else None,
        "client.address": caller.origin.address,
        "enduser.id": caller.grant and caller.name,
    }
    operation = tracing.begin(target, jsontext.present(**shared), jsontext.present(**own), exchange.trace_context)
    if tracing.exports_spans:  # or the tool's spans would have a parent that nobody gets
        exchange.trace_context = operation.trace_context()
    return operation
