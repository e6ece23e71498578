"""Java programs on this machine: their jars, their ports and their processes."""

import functools
import hashlib
import logging
import random
import re
import shutil
import socket
import subprocess
import time
from collections.abc import Callable, Sequence
from contextlib import suppress
from pathlib import Path

import psutil
from filelock import FileLock
from platformdirs import user_cache_path

from policy_state.errors import EarshotError

LOOPBACK = "127.0.0.1"
_COPY_DEPENDENCIES = "org.apache.maven.plugins:maven-dependency-plugin:3.8.1:copy-dependencies"
_INSTALL = (
    "Install Java 17 or later (a JDK) and Maven: `apt install default-jdk-headless maven` on Debian or Ubuntu, "
    "`brew install maven` on macOS."
)
_START_SECONDS = 180

log = logging.getLogger(__name__)


def java_command(pom: Path, heap_mb: int) -> list[str]:
    """The start of a command that runs a class from this pom's dependencies."""
    return [
        _java(),
        f"-Xmx{heap_mb}m",
        "-XX:+UseSerialGC",
        "-XX:+ExitOnOutOfMemoryError",
        "-Djava.net.preferIPv4Stack=true",
        "-Dorg.slf4j.simpleLogger.defaultLogLevel=warn",
        "-Dorg.slf4j.simpleLogger.showDateTime=true",
        "-Dorg.slf4j.simpleLogger.dateTimeFormat=yyyy-MM-dd'T'HH:mm:ss.SSSZ",
        "-cp",
        str(jars(pom) / "*"),
    ]


@functools.cache
def _java() -> str:
    java = shutil.which("java")
    if java is None:
        raise EarshotError(f"Kafka and Flink run on Java, which is not on the PATH. {_INSTALL}")
    banner = subprocess.run([java, "-version"], capture_output=True, text=True).stderr
    version = re.search(r'version "(\d+)', banner)
    if version is None or int(version[1]) < 17:
        raise EarshotError(f"{java} is too old or does not run: {banner.strip()}\n{_INSTALL}")
    return java


def jars(pom: Path) -> Path:
    """The folder of the pom's dependencies in the user's cache. Maven fetches them the first time."""
    name = pom.name.partition(".")[0]
    folder = user_cache_path("earshot") / "jars" / f"{name}-{hashlib.sha256(pom.read_bytes()).hexdigest()[:12]}"
    if folder.exists():
        return folder
    maven = shutil.which("mvn")
    if maven is None:
        raise EarshotError(f"The jars of {name.title()} are fetched by Maven, which is not on the PATH. {_INSTALL}")
    partial = folder.with_suffix(".partial")
    partial.parent.mkdir(parents=True, exist_ok=True)
    with FileLock(partial.parent / "lock"):  # one for all, as Maven's own repository is shared too
        if not folder.exists():
            log.info("Fetching the jars of %s through Maven, once, into %s", name.title(), folder)
            shutil.rmtree(partial, ignore_errors=True)
            partial.mkdir()
            shutil.copy(pom, partial / "pom.xml")
            command = [maven, "-B", "-q", _COPY_DEPENDENCIES, "-DincludeScope=runtime", "-DoutputDirectory=."]
            done = subprocess.run(command, cwd=partial, capture_output=True, text=True)
            if done.returncode:
                raise EarshotError(
                    f"Maven could not fetch the jars of {name.title()}. Check the network, or the proxy in "
                    f"~/.m2/settings.xml. It said:\n{(done.stdout + done.stderr).strip()[:1500]}"
                )
            partial.rename(folder)
    return folder


def is_free(port: int) -> bool:
    try:
        socket.create_server((LOOPBACK, port)).close()
    except OSError:
        return False
    return True


def free_ports(count: int) -> list[int]:
    """Ports below the range given to outgoing connections, so that none is taken while its server restarts."""
    candidates = filter(is_free, random.SystemRandom().sample(range(20_000, 32_000), 1000))
    return [next(candidates) for _ in range(count)]


def is_listening(port: int) -> bool:
    with socket.socket() as probe:
        return probe.connect_ex((LOOPBACK, port)) == 0


def is_alive(pid: int) -> bool:
    try:
        return bool(psutil.Process(pid).status() != psutil.STATUS_ZOMBIE)
    except psutil.NoSuchProcess:
        return False


def spawn(command: Sequence[str], log_file: Path, stdin: int = subprocess.DEVNULL) -> subprocess.Popen[bytes]:
    """Start a server in its own session, so that Ctrl-C reaches its clients first."""
    with log_file.open("ab") as output:
        return subprocess.Popen(command, stdin=stdin, stdout=output, stderr=output, start_new_session=True)


def wait_until_ready(name: str, pid: int, log_file: Path, is_ready: Callable[[], bool]) -> None:
    deadline = time.monotonic() + _START_SECONDS
    while not is_ready():
        if not is_alive(pid) or time.monotonic() > deadline:
            raise EarshotError(f"{name} did not start. The end of {log_file}:\n{last_lines(log_file)}")
        time.sleep(0.1)


def last_lines(log_file: Path) -> str:
    """The end of a log, without the frames of stack traces."""
    lines = log_file.read_text(errors="replace").splitlines()
    return "\n".join([line[:300] for line in lines if not line.startswith("\t")][-6:])


def terminate(pid: int, grace_seconds: float = 30) -> None:
    with suppress(psutil.NoSuchProcess):
        process = psutil.Process(pid)
        for signal in (process.terminate, process.kill):
            signal()
            deadline = time.monotonic() + grace_seconds
            while is_alive(pid) and time.monotonic() < deadline:
                time.sleep(0.05)
