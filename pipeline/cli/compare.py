"""`earshot compare`."""

import textwrap
from pathlib import Path
from typing import Annotated

import msgspec
import typer
from msgspec import Meta
from rich.table import Column, Table

from pipeline.cli.replay import Recordings
from pipeline.cli.terminal import progress_bars, remark, say, stdout, warn
from pipeline.config.settings import ReplayOptions, Settings
from pipeline.config.wording import printable
from pipeline.store import files
from policy_state.errors import EarshotError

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
