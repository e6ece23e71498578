"""The table of known accounts, which turns ids into the rows that policies work on."""

from collections.abc import Iterable, Sequence
from itertools import filterfalse, repeat

import numpy as np

from policy_state.arrays import Hashes, Rows, no_hashes
from policy_state.sampling import hash_texts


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
