"""Beam's FnApiRunner, in this process or in a few beside it."""

import json
from contextlib import ExitStack, nullcontext

import apache_beam as beam
from apache_beam.options.pipeline_options import DirectOptions
from apache_beam.runners.portability.fn_api_runner import fn_runner

from pipeline.config.kafka import KafkaSettings
from pipeline.runners import failures, options, patches, workers
from pipeline.runners.base import JobOptions, Runner


class LocalRunner(Runner):
    """Runs a graph on this machine, with no Java.

    While a source is open, only what is fused with it runs. So a streaming graph is made of ParDos alone, stateful
    ones included: no Flatten, grouping, side input or timer.
    """

    is_local = True

    def __init__(self, job: JobOptions, cleanup: ExitStack) -> None:
        super().__init__(job, cleanup)
        options.refuse_unknown(job.unparsed)
        direct = job.options.view_as(DirectOptions)
        if job.streaming:
            direct.direct_num_workers, direct.direct_running_mode = 1, "in_memory"
        elif direct.direct_num_workers == 1:
            direct.direct_num_workers = job.workers
        environment = None
        if direct.direct_num_workers != 1 and direct.direct_running_mode != "multi_threading":
            environment = workers.WorkerEnvironment(
                json.dumps(job.options.get_all_options(drop_default=True), default=str)
            )
            direct.direct_running_mode = ""  # any named mode would replace the environment
        self.pipeline = self._new_pipeline(fn_runner.FnApiRunner(default_environment=environment))

    def read(self, kafka: KafkaSettings, topic: str, since_ms: int | None) -> beam.PTransform:
        from pipeline.runners.local_kafka import ReadTopic  # slow to import, and a replay has no need of it

        return ReadTopic(kafka, topic, since_ms)

    def write(self, kafka: KafkaSettings, topic: str) -> beam.PTransform:
        from pipeline.runners.local_kafka import WriteTopic

        return beam.ParDo(WriteTopic(kafka, topic))

    def _execute(self, reported: failures.Reported) -> None:
        with (
            patches.grpc_on_loopback(),
            patches.bundles_untimed(),
            patches.metrics_dropped() if self._job.streaming else nullcontext(),
        ):
            self.pipeline.run().wait_until_finish()
