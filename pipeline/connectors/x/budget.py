"""The day's count of posts, which survives restarts and crashes."""

from collections.abc import Callable
from typing import Literal

import msgspec

from pipeline.connectors.remote import present, span
from pipeline.store import files
from policy_state.errors import EarshotError

_DAY = span(86400)


class _Spent(msgspec.Struct):
    day: int  # since the epoch
    posts: int
    format_version: Literal[1] = 1


class Budget:
    """Counts what X may bill against the day's `limit`.

    The stored count runs a little ahead, so that a crash can only overstate what was spent.
    """

    def __init__(self, run: str, limit: int, holds_lease: Callable[[], bool] = lambda: True) -> None:
        self._holds_lease = holds_lease
        self._path, self.limit = files.join(run, "connector", "x-budget.json"), limit
        try:
            stored = files.exists(self._path)
            self._spent = msgspec.json.decode(files.read(self._path), type=_Spent) if stored else _Spent(0, 0)
        except (msgspec.DecodeError, UnicodeError):
            raise EarshotError(f"{self._path} is damaged. Delete it to count today's posts from zero.") from None
        self._stored = self._spent.posts

    @property
    def left(self) -> int:
        return max(0, self.limit - self._today().posts)

    def spend(self, posts: int) -> None:
        spent = self._today()
        spent.posts += posts
        if spent.posts > self._stored:
            self._store(spent.posts + min(100, self.limit // 100))

    def settle(self) -> None:
        """Store the exact count, on a clean stop."""
        if self._stored != self._spent.posts:
            self._store(self._spent.posts)

    def _today(self) -> _Spent:
        if (day := present() // _DAY) > self._spent.day:  # a clock that is set back earns no second budget
            self._spent, self._stored = _Spent(day, 0), 0
        return self._spent

    def _store(self, posts: int) -> None:
        if self._holds_lease():  # or the file may be a successor's
            files.write(self._path, msgspec.json.encode(_Spent(self._spent.day, posts)))
            self._stored = posts
