"""Sliding-window UCB (Garivier and Moulines, 2011)."""

import math
from typing import Annotated

import numpy as np
from msgspec import Meta

from policy_state.arrays import Floats
from policy_state.estimates.bounds import Exploration, RewardBound, Windows
from policy_state.estimates.means import IndexPolicy
from policy_state.estimates.recent import RecentPlays
from policy_state.feedback import Feedback
from policy_state.policy import Parameters


class SlidingWindowUcb(IndexPolicy, RecentPlays):
    """UCB over the latest windows only."""

    name = "sliding-window-ucb"

    class Params(Parameters, frozen=True):
        history: Annotated[Windows, Meta(description="For how many windows a reward counts.")] = 200
        xi: Exploration = 0.6
        b: RewardBound = 1.0

    def update(self, feedback: Feedback, rng: np.random.Generator) -> None:
        rows, rewards = self.remember(feedback.followed, feedback.rewards, self.params.history)
        self.plays[rows] -= 1
        self.totals[rows] = (self.totals[rows] - rewards) * (self.plays[rows] > 0)  # leave no rounding error behind
        super().update(feedback, rng)

    def index(self, means: Floats, plays: Floats, block: slice) -> Floats:
        params = self.params
        scores: Floats = means + params.b * np.sqrt(params.xi * math.log(min(self.t, params.history)) / plays)
        return scores
