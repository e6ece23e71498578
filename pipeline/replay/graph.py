"""The Beam batch pipeline of a replay."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from functools import partial
from typing import Any

import apache_beam as beam
import pyarrow as pa
from apache_beam.metrics import Metrics
from apache_beam.pvalue import AsList, AsSingleton

from pipeline.inputs.recording import Rest
from pipeline.inputs.sort import Spilled, grouped, spill
from pipeline.replay.writing import Replay, finish_run, write_rows
from transforms.beam import ChooseAccounts, ClassifyPosts
from transforms.beam.sorting import Gather, Shuffle, SortByWindow
from transforms.windows.recorded import RecordedChooser
from transforms.windows.state import LoopKeeper


def add_replay(pipeline: beam.Pipeline, replay: Replay, seeds: Sequence[str], scratch: str | None) -> None:
    """With a `scratch` folder, which only the local runner needs, posts are grouped there and not in memory."""
    recording, settings = replay.recording, replay.settings
    shuffle = partial(ShuffleOnDisk, scratch) if scratch else Shuffle
    sort = SortByWindow(
        settings.window_seconds,
        seeds,
        buckets=recording.buckets,
        span_posts=recording.options.batch_size,
        shuffle=shuffle,
        check=replay.check,
    )
    chooser = RecordedChooser(LoopKeeper(replay.start, replay.save), keep_matches=settings.keep_matches)

    read = pipeline | ReadPosts(replay)
    # Classifying comes before the sort, because there it is spread over every worker at no cost.
    played = (
        read.posts | ClassifyPosts.for_run(replay.topic, terms=replay.terms) | sort | ChooseAccounts.for_run(chooser)
    )
    _ = (played.rows, read.rest) | WriteRun(replay, shuffle)


class ReadPosts(beam.PTransform):
    """A recording's files -> `.posts`, in blocks, and `.rest`, which is all else that each block held."""

    def __init__(self, replay: Replay) -> None:
        super().__init__()
        self._replay = replay

    def expand(self, begin: beam.pvalue.PBegin) -> Any:
        pieces = begin | "Pieces" >> beam.Create(range(len(self._replay.recording.pieces)))
        read = beam.FlatMap(_read, self._replay).with_output_types(pa.Table)
        return pieces | "Read" >> read.with_outputs("rest", main="posts")


class ShuffleOnDisk(beam.PTransform):
    """Groups as `Shuffle` does, for the local runner, which would hold all that it groups in memory.

    With `in_order`, one worker gives the groups in order of key, so that no later step has to hold one back.
    """

    def __init__(self, scratch: str, *, in_order: bool) -> None:
        super().__init__()
        self._scratch, self._in_order = scratch, in_order

    def expand(self, parts: beam.PCollection) -> beam.PCollection:
        write = partial(spill, folder=self._scratch)
        if self._in_order:
            groups = parts | Gather(write, grouped) | beam.FlatMap()
        else:
            places = parts | beam.FlatMap(lambda values: write(values).items()).with_output_types(tuple[int, Any])
            groups = places | beam.GroupByKey()
        return groups | "Load" >> beam.MapTuple(lambda key, places: (key, _Loaded(list(places))))


@dataclass
class _Loaded:
    """Spilled values, each read only when its turn comes."""

    places: list[Spilled]

    def __iter__(self) -> Iterator[Any]:
        return map(Spilled.load, self.places)


class WriteRun(beam.PTransform):
    """(The rows of played windows, the rest of the recording) -> the run directory."""

    def __init__(self, replay: Replay, shuffle: Any) -> None:
        super().__init__()
        self._replay, self._shuffle = replay, shuffle

    def expand(self, inputs: Any) -> beam.PCollection:
        (rows, rest), replay = inputs, self._replay
        # As a side input, this refuses a file of no use before anything is written.
        checked = rest | "Check files" >> Gather(Rest.brief, replay.recording.check_files)
        written = rows | "Write windows" >> beam.Map(lambda some, _: write_rows(replay, some), AsSingleton(checked))
        return (
            rest
            | "Gather the rest" >> beam.Map(lambda one: {0: one})
            | "Group the rest" >> self._shuffle(in_order=True)
            | "Finish"
            >> beam.Map(
                lambda rests, done, warnings: finish_run(replay, done, rests[1], warnings),
                AsList(written),
                AsSingleton(checked),
            )
        )


def _read(index: int, replay: Replay) -> Iterator[Any]:
    recording = replay.recording
    for posts, rest in recording.read(index):
        Metrics.counter("earshot", "posts_read").inc(len(posts))
        yield posts
        yield beam.TaggedOutput("rest", rest)
    replay.progress.add("reading", recording.pieces[index].size / max(recording.size, 1))
