"""`earshot up`, `stop` and `service`, and `up`'s three parts: `capture`, `run` and `archive`."""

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


def stop(study: StudyFile) -> None:
    """End a study on purpose, as Ctrl-C does, from any terminal."""
    from pipeline.connectors.registry import load_study
    from pipeline.live.service import stop_file, stop_study

    settings = load_study(study)
    say(
        f"{settings.name} has stopped." if stop_study(settings) else f"{settings.name} was not running, and stays so.",
        f"`earshot up` resumes it. To resume it as a service, delete {stop_file(settings)} and start the unit.",
    )


def service(study: StudyFile, context: typer.Context) -> None:
    """Print a systemd unit that keeps a study running after a logout or a reboot. Other options go to Beam."""
    from pipeline.connectors.registry import load_study
    from pipeline.live.service import unit_of

    print(unit_of(study, load_study(study), context.args), end="")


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
