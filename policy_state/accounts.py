"""The table that turns accounts' ids into a policy's rows, and the lottery that samples accounts by their ids."""

from collections.abc import Iterable, Sequence
from hashlib import sha256
from itertools import filterfalse, repeat

import numpy as np

from policy_state.arrays import Bools, Floats, Hashes, Rows, no_hashes


class Accounts:
    """Ids in the order that they became known."""

    def __init__(self, ids: Sequence[str] = ()) -> None:
        self.ids = list(ids)
        self._rows = {account: row for row, account in enumerate(self.ids)}
        self._hashes = no_hashes()

    def __len__(self) -> int:
        return len(self.ids)

    @property
    def hashes(self) -> Hashes:
        # Only sampling and exclusion need these, so they are made on first use.
        if len(self._hashes) < len(self.ids):
            self._hashes = np.concatenate([self._hashes, hash_texts(self.ids[len(self._hashes) :])])
        return self._hashes

    def rows(self, ids: Sequence[str]) -> Rows:
        """The row of each id, or -1 where it is unknown."""
        return np.fromiter(map(self._rows.get, ids, repeat(-1)), np.int64, len(ids))

    def names(self, rows: Rows) -> list[str]:
        return [self.ids[row] for row in rows.tolist()]

    def unknown(self, ids: Iterable[str]) -> list[str]:
        """Sorted, so that rows do not depend on the order in which messages arrived."""
        return sorted(set(filterfalse(self._rows.__contains__, ids)))

    def add(self, ids: Sequence[str]) -> None:
        self._rows.update(zip(ids, range(len(self), len(self) + len(ids)), strict=True))
        self.ids.extend(ids)


def hash_texts(texts: Iterable[str]) -> Hashes:
    """The first 8 bytes of each text's SHA-256, read as a little-endian integer."""
    return np.frombuffer(b"".join([sha256(text.encode(errors="replace")).digest()[:8] for text in texts]), "<u8")


def lottery(hashes: Hashes, seed: int, window: int) -> Floats:
    """A uniform draw in [0, 1) for each account, by SplitMix64's finaliser."""
    mixed = hashes ^ hash_texts([f"{seed}/{window}"])
    mixed = (mixed ^ (mixed >> np.uint64(30))) * np.uint64(0xBF58476D1CE4E5B9)
    mixed = (mixed ^ (mixed >> np.uint64(27))) * np.uint64(0x94D049BB133111EB)
    mixed ^= mixed >> np.uint64(31)
    draws: Floats = (mixed >> np.uint64(11)) / 2.0**53
    return draws


def is_sampled(hashes: Hashes, rate: float, seed: int, window: int) -> Bools:
    """Whom the sample shows in a window. It is a pure function, so connector, pipeline and replay agree."""
    return lottery(hashes, seed, window) < rate if rate else np.zeros(len(hashes), bool)
