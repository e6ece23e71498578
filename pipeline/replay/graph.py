"""The Beam batch pipeline of a replay, and how its workers write the run directory."""

import copy
from collections import defaultdict
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass, replace
from functools import partial
from pathlib import Path
from typing import Any

import apache_beam as beam
import pyarrow as pa
import pyarrow.compute as pc
from apache_beam.metrics import Metrics
from apache_beam.pvalue import AsList, AsSingleton

from pipeline.config.settings import Settings
from pipeline.inputs.pieces import by_server
from pipeline.inputs.pilot import PilotPosts, refuse_overlap
from pipeline.inputs.recording import NOTHING_IN_PERIOD, Recording, Rest, Spilled, grouped, spill
from pipeline.store.checkpoints import save_checkpoint
from pipeline.store.deletions import apply_deletions
from pipeline.store.manifest import Summary
from pipeline.store.run import RunDirectory, accounts_heard, add_up, window_part
from pipeline.store.tables import conform, table_of
from pipeline.wording import counted
from policy_state.errors import EarshotError
from transforms.beam.sorting import Gather, Shuffle, SortByWindow
from transforms.beam.steps import Choose, classify_lazily
from transforms.classify.analyser import Analyser, load_analyser
from transforms.classify.spec import TopicSpec
from transforms.loop import Loop
from transforms.parse.completion import cut_warnings
from transforms.posts import MICROSECONDS, Parsed
from transforms.windows.recorded import PlayedRows, RecordedChooser
from transforms.windows.sorting import Outline, Span
from transforms.windows.state import LoopKeeper

_COUNTED = ("gaps", "windows", "truth")  # the small tables, from which the summary's totals come


@dataclass(frozen=True)
class ProgressFile:
    """Where workers, which may be other processes, report the share done of each stage. Remote ones have no path."""

    path: Path | None = None

    def add(self, stage: str, share: float) -> None:
        if self.path:
            with self.path.open("a") as file:
                file.write(f"{stage} {share}\n")

    def read(self) -> dict[str, float]:
        done: dict[str, float] = defaultdict(float)
        for line in self.path.read_text().split("\n")[:-1] if self.path and self.path.exists() else []:
            stage, share = line.split()
            done[stage] += float(share)
        return done


@dataclass(frozen=True, kw_only=True)
class Replay:
    """One replay, as it is sent to its workers."""

    recording: Recording
    settings: Settings
    topic: TopicSpec  # frozen
    terms: bool  # whether the policy takes contexts
    pilot: PilotPosts | None
    loop: bytes  # before the first window
    run: RunDirectory
    summary: Summary  # before anything is counted
    progress: ProgressFile

    def check(self, outline: Outline) -> None:
        self.recording.refuse_strays(outline, self.settings.rules.window_seconds)
        if outline.ends:
            refuse_overlap(self.pilot, outline.ends[0][0])

    def start(self, analyser: Analyser) -> Loop:
        return Loop.from_bytes(self.loop)

    def save(self, loop: Loop, encoded: bytes) -> None:
        save_checkpoint(self.run.path, loop, encoded)


def write_rows(replay: Replay, rows: PlayedRows) -> PlayedRows:
    """Store some windows, and return only what `finish_run` needs of them. A retry writes the same files again."""
    run, span = replay.run, rows.span
    if rows.windows.start == span.first_window:
        run.create(_summary(replay, [rows._replace(tables={})]))
    run.append(window_part(rows.windows.start), rows.tables)
    replay.progress.add("playing", len(rows.windows) / (span.last_window + 1 - span.first_window))
    return rows._replace(tables={name: conform(name, rows.tables[name]) for name in _COUNTED if name in rows.tables})


def finish_run(replay: Replay, written: Iterable[PlayedRows], rests: Iterable[Rest], warnings: list[str]) -> None:
    """Store everything in the input that was not a post, and write the summary's totals."""
    if not (played := sorted(written, key=lambda rows: rows.windows.start)):
        raise EarshotError(NOTHING_IN_PERIOD)
    run, summary = replay.run, _summary(replay, played)
    run.write_summary(summary)
    heard = pa.array(accounts_heard(run, summary), pa.string())
    notices = {}
    for rest in rests:
        rejected = {"rejected": table_of("rejected", rest.block.rejected)}
        run.append(rest.name, rejected)
        add_up(summary, rejected)
        summary.counts.outside += rest.outside
        profiles = rest.block.profiles.filter(pc.field("account").isin(heard))
        notices[rest.name] = replace(rest.block, rejected=[], profiles=profiles)
    whole = Parsed.join(notices[name] for name in sorted(notices))
    tables = {
        "deletions": table_of("deletions", by_server(whole.deletions, replay.recording.pieces)),
        "gaps": table_of("gaps", [(loss.time, loss.time, loss.cause, True, False) for loss in whole.losses]),
        "profiles": whole.profiles,
    }
    run.append(window_part(played[0].windows.start), tables)
    add_up(summary, tables)
    summary.counts.skipped = whole.skipped
    run.write_summary(summary)
    apply_deletions(run, tables["deletions"])
    summary.warnings = [
        *dict.fromkeys(note for piece in replay.recording.pieces for note in piece.notes),
        *warnings,
        *cut_warnings(sum(span.cut_texts for span in _spans(played)), summary.counts.read),
        *(replay.pilot.warnings if replay.pilot else []),
        *_warnings(summary, load_analyser(replay.topic), played[0].span.absent_seeds),
    ]
    summary.finished = True
    run.write_summary(summary)


def _summary(replay: Replay, played: Sequence[PlayedRows]) -> Summary:
    summary, span = copy.deepcopy(replay.summary), played[0].span
    summary.first_window, summary.last_window = span.first_window, span.last_window
    for rows in played:
        add_up(summary, rows.tables)
        summary.counts.read += rows.posts
    summary.counts.duplicates = sum(each.copies for each in _spans(played)) - summary.counts.read
    return summary


def _spans(played: Sequence[PlayedRows]) -> list[Span]:
    """Each once, though a long one's rows come in several lots."""
    return [rows.span for rows in played if rows.windows.start == rows.span.start]


def _warnings(summary: Summary, analyser: Analyser, absent_seeds: int) -> Iterator[str]:
    assert summary.first_window is not None
    assert summary.last_window is not None
    length = summary.window_seconds * MICROSECONDS
    if analyser.overlaps(summary.first_window * length, (summary.last_window + 1) * length):
        yield "The model's corpus overlaps this stream in time, so the result may flatter the policy."
    if summary.counts.rejected:
        yield f"{counted(summary.counts.rejected, 'record')} could not be used; rejected/ has each with its reason."
    if summary.counts.windows == 1:
        yield "All posts fall in one window, so there was nothing to learn. Use a shorter --window."
    elif not summary.counts.posts:
        yield "Nothing was captured. Check that the seeds are written as the stream writes its authors."
    elif analyser.has_topic and not summary.counts.on_topic:
        yield "No captured message was on topic. `earshot preview` shows what the topic matches."
    yield from analyser.warnings
    if absent_seeds:
        yield f"{absent_seeds:,} of the seeds never appear in the stream, as author or as target."


def add_replay(pipeline: beam.Pipeline, replay: Replay, seeds: Sequence[str], scratch: str | None) -> None:
    """With a `scratch` folder, which only the local runner needs, posts are grouped there and not in memory."""
    recording, settings = replay.recording, replay.settings
    shuffle = partial(ShuffleOnDisk, scratch) if scratch else Shuffle
    sort = SortByWindow(
        settings.rules.window_seconds,
        seeds,
        buckets=recording.buckets,
        span_posts=recording.options.batch_size,
        shuffle=shuffle,
        check=replay.check,
    )
    chooser = RecordedChooser(LoopKeeper(replay.start, replay.save), keep_matches=settings.keep_matches)

    read = pipeline | ReadPosts(replay, seeds)
    # Classifying comes before the sort, because there it is spread over every worker at no cost.
    played = read.posts | classify_lazily(replay.topic, terms=replay.terms) | sort | Choose(chooser)
    _ = (played.rows, read.rest) | WriteRun(replay, shuffle)


class ReadPosts(beam.PTransform):
    """A recording's files -> `.posts`, in blocks, and `.rest`, which is all else that each block held."""

    def __init__(self, replay: Replay, seeds: Sequence[str]) -> None:
        super().__init__()
        self._replay, self._seeds = replay, list(seeds)

    def expand(self, begin: beam.pvalue.PBegin) -> Any:
        pieces = begin | "Pieces" >> beam.Create(range(len(self._replay.recording.pieces)))
        read = beam.FlatMap(_read, self._replay, self._seeds).with_output_types(pa.Table)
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


def _read(index: int, replay: Replay, seeds: list[str]) -> Iterator[Any]:
    recording = replay.recording
    for posts, rest in recording.read(index, seeds):
        Metrics.counter("earshot", "posts_read").inc(len(posts))
        yield posts
        yield beam.TaggedOutput("rest", rest)
    replay.progress.add("reading", recording.pieces[index].size / max(recording.size, 1))
