"""Mirror a run's posts in the events topic, as plain JSON that any sink can read.

The key is the post's id, and a post that leaves the run is followed by a tombstone. So the latest message of each key
is the run's posts table, however often a crash has made the archiver repeat itself.
"""

from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from datetime import datetime
from itertools import islice
from typing import Annotated, Any, Literal, get_type_hints

import msgspec
import pyarrow as pa
from kafka import KafkaProducer
from msgspec import Meta

from pipeline.broker import clients
from pipeline.broker.topics import Topics
from pipeline.config.kafka import KafkaSettings
from pipeline.store import files
from pipeline.store.changes import OUTBOX
from pipeline.store.run import RunDirectory
from pipeline.store.tables import TABLES, holding, meanings
from transforms.posts import TIMESTAMP, Holds, Post, RunColumns

_UNACKNOWLEDGED_RECORDS = 10_000
_COLUMNS = [name for name in meanings("posts") if name not in holding("posts", Holds.PAYLOAD)]


class _Header(msgspec.Struct, frozen=True, kw_only=True):
    format_version: Literal[1] = 1
    study: Annotated[str, Meta(description="The study's name.")]


def _event_type() -> Any:
    """A struct with the columns of a stored post, as they are declared."""
    types = get_type_hints(Post) | get_type_hints(RunColumns)
    for name in (field.name for field in TABLES["posts"] if field.type == TIMESTAMP):
        types[name] = datetime if types[name] is int else datetime | None
    fields = [(name, Annotated[types[name], Meta(description=meanings("posts")[name])]) for name in _COLUMNS]
    about = "One stored post. The message's key is its id, and a null value means that it was deleted or forgotten."
    return msgspec.defstruct("Event", fields, bases=(_Header,), namespace={"__doc__": about}, kw_only=True)


Event = _event_type()


class _Marker(msgspec.Struct):
    """connector/events.json. While it exists, whoever changes the run's posts lists them in its outbox."""

    in_step: bool  # the topic has had every post that the run held when events were turned on
    format_version: Literal[1] = 1


class EventWriter:
    """The archiver's sink. Each call returns once Kafka has acknowledged all of it."""

    def __init__(self, kafka: KafkaSettings, topics: Topics, producer: KafkaProducer) -> None:
        self._kafka, self._topics, self._producer = kafka, topics, producer

    def stored(self, posts: pa.Table) -> None:
        batches = posts.select(_COLUMNS).to_batches(_UNACKNOWLEDGED_RECORDS)
        events = (Event(study=self._topics.study, **row) for batch in batches for row in batch.to_pylist())
        self._send((event.id, msgspec.json.encode(event)) for event in events)

    def removed(self, ids: Iterable[str]) -> None:
        self._send((post, None) for post in ids)

    def _send(self, messages: Iterator[tuple[str, bytes | None]]) -> None:
        while batch := list(islice(messages, _UNACKNOWLEDGED_RECORDS)):
            with clients.explained(self._kafka):
                sent = [self._producer.send(self._topics.events, value, key.encode()) for key, value in batch]
            clients.confirm(self._kafka, self._producer, sent)


@contextmanager
def open_sink(kafka: KafkaSettings, topics: Topics, run: RunDirectory) -> Iterator[EventWriter | None]:
    """The sink for a run's archiver, or None if the study wants no events.

    If events were off until now, or their topic is new, the topic is first brought into step with the run.
    """
    marker = run.file("connector", "events.json")
    if not kafka.events:
        for path in [marker, *(run.file(OUTBOX, name) for name in files.names(run.file(OUTBOX)))]:
            if files.exists(path):
                files.delete(path)
        yield None
        return
    producer = clients.producer(kafka)
    try:
        writer = EventWriter(kafka, topics, producer)
        if not _is_in_step(marker) or not clients.records_written(kafka, topics.events):
            files.write(marker, msgspec.json.encode(_Marker(in_step=False)))
            _catch_up(writer, run, _keys_in(kafka, topics.events))
            files.write(marker, msgspec.json.encode(_Marker(in_step=True)))
        yield writer
    finally:
        clients.abandon(producer)


def _is_in_step(marker: str) -> bool:
    try:
        return msgspec.json.decode(files.read(marker), type=_Marker).in_step
    except (FileNotFoundError, msgspec.DecodeError, UnicodeError):
        return False


def _keys_in(kafka: KafkaSettings, topic: str) -> set[str]:
    """The ids of the posts that a consumer of the topic would now hold."""
    held: set[str] = set()
    with clients.reading(kafka, topic) as reader:
        for record in clients.read_until(reader):
            (held.discard if record.value is None else held.add)(record.key.decode(errors="replace"))
    return held


def _catch_up(writer: EventWriter, run: RunDirectory, published: set[str]) -> None:
    """Send every post of the run, and a tombstone for each of the `published` that it no longer has."""
    for posts in run.scan("posts", _COLUMNS):
        writer.stored(posts)
        published.difference_update(posts["id"].to_pylist())
    writer.removed(published)
