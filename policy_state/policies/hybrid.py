"""The default policy, which docs/hybrid.md describes and measures.

`Memory` tallies what was heard, `Forecaster` turns the tallies into forecasts, and `Pacer` spends a budget. This module
ranks the accounts. It keeps an outlook for each: the forecasts, and a merit that adds what following it would teach.
"""

from collections.abc import Mapping
from typing import Any

import numpy as np
from numpy.typing import NDArray

from policy_state.arrays import Floats, Rows, Singles, no_rows, one_thread, top_k
from policy_state.feedback import Feedback, Pilot
from policy_state.hybrid import forecaster as f
from policy_state.hybrid import memory as m
from policy_state.hybrid.pacing import Pacer
from policy_state.policy import PerAccount
from policy_state.rules import Setup

_MERIT, _EARNED, _DELIVERED = range(3)  # the columns of an outlook

# The leaders are the accounts of highest merit. Among many more accounts, the others' forecasts are renewed in turns.
_LEADERS, _LEADERS_PER_SLOT, _ALL_RENEWED = 200, 4, 2
_FEWEST_TURNS, _MOST_TURNS = 7, 60  # between these, each is renewed once an hour
# The last layer learns from each of a study's first windows, and then hourly, but from at least one in five.
_EAGER_WINDOWS, _LONGEST_BREAK = 200, 5
_NOISE = 0.15  # so that accounts which look alike take turns
_OPTIMISM = 0.4  # about the share on topic of an account from which few posts have been bought


class Hybrid(f.Forecaster, Pacer):
    """Forecasts each account's next window from its profile, its recent activity and its daily rhythm."""

    name = "hybrid"
    outlook = PerAccount(np.nan, shape=lambda policy: (3,), dtype=np.float32)  # logarithms; NaN until forecast

    def __init__(self, params: Any, setup: Setup) -> None:
        super().__init__(params, setup)
        self.pilot_end = np.empty(0, np.int64)  # the window after the pilot, until the study's first is learned
        self.coming = no_rows()  # the next window, once that is known

    def score(self, window: int, rng: np.random.Generator) -> Floats:
        """The logarithm of the earning messages expected, plus a bonus for what following would teach."""
        return self._current(window)[:, _MERIT] + _NOISE * self._blindness * rng.random(self.size)

    def choose(self, k: int, window: int, rng: np.random.Generator) -> tuple[Rows, Floats]:
        """Under a budget, only the accounts that are worth the price of their messages."""
        if not self.setup.daily_posts:
            return super().choose(k, window, rng)
        with one_thread(self):
            merits, volumes = self._merits_and_volumes(window)
            gains = self.gains(merits, volumes, window, self._reserved)
        gains[gains < 0] = gains[self._reserved] = -np.inf
        return top_k(gains, k - len(self._reserved), rng), merits - volumes

    def prime(self, pilot: Pilot) -> None:
        end = -(-pilot.seconds.stop // self.setup.window_seconds)
        if pilot.period is None or not len(self.coming) or end > self.coming[0]:
            # The study has not begun, so the memory's clock stands at the end of the latest pilot or search.
            end = max([end, *self.pilot_end.tolist()])
            self._skip_to(end)
            self.coming = self.pilot_end = np.array([end])
        with one_thread(self):
            self.recall(pilot, int(self.coming[0]))
        self.outlook = np.nan

    def discount(self) -> None:
        super().discount()
        self.outlook = np.nan

    def update(self, feedback: Feedback, rng: np.random.Generator) -> None:
        window, seen = feedback.window, self._reader.read(feedback, self.size)
        if seen.watched:
            self._learn_to_forecast(seen, window, feedback.scanned)
        self._skip_to(window)
        self.coming = np.array([window + 1])
        self.remember(seen, window, feedback.scanned)
        self.outlook[seen.rows] = np.nan
        self.spent = feedback.spent

    def learn(self, feedback: Feedback, rng: np.random.Generator) -> None:
        """Also forecasts the next window, since choosing may not change the state."""
        with one_thread(self):
            super().learn(feedback, rng)
            self._renew(feedback.window + 1)
            if self.setup.daily_posts and self.size:
                self.note_offer(*self._merits_and_volumes(feedback.window + 1), feedback.window + 1)

    def restore(self, state: Mapping[str, NDArray[Any]]) -> None:
        if "outlook" not in state:
            state = m.from_first_format(state)
        super().restore(state)

    @property
    def _blindness(self) -> float:
        """From 0 to 1, how much curiosity counts. It is 0 if a scan or a search shows every on-topic message anyway."""
        return 0.0 if self.setup.search_every_seconds else float(1 - self.searched[m.NOW])

    def _skip_to(self, window: int) -> None:
        """Let the time pass between the pilot and a window, if it has not passed yet."""
        if len(self.pilot_end):
            self.skip(max(0, window - int(self.pilot_end[0])))
            self.pilot_end, self.outlook = self.pilot_end[:0], np.nan

    def _renew(self, window: int) -> None:
        """Forecast anew for the leaders, for those just seen, and for the others whose turn it is."""
        outlook, leaders = self.outlook, max(_LEADERS, _LEADERS_PER_SLOT * self.setup.k)
        if self.size <= _ALL_RENEWED * leaders:
            self._assess(np.arange(self.size), window, outlook)
            return
        merits = np.fmin(outlook[:, _MERIT], np.inf)  # those with no forecast come first
        due = merits >= np.partition(merits, -leaders)[-leaders]
        turns = min(max(_FEWEST_TURNS, 3600 // self.setup.window_seconds), _MOST_TURNS)
        turn = slice(self.t % turns, None, turns)
        due[turn], comparable = True, np.isfinite(merits[turn])
        self._assess(np.flatnonzero(due), window, outlook)
        # The rest move as those whose turn it was did, or the evening's forecasts would crowd out the night's.
        shift = (outlook[turn, _MERIT] - merits[turn])[comparable].sum() / max(1, np.count_nonzero(comparable))
        np.add(outlook.T, np.float32(shift) * ~due, out=outlook.T, order="C")  # by columns, which is much faster

    def _current(self, window: int) -> Singles:
        """Everyone's outlook, with those added since the last window filled in."""
        outlook = self.outlook
        if len(missing := np.isnan(outlook[:, _MERIT]).nonzero()[0]):
            self._assess(missing, window, outlook := outlook.copy())
        return outlook

    def _merits_and_volumes(self, window: int) -> tuple[Floats, Floats]:
        """The logarithms of the earning messages, and of all messages, that each account is expected to bring."""
        earned, delivered = (self._current(window)[:, _EARNED:] + np.log(self.level)).T
        optimism = _OPTIMISM / np.sqrt(1 + 0.3 * self.tallies[:, m.DELIVERED, m.LASTING])
        return earned + optimism, delivered

    def _assess(self, rows: Rows, window: int, outlook: Singles) -> None:
        """Write these accounts' rows of `outlook` anew."""
        blindness = self._blindness
        for block, inputs, logs in self.forecast(rows, window):
            merit = logs[:, f.EARNED]
            if blindness > 0.01:
                merit = merit + blindness * self._curiosity(block, inputs, logs)
            outlook[block, _MERIT], outlook[block, _EARNED:] = merit, logs[:, f.CORRECTED]

    def _curiosity(self, rows: Rows, inputs: Singles, logs: Singles) -> Singles:
        """What following each account would teach, as a bonus on the logarithm of its forecast."""
        exposure, last = self.tallies[rows, m.EXPOSURE, m.LASTING], self.last.take(rows, axis=0)
        waited = self.t - np.maximum(np.maximum(last[:, m.WATCHED], last[:, m.DISCOVERED]), 0).astype(np.float32)
        round_of_everyone = max(1, self.size / self.setup.k)  # in windows
        fair_share = float(self.totals[m.EXPOSURE, m.LASTING]) / self.size
        bonus: Singles = (
            0.45 * (logs[:, f.DELIVERED] + inputs[:, m.SHARE] - logs[:, f.EARNED])  # its record may beat the forecast
            + 0.4 * logs[:, f.PROMISE]  # a hit would lead to more
            + 0.4 * np.log1p(fair_share / (exposure + 1) ** 2)  # it has hardly been tried
            + 0.45 * np.log1p(waited / (3 * round_of_everyone))  # it may have changed
        )
        return bonus

    def _learn_to_forecast(self, seen: m.Evidence, window: int, scanned: bool) -> None:
        """Correct the forecaster by what the watched accounts did in this window."""
        rows = seen.rows[: seen.watched]
        observed = np.array([seen.earned[: seen.watched], seen.amounts[: seen.watched, m.DELIVERED]])
        outlook = self.outlook[rows, _EARNED:]
        if np.isnan(outlook[:, 0]).any():
            outlook = np.concatenate([logs[:, f.CORRECTED] for _, _, logs in self.forecast(rows, window)])
        self.calibrate(observed.sum(axis=1), np.exp(outlook, dtype=float).sum(axis=0))
        if self.t > _EAGER_WINDOWS and self.t % min(_LONGEST_BREAK, max(1, 3600 // self.setup.window_seconds)):
            return
        if scanned and self.setup.reward in ("topic", "count"):
            # A scan also shows what the runners-up would have earned.
            merits, earned = np.fmax(self.outlook[:, _MERIT], -np.inf), np.zeros(self.size)
            merits[rows], earned[seen.rows] = -np.inf, seen.earned
            others = np.argsort(-merits, kind="stable")[: _LEADERS_PER_SLOT * self.setup.k]
            others = others[merits[others] > -np.inf]
            rows, observed = np.concatenate([rows, others]), np.hstack([observed, [earned[others], 0 * others]])
        self.correct(rows, window, observed, seen.watched)
