"""Bayes-UCB (Kaufmann, Cappe and Garivier, 2012)."""

from types import MappingProxyType
from typing import Annotated, Literal

import numpy as np
from msgspec import Meta
from scipy.special import betaincinv, gammaincinv, ndtri

from policy_state.arrays import Floats
from policy_state.estimates.bounds import Positive
from policy_state.estimates.means import MeanPolicy
from policy_state.estimates.posteriors import GaussianPrior, gaussian_posterior


class BayesUcb(MeanPolicy):
    """The quantile of order 1 - 1/t of the posterior of an account's mean."""

    name = "bayes-ucb"
    for_counts = MappingProxyType({"family": "poisson"})

    class Params(GaussianPrior, frozen=True):
        family: Annotated[Literal["bernoulli", "poisson", "gaussian"], Meta(description="The law of a reward.")] = (
            "bernoulli"
        )
        b: Annotated[Positive, Meta(description="Bernoulli family: the largest possible reward.")] = 1.0

    def score(self, window: int, rng: np.random.Generator) -> Floats:
        params, order = self.params, 1 - 1 / max(self.t, 2)
        scores: Floats
        if params.family == "gaussian":
            means, deviations = gaussian_posterior(params, self.plays, self.totals)
            scores = means + ndtri(order) * deviations
        elif params.family == "poisson":
            with np.errstate(divide="ignore"):  # the prior is improper, so a newcomer's quantile is infinite
                scores = gammaincinv(0.5 + np.maximum(self.totals, 0), order) / self.plays
        else:
            # Quantiles are slow, and those of accounts that never earned have a closed form.
            scores = -np.expm1(np.log1p(-order) / (1 + self.plays))
            earners = np.flatnonzero(self.totals > 0)
            successes = np.minimum(self.totals[earners] / params.b, self.plays[earners])
            scores[earners] = betaincinv(1 + successes, 1 + self.plays[earners] - successes, order)
            scores *= params.b
        return scores
