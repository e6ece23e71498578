"""Parse and classify records from the posts topic, a batch at a time."""

from collections import Counter
from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass, field
from typing import Self

import msgspec
import numpy as np
import pyarrow as pa

from policy_state.arrays import Bools, Ints
from policy_state.sampling import hash_texts
from transforms import ipc
from transforms.classify.analyser import Analyser
from transforms.featurise import analysed
from transforms.parse.records import Unusable, parse_record
from transforms.posts import Deletion, Loss, Post, Rejected, post_table
from transforms.windows.wire import MAX_PAYLOAD_BYTES, RecordKey, Seal

_KEPT_OF_A_REJECT = 1 << 16
_read_mark = msgspec.json.Decoder(RecordKey).decode


class Note(msgspec.Struct, omit_defaults=True):
    """What a record held apart from posts. An empty note stands for a record that was skipped."""

    window: int
    serial: int
    rejected: Rejected | None = None
    deletions: list[Deletion] = []
    losses: list[Loss] = []
    active: list[str] = []


class _Encoded(msgspec.Struct):
    posts: bytes
    notes: list[Note]
    seals: list[Seal]
    strays: list[Rejected]


@dataclass
class Arrivals:
    """Records of any windows. `posts` is featurised, plus `serial`, `id_hash`, `why`, `raw` and `clock`."""

    posts: pa.Table
    notes: list[Note] = field(default_factory=list)
    seals: list[Seal] = field(default_factory=list)
    strays: list[Rejected] = field(default_factory=list)  # records that name no window

    def __bool__(self) -> bool:
        return bool(len(self.posts) or self.notes or self.seals)

    def to_bytes(self) -> bytes:
        return msgspec.msgpack.encode(_Encoded(ipc.to_bytes(self.posts), self.notes, self.seals, self.strays))

    @classmethod
    def from_bytes(cls, data: bytes) -> Self:
        encoded = msgspec.msgpack.decode(data, type=_Encoded)
        return cls(ipc.from_bytes(encoded.posts), encoded.notes, encoded.seals, encoded.strays)

    @classmethod
    def join(cls, parts: Sequence["Arrivals"]) -> Self:
        return cls(
            pa.concat_tables(part.posts for part in parts),
            [note for part in parts for note in part.notes],
            [seal for part in parts for seal in part.seals],
        )

    def where(self, wanted: Callable[[Ints], Bools]) -> "Arrivals":
        """Those whose window passes the test."""
        notes = wanted(np.array([note.window for note in self.notes], np.int64))
        seals = wanted(np.array([seal.window for seal in self.seals], np.int64))
        posts = wanted(self.posts["window"].to_numpy())
        return Arrivals(
            self.posts if posts.all() else self.posts.filter(posts),
            [self.notes[index] for index in np.flatnonzero(notes)],
            [self.seals[index] for index in np.flatnonzero(seals)],
        )

    def records(self) -> Counter[int]:
        """How many distinct records each window has here."""
        noted = np.array([(note.window, note.serial) for note in self.notes], np.int64).reshape(-1, 2)
        windows = np.concatenate([self.posts["window"].to_numpy(), noted[:, 0]])
        serials = np.concatenate([self.posts["serial"].to_numpy(), noted[:, 1]])
        counts = pa.table([windows, serials], ["window", "serial"]).group_by("window", use_threads=False)
        rows = counts.aggregate([("serial", "count_distinct")]).to_pylist()
        return Counter({row["window"]: row["serial_count_distinct"] for row in rows})


def parse_arrivals(
    records: Iterable[tuple[bytes | None, bytes | None]], analyser: Analyser, *, terms: bool
) -> Arrivals:
    posts: list[Post] = []
    marks: list[RecordKey] = []
    payloads: list[bytes] = []
    arrivals = Arrivals(pa.table({}))
    for key, value in records:
        raw = value or b""
        try:
            mark = _read_mark(key or b"")
            if mark.type == "seal":
                arrivals.seals.append(msgspec.json.decode(raw, type=Seal))
                continue
        except (msgspec.DecodeError, UnicodeError, RecursionError) as error:
            arrivals.strays.append(reject("posts topic", f"no connector's mark or seal: {error}", raw))
            continue
        found, note = _parse(mark, raw)
        if note:
            arrivals.notes.append(note)
        for post in found:
            posts.append(post._replace(text=mark.text) if mark.text and not post.text else post)
            marks.append(mark)
            payloads.append(raw)
    table = post_table(posts)
    for name, values, kind in [
        ("window", [mark.window for mark in marks], pa.int64()),
        ("serial", [mark.serial for mark in marks], pa.int64()),
        ("id_hash", hash_texts(post.id for post in posts), pa.uint64()),
        ("clock", [mark.time for mark in marks], pa.int64()),
        ("why", [mark.why for mark in marks], pa.string()),
        ("raw", [raw.decode(errors="backslashreplace") for raw in payloads], pa.string()),
    ]:
        table = table.append_column(name, pa.array(values, kind))
    arrivals.posts = analysed(table, analyser, terms=terms)
    return arrivals


def reject(place: str, reason: str, raw: bytes) -> Rejected:
    return Rejected(place, reason, raw[:_KEPT_OF_A_REJECT].decode(errors="backslashreplace"))


def _parse(mark: RecordKey, raw: bytes) -> tuple[list[Post], Note | None]:
    try:
        if mark.type == "active":
            return [], Note(mark.window, mark.serial, active=msgspec.json.decode(raw, type=list[str]))
        if mark.why == "oversize" or len(raw) > MAX_PAYLOAD_BYTES:
            raise Unusable(f"the payload is larger than {MAX_PAYLOAD_BYTES >> 20} MiB")
        found = parse_record(raw)
    except (Unusable, msgspec.DecodeError, UnicodeError) as error:
        place = f"posts topic, window {mark.window}, record {mark.serial}"
        return [], Note(mark.window, mark.serial, rejected=reject(place, str(error), raw))
    posts = [item for item in found if isinstance(item, Post)]
    if posts and len(posts) == len(found):
        return posts, None
    deletions = [item for item in found if isinstance(item, Deletion)]
    losses = [Loss(item.time or mark.time, item.cause) for item in found if isinstance(item, Loss)]
    return posts, Note(mark.window, mark.serial, deletions=deletions, losses=losses)
