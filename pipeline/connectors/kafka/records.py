"""Decode each record of someone else's topic, as JSON, by a schema registry or by a user's function.

Those that cannot be used are counted.
"""

import io
import json
import os
from collections.abc import Callable, Mapping
from contextlib import suppress
from http import HTTPStatus
from typing import Any, NamedTuple

import fastavro
import msgspec

from pipeline.config.toml import beside
from pipeline.connectors.kafka import KeyRole, RegistrySettings, TopicSettings
from pipeline.connectors.remote import span
from pipeline.connectors.source import Payload, accounts_of
from pipeline.inputs.roles import RecordReader
from policy_state.errors import EarshotError
from policy_state.listener import DAY
from transforms.classify.scorer import load_function
from transforms.parse.platforms.canonical import as_record
from transforms.parse.problems import Unusable, quoted
from transforms.parse.records import parse_record
from transforms.posts import Deletion, Loss, Post, Profile

Decode = Callable[[bytes], bytes]

_FRAME_BYTES = 5  # a zero, then the schema's id
_ANSWER_SECONDS = 5
_EXAMPLES_A_DAY = 5
_EXAMPLE_BYTES = 1000
_REMEMBERED_RECORDS = 100
_FEWEST_FAILURES = 5
_DECISIVE_STREAK = 20


class RegistryAway(EarshotError):
    """The schema registry does not answer, so records must wait. They are not unusable."""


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
        self._decoders: dict[int, Decode | str] = {}  # by schema id; a text says why its records cannot be used

    def __call__(self, data: bytes) -> bytes:
        if not is_framed(data):
            return data
        if (number := int.from_bytes(data[1:_FRAME_BYTES])) not in self._decoders:
            self._decoders[number] = self._decoder_for(number)
        if isinstance(decode := self._decoders[number], str):
            raise Unusable(decode)
        return decode(data[_FRAME_BYTES:])

    def _decoder_for(self, number: int) -> Decode | str:
        """All that needs the registry happens here, so that its failures are never taken for a record's."""
        try:
            schema = self._client.get_schema(number)
            kind = schema.schema_type or "AVRO"
            texts = self._with_references(schema) if kind == "AVRO" else []
        except self._refusal as error:
            if (status := error.http_status_code) in (HTTPStatus.UNAUTHORIZED, HTTPStatus.FORBIDDEN):
                raise EarshotError(f"{self._name} refused the login. Check [source.registry].") from None
            if status == HTTPStatus.NOT_FOUND:
                return f"the schema registry lacks its schema, {number}"
            raise RegistryAway(f"{self._name} answers with status {status}.") from None
        except Exception as error:  # the client passes on the errors of whichever HTTP library it found
            raise RegistryAway(f"{self._name} does not answer ({type(error).__name__}).") from None
        if kind == "AVRO":
            return _by_avro(texts, number)
        return bytes if kind == "JSON" else f"it is {kind}, which needs a `decoder` function"

    def _with_references(self, schema: Any) -> list[str]:
        """The text of a schema, after those of all that it refers to."""
        named = (self._client.get_version(each.subject, each.version, True) for each in schema.references or [])
        return [*(text for each in named for text in self._with_references(each.schema)), schema.schema_str]


def _by_avro(texts: list[str], number: int) -> Decode | str:
    named: dict[str, Any] = {}
    try:
        *_, schema = (fastavro.parse_schema(json.loads(text), named) for text in dict.fromkeys(texts))
    except Exception:
        return f"its Avro schema, {number}, cannot be read"

    def decode(data: bytes) -> bytes:
        try:
            return msgspec.json.encode(fastavro.schemaless_reader(io.BytesIO(data), schema, None))
        except Exception:  # damaged Avro fails in any way at all
            raise Unusable(f"it does not fit its Avro schema, {number}") from None

    return decode


class Failure(NamedTuple):
    """A record that cannot be used: why, and how it begins."""

    reason: str
    start: bytes


Content = list[Payload] | Failure


class TopicReader:
    """Reads a record as payloads that the pipeline can parse without knowing this source's settings."""

    def __init__(self, decode: Decode, decode_key: Decode, columns: Mapping[str, str], key: KeyRole) -> None:
        self._decode, self._decode_key, self._columns, self._key = decode, decode_key, columns, key
        self._read_row = RecordReader(columns)

    def read(self, moment: int, key: bytes | None, value: bytes | None) -> Content:
        text = value
        try:
            if value is None:
                return self._tombstone(moment, key)
            text = self._decode(value)
            return self._payloads(moment, text)
        except Unusable as problem:
            return Failure(str(problem), (text or b"")[:_EXAMPLE_BYTES])

    def _payloads(self, moment: int, text: bytes) -> list[Payload]:
        if not self._columns:
            with suppress(Unusable):
                items = parse_record(text)
                # Kept whole, a page of posts would bring in accounts that are not followed.
                return [_payload(moment, item, text if len(items) == 1 else None) for item in items]
        return [_payload(moment, item) for item in self._read_row(text, time=moment)]

    def _tombstone(self, moment: int, key: bytes | None) -> list[Payload]:
        if self._key == "none":
            return []
        name = self._named_by(key or b"")
        return [_payload(moment, Deletion(name, None) if self._key == "id" else Deletion(None, name))]

    def _named_by(self, key: bytes) -> str:
        """The id in a key: text, a 64-bit number, or JSON or Avro that holds one value."""
        # A small number begins with a zero as a frame does, but a frame of 8 bytes has no room for a real id.
        if len(key) == 8 and not _is_text(key):
            return str(int.from_bytes(key))
        if is_framed(key) or key.startswith((b"{", b'"')):
            return _only_value(self._decode_key(key))
        if not _is_text(key):
            raise Unusable("it is a tombstone whose key is no id")
        return key.decode()


def reader_for(settings: TopicSettings, folder: str) -> TopicReader:
    """The reader that a [source] table describes. Its paths start from `folder`."""
    decode: Decode = plain
    if registry := settings.registry:
        authority = registry.tls_ca_file and beside(folder, registry.tls_ca_file)
        decode = Registry(msgspec.structs.replace(registry, tls_ca_file=authority))
    decode_value = decode
    if reference := settings.decoder:
        is_file = reference.rpartition(":")[0].endswith(".py")
        decode_value = by_function(load_function(beside(folder, reference) if is_file else reference, "decoder"))
    return TopicReader(decode_value, decode, settings.columns, settings.key)


def _is_text(data: bytes) -> bool:
    text = data.decode(errors="replace")
    return bool(text) and text.isprintable() and "\ufffd" not in text


def _only_value(text: bytes) -> str:
    try:
        value = msgspec.json.decode(text, type=str | int | dict[str, str | int])
    except (msgspec.DecodeError, UnicodeError):
        value = {}
    values = list(value.values()) if isinstance(value, dict) else [value]
    if len(values) != 1:
        raise Unusable("it is a tombstone whose key does not hold just one id")
    return str(values[0])


def _payload(moment: int, item: Post | Deletion | Loss | Profile, raw: bytes | None = None) -> Payload:
    raw = raw or as_record(item)
    if isinstance(item, Post):
        return Payload(moment, raw, accounts_of(item), post=item)
    return Payload(moment, raw, subject=None if isinstance(item, Loss) else item.account)


class Failures:
    """Counts unusable records instead of keeping them: nobody can tell whose they are, so most are strangers'."""

    def __init__(self, topic: str) -> None:
        self._topic = topic
        self._share = 0.0  # of failures among the latest records, with older ones fading
        self._records = self._streak = 0
        self._last_failed = False
        self._examples, self._day = 0, 0
        self.uncounted = 0  # failures that are in no notice yet
        self._reason = ""

    @property
    def are_most(self) -> bool:
        return self._share > 0.5 and self._records >= _FEWEST_FAILURES

    def note(self, moment: int, content: Content) -> list[Payload]:
        """Take note of a record, and return what to pass on for it."""
        self._weigh(isinstance(content, Failure))
        if not isinstance(content, Failure):
            return content
        if (day := moment // span(DAY)) > self._day:
            self._examples, self._day = 0, day
        if self._examples < _EXAMPLES_A_DAY:
            self._examples += 1
            return [_notice(moment, reason=content.reason, record=content.start.decode(errors="replace"))]
        self.uncounted, self._reason = self.uncounted + 1, content.reason
        return []

    def count(self, moment: int) -> list[Payload]:
        """One notice for all the failures since the last call that were not kept as examples."""
        count, self.uncounted = self.uncounted, 0
        reason = f"{count} more records of {self._topic} were unusable and not kept; the last because {self._reason}"
        return [_notice(moment, reason=reason)] if count else []

    def _weigh(self, failed: bool) -> None:
        self._records += 1
        self._streak = self._streak + 1 if failed == self._last_failed else 1
        self._last_failed = failed
        memory = 1 if self._streak >= _DECISIVE_STREAK else min(self._records, _REMEMBERED_RECORDS)
        self._share += (failed - self._share) / memory


def _notice(moment: int, **fields: str) -> Payload:
    return Payload(moment, msgspec.json.encode({"unusable": fields}))
