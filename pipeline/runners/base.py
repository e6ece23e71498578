"""What every runner offers to the code that builds a graph."""

from abc import ABC, abstractmethod
from contextlib import ExitStack
from dataclasses import dataclass

import apache_beam as beam
from apache_beam.options.pipeline_options import PipelineOptions

from pipeline.config.kafka import KafkaSettings
from pipeline.runners import failures
from policy_state.errors import EarshotError


@dataclass(frozen=True, kw_only=True)
class JobOptions:
    """What a runner is told of its job."""

    name: str
    streaming: bool
    workers: int
    options: PipelineOptions
    unparsed: list[str]  # arguments that the Python SDK does not know, though a runner in Java may


class Runner(ABC):
    """An empty Beam pipeline, a way for it to read and write Kafka, and a way to run it."""

    is_local = False
    streaming_defaults: tuple[str, ...] = ()  # Beam options, which the user's own override
    pipeline: beam.Pipeline

    def __init__(self, job: JobOptions, cleanup: ExitStack) -> None:
        self._job = job
        self._cleanup = cleanup

    @abstractmethod
    def read(self, kafka: KafkaSettings, topic: str, since_ms: int | None) -> beam.PTransform:
        """Endless (key, value) bytes, each partition in order from its first record stamped `since_ms` or later."""

    @abstractmethod
    def write(self, kafka: KafkaSettings, topic: str) -> beam.PTransform:
        """Writes (key, value) bytes at least once."""

    @abstractmethod
    def _execute(self, reported: failures.Reported) -> None:
        """Run the graph to its end, and leave nothing running if interrupted."""

    def run(self) -> None:
        """Block until the job ends.

        Ctrl-C cancels it. That is how a streaming job ends, so this returns. A batch job is left unfinished,
        so there the KeyboardInterrupt goes on.
        """
        with failures.intercepted() as reported:
            try:
                self._execute(reported)
            except (Exception, KeyboardInterrupt) as error:
                if failures.was_interrupt(error):
                    if not self._job.streaming:
                        raise KeyboardInterrupt from None
                elif message := failures.mendable_cause(error):
                    raise EarshotError(message) from error
                else:
                    raise

    def _new_pipeline(self, runner: beam.runners.PipelineRunner) -> beam.Pipeline:
        try:
            return beam.Pipeline(runner, self._job.options)
        except ValueError as error:
            raise EarshotError(f"Beam refuses these options. {error}") from None
