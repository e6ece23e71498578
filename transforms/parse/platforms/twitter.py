"""Twitter API v1.1: tweets, the notices that its streams carried among them, and the web site's records around them."""

from collections.abc import Iterable
from contextlib import suppress
from functools import lru_cache
from typing import Any

import msgspec

from transforms.parse.json_text import shallow
from transforms.parse.platforms import Id, Item, attachment, decoder, distinct, head_count, required_id
from transforms.parse.problems import Unusable, quoted
from transforms.parse.times import parse_time
from transforms.parse.values import identifier, post_reference
from transforms.posts import Deletion, Loss, Post, Profile, credit

Row = tuple[Any, ...]  # the fields of a `Post` or of a `Profile`

NOTICES = frozenset(
    ["delete", "limit", "disconnect", "warning", "scrub_geo", "status_withheld", "user_withheld", "friends"]
)


class User(msgspec.Struct, gc=False):
    id_str: str | None = None
    id: Any = None  # a number, or whatever a database export made of one
    screen_name: str | None = None
    name: str | None = None
    description: str | None = None
    followers_count: Any = None


class Card(msgspec.Struct, gc=False):
    url: str | None = None
    title: str | None = None
    description: str | None = None


class Entity(msgspec.Struct, gc=False):
    """A hashtag, a link or an image."""

    text: str | None = None
    expanded_url: str | None = None
    unwound: Card | None = None
    ext_alt_text: str | None = None


class Entities(msgspec.Struct, gc=False):
    hashtags: list[Entity] | None = None
    urls: list[Entity] | None = None
    media: list[Entity] | None = None


class Tweet(msgspec.Struct, gc=False):
    id_str: Id = None
    id: Any = None
    created_at: Id = None
    timestamp_ms: Id = None
    user: User | None = None
    text: str | None = None
    full_text: str | None = None
    lang: str | None = None
    entities: Entities | None = None
    extended_entities: Entities | None = None
    extended_tweet: "Tweet | None" = None  # has only the whole text and its entities
    retweeted_status: "Tweet | None" = None
    quoted_status: "Tweet | None" = None
    quoted_status_id_str: Any = None
    in_reply_to_user_id_str: Id = None
    in_reply_to_user_id: Any = None
    in_reply_to_status_id_str: Any = None
    in_reply_to_status_id: Any = None
    conversation_id_str: Any = None  # only X's web site gives it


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


_decode_tweet = decoder(Tweet, "entities extended_entities quoted_status lang screen_name name description")
_decode_usual_tweet = msgspec.json.Decoder(Tweet).decode
_time = lru_cache(maxsize=4096)(parse_time)  # a stream has many tweets in each second
_NO_TWEET = Tweet()
_NO_ENTITIES = Entities()
_NO_CARD = Card()


def read_tweet(raw: bytes) -> list[Item]:
    """A tweet's post, then the profiles of its author and of the account that it retweets."""
    profiles: list[Row] = []
    return [Post(*_row(_decode_tweet(raw), profiles)), *map(Profile._make, profiles)]


def read_tweets(lines: Iterable[bytes], profiles: list[Row]) -> list[Row]:
    """Read many lines as plain rows of `POSTS`, which is quicker than making items of them.

    It stops at the first unusual line, which it has then taken from `lines` but not read.
    """
    posts: list[Row] = []
    with suppress(Unusable, ValueError, msgspec.DecodeError, RecursionError):
        for tweet in map(_decode_usual_tweet, lines):
            posts.append(_row(tweet, profiles))
    return posts


def _row(tweet: Tweet, profiles: list[Row]) -> Row:
    """A tweet's row. The accounts that it describes are added to `profiles`."""
    # This runs for each of millions of tweets, so it calls nothing that a plain tweet does not need.
    user, original = tweet.user, tweet.retweeted_status
    post_id, author = tweet.id_str or tweet.id, (user.id_str or user.id) if user else None
    if not (type(post_id) is type(author) is str and post_id.isdecimal() and author.isdecimal()):
        post_id, author = required_id(post_id, "id"), required_id(author, "author")
    # Only streams give timestamp_ms; created_at makes a tweet the same wherever it came from.
    time = _time(tweet.created_at or tweet.timestamp_ms)
    if original and not original.user and original == _NO_TWEET:  # R writes {} for null
        original = None
    kind, shown = "post", original or tweet
    target = original_id = parent = root = links = hashtags = quoted_id = attached = credits = None
    if original:
        kind, original_id = "repost", _id(original.id_str or original.id)
        target = _id(original.user.id_str or original.user.id) if original.user else None
    elif (answered := tweet.in_reply_to_user_id_str or tweet.in_reply_to_user_id) and (target := _id(answered)):
        kind, root = "reply", post_reference(tweet.conversation_id_str)
        parent = post_reference(tweet.in_reply_to_status_id_str or tweet.in_reply_to_status_id)
    text, language = shown.full_text or shown.text, shown.lang or tweet.lang
    if shown.extended_tweet or not text:
        text = _text(shown) or _text(tweet)
    if shown.entities or shown.extended_entities or shown.extended_tweet:
        links, hashtags, attached = _entities(shown)
    if (quote := shown.quoted_status) or shown.quoted_status_id_str:
        quoted_id = post_reference(shown.quoted_status_id_str or (quote and (quote.id_str or quote.id)))
        if quote:
            attached = attachment([attached, _text(quote), _entities(quote)[2]])
            credits = credit(quoted_id, post_reference(quote.user and (quote.user.id_str or quote.user.id)))
    if user and user.screen_name:
        profiles.append(_profile(author, user, time))
    if original and target and (user := original.user) and user.screen_name:
        profiles.append(_profile(target, user, time))
    return post_id, author, text, time, kind, target, original_id, language, links, hashtags, parent, root, quoted_id, attached, credits  # fmt: skip # noqa: E501


def _profile(account: str, user: User, time: int) -> Row:
    return account, user.screen_name, user.name, user.description, head_count(user.followers_count), None, time


def _id(value: object) -> str | None:
    """Read an id. Nearly all are plain digits, which need none of `identifier`'s care."""
    return value if type(value) is str and value.isdecimal() else identifier(value)


def _text(tweet: Tweet) -> str:
    return (tweet.extended_tweet and tweet.extended_tweet.full_text) or tweet.full_text or tweet.text or ""


def _entities(tweet: Tweet) -> tuple[list[str] | None, list[str] | None, str | None]:
    """A tweet's links, its hashtags, and the text of its cards and images."""
    whole = tweet.extended_tweet or tweet
    entities = whole.entities or _NO_ENTITIES
    media = (whole.extended_entities or tweet.extended_entities or entities).media or []
    if not (entities.urls or entities.hashtags or media):
        return None, None, None
    cards = [(link.unwound or _NO_CARD, link.expanded_url) for link in entities.urls or []]
    texts = [text for card, _ in cards for text in (card.title, card.description)]
    return (
        distinct([card.url or address for card, address in cards]),
        distinct([tag.text for tag in entities.hashtags or []]),
        attachment(texts + [image.ext_alt_text for image in media]),
    )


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


def read_web_record(raw: bytes) -> list[Item]:
    """Read a record that X's web site loads, as Zeeschuimer and 4CAT save them."""
    if (tweet := _from_web(shallow(raw))) is None:
        raise Unusable("X's record holds no post: it was withheld, deleted or is an advertisement")
    return read_tweet(msgspec.json.encode(tweet))


def _from_web(record: dict[str, Any]) -> dict[str, Any] | None:
    """The v1.1 tweet that is under `legacy`, with the author, long text and card that lie beside it put back."""
    if not (tweet := _at(record, "legacy")):
        # Zeeschuimer's envelope, or X's around a tweet whose replies are limited.
        return _from_web(inner) if (inner := _at(record, "data") or _at(record, "tweet")) else None
    account = _at(record, "core.user_results.result")
    user = _at(account, "legacy") or _at(record, "user")  # the second until 2023
    user |= {key: name for key, name in _at(account, "core").items() if name}  # the names moved here in 2025
    user["id_str"] = tweet.get("user_id_str") or account.get("rest_id") or user.get("id_str")
    tweet |= {"id_str": record.get("rest_id") or tweet.get("id_str"), "user": user}
    if isinstance(tweet.get("retweeted_status_result"), dict):
        withheld = {"text": tweet.get("full_text")}
        tweet["retweeted_status"] = _from_web(_at(tweet, "retweeted_status_result.result")) or withheld
    if quote := _from_web(_at(record, "quoted_status_result.result")):
        tweet["quoted_status"] = quote
    note = _at(record, "note_tweet.note_tweet_results.result")
    tweet["full_text"] = note.get("text") or tweet.get("full_text")
    tweet["entities"] = _at(note, "entity_set") or _at(tweet, "entities")
    values = _at(record, "card.legacy.binding_values", list)
    if card := {_at(each, "key", str): _at(each, "value.string_value", str) for each in values}:
        link = {"unwound": {key: card.get(key) for key in ("title", "description")}}
        tweet["entities"]["urls"] = [*_at(tweet, "entities.urls", list), link]
    return dict(tweet)


def _at(value: Any, path: str, kind: type = dict) -> Any:
    """What is at a dotted path in some JSON, if that is of this kind; otherwise an empty one."""
    for key in path.split("."):
        value = value.get(key) if isinstance(value, dict) else None
    return value if isinstance(value, kind) else kind()
