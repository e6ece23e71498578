"""Greedy choice with a falling share of random slots (Auer, Cesa-Bianchi and Fischer, 2002)."""

from typing import Annotated

import numpy as np
from msgspec import Meta

from policy_state.arrays import Floats, Rows, top_k
from policy_state.estimates.bounds import NonNegative, Positive
from policy_state.estimates.means import IndexPolicy
from policy_state.policy import Parameters


class EpsilonGreedy(IndexPolicy):
    """The best mean rewards, with a falling share of slots filled at random."""

    name = "epsilon-greedy"

    class Params(Parameters, frozen=True):
        c: Annotated[NonNegative, Meta(description="How long to explore; 0 is purely greedy.")] = 0.1
        gap: Annotated[Positive, Meta(description="The smallest difference in mean reward worth finding.")] = 0.1

    def index(self, means: Floats, plays: Floats, block: slice) -> Floats:
        return means

    def choose(self, k: int, window: int, rng: np.random.Generator) -> tuple[Rows, Floats]:
        scores, slots = self.score(window, rng), min(k, self.size)
        epsilon = min(1, self.params.c * self.size / (self.params.gap**2 * self.setup.k * self.t))
        explored = rng.binomial(slots, epsilon)
        best = top_k(scores, slots - explored, rng)
        drawn = rng.choice(self.size - len(best), explored, replace=False)
        # Turn positions among the rest into rows, without listing the rest.
        drawn += np.searchsorted(best - np.arange(len(best)), drawn, side="right")
        return np.sort(np.concatenate([best, drawn])), scores
