"""The canonical post table, and the block of it that moves through every stage."""

from collections.abc import Iterable, Sequence
from dataclasses import dataclass, field
from typing import NamedTuple, Self

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

KINDS = ("post", "repost", "reply")
TIMESTAMP = pa.timestamp("us", tz="UTC")
TEXTS = pa.list_(pa.string())
MICROSECONDS = 1_000_000

POSTS = pa.schema(
    [
        ("id", pa.string()),
        ("author", pa.string()),
        ("text", pa.string()),
        ("time", TIMESTAMP),
        ("kind", pa.string()),
        ("target", pa.string()),
        ("original", pa.string()),
        ("language", pa.string()),
        ("links", TEXTS),
        ("hashtags", TEXTS),
        ("parent", pa.string()),
        ("root", pa.string()),
        ("quoted", pa.string()),
        ("attached", pa.string()),
    ]
)
PROFILES = pa.schema(
    [
        ("account", pa.string()),
        ("handle", pa.string()),
        ("name", pa.string()),
        ("description", pa.string()),
        ("followers", pa.int64()),
        ("labels", TEXTS),
        ("fetched", TIMESTAMP),
    ]
)


class Post(NamedTuple):
    """One row of `POSTS`. What a record does not give is None. A repost carries its original's content."""

    id: str
    author: str
    text: str
    time: int  # microseconds since the epoch
    kind: str = "post"
    target: str | None = None  # the account reposted or replied to
    original: str | None = None  # the id of the post reposted, where the format gives it
    language: str | None = None
    links: list[str] | None = None  # in full, not as the platform shortened them
    hashtags: list[str] | None = None  # without the #
    parent: str | None = None  # the id of the post replied to
    root: str | None = None  # the id of the first post of a reply's thread
    quoted: str | None = None  # the id of the post quoted
    attached: str | None = None  # link cards, alt text, tags and the quoted post's text, one to a line


class Profile(NamedTuple):
    """Who an account was at one moment: one row of `PROFILES`."""

    account: str
    handle: str | None = None
    name: str | None = None
    description: str | None = None
    followers: int | None = None
    labels: list[str] | None = None
    fetched: int | None = None  # microseconds since the epoch; for a profile inside a post, the post's time


class Rejected(NamedTuple):
    """A record that could not be used."""

    place: str
    reason: str
    record: str


class Deletion(NamedTuple):
    """The platform's word that a post, or with no `id` everything by an account, was deleted.

    Where the platform does not say which of the two its id names, `id` and `account` are both that id.
    """

    id: str | None
    account: str | None


class Loss(NamedTuple):
    """The platform's word that it withheld posts."""

    time: int | None
    cause: str


def post_table(posts: Sequence[Sequence[object]]) -> pa.Table:
    return _table(posts, POSTS)


def profile_table(profiles: Sequence[Sequence[object]]) -> pa.Table:
    return _table(profiles, PROFILES)


def _table(rows: Sequence[Sequence[object]], schema: pa.Schema) -> pa.Table:
    if not rows:
        return schema.empty_table()
    columns = zip(zip(*rows, strict=True), schema.types, strict=True)
    return pa.table([pa.array(values, kind) for values, kind in columns], schema=schema)


def as_posts(table: pa.Table) -> pa.Table:
    """Give a table every column of `POSTS`, empty where it had none. Its other columns follow them."""
    given = table.column_names
    posts = pa.table([table[f.name] if f.name in given else pa.nulls(len(table), f.type) for f in POSTS], schema=POSTS)
    for name in given:
        if name not in POSTS.names:
            posts = posts.append_column(table.field(name), table[name])
    return posts


def topic_text(posts: pa.Table) -> pa.Array:
    """What a topic is shown of each post: its text and, on further lines, what is attached to it and its links."""
    text = posts["text"]
    for name in ("attached", "links"):
        if name in posts.column_names and posts[name].null_count < len(posts):
            more = pc.binary_join(posts[name], "\n") if name == "links" else posts[name]
            text = pc.coalesce(pc.binary_join_element_wise(text, more, "\n"), text)
    return text.combine_chunks()


def latest_profiles(profiles: pa.Table) -> pa.Table:
    """Keep each account's most recent row; of rows that are equally recent, the last."""
    ordered = profiles.take(pc.sort_indices(profiles["fetched"].cast(pa.int64()).fill_null(0))[::-1])
    accounts = ordered["account"].combine_chunks()
    return ordered.filter(pc.index_in(accounts, value_set=accounts).to_numpy() == np.arange(len(accounts)))


@dataclass
class Block:
    """What a run of records held. Every record is accounted for in one of these fields."""

    posts: pa.Table = field(default_factory=POSTS.empty_table)
    rejected: list[Rejected] = field(default_factory=list)
    deletions: list[Deletion] = field(default_factory=list)
    losses: list[Loss] = field(default_factory=list)
    skipped: int = 0  # well-formed records that are not posts: likes, keep-alives, handle changes
    profiles: pa.Table = field(default_factory=PROFILES.empty_table)  # the latest of each account met

    @classmethod
    def join(cls, blocks: Iterable["Block"]) -> Self:
        parts = list(blocks)
        return cls(
            pa.concat_tables([POSTS.empty_table(), *(part.posts for part in parts)]),
            [record for part in parts for record in part.rejected],
            [record for part in parts for record in part.deletions],
            [record for part in parts for record in part.losses],
            sum(part.skipped for part in parts),
            latest_profiles(pa.concat_tables([PROFILES.empty_table(), *(part.profiles for part in parts)])),
        )
