"""Empirical KL-UCB (Cappe, Garivier, Maillard, Munos and Stoltz, 2013)."""

import math
from typing import Annotated

import numpy as np
from msgspec import Meta

from policy_state.arrays import Floats
from policy_state.estimates.bounds import RewardBound
from policy_state.estimates.divergences import empirical_upper
from policy_state.estimates.means import IndexPolicy
from policy_state.feedback import Feedback
from policy_state.policy import Parameters, PerAccount


class EmpiricalKlUcb(IndexPolicy):
    """kl-UCB that uses the whole histogram of an account's rewards and assumes no law."""

    name = "empirical-kl-ucb"

    class Params(Parameters, frozen=True):
        levels: Annotated[int, Meta(ge=2, le=16, description="How many values rewards are rounded to.")] = 11
        b: RewardBound = 1.0
        log_log: Annotated[bool, Meta(description="Explore by ln t + ln ln t instead of ln t.")] = True

    histogram = PerAccount(shape=lambda policy: (policy.params.levels,), dtype=np.int32)

    def update(self, feedback: Feedback, rng: np.random.Generator) -> None:
        super().update(feedback, rng)
        position = np.clip(feedback.rewards / self.params.b, 0, 1) * (self.params.levels - 1)
        # Rounding at random keeps the mean, however small the rewards.
        level = position.astype(int) + (rng.random(len(position)) < position % 1)
        self.histogram[feedback.followed, level] += 1

    def index(self, means: Floats, plays: Floats, block: slice) -> Floats:
        log_t = math.log(self.t)
        budgets = (log_t + math.log(max(log_t, 1)) if self.params.log_log else log_t) / plays
        scores: Floats = -np.expm1(-budgets)  # exact for an account that never earned
        histogram = self.histogram[block]
        earners = np.flatnonzero(histogram[:, 0] < self.plays[block])
        values = np.linspace(0, 1, self.params.levels)
        scores[earners] = empirical_upper(histogram[earners] / plays[earners, None], values, budgets[earners])
        scores *= self.params.b
        return scores
