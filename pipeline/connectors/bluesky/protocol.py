"""Jetstream's two protocols: how to ask for events, and what is on their envelopes."""

import re
from collections.abc import Hashable, Iterable
from typing import NamedTuple
from urllib.parse import urlencode

import msgspec

from pipeline.connectors.bluesky import BlueskySettings
from transforms.parse.json_text import decoded
from transforms.parse.times import parse_time

POST, REPOST = COLLECTIONS = ("app.bsky.feed.post", "app.bsky.feed.repost")
# Reply settings hold no text. With the account events that always come too, they make a thin but steady stream.
PULSE_COLLECTIONS = ("app.bsky.feed.threadgate",)

_MOST_ACCOUNTS = 10_000
_LONGEST_CURSOR = 10**16 - 1
_DID = re.compile(r"did:[a-z]+:[\w.:%-]{0,255}[\w.-]", re.ASCII)


def is_did(name: str) -> bool:
    """Whether a name is a well-formed account id. A malformed one would end the connection of all the others."""
    return bool(_DID.fullmatch(name))


class Subscription(NamedTuple):
    """How to open one connection."""

    url: str
    hello: str | None = None  # to send first


def unfiltered(settings: BlueskySettings, host: str, cursor: int | None, collections: tuple[str, ...]) -> Subscription:
    """Ask for everyone's records. The cursor is a sequence number or a time; with none, the stream starts now."""
    start = {} if cursor is None else {"cursor": cursor}
    if settings.protocol == "v1":
        query = urlencode({**start, "wantedCollections": collections}, doseq=True)
        return Subscription(f"{host}/subscribe?{query}")
    query = urlencode({**start, "collections": collections}, doseq=True)
    return Subscription(f"{host}/xrpc/network.bsky.jetstream.subscribeEvents?{query}")


def filtered(settings: BlueskySettings, host: str, cursor: int, accounts: frozenset[str]) -> Subscription:
    """Ask for the records of one of `groups`."""
    assert accounts, "an empty list would switch the filter off"
    base = unfiltered(settings, host, cursor, COLLECTIONS).url
    if settings.protocol == "v2":
        return Subscription(base + _parameters(sorted(accounts)))
    return Subscription(f"{base}&requireHello=true", _hello(sorted(accounts)))


def groups(settings: BlueskySettings, host: str, accounts: Iterable[str]) -> list[frozenset[str]]:
    """Spread accounts over as few connections as will hold them."""
    found: list[list[str]] = []
    room = 0
    for account in sorted(accounts):
        size = len(_parameters([account])) if settings.protocol == "v2" else 0
        if not found or size > room or len(found[-1]) == _MOST_ACCOUNTS:
            found.append([])
            room = settings.max_url_bytes - len(unfiltered(settings, host, _LONGEST_CURSOR, COLLECTIONS).url)
        found[-1].append(account)
        room -= size
    return [frozenset(group) for group in found]


def _parameters(accounts: list[str]) -> str:
    return "&" + urlencode({"dids": accounts}, doseq=True)


def _hello(accounts: list[str]) -> str:
    options = {"wantedCollections": COLLECTIONS, "wantedDids": accounts, "maxMessageSizeBytes": 0}
    return msgspec.json.encode({"type": "options_update", "payload": options}).decode()


class Frame(NamedTuple):
    """One event, with what its envelope says."""

    time: int
    raw: bytes
    account: str = ""  # empty if it could not be read
    kind: str = ""  # create, update, delete, account, identity or sync; other for another collection
    key: Hashable = None  # the same on every host
    seq: int | None = None  # its number on this host; the old server has none


class Signal(NamedTuple):
    """The server's word about the connection."""

    name: str
    is_error: bool


class _Commit(msgspec.Struct, gc=False):
    operation: str = ""
    collection: str = ""
    rkey: str = ""
    rev: str = ""


class _Change(msgspec.Struct, gc=False):
    seq: int = 0  # the relay's
    time: str = ""


class _Envelope(_Commit, gc=False):
    payload: "_Envelope | None" = None
    did: str = ""
    seq: int | None = None  # v2
    cursor: int | None = None  # the same number in v1
    time_us: int | None = None
    time: str | None = None
    commit: _Commit | None = None
    account: _Change | None = None
    identity: _Change | None = None
    type: str = msgspec.field(default="", name="$type")
    name: str = ""
    error: str = ""


_decode = msgspec.json.Decoder(_Envelope).decode


def read_frame(raw: bytes) -> Frame | Signal:
    """Read the envelope of a message in either protocol. Raises `Unusable`."""
    outer = decoded(_decode, raw)
    event = outer.payload or outer
    if not event.did and (event.error or event.name):
        return Signal(event.error or event.name, bool(event.error))
    time, commit = parse_time(event.time_us or event.time), event.commit or event
    seq = event.seq or event.cursor
    if commit.collection:
        kind = commit.operation if commit.collection in COLLECTIONS else "other"
        return Frame(time, raw, event.did, kind, (event.did, kind, commit.collection, commit.rkey, commit.rev), seq)
    for kind, change in (("account", event.account), ("identity", event.identity)):
        if change:
            return Frame(time, raw, event.did, kind, (event.did, kind, change.seq, change.time), seq)
    return Frame(time, raw, event.did, "sync" if event.type.endswith("#sync") else "other", None, seq)
