"""A run's interruptions. The table cuts each at every window's end; here they are whole again."""

from datetime import datetime

import msgspec

from pipeline.store.run import RunDirectory
from pipeline.store.scanning import batches
from pipeline.store.summary import Summary


class Interruption(msgspec.Struct):
    start: datetime | None  # a platform may report a loss without saying when
    end: datetime | None
    cause: str
    lost: bool

    @property
    def seconds(self) -> float:
        return (self.end - self.start).total_seconds() if self.start and self.end else 0.0


def interruptions(run: RunDirectory, summary: Summary) -> list[Interruption]:
    """Oldest first."""
    pieces = [Interruption(**row) for rows in batches(run, summary, "gaps") for row in rows.to_pylist()]
    whole: list[Interruption] = []
    latest: dict[str, Interruption] = {}
    for piece in sorted(pieces, key=lambda gap: gap.start.timestamp() if gap.start else 0):
        earlier = latest.get(piece.cause)
        if earlier and piece.seconds and earlier.end == piece.start:
            earlier.end = piece.end
        else:
            whole.append(piece)
            latest[piece.cause] = piece
    return whole


def seconds_lost(gaps: list[Interruption]) -> float:
    """Time that two gaps cover counts once."""
    total, reached = 0.0, float("-inf")
    for gap in gaps:
        if gap.lost and gap.start and gap.end:
            total += max(0.0, gap.end.timestamp() - max(gap.start.timestamp(), reached))
            reached = max(reached, gap.end.timestamp())
    return total
