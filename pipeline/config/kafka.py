"""A study's [kafka] table. It says where a secret is kept, and never holds one."""

from collections.abc import Mapping
from typing import Annotated, Any, Literal
from urllib.parse import urlsplit

from msgspec import Meta, Struct

from transforms.windows.wire import MAX_PAYLOAD_BYTES

# Settings that name a file, for whoever resolves paths against the study file's folder.
PATH_FIELDS = ("tls_ca_file", "tls_client_file", "password_file")

MIN_MESSAGE_BYTES = 256 * 1024
RETENTION_DAYS = 7  # on a user's own cluster. The built-in broker is trimmed instead

Mechanism = Literal["PLAIN", "SCRAM-SHA-256", "SCRAM-SHA-512", "OAUTHBEARER", "AWS_MSK_IAM"]

# Kafka's settings that a study may not pass through, by how they begin, and what to do instead.
_GUARANTEES = "Earshot's guarantees rest on it"
_RESERVED = {
    "bootstrap.servers": "use kafka.servers",
    "security.": "use kafka.tls and kafka.sasl",
    "ssl.": "use kafka.tls and its files",
    "sasl.": "use kafka.sasl and its settings, which keep secrets out of this file",
    "compression.type": "use kafka.compression",
    "max.request.size": "use kafka.max_message_bytes",
    **dict.fromkeys(
        ["acks", "auto.offset", "enable.auto", "enable.idem", "group.", "kafka.", "key.", "transaction", "value."],
        _GUARANTEES,
    ),
}
_RESERVED_FOR_TOPICS = {
    "max.message.bytes": "use kafka.max_message_bytes",
    "retention.ms": "use kafka.retention_days",
    "cleanup.policy": _GUARANTEES,
    "message.timestamp.type": _GUARANTEES,
}


class KafkaSettings(Struct, frozen=True, kw_only=True, forbid_unknown_fields=True):
    servers: Annotated[
        str | None, Meta(description="Brokers as HOST:PORT, comma-separated. Left out, one is started on this machine.")
    ] = None
    partitions: Annotated[int, Meta(ge=1, le=1000, description="Partitions of the posts topic.")] = 3
    replication: Annotated[
        Annotated[int, Meta(ge=1, le=100)] | None, Meta(description="Copies of a new topic. Left out, Kafka's default.")
    ] = None
    retention_days: Annotated[
        Annotated[float, Meta(gt=0, le=36500)] | None,
        Meta(description="Age at which Kafka deletes posts and results. Left out, 7 days on your own servers."),
    ] = None
    tls: Annotated[bool, Meta(description="Encrypt connections and verify the broker.")] = False
    tls_ca_file: Annotated[
        str | None, Meta(description="PEM file of the authority to trust. Left out, the system's.")
    ] = None
    tls_client_file: Annotated[
        str | None, Meta(description="PEM file with this client's PKCS#8 key and certificate, for mutual TLS.")
    ] = None
    sasl: Annotated[Mechanism | None, Meta(description="SASL mechanism.")] = None
    username: Annotated[str | None, Meta(description="SASL user, or OAuth client id.")] = None
    password_env: Annotated[
        str | None, Meta(description="Environment variable that holds the SASL password or OAuth client secret.")
    ] = None
    password_file: Annotated[
        str | None, Meta(description="File that holds it. For OAUTHBEARER without token_url, the token itself.")
    ] = None
    token_url: Annotated[str | None, Meta(description="OAuth server that gives tokens for client credentials.")] = None
    scope: Annotated[str | None, Meta(description="OAuth scope to ask for.")] = None
    extensions: Annotated[dict[str, str], Meta(description="A table: SASL extensions sent with an OAuth token.")] = {}
    compression: Annotated[
        Literal["zstd", "gzip", "lz4", "snappy", "none"], Meta(description="Codec of what Earshot writes.")
    ] = "zstd"
    max_message_bytes: Annotated[
        int, Meta(ge=MIN_MESSAGE_BYTES, le=1 << 26, description="Largest message to send, if the topics allow it.")
    ] = 8 << 20
    client: Annotated[dict[str, Any], Meta(description="A table: more settings for every Kafka client.")] = {}
    topic: Annotated[dict[str, Any], Meta(description="A table: more settings for each topic that is created.")] = {}
    events: Annotated[bool, Meta(description="Also write each stored post, as plain JSON, to the events topic.")] = (
        False
    )

    def __post_init__(self) -> None:
        # msgspec reports a ValueError with its place in the file.
        for host, port in self.addresses:
            if not host or "/" in host or "@" in host or not port.isdecimal() or not 0 < int(port) < 65536:
                raise ValueError("servers must be HOST:PORT, comma-separated, such as kafka.example.org:9092")
        if self.servers is None and (self.tls or self.sasl):
            raise ValueError("tls and sasl need servers; the built-in broker has a login of its own")
        if not self.tls and (self.tls_ca_file or self.tls_client_file):
            raise ValueError("tls_ca_file and tls_client_file need tls = true")
        self._check_login()
        _refuse_reserved("client", self.client_settings, _RESERVED)
        _refuse_reserved("topic", self.topic_settings, _RESERVED_FOR_TOPICS)

    def _check_login(self) -> None:
        secrets = bool(self.password_env) + bool(self.password_file)
        if self.sasl != "OAUTHBEARER" and (self.token_url or self.scope or self.extensions):
            raise ValueError('token_url, scope and extensions need sasl = "OAUTHBEARER"')
        if not self.sasl:
            if self.username or secrets:
                raise ValueError('a user or password needs sasl, such as "PLAIN" or "SCRAM-SHA-512"')
        elif self.sasl == "AWS_MSK_IAM":
            if self.username or secrets or not self.tls:
                raise ValueError("AWS_MSK_IAM needs tls = true, and takes AWS's credentials, not a user or password")
        elif self.sasl == "OAUTHBEARER" and not self.token_url:
            if self.username or self.scope or secrets != 1:
                raise ValueError("OAUTHBEARER needs token_url, or else only a token in password_env or password_file")
        elif not self.username or secrets != 1:
            raise ValueError("sasl needs username, and either password_env or password_file")
        if self.password_env and not self.password_env.isidentifier():
            raise ValueError("password_env is the name of an environment variable, not the password or $NAME")
        if self.token_url:
            check_url("token_url", self.token_url)

    @property
    def max_payload_bytes(self) -> int:
        """Of one record from a platform. Its row in a result holds it and its text, in base64, in one message."""
        return min(MAX_PAYLOAD_BYTES, self.max_message_bytes // 4)

    @property
    def client_settings(self) -> dict[str, str]:
        """The `client` table as Kafka's own properties."""
        return _properties(self.client)

    @property
    def topic_settings(self) -> dict[str, str]:
        """The `topic` table as Kafka's own properties."""
        return _properties(self.topic)

    @property
    def addresses(self) -> list[tuple[str, str]]:
        """The host and port of each server."""
        if self.servers is None:
            return []
        return [(host, port) for host, _, port in (part.strip().rpartition(":") for part in self.servers.split(","))]

    @property
    def protocol(self) -> str:
        """Kafka's name for this mix of TLS and SASL."""
        transport = "SSL" if self.tls else "PLAINTEXT"
        return f"SASL_{transport}" if self.sasl else transport


def check_url(setting: str, url: str) -> None:
    """Refuse what is not the address of a web server, or has a login in it."""
    parts = urlsplit(url)
    if parts.scheme not in ("http", "https") or not parts.hostname or "@" in parts.netloc:
        raise ValueError(f"{setting} must begin with https:// or http://, and hold no user or password")


def _properties(table: Mapping[str, Any], prefix: str = "") -> dict[str, str]:
    """Dotted names and text values. TOML reads `linger.ms = 5`, typed without quotes, as a table within a table."""
    properties: dict[str, str] = {}
    for key, value in table.items():
        name = prefix + key.replace("_", ".")
        if isinstance(value, Mapping):
            properties |= _properties(value, f"{name}.")
        else:
            properties[name] = str(value).lower() if isinstance(value, bool) else str(value)
    return properties


def _refuse_reserved(table: str, properties: Mapping[str, str], reserved: Mapping[str, str]) -> None:
    for name in properties:
        for start, advice in reserved.items():
            if name.startswith(start):
                raise ValueError(f"{table} cannot set {name}: {advice}")
