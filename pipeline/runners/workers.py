"""Worker processes for the local runner.

Beam's own would each start a BLAS thread for every core, finish their bundle before heeding Ctrl-C, and leave the
job waiting for ever if one were killed.
"""

import os
import subprocess
import sys
import threading
import time
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from typing import Any
from unittest.mock import patch

import grpc
from apache_beam.portability import python_urns
from apache_beam.portability.api import beam_fn_api_pb2
from apache_beam.runners.portability.fn_api_runner.worker_handlers import GrpcWorkerHandler, WorkerHandler
from apache_beam.runners.worker import sdk_worker_main
from apache_beam.transforms.environments import SubprocessSDKEnvironment

from pipeline.broker.jvm import LOOPBACK
from pipeline.config.allocation import tune_allocation
from pipeline.runners import failures
from policy_state.errors import EarshotError

# Beam logs warnings when imported, and every step of a worker's life.
_PROGRAM = f"import logging; logging.disable(logging.WARNING); from {__name__} import serve; serve()"


def environment(options_json: str) -> SubprocessSDKEnvironment:
    """Beam hands this environment's string to the handler below, which needs the options and not a command."""
    return SubprocessSDKEnvironment.from_command_string(options_json)


@contextmanager
def supervised() -> Iterator[None]:
    with patch.dict(WorkerHandler._registered_environments, {python_urns.SUBPROCESS_SDK: (_Worker, bytes)}):
        yield


def serve() -> None:
    tune_allocation()
    with failures.intercepted():
        sdk_worker_main.main([])


class _Worker(GrpcWorkerHandler):
    def __init__(self, options_json: bytes, *arguments: Any) -> None:
        super().__init__(*arguments)
        self._options_json = options_json.decode()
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
        if self.control_conn._futures_by_id:  # it is in the middle of a bundle that nobody wants now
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
        while not self._closed:
            for name, future in list(self.control_conn._futures_by_id.items()):
                future.set(beam_fn_api_pb2.InstructionResponse(instruction_id=name, error=failures.describe(error)))
            time.sleep(0.1)
