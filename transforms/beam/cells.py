"""The loop in Beam's state: a snapshot cut into bounded cells, plus the steps taken since."""

from collections.abc import Iterable, Iterator
from hashlib import sha256
from itertools import groupby
from typing import Any

import msgspec

from transforms.loop import Loop
from transforms.windows.closing import Step

CELL_BYTES = 2 << 20
_ORDER_BYTES = 8  # bags are unordered, so each cell starts with its blob's number and its own


class Version(msgspec.Struct, frozen=True):
    """Names a state by its history. A counter would not do: a retried bundle may reach the same count differently."""

    digest: str = ""
    steps: int = 0


def store_snapshot(bag: Any, encoded: bytes) -> Version:
    bag.clear()
    return _append(bag, Version(steps=-1), encoded)


def store_step(bag: Any, version: Version, step: Step) -> Version:
    return _append(bag, version, step.to_bytes())


def restore(cells: Iterable[bytes]) -> Loop:
    blobs = _blobs(cells)
    loop = Loop.from_bytes(next(blobs))
    for blob in blobs:
        Step.from_bytes(blob).take(loop)
    return loop


def _append(bag: Any, version: Version, blob: bytes) -> Version:
    number = version.steps + 1
    for index, start in enumerate(range(0, len(blob), CELL_BYTES)):
        bag.add(number.to_bytes(4) + index.to_bytes(4) + blob[start : start + CELL_BYTES])
    digest = sha256(version.digest.encode())
    digest.update(blob)
    return Version(digest.hexdigest(), number)


def _blobs(cells: Iterable[bytes]) -> Iterator[bytes]:
    ordered = sorted(cells, key=lambda cell: cell[:_ORDER_BYTES])
    for _, group in groupby(ordered, key=lambda cell: cell[:4]):
        yield b"".join(memoryview(cell)[_ORDER_BYTES:] for cell in group)
