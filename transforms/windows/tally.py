"""Decide when a window may close. Windows close on data: a clock cannot tell a quiet account from a dead connector."""

import msgspec

from transforms.windows.arrivals import Arrivals

# A short window is given up on once this many later ones are sealed everywhere. Runners reorder, but not this far.
# They are counted, so that one seal from the far future cannot close every window before it.
PATIENCE = 3


class _Count(msgspec.Struct):
    received: int = 0  # may count a resent record twice, so closing counts again
    expected: int = 0
    sealed_on: set[int] = set()
    partitions: int | None = None
    opening: bool = False

    @property
    def is_sealed(self) -> bool:
        return self.partitions is not None and len(self.sealed_on) >= self.partitions


class Tally(msgspec.Struct):
    """What has arrived for the windows still open."""

    next_window: int | None  # unknown until a study's first seal
    resumed_at: int = 0  # windows before this were closed by an earlier job, and are read again only in passing
    windows: dict[int, _Count] = {}

    def note(self, arrivals: Arrivals) -> None:
        for window, records in arrivals.records().items():
            self.windows.setdefault(window, _Count()).received += records
        for seal in arrivals.notices.seals:
            count = self.windows.setdefault(seal.window, _Count())
            count.expected, count.partitions, count.opening = seal.count, seal.partitions, seal.opening
            count.sealed_on.add(seal.partition)

    def first_window(self) -> int | None:
        """Where a new study starts: after its opening seal or, if Kafka has dropped that, at what is left."""
        if openings := [window for window, count in self.windows.items() if count.opening]:
            return min(openings) + 1
        return min(self.windows) if self.windows and self.is_overtaken(min(self.windows)) else None

    def looks_complete(self, window: int) -> bool:
        count = self.windows.get(window)
        return count is not None and count.is_sealed and count.received >= count.expected

    def is_overtaken(self, window: int) -> bool:
        return sum(later > window and count.is_sealed for later, count in self.windows.items()) >= PATIENCE

    def due(self) -> int | None:
        """The window to try closing now, if any."""
        window = self.next_window
        return window if window is not None and (self.looks_complete(window) or self.is_overtaken(window)) else None

    def move_to(self, window: int) -> None:
        self.next_window = window
        self.windows = {later: count for later, count in self.windows.items() if later >= window}
