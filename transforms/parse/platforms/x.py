"""X API v2: pages, stream lines, twarc2's flattened tweets and compliance results.

X's specification names some fields two ways (`note_tweet`, `note_post`), so both are read.
"""

from collections.abc import Mapping

import msgspec

from transforms.parse.identifiers import identifier
from transforms.parse.platforms.common import RETWEET_PREFIX, Id, Item, required_id
from transforms.parse.problems import Unusable, quoted
from transforms.parse.times import parse_time
from transforms.posts import Deletion, Loss, Post


class _User(msgspec.Struct, gc=False):
    id: Id = None
    username: str = ""


class _Entities(msgspec.Struct, gc=False):
    mentions: list[_User] | None = None


class _Note(msgspec.Struct, gc=False):
    text: str = ""


class _Deleted(msgspec.Struct):
    tweet: "_Tweet"


class _Tweet(msgspec.Struct, gc=False):
    id: Id = None
    type: str | None = None  # of a reference, which in the flattened form is a whole tweet
    text: str | None = None
    author_id: Id = None
    author: _User | None = None
    created_at: Id = None
    in_reply_to_user_id: Id = None
    entities: _Entities | None = None
    note_tweet: _Note | None = None
    note_post: _Note | None = None
    referenced_tweets: "list[_Tweet] | None" = None
    referenced_posts: "list[_Tweet] | None" = None
    # What other endpoints put where a tweet would be.
    tweet_count: int | None = None
    username: str | None = None
    delete: _Deleted | None = None

    def fullest_text(self) -> str:
        note = self.note_tweet or self.note_post
        return (note and note.text) or self.text or ""

    def account(self) -> str | None:
        return identifier(self.author_id or (self.author and self.author.id))


class _Includes(msgspec.Struct, gc=False):
    tweets: list[_Tweet] = []
    posts: list[_Tweet] = []
    users: list[_User] = []


class _Problem(msgspec.Struct):
    title: str = ""
    disconnect_type: str | None = None


class _Response(msgspec.Struct, gc=False):
    data: msgspec.Raw = msgspec.Raw(b"null")  # decoded a tweet at a time, so that a bad one costs only itself
    includes: _Includes | None = None
    errors: list[_Problem] | None = None


class _Compliance(msgspec.Struct):
    id: Id
    action: str


_decode_response = msgspec.json.Decoder(_Response).decode
_decode_array = msgspec.json.Decoder(list[msgspec.Raw]).decode
_decode_tweet = msgspec.json.Decoder(_Tweet).decode


def read_response(raw: bytes) -> list[Item]:
    response = _decode_response(raw)
    data = bytes(response.data)
    if data == b"null":
        closings = [problem for problem in response.errors or [] if problem.disconnect_type]
        return [Loss(None, f"X closed the stream: {quoted(problem.title)}") for problem in closings]
    includes = response.includes or _Includes()
    included = {tweet.id: tweet for tweet in includes.tweets + includes.posts}
    items: list[Item] = []
    for tweet in _decode_array(data) if data.startswith(b"[") else [response.data]:
        try:
            items.append(_item(_decode_tweet(tweet), included, includes.users))
        except (Unusable, msgspec.ValidationError) as problem:
            items.append(Unusable(str(problem)))
    return items


def read_tweet(raw: bytes) -> list[Item]:
    return [_item(_decode_tweet(raw), {}, [])]


def read_compliance(raw: bytes) -> list[Item]:
    result = msgspec.json.decode(raw, type=_Compliance)
    return [Deletion(required_id(result.id, "id"), None)] if result.action == "delete" else []


def _item(tweet: _Tweet, included: Mapping[Id, _Tweet], users: list[_User]) -> Post | Deletion:
    if tweet.delete:
        return Deletion(required_id(tweet.delete.tweet.id, "id"), tweet.delete.tweet.account())
    if tweet.tweet_count is not None:
        raise Unusable("it is a count of posts from X's counts endpoint, not a post")
    if tweet.text is None:
        raise Unusable("it is a user's profile, not a post" if tweet.username else "it has no text")
    post_id, author = required_id(tweet.id, "id"), tweet.account()
    if author is None or tweet.created_at is None:
        raise Unusable("it has no author or no time; collect with tweet.fields=author_id,created_at")
    time = parse_time(tweet.created_at)
    references = {
        reference.type: included.get(reference.id, reference)
        for reference in tweet.referenced_tweets or tweet.referenced_posts or []
    }
    if original := references.get("retweeted") or references.get("reposted"):
        target = original.account() or _named_in_text(tweet, users)
        text = original.fullest_text() or tweet.fullest_text()
        return Post(post_id, author, text, time, "repost", target, identifier(original.id))
    parent = references.get("replied_to")
    target = identifier(tweet.in_reply_to_user_id) or (parent.account() if parent else None)
    return Post(post_id, author, tweet.fullest_text(), time, "reply" if parent or target else "post", target)


def _named_in_text(tweet: _Tweet, users: list[_User]) -> str | None:
    """The id of the account in "RT @name", for when the original was not included."""
    named = RETWEET_PREFIX.match(tweet.text or "")
    known = [*((tweet.entities and tweet.entities.mentions) or []), *users]
    ids = (identifier(user.id) for user in known if named and user.id and user.username.lower() == named[1].lower())
    return next(ids, None)
