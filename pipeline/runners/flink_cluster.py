"""A Flink session cluster on loopback, and the few questions that Earshot asks of any cluster."""

import functools
import json
import time
from collections.abc import Mapping
from pathlib import Path
from typing import Any, Self

import httpx

from pipeline.broker import jvm
from pipeline.runners.services import JavaProcess
from policy_state.errors import EarshotError

ON_LOOPBACK = dict.fromkeys(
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
_ENDED = ("CANCELED", "FAILED", "FINISHED")


def write_config(folder: Path, settings: Mapping[str, object]) -> None:
    (folder / "config.yaml").write_text(json.dumps(settings, indent=1))  # JSON is YAML


def ask(master: str, path: str, method: str = "GET") -> Any:
    """Call Flink's REST interface at HOST:PORT."""
    try:
        return _client().request(method, f"http://{master}{path}").raise_for_status().json()
    except (httpx.HTTPError, httpx.InvalidURL, ValueError) as error:
        raise EarshotError(f"Flink does not answer at {master} ({error}). Check --flink_master.") from None


@functools.cache
def _client() -> httpx.Client:
    """Shared, because a new client loads every trusted certificate, and a job is asked after each second."""
    return httpx.Client(timeout=30, trust_env=False, limits=httpx.Limits(max_keepalive_connections=0))


def cancel_jobs(master: str, name: str) -> None:
    """Cancel the jobs of this name, and wait until they have ended."""
    deadline = time.monotonic() + 240  # Flink gives a stuck task three minutes
    while jobs := _open_jobs(master, name):
        if time.monotonic() > deadline:
            raise EarshotError(f"The Flink job {name} at {master} does not end when cancelled.")
        for job in jobs:
            if job["state"] not in ("CANCELLING", "FAILING"):
                ask(master, f"/jobs/{job['jid']}?mode=cancel", "PATCH")
        time.sleep(0.2)


def last_failure(master: str, name: str) -> tuple[int, str] | None:
    """When a job that has not ended last had to restart, and the innermost cause."""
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
        write_config(self.folder, self._settings())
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
            **ON_LOOPBACK,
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
