"""Turn many records into a block. Files, a study's posts topic and `ParsePosts` all come through here."""

from collections.abc import Callable, Iterable, Sequence
from itertools import repeat
from typing import NamedTuple

import pyarrow as pa

from transforms.parse.platforms import twitter
from transforms.parse.platforms.common import Item
from transforms.parse.problems import KEPT_CHARACTERS, MEGABYTE, Unusable
from transforms.parse.records import read_items
from transforms.posts import (
    POSTS,
    Deletion,
    Loss,
    Parsed,
    Post,
    Profile,
    Rejected,
    post_table,
    profile_table,
)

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
        self._packed = [POSTS.empty_table()]
        self._posts: list[twitter.Row] = []  # not yet packed
        self._profiles: dict[str, Profile] = {}  # the latest of each account
        self._users: twitter.Users = {}  # the same for runs of tweets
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
            posts = twitter.read_tweets(lines, self._users)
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
                self._keep_latest(profiles)
            others = [item for item in items if not isinstance(item, Post | Profile)]
            if failed := any(isinstance(item, Unusable) for item in others):
                self._bytes += len(shown) if isinstance(shown, bytes) else len(str(shown))
            if others or not posts:
                self.asides.append(Aside(position, others if posts else items, shown if failed else None))
        self._pack_if_due()

    def posts(self) -> pa.Table:
        self._pack()
        return pa.concat_tables(self._packed).combine_chunks()

    def block(self, place: Callable[[int], str]) -> Parsed:
        """All that was taken. `place` says where the record at a position is, for those that are rejected."""
        self._keep_latest(twitter.profiles_of(self._users))
        block = Parsed(self.posts(), profiles=profile_table(list(self._profiles.values())))
        for position, items, shown in self.asides:
            block.skipped += not items
            block.rejected += [rejected(place(position), item, shown) for item in items if isinstance(item, Unusable)]
            block.deletions += [item for item in items if isinstance(item, Deletion)]
            block.losses += [item for item in items if isinstance(item, Loss)]
        return block

    def _keep_latest(self, profiles: Iterable[Profile]) -> None:
        for profile in profiles:
            known = self._profiles.get(profile.account)
            if known is None or (known.fetched or 0) <= (profile.fetched or 0):
                self._profiles[profile.account] = profile

    def _pack_if_due(self) -> None:
        # A huge text is packed at once, so that it counts towards the block's size.
        if (posts := self._posts) and (
            len(posts) >= ROWS_AT_ONCE or len(posts[-1][_TEXT]) + len(posts[-1][_ATTACHED] or "") > _HUGE_TEXT
        ):
            self._pack()

    def _pack(self) -> None:
        self._packed.append(post_table(self._posts))
        self._bytes += self._packed[-1].get_total_buffer_size()
        self._posts = []


def rejected(place: str, reason: object, shown: object, kept: int = KEPT_CHARACTERS) -> Rejected:
    """The row for a record that could not be used, with the start of the record."""
    record = shown[:kept].decode(errors="backslashreplace") if isinstance(shown, bytes) else str(shown)
    texts = (place, str(reason), record[:kept].rstrip("\r\n"))
    return Rejected(*(text.encode(errors="backslashreplace").decode() for text in texts))
