"""What a run missed: its gaps, what scrolled off its polled sources, and its recall.

Recall is counted where the run saw the whole stream, and otherwise estimated.
The estimate comes from the random slots. A message heard in a slot drawn with chance p stands for 1/p - 1 unheard ones
(Horvitz and Thompson, 1952). That is unbiased however the policy chooses, because each draw is uniform given the past.
But hits are rare and come in bursts, so the estimate is skewed and a normal interval is too short on its upper side.
The interval is the gamma interval of Fay and Feuer (1997), whose upper end allows for one more burst than was heard.
"""

import math
from collections import Counter
from dataclasses import dataclass
from datetime import datetime, timedelta
from typing import Any, NamedTuple

import msgspec
import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
from numpy.typing import ArrayLike

from pipeline.config.keys import seconds_in
from pipeline.results.protocol import protocol_of
from pipeline.results.snapshot import Snapshot, grouped, once
from pipeline.store.tables import window_numbers
from pipeline.wording import counted, duration, percent
from policy_state.arrays import Floats, Ints
from transforms.polling import TOO_SOON
from transforms.posts import MICROSECONDS
from transforms.windows.ledger import TRUTH_KEYS

_WORTH_SKIPPING = 2000  # windows without a gap, whose exposure need not be read
_CAUSES_SHOWN = 5
LEVEL = 0.95
FEWEST_HITS = 5  # with fewer, a point figure would be mostly noise, and only the interval is given
_FEWEST_DAYS = 5  # for a correlation
_TRUTH_SUMS = {"on_topic": "sum", "caught": "sum"}


class Interruption(msgspec.Struct):
    """One gap, however many windows it spans."""

    start: datetime | None  # a platform may report a loss without saying when
    end: datetime | None
    cause: str
    lost: bool
    paused: bool | None = None

    @property
    def seconds(self) -> float:
        return (self.end - self.start).total_seconds() if self.start and self.end else 0.0


@dataclass(frozen=True)
class Gaps:
    faults: list[Interruption]  # oldest first
    pauses: list[Interruption]  # from the spending of a day's budget to midnight: unwatched, but as the study asked
    seconds_lost: float  # of the whole set's time: an hour without half of the accounts is half an hour

    @property
    def seconds_paused(self) -> float:
        return sum(pause.seconds for pause in self.pauses)

    def __str__(self) -> str:
        said = f"{counted(len(self.faults), 'gap')}, with {duration(self.seconds_lost)} lost"
        paused = f"; paused for {duration(self.seconds_paused)} after the daily budget was spent"
        return (said if self.faults else "no gaps") + (paused if self.pauses else "")


@once
def gaps_of(snapshot: Snapshot) -> Gaps:
    gaps = snapshot.rows("gaps", where=pc.field("account").is_null())  # not those of single polled sources
    whole = _joined([Interruption(**row) for row in gaps.drop_columns("account").to_pylist()])
    faults = [gap for gap in whole if not gap.paused]
    pauses = [gap for gap in whole if gap.paused]
    return Gaps(faults, pauses, _seconds_lost(snapshot, [gap for gap in faults if gap.lost], pauses))


def _joined(pieces: list[Interruption]) -> list[Interruption]:
    """Make whole again the gaps that the table cuts at every window's end."""
    whole: list[Interruption] = []
    latest: dict[str, Interruption] = {}
    for piece in sorted(pieces, key=lambda gap: gap.start.timestamp() if gap.start else 0):
        earlier = latest.get(piece.cause)
        if earlier and piece.seconds and earlier.end == piece.start:
            earlier.end = piece.end
        else:
            whole.append(piece)
            latest[piece.cause] = piece
    return whole


def _seconds_lost(snapshot: Snapshot, losses: list[Interruption], pauses: list[Interruption]) -> float:
    """A gap does not say whom it affected, so each window's loss is capped by what `exposure` shows was unwatched."""
    windows, length = snapshot.windows, snapshot.summary.window_seconds
    edges = np.arange(windows.start, windows.stop + 1, dtype=float) * length
    in_gaps = _covered(losses, edges)
    if not len(hit := np.flatnonzero(in_gaps)):
        return 0.0
    watched, columns = np.zeros(len(windows)), ["window_start", "seconds", "reward", "reason"]
    for near in np.split(hit, np.flatnonzero(np.diff(hit) > _WORTH_SKIPPING) + 1):
        exposure = snapshot.rows("exposure", columns, windows=windows[near[0] : near[-1] + 1])
        watched += _mean_watched(exposure, windows, length)
    unwatched = length - watched - _covered(pauses, edges)
    return float(np.clip(unwatched, 0, in_gaps).sum())


def _covered(gaps: list[Interruption], edges: Floats) -> Floats:
    """The seconds between each two edges that lie in any of the gaps, which are in order and may overlap."""
    times, totals = [edges[0]], [0.0]
    for gap in gaps:
        if gap.start and gap.end and (end := gap.end.timestamp()) > (start := max(gap.start.timestamp(), times[-1])):
            times += [start, end]
            totals += [totals[-1], totals[-1] + end - start]
    return np.diff(np.interp(edges, times, totals))


def _mean_watched(exposure: pa.Table, windows: range, length: int) -> Floats:
    """For each window, the seconds watched for each account asked for."""
    places, seconds = window_numbers(exposure, length) - windows.start, exposure["seconds"].to_numpy()
    # Watched long enough and yet given no reward: the window's records did not all reach the pipeline.
    incomplete = exposure["reward"].is_null().to_numpy() & (2 * seconds >= length)
    asked = np.bincount(places, pc.not_equal(exposure["reason"], "previous").to_numpy(), len(windows))
    return np.bincount(places, np.where(incomplete, 0, seconds), len(windows)) / np.maximum(asked, 1)


class Failing(msgspec.Struct):
    """A source whose latest request failed."""

    account: str
    cause: str
    last_answer: datetime | None  # the start of that window


class Polling(msgspec.Struct, kw_only=True):
    """How the requests to polled sources went."""

    requests: int  # slots that were used
    failed: int
    too_soon: int  # slots that brought nothing, because a feed had asked to be left alone for longer
    median_delay: float | None  # seconds from an on-topic item's own time until it was caught
    long_delay: float | None  # that nine in ten are within
    in_time: float | None  # the share of them caught within the deadline
    overflows: int  # requests whose page did not reach back to the one before
    seconds_scrolled_off: float
    failing: list[Failing]  # those that have failed for longest come first

    def lines(self) -> list[tuple[str, str]]:
        """Labelled phrases, for a terminal or a page."""
        early = f", and {self.too_soon:,} came before a feed was ready to be read again" if self.too_soon else ""
        lines = [("Requests", f"{self.requests:,}, of which {self.failed:,} failed{early}")]
        if self.median_delay is not None and self.long_delay is not None:
            delays = f"half within {duration(self.median_delay)}, nine in ten within {duration(self.long_delay)}"
            in_time = "" if self.in_time is None else f"; {percent(self.in_time)} within the deadline"
            lines.append(("Delay", f"of the on-topic items caught, {delays}{in_time}"))
        scrolled = f"{duration(self.seconds_scrolled_off)} scrolled off, at {counted(self.overflows, 'request')}"
        lines.append(("Missed", scrolled if self.overflows else "nothing scrolled off"))
        causes = Counter(each.cause for each in self.failing).most_common(_CAUSES_SHOWN)
        for place, (cause, count) in enumerate(causes):
            lines.append(("" if place else "Failing", f"{counted(count, 'source')}: {cause}"))
        return lines


def polling_of(snapshot: Snapshot, *, account: str | None = None, last: timedelta | None = None) -> Polling | None:
    """For all sources or one, over the whole run or its `last` days. None unless the run's sources are polled."""
    if not snapshot.summary.settings.get("page"):
        return None
    count = max(1, last // timedelta(seconds=snapshot.summary.window_seconds)) if last else 0
    windows, began = snapshot.windows[-count:], snapshot.start_of(snapshot.windows.start)

    def of_account(column: str) -> pc.Expression:
        return pc.field(column).is_valid() if account is None else pc.field(column) == account

    was_asked = of_account("account") & (pc.field("reward").is_valid() | pc.field("failure").is_valid())
    exposure = snapshot.batches("exposure", ["window_start", "account", "reward", "failure"], windows=windows)
    requests = (rows.append_column("count", pa.repeat(1, len(rows))).filter(was_asked) for rows in exposure)
    outcomes = grouped(requests, ["account", "failure"], {"count": "sum", "window_start": "max"})
    slots = outcomes.sort_by("window_start").to_pylist()
    asked = [row for row in slots if row["failure"] != TOO_SOON]

    # What a source wrote before the study began was not waiting to be caught.
    is_timed = of_account("author") & pc.field("on_topic") & (pc.field("time") >= began)
    columns = ["window_start", "author", "on_topic", "time", "caught"]
    posts = snapshot.rows("posts", columns, windows=windows, where=is_timed)
    delays = _seconds(posts["time"], posts["caught"])
    deadline = (written := protocol_of(snapshot).settings_now.get("deadline")) and seconds_in(written)
    gaps = snapshot.rows("gaps", where=of_account("account") & (pc.field("end") >= snapshot.start_of(windows.start)))
    return Polling(
        requests=sum(row["count"] for row in slots),
        failed=sum(row["count"] for row in asked if row["failure"]),
        too_soon=sum(row["count"] for row in slots if row["failure"] == TOO_SOON),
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


class Share(NamedTuple):
    """The on-topic messages of one day, kind, language or keyword."""

    label: Any
    caught: int
    on_topic: int

    @property
    def recall(self) -> float:
        return self.caught / self.on_topic if self.on_topic else 0.0


@dataclass(frozen=True)
class Truth:
    """What following caught, against all that was on topic."""

    rows: pa.Table  # of the `truth` table, added up

    @property
    def total(self) -> Share:
        kinds = self.by("kind")
        return Share("all", sum(kind.caught for kind in kinds), sum(kind.on_topic for kind in kinds))

    def by(self, column: str) -> list[Share]:
        """Largest first. By `keyword` or `topic`, a message counts for each one that it matched."""
        once = pc.field("keyword").is_null() & pc.field("topic").is_null()
        rows = self.rows.filter(pc.field(column).is_valid() if column in ("keyword", "topic") else once)
        sums = grouped([rows], [column], _TRUTH_SUMS).sort_by([("on_topic", "descending"), (column, "ascending")])
        return [Share(row[column], row["caught"], row["on_topic"]) for row in sums.to_pylist()]

    def days(self) -> list[Share]:
        """In order, and with the days between on which nothing was on topic."""
        found = {share.label: share for share in self.by("day")}
        first, last = min(found), max(found)
        every = (first + timedelta(days=count) for count in range((last - first).days + 1))
        return [found.get(day, Share(day, 0, 0)) for day in every]

    def daily_correlation(self) -> float | None:
        """Pearson's, between the daily counts caught and the true ones."""
        counts = np.array([(day.caught, day.on_topic) for day in self.days()]).T
        varies = counts.shape[1] >= _FEWEST_DAYS and counts.std(axis=1).all()
        return float(np.corrcoef(counts)[0, 1]) if varies else None


@once
def truth_of(snapshot: Snapshot) -> Truth | None:
    """None if the run did not see the whole stream, or nothing in it was on topic."""
    sums = grouped(snapshot.batches("truth"), TRUTH_KEYS, _TRUTH_SUMS)
    return Truth(sums) if pc.sum(sums["on_topic"]).as_py() else None


class Missed(NamedTuple):
    """On-topic messages that known accounts wrote while they were not followed."""

    estimate: float
    low: float
    high: float
    heard: int  # on-topic messages written by accounts while they were followed
    draws: int  # random slots, over all windows
    hits: int  # those in which the account wrote on topic

    @property
    def is_firm(self) -> bool:
        """Whether `estimate` may be shown."""
        return self.hits >= FEWEST_HITS

    def recalls(self) -> tuple[str, ...]:
        """The share heard of what known accounts wrote on topic: its estimate, and its interval's low and high ends."""
        shares = (self.heard / max(missed + self.heard, 1) for missed in (self.estimate, self.high, self.low))
        return tuple(f"{share:.0%}" if 0.1 <= share <= 0.99 else percent(share) for share in shares)


@dataclass
class RandomSlots:
    """Running sums over exposure rows, from which what was missed is estimated."""

    draws: int = 0
    hits: int = 0
    heard: int = 0
    heard_squares: int = 0
    total: float = 0.0
    variance: float = 0.0
    heaviest_weight: float = 0.0
    heaviest_hit: float = 0.0

    def add(self, on_topic: Ints, chances: Floats) -> None:
        """Take more rows. The chance is NaN where the slot was not a random one."""
        self.heard += int(on_topic.sum())
        self.heard_squares += int(np.square(on_topic).sum())
        is_random = ~np.isnan(chances)
        counts, chance = on_topic[is_random], chances[is_random]
        weights = 1 / chance - 1
        self.draws += len(counts)
        self.hits += int(np.count_nonzero(counts))
        self.total += float((counts * weights).sum())
        self.variance += float((np.square(counts) * weights / chance).sum())
        self.heaviest_weight = max(self.heaviest_weight, weights.max(initial=0))
        self.heaviest_hit = max(self.heaviest_hit, (counts * weights).max(initial=0))

    def missed(self) -> Missed | None:
        if not self.draws:
            return None
        # The burst that a typical message came in. The policy's slots hear many more bursts than the random ones.
        burst = self.heard_squares / self.heard if self.heard else 1.0
        low, high = gamma_interval(self.total, self.variance, max(self.heaviest_weight * burst, self.heaviest_hit))
        return Missed(self.total, math.floor(low), math.ceil(high), self.heard, self.draws, self.hits)


@once
def missed_of(snapshot: Snapshot) -> Missed | None:
    """None if no slot was filled at random, or if `truth_of` can count what was missed."""
    if truth_of(snapshot):
        return None
    slots = RandomSlots()
    for rows in snapshot.batches("exposure", ["reward", "on_topic", "chance"]):
        # A slot that was watched for under half of its window does not count as a draw.
        chances = np.where(rows["reward"].is_valid().to_numpy(), rows["chance"].to_numpy(), np.nan)
        slots.add(rows["on_topic"].to_numpy(), chances)
    return slots.missed()


def gamma_interval(total: ArrayLike, variance: ArrayLike, unheard: ArrayLike) -> tuple[Floats, Floats]:
    """Fay and Feuer's interval for a sum of bursts, with room at the top for one more of the size `unheard`."""
    low = _gamma_quantile(np.asarray(total), np.asarray(variance), (1 - LEVEL) / 2)
    return low, _gamma_quantile(np.add(total, unheard), np.add(variance, np.square(unheard)), (1 + LEVEL) / 2)


def _gamma_quantile(mean: Floats, variance: Floats, level: float) -> Floats:
    from scipy.special import gammaincinv  # slow to import, and `status` has no need of it

    with np.errstate(invalid="ignore", divide="ignore"):
        return np.where(mean > 0, gammaincinv(mean**2 / variance, level) * variance / mean, 0.0)
