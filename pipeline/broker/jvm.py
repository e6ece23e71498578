"""Java programs on this machine: Java itself, their jars, their ports and their processes."""

import asyncio
import functools
import hashlib
import logging
import os
import random
import re
import shutil
import socket
import ssl
import subprocess
import time
import warnings
from collections.abc import Callable, Sequence
from contextlib import suppress
from pathlib import Path

import psutil
from filelock import FileLock
from platformdirs import user_cache_path
from rich.console import Console

from policy_state.errors import EarshotError

LOOPBACK = "127.0.0.1"
CHANNEL = "conda-forge"
_COPY_DEPENDENCIES = "org.apache.maven.plugins:maven-dependency-plugin:3.8.1:copy-dependencies"
_JAVA_PACKAGES = ("openjdk 17.*", "maven")  # on conda-forge
_INSTALL = (
    "Check the network, or install Java 17 or later (a JDK) and Maven yourself: "
    "`apt install default-jdk-headless maven` on Debian or Ubuntu, `brew install maven` on macOS."
)
_START_SECONDS = 180

log = logging.getLogger(__name__)


def java_command(pom: Path, heap_mb: int) -> list[str]:
    """The start of a command that runs a class from this pom's dependencies."""
    return [
        java(),
        f"-Xmx{heap_mb}m",
        "-XX:+UseSerialGC",
        "-XX:MetaspaceSize=128m",  # or loading the classes sets off several full collections
        "-XX:+ExitOnOutOfMemoryError",
        "-Djava.net.preferIPv4Stack=true",
        "-Dorg.slf4j.simpleLogger.defaultLogLevel=warn",
        "-Dorg.slf4j.simpleLogger.showDateTime=true",
        "-Dorg.slf4j.simpleLogger.dateTimeFormat=yyyy-MM-dd'T'HH:mm:ss.SSSZ",
        "-cp",
        str(jars(pom) / "*"),
    ]


@functools.cache
def java() -> str:
    """The Java on the PATH if it is a JDK of version 17 or later, or else one in Earshot's cache."""
    if found := shutil.which("java"):
        modules = subprocess.run([found, "--list-modules"], capture_output=True, text=True).stdout
        if (compiler := re.search(r"jdk\.compiler@(\d+)", modules)) and int(compiler[1]) >= 17:
            return found
    return str(_java_tools() / "java")


def jars(pom: Path) -> Path:
    """The folder of the pom's dependencies in Earshot's cache. Maven fetches them the first time."""
    name = pom.name.partition(".")[0]

    def fetch(folder: Path) -> None:
        maven = shutil.which("mvn") or str(_java_tools() / "mvn")
        variables = os.environ | {
            "JAVA_HOME": "",
            "PATH": os.pathsep.join([os.path.dirname(java()), *os.get_exec_path()]),
        }
        if java() != shutil.which("java"):
            _trust_as_this_machine_does(Path(java()).resolve().parent.parent)
        log.info("Fetching the jars of %s through Maven, once, into %s", name.title(), folder)
        shutil.copy(pom, folder / "pom.xml")
        command = [maven, "-B", "-q", _COPY_DEPENDENCIES, "-DincludeScope=runtime", "-DoutputDirectory=."]
        with Console(stderr=True).status("Fetching"):
            done = subprocess.run(command, cwd=folder, env=variables, capture_output=True, text=True)
        if done.returncode:
            raise EarshotError(
                f"Maven could not fetch the jars of {name.title()}. Check the network, or the proxy in "
                f"~/.m2/settings.xml. It said:\n{(done.stdout + done.stderr).strip()[:1500]}"
            )

    return _cached("jars", name, pom.read_bytes(), fetch)


def programs(name: str, packages: Sequence[str]) -> Path:
    """The folder in Earshot's cache that has the programs of these conda-forge packages. It needs no conda."""

    async def install(folder: Path) -> None:
        import rattler

        log.info("Fetching %s from conda-forge, once, into %s", " and ".join(packages), folder)
        downloads = folder / "downloads"
        gateway, machine = rattler.Gateway(cache_dir=downloads), rattler.VirtualPackage.detect()
        try:
            records = await rattler.solve([CHANNEL], packages, gateway, virtual_packages=machine)
            await rattler.install(records, folder, cache_dir=downloads, execute_link_scripts=False)
        except Exception as error:  # rattler's errors share no other base
            raise EarshotError(f"{name.title()} could not be fetched from conda-forge ({error}).") from None
        shutil.rmtree(downloads)

    return _cached("programs", name, repr(packages).encode(), lambda folder: asyncio.run(install(folder))) / "bin"


def _java_tools() -> Path:
    try:
        return programs("java", _JAVA_PACKAGES)
    except EarshotError as error:
        raise EarshotError(f"Kafka and Flink need Java and Maven. {error} {_INSTALL}") from None


def _trust_as_this_machine_does(java_home: Path) -> None:
    """Give a fetched Java the machine's certificate authorities. Its own would refuse an organisation's proxy."""
    from cryptography import x509
    from cryptography.hazmat.primitives.serialization import NoEncryption, pkcs12

    with warnings.catch_warnings(action="ignore"):  # some old authorities have a serial number of 0
        trusted = [*map(x509.load_der_x509_certificate, ssl.create_default_context().get_ca_certs(binary_form=True))]
    if trusted:
        entries = [pkcs12.PKCS12Certificate(each, b"%d" % number) for number, each in enumerate(trusted)]
        # Java prefers a file of this name to its own.
        (java_home / "lib/security/jssecacerts").write_bytes(pkcs12.serialize_java_truststore(entries, NoEncryption()))


def _cached(kind: str, name: str, recipe: bytes, fill: Callable[[Path], None]) -> Path:
    """A folder of Earshot's cache, filled once for each recipe. It is filled in place, as programs know their path."""
    folder = user_cache_path("earshot") / kind / f"{name}-{hashlib.sha256(recipe).hexdigest()[:12]}"
    unfinished = folder.with_suffix(".unfinished")
    if folder.exists() and not unfinished.exists():
        return folder
    folder.parent.mkdir(parents=True, exist_ok=True)
    with FileLock(folder.parent / "lock"):  # one for all jars, as Maven's own repository is shared too
        if unfinished.exists() or not folder.exists():
            unfinished.touch()
            shutil.rmtree(folder, ignore_errors=True)
            folder.mkdir()
            fill(folder)
            unfinished.unlink()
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
