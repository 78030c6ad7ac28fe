"""What tells an operator about calls, beside the log. Each module is imported only when it is asked for."""

import logging
from collections.abc import Mapping
from typing import TYPE_CHECKING

from mcpsh.base.errors import missing_extra
from mcpsh.base.log import Log
from mcpsh.script.registry import Registry

if TYPE_CHECKING:
    from mcpsh.telemetry.tracing import Tracing


def start_tracing(environ: Mapping[str, str], registry: Registry, log: Log) -> "Tracing | None":
    """Start OpenTelemetry if OTEL_* asks for it. The variables may be meant for the tools, so a fault only warns."""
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
