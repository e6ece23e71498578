"""X API v2: pages, stream lines, twarc2's flattened tweets and compliance results.

X's specification names some fields two ways (`note_tweet`, `note_post`), so both are read.
"""

import re
from collections.abc import Iterable
from typing import Any

import msgspec

from transforms.parse.platforms import Id, Item, attachment, decoder, distinct, head_count, required_id
from transforms.parse.problems import Unusable, quoted
from transforms.parse.times import parse_time
from transforms.parse.values import identifier, post_reference
from transforms.posts import Deletion, Loss, Post, Profile, credit

# Posts' ids have been above this number since this day. A smaller id of something made later is an account's.
_FIRST_LONG_ID, _FIRST_LONG_ID_TIME = 29_000_000_000, parse_time("2010-11-05")


class _User(msgspec.Struct, gc=False):
    id: Id = None
    username: str = ""
    name: str | None = None
    description: str | None = None
    public_metrics: dict[str, Any] | None = None


class _Entity(msgspec.Struct, gc=False):
    """A link, a hashtag or an image."""

    expanded_url: str | None = None
    unwound_url: str | None = None
    title: str | None = None
    description: str | None = None
    tag: str | None = None
    alt_text: str | None = None
    media_key: str | None = None  # in a link, marks the one to the tweet's own image


class _Entities(msgspec.Struct, gc=False):
    mentions: list[_User] | None = None
    urls: list[_Entity] | None = None
    hashtags: list[_Entity] | None = None


class _Attachments(msgspec.Struct, gc=False):
    media_keys: list[str] | None = None
    media: list[_Entity] | None = None  # where twarc2 has flattened them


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
    conversation_id: Any = None
    lang: str | None = None
    entities: _Entities | None = None
    attachments: _Attachments | None = None
    note_tweet: "_Tweet | None" = None  # has only a long post's whole text and its entities
    note_post: "_Tweet | None" = None
    edit_history_tweet_ids: list[Id] | None = None  # the oldest first
    edit_history_post_ids: list[Id] | None = None
    referenced_tweets: "list[_Tweet] | None" = None
    referenced_posts: "list[_Tweet] | None" = None
    # What other endpoints put where a tweet would be.
    tweet_count: int | None = None
    username: str | None = None
    delete: _Deleted | None = None

    def fullest_text(self) -> str:
        note = self.note_tweet or self.note_post
        return (note and note.text) or self.text or ""

    def all_entities(self) -> list[_Entities]:
        """Those of a long text's first part, which alone have cards, and those of the whole."""
        return [part.entities for part in (self, self.note_tweet, self.note_post) if part and part.entities]

    def links(self) -> list[_Entity]:
        return [link for entities in self.all_entities() for link in entities.urls or [] if not link.media_key]

    def account(self) -> str | None:
        return identifier(self.author_id or (self.author and self.author.id))


class _Includes(msgspec.Struct, gc=False):
    tweets: list[_Tweet] = []
    posts: list[_Tweet] = []
    users: list[_User] = []
    media: list[_Entity] = []


class _Problem(msgspec.Struct):
    title: str = ""
    disconnect_type: str | None = None


class _Response(msgspec.Struct, gc=False):
    data: msgspec.Raw = msgspec.Raw(b"null")  # decoded a tweet at a time, so that a bad one costs only itself
    includes: _Includes | None = None
    errors: list[_Problem] | None = None


class _Compliance(msgspec.Struct):
    id: Id
    action: str = ""
    reason: str = ""
    created_at: Id = None


class _Page:
    """Looks up what a response includes beside its tweets."""

    def __init__(self, includes: _Includes) -> None:
        self.tweets = {tweet.id: tweet for tweet in includes.tweets + includes.posts}
        self.users = {user.id: user for user in includes.users}
        self.media = {medium.media_key: medium for medium in includes.media}

    def references(self, tweet: _Tweet) -> dict[str | None, _Tweet]:
        found = tweet.referenced_tweets or tweet.referenced_posts or []
        return {reference.type: self.tweets.get(reference.id, reference) for reference in found}

    def attached(self, tweet: _Tweet) -> list[str | None]:
        """The texts of a tweet's cards and images."""
        held = tweet.attachments or _Attachments()
        media = held.media or [self.media[key] for key in held.media_keys or [] if key in self.media]
        cards = [text for link in tweet.links() for text in (link.title, link.description)]
        return cards + [medium.alt_text for medium in media]


_EXTRAS = "urls hashtags attachments media lang name description public_metrics"
_EXTRAS += " edit_history_tweet_ids edit_history_post_ids"
_decode_response = decoder(_Response, _EXTRAS)
_decode_array = msgspec.json.Decoder(list[msgspec.Raw]).decode
_decode_tweet = decoder(_Tweet, _EXTRAS)
_NO_PAGE = _Page(_Includes())


def read_response(raw: bytes) -> list[Item]:
    response = _decode_response(raw)
    data = bytes(response.data)
    if data == b"null":
        closings = [problem for problem in response.errors or [] if problem.disconnect_type]
        return [Loss(None, f"X closed the stream: {quoted(problem.title)}") for problem in closings]
    page = _Page(response.includes or _Includes())
    items: list[Item] = []
    for tweet in _decode_array(data) if data.startswith(b"[") else [data]:
        try:
            items += _items(_decode_tweet(bytes(tweet)), page)
        except (Unusable, msgspec.ValidationError) as problem:
            items.append(Unusable(str(problem)))
    return items


def read_tweet(raw: bytes) -> list[Item]:
    return _items(_decode_tweet(raw), _NO_PAGE)


def read_compliance(raw: bytes) -> list[Item]:
    """Read a line of a compliance job's result, which does not say whether the job was about posts or accounts.

    A post and an account never share a long id, so that is deleted as both. A short one is an account's if it is too
    small for a post of its age.
    """
    result = msgspec.json.decode(raw, type=_Compliance)
    if result.action != "delete" or result.reason == "scrub_geo":  # only the place was removed
        return []
    named = required_id(result.id, "id")
    if len(named) > len(str(_FIRST_LONG_ID)):
        return [Deletion(named, named)]
    is_recent = result.created_at and parse_time(result.created_at) > _FIRST_LONG_ID_TIME
    is_account = is_recent and named.isdecimal() and int(named) < _FIRST_LONG_ID
    return [Deletion(None, named) if is_account else Deletion(named, None)]


def _items(tweet: _Tweet, page: _Page) -> list[Item]:
    if tweet.delete:
        return [Deletion(required_id(tweet.delete.tweet.id, "id"), tweet.delete.tweet.account())]
    if tweet.tweet_count is not None:
        raise Unusable("it is a count of posts from X's counts endpoint, not a post")
    if tweet.text is None:
        raise Unusable("it is a user's profile, not a post" if tweet.username else "it has no text")
    post_id, author = required_id(tweet.id, "id"), tweet.account()
    if author is None or tweet.created_at is None:
        raise Unusable("it has no author or no time; collect with tweet.fields=author_id,created_at")
    post = Post(post_id, author, tweet.fullest_text(), parse_time(tweet.created_at))
    references, shown = page.references(tweet), tweet
    if original := references.get("retweeted") or references.get("reposted"):
        target = original.account() or _named_in_text(tweet, page.users.values())
        post = post._replace(kind="repost", target=target, original=identifier(original.id))
        shown = original if original.fullest_text() else tweet
    else:
        parent = references.get("replied_to")
        if (target := identifier(tweet.in_reply_to_user_id) or (parent.account() if parent else None)) or parent:
            root = post_reference(tweet.conversation_id)
            post = post._replace(kind="reply", target=target, parent=post_reference(parent and parent.id), root=root)
    users = [(author, tweet.author), (post.target, original.author if original else None)]
    known = [(account, found) for account, user in users if account and (found := user or page.users.get(account))]
    profiles = [_profile(account, user, post.time) for account, user in known if user.username]
    return [_with_content(post, shown, page), *profiles, *_replaced_by(post, tweet)]


def _replaced_by(post: Post, tweet: _Tweet) -> list[Deletion]:
    """An edit comes as a new post, under a new id, and takes the place of its earlier versions."""
    if len(history := tweet.edit_history_tweet_ids or tweet.edit_history_post_ids or ()) < 2:
        return []
    versions = [post_reference(each) for each in history]
    earlier = versions[: versions.index(post.id)] if post.id in versions else []
    return [Deletion(each, post.author, edited=True) for each in earlier if each]


def _with_content(post: Post, shown: _Tweet, page: _Page) -> Post:
    """The post with the words and links of the tweet that it shows: itself, or the one that it reposts."""
    quote = page.references(shown).get("quoted")
    unwound = {link.expanded_url: link.unwound_url for link in shown.links() if link.unwound_url}
    return post._replace(
        text=shown.fullest_text(),
        language=shown.lang,
        links=distinct(unwound.get(link.expanded_url, link.expanded_url) for link in shown.links()),
        hashtags=distinct(hashtag.tag for entities in shown.all_entities() for hashtag in entities.hashtags or []),
        quoted=post_reference(quote and quote.id),
        attached=attachment(page.attached(shown) + ([quote.fullest_text(), *page.attached(quote)] if quote else [])),
        attached_from=credit(identifier(quote.id), quote.account()) if quote and quote.fullest_text() else None,
    )


def _profile(account: str, user: _User, time: int) -> Profile:
    followers = head_count((user.public_metrics or {}).get("followers_count"))
    return Profile(account, user.username, user.name, user.description, followers, None, time)


def _named_in_text(tweet: _Tweet, users: Iterable[_User]) -> str | None:
    """The id of the account in "RT @name", for when the original was not included."""
    named = re.match(r"RT @(\w+)", tweet.text or "")
    known = [*((tweet.entities and tweet.entities.mentions) or []), *users]
    ids = (identifier(user.id) for user in known if named and user.id and user.username.lower() == named[1].lower())
    return next(ids, None)
