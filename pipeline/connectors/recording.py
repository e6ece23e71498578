"""Play recorded posts as a platform would, at a chosen pace or in lock step with the policy."""

import logging
import time
from collections.abc import Iterable, Iterator, Sequence
from contextlib import ExitStack
from itertools import islice, starmap
from typing import Annotated, Any, Literal

import msgspec
import pyarrow as pa
from msgspec import Meta

from pipeline.config.settings import ReplayOptions
from pipeline.config.starter import Starter
from pipeline.config.toml import beside
from pipeline.connectors.remote import StateFile
from pipeline.connectors.source import (
    Event,
    Finished,
    Payload,
    Source,
    SourceContext,
    SourceSettings,
    Tick,
    Watching,
    accounts_of,
)
from pipeline.inputs.pieces import by_server
from pipeline.inputs.recording import Recording, SortedRecording, put_in_order
from pipeline.store import files
from policy_state.rules import in_methods
from transforms.parse.platforms.canonical import as_record
from transforms.posts import MICROSECONDS, POSTS, PROFILES, Deletion, Loss, Post, Profile, latest_profiles

_log = logging.getLogger(__name__)

_ROWS_AT_ONCE = 5000


class RecordingSettings(SourceSettings, tag="recording", frozen=True, kw_only=True):
    files: Annotated[list[str] | str, Meta(description="Anything that `earshot replay` reads.")]
    speed: Annotated[
        Annotated[float, Meta(gt=0)] | None,
        Meta(description="Times faster than real time. Left out, each window waits for its follow set."),
    ] = None
    read: Annotated[
        ReplayOptions,
        in_methods("The files were read with {}."),
        Meta(description="A table: columns, since, until and so on, as for replay."),
    ] = ReplayOptions()

    title = "a recording played as if live"
    starter = Starter("""\
files = {files}   # anything that `earshot replay` reads
# speed = 60   # times faster than real time; left out, as fast as the policy answers""")


class _Origin(msgspec.Struct):
    """Ties the recording's clock to the machine's, so that it runs on while the connector is down."""

    recorded: int
    machine: float
    speed: float
    format_version: Literal[1] = 1


class RecordingSource(Source):
    sees_everyone = True

    def __init__(self, settings: RecordingSettings, context: SourceContext) -> None:
        self._settings, self._context = settings, context
        self.lock_step = settings.speed is None
        self._length = context.window_seconds * MICROSECONDS
        self._origin_file = StateFile(context.run, "recording.json", _Origin)
        self._origin: _Origin | None = None
        self._cleanup = ExitStack()
        self._payloads: Iterator[Payload] | None = None
        self._next: Payload | None = None
        self._profiles = PROFILES.empty_table()
        self._unreported: dict[str, int] = {}  # each account's row of those
        self._changes: list[Event] = []
        self._now = self._end = 0

    def poll(self, timeout: float) -> Sequence[Event]:
        if self._payloads is None:
            self._start()
            return [Tick(self._now) if self._now < self._end else Finished(self._end)]
        events, self._changes = self._changes, []
        until = min(self._advance(timeout), self._end)
        while self._next and self._next.time < until:
            events.append(self._next)
            self._next = next(self._payloads, None)
        self._now = until
        return [*events, Tick(until) if until < self._end else Finished(until)]

    def follow(self, accounts: frozenset[str]) -> None:
        self._changes.append(Watching(self._now, accounts))
        self._changes += [Payload(self._now, as_record(profile)) for profile in self._met(accounts)]
        if self._settings.speed and self._origin is None:
            self._origin = _Origin(self._now, time.time(), self._settings.speed)
            self._origin_file.write(self._origin)

    def describe(self, posts: Sequence[Payload]) -> Sequence[Profile]:
        return self._met(account for post in posts for account in post.accounts)

    def resolve(self, names: Sequence[str]) -> list[str]:
        return self._read(names).seeds

    def check(self) -> list[str]:
        rejected = (record for rest in self._read().rests() for record in rest.block.rejected)
        return [f"Some of the recording cannot be used: {record.reason}" for record in islice(rejected, 1)]

    def close(self) -> None:
        self._cleanup.close()

    def _read(self, seeds: Sequence[str] = ()) -> SortedRecording:
        named = self._settings.files
        paths = [beside(self._context.folder, path) for path in ([named] if isinstance(named, str) else named)]
        folder = self._cleanup.enter_context(files.scratch_folder())
        recording = Recording.open(paths, self._settings.read, folder)
        return put_in_order(recording, self._context.window_seconds, folder, seeds=seeds)

    def _start(self) -> None:
        recording = self._read()
        self._now, self._end = recording.windows.start * self._length, recording.windows.stop * self._length
        if self._context.resume_at is not None:
            self._now = max(self._now, self._context.resume_at)
            origin = self._origin_file.read("Delete it to play on from the last sealed window.")
            if origin and origin.speed == self._settings.speed:
                self._origin = origin
                self._now = self._clock()
        if self._now >= self._end:
            _log.warning("The study has reached the end of its recording, so there is nothing more to capture.")
        self._payloads = _payloads(recording, self._length, self._now)
        self._next = next(self._payloads, None)
        self._profiles = latest_profiles(
            pa.concat_tables([self._profiles, *(rest.block.profiles for rest in recording.rests())])
        )
        self._unreported = {account: place for place, account in enumerate(self._profiles["account"].to_pylist())}

    def _met(self, accounts: Iterable[str]) -> list[Profile]:
        """The profiles of those that have not been reported yet."""
        places = [self._unreported.pop(account) for account in accounts if account in self._unreported]
        return [Profile(*row) for row in _rows(self._profiles.take(sorted(places)), "fetched")] if places else []

    def _clock(self) -> int:
        if self._origin is None:  # it starts with the first follow set
            return self._now
        elapsed = (time.time() - self._origin.machine) * self._origin.speed * MICROSECONDS
        return max(self._now, self._origin.recorded + int(elapsed))

    def _advance(self, timeout: float) -> int:
        """How far to play now: never past the open window, so that a new set can be applied in between."""
        window_end = (self._now // self._length + 1) * self._length
        if self._settings.speed is None:
            return window_end
        time.sleep(max(0, min(timeout, (window_end - self._clock()) / MICROSECONDS / self._settings.speed)))
        return min(self._clock(), window_end)


open_source = RecordingSource


def _payloads(recording: SortedRecording, length: int, since: int) -> Iterator[Payload]:
    """As canonical JSON. Of the records that have no place in time, the unusable come first, notices last."""
    if since == recording.windows.start * length:
        yield from (Payload(since, bad.record.encode()) for rest in recording.rests() for bad in rest.block.rejected)
    for span in recording.spans:
        if span.stop * length <= since:
            continue
        for post in starmap(Post, _rows(recording.block(span).select(POSTS.names), "time")):
            if post.time >= since:
                yield Payload(post.time, as_record(post), accounts_of(post), post=post)
    deletions = by_server([each for rest in recording.rests() for each in rest.block.deletions], recording.pieces)
    notices: list[Deletion | Loss] = [*deletions, *(loss for rest in recording.rests() for loss in rest.block.losses)]
    yield from (Payload(recording.windows.stop * length - 1, as_record(notice)) for notice in notices)


def _rows(table: pa.Table, time_column: str) -> Iterator[tuple[Any, ...]]:
    """A table's rows, with their times in microseconds."""
    times = table[time_column].cast(pa.int64())
    for batch in table.set_column(table.column_names.index(time_column), time_column, times).to_batches(_ROWS_AT_ONCE):
        yield from zip(*(column.to_pylist() for column in batch.columns), strict=True)
