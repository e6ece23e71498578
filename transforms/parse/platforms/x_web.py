"""The records that X's web site loads, as Zeeschuimer and 4CAT save them.

Each holds a v1.1 tweet under `legacy`, with its author, long text and card beside it. These are put back into the
tweet, which is then read like any other.
"""

import msgspec

from transforms.parse.platforms import twitter
from transforms.parse.platforms.common import Id, Item, decoder
from transforms.parse.platforms.twitter import Card, Entities, Entity, Tweet, User
from transforms.parse.problems import Unusable


class _Account(msgspec.Struct):
    rest_id: str | None = None
    core: User | None = None  # the names moved here from `legacy` in 2025
    legacy: User | None = None


class _Note(msgspec.Struct):
    text: str | None = None
    entity_set: Entities | None = None


class _Value(msgspec.Struct):
    string_value: str | None = None


class _Binding(msgspec.Struct):
    key: str = ""
    value: _Value | None = None


class _CardValues(msgspec.Struct):
    binding_values: list[_Binding] = []


class _Card(msgspec.Struct):
    legacy: _CardValues | None = None


class _AccountResult(msgspec.Struct):
    result: _Account | None = None


class _NoteResult(msgspec.Struct):
    result: _Note | None = None


class _TweetResult(msgspec.Struct):
    result: "_Record | None" = None


class _Core(msgspec.Struct):
    user_results: _AccountResult | None = None


class _LongText(msgspec.Struct):
    note_tweet_results: _NoteResult | None = None


class _Legacy(Tweet):
    user_id_str: str | None = None
    retweeted_status_result: _TweetResult | None = None


class _Record(msgspec.Struct):
    data: "_Record | None" = None  # Zeeschuimer's envelope
    tweet: "_Record | None" = None  # X's, around a tweet whose replies are limited
    rest_id: Id = None
    legacy: _Legacy | None = None
    core: _Core | None = None
    user: User | None = None  # in place of `core`, until 2023
    note_tweet: _LongText | None = None
    card: _Card | None = None
    quoted_status_result: _TweetResult | None = None


_decode = decoder(_Record, f"{twitter.EXTRAS} card entity_set quoted_status_result")


def read_record(raw: bytes) -> list[Item]:
    tweet = _tweet(_decode(raw))
    if tweet is None:
        raise Unusable("X's record holds no post: it was withheld, deleted or is an advertisement")
    return twitter.items_of(tweet)


def _tweet(record: _Record | None) -> Tweet | None:
    if record is None or (tweet := record.legacy) is None:
        return _tweet(record.data or record.tweet) if record else None
    tweet.id_str = record.rest_id or tweet.id_str
    tweet.user = _author(record, tweet.user_id_str)
    if retweeted := tweet.retweeted_status_result:
        tweet.retweeted_status = _tweet(retweeted.result) or Tweet(text=tweet.full_text)  # if it is withheld
    if quoted := record.quoted_status_result:
        tweet.quoted_status = _tweet(quoted.result)
    if record.note_tweet and (found := record.note_tweet.note_tweet_results) and (note := found.result):
        tweet.full_text, tweet.entities = note.text or tweet.full_text, note.entity_set or tweet.entities
    if record.card and record.card.legacy:
        values = {each.key: each.value.string_value for each in record.card.legacy.binding_values if each.value}
        card = Entity(unwound=Card(None, values.get("title"), values.get("description")))
        entities = tweet.entities or Entities()
        tweet.entities = Entities(entities.hashtags, [*(entities.urls or []), card], entities.media)
    return tweet


def _author(record: _Record, account_id: str | None) -> User:
    account = (record.core and record.core.user_results and record.core.user_results.result) or _Account()
    user = account.legacy or record.user or User()
    user.id_str = account_id or account.rest_id or user.id_str
    if names := account.core:
        user.screen_name, user.name = names.screen_name or user.screen_name, names.name or user.name
    return user
