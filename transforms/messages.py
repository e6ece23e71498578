"""Count each account's messages in a window, and turn the counts into rewards.

Accounts and kinds are held as arrays of small integers, so that a window takes microseconds to select and sum.
"""

import math
from collections.abc import Sequence, Set
from functools import cached_property
from typing import NamedTuple

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from policy_state.arrays import Bools, Floats, Hashes, Ints, no_rows
from policy_state.feedback import MESSAGE_KINDS, OWN, no_counts
from transforms.classify.analyser import Analyser
from transforms.delivery import Parties
from transforms.posts import KINDS, topic_text

_OWN_TO_RECEIVED = 2  # a repost, column 1 for its author, is column 3 for its target
_NOVELTY_WEIGHT = 0.1
_NONE = no_rows()


class Messages(Parties):
    """A table of classified posts in time order. Methods take and give positions of its rows; `accounts` is sorted."""

    def __init__(self, table: pa.Table) -> None:
        self.table = table.combine_chunks()
        author, kind = table["author"], table["kind"]
        received = pc.and_(pc.not_equal(kind, "post"), pc.not_equal(table["target"], author))
        target = pc.if_else(received, table["target"], None)
        accounts = pa.chunked_array([*author.chunks, *target.chunks], pa.string()).unique().drop_null().sort()
        names = accounts.to_numpy(zero_copy_only=False)
        super().__init__(names, _codes(author, accounts), _codes(target, accounts), self.table["id"])
        self.kind = _codes(kind, pa.array(KINDS))
        self.window: Ints = table["window"].to_numpy()
        self._on_topic: Bools = table["on_topic"].fill_null(False).to_numpy().copy()
        self._unsettled: Bools = table["on_topic"].is_null().to_numpy().copy()

    def __len__(self) -> int:
        return len(self.table)

    def in_window(self, window: int) -> Ints:
        return np.arange(*np.searchsorted(self.window, [window, window + 1]))

    def authors(self, positions: Ints) -> list[str]:
        wrote = np.zeros(self.nobody, bool)
        wrote[self.author[positions]] = True
        names: list[str] = self.accounts[wrote].tolist()
        return names

    def on_topic(self, positions: Ints, analyser: Analyser) -> Bools:
        """Whether each message is on topic. A costly topic is asked only now, and once for each message."""
        if len(pending := positions[self._unsettled[positions]]):
            self._on_topic[pending] = analyser.analyse(topic_text(self.table.take(pending)))[0]
            self._unsettled[pending] = False
        return self._on_topic[positions]

    def column(self, name: str, positions: Ints) -> pa.Array:
        return self.table[name].take(positions).combine_chunks()

    @cached_property
    def times(self) -> Ints:
        """In microseconds since 1970."""
        times: Ints = self.table["time"].cast(pa.int64()).to_numpy()
        return times


def _codes(values: pa.ChunkedArray, choices: pa.Array) -> Ints:
    codes: Ints = pc.index_in(values, value_set=choices).fill_null(len(choices)).to_numpy().astype(np.int64)
    return codes


class Sums(NamedTuple):
    """Some messages, counted for each account that wrote or received one."""

    accounts: list[str]  # sorted
    messages: Ints  # accounts x MESSAGE_KINDS
    on_topic: Ints
    authors: Ints  # of each message, as a position in `accounts`
    matched: Ints  # accounts x MESSAGE_KINDS, or no rows if there were no matches


def sum_per_account(messages: Messages, positions: Ints, on_topic: Bools, matched: Ints = _NONE) -> Sums:
    """Count the delivered messages at `positions`, and apart from them the `matched` ones, for everyone concerned."""
    both = np.concatenate([positions, matched])
    target, kind = messages.target[both], messages.kind[both]
    received = target != messages.nobody
    codes, owners = np.unique(np.concatenate([messages.author[both], target[received]]), return_inverse=True)
    group = np.concatenate([on_topic, np.full(len(matched), 2)])  # 0 is off topic, 1 on topic, 2 matched
    shape = (3, len(codes), len(MESSAGE_KINDS))
    kinds = np.concatenate([kind, kind[received] + _OWN_TO_RECEIVED])
    cells = (np.concatenate([group, group[received]]) * shape[1] + owners) * shape[2] + kinds
    off_topic, relevant, matches = np.bincount(cells, minlength=math.prod(shape)).reshape(shape)
    return Sums(
        accounts=messages.accounts[codes].tolist(),
        messages=off_topic + relevant,
        on_topic=relevant,
        authors=owners[: len(positions)],
        matched=matches if len(matched) else no_counts(),
    )


def rewards_of(sums: Sums, reward: str, weights: Sequence[float]) -> Floats:
    """What each account earned, for any reward but `novelty`, which sums cannot tell."""
    if reward == "activity":
        return np.asarray(sums.messages[:, OWN].any(axis=1), float)
    # Not a matrix product: BLAS may round a row differently depending on its neighbours.
    weighted: Floats = (sums.on_topic * np.asarray(weights)).sum(axis=1)
    return weighted if reward == "count" else np.tanh(weighted)


def novelty_rewards(finders: Ints, items: Hashes, is_followed: Bools, captured: Set[int]) -> Floats:
    """Reward items never captured before. Among followed accounts only the first to bring one is credited."""
    credited: set[tuple[int, int]] = set()
    new_items = np.zeros(len(is_followed))
    for finder, item in zip(finders.tolist(), items.tolist(), strict=True):
        claim = (-1 if is_followed[finder] else finder, item)
        if item not in captured and claim not in credited:
            credited.add(claim)
            new_items[finder] += 1
    return np.tanh(_NOVELTY_WEIGHT * new_items)
