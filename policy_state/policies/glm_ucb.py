"""GLM-UCB (Filippi, Cappe, Garivier and Szepesvari, 2010), without the paper's projection step.

Contexts gain a constant term: without one, a silent account's context of zeros would predict a reward of 1/2.
"""

import math
from collections.abc import Callable
from types import MappingProxyType
from typing import Annotated, Any, Literal, NamedTuple

import numpy as np
from msgspec import Meta
from scipy.special import expit

from policy_state.arrays import Floats, Rows, in_blocks
from policy_state.estimates.bounds import Exploration, Ridge
from policy_state.estimates.ellipsoid import ROWS_PER_BLOCK, Ellipsoid
from policy_state.estimates.last_contexts import LastContexts
from policy_state.estimates.recent import RecentPlays
from policy_state.policy import Parameters, Setup

_NEWTON_STEPS = 20  # at most; from the last window's weights two are usual
_HALVINGS = 30
_CONVERGED = 1e-8  # the loss that a further step could save


class Link(NamedTuple):
    integral: Callable[[Floats], Floats]
    mean: Callable[[Floats], Floats]
    slope: Callable[[Floats], Floats]  # as a function of the mean


def _exp(values: Floats) -> Floats:
    return np.exp(np.minimum(values, 80))  # a trial step may go far, and must not overflow


LINKS = {
    "logistic": Link(lambda z: np.logaddexp(0, z), expit, lambda mean: mean * (1 - mean)),
    "exp": Link(_exp, _exp, lambda mean: mean),
}


class GlmUcb(LastContexts, RecentPlays):
    """LinUCB through a logistic or exponential link."""

    name = "glm-ucb"
    for_counts = MappingProxyType({"link": "exp"})

    class Params(Parameters, frozen=True):
        link: Annotated[Literal["logistic", "exp"], Meta(description="Logistic for shares, exp for counts.")] = (
            "logistic"
        )
        c: Exploration = 0.1
        ridge: Ridge = 1.0
        buffer: Annotated[int, Meta(ge=1, description="How many plays to refit; older ones are summarised.")] = 2000

    def __init__(self, params: Any, setup: Setup) -> None:
        super().__init__(params, setup)
        terms = setup.dimensions + 1
        self.weights = np.zeros(terms)
        self.design = params.ridge * np.eye(terms)
        self.recent_features = np.empty((0, terms))
        # The ridge, and a quadratic likeness of the loss on plays that have left the buffer.
        self.prior_precision, self.prior_moment = params.ridge * np.eye(terms), np.zeros(terms)
        self._link = LINKS[params.link]

    def score_contexts(self, rng: np.random.Generator) -> Floats:
        belief = Ellipsoid(self.design, self.design @ self.weights)
        alpha = self.params.c * math.sqrt(math.log(self.t))

        def bound(block: slice) -> Floats:
            linear, widths = belief.predict(_with_constant(self.latest[block]))
            scores: Floats = self._link.mean(linear.astype(np.float64)) + alpha * widths
            return scores

        return in_blocks(self.size, ROWS_PER_BLOCK, bound)

    def fit(self, rows: Rows, contexts: Floats, rewards: Floats) -> None:
        features = _with_constant(contexts)
        self.design += features.T @ features
        _, old_rewards = self.remember(rows, rewards, math.ceil(self.params.buffer / self.setup.k))
        old, kept = np.split(self.recent_features, [len(old_rewards)])
        gradient, curvature = self._derivatives(old, old_rewards)
        self.prior_precision += curvature
        self.prior_moment += curvature @ self.weights - gradient
        self.recent_features = np.concatenate([kept, features])
        self._refit()

    def renumber(self, new_rows: Rows) -> None:
        self.recent_features = self.recent_features[new_rows[self.recent_rows] >= 0]
        super().renumber(new_rows)

    def _refit(self) -> None:
        for _ in range(_NEWTON_STEPS):
            gradient, curvature = self._derivatives(self.recent_features, self.recent_rewards)
            gradient += self.prior_precision @ self.weights - self.prior_moment
            step = np.linalg.solve(curvature + self.prior_precision, gradient)
            if gradient @ step < _CONVERGED:
                return
            loss = self._loss(self.weights)
            trials = (self.weights - step / 2**halvings for halvings in range(_HALVINGS))
            self.weights = next((trial for trial in trials if self._loss(trial) <= loss), self.weights)

    def _derivatives(self, features: Floats, rewards: Floats) -> tuple[Floats, Floats]:
        means = self._link.mean(features @ self.weights)
        return (means - rewards) @ features, features.T * self._link.slope(means) @ features

    def _loss(self, weights: Floats) -> float:
        linear = self.recent_features @ weights
        prior = weights @ (self.prior_precision @ weights / 2 - self.prior_moment)
        return float((self._link.integral(linear) - self.recent_rewards * linear).sum() + prior)


def _with_constant(contexts: Floats) -> Floats:
    return np.column_stack([contexts, np.ones(len(contexts), contexts.dtype)])
