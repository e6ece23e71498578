"""What each record of someone else's topic holds, and the tally of those that cannot be used."""

from collections.abc import Mapping
from contextlib import suppress
from typing import Literal, NamedTuple

import msgspec

from pipeline.connectors.kafka.decoding import Decode, is_framed
from pipeline.connectors.source import Payload, accounts_of
from pipeline.inputs.roles import RecordReader
from transforms.parse.platforms.canonical import as_record
from transforms.parse.problems import Unusable
from transforms.parse.records import parse_record
from transforms.posts import MICROSECONDS, Deletion, Loss, Post, Profile

KeyRole = Literal["id", "author", "none"]

_DAY = 86_400 * MICROSECONDS
_EXAMPLES_A_DAY = 5
_EXAMPLE_BYTES = 1000
_REMEMBERED_RECORDS = 100
_FEWEST_FAILURES = 5
_DECISIVE_STREAK = 20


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
        return Payload(moment, raw, accounts_of(item))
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
        if moment // _DAY > self._day:
            self._examples, self._day = 0, moment // _DAY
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
