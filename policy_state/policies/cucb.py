"""Combinatorial UCB (Chen, Wang and Yuan, 2013), as Gisselbrecht's thesis applies it to accounts."""

import math

import numpy as np

from policy_state.arrays import Floats
from policy_state.estimates.bounds import RewardBound
from policy_state.estimates.means import IndexPolicy
from policy_state.policy import Parameters


class Cucb(IndexPolicy):
    """Mean reward plus a bonus that shrinks as an account is followed."""

    name = "cucb"

    class Params(Parameters, frozen=True):
        b: RewardBound = 1.0

    def index(self, means: Floats, plays: Floats, block: slice) -> Floats:
        scores: Floats = means + np.sqrt(2 * self.params.b**2 * math.log(self.t) / plays)
        return scores
