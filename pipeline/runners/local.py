"""Beam's FnApiRunner, in this process or in a few beside it."""

import json
import os
import subprocess
import sys
import threading
import time
from contextlib import ExitStack, nullcontext, suppress
from typing import Any

import apache_beam as beam
import grpc
from apache_beam.options.pipeline_options import DirectOptions
from apache_beam.portability.api import beam_fn_api_pb2
from apache_beam.runners.portability.fn_api_runner import fn_runner
from apache_beam.runners.portability.fn_api_runner.worker_handlers import GrpcWorkerHandler, WorkerHandler
from apache_beam.runners.worker import sdk_worker_main
from apache_beam.transforms.environments import Environment, python_sdk_capabilities

from pipeline.broker.jvm import LOOPBACK
from pipeline.config.kafka import KafkaSettings
from pipeline.runners import base, patches
from pipeline.runners.base import JobOptions, Runner
from policy_state.errors import EarshotError

# Beam logs warnings when imported, and every step of a worker's life.
_PROGRAM = (
    "import logging; logging.disable(logging.WARNING); "
    "from pipeline.config.allocation import tune_allocation; tune_allocation(); "
    f"from {__name__} import serve; serve()"
)
_URN = "earshot:env:worker:v1"


@Environment.register_urn(_URN, bytes)
class _WorkerEnvironment(Environment):
    """Tells the local runner to start Earshot's workers, with these pipeline options."""

    def __init__(self, options_json: str) -> None:
        super().__init__(capabilities=python_sdk_capabilities())
        self._options_json = options_json

    def to_runner_api_parameter(self, context: Any) -> tuple[str, bytes]:
        return _URN, self._options_json.encode()

    @staticmethod
    def from_runner_api_parameter(payload: bytes, *_: Any) -> "_WorkerEnvironment":
        return _WorkerEnvironment(payload.decode())


def serve() -> None:
    """The life of a worker process."""
    with base.intercepted():
        sdk_worker_main.main([])


class _Requests:
    """A worker's control connection, which also remembers the requests that await an answer."""

    def __init__(self, connection: Any) -> None:
        self._connection = connection
        self._futures: list[Any] = []
        self._lock = threading.Lock()  # progress is asked for from another thread

    def __getattr__(self, name: str) -> Any:
        return getattr(self._connection, name)

    def push(self, request: Any) -> Any:
        with self._lock:
            future = self._connection.push(request)
            self._futures = [*self.unanswered(), future]
        return future

    def unanswered(self) -> list[Any]:
        return [future for future in self._futures if not future.is_done()]


@WorkerHandler.register_environment(_URN, bytes)
class _Worker(GrpcWorkerHandler):
    """Starts, watches and ends one worker process.

    Beam's own would each start a BLAS thread for every core, finish their bundle before heeding Ctrl-C, and leave the
    job waiting for ever if one were killed.
    """

    def __init__(self, options_json: bytes, *arguments: Any) -> None:
        super().__init__(*arguments)
        self._options_json = options_json.decode()
        self.control_conn: _Requests = _Requests(self.control_conn)
        self._closed = False

    def host_from_worker(self) -> str:
        return LOOPBACK

    def start_worker(self) -> None:
        variables = {f"{library}_NUM_THREADS": "1" for library in ("OMP", "OPENBLAS", "MKL")} | {
            "PYTHONPATH": os.pathsep.join(map(os.path.abspath, sys.path)),
            "CONTROL_API_SERVICE_DESCRIPTOR": f'url: "{self.control_address}"',
            "PIPELINE_OPTIONS": self._options_json,
            "WORKER_ID": self.worker_id,
        }
        command = [sys.executable, "-P", "-c", _PROGRAM]
        self._process = subprocess.Popen(command, env=os.environ | variables, start_new_session=True)
        threading.Thread(target=self._fail_requests_once_dead, daemon=True).start()

    def close(self) -> None:
        if self.control_conn.unanswered():  # it is in the middle of a bundle that nobody wants now
            self._process.kill()
        self.control_conn.close()
        with suppress(EarshotError, grpc.RpcError):  # the stream of a dead worker
            self.data_conn.close()
        self.stop_worker()
        self._closed = True

    def stop_worker(self) -> None:
        try:
            self._process.wait(10)
        except subprocess.TimeoutExpired:
            self._process.kill()

    def _fail_requests_once_dead(self) -> None:
        status = self._process.wait()
        error = EarshotError(f"A worker process ended with status {status}. If memory ran out, use fewer workers.")
        trace = base.describe(error)
        while not self._closed:
            for future in self.control_conn.unanswered():
                future.set(beam_fn_api_pb2.InstructionResponse(instruction_id=future.instruction_id, error=trace))
            time.sleep(0.1)


class LocalRunner(Runner):
    """Runs a graph on this machine, with no Java.

    While a source is open, only what is fused with it runs. So a streaming graph is made of ParDos alone, stateful
    ones included: no Flatten, grouping, side input or timer.
    """

    is_local = True

    def __init__(self, job: JobOptions, cleanup: ExitStack) -> None:
        super().__init__(job, cleanup)
        base.refuse_unknown(job.unparsed)
        direct = job.options.view_as(DirectOptions)
        if job.streaming:
            direct.direct_num_workers, direct.direct_running_mode = 1, "in_memory"
        elif direct.direct_num_workers == 1:
            direct.direct_num_workers = job.workers
        environment = None
        if direct.direct_num_workers != 1 and direct.direct_running_mode != "multi_threading":
            environment = _WorkerEnvironment(json.dumps(job.options.get_all_options(drop_default=True), default=str))
            direct.direct_running_mode = ""  # any named mode would replace the environment
        self.pipeline = self._new_pipeline(fn_runner.FnApiRunner(default_environment=environment))

    def read(self, kafka: KafkaSettings, topic: str, since_ms: int | None) -> beam.PTransform:
        from pipeline.runners.local_kafka import ReadTopic  # slow to import, and a replay has no need of it

        return ReadTopic(kafka, topic, since_ms)

    def write(self, kafka: KafkaSettings, topic: str) -> beam.PTransform:
        from pipeline.runners.local_kafka import WriteTopic

        return beam.ParDo(WriteTopic(kafka, topic))

    def _execute(self, reported: base.Reported) -> None:
        with (
            patches.grpc_on_loopback(),
            patches.bundles_untimed(),
            patches.metrics_dropped() if self._job.streaming else nullcontext(),
        ):
            self.pipeline.run().wait_until_finish()
