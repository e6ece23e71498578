"""For a source that hears everyone: which posts will be kept, and whose deletions can therefore matter."""

import time
from collections.abc import Iterable, Sequence

import numpy as np

from pipeline.connectors.source import SourceContext
from pipeline.connectors.source import accounts_of as accounts_of
from pipeline.store import files
from pipeline.store.run import RunDirectory
from policy_state.arrays import Hashes
from policy_state.sampling import hash_texts, is_sampled
from transforms.posts import MICROSECONDS

_SAVE_SECONDS = 5.0
_MOST_RECENT = 20_000  # hashes in the small file, which is rewritten often, before they join the large one


class HeardAccounts:
    """Remembers accounts by their hashes alone, so that forgetting one leaves its id in no file."""

    def __init__(self, context: SourceContext) -> None:
        run = RunDirectory(context.run)
        self._rate, self._seed = context.sample_rate, context.seed
        self._length = context.window_seconds * MICROSECONDS
        self._older_path, self._recent_path = (run.file("connector", f"heard-{age}.v1") for age in ("older", "recent"))
        self._older, self._recent = _load(self._older_path), set(_load(self._recent_path).tolist())
        self._unsaved = False
        self._saved_at, self._saved_window = 0.0, 0

    def keeps(self, accounts: Sequence[str], moment: int, followed: frozenset[str]) -> bool:
        """Whether a post that concerns these accounts will be captured. If so, they are remembered."""
        kept = not followed.isdisjoint(accounts) or bool(
            self._rate and is_sampled(hash_texts(accounts), self._rate, self._seed, moment // self._length).any()
        )
        if kept:
            self.remember(accounts)
        return kept

    def remember(self, accounts: Iterable[str]) -> None:
        if new := [code for code in hash_texts(accounts).tolist() if not self._has(code)]:
            self._recent.update(new)
            self._unsaved = True

    def remembers(self, account: str) -> bool:
        return self._has(hash_texts([account]).item())

    def save_if_due(self, moment: int) -> None:
        """Call before reporting `moment`, so that no window is sealed with an account that a crash would forget."""
        if moment // self._length != self._saved_window or time.monotonic() - self._saved_at > _SAVE_SECONDS:
            self._saved_at, self._saved_window = time.monotonic(), moment // self._length
            self.save()

    def save(self) -> None:
        if not self._unsaved:
            return
        if len(self._recent) > _MOST_RECENT:
            self._older = np.union1d(self._older, np.fromiter(self._recent, "<u8"))
            files.write(self._older_path, self._older.tobytes())
            self._recent = set()
        files.write(self._recent_path, np.fromiter(self._recent, "<u8").tobytes())
        self._unsaved = False

    def _has(self, code: int) -> bool:
        if code in self._recent:
            return True
        place = self._older.searchsorted(np.uint64(code))
        return bool(place < len(self._older) and int(self._older[place]) == code)


def _load(path: str) -> Hashes:
    return np.frombuffer(files.read(path) if files.exists(path) else b"", "<u8")
