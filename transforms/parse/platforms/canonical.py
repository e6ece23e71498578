"""Earshot's own JSON records, for connectors whose platform has no format that Earshot knows."""

import re
from datetime import UTC, datetime, timedelta
from functools import lru_cache
from typing import Annotated, Literal

import msgspec

from transforms.parse.json_text import shallow
from transforms.parse.layout import CANONICAL
from transforms.parse.platforms import Id, Item, required_id
from transforms.parse.problems import Unusable
from transforms.parse.times import parse_time
from transforms.parse.values import MISSING, filled, identifier, links_in, words_in
from transforms.posts import Deletion, Loss, Post, Profile

_NOTICE_KEYS = {Deletion: "deleted", Loss: "lost", Profile: "profile"}
NOTICES = frozenset([*_NOTICE_KEYS.values(), "unusable"])

# Spellings that no reader mends, for Python's `re` and for Arrow's.
PLAIN_ID = r"\w+|[A-Za-z@][!-~]*|\d+[-_:/][!-~]*"
PLAIN_ACCOUNT = r"\w+|did:[!-~]+|[A-Za-z@][!-.0-~]*|\d+[-_:/][!-~]*"
PLAIN_REFERENCE = rf"{PLAIN_ACCOUNT}|at://did:[!-~]+"
PLAIN_LANGUAGE = r"[\w-]+"

_LONGEST_REASON = 2000
_EPOCH, _MICROSECOND = datetime.fromtimestamp(0, UTC), timedelta(microseconds=1)
_Written = msgspec.defstruct("_Written", [(name, object, None) for name in Post._fields], omit_defaults=True, gc=False)


def _plain(pattern: str) -> msgspec.Meta:
    """A text that the table reader would leave as it is."""
    return msgspec.Meta(pattern=rf"(?a)\A(?!(?:{'|'.join(map(re.escape, sorted(MISSING)))})\Z)(?:{pattern})\Z")


_Id = Annotated[str, _plain(PLAIN_ID)]
_Reference = Annotated[str, _plain(PLAIN_REFERENCE)]


class _Plain(msgspec.Struct, forbid_unknown_fields=True, gc=False):
    """A post as a program writes one. Its fields are those of `Post`, in their order."""

    id: _Id
    author: _Id
    text: str
    time: str
    kind: Literal["post", "repost", "reply"] = "post"
    target: Annotated[str, _plain(PLAIN_ACCOUNT)] | None = None
    original: _Reference | None = None
    language: Annotated[str, _plain(PLAIN_LANGUAGE)] | None = None
    links: list[str] | None = None
    hashtags: list[str] | None = None
    parent: _Reference | None = None
    root: _Reference | None = None
    quoted: _Reference | None = None
    attached: str | None = None
    attached_from: list[str] | None = None


_decode_plain = msgspec.json.Decoder(_Plain).decode
_time = lru_cache(maxsize=1024)(parse_time)


class _Deleted(msgspec.Struct):
    id: Id = None
    account: Id = None
    edited: bool | None = None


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


def read_plain(raw: bytes) -> Post | None:
    """What `read_post` would give, several times as fast; None for any record that needs its care, or is no post."""
    try:
        post = _decode_plain(raw)
        time = _time(post.time)
    except (msgspec.DecodeError, UnicodeError, Unusable):
        return None
    kind = post.kind
    return Post(
        post.id,
        post.author,
        post.text,
        time,
        kind,
        None if kind == "post" else post.target,
        post.original if kind == "repost" else None,
        post.language,
        links_in(post.links) if post.links else None,
        words_in(post.hashtags) if post.hashtags else None,
        post.parent if kind == "reply" else None,
        post.root if kind == "reply" else None,
        post.quoted,
        (post.attached and filled(post.attached)) or None,
        words_in(post.attached_from) if post.attached_from else None,
    )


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
    deletion = Deletion(identifier(deleted.id), identifier(deleted.account), deleted.edited)
    if not (deletion.id or deletion.account):
        raise Unusable("the notice names neither a post nor an account")
    return [deletion]


def as_record(item: Post | Deletion | Loss | Profile) -> bytes:
    """Write an item as the record that parses back to it."""
    if isinstance(item, Post):
        return msgspec.json.encode(_Written(*item[:3], _EPOCH + _MICROSECOND * item.time, *item[4:]))
    fields = {name: value for name, value in item._asdict().items() if value is not None}
    for name in fields.keys() & {"time", "fetched"}:
        fields[name] = _EPOCH + _MICROSECOND * fields[name]
    return msgspec.json.encode({_NOTICE_KEYS[type(item)]: fields})
