"""LinUCB (Li, Chu, Langford and Schapire, 2010), with one weight vector for all accounts."""

from typing import Annotated

import numpy as np
from msgspec import Meta

from policy_state.arrays import Floats
from policy_state.estimates.bounds import NonNegative, Ridge
from policy_state.estimates.last_contexts import RidgeRegression
from policy_state.policy import Parameters


class LinUcb(RidgeRegression):
    """Reward predicted linearly from the context, plus a fixed number of standard errors."""

    name = "linucb"

    class Params(Parameters, frozen=True):
        alpha: Annotated[NonNegative, Meta(description="How many standard errors to add.")] = 1.96
        ridge: Ridge = 1.0

    def score_contexts(self, rng: np.random.Generator) -> Floats:
        return self.belief.upper_bounds(self.latest, self.params.alpha)
