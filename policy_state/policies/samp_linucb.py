"""SampLinUCB (Gisselbrecht's thesis, chapter 6): linear UCB on lasting profiles, of which contexts are samples.

It departs from the printed algorithm in weighing a play by the inverse of its variance, not of its deviation, and in
scaling both bonuses down: at full size the one for profiles stays at its cap for thousands of samples.
"""

import math
from typing import Annotated, Any

import numpy as np
from msgspec import Meta

from policy_state.arrays import Floats, Rows, one_thread
from policy_state.feedback import Feedback
from policy_state.policies.frames import Delta, MeanPolicy, NoiseVariance, NonNegative, Positive, Ridge, WeightBound
from policy_state.policies.linear import Ellipsoid
from policy_state.policy import Parameters, PerAccount
from policy_state.rules import Setup

_REBUILD_EVERY = 1000  # windows; rounding errors of the running sums would otherwise add up for ever
_REBUILD_ROWS = 65_536


class SampLinUcb(MeanPolicy):
    """Linear UCB on each account's average context, allowing for the error in that average."""

    name = "samp-linucb"
    needs_contexts = True

    class Params(Parameters, frozen=True):
        c_alpha: Annotated[NonNegative, Meta(description="Scales the bonus for the weights; 1 as published.")] = 0.25
        c_rho: Annotated[NonNegative, Meta(description="Scales the bonus for a profile; 1 as published.")] = 0.003
        noise: NoiseVariance = 1.0
        context_bound: Annotated[Positive, Meta(description="A bound on the length of a context.")] = 1.0
        weight_bound: WeightBound = 1.0
        ridge: Ridge = 2.0
        delta: Delta = 0.05
        wait: Annotated[bool, Meta(description="Follow no account until the sample has shown it.")] = False

    samples = PerAccount()
    sample_sums = PerAccount(shape=lambda policy: (policy.setup.dimensions,))
    profiles = PerAccount(shape=lambda policy: (policy.setup.dimensions,), dtype=np.float32)

    def __init__(self, params: Any, setup: Setup) -> None:
        super().__init__(params, setup)
        self._rebuild()

    def see(self, rows: Rows, contexts: Floats) -> None:
        self._count(rows, -1)
        self.samples[rows] += 1
        self.sample_sums[rows] += contexts
        self.profiles[rows] = self.sample_sums[rows] / self.samples[rows, None]
        self._count(rows, +1)

    def update(self, feedback: Feedback, rng: np.random.Generator) -> None:
        super().update(feedback, rng)
        self._add_plays(feedback.followed, np.ones(len(feedback.followed)), feedback.rewards)
        if self.t % _REBUILD_EVERY == 0:
            self._rebuild()

    def score(self, window: int, rng: np.random.Generator) -> Floats:
        params, d = self.params, self.setup.dimensions
        belief = Ellipsoid(self.precision, self.moment)
        alpha = params.c_alpha * belief.radius(params.ridge, params.delta, 1, params.weight_bound)
        reach = params.c_rho * d * math.sqrt(2 * math.log(2 * d * self.t**2 / params.delta))
        rho = params.context_bound * np.minimum(2, reach / np.sqrt(np.maximum(self.samples, 1)))
        scores = belief.upper_bounds(self.profiles, alpha)
        scores += rho * (np.linalg.norm(belief.weights) + alpha / math.sqrt(params.ridge))
        scores[self.samples == 0] = -np.inf if params.wait else np.inf
        return scores

    def keep(self, rows: Rows) -> None:
        super().keep(rows)
        self._rebuild()

    def _rebuild(self) -> None:
        self.precision = self.params.ridge * np.eye(self.setup.dimensions)
        self.moment = np.zeros(self.setup.dimensions)
        for start in range(0, self.size, _REBUILD_ROWS):
            self._count(np.arange(start, min(start + _REBUILD_ROWS, self.size)), +1)

    def _count(self, rows: Rows, sign: int) -> None:
        """Add all the plays of these accounts to the regression at their present profiles, or take them out."""
        rows = rows[self.plays[rows] > 0]
        self._add_plays(rows, sign * self.plays[rows], sign * self.totals[rows])

    def _add_plays(self, rows: Rows, plays: Floats, totals: Floats) -> None:
        params, samples = self.params, self.samples[rows]
        trust = samples / (params.noise * samples + (params.context_bound * params.weight_bound) ** 2)
        profiles = self.profiles[rows].astype(np.float64)
        with one_thread(self):  # also reached from `see` and `keep`
            self.precision += profiles.T * (plays * trust) @ profiles
            self.moment += (totals * trust) @ profiles
