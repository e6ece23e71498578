"""Jetstream's two protocols: how to ask for events, and what is on their envelopes."""

import re
from collections.abc import Hashable
from typing import NamedTuple
from urllib.parse import urlencode

import msgspec

from pipeline.connectors.bluesky.settings import BlueskySettings
from transforms.parse.json_text import decoded
from transforms.parse.times import parse_time

COLLECTIONS = ("app.bsky.feed.post", "app.bsky.feed.repost")
# Reply settings hold no text. With the account events that always come too, they make a thin but steady stream.
PULSE_COLLECTIONS = ("app.bsky.feed.threadgate",)

_MOST_ACCOUNTS = 10_000
_DID = re.compile(r"did:[a-z]+:[\w.:%-]{0,255}[\w.-]", re.ASCII)


def is_did(name: str) -> bool:
    """One malformed id would end the connection of all the others."""
    return bool(_DID.fullmatch(name))


class Request(NamedTuple):
    url: str
    hello: str | None  # to send first
    accounts: frozenset[str]  # none means the whole network


def unfiltered(settings: BlueskySettings, host: str, cursor: int, collections: tuple[str, ...]) -> Request:
    if settings.protocol == "v1":
        query = urlencode({"cursor": cursor, "wantedCollections": collections}, doseq=True)
        return Request(f"{host}/subscribe?{query}", None, frozenset())
    query = urlencode({"cursor": cursor, "collections": collections}, doseq=True)
    return Request(f"{host}/xrpc/network.bsky.jetstream.subscribeEvents?{query}", None, frozenset())


def filtered(settings: BlueskySettings, host: str, cursor: int, accounts: frozenset[str]) -> list[Request]:
    """As few connections as will hold the accounts. None has an empty list, which would switch the filter off."""
    base = unfiltered(settings, host, cursor, COLLECTIONS).url
    groups: list[list[str]] = []
    room = 0
    for account in sorted(accounts):
        size = len(_parameters([account])) if settings.protocol == "v2" else 0
        if not groups or size > room or len(groups[-1]) == _MOST_ACCOUNTS:
            groups.append([])
            room = settings.max_url_bytes - len(base)
        groups[-1].append(account)
        room -= size
    if settings.protocol == "v2":
        return [Request(base + _parameters(group), None, frozenset(group)) for group in groups]
    return [Request(f"{base}&requireHello=true", _hello(group), frozenset(group)) for group in groups]


def _parameters(accounts: list[str]) -> str:
    return "&" + urlencode({"dids": accounts}, doseq=True)


def _hello(accounts: list[str]) -> str:
    options = {"wantedCollections": COLLECTIONS, "wantedDids": accounts, "maxMessageSizeBytes": 0}
    return msgspec.json.encode({"type": "options_update", "payload": options}).decode()


class Frame(NamedTuple):
    time: int
    raw: bytes
    account: str = ""  # empty if it could not be read
    kind: str = ""  # create, update, delete, account, identity or sync; other for another collection
    key: Hashable = None  # the same on every host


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
    """Raises `Unusable`."""
    outer = decoded(_decode, raw)
    event = outer.payload or outer
    if not event.did and (event.error or event.name):
        return Signal(event.error or event.name, bool(event.error))
    time, commit = parse_time(event.time_us or event.time), event.commit or event
    if commit.collection:
        kind = commit.operation if commit.collection in COLLECTIONS else "other"
        return Frame(time, raw, event.did, kind, (event.did, kind, commit.collection, commit.rkey, commit.rev))
    for kind, change in (("account", event.account), ("identity", event.identity)):
        if change:
            return Frame(time, raw, event.did, kind, (event.did, kind, change.seq, change.time))
    return Frame(time, raw, event.did, "sync" if event.type.endswith("#sync") else "other")
