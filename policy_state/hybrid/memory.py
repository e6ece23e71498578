"""What hybrid remembers of each account and of the study, and how a window or a pilot changes it."""

from collections.abc import Mapping
from typing import Any

import numpy as np
from numpy.typing import NDArray

from policy_state.arrays import Bools, Floats, Ints, Rows, Singles
from policy_state.feedback import MESSAGE_KINDS, Pilot
from policy_state.hybrid import evidence as e
from policy_state.hybrid.evidence import Evidence, Reader
from policy_state.policy import PerAccount, Policy
from policy_state.rules import Setup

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
_HITS = [e.WRITTEN_ON_TOPIC, e.ANSWERED_ON_TOPIC]
_SIDE = [int(amount in (e.ANSWERED, e.ANSWERED_ON_TOPIC)) for amount in e.AMOUNTS]

HOURS_IN_DAY = 24
_HOUR_SPREAD = 1.0  # a message at nine also speaks for eight and ten
_PACE_PRIOR = 6.0  # messages
_TRUST_IN_OLD_TOPIC = 0.25

# Added before logarithms are taken, so that the first message is a step of about this size and no infinite one.
_FLOOR = np.array([0.3, 0.1, 0.05, 0.05], np.float32)


class Memory(Policy):
    """Fading tallies of each account's messages, at four time scales.

    Exposure is counted in the population's pace rather than in windows, so silence at night says little.
    """

    tallies = PerAccount(shape=lambda policy: (len(e.AMOUNTS), len(SCALES)), dtype=np.float32)
    by_hour = PerAccount(shape=lambda policy: (HOURS_IN_DAY, 2), dtype=np.float32)  # exposure, written
    last = PerAccount(lambda policy: (policy.t, _NEVER, _NEVER, _NEVER), shape=lambda policy: (4,), dtype=np.int32)
    settled = PerAccount(shape=lambda policy: (len(_HITS), len(SCALES)), dtype=np.float32)  # what searches found
    silence = PerAccount(dtype=np.float32)  # exposure since it last wrote

    def __init__(self, params: Any, setup: Setup) -> None:
        super().__init__(params, setup)
        self._reader = Reader(setup)
        self._half_lives = np.maximum(1, _HALF_LIVES * (900 / setup.window_seconds) ** _CLOCK_BOUND)
        self._decay = np.tile(0.5 ** (1 / self._half_lives), (len(e.AMOUNTS), 1)).astype(np.float32)
        floors = [*np.tile(_FLOOR, len(e.AMOUNTS)), 0.2, 0.2, *[0] * len(MOMENTS), 1, 1, *[0] * len(RATES)]
        self._floor = np.array(floors, np.float32)
        worth = self._reader.worth
        length = np.log(setup.window_seconds / 900)
        self._conditions = [length, setup.hears == "all", worth[1:3].mean(), worth[3:].mean()]
        self.totals = np.zeros((len(e.AMOUNTS), len(SCALES)))  # the tallies of all accounts together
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
            (lasting[e.WATCHED_ANSWERED] + 0.1) / (lasting[e.EXPOSURE] + 10),
            self._usual_share(),
            (lasting[e.WRITTEN_ON_TOPIC] + 1) / (self.size + 10),
            (lasting[e.WRITTEN] + 1) / (self.size + 10),
            (lasting[e.ANSWERED] + 1) / (lasting[e.WRITTEN] + 10) + 0.02,
            (self.traffic[0] + _PACE_PRIOR) / (self.traffic[1] + _PACE_PRIOR),
            hours[int(self.hour_of(window))] * HOURS_IN_DAY / hours.sum(),
            1 + self.size / self.setup.k,
        ]
        return np.concatenate([self._conditions, self.searched, np.log(amounts)], dtype=np.float32)

    def remember(self, seen: Evidence, window: int, scanned: bool) -> None:
        """Let everything fade by one window, and add what that window showed."""
        rows, watched, amounts = seen.rows, seen.rows[: seen.watched], seen.amounts
        tallies, last, decay = self.tallies, self.last, self._decay[0]
        amounts[: seen.watched, e.EXPOSURE] = self._pace(watched, amounts[: seen.watched])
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
        for column, amount in enumerate((e.EXPOSURE, e.WRITTEN)):
            hours[:, :, column] += amounts[:, amount, None] * near
        self.by_hour[rows] = hours
        self.written_by_hour = self.written_by_hour * decay[LASTING] + total[e.WRITTEN] * near
        wrote = amounts[:, e.WRITTEN] > 0
        self.silence[rows] = (self.silence[rows] + amounts[:, e.EXPOSURE]) * ~wrote
        last[watched, WATCHED] = self.t
        last[rows[wrote], HEARD] = self.t
        last[rows[amounts[:, e.WRITTEN_ON_TOPIC] + amounts[:, e.ANSWERED_ON_TOPIC] > 0], HEARD_ON_TOPIC] = self.t

    def recall(self, pilot: Pilot, present: int) -> None:
        """Tally past messages as if their windows had been scanned. `present` is the window that comes next.

        What was heard from followed accounts is in a search too, so a search only tops up the tallies to what it shows.
        """
        length, seconds = self.setup.window_seconds, pilot.seconds
        rows, ages, counts = _per_account_and_age(pilot, np.maximum(present - 1 - pilot.times // length, 0))
        amounts = self._reader.amounts(counts)
        amounts[:, e.WATCHED_WRITTEN :] = 0
        fading = 0.5 ** (ages[:, None] / self._half_lives)
        fading[:, LASTING] = np.maximum(fading[:, LASTING], 0.1)  # the start of a long pilot still counts
        faded = (amounts[:, :, None] * fading[:, None]).astype(np.float32)
        unheard = self._unheard(rows, faded, present - ages > self.settled_at)
        faded *= unheard[:, _SIDE]
        np.add.at(self.tallies, rows, faded)
        self.totals = self.totals + faded.sum(axis=0)
        hours = self.hour_of(present - 1 - ages).astype(int)
        written = np.bincount(rows * HOURS_IN_DAY + hours, faded[:, e.WRITTEN, LASTING], self.size * HOURS_IN_DAY)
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
        wrote = amounts[:, e.WRITTEN] > 0
        np.minimum.at(self.last[:, DISCOVERED], rows, np.maximum(when, _NEVER))
        np.maximum.at(self.last[:, HEARD], rows[wrote], when[wrote])
        np.maximum.at(self.last[:, HEARD_ON_TOPIC], rows[on_topic], when[on_topic])

    def _unheard(self, rows: Rows, faded: Singles, is_new: Bools) -> Singles:
        """For each entry of a search, by side and scale, the share that its account's tallies do not hold yet."""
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
            usual = np.minimum(usual, self.totals[e.WATCHED_ON_TOPIC] / (self.totals[e.DELIVERED] + 1))
            expected = self.tallies[:, among].sum(axis=1) * usual.astype(np.float32)
            self.tallies[:, relevant] += (1 - _TRUST_IN_OLD_TOPIC) * (expected - self.tallies[:, relevant])
        self.totals = self.tallies.sum(axis=0, dtype=float)
        self.searched = self.searched * _TRUST_IN_OLD_TOPIC
        self.settled = 0

    def _usual_writing(self) -> float:
        """The messages that a watched account writes in a window."""
        lasting: list[float] = self.totals[:, LASTING].tolist()
        return (lasting[e.WATCHED_WRITTEN] + 1) / (lasting[e.EXPOSURE] + 10)

    def _usual_share(self) -> float:
        """The share of the watched accounts' messages that is on topic."""
        lasting: list[float] = self.totals[:, LASTING].tolist()
        return (lasting[e.WATCHED_ON_TOPIC] + 1) / (lasting[e.WATCHED_WRITTEN] + lasting[e.WATCHED_ANSWERED] + 10)

    def _rates(self, tallies: Singles) -> Singles:
        """The `RATES`, as gamma-Poisson estimates. The numbers added are the events that each prior is worth."""
        lasting = tallies[:, :, LASTING].T
        hits = tallies[:, e.WRITTEN_ON_TOPIC] + tallies[:, e.ANSWERED_ON_TOPIC]
        messages = tallies[:, e.WRITTEN] + tallies[:, e.ANSWERED]
        share = (hits[:, LASTING] + 0.4) / (messages[:, LASTING] + 0.4 / self._usual_share())
        lately = (hits[:, DAYS] + 2) / (messages[:, DAYS] + 2 / share)
        volume = (lasting[e.DELIVERED] + 0.5) / (lasting[e.EXPOSURE] + 0.5 / self._usual_writing())
        earned = (lasting[e.EARNED] + 0.4) / (lasting[e.EXPOSURE] + 0.4 / (volume * share))
        rates: Singles = np.array([share, lately, earned, volume]).T
        return rates

    def _pace(self, watched: Rows, amounts: Singles) -> float:
        """How busy this window was, where 1 is usual. This covers nights, weekends and breaking news alike."""
        lasting = self.tallies[watched, :, LASTING]
        expected = (lasting[:, e.WATCHED_WRITTEN] + 0.5) / (lasting[:, e.EXPOSURE] + 0.5 / self._usual_writing())
        self.traffic = self.traffic / 2 + (amounts[:, e.WRITTEN].sum(), expected.sum())
        return float((self.traffic[0] + _PACE_PRIOR) / (self.traffic[1] + _PACE_PRIOR))


# Each tally of on-topic messages, and those of the messages that it is a part of.
_SHARES = {
    e.WRITTEN_ON_TOPIC: [e.WRITTEN],
    e.ANSWERED_ON_TOPIC: [e.ANSWERED],
    e.WATCHED_ON_TOPIC: [e.WATCHED_WRITTEN, e.WATCHED_ANSWERED],
    e.EARNED: [e.DELIVERED],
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
    cells = owners * len(MESSAGE_KINDS) + np.concatenate([pilot.kinds, pilot.kinds + 2])[known]
    weights = (None, np.tile(pilot.on_topic, 2)[known])
    counts = np.array([np.bincount(cells, each, len(pairs) * len(MESSAGE_KINDS)) for each in weights], float)
    return pairs // span, pairs % span, counts.reshape(2, len(pairs), len(MESSAGE_KINDS))


def from_first_format(state: Mapping[str, NDArray[Any]]) -> dict[str, NDArray[Any]]:
    """Memory from the state that Earshot 0.1 stored. Its regressions are dropped, as the network replaces them."""
    exposure, written, paying, answered, judged, relevant, overheard_writing, overheard_answers = np.moveaxis(
        state["tallies"], 1, 0
    )
    share = relevant / np.maximum(judged, np.float32(1e-9))
    amounts = {
        e.WRITTEN: written + overheard_writing,
        e.POSTED: paying,
        e.WRITTEN_ON_TOPIC: share * (written + overheard_writing),
        e.ANSWERED: answered + overheard_answers,
        e.ANSWERED_ON_TOPIC: share * (answered + overheard_answers),
        e.WATCHED_WRITTEN: written,
        e.WATCHED_ANSWERED: answered,
        e.WATCHED_ON_TOPIC: share * (written + answered),
        e.EXPOSURE: exposure,
        e.DELIVERED: written + answered,
        e.EARNED: share * (paying + answered),
    }
    tallies = np.stack([amounts[amount] for amount in e.AMOUNTS], axis=1)
    kept = ("size", "t", "context_rows", "contexts", "by_hour", "last", "silence", "traffic")
    return {name: state[name] for name in kept} | {
        "tallies": tallies,
        "totals": tallies.sum(axis=0, dtype=float),
        "written_by_hour": state["by_hour"][:, :, 1].sum(axis=0, dtype=float),
    }
