"""Turn the bytes of someone else's record into JSON: as they are, by a schema registry, or by a user's function."""

import os
from collections.abc import Callable
from typing import Annotated, Any

import httpx
import msgspec
from msgspec import Meta

from pipeline.config.kafka import check_url
from policy_state.errors import EarshotError
from transforms.parse.problems import Unusable, quoted

Decode = Callable[[bytes], bytes]

_FRAME_BYTES = 5  # a zero, then the schema's id
_ANSWER_SECONDS = 5


class RegistryAway(EarshotError):
    """The schema registry does not answer, so records must wait. They are not unusable."""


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


def is_framed(data: bytes) -> bool:
    return len(data) > _FRAME_BYTES and data[0] == 0


def plain(data: bytes) -> bytes:
    """JSON needs no schema to be read, so its frame is simply taken off."""
    if not is_framed(data):
        return data
    if not data[_FRAME_BYTES:].startswith((b"{", b"[", b'"')):
        raise Unusable("it is in a schema registry's framing, and is not JSON; add a [source.registry] table")
    return data[_FRAME_BYTES:]


def by_function(function: Callable[[bytes], Any]) -> Decode:
    """The user's function gives a dict, a list or JSON text, or None for a record that is no post."""

    def decode(data: bytes) -> bytes:
        try:
            value = function(data)
            if isinstance(value, str):
                return value.encode()
            return value if isinstance(value, bytes) else b"" if value is None else msgspec.json.encode(value)
        except Exception as error:
            raise Unusable(f"the decoder failed with {type(error).__name__}: {quoted(error)}") from None

    return decode


class Registry:
    """Decodes Avro and JSON by the schema that each record names. Every schema is asked for once."""

    def __init__(self, settings: RegistrySettings) -> None:
        try:
            from confluent_kafka.schema_registry import SchemaRegistryClient, SchemaRegistryError
            from confluent_kafka.schema_registry.avro import AvroDeserializer
        except ImportError:
            raise EarshotError(
                "[source.registry] needs Confluent's library. In Earshot's folder, run: pip install '.[registry]'"
            ) from None
        options: dict[str, Any] = {"url": settings.url, "timeout": _ANSWER_SECONDS, "max.retries": 0}
        if settings.password_env:
            if not (password := os.environ.get(settings.password_env)):
                raise EarshotError(f"The environment variable {settings.password_env} holds no registry password.")
            options["basic.auth.user.info"] = f"{settings.username}:{password}"
        if settings.tls_ca_file:
            options["ssl.ca.location"] = settings.tls_ca_file
        try:
            self._client = SchemaRegistryClient(options)
        except OSError as error:
            raise EarshotError(f"{settings.tls_ca_file} is no readable PEM file: {error}") from None
        self._name, self._refusal = f"The schema registry at {settings.url}", SchemaRegistryError
        self._read_avro = AvroDeserializer(self._client)
        self._kinds: dict[int, str | None] = {}  # by schema id; None for one that the registry lacks

    def __call__(self, data: bytes) -> bytes:
        if not is_framed(data):
            return data
        number = int.from_bytes(data[1:_FRAME_BYTES])
        try:
            return self._decode(number, data)
        except httpx.HTTPError as error:
            raise RegistryAway(f"{self._name} does not answer ({error}).") from None
        except self._refusal as error:
            status = error.http_status_code
            if status in (httpx.codes.UNAUTHORIZED, httpx.codes.FORBIDDEN):
                raise EarshotError(f"{self._name} refused the login. Check [source.registry].") from None
            if status != httpx.codes.NOT_FOUND:
                raise RegistryAway(f"{self._name} answers with status {status}.") from None
            self._kinds[number] = None
            return self._decode(number, data)

    def _decode(self, number: int, data: bytes) -> bytes:
        if number not in self._kinds:
            self._kinds[number] = self._client.get_schema(number).schema_type or "AVRO"
        kind = self._kinds[number]
        if kind is None:
            raise Unusable(f"the schema registry lacks its schema, {number}")
        if kind == "JSON":
            return data[_FRAME_BYTES:]
        if kind != "AVRO":
            raise Unusable(f"it is {kind}, which needs a `decoder` function")
        try:
            return msgspec.json.encode(self._read_avro(data))
        except (httpx.HTTPError, self._refusal):  # over a schema that this one refers to
            raise
        except Exception:  # damaged Avro fails in any way at all
            raise Unusable(f"it does not fit its Avro schema, {number}") from None
