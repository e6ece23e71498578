"""Estimate, from the random slots, the on-topic messages that known accounts wrote while they were not followed.

A message heard in a slot drawn with chance p stands for 1/p - 1 unheard ones (Horvitz and Thompson, 1952). That is
unbiased however the policy chooses, because each draw is uniform given the past. But hits are rare and come in
bursts, so the estimate is skewed and a normal interval is too short on its upper side. The interval is the gamma
interval of Fay and Feuer (1997), whose upper end allows for one more burst than was heard.
"""

import math
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np

from policy_state.arrays import Floats, Ints

LEVEL = 0.95


class Missed(NamedTuple):
    estimate: float
    low: float
    high: float
    heard: int  # on-topic messages written by accounts while they were followed
    draws: int  # random slots, over all windows
    hits: int  # those in which the account wrote on topic

    def share(self, missed: float) -> float:
        """Of all that known accounts wrote on topic."""
        return missed / (missed + self.heard) if missed else 0.0


@dataclass
class RandomSlots:
    """Running sums over exposure rows."""

    draws: int = 0
    hits: int = 0
    heard: int = 0
    heard_squares: int = 0
    total: float = 0.0
    variance: float = 0.0
    heaviest_weight: float = 0.0
    heaviest_hit: float = 0.0

    def add(self, on_topic: Ints, chances: Floats) -> None:
        """Rows watched long enough. The chance is NaN where the slot was not a random one."""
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
        unheard = max(self.heaviest_weight * burst, self.heaviest_hit)
        low = _gamma_quantile(self.total, self.variance, (1 - LEVEL) / 2)
        high = _gamma_quantile(self.total + unheard, self.variance + unheard**2, (1 + LEVEL) / 2)
        return Missed(self.total, math.floor(low), math.ceil(high), self.heard, self.draws, self.hits)


def _gamma_quantile(mean: float, variance: float, level: float) -> float:
    from scipy.special import gammaincinv  # slow to import, and most runs have no random slots

    return float(gammaincinv(mean**2 / variance, level) * variance / mean) if mean else 0.0
