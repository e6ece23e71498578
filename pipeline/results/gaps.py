"""Count a run's gaps and the time that they cost, in the one way that every command and page uses."""

from dataclasses import dataclass
from datetime import datetime

import msgspec
import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from pipeline.config.wording import counted, duration
from pipeline.results.rows import rows_of, stored_windows, window_numbers
from pipeline.store.run import RunDirectory
from pipeline.store.summary import Summary
from policy_state.arrays import Floats

_BUDGET_SPENT = "the daily budget"  # how the cause of such a row begins
_WORTH_SKIPPING = 2000  # windows without a gap, whose exposure need not be read
_EXPOSURE_COLUMNS = ["window_start", "seconds", "reward", "reason"]


class Interruption(msgspec.Struct):
    start: datetime | None  # a platform may report a loss without saying when
    end: datetime | None
    cause: str
    lost: bool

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


def gaps_of(run: RunDirectory, summary: Summary) -> Gaps:
    whole = _joined([Interruption(**row) for row in rows_of(run, summary, "gaps").to_pylist()])
    faults = [gap for gap in whole if not gap.cause.startswith(_BUDGET_SPENT)]
    pauses = [gap for gap in whole if gap.cause.startswith(_BUDGET_SPENT)]
    return Gaps(faults, pauses, _seconds_lost(run, summary, [gap for gap in faults if gap.lost], pauses))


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


def _seconds_lost(run: RunDirectory, summary: Summary, losses: list[Interruption], pauses: list[Interruption]) -> float:
    """A gap does not say whom it affected, so each window's loss is capped by what `exposure` shows was unwatched."""
    windows, length = stored_windows(summary), summary.window_seconds
    edges = np.arange(windows.start, windows.stop + 1, dtype=float) * length
    in_gaps = _covered(losses, edges)
    if not len(hit := np.flatnonzero(in_gaps)):
        return 0.0
    watched = np.zeros(len(windows))
    for near in np.split(hit, np.flatnonzero(np.diff(hit) > _WORTH_SKIPPING) + 1):
        exposure = rows_of(run, summary, "exposure", _EXPOSURE_COLUMNS, windows=windows[near[0] : near[-1] + 1])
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
