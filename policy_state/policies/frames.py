"""What the published policies share: the ranges of parameters, and memories of means and of recent plays.

Every range is finite, so that no score can be NaN.
"""

from abc import abstractmethod
from typing import Annotated, Any

import numpy as np
from msgspec import Meta

from policy_state.arrays import Floats, Rows, in_blocks, no_floats, no_rows
from policy_state.feedback import Feedback
from policy_state.policy import PerAccount, Policy
from policy_state.rules import Setup

NonNegative = Annotated[float, Meta(ge=0, le=1e6)]
Positive = Annotated[float, Meta(ge=1e-6, le=1e6)]
Risk = Annotated[float, Meta(ge=1e-12, lt=1)]
Windows = Annotated[int, Meta(ge=1, le=10**9)]

RewardBound = Annotated[Positive, Meta(description="The largest possible reward.")]
Delta = Annotated[Risk, Meta(description="The chance allowed for the confidence bound to fail.")]
NoiseVariance = Annotated[Positive, Meta(description="The variance of a reward about its mean.")]
Ridge = Annotated[Positive, Meta(description="The ridge penalty on the weights (lambda).")]
WeightBound = Annotated[Positive, Meta(description="A bound on the length of the true weight vector.")]
Exploration = Annotated[NonNegative, Meta(description="The weight of the bonus for exploring.")]

ROWS_PER_BLOCK = 16_384


class MeanPolicy(Policy):
    """Remembers how often each account was followed and what it earned."""

    plays = PerAccount()
    totals = PerAccount()

    def update(self, feedback: Feedback, rng: np.random.Generator) -> None:
        self.plays[feedback.followed] += 1
        self.totals[feedback.followed] += feedback.rewards


class IndexPolicy(MeanPolicy):
    """Tries every account once, then ranks them by `index`."""

    @abstractmethod
    def index(self, means: Floats, plays: Floats, block: slice) -> Floats:
        """The scores of the rows in `block`. `plays` is never 0."""

    def score(self, window: int, rng: np.random.Generator) -> Floats:
        return in_blocks(self.size, ROWS_PER_BLOCK, self._score_block)

    def _score_block(self, block: slice) -> Floats:
        untried = self.plays[block] == 0
        plays = self.plays[block] + untried
        scores = self.index(self.totals[block] / plays, plays, block)
        scores[untried] = np.inf
        return scores


class RecentPlays(Policy):
    """Keeps a row, a reward and a window number for each remembered play, oldest first."""

    def __init__(self, params: Any, setup: Setup) -> None:
        super().__init__(params, setup)
        self.recent_rows, self.recent_rewards, self.recent_times = no_rows(), no_floats(), no_rows()

    def remember(self, rows: Rows, rewards: Floats, windows: int) -> tuple[Rows, Floats]:
        """Add this window's plays, and drop and return those that are no longer in the last `windows`."""
        cut = np.searchsorted(self.recent_times, self.t - windows, side="right")
        expired = self.recent_rows[:cut], self.recent_rewards[:cut]
        self.recent_rows = np.concatenate([self.recent_rows[cut:], rows])
        self.recent_rewards = np.concatenate([self.recent_rewards[cut:], rewards])
        self.recent_times = np.concatenate([self.recent_times[cut:], np.full(len(rows), self.t)])
        return expired

    def renumber(self, new_rows: Rows) -> None:
        super().renumber(new_rows)
        moved = new_rows[self.recent_rows]
        kept = moved >= 0
        self.recent_rows = moved[kept]
        self.recent_rewards, self.recent_times = self.recent_rewards[kept], self.recent_times[kept]
