"""Bluesky's Jetstream, protocols v1 and v2.

A post's time is when Jetstream saw it: `createdAt` is whatever the poster's client wrote.
"""

import msgspec

from transforms.parse.platforms.common import Id, Item
from transforms.parse.problems import Unusable, quoted
from transforms.parse.times import parse_time
from transforms.posts import Deletion, Loss, Post

_POST = "app.bsky.feed.post"
_REPOST = "app.bsky.feed.repost"


class _Reference(msgspec.Struct, gc=False):
    uri: str


class _Reply(msgspec.Struct, gc=False):
    parent: _Reference


class _Record(msgspec.Struct, gc=False):
    text: str = ""
    reply: _Reply | None = None
    subject: _Reference | None = None


class _Commit(msgspec.Struct, gc=False):
    operation: str = ""
    collection: str = ""
    rkey: str = ""
    record: msgspec.Raw = msgspec.Raw(b"null")  # its shape depends on the collection


class _Account(msgspec.Struct, gc=False):
    active: bool = True
    status: str | None = None


class _Event(_Commit, gc=False):
    """v1 holds the commit in a field; v2 spreads it over the event."""

    did: str = ""
    time_us: Id = None
    time: str | None = None
    commit: _Commit | None = None
    account: _Account | None = None
    name: str | None = None


class _Frame(msgspec.Struct, gc=False):
    payload: _Event | None = None


_decode_event = msgspec.json.Decoder(_Event).decode
_decode_frame = msgspec.json.Decoder(_Frame).decode
_decode_record = msgspec.json.Decoder(_Record).decode


def read_event(raw: bytes) -> list[Item]:
    return _items(_decode_event(raw))


def read_frame(raw: bytes) -> list[Item]:
    event = _decode_frame(raw).payload
    return _items(event) if event else []


def _items(event: _Event) -> list[Item]:
    if event.name == "OutdatedCursor":
        return [Loss(None, "Jetstream no longer held the events since the cursor")]
    # The other statuses are often reversed, and a deletion cannot be.
    if event.account and not event.account.active and event.account.status == "deleted" and event.did:
        return [Deletion(None, event.did)]
    commit = event.commit or event
    if commit.collection not in (_POST, _REPOST) or commit.operation not in ("create", "delete"):
        return []
    if not (event.did and commit.rkey):
        raise Unusable("it has no account or no record key")
    uri = f"at://{event.did}/{commit.collection}/{commit.rkey}"
    if commit.operation == "delete":
        return [Deletion(uri, event.did)]
    time = parse_time(event.time_us or event.time)
    record = _decode_record(commit.record)
    if commit.collection == _REPOST:
        if record.subject is None:
            raise Unusable("the repost does not say what was reposted")
        return [Post(uri, event.did, "", time, "repost", _owner(record.subject), record.subject.uri)]
    if record.reply:
        return [Post(uri, event.did, record.text, time, "reply", _owner(record.reply.parent))]
    return [Post(uri, event.did, record.text, time)]


def _owner(reference: _Reference) -> str | None:
    if not reference.uri.startswith("at://"):
        raise Unusable(f"{quoted(reference.uri)} is not the address of a post")
    owner = reference.uri.split("/", 3)[2]
    return owner if owner.startswith("did:") else None
