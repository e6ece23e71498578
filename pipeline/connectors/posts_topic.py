"""The connector's side of the posts topic: write records and seals, and find where an earlier connector stopped."""

import time
from contextlib import closing, suppress
from dataclasses import dataclass
from typing import Any

import msgspec
from kafka import KafkaConsumer, TopicPartition

from pipeline.broker import clients
from pipeline.broker.clients import confirm, read_until
from pipeline.config.kafka import KafkaSettings
from transforms.windows.wire import RecordKey, Seal

_UNACKNOWLEDGED_RECORDS = 20_000
_RECORDS_PER_PARTITION_TURN = 200  # runs of records on one partition batch and compress better


@dataclass(frozen=True)
class Tail:
    """The end of the topic."""

    seal: Seal | None  # the latest
    unsealed: list[int]  # the partitions that it did not reach
    orphans: int  # records of the window after it
    timestamp: int  # the latest Kafka timestamp


def read_tail(kafka: KafkaSettings, topic: str) -> Tail:
    with closing(clients.consumer(kafka, topic)) as reader, clients.explained(kafka):
        ends = {part.partition: _since_last_seal(reader, part) for part in sorted(reader.assignment())}
    seal = max((end.seal for end in ends.values() if end.seal), key=lambda seal: seal.window, default=None)
    timestamp = max(end.timestamp for end in ends.values())
    if seal is None:
        return Tail(None, [], 0, timestamp)
    unsealed = [partition for partition, end in ends.items() if not end.seal or end.seal.window < seal.window]
    orphans = {serial for end in ends.values() for window, serial in end.records if window == seal.window + 1}
    return Tail(seal, unsealed, len(orphans), timestamp)


@dataclass
class _PartitionEnd:
    seal: Seal | None
    records: list[tuple[int, int]]  # the window and serial of each after the seal
    timestamp: int


def _since_last_seal(reader: KafkaConsumer, partition: TopicPartition) -> _PartitionEnd:
    """Read backwards, in steps that grow."""
    reader.assign([partition])
    first, stop = reader.beginning_offsets([partition])[partition], reader.end_offsets([partition])[partition]
    end, step = _PartitionEnd(None, [], 0), 16
    while stop > first:
        start = max(first, stop - step)
        for record in reversed(_between(reader, partition, start, stop)):
            end.timestamp = max(end.timestamp, record.timestamp)
            with suppress(msgspec.DecodeError, UnicodeError):  # the pipeline rejects and counts these
                mark = msgspec.json.decode(record.key or b"", type=RecordKey)
                if mark.type == "seal":
                    end.seal = msgspec.json.decode(record.value or b"", type=Seal)
                    return end
                end.records.append((mark.window, mark.serial))
        stop, step = start, min(8 * step, _UNACKNOWLEDGED_RECORDS)
    return end


def _between(reader: KafkaConsumer, partition: TopicPartition, start: int, stop: int) -> list[Any]:
    reader.seek(partition, start)
    return [record for record in read_until(reader, partition, stop) if record.offset < stop]


class PostsWriter:
    """Nothing is sealed before all that came earlier is acknowledged."""

    def __init__(self, kafka: KafkaSettings, topic: str, tail: Tail) -> None:
        self._kafka, self._topic = kafka, topic
        self._producer = clients.producer(kafka)
        self._sent: list[Any] = []
        self._timestamp = tail.timestamp
        # From the clock, so that a dying connector's last records never share a number with its successor's.
        self._serial = time.time_ns() // 1000
        self.count = tail.orphans
        if tail.seal:
            self._write_seal(tail.seal, tail.unsealed)

    def write(self, value: bytes, **mark: Any) -> None:
        self._serial += 1
        self.count += 1
        partition = self._serial // _RECORDS_PER_PARTITION_TURN % self._kafka.partitions
        self._send(partition, RecordKey(serial=self._serial, **mark), value, self._stamp())
        if len(self._sent) >= _UNACKNOWLEDGED_RECORDS:
            self.flush()

    def seal(self, **fields: Any) -> None:
        self.flush()
        seal = Seal(count=self.count, partitions=self._kafka.partitions, sealed_at=self._stamp(), **fields)
        self._write_seal(seal, list(range(self._kafka.partitions)))
        self.count = 0
        self._serial += _RECORDS_PER_PARTITION_TURN  # so that quiet windows take turns too

    def flush(self) -> None:
        sent, self._sent = self._sent, []
        confirm(self._kafka, self._producer, sent)

    def close(self) -> None:
        clients.abandon(self._producer)

    def _write_seal(self, seal: Seal, partitions: list[int]) -> None:
        for partition in partitions:
            value = msgspec.json.encode(msgspec.structs.replace(seal, partition=partition))
            self._send(partition, RecordKey(type="seal", window=seal.window), value, seal.sealed_at)
        self.flush()

    def _send(self, partition: int, mark: RecordKey, value: bytes, timestamp: int) -> None:
        key = msgspec.json.encode(mark)
        with clients.explained(self._kafka):
            self._sent.append(self._producer.send(self._topic, value, key, partition=partition, timestamp_ms=timestamp))

    def _stamp(self) -> int:
        """Never decreases, because a restarted pipeline finds its place by timestamp."""
        self._timestamp = max(self._timestamp, time.time_ns() // 1_000_000)
        return self._timestamp
