"""Sum up who was followed when, and how fast the set changed, for the report's charts."""

from dataclasses import dataclass
from typing import NamedTuple

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from pipeline.results.report.charts import TimeAxis
from pipeline.results.rows import window_numbers
from pipeline.store.run import RunDirectory
from pipeline.store.scanning import batches
from pipeline.store.summary import Summary
from policy_state.arrays import Bools, Floats, Ints

_SHOWN_ALONE = 24
_GROUP_GROWTH = 3


class Band(NamedTuple):
    """A row of the picture: one account, or a group of less followed ones."""

    account: str | None
    size: int
    shares: Floats  # of the band's account-windows that were watched, by bin


@dataclass(frozen=True)
class Following:
    turnover: Floats  # by bin, the share of slots whose account was not watched in the window before; NaN if none
    mean_turnover: float | None
    bands: list[Band]


def following_of(run: RunDirectory, summary: Summary, timeline: TimeAxis, sources: pa.Table) -> Following:
    """`sources` has a row for each account watched, with its number of `windows`."""
    ranked = sources.sort_by([("windows", "descending"), ("account", "ascending")])["account"].combine_chunks()
    edges = _band_edges(len(ranked))
    band_of = np.repeat(np.arange(len(edges) - 1), np.diff(edges))
    cells = np.zeros((len(edges) - 1, timeline.bins))
    new, compared, previous = np.zeros(timeline.bins), np.zeros(timeline.bins), None
    for rows in batches(run, summary, "exposure", ["window_start", "account", "reward"]):
        ranks = pc.index_in(rows["account"], value_set=ranked)
        watched = pc.and_(rows["reward"].is_valid(), ranks.is_valid()).to_numpy()
        if not watched.any():
            continue
        pairs = np.stack([ranks.fill_null(0).to_numpy(), window_numbers(rows, summary.window_seconds)])[:, watched]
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
