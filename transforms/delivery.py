"""Which posts a study is given: those of its follow set and of its sample, for as long as the day's budget lasts.

A replay and the live connector both ask this module, so they see the same messages.
"""

from collections.abc import Collection, Sequence
from dataclasses import dataclass
from functools import cached_property
from itertools import chain, repeat
from typing import Protocol, Self

import numpy as np
import pyarrow as pa

from policy_state.accounts import hash_texts, is_sampled
from policy_state.arrays import Bools, Hashes, Ints
from policy_state.listener import DAY
from transforms.posts import MICROSECONDS

_DAY = DAY * MICROSECONDS

Pause = tuple[int, int]  # from just after a day's last post until midnight


class Hearing(Protocol):
    """The rules of who is heard, as both `Rules` and a source's context hold them."""

    @property
    def hears(self) -> str | None: ...
    @property
    def sample_rate(self) -> float: ...
    @property
    def sample_unit(self) -> str: ...
    @property
    def seed(self) -> int: ...


class Parties:
    """Who wrote each of some posts, and whom it reposts or answers. Methods take the positions of posts.

    `author` and `target` are codes into `accounts`; `nobody` stands for no target.
    """

    def __init__(self, accounts: Sequence[str], author: Ints, target: Ints, ids: pa.Array | pa.ChunkedArray) -> None:
        self.accounts, self.nobody = np.asarray(accounts, object), len(accounts)
        self.author, self.target, self._ids = author, target, ids

    @classmethod
    def of(cls, posts: Sequence[Sequence[str]], ids: Sequence[str] = ()) -> Self:
        """From each post's author and then any target. Only a sample of single messages needs their `ids`."""
        codes = {account: code for code, account in enumerate(dict.fromkeys(chain.from_iterable(posts)))}
        author = np.array([codes[post[0]] for post in posts], np.int64)
        target = np.array([codes[post[1]] if len(post) > 1 else len(codes) for post in posts], np.int64)
        return cls(list(codes), author, target, pa.array(ids, pa.string()))

    def heard(self, positions: Ints, followed: Collection[str], rules: Hearing, window: int) -> tuple[Bools, Bools]:
        """Which posts the follow set brings, and which either it or the window's sample does."""
        is_followed = self.concerning(positions, followed, rules.hears)
        if not rules.sample_rate:
            return is_followed, is_followed.copy()

        def drawn(hashes: Hashes) -> Bools:
            return is_sampled(hashes, rules.sample_rate, rules.seed, window)

        if rules.sample_unit == "message":
            return is_followed, is_followed | drawn(hash_texts(self._ids.take(positions).to_pylist()))
        by_author, by_target = (drawn(self._hashes[codes[positions]]) for codes in (self.author, self.target))
        return is_followed, is_followed | self._brought(positions, by_author, by_target, rules.hears)

    def concerning(self, positions: Ints, accounts: Collection[str], hears: str | None = "all") -> Bools:
        """Which posts following these accounts would bring."""
        if isinstance(accounts, frozenset) and len(accounts) > self.nobody:  # a few posts, as a source gives them
            accounts = accounts.intersection(self.code_of)
        listed = np.zeros(self.nobody + 1, bool)
        listed[list(map(self.code_of.get, accounts, repeat(self.nobody)))] = True
        return self._brought(positions, listed[self.author[positions]], listed[self.target[positions]], hears)

    def _brought(self, positions: Ints, by_author: Bools, by_target: Bools, hears: str | None) -> Bools:
        """An account brings what it writes and, unless only that is heard, what it receives."""
        return by_author if hears == "own" else by_author | (by_target & (self.target[positions] != self.nobody))

    @cached_property
    def code_of(self) -> dict[str, int]:
        return dict(zip(self.accounts.tolist(), range(self.nobody), strict=True))

    @cached_property
    def _hashes(self) -> Hashes:
        return hash_texts([*self.accounts, ""])


@dataclass
class DailyBudget:
    """Counts the posts of each UTC day, even without a limit, since an amendment may set one at any hour.

    >>> budget = DailyBudget(limit=2, since=0, count=0)
    >>> budget.pay(np.array([5, 6, 7, _DAY]))
    (array([ True,  True, False,  True]), [(7, 86400000000)])
    """

    limit: int | None
    since: int  # a moment of the day that is being counted, in microseconds
    count: int

    def delivered(self, moment: int) -> int:
        """The posts counted so far in the day of this moment. A late post counts in the day that has begun."""
        return self.count if moment // _DAY <= self.since // _DAY else 0

    def pause(self, moment: int) -> Pause:
        """The pause from this moment on. It is empty unless the budget is spent."""
        is_spent = self.limit is not None and self.delivered(moment) >= self.limit
        return moment, (self.since // _DAY + 1) * _DAY if is_spent else moment

    def pay(self, times: Ints) -> tuple[Bools, list[Pause]]:
        """Count posts in their order of arrival. Returns which of them the budget covers, and the pauses that begin."""
        days = np.maximum.accumulate(np.maximum(times, self.since)) // _DAY
        paid, pauses = np.zeros(len(times), bool), []
        for day in np.unique(days).tolist():
            first, stop = np.searchsorted(days, [day, day + 1]).tolist()
            self.count, self.since = self.delivered(day * _DAY), day * _DAY
            if self.limit is not None and stop - first >= (left := max(0, self.limit - self.count)):
                stop = first + left
                pauses += [(int(times[stop - 1]) + 1, (day + 1) * _DAY)] if left else []
            paid[first:stop] = True
            self.count += stop - first
        return paid, pauses
