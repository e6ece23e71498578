"""`earshot init`, `check` and `amend`: the commands that deal with a study file."""

import os
import shlex
from typing import Annotated

import typer

from pipeline.cli.live import StudyFile
from pipeline.cli.terminal import say
from pipeline.config.keys import moment_in, seconds_in
from pipeline.config.starter import study_text
from pipeline.config.wording import counted
from pipeline.store import files
from policy_state.errors import EarshotError
from policy_state.rules import MAX_K


def init(
    study: StudyFile,
    source: Annotated[
        str | None,
        typer.Option(metavar="TYPE", help="bluesky (the default), x, feeds, mastodon, kafka, recording or a plug-in."),
    ] = None,
    keywords: Annotated[str, typer.Option(metavar="A,B", help="What is on topic.")] = "climate,emissions",
    k: Annotated[int, typer.Option("--k", min=1, max=MAX_K, metavar="N", help="Accounts to follow at once.")] = 50,
    window: Annotated[str, typer.Option(metavar="LENGTH", help="How long each follow set lasts.")] = "15m",
    file: Annotated[list[str] | None, typer.Option("--file", metavar="FILE", help="Recorded posts to play.")] = None,
) -> None:
    """Write a short, commented study file to start from."""
    from pipeline.connectors.registry import DEFAULT_SOURCE, settings_type

    kind = source or ("recording" if file else DEFAULT_SOURCE)
    starter = settings_type(kind).starter
    if file and kind != "recording":
        raise EarshotError(f"--file goes with --source recording, not {kind}.")
    if not study.lower().endswith(".toml"):
        raise EarshotError(f"A study file's name ends in .toml, as in {study}.toml.")
    if files.exists(study):
        raise EarshotError(f"{study} already exists. Edit it, or choose another name.")
    seconds_in(window)
    folder = os.path.dirname(study) or "."
    recordings = [
        path if os.path.isabs(path) or files.is_remote(path) else os.path.relpath(path, folder) for path in file or []
    ]
    words = [word.strip() for word in keywords.split(",") if word.strip()]
    text = study_text(
        os.path.basename(study),
        kind,
        starter,
        keywords=words,
        recordings=recordings or ["posts.jsonl"],
        k=k,
        window=window,
    )
    files.write(study, text.encode())
    say(f"Wrote {study}. {starter.advice}, then run: earshot check {shlex.quote(study)}")


def check(study: StudyFile) -> None:
    """Try a study's topic, model, source, credentials, seeds and broker, and name each mend. Captures nothing."""
    from pipeline.connectors.registry import load_study
    from pipeline.live.checks import check_study

    problems = []
    for finding in check_study(load_study(study)):
        say(*f"{finding.verdict:<8} {finding.part:<7} {finding.text}".split("\n"))
        if finding.verdict == "problem":
            problems.append(finding.part)
    if problems:
        raise EarshotError(f"{study} has {counted(len(problems), 'problem')} to mend: {', '.join(problems)}.")
    say(f"Ready. Start it with: earshot up {shlex.quote(study)}")


def amend(
    study: StudyFile,
    since: Annotated[
        str | None,
        typer.Option("--from", metavar="TIME", help="A UTC date or time (ISO 8601). Default: the next follow set."),
    ] = None,
) -> None:
    """Apply a study file's changed topic, k, weights, random_share or daily_posts to its run, running or stopped."""
    from pipeline.connectors.registry import load_study
    from pipeline.live import amending

    changes, starts = amending.amend(load_study(study), moment_in(since, "--from"))
    if not changes:
        say(f"{study} already matches the study, so nothing was amended.")
        return
    when = f"the window that begins at {starts:%Y-%m-%d %H:%M:%S} UTC" if starts else "the next follow set"
    say(f"Amended, from {when}:", *(f"  {change}" for change in changes), "Stored posts keep their verdicts.")
