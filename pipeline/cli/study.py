"""`earshot init`, `check` and `amend`: the commands that deal with a study file."""

import os
import shlex
from typing import Annotated

import typer

from pipeline.cli.live import StudyFile
from pipeline.cli.terminal import say
from pipeline.config.keys import moment_in, seconds_in, split_list
from pipeline.config.starter import study_text, usual_stay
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
    keywords: Annotated[str | None, typer.Option(metavar="A,B", help="What is on topic, as words.")] = None,
    describe: Annotated[str | None, typer.Option(metavar="SENTENCE", help="What is on topic, by meaning.")] = None,
    examples: Annotated[
        str | None, typer.Option(metavar="FILE", help="What is on topic, as a table of `text` and `label`.")
    ] = None,
    k: Annotated[int, typer.Option("--k", min=1, max=MAX_K, metavar="N", help="Accounts to follow at once.")] = 50,
    window: Annotated[str, typer.Option(metavar="LENGTH", help="How long each follow set lasts.")] = "15m",
    file: Annotated[list[str] | None, typer.Option("--file", metavar="FILE", help="Recorded posts to play.")] = None,
) -> None:
    """Write a short, commented study file to start from."""
    from pipeline.connectors.registry import DEFAULT_SOURCE, settings_type

    kind = source or ("recording" if file else DEFAULT_SOURCE)
    platform = settings_type(kind)
    if file and kind != "recording":
        raise EarshotError(f"--file goes with --source recording, not {kind}.")
    if not study.lower().endswith(".toml"):
        raise EarshotError(f"A study file's name ends in .toml, as in {study}.toml.")
    if files.exists(study):
        raise EarshotError(f"{study} already exists. Edit it, or choose another name.")
    if examples is not None and not files.exists(examples):
        raise EarshotError(f"--examples: there is no file {examples}.")

    def from_study(path: str) -> str:
        return (
            path
            if os.path.isabs(path) or files.is_remote(path)
            else os.path.relpath(path, os.path.dirname(study) or ".")
        )

    words = split_list(keywords or "")
    if not (words or describe or examples):
        words = ["climate", "emissions"]  # to be edited
    stay = usual_stay(seconds_in(window))
    keys = {
        "keywords": words,
        "match": words and "loose",
        "describe": describe,
        "examples": examples and from_study(examples),
        "k": k,
        "window": window,
        "stay": None if platform.page else stay,  # a source that is asked brings all that is new, however seldom
        "reward": "count",
        "random_share": 0.1,
    }
    recordings = [*map(from_study, file or [])] or ["posts.jsonl"]
    text = study_text(os.path.basename(study), kind, platform.starter, keys, recordings)
    files.write(study, text.encode())
    say(f"Wrote {study}. {platform.starter.advice}, then run: earshot check {shlex.quote(study)}")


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
    """Apply a study file's changed topic, k, weights, random share, budget or deadline to its run."""
    from pipeline.connectors.registry import load_study
    from pipeline.live import amending

    changes, starts = amending.amend(load_study(study), moment_in(since, "--from"))
    if not changes:
        say(f"{study} already matches the study, so nothing was amended.")
        return
    when = f"the window that begins at {starts:%Y-%m-%d %H:%M:%S} UTC" if starts else "the next follow set"
    say(f"Amended, from {when}:", *(f"  {change}" for change in changes), "Stored posts keep their verdicts.")
