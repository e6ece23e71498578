"""Cut the files of posts into pieces that separate processes can read, and read a piece as blocks."""

import json
import logging
from collections import Counter
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from functools import partial
from itertools import islice, pairwise

import numpy as np
import pyarrow as pa

from pipeline.config.settings import ReadOptions
from pipeline.inputs.paths import expand
from pipeline.inputs.roles import NoPosts, NoTexts, familiarity
from pipeline.inputs.survey import FlattenedLayout, Survey, as_platform, check_options, settle_across, survey
from policy_state.errors import EarshotError
from transforms.parse import parquet
from transforms.parse.containers import InputFile, refuse_by_name
from transforms.parse.layout import Layout
from transforms.parse.platforms import Item, mastodon
from transforms.parse.platforms.canonical import NOTICES
from transforms.parse.problems import MAX_RECORD_BYTES, MEGABYTE, Unusable, expands_too_far
from transforms.parse.records import ROWS_AT_ONCE, BlockBuilder, platforms_in, read_items, rejected
from transforms.posts import Deletion, Parsed, Rejected

logger = logging.getLogger(__name__)

PIECE_BYTES = 32 * MEGABYTE
PARQUET_PIECE_BYTES = 4 * MEGABYTE  # about as many posts


@dataclass(frozen=True)
class Piece:
    """A part of one file, with all that is needed to read it in another process."""

    file: InputFile
    format: str  # the platform whose records it holds, or else its table's container
    layout: Layout | FlattenedLayout | None = None  # tables have one
    notes: Sequence[str] = ()
    start: int = 0  # a byte of JSON lines, or a row group of Parquet
    stop: int | None = None
    size: int = 0  # bytes on disk


def plan(paths: Sequence[str], options: ReadOptions, scratch: str) -> list[Piece]:
    """Recognise every file and cut the large ones. Keep `scratch` until the pieces are read."""
    check_options(options)
    found, passed_over = _recognise_all(expand(paths, scratch), options)
    settle_across([each for each in found if isinstance(each, Survey)])
    wholes = [Piece(it.file, it.file.format, it.layout, it.notes) if isinstance(it, Survey) else it for it in found]
    wholes[:1] = [replace(first, notes=[*passed_over, *first.notes]) for first in wholes[:1]]
    warn([note for whole in wholes for note in whole.notes])
    return [piece for whole in wholes for piece in _cut(whole)]


def warn(notes: Sequence[str]) -> None:
    """Log notes that quote a user's file, whose control characters must not reach the terminal."""
    for note in notes:
        logger.warning("%s", note if note.isprintable() else ascii(note))


def _recognise_all(inputs: Sequence[InputFile], options: ReadOptions) -> tuple[list[Piece | Survey], list[str]]:
    """Recognise each file, and say which were passed over: what a tool keeps beside its posts, such as its query."""
    found: list[Piece | Survey] = []
    refused: list[tuple[InputFile, EarshotError]] = []
    for file in inputs:
        try:
            found.append(_recognise(file, options))
        except NoPosts as error:
            if not (file.workbook or (file.among and isinstance(error, NoTexts))):
                raise
            refused.append((file, error))
    notes = []
    for file, reason in refused:
        if not any(each.file.among == file.among for each in found):
            raise reason
        sheet = f"the sheet {file.name!r}: it has no columns of posts."
        notes.append(f"Passing over {sheet}" if file.workbook else f"Passing over a file: {reason}")
    # Spark and a run's own folder may have parts with no rows.
    filled = [it for it in found if it.file.container != "parquet" or next(it.file.rows(it.file.columns[:1]), None)]
    kept = {it.file.path for it in filled or found}  # the others' damage would not be counted
    return filled or found, notes + [f"{it.name}: {it.damage}." for it in inputs if it.damage and it.path not in kept]


def _recognise(file: InputFile, options: ReadOptions) -> Piece | Survey:
    """The whole file as one piece; or, for a table that other tables may bear on, what is known of it so far."""
    file = file.recognised(options.encoding, partial(familiarity, given=options.columns))
    try:
        if platform := _platform(file, options):
            return Piece(file, platform)
        return Piece(file, file.format, layout) if (layout := as_platform(file, options)) else survey(file, options)
    except EarshotError:
        refuse_by_name(file.head(), file.name)
        raise


def _platform(file: InputFile, options: ReadOptions) -> str | None:
    """The platform whose records the file holds; None if it is a table."""
    if file.container in ("parquet", "delimited"):
        return None
    records = (raw for _, raw, problem in file.records() if problem is None and not raw.isspace())
    votes: Counter[str] = Counter()
    size = 0
    for raw in islice(records, 1000):
        votes.update(platforms_in(raw))
        if (size := size + len(raw)) > MEGABYTE:
            break
    # A stray notice does not make a table a platform's file, nor do a few unknown objects do the reverse.
    rows = votes.pop("table", 0)
    if 3 * votes.total() <= rows:
        return None
    if any(options.columns.values()):  # naming fields that the records have asks for them to be read as a table
        first = next((row for _, row, _ in file.rows() if isinstance(row, dict)), {})
        if all(name in first for name in options.columns.values() if name):
            return None
    return votes.most_common(1)[0][0]


def _cut(whole: Piece) -> list[Piece]:
    cuts, file, passed = [(0, 0)], whole.file, 0  # a cut is where a piece starts, and how many bytes lie before it
    for group, size in enumerate(file.groups):
        if passed - cuts[-1][1] >= PARQUET_PIECE_BYTES:
            cuts.append((group, passed))
        passed += size
    if file.cut_by_bytes:
        with file.open() as stream:
            for near in range(PIECE_BYTES, file.size, PIECE_BYTES):
                stream.seek(near)
                if stream.readline(MAX_RECORD_BYTES).endswith(b"\n") and cuts[-1][0] < stream.tell() < file.size:
                    cuts.append((stream.tell(), stream.tell()))
    pieces = [replace(whole, start=a[0], stop=b[0], size=b[1] - a[1]) for a, b in pairwise(cuts)]
    return [*pieces, replace(whole, start=cuts[-1][0], size=file.size - cuts[-1][1])]


def read_piece(piece: Piece, block_rows: int = 50_000) -> Iterator[Parsed]:
    """The piece's records in order, duplicates included. Every record is accounted for."""
    file, layout, room = piece.file, piece.layout, piece.file.room
    if isinstance(layout, Layout) and layout.canonical and file.container == "parquet":
        blocks = _parquet_blocks(piece, layout, block_rows)
    else:
        blocks = _table_blocks(piece, layout, block_rows) if layout else _json_blocks(piece, block_rows)
    for block in blocks:
        room -= block.posts.nbytes + sum(len(each.record) for each in block.rejected)
        if room < 0:
            raise expands_too_far(file.name)
        yield block
    if file.damage and piece.stop is None:
        yield Parsed(rejected=[Rejected(f"{file.name}, the end", file.damage, "")])


def _row_items(layout: Layout | FlattenedLayout, row: dict[str, object] | Unusable | None) -> Sequence[Item]:
    if not isinstance(row, dict):
        return [row] if row else []
    if len(row) == 1 and isinstance(layout, Layout) and row.keys() <= NOTICES:  # as a connector writes among its posts
        return list(map(layout.with_account, read_items(json.dumps(row).encode())))
    return layout.items(row)


def _table_blocks(piece: Piece, layout: Layout | FlattenedLayout, block_rows: int) -> Iterator[Parsed]:
    builder = BlockBuilder()
    for position, row, shown in piece.file.rows(layout.needed, piece.start, piece.stop):
        builder.add(position, _row_items(layout, row), shown)
        if not builder.room(block_rows):
            yield builder.block(piece.file.place)
            builder = BlockBuilder()
    if builder.records:
        yield builder.block(piece.file.place)


def _json_blocks(piece: Piece, block_rows: int) -> Iterator[Parsed]:
    builder = BlockBuilder()
    for positions, raws, problem in piece.file.batches(min(ROWS_AT_ONCE, block_rows), piece.start, piece.stop):
        if builder.room(block_rows) < len(raws):
            yield builder.block(piece.file.place)
            builder = BlockBuilder()
        if problem:
            builder.add(positions[0], [problem], raws[0])
        else:
            builder.read(positions, raws, piece.format)
    if builder.records:
        yield builder.block(piece.file.place)


def _parquet_blocks(piece: Piece, layout: Layout, block_rows: int) -> Iterator[Parsed]:
    """Read a canonical table a column at a time, and only its odd rows one by one."""
    for first, table in piece.file.tables(layout.needed, block_rows, piece.start, piece.stop):
        if isinstance(table, Unusable):
            yield Parsed(rejected=[rejected(piece.file.place(first), table, "")])
            continue
        posts, is_plain = parquet.plain_posts(table, layout)
        if is_plain.all():
            yield Parsed(posts)
            continue
        odd, builder = np.flatnonzero(~is_plain), BlockBuilder()
        for index, (row, shown) in zip(odd.tolist(), parquet.rows(table.take(odd)), strict=True):
            builder.add(first + index, _row_items(layout, row), shown)
        block = builder.block(piece.file.place)
        order = np.argsort(np.concatenate([first + np.flatnonzero(is_plain), builder.origins]))
        yield replace(block, posts=pa.concat_tables([posts, block.posts]).take(order))


def by_server(deletions: list[Deletion], pieces: Sequence[Piece]) -> list[Deletion]:
    """The deletions of some pieces, each kept to its own server where servers number their posts alike."""
    parts = [(piece.format, piece.file.name, partial(read_piece, piece)) for piece in pieces]
    return mastodon.keep_to_servers(deletions, parts)
