"""Read JSON records of any known platform, which is recognised by its fields, and gather what they hold into a block.

Files, a study's posts topic and `ParsePosts` all come through here.
"""

import re
from collections.abc import Callable, Mapping, Sequence
from contextlib import suppress
from functools import cache
from importlib.metadata import entry_points
from itertools import repeat
from typing import Any, NamedTuple

import msgspec
import pyarrow as pa

from policy_state.errors import EarshotError
from transforms.parse.json_text import decoded, page_key, shallow
from transforms.parse.platforms import Item, bluesky, canonical, feeds, mastodon, twitter, x
from transforms.parse.problems import KEPT_CHARACTERS, MAX_RECORD_BYTES, MEGABYTE, TOO_LONG, Unusable, quoted
from transforms.parse.times import parse_time
from transforms.posts import (
    KINDS,
    Deletion,
    Loss,
    Parsed,
    Post,
    Profile,
    Rejected,
    latest_profiles,
    post_table,
    profile_table,
)

Fields = Mapping[str, msgspec.Raw]  # an object's top level, its values not yet decoded
Reader = Callable[[bytes], list[Item]]

_fields_of = msgspec.json.Decoder(dict[str, msgspec.Raw]).decode
_elements_of = msgspec.json.Decoder(list[msgspec.Raw]).decode

_MAX_WRAPPERS = 4  # arrays and pages around a post
_RECORDS = re.compile(rb"\[\s*[{\]]")
_X_ARRAYS = ("referenced_tweets", "referenced_posts", "edit_history_tweet_ids", "edit_history_post_ids")
# Tried first in a file of the format. It saves a pass over each tweet, and reads those too bare to be recognised.
_USUAL_READER = {"twitter-v1": twitter.read_tweet, "x-v2": x.read_tweet}
_X_RESPONSE_KEYS = frozenset(["includes", "matching_rules", "__twarc"])
_ERROR_KEYS = frozenset(["errors", "error", "connection_issue"])


def parse_record(raw: bytes) -> list[Post | Deletion | Loss | Profile]:
    """What a record holds: nothing if it is well formed but no post. Raises `Unusable` with the reason.

    The profiles that come inside a post are left to `profiles_in`.
    """
    return usable(read_items(raw))


def usable(items: list[Item]) -> list[Post | Deletion | Loss | Profile]:
    """Raise the first failure among a record's items, and leave out the profiles that came with its posts."""
    kept: list[Post | Deletion | Loss | Profile] = []
    profiles: list[Post | Deletion | Loss | Profile] = []
    for item in items:
        if isinstance(item, Unusable):
            raise item
        (profiles if isinstance(item, Profile) else kept).append(item)
    return kept or profiles


def profiles_in(raw: bytes) -> list[Profile]:
    """The profiles that a record holds. Those of a platform's payload are dated by their post."""
    return [item for item in read_items(raw) if isinstance(item, Profile)]


def read_items(raw: bytes, platform: str = "", depth: int = 0) -> list[Item]:
    """Like `parse_record`, but a failure is an item, so that one bad post does not cost its page. So is a profile."""
    if len(raw) > MAX_RECORD_BYTES:
        return [Unusable(TOO_LONG)]
    if not (platform or _installed_parsers()) and (post := canonical.read_plain(raw)):
        return [post]
    if platform in _USUAL_READER:
        try:
            return _USUAL_READER[platform](raw)
        except (Unusable, ValueError, msgspec.DecodeError, RecursionError):
            pass
    try:
        return decoded(lambda text: _read(text, platform, depth), raw) if raw and not raw.isspace() else []
    except Unusable as problem:
        return [problem]


def platforms_in(raw: bytes, depth: int = 0) -> list[str]:
    """The formats of a record, or of the first records of a page; "table" for an object of no platform."""

    def names(text: bytes) -> list[str]:
        fields = None if text.lstrip().startswith(b"[") else _fields_of(text)
        if fields is not None and (known := _recognise(fields, text)):
            return [] if known[0] == "error" else ["table" if known[0] == "canonical" else known[0]]
        inside = _array(text) if fields is None else _unwrapped(fields)
        if inside is None:
            return ["table"]
        return [name for element in inside[:20] for name in platforms_in(element, depth + 1)]

    with suppress(Unusable):
        return decoded(names, raw) if depth <= _MAX_WRAPPERS else []
    return []


def _read(raw: bytes, platform: str, depth: int) -> list[Item]:
    if depth > _MAX_WRAPPERS:
        raise Unusable("it is arrays within arrays, not posts")
    try:
        fields = _fields_of(raw)
    except msgspec.ValidationError:
        elements = _array(raw)
    else:
        if known := _recognise(fields, raw):
            return known[1](raw)
        if (page := _unwrapped(fields)) is None:
            raise Unusable(f"it is no known kind of post; its fields are {quoted(', '.join(fields))}")
        elements = page
    return [item for element in elements for item in read_items(element, platform, depth + 1)]


def _array(raw: bytes) -> list[bytes]:
    try:
        return [bytes(element) for element in _elements_of(raw)]
    except msgspec.ValidationError:
        raise Unusable("it is not a JSON object") from None


@cache
def _installed_parsers() -> dict[str, Callable[[Any], Any]]:
    """The parsers that other packages add. Each takes a record as a dict, and gives its items or None."""
    parsers = {}
    for point in entry_points(group="earshot.parsers"):
        try:
            parsers[point.name] = point.load()
        except Exception as error:
            raise EarshotError(f"The parser {point.name!r} ({point.value}) cannot be loaded: {error!r}") from error
    return parsers


def _ask(name: str, parser: Callable[[Any], Any], raw: bytes) -> list[Item] | None:
    """Run another package's parser. Whatever it gets wrong costs only this record."""
    record = shallow(raw)
    try:
        found = parser(record)
        if found is None:
            return None
        items = [msgspec.convert(tuple(item), type(item)) for item in found]
        if not all(isinstance(item, Post | Deletion | Loss | Profile) for item in items):
            raise TypeError("it must give a list of Post, Deletion, Loss and Profile")
        return [_checked(item) if isinstance(item, Post) else item for item in items]
    except Unusable as problem:
        return [problem]
    except Exception as error:
        return [Unusable(f"the parser {name!r} failed: {error!r}")]


def _checked(post: Post) -> Post:
    if post.kind not in KINDS or not (post.id and post.author):
        raise Unusable("it has no id, no author, or a kind that is not post, repost or reply")
    return post._replace(time=parse_time(post.time))


def _recognise(fields: Fields, raw: bytes) -> tuple[str, Reader] | None:
    """The name of a record's format, and the function that reads it."""
    for name, parser in _installed_parsers().items():
        if (items := _ask(name, parser, raw)) is not None:
            return name, lambda _: items
    if "did" in fields and ("time_us" in fields or "seq" in fields):
        return "jetstream", bluesky.read_event
    if "$type" in fields and ("payload" in fields or "error" in fields):
        return "jetstream", bluesky.read_frame
    if "author" in fields and "time" in fields and "text" in fields:
        return "canonical", canonical.read_post
    if len(fields) == 1 and not canonical.NOTICES.isdisjoint(fields):
        return "canonical", canonical.read_notice
    if _opens(fields, "user", b"{") and _is_tweet(fields):
        return "twitter-v1", twitter.read_tweet
    if _is_x_web(fields):
        return "x-web", twitter.read_web_record
    if known := _recognise_bluesky(fields):
        return known
    if "data" in fields and _is_x_response(fields):
        return "x-v2", x.read_response
    if "text" in fields and _is_x_tweet(fields):
        return "x-v2", x.read_tweet
    if "content" in fields and "created_at" in fields and _opens(fields, "account", b"{"):
        return "mastodon", mastodon.read_status
    if "event" in fields and ("payload" in fields or "stream" in fields):
        return "mastodon", mastodon.read_frame
    if "feed_item" in fields and "feed" in fields:
        return "feed", feeds.read_saved
    if len(fields) == 1 and not twitter.NOTICES.isdisjoint(fields):
        return "twitter-v1", twitter.read_notice
    if "action" in fields and "id" in fields and ("reason" in fields or "redacted_at" in fields):
        return "x-v2", x.read_compliance
    if len(fields) <= 5 and not _ERROR_KEYS.isdisjoint(fields) and "text" not in fields:
        return "error", x.read_response
    if _opens(fields, "meta", b"{") and fields.keys() <= {"meta", "__twarc"}:
        return "x-v2", x.read_response  # a page with no results
    return None


def _recognise_bluesky(fields: Fields) -> tuple[str, Reader] | None:
    """Those of Bluesky's formats that do not come from Jetstream."""
    if len(fields) == 3 and "id" in fields and "type" in fields:
        inner = "record" if "record" in fields else "identity"
        if "did" in _inside(fields, inner):
            return "bluesky-tap", bluesky.read_tap
    if _opens(fields, "uri", b'"at:') and _opens(fields, "value", b"{"):
        return "bluesky", bluesky.read_view if "depth" in fields else bluesky.read_stored
    view = _inside(_inside(fields, "thread") or fields, "post") or fields
    if _opens(view, "uri", b'"at:') and _opens(view, "record", b"{") and "did" in _inside(view, "author"):
        return "bluesky", bluesky.read_view
    return None


def _is_x_web(fields: Fields) -> bool:
    if "source_platform" in fields:  # Zeeschuimer's envelope
        return bytes(fields["source_platform"]) in (b'"twitter.com"', b'"x.com"') and _opens(fields, "data", b"{")
    record = _inside(fields, "tweet") or fields
    return "full_text" in _inside(record, "legacy")


def _inside(fields: Fields, key: str) -> Fields:
    """The fields of the object under a key; none if there is no object."""
    return _fields_of(fields[key]) if _opens(fields, key, b"{") else {}


def _unwrapped(fields: Fields) -> list[bytes] | None:
    """The records of a page such as {"statuses": [...]}; None if this is no page."""
    key = page_key(fields, lambda key: bool(_RECORDS.match(memoryview(fields[key]))))
    return None if key is None else _array(bytes(fields[key]))


def _opens(fields: Fields, key: str, start: bytes) -> bool:
    return key in fields and memoryview(fields[key])[: len(start)] == start


def _is_tweet(fields: Fields) -> bool:
    if "text" not in fields and "full_text" not in fields:
        return False
    return "id_str" in fields or ("created_at" in fields and "id" in fields and "id" in _fields_of(fields["user"]))


def _is_x_tweet(fields: Fields) -> bool:
    """By what is nested, since a table of X's tweets keeps the same names for flat cells."""
    if "username" in fields or "author.username" in fields:
        return _opens(fields, "referenced_tweets", b"[")
    return (
        any(_opens(fields, key, b"[") or _opens(fields, key, b"{}") for key in _X_ARRAYS)
        or _opens(fields, "public_metrics", b"{")
        or "__twarc" in fields
    )


def _is_x_response(fields: Fields) -> bool:
    """Other programs also keep their rows under "data"."""
    if not _X_RESPONSE_KEYS.isdisjoint(fields):
        return True
    first = _array(bytes(fields["data"]))[:1] if _opens(fields, "data", b"[") else [bytes(fields["data"])]
    if not first or not first[0].startswith(b"{"):
        return False
    inner = _fields_of(first[0])
    bare = inner.keys() <= {"id", "text", "author_id", "created_at", "lang", "in_reply_to_user_id", "delete"}
    return bare or "tweet_count" in inner or _is_x_tweet(inner)


ROWS_AT_ONCE = 1000  # so few rows become Arrow before they leave the processor's cache
_BLOCK_BYTES = 32 * MEGABYTE  # ends a block early when its records are huge
_HUGE_TEXT = 30_000
_TEXT, _ATTACHED = map(Post._fields.index, ["text", "attached"])


class Aside(NamedTuple):
    """What one record held apart from its posts and their profiles. With no items, it held nothing of use."""

    position: int
    items: Sequence[Item]
    shown: object  # what to keep of the record, if one of the items is a failure


class BlockBuilder:
    """Gathers what records hold, and accounts for each of them by the position that its caller gives it.

    >>> builder = BlockBuilder()
    >>> builder.read([1, 2], [b"{oops", b'{"id": "7", "author": "ann", "text": "hi", "time": "2024-03-01"}'])
    >>> block = builder.block("line {}".format)
    >>> block.posts["author"].to_pylist(), builder.origins, block.rejected[0].place
    (['ann'], [2], 'line 1')
    """

    def __init__(self) -> None:
        self.records = 0
        self.origins: list[int] = []  # the position of each post's record
        self.with_profiles: list[int] = []  # the positions given to `add` with a profile
        self.asides: list[Aside] = []
        self._posts: list[twitter.Row] = []
        self._profiles: list[twitter.Row] = []
        self._packed: list[Parsed] = []  # the earlier posts and profiles, as tables
        self._bytes = 0

    def room(self, block_rows: int) -> int:
        """How many more records a block of this size can take."""
        return 0 if self._bytes > _BLOCK_BYTES else max(0, block_rows - max(self.records, len(self.origins)))

    def read(self, positions: Sequence[int], raws: Sequence[bytes], platform: str = "") -> None:
        """Take JSON records. If they are known to be tweets, as in the largest archives, runs are read at once."""
        if platform != "twitter-v1":
            for position, raw in zip(positions, raws, strict=True):
                self.add(position, read_items(raw, platform), raw)
            return
        lines, at = iter(raws), 0
        while at < len(raws):
            posts = twitter.read_tweets(lines, self._profiles)
            self.records += len(posts)
            self.origins += positions[at : at + len(posts)]
            self._posts += posts
            self._pack_if_due()
            if (at := at + len(posts)) < len(raws):
                self.add(positions[at], read_items(raws[at], platform), raws[at])
                at += 1

    def add(self, position: int, items: Sequence[Item], shown: object) -> None:
        """Take the items of one record."""
        self.records += 1
        if len(items) == 1 and type(items[0]) is Post:
            self._posts.append(items[0])
            self.origins.append(position)
        else:
            posts = [item for item in items if isinstance(item, Post)]
            self._posts += posts
            self.origins += repeat(position, len(posts))
            if profiles := [item for item in items if isinstance(item, Profile)]:
                self.with_profiles.append(position)
                self._profiles += profiles
            others = [item for item in items if not isinstance(item, Post | Profile)]
            if failed := any(isinstance(item, Unusable) for item in others):
                self._bytes += len(shown) if isinstance(shown, bytes) else len(str(shown))
            if others or not posts:
                self.asides.append(Aside(position, others if posts else items, shown if failed else None))
        self._pack_if_due()

    def posts(self) -> pa.Table:
        self._pack()
        return pa.concat_tables(part.posts for part in self._packed).combine_chunks()

    def block(self, place: Callable[[int], str]) -> Parsed:
        """All that was taken. `place` says where the record at a position is, for those that are rejected."""
        block = Parsed(self.posts(), profiles=latest_profiles(pa.concat_tables(part.profiles for part in self._packed)))
        for position, items, shown in self.asides:
            block.skipped += not items
            block.rejected += [rejected(place(position), item, shown) for item in items if isinstance(item, Unusable)]
            block.deletions += [item for item in items if isinstance(item, Deletion)]
            block.losses += [item for item in items if isinstance(item, Loss)]
        return block

    def _pack_if_due(self) -> None:
        # A huge text is packed at once, so that it counts towards the block's size.
        if (posts := self._posts) and (
            len(posts) >= ROWS_AT_ONCE or len(posts[-1][_TEXT]) + len(posts[-1][_ATTACHED] or "") > _HUGE_TEXT
        ):
            self._pack()

    def _pack(self) -> None:
        self._packed.append(part := Parsed(post_table(self._posts), profiles=profile_table(self._profiles)))
        self._bytes += part.posts.get_total_buffer_size() + part.profiles.get_total_buffer_size()
        self._posts, self._profiles = [], []


def rejected(place: str, reason: object, shown: object, kept: int = KEPT_CHARACTERS) -> Rejected:
    """The row for a record that could not be used, with the start of the record."""
    record = shown[:kept].decode(errors="backslashreplace") if isinstance(shown, bytes) else str(shown)
    texts = (place, str(reason), record[:kept].rstrip("\r\n"))
    return Rejected(*(text.encode(errors="backslashreplace").decode() for text in texts))
