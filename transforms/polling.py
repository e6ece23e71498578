"""Sources that must be asked: a slot is one request, which brings what a source wrote since it was last asked.

A live connector reports its requests in the seal. A replay works out what each would have brought, from a `Backlog`.
"""

from collections.abc import Sequence
from typing import Annotated, Self

import msgspec
import numpy as np
import pyarrow as pa
from msgspec import Meta, Struct

from policy_state.arrays import Bools, Ints
from policy_state.feedback import Answers
from transforms import ipc
from transforms.messages import Messages
from transforms.posts import MICROSECONDS

SCROLLED_OFF = "scrolled off: the page did not reach back to the request before"
TOO_SOON = "not asked, as it asks to be read less often"  # this spends a slot, but is no fault of the source's


class Request(Struct, frozen=True, omit_defaults=True):
    """One request to a source. Times are microseconds since 1970."""

    account: str
    time: Annotated[int, Meta(description="When it was answered, or given up.")]
    since: Annotated[int, Meta(description="It brought all that the source wrote from this moment on.")]
    scrolled_from: Annotated[
        int | None, Meta(description="If the page did not overlap the last one: the time of the request before.")
    ] = None
    failure: Annotated[str | None, Meta(description="Why it brought nothing. That is not silence.")] = None

    @property
    def seconds(self) -> float:
        """The time that it covered."""
        return 0.0 if self.failure else max(0, self.time - self.since) / MICROSECONDS


def answers_of(requests: Sequence[Request], messages: Messages, positions: Ints, on_topic: Bools) -> Answers:
    """What a policy learns from a window's requests, given the messages that they brought."""
    place = {request.account: index for index, request in enumerate(requests) if not request.failure}
    item_of = np.array([place.get(author, -1) for author in messages.accounts[messages.author[positions]]], np.int64)
    since = np.array([np.nan if request.failure else request.since for request in requests], float)
    until, own = np.array([request.time for request in requests], float), item_of >= 0
    times = messages.times[positions[own]] / MICROSECONDS
    return Answers(
        np.arange(len(requests)), since / MICROSECONDS, until / MICROSECONDS, item_of[own], times, on_topic[own]
    )


class Backlog:
    """In a replay, the messages that no request has brought yet, and when each account was last asked."""

    def __init__(self, page: int, start: int, asked: dict[str, int], unread: pa.Table) -> None:
        """An account that was never asked has been waiting since `start`. `unread` is in time order."""
        self._page, self._start, self._asked = page, start, asked
        self.messages = messages = Messages(unread)
        self._by_author = np.argsort(messages.author, kind="stable")
        self._times = messages.times[self._by_author]
        edges = np.searchsorted(messages.author[self._by_author], np.arange(messages.nobody + 1))
        self._unread, self._ends = edges[:-1].copy(), edges[1:]

    def followed_by(self, block: pa.Table) -> "Backlog":
        """The backlog with the next stretch of the recording added."""
        return Backlog(self._page, self._start, self._asked, pa.concat_tables([self._reachable(), block]))

    def to_bytes(self) -> bytes:
        return msgspec.msgpack.encode((self._page, self._start, self._asked, ipc.to_bytes(self._reachable())))

    @classmethod
    def from_bytes(cls, data: bytes) -> Self:
        page, start, asked, unread = msgspec.msgpack.decode(data)
        return cls(page, start, asked, ipc.from_bytes(unread))

    def ask(self, accounts: Sequence[str], time: int) -> tuple[list[Request], Ints]:
        """Make a request to each account at this moment. Returns them, and the positions of what they bring."""
        requests, brought = [], [self._by_author[:0]]
        for account in accounts:
            last, first, stop = self._asked.get(account, self._start), 0, 0
            if (code := self.messages.code_of.get(account)) is not None:
                unread = self._unread[code]
                stop = self._unread[code] = unread + int(self._times[unread : self._ends[code]].searchsorted(time))
                first = max(unread, stop - self._page)
            if stop - first == self._page:
                requests.append(Request(account, time, since=int(self._times[first]), scrolled_from=last))
            else:
                requests.append(Request(account, time, since=last))
            brought.append(self._by_author[first:stop])
            self._asked[account] = time
        return requests, np.sort(np.concatenate(brought))

    def _reachable(self) -> pa.Table:
        """The messages that a later request could still bring."""
        reachable = np.maximum(self._unread, self._ends - self._page)
        is_left = np.arange(len(self._by_author)) >= reachable[self.messages.author[self._by_author]]
        return self.messages.table.take(np.sort(self._by_author[is_left]))
