"""How a run's polled sources were asked: the requests spent, the delay, what scrolled off, and who is failing."""

from collections import Counter
from datetime import datetime
from typing import Any

import msgspec
import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from pipeline.config.keys import seconds_in
from pipeline.results.methods import protocol_of
from pipeline.results.snapshot import rows_of, stored_windows
from pipeline.store.manifest import Summary
from pipeline.store.run import RunDirectory, add_groups, batches
from pipeline.wording import counted, duration, percent, window_start
from policy_state.arrays import Floats
from transforms.posts import MICROSECONDS

_CAUSES_SHOWN = 5


class Failing(msgspec.Struct):
    """A source whose latest request failed."""

    account: str
    cause: str
    last_answer: datetime | None  # the start of that window


class Polling(msgspec.Struct, kw_only=True):
    requests: int  # slots that were used
    failed: int
    median_delay: float | None  # seconds from an on-topic item's own time until it was caught
    long_delay: float | None  # that nine in ten are within
    in_time: float | None  # the share of them caught within the deadline
    overflows: int  # requests whose page did not reach back to the one before
    seconds_scrolled_off: float
    failing: list[Failing]  # those that have failed for longest come first

    @property
    def causes(self) -> list[tuple[str, int]]:
        """Of the failing sources, the commonest first."""
        return Counter(each.cause for each in self.failing).most_common()

    def lines(self) -> list[tuple[str, str]]:
        """Labelled phrases, for a terminal or a page."""
        lines = [("Requests", f"{self.requests:,}, of which {self.failed:,} failed")]
        if self.median_delay is not None and self.long_delay is not None:
            delays = f"half within {duration(self.median_delay)}, nine in ten within {duration(self.long_delay)}"
            in_time = "" if self.in_time is None else f"; {percent(self.in_time)} within the deadline"
            lines.append(("Delay", f"of the on-topic items caught, {delays}{in_time}"))
        scrolled = f"{duration(self.seconds_scrolled_off)} scrolled off, at {counted(self.overflows, 'request')}"
        lines.append(("Missed", scrolled if self.overflows else "nothing scrolled off"))
        for place, (cause, count) in enumerate(self.causes[:_CAUSES_SHOWN]):
            lines.append(("" if place else "Failing", f"{counted(count, 'source')}: {cause}"))
        return lines


def polling_of(
    run: RunDirectory, summary: Summary, *, account: str | None = None, last_seconds: int | None = None
) -> Polling | None:
    """For all sources or one, over the whole run or its end. None unless the run's sources are polled."""
    if not summary.settings.get("page"):
        return None
    windows = stored_windows(summary)
    began = window_start(windows.start, summary.window_seconds)
    windows = windows[-max(1, last_seconds // summary.window_seconds) :] if last_seconds else windows
    since = window_start(windows.start, summary.window_seconds)

    def of_account(column: str) -> pc.Expression:
        return pc.field(column).is_valid() if account is None else pc.field(column) == account

    is_recent, outcomes = pc.field("window_start") >= since, None
    was_asked = pc.field("reward").is_valid() | pc.field("failure").is_valid()
    for rows in batches(run, summary, "exposure", ["window_start", "account", "reward", "failure"], windows=windows):
        rows = rows.filter(is_recent & of_account("account") & was_asked)
        rows = rows.append_column("count", pa.array(np.ones(len(rows), np.int64)))
        outcomes = add_groups(outcomes, rows, ["account", "failure"], {"count": "sum", "window_start": "max"})
    asked = outcomes.sort_by("window_start").to_pylist() if outcomes else []

    # What a source wrote before the study began was not waiting to be caught.
    is_timed = is_recent & of_account("author") & pc.field("on_topic") & (pc.field("time") >= began)
    columns = ["window_start", "author", "on_topic", "time", "caught"]
    posts = rows_of(run, summary, "posts", columns, windows=windows, where=is_timed)
    delays = _seconds(posts["time"], posts["caught"])
    deadline = (written := protocol_of(run, summary).settings_now.get("deadline")) and seconds_in(written)
    gaps = rows_of(run, summary, "gaps", where=of_account("account") & (pc.field("end") >= since))
    return Polling(
        requests=sum(row["count"] for row in asked),
        failed=sum(row["count"] for row in asked if row["failure"]),
        median_delay=float(np.median(delays)) if len(delays) else None,
        long_delay=float(np.quantile(delays, 0.9)) if len(delays) else None,
        in_time=float(np.mean(delays <= deadline)) if len(delays) and deadline else None,
        overflows=len(gaps),
        seconds_scrolled_off=float(_seconds(gaps["start"], gaps["end"]).sum()),
        failing=_failing(asked),
    )


def _seconds(starts: pa.ChunkedArray, ends: pa.ChunkedArray) -> Floats:
    lengths: Floats = pc.subtract(ends, starts).cast(pa.int64()).to_numpy() / MICROSECONDS
    return np.maximum(lengths, 0)


def _failing(outcomes: list[dict[str, Any]]) -> list[Failing]:
    """From the last window of each account's each outcome, in order of time."""
    latest = {row["account"]: row["failure"] for row in outcomes}
    answered = {row["account"]: row["window_start"] for row in outcomes if not row["failure"]}
    failing = [Failing(account, cause, answered.get(account)) for account, cause in latest.items() if cause]
    return sorted(failing, key=lambda each: (each.last_answer.timestamp() if each.last_answer else 0, each.account))
