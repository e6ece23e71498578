"""The frame of the policies that expect to see every context. An account not seen now keeps its last one."""

from abc import abstractmethod
from typing import Any

import numpy as np

from policy_state.arrays import Floats, Rows
from policy_state.estimates.ellipsoid import Ellipsoid
from policy_state.feedback import Feedback
from policy_state.policy import PerAccount, Policy, Setup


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
