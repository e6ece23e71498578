"""MOSS, the minimax optimal strategy (Audibert and Bubeck, 2009)."""

from typing import Annotated

import numpy as np
from msgspec import Meta

from policy_state.arrays import Floats
from policy_state.estimates.bounds import Windows
from policy_state.estimates.means import IndexPolicy
from policy_state.policy import Parameters


class Moss(IndexPolicy):
    """UCB whose bonus ends once an account has had its share of the study."""

    name = "moss"

    class Params(Parameters, frozen=True):
        horizon: Annotated[Windows, Meta(description="The length of the study, in windows.")] = 2880
        per_slot: Annotated[bool, Meta(description="Share out k times the horizon, and so explore longer.")] = False

    def index(self, means: Floats, plays: Floats, block: slice) -> Floats:
        share = self.params.horizon * (self.setup.k if self.params.per_slot else 1) / self.size
        scores: Floats = means + np.sqrt(np.log(np.maximum(share / plays, 1)) / plays)
        return scores
