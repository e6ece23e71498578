"""A Prometheus endpoint, served by the archiver from the run's summary."""

import time
from collections.abc import Iterator
from contextlib import contextmanager

from prometheus_client import CollectorRegistry, start_http_server
from prometheus_client.core import CounterMetricFamily, GaugeMetricFamily, Metric
from prometheus_client.registry import Collector

from pipeline.store.run import RunDirectory
from policy_state.errors import EarshotError


class _RunMetrics(Collector):
    def __init__(self, run: RunDirectory) -> None:
        self._run = run

    def collect(self) -> Iterator[Metric]:
        summary = self._run.summary()
        counts, progress = summary.counts, summary.progress
        yield CounterMetricFamily("earshot_windows", "Windows archived.", counts.windows)
        yield CounterMetricFamily("earshot_posts", "Posts captured.", counts.posts)
        yield CounterMetricFamily("earshot_on_topic", "On-topic posts captured.", counts.on_topic)
        yield CounterMetricFamily("earshot_rejected", "Records that could not be used.", counts.rejected)
        yield CounterMetricFamily("earshot_gaps", "Rows of gaps/: one for each window that a gap touches.", counts.gaps)
        yield CounterMetricFamily("earshot_reward", "Reward earned.", summary.total_reward)
        if progress and progress.sealed_at:
            sealed = progress.sealed_at.timestamp()
            overdue = max(0.0, time.time() - sealed - summary.window_seconds)
            yield GaugeMetricFamily("earshot_last_seal_timestamp_seconds", "Of the last window archived.", sealed)
            yield GaugeMetricFamily("earshot_lag_seconds", "How long the next window is overdue.", overdue)
            yield GaugeMetricFamily("earshot_followed", "Accounts watched in the last window.", progress.applied)


@contextmanager
def serve_metrics(run: RunDirectory, host: str, port: int) -> Iterator[None]:
    registry = CollectorRegistry()
    registry.register(_RunMetrics(run))
    try:
        server, _ = start_http_server(port, host, registry)
    except OSError as error:
        raise EarshotError(f"Cannot serve metrics on {host}:{port} ({error.strerror}). Change metrics_port.") from None
    with server:
        try:
            yield
        finally:
            server.shutdown()
