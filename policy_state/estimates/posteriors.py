"""Conjugate posteriors of an account's mean reward."""

from typing import Annotated

import numpy as np
from msgspec import Meta

from policy_state.arrays import Floats
from policy_state.estimates.bounds import NonNegative, Positive
from policy_state.policy import Parameters


class GaussianPrior(Parameters, frozen=True):
    prior_mean: Annotated[NonNegative, Meta(description="Gaussian family: a newcomer's expected reward.")] = 0.0
    prior_variance: Annotated[Positive, Meta(description="Gaussian family: the variance of that belief.")] = 1.0
    noise: Annotated[Positive, Meta(description="Gaussian family: the variance of a reward about its mean.")] = 1.0


def gaussian_posterior(prior: GaussianPrior, plays: Floats, totals: Floats) -> tuple[Floats, Floats]:
    """Each account's posterior mean and standard deviation."""
    variances = 1 / (plays / prior.noise + 1 / prior.prior_variance)
    return (prior.prior_mean / prior.prior_variance + totals / prior.noise) * variances, np.sqrt(variances)
