"""`earshot label`, which teaches a topic by asking yes or no of posts."""

import sys
from typing import TYPE_CHECKING, Annotated

import typer

from pipeline.cli.flags import Only
from pipeline.cli.models import estimate_lines, most_scored
from pipeline.cli.terminal import remark, say, stdout, warn
from pipeline.config.keys import seconds_in
from pipeline.config.settings import ReadOptions
from pipeline.store import files
from pipeline.wording import counted
from policy_state.errors import EarshotError
from transforms.classify.spec import TopicSpec

if TYPE_CHECKING:
    import pyarrow as pa

    from pipeline.experiments.labelling import Lesson
    from transforms.classify.analyser import Analyser
    from transforms.classify.answers import Answer

_ROUND = 24
_POOL = 20_000
_LONGEST_SHOWN = 1000
_KEYS = ("y", "n", "s", "u", "q")


def label(
    spec: TopicSpec,
    options: ReadOptions,
    paths: Annotated[
        list[str] | None,
        typer.Argument(metavar="[POSTS]...", help="Recorded posts, a run, or a study file for its own stream."),
    ] = None,
    only: Only = None,
    listen: Annotated[str, typer.Option(metavar="LENGTH", help="How long to listen to a study's stream.")] = "3m",
    out: Annotated[str | None, typer.Option(metavar="CSV", help="Write the questions to a sheet instead.")] = None,
    size: Annotated[int, typer.Option(min=1, metavar="N", help="Posts in that sheet.")] = 100,
    answers: Annotated[
        list[str] | None,
        typer.Option(metavar="FILE", help="Add a sheet's answers. Give two people's, to measure their agreement."),
    ] = None,
    overwrite: Annotated[bool, typer.Option("--overwrite", help="Replace an earlier file at --out.")] = False,
) -> None:
    """Teach a topic: answer yes or no on the posts that it learns most from. The answers go to --examples."""
    from pipeline.connectors.registry import load_study
    from pipeline.experiments import labelling
    from pipeline.experiments.preview import sample_posts, write_answers

    study = load_study(paths[0]) if paths and len(paths) == 1 and paths[0].lower().endswith(".toml") else None
    if study and spec != TopicSpec(examples=spec.examples):
        raise EarshotError("The topic is the study's own. Edit it there, and give no flag of a topic but --examples.")
    whole = study.topic if study else spec
    if whole.topics and not only:
        raise EarshotError(f"Say with --only which topic to teach: {', '.join(whole.topics)}.")
    topic = whole.only(only)
    if not (path := spec.examples or topic.examples):
        raise EarshotError("Name the file that keeps your answers, as in --examples answers.csv.")
    if not (paths or answers):
        raise EarshotError("Name a file of posts, a run or a study file, or give a filled sheet to --answers.")
    if out is not None:
        files.require_free(out, overwrite=overwrite, inputs=[*(paths or []), path, *(answers or [])])
        if not out.lower().endswith(".csv"):
            raise EarshotError(f"The sheet is written as CSV, so --out {out} must end in .csv.")
    lesson = labelling.Lesson(topic, path)
    if answers:
        _add_sheets(lesson, answers, options.encoding)
    analyser = lesson.topic()
    warn(*analyser.warnings)
    if paths and (out or not answers):
        limit = min(_POOL, most_scored(analyser))
        if study:
            remark(f"Listening for {listen}, or until {limit:,} posts have come. They are held only in memory.")
        posts = (
            labelling.listen(study, seconds_in(listen, "listen"), limit)
            if study
            else sample_posts(paths, options, limit)[0]
        )
        if out:
            write_answers(out, questions := lesson.questions(analyser, posts, size))
            posts_in = f"{out} has {counted(len(questions), 'post')}."
            say(f"{posts_in} Write yes or no in its first column, and give it to --answers.")
            return
        analyser = _teach(lesson, analyser, posts)
    say("", *_standing(lesson, analyser))
    if study and lesson.answers():
        naming = "" if topic.examples == path else f"Give {path} as `examples` in {paths and paths[0]}. "
        say(f"{naming}If the study has begun, `earshot amend` applies the answers.")


def _teach(lesson: "Lesson", analyser: "Analyser", posts: "pa.Table") -> "Analyser":
    say("Is each post on topic? Press y for yes, n for no, s to skip, u to undo, or q to stop. Each answer is saved.")
    asked: list[Answer] = []
    while True:
        if not (questions := lesson.questions(analyser, posts, _ROUND)):
            say("", "No post is left to ask about.")
            return analyser
        waiting = questions[::-1]
        while waiting:
            text = " ".join(waiting[-1].text.split())
            say("", f"{len(asked) + 1}. {text[:_LONGEST_SHOWN]}{'...' * (len(text) > _LONGEST_SHOWN)}")
            if (key := _key()) == "q":
                return lesson.topic()
            if key != "u":
                asked.append(waiting.pop())
                if key != "s":
                    lesson.add([asked[-1]._replace(label=key == "y")])
            elif asked:
                waiting.append(asked.pop())
                lesson.remove(lambda row: row.text.split() == waiting[-1].text.split())  # noqa: B023 (called at once)
        analyser = lesson.topic()
        say("", *_standing(lesson, analyser))


def _key() -> str:
    """One of `_KEYS`. At a terminal it needs no Enter, and Ctrl-C or the end of the input is q."""
    while True:
        stdout.print("[y/n/s/u/q] ", end="")
        try:
            typed = typer.getchar() if sys.stdin.isatty() else sys.stdin.readline()
        except (KeyboardInterrupt, EOFError):
            typed = ""
        key = typed.strip().lower()[:1] if typed else "q"
        say(key)
        if key in _KEYS:
            return key


def _standing(lesson: "Lesson", analyser: "Analyser") -> list[str]:
    given = [row for row in lesson.answers() if row.label is not None]
    yes, tests = sum(bool(row.label) for row in given), sum(row.is_test for row in given)
    lines = [f"{lesson.path} has {counted(len(given), 'answer')}, {yes:,} of them yes. {tests:,} are kept as tests."]
    if accuracy := analyser.tested():
        lines += estimate_lines(accuracy.precision, accuracy.recall, ())
    return lines


def _add_sheets(lesson: "Lesson", paths: list[str], encoding: str | None) -> None:
    from pipeline.experiments.labelling import joined
    from transforms.classify.answers import load_answers

    if len(paths) > 2:
        raise EarshotError("--answers takes one sheet, or two people's copies of one.")
    answers, agreement = joined([load_answers(path, encoding) for path in paths])
    if agreement:
        shared, disputed, kappa = agreement
        figure = "undefined" if kappa is None else f"{kappa:.2f}"
        say(f"They agree on {shared - len(disputed):,} of {counted(shared, 'post')}; Cohen's kappa is {figure}.")
        if disputed:
            say("These are left out, since they differ:", *(f"  {' '.join(text.split())[:200]}" for text in disputed))
    elif not answers:
        raise EarshotError(f"{paths[0]} has no labels yet. Write yes or no in its column `label`.")
    lesson.add(answers)
