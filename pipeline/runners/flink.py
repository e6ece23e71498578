"""Apache Flink, through Beam's portable runner: a cluster named by --flink_master, or one inside the job server."""

import hashlib
import itertools
import logging
import tempfile
import time
import uuid
from collections.abc import Sequence
from contextlib import ExitStack, suppress
from pathlib import Path

import apache_beam as beam
import grpc
from apache_beam.options.pipeline_options import (
    DebugOptions,
    FlinkRunnerOptions,
    GoogleCloudOptions,
    PortableOptions,
    SetupOptions,
)
from apache_beam.portability.api import beam_job_api_pb2, beam_job_api_pb2_grpc
from apache_beam.runners.portability.portable_runner import PortableRunner
from apache_beam.runners.runner import PipelineState

from pipeline.broker import jvm
from pipeline.broker.clients import partitions_of
from pipeline.config.kafka import KafkaSettings
from pipeline.runners import failures, flink_cluster, kafka_io, options
from pipeline.runners.base import JobOptions, Runner
from pipeline.runners.patches import grpc_on_loopback
from pipeline.runners.services import POM, JavaServices
from policy_state.errors import EarshotError

_JOB_SETTINGS = {
    # Only whole blocks pass between tasks, so each is sent at once, and no thread has to wake up to flush them.
    "execution.buffer-timeout.interval": "0 ms",
    # About twelve minutes of failing without a break, then the job ends and says why.
    "restart-strategy.type": "exponential-delay",
    "restart-strategy.exponential-delay.attempts-before-reset-backoff": 20,
    "restart-strategy.exponential-delay.reset-backoff-threshold": "10 min",
}

log = logging.getLogger(__name__)


class FlinkRunner(Runner):
    """Submits a graph through a job server of its own, follows the job, and cancels it on leaving."""

    streaming_defaults = (
        "--checkpointing_interval=60000",
        "--max_bundle_time_mills=100",
        "--max_bundle_size=20000",
        "--faster_copy",  # or each record is encoded and decoded again between any two steps, to copy it
        "--auto_watermark_interval=5000",  # windows close on seals, so nothing waits for a watermark
    )

    def __init__(self, job: JobOptions, cleanup: ExitStack) -> None:
        super().__init__(job, cleanup)
        self._starts: list[kafka_io.Start] = []
        master = job.options.view_as(FlinkRunnerOptions).flink_master.removeprefix("http://").rstrip("/")
        self._master = None if master in ("[auto]", "[local]") else master
        if self._master:
            _check_version(self._master)
        endpoint = self._start_services(Path(cleanup.enter_context(tempfile.TemporaryDirectory(prefix="earshot-"))))
        if job.unparsed:
            self._services.wait()
            options.refuse_unknown(job.unparsed, _options_of_job_server(endpoint))
        self._configure(endpoint)
        self.pipeline = self._new_pipeline(PortableRunner())

    def read(self, kafka: KafkaSettings, topic: str, since_ms: int | None) -> beam.PTransform:
        self._starts.append(kafka_io.Start(kafka, topic, since_ms))
        return kafka_io.Read(self._starts[-1], self._services.expansion_service)

    def write(self, kafka: KafkaSettings, topic: str) -> beam.PTransform:
        return kafka_io.Write(kafka, topic, self._services.expansion_service)

    def _start_services(self, folder: Path) -> str:
        settings: dict[str, object] = dict(_JOB_SETTINGS) if self._job.streaming else {"restart-strategy.type": "none"}
        if self._master is None:
            settings |= flink_cluster.ON_LOOPBACK | {"execution.checkpointing.dir": (folder / "checkpoints").as_uri()}
        flink_cluster.write_config(folder, settings)
        job_port, artifact_port = jvm.free_ports(2)
        expansion = [
            "--defaultEnvironmentType=EMBEDDED",
            "--experiments=use_deprecated_read",  # Flink never asks the splittable reader for a checkpoint
            f"--filesToStage={jvm.jars(POM) / 'pom.xml'}",  # a token: the job server sends Flink the jars itself
        ]
        job_server = {
            "job-host": jvm.LOOPBACK,
            "job-port": job_port,
            "artifact-port": artifact_port,
            "expansion-port": 0,
            "artifacts-dir": folder / "artifacts",
            "flink-conf-dir": folder,
        }
        flags = [f"--{name}={value}" for name, value in job_server.items()]
        self._services = JavaServices(folder, expansion, flags, heap_mb=512 if self._master else 2048)
        self._cleanup.callback(self._services.close)
        return f"{jvm.LOOPBACK}:{job_port}"

    def _configure(self, endpoint: str) -> None:
        beam_options = self._job.options
        beam_options.view_as(FlinkRunnerOptions).flink_master = self._master or "[local]"
        portable = beam_options.view_as(PortableOptions)
        portable.job_endpoint = endpoint
        portable.environment_type = portable.environment_type or "LOOPBACK"
        # Workers have Earshot installed, so nothing is staged for them.
        beam_options.view_as(SetupOptions).sdk_location = "container"
        beam_options.view_as(DebugOptions).add_experiment("disable_logging_submission_environment")

    def _execute(self, reported: failures.Reported) -> None:
        # A job outlives a launcher that was killed, so the next launcher must know its name, and no other study's.
        sources = " ".join(f"{start.kafka.servers}/{start.topic}" for start in self._starts) or uuid.uuid4().hex
        name = f"{self._job.name}-{hashlib.sha256(sources.encode()).hexdigest()[:8]}"
        self.pipeline.options.view_as(GoogleCloudOptions).job_name = name
        flink = self.pipeline.options.view_as(FlinkRunnerOptions)
        counts = [len(partitions_of(start.kafka, start.topic)) for start in self._starts]
        flink.parallelism = parallelism_for(counts, flink.parallelism if flink.parallelism > 0 else None)
        if self._master:
            flink_cluster.cancel_jobs(self._master, name)
        for start in self._starts:
            start.commit()
        self._services.wait()
        try:
            with grpc_on_loopback():
                result = self.pipeline.run()
            log.info("Submitted the job %s to Flink%s", name, f" at http://{self._master}" if self._master else "")
            self._follow(result, name, reported)
        except grpc.RpcError as error:
            reported.silence()
            raise EarshotError(
                f"Beam's job server failed: {error}\n{jvm.last_lines(self._services.log_file)}"
            ) from None
        finally:
            reported.silence()
            self._end(name)

    def _follow(self, result: beam.runners.runner.PipelineResult, name: str, reported: failures.Reported) -> None:
        told = None
        # Flink would restart a job again and again over a mistake that only the user can mend.
        while not PipelineState.is_terminal(state := result.state) and reported.message is None:
            time.sleep(1)
            if self._master and self._job.streaming and (failure := self._last_failure(name)) and failure != told:
                told = failure
                if cause := failures.cause_in(failure[1]):  # from a worker in another process
                    raise EarshotError(cause)
                log.warning("Flink is restarting the job from its last checkpoint, after: %s", failure[1])
        reported.silence()
        if reported.message:
            raise EarshotError(reported.message)
        try:
            result.wait_until_finish()
        except RuntimeError as error:
            cause = failures.mendable_cause(error) or f"The Flink job ended as {state}: {str(error).split(': ', 1)[-1]}"
            raise EarshotError(cause) from None

    def _last_failure(self, name: str) -> tuple[int, str] | None:
        with suppress(EarshotError):  # a job manager may be away for a while
            return flink_cluster.last_failure(str(self._master), name)
        return None

    def _end(self, name: str) -> None:
        self._services.close()  # first, or a job that is still being submitted would slip past
        if self._master:
            try:
                flink_cluster.cancel_jobs(self._master, name)
            except EarshotError as error:
                log.warning("The job %s may still be running. %s", name, error)


def parallelism_for(partition_counts: Sequence[int], asked: int | None) -> int:
    """The parallelism asked for, or else the least from 2 up, that gives no task two of KafkaIO's readers.

    A task takes one record from each of its readers in turn, and waits on one that has none. That holds a busy
    partition to some 200 records a second. KafkaIO makes a reader per task only if the partitions divide evenly.
    """

    def fits(tasks: int) -> bool:
        return all(count % tasks == 0 or count < tasks for count in partition_counts)

    least = next(filter(fits, itertools.count(asked or 2)))
    if asked not in (None, least):
        raise EarshotError(
            f"--parallelism {asked} would share Kafka's partitions unevenly, which stalls Flink's reader. Use {least}."
        )
    return least


def _check_version(master: str) -> None:
    version = flink_cluster.ask(master, "/config").get("flink-version", "unknown")
    if not version.startswith("2.0."):
        raise EarshotError(f"The cluster at {master} runs Flink {version}, and Earshot's jars need Flink 2.0.")


def _options_of_job_server(endpoint: str) -> list[str]:
    with grpc.insecure_channel(endpoint) as channel:
        request = beam_job_api_pb2.DescribePipelineOptionsRequest()
        described = beam_job_api_pb2_grpc.JobServiceStub(channel).DescribePipelineOptions(request, timeout=120)
    return [option.name for option in described.options]
