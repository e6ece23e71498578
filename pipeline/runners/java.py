"""The Java half of Beam, for Flink and Dataflow: its processes, which end with this one, and KafkaIO."""

import os
import subprocess
import tempfile
from abc import abstractmethod
from collections.abc import Callable, Sequence
from contextlib import ExitStack
from dataclasses import dataclass
from pathlib import Path

import apache_beam as beam
from apache_beam.io.kafka import ReadFromKafka, WriteToKafka
from apache_beam.options.pipeline_options import DebugOptions, SetupOptions
from kafka import OffsetAndMetadata

from pipeline.broker import clients, jvm, logins
from pipeline.config.kafka import KafkaSettings
from pipeline.runners.base import JobOptions, KeyValue, Runner
from transforms.beam.steps import in_batches

POM = Path(__file__).with_name("beam.pom.xml")
# The launcher, Flink's serialisers and Beam's cache, which weighs objects, reach into these packages.
_OPENED = ("io", "lang", "lang.invoke", "net", "nio", "time", "util", "util.concurrent", "util.concurrent.atomic")
_PROVIDERS = "org.apache.kafka.common.config.provider"
_SECURITY = "org.apache.kafka.common.security"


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

    def wait(self) -> str:
        """Return once both are ready, with the expansion service's address."""
        self.wait_until(lambda: jvm.is_listening(self._port))
        return f"{jvm.LOOPBACK}:{self._port}"


class JavaRunner(Runner):
    """A runner that reaches Kafka through Java's KafkaIO, and whose workers have Earshot installed."""

    def __init__(self, job: JobOptions, cleanup: ExitStack) -> None:
        super().__init__(job, cleanup)
        self._starts: list[KafkaStart] = []
        self._folder = Path(cleanup.enter_context(tempfile.TemporaryDirectory(prefix="earshot-")))
        job.options.view_as(SetupOptions).sdk_location = "container"  # so that nothing is staged for the workers
        job.options.view_as(DebugOptions).add_experiment("disable_logging_submission_environment")

    @abstractmethod
    def _expansion_service(self) -> str:
        """The address of the service that builds KafkaIO's part of the graph, once it is ready."""

    def read(self, kafka: KafkaSettings, topic: str, since_ms: int | None) -> beam.PTransform:
        self._starts.append(KafkaStart(kafka, topic, since_ms))
        return Read(self._starts[-1], self._expansion_service())

    def write(self, kafka: KafkaSettings, topic: str) -> beam.PTransform:
        return Write(kafka, topic, self._expansion_service())


@dataclass(frozen=True)
class KafkaStart:
    """Where a job that has no checkpoint yet begins to read.

    KafkaIO's own start time fails on a partition with no record that late. So the offsets are worked out here and
    left with a consumer group, which is where KafkaIO looks next.
    """

    kafka: KafkaSettings
    topic: str
    since_ms: int | None

    @property
    def group(self) -> str:
        return f"{self.topic}.pipeline"

    def commit(self) -> None:
        with clients.reading(self.kafka, self.topic, group_id=self.group) as reader:
            offsets = clients.offsets_since(reader, self.since_ms)
            positions = {partition: OffsetAndMetadata(offset, "", -1) for partition, offset in offsets.items()}
            reader.commit(positions, timeout_ms=clients.OUTAGE_SECONDS * 1000)


class Read(beam.PTransform):
    def __init__(self, start: KafkaStart, expansion_service: str) -> None:
        super().__init__()
        config = java_settings(start.kafka) | {
            "group.id": start.group,
            "enable.auto.commit": "false",
            "auto.offset.reset": "earliest",
        }
        self._read = ReadFromKafka(config, [start.topic], expansion_service=expansion_service)

    def expand(self, begin: beam.pvalue.PBegin) -> beam.PCollection:
        records = begin | "KafkaIO" >> self._read | "Fill nulls" >> beam.Map(_without_nulls).with_output_types(KeyValue)
        return records | "Batch" >> in_batches()


class Write(beam.PTransform):
    def __init__(self, kafka: KafkaSettings, topic: str, expansion_service: str) -> None:
        super().__init__()
        config = {
            "acks": "all",
            "enable.idempotence": "true",
            "retries": str(2**31 - 1),  # KafkaIO would give up after three, however short the outage
            "delivery.timeout.ms": str(clients.OUTAGE_SECONDS * 1000),
            "compression.type": kafka.compression,
            "max.request.size": str(kafka.max_message_bytes),
        } | java_settings(kafka)
        self._write = WriteToKafka(config, topic, expansion_service=expansion_service)

    def expand(self, records: beam.PCollection) -> beam.PCollection:
        # Java can decode the records only if their type is declared.
        return records | "As bytes" >> beam.Map(_without_nulls).with_output_types(KeyValue) | "KafkaIO" >> self._write


def _without_nulls(record):  # type: ignore[no-untyped-def]  # Beam would hold the input to an annotation
    return record[0] or b"", record[1] or b""


def java_settings(kafka: KafkaSettings) -> dict[str, str]:
    """The settings of Kafka's Java clients. They go into the job graph, so they only say where the secrets are."""
    settings = kafka.client_settings | {
        "bootstrap.servers": clients.servers(kafka),
        "security.protocol": kafka.protocol,
    }
    for store, file in (("truststore", kafka.tls_ca_file), ("keystore", kafka.tls_client_file)):
        if file:
            settings |= {f"ssl.{store}.type": "PEM", f"ssl.{store}.location": str(Path(file).absolute())}
    return settings | _login(kafka) if kafka.sasl else settings


def _login(kafka: KafkaSettings) -> dict[str, str]:
    settings = {"sasl.mechanism": str(kafka.sasl)}
    if kafka.sasl == "AWS_MSK_IAM" or not (kafka.username or kafka.password_file):
        raise clients.BrokerError(
            "Flink and Dataflow can log in neither with AWS_MSK_IAM nor with a token in a variable. Use the local "
            "runner, a password, or OAUTHBEARER with token_url or a token in password_file."
        )
    if kafka.sasl == "OAUTHBEARER":
        module, user_option, secret_option = "oauthbearer.OAuthBearerLoginModule", "clientId", "clientSecret"
        settings |= {
            "sasl.login.callback.handler.class": f"{_SECURITY}.oauthbearer.OAuthBearerLoginCallbackHandler",
            "sasl.oauthbearer.token.endpoint.url": kafka.token_url
            or f"file://{os.path.abspath(str(kafka.password_file))}",
            "sasl.oauthbearer.header.urlencode": "true",
        }
    else:
        module = "plain.PlainLoginModule" if kafka.sasl == "PLAIN" else "scram.ScramLoginModule"
        user_option, secret_option = "username", "password"
    stated = {user_option: kafka.username, "scope": kafka.scope}
    stated |= {f"extension_{name}": value for name, value in kafka.extensions.items()}
    options = "".join(f' {name}="{_quotable(value)}"' for name, value in stated.items() if value)
    if kafka.username:
        provider, reference = _secret_reference(kafka)
        # A line break closes the quotation too, so a file may end with one or not.
        options += f' {secret_option}="${{secret:{reference}}}\n'
        settings |= {
            "config.providers": "secret",
            "config.providers.secret.class": f"{_PROVIDERS}.{provider}ConfigProvider",
        }
    return settings | {"sasl.jaas.config": f"{_SECURITY}.{module} required{options};"}


def _secret_reference(kafka: KafkaSettings) -> tuple[str, str]:
    """The kind of provider with which Java reads the password, and the name that it is given."""
    with clients.explained(kafka):
        _quotable(logins.password(kafka))
    if kafka.password_env:
        return "EnvVar", kafka.password_env
    file = Path(str(kafka.password_file)).absolute()
    _quotable(file.read_text("utf-8")[:1])  # Java would keep a byte order mark
    return "Directory", f"{file.parent}:{file.name}"


def _quotable(text: str) -> str:
    """Java pastes a secret between quotes as it is, and would quote pieces of it when complaining of the syntax."""
    if set(text) & set('"\\\r\n\ufeff'):
        raise clients.BrokerError(
            "On Flink and Dataflow, Kafka's user name and password may hold no double quote, backslash or line break, "
            "and a password file no byte order mark. Change the password, or save the file as plain UTF-8."
        )
    return text
