"""The commands that take a study file: to write and check it, and to start, amend and stop the study."""

import os
import shlex
from typing import TYPE_CHECKING, Annotated

import typer

from pipeline.cli.terminal import say
from pipeline.config.keys import moment_in, seconds_in, split_list
from pipeline.config.settings import ReadOptions
from pipeline.config.starter import study_text, usual_stay
from pipeline.store import files
from pipeline.wording import counted
from policy_state.errors import EarshotError
from policy_state.rules import MAX_K
from transforms.classify.spec import TopicSpec

if TYPE_CHECKING:
    from pipeline.config.study import Study

StudyFile = Annotated[str, typer.Argument(metavar="STUDY.toml", help="The study file.")]
Api = Annotated[str | None, typer.Option(metavar="URL", help="The platform's API, if not the usual one.")]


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


def seeds(
    topic: TopicSpec,
    options: ReadOptions,
    origins: Annotated[
        list[str] | None,
        typer.Argument(metavar="FROM...", help="Addresses of lists, starter packs or feeds; files of posts."),
    ] = None,
    search: Annotated[
        list[str] | None, typer.Option(metavar="WORDS", help="Search the platform's profiles. Repeatable.")
    ] = None,
    limit: Annotated[int, typer.Option(min=1, metavar="N", help="Most accounts from a search, or from files.")] = 100,
    out: Annotated[str, typer.Option(metavar="FILE", help="The file to write.")] = "seeds.txt",
    overwrite: Annotated[bool, typer.Option("--overwrite", help="Replace the file at --out.")] = False,
    api: Api = None,
    source: Annotated[
        str | None, typer.Option(metavar="TYPE", help="The platform to ask, if not the one that `init` chooses.")
    ] = None,
) -> None:
    """Draft a seeds file to review, from a profile search, a starter pack, a list, a feed or files of posts."""
    from pipeline.connectors.registry import DEFAULT_SOURCE, settings_in
    from pipeline.connectors.seeds import authors_in, seeds_file

    if not (origins or search):
        raise EarshotError("Give the address of a list, a starter pack or a feed, a file of posts, or --search WORDS.")
    files.require_free(out, overwrite=overwrite, inputs=origins or [])
    platform = settings_in({"type": source or DEFAULT_SOURCE} | ({"api": api} if api else {}))
    groups = [origin for origin in origins or [] if platform.is_group(origin)]
    paths = [origin for origin in origins or [] if origin not in groups]
    found = [authors_in(paths, options, topic, limit)] if paths else []
    if groups or search:
        found += platform.find_accounts(groups, search or [], limit)
    text, count = seeds_file(found)
    if not count:
        raise EarshotError("No account was found, so nothing was written. Try other words or another source.")
    files.write(out, text.encode())
    say(f"Wrote {counted(count, 'account')} to {out}. Review it, then name it in the study file as `seeds`.")


def check(study: StudyFile) -> None:
    """Try a study's topic, model, source, credentials, seeds and broker, and name each mend. Captures nothing."""
    from pipeline.live.checks import check_study

    problems = []
    for finding in check_study(_load(study)):
        say(*f"{finding.verdict:<8} {finding.part:<7} {finding.text}".split("\n"))
        if finding.verdict == "problem":
            problems.append(finding.part)
    if problems:
        raise EarshotError(f"{study} has {counted(len(problems), 'problem')} to mend: {', '.join(problems)}.")
    say(f"Ready. Start it with: earshot up {shlex.quote(study)}")


def up(study: StudyFile, context: typer.Context) -> None:
    """Run a whole live study on this machine until Ctrl-C. Running it again resumes. Other options go to Beam."""
    from pipeline.live import supervisor
    from pipeline.results.status import closing_lines
    from pipeline.store.run import RunDirectory

    settings = _load(study)
    supervisor.up(study, settings, context.args)
    say(*closing_lines(RunDirectory(settings.out)))


def service(study: StudyFile, context: typer.Context) -> None:
    """Print a systemd unit that keeps a study running after a logout or a reboot. Other options go to Beam."""
    from pipeline.live.service import unit_of

    print(unit_of(study, _load(study), context.args), end="")


def amend(
    study: StudyFile,
    since: Annotated[
        str | None,
        typer.Option("--from", metavar="TIME", help="A UTC date or time (ISO 8601). Default: the next follow set."),
    ] = None,
) -> None:
    """Apply a study file's changed topic, k, weights, random share, budget or deadline to its run."""
    from pipeline.live import amending

    changes, starts = amending.amend(_load(study), moment_in(since, "--from"))
    if not changes:
        say(f"{study} already matches the study, so nothing was amended.")
        return
    when = f"the window that begins at {starts:%Y-%m-%d %H:%M:%S} UTC" if starts else "the next follow set"
    say(f"Amended, from {when}:", *(f"  {change}" for change in changes), "Stored posts keep their verdicts.")


def stop(study: StudyFile) -> None:
    """End a study on purpose, as Ctrl-C does, from any terminal."""
    from pipeline.live.service import stop_file, stop_study

    settings = _load(study)
    say(
        f"{settings.name} has stopped." if stop_study(settings) else f"{settings.name} was not running, and stays so.",
        f"`earshot up` resumes it. To resume it as a service, delete {stop_file(settings)} and start the unit.",
    )


def capture(study: StudyFile) -> None:
    """Run only the connector: from the platform to the posts topic."""
    from pipeline.live import roles

    roles.capture(_load(study))


def run(study: StudyFile, context: typer.Context) -> None:
    """Run only the streaming pipeline, which holds the policy. Other options go to Beam."""
    from pipeline.live import roles

    roles.run(_load(study), context.args)


def archive(study: StudyFile) -> None:
    """Run only the archiver: from the results topic to the run directory."""
    from pipeline.live import roles

    roles.archive(_load(study))


def _load(path: str) -> "Study":
    from pipeline.connectors.registry import load_study

    return load_study(path)
