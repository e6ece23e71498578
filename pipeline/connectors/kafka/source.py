"""Read someone else's topic, with its records' timestamps as the clock. Nothing is written or committed."""

import heapq
import logging
import time
from collections.abc import Iterator, Mapping, Sequence
from contextlib import closing
from typing import Any, Literal, NamedTuple

import msgspec
from kafka import KafkaConsumer, errors

from pipeline.broker import clients
from pipeline.config.kafka import PATH_FIELDS
from pipeline.config.toml import beside
from pipeline.connectors.kafka import TopicSettings
from pipeline.connectors.kafka.records import Content, Failure, Failures, RegistryAway, reader_for
from pipeline.connectors.remote import StateFile, Timeline, present, span
from pipeline.connectors.source import Event, Source, SourceContext
from policy_state.errors import EarshotError
from transforms.posts import MICROSECONDS

_BOOKMARKS_KEPT = 3  # of the window being sealed, of the next, and the one written on closing
_log = logging.getLogger(__name__)
_ANSWER_MS = 5000
_ASK_SECONDS = 0.25
_BUFFERED_RECORDS = 10_000  # a partition; more wait in Kafka until the other partitions have caught up
_CHECKED_RECORDS = 20


class Place(NamedTuple):
    """Passed on are all records before `first`, and those before `end` that are stamped before `until`."""

    first: int
    end: int
    until: int


class Fetched(NamedTuple):
    """A record that waits until every partition has reached its time."""

    time: int
    offset: int
    content: Content


class Partition:
    """How far one partition has been read. Everything stamped before `reached` has been fetched."""

    def __init__(self, place: Place, reached: int) -> None:
        self._done = place
        self.next = place.first  # to fetch
        self.reached = reached
        self.fetched: list[Fetched] = []  # a heap
        self.lost_until = 0  # retention deleted unread records, which may have been as new as this
        self._skipped = False
        self.goal: tuple[int, int] | None = None  # an end offset, and the moment that fetching up to it vouches for

    @property
    def place(self) -> Place:
        return self._done._replace(first=min((record.offset for record in self.fetched), default=self.next))

    def add(self, record: Fetched) -> None:
        self.next = record.offset + 1
        if self._skipped:
            self.lost_until, self._skipped = min(self.lost_until, record.time), False
        if record.offset >= self._done.end or record.time >= self._done.until:
            heapq.heappush(self.fetched, record)

    def skip_to(self, offset: int, moment: int) -> None:
        self.next, self._done = offset, Place(offset, offset, 0)
        self.lost_until, self._skipped = moment, True

    def take_before(self, until: int) -> Iterator[Fetched]:
        self._done = Place(self._done.first, max(self._done.end, self.next), max(self._done.until, until))
        while self.fetched and self.fetched[0].time < until:
            yield heapq.heappop(self.fetched)


class _PlacesFile(msgspec.Struct):
    topic: str
    places: dict[int, dict[int, Place]]  # by the start of a window, then by partition
    format_version: Literal[1] = 1


class Bookmarks:
    """Where to resume reading, for each of the last few windows.

    Each is written before the window ahead of it is sealed, so a restart finds the one for its last seal.
    """

    def __init__(self, run: str, topic: str) -> None:
        self._file, self._stored = StateFile(run, "topic.json", _PlacesFile), _PlacesFile(topic, {})

    def read(self) -> _PlacesFile | None:
        return self._file.read("Delete it to carry on from the present.")

    def resume(self, moment: int) -> dict[int, Place]:
        stored = self.read() or self._stored
        sealed = [start for start in stored.places if start <= moment]
        if stored.topic != self._stored.topic or not sealed:
            return {}
        self._stored.places = {max(sealed): stored.places[max(sealed)]}
        return stored.places[max(sealed)]

    def write(self, window_start: int, partitions: Mapping[int, Partition]) -> None:
        places = self._stored.places | {window_start: {number: part.place for number, part in partitions.items()}}
        self._stored.places = dict(sorted(places.items())[-_BOOKMARKS_KEPT:])
        self._file.write(self._stored)


class TopicSource(Source):
    """Merges the topic's partitions in order of time, and moves the clock only as far as all of them have been read."""

    sees_everyone = True

    def __init__(self, settings: TopicSettings, context: SourceContext) -> None:
        self._settings, self._context = settings, context
        paths = {key: path for key in PATH_FIELDS if (path := getattr(settings.kafka, key))}
        self._kafka = msgspec.structs.replace(
            settings.kafka, **{key: beside(context.folder, path) for key, path in paths.items()}
        )
        self._length = context.window_seconds * MICROSECONDS
        self._bookmarks = Bookmarks(context.run, settings.topic)
        self._timeline = Timeline(context.resume_at)
        self._reader: KafkaConsumer | None = None
        self._partitions: dict[int, Partition] = {}
        self._records, self._failures = reader_for(settings, context.folder), Failures(settings.topic)
        self._is_following = False
        self._accounts: frozenset[str] = frozenset()
        self._asked_at = 0.0
        self._last_record = present()
        self._failing_since: int | None = None
        self._failure = ""

    def poll(self, timeout: float) -> Sequence[Event]:
        if not self._is_following:
            # A new study has nothing to wait for. A restarted one reads its backlog once it knows whom to follow.
            time.sleep(timeout)
            if not self._bookmarks.read():
                self._timeline.advance(present() - span(self._settings.lateness))
            return self._timeline.take()
        try:
            self._fetch(timeout)
        except (clients.BrokerError, RegistryAway) as error:
            self._endure(error)
        else:
            self._report()
        return self._timeline.take()

    def follow(self, accounts: frozenset[str]) -> None:
        if not self._is_following:
            self._is_following, self._last_record = True, self._timeline.now
            places = self._bookmarks.resume(self._context.resume_at or 0)
            self._partitions = {number: Partition(place, self._timeline.now) for number, place in places.items()}
        self._accounts = accounts

    @property
    def waiting_out(self) -> str | None:
        return None if self._failing_since is None else self._failure

    def check(self) -> list[str]:
        name = self._settings.topic
        if not (records := self._latest_records()):
            return [f"The topic {name} holds no records yet."]
        warnings = []
        if (age := time.time() - max(record.timestamp for record in records) / 1000) > self._length / MICROSECONDS:
            warnings.append(f"The latest record read from {name} is {age:,.0f}s old. Its timestamps decide windows.")
        contents = [self._records.read(present(), record.key, record.value) for record in records]
        if failures := [content for content in contents if isinstance(content, Failure)]:
            problem = f"{len(failures)} of the latest {len(records)} records of {name} cannot be used"
            problem += f", the last because {failures[-1].reason}."
            if 2 * len(failures) > len(records):
                raise EarshotError(f"{problem} Set `columns`, `registry` or `decoder` under [source].")
            warnings.append(problem)
        return warnings

    def close(self) -> None:
        if self._is_following and self._partitions:
            # A clean stop seals the open window, so the next start is at its end.
            self._bookmarks.write(self._next_boundary(), self._partitions)
        if self._failures.uncounted:
            _log.warning("%d more records of the last window were unusable.", self._failures.uncounted)
        self._disconnect()

    def _latest_records(self) -> list[Any]:
        records: list[Any] = []
        with closing(self._consumer()) as reader, clients.explained(self._kafka):
            partitions = list(reader.assignment())
            firsts, ends = reader.beginning_offsets(partitions), reader.end_offsets(partitions)
            for partition in partitions:
                reader.seek(partition, max(firsts[partition], ends[partition] - _CHECKED_RECORDS))
            deadline = time.monotonic() + clients.CONNECT_SECONDS
            while time.monotonic() < deadline and any(reader.position(name) < ends[name] for name in partitions):
                records += [record for batch in reader.poll(200).values() for record in batch]
        return records

    def _consumer(self) -> KafkaConsumer:
        return clients.consumer(
            self._kafka,
            self._settings.topic,
            auto_offset_reset="none",
            isolation_level="read_committed",
            fetch_max_wait_ms=100,  # the question for the end offsets waits behind each fetch
            metadata_max_age_ms=10_000,
        )

    def _connect(self) -> KafkaConsumer:
        self._reader = reader = self._consumer()
        now, is_new = self._timeline.now, not self._partitions
        starts = reader.beginning_offsets(list(reader.assignment()), _ANSWER_MS)
        ends = reader.end_offsets(list(reader.assignment()), _ANSWER_MS)
        # A partition that is added later is read from its beginning.
        for name, offset in (clients.offsets_since(reader, now // 1000) if is_new else starts).items():
            partition = self._partitions.setdefault(name.partition, Partition(Place(offset, offset, 0), now))
            partition.goal = None
            if not is_new and not starts[name] <= partition.next <= ends[name]:
                partition.skip_to(starts[name], present())
            reader.seek(name, partition.next)
        if is_new:
            self._bookmarks.write(now // self._length * self._length, self._partitions)
        return reader

    def _disconnect(self) -> None:
        if self._reader:
            self._reader.close(timeout_ms=_ANSWER_MS)
        self._reader = None

    def _fetch(self, timeout: float) -> None:
        with clients.explained(self._kafka):
            if self._reader and len(self._reader.partitions_for_topic(self._settings.topic)) > len(self._partitions):
                self._disconnect()
            reader = self._reader or self._connect()
            parts = {name: self._partitions[name.partition] for name in reader.assignment()}
            lateness = span(self._settings.lateness)
            if time.monotonic() - self._asked_at > _ASK_SECONDS:
                vouched_for = present() - lateness
                for name, end in reader.end_offsets(list(parts), _ANSWER_MS).items():
                    parts[name].goal = parts[name].goal or (end, vouched_for)
                self._asked_at = time.monotonic()
            for name, part in parts.items():
                is_ahead = len(part.fetched) > _BUFFERED_RECORDS and part.reached > self._timeline.now
                (reader.pause if is_ahead else reader.resume)(name)
            has_backlog = all(part.reached > self._next_boundary() for part in parts.values())
            for name, records in reader.poll(0 if has_backlog else 1000 * timeout).items():
                part, moment = parts[name], present()
                for record in records:
                    stamp = min(1000 * record.timestamp, moment) if record.timestamp > 0 else moment
                    part.add(Fetched(stamp, record.offset, self._records.read(stamp, record.key, record.value)))
                    part.reached = max(part.reached, stamp - lateness)
            for name, part in parts.items():
                if part.goal and (reader.position(name, _ANSWER_MS) or 0) >= part.goal[0]:
                    part.reached, part.goal = max(part.reached, part.goal[1]), None

    def _endure(self, error: EarshotError) -> None:
        """Wait out a broker or registry that is away. Records wait in the topic, so the clock does too, for a while."""
        server = "schema registry" if isinstance(error, RegistryAway) else "broker"
        if server == "broker" and not isinstance(error.__cause__, errors.RetriableError | errors.OffsetOutOfRangeError):
            raise error
        _log.warning("%s Connecting again.", error)
        self._disconnect()
        time.sleep(_ASK_SECONDS)
        if self._failing_since is None:
            self._failing_since = present()
        self._failure = f"the {server} of {self._settings.topic} did not answer"
        if present() - self._failing_since > span(self._settings.catch_up):
            self._timeline.interrupt(self._failure)
            self._move_to(present() - span(self._settings.lateness))

    def _report(self) -> None:
        """Pass on the records of the next stretch of time, in order."""
        timeline, partitions = self._timeline, self._partitions.values()
        # Never past the open window, so that each gets a bookmark and a new set can be applied in between.
        reached = min(partition.reached for partition in partitions)
        until, cause = self._next_stretch(min(self._next_boundary(), reached))
        if until > timeline.now:
            self._failing_since = None
            self._show_state(cause)
        until = max(until, timeline.now)
        due = (record for partition in partitions for record in partition.take_before(until))
        for record in sorted(due, key=lambda record: (record.time, record.offset)):
            self._last_record, was_failing = max(self._last_record, record.time), self._failures.are_most
            payloads = self._failures.note(record.time, record.content)
            if self._failures.are_most != was_failing:
                timeline.advance(record.time)
                self._show_state(cause)
            for payload in payloads:
                timeline.add(payload)
        self._move_to(until)

    def _show_state(self, cause: str | None) -> None:
        if self._failures.are_most:
            cause = cause or f"most records of {self._settings.topic} cannot be used"
        if cause:
            self._timeline.interrupt(cause)
        else:
            self._timeline.watch(self._accounts)

    def _next_stretch(self, until: int) -> tuple[int, str | None]:
        """How far the clock may go at once, and why that stretch is a gap, if it is."""
        now, partitions = self._timeline.now, self._partitions.values()
        for partition in partitions:
            if (lost_until := partition.lost_until) > now:
                return min(until, lost_until), "the topic's retention deleted records before they were read"
        if self._settings.max_silence is None:
            return until, None
        # The clock waits at the last record, until the next one or the limit shows what the silence was.
        last, limit = self._last_record, span(self._settings.max_silence)
        stamps = sorted(record.time for partition in partitions for record in partition.fetched)
        upcoming = min([*stamps[:1], *(partition.reached for partition in partitions)])
        if upcoming > now and upcoming - last > limit:
            return min(until, upcoming), f"the topic had no record for over {self._settings.max_silence:g}s"
        for stamp in stamps:
            if stamp > now and stamp - last > limit:
                break
            last = max(last, stamp)
        return min(until, last + 1), None

    def _next_boundary(self) -> int:
        return (self._timeline.now // self._length + 1) * self._length

    def _move_to(self, moment: int) -> None:
        if moment >= self._next_boundary() and self._partitions:
            for notice in self._failures.count(self._next_boundary() - 1):
                self._timeline.add(notice)
            self._bookmarks.write(moment // self._length * self._length, self._partitions)
        self._timeline.advance(moment)
