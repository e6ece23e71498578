"""Choose a runner from Beam's options."""

import re
from collections.abc import Iterator, Sequence
from contextlib import ExitStack, contextmanager

from apache_beam.options.pipeline_options import PipelineOptions

from pipeline.runners import options
from pipeline.runners.base import JobOptions, Runner
from policy_state.errors import EarshotError


@contextmanager
def open_runner(arguments: Sequence[str], *, job: str, streaming: bool, workers: int = 1) -> Iterator[Runner]:
    """A runner with an empty pipeline. `workers` is the number of processes for a local batch job."""
    known, unparsed = options.parse(arguments)
    kind = _runner_type(known.runner or "local")
    # The strictest rule for a name is Dataflow's: lower-case letters, digits and dashes, from a letter on.
    name = known.job_name or "-".join(["earshot", *re.findall("[a-z0-9]+", job.lower().removeprefix("earshot"))])
    defaults = kind.streaming_defaults if streaming else ()
    beam_options = PipelineOptions([*defaults, *arguments], streaming=streaming, job_name=name, runner=None)
    with ExitStack() as cleanup:
        yield kind(
            JobOptions(name=name, streaming=streaming, workers=workers, options=beam_options, unparsed=unparsed),
            cleanup,
        )


def _runner_type(name: str) -> type[Runner]:
    """Imports only the one asked for, so that a local replay and its workers never load Kafka's clients."""
    match name.rpartition(".")[2].lower().removesuffix("runner"):
        # Beam's DirectRunner is a switch that may download Prism. Here it always means the runner in this process.
        case "local" | "direct" | "fnapi":
            from pipeline.runners.local import LocalRunner

            return LocalRunner
        case "flink":
            from pipeline.runners.flink import FlinkRunner

            return FlinkRunner
        case "dataflow":
            from pipeline.runners.dataflow import DataflowRunner

            return DataflowRunner
    raise EarshotError(f"Earshot does not run on {name}. Use --runner local, flink or dataflow.")
