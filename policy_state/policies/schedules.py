"""Which sources to ask next, where a slot is one request. docs/polling.md gives the index and its measurements."""

from typing import Any

import numpy as np

from policy_state.arrays import Floats, Rows
from policy_state.feedback import Answers, Feedback, Pilot
from policy_state.policy import PerAccount, Policy
from policy_state.rules import Setup

_DAY = 86_400  # times here are in days since 1970
_HOURS = 24
_MEMORIES = np.array([21, 2, 1 / 8])  # counts fade at three speeds, and each is the next one's prior
_PRIOR_ITEMS = (0.5, 2.0, 1.5)  # how many items each prior is worth, for the rate of posting
_PRIOR_HITS = (0.5, 1.5, 1.5)  # and how many on-topic ones, for the share on topic
_PRIOR_RHYTHM = 20.0
_URGENCY, _LOSS, _DELAY = 6, 0.1, 0.08
_FIRST = 1e9  # lifts a score above any index


class RoundRobin(Policy):
    """With --page, asks the sources in turn, as most feed readers do."""

    name = "round-robin"

    asked = PerAccount()  # when, whether or not it answered; 0 for never
    failures = PerAccount()  # in a row

    def update(self, feedback: Feedback, rng: np.random.Generator) -> None:
        answers = feedback.answers or _as_answers(feedback, self.setup.window_seconds)
        self.asked[answers.sources] = self._end_of(feedback.window)
        self.failures[answers.sources] = np.where(answers.failed, self.failures[answers.sources] + 1, 0)
        self._note(answers)

    def score(self, window: int, rng: np.random.Generator) -> Floats:
        return self._windows_waited(window)

    def _note(self, answers: Answers) -> None:
        """Learn from what the requests brought."""

    def _end_of(self, window: int) -> float:
        return (window + 1) * self.setup.window_seconds / _DAY

    def _windows_waited(self, window: int) -> Floats:
        """By the end of this window. Those never asked have waited longest."""
        waited = np.rint((self._end_of(window) - self.asked) * _DAY / self.setup.window_seconds)
        return np.where(self.asked > 0, waited, _FIRST)


class ByRate(RoundRobin):
    """With --page, asks each source about as often as it posts, but at least daily, all scaled to the budget."""

    name = "by-rate"

    answered = PerAccount()  # the moment up to which its items are known, and to which its counts are faded
    items = PerAccount(shape=lambda policy: _MEMORIES.shape)
    hits = PerAccount(shape=lambda policy: _MEMORIES.shape)
    covered = PerAccount(shape=lambda policy: _MEMORIES.shape)

    def prime(self, pilot: Pilot) -> None:
        """A pilot is like one request to each of its authors."""
        if self.t == 1 and (known := pilot.authors >= 0).any():
            sources, of = np.unique(pilot.authors[known], return_inverse=True)
            since, until = (np.full(len(sources), float(edge)) for edge in (pilot.seconds.start, pilot.seconds.stop))
            self._note(Answers(sources, since, until, of, pilot.times[known].astype(float), pilot.on_topic[known]))

    def score(self, window: int, rng: np.random.Generator) -> Floats:
        most = 6 * _DAY / self.setup.window_seconds
        scores: Floats = self._windows_waited(window) * np.clip(self.items[:, 0] / (self.covered[:, 0] + 1e-5), 1, most)
        return np.where(self.asked > 0, scores, _FIRST)

    def _note(self, answers: Answers) -> None:
        """A failed request covered no time and brought nothing, so it leaves every rate as it was."""
        rows, since, until = answers.sources, answers.since / _DAY, answers.until / _DAY
        until = np.where(answers.failed, self.answered[rows], until)
        since = np.where(answers.failed, until, since)
        # An item's own date may be false, but it appeared in the time that its request covered.
        times = np.clip(answers.item_times / _DAY, since[answers.item_of], until[answers.item_of])
        weights = np.exp((times - until[answers.item_of])[:, None] / _MEMORIES)
        fading = np.exp(np.minimum(0, self.answered[rows] - until)[:, None] / _MEMORIES)
        for counts, added in ((self.items, weights), (self.hits, weights * answers.item_on_topic[:, None])):
            counts[rows] *= fading
            np.add.at(counts, rows[answers.item_of], added)
        self.covered[rows] = fading * self.covered[rows] + self._cover(rows, since, until, answers.item_of, times)
        self.answered[rows] = until

    def _cover(self, rows: Rows, since: Floats, until: Floats, item_of: Rows, times: Floats) -> Floats:
        """The days that each request covered, faded at each speed."""
        covered: Floats = -_MEMORIES * np.expm1((since - until)[:, None] / _MEMORIES)
        return covered


class Schedule(ByRate):
    """With --page, asks the sources whose on-topic items are about to be late or to scroll off. `hybrid` runs this."""

    name = "schedule"

    hours = PerAccount(shape=lambda policy: (_HOURS,), dtype=np.float32)  # its items by the hour of the day
    rhythm = PerAccount(  # the share of a day's items that it has posted as each hour begins
        lambda policy: np.linspace(0, 1, _HOURS + 1), shape=lambda policy: (_HOURS + 1,), dtype=np.float32
    )

    def __init__(self, params: Any, setup: Setup) -> None:
        super().__init__(params, setup)
        self.everyones_hours = np.ones(_HOURS)

    def score(self, window: int, rng: np.random.Generator) -> Floats:
        setup, waited = self.setup, self._windows_waited(window)
        slots = max(1, setup.k - len(self._reserved) - round(setup.random_share * setup.k))
        if self.size <= slots * (setup.deadline_seconds // setup.window_seconds):
            return waited  # taking turns is then never late, which no forecast can promise
        # A source that fails is left twice as long each time, up to a day.
        rest = np.minimum(2 ** np.minimum(self.failures, 30), _DAY / setup.window_seconds)
        scores = np.where((self.failures > 0) & (waited < rest), 0.0, self._index(self._end_of(window)))
        scores[self._overdue(waited, slots, rng)] += _FIRST
        return scores

    def discount(self) -> None:
        self.hits *= 0.25

    def _overdue(self, waited: Floats, slots: int, rng: np.random.Generator) -> Rows:
        """Those that must be asked now, if each is to be asked once and then at least weekly."""
        longest = np.lexsort((rng.random(self.size), -waited))
        for days in (6, 7):  # a day is kept in hand for outages, where the budget allows it
            if self.size <= slots * (limit := days * _DAY // self.setup.window_seconds):
                windows_left = np.maximum(0, limit - waited[longest])
                return longest[: int(np.clip(np.arange(1, self.size + 1) - slots * windows_left, 0, slots).max())]
        return longest[: (slots + 1) // 2]

    def _index(self, now: float) -> Floats:
        """What asking now would save: items about to miss the deadline or to scroll off, and days of delay."""
        setup, everyone = self.setup, np.arange(self.size)
        last = np.where(self.answered > 0, np.minimum(self.answered, now), now - 1)
        age, page = now - last, setup.page or 1e6
        rate, share = self._rates(age)
        start, posted = self._posted(everyone, last), self._posted(everyone, np.full(self.size, now))
        due = rate * share * (posted - start)
        pages = rate * (self._posted(everyone, np.full(self.size, now + setup.window_seconds / _DAY)) - start) / page
        full = pages**3 / (1 + pages**3)
        index: Floats = _LOSS * share * page * full + _DELAY * due * age
        if deadline := setup.deadline_seconds / _DAY:
            recent = rate * (posted - self._posted(everyone, np.maximum(last, now - deadline)))
            index += share * np.minimum(recent, page) * np.maximum(np.minimum(age / deadline, 1) ** _URGENCY, full)
        return index

    def _rates(self, age: Floats) -> tuple[Floats, Floats]:
        """Each source's items in a day, and their share on topic. Both start from the whole list's."""
        all_items, all_hits, all_days = (counts[:, 0].sum() for counts in (self.items, self.hits, self.covered))
        rate, share = (all_items + 1) / (all_days + 1), (all_hits + 0.1) / (all_items + 1)
        for speed, memory in enumerate(_MEMORIES):
            fading, worth, hits_worth = np.exp(-age / memory), _PRIOR_ITEMS[speed], _PRIOR_HITS[speed]
            items = fading * self.items[:, speed]
            rate = (items + worth) / (fading * self.covered[:, speed] + worth / rate)
            share = (fading * self.hits[:, speed] + hits_worth) / (items + hits_worth / share)
        return rate, share

    def _posted(self, rows: Rows, times: Floats) -> Floats:
        """The days' worth of items that these sources have posted by these times, going by their rhythms."""
        days, part = np.divmod(times * _HOURS, _HOURS)
        hour = part.astype(int)
        before, after = self.rhythm[rows, hour], self.rhythm[rows, hour + 1]
        posted: Floats = days + before + (after - before) * (part - hour)
        return posted

    def _cover(self, rows: Rows, since: Floats, until: Floats, item_of: Rows, times: Floats) -> Floats:
        """An hour counts for as much as the source usually posts in it. The rhythm then takes in the new items."""
        busyness = (self._posted(rows, until) - self._posted(rows, since)) / np.maximum(until - since, 1e-9)
        hours = (times * _HOURS % _HOURS).astype(int)
        self.hours[rows] *= np.exp((since - until) / _MEMORIES[0])[:, None]
        for shift, weight in ((-1, 0.2), (0, 0.6), (1, 0.2)):
            np.add.at(self.hours, (rows[item_of], (hours + shift) % _HOURS), weight)
        self.everyones_hours += np.bincount(hours, minlength=_HOURS)
        shares = self.hours[rows] + _PRIOR_RHYTHM * self.everyones_hours / self.everyones_hours.sum()
        self.rhythm[rows, 1:] = shares.cumsum(axis=1) / shares.sum(axis=1, keepdims=True)
        return busyness[:, None] * super()._cover(rows, since, until, item_of, times)


def _as_answers(feedback: Feedback, window_seconds: int) -> Answers:
    """Following an account for a window is like a request that covers the window. Rewards stand in for counts."""
    rows, start = feedback.followed, np.full(len(feedback.followed), float(feedback.window * window_seconds))
    earning = np.flatnonzero(feedback.rewards > 0)
    return Answers(rows, start, start + window_seconds, earning, start[earning], np.ones(len(earning), bool))
