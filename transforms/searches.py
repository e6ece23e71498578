"""Keyword searches during a study: when one is due, what it may cost, and what the policy is shown of it."""

from collections.abc import Collection, Sequence
from itertools import compress
from typing import Annotated, Self

import numpy as np
from msgspec import Meta, Struct
from msgspec.structs import replace

from policy_state.accounts import hash_texts
from policy_state.arrays import Ints
from policy_state.feedback import Pilot
from policy_state.listener import DAY
from policy_state.rules import Rules
from transforms.messages import Messages

MOST_HITS = 100_000

_Window = Annotated[int, Meta(gt=-(2**32), lt=2**32)]
# All that is kept of an on-topic post: its window, its author, its target or "", and its kind's place in KINDS.
Hit = tuple[_Window, str, str, Annotated[int, Meta(ge=0, le=2)]]


class Search(Struct, frozen=True, kw_only=True):
    """The on-topic posts of some past windows, without their texts, ids or exact times."""

    start: Annotated[_Window, Meta(description="The first window of which no on-topic post is missing.")]
    stop: Annotated[_Window, Meta(description="The window after the last one searched.")]
    hits: Annotated[list[Hit], Meta(description='Window, author, target or "", and 0 for post, 1 repost, 2 reply.')]
    paid: Annotated[int, Meta(ge=0, le=MOST_HITS, description="The posts that count against the day's budget.")] = 0
    scheduled: Annotated[bool, Meta(description="Whether it is one of those that search_every asks for.")] = False
    part: Annotated[int, Meta(ge=0, le=MOST_HITS, description="From 0. Parts' orders are a microsecond apart.")] = 0
    parts: Annotated[int, Meta(ge=1, description="How many orders share the hits. None is obeyed before all.")] = 1

    @classmethod
    def of(cls, windows: range, hits: Sequence[Hit], limit: int = MOST_HITS, *, scheduled: bool = True) -> Self:
        """From hits in time order. If they reach the limit, the newest are kept, and nothing is said of earlier ones.

        >>> search = Search.of(range(10), [(2, "ann", "", 0), (5, "bob", "", 0), (8, "ann", "", 0)], limit=2)
        >>> search.start, search.stop, search.paid
        (6, 10, 2)
        """
        kept, start = sorted(hits[max(0, len(hits) - limit) :]), windows.start
        if len(kept) == limit:
            start = kept[0][0] + 1 if kept else windows.stop
        return cls(start=start, stop=windows.stop, hits=kept, paid=len(kept) * scheduled, scheduled=scheduled)

    def without(self, digests: Collection[int]) -> Self:
        """Without the posts that the accounts of these hashes wrote, and without those accounts as targets."""
        names = list({name for hit in self.hits for name in hit[1:3]})
        gone = set(compress(names, np.isin(hash_texts(names), np.fromiter(digests, np.uint64))))
        hits = [(at, by, "" if to in gone else to, kind) for at, by, to, kind in self.hits if by not in gone]
        return replace(self, hits=hits)

    def as_pilot(self, window_seconds: int) -> tuple[list[str], Pilot]:
        """The accounts that it names, and its hits by their positions among those."""
        windows, authors, targets, kinds = zip(*sorted(self.hits), strict=True) if self.hits else [()] * 4
        accounts = sorted({*authors, *targets} - {""})
        position = {"": -1} | {account: index for index, account in enumerate(accounts)}
        return accounts, Pilot(
            times=np.array(windows, np.int64) * window_seconds,
            authors=np.array([position[account] for account in authors], np.int64),
            targets=np.array([position[account] for account in targets], np.int64),
            kinds=np.array(kinds, np.int64),
            on_topic=np.ones(len(windows), bool),
            period=range(self.start * window_seconds, self.stop * window_seconds),
        )


def hits_at(messages: Messages, positions: Ints) -> list[Hit]:
    names = [messages.accounts.take(codes[positions], mode="clip") for codes in (messages.author, messages.target)]
    names[1][messages.target[positions] == messages.nobody] = ""
    columns = (each.tolist() for each in (messages.window[positions], *names, messages.kind[positions]))
    return list(zip(*columns, strict=True))


def latest_period(first: int, window: int, rules: Rules) -> range:
    """The windows of the latest search that is due when `window` opens, in a study that began with `first`.

    Under a budget a search waits for midnight, since little may be left of the day on which it falls.

    >>> rules = Rules(k=1, window_seconds=60, search_every_seconds=150)
    >>> [latest_period(0, window, rules) for window in (2, 3, 4, 5)]
    [range(0, 0), range(0, 3), range(0, 3), range(3, 5)]
    """
    length = rules.window_seconds
    if rules.daily_posts:
        window = -(-(window * length // DAY * DAY) // length)  # the day's first
    every = max(length, rules.search_every_seconds)
    searches = max(0, window - first) * length // every
    start, stop = (first - (-number * every // length) for number in (max(0, searches - 1), searches))
    return range(start, stop)


def search_limit(daily_posts: int | None, spent: int) -> int:
    """The most posts that a search may return: half of what is left of the day's budget, so that following goes on."""
    return MOST_HITS if daily_posts is None else min(MOST_HITS, max(0, daily_posts - spent) // 2)
