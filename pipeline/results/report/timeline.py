"""A run's windows, cut into as many bins as a chart can show."""

import math
from dataclasses import dataclass
from datetime import datetime

import numpy as np
import pyarrow as pa

from pipeline.config.wording import duration, window_start
from policy_state.arrays import Floats, Ints
from transforms.posts import MICROSECONDS

_MOST_BINS = 150
_ROUND_SECONDS = (10, 30, 60, 120, 300, 600, 900, 1800, 3600, 7200, 10800, 21600, 43200, 86400, 172800, 604800)


@dataclass(frozen=True)
class TimeAxis:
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
        return math.ceil((self.stop - self.first) / self.per_bin)

    @property
    def sizes(self) -> Floats:
        """Windows in each bin; the last may have fewer."""
        return self.total(np.arange(self.first, self.stop))

    @property
    def bin_length(self) -> str:
        return duration(self.per_bin * self.window_seconds)

    @property
    def start(self) -> datetime:
        return window_start(self.first, self.window_seconds)

    @property
    def end(self) -> datetime:
        return window_start(self.stop, self.window_seconds)

    def windows_of(self, rows: pa.Table) -> Ints:
        windows: Ints = rows["window_start"].cast(pa.int64()).to_numpy() // (self.window_seconds * MICROSECONDS)
        return windows

    def bin_of(self, windows: Ints) -> Ints:
        return np.clip((windows - self.first) // self.per_bin, 0, self.bins - 1)

    def total(self, windows: Ints, values: Floats | None = None) -> Floats:
        return np.bincount(self.bin_of(windows), values, self.bins).astype(float)

    def position(self, time: datetime) -> float:
        """In bins from the start."""
        return (time - self.start).total_seconds() / (self.per_bin * self.window_seconds)
