"""Apache Flink, through Beam's portable runner: a cluster named by --flink_master, or one inside the job server."""

import functools
import hashlib
import itertools
import json
import logging
import time
import uuid
from collections.abc import Mapping, Sequence
from contextlib import ExitStack, suppress
from pathlib import Path
from typing import Any, Self

import apache_beam as beam
import grpc
import httpx
from apache_beam.options.pipeline_options import FlinkRunnerOptions, GoogleCloudOptions, PortableOptions
from apache_beam.portability.api import beam_job_api_pb2, beam_job_api_pb2_grpc
from apache_beam.runners.portability.portable_runner import PortableRunner
from apache_beam.runners.runner import PipelineState

from pipeline.broker import jvm
from pipeline.broker.clients import partitions_of
from pipeline.runners import base
from pipeline.runners.base import JobOptions
from pipeline.runners.java import POM, JavaProcess, JavaRunner, JavaServices
from pipeline.runners.patches import grpc_on_loopback
from policy_state.errors import EarshotError

_ON_LOOPBACK = dict.fromkeys(
    [
        "jobmanager.bind-host",
        "jobmanager.rpc.address",
        "rest.address",
        "rest.bind-address",
        "taskmanager.bind-host",
        "taskmanager.host",
    ],
    jvm.LOOPBACK,
)
_FAILURES_SECONDS = 5  # between questions about them, each of which has Flink copy the job's whole graph
_ENDED = ("CANCELED", "FAILED", "FINISHED")


def _write_config(folder: Path, settings: Mapping[str, object]) -> None:
    (folder / "config.yaml").write_text(json.dumps(settings, indent=1))  # JSON is YAML


def ask(master: str, path: str, method: str = "GET") -> Any:
    """Call Flink's REST interface at HOST:PORT."""
    try:
        return _client().request(method, f"http://{master}{path}").raise_for_status().json()
    except (httpx.HTTPError, httpx.InvalidURL, ValueError) as error:
        raise EarshotError(f"Flink does not answer at {master} ({error}). Check --flink_master.") from None


@functools.cache
def _client() -> httpx.Client:
    """Shared, because a new client loads every trusted certificate, and a job is asked after every few seconds."""
    return httpx.Client(timeout=30, trust_env=False, limits=httpx.Limits(max_keepalive_connections=0))


def _cancel_jobs(master: str, name: str) -> None:
    """Cancel the jobs of this name, and wait until they have ended."""
    deadline = time.monotonic() + 240  # Flink gives a stuck task three minutes
    while jobs := _open_jobs(master, name):
        if time.monotonic() > deadline:
            raise EarshotError(f"The Flink job {name} at {master} does not end when cancelled.")
        for job in jobs:
            if job["state"] not in ("CANCELLING", "FAILING"):
                ask(master, f"/jobs/{job['jid']}?mode=cancel", "PATCH")
        time.sleep(0.2)


def _last_failure(master: str, name: str) -> tuple[int, str] | None:
    """When a job that has not ended last had to restart, and the innermost cause."""
    with suppress(EarshotError):  # a job manager may be away for a while
        for job in _open_jobs(master, name):
            for entry in ask(master, f"/jobs/{job['jid']}/exceptions?maxExceptions=1")["exceptionHistory"]["entries"]:
                return entry["timestamp"], entry["stacktrace"].rpartition("Caused by: ")[2].partition("\n\tat ")[0]
    return None


def _open_jobs(master: str, name: str) -> list[dict[str, Any]]:
    return [job for job in ask(master, "/jobs/overview")["jobs"] if job["name"] == name and job["state"] not in _ENDED]


class LocalFlink:
    """One job manager and one task manager, each a process, with checkpoints and logs in `folder`."""

    def __init__(self, folder: Path | str, port: int | None = None, *, slots: int = 4, heap_mb: int = 1024) -> None:
        self.folder = Path(folder).resolve()
        spare_port, self._rpc_port = jvm.free_ports(2)
        self._port = port or spare_port
        self._slots, self._heap_mb = slots, heap_mb
        self.master = f"{jvm.LOOPBACK}:{self._port}"
        self.processes: dict[str, JavaProcess] = {}

    def __enter__(self) -> Self:
        if not jvm.is_free(self._port):
            raise EarshotError(f"Flink needs port {self._port}, which is in use. Choose another.")
        self.folder.mkdir(parents=True, exist_ok=True)
        _write_config(self.folder, self._settings())
        try:
            self._spawn("jobmanager", "entrypoint.StandaloneSessionClusterEntrypoint", 512)
            self.start_task_manager()
        except BaseException:
            self.__exit__()
            raise
        return self

    def __exit__(self, *_: object) -> None:
        for process in reversed(self.processes.values()):
            process.close()

    def start_task_manager(self) -> None:
        """Also replaces one that has died."""
        if dead := self.processes.get("taskmanager"):
            dead.close()
        self._spawn("taskmanager", "taskexecutor.TaskManagerRunner", self._heap_mb)
        self.processes["jobmanager"].wait_until(lambda: self._count_slots() is not None)
        self.processes["taskmanager"].wait_until(lambda: bool(self._count_slots()))

    def _count_slots(self) -> int | None:
        """None while the job manager is starting: its port opens first, and answers 503 until it has a leader."""
        try:
            return int(ask(self.master, "/overview")["slots-total"])
        except EarshotError:
            return None

    def _spawn(self, role: str, main_class: str, heap_mb: int) -> None:
        arguments = [f"org.apache.flink.runtime.{main_class}", "--configDir", str(self.folder)]
        self.processes[role] = JavaProcess(role, self.folder, arguments, heap_mb=heap_mb)

    def _settings(self) -> dict[str, object]:
        return {
            **_ON_LOOPBACK,
            "rest.port": self._port,
            "jobmanager.rpc.port": self._rpc_port,
            "web.submit.enable": False,
            "execution.checkpointing.dir": (self.folder / "checkpoints").as_uri(),
            "heartbeat.interval": "2 s",
            "taskmanager.numberOfTaskSlots": self._slots,
            # Flink's start-up scripts would work these out.
            "taskmanager.cpu.cores": 1,
            "taskmanager.memory.framework.heap.size": "128m",
            "taskmanager.memory.framework.off-heap.size": "128m",
            "taskmanager.memory.task.heap.size": f"{self._heap_mb - 128}m",
            "taskmanager.memory.task.off-heap.size": "0m",
            "taskmanager.memory.managed.size": "256m",
            "taskmanager.memory.network.min": "128m",
            "taskmanager.memory.network.max": "128m",
            "taskmanager.memory.jvm-metaspace.size": "256m",
            "taskmanager.memory.jvm-overhead.min": "192m",
            "taskmanager.memory.jvm-overhead.max": "192m",
        }


_JOB_SETTINGS = {
    # Only whole blocks pass between tasks, so each is sent at once, and no thread has to wake up to flush them.
    "execution.buffer-timeout.interval": "0 ms",
    # About twelve minutes of failing without a break, then the job ends and says why.
    "restart-strategy.type": "exponential-delay",
    "restart-strategy.exponential-delay.attempts-before-reset-backoff": 20,
    "restart-strategy.exponential-delay.reset-backoff-threshold": "10 min",
}

log = logging.getLogger(__name__)


class FlinkRunner(JavaRunner):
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
        master = job.options.view_as(FlinkRunnerOptions).flink_master.removeprefix("http://").rstrip("/")
        self._master = None if master in ("[auto]", "[local]") else master
        if self._master:
            _check_version(self._master)
        endpoint = self._start_services(self._folder)
        if job.unparsed:
            self._services.wait()
            base.refuse_unknown(job.unparsed, _options_of_job_server(endpoint))
        job.options.view_as(FlinkRunnerOptions).flink_master = self._master or "[local]"
        portable = job.options.view_as(PortableOptions)
        portable.job_endpoint, portable.environment_type = endpoint, portable.environment_type or "LOOPBACK"
        self.pipeline = self._new_pipeline(PortableRunner())

    def _expansion_service(self) -> str:
        return self._services.wait()

    def _start_services(self, folder: Path) -> str:
        """Returns the job server's address, without waiting for it."""
        settings: dict[str, object] = dict(_JOB_SETTINGS) if self._job.streaming else {"restart-strategy.type": "none"}
        if self._master is None:
            settings |= _ON_LOOPBACK | {"execution.checkpointing.dir": (folder / "checkpoints").as_uri()}
        _write_config(folder, settings)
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

    def _execute(self, reported: base.Reported) -> None:
        # A job outlives a launcher that was killed, so the next launcher must know its name, and no other study's.
        sources = " ".join(f"{start.kafka.servers}/{start.topic}" for start in self._starts) or uuid.uuid4().hex
        name = f"{self._job.name}-{hashlib.sha256(sources.encode()).hexdigest()[:8]}"
        self.pipeline.options.view_as(GoogleCloudOptions).job_name = name
        flink = self.pipeline.options.view_as(FlinkRunnerOptions)
        counts = [len(partitions_of(start.kafka, start.topic)) for start in self._starts]
        flink.parallelism = parallelism_for(counts, flink.parallelism if flink.parallelism > 0 else None)
        if self._master:
            _cancel_jobs(self._master, name)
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

    def _follow(self, result: beam.runners.runner.PipelineResult, name: str, reported: base.Reported) -> None:
        told, ask_at = None, 0.0
        # Flink would restart a job again and again over a mistake that only the user can mend.
        while not PipelineState.is_terminal(state := result.state) and reported.message is None:
            time.sleep(1)
            if not (self._master and self._job.streaming) or time.monotonic() < ask_at:
                continue
            ask_at = time.monotonic() + _FAILURES_SECONDS
            if (failure := _last_failure(self._master, name)) and failure != told:
                told = failure
                if cause := base.cause_in(failure[1]):  # from a worker in another process
                    raise EarshotError(cause)
                log.warning("Flink is restarting the job from its last checkpoint, after: %s", failure[1])
        reported.silence()
        if reported.message:
            raise EarshotError(reported.message)
        try:
            result.wait_until_finish()
        except RuntimeError as error:
            cause = base.mendable_cause(error) or f"The Flink job ended as {state}: {str(error).split(': ', 1)[-1]}"
            raise EarshotError(cause) from None

    def _end(self, name: str) -> None:
        self._services.close()  # first, or a job that is still being submitted would slip past
        if self._master:
            try:
                _cancel_jobs(self._master, name)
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
    version = ask(master, "/config").get("flink-version", "unknown")
    if not version.startswith("2.0."):
        raise EarshotError(f"The cluster at {master} runs Flink {version}, and Earshot's jars need Flink 2.0.")


def _options_of_job_server(endpoint: str) -> list[str]:
    with grpc.insecure_channel(endpoint) as channel:
        request = beam_job_api_pb2.DescribePipelineOptionsRequest()
        described = beam_job_api_pb2_grpc.JobServiceStub(channel).DescribePipelineOptions(request, timeout=120)
    return [option.name for option in described.options]
