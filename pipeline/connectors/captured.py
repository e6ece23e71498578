"""For a source that sees everyone: the accounts whose deletions can matter, as they were followed or captured."""

import time
from collections.abc import Iterable

import numpy as np

from pipeline.store import files
from policy_state.accounts import hash_texts
from policy_state.arrays import Hashes

_SAVE_SECONDS = 5.0
_MOST_RECENT = 20_000  # hashes in the small file, which is rewritten often, before they join the large one


class CapturedAccounts:
    """Remembers accounts by their hashes alone, so that forgetting one leaves its id in no file."""

    def __init__(self, run: str) -> None:
        self._older_path = files.join(run, "connector", "heard-older.v1")
        self._recent_path = files.join(run, "connector", "heard-recent.v1")
        self._older, self._recent = _load(self._older_path), set(_load(self._recent_path).tolist())
        self._unsaved = False
        self._saved_at = time.monotonic()

    def remember(self, accounts: Iterable[str]) -> None:
        if new := [code for code in hash_texts(accounts).tolist() if not self._has(code)]:
            self._recent.update(new)
            self._unsaved = True
        if time.monotonic() - self._saved_at > _SAVE_SECONDS:
            self.save()

    def remembers(self, account: str) -> bool:
        return self._has(hash_texts([account]).item())

    def save(self) -> None:
        self._saved_at = time.monotonic()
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
