"""UCB-delta (Abbasi-Yadkori, Pal and Szepesvari, 2011)."""

import math

import numpy as np

from policy_state.arrays import Floats
from policy_state.estimates.bounds import Delta
from policy_state.estimates.means import IndexPolicy
from policy_state.policy import Parameters


class UcbDelta(IndexPolicy):
    """UCB with a fixed confidence, so that the bonus does not grow with time."""

    name = "ucb-delta"

    class Params(Parameters, frozen=True):
        delta: Delta = 0.05

    def index(self, means: Floats, plays: Floats, block: slice) -> Floats:
        confidence = 1 + 2 * math.log(self.size / self.params.delta) + np.log1p(plays)
        scores: Floats = means + np.sqrt((1 + plays) * confidence) / plays
        return scores
