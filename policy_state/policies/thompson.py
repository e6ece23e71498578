"""Thompson sampling (Thompson, 1933; Agrawal and Goyal, 2012, for bounded rewards)."""

from dataclasses import replace
from types import MappingProxyType
from typing import Annotated, Literal

import numpy as np
from msgspec import Meta

from policy_state.arrays import Floats, in_blocks
from policy_state.estimates.bounds import Positive
from policy_state.estimates.means import ROWS_PER_BLOCK, MeanPolicy
from policy_state.estimates.posteriors import GaussianPrior, gaussian_posterior
from policy_state.feedback import Feedback


class Thompson(MeanPolicy):
    """A draw from the posterior of each account's mean."""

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
