"""Earshot's own JSON records, for connectors whose platform has no format that Earshot knows."""

from datetime import UTC, datetime, timedelta
from typing import Annotated

import msgspec

from transforms.parse.json_text import shallow
from transforms.parse.layout import CANONICAL
from transforms.parse.platforms.common import Id, Item, required_id
from transforms.parse.problems import Unusable
from transforms.parse.times import parse_time
from transforms.parse.values import identifier
from transforms.posts import Deletion, Loss, Post, Profile

_NOTICE_KEYS = {Deletion: "deleted", Loss: "lost", Profile: "profile"}
NOTICES = frozenset([*_NOTICE_KEYS.values(), "unusable"])

_LONGEST_REASON = 2000
_EPOCH = datetime.fromtimestamp(0, UTC)


class _Deleted(msgspec.Struct):
    id: Id = None
    account: Id = None


class _Lost(msgspec.Struct):
    cause: str
    time: Id = None


class _Profile(msgspec.Struct):
    account: Id
    handle: str | None = None
    name: str | None = None
    description: str | None = None
    followers: Annotated[int, msgspec.Meta(ge=0, le=2**62)] | None = None
    labels: list[str] | None = None
    fetched: Id = None


class _Unusable(msgspec.Struct):
    reason: str


class _Notice(msgspec.Struct):
    unusable: _Unusable | None = None  # a connector's word that it could not read a record
    profile: _Profile | None = None
    deleted: _Deleted | None = None
    lost: _Lost | None = None


def read_post(raw: bytes) -> list[Item]:
    return CANONICAL.items(shallow(raw))


def read_notice(raw: bytes) -> list[Item]:
    notice = msgspec.json.decode(raw, type=_Notice)
    if notice.unusable:
        return [Unusable(notice.unusable.reason[:_LONGEST_REASON])]
    if found := notice.profile:
        account, fetched = required_id(found.account, "account"), parse_time(found.fetched) if found.fetched else None
        return [Profile(account, found.handle, found.name, found.description, found.followers, found.labels, fetched)]
    if lost := notice.lost:
        return [Loss(None if lost.time is None else parse_time(lost.time), lost.cause)]
    deleted = notice.deleted or _Deleted()
    deletion = Deletion(identifier(deleted.id), identifier(deleted.account))
    if not any(deletion):
        raise Unusable("the notice names neither a post nor an account")
    return [deletion]


def as_record(item: Post | Deletion | Loss | Profile) -> bytes:
    """Write an item as the record that parses back to it."""
    fields = {name: value for name, value in item._asdict().items() if value is not None}
    for name in fields.keys() & {"time", "fetched"}:
        fields[name] = _EPOCH + timedelta(microseconds=fields[name])
    if isinstance(item, Post):
        return msgspec.json.encode(fields)
    return msgspec.json.encode({_NOTICE_KEYS[type(item)]: fields})
