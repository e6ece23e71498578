"""CUCBV (Gisselbrecht's thesis): UCB-V of Audibert, Munos and Szepesvari, choosing k at a time."""

import math
from typing import Annotated

import numpy as np
from msgspec import Meta

from policy_state.arrays import Floats
from policy_state.estimates.bounds import NonNegative, RewardBound
from policy_state.estimates.means import IndexPolicy
from policy_state.feedback import Feedback
from policy_state.policy import Parameters, PerAccount


class Cucbv(IndexPolicy):
    """Mean reward plus a bonus that is larger for accounts whose rewards vary."""

    name = "cucbv"

    class Params(Parameters, frozen=True):
        a: Annotated[NonNegative, Meta(description="The weight of the bonus for variance.")] = 1.0
        c: Annotated[NonNegative, Meta(description="The weight of the bonus for being little tried.")] = 1.0
        b: RewardBound = 1.0

    squared_deviations = PerAccount()

    def update(self, feedback: Feedback, rng: np.random.Generator) -> None:
        rows = feedback.followed
        plays = self.plays[rows]
        surprise = feedback.rewards - self.totals[rows] / np.maximum(plays, 1)
        self.squared_deviations[rows] += surprise**2 * plays / (plays + 1)  # Welford's update
        super().update(feedback, rng)

    def index(self, means: Floats, plays: Floats, block: slice) -> Floats:
        params, log_t = self.params, math.log(self.t)
        spread = np.sqrt(2 * params.a * log_t * self.squared_deviations[block])
        scores: Floats = means + (spread + 3 * params.c * params.b * log_t) / plays
        return scores
