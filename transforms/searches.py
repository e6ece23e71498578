"""Keyword searches during a study: when one is due, what it may cost, and what the policy is shown of it."""

from collections.abc import Sequence
from typing import Annotated, Self

import numpy as np
from msgspec import Meta, Struct

from policy_state.arrays import Ints
from policy_state.feedback import Pilot
from policy_state.rules import Rules
from transforms.messages import Messages

MOST_HITS = 100_000

# All that is kept of an on-topic post: its window, its author, its target or "", and its kind's place in KINDS.
Hit = tuple[int, str, str, Annotated[int, Meta(ge=0, le=2)]]


class Search(Struct, frozen=True, kw_only=True):
    """The on-topic posts of some past windows, without their texts, ids or exact times."""

    start: Annotated[int, Meta(description="The first window of which no on-topic post is missing.")]
    stop: Annotated[int, Meta(description="The window after the last one searched.")]
    hits: Annotated[list[Hit], Meta(description='Window, author, target or "", and 0 for post, 1 repost, 2 reply.')]
    size: Annotated[int, Meta(description="The hits in all. Several orders may each bring a part of them.")]
    paid: Annotated[int, Meta(ge=0, description="The posts that count against the day's budget.")] = 0

    @classmethod
    def of(cls, windows: range, hits: Sequence[Hit], limit: int = MOST_HITS, *, paid: int | None = None) -> Self:
        """From hits in time order. If they reach the limit, the newest are kept, and nothing is said of earlier ones.

        >>> search = Search.of(range(10), [(2, "ann", "", 0), (5, "bob", "", 0), (8, "ann", "", 0)], limit=2)
        >>> search.start, search.stop, search.paid
        (6, 10, 2)
        """
        kept, start = sorted(hits[max(0, len(hits) - limit) :]), windows.start
        if len(kept) == limit:
            start = kept[0][0] + 1 if kept else windows.stop
        return cls(start=start, stop=windows.stop, hits=kept, size=len(kept), paid=len(kept) if paid is None else paid)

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

    >>> rules = Rules(k=1, window_seconds=60, search_every_seconds=150)
    >>> [latest_period(0, window, rules) for window in (2, 3, 4, 5)]
    [range(0, 0), range(0, 3), range(0, 3), range(3, 5)]
    """
    length = rules.window_seconds
    every = max(length, rules.search_every_seconds)
    searches = max(0, window - first) * length // every
    start, stop = (first - (-number * every // length) for number in (max(0, searches - 1), searches))
    return range(start, stop)


def search_limit(daily_posts: int | None, spent: int) -> int:
    """The most posts that a search may return: half of what is left of the day's budget, so that following goes on."""
    return MOST_HITS if daily_posts is None else min(MOST_HITS, max(0, daily_posts - spent) // 2)
