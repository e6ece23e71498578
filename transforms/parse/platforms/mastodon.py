"""Mastodon statuses and streaming frames. Ids are those of the server that was read, as its deletions are."""

import html
import re

import msgspec

from transforms.parse.identifiers import identifier
from transforms.parse.platforms.common import Id, Item, required_id
from transforms.parse.times import parse_time
from transforms.posts import Deletion, Post

# Servers sanitise a status down to a few plain tags, so patterns are enough.
_BREAK = re.compile(r"<br\s*/?>|</(?:p|li|blockquote|pre|h\d)>", re.IGNORECASE)
_TAG = re.compile(r"<[^<>]*>")


class _Account(msgspec.Struct, gc=False):
    id: Id = None


class _Status(msgspec.Struct, gc=False):
    id: Id
    account: _Account
    created_at: Id = None
    content: str | None = None
    spoiler_text: str | None = None
    in_reply_to_id: Id = None
    in_reply_to_account_id: Id = None
    reblog: "_Status | None" = None

    def plain_text(self) -> str:
        body = html.unescape(_TAG.sub("", _BREAK.sub("\n", self.content or "")))
        return f"{self.spoiler_text or ''}\n{body}".strip()


class _Frame(msgspec.Struct):
    event: str
    payload: str | int | _Status | None = None


_decode_status = msgspec.json.Decoder(_Status).decode


def read_status(raw: bytes) -> list[Item]:
    return [_post(_decode_status(raw))]


def read_frame(raw: bytes) -> list[Item]:
    frame = msgspec.json.decode(raw, type=_Frame)
    if frame.event == "delete":
        return [Deletion(required_id(frame.payload, "id"), None)]
    if frame.event != "update":
        return []
    return [_post(frame.payload if isinstance(frame.payload, _Status) else _decode_status(str(frame.payload)))]


def _post(status: _Status) -> Post:
    post_id, author = required_id(status.id, "id"), required_id(status.account.id, "author")
    time = parse_time(status.created_at)
    if boosted := status.reblog:
        target, original = identifier(boosted.account.id), identifier(boosted.id)
        return Post(post_id, author, boosted.plain_text(), time, "repost", target, original)
    target = identifier(status.in_reply_to_account_id)
    return Post(
        post_id, author, status.plain_text(), time, "reply" if target or status.in_reply_to_id else "post", target
    )
