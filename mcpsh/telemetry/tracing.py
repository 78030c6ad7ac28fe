"""Records a span and a duration for each request, by OpenTelemetry's conventions for MCP."""

import os
import threading
import time
from collections.abc import Iterator, Mapping
from importlib.metadata import entry_points
from typing import Any

from opentelemetry.context import Context
from opentelemetry.sdk.metrics import MeterProvider
from opentelemetry.sdk.metrics.export import PeriodicExportingMetricReader
from opentelemetry.sdk.resources import OTELResourceDetector, Resource
from opentelemetry.sdk.trace import TracerProvider
from opentelemetry.sdk.trace.export import BatchSpanProcessor
from opentelemetry.trace import SpanKind, StatusCode, set_span_in_context
from opentelemetry.trace.propagation.tracecontext import TraceContextTextMapPropagator

from mcpsh.base import __version__
from mcpsh.base.errors import McpshError
from mcpsh.base.jsontext import Json
from mcpsh.calls import failures

_BUCKETS = (0.01, 0.02, 0.05, 0.1, 0.2, 0.5, 1, 2, 5, 10, 30, 60, 120, 300)
_OTLP = {"http/protobuf": "otlp_proto_http", "grpc": "otlp_proto_grpc"}
_CLOSING_SECONDS = 2.0  # how long a collector that is down may delay shutdown
_PROPAGATOR = TraceContextTextMapPropagator()


class Tracing:
    """One server's own OpenTelemetry providers, so that a program that embeds it keeps its global ones."""

    def __init__(self, exporters: Mapping[str, list[str]], name: str, version: str) -> None:
        """Start the named `traces` and `metrics` exporters, which run in their own threads, or raise McpshError."""
        of_spans, of_metrics = (list(_exporters(signal, exporters[signal])) for signal in ("traces", "metrics"))
        self.exports_spans = bool(of_spans)
        ours = Resource.create({"service.name": name, "service.version": version})
        resource = ours.merge(OTELResourceDetector().detect())
        self._traces = TracerProvider(resource=resource, shutdown_on_exit=False)
        for exporter in of_spans:
            self._traces.add_span_processor(BatchSpanProcessor(exporter))
        readers = [PeriodicExportingMetricReader(exporter) for exporter in of_metrics]
        self._metrics = MeterProvider(readers, resource, shutdown_on_exit=False)
        self.tracer = self._traces.get_tracer("mcpsh", __version__)
        self.durations = self._metrics.get_meter("mcpsh", __version__).create_histogram(
            "mcp.server.operation.duration",
            "s",
            "From a request's arrival to its reply.",
            explicit_bucket_boundaries_advisory=_BUCKETS,
        )

    def close(self) -> None:
        """Flush and stop the exporters. This blocks."""
        deadline = time.monotonic() + _CLOSING_SECONDS
        flushing = [threading.Thread(target=each.shutdown, daemon=True) for each in (self._traces, self._metrics)]
        for thread in flushing:
            thread.start()
        for thread in flushing:
            thread.join(max(0, deadline - time.monotonic()))

    def begin(self, target: str | None, shared: Json, own: Json, parent: Mapping[str, str]) -> "Operation":
        """Start a span. The `shared` attributes also label the duration, so they must hold no caller's text."""
        return Operation(self, target, shared, own, parent)


class Operation:
    """The span and the timer of one request."""

    def __init__(
        self, tracing: Tracing, target: str | None, shared: Json, own: Json, parent: Mapping[str, str]
    ) -> None:
        self._durations = tracing.durations
        self._shared = shared
        self._began = time.monotonic()
        name = " ".join(filter(None, (shared["mcp.method.name"], target)))
        self._span = tracing.tracer.start_span(
            name, _PROPAGATOR.extract(parent, Context()), SpanKind.SERVER, shared | own
        )

    def trace_context(self) -> dict[str, str]:
        """Return the headers that make a tool's spans children of this one."""
        carrier: dict[str, str] = {}
        _PROPAGATOR.inject(carrier, set_span_in_context(self._span, Context()))
        return carrier

    def end(self, reply: Json | None) -> None:
        """End the span and record the duration. `reply` is None if the request was cancelled."""
        fault, failure = {"error.type": "cancelled"}, None
        if reply and "error" in reply:
            code = str(reply["error"]["code"])
            fault, failure = {"error.type": code, "rpc.response.status_code": code}, reply["error"].get("data")
        elif reply:
            fault = {"error.type": "tool_error"} if reply["result"].get("isError") else {}
            failure = reply["result"].get("_meta")
        if fault:
            self._span.set_attributes(fault)
            self._span.set_status(StatusCode.ERROR)
        if known := (failure or {}).get(failures.META_KEY):
            self._span.set_attributes({"mcpsh.outcome": known["code"], "mcpsh.call.id": known["correlationId"]})
        self._span.end()
        self._durations.record(time.monotonic() - self._began, self._shared | fault)


def _exporters(signal: str, names: list[str]) -> Iterator[Any]:
    variables = f"OTEL_EXPORTER_OTLP_{signal.upper()}_PROTOCOL", "OTEL_EXPORTER_OTLP_PROTOCOL"
    protocol = next(filter(None, map(os.environ.get, variables)), "http/protobuf").strip()
    for name in (_OTLP.get(protocol, protocol) if name == "otlp" else name for name in names):
        found = list(entry_points(group=f"opentelemetry_{signal}_exporter", name=name))
        if not found:
            fix = "Use OTLP over http/protobuf, or install that exporter's package beside mcpsh."
            raise McpshError(f"no exporter {name} for {signal} is installed", fix)
        yield found[0].load()()
