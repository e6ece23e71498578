"""The report's charts, as SVG paths in units of bins.

Every run ends with a report, and importing Matplotlib would take longer than all the rest. The page also stretches
these to any width and labels them in HTML, so they stay legible on a phone.
"""

import math
from collections.abc import Iterable
from datetime import timedelta
from itertools import groupby
from typing import NamedTuple

import numpy as np

from pipeline.results.gaps import Interruption
from pipeline.results.report.following import Band
from pipeline.results.report.timeline import TimeAxis
from policy_state.arrays import Floats

SHADES = (0.0, 0.02, 0.1, 0.35, 0.75)  # a cell takes the last shade whose share it exceeds
_THINNEST_GAP = 0.003  # of the chart's width


class Chart(NamedTuple):
    top: float
    paths: list[str]  # each 100 units high


def areas(*series: Floats) -> Chart:
    """Step areas on one scale. Where a value is NaN, nothing is drawn."""
    top = _round_above(max(float(np.nan_to_num(values).max()) for values in series))
    steps = ("".join(f"V{100 - 100 * value / top:.1f}h1" for value in np.nan_to_num(values)) for values in series)
    return Chart(top, [f"M0 100{path}V100z" for path in steps])


def picture(bands: list[Band]) -> list[str]:
    """A path for each shade, with a row for each band."""
    paths = [""] * len(SHADES)
    for row, band in enumerate(bands):
        start = 0
        for shade, cells in groupby(np.searchsorted(SHADES, band.shares).tolist()):
            length = len(list(cells))
            if shade:
                paths[shade - 1] += f"M{start} {row}.08h{length}v.84h-{length}z"
            start += length
    return paths


def gap_path(gaps: Iterable[Interruption], timeline: TimeAxis) -> str:
    """One unit high. Gaps too close to tell apart are drawn as one."""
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


def time_labels(timeline: TimeAxis) -> list[str]:
    """For the start, the middle and the end."""
    span = timeline.end - timeline.start
    pattern = "%d %b %Y" if span > timedelta(days=20) else "%d %b %H:%M" if span > timedelta(minutes=20) else "%H:%M:%S"
    return [f"{timeline.start + share * span:{pattern}}" for share in (0, 0.5, 1)]


def _round_above(value: float) -> float:
    if value <= 0:
        return 1.0
    unit = 10.0 ** math.floor(math.log10(value))
    return next(step * unit for step in (1, 1.2, 1.6, 2, 3, 4, 5, 6, 8, 10) if step * unit >= value)
