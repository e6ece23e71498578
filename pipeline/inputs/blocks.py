"""Read one piece of a file as blocks, in which every record is accounted for."""

from collections.abc import Iterable, Iterator, Sequence
from dataclasses import replace

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from pipeline.inputs.containers import InputFile, parquet_batches, parquet_rows, plain_posts
from pipeline.inputs.pieces import Piece
from pipeline.inputs.survey import Rebuilt
from transforms.parse.layout import Layout
from transforms.parse.platforms import twitter
from transforms.parse.platforms.common import Item
from transforms.parse.problems import KEPT_CHARACTERS, MEGABYTE, Unusable
from transforms.parse.records import read_items
from transforms.posts import Block, Deletion, Post, Profile, Rejected, post_table, profile_table

_BLOCK_BYTES = 64 * MEGABYTE  # ends a block early when its records are huge
_HUGE_TEXT = 100_000
_TEXT = Post._fields.index("text")
_ROWS_AT_ONCE = 1000  # so few rows become Arrow before they leave the processor's cache


def read_piece(piece: Piece, block_rows: int = 50_000) -> Iterator[Block]:
    """The piece's records in order, duplicates included."""
    opened, layout = piece.opened, piece.layout
    if isinstance(layout, Layout) and layout.canonical and opened.container == "parquet":
        yield from _parquet_blocks(piece, layout, block_rows)
    elif layout:
        rows = opened.rows(layout.needed, piece.start, piece.stop)
        yield from _blocks(opened, ((at, _row_items(layout, row), shown) for at, row, shown in rows), block_rows)
    elif piece.format == "twitter-v1":
        yield from _tweet_blocks(piece, block_rows)
    else:
        records = opened.records(piece.start, piece.stop)
        found = ((at, [problem] if problem else read_items(raw, piece.format), raw) for at, raw, problem in records)
        yield from _blocks(opened, found, block_rows)
    if opened.file.damage and piece.stop is None:
        yield Block(rejected=[Rejected(f"{piece.name}, the end", opened.file.damage, "")])


def _row_items(layout: Layout | Rebuilt, row: dict[str, object] | Unusable | None) -> Sequence[Item]:
    return layout.items(row) if isinstance(row, dict) else [row] if row else []


class _Collector:
    """Sorts what records held into a block."""

    def __init__(self, opened: InputFile) -> None:
        self.records = 0
        self._source, self._rest = opened, Block()
        self._posts: list[twitter.Row] = []  # these two hold the rows that are not yet packed
        self._profiles: list[twitter.Row] = []
        self._packed: list[Block] = []
        self._packed_posts = self._bytes = 0

    def room(self, block_rows: int) -> int:
        """How many more records the block can take."""
        held = max(self.records, self._packed_posts + len(self._posts))
        return 0 if self._bytes > _BLOCK_BYTES else max(0, block_rows - held)

    def add(self, position: int, items: Sequence[Item], shown: object) -> None:
        """Take one record's items. `shown` is what to keep of it if one is a failure."""
        self.records += 1
        self._rest.skipped += not items
        for item in items:
            if isinstance(item, Post):
                self._posts.append(item)
            elif isinstance(item, Profile):
                self._profiles.append(item)
            elif isinstance(item, Unusable):
                self._rest.rejected.append(_rejected(self._source, position, item, shown))
                self._bytes += len(self._rest.rejected[-1].record)
            elif isinstance(item, Deletion):
                self._rest.deletions.append(item)
            else:
                self._rest.losses.append(item)
        self._pack_if_due()

    def add_rows(self, posts: list[twitter.Row], profiles: list[twitter.Row]) -> None:
        """Take records that each held one post."""
        self.records += len(posts)
        self._posts += posts
        self._profiles += profiles
        self._pack_if_due()

    def block(self) -> Block:
        self._pack()
        whole = Block.join([self._rest, *self._packed])
        return replace(whole, posts=whole.posts.combine_chunks())

    def _pack_if_due(self) -> None:
        # A huge text is packed at once, so that it counts towards the block's size.
        if len(self._posts) >= _ROWS_AT_ONCE or (self._posts and len(self._posts[-1][_TEXT]) > _HUGE_TEXT):
            self._pack()

    def _pack(self) -> None:
        posts = post_table(self._posts)
        self._packed.append(Block(posts, profiles=profile_table(self._profiles)))
        self._packed_posts += len(posts)
        self._bytes += posts.get_total_buffer_size()
        self._posts, self._profiles = [], []


def _blocks(opened: InputFile, found: Iterable[tuple[int, Sequence[Item], object]], block_rows: int) -> Iterator[Block]:
    collector = _Collector(opened)
    for position, items, shown in found:
        collector.add(position, items, shown)
        if not collector.room(block_rows):
            yield collector.block()
            collector = _Collector(opened)
    if collector.records:
        yield collector.block()


def _tweet_blocks(piece: Piece, block_rows: int) -> Iterator[Block]:
    """Read tweets many at a time, since the largest archives hold these. Any unusual line goes the usual way."""
    collector = _Collector(piece.opened)
    for positions, raws, problem in piece.opened.batches(min(_ROWS_AT_ONCE, block_rows), piece.start, piece.stop):
        if collector.room(block_rows) < len(raws):
            yield collector.block()
            collector = _Collector(piece.opened)
        lines, at = iter([] if problem else raws), 0
        while at < len(raws):
            posts, profiles = twitter.read_tweets(lines)
            collector.add_rows(posts, profiles)
            if (at := at + len(posts)) < len(raws):
                collector.add(positions[at], [problem] if problem else read_items(raws[at], piece.format), raws[at])
                at += 1
    if collector.records:
        yield collector.block()


def _rejected(opened: InputFile, position: int, problem: Unusable, shown: object) -> Rejected:
    record = shown[:KEPT_CHARACTERS].decode(errors="backslashreplace") if isinstance(shown, bytes) else str(shown)
    texts = (opened.place(position), str(problem), record[:KEPT_CHARACTERS].rstrip("\r\n"))
    return Rejected(*(text.encode(errors="backslashreplace").decode() for text in texts))


def _parquet_blocks(piece: Piece, layout: Layout, block_rows: int) -> Iterator[Block]:
    """Read a canonical table a column at a time, and only its odd rows one by one."""
    opened = piece.opened
    for first, table in parquet_batches(opened.file, layout.needed, block_rows, piece.start, piece.stop):
        if isinstance(table, Unusable):
            yield Block(rejected=[_rejected(opened, first, table, "")])
            continue
        posts, plain = plain_posts(table, layout) or (None, pa.repeat(False, len(table)))
        if posts is not None and pc.all(plain).as_py():
            yield Block(posts)
            continue
        plain = np.asarray(plain)
        odd, mended, collector = np.flatnonzero(~plain), [], _Collector(opened)
        for index, (row, shown) in zip(odd.tolist(), parquet_rows(table.take(odd)), strict=True):
            collector.add(first + index, items := _row_items(layout, row), shown)
            if isinstance(items[0], Post):
                mended.append(index)
        block = collector.block()
        if posts is not None:
            order = np.argsort(np.concatenate([np.flatnonzero(plain), mended]))
            block.posts = pa.concat_tables([posts.filter(plain), block.posts]).take(order)
        yield block
