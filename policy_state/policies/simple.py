"""What a researcher would do without a bandit."""

import math
from collections.abc import Sequence
from typing import Annotated, Any

import numpy as np
from msgspec import Meta

from policy_state.arrays import Floats, top_k
from policy_state.errors import EarshotError
from policy_state.feedback import OWN, Feedback, Pilot
from policy_state.policies.frames import Positive
from policy_state.policy import Parameters, PerAccount, Policy
from policy_state.rules import Setup

_FEW_WINDOWS, _FEW_DAYS = 3, 3 * 86_400  # the half-lives of recent-leaders, in windows and in seconds
_WEIGHT_OF_BURSTS = 0.3


class Random(Policy):
    """Follows a uniformly random k in each window."""

    name = "random"

    def score(self, window: int, rng: np.random.Generator) -> Floats:
        return rng.random(self.size)


class Static(Policy):
    """A fixed list: the one given, or else the best earners of an opening period.

    Most studies use one, and it is the baseline of the live experiments in Gisselbrecht's thesis.
    """

    name = "static"

    class Params(Parameters, frozen=True):
        accounts: Annotated[str | list[str], Meta(description="The ids to follow, separated by commas.")] = ""
        opening_hours: Annotated[
            Positive, Meta(description="Without a list, how long to listen at random before fixing one.")
        ] = 24.0

    earned = PerAccount()  # in the opening period, whether followed or sampled
    standing = PerAccount()  # the order of the panel; accounts met after the opening have 0

    def __init__(self, params: Any, setup: Setup) -> None:
        super().__init__(params, setup)
        listed = params.accounts.split(",") if isinstance(params.accounts, str) else params.accounts
        self._listed = {account.strip().removeprefix("@").lower() for account in listed} - {""}
        self._opening = 0 if self._listed else math.ceil(params.opening_hours * 3600 / setup.window_seconds)
        if len(self._listed) > setup.k:
            raise EarshotError(
                f"The policy static was given {len(self._listed):,} accounts, but k is {setup.k:,}. "
                "Shorten the list or raise --k."
            )

    def add(self, accounts: Sequence[str]) -> None:
        start = self.size
        super().add(accounts)
        if self._listed:
            self.standing[start:] = [account.lower() in self._listed for account in accounts]

    def update(self, feedback: Feedback, rng: np.random.Generator) -> None:
        if self.t <= self._opening:
            self.earned[feedback.followed] += feedback.rewards
            self.earned[feedback.sampled] += feedback.sampled_rewards
        if self.t == self._opening:
            # Ties are drawn once, here, so that the panel never changes afterwards.
            self.standing[np.lexsort((rng.random(self.size), self.earned))] = np.arange(1, self.size + 1)

    def score(self, window: int, rng: np.random.Generator) -> Floats:
        if self._listed:
            return np.where(self.standing > 0, 1.0, -np.inf)
        if self.t <= self._opening:
            return rng.random(self.size)
        # Slots that the opening left empty go to the first accounts met afterwards.
        return np.where(self.standing > 0, self.standing, -np.arange(self.size))


class LatestSearch(Policy):
    """The k authors with the most on-topic posts in the latest search. With only a pilot, this is a frozen list.

    Until there is a pilot or a search, it keeps to the first k accounts that it follows.
    """

    name = "latest-search"

    hits = PerAccount()
    tenure = PerAccount()  # the windows for which it has been followed, so that a tie is not drawn again

    def prime(self, pilot: Pilot) -> None:
        if (hits := pilot.hits(self.size)).any():
            self.hits = hits

    def update(self, feedback: Feedback, rng: np.random.Generator) -> None:
        self.tenure[feedback.followed] += 1

    def score(self, window: int, rng: np.random.Generator) -> Floats:
        scores: Floats = self.hits + self.tenure / self.t
        return np.where(self.hits > 0, scores, -np.inf) if self.hits.any() else scores


class RecentLeaders(Policy):
    """The k accounts that wrote most on the topic lately. It is meant for --discover topic, which shows them all.

    It ranks by two fading rates: one over the last few windows, for bursts, and one over the last few days.
    """

    name = "recent-leaders"

    rates = PerAccount(shape=lambda policy: (2,))

    def prime(self, pilot: Pilot) -> None:
        windows = max(1, len(pilot.seconds) / self.setup.window_seconds)
        self.rates[:, 1] = np.maximum(self.rates[:, 1], pilot.hits(self.size) / windows)

    def update(self, feedback: Feedback, rng: np.random.Generator) -> None:
        kept = 0.5 ** np.array([1 / _FEW_WINDOWS, self.setup.window_seconds / _FEW_DAYS])
        self.rates = kept * self.rates + (1 - kept) * _on_topic(feedback, self.size, OWN)[:, None]

    def score(self, window: int, rng: np.random.Generator) -> Floats:
        scores: Floats = _WEIGHT_OF_BURSTS * self.rates[:, 0] + self.rates[:, 1]
        return scores


class Snowball(Policy):
    """Starts from the seeds. In each window it swaps the fifth that has been off topic longest for accounts met."""

    name = "snowball"

    last_on_topic = PerAccount()
    last_tried = PerAccount()
    staying = PerAccount(False, dtype=bool)

    def update(self, feedback: Feedback, rng: np.random.Generator) -> None:
        self.last_on_topic[_on_topic(feedback, self.size, slice(None)) > 0] = self.t
        if len(followed := feedback.followed):
            self.last_tried[followed], self.staying = self.t, False
            places = self.setup.k - max(1, self.setup.k // 5)
            self.staying[followed[top_k(self.last_on_topic[followed], places, rng)]] = True

    def score(self, window: int, rng: np.random.Generator) -> Floats:
        """After those who stay come those just met on topic, and then those who have waited longest."""
        just_met = (self.last_on_topic > 0) & (self.last_on_topic == self.t - 1)
        scores: Floats = 4.0 * self.staying + 2 * just_met - self.last_tried / self.t
        return scores


def _on_topic(feedback: Feedback, accounts: int, kinds: slice) -> Floats:
    """Each account's on-topic messages of some kinds, delivered or only seen. Rewards stand in for missing counts."""
    counts = np.zeros(accounts)
    if not feedback.messages.any():
        counts[feedback.followed] = feedback.rewards
    seen = feedback.on_topic + feedback.matched if len(feedback.matched) else feedback.on_topic
    counts[feedback.heard] += seen[:, kinds].sum(axis=1)
    return counts
