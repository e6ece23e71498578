"""A study's [kafka] table. It says where a secret is kept, and never holds one."""

from typing import Annotated, Literal

from msgspec import Meta, Struct

# Settings that name a file, for whoever resolves paths against the study file's folder.
PATH_FIELDS = ("tls_ca_file", "tls_client_file", "password_file")

MAX_MESSAGE_BYTES = 8 * 1024 * 1024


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
        Meta(description="Age at which Kafka deletes posts and results. Left out, never."),
    ] = None
    tls: Annotated[bool, Meta(description="Encrypt connections and verify the broker.")] = False
    tls_ca_file: Annotated[
        str | None, Meta(description="PEM file of the authority to trust. Left out, the system's.")
    ] = None
    tls_client_file: Annotated[
        str | None, Meta(description="PEM file with this client's PKCS#8 key and certificate, for mutual TLS.")
    ] = None
    sasl: Annotated[Literal["PLAIN", "SCRAM-SHA-256", "SCRAM-SHA-512"] | None, Meta(description="SASL mechanism.")] = (
        None
    )
    username: Annotated[str | None, Meta(description="SASL user.")] = None
    password_env: Annotated[str | None, Meta(description="Environment variable that holds the SASL password.")] = None
    password_file: Annotated[str | None, Meta(description="File that holds the SASL password.")] = None

    def __post_init__(self) -> None:
        # msgspec reports a ValueError with its place in the file.
        for host, port in self.addresses:
            if not host or "/" in host or "@" in host or not port.isdecimal() or not 0 < int(port) < 65536:
                raise ValueError("servers must be HOST:PORT, comma-separated, such as kafka.example.org:9092")
        if self.servers is None and (self.tls or self.sasl):
            raise ValueError("tls and sasl need servers; the local broker uses neither")
        if not self.tls and (self.tls_ca_file or self.tls_client_file):
            raise ValueError("tls_ca_file and tls_client_file need tls = true")
        if self.sasl and (not self.username or bool(self.password_env) == bool(self.password_file)):
            raise ValueError("sasl needs username, and either password_env or password_file")
        if not self.sasl and (self.username or self.password_env or self.password_file):
            raise ValueError('a user or password needs sasl = "PLAIN", "SCRAM-SHA-256" or "SCRAM-SHA-512"')
        if self.password_env and not self.password_env.isidentifier():
            raise ValueError("password_env is the name of an environment variable, not the password or $NAME")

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
