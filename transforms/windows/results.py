"""Cut a window's tables into messages that fit the results topic."""

from collections.abc import Iterator, Mapping
from hashlib import sha256

import msgspec
import pyarrow as pa

from transforms import ipc
from transforms.windows.wire import Outcome, Result

_PART_BYTES = 2 << 20  # base64 adds a third, and a part may hold twice this


def results_of(run: str, window: int | None, outcome: Outcome, tables: Mapping[str, pa.Table]) -> list[Result]:
    parts: list[dict[str, bytes]] = [{}]
    for name, table in tables.items():
        for rows in _slices(table):
            if name in parts[-1] or sum(map(len, parts[-1].values())) > _PART_BYTES:
                parts.append({})
            parts[-1][name] = ipc.to_bytes(rows)
    attempt = sha256(msgspec.msgpack.encode(parts)).hexdigest()[:16]
    return [
        Result(run=run, window=window, attempt=attempt, part=index, parts=len(parts), outcome=outcome, tables=part)
        for index, part in enumerate(parts)
    ]


def _slices(table: pa.Table) -> Iterator[pa.Table]:
    if table.nbytes > _PART_BYTES and len(table) > 1:
        yield from _slices(table.slice(0, len(table) // 2))
        yield from _slices(table.slice(len(table) // 2))
    elif len(table):
        yield table
