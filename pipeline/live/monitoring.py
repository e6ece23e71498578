"""Tell others how a study is doing: alerts when that changes, pings while all is well, and Prometheus metrics."""

import logging
import os
import threading
import time
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

import httpx
from prometheus_client import CollectorRegistry, start_http_server
from prometheus_client.core import CounterMetricFamily, GaugeMetricFamily, Metric
from prometheus_client.registry import Collector

from pipeline.config.keys import seconds_in
from pipeline.config.study import Study
from pipeline.results.snapshot import Snapshot
from pipeline.results.status import Status, folders_of, full_disk, read_sign, status_of
from pipeline.store.run import RunDirectory
from policy_state.errors import EarshotError

_log = logging.getLogger(__name__)

_LOOK_SECONDS = 30  # or a window, if that is shorter
_WELL = ("capturing", "quiet", "paused")


class Alerts:
    """Judges a study as `earshot status` does. Each trouble is told once, and so is its end.

    The addresses are secrets, so no message or log repeats them.
    """

    def __init__(self, study: Study) -> None:
        self._study, self._run = study, RunDirectory(study.out)
        self._notifier = _notifier(study.alerts.to_env) if study.alerts.to_env else None
        self._ping = _ping_address(study.alerts.ping_env) if study.alerts.ping_env else None
        self._patience = seconds_in(study.alerts.after, "alerts.after")
        self._unwell_since: float | None = None
        self._told: set[str] = set()
        if sign := read_sign(self._run, "study"):  # it did not stop on purpose, so word of its recovery is due
            self._told.add("interruption" if sign.ended else "death")
        self._woken = threading.Event()

    @contextmanager
    def watching(self) -> Iterator[None]:
        """Look at the study from time to time during the block, and once more after it."""
        if not (self._notifier or self._ping):
            yield
            return
        is_over = False

        def watch() -> None:
            while not is_over:
                self._woken.wait(min(self._study.rules.window_seconds, _LOOK_SECONDS))
                self._woken.clear()
                self.look()

        (watcher := threading.Thread(target=watch, daemon=True)).start()
        try:
            yield
        finally:
            is_over = True
            self.wake()
            watcher.join()
            self.look()

    def wake(self) -> None:
        """Look now, as something has happened."""
        self._woken.set()

    def look(self, now: float | None = None) -> None:
        now = time.monotonic() if now is None else now
        try:
            summary = self._run.summary()
            status, is_full = status_of(Snapshot(self._run, summary)), full_disk(folders_of(self._run, summary))
        except (EarshotError, OSError) as error:  # the pings stop, which says so
            _log.warning("The study's state cannot be read: %s", error)
            return
        if status.state == "interrupted":
            self._tell("interruption", "was interrupted", status.explanation)
        elif status.state in ("broken", "stale"):
            self._unwell_since = now if self._unwell_since is None else self._unwell_since
            if is_full or now - self._unwell_since >= self._patience:
                self._tell("capture", "is not capturing", status.explanation)
        elif status.state in _WELL:
            self._unwell_since = None
            self._tell_of_end({"capture", "interruption", "death"}, "has recovered", status.explanation)
            self._mind_disk(status)
        if self._ping and status.state in (*_WELL, "starting"):
            self._send_ping(self._ping)

    def _mind_disk(self, status: Status) -> None:
        if status.disk and status.disk.is_filling:
            self._tell("disk", "is filling its disk", f"It has {status.disk}.")
        elif status.disk:
            self._tell_of_end({"disk"}, "has room again", f"It has {status.disk}.")

    def _tell(self, trouble: str, news: str, body: str) -> None:
        if trouble not in self._told and self._send(news, body, "failure"):
            self._told.add(trouble)

    def _tell_of_end(self, troubles: set[str], news: str, body: str) -> None:
        if troubles & self._told and self._send(news, body, "success"):
            self._told -= troubles

    def _send(self, news: str, body: str, kind: str) -> bool:
        """Returns False if nobody was reached, so that it is tried again."""
        if self._notifier is None:
            return True
        title = f"The Earshot study {self._study.name} {news}"
        reached = [bool(each.notify(title=title, body=body, notify_type=kind)) for each in self._notifier]
        if not all(reached):
            _log.warning("An alert did not reach an address in %s.", self._study.alerts.to_env)
        return any(reached)

    def _send_ping(self, address: str) -> None:
        try:
            httpx.get(address, timeout=10, follow_redirects=True).raise_for_status()
        except httpx.HTTPError as error:
            _log.warning("The ping to %s failed (%s).", self._study.alerts.ping_env, type(error).__name__)


def _notifier(variable: str) -> Any:
    import apprise  # slow, and most studies have no need of it

    logging.getLogger("apprise").setLevel(logging.CRITICAL)  # it would quote an address that it cannot read
    notifier = apprise.Apprise()
    if not notifier.add(_secret(variable)):
        raise EarshotError(
            f"{variable} has an address that Apprise cannot use. Examples: mailtos://USER:PASSWORD@example.org, "
            "slack://TOKEN/CHANNEL, jsons://example.org/hook."
        )
    return notifier


def _ping_address(variable: str) -> str:
    address = _secret(variable)
    try:
        if (url := httpx.URL(address)).scheme in ("http", "https") and url.host:
            return address
    except httpx.InvalidURL:
        pass
    raise EarshotError(f"{variable} must hold one address that begins with https:// or http://.")


def _secret(variable: str) -> str:
    if not (value := os.environ.get(variable, "").strip()):
        raise EarshotError(f"The environment variable {variable}, which [alerts] names, is not set.")
    return value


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
