"""Beam's options, parsed strictly: Beam itself only warns of one that it does not know."""

import argparse
import difflib
from collections.abc import Collection, Sequence

from apache_beam.options.pipeline_options import PipelineOptions

from policy_state.errors import EarshotError


def parse(arguments: Sequence[str]) -> tuple[argparse.Namespace, list[str]]:
    """The options of the Python SDK, and the arguments left over."""
    parsers: list[argparse.ArgumentParser] = []
    PipelineOptions([]).get_all_options(add_extra_args_fn=parsers.append)  # Beam hands its parser to this function
    (parser,) = parsers
    parser.exit_on_error = False
    try:
        return parser.parse_known_args(list(arguments))
    except argparse.ArgumentError as error:
        raise EarshotError(f"A Beam option is wrong: {error}") from None


def refuse_unknown(unparsed: Sequence[str], runner_options: Collection[str] = ()) -> None:
    """Refuse what is neither one of the runner's own options nor the value that follows it."""
    takes_value = False
    for argument in unparsed:
        flag, equals, _ = argument.partition("=")
        if flag.startswith("--") and flag[2:] in runner_options:
            takes_value = not equals
        elif takes_value and not flag.startswith("--"):
            takes_value = False
        else:
            close = difflib.get_close_matches(flag.lstrip("-"), [*vars(parse([])[0]), *runner_options], 1, 0.8)
            advice = f"Did you mean Beam's --{close[0]}?" if close else "See --help."
            raise EarshotError(f"{flag} is not an option of this command or of the Beam runner. {advice}")
