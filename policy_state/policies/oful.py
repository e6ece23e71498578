"""OFUL (Abbasi-Yadkori, Pal and Szepesvari, 2011); choosing k at a time, it is also called C2UCB."""

import math

import numpy as np

from policy_state.arrays import Floats
from policy_state.estimates.bounds import Delta, NoiseVariance, Ridge, WeightBound
from policy_state.estimates.last_contexts import RidgeRegression
from policy_state.policy import Parameters


class Oful(RidgeRegression):
    """LinUCB with a bonus that keeps the true weights covered at all times."""

    name = "oful"

    class Params(Parameters, frozen=True):
        noise: NoiseVariance = 1.0
        weight_bound: WeightBound = 1.0
        ridge: Ridge = 1.0
        delta: Delta = 0.05

    def score_contexts(self, rng: np.random.Generator) -> Floats:
        params, belief = self.params, self.belief
        alpha = belief.radius(params.ridge, params.delta, math.sqrt(params.noise), params.weight_bound)
        return belief.upper_bounds(self.latest, alpha)
