"""The baseline that learns nothing."""

import numpy as np

from policy_state.arrays import Floats
from policy_state.policy import Policy


class Random(Policy):
    """Follows a uniformly random k in each window."""

    name = "random"

    def score(self, window: int, rng: np.random.Generator) -> Floats:
        return rng.random(self.size)
