"""What is remembered of each account and of the population, and how a window changes it."""

from typing import Any

import numpy as np

from policy_state.arrays import Floats
from policy_state.hybrid.evidence import Evidence
from policy_state.policy import PerAccount, Policy, Setup

# Each of these tallies is kept at every time scale. The first four grow only while the account is watched.
EXPOSURE, WRITTEN, PAYING, RECEIVED, JUDGED, RELEVANT, OVERHEARD_WRITING, OVERHEARD_RECEIVING = range(8)
SCALES = ("lasting", "days", "hours", "now")
_HALF_LIVES = np.array([1600, 120, 12, 1.5])  # in windows of 15 minutes
# 1 keeps a half-life fixed in hours when the window changes; 0 keeps it fixed in windows.
_CLOCK_BOUND = np.array([0.5, 1.0, 0.5, 0.2])

# The rates of the model: each is one tally over another, and starts as if `PRIOR_EVENTS` had been seen.
WRITING, RECEIVING, ON_TOPIC, PAID = range(4)
EVENTS = [WRITTEN, RECEIVED, RELEVANT, PAYING]
TRIALS = [EXPOSURE, EXPOSURE, JUDGED, WRITTEN]
PRIOR_EVENTS = np.array([1.5, 0.7, 1.0, 1.5])

# The windows in which something last happened to an account.
DISCOVERED, WATCHED, HEARD, HEARD_ON_TOPIC = range(4)
_NEVER = -10_000

_HOURS = 24
_HOUR_SPREAD = 1.0  # a message at nine also speaks for eight and ten
_CENSUS = 10_000  # accounts enough to estimate the population's rates
_RAREST = 1e-4
_PACE_PRIOR = 6.0  # messages


class Memory(Policy):
    """Decayed tallies per account.

    Exposure is counted in the population's pace rather than in windows, so silence at night says little.
    """

    tallies = PerAccount(shape=lambda policy: (8, len(SCALES)), dtype=np.float32)
    by_hour = PerAccount(shape=lambda policy: (_HOURS, 2), dtype=np.float32)  # exposure, written
    last = PerAccount(lambda policy: (policy.t, _NEVER, policy.t, _NEVER), shape=lambda policy: (4,), dtype=np.int32)
    silence = PerAccount(dtype=np.float32)  # exposure since it last wrote
    lateness = PerAccount(lambda policy: policy.log_elapsed, dtype=np.float32)  # prolific accounts turn up early

    def __init__(self, params: Any, setup: Setup) -> None:
        super().__init__(params, setup)
        half_lives = np.maximum(1, _HALF_LIVES * (900 / setup.window_seconds) ** _CLOCK_BOUND)
        self._decay = np.tile(0.5 ** (1 / half_lives), (8, 1)).astype(np.float32)
        self.population = np.array([0.1, 0.03, 0.1, 0.6])  # the mean of each rate
        self.traffic = np.zeros(2)  # messages lately written by watched accounts, and expected of them
        self.elapsed = 0.0  # the exposure of an account watched from the start

    @property
    def log_elapsed(self) -> float:
        """How many messages a usual account has written so far, on a log scale."""
        return float(np.log1p(self.elapsed * self.population[WRITING]))

    def hour_of(self, window: int) -> float:
        return (window + 0.5) * self.setup.window_seconds / 3600 % _HOURS

    def pace(self, written: float, expected: float) -> float:
        """How busy this window was, where 1 is usual. This covers nights, weekends and breaking news alike."""
        self.traffic = self.traffic / 2 + (written, expected)
        return float((self.traffic[0] + _PACE_PRIOR) / (self.traffic[1] + _PACE_PRIOR))

    def remember(self, seen: Evidence, window: int, pace: float) -> None:
        inside, outside = slice(seen.watched), slice(seen.watched, None)
        watched, tallies, last = seen.rows[inside], self.tallies, self.last
        amounts = np.zeros((len(seen.rows), 8), np.float32)
        amounts[inside, EXPOSURE] = pace
        amounts[inside, WRITTEN] = seen.written[inside]
        amounts[inside, PAYING] = seen.paying[inside]
        amounts[inside, RECEIVED] = seen.received[inside]
        amounts[:, JUDGED] = seen.judged
        amounts[:, RELEVANT] = seen.relevant
        amounts[outside, OVERHEARD_WRITING] = seen.written[outside]
        amounts[outside, OVERHEARD_RECEIVING] = seen.received[outside]
        tallies *= self._decay
        if self.t % 32 == 0:
            tallies[tallies < 1e-12] = 0  # subnormal numbers are slow
        tallies[seen.rows] += amounts[:, :, None]

        # Hours fade only while an account is watched, which saves a pass over the largest table.
        hours = self._nearness(window)[:, None] * amounts[inside, None, : WRITTEN + 1]
        self.by_hour[watched] = self.by_hour[watched] * self._decay[0, 0] + hours
        self.silence[watched] += pace
        self.silence[seen.rows[seen.written > 0]] = 0
        last[watched, WATCHED] = self.t
        last[seen.rows[seen.written + seen.received > 0], HEARD] = self.t
        last[seen.rows[seen.relevant > 0], HEARD_ON_TOPIC] = self.t
        self.elapsed += pace
        self._fit_population()

    def _nearness(self, window: int) -> Floats:
        apart = np.abs(np.arange(_HOURS) + 0.5 - self.hour_of(window))
        nearness: Floats = np.exp(-0.5 * np.minimum(np.minimum(apart, _HOURS - apart) / _HOUR_SPREAD, 6) ** 2)
        return nearness

    def _fit_population(self) -> None:
        """One step towards the gamma-Poisson maximum likelihood, in which much-watched accounts count only once."""
        lasting = self.tallies[:: 1 + self.size // _CENSUS, :, 0].T
        events, trials = lasting[EVENTS], lasting[TRIALS]
        weight = 1 / (trials + (PRIOR_EVENTS / self.population).astype(np.float32)[:, None])
        fitted = (np.vecdot(events, weight) + 1) / (np.vecdot(trials, weight) + 1 / self.population)
        self.population = np.maximum(fitted, _RAREST)
