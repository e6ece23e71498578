"""A real single-node Kafka (KRaft) on loopback, kept in one folder that only its owner can read."""

import base64
import secrets
import subprocess
import uuid
from collections.abc import Iterator, Mapping
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import Self

import msgspec
import psutil
from filelock import FileLock, Timeout

from pipeline.broker import jvm
from pipeline.broker.clients import BrokerError, admin
from pipeline.config.kafka import KafkaSettings

POM = Path(__file__).with_name("kafka.pom.xml")
_USER = "earshot"
_PLAIN = "org.apache.kafka.common.security.plain.PlainLoginModule required"


class _Address(msgspec.Struct):
    """broker.json: what outlives the process that started the broker."""

    port: int
    controller_port: int
    pid: int | None = None
    login: bool = False  # version 1 had none
    format_version: int = 2

    def added_to(self, kafka: KafkaSettings, folder: Path) -> KafkaSettings:
        login = {"sasl": "PLAIN", "username": _USER, "password_file": str(folder / "password")} if self.login else {}
        return msgspec.structs.replace(kafka, servers=f"{jvm.LOOPBACK}:{self.port}", **login)


class LocalBroker:
    """Starts the broker of `data_dir`, or joins it if it is running. Its address and data survive a restart.

    `stop` leaves alone a broker that another live process is in charge of. `properties` adds broker settings.
    Without `login`, every user of the machine may read and write.
    """

    def __init__(
        self,
        data_dir: Path | str,
        port: int | None = None,
        *,
        login: bool = True,
        properties: Mapping[str, str] | None = None,
    ) -> None:
        self.data_dir = Path(data_dir).resolve()
        self._port = port
        self._login = login
        self._properties = dict(properties or {})
        self._in_charge = FileLock(self.data_dir / "owner.lock", thread_local=False)
        self._child: subprocess.Popen[bytes] | None = None

    @property
    def settings(self) -> KafkaSettings:
        address = _read_address(self.data_dir)
        if address is None:
            raise BrokerError(f"No broker has been started in {self.data_dir}.")
        return address.added_to(KafkaSettings(), self.data_dir)

    @property
    def pid(self) -> int | None:
        """The broker's process, while it runs."""
        return _running_pid(self.data_dir)

    def start(self) -> None:
        """Return once the broker serves all its topics."""
        self.data_dir.mkdir(parents=True, exist_ok=True)
        self.data_dir.chmod(0o700)
        with FileLock(self.data_dir / "start.lock"):
            with suppress(Timeout):
                self._in_charge.acquire(blocking=False)
            try:
                if self._login and self._in_charge.is_locked and (pid := self.pid) and not self.settings.sasl:
                    jvm.terminate(pid)  # an earlier release left it running, open to all
                pid = self.pid or self._launch()
                jvm.wait_until_ready("Kafka", pid, self.data_dir / "kafka.log", self._is_ready)
            except BaseException:
                self.stop()
                raise

    def stop(self) -> None:
        if self._child is not None:
            if self._child.poll() is None:
                jvm.terminate(self._child.pid)
            self._child.wait()
            self._child = None
        elif self._in_charge.is_locked and (pid := self.pid):
            jvm.terminate(pid)
        self._in_charge.release(force=True)

    def __enter__(self) -> Self:
        self.start()
        return self

    def __exit__(self, *_: object) -> None:
        self.stop()

    def _launch(self) -> int:
        if self._child is not None:
            self._child.wait()  # a killed JVM holds its ports until its last thread has gone
        # The quick compiler halves the time to start, and one study's traffic needs no more.
        java = [*jvm.java_command(POM, 512), "-XX:TieredStopAtLevel=1"]
        earlier = _read_address(self.data_dir)
        port, controller_port = (earlier.port, earlier.controller_port) if earlier else jvm.free_ports(2)
        address = _Address(self._port or port, controller_port, login=self._login)
        for port in (address.port, address.controller_port):
            if not jvm.is_free(port):
                raise BrokerError(
                    f"The local broker needs port {port}, which is in use. "
                    f"Free it, or choose another in {self.data_dir / 'broker.json'}."
                )
        config = self.data_dir / "server.properties"
        login = _login_configuration(self.data_dir, address) if self._login else {}
        _write(config, _as_properties(_configuration(self.data_dir, address) | login | self._properties))
        if not (self.data_dir / "log" / "meta.properties").exists():
            cluster = base64.urlsafe_b64encode(uuid.uuid4().bytes).decode().rstrip("=")
            command = [*java, "kafka.tools.StorageTool", "format", f"--cluster-id={cluster}", f"--config={config}"]
            done = subprocess.run(command, capture_output=True, text=True)
            if done.returncode:
                raise BrokerError(f"Kafka could not prepare {self.data_dir}: {(done.stdout + done.stderr)[:1000]}")
        self._child = jvm.spawn([*java, "kafka.Kafka", str(config)], self.data_dir / "kafka.log")
        address.pid = self._child.pid
        _write(self.data_dir / "broker.json", msgspec.json.encode(address).decode())
        return self._child.pid

    def _is_ready(self) -> bool:
        settings = self.settings
        if not jvm.is_listening(int(settings.addresses[0][1])):
            return False
        try:
            with admin(settings, bootstrap_timeout_ms=2000) as client:
                return all(part["leader_id"] >= 0 for topic in client.describe_topics() for part in topic["partitions"])
        except BrokerError:
            return False


def reach(kafka: KafkaSettings, data_dir: Path | str) -> KafkaSettings:
    """A study's settings. If they name no servers, they get the address and login of this folder's running broker."""
    folder = Path(data_dir).resolve()
    address = None if kafka.servers else _read_address(folder)
    if not (address and _running_pid(folder)):
        return kafka
    # This log is trimmed as it is archived, so what is left in it is needed, however old.
    return address.added_to(msgspec.structs.replace(kafka, retention_days=kafka.retention_days or 36500), folder)


@contextmanager
def at_rest(data_dir: Path | str) -> Iterator[bool]:
    """Keep the folder's broker from starting, so that its files can be changed. False if a live process is in charge.

    A broker that a killed process left running is stopped.
    """
    folder = Path(data_dir).resolve()
    with FileLock(folder / "start.lock"):
        try:
            with FileLock(folder / "owner.lock", blocking=False):
                if pid := _running_pid(folder):
                    jvm.terminate(pid)
        except Timeout:
            yield False
        else:
            yield True


def _write(path: Path, text: str) -> None:
    """Replace a file whole, with one that only the owner can read."""
    partial = path.with_name(f"{path.name}.partial")
    partial.touch(0o600)
    partial.write_text(text)
    partial.replace(path)


def _read_address(data_dir: Path) -> _Address | None:
    path = data_dir / "broker.json"
    try:
        return msgspec.json.decode(path.read_bytes(), type=_Address)
    except FileNotFoundError:
        return None
    except msgspec.DecodeError as error:
        raise BrokerError(f"{path} is damaged ({error}). Delete it; the broker keeps its data.") from None


def _running_pid(data_dir: Path) -> int | None:
    address = _read_address(data_dir)
    if address is not None and address.pid is not None:
        with suppress(psutil.Error):  # the number may have gone to another program
            if str(data_dir / "server.properties") in psutil.Process(address.pid).cmdline():
                return address.pid
    return None


def _configuration(data_dir: Path, address: _Address) -> dict[str, str]:
    return {
        "process.roles": "broker,controller",
        "node.id": "1",
        "log.dirs": str(data_dir / "log"),
        "listeners": f"LOCAL://{jvm.LOOPBACK}:{address.port},CONTROLLER://{jvm.LOOPBACK}:{address.controller_port}",
        "listener.security.protocol.map": "LOCAL:PLAINTEXT,CONTROLLER:PLAINTEXT",
        "inter.broker.listener.name": "LOCAL",
        "controller.listener.names": "CONTROLLER",
        "controller.quorum.voters": f"1@{jvm.LOOPBACK}:{address.controller_port}",
        "auto.create.topics.enable": "false",
        "offsets.topic.num.partitions": "1",
        "offsets.topic.replication.factor": "1",
        "transaction.state.log.replication.factor": "1",
        "transaction.state.log.min.isr": "1",
        # After a kill, the new broker waits for the session of the old one to lapse.
        "broker.heartbeat.interval.ms": "500",
        "broker.session.timeout.ms": "3000",
        # With no replica to fall back on, bound what a power cut can take.
        "log.flush.interval.ms": "1000",
        "log.flush.scheduler.interval.ms": "1000",
        "log.segment.bytes": str(128 << 20),
        "log.cleaner.dedupe.buffer.size": str(8 << 20),
        "log.message.timestamp.after.max.ms": str(2**63 - 1),  # a recording may be played ahead of the clock
        "num.network.threads": "2",
        "num.io.threads": "2",
    }


def _login_configuration(data_dir: Path, address: _Address) -> dict[str, str]:
    """The broker's side of the login, for both of its ports. The clients' side is left in the folder."""
    if not (file := data_dir / "password").exists():
        _write(file, secrets.token_urlsafe(32))
    password = file.read_text().strip()
    client = f'{_PLAIN} username="{_USER}" password="{password}"'
    for_java_tools = {
        "bootstrap.servers": f"{jvm.LOOPBACK}:{address.port}",
        "security.protocol": "SASL_PLAINTEXT",
        "sasl.mechanism": "PLAIN",
        "sasl.jaas.config": f"{client};",
    }
    _write(data_dir / "client.properties", _as_properties(for_java_tools))
    server = f'{client} user_{_USER}="{password}";'
    return {
        "listener.security.protocol.map": "LOCAL:SASL_PLAINTEXT,CONTROLLER:SASL_PLAINTEXT",
        "sasl.enabled.mechanisms": "PLAIN",
        "sasl.mechanism.inter.broker.protocol": "PLAIN",
        "sasl.mechanism.controller.protocol": "PLAIN",
        "listener.name.local.plain.sasl.jaas.config": server,
        "listener.name.controller.plain.sasl.jaas.config": server,
    }


def _as_properties(settings: Mapping[str, str]) -> str:
    """Java reads these files as Latin-1 with backslash escapes, and a folder may have any name."""

    def escaped(character: str) -> str:
        if " " <= character <= "~" and character != "\\":
            return character
        return "\\u" + character.encode("utf-16-be").hex(" ", 2).replace(" ", "\\u")

    return "".join(f"{key}={''.join(map(escaped, value))}\n" for key, value in settings.items())
