"""Cut a window's tables into messages that fit the results topic."""

from collections.abc import Iterator, Mapping
from hashlib import sha256

import msgspec
import pyarrow as pa

from transforms import ipc
from transforms.windows.wire import Outcome, Result


def results_of(
    run: str, window: int | None, outcome: Outcome, tables: Mapping[str, pa.Table], max_message_bytes: int
) -> list[Result]:
    room = max_message_bytes * 2 // 3  # base64 adds a third, and the rest of the message a little
    parts: list[dict[str, bytes]] = [{}]
    for name, table in tables.items():
        for encoded in _slices(table, room):
            if name in parts[-1] or (parts[-1] and sum(map(len, parts[-1].values())) + len(encoded) > room):
                parts.append({})
            parts[-1][name] = encoded
    attempt = sha256(msgspec.msgpack.encode(parts)).hexdigest()[:16]
    return [
        Result(run=run, window=window, attempt=attempt, part=index, parts=len(parts), outcome=outcome, tables=part)
        for index, part in enumerate(parts)
    ]


def _slices(table: pa.Table, room: int) -> Iterator[bytes]:
    """The table, encoded in pieces that fit. One that is far too large is halved without trying."""
    if table.nbytes <= 3 * room or len(table) == 1:
        encoded = ipc.to_bytes(table)
        if len(encoded) <= room or len(table) == 1:
            yield encoded
            return
    yield from _slices(table.slice(0, len(table) // 2), room)
    yield from _slices(table.slice(len(table) // 2), room)
