"""Featurised posts as arrays of small integers, so that a window costs microseconds to select and sum."""

from functools import cached_property

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from policy_state.arrays import Bools, Ints
from transforms.classify.analyser import Analyser
from transforms.delivery import Parties
from transforms.posts import KINDS, topic_text


class Messages(Parties):
    """Posts in time order, with their `accounts` sorted. Methods take and give positions in it."""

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
        """Classifies, once, any that featurising left open."""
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
