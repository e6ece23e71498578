"""Hybrid's forecasts: a small network that was fitted beforehand, and whose last layer goes on learning in a study."""

from collections.abc import Iterator
from functools import cache
from importlib.resources import files
from typing import Any

import numpy as np

from policy_state.arrays import Floats, Rows, Singles
from policy_state.hybrid.memory import EARNED_PER_WINDOW, Memory
from policy_state.rules import Setup

# The network gives a logarithm of each. In a study, only the first two are corrected by what happens.
FORECASTS = (
    EARNED,  # in the next window, counted in best-paid messages
    DELIVERED,  # all messages in the next window
    PROMISE,  # the share of the 24 windows after that in which the account earns, supposing that it does in the next
) = range(3)
CORRECTED = slice(2)
# Those two are the account's own long-run rates, plus the network's output. So they stay sensible on a strange stream.
OWN_RATES = slice(EARNED_PER_WINDOW, None)

_ROWS_PER_BLOCK = 2048
_FIRMNESS = 50.0  # the precision of the prior on each weight of the last layer
_MEMORY = 0.5 ** (1 / 2000)  # per step; what is forgotten returns to the prior
OVERDISPERSION = 0.35
_LEVEL_PRIOR = 6.0  # events


@cache
def fitted() -> dict[str, Singles]:
    """The weights that a new study starts from. benchmarks/fit_hybrid.py makes such a file."""
    with (files("policy_state.hybrid") / "weights.npz").open("rb") as file, np.load(file) as weights:
        return dict(weights)


class Forecaster(Memory):
    """Forecasts each account's next window from its memory.

    The whole network is part of the state, so a study goes on with the one that it began with.
    """

    def __init__(self, params: Any, setup: Setup) -> None:
        super().__init__(params, setup)
        weights = fitted()
        self.first, self.first_bias, self.shared = weights["inputs"], weights["first_bias"], weights["circumstances"]
        self.familiar = weights["familiar"]  # the least and the most of each circumstance that it was fitted on
        self.second, self.second_bias = weights["second"], weights["second_bias"]
        self.output, self.output_bias = weights["last"], weights["last_bias"].astype(float)
        width = len(self.output)
        self.drift = np.zeros((len(FORECASTS), width))  # of the last layer, from `output`
        self.information = np.zeros((2, width, width))
        self.recent = np.zeros((2, 2))  # totals observed and expected, over the last few windows
        self.volume = np.zeros(2)  # of events, over the last fifty

    @property
    def level(self) -> Floats:
        """The factors by which everyone lately beat the corrected forecasts, as when news breaks."""
        level: Floats = (self.recent[0] + _LEVEL_PRIOR) / (self.recent[1] + _LEVEL_PRIOR)
        return level

    def forecast(self, rows: Rows, window: int) -> Iterator[tuple[Rows, Singles, Singles]]:
        """The accounts, their inputs and their `FORECASTS`, in blocks small enough for the processor's cache."""
        bias = self._bias(window)
        for start in range(0, len(rows), _ROWS_PER_BLOCK):
            block = rows[start : start + _ROWS_PER_BLOCK]
            inputs = self.describe(block, window)
            yield block, inputs, self._read_out(inputs, self._hidden(inputs, bias))

    def calibrate(self, observed: Floats, expected: Floats) -> None:
        """Keep the totals right, given what the watched accounts were to earn and deliver and what they did."""
        self.recent = self.recent / 2 + (observed, expected)
        self.volume = 0.98 * self.volume + (observed + expected) / 2
        self.output_bias[CORRECTED] += (observed - expected) / (self.volume + 10)

    def correct(self, rows: Rows, window: int, observed: Floats, watched: int) -> None:
        """Learn who is ahead of whom. Of the rows after the first `watched`, only the earnings were seen."""
        inputs = self.describe(rows, window)
        hidden = self._hidden(inputs, self._bias(window))
        expected = np.exp(self._read_out(inputs, hidden).T[CORRECTED], dtype=float) * self.level[:, None]
        expected[DELIVERED, watched:] = 0
        centre = expected[EARNED] @ hidden / expected[EARNED].sum()
        drift = self.drift[CORRECTED]
        step, self.information = newton_step(drift, self.information, hidden - centre, observed, expected)
        drift += step
        self.output_bias[CORRECTED] -= step @ centre

    def _bias(self, window: int) -> Singles:
        bias: Singles = self.circumstances(window).clip(*self.familiar) @ self.shared + self.first_bias
        return bias

    def _hidden(self, inputs: Singles, bias: Singles) -> Singles:
        first = inputs @ self.first
        first += bias
        second: Singles = first.clip(0, np.inf, out=first) @ self.second  # twice as fast as np.maximum
        second += self.second_bias
        return second.clip(0, np.inf, out=second)

    def _read_out(self, inputs: Singles, hidden: Singles) -> Singles:
        logs: Singles = hidden @ (self.output + self.drift.T.astype(np.float32)) + self.output_bias.astype(np.float32)
        logs[:, CORRECTED] += inputs[:, OWN_RATES]
        return logs.clip(-30, 12, out=logs)


def newton_step(
    drift: Floats, information: Floats, features: Floats, observed: Floats, expected: Floats
) -> tuple[Floats, Floats]:
    """One step of several Poisson regressions: the change in their weights, and the information gathered so far.

    `features` has a row for each account. The other arrays have a row for each regression, and `drift` is how far its
    weights are from their prior.
    """
    trust = 1 / (1 + OVERDISPERSION * expected)
    # Leaning the curvature towards what was observed keeps a surprise from throwing the weights.
    curvature = trust * (0.7 * expected + 0.3 * observed)
    information = _MEMORY * information + (features.T * curvature[:, None]) @ features
    gradient = (trust * (observed - expected)) @ features - (1 - _MEMORY) * _FIRMNESS * drift
    precision = information + _FIRMNESS * np.eye(features.shape[1])
    step: Floats = np.linalg.solve(precision, gradient[:, :, None])[:, :, 0].astype(float)
    return step, information
