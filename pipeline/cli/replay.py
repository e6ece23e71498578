"""The commands that play a recording as if it were live: `replay` and `compare`."""

import textwrap
from pathlib import Path
from typing import Annotated

import msgspec
import typer
from msgspec import Meta
from rich.table import Column, Table

from pipeline.cli.terminal import progress_bars, remark, say, stdout, warn
from pipeline.config.settings import ReplayOptions, Settings
from pipeline.store import files
from pipeline.wording import printable
from policy_state.errors import EarshotError

Recordings = Annotated[
    list[str],
    typer.Argument(metavar="FILE...", help="Recorded posts: files, folders or globs, or - for standard input."),
]


def replay(
    arguments: Recordings,
    out: Annotated[str, typer.Option(metavar="RUN", help="The run directory to write.")],
    settings: Settings,
    reading: ReplayOptions,
    overwrite: Annotated[bool, typer.Option("--overwrite", help="Replace an earlier replay at --out.")] = False,
) -> None:
    """Play recorded posts as if live, and keep what the policy would have captured. Other options go to Beam."""
    paths, beam_options = _split(arguments)
    from pipeline.replay import launch
    from pipeline.results.status import closing_lines
    from pipeline.runners.local import cores, spare_workers
    from pipeline.store.run import RunDirectory

    run = RunDirectory(out)
    with spare_workers(reading.workers or cores()), progress_bars("reading", "playing") as show:
        launch.replay(paths, settings, reading, run, overwrite=overwrite, beam_options=beam_options, show=show)
    warn(*run.summary().warnings)
    say(*closing_lines(run))


def _split(arguments: list[str]) -> tuple[list[str], list[str]]:
    """Options that are not ours arrive among the files. Each takes the next word unless it has an `=`."""
    paths: list[str] = []
    options: list[str] = []
    for previous, word in zip(["", *arguments], arguments, strict=False):
        is_value = previous.startswith("--") and "=" not in previous
        (options if word.startswith("--") or is_value else paths).append(word)
    if not paths:
        raise EarshotError("Name at least one file of posts, before any Beam options.")
    return paths, options


_FILES = ("compare.html", "compare.json", "compare.svg")


class Contest(msgspec.Struct, frozen=True, kw_only=True):
    policies: Annotated[
        list[str],
        Meta(description="What to compare: names, each perhaps with parameters as in cucbv:c=0.01, or `all`."),
    ] = []
    repeats: Annotated[int, Meta(ge=1, le=1000, description="How many seeds to play, from --seed on.")] = 3
    other_k: Annotated[
        list[int] | None, Meta(description="Other values of k, each played with one seed. Default: k/4 and 4k.")
    ] = None
    other_window: Annotated[
        list[str] | None,
        Meta(description="Other windows for the policies, each with one seed. Default: a quarter and four times."),
    ] = None


def compare(
    paths: Recordings,
    out: Annotated[str, typer.Option(metavar="DIR", help="The folder for the page, the JSON and the chart.")],
    contest: Contest,
    settings: Settings,
    reading: ReplayOptions,
    overwrite: Annotated[bool, typer.Option("--overwrite", help="Replace an earlier comparison at --out.")] = False,
) -> None:
    """Replay recorded posts with several policies, beside what you could do without one, and recommend a method."""
    files.require_free(*(files.join(out, name) for name in _FILES), overwrite=overwrite)
    if not files.is_remote(out) and Path(out).is_file():
        raise EarshotError(f"--out {out} is a file. Name a folder.")
    from pipeline.experiments.compare import page
    from pipeline.experiments.compare.contest import compare as run_contest

    with progress_bars("reading", "playing") as show:
        comparison = run_contest(paths, settings, reading, show=show, **msgspec.structs.asdict(contest))

    (first, *figures), rows = page.table(comparison)
    # With narrow headings, the table fits in 80 columns.
    columns = [Column(textwrap.fill(heading, 9), justify="right", no_wrap=True) for heading in figures]
    grid = Table(Column(first, overflow="fold"), *columns, box=None, pad_edge=False, collapse_padding=True)
    for entry, cells in rows:
        grid.add_row(printable(entry.label), *cells, style=None if entry.role in ("policy", "rival") else "dim")
    stdout.print(grid)
    failures = [f"{entry.label} could not run. {entry.failure}" for entry in comparison.entries if entry.failure]
    say("", *comparison.verdicts, *failures)
    warn(*comparison.warnings)
    page.write_files(comparison, out)
    remark(f"Wrote {', '.join(_FILES)} in {out}")
    say("", *comparison.recommendation)
    if comparison.command:
        say("", "In a study file:", *(f"  {line}" for line in comparison.study_keys))
        say("To replay it:", f"  {comparison.command}")
