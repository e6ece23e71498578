"""Run a replay's pipeline on the chosen runner, and show how far it is."""

import os
import threading
from collections.abc import Sequence
from pathlib import Path

import msgspec

from pipeline.config.rules import new_loop
from pipeline.config.settings import ReplayOptions, Settings
from pipeline.inputs.inspection import ShowProgress
from pipeline.inputs.pilot import prime, read_seeds
from pipeline.inputs.recording import Recording
from pipeline.replay.graph import ProgressFile, Replay, add_replay
from pipeline.results.report import write_report
from pipeline.runners import Runner, open_runner
from pipeline.runners.local import cores
from pipeline.store import files
from pipeline.store.run import RunDirectory, new_summary
from policy_state.errors import EarshotError
from transforms.classify.analyser import frozen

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
    """Play recorded posts as if they were live, and write the run and its report."""
    loop, seeds = new_loop(settings), read_seeds(settings)
    run.refuse_foreign_files()
    if not overwrite:
        run.make_room(overwrite=False)
    with files.scratch_folder() as scratch:
        recording = Recording.open(paths, reading, scratch)
        # The pieces of an archive or of a run's own posts are copies, so the paths as given are checked too.
        found = [piece.file.path for piece in recording.pieces]
        _refuse_input_inside(run, [*paths, *found, *filter(None, [settings.pilot])])
        pilot = prime(loop, settings, reading)
        summary = new_summary(settings, "replay", run.path.rstrip("/").rpartition("/")[2])
        summary.inputs, summary.pilot = recording.inputs(), pilot.inputs if pilot else []
        summary.reading = msgspec.to_builtins(reading)
        workers = reading.workers or (cores() if recording.size > _WORTH_PROCESSES else 1)
        with open_runner(beam_options, job="earshot-replay", streaming=False, workers=workers) as runner:
            # An earlier run is removed only once the new one's input has been found and recognised.
            run.make_room(overwrite=overwrite)
            job = Replay(
                recording=recording,
                settings=settings,
                topic=frozen(settings.topic),
                terms=bool(loop.rules.dimensions),
                pilot=pilot,
                loop=loop.to_bytes(),
                run=run,
                summary=summary,
                progress=ProgressFile(Path(scratch, "progress") if runner.is_local else None),
            )
            add_replay(runner.pipeline, job, seeds, scratch if runner.is_local else None)
            _run(runner, job.progress, show)
    if not (run.has_summary() and run.summary().finished):
        raise EarshotError(f"The replay was stopped before its end, so {run.path} is incomplete.")
    write_report(run)


def _refuse_input_inside(run: RunDirectory, paths: Sequence[str]) -> None:
    def as_folder(path: str) -> str:
        return files.join(path if files.is_remote(path) else os.path.realpath(os.path.expanduser(path)), "")

    for path in paths:
        if as_folder(path).startswith(as_folder(run.path)):
            raise EarshotError(f"{path} lies inside {run.path}, which would be replaced. Choose another --out.")


def _run(runner: Runner, progress: ProgressFile, show: ShowProgress) -> None:
    ended = threading.Event()

    def watch() -> None:
        while not ended.wait(0.5):
            show(progress.read())

    watcher = threading.Thread(target=watch, daemon=True)
    watcher.start()
    try:
        runner.run()
    finally:
        ended.set()
        watcher.join()
    show(progress.read())
