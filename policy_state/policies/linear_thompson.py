"""Thompson sampling with linear payoffs (Agrawal and Goyal, 2013)."""

import math

import numpy as np

from policy_state.arrays import Floats
from policy_state.estimates.bounds import NoiseVariance, Ridge
from policy_state.estimates.last_contexts import RidgeRegression
from policy_state.policy import Parameters


class LinearThompson(RidgeRegression):
    """Reward predicted from the context by weights drawn from their posterior, once a window."""

    name = "linear-thompson"

    class Params(Parameters, frozen=True):
        noise: NoiseVariance = 1.0
        ridge: Ridge = 1.0

    def score_contexts(self, rng: np.random.Generator) -> Floats:
        weights = self.belief.draw(math.sqrt(self.params.noise), rng).astype(np.float32)
        # Unlike a BLAS product, this rounds every row alike, so equal contexts tie.
        scores: Floats = np.einsum("kd,d->k", self.latest, weights).astype(np.float64)
        return scores
