"""Each account's mean reward, and the frame of the policies that rank by an index of it."""

from abc import abstractmethod

import numpy as np

from policy_state.arrays import Floats, in_blocks
from policy_state.feedback import Feedback
from policy_state.policy import PerAccount, Policy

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
