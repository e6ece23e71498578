"""Where to resume on a Jetstream host.

A host honours its own sequence numbers exactly. It answers a recent time with its whole open segment, up to an
hour too much, and another host's numbers mean nothing to it. So a time is used only when no number is known.
"""

import threading
from bisect import bisect_right
from typing import NamedTuple

from transforms.posts import MICROSECONDS

_LONGEST_DETOUR = 3600 * MICROSECONDS  # an older number would bring more surplus than a time does


class Mark(NamedTuple):
    """An event's time, and its sequence number on one host."""

    time: int
    seq: int


class Cursors:
    """One host's sequence numbers, noted `spacing` microseconds apart by the thread that reads its events."""

    def __init__(self, host: str, spacing: int) -> None:
        self.host, self._spacing = host, spacing
        self._marks: list[Mark] = []
        self._lock = threading.Lock()

    def note(self, moment: int, seq: int) -> None:
        with self._lock:
            if not self._marks or moment >= self._marks[-1].time + self._spacing:
                self._marks.append(Mark(moment, seq))

    def at(self, moment: int) -> int:
        """The cursor that brings everything from a moment on: a number if one is known, or else the moment."""
        with self._lock:
            count = self._count_until(moment)
            mark = self._marks[count - 1] if count else None
        return mark.seq if mark and moment - mark.time < _LONGEST_DETOUR else moment

    def keep_from(self, moment: int) -> Mark | None:
        """Forget what is not needed to resume at this moment or later, and return the mark that serves it."""
        with self._lock:
            if not (count := self._count_until(moment)):
                return None
            del self._marks[: count - 1]
            return self._marks[0]

    def _count_until(self, moment: int) -> int:
        return bisect_right(self._marks, moment, key=lambda mark: mark.time)
