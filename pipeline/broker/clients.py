"""kafka-python clients for a study's broker, and their failures in plain words."""

import os
import socket
import ssl
import time
from collections.abc import Iterable, Iterator
from contextlib import closing, contextmanager, suppress
from pathlib import Path
from typing import Any

from kafka import KafkaAdminClient, KafkaConsumer, KafkaProducer, TopicPartition, errors
from kafka.errors import KafkaTimeoutError

from pipeline.broker.logins import net_client
from pipeline.config.kafka import MAX_MESSAGE_BYTES, KafkaSettings
from policy_state.errors import EarshotError

CONNECT_SECONDS = 15
OUTAGE_SECONDS = 120  # how long a connected client waits for a broker to come back
_PROBE_SECONDS = 3


class BrokerError(EarshotError):
    """Kafka cannot be reached or refuses what was asked."""


def producer(kafka: KafkaSettings, **overrides: Any) -> KafkaProducer:
    """An idempotent producer. A record that is not acknowledged within two minutes fails its future."""
    options = {
        "compression_type": "zstd",
        "max_request_size": MAX_MESSAGE_BYTES,
        "batch_size": 256 * 1024,
        "linger_ms": 5,
        "delivery_timeout_ms": OUTAGE_SECONDS * 1000,
        "max_block_ms": OUTAGE_SECONDS * 1000,
        "allow_auto_create_topics": False,
        "metrics_enabled": False,
    }
    with explained(kafka):
        return KafkaProducer(**_connection(kafka) | options | overrides)


def consumer(kafka: KafkaSettings, topic: str, **overrides: Any) -> KafkaConsumer:
    """A consumer of every partition, from the beginning unless told to seek. It has no group and commits nothing."""
    options = {
        "enable_auto_commit": False,
        "auto_offset_reset": "earliest",
        "max_poll_records": 5000,
        "allow_auto_create_topics": False,
        "metrics_enabled": False,
    }
    partitions = partitions_of(kafka, topic)
    with explained(kafka):
        client = KafkaConsumer(**_connection(kafka) | options | overrides)
        client.assign(partitions)
        return client


def abandon(writer: KafkaProducer) -> None:
    """Close a producer at once, giving up whatever is still unsent."""
    with suppress(errors.KafkaError):
        writer.close(timeout=0)
    writer._sender.force_close()  # close() skips this when its flush times out


def offsets_since(reader: KafkaConsumer, since_ms: int | None) -> dict[TopicPartition, int]:
    """For each partition, its first record stamped `since_ms` or later; if it has none yet, its end."""
    partitions = list(reader.assignment())
    if since_ms is None:
        return dict(reader.beginning_offsets(partitions))
    ends = reader.end_offsets(partitions)  # first, or a record that arrives between the two questions is skipped
    found = reader.offsets_for_times(dict.fromkeys(partitions, max(since_ms, 0)))
    return {partition: found[partition].offset if found.get(partition) else ends[partition] for partition in partitions}


@contextmanager
def admin(kafka: KafkaSettings, **overrides: Any) -> Iterator[KafkaAdminClient]:
    with explained(kafka), closing(KafkaAdminClient(**_connection(kafka) | overrides)) as client:
        yield client


def partitions_of(kafka: KafkaSettings, topic: str) -> list[TopicPartition]:
    # A consumer could tell too, but it would wait without limit, and take a forbidden topic for a missing one.
    with admin(kafka) as client:
        (described,) = client.describe_topics([topic])
        failure = errors.for_code(described["error_code"])
        if failure is errors.UnknownTopicOrPartitionError:
            raise BrokerError(f"Kafka at {kafka.servers} has no topic {topic}. Check the name, or create it.")
        if failure is not errors.NoError:
            raise failure(topic)
        return [TopicPartition(topic, index) for index in range(len(described["partitions"]))]


@contextmanager
def explained(kafka: KafkaSettings) -> Iterator[None]:
    """Turn kafka-python's failures into a BrokerError that names the cause."""
    try:
        yield
    except errors.KafkaError as error:
        raise BrokerError(f"Kafka at {kafka.servers} {_cause(kafka, error)}") from error


def password(kafka: KafkaSettings) -> str:
    """The SASL password, read from where the settings say it is."""
    if kafka.password_env:
        secret, place = os.environ.get(kafka.password_env, ""), f"The environment variable {kafka.password_env}"
    else:
        place = f"The file {kafka.password_file}"
        try:
            secret = Path(str(kafka.password_file)).read_text("utf-8-sig").rstrip("\r\n")
        except OSError as error:
            raise BrokerError(f"Cannot read kafka.password_file {kafka.password_file}: {error.strerror}.") from None
        except UnicodeDecodeError:
            raise BrokerError(f"{place} is not UTF-8 text. Save the Kafka password in it as UTF-8.") from None
    if not secret:
        raise BrokerError(f"{place} holds no Kafka password. Put the password of {kafka.username} there.")
    return secret


def servers(kafka: KafkaSettings) -> str:
    if kafka.servers is None:
        raise BrokerError("No broker is named or running. Set kafka.servers, or start one with `earshot up`.")
    return ",".join(f"{host}:{port}" for host, port in kafka.addresses)


def _connection(kafka: KafkaSettings) -> dict[str, Any]:
    return {
        "bootstrap_servers": servers(kafka).split(","),
        "client_id": "earshot",
        "kafka_client": net_client,
        "bootstrap_timeout_ms": CONNECT_SECONDS * 1000,
        "reconnect_backoff_max_ms": 1000,
        "security_protocol": kafka.protocol,
        "ssl_context": _tls_context(kafka) if kafka.tls else None,
        "sasl_mechanism": kafka.sasl,
        "sasl_plain_username": kafka.username,
        "sasl_plain_password": password(kafka) if kafka.sasl else None,
    }


def _tls_context(kafka: KafkaSettings) -> ssl.SSLContext:
    try:
        context = ssl.create_default_context(cafile=kafka.tls_ca_file)
    except OSError as error:
        raise BrokerError(f"kafka.tls_ca_file {kafka.tls_ca_file} is no readable PEM file: {error}") from None
    if kafka.tls_client_file:
        try:
            context.load_cert_chain(kafka.tls_client_file, password="")  # or OpenSSL would prompt for one
        except OSError as error:
            raise BrokerError(
                f"kafka.tls_client_file {kafka.tls_client_file} must be a PEM file with an unencrypted key "
                f"and its certificate: {error}"
            ) from None
    return context


def _cause(kafka: KafkaSettings, error: Exception) -> str:
    match error:
        case errors.SaslAuthenticationFailedError():
            place = kafka.password_env or kafka.password_file
            return f"refused the login of {kafka.username}: wrong user name or password. Check the one in {place}."
        case errors.UnsupportedSaslMechanismError() | errors.IllegalSaslStateError():
            return f"does not take SASL {kafka.sasl} on this port. Check kafka.sasl. ({error})"
        case errors.AuthorizationError():
            return f"says that {kafka.username or 'this client'} is not authorised. Ask for access. ({error})"
        case errors.MessageSizeTooLargeError() | errors.RecordListTooLargeError():
            return f"takes no message this large; the limit is {MAX_MESSAGE_BYTES >> 20} MB. ({error})"
        case errors.OffsetOutOfRangeError():
            return f"no longer holds the next record to read. Check the topic's retention. ({error})"
        case errors.KafkaStorageError():
            return "cannot write to its disk, which may be full."
        case errors.KafkaTimeoutError() | errors.KafkaConnectionError() | errors.NodeNotReadyError():
            return _why_silent(kafka)
    return f"failed: {error}"


def _why_silent(kafka: KafkaSettings) -> str:
    """kafka-python reports a closed port, a bad certificate and a missing login alike, as a timeout. So look."""
    refusal = None
    for host, port in kafka.addresses:
        try:
            connection = socket.create_connection((host.strip("[]"), int(port)), _PROBE_SECONDS)
        except OSError as error:
            refusal = error.strerror or error
            continue
        with connection:
            return _why_silent_though_listening(kafka, connection, host.strip("[]"))
    return f"is unreachable ({refusal}). Check that it is running, and kafka.servers."


def _why_silent_though_listening(kafka: KafkaSettings, connection: socket.socket, host: str) -> str:
    try:
        _tls_context(kafka).wrap_socket(connection, server_hostname=host).close()
        speaks_tls = True
    except ssl.SSLCertVerificationError as error:
        if kafka.tls:
            return f"has a TLS certificate that is not trusted ({error.verify_message}). Check kafka.tls_ca_file."
        speaks_tls = True
    except OSError:
        speaks_tls = False
    if speaks_tls and not kafka.tls:
        return "expects TLS. Set kafka.tls = true."
    if kafka.tls and not speaks_tls:
        return "did not complete a TLS handshake. Check that this port uses TLS, and kafka.tls_client_file."
    causes = ["be overloaded", "advertise an address that is unreachable from here"]
    if not kafka.sasl:
        causes.append("need a login (kafka.sasl)")
    if kafka.tls and not kafka.tls_client_file:
        causes.append("need a client certificate (kafka.tls_client_file)")
    return f"accepts connections but did not answer in time. It may {', or '.join(causes)}."


def confirm(kafka: KafkaSettings, writer: KafkaProducer, sent: Iterable[Any]) -> None:
    """Return once the broker has acknowledged all that was sent. A flush alone would not report a failure."""
    with explained(kafka):
        writer.flush(OUTAGE_SECONDS)
        for future in sent:
            future.get(CONNECT_SECONDS)


def read_until(reader: KafkaConsumer, partition: TopicPartition, offset: int) -> Iterator[Any]:
    """The partition's records up to an offset, and perhaps a few beyond it."""
    heard_at = time.monotonic()
    while reader.position(partition, timeout_ms=OUTAGE_SECONDS * 1000) < offset:
        if records := reader.poll(timeout_ms=200).get(partition):
            heard_at = time.monotonic()
            yield from records
        elif time.monotonic() - heard_at > OUTAGE_SECONDS:
            raise KafkaTimeoutError
