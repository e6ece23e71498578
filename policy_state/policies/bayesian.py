"""Policies that keep a conjugate posterior of each account's mean reward."""

from dataclasses import replace
from types import MappingProxyType
from typing import Annotated, Literal

import numpy as np
from msgspec import Meta
from scipy.special import betaincinv, gammaincinv, ndtri

from policy_state.arrays import Floats, in_blocks
from policy_state.feedback import Feedback
from policy_state.policies.frames import ROWS_PER_BLOCK, MeanPolicy, NonNegative, Positive
from policy_state.policy import Parameters


class GaussianPrior(Parameters, frozen=True):
    prior_mean: Annotated[NonNegative, Meta(description="Gaussian family: a newcomer's expected reward.")] = 0.0
    prior_variance: Annotated[Positive, Meta(description="Gaussian family: the variance of that belief.")] = 1.0
    noise: Annotated[Positive, Meta(description="Gaussian family: the variance of a reward about its mean.")] = 1.0


def gaussian_posterior(prior: GaussianPrior, plays: Floats, totals: Floats) -> tuple[Floats, Floats]:
    """Each account's posterior mean and standard deviation."""
    variances = 1 / (plays / prior.noise + 1 / prior.prior_variance)
    return (prior.prior_mean / prior.prior_variance + totals / prior.noise) * variances, np.sqrt(variances)


class BayesUcb(MeanPolicy):
    """The quantile of order 1 - 1/t of the posterior of an account's mean.

    Bayes-UCB (Kaufmann, Cappe and Garivier, 2012).
    """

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


class Thompson(MeanPolicy):
    """A draw from the posterior of each account's mean.

    Thompson sampling (Thompson, 1933; Agrawal and Goyal, 2012, for bounded rewards).
    """

    name = "thompson"
    for_counts = MappingProxyType({"family": "gaussian"})

    class Params(GaussianPrior, frozen=True):
        family: Annotated[
            Literal["bounded", "bernoulli", "gaussian"],
            Meta(description="The law of a reward. With bernoulli, any reward above 0 is a success."),
        ] = "bounded"
        b: Annotated[Positive, Meta(description="Bounded family: the largest possible reward.")] = 1.0

    def update(self, feedback: Feedback, rng: np.random.Generator) -> None:
        if self.params.family != "gaussian":
            bar = self.params.b * rng.random(len(feedback.rewards)) if self.params.family == "bounded" else 0
            feedback = replace(feedback, rewards=(feedback.rewards > bar).astype(float))
        super().update(feedback, rng)

    def score(self, window: int, rng: np.random.Generator) -> Floats:
        def draw(block: slice) -> Floats:
            plays, totals = self.plays[block], self.totals[block]
            if self.params.family != "gaussian":
                return rng.beta(1 + totals, 1 + plays - totals, len(plays))
            means, deviations = gaussian_posterior(self.params, plays, totals)
            return means + deviations * rng.standard_normal(len(means))

        return in_blocks(self.size, ROWS_PER_BLOCK, draw)
