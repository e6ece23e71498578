"""Policies that regress reward on context, and expect to see every context. An account not seen keeps its last."""

import math
from abc import abstractmethod
from collections.abc import Callable
from types import MappingProxyType
from typing import Annotated, Any, Literal, NamedTuple

import numpy as np
from msgspec import Meta
from numpy.typing import NDArray
from scipy.linalg import lapack
from scipy.special import expit, ndtri
from scipy.stats import qmc

from policy_state.arrays import Floats, Rows, in_blocks
from policy_state.feedback import Feedback
from policy_state.policies.frames import (
    Delta,
    Exploration,
    NoiseVariance,
    NonNegative,
    Positive,
    RecentPlays,
    Ridge,
    WeightBound,
)
from policy_state.policy import Parameters, PerAccount, Policy
from policy_state.rules import Setup

_ROWS_PER_BLOCK = 1024


class Ellipsoid:
    """The weights V^-1 y, with covariance V^-1, for a precision V and a moment y."""

    def __init__(self, precision: Floats, moment: Floats) -> None:
        # With V = LL', the width of x is the length of L^-1 x, which rounding cannot make negative.
        self.whitener: Floats = lapack.dtrtri(np.linalg.cholesky(precision), lower=True)[0]
        self.weights: Floats = (self.whitener @ moment) @ self.whitener

    @property
    def covariance(self) -> Floats:
        return self.whitener.T @ self.whitener

    def radius(self, ridge: float, delta: float, noise: float, weight_bound: float) -> float:
        """With chance 1 - delta the true weights are this near, in the norm of V (the self-normalised bound)."""
        log_volume = -2 * np.log(self.whitener.diagonal()).sum() - len(self.weights) * math.log(ridge)
        return noise * math.sqrt(max(log_volume, 0) + 2 * math.log(1 / delta)) + math.sqrt(ridge) * weight_bound

    def draw(self, scale: float, rng: np.random.Generator) -> Floats:
        return self.weights + scale * rng.standard_normal(len(self.weights)) @ self.whitener

    def predict(self, vectors: NDArray[Any]) -> tuple[Floats, Floats]:
        """Each row's mean x'w and width sqrt(x'V^-1 x), in the rows' own precision."""
        return _project(self._projection(vectors), vectors)

    def upper_bounds(self, vectors: NDArray[Any], alpha: float) -> Floats:
        """Each row's mean plus `alpha` widths."""
        projection = self._projection(vectors)

        def bound(block: slice) -> Floats:
            means, widths = _project(projection, vectors[block])
            return means + np.float64(alpha) * widths

        return in_blocks(len(vectors), _ROWS_PER_BLOCK, bound)

    def _projection(self, vectors: NDArray[Any]) -> NDArray[Any]:
        return np.concatenate([self.weights[None], self.whitener], dtype=vectors.dtype)


def _project(projection: NDArray[Any], vectors: NDArray[Any]) -> tuple[Floats, Floats]:
    projected = projection @ vectors.T
    return projected[0], np.sqrt(np.einsum("dk,dk->k", projected[1:], projected[1:]))


class LastContexts(Policy):
    """Scores and learns by each account's latest context. One never seen comes first: following will show it."""

    needs_contexts = True

    # Scoring reads every context in every window, and single precision halves that work.
    latest = PerAccount(shape=lambda policy: (policy.setup.dimensions,), dtype=np.float32)
    unseen = PerAccount(True, dtype=bool)

    @abstractmethod
    def score_contexts(self, rng: np.random.Generator) -> Floats:
        """A score for each row of `latest`."""

    @abstractmethod
    def fit(self, rows: Rows, contexts: Floats, rewards: Floats) -> None:
        """Learn from the followed accounts that had a context."""

    def see(self, rows: Rows, contexts: Floats) -> None:
        self.latest[rows], self.unseen[rows] = contexts, False

    def score(self, window: int, rng: np.random.Generator) -> Floats:
        scores = self.score_contexts(rng)
        scores[self.unseen] = np.inf
        return scores

    def update(self, feedback: Feedback, rng: np.random.Generator) -> None:
        seen = ~self.unseen[feedback.followed]
        rows = feedback.followed[seen]
        self.fit(rows, self.latest.take(rows, axis=0).astype(np.float64), feedback.rewards[seen])


class RidgeRegression(LastContexts):
    """One regression of reward on context, shared by all accounts. Its parameters include `ridge`."""

    def __init__(self, params: Any, setup: Setup) -> None:
        super().__init__(params, setup)
        self.precision, self.moment = params.ridge * np.eye(setup.dimensions), np.zeros(setup.dimensions)

    @property
    def belief(self) -> Ellipsoid:
        return Ellipsoid(self.precision, self.moment)

    def fit(self, rows: Rows, contexts: Floats, rewards: Floats) -> None:
        self.precision += contexts.T @ contexts
        self.moment += rewards @ contexts


class LinUcb(RidgeRegression):
    """Reward predicted linearly from the context, plus a fixed number of standard errors.

    LinUCB (Li, Chu, Langford and Schapire, 2010), with one weight vector for all accounts.
    """

    name = "linucb"

    class Params(Parameters, frozen=True):
        alpha: Annotated[NonNegative, Meta(description="How many standard errors to add.")] = 1.96
        ridge: Ridge = 1.0

    def score_contexts(self, rng: np.random.Generator) -> Floats:
        return self.belief.upper_bounds(self.latest, self.params.alpha)


class Oful(RidgeRegression):
    """LinUCB with a bonus that keeps the true weights covered at all times.

    OFUL (Abbasi-Yadkori, Pal and Szepesvari, 2011); choosing k at a time, it is also called C2UCB.
    """

    name = "oful"

    class Params(Parameters, frozen=True):
        noise: NoiseVariance = 1.0
        weight_bound: WeightBound = 1.0
        ridge: Ridge = 1.0
        delta: Delta = 0.05

    def score_contexts(self, rng: np.random.Generator) -> Floats:
        params, belief = self.params, self.belief
        alpha = belief.radius(params.ridge, params.delta, math.sqrt(params.noise), params.weight_bound)
        return belief.upper_bounds(self.latest, alpha)


class LinearThompson(RidgeRegression):
    """Reward predicted from the context by weights drawn from their posterior, once a window.

    Thompson sampling with linear payoffs (Agrawal and Goyal, 2013).
    """

    name = "linear-thompson"

    class Params(Parameters, frozen=True):
        noise: NoiseVariance = 1.0
        ridge: Ridge = 1.0

    def score_contexts(self, rng: np.random.Generator) -> Floats:
        weights = self.belief.draw(math.sqrt(self.params.noise), rng).astype(np.float32)
        # Unlike a BLAS product, this rounds every row alike, so equal contexts tie.
        scores: Floats = np.einsum("kd,d->k", self.latest, weights).astype(np.float64)
        return scores


_NEWTON_STEPS = 20  # at most; from the last window's weights two are usual
_HALVINGS = 30
_CONVERGED = 1e-8  # the loss that a further step could save


class _LinkFunction(NamedTuple):
    integral: Callable[[Floats], Floats]
    mean: Callable[[Floats], Floats]
    slope: Callable[[Floats], Floats]  # as a function of the mean


def _exp(values: Floats) -> Floats:
    return np.exp(np.minimum(values, 80))  # a trial step may go far, and must not overflow


_LINKS = {
    "logistic": _LinkFunction(lambda z: np.logaddexp(0, z), expit, lambda mean: mean * (1 - mean)),
    "exp": _LinkFunction(_exp, _exp, lambda mean: mean),
}


class GlmUcb(LastContexts, RecentPlays):
    """LinUCB through a logistic or exponential link.

    GLM-UCB (Filippi, Cappe, Garivier and Szepesvari, 2010), without the paper's projection step.

    Contexts gain a constant term: without one, a silent account's context of zeros would predict a reward of 1/2.
    """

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
        self._link = _LINKS[params.link]

    def score_contexts(self, rng: np.random.Generator) -> Floats:
        belief = Ellipsoid(self.design, self.design @ self.weights)
        alpha = self.params.c * math.sqrt(math.log(self.t))

        def bound(block: slice) -> Floats:
            linear, widths = belief.predict(_with_constant(self.latest[block]))
            scores: Floats = self._link.mean(linear.astype(np.float64)) + alpha * widths
            return scores

        return in_blocks(self.size, _ROWS_PER_BLOCK, bound)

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


class GpUcb(LastContexts):
    """UCB on a Gaussian process, for rewards that are smooth but not linear in the context.

    GP-UCB (Srinivas, Krause, Kakade and Seeger, 2010) with an RBF kernel over contexts.

    Random Fourier features (Rahimi and Recht, 2007) turn the process into a linear model, so that a window's cost does
    not grow with the number of plays.
    """

    name = "gp-ucb"

    class Params(Parameters, frozen=True):
        length_scale: Annotated[Positive, Meta(description="The distance within which contexts earn alike.")] = 0.5
        noise: NoiseVariance = 0.1
        waves: Annotated[int, Meta(ge=1, le=2048, description="Random frequencies; more is exacter and slower.")] = 64
        c: Exploration = 1.0
        delta: Delta = 0.05

    def __init__(self, params: Any, setup: Setup) -> None:
        super().__init__(params, setup)
        # The frequencies are part of the kernel, so every run has the same ones. A Halton sequence spreads them
        # more evenly than independent draws would.
        quantiles = qmc.Halton(setup.dimensions, rng=0).random(params.waves)
        self.frequencies = np.ascontiguousarray(ndtri(quantiles).T) / params.length_scale
        self.precision, self.moment = np.eye(2 * params.waves), np.zeros(2 * params.waves)

    def features(self, contexts: Floats) -> Floats:
        phases = contexts @ self.frequencies.astype(contexts.dtype)
        features: Floats = np.hstack([np.cos(phases), np.sin(phases)]) / math.sqrt(self.params.waves)
        return features

    def fit(self, rows: Rows, contexts: Floats, rewards: Floats) -> None:
        features = self.features(contexts)
        self.precision += features.T @ features / self.params.noise
        self.moment += rewards @ features / self.params.noise

    def score_contexts(self, rng: np.random.Generator) -> Floats:
        belief = Ellipsoid(self.precision, self.moment)
        beta = 2 * math.log(max(self.size, 1) * (self.t * math.pi) ** 2 / (6 * self.params.delta))
        alpha = self.params.c * math.sqrt(beta)
        return in_blocks(
            self.size, _ROWS_PER_BLOCK, lambda block: belief.upper_bounds(self.features(self.latest[block]), alpha)
        )
