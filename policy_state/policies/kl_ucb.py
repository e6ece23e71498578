"""kl-UCB (Garivier and Cappe, 2011)."""

import math
from types import MappingProxyType
from typing import Annotated, Literal

from msgspec import Meta

from policy_state.arrays import Floats
from policy_state.estimates.bounds import Positive
from policy_state.estimates.divergences import bernoulli_upper, poisson_upper
from policy_state.estimates.means import IndexPolicy
from policy_state.policy import Parameters


class KlUcb(IndexPolicy):
    """The highest mean that an account's rewards do not rule out; tight when rewards are rare."""

    name = "kl-ucb"
    for_counts = MappingProxyType({"family": "poisson"})

    class Params(Parameters, frozen=True):
        family: Annotated[Literal["bernoulli", "poisson"], Meta(description="The law of a reward.")] = "bernoulli"
        b: Annotated[Positive, Meta(description="Bernoulli family: the largest possible reward.")] = 1.0
        log_log: Annotated[bool, Meta(description="Explore by ln t + ln ln t instead of ln t.")] = False

    def index(self, means: Floats, plays: Floats, block: slice) -> Floats:
        level = math.log(self.t)
        if self.params.log_log and self.t >= 3:
            level += math.log(level)
        if self.params.family == "poisson":
            return poisson_upper(means, level / plays)
        scores: Floats = self.params.b * bernoulli_upper(means / self.params.b, level / plays)
        return scores
