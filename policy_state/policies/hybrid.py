"""The default policy. docs/hybrid.md describes the model and measures what each part is worth."""

from typing import Any

import numpy as np

from policy_state.arrays import Floats, Rows
from policy_state.estimates.blocks import in_blocks
from policy_state.feedback import Feedback
from policy_state.hybrid import memory as m
from policy_state.hybrid.evidence import Evidence, gather, worth_per_kind
from policy_state.hybrid.features import PRIOR, Description, Singles, describe
from policy_state.hybrid.regression import common_level, newton_step
from policy_state.policy import Setup

_ROWS_PER_BLOCK = 4096
_PRIOR_SPREAD = np.array([[0.28], [0.28], [0.1]])  # of each forecast's weights
_LEAST_CERTAIN = ("constant", "just discovered", "discovered last window", "unfamiliar")


class Hybrid(m.Memory):
    """Forecasts each account's next window from its profile, its recent activity and its daily rhythm."""

    name = "hybrid"
    _features = PRIOR

    def __init__(self, params: Any, setup: Setup) -> None:
        super().__init__(params, setup)
        self._worth = worth_per_kind(setup)
        self._earning = np.array([self._worth[:3].any(), self._worth[3:].any()], np.float32)  # writing, receiving
        self._prior = np.array(list(self._features.values()), float).T.copy()
        self._firmness = (_PRIOR_SPREAD * [2 if name in _LEAST_CERTAIN else 1 for name in self._features]) ** -2
        self.weights = self._prior.copy()
        self.information = np.zeros((*self.weights.shape, len(self._features)))
        self.recent = np.zeros((2, 3))  # totals observed and expected, over the last few windows
        self.volume = np.zeros(3)  # of events, over the last fifty

    def score(self, window: int, rng: np.random.Generator) -> Floats:
        """The logarithm of the earning messages expected, plus what a look would teach."""

        def score_block(block: slice) -> Any:
            accounts = self._describe(block, window)
            forecasts = self._forecast(accounts)
            earning = (forecasts[0] * self._earning[0] + forecasts[1] * self._earning[1]) * forecasts[2]
            return np.log(earning) + self._curiosity(accounts) + 0.1 * rng.random(len(earning), np.float32)

        return in_blocks(self.size, _ROWS_PER_BLOCK, score_block)

    def update(self, feedback: Feedback, rng: np.random.Generator) -> None:
        seen, pace = gather(feedback, self._worth, self.setup.reward), 0.0
        if seen.watched:
            accounts = self._describe(seen.rows[: seen.watched], feedback.window)
            self._fit(accounts, seen)
            pace = self.pace(seen.written[: seen.watched].sum(), accounts.writing.sum(dtype=float))
        self.remember(seen, feedback.window, pace)

    def _describe(self, rows: Rows | slice, window: int) -> Description:
        return describe(self, rows, window)

    def _forecast(self, accounts: Description) -> Singles:
        """Paying messages written, messages received, and the share of them on topic."""
        logs = accounts.baselines + self.weights.astype(np.float32) @ accounts.features
        forecasts: Singles = np.exp(np.clip(logs, -30, 4))
        forecasts[2] = 1 if self.setup.reward == "activity" else forecasts[2] / (1 + forecasts[2])
        return forecasts

    def _curiosity(self, accounts: Description) -> Singles:
        """Optimism about rates that rest on few events, and about accounts not watched for long."""
        lasting, since = accounts.tallies[:, 0], accounts.since
        bonus: Singles = 0.2 / np.sqrt(1 + 0.6 * (lasting[m.WRITTEN] + lasting[m.RECEIVED]))
        if self.setup.reward != "activity":
            bonus += 0.3 / np.sqrt(1 + lasting[m.RELEVANT])
        round_of_everyone = max(1, self.size / self.setup.k)  # in windows
        bonus += 0.55 * np.log(1 + np.minimum(since[m.WATCHED], since[m.DISCOVERED]) / (3 * round_of_everyone))
        bonus += 0.2 / np.sqrt(since[m.DISCOVERED])
        return bonus

    def _fit(self, accounts: Description, seen: Evidence) -> None:
        observed = np.array([seen.paying, seen.received, seen.relevant])[:, : seen.watched]
        if self.setup.reward == "activity":
            observed[0] = np.minimum(observed[0], 1)
        expected = self._forecast(accounts).astype(float)
        expected[2] *= seen.judged[: seen.watched]
        totals = np.array([observed.sum(axis=1), expected.sum(axis=1)])
        self.recent = self.recent / 2 + totals
        expected *= common_level(self.recent)[:, None]
        features, drift = accounts.features.astype(float), self.weights - self._prior
        step, self.information = newton_step(drift, self.information, self._firmness, features, observed, expected)
        # With the level divided out, the constants must be learned apart: they keep the totals right.
        self.volume = 0.98 * self.volume + totals.mean(axis=0)
        step[:, 0] = (totals[0] - totals[1]) / (self.volume + 10)
        self.weights = self.weights + step
