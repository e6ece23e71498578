"""The connector's side of Kafka: find where the last one stopped, write records, seals and orders, read follow sets."""

import logging
import statistics
import time
from collections.abc import Callable, Iterator
from contextlib import suppress
from dataclasses import dataclass, field
from datetime import timedelta
from typing import Any, TypeVar

import msgspec
from kafka import KafkaConsumer, TopicPartition
from msgspec.structs import replace

from pipeline.broker import clients
from pipeline.broker.clients import confirm, read_until
from pipeline.config.kafka import KafkaSettings
from pipeline.config.settings import Settings
from pipeline.store import files
from pipeline.store.orders import order_names, read_order
from policy_state.errors import EarshotError
from transforms.windows.orders import Order, in_run
from transforms.windows.wire import Control, RecordKey, Seal

S = TypeVar("S", bound=Settings)

_log = logging.getLogger(__name__)

_ACCOUNTS_PER_RECORD = 1000
_UNACKNOWLEDGED_RECORDS = 20_000
# Runs of records on one partition batch and compress better. A run should fit one batch, since kafka-python wakes its
# sender for every record that it adds to a second.
_RECORDS_PER_PARTITION_TURN = 1000
_LINGER_MS = 250  # a seal flushes, so this delays no follow set, and few large requests cost less than many
_DELIVERED = ("followed", "sampled", "late", "oversize")


@dataclass(frozen=True)
class Tail:
    """The end of the posts topic: its last seal, and what a killed connector wrote after that."""

    seal: Seal | None  # the latest
    unsealed: list[int]  # the partitions that it did not reach
    orphans: int  # records of the window after it
    timestamp: int  # the latest Kafka timestamp
    delivered: list[int] = field(default_factory=list)  # the times of the orphans that count against the budget
    payloads: list[bytes] = field(default_factory=list)  # the orphans', if they were asked for


def read_tail(kafka: KafkaSettings, topic: str, window_seconds: int | None = None, *, payloads: bool = False) -> Tail:
    """Find where the last connector stopped. Like the pipeline, this ignores a seal of another length of window."""
    with clients.reading(kafka, topic) as reader:
        parts = sorted(reader.assignment())
        ends = {part.partition: _since_last_seal(reader, part, window_seconds, payloads) for part in parts}
    timestamp = max(end.timestamp for end in ends.values())
    if not (seals := [end.seal for end in ends.values() if end.seal]):
        return Tail(None, [], 0, timestamp)
    # A connector's seals are never more than a window apart, so one that is further ahead is someone else's.
    usual = statistics.median_high(seal.window for seal in seals)
    seal = max((seal for seal in seals if seal.window <= usual + 1), key=lambda seal: seal.window)
    unsealed = [partition for partition, end in ends.items() if not end.seal or end.seal.window != seal.window]
    orphans = {key: digest for end in ends.values() for key, digest in end.records if key.window == seal.window + 1}
    # A post that two connectors in turn wrote before dying is still one post.
    delivered = {(key.time or 0, digest) for key, digest in orphans.items() if key.why in _DELIVERED}
    values = [value for key, value in orphans.items() if key.type == "payload" and isinstance(value, bytes)]
    return Tail(
        seal, unsealed, len({key.serial for key in orphans}), timestamp, sorted(at for at, _ in delivered), values
    )


@dataclass
class _PartitionEnd:
    seal: Seal | None
    records: list[tuple[RecordKey, bytes | int]]  # those after the seal, each with its value or a hash of it
    timestamp: int


def _since_last_seal(
    reader: KafkaConsumer, partition: TopicPartition, window_seconds: int | None, values: bool
) -> _PartitionEnd:
    """Read backwards, in steps that grow."""
    reader.assign([partition])
    first, stop = reader.beginning_offsets([partition])[partition], reader.end_offsets([partition])[partition]
    end, step = _PartitionEnd(None, [], 0), 16
    while stop > first:
        start = max(first, stop - step)
        reader.seek(partition, start)
        for record in reversed([each for each in read_until(reader, {partition: stop}) if each.offset < stop]):
            end.timestamp = max(end.timestamp, record.timestamp)
            with suppress(msgspec.DecodeError, UnicodeError):  # the pipeline rejects and counts these
                key = msgspec.json.decode(record.key or b"", type=RecordKey)
                if key.type == "seal":
                    seal = msgspec.json.decode(record.value or b"", type=Seal)
                    if window_seconds in (None, seal.window_seconds):
                        end.seal = seal
                        return end
                elif key.type != "order":
                    end.records.append((key, record.value if values else hash(record.value)))
        stop, step = start, min(8 * step, _UNACKNOWLEDGED_RECORDS)
    return end


class PostsWriter:
    """Writes a window's records and then, once all of them are acknowledged, its seal.

    `before_write` raises if this connector may no longer write, because another has taken its place.
    """

    def __init__(
        self, kafka: KafkaSettings, topic: str, tail: Tail, before_write: Callable[[], None] = lambda: None
    ) -> None:
        self._kafka, self._topic, self._before_write = kafka, topic, before_write
        self.tail, self.max_payload_bytes = tail, kafka.max_payload_bytes
        self._producer = clients.producer(kafka, linger_ms=_LINGER_MS)
        self._sent: list[Any] = []
        self._timestamp = tail.timestamp
        # From the clock, so that a dying connector's last records never share a number with its successor's.
        self._serial = time.time_ns() // 1000
        self.count = tail.orphans
        if tail.seal:
            self._write_seal(tail.seal, tail.unsealed)

    def write(self, value: bytes, **key: Any) -> None:
        self._serial += 1
        self.count += 1
        turn, place = divmod(self._serial, _RECORDS_PER_PARTITION_TURN)
        self._send(turn % self._kafka.partitions, RecordKey(serial=self._serial, **key), value, self._stamp())
        if not place:
            self._sent = [sent for sent in self._sent if not sent.succeeded()]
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
            value = msgspec.json.encode(replace(seal, partition=partition))
            self._send(partition, RecordKey(type="seal", window=seal.window), value, seal.sealed_at)
        self.flush()

    def _send(self, partition: int, key: RecordKey, value: bytes, timestamp: int) -> None:
        self._before_write()
        encoded = msgspec.json.encode(key)
        try:
            sent = self._producer.send(self._topic, value, encoded, partition=partition, timestamp_ms=timestamp)
        except Exception:
            with clients.explained(self._kafka):  # not around the call, where it would add a tenth to each record
                raise
        self._sent.append(sent)

    def _stamp(self) -> int:
        """Never decreases, because a restarted pipeline finds its place by timestamp."""
        self._timestamp = max(self._timestamp, time.time_ns() // 1_000_000)
        return self._timestamp


class ControlReader:
    """Reads the control topic, and keeps the study's `newest` follow set."""

    def __init__(self, kafka: KafkaSettings, topic: str, study: str) -> None:
        self._kafka, self._study = kafka, study
        self._reader = clients.consumer(kafka, topic)
        self.newest: Control | None = None
        # A restarted pipeline repeats older sets, so the last message need not be the newest.
        with clients.explained(kafka):
            for record in read_until(self._reader):
                self._consider(record)

    def poll(self, timeout: float) -> None:
        with clients.explained(self._kafka):
            for records in self._reader.poll(timeout_ms=1000 * timeout).values():
                for record in records:
                    self._consider(record)

    def close(self) -> None:
        self._reader.close()

    def _consider(self, record: Any) -> None:
        try:
            control = msgspec.json.decode(record.value or b"", type=Control)
        except (msgspec.DecodeError, UnicodeError) as error:
            _log.warning("Ignoring message %d of the control topic: %s", record.offset, error)
            return
        if control.run == self._study and (self.newest is None or control.window > self.newest.window):
            self.newest = control


class OrderRelay:
    """Sends each filed order to the pipeline. A new relay sends them all again, and the pipeline obeys each once."""

    def __init__(self, kafka: KafkaSettings, topic: str, run: str) -> None:
        self._kafka, self._topic, self._run = kafka, topic, run
        self._producer = clients.producer(kafka)
        self._handled: set[str] = set()

    def send_new(self) -> None:
        """Return once every order filed so far is in the log."""
        for name in order_names(self._run):
            if name not in self._handled:
                self._send(files.join(self._run, "steering", name))
                self._handled.add(name)

    def close(self) -> None:
        clients.abandon(self._producer)

    def _send(self, path: str) -> None:
        try:
            order = read_order(path)
        except EarshotError as error:  # one bad file must not stop the capture
            _log.warning("An order is not obeyed: %s", error)
            return
        values = [msgspec.json.encode(piece) for piece in in_pieces(order)]
        if max(map(len, values)) > self._kafka.max_payload_bytes:
            _log.warning("An order is not obeyed: %s is larger than a message to Kafka may be.", path)
            return
        key = msgspec.json.encode(RecordKey(type="order", window=order.window))
        with clients.explained(self._kafka):
            sent = [self._producer.send(self._topic, value, key, partition=0) for value in values]
        clients.confirm(self._kafka, self._producer, sent)


def in_pieces(order: Order) -> Iterator[Order]:
    """An order as orders that each fit a message. They are a microsecond apart, as the time identifies an order."""
    hits = order.search.hits if order.search else []
    starts = range(0, max(len(order.accounts), len(order.digests), len(hits), 1), _ACCOUNTS_PER_RECORD)
    for index, start in enumerate(starts):
        piece = slice(start, start + _ACCOUNTS_PER_RECORD)
        time = order.time + timedelta(microseconds=index)
        search = order.search and replace(order.search, hits=hits[piece], part=index, parts=len(starts))
        yield replace(order, time=time, accounts=order.accounts[piece], digests=order.digests[piece], search=search)


def amended(settings: S, run: str, amendment: str) -> S:
    """The settings with the topic and the rules of the amendment of this id."""
    if (name := f"{amendment}.json") not in order_names(run):
        _log.warning("The connector cannot follow the amendment %r, which is not in the run's steering/.", amendment)
        return settings
    order = read_order(files.join(run, "steering", name))
    topic = in_run(order.topic, run) if order.topic else settings.topic
    return replace(settings, rules=order.applied_to(settings.rules), topic=topic)
