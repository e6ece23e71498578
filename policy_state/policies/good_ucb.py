"""Good-UCB (Bubeck, Ernst and Garivier, 2013): optimism about the Good-Turing estimate of what is still unseen."""

import math
from typing import Any

import numpy as np

from policy_state.arrays import Floats, Rows, no_hashes, no_rows
from policy_state.feedback import Feedback
from policy_state.policies.frames import Exploration, IndexPolicy
from policy_state.policy import Parameters, PerAccount
from policy_state.rules import Setup

_NOBODY = -1


class GoodUcb(IndexPolicy):
    """Seeks on-topic links and texts not seen before; a repeat earns nothing."""

    name = "good-ucb"
    uses_items = True

    class Params(Parameters, frozen=True):
        c: Exploration = 0.5

    hapaxes = PerAccount()  # items seen exactly once, and then from this account

    def __init__(self, params: Any, setup: Setup) -> None:
        super().__init__(params, setup)
        self.items = no_hashes()  # every item ever seen, ascending
        self.sole_finders = no_rows()  # whose hapax each is, if anyone's

    def update(self, feedback: Feedback, rng: np.random.Generator) -> None:
        super().update(feedback, rng)
        items, first, sightings = np.unique(feedback.items, return_index=True, return_counts=True)
        places = np.searchsorted(self.items, items)
        new = places == np.searchsorted(self.items, items, side="right")

        losers = self.sole_finders[places[~new]]
        np.subtract.at(self.hapaxes, losers[losers != _NOBODY], 1)
        self.sole_finders[places[~new]] = _NOBODY

        # The estimate is per window followed, so what an account showed while not followed is no credit to it.
        finders = feedback.item_finders[first[new]]
        credited = (sightings[new] == 1) & np.isin(finders, feedback.followed)
        np.add.at(self.hapaxes, finders[credited], 1)
        if new.any():
            self.items = np.insert(self.items, places[new], items[new])
            self.sole_finders = np.insert(self.sole_finders, places[new], np.where(credited, finders, _NOBODY))

    def index(self, means: Floats, plays: Floats, block: slice) -> Floats:
        scores: Floats = self.hapaxes[block] / plays + self.params.c * np.sqrt(math.log(self.t) / plays)
        return scores

    def renumber(self, new_rows: Rows) -> None:
        super().renumber(new_rows)
        owned = self.sole_finders != _NOBODY
        self.sole_finders[owned] = new_rows[self.sole_finders[owned]]
