"""`earshot replay`."""

from typing import Annotated

import typer

from pipeline.cli.terminal import progress_bars, say, warn
from pipeline.config.settings import ReplayOptions, Settings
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
    from pipeline.store.run import RunDirectory

    run = RunDirectory(out)
    with progress_bars("reading", "playing") as show:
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
