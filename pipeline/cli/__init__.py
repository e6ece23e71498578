"""The `earshot` command. Modules here only parse and print, and import anything slow inside their commands."""

import importlib
import logging
import sys

import typer

from pipeline.cli.flags import with_flags
from pipeline.cli.terminal import stderr
from pipeline.config.allocation import tune_allocation
from pipeline.config.wording import printable
from policy_state.errors import EarshotError

# Each command is the function of its own name in one of these modules, in the order that --help lists them.
COMMANDS = {
    "demo": ["demo"],
    "files": ["inspect", "convert"],
    "models": ["train", "preview"],
    "replay": ["replay"],
    "compare": ["compare"],
    "policies": ["policies", "simulate"],
    "study": ["init", "check", "amend"],
    "accounts": ["seeds", "recheck"],
    "live": ["up", "capture", "run", "archive"],
    "results": ["status", "tail", "sources", "report", "why", "export"],
    "upkeep": ["steer", "forget", "verify"],
}
_TAKING_BEAM_OPTIONS = {"replay", "run", "up"}
# Kafka's failures reach us as exceptions.
LOG_LEVELS = {"root": "ERROR", "pipeline": "INFO", "transforms": "INFO", "kafka": "CRITICAL"}


def build_app() -> typer.Typer:
    app = typer.Typer(
        help="Focused real-time capture from social media: learn which k accounts to listen to.",
        no_args_is_help=True,
        add_completion=False,
        pretty_exceptions_enable=False,
        rich_markup_mode=None,
    )
    app.callback()(lambda: None)
    for module_name, names in COMMANDS.items():
        module = importlib.import_module(f"{__name__}.{module_name}")
        for name in names:
            lenient = name in _TAKING_BEAM_OPTIONS
            settings = {"allow_extra_args": lenient, "ignore_unknown_options": lenient}
            app.command(name, context_settings=settings)(with_flags(getattr(module, name)))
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
