"""What a researcher would do without a bandit. Each rival sees only what its method really shows."""

from abc import ABC, abstractmethod
from collections import Counter, deque
from collections.abc import Sequence

import numpy as np

from pipeline.config.settings import Settings
from policy_state.accounts import Accounts
from policy_state.arrays import Bools, Floats, Ints, top_k
from policy_state.listener import DAY
from transforms.messages import Messages
from transforms.posts import MICROSECONDS

FROZEN, WEEKLY, SNOWBALL, LEADERS = "frozen list", "weekly search", "snowball", "recent leaders"
METHODS = {
    FROZEN: "Follows the k accounts with the most on-topic posts in the pilot, and never changes them.",
    WEEKLY: "Searches the past week by topic, once a week, and follows its top k authors. It starts from the pilot, or "
    "else with a search after the first day. The posts that the searches return are not counted, nor is their cost.",
    SNOWBALL: "Starts from the seeds. In each window it swaps the fifth that has been off topic longest for accounts "
    "met in reposts and replies.",
    LEADERS: "Sees every on-topic post, and follows the k accounts that wrote most of them lately.",
}

_WEEK = 7 * DAY


class Rival(ABC):
    """A rule for choosing accounts. `pilot` holds only the pilot's on-topic messages."""

    def __init__(self, settings: Settings, seeds: Sequence[str], pilot: Messages | None) -> None:
        self.k, self.length, self.rng = (
            settings.rules.k,
            settings.rules.window_seconds,
            np.random.default_rng(settings.rules.seed),
        )
        self.pilot_authors = _authors(pilot, np.arange(len(pilot))) if pilot else []

    @abstractmethod
    def choose(self, window: int) -> list[str]:
        """The accounts to follow in a window."""

    def see(self, window: int, messages: Messages, on_topic: Bools, delivered: Ints) -> None:  # noqa: B027 (optional)
        """Take in a window. `on_topic` covers all the messages, though a rival may use only those that it could see."""

    def leaders(self, counts: Counter[str]) -> list[str]:
        """The k most counted. Lots settle a tie."""
        names = sorted(counts)
        return [names[row] for row in top_k(np.array([counts[name] for name in names], float), self.k, self.rng)]


class FrozenList(Rival):
    def __init__(self, settings: Settings, seeds: Sequence[str], pilot: Messages | None) -> None:
        super().__init__(settings, seeds, pilot)
        self.panel = self.leaders(Counter(self.pilot_authors))

    def choose(self, window: int) -> list[str]:
        return self.panel


class WeeklySearch(FrozenList):
    def __init__(self, settings: Settings, seeds: Sequence[str], pilot: Messages | None) -> None:
        super().__init__(settings, seeds, pilot)
        self.panel = self.panel or list(seeds[: self.k])
        self._past: deque[list[str]] = deque(maxlen=max(1, _WEEK // self.length))
        self._until_search = _WEEK if pilot else DAY

    def see(self, window: int, messages: Messages, on_topic: Bools, delivered: Ints) -> None:
        positions = messages.in_window(window)
        self._past.append(_authors(messages, positions[on_topic[positions]]))
        self._until_search -= self.length
        if self._until_search <= 0:
            self.panel = self.leaders(Counter(author for authors in self._past for author in authors)) or self.panel
            self._until_search = _WEEK


class _Tabled(Rival):
    """A rival that keeps two numbers for each account that it has met."""

    def __init__(self, settings: Settings, seeds: Sequence[str], pilot: Messages | None) -> None:
        super().__init__(settings, seeds, pilot)
        self.accounts, self.table = Accounts(), np.zeros((2, 0))

    def rows(self, names: Sequence[str]) -> Ints:
        if new := self.accounts.unknown(names):
            self.accounts.add(new)
            self.table = np.pad(self.table, ((0, 0), (0, len(new))))
        return self.accounts.rows(names)


class Snowball(_Tabled):
    def __init__(self, settings: Settings, seeds: Sequence[str], pilot: Messages | None) -> None:
        super().__init__(settings, seeds, pilot)
        self._followed, self._step = self.rows(sorted(set(seeds)))[: self.k], 0

    def choose(self, window: int) -> list[str]:
        return self.accounts.names(self._followed)

    def see(self, window: int, messages: Messages, on_topic: Bools, delivered: Ints) -> None:
        self._step += 1
        self.rows(_involved(messages, delivered))
        last_on_topic, last_tried = self.table
        last_on_topic[self.rows(_involved(messages, delivered[on_topic[delivered]]))] = self._step
        last_tried[self._followed] = self._step
        staying = self._followed[np.argsort(-last_on_topic[self._followed], kind="stable")]
        staying = staying[: self.k - max(1, self.k // 5)]
        # First come those just met on topic, and then those who have waited longest.
        merit = (last_on_topic == self._step) * (self._step + 1.0) - last_tried
        merit[staying] = -np.inf
        self._followed = np.union1d(staying, top_k(merit, self.k - len(staying), self.rng))


class RecentLeaders(_Tabled):
    """Ranks by two fading rates: one over the last few windows, for bursts, and one over the last few days."""

    def __init__(self, settings: Settings, seeds: Sequence[str], pilot: Messages | None) -> None:
        super().__init__(settings, seeds, pilot)
        self._kept: Floats = 0.5 ** (1 / np.array([[3], [3 * DAY / self.length]]))
        if pilot:
            windows = 1 + np.ptp(pilot.times) // (self.length * MICROSECONDS)
            rows = self.rows(self.pilot_authors)
            self.table[1] = np.bincount(rows) / windows

    def choose(self, window: int) -> list[str]:
        return self.accounts.names(top_k(0.3 * self.table[0] + self.table[1], self.k, self.rng))

    def see(self, window: int, messages: Messages, on_topic: Bools, delivered: Ints) -> None:
        positions = messages.in_window(window)
        rows = self.rows(_authors(messages, positions[on_topic[positions]]))
        self.table = self._kept * self.table + (1 - self._kept) * np.bincount(rows, minlength=len(self.accounts))


def rivals_for(settings: Settings, windows: int) -> dict[str, type[Rival]]:
    """The rivals that a researcher under these conditions could use."""
    possible: list[tuple[str, type[Rival], object]] = [
        (FROZEN, FrozenList, settings.pilot),
        (WEEKLY, WeeklySearch, windows * settings.rules.window_seconds > (_WEEK if settings.pilot else 2 * DAY)),
        (SNOWBALL, Snowball, settings.seeds and settings.rules.discover == "interactions"),
        (LEADERS, RecentLeaders, settings.rules.discover == "topic"),
    ]
    return {label: rival for label, rival, applies in possible if applies}


def _authors(messages: Messages, positions: Ints) -> list[str]:
    """One for each message."""
    names: list[str] = messages.accounts[messages.author[positions]].tolist()
    return names


def _involved(messages: Messages, positions: Ints) -> list[str]:
    codes = np.union1d(messages.author[positions], messages.target[positions])
    names: list[str] = messages.accounts[codes[codes != messages.nobody]].tolist()
    return names
