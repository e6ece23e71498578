"""Discounted UCB (Kocsis and Szepesvari, 2006; Garivier and Moulines, 2011)."""

import math
from typing import Annotated

import numpy as np
from msgspec import Meta

from policy_state.arrays import Floats
from policy_state.estimates.bounds import Exploration, RewardBound
from policy_state.estimates.means import IndexPolicy
from policy_state.feedback import Feedback
from policy_state.policy import Parameters

_FORGOTTEN = 1e-100  # below this an account counts as untried, long before its bonus could overflow


class DiscountedUcb(IndexPolicy):
    """UCB in which old rewards fade."""

    name = "discounted-ucb"

    class Params(Parameters, frozen=True):
        discount: Annotated[float, Meta(gt=0, lt=1, description="The share of a reward left a window later.")] = 0.995
        xi: Exploration = 0.6
        b: RewardBound = 1.0

    def update(self, feedback: Feedback, rng: np.random.Generator) -> None:
        fading = self.params.discount * (self.plays > _FORGOTTEN)
        self.plays[:] *= fading
        self.totals[:] *= fading
        super().update(feedback, rng)

    def index(self, means: Floats, plays: Floats, block: slice) -> Floats:
        params = self.params
        windows = (1 - params.discount**self.t) / (1 - params.discount)
        scores: Floats = means + 2 * params.b * np.sqrt(params.xi * math.log(windows) / plays)
        return scores
