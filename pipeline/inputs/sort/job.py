"""What every stage of one replay needs to know, and the marks by which the launcher follows its progress."""

import uuid
from collections import defaultdict
from collections.abc import Sequence
from dataclasses import dataclass

from pipeline.config.reading import ReplayOptions
from pipeline.inputs.pieces import Piece, plan
from pipeline.store import files

_BYTES_PER_BUCKET = 64 << 20
_MAX_BUCKETS = 256


@dataclass(frozen=True, kw_only=True)
class SortJob:
    pieces: list[Piece]
    reading: ReplayOptions
    window_seconds: int
    scratch: str

    @property
    def size(self) -> int:
        return sum(piece.size for piece in self.pieces)

    @property
    def buckets(self) -> int:
        """How many groups ids are split into, so that one group's fit in memory."""
        return min(_MAX_BUCKETS, 1 + self.size // _BYTES_PER_BUCKET)

    def path(self, *names: str) -> str:
        return files.join(self.scratch, *names)

    def mark(self, stage: str, share: float) -> None:
        """Workers may be other processes or machines, so they report through the scratch folder."""
        files.write(self.path("progress", f"{stage}_{share:.6f}_{uuid.uuid4().hex}"), b"", durable=False)

    def progress(self) -> dict[str, float]:
        done: dict[str, float] = defaultdict(float)
        for name in files.names(self.path("progress")):
            stage, share, _ = name.split("_")
            done[stage] += float(share)
        return done


def plan_job(paths: Sequence[str], reading: ReplayOptions, window_seconds: int, scratch: str) -> SortJob:
    reading.period()
    return SortJob(
        pieces=plan(paths, reading, scratch), reading=reading, window_seconds=window_seconds, scratch=scratch
    )
