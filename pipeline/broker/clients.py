"""kafka-python clients for a study's broker, and their failures in plain words."""

import difflib
import socket
import ssl
import time
from collections.abc import Iterable, Iterator, Mapping
from contextlib import closing, contextmanager, suppress
from typing import Any

from kafka import KafkaAdminClient, KafkaConsumer, KafkaProducer, TopicPartition, errors
from kafka.errors import KafkaTimeoutError

from pipeline.broker import logins
from pipeline.config.kafka import KafkaSettings
from policy_state.errors import EarshotError

CONNECT_SECONDS = 15
OUTAGE_SECONDS = 120  # how long a connected client waits for a broker to come back
_PROBE_SECONDS = 3


class BrokerError(EarshotError):
    """Kafka cannot be reached or refuses what was asked."""


class _Producer(KafkaProducer):
    def flush(self, timeout: float | None = None) -> None:
        # `close` begins with a flush, and leaves the sender running if that times out.
        if timeout != 0:
            super().flush(timeout)


def producer(kafka: KafkaSettings, **overrides: Any) -> KafkaProducer:
    """An idempotent producer. A record that is not acknowledged within two minutes fails its future."""
    options = {
        "compression_type": None if kafka.compression == "none" else kafka.compression,
        "max_request_size": kafka.max_message_bytes,
        "batch_size": min(1 << 20, kafka.max_message_bytes // 2),
        "linger_ms": 5,
        "delivery_timeout_ms": OUTAGE_SECONDS * 1000,
        "max_block_ms": OUTAGE_SECONDS * 1000,
        "allow_auto_create_topics": False,
        "metrics_enabled": False,
    }
    with explained(kafka):
        return _open(_Producer, kafka, options, overrides)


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
        client = _open(KafkaConsumer, kafka, options, overrides)
        client.assign(partitions)
        return client


@contextmanager
def reading(kafka: KafkaSettings, topic: str, **overrides: Any) -> Iterator[KafkaConsumer]:
    """A consumer for a look at what a topic already holds. Failures within the block are explained."""
    # A fetch that waited for new records would hold up the next question.
    with closing(consumer(kafka, topic, fetch_max_wait_ms=1, **overrides)) as reader, explained(kafka):
        yield reader


def records_written(kafka: KafkaSettings, topic: str) -> int:
    """How many records a topic has ever had."""
    with reading(kafka, topic) as reader:
        return sum(reader.end_offsets(list(reader.assignment())).values())


def read_until(reader: KafkaConsumer, ends: Mapping[TopicPartition, int] | None = None) -> Iterator[Any]:
    """The records up to these offsets, by default the present ends, and perhaps a few beyond them."""
    ends, heard_at = ends or reader.end_offsets(list(reader.assignment())), time.monotonic()
    while any(reader.position(partition, timeout_ms=OUTAGE_SECONDS * 1000) < end for partition, end in ends.items()):
        for records in reader.poll(timeout_ms=200).values():
            yield from records
            heard_at = time.monotonic()
        if time.monotonic() - heard_at > OUTAGE_SECONDS:
            raise KafkaTimeoutError


def abandon(writer: KafkaProducer) -> None:
    """Close a producer at once, giving up whatever is still unsent."""
    with suppress(errors.KafkaError):
        writer.close(timeout=0)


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
    with explained(kafka), closing(_open(KafkaAdminClient, kafka, {}, overrides)) as client:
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
    except logins.LoginError as error:
        raise BrokerError(error.args[0]) from error
    except errors.KafkaError as error:
        raise BrokerError(f"Kafka at {kafka.servers} {_cause(kafka, error)}") from error


def servers(kafka: KafkaSettings) -> str:
    if kafka.servers is None:
        raise BrokerError("No broker is named or running. Set kafka.servers, or start one with `earshot up`.")
    return ",".join(f"{host}:{port}" for host, port in kafka.addresses)


def _open(kind: Any, kafka: KafkaSettings, defaults: dict[str, Any], overrides: dict[str, Any]) -> Any:
    """A client of this class. The study's own settings win over Earshot's defaults, and a caller's over both."""
    login = logins.login_options(kafka)
    shared = {
        "bootstrap_servers": servers(kafka).split(","),
        "client_id": "earshot",
        "bootstrap_timeout_ms": CONNECT_SECONDS * 1000,
        "reconnect_backoff_max_ms": 1000,
    }
    passed = {name: value for name, value in _passed_through(kafka).items() if name in kind.DEFAULT_CONFIG}
    if kafka.sasl and "proxy_url" not in passed:
        logins.try_login(kafka, login, min(_PROBE_SECONDS, CONNECT_SECONDS))
    try:
        return kind(**shared | login | defaults | passed | overrides)
    except (ValueError, TypeError) as error:  # such as a codec that this broker is too old for
        raise BrokerError(f"Kafka's client refuses its settings: {error}. Check the [kafka] table.") from None


def _passed_through(kafka: KafkaSettings) -> dict[str, Any]:
    """The study's `client` table in kafka-python's names and types."""
    known = KafkaAdminClient.DEFAULT_CONFIG | KafkaConsumer.DEFAULT_CONFIG | KafkaProducer.DEFAULT_CONFIG
    options = {}
    for dotted, text in kafka.client_settings.items():
        if (name := dotted.replace(".", "_")) not in known:
            close = "".join(f" Did you mean {n.replace('_', '.')}?" for n in difflib.get_close_matches(name, known, 1))
            raise BrokerError(f"[kafka.client] has {dotted}, which is no setting of Kafka's Python clients.{close}")
        options[name] = int(text) if text.removeprefix("-").isdecimal() and name != "client_id" else text
        if isinstance(known[name], bool):
            options[name] = text == "true"
        elif isinstance(known[name], int | float) and isinstance(options[name], str):
            raise BrokerError(f"[kafka.client] has {dotted} = {text!r}, which must be a whole number.")
    return options


def _cause(kafka: KafkaSettings, error: Exception) -> str:
    match error:
        case errors.SaslAuthenticationFailedError() if kafka.sasl in ("OAUTHBEARER", "AWS_MSK_IAM"):
            return f"refused the {kafka.sasl} login. Check whom it is for, and that it has not expired. ({error})"
        case errors.SaslAuthenticationFailedError():
            place = kafka.password_env or kafka.password_file
            return f"refused the login of {kafka.username}: wrong user name or password. Check the one in {place}."
        case errors.UnsupportedSaslMechanismError() | errors.IllegalSaslStateError():
            return f"does not take SASL {kafka.sasl} on this port. Check kafka.sasl. ({error})"
        case errors.AuthorizationError():
            return f"says that {kafka.username or 'this client'} is not authorised. Ask for access. ({error})"
        case errors.MessageSizeTooLargeError() | errors.RecordListTooLargeError():
            return f"takes no message this large; the limit is {kafka.max_message_bytes:,} bytes. ({error})"
        case errors.UnsupportedCompressionTypeError() | errors.UnsupportedForMessageFormatError():
            return f'may not take {kafka.compression}. Set kafka.compression = "gzip" or "none". ({error})'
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
        logins.tls_context(kafka).wrap_socket(connection, server_hostname=host).close()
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
