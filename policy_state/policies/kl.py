"""Policies that rank by a Kullback-Leibler bound: the largest mean within a budget of divergence from the one seen."""

import math
from types import MappingProxyType
from typing import Annotated, Any, Literal

import numpy as np
from msgspec import Meta

from policy_state.arrays import Floats
from policy_state.feedback import Feedback
from policy_state.policies.frames import IndexPolicy, Positive, RewardBound
from policy_state.policy import Parameters, PerAccount
from policy_state.rules import Setup

_NEWTON_STEPS = 5  # from these starting points, enough for an error under 1e-9
_BISECTIONS = 20
_TINY = 1e-12


def bernoulli_upper(means: Floats, budgets: Floats) -> Floats:
    """Valid for any reward in [0, 1]."""
    upper: Floats = np.where(means < 1, -np.expm1(-budgets), 1.0)  # exact at a mean of 0, which is the usual case
    inside = np.flatnonzero((means > 0) & (means < 1))
    m, budget = means[inside], np.maximum(budgets[inside], _TINY)
    miss = 1 - m
    target = budget - m * np.log(m) - miss * np.log1p(-m)
    # In y = -ln(1 - q) the divergence is convex and has no pole, so Newton's method descends from any upper bound.
    start = m + np.minimum(np.sqrt(budget * np.minimum(0.5, 2 * miss)), _poisson_margin(m, budget))
    with np.errstate(divide="ignore"):
        y = np.minimum(-np.log1p(-np.minimum(start, 1)), target / miss)
    for _ in range(_NEWTON_STEPS):
        q = -np.expm1(-y)
        y -= (miss * y - m * np.log(q) - target) * q / np.maximum(q - m, _TINY)
    upper[inside] = -np.expm1(-y)
    return upper


def poisson_upper(means: Floats, budgets: Floats) -> Floats:
    upper = budgets.copy()  # exact at a mean of 0
    inside = np.flatnonzero(means > 0)
    m, budget = means[inside], np.maximum(budgets[inside], _TINY)
    margin = _poisson_margin(m, budget)
    for _ in range(_NEWTON_STEPS):
        margin -= (margin - m * np.log1p(margin / m) - budget) * (1 + m / margin)
    upper[inside] = m + margin
    return upper


def empirical_upper(shares: Floats, values: Floats, budgets: Floats) -> Floats:
    """The largest mean of any law on [0, 1] near the one that gives `values` a row's `shares`.

    Solves the dual, the least nu - exp(E ln(nu - value) - budget) over nu >= 1, by bisecting ln(nu - 1).
    """
    budgets, gaps = np.maximum(budgets, _TINY), (1 - values)[:, None]
    shares = np.ascontiguousarray(shares.T)
    half = np.maximum(-np.log(np.expm1(np.sqrt(8 * budgets))) - np.log(_TINY), 0) / 2
    middle = np.log(_TINY) + half
    for _ in range(_BISECTIONS):
        distances = np.exp(middle) + gaps
        divergence = (shares * np.log(distances)).sum(axis=0) + np.log((shares / distances).sum(axis=0))
        half /= 2
        middle += np.copysign(half, divergence - budgets)
    excess = np.exp(middle)
    upper: Floats = 1 + excess - np.exp((shares * np.log(excess + gaps)).sum(axis=0) - budgets)
    return upper


def _poisson_margin(means: Floats, budgets: Floats) -> Floats:
    """An upper bound on the distance from a mean to its index."""
    margin: Floats = budgets + np.sqrt(budgets * (budgets + 2 * means))
    return margin


class KlUcb(IndexPolicy):
    """The highest mean that an account's rewards do not rule out; tight when rewards are rare.

    kl-UCB (Garivier and Cappe, 2011).
    """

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


class EmpiricalKlUcb(IndexPolicy):
    """kl-UCB that uses the whole histogram of an account's rewards and assumes no law.

    Empirical KL-UCB (Cappe, Garivier, Maillard, Munos and Stoltz, 2013).
    """

    name = "empirical-kl-ucb"

    class Params(Parameters, frozen=True):
        levels: Annotated[int, Meta(ge=2, le=16, description="How many values rewards are rounded to.")] = 11
        b: RewardBound = 1.0
        log_log: Annotated[bool, Meta(description="Explore by ln t + ln ln t instead of ln t.")] = True

    histogram = PerAccount(shape=lambda policy: (policy.params.levels,), dtype=np.int32)

    def update(self, feedback: Feedback, rng: np.random.Generator) -> None:
        super().update(feedback, rng)
        position = np.clip(feedback.rewards / self.params.b, 0, 1) * (self.params.levels - 1)
        # Rounding at random keeps the mean, however small the rewards.
        level = position.astype(int) + (rng.random(len(position)) < position % 1)
        self.histogram[feedback.followed, level] += 1

    def index(self, means: Floats, plays: Floats, block: slice) -> Floats:
        log_t = math.log(self.t)
        budgets = (log_t + math.log(max(log_t, 1)) if self.params.log_log else log_t) / plays
        scores: Floats = -np.expm1(-budgets)  # exact for an account that never earned
        histogram = self.histogram[block]
        earners = np.flatnonzero(histogram[:, 0] < self.plays[block])
        values = np.linspace(0, 1, self.params.levels)
        scores[earners] = empirical_upper(histogram[earners] / plays[earners, None], values, budgets[earners])
        scores *= self.params.b
        return scores


class MarkovKlUcb(IndexPolicy):
    """kl-UCB on the chances that a quiet account wakes, and that an active one stays active.

    Optimism about a Markov chain, adapted from Filippi, Cappe and Garivier (2010).

    An account is active in a window if it earned. Following it does not change its state, so nothing needs planning.
    """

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
