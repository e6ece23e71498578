"""Earshot's own JSON records, for connectors whose platform has no format that Earshot knows."""

from datetime import UTC, datetime, timedelta

import msgspec

from transforms.parse.identifiers import identifier
from transforms.parse.json_text import shallow
from transforms.parse.layout import CANONICAL
from transforms.parse.platforms.common import Id, Item
from transforms.parse.problems import Unusable
from transforms.parse.times import parse_time
from transforms.posts import Deletion, Loss, Post

NOTICES = frozenset(["deleted", "lost"])

_EPOCH = datetime.fromtimestamp(0, UTC)


class _Deleted(msgspec.Struct):
    id: Id = None
    account: Id = None


class _Lost(msgspec.Struct):
    cause: str
    time: Id = None


class _Notice(msgspec.Struct):
    deleted: _Deleted | None = None
    lost: _Lost | None = None


def read_post(raw: bytes) -> list[Item]:
    return [CANONICAL.post(shallow(raw))]


def read_notice(raw: bytes) -> list[Item]:
    notice = msgspec.json.decode(raw, type=_Notice)
    if lost := notice.lost:
        return [Loss(None if lost.time is None else parse_time(lost.time), lost.cause)]
    deleted = notice.deleted or _Deleted()
    deletion = Deletion(identifier(deleted.id), identifier(deleted.account))
    if not any(deletion):
        raise Unusable("the notice names neither a post nor an account")
    return [deletion]


def as_record(item: Post | Deletion | Loss) -> bytes:
    fields = item._asdict()
    if fields.get("time") is not None:
        fields["time"] = _EPOCH + timedelta(microseconds=fields["time"])
    if isinstance(item, Post):
        return msgspec.json.encode(fields)
    return msgspec.json.encode({"deleted" if isinstance(item, Deletion) else "lost": fields})
