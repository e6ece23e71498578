"""Optimism about a Markov chain, adapted from Filippi, Cappe and Garivier (2010).

An account is active in a window if it earned. Following it does not change its state, so nothing needs planning.
"""

import math
from typing import Any

import numpy as np

from policy_state.arrays import Floats
from policy_state.estimates.divergences import bernoulli_upper
from policy_state.estimates.means import IndexPolicy
from policy_state.feedback import Feedback
from policy_state.policy import PerAccount, Setup


class MarkovKlUcb(IndexPolicy):
    """kl-UCB on the chances that a quiet account wakes, and that an active one stays active."""

    name = "markov-kl-ucb"

    # By the state left (quiet, active): how often the next window was watched too, and how often it was active.
    departures = PerAccount(shape=lambda policy: (2,))
    successes = PerAccount(shape=lambda policy: (2,))
    active_windows = PerAccount()
    was_active = PerAccount(dtype=np.int8)
    last_watched = PerAccount(-1, dtype=np.int64)

    def __init__(self, params: Any, setup: Setup) -> None:
        super().__init__(params, setup)
        self.usual = 1.0  # the mean reward of an active window, over all accounts

    def update(self, feedback: Feedback, rng: np.random.Generator) -> None:
        super().update(feedback, rng)
        rows, active = feedback.followed, feedback.rewards > 0
        paired = self.last_watched[rows] == self.t - 1
        left = rows[paired], self.was_active[rows[paired]]
        self.departures[left] += 1
        self.successes[left] += active[paired]
        self.active_windows[rows] += active
        self.was_active[rows], self.last_watched[rows] = active, self.t
        if active.any():
            self.usual = float(self.totals.sum() / self.active_windows.sum())

    def index(self, means: Floats, plays: Floats, block: slice) -> Floats:
        departures = self.departures[block].T.ravel()
        trials = np.maximum(departures, 1)
        upper = bernoulli_upper(self.successes[block].T.ravel() / trials, math.log(self.t) / trials)
        wakes, stays = np.where(departures > 0, upper, 1.0).reshape(2, -1)
        # The belief b becomes b stays + (1 - b) wakes in each window, which nears a limit geometrically.
        limit, state = wakes / np.maximum(1 - stays + wakes, 1e-12), self.was_active[block]
        belief = limit + (state - limit) * (stays - wakes) ** (self.t - self.last_watched[block])
        # An account never seen active is taken to earn what the others do when they are.
        active_windows = self.active_windows[block]
        earnings = np.where(active_windows > 0, self.totals[block] / np.maximum(active_windows, 1), self.usual)
        scores: Floats = belief * earnings
        return scores
