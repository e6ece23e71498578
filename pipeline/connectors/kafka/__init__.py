"""Someone else's Kafka topic of raw posts."""

from typing import Annotated, Literal

import msgspec
from msgspec import Meta

from pipeline.config.kafka import KafkaSettings, check_url
from pipeline.config.starter import Starter
from pipeline.connectors.source import Source, SourceContext, SourceSettings
from policy_state.listener import DAY
from policy_state.rules import in_methods

KeyRole = Literal["id", "author", "none"]


class RegistrySettings(msgspec.Struct, frozen=True, kw_only=True, forbid_unknown_fields=True):
    """A source's [source.registry] table."""

    url: Annotated[str, Meta(description="The address of a registry with Confluent's interface.")]
    username: Annotated[str | None, Meta(description="Its user, or API key.")] = None
    password_env: Annotated[str | None, Meta(description="Environment variable that holds the password.")] = None
    tls_ca_file: Annotated[str | None, Meta(description="PEM file of the authority to trust.")] = None

    def __post_init__(self) -> None:
        check_url("url", self.url)
        if bool(self.username) != bool(self.password_env):
            raise ValueError("username and password_env go together")


class TopicSettings(SourceSettings, tag="kafka", frozen=True, kw_only=True):
    topic: Annotated[str, Meta(pattern=r"^[A-Za-z0-9._-]{1,249}\Z", description="The topic of posts.")]
    kafka: Annotated[KafkaSettings, Meta(description="A table: the broker that holds it.")]
    columns: Annotated[
        dict[str, str],
        in_methods("Their fields were read as {}."),
        Meta(description='A table: the field for each role, as in { author = "by.name" }.'),
    ] = msgspec.field(default_factory=dict)
    registry: Annotated[RegistrySettings | None, Meta(description="A table: the schema registry, for Avro.")] = None
    decoder: Annotated[
        str | None,
        in_methods("Its records were decoded by the function {}."),
        Meta(description="FILE.py:FUNCTION or MODULE:FUNCTION, from a record's bytes to a dict."),
    ] = None
    key: Annotated[
        KeyRole, Meta(description="What a key names, and so a tombstone deletes: a post's id, an author, or none.")
    ] = "id"
    lateness: Annotated[
        float, Meta(ge=0, le=3600, description="Seconds that a record may take from its timestamp to the topic.")
    ] = 5.0
    catch_up: Annotated[
        float, Meta(gt=0, le=DAY, description="Seconds that windows wait for a broker that does not answer.")
    ] = 1800.0
    max_silence: Annotated[
        Annotated[float, Meta(gt=0)] | None,
        Meta(description="Seconds without any record that mean its producer is down. Left out, silence is silence."),
    ] = None

    starter = Starter("""\
topic = "raw-posts"   # your own topic of JSON posts
kafka.servers = "localhost:9092"   # the broker that holds it""")

    def __post_init__(self) -> None:
        if self.kafka.servers is None:
            raise ValueError("[source.kafka] needs servers")


def open_source(settings: TopicSettings, context: SourceContext) -> Source:
    from pipeline.connectors.kafka.source import TopicSource

    return TopicSource(settings, context)
