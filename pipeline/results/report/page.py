"""report.html: one page that needs no script, no network and no other file."""

import logging
import math
import time
from collections.abc import Iterator
from contextlib import nullcontext, suppress
from datetime import UTC, datetime
from typing import Any

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
from filelock import FileLock

from pipeline.config import wording
from pipeline.config.wording import printable
from pipeline.results.gaps import gaps_of
from pipeline.results.methods import facts_of
from pipeline.results.pages import render
from pipeline.results.report import charts
from pipeline.results.report.following import following_of
from pipeline.results.report.timeline import TimeAxis
from pipeline.results.status import status_of
from pipeline.store import files
from pipeline.store.deletions import deleted_by, pending_deletions
from pipeline.store.orders import read_orders
from pipeline.store.run import RunDirectory
from pipeline.store.scanning import batches, committed_parts, part_holding
from pipeline.store.summary import Summary

_log = logging.getLogger(__name__)

_TOP_ACCOUNTS, _SAMPLES, _SAMPLE_LENGTH = 10, 2, 400
_GAPS_LISTED, _ORDERS_LISTED = 15, 30
_REFRESH_SECONDS, _LONGEST_WAIT = 60, 300


def write_report(run: RunDirectory) -> str:
    """Returns the page's path."""
    # Writers take turns, so that a page begun before `forget` cannot land after the one that `forget` writes.
    with nullcontext() if files.is_remote(run.path) else FileLock(run.file(".report.lock")):
        files.write(run.file("report.html"), report_page(run).encode())
    return run.file("report.html")


class Refresher:
    """Keeps a live run's report current, and so free of deleted posts: every minute if it is quick, else every five."""

    def __init__(self, run: RunDirectory) -> None:
        self._run = run
        self._due = time.monotonic() + _REFRESH_SECONDS

    def refresh(self, *, now: bool = False) -> None:
        if (began := time.monotonic()) < self._due and not now:
            return
        try:
            write_report(self._run)
        except Exception:  # a capture matters more than its report
            _log.exception("Could not refresh the report.")
            with suppress(OSError):
                files.delete(self._run.file("report.html"))  # the old page may quote a post since deleted
        took = time.monotonic() - began
        self._due = began + took + min(max(_REFRESH_SECONDS, 100 * took), _LONGEST_WAIT)


def report_page(run: RunDirectory) -> str:
    summary = run.summary()
    found = gaps_of(run, summary)
    gaps = found.faults
    longest = sorted(range(len(gaps)), key=lambda index: -gaps[index].seconds)[:_GAPS_LISTED]
    values: dict[str, Any] = {
        "summary": summary,
        "status": status_of(run, summary),
        "now": datetime.now(UTC),
        "facts": facts_of(summary),
        "gaps": gaps,
        "longest_gaps": [gaps[index] for index in sorted(longest)],
        "seconds_lost": found.seconds_lost,
        "orders": list(read_orders(run.path).values()),
        "orders_listed": _ORDERS_LISTED,
        "timeline": None,
        "following": None,
    }
    if parts := list(batches(run, summary, "windows")):
        values |= _over_time(run, summary, pa.concat_tables(parts))
        values["gap_path"] = charts.gap_path(gaps, values["timeline"])
    page = render(__package__, "report.html", **values, wording=wording)
    # Markup is escaped by the template; this is for whoever prints the file, and for marks that reorder a line.
    return printable(page, keep_lines=True)


def _over_time(run: RunDirectory, summary: Summary, windows: pa.Table) -> dict[str, Any]:
    first, last = (
        int(end.as_py().timestamp()) // summary.window_seconds for end in pc.min_max(windows["window_start"]).values()
    )
    timeline = TimeAxis(first, last + 1, summary.window_seconds)
    posts, on_topic, reward = (
        timeline.total(timeline.windows_of(windows), windows[name].to_numpy()) / timeline.sizes
        for name in ("posts", "on_topic", "reward")
    )
    values = {
        "timeline": timeline,
        "time_labels": charts.time_labels(timeline),
        "yield_chart": charts.areas(posts, on_topic),
        "reward_chart": charts.areas(reward),
    }
    if (following := following_of(run, summary, timeline)) is None:
        return values
    earners = following.accounts.filter(pc.field("reward") > 0).sort_by(
        [("reward", "descending"), ("account", "ascending")]
    )
    return values | {
        "following": following,
        "picture": charts.picture(following.bands),
        "turnover_chart": charts.areas(100 * following.turnover),
        "concentration": list(_concentration(earners, following.accounts)),
        "top": _with_samples(run, summary, earners.slice(0, _TOP_ACCOUNTS).to_pylist()),
    }


def _concentration(earners: pa.Table, everyone: pa.Table) -> Iterator[tuple[int, float, float]]:
    """The shares of reward and of slots that went to the best 1, 10, 100... accounts, and to all that earned."""
    if not len(earners):
        return
    reward, slots = np.cumsum(earners["reward"].to_numpy()), np.cumsum(earners["windows"].to_numpy())
    for count in [*(10**power for power in range(math.ceil(math.log10(len(earners))))), len(earners)]:
        yield count, reward[count - 1] / reward[-1], slots[count - 1] / pc.sum(everyone["windows"]).as_py()


def _with_samples(run: RunDirectory, summary: Summary, top: list[dict[str, Any]]) -> list[dict[str, Any]]:
    """Each account's latest on-topic posts, from the one part that `exposure` points to."""
    parts, kept = committed_parts(run, summary, "posts"), ~deleted_by(pending_deletions(run, summary))
    holders = [account["last_on_topic"] and part_holding(parts, account["last_on_topic"]) for account in top]
    wanted = pc.field("on_topic") & pc.field("author").isin(pa.array([each["account"] for each in top], pa.string()))
    columns = ["id", "author", "text", "time", "kind", "target", "original", "on_topic"]
    posts = {part: run.read_part("posts", part, columns).filter(wanted & kept) for part in set(holders) if part}
    for account, part in zip(top, holders, strict=True):
        own = posts[part].filter(pc.field("author") == account["account"]) if part else None
        latest = own.sort_by([("kind", "ascending"), ("time", "descending")])[:_SAMPLES].to_pylist() if own else []
        account["samples"] = [post | {"text": _shortened(post["text"])} for post in latest]
    return top


def _shortened(text: str) -> str:
    text = " ".join(text.split())
    return text if len(text) <= _SAMPLE_LENGTH else text[:_SAMPLE_LENGTH] + "…"
