"""Read and rewrite the files of a stopped broker, since Kafka itself removes only whole segments, and in its own time.

A partition is a folder of segments, each named by its first offset and holding batches of records:
https://kafka.apache.org/documentation/#log. Kafka rebuilds a segment's indexes when it finds them missing.
"""

import re
from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import Any

from kafka.errors import CorruptRecordError
from kafka.record import MemoryRecords
from kafka.record.default_records import DefaultRecordBatchBuilder

from pipeline.store import files

KeyValue = tuple[bytes | None, bytes | None]

_OFFSET, _EPOCH = slice(0, 8), slice(12, 16)  # a batch's fields that the broker sets, outside the checksum


def partition_folders(broker_folder: Path | str, topic: str) -> list[Path]:
    alike = Path(broker_folder, "log").glob(f"{topic}-*")
    return sorted(path for path in alike if re.fullmatch(r"-\d+", path.name.removeprefix(topic)))


def records(partition: Path, since_ms: int = 0) -> Iterator[Any]:
    """A partition's records in order, from the first that is stamped `since_ms` or later."""
    begun = False
    for segment in _segments(partition):
        for batch, _ in _batches(segment):
            for record in batch if begun or batch.max_timestamp >= since_ms else ():
                if begun := begun or record.timestamp >= since_ms:
                    yield record


def rewrite(partition: Path, start: int | None, replacements: Mapping[int, KeyValue]) -> None:
    """Remove the records before the offset `start`, or all if it is None, and replace some others, by their offsets.

    Every record that stays keeps its offset, and so does the next to be written. An interruption harms nothing.
    """
    for leftover in [*partition.glob("*.deleted"), *partition.glob("*.cleaned")]:
        leftover.unlink()
    if not (segments := _segments(partition)):
        return
    if start is None:
        start = max((batch.next_offset for batch, _ in _batches(segments[-1])), default=_first_offset(segments[-1]))
        (last := partition / f"{start:020}.log").touch()
        segments = sorted({*segments, last})
    for segment, following in zip(segments, [*segments[1:], None], strict=True):
        end = _first_offset(following) if following else float("inf")
        if end <= start:
            _remove_indexes(segment)
            segment.unlink()
        elif _first_offset(segment) < start or any(_first_offset(segment) <= each < end for each in replacements):
            kept = b"".join(_edited(batch, data, start, replacements) for batch, data in _batches(segment))
            _remove_indexes(segment)
            files.write(str(segment), kept)


def _segments(partition: Path) -> list[Path]:
    """A compaction that was interrupted leaves its result as a swap file, which Kafka puts in place when it starts."""
    return sorted([*partition.glob("*.log"), *partition.glob("*.log.swap")])


def _first_offset(segment: Path) -> int:
    return int(segment.name.partition(".")[0])


def _remove_indexes(segment: Path) -> None:
    for index in segment.parent.glob(f"{_first_offset(segment):020}.*index*"):
        index.unlink()


def _batches(segment: Path) -> Iterator[tuple[Any, bytes]]:
    """Each batch with its bytes, up to the first that a crash left torn. Kafka cuts the log there too."""
    data, position = segment.read_bytes(), 0
    batches = MemoryRecords(data)
    try:
        while (batch := batches.next_batch()) and batch.validate_crc():
            yield batch, data[position : (position := position + batch.size_in_bytes)]
    except CorruptRecordError:
        return


def _edited(batch: Any, data: bytes, start: int, replacements: Mapping[int, KeyValue]) -> bytes:
    if batch.last_offset < start:
        return b""
    offsets = range(batch.base_offset, batch.next_offset)
    if batch.base_offset >= start and not any(offset in replacements for offset in offsets):
        return data
    producer = (batch.is_transactional, batch.producer_id, batch.producer_epoch, batch.base_sequence)
    builder = DefaultRecordBatchBuilder(batch.magic, batch.compression_type, *producer, batch_size=2**31)
    for record in batch:
        if record.offset >= start:
            key, value = replacements.get(record.offset, (record.key, record.value))
            builder.append(record.offset - batch.base_offset, record.timestamp, key, value, record.headers)
    built = builder.build()
    built[_OFFSET], built[_EPOCH] = data[_OFFSET], data[_EPOCH]
    return bytes(built)
