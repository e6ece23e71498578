"""Parse the records of a study's posts topic into blocks.

What is not a post, such as a seal, travels in the block's label.
"""

from collections import Counter
from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass
from typing import Self

import msgspec
import numpy as np
import pyarrow as pa

from policy_state.accounts import hash_texts
from policy_state.arrays import Bools, Ints
from transforms.blocks import label_of, labelled
from transforms.parse.completion import identity
from transforms.parse.platforms import Item
from transforms.parse.problems import Unusable
from transforms.parse.records import BlockBuilder, read_items, rejected
from transforms.posts import Deletion, Loss, Post, Profile, Rejected, with_added_words
from transforms.windows.orders import Order
from transforms.windows.wire import MAX_PAYLOAD_BYTES, RecordKey, Seal

_KEPT_OF_A_REJECT = 1 << 16
_UNDECODABLE = (msgspec.DecodeError, UnicodeError, RecursionError)
_read_key = msgspec.json.Decoder(RecordKey).decode


class Note(msgspec.Struct, omit_defaults=True):
    """What one record of the topic held other than posts. If nothing, it still counts towards its window's seal."""

    window: int
    serial: int
    rejected: Rejected | None = None
    deletions: list[Deletion] = []
    losses: list[Loss] = []
    profiles: list[Profile] = []
    active: list[str] = []

    @property
    def is_empty(self) -> bool:
        return not (self.rejected or self.deletions or self.losses or self.profiles or self.active)


class Notices(msgspec.Struct):
    """The label of a live block: all that its records held other than posts."""

    notes: list[Note] = []
    seals: list[Seal] = []
    orders: list[tuple[int, Order]] = []  # each with the number of `seals` that came before it
    strays: list[Rejected] = []  # records that name no window


@dataclass
class Arrivals:
    """Some records of the posts topic, parsed: a block's posts, and its label decoded.

    Its posts also have `id_hash`, their record's `raw` payload, whether that `has_profiles`, and from its key
    `window`, `serial`, `clock`, `why` and `late`.
    """

    posts: pa.Table
    notices: Notices

    def __bool__(self) -> bool:
        return bool(len(self.posts) or self.notices.notes or self.notices.seals)

    @classmethod
    def of(cls, block: pa.Table) -> Self:
        notices = label_of(block, Notices)
        assert notices is not None, "the blocks must come from ParsePosts(sealed=True)"
        return cls(labelled(block, Notices()), notices)

    def to_block(self) -> pa.Table:
        return labelled(self.posts, self.notices)

    @classmethod
    def join(cls, parts: Sequence["Arrivals"]) -> Self:
        notes = [note for part in parts for note in part.notices.notes]
        seals = [seal for part in parts for seal in part.notices.seals]
        return cls(pa.concat_tables(part.posts for part in parts), Notices(notes, seals))

    def where(self, wanted: Callable[[Ints], Bools]) -> "Arrivals":
        """The posts, notes and seals whose window passes the test."""
        notes, seals = self.notices.notes, self.notices.seals
        kept_notes = np.flatnonzero(wanted(np.array([note.window for note in notes], np.int64)))
        kept_seals = np.flatnonzero(wanted(np.array([seal.window for seal in seals], np.int64)))
        posts = wanted(self.posts["window"].to_numpy())
        return Arrivals(
            self.posts if posts.all() else self.posts.filter(posts),
            Notices([notes[index] for index in kept_notes], [seals[index] for index in kept_seals]),
        )

    def records(self) -> Counter[int]:
        """How many distinct records each window has here."""
        noted = np.array([(note.window, note.serial) for note in self.notices.notes], np.int64).reshape(-1, 2)
        windows = np.concatenate([self.posts["window"].to_numpy(), noted[:, 0]])
        serials = np.concatenate([self.posts["serial"].to_numpy(), noted[:, 1]])
        counts = pa.table([windows, serials], ["window", "serial"]).group_by("window", use_threads=False)
        rows = counts.aggregate([("serial", "count_distinct")]).to_pylist()
        return Counter({row["window"]: row["serial_count_distinct"] for row in rows})


def parse_arrivals(records: Iterable[tuple[bytes | None, bytes | None]]) -> Arrivals:
    """Read the (key, value) records of a posts topic."""
    builder, notices = BlockBuilder(), Notices()
    keys: list[RecordKey] = []
    payloads: list[bytes] = []
    for encoded_key, value in records:
        raw = value or b""
        try:
            key = _read_key(encoded_key or b"")
            if key.type == "seal":
                notices.seals.append(msgspec.json.decode(raw, type=Seal))
            elif key.type == "order":
                notices.orders.append((len(notices.seals), msgspec.json.decode(raw, type=Order)))
        except _UNDECODABLE as error:
            notices.strays.append(reject("posts topic", f"not a record key, a seal or an order: {error}", raw))
            continue
        if key.type == "payload":
            builder.add(len(keys), _items(key, raw), raw)
            keys.append(key)
            payloads.append(raw)
        elif key.type == "active":
            notices.notes.append(_note_of_active(key, raw))
    notices.notes += [_note(keys[position], items, payloads[position]) for position, items, _ in builder.asides]
    posts = builder.posts()
    keys = [keys[position] for position in builder.origins]
    identities = map(identity, posts["id"].to_pylist(), posts["author"].to_pylist())
    for name, values, kind in [
        ("window", [key.window for key in keys], pa.int64()),
        ("serial", [key.serial for key in keys], pa.int64()),
        ("id_hash", hash_texts(identities), pa.uint64()),
        ("clock", [key.time for key in keys], pa.int64()),
        ("why", [key.why for key in keys], pa.string()),
        ("late", [key.late or key.why == "late" for key in keys], pa.bool_()),
        ("raw", _texts([payloads[position] for position in builder.origins]), pa.string()),
        ("has_profiles", np.isin(builder.origins, builder.with_profiles), pa.bool_()),
    ]:
        posts = posts.append_column(name, pa.array(values, kind))
    return Arrivals(posts, notices)


def reject(place: str, reason: object, raw: bytes) -> Rejected:
    return rejected(place, reason, raw, _KEPT_OF_A_REJECT)


def _texts(payloads: list[bytes]) -> pa.Array:
    try:
        return pa.array(payloads, pa.binary()).cast(pa.string())
    except pa.ArrowInvalid:  # a field that no reader decodes may hold anything
        return pa.array([raw.decode(errors="backslashreplace") for raw in payloads])


def _items(key: RecordKey, raw: bytes) -> Sequence[Item]:
    if key.why == "oversize" or len(raw) > MAX_PAYLOAD_BYTES:
        return [Unusable(f"the payload is larger than {MAX_PAYLOAD_BYTES >> 20} MiB, or than the broker allows")]
    if not (key.text or key.attached):
        return read_items(raw)
    added = key.text, key.attached, key.attached_from
    return [with_added_words(item, *added) if isinstance(item, Post) else item for item in read_items(raw)]


def _note(key: RecordKey, items: Sequence[Item], raw: bytes) -> Note:
    place = f"posts topic, window {key.window}, record {key.serial}"
    return Note(
        key.window,
        key.serial,
        rejected=next((reject(place, item, raw) for item in items if isinstance(item, Unusable)), None),
        deletions=[item for item in items if isinstance(item, Deletion)],
        losses=[Loss(item.time or key.time, item.cause) for item in items if isinstance(item, Loss)],
        profiles=[item for item in items if isinstance(item, Profile)],
    )


def _note_of_active(key: RecordKey, raw: bytes) -> Note:
    try:
        return Note(key.window, key.serial, active=msgspec.json.decode(raw, type=list[str]))
    except _UNDECODABLE as error:
        return _note(key, [Unusable(str(error))], raw)
