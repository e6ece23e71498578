"""What Earshot reads from a platform, as rows and as Arrow tables.

Each column is declared here, once. Its schema, its entry in the data dictionary, its field in the events topic and
the way in which it is erased all follow from the declaration.
"""

from collections.abc import Iterable, Sequence
from dataclasses import dataclass, field
from enum import StrEnum, auto
from itertools import zip_longest
from typing import Annotated, Any, NamedTuple, Self, get_args, get_type_hints

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

KINDS = ("post", "repost", "reply")
TIMESTAMP = pa.timestamp("us", tz="UTC")
TEXTS = pa.list_(pa.string())
MICROSECONDS = 1_000_000
NOT_IN_PUBLIC = "!no-unauthenticated"  # the label of an account that asks not to be shown in public

_ARROW_TYPES = {str: pa.string(), int: pa.int64(), float: pa.float64(), bool: pa.bool_(), list[str]: TEXTS}


class Holds(StrEnum):
    """What a column's text can say of people, and so what a removal does to it. `pipeline.store.erasure` applies it."""

    NOTHING = auto()  # only Earshot's own words
    OWNER = auto()  # the account that the row belongs to: the row goes with it
    ACCOUNT = auto()  # another account: emptied when that is forgotten
    POST = auto()  # a post's id: emptied when its author is forgotten
    WORDS = auto()  # free text: a forgotten name in it is replaced by a mark
    LINKS = auto()  # addresses: those that name a forgotten account are dropped
    QUOTATION = auto()  # words, some of them other people's: emptied when any post in the row's credits goes
    CREDITS = auto()  # whose those words are, as `credit` gives it: emptied with them
    PAYLOAD = auto()  # a platform's JSON: emptied when any post or account in it goes
    UNPARSED = auto()  # text of no known shape: the row goes with any post or account that it names


@dataclass(frozen=True)
class Column:
    """Annotates a field of a row. One that can hold text must say what it `holds`."""

    meaning: str
    holds: Holds | None = None
    type: pa.DataType | None = None  # if the Python type does not tell

    def field(self, name: str, python_type: Any) -> pa.Field:
        kind = self.type or next(_ARROW_TYPES[t] for t in (python_type, *get_args(python_type)) if t in _ARROW_TYPES)
        if self.holds is None and not pa.types.is_primitive(kind):
            raise TypeError(f"The column {name} can hold text, so it needs a rule of erasure: say what it holds.")
        return pa.field(name, kind, metadata={"description": self.meaning, "holds": self.holds or Holds.NOTHING})


def fields_of(row: type) -> list[pa.Field]:
    """The described Arrow fields of a class whose attributes are each annotated with a `Column`."""
    hints = get_type_hints(row, include_extras=True)
    return [hint.__metadata__[0].field(name, hint.__origin__) for name, hint in hints.items()]


class Post(NamedTuple):
    """A post, repost or reply, as a reader gives it. What its record does not say is None.

    `time` is in microseconds since the epoch. A repost carries its original's content.

    >>> Post("17", "ann", "The weir is under water", 1_700_000_000_000_000).kind
    'post'
    """

    id: Annotated[str, Column("The platform's id of the message.", Holds.POST)]
    author: Annotated[str, Column("The account that wrote it.", Holds.OWNER)]
    text: Annotated[str, Column("Its fullest text; for a repost, the original's.", Holds.WORDS)]
    time: Annotated[int, Column("When the platform received it, in UTC.", type=TIMESTAMP)]
    kind: Annotated[str, Column("post, repost or reply; a quote is a post.", Holds.NOTHING)] = "post"
    target: Annotated[str | None, Column("The account reposted or replied to, if known.", Holds.ACCOUNT)] = None
    original: Annotated[str | None, Column("The id of the post reposted, if known.", Holds.POST)] = None
    language: Annotated[str | None, Column("The language that the platform or the author gave.", Holds.WORDS)] = None
    links: Annotated[list[str] | None, Column("Its links, in full.", Holds.LINKS)] = None
    hashtags: Annotated[list[str] | None, Column("Its hashtags, without the #.", Holds.WORDS)] = None
    parent: Annotated[str | None, Column("The id of the post that it replies to.", Holds.POST)] = None
    root: Annotated[str | None, Column("The id of the first post of its thread.", Holds.POST)] = None
    quoted: Annotated[str | None, Column("The id of the post that it quotes.", Holds.POST)] = None
    attached: Annotated[
        str | None,
        Column("Other text that the topic saw: link cards, alt text, tags and a quoted post.", Holds.QUOTATION),
    ] = None
    attached_from: Annotated[
        list[str] | None,
        Column("The ids of the other posts whose words `attached` holds, and their authors' after @.", Holds.CREDITS),
    ] = None


class RunColumns:
    """The columns that a run adds to a post's own."""

    window_start: Annotated[int, Column("Start of the window, in UTC.", type=TIMESTAMP)]
    on_topic: Annotated[bool | None, Column("Whether the study's topic matched it.")]
    why: Annotated[
        str,
        Column(
            "followed, sampled, matched (on topic, by anyone), or history (from before its author was followed). "
            "An older run may say only late.",
            Holds.NOTHING,
        ),
    ]
    raw: Annotated[str | None, Column("The platform's payload, unchanged. Live runs only.", Holds.PAYLOAD)]
    keywords: Annotated[list[str] | None, Column("The study's keywords that it matched.", Holds.WORDS)]
    late: Annotated[bool, Column("Whether it came after its window was sealed, and so earned nothing.")]
    caught: Annotated[int | None, Column("Where sources are polled, when a request brought it.", type=TIMESTAMP)]
    score: Annotated[float | None, Column("The topic's score, if it gave this post one. Of several, the highest.")]
    topics: Annotated[list[str] | None, Column("The study's named topics that it is on.", Holds.WORDS)]


class Profile(NamedTuple):
    """Who an account was at one moment. For a profile inside a post, `fetched` is the post's time."""

    account: Annotated[str, Column("An account. Of several rows for one, the latest holds.", Holds.OWNER)]
    handle: Annotated[str | None, Column("Its handle.", Holds.OWNER)] = None
    name: Annotated[str | None, Column("Its display name.", Holds.WORDS)] = None
    description: Annotated[str | None, Column("What it says of itself.", Holds.WORDS)] = None
    followers: Annotated[int | None, Column("How many accounts follow it on the platform.")] = None
    labels: Annotated[
        list[str] | None, Column(f"The platform's labels on it, such as {NOT_IN_PUBLIC}.", Holds.WORDS)
    ] = None
    fetched: Annotated[int | None, Column("When this was true, in UTC.", type=TIMESTAMP)] = None


class Rejected(NamedTuple):
    """A record that could not be used."""

    place: Annotated[str, Column("Where the record came from.", Holds.WORDS)]
    reason: Annotated[str, Column("Why it could not be used.", Holds.UNPARSED)]
    record: Annotated[str, Column("The record.", Holds.UNPARSED)]


class Deletion(NamedTuple):
    """The platform's word that a post, or with no `id` everything by an account, was deleted.

    Where the platform does not say which of the two its id names, `id` and `account` are both that id.
    """

    id: Annotated[str | None, Column("A post that the platform reported deleted.", Holds.POST)]
    account: Annotated[
        str | None, Column("Its author if known; with no id, an account deleted with all its posts.", Holds.OWNER)
    ]
    edited: Annotated[
        bool | None, Column("Whether a newer version replaced it. Others' reposts and quotes of it then stay.")
    ] = None


class Loss(NamedTuple):
    """The platform's word that it withheld posts."""

    time: int | None
    cause: str


# Blocks are many, so they go without the descriptions.
POSTS, PROFILES = (pa.schema(each.remove_metadata() for each in fields_of(row)) for row in (Post, Profile))


def credit(post: str | None, author: str | None = None, earlier: Iterable[str] | None = None) -> list[str] | None:
    """The `attached_from` of a post that repeats the words of this one, and of those that this one repeats in turn.

    >>> credit("17", "ann", ["16", "@bob"])
    ['17', '@ann', '16', '@bob']
    """
    return list(dict.fromkeys(filter(None, [post, author and f"@{author}", *(earlier or ())]))) or None


def with_added_words(post: Post, text: str | None, attached: str | None, attached_from: Sequence[str] | None) -> Post:
    """The post with the words that its payload lacked, and that its connector supplied.

    For a repost, the first credit is to the post that its original quotes.
    """
    first = attached_from[0] if attached_from and post.kind == "repost" else "@"
    return post._replace(
        text=post.text or text or "",
        quoted=post.quoted or (None if first.startswith("@") else first),
        attached="\n".join(filter(None, [post.attached, attached])) or None,
        attached_from=credit(None, None, [*(post.attached_from or ()), *(attached_from or ())]),
    )


def post_table(posts: Sequence[Sequence[object]]) -> pa.Table:
    return rows_table(posts, POSTS)


def profile_table(profiles: Sequence[Sequence[object]]) -> pa.Table:
    return rows_table(profiles, PROFILES)


def rows_table(rows: Sequence[Sequence[object]], schema: pa.Schema) -> pa.Table:
    """A table of tuples. One that stops short leaves the later columns empty, so a new column breaks no reader."""
    empty = (None,) * len(rows)  # most columns are, and Arrow is slow to find that out
    columns = zip_longest(schema.types, zip_longest(*rows), fillvalue=empty)
    arrays = [pa.nulls(len(rows), kind) if values == empty else pa.array(values, kind) for kind, values in columns]
    return pa.table(arrays, schema=schema)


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
    newest_first = np.argsort(profiles["fetched"].cast(pa.int64()).fill_null(0).to_numpy(), kind="stable")[::-1]
    accounts = profiles["account"].combine_chunks().dictionary_encode(null_encoding="encode").indices.to_numpy()
    return profiles.take(newest_first[np.sort(np.unique(accounts[newest_first], return_index=True)[1])])


@dataclass
class Parsed:
    """What a run of records held. Every record is accounted for in one of these fields."""

    posts: pa.Table = field(default_factory=POSTS.empty_table)
    rejected: list[Rejected] = field(default_factory=list)
    deletions: list[Deletion] = field(default_factory=list)
    losses: list[Loss] = field(default_factory=list)
    skipped: int = 0  # well-formed records that are not posts: likes, keep-alives, handle changes
    profiles: pa.Table = field(default_factory=PROFILES.empty_table)  # the latest of each account met

    @classmethod
    def join(cls, blocks: Iterable["Parsed"]) -> Self:
        parts = list(blocks)
        return cls(
            pa.concat_tables([POSTS.empty_table(), *(part.posts for part in parts)]),
            [record for part in parts for record in part.rejected],
            [record for part in parts for record in part.deletions],
            [record for part in parts for record in part.losses],
            sum(part.skipped for part in parts),
            latest_profiles(pa.concat_tables([PROFILES.empty_table(), *(part.profiles for part in parts)])),
        )
