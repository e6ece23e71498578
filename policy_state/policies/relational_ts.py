"""Recurrent Relational Thompson sampling (Gisselbrecht's thesis, chapter 8).

The model: each account's reward is a linear function of everyone's rewards in the window before, plus noise. The
rewards of accounts not followed are latent, and mean-field variational inference fills them in over the latest
windows. A vector of rewards starts with a constant 1, so account i is column i + 1.
"""

from collections.abc import Sequence
from typing import Annotated, Any

import numpy as np
from msgspec import Meta

from policy_state.arrays import Floats, Rows
from policy_state.feedback import Feedback
from policy_state.policies.frames import Deviation, History, Scale, Sweeps
from policy_state.policy import Parameters, Policy
from policy_state.rules import Setup

_GRADIENT_STEPS = 3
_WILDEST_GUESS = 10  # times the largest reward seen


class RelationalTs(Policy):
    """Learns how each account's reward follows from all rewards a window earlier. Cubic in accounts."""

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
