"""Linear UCB when most contexts are never seen, so that each account is known by a profile: its usual context."""

import math
from typing import Annotated, Any

import numpy as np
from msgspec import Meta
from scipy.special import chdtri, ndtri

from policy_state.arrays import Bools, Floats, Rows, one_thread
from policy_state.feedback import Feedback
from policy_state.policies.frames import (
    Delta,
    MeanPolicy,
    NoiseVariance,
    NonNegative,
    Positive,
    RecentPlays,
    Ridge,
    Risk,
    WeightBound,
    Windows,
)
from policy_state.policies.linear import Ellipsoid
from policy_state.policy import Parameters, PerAccount
from policy_state.rules import Setup

_REBUILD_EVERY = 1000  # windows; rounding errors of the running sums would otherwise add up for ever
_REBUILD_ROWS = 65_536


class SampLinUcb(MeanPolicy):
    """Linear UCB on each account's average context, allowing for the error in that average.

    SampLinUCB (Gisselbrecht's thesis, chapter 6). It departs from the printed algorithm in weighing a play by the
    inverse of its variance, not of its deviation, and in scaling both bonuses down: at full size the one for profiles
    stays at its cap for thousands of samples.
    """

    name = "samp-linucb"
    needs_contexts = True

    class Params(Parameters, frozen=True):
        c_alpha: Annotated[NonNegative, Meta(description="Scales the bonus for the weights; 1 as published.")] = 0.25
        c_rho: Annotated[NonNegative, Meta(description="Scales the bonus for a profile; 1 as published.")] = 0.003
        noise: NoiseVariance = 1.0
        context_bound: Annotated[Positive, Meta(description="A bound on the length of a context.")] = 1.0
        weight_bound: WeightBound = 1.0
        ridge: Ridge = 2.0
        delta: Delta = 0.05
        wait: Annotated[bool, Meta(description="Follow no account until the sample has shown it.")] = False

    samples = PerAccount()
    sample_sums = PerAccount(shape=lambda policy: (policy.setup.dimensions,))
    profiles = PerAccount(shape=lambda policy: (policy.setup.dimensions,), dtype=np.float32)

    def __init__(self, params: Any, setup: Setup) -> None:
        super().__init__(params, setup)
        self._rebuild()

    def see(self, rows: Rows, contexts: Floats) -> None:
        self._count(rows, -1)
        self.samples[rows] += 1
        self.sample_sums[rows] += contexts
        self.profiles[rows] = self.sample_sums[rows] / self.samples[rows, None]
        self._count(rows, +1)

    def update(self, feedback: Feedback, rng: np.random.Generator) -> None:
        super().update(feedback, rng)
        self._add_plays(feedback.followed, np.ones(len(feedback.followed)), feedback.rewards)
        if self.t % _REBUILD_EVERY == 0:
            self._rebuild()

    def score(self, window: int, rng: np.random.Generator) -> Floats:
        params, d = self.params, self.setup.dimensions
        belief = Ellipsoid(self.precision, self.moment)
        alpha = params.c_alpha * belief.radius(params.ridge, params.delta, 1, params.weight_bound)
        reach = params.c_rho * d * math.sqrt(2 * math.log(2 * d * self.t**2 / params.delta))
        rho = params.context_bound * np.minimum(2, reach / np.sqrt(np.maximum(self.samples, 1)))
        scores = belief.upper_bounds(self.profiles, alpha)
        scores += rho * (np.linalg.norm(belief.weights) + alpha / math.sqrt(params.ridge))
        scores[self.samples == 0] = -np.inf if params.wait else np.inf
        return scores

    def keep(self, rows: Rows) -> None:
        super().keep(rows)
        self._rebuild()

    def _rebuild(self) -> None:
        self.precision = self.params.ridge * np.eye(self.setup.dimensions)
        self.moment = np.zeros(self.setup.dimensions)
        for start in range(0, self.size, _REBUILD_ROWS):
            self._count(np.arange(start, min(start + _REBUILD_ROWS, self.size)), +1)

    def _count(self, rows: Rows, sign: int) -> None:
        """Add all the plays of these accounts to the regression at their present profiles, or take them out."""
        rows = rows[self.plays[rows] > 0]
        self._add_plays(rows, sign * self.plays[rows], sign * self.totals[rows])

    def _add_plays(self, rows: Rows, plays: Floats, totals: Floats) -> None:
        params, samples = self.params, self.samples[rows]
        trust = samples / (params.noise * samples + (params.context_bound * params.weight_bound) ** 2)
        profiles = self.profiles[rows].astype(np.float64)
        with one_thread(self):  # also reached from `see` and `keep`
            self.precision += profiles.T * (plays * trust) @ profiles
            self.moment += (totals * trust) @ profiles


class HiddenLinUcb(RecentPlays):
    """Linear UCB that infers the contexts it could not see.

    HiddenLinUCB (Gisselbrecht's thesis, chapter 7). The model: a reward is x'beta plus noise, an account's contexts x
    are N(profile, I/tau), its profile is N(0, I/tau), tau is Gamma(a0, b0) and beta is N(0, I). The context of a play
    that had none is latent, and mean-field variational inference fills it in. Its posterior mean is affine in the
    reward, so the count, mean and variance of an account's rewards stand in exactly for all its latent vectors.
    """

    name = "hidden-linucb"
    needs_contexts = True

    class Params(Parameters, frozen=True):
        a0: Annotated[Positive, Meta(description="The shape of the prior on a context's precision.")] = 10.0
        b0: Annotated[Positive, Meta(description="The rate of that prior.")] = 1.0
        history: Annotated[Windows, Meta(description="For how many windows a play without a context counts.")] = 10
        noise: NoiseVariance = 1.0
        weight_bound: WeightBound = 1.0
        delta: Delta = 0.05
        delta1: Annotated[Risk, Meta(description="The same for the weights, when the context is hidden.")] = 0.025
        delta2: Annotated[Risk, Meta(description="The same for the profile, when the context is hidden.")] = 0.025

    seen_counts = PerAccount()
    seen_sums = PerAccount(shape=lambda policy: (policy.setup.dimensions,))
    seen_squares = PerAccount()
    # Scoring reads every profile in every window, and single precision halves that work.
    profiles = PerAccount(shape=lambda policy: (policy.setup.dimensions,), dtype=np.float32)
    tau = PerAccount(lambda policy: policy.params.a0 / policy.params.b0)
    doubt = PerAccount(lambda policy: math.sqrt(policy.params.b0 / policy.params.a0))  # a profile's deviation

    def __init__(self, params: Any, setup: Setup) -> None:
        super().__init__(params, setup)
        d = setup.dimensions
        # The prior and the plays with a context; `precision` and `moment` add the plays without.
        self.seen_precision, self.seen_moment = np.eye(d), np.zeros(d)
        self.precision, self.moment = np.eye(d), np.zeros(d)
        self._alpha, self._alpha1 = -ndtri(params.delta / 2), -ndtri(params.delta1 / 2)
        self._alpha2 = params.weight_bound * math.sqrt(chdtri(d, params.delta2))

    def see(self, rows: Rows, contexts: Floats) -> None:
        super().see(rows, contexts)
        self.seen_counts[rows] += 1
        self.seen_sums[rows] += contexts
        self.seen_squares[rows] += np.vecdot(contexts, contexts)

    def score(self, window: int, rng: np.random.Generator) -> Floats:
        belief = Ellipsoid(self.precision, self.moment)
        scores = belief.upper_bounds(self.profiles, self._alpha1)
        scores += self._alpha2 * self.doubt
        scores[self.context_rows] = belief.upper_bounds(self.contexts, self._alpha)
        return scores

    def update(self, feedback: Feedback, rng: np.random.Generator) -> None:
        contexts, shown = self._contexts_of(feedback.followed)
        self.seen_precision += contexts.T @ contexts / self.params.noise
        self.seen_moment += feedback.rewards[shown] @ contexts / self.params.noise
        expired, _ = self.remember(feedback.followed[~shown], feedback.rewards[~shown], self.params.history)
        settled = np.zeros(self.size, bool)
        settled[self.context_rows] = settled[expired] = True
        settled[self.recent_rows] = False
        self._settle(np.flatnonzero(settled))
        self.sweep()

    def sweep(self) -> None:
        """Update in turn the latent contexts, the weights, and the profiles and taus of accounts with latent ones."""
        params, d = self.params, self.setup.dimensions
        rows, owner, counts = np.unique(self.recent_rows, return_inverse=True, return_counts=True)
        mean_rewards = np.bincount(owner, self.recent_rewards) / counts
        deviations = np.bincount(owner, (self.recent_rewards - mean_rewards[owner]) ** 2)
        # Single precision, with accounts as columns, halves the cost of these passes.
        hidden, mean_rewards, deviations, tau = np.array([counts, mean_rewards, deviations, self.tau[rows]], np.float32)

        # A latent context's precision is E[beta beta']/noise + tau I, so one eigenbasis is diagonal for everyone.
        # In that basis its mean is its account's centre, plus its reward's deviation times its account's slope.
        belief = Ellipsoid(self.precision, self.moment)
        spectrum, basis = np.linalg.eigh((belief.covariance + np.outer(belief.weights, belief.weights)) / params.noise)
        rotation = basis.astype(np.float32)
        variances = 1 / (spectrum.astype(np.float32)[:, None] + tau)
        slopes = (belief.weights @ basis / params.noise).astype(np.float32)[:, None] * variances
        centres = rotation.T @ self.profiles.take(rows, axis=0).T * tau * variances + slopes * mean_rewards
        sums, spreads = centres * hidden, slopes * deviations

        scatter = sums @ centres.T + spreads @ slopes.T + np.diag(variances @ hidden)
        self.precision = self.seen_precision + basis @ scatter @ basis.T / params.noise
        self.moment = self.seen_moment + basis @ (sums @ mean_rewards + slopes @ deviations) / params.noise

        weight = 1 + self.seen_counts[rows] + hidden
        profiles = self.seen_sums.take(rows, axis=0)
        profiles += sums.T @ rotation.T
        profiles /= weight[:, None]
        squares = self.seen_squares[rows] + (sums * centres + spreads * slopes + variances * hidden).sum(axis=0)
        residual = np.maximum(squares - weight * np.vecdot(profiles, profiles), 0)
        self._store(rows, profiles, (params.a0 + d * weight / 2) / (params.b0 + (residual + d / tau) / 2), weight)

    def _contexts_of(self, rows: Rows) -> tuple[Floats, Bools]:
        """The contexts of those rows that have one in this window, and which rows they are."""
        position = np.full(self.size, -1, np.int32)
        position[self.context_rows] = np.arange(len(self.context_rows))
        found = position[rows]
        return self.contexts[found[found >= 0]], found >= 0

    def _settle(self, rows: Rows) -> None:
        """Accounts with no latent context need no iteration: the fixed point has a closed form."""
        counts, sums = self.seen_counts[rows], self.seen_sums[rows]
        profiles = sums / (1 + counts[:, None])
        residual = np.maximum(self.seen_squares[rows] - np.vecdot(sums, profiles), 0)
        tau = (self.params.a0 + self.setup.dimensions * counts / 2) / (self.params.b0 + residual / 2)
        self._store(rows, profiles, tau, 1 + counts)

    def _store(self, rows: Rows, profiles: Floats, tau: Floats, weight: Floats) -> None:
        self.profiles[rows], self.tau[rows], self.doubt[rows] = profiles, tau, 1 / np.sqrt(tau * weight)
