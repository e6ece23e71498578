"""Close one live window: what the policy may learn from it, and what the run directory keeps of it."""

from collections import defaultdict
from dataclasses import dataclass
from typing import Self

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from pipeline.store.ledger import Ledger, captured_posts
from pipeline.store.tables import table_of
from policy_state import snapshot
from policy_state.arrays import Hashes
from policy_state.errors import EarshotError
from policy_state.window import Observation, Steering
from transforms.classify.analyser import Analyser
from transforms.featurise import distinct
from transforms.loop import Found, Loop
from transforms.messages import Messages
from transforms.posts import MICROSECONDS
from transforms.windows.arrivals import Arrivals
from transforms.windows.wire import Gap, Outcome, Seal


@dataclass(frozen=True)
class Step:
    """One window's change to the loop. It is far smaller than the state, and taking it again gives the same state."""

    seen: Observation
    steering: Steering
    ids: Hashes
    sealed_at: int

    def take(self, loop: Loop) -> Found:
        loop.recent_ids, loop.sealed_at = self.ids, self.sealed_at
        return loop.advance(self.seen, self.steering)

    def to_bytes(self) -> bytes:
        arrays = {name: value for name, value in vars(self.seen).items() if isinstance(value, np.ndarray)}
        plain = {name: value for name, value in vars(self.seen).items() if name not in arrays}
        header = {"seen": plain, "steering": vars(self.steering), "sealed_at": self.sealed_at}
        return snapshot.pack(header, arrays | {"ids": self.ids})

    @classmethod
    def from_bytes(cls, data: bytes) -> Self:
        header, arrays = snapshot.unpack(data)
        ids = arrays.pop("ids")
        return cls(Observation(**header["seen"] | arrays), Steering(**header["steering"]), ids, header["sealed_at"])


class Closing:
    """Closes one window: first its `step` for the policy, so that the next set need not wait, then its `tables`."""

    def __init__(self, loop: Loop, arrivals: Arrivals, analyser: Analyser, steering: Steering) -> None:
        assert loop.choice is not None
        self._choice, self._analyser, self._arrivals = loop.choice, analyser, arrivals
        self._length = loop.rules.window_seconds
        window = loop.choice.window
        self._seal = seal = arrivals.seals[0] if arrivals.seals else None
        if seal and seal.window_seconds != self._length:
            raise EarshotError(
                f"The connector seals windows of {seal.window_seconds}s; the study's are {self._length}s."
            )
        self._notes = list({note.serial: note for note in sorted(arrivals.notes, key=lambda n: n.serial)}.values())
        self._shortfall = _shortfall(seal, arrivals.records()[window])
        self._seconds = _seconds_watched(seal) if seal else {}

        posts = distinct(arrivals.posts, then_by="serial")
        ids = posts["id_hash"].to_numpy()
        again = np.isin(ids, loop.recent_ids)
        self._messages = Messages(posts.filter(~again) if again.any() else posts)
        on_time = np.flatnonzero(pc.not_equal(self._messages.table["why"], "late").to_numpy())
        trusted = seal is not None and self._shortfall is None
        followed = [account for account, seconds in self._seconds.items() if trusted and 2 * seconds >= self._length]
        deaf = sum(gap.end - gap.start for gap in seal.gaps if gap.lost) / MICROSECONDS if seal else self._length
        seen = loop.summarise(
            self._messages,
            on_time,
            analyser,
            window=window,
            followed=followed,
            active=[*self._messages.authors(on_time), *(account for note in self._notes for account in note.active)],
            sample_rate=seal.sample_rate if seal and trusted and 2 * deaf <= self._length else 0.0,
        )
        self.step = Step(seen, steering, ids, seal.sealed_at if seal else loop.sealed_at)
        self.is_final = bool(seal and seal.final)

    def tables(self, found: Found) -> dict[str, pa.Table]:
        posts, window = self._messages.table, self._choice.window
        on_topic = self._messages.on_topic(np.arange(len(posts)), self._analyser)
        ledger = Ledger(self._length)
        ledger.note_window(self._choice, self.step.seen, on_topic, self._seconds)
        ledger.note_found(window + 1, found)
        # A late post is filed under the window that it happened in.
        true_window = pc.coalesce(pc.divide(posts["clock"], self._length * MICROSECONDS), posts["window"])
        windows = pc.if_else(pc.equal(posts["why"], "late"), true_window, posts["window"])
        posts = posts.set_column(posts.schema.get_field_index("window"), "window", windows)
        return ledger.tables() | {
            "posts": captured_posts(posts, on_topic, self._length),
            "gaps": table_of("gaps", [(gap.start, gap.end, gap.cause, gap.lost) for gap in self._gaps()]),
            "rejected": table_of("rejected", [note.rejected for note in self._notes if note.rejected]),
            "deletions": table_of("deletions", [deletion for note in self._notes for deletion in note.deletions]),
        }

    def outcome(self) -> Outcome:
        return Outcome(
            final=self.is_final,
            sealed_at=self.step.sealed_at,
            requested=len(self._choice.accounts),
            applied=len(self.step.seen.followed),
            duplicates=len(self._arrivals.posts) - len(self._messages),
            skipped=sum(not (note.rejected or note.deletions or note.losses or note.active) for note in self._notes),
            last_event=pc.max(self._arrivals.posts["clock"]).as_py(),
        )

    def _gaps(self) -> list[Gap]:
        start = self._choice.window * self._length * MICROSECONDS
        losses = [loss for note in self._notes for loss in note.losses]
        gaps = [Gap(loss.time or start, loss.time or start, loss.cause) for loss in losses]
        if self._shortfall:
            gaps.append(Gap(start, start + self._length * MICROSECONDS, self._shortfall))
        return sorted([*gaps, *(self._seal.gaps if self._seal else [])], key=lambda gap: gap.start)


def _shortfall(seal: Seal | None, records: int) -> str | None:
    if seal is None:
        return "incomplete: the window's seal never reached the pipeline"
    if records < seal.count:
        return f"incomplete: {records} of the window's {seal.count} records reached the pipeline"
    return None


def _seconds_watched(seal: Seal) -> dict[str, float]:
    seconds: dict[str, float] = defaultdict(float)
    for group in seal.watched:
        length = sum(end - start for start, end in group.spans) / MICROSECONDS
        for account in group.accounts:
            seconds[account] = min(seconds[account] + length, seal.window_seconds)
    return dict(seconds)
