"""Kafka's copy of a study's posts: keep no more of it than recovery needs, and erase in it what the run has erased.

A pipeline resumes from the run's oldest checkpoint, so it needs the posts topic from that checkpoint's seal on. It then
sends its results again. Only the built-in broker is trimmed; a user's own cluster is left to its retention.
"""

import itertools
import logging
import time
from collections import defaultdict
from collections.abc import Callable, Collection, Iterable, Iterator
from contextlib import AbstractContextManager, closing, suppress
from datetime import UTC, datetime, timedelta
from pathlib import Path
from typing import Any

import msgspec
import pyarrow as pa
from kafka.admin import ConfigResource
from msgspec.structs import replace

from pipeline.broker import clients, local, segments
from pipeline.broker.topics import Topics, longest_stay
from pipeline.config.kafka import KafkaSettings
from pipeline.config.keys import from_keys
from pipeline.config.study import Study
from pipeline.store import files
from pipeline.store.changes import OUTBOX, changing
from pipeline.store.checkpoints import resume_point
from pipeline.store.deletions import record_deletions, without_deleted
from pipeline.store.erasure import without_forgotten
from pipeline.store.manifest import study_folder
from pipeline.store.names import erased, unforgotten
from pipeline.store.orders import forgotten_in
from pipeline.store.run import RunDirectory
from pipeline.store.sweeping import order_without
from pipeline.store.tables import conform, table_of
from pipeline.wording import moment
from policy_state.errors import EarshotError
from transforms.parse.platforms.canonical import as_record
from transforms.posts import Post
from transforms.windows.arrivals import parse_arrivals
from transforms.windows.orders import Order
from transforms.windows.wire import RecordKey

_log = logging.getLogger(__name__)

TRIM_SECONDS = 900  # between two calls of `trim`
_HOUR_MS = 3_600_000
_RECORDS_AT_ONCE = 20_000
# A post can wait this long in the posts topic, and as long again in the results, and that is still under a day.
_SCRUB_SECONDS = 9 * 3600

_Replacements = Iterator[tuple[int, segments.KeyValue]]
_Edits = dict[Path, tuple[int | None, dict[int, segments.KeyValue]]]  # by partition, what `segments.rewrite` takes


def trim(kafka: KafkaSettings, topics: Topics, run: RunDirectory, margin_ms: int = _HOUR_MS) -> None:
    """Have a running broker delete what the run no longer needs.

    The margin is for a Flink job, which goes back to a checkpoint of its own, and for others who read the posts topic.
    """
    point, progress = resume_point(run.path), run.summary().progress
    if progress is None:
        return
    with clients.admin(kafka) as client, closing(clients.consumer(kafka, topics.posts)) as reader:
        # Kafka removes only whole segments, and begins a new one only when a record comes.
        hourly = dict.fromkeys(["segment.ms", "max.compaction.lag.ms"], str(_HOUR_MS))
        names = [topics.posts, topics.results, topics.control, *([topics.events] if kafka.events else [])]
        client.alter_configs([ConfigResource("topic", name, hourly) for name in names])
        (results,) = clients.partitions_of(kafka, topics.results)
        client.delete_records(
            clients.offsets_since(reader, point.sealed_at - margin_ms if point else None)
            | {results: progress.results_offset}
        )
    if kafka.events:
        with closing(clients.producer(kafka)) as writer:
            partitions = clients.partitions_of(kafka, topics.events)
            sent = [writer.send(topics.events, None, b"", partition=each.partition) for each in partitions]
            clients.confirm(kafka, writer, sent)


class Scrubber:
    """Erases in a running built-in broker what `trim` cannot drop, because a window is long or its source is silent.

    Kafka cannot change a record, so the broker is stopped for the moment that it takes to rewrite its files.
    """

    def __init__(self, study: Study) -> None:
        self._folder, self._topics, self._run = Path(study.broker_folder), Topics(study.name), RunDirectory(study.out)
        self._looked_at = self._scrubbed_at = time.time()  # a study that stops erases all that it can

    def scrub_if_due(self, paused: Callable[[], AbstractContextManager[object]]) -> None:
        """Call this often. Within `paused`, the broker is stopped, and after it the pipeline must start afresh."""
        if abs((now := time.time()) - self._looked_at) < TRIM_SECONDS:
            return
        self._looked_at = now
        try:
            if now - max(self._oldest(now), self._scrubbed_at) < _SCRUB_SECONDS:
                return
            edits = _edits_of_posts(self._folder, self._topics, self._run)  # which is most of the work
            if self._run.summary().counts.deletions or forgotten_in(self._run.path):
                _log.info("Pausing Kafka for a moment, to erase removed posts in its files.")
                with paused(), local.at_rest(self._folder) as is_at_rest:
                    if is_at_rest:
                        _erase(self._folder, self._topics, self._run, edits)
            self._scrubbed_at = now
        except (EarshotError, OSError) as error:  # such as a segment that Kafka has just deleted
            _log.warning("Removed posts could not yet be erased in Kafka's files: %s", error)

    def _oldest(self, now: float) -> float:
        """When the first record that is still on the disk was written."""
        topics = (self._topics.posts, self._topics.results)
        partitions = (each for topic in topics for each in segments.partition_folders(self._folder, topic))
        firsts = (next(segments.records(partition), None) for partition in partitions)
        return min((record.timestamp / 1000 for record in firsts if record), default=now)


def erase_kafka_copy(run: RunDirectory, study: Study | None = None) -> str:
    """Take out of a stopped built-in broker all that a live run has archived, deleted or forgotten.

    Returns a sentence that says when Kafka's last copy of what the run has just erased goes.
    """
    summary = run.summary()
    topics, window = Topics(summary.name), timedelta(seconds=summary.window_seconds)
    if (settings := study or study_of(run)) and settings.kafka.servers:
        return _when_retention_ends(settings.kafka, topics, window)
    place = study.folder if study else study_folder(run.path, summary)
    if not (place and (folder := Path(place, f"{summary.name}.kafka")).joinpath("broker.json").exists()):
        return f"No {summary.name}.kafka was found. If the study has one, give the study file in place of the run."
    with local.at_rest(folder) as is_at_rest:
        if is_at_rest:
            _erase(folder, topics, run, _edits_of_posts(folder, topics, run))
            return "Kafka's copy is gone too."
    return "Kafka's copy goes within a day, or when the study is stopped."


def drop_log_ahead_of(run: RunDirectory, study: Study) -> None:
    """Empty the built-in broker if its log no longer reaches back to the run, as when that was restored from a backup.

    The connector then goes on from the run's last window, and asks its source for all that came after.
    """
    topics, point = Topics(study.name), resume_point(run.path)
    if point is None or study.source["type"] == "external":
        return
    partitions = segments.partition_folders(study.broker_folder, topics.posts)
    keys = (_key_of(record) for partition in partitions[:1] for record in segments.records(partition))
    if next((key.window for key in keys if key.type == "seal"), 0) < point.window:
        return
    with local.at_rest(study.broker_folder) as is_at_rest:
        for topic in (topics.results, topics.control, topics.posts) if is_at_rest else ():
            for partition in segments.partition_folders(study.broker_folder, topic):
                segments.rewrite(partition, None, {})


def study_of(run: RunDirectory) -> Study | None:
    """The settings that a live run began with, unless `forget` has erased a part of them."""
    with suppress(EarshotError):
        return from_keys(Study, run.summary().settings)
    return None


def _when_retention_ends(kafka: KafkaSettings, topics: Topics, window: timedelta) -> str:
    try:
        stay = longest_stay(kafka, topics)
    except EarshotError as error:
        return f"Kafka keeps its copy until its topics' retention ends, and cannot be asked when that is. {error}"
    if stay is None:
        return (
            f"Kafka at {kafka.servers} keeps its copy for ever. "
            f"Set retention.ms on the topics {topics.posts} and {topics.results}."
        )
    return f"Kafka at {kafka.servers} deletes its last copy by {moment(datetime.now(UTC) + window + stay)}."


def _edits_of_posts(folder: Path, topics: Topics, run: RunDirectory) -> _Edits:
    """How to rewrite the posts topic. Deletions that still wait in it for their window's end are applied first."""
    learned_until, since = resume_point(run.path) or (0, 0)
    partitions, edits = segments.partition_folders(folder, topics.posts), _Edits()

    def needed(partition: Path) -> Iterator[list[Any]]:
        records = segments.records(partition, since)
        return iter(lambda: list(itertools.islice(records, _RECORDS_AT_ONCE)), [])

    for records in (records for partition in partitions for records in needed(partition)):
        notes = parse_arrivals((record.key, record.value) for record in records).notices.notes
        if deletions := [deletion for note in notes for deletion in note.deletions]:
            record_deletions(run, table_of("deletions", deletions))
    for partition in partitions:
        for records in needed(partition):
            _, replacements = edits.setdefault(partition, (records[0].offset, {}))
            replacements.update(_cleaned_posts(records, run, learned_until))
    return edits


def _erase(folder: Path, topics: Topics, run: RunDirectory, edits: _Edits) -> None:
    forgotten, (_, since) = forgotten_in(run.path), resume_point(run.path) or (0, 0)
    for partition in segments.partition_folders(folder, topics.results):
        segments.rewrite(partition, None, {})
    for partition in segments.partition_folders(folder, topics.posts):
        # One that had nothing to keep may have been written to since the edits were made.
        first = None if partition in edits else next(segments.records(partition, since), None)
        segments.rewrite(partition, *edits.get(partition, (first and first.offset, {})))
    for partition in segments.partition_folders(folder, topics.control):
        segments.rewrite(partition, 0, dict(_without_names(segments.records(partition), forgotten)))
    for partition in segments.partition_folders(folder, topics.events):
        segments.rewrite(partition, 0, dict(_outdated_events(segments.records(partition), run)))


def _cleaned_posts(records: list[Any], run: RunDirectory, learned_until: int) -> _Replacements:
    """What to put in place of each record of the posts topic that holds something which the run would not store."""
    keys = {record.offset: _key_of(record) for record in records}
    payloads = {record.offset: (key, record) for record in records if (key := keys[record.offset]).type == "payload"}
    forgotten = forgotten_in(run.path)
    yield from _without_names((record for record in records if record.offset not in payloads), forgotten)

    # The offset stands in for the serial, which ties each row to its record.
    arrivals = parse_arrivals(
        (msgspec.json.encode(replace(key, serial=offset)), record.value) for offset, (key, record) in payloads.items()
    )
    posts, held = conform("posts", arrivals.posts), defaultdict(list)
    for offset, row in zip(arrivals.posts["serial"].to_pylist(), _rows(posts), strict=True):
        held[offset].append(row)
    # Whatever else holds words, such as a profile, is judged as the text of a record that would not parse.
    others = {note.serial for note in arrivals.notices.notes if note.rejected or note.profiles}
    texts = [(str(offset), "", (payloads[offset][1].value or b"").decode(errors="replace")) for offset in others]
    tables = without_forgotten({"posts": posts, "rejected": table_of("rejected", texts)}, forgotten)
    with changing(run.path) as change:
        tables = {name: without_deleted(change, name, rows) for name, rows in tables.items()}
    allowed = {(row["id"], row["author"]): row for row in _rows(tables["posts"])}
    spoilt = others - set(map(int, filter(str.isdecimal, tables["rejected"]["place"].to_pylist())))

    for offset, (key, _) in payloads.items():
        left = [allowed[post] for row in held[offset] if (post := (row["id"], row["author"])) in allowed]
        if key.window < learned_until:
            left = []
        elif left == held[offset] and offset not in spoilt:
            continue
        # A seal counts its window's records, so one with nothing left becomes an empty list of active accounts.
        key = replace(key, type="payload" if left else "active", text=None, attached=None, attached_from=None)
        value = b",".join(as_record(Post(*(row[name] for name in Post._fields))) for row in left)
        yield offset, (msgspec.json.encode(key), value if len(left) == 1 else b"[%b]" % value)


def _key_of(record: Any) -> RecordKey:
    try:
        return msgspec.json.decode(record.key or b"", type=RecordKey)
    except (msgspec.DecodeError, UnicodeError):  # the pipeline would only reject it
        return RecordKey(type="payload", window=0)


def _rows(posts: pa.Table) -> list[dict[str, Any]]:
    rows = posts.drop_columns("time").append_column("time", posts["time"].cast(pa.int64()))
    return list(rows.select([*Post._fields, "raw"]).to_pylist())


def _without_names(records: Iterable[Any], forgotten: Collection[int]) -> _Replacements:
    """Seals, follow sets and orders, without the forgotten accounts."""

    def cleaned(value: Any, key: str = "") -> Any:
        if key in ("cause", "failure"):
            return erased(value, forgotten)
        if isinstance(value, dict):
            return {key: cleaned(each, key) for key, each in value.items()}
        if isinstance(value, list) and all(isinstance(each, str) for each in value):
            return unforgotten(value, forgotten)
        if isinstance(value, list):  # a seal's requests each name one account
            named = [each.get("account", "") if isinstance(each, dict) else "" for each in value]
            kept = set(unforgotten(named, forgotten))
            return [cleaned(each) for each, account in zip(value, named, strict=True) if account in kept]
        return value

    for record in records if forgotten else ():
        with suppress(msgspec.DecodeError, UnicodeError):
            is_order = _key_of(record).type == "order"
            message = msgspec.json.decode(record.value or b"", type=Order if is_order else Any)
            if (kept := order_without(message, forgotten) if is_order else cleaned(message)) != message:
                yield record.offset, (record.key, msgspec.json.encode(kept))


def _outdated_events(records: Iterable[Any], run: RunDirectory) -> _Replacements:
    """A tombstone for each event that a later one has replaced, or that the archiver has yet to send again."""
    changed: set[str] = set()
    for name in files.names(run.file(OUTBOX)):
        with suppress(msgspec.DecodeError, UnicodeError):
            changed |= msgspec.json.decode(files.read(run.file(OUTBOX, name)), type=set[str])
    are_on = files.exists(run.file("connector", "events.json"))  # if not, all are sent again once they are
    latest: dict[bytes, int] = {}
    for record in records:
        if (earlier := latest.pop(record.key, None)) is not None:
            yield earlier, (record.key, None)
        if record.value is not None:
            latest[record.key] = record.offset
    yield from ((offset, (key, None)) for key, offset in latest.items() if not are_on or key.decode() in changed)
