"""Collects the Prometheus metrics for /metrics. Labels come from mcpsh or a script's text, never from a caller."""

from collections import Counter
from collections.abc import Callable, Iterable, Iterator

import prometheus_client
from prometheus_client.core import GaugeMetricFamily, Metric

from mcpsh.calls.caller import CallRecord, RequestRecord
from mcpsh.calls.failures import OUTCOMES

_BUCKETS = (0.005, 0.01, 0.025, 0.05, 0.1, 0.25, 0.5, 1, 2.5, 5, 10, 30, 60, 300)

IsNamed = Callable[[str, str], bool]  # a test of a call's kind and name


class Metrics:
    """One server's counters and histograms."""

    CONTENT_TYPE = "text/plain; version=0.0.4; charset=utf-8"

    def __init__(self, is_served: IsNamed) -> None:
        self._is_served = is_served
        self._calls = prometheus_client.Counter(
            "mcpsh_calls", "Calls that have ended.", ["kind", "tool", "outcome"], registry=None
        )
        self._durations = prometheus_client.Histogram(
            "mcpsh_call_duration_seconds",
            "With the wait in the queue.",
            ["kind", "tool"],
            registry=None,
            buckets=_BUCKETS,
        )
        self._refusals = prometheus_client.Counter(
            "mcpsh_refused_requests", "Requests that HTTP refused.", ["status"], registry=None
        )

    def observe(self, record: CallRecord | RequestRecord) -> None:
        if isinstance(record, CallRecord):
            name = record.name if self._is_served(record.kind, record.name) else ""
            # Only known codes become labels, since `mcp_fail "$code"` may pass on a caller's argument.
            outcome = record.outcome if not record.is_failure or record.outcome in OUTCOMES else "other_failure"
            self._calls.labels(record.kind, name, outcome).inc()
            self._durations.labels(record.kind, name).observe(record.ms / 1000)
        elif record.status:
            self._refusals.labels(str(record.status)).inc()

    def page(self, running: int, queued: int, jobs: Counter[str], is_shown: IsNamed) -> bytes:
        """Render the metrics, leaving out the tools that `is_shown` hides from this caller."""
        of_jobs = GaugeMetricFamily("mcpsh_jobs", "Jobs that are not over, in the whole store.", labels=["state"])
        for state, count in jobs.items():
            of_jobs.add_metric([state], count)
        families = [
            *_less_hidden([*self._calls.collect(), *self._durations.collect(), *self._refusals.collect()], is_shown),
            GaugeMetricFamily("mcpsh_calls_running", "Calls that have a slot.", running),
            GaugeMetricFamily("mcpsh_calls_queued", "Calls that wait for one.", queued),
            of_jobs,
        ]
        return prometheus_client.generate_latest(_Page(families))


class _Page:
    """A fixed list of metrics, as the collector that prometheus_client renders."""

    def __init__(self, families: list[Metric]) -> None:
        self._families = families

    def collect(self) -> Iterable[Metric]:
        return self._families


def _less_hidden(families: list[Metric], is_shown: IsNamed) -> Iterator[Metric]:
    for family in families:
        family.samples = [
            sample
            for sample in family.samples
            if not sample.name.endswith("_created")
            and (not sample.labels.get("tool") or is_shown(sample.labels["kind"], sample.labels["tool"]))
        ]
        yield family
