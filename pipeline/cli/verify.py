"""`earshot verify`."""

from typing import Annotated

import typer

from pipeline.cli.results import Run
from pipeline.cli.terminal import stdout
from pipeline.config.wording import counted, printable
from pipeline.store import files


def verify(
    run: Run,
    repair: Annotated[
        bool, typer.Option("--repair", help="Set damaged files aside as gaps, and rebuild what can be rebuilt.")
    ] = False,
) -> None:
    """Check every file of a run. Exits with 1 if one is damaged or missing, unless it is repaired."""
    from pipeline.connectors.registry import load_study
    from pipeline.results.forgetting import finish_forgetting
    from pipeline.results.report.page import write_report
    from pipeline.store import verifying
    from pipeline.store.run import RunDirectory

    study = load_study(run) if run.lower().endswith(".toml") and not files.names(run) else None
    directory = RunDirectory(study.out if study else run)
    found = verifying.verify(directory)
    lines = [f"{fault.path} {fault.fault}." for fault in found.faults]
    for table, spans in found.absent.items():
        lines.append(f"{table}/ lacks {counted(sum(map(len, spans)), 'window')}, so some of its files are missing.")
    _say(lines or [f"All {counted(found.checked, 'file')} are whole."])
    if lines and not repair:
        _say(["Restore them from a backup if you have one. Otherwise run this again with --repair."])
        raise typer.Exit(1)
    done = verifying.repair(directory, found, study) if repair else []
    _say(done)
    finish_forgetting(directory)
    if done:
        write_report(directory)


def _say(lines: list[str]) -> None:
    for line in lines:
        stdout.print(printable(line), soft_wrap=True)
