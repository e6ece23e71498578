"""The `earshot` command. Modules here only parse and print, and import anything slow inside their commands."""

import importlib
import logging
import sys
from typing import Annotated, Any

import typer
from typer.core import TyperGroup

from pipeline import __version__
from pipeline.allocation import tune_allocation
from pipeline.cli.flags import with_flags
from pipeline.cli.terminal import say, stderr
from pipeline.wording import printable
from policy_state.errors import EarshotError

# The commands by task, as --help lists them. Each is a function, named with its module in this package.
TASKS = {
    "Try it": ["demo.demo"],
    "Read files, and shape a topic": [
        "files.inspect",
        "files.convert",
        "models.preview",
        "label.label",
        "models.train",
    ],
    "Plan a study on a recording": ["replay.replay", "replay.compare"],
    "Start a study": ["study.init", "study.seeds", "study.check", "study.up", "study.service"],
    "Watch and steer it": ["results.status", "results.tail", "upkeep.steer", "study.amend", "study.stop"],
    "Read and share a run": ["results.report", "results.sources", "results.why", "results.export"],
    "Keep a run right": ["upkeep.forget", "upkeep.recheck", "upkeep.verify"],
    "The published policies": ["policies.policies", "policies.simulate"],
    "The three parts of `up`, to run apart": ["study.capture", "study.run", "study.archive"],
}
_TAKING_BEAM_OPTIONS = {"replay", "run", "service", "up"}
# Kafka's failures reach us as exceptions.
LOG_LEVELS = {"root": "ERROR", "pipeline": "INFO", "transforms": "INFO", "kafka": "CRITICAL"}


class _ByTask(TyperGroup):
    """Lists the commands under their tasks, each with its whole first sentence."""

    def format_commands(self, ctx: Any, formatter: Any) -> None:
        width = max(map(len, self.commands))
        for task, paths in TASKS.items():
            names = [path.partition(".")[2] for path in paths]
            with formatter.section(task):
                formatter.write_dl([(name.ljust(width), self.commands[name].get_short_help_str(200)) for name in names])


def _print_version(asked: bool) -> None:
    if asked:
        say(f"earshot {__version__}")
        raise typer.Exit


def _options(
    version: Annotated[bool, typer.Option("--version", callback=_print_version, help="Print the version.")] = False,
) -> None:
    pass


def build_app() -> typer.Typer:
    app = typer.Typer(
        cls=_ByTask,
        help="Focused real-time capture from social media: learn which k accounts to listen to.",
        no_args_is_help=True,
        add_completion=False,
        pretty_exceptions_enable=False,
        rich_markup_mode=None,
    )
    app.callback()(_options)
    for paths in TASKS.values():
        for path in paths:
            module, name = path.split(".")
            command = getattr(importlib.import_module(f"{__name__}.{module}"), name)
            lenient = name in _TAKING_BEAM_OPTIONS
            settings = {"allow_extra_args": lenient, "ignore_unknown_options": lenient}
            app.command(name, context_settings=settings)(with_flags(command))
    return app


def main() -> None:
    tune_allocation()
    logging.basicConfig(format="%(asctime)s %(message)s", datefmt="%H:%M:%S")
    for name, level in LOG_LEVELS.items():
        logging.getLogger(name).setLevel(level)
    run_command(sys.argv[1:])


def run_command(arguments: list[str]) -> None:
    """Run a command line in this process. It ends in SystemExit, with the command's status."""
    try:
        build_app()(arguments, prog_name="earshot")
    except (EarshotError, OSError) as error:
        stderr.print(f"Error: {printable(str(error), keep_lines=True)}", soft_wrap=True)
        sys.exit(2)
