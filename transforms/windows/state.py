"""Where a chooser keeps its state between blocks: three cells that Beam provides, or plain lists without it.

The loop is stored as a snapshot, cut into compressed pieces of bounded size, plus the steps that it has taken since.
"""

from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass, field
from hashlib import sha256
from itertools import groupby
from typing import Any, NamedTuple, Self

import msgspec
import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
import zstandard

from policy_state import snapshot
from policy_state.arrays import Bools, Hashes
from policy_state.errors import EarshotError
from policy_state.feedback import Answers, Observation, Steering
from transforms.classify.analyser import Analyser
from transforms.loop import Found, Loop

_PIECE_BYTES = 2 << 20
_FAST_LEVEL = -3  # of Zstandard
_ORDER_BYTES = 8  # bags are unordered, so each piece starts with its blob's number and its own
_RECENT_IDS = 250_000  # so that a post delivered again earns nothing. The archiver catches older ones


class _Bag(list[bytes]):
    add = list.append

    def read(self) -> list[bytes]:
        return list(self)


class _ValueInMemory(list[bytes]):
    def read(self) -> bytes | None:
        return self[0] if self else None

    def write(self, value: bytes) -> None:
        self[:] = [value]


@dataclass
class State:
    """Beam's value state and two of its bags, or stand-ins for them."""

    head: Any = field(default_factory=_ValueInMemory)  # the little that every block needs
    pending: Any = field(default_factory=_Bag)  # blocks that cannot be used yet
    loop: Any = field(default_factory=_Bag)


class Chosen(NamedTuple):
    """The follow set for a window."""

    window: int
    accounts: list[str]
    amendment: str | None = None

    @classmethod
    def by(cls, loop: Loop) -> Self:
        assert loop.choice is not None
        return cls(loop.choice.window, loop.choice.accounts, loop.orders.amendment)


@dataclass(frozen=True)
class Step:
    """One live window's change to the loop. It is far smaller than the state, and can be taken again."""

    seen: Observation
    ids: Hashes  # of the window's posts
    sealed_at: int

    def learn(self, loop: Loop) -> Found:
        loop.recent_ids = np.concatenate([loop.recent_ids, self.ids])[-max(_RECENT_IDS, len(self.ids)) :]
        loop.sealed_at = self.sealed_at
        return loop.learn(self.seen)

    def to_bytes(self) -> bytes:
        arrays = {name: value for name, value in vars(self.seen).items() if isinstance(value, np.ndarray)}
        plain = {name: value for name, value in vars(self.seen).items() if name not in arrays}
        if answers := plain.pop("answers"):
            arrays |= {f"answers.{name}": array for name, array in answers._asdict().items()}
        return snapshot.pack({"seen": plain, "sealed_at": self.sealed_at}, arrays | {"ids": self.ids})

    @classmethod
    def from_bytes(cls, data: bytes) -> Self:
        header, arrays = snapshot.unpack(data)
        ids = arrays.pop("ids")
        parts = [arrays.pop(f"answers.{name}") for name in Answers._fields if f"answers.{name}" in arrays]
        seen = Observation(**header["seen"] | arrays, answers=Answers(*parts) if parts else None)
        return cls(seen, ids, header["sealed_at"])


def is_recent(loop: Loop, ids: Hashes) -> Bools:
    """Which of these posts the loop has already learned from."""
    recent = pa.array(loop.recent_ids)
    return np.isin(ids, recent.filter(pc.is_in(recent, value_set=pa.array(ids))).to_numpy())


class Revision(msgspec.Struct, frozen=True):
    """Identifies the loop as it is stored, by a digest of its history.

    A counter would not do: a retried bundle may reach the same count differently.
    """

    digest: str = ""
    steps: int = 0


class LoopKeeper:
    """Keeps the loop in a bag of state, and a copy in memory for as long as that copy is the stored one.

    `start` gives the loop of a job that has no state yet. `save` is handed each snapshot that should outlive the job.
    """

    def __init__(self, start: Callable[[Analyser], Loop], save: Callable[[Loop, bytes], None] | None = None) -> None:
        self.start, self._save = start, save
        self._copy: tuple[Revision, Loop] | None = None

    def take(self, state: State, revision: Revision) -> Loop:
        """The loop at this revision, to be changed and then `put_back`.

        Until then there is no copy, because a failed bundle rolls back Beam's state but not memory.
        """
        copy, self._copy = self._copy, None
        return copy[1] if copy and copy[0] == revision else restore(state)

    def put_back(self, loop: Loop, revision: Revision) -> None:
        self._copy = revision, loop

    def snapshot(self, state: State, loop: Loop, *, lasting: bool = False) -> Revision:
        """Store the whole loop, in place of the last snapshot and its steps."""
        encoded = loop.to_bytes()
        if lasting and self._save:
            self._save(loop, encoded)
        state.loop.clear()
        return _append(state, Revision(steps=-1), encoded)

    def add_step(self, state: State, revision: Revision, step: Step) -> Revision:
        """Store only one window's change. That will not do if an order was received or obeyed in it."""
        return _append(state, revision, step.to_bytes())


def restore(state: State) -> Loop:
    """The stored loop: its snapshot, and then each step taken again."""
    blobs = _blobs(state.loop.read())
    loop = Loop.from_bytes(next(blobs))
    for step in map(Step.from_bytes, blobs):
        step.learn(loop)
        loop.open(step.seen.window + 1, Steering(pinned=loop.listener.pinned))
    return loop


def require_topic(loop: Loop, analyser: Analyser) -> None:
    """Refuse to go on with a topic whose files have changed under the study."""
    if loop.topic and not analyser.is_known_as(loop.topic):
        raise EarshotError(
            "This worker finds another topic than the study's: a model, examples or scorer file has changed. "
            "Put the file back, and change the topic with `earshot amend`."
        )
    loop.topic = loop.topic and analyser.fingerprint


def _append(state: State, revision: Revision, blob: bytes) -> Revision:
    """Add a snapshot or a step. Most accounts have never been followed, so their rows compress to almost nothing."""
    number, digest = revision.steps + 1, sha256(revision.digest.encode())
    compress = zstandard.ZstdCompressor(_FAST_LEVEL).compress
    for index, start in enumerate(range(0, len(blob), _PIECE_BYTES)):
        piece = compress(memoryview(blob)[start : start + _PIECE_BYTES])
        state.loop.add(number.to_bytes(4) + index.to_bytes(4) + piece)
        digest.update(piece)
    return Revision(digest.hexdigest(), number)


def _blobs(pieces: Iterable[bytes]) -> Iterator[bytes]:
    ordered = sorted(pieces, key=lambda piece: piece[:_ORDER_BYTES])
    for _, group in groupby(ordered, key=lambda piece: piece[:4]):
        parts = [piece[_ORDER_BYTES:] for piece in group]
        is_compressed = parts[0].startswith(zstandard.FRAME_HEADER)  # not in a savepoint of 0.2.0
        yield b"".join(map(zstandard.decompress, parts) if is_compressed else parts)
