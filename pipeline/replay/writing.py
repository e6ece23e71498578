"""Play the featurised shards and write the run directory."""

import hashlib
from collections.abc import Iterator, Sequence
from concurrent.futures import Future, ThreadPoolExecutor
from itertools import islice

import numpy as np
import pyarrow as pa

from pipeline.config.rules import new_loop
from pipeline.config.settings import Settings
from pipeline.inputs.sort import scratch
from pipeline.inputs.sort.job import SortJob
from pipeline.inputs.sort.seeds import spelled_as_recorded
from pipeline.inputs.sort.shards import Shard, SortedInput
from pipeline.replay.featurising import read_messages
from pipeline.store import files
from pipeline.store.checkpoints import save_checkpoint
from pipeline.store.deletions import apply_deletions
from pipeline.store.ledger import Ledger, captured_posts
from pipeline.store.run import RunDirectory, add_up, new_summary, window_part
from pipeline.store.summary import Input, Summary
from pipeline.store.tables import table_of
from policy_state.window import Steering
from transforms.classify.analyser import Analyser, load_analyser
from transforms.loop import Found
from transforms.messages import Messages
from transforms.posts import MICROSECONDS
from transforms.windows.playing import Played, play

_EXPOSURE_ROWS_PER_PART = 500_000


def describe_inputs(job: SortJob) -> list[Input]:
    inputs = []
    for piece in {piece.path: piece for piece in job.pieces}.values():
        digest = hashlib.sha256()
        with files.open_bytes(piece.path) as file:
            while chunk := file.read(1 << 20):
                digest.update(chunk)
        inputs.append(Input(name=piece.name, format=piece.format, sha256=digest.hexdigest()))
    return sorted(inputs, key=lambda entry: entry.name)


def write_run(
    layout: SortedInput,
    shards: Iterator[Shard],
    *,
    job: SortJob,
    settings: Settings,
    seeds: Sequence[str],
    run: RunDirectory,
) -> None:
    summary = new_summary(settings, "replay", run.path.rstrip("/").rpartition("/")[2])
    summary.inputs = describe_inputs(job)
    summary.first_window, summary.last_window = layout.first_window, layout.last_window
    run.create(summary)
    loop, analyser = new_loop(settings), load_analyser(settings)
    seeds, absent = spelled_as_recorded(job, seeds)
    found = loop.open(layout.first_window, Steering(seeds=seeds))
    windows_per_part = max(1, _EXPOSURE_ROWS_PER_PART // settings.k)

    def store(messages: Messages, played: list[Played], found: Found) -> None:
        tables = _tables(messages, played, found, analyser, job.window_seconds)
        run.append(window_part(played[0].seen.window), tables)
        add_up(summary, tables)
        run.write_summary(summary)
        job.mark("playing", len(played) / (layout.last_window + 1 - layout.first_window))

    # Windows must be played one after another, so writing goes to a second thread.
    with ThreadPoolExecutor(1) as helper:
        stored: Future[None] = helper.submit(lambda: None)
        for shard in shards:
            messages = read_messages(job, shard)
            summary.counts.read += len(messages)
            windows = play(loop, messages, range(shard.start, shard.stop), analyser)
            while played := list(islice(windows, windows_per_part)):
                stored.result()
                stored, found = helper.submit(store, messages, played, found), []
        stored.result()

    save_checkpoint(run.path, loop)
    _store_the_rest(job, layout, run, summary)
    summary.warnings = [
        *dict.fromkeys(note for piece in job.pieces for note in piece.notes),
        *_warnings(summary, analyser),
    ]
    if absent:
        summary.warnings.append(f"{len(absent):,} of the seeds never appear in the stream, as author or as target.")
    summary.finished = True
    run.write_summary(summary)


def _tables(
    messages: Messages, played: list[Played], found: Found, analyser: Analyser, window_seconds: int
) -> dict[str, pa.Table]:
    ledger = Ledger(window_seconds)
    ledger.note_found(played[0].seen.window, found)
    for window in played:
        ledger.note_window(window.choice, window.seen, messages.on_topic(window.visible, analyser))
        ledger.note_found(window.seen.window + 1, window.found)
    visible = np.concatenate([window.visible for window in played])
    is_followed = np.concatenate([window.is_followed for window in played])
    why = pa.array(["sampled", "followed"]).take(is_followed.astype(np.int8))
    posts = messages.table.take(visible).append_column("why", why)
    return ledger.tables() | {"posts": captured_posts(posts, messages.on_topic(visible, analyser), window_seconds)}


def _store_the_rest(job: SortJob, layout: SortedInput, run: RunDirectory, summary: Summary) -> None:
    """Everything in the input that was not a post."""
    for name in files.names(job.path("rejected")):
        rejected = {"rejected": scratch.read_table(job.path("rejected", name))}
        run.append(name, rejected)
        add_up(summary, rejected)
    gaps = [(loss.time, loss.time, loss.cause, True) for loss in layout.rest.losses]
    notices = {"deletions": table_of("deletions", layout.rest.deletions), "gaps": table_of("gaps", gaps)}
    run.append(window_part(layout.first_window), notices)
    add_up(summary, notices)
    apply_deletions(run, notices["deletions"])
    summary.counts.duplicates = layout.posts - summary.counts.read
    summary.counts.skipped, summary.counts.outside = layout.rest.skipped, layout.outside


def _warnings(summary: Summary, analyser: Analyser) -> Iterator[str]:
    assert summary.first_window is not None
    assert summary.last_window is not None
    length = summary.window_seconds * MICROSECONDS
    if analyser.overlaps(summary.first_window * length, (summary.last_window + 1) * length):
        yield "The model's corpus overlaps this stream in time, so the result may flatter the policy."
    if summary.counts.rejected:
        yield f"{summary.counts.rejected:,} records could not be used; rejected/ has each with its reason."
    if summary.counts.windows == 1:
        yield "All posts fall in one window, so there was nothing to learn. Use a shorter --window."
    elif not summary.counts.posts:
        yield "Nothing was captured. Check that the seeds are written as the stream writes its authors."
    elif analyser.has_topic and not summary.counts.on_topic:
        yield "No captured message was on topic. `earshot preview` shows what the topic matches."
