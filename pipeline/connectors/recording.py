"""Play recorded posts as a platform would, at a chosen pace or in lock step with the policy."""

import time
from collections import deque
from collections.abc import Iterator, Sequence
from contextlib import ExitStack
from typing import Annotated, Literal

import msgspec
import pyarrow as pa
from msgspec import Meta

from pipeline.config.reading import ReplayOptions
from pipeline.config.study import beside
from pipeline.connectors.heard import accounts_of
from pipeline.connectors.source import Event, Finished, Payload, Source, SourceContext, SourceSettings, Tick, Watching
from pipeline.inputs.sort import scratch
from pipeline.inputs.sort.job import SortJob, plan_job
from pipeline.inputs.sort.seeds import spelled_as_recorded
from pipeline.inputs.sort.shards import SortedInput, load_shard, put_in_order
from pipeline.store import files
from transforms.featurise import in_time_order
from transforms.parse.platforms.canonical import as_record
from transforms.posts import MICROSECONDS, POSTS, Deletion, Loss, Post

_ROWS_AT_ONCE = 5000


class RecordingSettings(SourceSettings, tag="recording", frozen=True, kw_only=True):
    files: Annotated[list[str] | str, Meta(description="Anything that `earshot replay` reads.")]
    speed: Annotated[
        Annotated[float, Meta(gt=0)] | None,
        Meta(description="Times faster than real time. Left out, each window waits for its follow set."),
    ] = None
    read: Annotated[ReplayOptions, Meta(description="A table: columns, since, until and so on, as for replay.")] = (
        ReplayOptions()
    )


class _Origin(msgspec.Struct):
    """Ties the recording's clock to the machine's, so that it runs on while the connector is down."""

    recorded: int
    machine: float
    speed: float
    format_version: Literal[1] = 1


class Recording(Source):
    sees_everyone = True

    def __init__(self, settings: RecordingSettings, context: SourceContext) -> None:
        self._settings, self._context = settings, context
        self.lock_step = settings.speed is None
        self._length = context.window_seconds * MICROSECONDS
        self._origin_path = files.join(context.run, "connector", "recording.json")
        self._origin: _Origin | None = None
        self._cleanup = ExitStack()
        self._payloads: Iterator[Payload] | None = None
        self._ahead: deque[Payload] = deque()
        self._changes: list[Event] = []
        self._now = self._end = 0

    def poll(self, timeout: float) -> Sequence[Event]:
        if self._payloads is None:
            self._start()
            return [Tick(self._now) if self._now < self._end else Finished(self._end)]
        events, self._changes = self._changes, []
        until = min(self._advance(timeout), self._end)
        while (payload := self._peek()) and payload.time < until:
            events.append(self._ahead.popleft())
        self._now = until
        return [*events, Tick(until) if until < self._end else Finished(until)]

    def follow(self, accounts: frozenset[str]) -> None:
        self._changes.append(Watching(self._now, accounts))
        if self._settings.speed and self._origin is None:
            self._origin = _Origin(self._now, time.time(), self._settings.speed)
            files.write(self._origin_path, msgspec.json.encode(self._origin))

    def resolve(self, names: Sequence[str]) -> list[str]:
        return spelled_as_recorded(self._read()[0], names)[0]

    def check(self) -> list[str]:
        _, layout = self._read()
        return [f"Some of the recording cannot be used: {record.reason}" for record in layout.rest.rejected[:1]]

    def close(self) -> None:
        self._cleanup.close()

    def _read(self) -> tuple[SortJob, SortedInput]:
        named = self._settings.files
        paths = [beside(self._context.folder, path) for path in ([named] if isinstance(named, str) else named)]
        folder = self._cleanup.enter_context(scratch.scratch_folder())
        job = plan_job(paths, self._settings.read, self._context.window_seconds, folder)
        return job, put_in_order(job)

    def _start(self) -> None:
        job, layout = self._read()
        self._now, self._end = layout.first_window * self._length, (layout.last_window + 1) * self._length
        if self._context.resume_at is not None:
            self._now = max(self._now, self._context.resume_at)
            if files.exists(self._origin_path):
                origin = msgspec.json.decode(files.read(self._origin_path), type=_Origin)
                if origin.speed == self._settings.speed:
                    self._origin = origin
                    self._now = self._clock()
        self._payloads = _payloads(job, layout, self._now)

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

    def _peek(self) -> Payload | None:
        assert self._payloads is not None
        if not self._ahead and (payload := next(self._payloads, None)):
            self._ahead.append(payload)
        return self._ahead[0] if self._ahead else None


def open_source(settings: RecordingSettings, context: SourceContext) -> Source:
    return Recording(settings, context)


def _payloads(job: SortJob, layout: SortedInput, since: int) -> Iterator[Payload]:
    """As canonical JSON. Of the records that have no place in time, the unusable come first, notices last."""
    length = job.window_seconds * MICROSECONDS
    if since == layout.first_window * length:
        for name in files.names(job.path("rejected")):
            records = scratch.read_table(job.path("rejected", name))["record"].to_pylist()
            yield from (Payload(since, record.encode()) for record in records)
    for shard in layout.shards:
        if shard.stop * length <= since:
            continue
        posts = in_time_order(load_shard(job, shard)).select(POSTS.names)
        posts = posts.set_column(POSTS.get_field_index("time"), "time", posts["time"].cast(pa.int64()))
        for batch in posts.to_batches(_ROWS_AT_ONCE):
            for post in (Post(**row) for row in batch.to_pylist() if row["time"] >= since):
                yield Payload(post.time, as_record(post), accounts_of(post))
    notices: list[Deletion | Loss] = [*layout.rest.deletions, *layout.rest.losses]
    yield from (Payload((layout.last_window + 1) * length - 1, as_record(notice)) for notice in notices)
