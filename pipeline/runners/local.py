"""Beam's FnApiRunner, in this process or in a few beside it."""

import gc
import json
import logging
import multiprocessing
import os
import subprocess
import sys
import threading
import time
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager, nullcontext, suppress
from typing import Any, Self

import apache_beam as beam
import grpc
from apache_beam.options.pipeline_options import DirectOptions
from apache_beam.portability.api import beam_fn_api_pb2
from apache_beam.runners.portability.fn_api_runner import fn_runner
from apache_beam.runners.portability.fn_api_runner.worker_handlers import GrpcWorkerHandler, WorkerHandler
from apache_beam.runners.worker import sdk_worker_main
from apache_beam.transforms.environments import Environment, python_sdk_capabilities
from threadpoolctl import threadpool_limits

from pipeline.broker.jvm import LOOPBACK
from pipeline.config.kafka import KafkaSettings
from pipeline.runners import base, patches
from pipeline.runners.base import JobOptions, Runner
from policy_state.errors import EarshotError

# Beam logs warnings when imported, and every step of a worker's life.
_PROGRAM = (
    "import logging; logging.disable(logging.WARNING); "
    "from pipeline.allocation import tune_allocation; tune_allocation(); "
    f"from {__name__} import serve; serve()"
)
_COMMAND = [sys.executable, "-P", "-c", _PROGRAM]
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


class _Spare:
    """A fork of this process, which waits to be made a worker. It is watched and ended as a `Popen` is."""

    def __init__(self) -> None:
        self._inbox, self._outbox = multiprocessing.Pipe(duplex=False)
        self._process = multiprocessing.get_context("fork").Process(target=self._await_work)
        self._process.start()
        self.kill = self._process.kill

    def employ(self, variables: dict[str, str]) -> Self:
        self._outbox.send(variables)
        return self

    def wait(self, timeout: float | None = None) -> int | None:
        self._process.join(timeout)
        return self._process.exitcode

    def _await_work(self) -> None:
        os.setsid()
        gc.freeze()  # or a collection would copy every page that it shares with its parent
        self._outbox.close()
        with suppress(EOFError):  # its parent was killed
            os.environ.update(self._inbox.recv())
            logging.disable(logging.WARNING)
            threadpool_limits(1)
            serve()


_spares: list[_Spare] = []


def cores() -> int:
    return len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count() or 1


@contextmanager
def spare_workers(count: int) -> Iterator[None]:
    """Fork the workers that a job may need, which saves each of them the seconds that Beam takes to import.

    A fork lacks its parent's other threads, so call this before a model is loaded or a job has run. Where forking is
    not safe, workers start afresh.
    """
    if count > 1 and sys.platform == "linux" and threading.active_count() == 1:
        _spares.extend(_Spare() for _ in range(count))
    try:
        yield
    finally:
        while _spares:
            (unused := _spares.pop()).kill()
            unused.wait()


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
        self._process = (
            _spares.pop().employ(variables)
            if _spares
            else subprocess.Popen(_COMMAND, env=os.environ | variables, start_new_session=True)
        )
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
        with suppress(subprocess.TimeoutExpired):
            self._process.wait(10)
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
