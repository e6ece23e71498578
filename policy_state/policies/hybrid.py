"""The default policy: forecast each account's on-topic messages, and follow the most promising."""

import numpy as np

from policy_state.arrays import Floats
from policy_state.feedback import Feedback
from policy_state.policy import PerAccount, Policy

HALF_LIVES = np.array([1500, 96, 8, 1.5])
FEATURES = 2 * len(HALF_LIVES) + 3


class Hybrid(Policy):
    """Forecasts each account's next window from its profile and rhythm, with one model shared by all."""

    name = "hybrid"

    counts = PerAccount(shape=lambda policy: (3, len(HALF_LIVES)))  # windows watched, messages, earning messages
    age = PerAccount()
    silence = PerAccount()

    def __init__(self, params, setup) -> None:  # type: ignore[no-untyped-def]
        super().__init__(params, setup)
        self.totals = np.array([1.0, 0.1, 0.01])
        self.weights = np.zeros(FEATURES)
        self.weights[1 + len(HALF_LIVES) : 1 + 2 * len(HALF_LIVES)] = 1 / len(HALF_LIVES)
        self.precision = 10 * np.eye(FEATURES)

    def _features(self, rows: slice | np.ndarray) -> Floats:
        counts, columns = self.counts[rows], []
        for kind in (1, 2):
            rate = self.totals[kind] / self.totals[0]
            for scale in range(len(HALF_LIVES)):
                rate = (counts[:, kind, scale] + 0.5) / (counts[:, 0, scale] + 0.5 / rate)
                columns.append(np.log(rate))
        return np.column_stack([np.ones(len(counts)), *columns, np.log1p(self.age[rows]), np.log1p(self.silence[rows])])

    def score(self, window: int, rng: np.random.Generator) -> Floats:
        doubt = 1 / np.sqrt(1 + self.counts[:, 1, 0] + 0.05 * self.counts[:, 0, 0])
        scores: Floats = self._features(slice(None)) @ self.weights + doubt * (1 + 0.3 * rng.standard_normal(self.size))
        return scores

    def update(self, feedback: Feedback, rng: np.random.Generator) -> None:
        rows = np.concatenate([feedback.followed, feedback.sampled])
        earned = 10 * np.clip(np.concatenate([feedback.rewards, feedback.sampled_rewards]), 0, 1)
        features = self._features(rows)
        expected = np.exp(np.minimum(features @ self.weights, 2))
        self.precision += (features.T * np.maximum(expected, earned)) @ features
        self.weights += np.linalg.solve(self.precision, features.T @ (earned - expected))
        messages = np.zeros(self.size)
        messages[feedback.heard] = feedback.messages.sum(axis=1)
        seen = np.column_stack([np.ones(len(rows)), np.maximum(messages[rows], earned), earned])
        self.counts *= 0.5 ** (1 / HALF_LIVES)
        self.counts[rows] += seen[:, :, None]
        self.totals += seen.sum(axis=0)
        self.age += 1
        self.silence += 1
        self.silence[feedback.heard] = 0
