"""Policies that rank accounts by their mean reward, most of them plus a bonus for being little tried."""

import math
from typing import Annotated, Any

import numpy as np
from msgspec import Meta

from policy_state.arrays import Floats, Rows, no_hashes, no_rows, top_k
from policy_state.feedback import Feedback
from policy_state.policies.frames import (
    Delta,
    Exploration,
    IndexPolicy,
    NonNegative,
    Positive,
    RecentPlays,
    RewardBound,
    Windows,
)
from policy_state.policy import Parameters, PerAccount
from policy_state.rules import Setup


class EpsilonGreedy(IndexPolicy):
    """The best mean rewards, with a falling share of slots filled at random.

    Greedy choice with a falling share of random slots (Auer, Cesa-Bianchi and Fischer, 2002).
    """

    name = "epsilon-greedy"

    class Params(Parameters, frozen=True):
        c: Annotated[NonNegative, Meta(description="How long to explore; 0 is purely greedy.")] = 0.1
        gap: Annotated[Positive, Meta(description="The smallest difference in mean reward worth finding.")] = 0.1

    def index(self, means: Floats, plays: Floats, block: slice) -> Floats:
        return means

    def choose(self, k: int, window: int, rng: np.random.Generator) -> tuple[Rows, Floats]:
        scores, slots = self.score(window, rng), min(k, self.size)
        epsilon = min(1, self.params.c * self.size / (self.params.gap**2 * self.setup.k * self.t))
        explored = rng.binomial(slots, epsilon)
        best = top_k(scores, slots - explored, rng)
        drawn = rng.choice(self.size - len(best), explored, replace=False)
        # Turn positions among the rest into rows, without listing the rest.
        drawn += np.searchsorted(best - np.arange(len(best)), drawn, side="right")
        return np.sort(np.concatenate([best, drawn])), scores


class Cucb(IndexPolicy):
    """Mean reward plus a bonus that shrinks as an account is followed.

    Combinatorial UCB (Chen, Wang and Yuan, 2013), as Gisselbrecht's thesis applies it to accounts.
    """

    name = "cucb"

    class Params(Parameters, frozen=True):
        b: RewardBound = 1.0

    def index(self, means: Floats, plays: Floats, block: slice) -> Floats:
        scores: Floats = means + np.sqrt(2 * self.params.b**2 * math.log(self.t) / plays)
        return scores


class Cucbv(IndexPolicy):
    """Mean reward plus a bonus that is larger for accounts whose rewards vary.

    CUCBV (Gisselbrecht's thesis): UCB-V of Audibert, Munos and Szepesvari, choosing k at a time.
    """

    name = "cucbv"

    class Params(Parameters, frozen=True):
        a: Annotated[NonNegative, Meta(description="The weight of the bonus for variance.")] = 1.0
        c: Annotated[NonNegative, Meta(description="The weight of the bonus for being little tried.")] = 1.0
        b: RewardBound = 1.0

    squared_deviations = PerAccount()

    def update(self, feedback: Feedback, rng: np.random.Generator) -> None:
        rows = feedback.followed
        plays = self.plays[rows]
        surprise = feedback.rewards - self.totals[rows] / np.maximum(plays, 1)
        self.squared_deviations[rows] += surprise**2 * plays / (plays + 1)  # Welford's update
        super().update(feedback, rng)

    def index(self, means: Floats, plays: Floats, block: slice) -> Floats:
        params, log_t = self.params, math.log(self.t)
        spread = np.sqrt(2 * params.a * log_t * self.squared_deviations[block])
        scores: Floats = means + (spread + 3 * params.c * params.b * log_t) / plays
        return scores


class UcbDelta(IndexPolicy):
    """UCB with a fixed confidence, so that the bonus does not grow with time.

    UCB-delta (Abbasi-Yadkori, Pal and Szepesvari, 2011).
    """

    name = "ucb-delta"

    class Params(Parameters, frozen=True):
        delta: Delta = 0.05

    def index(self, means: Floats, plays: Floats, block: slice) -> Floats:
        confidence = 1 + 2 * math.log(self.size / self.params.delta) + np.log1p(plays)
        scores: Floats = means + np.sqrt((1 + plays) * confidence) / plays
        return scores


class Moss(IndexPolicy):
    """UCB whose bonus ends once an account has had its share of the study.

    MOSS, the minimax optimal strategy (Audibert and Bubeck, 2009).
    """

    name = "moss"

    class Params(Parameters, frozen=True):
        horizon: Annotated[Windows, Meta(description="The length of the study, in windows.")] = 2880
        per_slot: Annotated[bool, Meta(description="Share out k times the horizon, and so explore longer.")] = False

    def index(self, means: Floats, plays: Floats, block: slice) -> Floats:
        share = self.params.horizon * (self.setup.k if self.params.per_slot else 1) / self.size
        scores: Floats = means + np.sqrt(np.log(np.maximum(share / plays, 1)) / plays)
        return scores


_FORGOTTEN = 1e-100  # below this an account counts as untried, long before its bonus could overflow


class DiscountedUcb(IndexPolicy):
    """UCB in which old rewards fade.

    Discounted UCB (Kocsis and Szepesvari, 2006; Garivier and Moulines, 2011).
    """

    name = "discounted-ucb"

    class Params(Parameters, frozen=True):
        discount: Annotated[float, Meta(gt=0, lt=1, description="The share of a reward left a window later.")] = 0.995
        xi: Exploration = 0.6
        b: RewardBound = 1.0

    def update(self, feedback: Feedback, rng: np.random.Generator) -> None:
        fading = self.params.discount * (self.plays > _FORGOTTEN)
        self.plays[:] *= fading
        self.totals[:] *= fading
        super().update(feedback, rng)

    def index(self, means: Floats, plays: Floats, block: slice) -> Floats:
        params = self.params
        windows = (1 - params.discount**self.t) / (1 - params.discount)
        scores: Floats = means + 2 * params.b * np.sqrt(params.xi * math.log(windows) / plays)
        return scores


class SlidingWindowUcb(IndexPolicy, RecentPlays):
    """UCB over the latest windows only.

    Sliding-window UCB (Garivier and Moulines, 2011).
    """

    name = "sliding-window-ucb"

    class Params(Parameters, frozen=True):
        history: Annotated[Windows, Meta(description="For how many windows a reward counts.")] = 200
        xi: Exploration = 0.6
        b: RewardBound = 1.0

    def update(self, feedback: Feedback, rng: np.random.Generator) -> None:
        rows, rewards = self.remember(feedback.followed, feedback.rewards, self.params.history)
        self.plays[rows] -= 1
        self.totals[rows] = (self.totals[rows] - rewards) * (self.plays[rows] > 0)  # leave no rounding error behind
        super().update(feedback, rng)

    def index(self, means: Floats, plays: Floats, block: slice) -> Floats:
        params = self.params
        scores: Floats = means + params.b * np.sqrt(params.xi * math.log(min(self.t, params.history)) / plays)
        return scores


_NOBODY = -1


class GoodUcb(IndexPolicy):
    """Seeks on-topic links and texts not seen before; a repeat earns nothing.

    Good-UCB (Bubeck, Ernst and Garivier, 2013): optimism about the Good-Turing estimate of what is still unseen.
    """

    name = "good-ucb"
    uses_items = True

    class Params(Parameters, frozen=True):
        c: Exploration = 0.5

    hapaxes = PerAccount()  # items seen exactly once, and then from this account

    def __init__(self, params: Any, setup: Setup) -> None:
        super().__init__(params, setup)
        self.items = no_hashes()  # every item ever seen, ascending
        self.sole_finders = no_rows()  # whose hapax each is, if anyone's

    def update(self, feedback: Feedback, rng: np.random.Generator) -> None:
        super().update(feedback, rng)
        items, first, sightings = np.unique(feedback.items, return_index=True, return_counts=True)
        places = np.searchsorted(self.items, items)
        new = places == np.searchsorted(self.items, items, side="right")

        losers = self.sole_finders[places[~new]]
        np.subtract.at(self.hapaxes, losers[losers != _NOBODY], 1)
        self.sole_finders[places[~new]] = _NOBODY

        # The estimate is per window followed, so what an account showed while not followed is no credit to it.
        finders = feedback.item_finders[first[new]]
        credited = (sightings[new] == 1) & np.isin(finders, feedback.followed)
        np.add.at(self.hapaxes, finders[credited], 1)
        if new.any():
            self.items = np.insert(self.items, places[new], items[new])
            self.sole_finders = np.insert(self.sole_finders, places[new], np.where(credited, finders, _NOBODY))

    def index(self, means: Floats, plays: Floats, block: slice) -> Floats:
        scores: Floats = self.hapaxes[block] / plays + self.params.c * np.sqrt(math.log(self.t) / plays)
        return scores

    def renumber(self, new_rows: Rows) -> None:
        super().renumber(new_rows)
        owned = self.sole_finders != _NOBODY
        self.sole_finders[owned] = new_rows[self.sole_finders[owned]]
