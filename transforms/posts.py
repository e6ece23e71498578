"""The canonical post table, and the block of it that moves through every stage."""

from collections.abc import Iterable, Sequence
from dataclasses import dataclass, field
from operator import itemgetter
from typing import NamedTuple, Self

import pyarrow as pa

KINDS = ("post", "repost", "reply")
TIMESTAMP = pa.timestamp("us", tz="UTC")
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
    ]
)


class Post(NamedTuple):
    """One row of `POSTS`."""

    id: str
    author: str
    text: str
    time: int  # microseconds since the epoch
    kind: str = "post"
    target: str | None = None  # the account reposted or replied to
    original: str | None = None  # the id of the post reposted, where the format gives it


class Rejected(NamedTuple):
    """A record that could not be used."""

    place: str
    reason: str
    record: str


class Deletion(NamedTuple):
    """The platform's word that a post, or with no `id` everything by an account, was deleted."""

    id: str | None
    account: str | None


class Loss(NamedTuple):
    """The platform's word that it withheld posts."""

    time: int | None
    cause: str


def post_table(posts: Sequence[Post]) -> pa.Table:
    return pa.table([list(map(itemgetter(index), posts)) for index in range(len(POSTS))], schema=POSTS)


@dataclass
class Block:
    """What a run of records held. Every record is accounted for in one of these fields."""

    posts: pa.Table = field(default_factory=POSTS.empty_table)
    rejected: list[Rejected] = field(default_factory=list)
    deletions: list[Deletion] = field(default_factory=list)
    losses: list[Loss] = field(default_factory=list)
    skipped: int = 0  # well-formed records that are not posts: likes, keep-alives, handle changes

    @classmethod
    def join(cls, blocks: Iterable["Block"]) -> Self:
        parts = list(blocks)
        return cls(
            pa.concat_tables([POSTS.empty_table(), *(part.posts for part in parts)]),
            [record for part in parts for record in part.rejected],
            [record for part in parts for record in part.deletions],
            [record for part in parts for record in part.losses],
            sum(part.skipped for part in parts),
        )
