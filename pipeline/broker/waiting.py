"""Wait for the broker, but not for ever."""

import time
from collections.abc import Iterable, Iterator
from typing import Any

from kafka import KafkaConsumer, KafkaProducer, TopicPartition
from kafka.errors import KafkaTimeoutError

from pipeline.broker.clients import CONNECT_SECONDS, OUTAGE_SECONDS, explained
from pipeline.broker.settings import KafkaSettings


def confirm(kafka: KafkaSettings, writer: KafkaProducer, sent: Iterable[Any]) -> None:
    """Return once the broker has acknowledged all that was sent. A flush alone would not report a failure."""
    with explained(kafka):
        writer.flush(OUTAGE_SECONDS)
        for future in sent:
            future.get(CONNECT_SECONDS)


def read_until(reader: KafkaConsumer, partition: TopicPartition, offset: int) -> Iterator[Any]:
    """The partition's records up to an offset, and perhaps a few beyond it."""
    heard_at = time.monotonic()
    while reader.position(partition, timeout_ms=OUTAGE_SECONDS * 1000) < offset:
        if records := reader.poll(timeout_ms=200).get(partition):
            heard_at = time.monotonic()
            yield from records
        elif time.monotonic() - heard_at > OUTAGE_SECONDS:
            raise KafkaTimeoutError
