"""The report's charts of posts, gaps and who was followed when, as SVG paths in units of bins.

Every run ends with a report, and importing Matplotlib would take longer than all the rest. The page also stretches
these to any width and labels them in HTML, so they stay legible on a phone.
"""

import math
from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from datetime import datetime, timedelta
from itertools import groupby
from typing import NamedTuple

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from pipeline.config.keys import seconds_in
from pipeline.results.coverage import Interruption
from pipeline.results.snapshot import Snapshot
from pipeline.store.tables import window_numbers
from pipeline.wording import window_start
from policy_state.arrays import Bools, Floats, Ints

_SHADES = (0.0, 0.02, 0.1, 0.35, 0.75)  # a cell takes the last shade whose share it exceeds
_THINNEST_GAP = 0.003  # of the chart's width
_MOST_BINS = 150
_ROUND_SECONDS = [*map(seconds_in, "10s 30s 1m 2m 5m 10m 15m 30m 1h 2h 3h 6h 12h 1d 2d 7d".split())]  # noqa: SIM905
_SHOWN_ALONE = 24
_GROUP_GROWTH = 3


@dataclass(frozen=True)
class TimeAxis:
    """A run's windows, cut into as many bins as a chart can show."""

    first: int
    stop: int
    window_seconds: int

    @property
    def per_bin(self) -> int:
        """Windows in a bin: a round length of time if one is near."""
        least = math.ceil((self.stop - self.first) / _MOST_BINS)
        fitting = (seconds // self.window_seconds for seconds in _ROUND_SECONDS if seconds % self.window_seconds == 0)
        return next((count for count in fitting if least <= count <= 2 * least), least) if least > 1 else 1

    @property
    def bins(self) -> int:
        return math.ceil(self.width)

    @property
    def sizes(self) -> Floats:
        """Windows in each bin; the last may have fewer."""
        return self.total(np.arange(self.first, self.stop))

    @property
    def width(self) -> float:
        """In bins."""
        return (self.stop - self.first) / self.per_bin

    def labels(self) -> list[str]:
        """For the start, the middle and the end."""
        start, end = (window_start(edge, self.window_seconds) for edge in (self.first, self.stop))
        minutes = (end - start) / timedelta(minutes=1)
        pattern = "%d %b %Y" if end - start > timedelta(days=20) else "%d %b %H:%M" if minutes > 20 else "%H:%M:%S"
        return [f"{start + share * (end - start):{pattern}}" for share in (0, 0.5, 1)]

    def bin_of(self, windows: Ints) -> Ints:
        return np.clip((windows - self.first) // self.per_bin, 0, self.bins - 1)

    def total(self, windows: Ints, values: Floats | None = None) -> Floats:
        return np.bincount(self.bin_of(windows), values, self.bins).astype(float)

    def means(self, windows: pa.Table, column: str) -> Floats:
        """Each bin's mean of a column of the `windows` table."""
        return self.total(window_numbers(windows, self.window_seconds), windows[column].to_numpy()) / self.sizes

    def position(self, time: datetime) -> float:
        """In bins from the start."""
        return (time.timestamp() / self.window_seconds - self.first) / self.per_bin


class Chart(NamedTuple):
    top: float
    paths: list[str]  # each 100 units high


def areas(*series: Sequence[float] | Floats) -> Chart:
    """Step areas on one scale. Where a value is NaN, nothing is drawn."""
    top = _round_above(max(float(np.nan_to_num(values).max()) for values in series))
    steps = ("".join(f"V{100 - 100 * value / top:.1f}h1" for value in np.nan_to_num(values)) for values in series)
    return Chart(top, [f"M0 100{path}V100z" for path in steps])


def picture(rows: Iterable[Floats]) -> list[str]:
    """Rows of shares as shaded cells: one path for each shade."""
    paths = [""] * len(_SHADES)
    for row, shares in enumerate(rows):
        start = 0
        for shade, cells in groupby(np.searchsorted(_SHADES, shares).tolist()):
            length = len(list(cells))
            if shade:
                paths[shade - 1] += f"M{start} {row}.08h{length}v.84h-{length}z"
            start += length
    return paths


def gap_path(gaps: Iterable[Interruption], timeline: TimeAxis) -> str:
    """Bands one unit high over the time that was lost. Gaps too close to tell apart are drawn as one."""
    spans: list[list[float]] = []
    for gap in gaps:
        if gap.lost and gap.start and gap.end:
            start = timeline.position(gap.start)
            end = max(timeline.position(gap.end), start + _THINNEST_GAP * timeline.bins)
            if spans and start <= spans[-1][1]:
                spans[-1][1] = max(end, spans[-1][1])
            else:
                spans.append([start, end])
    return "".join(f"M{start:.3f} 0H{end:.3f}V1H{start:.3f}z" for start, end in spans)


def _round_above(value: float) -> float:
    if value <= 0:
        return 1.0
    unit = 10.0 ** math.floor(math.log10(value))
    return next(step * unit for step in (1, 1.2, 1.6, 2, 3, 4, 5, 6, 8, 10) if step * unit >= value)


class Band(NamedTuple):
    """A row of the picture: one account, or a group of less followed ones."""

    account: str | None
    size: int
    shares: Floats  # of the band's account-windows that were watched, by bin


@dataclass(frozen=True)
class Following:
    """Who was followed when."""

    turnover: Floats  # by bin, the share of slots whose account was not watched in the window before; NaN if none
    mean_turnover: float | None
    bands: list[Band]


def following_of(snapshot: Snapshot, timeline: TimeAxis, ranking: pa.Table) -> Following:
    """`ranking` has a row for each account watched, with its number of `windows`."""
    ranked = ranking.sort_by([("windows", "descending"), ("account", "ascending")])["account"].combine_chunks()
    edges = _band_edges(len(ranked))
    band_of = np.repeat(np.arange(len(edges) - 1), np.diff(edges))
    cells = np.zeros((len(edges) - 1, timeline.bins))
    new, compared, previous = np.zeros(timeline.bins), np.zeros(timeline.bins), None
    for rows in snapshot.batches("exposure", ["window_start", "account", "reward"]):
        ranks = pc.index_in(rows["account"], value_set=ranked)
        watched = pc.and_(rows["reward"].is_valid(), ranks.is_valid()).to_numpy()
        if not watched.any():
            continue
        pairs = np.stack([ranks.fill_null(0).to_numpy(), window_numbers(rows, timeline.window_seconds)])[:, watched]
        accounts, windows = pairs
        np.add.at(cells, (band_of[accounts], timeline.bin_of(windows)), 1)
        is_comparable, is_new = _changes(pairs, previous)
        compared += timeline.total(windows[is_comparable])
        new += timeline.total(windows[is_comparable & is_new])
        previous = pairs[:, windows == windows.max()]
    return Following(
        turnover=np.divide(new, compared, out=np.full(timeline.bins, np.nan), where=compared > 0),
        mean_turnover=new.sum() / compared.sum() if compared.any() else None,
        bands=_bands(ranked, edges, cells / timeline.sizes),
    )


def _changes(pairs: Ints, previous: Ints | None) -> tuple[Bools, Bools]:
    """Which pairs of account and window follow a window in which anyone was watched, and which are newcomers."""
    accounts, windows = pairs if previous is None else np.hstack([previous, pairs])
    windows = windows - windows.min() + 1
    keys = accounts * (windows.max() + 1) + windows
    order = np.argsort(keys)
    is_new = np.ones(len(keys), bool)
    is_new[order[1:]] = np.diff(keys[order]) != 1
    ours = slice(-pairs.shape[1], None)
    return (np.bincount(windows) > 0)[windows[ours] - 1], is_new[ours]


def _bands(ranked: pa.Array, edges: list[int], cells: Floats) -> list[Band]:
    bands = [
        Band(ranked[first].as_py() if size == 1 else None, size, watched / size)
        for first, size, watched in zip(edges[:-1], np.diff(edges).tolist(), cells, strict=True)
    ]
    # By when they were followed, so that the picture reads as one account taking over from another.
    alone = sorted(
        bands[:_SHOWN_ALONE], key=lambda band: band.shares @ np.arange(cells.shape[1]) / (band.shares.sum() or 1)
    )
    return alone + bands[_SHOWN_ALONE:]


def _band_edges(count: int) -> list[int]:
    edges = list(range(min(count, _SHOWN_ALONE) + 1))
    while edges[-1] < count:
        edges.append(min(count, edges[-1] * _GROUP_GROWTH))
    return edges
