"""Kafka for the local runner, over kafka-python."""

import time
from collections.abc import Iterator
from typing import Any

import apache_beam as beam
from apache_beam.io.iobase import RestrictionProgress, RestrictionTracker
from kafka import TopicPartition

from pipeline.broker import clients
from pipeline.config.kafka import KafkaSettings
from pipeline.runners.base import KeyValue
from transforms.beam.steps import BATCH_BYTES

BUNDLE_RECORDS = 20_000
_IDLE_BUNDLE_MS = 1000
_CHECK_BROKER_SECONDS = 10

Offsets = tuple[int, ...]  # the next one to read in each partition
Batch = list[KeyValue]  # what Beam spends on an element would outweigh a single record


class ReadTopic(beam.PTransform):
    """Endless lists of (key, value) bytes. One reader takes all partitions, so a quiet one holds up no other."""

    def __init__(self, kafka: KafkaSettings, topic: str, since_ms: int | None) -> None:
        super().__init__()
        self._reader = _Read(kafka, topic, since_ms)

    def expand(self, begin: beam.pvalue.PBegin) -> beam.PCollection:
        return begin | beam.Impulse() | beam.ParDo(self._reader).with_output_types(Batch)


class _Tracker(RestrictionTracker):
    """The restriction is everything from some offsets on, or None once that has been handed to the next bundle."""

    def __init__(self, offsets: Offsets) -> None:
        self._offsets: Offsets | None = offsets

    def current_restriction(self) -> Offsets | None:
        return self._offsets

    def try_claim(self, position: Offsets) -> bool:
        if self._offsets is not None:
            self._offsets = position
        return self._offsets is not None

    def try_split(self, fraction_of_remainder: float) -> tuple[None, Offsets] | None:
        if fraction_of_remainder or self._offsets is None:
            return None
        rest, self._offsets = self._offsets, None
        return None, rest

    def current_progress(self) -> RestrictionProgress:
        return RestrictionProgress(completed=0, remaining=1)

    def check_done(self) -> None:
        if self._offsets is not None:
            raise ValueError("a topic has no end, so the reader must defer the rest")

    def is_bounded(self) -> bool:
        return False


class _Read(beam.DoFn, beam.RestrictionProvider):
    def __init__(self, kafka: KafkaSettings, topic: str, since_ms: int | None) -> None:
        self._kafka, self._topic, self._since_ms = kafka, topic, since_ms
        self._consumer: Any = None

    def initial_restriction(self, element: bytes) -> Offsets:
        with clients.reading(self._kafka, self._topic) as consumer:
            return tuple(offset for _, offset in sorted(clients.offsets_since(consumer, self._since_ms).items()))

    def create_tracker(self, restriction: Offsets) -> _Tracker:
        return _Tracker(restriction)

    def restriction_size(self, element: bytes, restriction: Offsets) -> int:
        return 1

    @beam.DoFn.unbounded_per_element()  # type: ignore[untyped-decorator]
    def process(self, element: bytes, tracker: Any = beam.DoFn.RestrictionParam()) -> Iterator[Batch]:  # noqa: B008
        with clients.explained(self._kafka):
            self._seek(tracker.current_restriction())
            records = self._poll()
        if tracker.try_claim(tuple(self._offsets)):
            yield from _batches(records)
            tracker.defer_remainder()

    def teardown(self) -> None:
        if self._consumer is not None:
            self._consumer.close()

    def _seek(self, offsets: Offsets) -> None:
        if self._consumer is None:
            # With no reset, records that Kafka deleted before they were read are an error rather than skipped.
            self._consumer = clients.consumer(self._kafka, self._topic, auto_offset_reset="none")
            self._offsets: list[int] = []
            self._heard_at = time.monotonic()
        if self._offsets != list(offsets):
            self._offsets = list(offsets)
            for partition, offset in enumerate(offsets):
                self._consumer.seek(TopicPartition(self._topic, partition), offset)

    def _poll(self) -> Batch:
        """Wait for the first records, then take only what has already arrived."""
        records: Batch = []
        while room := BUNDLE_RECORDS - len(records):
            batches = self._consumer.poll(timeout_ms=0 if records else _IDLE_BUNDLE_MS, max_records=room)
            if not batches:
                break
            for partition, batch in batches.items():
                records += [(record.key or b"", record.value or b"") for record in batch]
                self._offsets[partition.partition] = batch[-1].offset + 1
            self._heard_at = time.monotonic()
        if time.monotonic() - self._heard_at > _CHECK_BROKER_SECONDS:
            # A poll cannot tell a quiet topic from a broker that has gone.
            self._consumer.end_offsets(list(self._consumer.assignment()), timeout_ms=clients.OUTAGE_SECONDS * 1000)
            self._heard_at = time.monotonic()
        return records


def _batches(records: Batch) -> Iterator[Batch]:
    start = size = 0
    for stop, (key, value) in enumerate(records, 1):
        size += len(key) + len(value)
        if size >= BATCH_BYTES or stop == len(records):
            yield records[start:stop]
            start, size = stop, 0


class WriteTopic(beam.DoFn):
    """Writes (key, value). A bundle ends only when the broker has acknowledged all of it."""

    def __init__(self, kafka: KafkaSettings, topic: str) -> None:
        self._kafka, self._topic = kafka, topic
        self._producer: Any = None
        self._sent: list[Any] = []

    def setup(self) -> None:
        self._producer = clients.producer(self._kafka)

    def process(self, record: KeyValue) -> None:
        key, value = record
        with clients.explained(self._kafka):
            self._sent.append(self._producer.send(self._topic, key=key, value=value))

    def finish_bundle(self) -> None:
        sent, self._sent = self._sent, []
        if sent:
            clients.confirm(self._kafka, self._producer, sent)

    def teardown(self) -> None:
        if self._producer is not None:
            clients.abandon(self._producer)
