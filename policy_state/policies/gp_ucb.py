"""GP-UCB (Srinivas, Krause, Kakade and Seeger, 2010) with an RBF kernel over contexts.

Random Fourier features (Rahimi and Recht, 2007) turn the process into a linear model, so that a window's cost does
not grow with the number of plays.
"""

import math
from typing import Annotated, Any

import numpy as np
from msgspec import Meta
from scipy.special import ndtri
from scipy.stats import qmc

from policy_state.arrays import Floats, Rows, in_blocks
from policy_state.estimates.bounds import Delta, Exploration, NoiseVariance, Positive
from policy_state.estimates.ellipsoid import ROWS_PER_BLOCK, Ellipsoid
from policy_state.estimates.last_contexts import LastContexts
from policy_state.policy import Parameters, Setup


class GpUcb(LastContexts):
    """UCB on a Gaussian process, for rewards that are smooth but not linear in the context."""

    name = "gp-ucb"

    class Params(Parameters, frozen=True):
        length_scale: Annotated[Positive, Meta(description="The distance within which contexts earn alike.")] = 0.5
        noise: NoiseVariance = 0.1
        waves: Annotated[int, Meta(ge=1, le=2048, description="Random frequencies; more is exacter and slower.")] = 64
        c: Exploration = 1.0
        delta: Delta = 0.05

    def __init__(self, params: Any, setup: Setup) -> None:
        super().__init__(params, setup)
        # The frequencies are part of the kernel, so every run has the same ones. A Halton sequence spreads them
        # more evenly than independent draws would.
        quantiles = qmc.Halton(setup.dimensions, rng=0).random(params.waves)
        self.frequencies = np.ascontiguousarray(ndtri(quantiles).T) / params.length_scale
        self.precision, self.moment = np.eye(2 * params.waves), np.zeros(2 * params.waves)

    def features(self, contexts: Floats) -> Floats:
        phases = contexts @ self.frequencies.astype(contexts.dtype)
        features: Floats = np.hstack([np.cos(phases), np.sin(phases)]) / math.sqrt(self.params.waves)
        return features

    def fit(self, rows: Rows, contexts: Floats, rewards: Floats) -> None:
        features = self.features(contexts)
        self.precision += features.T @ features / self.params.noise
        self.moment += rewards @ features / self.params.noise

    def score_contexts(self, rng: np.random.Generator) -> Floats:
        belief = Ellipsoid(self.precision, self.moment)
        beta = 2 * math.log(max(self.size, 1) * (self.t * math.pi) ** 2 / (6 * self.params.delta))
        alpha = self.params.c * math.sqrt(beta)
        return in_blocks(
            self.size, ROWS_PER_BLOCK, lambda block: belief.upper_bounds(self.features(self.latest[block]), alpha)
        )
