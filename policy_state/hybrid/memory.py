"""What hybrid remembers of each account and of the study, and how a window or a pilot changes it.

A window's messages are reduced to a few amounts for each account, whatever the reward and its weights. The memory
is fading sums of those amounts, called tallies.
"""

from collections.abc import Mapping
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from policy_state.arrays import Bools, Floats, Ints, Rows, Singles
from policy_state.feedback import MESSAGE_KINDS, OWN, RECEIVED, Feedback, Pilot
from policy_state.policy import PerAccount, Policy
from policy_state.rules import Setup

# The first five amounts count whatever was seen of an account. The others grow only while it is watched.
AMOUNTS = (
    WRITTEN,
    POSTED,
    WRITTEN_ON_TOPIC,
    ANSWERED,
    ANSWERED_ON_TOPIC,
    WATCHED_WRITTEN,
    WATCHED_ANSWERED,
    WATCHED_ON_TOPIC,
    EXPOSURE,
    DELIVERED,
    EARNED,
) = range(11)

_KINDS = len(MESSAGE_KINDS)
_DAMPING = 1.7
_NOVELTY_WEIGHT = 0.1

# Each amount has a tally for each of these time scales.
SCALES = LASTING, DAYS, HOURS, NOW = range(4)
_HALF_LIVES = np.array([1600, 120, 12, 1.5])  # in windows of 15 minutes
# 1 keeps a half-life fixed in hours when the window changes; 0 keeps it fixed in windows.
_CLOCK_BOUND = np.array([0.5, 1.0, 0.5, 0.2])

# The windows in which something last happened to an account.
MOMENTS = DISCOVERED, WATCHED, HEARD, HEARD_ON_TOPIC = range(4)
_NEVER = -10_000

# The last of an account's inputs. Each starts from what is usual, and moves as evidence comes.
RATES = SHARE, SHARE_LATELY, EARNED_PER_WINDOW, MESSAGES_PER_WINDOW = range(-4, 0)

# The on-topic tallies of each side, written and received, and the side of every amount.
_HITS = [WRITTEN_ON_TOPIC, ANSWERED_ON_TOPIC]
_SIDE = [int(amount in (ANSWERED, ANSWERED_ON_TOPIC)) for amount in AMOUNTS]

HOURS_IN_DAY = 24
_HOUR_SPREAD = 1.0  # a message at nine also speaks for eight and ten
_PACE_PRIOR = 6.0  # messages
_TRUST_IN_OLD_TOPIC = 0.25

# Added before logarithms are taken, so that the first message is a step of about this size and no infinite one.
_FLOOR = np.array([0.3, 0.1, 0.05, 0.05], np.float32)


class Evidence(NamedTuple):
    """What one window showed. The first `watched` accounts were seen in full, and the rest only in passing."""

    rows: Rows
    watched: int
    amounts: Singles  # rows x AMOUNTS
    earned: Floats  # in best-paid messages; for the unwatched, what their visible messages would have earned


class EvidenceReader:
    """Turns counts of messages into amounts, under one study's reward and hearing."""

    def __init__(self, setup: Setup) -> None:
        by_weight = setup.reward in ("topic", "count")
        weights = np.array(setup.weights if by_weight else (1.0, 1.0, 1.0, 0.0, 0.0))
        self.worth: Floats = weights / weights.max() if weights.any() else np.ones(_KINDS)
        self._unit = _NOVELTY_WEIGHT if setup.reward == "novelty" else weights.max() or 1.0
        self._all_relevant = setup.reward == "activity"
        own, received = np.zeros((2, _KINDS))
        own[OWN] = received[RECEIVED] = 1
        self._heard = own + received * (setup.hears == "all")
        self._same_side = np.outer(own, own) + np.outer(received, received)
        self._sums = np.zeros((2, _KINDS, len(AMOUNTS)))  # of all messages, and of those on topic
        self._sums[0, :, WRITTEN] = self._sums[1, :, WRITTEN_ON_TOPIC] = self._sums[0, :, WATCHED_WRITTEN] = own
        self._sums[0, :, ANSWERED] = self._sums[1, :, ANSWERED_ON_TOPIC] = received
        self._sums[0, 0, POSTED] = 1
        self._sums[0, :, WATCHED_ANSWERED] = received * self._heard
        self._sums[1, :, WATCHED_ON_TOPIC] = self._heard

    def read(self, feedback: Feedback, size: int) -> Evidence:
        watched = np.concatenate([feedback.followed, feedback.sampled])
        rows, positions = _with_others(watched, feedback.heard, size)
        counts = np.zeros((2, len(rows), _KINDS))
        counts[0, positions], counts[1, positions] = feedback.messages, feedback.on_topic
        if len(feedback.matched):
            counts[:, positions] += feedback.matched
        earned = counts[1] @ self.worth
        rewards = np.concatenate([feedback.rewards, feedback.sampled_rewards])
        earned[: len(watched)] = np.maximum(rewards, 0) / self._unit
        if not feedback.messages.any():
            # A caller may give rewards without counts. They then stand for so many messages, all on topic.
            counts[:, : len(watched), self.worth.argmax()] = earned[: len(watched)]
        amounts = self.amounts(counts)
        amounts[:, DELIVERED], amounts[:, EARNED] = counts[0] @ self._heard, earned
        amounts[len(watched) :, WATCHED_WRITTEN:] = 0
        return Evidence(rows, len(watched), amounts, earned)

    def amounts(self, counts: Floats) -> Singles:
        """From all messages and on-topic ones, by account and kind. A burst of twenty counts as about five."""
        burst = np.maximum(counts[0] @ self._same_side, 1)
        damped = counts * ((1 + _DAMPING * np.log1p((burst - 1) / _DAMPING)) / burst)
        amounts: Floats = damped[0] @ self._sums[0] + damped[0 if self._all_relevant else 1] @ self._sums[1]
        return amounts.astype(np.float32)


def _with_others(watched: Rows, heard: Rows, size: int) -> tuple[Rows, Rows]:
    """The watched rows and then the other heard ones, with the position among them of each heard row."""
    position = np.full(size, -1, np.int32)
    position[watched] = np.arange(len(watched))
    rows = np.concatenate([watched, heard[position[heard] < 0]])
    position[rows] = np.arange(len(rows))
    return rows, position[heard].astype(np.int64)


class Memory(Policy):
    """Fading tallies of each account's messages, at four time scales.

    Exposure is the time for which an account was watched. A window adds more to it the busier all watched accounts
    were, so silence at night says little.
    """

    tallies = PerAccount(shape=lambda policy: (len(AMOUNTS), len(SCALES)), dtype=np.float32)
    by_hour = PerAccount(shape=lambda policy: (HOURS_IN_DAY, 2), dtype=np.float32)  # exposure, written
    last = PerAccount(lambda policy: (policy.t, _NEVER, _NEVER, _NEVER), shape=lambda policy: (4,), dtype=np.int32)
    settled = PerAccount(shape=lambda policy: (len(_HITS), len(SCALES)), dtype=np.float32)  # what searches found
    silence = PerAccount(dtype=np.float32)  # exposure since it last wrote

    def __init__(self, params: Any, setup: Setup) -> None:
        super().__init__(params, setup)
        self._reader = EvidenceReader(setup)
        self._half_lives = np.maximum(1, _HALF_LIVES * (900 / setup.window_seconds) ** _CLOCK_BOUND)
        self._decay = np.tile(0.5 ** (1 / self._half_lives), (len(AMOUNTS), 1)).astype(np.float32)
        floors = [*np.tile(_FLOOR, len(AMOUNTS)), 0.2, 0.2, *[0] * len(MOMENTS), 1, 1, *[0] * len(RATES)]
        self._floor = np.array(floors, np.float32)
        worth = self._reader.worth
        length = np.log(setup.window_seconds / 900)
        self._conditions = [length, setup.hears == "all", worth[1:3].mean(), worth[3:].mean()]
        self.totals = np.zeros((len(AMOUNTS), len(SCALES)))  # the tallies of all accounts together
        self.written_by_hour = np.zeros(HOURS_IN_DAY)
        self.searched = np.zeros(len(SCALES))  # the share of the past in which every on-topic message was seen
        self.settled_at = -(2**62)  # the window at which the last search or pilot ended
        self.settled_fading = np.ones(len(SCALES))  # by which `settled` has faded since it was written
        self.traffic = np.zeros(2)  # messages lately written by watched accounts, and expected of them

    def hour_of(self, window: Any) -> Any:
        """The UTC hour at the middle of a window, or of each of an array of windows."""
        return (window + 0.5) * self.setup.window_seconds / 3600 % HOURS_IN_DAY

    def describe(self, rows: Rows, window: int) -> Singles:
        """The network's inputs for each of the accounts: the logarithms of its tallies, times and rates."""
        tallies, last = self.tallies.take(rows, axis=0), self.last.take(rows, axis=0)
        columns = [
            tallies.reshape(len(last), self._decay.size),
            self.by_hour[rows, int(self.hour_of(window))],
            np.maximum(self.t - last, 1),
            np.maximum(last[:, DISCOVERED, None], 0),
            self.silence[rows, None],
            self._rates(tallies),
        ]
        inputs: Singles = np.concatenate(columns, axis=1, dtype=np.float32)
        inputs += self._floor
        return np.log(inputs, out=inputs)

    def circumstances(self, window: int) -> Singles:
        """The network's inputs that are the same for every account."""
        lasting, hours = self.totals[:, LASTING].tolist(), self.written_by_hour + 2
        amounts = [
            self.t,
            self._usual_writing(),
            (lasting[WATCHED_ANSWERED] + 0.1) / (lasting[EXPOSURE] + 10),
            self._usual_share(),
            (lasting[WRITTEN_ON_TOPIC] + 1) / (self.size + 10),
            (lasting[WRITTEN] + 1) / (self.size + 10),
            (lasting[ANSWERED] + 1) / (lasting[WRITTEN] + 10) + 0.02,
            (self.traffic[0] + _PACE_PRIOR) / (self.traffic[1] + _PACE_PRIOR),
            hours[int(self.hour_of(window))] * HOURS_IN_DAY / hours.sum(),
            1 + self.size / self.setup.k,
        ]
        return np.concatenate([self._conditions, self.searched, np.log(amounts)], dtype=np.float32)

    def remember(self, seen: Evidence, window: int, scanned: bool) -> None:
        """Let everything fade by one window, and add what that window showed."""
        rows, watched, amounts = seen.rows, seen.rows[: seen.watched], seen.amounts
        tallies, last, decay = self.tallies, self.last, self._decay[0]
        amounts[: seen.watched, EXPOSURE] = self._pace(watched, amounts[: seen.watched])
        tallies *= self._decay
        if self.t % 32 == 0:
            tallies[tallies < 1e-12] = 0  # subnormal numbers are slow
        tallies[rows] = tallies.take(rows, axis=0) + amounts[:, :, None].repeat(len(SCALES), axis=2)
        total = amounts.sum(axis=0)
        self.totals = self.totals * decay + total[:, None]
        self.searched = self.searched * decay + scanned * (1 - decay)
        self.settled_fading = self.settled_fading * decay

        # An account's hours fade only when it is seen, which saves a pass over the largest table.
        near = _nearness(self.hour_of(window))
        hours = self.by_hour.take(rows, axis=0) * decay[LASTING]
        for column, amount in enumerate((EXPOSURE, WRITTEN)):
            hours[:, :, column] += amounts[:, amount, None] * near
        self.by_hour[rows] = hours
        self.written_by_hour = self.written_by_hour * decay[LASTING] + total[WRITTEN] * near
        wrote = amounts[:, WRITTEN] > 0
        self.silence[rows] = (self.silence[rows] + amounts[:, EXPOSURE]) * ~wrote
        last[watched, WATCHED] = self.t
        last[rows[wrote], HEARD] = self.t
        last[rows[amounts[:, WRITTEN_ON_TOPIC] + amounts[:, ANSWERED_ON_TOPIC] > 0], HEARD_ON_TOPIC] = self.t

    def recall(self, pilot: Pilot, present: int) -> None:
        """Tally past messages as if their windows had been scanned. `present` is the window that comes next.

        What was heard from followed accounts is in a search too, so a search only tops up the tallies to what it shows.
        """
        length, seconds = self.setup.window_seconds, pilot.seconds
        rows, ages, counts = _per_account_and_age(pilot, np.maximum(present - 1 - pilot.times // length, 0))
        amounts = self._reader.amounts(counts)
        amounts[:, WATCHED_WRITTEN:] = 0
        fading = 0.5 ** (ages[:, None] / self._half_lives)
        fading[:, LASTING] = np.maximum(fading[:, LASTING], 0.1)  # the start of a long pilot still counts
        faded = (amounts[:, :, None] * fading[:, None]).astype(np.float32)
        unheard = self._unheard(rows, faded, present - ages > self.settled_at)
        faded *= unheard[:, _SIDE]
        np.add.at(self.tallies, rows, faded)
        self.totals = self.totals + faded.sum(axis=0)
        hours = self.hour_of(present - 1 - ages).astype(int)
        written = np.bincount(rows * HOURS_IN_DAY + hours, faded[:, WRITTEN, LASTING], self.size * HOURS_IN_DAY)
        spread = written.reshape(-1, HOURS_IN_DAY) @ _nearness(np.arange(HOURS_IN_DAY)[:, None] + 0.5)
        self.by_hour[:, :, 1] += spread
        self.written_by_hour = self.written_by_hour + spread.sum(axis=0)

        first, end = seconds.start // length, min(present, -(-seconds.stop // length))
        since_first, since_new, since_end = (
            0.5 ** (max(0, present - window) / self._half_lives)
            for window in (first, min(end, max(first, self.settled_at)), end)
        )
        self.searched = np.clip(self.searched + since_end - since_new, since_end - since_first, 1)
        self.settled_at = max(self.settled_at, end)

        when = (self.t - 1 - ages).astype(np.int32)
        on_topic = counts[1].any(axis=1)
        wrote = amounts[:, WRITTEN] > 0
        np.minimum.at(self.last[:, DISCOVERED], rows, np.maximum(when, _NEVER))
        np.maximum.at(self.last[:, HEARD], rows[wrote], when[wrote])
        np.maximum.at(self.last[:, HEARD_ON_TOPIC], rows[on_topic], when[on_topic])

    def _unheard(self, rows: Rows, faded: Singles, is_new: Bools) -> Singles:
        """The share of each entry of a search that its account's tallies lack, for written and received, by scale."""
        found, new = np.zeros((2, self.size, len(_HITS), len(SCALES)), np.float32)
        np.add.at(found, rows, faded[:, _HITS])
        np.add.at(new, rows[is_new], faded[is_new][:, _HITS])
        self.settled = np.maximum(found, self.settled * self.settled_fading + new)
        self.settled_fading = np.ones(len(SCALES))
        missing = np.maximum(self.settled - self.tallies[:, _HITS], 0)
        shares: Singles = np.divide(missing, found, out=np.ones_like(found), where=found > missing)
        return shares[rows]

    def skip(self, windows: int) -> None:
        """Let time pass unseen, as between a pilot and the study. What lasts is kept, however long the pause."""
        fading = 0.5 ** (windows / self._half_lives)
        fading[LASTING] = max(fading[LASTING], 0.5)
        self.tallies *= fading.astype(np.float32)
        self.totals, self.searched = self.totals * fading, self.searched * fading
        self.settled_fading = self.settled_fading * fading
        self.last = np.maximum(self.last - min(windows, -_NEVER), _NEVER)

    def discount(self) -> None:
        """Move each account's share on topic towards the population's. What it showed of its activity stays."""
        for relevant, among in _SHARES.items():
            usual = self.totals[relevant] / np.maximum(self.totals[among].sum(axis=0), 1e-9)
            # A scan or a pilot shows only hits, so their share overstates what the others would be.
            usual = np.minimum(usual, self.totals[WATCHED_ON_TOPIC] / (self.totals[DELIVERED] + 1))
            expected = self.tallies[:, among].sum(axis=1) * usual.astype(np.float32)
            self.tallies[:, relevant] += (1 - _TRUST_IN_OLD_TOPIC) * (expected - self.tallies[:, relevant])
        self.totals = self.tallies.sum(axis=0, dtype=float)
        self.searched = self.searched * _TRUST_IN_OLD_TOPIC
        self.settled = 0

    def _usual_writing(self) -> float:
        """The messages that a watched account writes in a window."""
        lasting: list[float] = self.totals[:, LASTING].tolist()
        return (lasting[WATCHED_WRITTEN] + 1) / (lasting[EXPOSURE] + 10)

    def _usual_share(self) -> float:
        """The share of the watched accounts' messages that is on topic."""
        lasting: list[float] = self.totals[:, LASTING].tolist()
        return (lasting[WATCHED_ON_TOPIC] + 1) / (lasting[WATCHED_WRITTEN] + lasting[WATCHED_ANSWERED] + 10)

    def _rates(self, tallies: Singles) -> Singles:
        """The `RATES`, as gamma-Poisson estimates. The numbers added are the events that each prior is worth."""
        lasting = tallies[:, :, LASTING].T
        hits = tallies[:, WRITTEN_ON_TOPIC] + tallies[:, ANSWERED_ON_TOPIC]
        messages = tallies[:, WRITTEN] + tallies[:, ANSWERED]
        share = (hits[:, LASTING] + 0.4) / (messages[:, LASTING] + 0.4 / self._usual_share())
        lately = (hits[:, DAYS] + 2) / (messages[:, DAYS] + 2 / share)
        volume = (lasting[DELIVERED] + 0.5) / (lasting[EXPOSURE] + 0.5 / self._usual_writing())
        earned = (lasting[EARNED] + 0.4) / (lasting[EXPOSURE] + 0.4 / (volume * share))
        rates: Singles = np.array([share, lately, earned, volume]).T
        return rates

    def _pace(self, watched: Rows, amounts: Singles) -> float:
        """How busy this window was, where 1 is usual. This covers nights, weekends and breaking news alike."""
        lasting = self.tallies[watched, :, LASTING]
        expected = (lasting[:, WATCHED_WRITTEN] + 0.5) / (lasting[:, EXPOSURE] + 0.5 / self._usual_writing())
        self.traffic = self.traffic / 2 + (amounts[:, WRITTEN].sum(), expected.sum())
        return float((self.traffic[0] + _PACE_PRIOR) / (self.traffic[1] + _PACE_PRIOR))


# Each tally of on-topic messages, and those of the messages that it is a part of.
_SHARES = {
    WRITTEN_ON_TOPIC: [WRITTEN],
    ANSWERED_ON_TOPIC: [ANSWERED],
    WATCHED_ON_TOPIC: [WATCHED_WRITTEN, WATCHED_ANSWERED],
    EARNED: [DELIVERED],
}
_MIDDLES = np.arange(HOURS_IN_DAY, dtype=np.float32) + 0.5


def _nearness(hour: Any) -> Singles:
    """How much a moment speaks for each hour of the day."""
    apart = np.minimum(12 - np.abs(np.abs(_MIDDLES - hour) - 12), 6 * _HOUR_SPREAD)
    nearness: Singles = np.exp(apart * apart * (-0.5 / _HOUR_SPREAD**2))
    return nearness


def _per_account_and_age(pilot: Pilot, ages: Ints) -> tuple[Rows, Ints, Floats]:
    """Each pair of an account and a window's age that has messages, and their counts: all and on topic, by kind."""
    rows = np.concatenate([pilot.authors, pilot.targets])
    known, span = rows >= 0, int(ages[0]) + 1
    pairs, owners = np.unique((rows * span + np.tile(ages, 2))[known], return_inverse=True)
    cells = owners * _KINDS + np.concatenate([pilot.kinds, pilot.kinds + 2])[known]
    weights = (None, np.tile(pilot.on_topic, 2)[known])
    counts = np.array([np.bincount(cells, each, len(pairs) * _KINDS) for each in weights], float)
    return pairs // span, pairs % span, counts.reshape(2, len(pairs), _KINDS)


def from_first_format(state: Mapping[str, NDArray[Any]]) -> dict[str, NDArray[Any]]:
    """Memory from the state that Earshot 0.1 stored. Its regressions are dropped, as the network replaces them."""
    exposure, written, paying, answered, judged, relevant, overheard_writing, overheard_answers = np.moveaxis(
        state["tallies"], 1, 0
    )
    share = relevant / np.maximum(judged, np.float32(1e-9))
    amounts = {
        WRITTEN: written + overheard_writing,
        POSTED: paying,
        WRITTEN_ON_TOPIC: share * (written + overheard_writing),
        ANSWERED: answered + overheard_answers,
        ANSWERED_ON_TOPIC: share * (answered + overheard_answers),
        WATCHED_WRITTEN: written,
        WATCHED_ANSWERED: answered,
        WATCHED_ON_TOPIC: share * (written + answered),
        EXPOSURE: exposure,
        DELIVERED: written + answered,
        EARNED: share * (paying + answered),
    }
    tallies = np.stack([amounts[amount] for amount in AMOUNTS], axis=1)
    kept = ("size", "t", "context_rows", "contexts", "by_hour", "last", "silence", "traffic")
    return {name: state[name] for name in kept} | {
        "tallies": tallies,
        "totals": tallies.sum(axis=0, dtype=float),
        "written_by_hour": state["by_hour"][:, :, 1].sum(axis=0, dtype=float),
    }
