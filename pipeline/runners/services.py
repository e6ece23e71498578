"""The Java half of Beam, in processes that end with this one."""

import subprocess
from collections.abc import Callable, Sequence
from pathlib import Path

from pipeline.broker import jvm

POM = Path(__file__).with_name("beam.pom.xml")
# The launcher, Flink's serialisers and Beam's cache, which weighs objects, reach into these packages.
_OPENED = ("io", "lang", "lang.invoke", "net", "nio", "time", "util", "util.concurrent", "util.concurrent.atomic")


class JavaProcess:
    """A run of Launcher.java that keeps its log and temporary files in `folder`."""

    def __init__(self, name: str, folder: Path, arguments: Sequence[str], *, heap_mb: int) -> None:
        self._name, self.log_file = name, folder / f"{name}.log"
        (folder / "tmp").mkdir(parents=True, exist_ok=True)
        command = [
            *jvm.java_command(POM, heap_mb),
            *(f"--add-opens=java.base/java.{package}=ALL-UNNAMED" for package in _OPENED),
            f"-Djava.io.tmpdir={folder / 'tmp'}",
            str(Path(__file__).with_name("Launcher.java")),
            *arguments,
        ]
        self.process = jvm.spawn(command, self.log_file, stdin=subprocess.PIPE)

    def wait_until(self, is_ready: Callable[[], bool]) -> None:
        jvm.wait_until_ready(f"The {self._name}", self.process.pid, self.log_file, is_ready)

    def close(self) -> None:
        if self.process.poll() is None:
            jvm.terminate(self.process.pid, grace_seconds=10)
        self.process.communicate()


class JavaServices(JavaProcess):
    """The expansion service, which builds KafkaIO's part of a graph, and a Flink job server if it is given options."""

    def __init__(self, folder: Path, expansion: Sequence[str], job_server: Sequence[str] = (), *, heap_mb: int) -> None:
        (self._port,) = jvm.free_ports(1)
        arguments = ["services", str(self._port), *expansion, "--", *job_server]
        super().__init__("beam-services", folder, arguments, heap_mb=heap_mb)

    @property
    def expansion_service(self) -> str:
        self.wait()
        return f"{jvm.LOOPBACK}:{self._port}"

    def wait(self) -> None:
        self.wait_until(lambda: jvm.is_listening(self._port))
