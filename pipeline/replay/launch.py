"""Run a replay's pipeline on the chosen runner, and show how far it is."""

import dataclasses
import os
import pickle
import threading
from collections.abc import Callable, Iterator, Sequence
from contextlib import ExitStack, contextmanager
from functools import partial

from pipeline.config.reading import ReplayOptions
from pipeline.config.rules import new_loop
from pipeline.config.settings import Settings
from pipeline.inputs.lists import read_seeds
from pipeline.inputs.sort.job import SortJob, plan_job
from pipeline.inputs.sort.scratch import scratch_folder
from pipeline.inputs.sort.shards import Shard, SortedInput
from pipeline.replay.featurising import Featuriser
from pipeline.replay.graph import add_replay
from pipeline.replay.writing import write_run
from pipeline.results.report.page import write_report
from pipeline.runners import Runner, open_runner
from pipeline.store import files
from pipeline.store.run import RunDirectory
from policy_state.errors import EarshotError

ShowProgress = Callable[[dict[str, float]], None]  # the share done of reading, classifying and playing

_WORTH_PROCESSES = 32 << 20  # bytes of input; below this, starting workers costs more than they save


def replay(
    paths: Sequence[str],
    settings: Settings,
    reading: ReplayOptions,
    run: RunDirectory,
    *,
    overwrite: bool = False,
    beam_options: Sequence[str] = (),
    show: ShowProgress = lambda done: None,
) -> None:
    terms, seeds = bool(new_loop(settings).rules.dimensions), read_seeds(settings)
    run.refuse_foreign_files()
    if not overwrite:
        run.make_room(overwrite=False)
    with _prepared(paths, settings, reading, beam_options) as (job, runner):
        # An earlier run is removed only once the new one's input has been found and recognised.
        _refuse_input_inside(run, job)
        run.make_room(overwrite=overwrite)
        play = partial(write_run, job=job, settings=settings, seeds=seeds, run=run)
        add_replay(runner.pipeline, Featuriser(job=job, topic=settings, terms=terms), play)
        _run(runner, job, show)
    if not (run.has_summary() and run.summary().finished):
        raise EarshotError(f"The replay was stopped before its end, so {run.path} is incomplete.")
    write_report(run)


@contextmanager
def featurised(
    paths: Sequence[str],
    settings: Settings,
    reading: ReplayOptions,
    *,
    terms: bool,
    show: ShowProgress = lambda done: None,
) -> Iterator[tuple[SortJob, SortedInput]]:
    """Featurise once on this machine, for callers that then play the shards many times."""
    with _prepared(paths, settings, reading, ()) as (job, runner):
        add_replay(runner.pipeline, Featuriser(job=job, topic=settings, terms=terms), partial(_hand_over, job))
        _run(runner, job, show)
        if not files.exists(job.path("layout")):
            raise EarshotError("Reading was stopped before its end.")
        yield job, pickle.loads(files.read(job.path("layout")))


def _hand_over(job: SortJob, layout: SortedInput, shards: Iterator[Shard]) -> None:
    files.write(job.path("layout"), pickle.dumps(dataclasses.replace(layout, shards=list(shards))))


@contextmanager
def _prepared(
    paths: Sequence[str], settings: Settings, reading: ReplayOptions, beam_options: Sequence[str]
) -> Iterator[tuple[SortJob, Runner]]:
    with ExitStack() as stack:
        job = plan_job(paths, reading, settings.window_seconds, stack.enter_context(scratch_folder()))
        workers = reading.workers or (_cores() if job.size > _WORTH_PROCESSES else 1)
        runner = stack.enter_context(open_runner(beam_options, job="earshot-replay", streaming=False, workers=workers))
        if runner.scratch:
            job = dataclasses.replace(job, scratch=stack.enter_context(scratch_folder(runner.scratch)))
        yield job, runner


def _refuse_input_inside(run: RunDirectory, job: SortJob) -> None:
    def whole(path: str) -> str:
        return path if files.is_remote(path) else os.path.realpath(path)

    for piece in job.pieces:
        if whole(piece.path).startswith(files.join(whole(run.path), "")):
            raise EarshotError(f"{piece.name} lies inside {run.path}, which would be replaced. Choose another --out.")


def _cores() -> int:
    return len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count() or 1


def _run(runner: Runner, job: SortJob, show: ShowProgress) -> None:
    ended = threading.Event()

    def watch() -> None:
        while not ended.wait(0.5):
            show(job.progress())

    watcher = threading.Thread(target=watch, daemon=True)
    watcher.start()
    try:
        runner.run()
    finally:
        ended.set()
        watcher.join()
    show(job.progress())
