"""List the outages of the pipeline and the archiver. Posts wait in Kafka meanwhile, so these lose nothing."""

import time
from collections.abc import Iterator
from contextlib import contextmanager

from pipeline.broker.topics import Topics
from pipeline.config.kafka import KafkaSettings
from pipeline.connectors.posts_topic import read_tail
from pipeline.store import files
from pipeline.store.run import RunDirectory
from pipeline.store.tables import table_of
from transforms.posts import MICROSECONDS


@contextmanager
def noting_outages(run: RunDirectory, kafka: KafkaSettings, topics: Topics, part: str) -> Iterator[None]:
    """A marker stands while the part runs, so finding it means that the last one did not stop on purpose."""
    marker = run.file("state", f"{part}.running")
    if files.exists(marker) and (seal := read_tail(kafka, topics.posts).seal):
        summary = run.summary()
        length = summary.window_seconds * MICROSECONDS
        start = min(summary.last_window or seal.window, seal.window) + 1
        gap = (start * length, (seal.window + 1) * length, f"the {part} was down, and caught up afterwards", False)
        run.append_once(f"outage-{files.read(marker).decode()}", {"gaps": table_of("gaps", [gap])})
    files.write(marker, str(time.time_ns()).encode())
    yield
    files.delete(marker)
