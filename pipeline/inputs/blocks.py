"""Read one piece of a file as blocks, in which every record is accounted for."""

from collections.abc import Iterable, Iterator, Sequence

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from pipeline.inputs.containers import InputFile, parquet_batches, parquet_rows, plain_posts
from pipeline.inputs.pieces import Piece
from pipeline.inputs.survey import Rebuilt
from transforms.parse.batches import ROWS_AT_ONCE, BlockBuilder, rejected
from transforms.parse.layout import Layout
from transforms.parse.platforms.common import Item
from transforms.parse.problems import Unusable, expands_too_far
from transforms.posts import Parsed, Post, Rejected


def read_piece(piece: Piece, block_rows: int = 50_000) -> Iterator[Parsed]:
    """The piece's records in order, duplicates included."""
    room = piece.opened.file.room
    for block in _read(piece, block_rows):
        room -= block.posts.nbytes + sum(len(each.record) for each in block.rejected)
        if room < 0:
            raise expands_too_far(piece.name)
        yield block


def _read(piece: Piece, block_rows: int) -> Iterator[Parsed]:
    opened, layout = piece.opened, piece.layout
    if isinstance(layout, Layout) and layout.canonical and opened.container == "parquet":
        yield from _parquet_blocks(piece, layout, block_rows)
    elif layout:
        rows = opened.rows(layout.needed, piece.start, piece.stop)
        yield from _blocks(opened, ((at, _row_items(layout, row), shown) for at, row, shown in rows), block_rows)
    else:
        yield from _json_blocks(piece, block_rows)
    if opened.file.damage and piece.stop is None:
        yield Parsed(rejected=[Rejected(f"{piece.name}, the end", opened.file.damage, "")])


def _row_items(layout: Layout | Rebuilt, row: dict[str, object] | Unusable | None) -> Sequence[Item]:
    return layout.items(row) if isinstance(row, dict) else [row] if row else []


def _blocks(
    opened: InputFile, found: Iterable[tuple[int, Sequence[Item], object]], block_rows: int
) -> Iterator[Parsed]:
    builder = BlockBuilder()
    for position, items, shown in found:
        builder.add(position, items, shown)
        if not builder.room(block_rows):
            yield builder.block(opened.place)
            builder = BlockBuilder()
    if builder.records:
        yield builder.block(opened.place)


def _json_blocks(piece: Piece, block_rows: int) -> Iterator[Parsed]:
    opened, builder = piece.opened, BlockBuilder()
    for positions, raws, problem in opened.batches(min(ROWS_AT_ONCE, block_rows), piece.start, piece.stop):
        if builder.room(block_rows) < len(raws):
            yield builder.block(opened.place)
            builder = BlockBuilder()
        if problem:
            builder.add(positions[0], [problem], raws[0])
        else:
            builder.read(positions, raws, piece.format)
    if builder.records:
        yield builder.block(opened.place)


def _parquet_blocks(piece: Piece, layout: Layout, block_rows: int) -> Iterator[Parsed]:
    """Read a canonical table a column at a time, and only its odd rows one by one."""
    opened = piece.opened
    for first, table in parquet_batches(opened.file, layout.needed, block_rows, piece.start, piece.stop):
        if isinstance(table, Unusable):
            yield Parsed(rejected=[rejected(opened.place(first), table, "")])
            continue
        posts, plain = plain_posts(table, layout) or (None, pa.repeat(False, len(table)))
        if posts is not None and pc.all(plain).as_py():
            yield Parsed(posts)
            continue
        plain = np.asarray(plain)
        odd, mended, builder = np.flatnonzero(~plain), [], BlockBuilder()
        for index, (row, shown) in zip(odd.tolist(), parquet_rows(table.take(odd)), strict=True):
            builder.add(first + index, items := _row_items(layout, row), shown)
            if isinstance(items[0], Post):
                mended.append(index)
        block = builder.block(opened.place)
        if posts is not None:
            order = np.argsort(np.concatenate([np.flatnonzero(plain), mended]))
            block.posts = pa.concat_tables([posts.filter(plain), block.posts]).take(order)
        yield block
