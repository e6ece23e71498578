"""`earshot up`, and its three parts: `capture`, `run` and `archive`."""

from typing import Annotated

import typer

from pipeline.cli.terminal import say

StudyFile = Annotated[str, typer.Argument(metavar="STUDY.toml", help="The study file.")]


def up(study: StudyFile, context: typer.Context) -> None:
    """Run a whole live study on this machine until Ctrl-C. Running it again resumes. Other options go to Beam."""
    from pipeline.connectors.registry import load_study
    from pipeline.live import supervisor
    from pipeline.results.status import closing_lines
    from pipeline.store.run import RunDirectory

    settings = load_study(study)
    supervisor.up(study, settings, context.args)
    say(*closing_lines(RunDirectory(settings.out)))


def capture(study: StudyFile) -> None:
    """Run only the connector: from the platform to the posts topic."""
    from pipeline.connectors.registry import load_study
    from pipeline.live import roles

    roles.capture(load_study(study))


def run(study: StudyFile, context: typer.Context) -> None:
    """Run only the streaming pipeline, which holds the policy. Other options go to Beam."""
    from pipeline.connectors.registry import load_study
    from pipeline.live import roles

    roles.run(load_study(study), context.args)


def archive(study: StudyFile) -> None:
    """Run only the archiver: from the results topic to the run directory."""
    from pipeline.connectors.registry import load_study
    from pipeline.live import roles

    roles.archive(load_study(study))
