"""Sum up who was followed when, in two passes over `exposure` that hold one row for each account."""

from collections.abc import Iterator
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from pipeline.results.recall import Missed, RandomSlots
from pipeline.results.report.timeline import TimeAxis
from pipeline.store.run import RunDirectory
from pipeline.store.scanning import add_groups, batches
from pipeline.store.summary import Summary
from policy_state.arrays import Bools, Floats

_TOTALS = {"windows": "sum", "reward": "sum", "on_topic": "sum", "received": "sum", "last_on_topic": "max"}
_SHOWN_ALONE = 24
_GROUP_GROWTH = 3


class Band(NamedTuple):
    """A row of the picture: one account, or a group of less followed ones."""

    account: str | None
    size: int
    shares: Floats  # of the band's account-windows that were watched, by bin


@dataclass(frozen=True)
class Following:
    accounts: pa.Table  # each account ever watched, with `_TOTALS`
    turnover: Floats  # by bin, the share of slots whose account was not watched in the window before; NaN if none
    mean_turnover: float | None
    bands: list[Band]
    missed: Missed | None


def following_of(run: RunDirectory, summary: Summary, timeline: TimeAxis) -> Following | None:
    accounts, previous, slots = None, None, RandomSlots()
    new, compared = np.zeros(timeline.bins), np.zeros(timeline.bins)
    for rows in _watched(run, summary, timeline, ["chance", "on_topic", "received"]):
        windows, on_topic = rows["window"].to_numpy(), rows["on_topic"].to_numpy()
        slots.add(on_topic, rows["chance"].to_numpy())
        rows = rows.append_column("windows", pa.array(np.ones(len(rows), np.int64)))
        rows = rows.append_column("last_on_topic", pa.array(windows, mask=on_topic == 0))
        accounts = add_groups(accounts, rows, ["account"], _TOTALS)

        pairs = rows.select(["account", "window"])
        is_comparable, is_new = _changes(pairs, previous)
        compared += timeline.total(windows[is_comparable])
        new += timeline.total(windows[is_comparable & is_new])
        previous = pairs.filter(pa.array(windows == windows.max()))
    if accounts is None:
        return None
    accounts = accounts.sort_by([("windows", "descending"), ("account", "ascending")])
    return Following(
        accounts=accounts,
        turnover=np.divide(new, compared, out=np.full(timeline.bins, np.nan), where=compared > 0),
        mean_turnover=new.sum() / compared.sum() if compared.any() else None,
        bands=_bands(run, summary, timeline, accounts["account"].combine_chunks()),
        missed=slots.missed(),
    )


def _watched(run: RunDirectory, summary: Summary, timeline: TimeAxis, columns: list[str]) -> Iterator[pa.Table]:
    for rows in batches(run, summary, "exposure", ["window_start", "account", "reward", *columns]):
        watched = rows.filter(pc.is_valid(rows["reward"])) if rows["reward"].null_count else rows
        if len(watched):
            yield watched.append_column("window", pa.array(timeline.windows_of(watched)))


def _changes(pairs: pa.Table, previous: pa.Table | None) -> tuple[Bools, Bools]:
    """Which rows follow a window in which anyone was watched, and which have an account that was not."""
    both = pairs if previous is None else pa.concat_tables([previous, pairs])
    codes = both["account"].combine_chunks().dictionary_encode().indices.to_numpy().astype(np.int64)
    windows = both["window"].to_numpy()
    windows = windows - windows.min() + 1
    keys = codes * (windows.max() + 1) + windows
    order = np.argsort(keys)
    is_new = np.ones(len(keys), bool)
    is_new[order[1:]] = np.diff(keys[order]) != 1
    ours = slice(len(both) - len(pairs), None)
    return (np.bincount(windows) > 0)[windows[ours] - 1], is_new[ours]


def _bands(run: RunDirectory, summary: Summary, timeline: TimeAxis, ranked: pa.Array) -> list[Band]:
    edges = _band_edges(len(ranked))
    band_of = np.repeat(np.arange(len(edges) - 1), np.diff(edges))
    cells = np.zeros((len(edges) - 1) * timeline.bins)
    for rows in _watched(run, summary, timeline, []):
        # An unfinished replay may have stored more since the first pass.
        ranks = pc.index_in(rows["account"], value_set=ranked).fill_null(len(ranked) - 1).to_numpy()
        cells += np.bincount(
            band_of[ranks] * timeline.bins + timeline.bin_of(rows["window"].to_numpy()), None, len(cells)
        )
    bands = [
        Band(ranked[first].as_py() if size == 1 else None, size, counts / (size * timeline.sizes))
        for first, size, counts in zip(edges, np.diff(edges).tolist(), cells.reshape(-1, timeline.bins), strict=False)
    ]
    # By when they were followed, so that the picture reads as one account taking over from another.
    alone = sorted(bands[:_SHOWN_ALONE], key=lambda band: np.average(np.arange(timeline.bins), weights=band.shares))
    return alone + bands[_SHOWN_ALONE:]


def _band_edges(count: int) -> list[int]:
    edges = list(range(min(count, _SHOWN_ALONE) + 1))
    while edges[-1] < count:
        edges.append(min(count, edges[-1] * _GROUP_GROWTH))
    return edges
