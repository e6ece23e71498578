"""Put a recording in window order, whatever its size, by grouping it twice.

1. `by_id` groups a post's copies, and the posts that need its text or author. `reconciled` then settles each group.
2. `by_span` groups runs of windows that fit in memory. `as_span` then sorts each.

The caller does the grouping itself: on disk, or through a runner's shuffle.
"""

from collections import Counter
from collections.abc import Iterable, Sequence
from dataclasses import dataclass, field
from datetime import UTC, datetime
from itertools import pairwise
from typing import Self, TypeVar

import msgspec
import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from policy_state.arrays import Ints
from policy_state.errors import EarshotError
from transforms import ipc
from transforms.blocks import Classification, classify_posts, label_of, labelled, with_column
from transforms.parse.completion import completed, first_copies, is_by_handle, is_cut, lender_of, unambiguous
from transforms.posts import MICROSECONDS, as_posts

T = TypeVar("T")
Parts = dict[int, bytes]  # a table's rows, encoded, by the key that they are to be grouped under

MAX_WINDOWS = 1_000_000
MAX_BUCKETS = 256
SPAN_POSTS = 100_000

# All of these take part, so that neither the order nor the copy kept depends on the order of arrival.
_ORDER = ("time", "id", "author", "text", "kind", "target", "original", "attached", "language", "parent", "quoted")
_BYTE_CODES = np.random.RandomState(0).permutation(256).astype(np.uint8)
_ENDS_KEPT = 3


def with_windows(posts: pa.Table, window_seconds: int) -> pa.Table:
    """Add the column `window`, from each post's time."""
    return with_column(posts, "window", pc.divide(posts["time"].cast(pa.int64()), window_seconds * MICROSECONDS))


def in_time_order(posts: pa.Table) -> pa.Table:
    # Where a table has a row for each account that a post names, the one that makes it a repost or a reply is first.
    names = [name for name in (*_ORDER, "serial") if name in posts.column_names]
    return posts.sort_by([(name, "descending" if name == "kind" else "ascending") for name in names])


def without_copies(posts: pa.Table) -> pa.Table:
    """The earliest copy of each post, in time order. Posts with one id and different authors are different posts."""
    ordered = in_time_order(posts)
    if ((ids := _first_places(ordered["id"])) == np.arange(len(ids))).all():
        return ordered
    return ordered.filter(first_copies(ids, _first_places(ordered["author"]), is_by_handle(ordered)))


def _first_places(column: pa.ChunkedArray) -> Ints:
    """For each value, a number that only equal values share. If all differ, these are the rows' own numbers."""
    places: Ints = pc.index_in(column, value_set=column.combine_chunks()).to_numpy()
    return places


class SeedIds(msgspec.Struct, frozen=True):
    """Labels a block with the accounts whose handles, as its records give them, are seeds."""

    handles: dict[str, str]  # by account

    @classmethod
    def among(cls, profiles: pa.Table, seeds: Sequence[str]) -> Self:
        wanted = pa.array([seed.lower() for seed in seeds if not seed.isdecimal()], pa.string())
        handles = pc.utf8_lower(profiles["handle"])
        named = pc.is_in(handles, value_set=wanted)
        accounts = profiles["account"].filter(named).to_pylist()
        return cls(dict(zip(accounts, handles.filter(named).to_pylist(), strict=True)))


class Span(msgspec.Struct, frozen=True, kw_only=True):
    """Labels a block that holds every post of the windows from `start` up to `stop`, as a seal does for a live one."""

    start: int
    stop: int
    first_window: int  # of the whole recording
    last_window: int
    copies: int  # its posts in the input, duplicates included
    cut_texts: int = 0  # its posts that Twitter cut short, and that no other post could complete
    seeds: list[str] = []  # as the recording spells them; the first span alone has them
    absent_seeds: int = 0  # how many of them the recording never names

    @property
    def windows(self) -> range:
        return range(self.start, self.stop)


@dataclass
class Outline:
    """What must be known of a whole recording before its first window is played."""

    sizes: Counter[int] = field(default_factory=Counter)  # posts in each window that has any
    ends: list[tuple[int, str]] = field(default_factory=list)  # the time and id of the first few posts and the last
    seeded: set[tuple[str, str]] = field(default_factory=set)  # each account that a seed names, with that seed

    @classmethod
    def of(cls, block: pa.Table, window_seconds: int, seeds: Sequence[str]) -> Self:
        times = block["time"].cast(pa.int64()).to_numpy()
        windows, sizes = np.unique(times // (window_seconds * MICROSECONDS), return_counts=True)
        ends = _ends(np.argsort(times, kind="stable").tolist())
        outline = cls(
            Counter(dict(zip(windows.tolist(), sizes.tolist(), strict=True))),
            [(int(times[row]), block["id"][row].as_py()) for row in ends],
        )
        wanted = pa.array([seed.lower() for seed in seeds], pa.string())
        for accounts in (block["author"].unique(), block["target"].unique()) if seeds else ():
            typed = pc.replace_substring_regex(pc.utf8_lower(accounts), "^(@|/?u/)", "")
            named = pc.or_(pc.is_in(typed, value_set=wanted), pc.is_in(pc.utf8_lower(accounts), value_set=wanted))
            outline.seeded.update(zip(accounts.filter(named).to_pylist(), typed.filter(named).to_pylist(), strict=True))
        outline.seeded.update((label_of(block, SeedIds) or SeedIds({})).handles.items())
        return outline

    @classmethod
    def join(cls, parts: Iterable["Outline"]) -> Self:
        whole = cls()
        for part in parts:
            whole.sizes.update(part.sizes)
            whole.ends = _ends(sorted(whole.ends + part.ends))
            whole.seeded |= part.seeded
        return whole

    def spans(self, window_seconds: int, seeds: Sequence[str], span_posts: int = SPAN_POSTS) -> list[Span]:
        """Cut the recording's windows, the empty ones too, into spans of about equal size."""
        if not self.sizes:
            return []
        windows, sizes = np.array(sorted(self.sizes.items())).T
        first, last = int(windows[0]), int(windows[-1])
        _require_few_enough_windows(first, last, window_seconds)
        cuts = np.unique((np.cumsum(sizes) - sizes) // span_posts, return_index=True)[1]
        bounds, copies = pairwise([*windows[cuts].tolist(), last + 1]), np.add.reduceat(sizes, cuts).tolist()
        spans = [
            Span(start=start, stop=stop, first_window=first, last_window=last, copies=count)
            for (start, stop), count in zip(bounds, copies, strict=True)
        ]
        # People type seeds in any case.
        recorded = {name.lower() for names in self.seeded for name in names}
        absent = [seed for seed in seeds if seed.lower() not in recorded]
        found = [account for account, _ in self.seeded]
        spans[0] = msgspec.structs.replace(spans[0], seeds=sorted({*found, *absent}), absent_seeds=len(absent))
        return spans


def by_id(block: pa.Table, buckets: int) -> Parts:
    """Split a block so that the copies of a post, and the posts that need something of it, share a bucket."""
    block = as_posts(block).replace_schema_metadata(block.schema.metadata)
    lender = lender_of(block)
    block = with_column(with_column(block, "lender", lender), "lends_only", pa.repeat(False, len(block)))
    if buckets == 1:
        return {0: ipc.to_bytes(block, compressed=False)}
    keys = pc.coalesce(lender, block["id"])
    # A quote or a reply may go to another post's bucket, while others need it in its own.
    away = block.filter(pc.and_(lender.is_valid(), pc.not_equal(block["kind"], "repost")))
    if len(away):
        block = pa.concat_tables([block, with_column(away, "lends_only", pa.repeat(True, len(away)))])
        keys = pa.chunked_array([*keys.chunks, *away["id"].chunks])
    places = _checksums(keys) % buckets
    return _split(block, places, np.flatnonzero(np.bincount(places)).tolist())


def reconciled(parts: Iterable[bytes]) -> pa.Table:
    """One bucket's posts, each once, and completed with the text or author that only another post's record has."""
    # If the recording is in time order then so is the bucket, and `by_span` need not move a row.
    known = pa.concat_tables(sorted(map(ipc.from_bytes, parts), key=lambda part: part["time"][0].value))
    posts = known.filter(pc.invert(known["lends_only"])) if pc.any(known["lends_only"]).as_py() else known
    wanted, posts = posts["lender"], posts.drop_columns(["lender", "lends_only"])
    lends = pc.and_(pc.is_in(known["id"], value_set=wanted.drop_null()), pc.not_equal(known["kind"], "repost"))
    if pc.any(lends).as_py():
        lenders = unambiguous(without_copies(known.filter(lends)))
        rows = pc.index_in(wanted, value_set=lenders["id"])
        filled = completed(posts.filter(rows.is_valid()), lenders.take(rows.drop_null()))
        if how := label_of(posts, Classification):
            filled = classify_posts(filled, how)
        posts = pa.concat_tables([posts.filter(rows.is_null()), filled])
    return without_copies(posts) if pc.count_distinct(posts["id"]).as_py() < len(posts) else posts


def by_span(posts: pa.Table, spans: Sequence[Span], window_seconds: int) -> Parts:
    """Split posts by the start of their span. Every span gets a part, so that one left with no post is played too."""
    posts = with_windows(posts, window_seconds)
    starts = np.array([span.start for span in spans])
    return _split(posts, starts[np.searchsorted(starts, posts["window"].to_numpy(), "right") - 1], starts.tolist())


def as_span(start: int, parts: Iterable[bytes], spans: Sequence[Span]) -> pa.Table:
    """The block of the span that begins at a window."""
    span = next(span for span in spans if span.start == start)
    posts = pa.concat_tables(map(ipc.from_bytes, parts)).combine_chunks()
    posts = posts.sort_by([("time", "ascending"), ("id", "ascending")])
    # A cut copy of a retweet goes to its original's bucket, so only here does it meet a whole copy.
    has_copies = pc.any(pc.equal(posts["id"][1:], posts["id"][:-1])).as_py()
    posts = without_copies(posts) if has_copies else posts
    return labelled(posts, msgspec.structs.replace(span, cut_texts=is_cut(posts).true_count))


def _ends(ordered: list[T]) -> list[T]:
    return ordered if len(ordered) <= 2 * _ENDS_KEPT else ordered[:_ENDS_KEPT] + ordered[-_ENDS_KEPT:]


def _require_few_enough_windows(first: int, last: int, window_seconds: int) -> None:
    if (count := last - first + 1) > MAX_WINDOWS:
        since, until = (f"{datetime.fromtimestamp(w * window_seconds, UTC):%Y-%m-%d}" for w in (first, last))
        raise EarshotError(
            f"The posts run from {since} to {until}, which makes {count:,} windows; the limit is {MAX_WINDOWS:,}. "
            "Use a longer --window, or leave stray dates out with --since and --until."
        )


def _checksums(texts: pa.ChunkedArray) -> Ints:
    """A number below 256 for each text, spread evenly, and the same in every process."""
    padded = pc.binary_join_element_wise(texts, "", " ").combine_chunks()  # reduceat cannot sum an empty stretch
    _, offsets, data = padded.buffers()
    bounds = np.frombuffer(offsets, np.int32, len(padded) + 1)
    codes = _BYTE_CODES[np.frombuffer(data, np.uint8, bounds[-1])]
    sums: Ints = np.add.reduceat(codes, bounds[:-1], dtype=np.uint8).astype(np.int64)
    return sums


def _split(table: pa.Table, row_keys: Ints, keys: list[int]) -> Parts:
    """A part for each of the ascending `keys`, with the rows that have that key."""
    if (np.diff(row_keys) < 0).any():
        order = np.argsort(row_keys, kind="stable")
        table, row_keys = table.take(order), row_keys[order]
    bounds = pairwise([*np.searchsorted(row_keys, keys).tolist(), len(table)])
    parts = (ipc.to_bytes(table.slice(start, stop - start), compressed=False) for start, stop in bounds)
    return dict(zip(keys, parts, strict=True))
