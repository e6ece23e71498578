"""What goes into a step and what comes out: by account row for a policy, and by account id for a listener."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from typing import NamedTuple

import numpy as np

from policy_state.arrays import Bools, Floats, Hashes, Ints, Rows, no_floats, no_hashes, no_rows

# The five kinds of message, in the order of every count's columns and of the reward weights.
MESSAGE_KINDS = ("own_post", "own_repost", "own_reply", "repost_received", "reply_received")
OWN, RECEIVED = slice(0, 3), slice(3, 5)


def no_counts() -> Ints:
    return np.empty((0, len(MESSAGE_KINDS)), np.int64)


class Answers(NamedTuple):
    """What a window's requests brought, where sources are polled. Times are seconds since 1970."""

    sources: Rows  # one for each request
    since: Floats  # the time that it covered; NaN if it failed
    until: Floats
    item_of: Ints  # for each item, the position of its request
    item_times: Floats
    item_on_topic: Bools

    @property
    def failed(self) -> Bools:
        return np.isnan(self.since)

    def of_rows(self, rows: Rows) -> "Answers":
        """The same with these rows as the sources, less the requests whose row is -1."""
        kept, item_kept = rows >= 0, rows[self.item_of] >= 0
        item_of = (np.cumsum(kept) - 1)[self.item_of[item_kept]]
        items = self.item_times[item_kept], self.item_on_topic[item_kept]
        return Answers(rows[kept], self.since[kept], self.until[kept], item_of, *items)


@dataclass(frozen=True, kw_only=True)
class Feedback:
    """One window's lessons, by account row. Most policies read only `followed` and `rewards`.

    `followed` leaves out accounts watched for under half the window, so after an outage it is empty.
    `sampled` holds the other accounts whose whole window was seen, silent ones included.
    `heard` holds every known account in a visible message; for one neither followed nor sampled,
    its counts are only the part of its activity that touched those who were.
    `matched` counts the on-topic messages that were seen without being delivered. It may have no rows.

    >>> feedback = Feedback(window=7, followed=np.array([0, 3]), rewards=np.array([0.0, 0.5]))
    >>> feedback.followed[feedback.rewards > 0].tolist()
    [3]
    """

    window: int
    followed: Rows
    rewards: Floats
    sampled: Rows = field(default_factory=no_rows)
    sampled_rewards: Floats = field(default_factory=no_floats)
    heard: Rows = field(default_factory=no_rows)
    messages: Ints = field(default_factory=no_counts)  # heard x MESSAGE_KINDS
    on_topic: Ints = field(default_factory=no_counts)
    item_finders: Rows = field(default_factory=no_rows)  # one entry per sighting of an on-topic link or text
    items: Hashes = field(default_factory=no_hashes)
    matched: Ints = field(default_factory=no_counts)
    scanned: bool = False  # every on-topic message of the window is in `on_topic` or `matched`
    spent: int = 0  # messages delivered so far in the UTC day in which the next window starts
    answers: Answers | None = None  # where sources are polled; `followed` then holds those that answered


class Pilot(NamedTuple):
    """Past messages in time order: a pilot's, or a search's. An author or target of -1 is nobody that is known."""

    times: Ints  # seconds since 1970
    authors: Rows
    targets: Rows
    kinds: Ints  # 0 for a post, 1 for a repost and 2 for a reply
    on_topic: Bools
    period: range | None = None  # of a search: the seconds in which it missed no on-topic message

    @property
    def seconds(self) -> range:
        """The time that the messages cover."""
        return range(self.times[0], self.times[-1] + 1) if self.period is None else self.period

    def hits(self, accounts: int) -> Ints:
        """How many on-topic messages each of so many accounts wrote."""
        return np.bincount(self.authors[self.on_topic & (self.authors >= 0)], minlength=accounts)


@dataclass(frozen=True, kw_only=True)
class Observation:
    """All that may be known of one window. The arrays have a row per account in `heard`."""

    window: int
    followed: Sequence[str] = ()  # watched long enough to learn from; those not heard earn 0
    heard: Sequence[str] = ()  # in a visible message, as its author or its target
    rewards: Floats = field(default_factory=no_floats)
    messages: Ints = field(default_factory=no_counts)
    on_topic: Ints = field(default_factory=no_counts)
    contexts: Floats = field(default_factory=lambda: np.empty((0, 0)))  # no columns without a model
    item_finders: Ints = field(default_factory=no_rows)  # positions in `heard`
    items: Hashes = field(default_factory=no_hashes)
    active: Sequence[str] = ()  # wrote anything, visible or not
    sample_rate: float = 0.0
    matched: Ints = field(default_factory=no_counts)  # on topic and seen, but not delivered; may have no rows
    scanned: bool = False  # every on-topic message of the window was seen
    delivered: int = 0  # messages that count against the budget of the day in which the window ends
    asked: Sequence[str] = ()  # where sources are polled: whom each request went to
    answers: Answers | None = None  # its sources are positions in `asked`
    by_topic: Mapping[str, Mapping[str, int]] = field(default_factory=dict)  # named topics: who wrote how many


@dataclass(frozen=True, kw_only=True)
class Steering:
    """The researcher's standing orders."""

    pinned: Sequence[str] = ()
    seeds: Sequence[str] = ()
    excluded: Sequence[int] = ()  # hashes, so that a forgotten account's id need not be stored


@dataclass(frozen=True, kw_only=True)
class Choice:
    """The follow set for one window, as `Listener.choose` returns it.

    >>> from policy_state import Listener, Rules
    >>> listener = Listener(Rules(k=5))
    >>> listener.add(["ada", "bob"])
    ['ada', 'bob']
    >>> choice = listener.choose(window=0)
    >>> choice.accounts, choice.reasons
    (['ada', 'bob'], ['policy', 'policy'])
    """

    window: int
    accounts: list[str]
    scores: Floats
    reasons: list[str]  # "policy", "pinned", "random", or "topic" for a named topic's share
    chance: float  # that an account left over by the policy was drawn for a random slot
    known: int
