"""A real single-node Kafka (KRaft) on loopback, kept in one folder."""

import base64
import subprocess
import uuid
from collections.abc import Mapping
from contextlib import suppress
from pathlib import Path
from typing import Self

import msgspec
import psutil
from filelock import FileLock, Timeout

from pipeline.broker import jvm
from pipeline.broker.clients import BrokerError, admin
from pipeline.config.kafka import KafkaSettings

POM = Path(__file__).with_name("kafka.pom.xml")


class _Record(msgspec.Struct):
    """broker.json: what outlives the process that started the broker."""

    port: int
    controller_port: int
    pid: int | None = None
    format_version: int = 1

    @property
    def settings(self) -> KafkaSettings:
        return KafkaSettings(servers=f"{jvm.LOOPBACK}:{self.port}")


class LocalBroker:
    """Starts the broker of `data_dir`, or joins it if it is running. Its address and data survive a restart.

    `stop` leaves alone a broker that another live process is in charge of. `properties` adds broker settings.
    """

    def __init__(
        self,
        data_dir: Path | str,
        port: int | None = None,
        *,
        heap_mb: int = 512,
        properties: Mapping[str, str] | None = None,
    ) -> None:
        self.data_dir = Path(data_dir).resolve()
        self._port = port
        self._heap_mb = heap_mb
        self._properties = dict(properties or {})
        self._in_charge = FileLock(self.data_dir / "owner.lock", thread_local=False)
        self._child: subprocess.Popen[bytes] | None = None

    @property
    def settings(self) -> KafkaSettings:
        record = _read_record(self.data_dir)
        if record is None:
            raise BrokerError(f"No broker has been started in {self.data_dir}.")
        return record.settings

    @property
    def pid(self) -> int | None:
        """The broker's process, while it runs."""
        return _running_pid(self.data_dir)

    def start(self) -> None:
        """Return once the broker serves all its topics."""
        self.data_dir.mkdir(parents=True, exist_ok=True)
        with FileLock(self.data_dir / "start.lock"):
            with suppress(Timeout):
                self._in_charge.acquire(blocking=False)
            try:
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
        java = [*jvm.java_command(POM, self._heap_mb), "-XX:TieredStopAtLevel=1"]
        record = _read_record(self.data_dir) or _Record(*jvm.free_ports(2))
        record.port = self._port or record.port
        for port in (record.port, record.controller_port):
            if not jvm.is_free(port):
                raise BrokerError(
                    f"The local broker needs port {port}, which is in use. "
                    f"Free it, or choose another in {self.data_dir / 'broker.json'}."
                )
        config = self.data_dir / "server.properties"
        config.write_text(_as_properties(_configuration(self.data_dir, record) | self._properties))
        if not (self.data_dir / "log" / "meta.properties").exists():
            cluster = base64.urlsafe_b64encode(uuid.uuid4().bytes).decode().rstrip("=")
            command = [*java, "kafka.tools.StorageTool", "format", f"--cluster-id={cluster}", f"--config={config}"]
            done = subprocess.run(command, capture_output=True, text=True)
            if done.returncode:
                raise BrokerError(f"Kafka could not prepare {self.data_dir}: {(done.stdout + done.stderr)[:1000]}")
        self._child = jvm.spawn([*java, "kafka.Kafka", str(config)], self.data_dir / "kafka.log")
        record.pid = self._child.pid
        partial = self.data_dir / "broker.json.partial"
        partial.write_bytes(msgspec.json.encode(record))
        partial.replace(self.data_dir / "broker.json")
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


def running_broker(data_dir: Path | str) -> KafkaSettings | None:
    """How to reach the broker of this folder, if it is running."""
    folder = Path(data_dir).resolve()
    record = _read_record(folder)
    return record.settings if record and _running_pid(folder) else None


def _read_record(data_dir: Path) -> _Record | None:
    path = data_dir / "broker.json"
    try:
        return msgspec.json.decode(path.read_bytes(), type=_Record)
    except FileNotFoundError:
        return None
    except msgspec.DecodeError as error:
        raise BrokerError(f"{path} is damaged ({error}). Delete it; the broker keeps its data.") from None


def _running_pid(data_dir: Path) -> int | None:
    record = _read_record(data_dir)
    if record is not None and record.pid is not None:
        with suppress(psutil.Error):  # the number may have gone to another program
            if str(data_dir / "server.properties") in psutil.Process(record.pid).cmdline():
                return record.pid
    return None


def _configuration(data_dir: Path, record: _Record) -> dict[str, str]:
    return {
        "process.roles": "broker,controller",
        "node.id": "1",
        "log.dirs": str(data_dir / "log"),
        "listeners": f"LOCAL://{jvm.LOOPBACK}:{record.port},CONTROLLER://{jvm.LOOPBACK}:{record.controller_port}",
        "listener.security.protocol.map": "LOCAL:PLAINTEXT,CONTROLLER:PLAINTEXT",
        "inter.broker.listener.name": "LOCAL",
        "controller.listener.names": "CONTROLLER",
        "controller.quorum.voters": f"1@{jvm.LOOPBACK}:{record.controller_port}",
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


def _as_properties(settings: Mapping[str, str]) -> str:
    """Java reads these files as Latin-1 with backslash escapes, and a folder may have any name."""

    def escaped(character: str) -> str:
        if " " <= character <= "~" and character != "\\":
            return character
        return "\\u" + character.encode("utf-16-be").hex(" ", 2).replace(" ", "\\u")

    return "".join(f"{key}={''.join(map(escaped, value))}\n" for key, value in settings.items())
