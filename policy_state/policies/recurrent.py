"""Thompson sampling on models in which one window's rewards foretell the next's (Gisselbrecht's thesis, chapter 8).

Both fit their model by mean-field variational inference over the latest windows, which are called live. A window that
leaves those is frozen: its statistics join the priors.
"""

from collections.abc import Sequence
from typing import Annotated, Any

import numpy as np
from msgspec import Meta
from scipy.sparse import csr_array

from policy_state.arrays import Floats, Rows
from policy_state.feedback import Feedback
from policy_state.policies.frames import RecentPlays, Windows
from policy_state.policy import Parameters, PerAccount, Policy
from policy_state.rules import Setup

Scale = Annotated[float, Meta(ge=1e-3, le=1e3)]  # a standard deviation, whose square can neither vanish nor overflow
Deviation = Annotated[Scale, Meta(description="The standard deviation of a reward about its mean.")]
History = Annotated[Windows, Meta(description="How many of the latest windows are still inferred.")]
Sweeps = Annotated[int, Meta(ge=1, le=1000, description="Rounds of variational updates in each window.")]

_GRADIENT_STEPS = 3
_WILDEST_GUESS = 10  # times the largest reward seen
_WILDEST_STATE = 100  # times the size of state that the rewards call for
_ROWS_PER_BLOCK = 8192


class RelationalTs(Policy):
    """Learns how each account's reward follows from all rewards a window earlier. Cubic in accounts.

    Recurrent Relational Thompson sampling. The model: each account's reward is a linear function of everyone's rewards
    in the window before, plus noise. The rewards of accounts not followed are latent. A vector of rewards starts with
    a constant 1, so account i is column i + 1.
    """

    name = "relational-ts"
    account_limit = 500

    class Params(Parameters, frozen=True):
        sigma: Deviation = 1.0
        alpha: Annotated[Scale, Meta(description="The prior deviation of one account's effect on another.")] = 1.0
        history: History = 200
        memory: Annotated[bool, Meta(description="Keep what older windows taught.")] = True
        sweeps: Sweeps = 1

    def __init__(self, params: Any, setup: Setup) -> None:
        super().__init__(params, setup)
        # A row per live window. A variance of 0 marks a reward that was seen.
        self.rewards, self.variances = np.empty((0, 1)), np.empty((0, 1))
        self.predecessor = np.zeros(1)  # of the oldest live window
        self.effects = np.empty((0, 1))  # a row per account; all rows share one covariance
        self.covariance = np.eye(1) * params.alpha**2
        self.frozen_precision, self.frozen_moments = np.eye(1) / params.alpha**2, np.empty((0, 1))

    def add(self, accounts: Sequence[str]) -> None:
        super().add(accounts)
        new, params = len(accounts), self.params
        columns = (0, 0), (0, new)
        self.rewards, self.predecessor = np.pad(self.rewards, columns), np.pad(self.predecessor, (0, new))
        self.variances = np.pad(self.variances, columns, constant_values=params.sigma**2)
        self.effects, self.frozen_moments = np.pad(self.effects, (0, new)), np.pad(self.frozen_moments, (0, new))
        self.covariance = _extended(self.covariance, new, params.alpha**2)
        self.frozen_precision = _extended(self.frozen_precision, new, params.alpha**-2)

    def renumber(self, new_rows: Rows) -> None:
        super().renumber(new_rows)
        rows = np.flatnonzero(new_rows >= 0)
        columns = np.concatenate([[0], rows + 1])
        self.rewards, self.variances = self.rewards.take(columns, axis=1), self.variances.take(columns, axis=1)
        self.predecessor = self.predecessor[columns]
        by_account, square = np.ix_(rows, columns), np.ix_(columns, columns)
        self.effects, self.frozen_moments = self.effects[by_account], self.frozen_moments[by_account]
        self.covariance, self.frozen_precision = self.covariance[square], self.frozen_precision[square]

    def score(self, window: int, rng: np.random.Generator) -> Floats:
        if not len(self.rewards):
            return rng.standard_normal(self.size)
        last = rng.normal(self.rewards[-1], np.sqrt(self.variances[-1]))
        # The same law as drawing every account's row of effects, at a fraction of the cost.
        scores: Floats = rng.normal(self.effects @ last, np.sqrt(last @ self.covariance @ last))
        return scores

    def update(self, feedback: Feedback, rng: np.random.Generator) -> None:
        rewards = np.append(1, self.effects @ (self.rewards[-1] if len(self.rewards) else self.predecessor))
        variances = np.append(0, np.full(self.size, self.params.sigma**2))
        rewards[feedback.followed + 1], variances[feedback.followed + 1] = feedback.rewards, 0
        self.rewards, self.variances = np.vstack([self.rewards, rewards]), np.vstack([self.variances, variances])
        if len(self.rewards) > self.params.history:
            if self.params.memory:
                self.frozen_precision, self.frozen_moments = self._statistics(1)
            self.predecessor = self.rewards[0]
            self.rewards, self.variances = self.rewards[1:], self.variances[1:]
        limit = _WILDEST_GUESS * (np.abs(self.rewards[self.variances == 0]).max() + self.params.sigma)
        for _ in range(self.params.sweeps):
            self.infer_rewards()
            # With a small sigma, early effects overfit and their forecasts would grow until they overflow.
            self.rewards.clip(-limit, limit, out=self.rewards)
            self.infer_effects()

    def infer_rewards(self) -> None:
        """Move the latent rewards towards their joint optimum by preconditioned conjugate gradients.

        Updating them all at once by the one-at-a-time formula is a Jacobi step, which can diverge.
        """
        gram = self.effects.T @ self.effects + self.size * self.covariance
        latent = self.variances > 0
        curvature = np.ones_like(self.rewards)
        curvature[:-1] += gram.diagonal()
        self.variances = latent * self.params.sigma**2 / curvature

        def gradient(rewards: Floats, predecessor: Floats) -> Floats:
            slope = rewards.copy()
            slope[:, 1:] -= np.vstack([predecessor, rewards[:-1]]) @ self.effects.T
            slope[:-1] += rewards[:-1] @ gram - rewards[1:, 1:] @ self.effects
            slope *= latent
            return slope

        residual = -gradient(self.rewards, self.predecessor)
        direction, previous = np.zeros_like(residual), 1.0
        for _ in range(_GRADIENT_STEPS):
            scaled = residual / curvature
            progress = (residual * scaled).sum()
            if progress < 1e-30:
                return
            direction = scaled + progress / previous * direction
            change = gradient(direction, np.zeros_like(self.predecessor))
            step = progress / (direction * change).sum()
            self.rewards += step * direction
            residual -= step * change
            previous = progress

    def infer_effects(self) -> None:
        precision, moments = self._statistics(len(self.rewards) - 1)
        self.covariance = np.linalg.inv(precision)
        self.effects = moments @ self.covariance

    def _statistics(self, windows: int) -> tuple[Floats, Floats]:
        """The frozen statistics plus those of the steps from the oldest `windows` live windows to their successors."""
        before, after, noise = self.rewards[:windows], self.rewards[1 : windows + 1, 1:], self.params.sigma**2
        scatter = before.T @ before + np.diag(self.variances[:windows].sum(axis=0))
        return self.frozen_precision + scatter / noise, self.frozen_moments + after.T @ before / noise


def _extended(matrix: Floats, rows: int, diagonal: float) -> Floats:
    extended = diagonal * np.eye(len(matrix) + rows)
    extended[: len(matrix), : len(matrix)] = matrix
    return extended


def _vector(policy: "StateTs") -> tuple[int, ...]:
    return (policy.params.d + 1,)


def _matrix(policy: "StateTs") -> tuple[int, ...]:
    return 2 * _vector(policy)


class StateTs(RecentPlays):
    """Learns a hidden state that drives all rewards, such as the time of day.

    Recurrent State Thompson sampling. The model: a small hidden state evolves linearly from window to window, by the
    transition. An account's reward is an affine function of that state, by the account's loadings.
    """

    name = "state-ts"

    class Params(Parameters, frozen=True):
        d: Annotated[int, Meta(ge=1, le=50, description="The dimension of the hidden state.")] = 5
        sigma: Deviation = 0.1
        delta: Annotated[Scale, Meta(description="The deviation of the state's noise.")] = 0.1
        alpha: Annotated[Scale, Meta(description="The prior deviation of the transition's entries.")] = 1.0
        gamma: Annotated[Scale, Meta(description="The prior deviation of an account's loadings.")] = 1.0
        history: History = 100
        transition_memory: Annotated[bool, Meta(description="Keep what older windows taught of the state.")] = True
        account_memory: Annotated[bool, Meta(description="Keep what older windows taught of accounts.")] = True
        sweeps: Sweeps = 1

    loadings = PerAccount(shape=_vector)  # the last is the account's bias
    loading_covariances = PerAccount(lambda policy: np.eye(policy.params.d + 1) * policy.params.gamma**2, shape=_matrix)
    frozen_precisions = PerAccount(lambda policy: np.eye(policy.params.d + 1) / policy.params.gamma**2, shape=_matrix)
    frozen_moments = PerAccount(shape=_vector)

    def __init__(self, params: Any, setup: Setup) -> None:
        super().__init__(params, setup)
        d = params.d
        self.states, self.state_covariances = np.empty((0, d)), np.empty((0, d, d))  # a row per live window
        self.predecessor = np.zeros(d)  # of the oldest live window
        self.transition, self.transition_covariance = np.zeros((d, d)), np.eye(d) * params.alpha**2
        self.transition_precision, self.transition_moments = np.eye(d) / params.alpha**2, np.zeros((d, d))  # frozen

    def score(self, window: int, rng: np.random.Generator) -> Floats:
        state = self.predecessor
        if len(self.states):
            state = self.states[-1] + np.linalg.cholesky(self.state_covariances[-1]) @ rng.standard_normal(len(state))
        coming = np.append(rng.normal(self.transition @ state, np.sqrt(state @ self.transition_covariance @ state)), 1)
        variances = self.loading_covariances.reshape(self.size, len(coming) ** 2) @ np.outer(coming, coming).ravel()
        scores: Floats = self.loadings @ coming + np.sqrt(np.abs(variances)) * rng.standard_normal(self.size)
        return scores

    def update(self, feedback: Feedback, rng: np.random.Generator) -> None:
        params = self.params
        self._break_symmetry(feedback.followed, rng)
        last = self.states[-1] if len(self.states) else self.predecessor
        self.states = np.vstack([self.states, self.transition @ last])
        self.state_covariances = np.vstack([self.state_covariances, [np.eye(params.d) * params.delta**2]])
        expired = self.remember(feedback.followed, feedback.rewards, params.history)
        if len(self.states) > params.history:
            self._freeze(*expired)
        plays = self.live_plays(self.t)
        limit = _WILDEST_STATE * (np.abs(self.recent_rewards).max(initial=0) / params.gamma + params.delta)
        for _ in range(params.sweeps):
            self.infer_states(*plays)
            # In an outage nothing checks an unstable transition, and the states would grow until they overflow.
            self.states.clip(-limit, limit, out=self.states)
            self.infer_transition()
            self.infer_loadings(*plays)

    def live_plays(self, newest: int) -> tuple[Rows, csr_array, csr_array]:
        """The accounts followed in the live windows, and by window and account: whether followed, and the reward."""
        live = np.zeros(self.size, bool)
        live[self.recent_rows] = True
        rows = np.flatnonzero(live)
        ages = np.arange(len(self.states), -1, -1)
        layout = (np.cumsum(live) - 1)[self.recent_rows], np.searchsorted(self.recent_times, newest - ages, "right")
        shape = len(self.states), len(rows)
        played = csr_array((np.ones(len(self.recent_rows)), *layout), shape)
        return rows, played, csr_array((self.recent_rewards, *layout), shape)

    def infer_states(self, rows: Rows, played: csr_array, rewards: csr_array) -> None:
        d, noise, drift = self.params.d, self.params.sigma**2, self.params.delta**2
        loadings = self.loadings[rows]
        squares = _second_moments(loadings, self.loading_covariances[rows])
        evidence = (played @ squares.reshape(len(rows), (d + 1) ** 2)).reshape(-1, d + 1, d + 1) / noise
        precisions = evidence[:, :d, :d] + np.eye(d) / drift
        precisions[:-1] += (self.transition.T @ self.transition + d * self.transition_covariance) / drift
        self.state_covariances = np.linalg.inv(precisions)
        pull = (rewards @ loadings)[:, :d] / noise - evidence[:, :d, d]
        # A state depends only on its neighbours, so updating every other window at once is exact coordinate ascent.
        for half in (slice(0, None, 2), slice(1, None, 2)):
            neighbours = np.vstack([self.predecessor, self.states[:-1]]) @ self.transition.T
            neighbours[:-1] += self.states[1:] @ self.transition
            self.states[half] = _times(self.state_covariances[half], (pull + neighbours / drift)[half])

    def infer_transition(self) -> None:
        precision, moments = self._transition_statistics(len(self.states) - 1)
        self.transition_covariance = np.linalg.inv(precision)
        self.transition = moments @ self.transition_covariance

    def infer_loadings(self, rows: Rows, played: csr_array, rewards: csr_array) -> None:
        states, squares = self._affine_states(len(self.states))
        scatter = played.T @ (squares.reshape(len(states), -1) / self.params.sigma**2)
        moments = rewards.T @ (states / self.params.sigma**2)
        for start in range(0, len(rows), _ROWS_PER_BLOCK):
            block = slice(start, start + _ROWS_PER_BLOCK)
            these = rows[block]
            covariances = np.linalg.inv(self.frozen_precisions[these] + scatter[block].reshape(-1, *_matrix(self)))
            self.loading_covariances[these] = covariances
            self.loadings[these] = _times(covariances, self.frozen_moments[these] + moments[block])

    def _break_symmetry(self, rows: Rows, rng: np.random.Generator) -> None:
        """Zero loadings and zero states hold each other there for ever, so start such loadings from a draw."""
        stuck = rows[~self.loadings[rows, :-1].any(axis=1)]
        variances = self.loading_covariances[stuck].diagonal(axis1=1, axis2=2)[:, :-1]
        self.loadings[stuck, :-1] = rng.normal(0, np.sqrt(variances))

    def _freeze(self, rows: Rows, rewards: Floats) -> None:
        """Retire the oldest live window, in which `rows` earned `rewards`."""
        if self.params.transition_memory:
            self.transition_precision, self.transition_moments = self._transition_statistics(1)
        if self.params.account_memory:
            (state,), (square,) = self._affine_states(1)
            self.frozen_precisions[rows] += square / self.params.sigma**2
            self.frozen_moments[rows] += np.outer(rewards, state) / self.params.sigma**2
        else:
            gone = rows[~np.isin(rows, self.recent_rows)]
            self.loadings[gone], self.loading_covariances[gone] = 0, np.eye(self.params.d + 1) * self.params.gamma**2
        self.predecessor = self.states[0]
        self.states, self.state_covariances = self.states[1:], self.state_covariances[1:]

    def _transition_statistics(self, windows: int) -> tuple[Floats, Floats]:
        """The frozen statistics plus those of the steps from the oldest `windows` live windows to their successors."""
        before, after, drift = self.states[:windows], self.states[1 : windows + 1], self.params.delta**2
        scatter = before.T @ before + self.state_covariances[:windows].sum(axis=0)
        return self.transition_precision + scatter / drift, self.transition_moments + after.T @ before / drift

    def _affine_states(self, windows: int) -> tuple[Floats, Floats]:
        """The first and second moments of (state, 1) in the oldest `windows` live windows."""
        states = np.column_stack([self.states[:windows], np.ones(windows)])
        covariances = np.zeros((windows, *_matrix(self)))
        covariances[:, :-1, :-1] = self.state_covariances[:windows]
        return states, _second_moments(states, covariances)


def _second_moments(means: Floats, covariances: Floats) -> Floats:
    """Overwrites `covariances`, which can take hundreds of megabytes."""
    covariances += means[:, :, None] * means[:, None, :]
    return covariances


def _times(matrices: Floats, vectors: Floats) -> Floats:
    products: Floats = np.einsum("nij,nj->ni", matrices, vectors)
    return products
