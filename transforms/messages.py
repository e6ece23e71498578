"""Featurised posts as arrays of small integers, so that a window costs microseconds to select and sum."""

from collections.abc import Iterable
from functools import cached_property
from itertools import repeat

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from policy_state.accounts import hash_texts, is_sampled
from policy_state.arrays import Bools, Hashes, Ints
from policy_state.rules import Rules
from transforms.classify.analyser import Analyser
from transforms.posts import KINDS


class Messages:
    """Posts in time order. Methods take and give positions in it.

    `author` and `target` are codes into `accounts`, which is sorted; `nobody` stands for no target.
    """

    def __init__(self, table: pa.Table) -> None:
        self.table = table.combine_chunks()
        author, kind = table["author"], table["kind"]
        received = pc.and_(pc.not_equal(kind, "post"), pc.not_equal(table["target"], author))
        target = pc.if_else(received, table["target"], None)
        accounts = pa.chunked_array([*author.chunks, *target.chunks], pa.string()).unique().drop_null().sort()
        self.accounts = accounts.to_numpy(zero_copy_only=False)
        self.nobody = len(accounts)
        self.author = _codes(author, accounts)
        self.target = _codes(target, accounts)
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

    def concerning(self, positions: Ints, accounts: Iterable[str], hears: str = "all") -> Bools:
        """Which were written by one of the accounts or, unless only their own are heard, target one."""
        listed = np.zeros(self.nobody + 1, bool)
        listed[list(map(self._code_of.get, accounts, repeat(self.nobody)))] = True
        listed[self.nobody] = False
        written: Bools = listed[self.author[positions]]
        return written if hears == "own" else written | listed[self.target[positions]]

    def sampled(self, positions: Ints, rules: Rules, window: int) -> Bools:
        """Which the sample shows in this window: single messages, or all those of some accounts."""
        rate, seed = rules.sample_rate, rules.seed
        if not rate:
            return np.zeros(len(positions), bool)
        if rules.sample_unit == "message":
            return is_sampled(hash_texts(self.column("id", positions).to_pylist()), rate, seed, window)
        author, target = self.author[positions], self.target[positions]
        by_author = is_sampled(self._hashes[author], rate, seed, window)
        if rules.hears == "own":
            return by_author
        by_target = is_sampled(self._hashes[target], rate, seed, window)
        shown: Bools = by_author | (by_target & (target != self.nobody))
        return shown

    def on_topic(self, positions: Ints, analyser: Analyser) -> Bools:
        """Classifies, once, any that featurising left open."""
        if len(pending := positions[self._unsettled[positions]]):
            self._on_topic[pending] = analyser.analyse(self.column("text", pending))[0]
            self._unsettled[pending] = False
        return self._on_topic[positions]

    def column(self, name: str, positions: Ints) -> pa.Array:
        return self.table[name].take(positions).combine_chunks()

    @cached_property
    def times(self) -> Ints:
        """In microseconds since 1970."""
        times: Ints = self.table["time"].cast(pa.int64()).to_numpy()
        return times

    @cached_property
    def _code_of(self) -> dict[str, int]:
        return dict(zip(self.accounts.tolist(), range(self.nobody), strict=True))

    @cached_property
    def _hashes(self) -> Hashes:
        return hash_texts([*self.accounts, ""])


def _codes(values: pa.ChunkedArray, choices: pa.Array) -> Ints:
    codes: Ints = pc.index_in(values, value_set=choices).fill_null(len(choices)).to_numpy().astype(np.int64)
    return codes
