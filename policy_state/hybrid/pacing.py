"""Spend a day's posts where they are most often on topic.

An account is worth following if its share on topic is above a price. For each hour of the day, hybrid remembers how
many messages were on offer above each price, and takes the price at which the rest of the day would just use up what
is left. So it saves for the hours that are usually best, and spends freely when the day is nearly over.

A study may end at any time, and posts saved until then are lost. So a young one saves only for hours that are much
better than the present, and otherwise spends at once, as a fixed list would.

Shares, prices, merits and volumes are all logarithms here.
"""

from typing import Any

import numpy as np

from policy_state.arrays import Floats, Rows
from policy_state.hybrid.memory import HOURS_IN_DAY, Memory
from policy_state.rules import Setup

_PRICES, _PRICE_STEP = np.linspace(-9, 3, 97, retstep=True)
_FREE = -100.0  # below any share
_DAYS_REMEMBERED = 3.0
_TRUST_IN_THE_PAST = 0.8  # the rest of the day is otherwise taken to be like the present
_HEAD_START = 10  # windows: a new study is as likely as not to last this long
_HOURS = np.arange(HOURS_IN_DAY)


class Pacer(Memory):
    """Sets the price of a message, so that the budget lasts until midnight and no longer."""

    def __init__(self, params: Any, setup: Setup) -> None:
        super().__init__(params, setup)
        self.spent = 0
        self.price = _FREE
        self.usual_offer = np.zeros((HOURS_IN_DAY, len(_PRICES)))
        self.hours_seen = np.zeros(HOURS_IN_DAY)

    def gains(self, merits: Floats, volumes: Floats, window: int, taken: Rows) -> Floats:
        """What following each account would bring beyond the price of its messages; negative if it is not worth it."""
        return _gains(merits, volumes, self._price(self._offer(merits, volumes, taken), window))

    def note_offer(self, merits: Floats, volumes: Floats, window: int) -> None:
        """Add the coming window's offer to the running mean of the hours that it covers."""
        offer = self._offer(merits, volumes, np.empty(0, np.int64))
        self.price = self._price(offer, window)
        start, end = self._span(window)
        covered = _overlap(start, end) + _overlap(start - HOURS_IN_DAY, end - HOURS_IN_DAY)
        self.hours_seen = self.hours_seen * np.exp(-covered / _DAYS_REMEMBERED) + covered
        hours = np.flatnonzero(covered)
        self.usual_offer[hours] += (covered[hours] / self.hours_seen[hours])[:, None] * (
            offer - self.usual_offer[hours]
        )

    def _offer(self, merits: Floats, volumes: Floats, taken: Rows) -> Floats:
        """The messages expected at each price from the best k accounts. Those `taken` are bought at any price."""
        gains, shares, k = _gains(merits, volumes, self.price), merits - volumes, min(self.setup.k, self.size)
        gains[taken] = shares[taken] = np.inf
        best = np.argpartition(gains, -k)[-k:]
        steps = np.maximum(np.searchsorted(_PRICES, shares[best], side="right") - 1, 0)
        offer: Floats = np.bincount(steps, np.exp(volumes[best]), len(_PRICES))[::-1].cumsum()[::-1]
        return offer

    def _price(self, offer: Floats, window: int) -> float:
        """The price at which this window and the rest of its day are expected to bring what is left of the budget."""
        assert self.setup.daily_posts
        _, end = self._span(window)
        # A window that passes midnight also draws on the days after.
        left = max(0, self.setup.daily_posts - self.spent) + self.setup.daily_posts * max(0, end / HOURS_IN_DAY - 1)
        if not left:
            return self.price
        ahead = _overlap(end, HOURS_IN_DAY) * (3600 / self.setup.window_seconds)  # in windows
        trust = _TRUST_IN_THE_PAST * (self.hours_seen > 0)[:, None]
        offers = (1 - trust) * offer + trust * self.usual_offer
        # A study is as likely as not to last as long again. An hour that it has half a chance of reaching is saved for
        # only where its messages are twice as often on topic.
        markups = np.log1p((ahead.cumsum() - ahead / 2) / (self.t + _HEAD_START))
        steps = np.arange(len(_PRICES)) + np.rint(markups / _PRICE_STEP).astype(int)[:, None]
        supply = offer + ahead @ offers[_HOURS[:, None], np.minimum(steps, len(_PRICES) - 1)]
        return _FREE if supply[0] <= left else float(np.interp(-left, -supply, _PRICES))

    def _span(self, window: int) -> tuple[float, float]:
        """A window's start and end, in hours from the midnight before it."""
        start = window * self.setup.window_seconds % (HOURS_IN_DAY * 3600)
        return start / 3600, (start + self.setup.window_seconds) / 3600


def _gains(merits: Floats, volumes: Floats, price: float) -> Floats:
    """Merit less cost, in messages. Below the price it is the shortfall in share, so the nearest come first."""
    margin = merits - volumes - price
    return np.where(margin > 0, -np.exp(merits) * np.expm1(-np.maximum(margin, 0)), margin)


def _overlap(start: float, end: float) -> Floats:
    """How much of each hour of the day lies between two times, given in hours."""
    overlap: Floats = np.maximum(np.minimum(_HOURS + 1, end) - np.maximum(_HOURS, start), 0)
    return overlap
