"""Choose a runner from Beam's options."""

import re
from collections.abc import Iterator, Sequence
from contextlib import ExitStack, contextmanager

from apache_beam.options.pipeline_options import PipelineOptions

from pipeline.runners import options
from pipeline.runners.base import JobOptions, Runner
from pipeline.runners.dataflow import DataflowRunner
from pipeline.runners.flink import FlinkRunner
from pipeline.runners.local import LocalRunner
from policy_state.errors import EarshotError

# Beam's DirectRunner is a switch that may download Prism. Here it always means the runner in this process.
_RUNNERS: dict[str, type[Runner]] = {
    "local": LocalRunner,
    "direct": LocalRunner,
    "fnapi": LocalRunner,
    "flink": FlinkRunner,
    "dataflow": DataflowRunner,
}


@contextmanager
def open_runner(arguments: Sequence[str], *, job: str, streaming: bool, workers: int = 1) -> Iterator[Runner]:
    """A runner with an empty pipeline. `workers` is the number of processes for a local batch job."""
    known, unparsed = options.parse(arguments)
    kind = _RUNNERS.get((known.runner or "local").rpartition(".")[2].lower().removesuffix("runner"))
    if kind is None:
        raise EarshotError(f"Earshot does not run on {known.runner}. Use --runner local, flink or dataflow.")
    # The strictest rule for a name is Dataflow's: lower-case letters, digits and dashes, from a letter on.
    name = known.job_name or "-".join(["earshot", *re.findall("[a-z0-9]+", job.lower().removeprefix("earshot"))])
    defaults = kind.streaming_defaults if streaming else ()
    beam_options = PipelineOptions([*defaults, *arguments], streaming=streaming, job_name=name, runner=None)
    with ExitStack() as cleanup:
        yield kind(
            JobOptions(name=name, streaming=streaming, workers=workers, options=beam_options, unparsed=unparsed),
            cleanup,
        )
