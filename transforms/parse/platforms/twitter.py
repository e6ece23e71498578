"""Twitter API v1.1: tweets, and the notices that its streams carried among them."""

from functools import lru_cache
from typing import Any

import msgspec

from transforms.parse.identifiers import identifier
from transforms.parse.platforms.common import Id, Item, required_id
from transforms.parse.problems import Unusable, quoted
from transforms.parse.times import parse_time
from transforms.posts import Deletion, Loss, Post

NOTICES = frozenset(
    ["delete", "limit", "disconnect", "warning", "scrub_geo", "status_withheld", "user_withheld", "friends"]
)


class _User(msgspec.Struct, gc=False):
    id_str: str | None = None
    id: Any = None  # a number, or whatever a database export made of one


class _Extended(msgspec.Struct, gc=False):
    full_text: str | None = None


class _Status(msgspec.Struct, gc=False):
    id_str: Id = None
    id: Any = None
    user: _User | None = None
    text: str | None = None
    full_text: str | None = None
    extended_tweet: _Extended | None = None

    def fullest_text(self) -> str:
        return (self.extended_tweet and self.extended_tweet.full_text) or self.full_text or self.text or ""

    def author(self) -> str | None:
        return _id(self.user.id_str or self.user.id) if self.user else None


class _Tweet(_Status, gc=False):
    created_at: Id = None
    timestamp_ms: Id = None
    retweeted_status: _Status | None = None
    in_reply_to_user_id_str: Id = None
    in_reply_to_user_id: Any = None


class _Deleted(msgspec.Struct):
    id_str: Id = None
    id: Id = None
    user_id_str: Id = None
    user_id: Id = None


class _Details(msgspec.Struct):
    status: _Deleted | None = None
    track: int | None = None
    timestamp_ms: Id = None
    reason: str = ""


class _Notice(msgspec.Struct):
    delete: _Details | None = None
    limit: _Details | None = None
    disconnect: _Details | None = None


_decode_tweet = msgspec.json.Decoder(_Tweet).decode
_time = lru_cache(maxsize=4096)(parse_time)  # a stream has many tweets in each second


def _id(value: object) -> str | None:
    """Nearly every id is plain digits, which need none of `identifier`'s care."""
    return value if type(value) is str and value.isdecimal() else identifier(value)


def read_tweet(raw: bytes) -> list[Item]:
    tweet = _decode_tweet(raw)
    post_id, author = _id(tweet.id_str or tweet.id), tweet.author()
    if post_id is None or author is None:
        raise Unusable(f"it has no {'id' if post_id is None else 'author'}")
    # Only streams give timestamp_ms; created_at makes a tweet the same wherever it came from.
    time = _time(tweet.created_at or tweet.timestamp_ms)
    if original := tweet.retweeted_status:
        text = original.fullest_text() or tweet.fullest_text()
        original_id = _id(original.id_str or original.id)
        return [Post(post_id, author, text, time, "repost", original.author(), original_id)]
    answered = tweet.in_reply_to_user_id_str or tweet.in_reply_to_user_id
    target = None if answered is None else _id(answered)
    return [Post(post_id, author, tweet.fullest_text(), time, "reply" if target else "post", target)]


def read_notice(raw: bytes) -> list[Item]:
    notice = msgspec.json.decode(raw, type=_Notice)
    if notice.delete and (status := notice.delete.status):
        return [
            Deletion(required_id(status.id_str or status.id, "id"), identifier(status.user_id_str or status.user_id))
        ]
    if limit := notice.limit:
        time = parse_time(limit.timestamp_ms) if limit.timestamp_ms else None
        return [Loss(time, f"Twitter's rate limit: {limit.track} posts withheld since the connection opened")]
    if notice.disconnect:
        return [Loss(None, f"Twitter closed the stream: {quoted(notice.disconnect.reason)}")]
    return []
