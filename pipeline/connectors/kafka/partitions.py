"""The place of a reader in someone else's topic, where timestamps are only roughly in order."""

import heapq
from collections.abc import Iterator, Mapping
from typing import Literal, NamedTuple

import msgspec

from pipeline.connectors.kafka.records import Content
from pipeline.store import files
from policy_state.errors import EarshotError

_BOOKMARKS_KEPT = 3  # of the window being sealed, of the next, and the one written on closing


class Place(NamedTuple):
    """Passed on are all records before `first`, and those before `end` that are stamped before `until`."""

    first: int
    end: int
    until: int


class Fetched(NamedTuple):
    """A record that waits until every partition has reached its time."""

    time: int
    offset: int
    content: Content


class Partition:
    """How far one partition has been read. Everything stamped before `reached` has been fetched."""

    def __init__(self, place: Place, reached: int) -> None:
        self._done = place
        self.next = place.first  # to fetch
        self.reached = reached
        self.fetched: list[Fetched] = []  # a heap
        self.lost_until = 0  # retention deleted unread records, which may have been as new as this
        self._skipped = False
        self.goal: tuple[int, int] | None = None  # an end offset, and the moment that fetching up to it vouches for

    @property
    def place(self) -> Place:
        return self._done._replace(first=min((record.offset for record in self.fetched), default=self.next))

    def add(self, record: Fetched) -> None:
        self.next = record.offset + 1
        if self._skipped:
            self.lost_until, self._skipped = min(self.lost_until, record.time), False
        if record.offset >= self._done.end or record.time >= self._done.until:
            heapq.heappush(self.fetched, record)

    def skip_to(self, offset: int, moment: int) -> None:
        self.next, self._done = offset, Place(offset, offset, 0)
        self.lost_until, self._skipped = moment, True

    def take_before(self, until: int) -> Iterator[Fetched]:
        self._done = Place(self._done.first, max(self._done.end, self.next), max(self._done.until, until))
        while self.fetched and self.fetched[0].time < until:
            yield heapq.heappop(self.fetched)


class _Stored(msgspec.Struct):
    topic: str
    places: dict[int, dict[int, Place]]  # by the start of a window, then by partition
    format_version: Literal[1] = 1


class Bookmarks:
    """Where to resume reading, for each of the last few windows.

    Each is written before the window ahead of it is sealed, so a restart finds the one for its last seal.
    """

    def __init__(self, run: str, topic: str) -> None:
        self._path, self._stored = files.join(run, "connector", "topic.json"), _Stored(topic, {})

    def exist(self) -> bool:
        return files.exists(self._path)

    def resume(self, moment: int) -> dict[int, Place]:
        try:
            stored = msgspec.json.decode(files.read(self._path), type=_Stored) if self.exist() else self._stored
        except (msgspec.DecodeError, UnicodeError):
            raise EarshotError(f"{self._path} is damaged. Delete it to carry on from the present.") from None
        sealed = [start for start in stored.places if start <= moment]
        if stored.topic != self._stored.topic or not sealed:
            return {}
        self._stored.places = {max(sealed): stored.places[max(sealed)]}
        return stored.places[max(sealed)]

    def write(self, window_start: int, partitions: Mapping[int, Partition]) -> None:
        places = self._stored.places | {window_start: {number: part.place for number, part in partitions.items()}}
        self._stored.places = dict(sorted(places.items())[-_BOOKMARKS_KEPT:])
        files.write(self._path, msgspec.json.encode(self._stored))
