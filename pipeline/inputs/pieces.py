"""Recognise files, and cut them into pieces that separate processes can read."""

import logging
from collections import Counter
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass, replace
from functools import partial
from itertools import islice, pairwise

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from pipeline.config.settings import ReadOptions
from pipeline.inputs.containers import (
    InputFile,
    open_input,
    parquet_batches,
    parquet_rows,
    plain_posts,
)
from pipeline.inputs.paths import File, expand
from pipeline.inputs.roles import NoPosts, NoTexts, familiarity
from pipeline.inputs.survey import Rebuilt, Survey, as_platform, check_options, reconcile, survey
from pipeline.store import files
from policy_state.errors import EarshotError
from transforms.parse.layout import Layout
from transforms.parse.platforms import Item
from transforms.parse.problems import MAX_RECORD_BYTES, MEGABYTE, Unusable, expands_too_far
from transforms.parse.records import ROWS_AT_ONCE, BlockBuilder, platforms_in, rejected
from transforms.parse.tables import refuse_by_name
from transforms.posts import Parsed, Post, Rejected

logger = logging.getLogger(__name__)

PIECE_BYTES = 32 * MEGABYTE
PARQUET_PIECE_BYTES = 4 * MEGABYTE  # about as many posts


@dataclass(frozen=True)
class Piece:
    """A part of one file, with all that is needed to read it in another process."""

    path: str
    name: str  # of the file, as shown to users
    format: str
    size: int  # bytes on disk
    opened: InputFile
    layout: Layout | Rebuilt | None = None  # tables have one
    notes: tuple[str, ...] = ()
    start: int = 0  # a byte of JSON lines, or a row group of Parquet
    stop: int | None = None


def plan(paths: Sequence[str], options: ReadOptions, scratch: str) -> list[Piece]:
    """Recognise every file and cut the large ones. Keep `scratch` until the pieces are read."""
    check_options(options)
    found, passed_over = _recognise_all(expand(paths, scratch), options)
    reconcile([known for _, known in found if isinstance(known, Survey)])
    pieces: list[Piece] = []
    for opened, known in found:
        whole = Piece(opened.file.path, opened.file.name, _format(opened, known), opened.file.size, opened)
        if isinstance(known, Rebuilt):
            whole = replace(whole, layout=known)
        elif isinstance(known, Survey):
            whole = replace(whole, layout=known.layout, notes=tuple(known.notes))
        if not pieces:
            whole = replace(whole, notes=(*passed_over, *whole.notes))
        for note in whole.notes:
            logger.warning("%s", note if note.isprintable() else ascii(note))
        pieces += _cut(whole)
    return pieces


# A file, and the platform whose records it holds or else what is known of its table.
_Recognised = tuple[InputFile, str | Rebuilt | Survey]


def _recognise_all(inputs: Sequence[File], options: ReadOptions) -> tuple[list[_Recognised], list[str]]:
    """Recognise each file, and say which were passed over: what a tool keeps beside its posts, such as its query."""
    found: list[_Recognised] = []
    refused: list[tuple[File, EarshotError]] = []
    for file in inputs:
        try:
            found.append(_recognise(file, options))
        except NoPosts as error:
            if not (file.workbook or (file.among and isinstance(error, NoTexts))):
                raise
            refused.append((file, error))
    notes = []
    for file, reason in refused:
        if not any(each.file.among == file.among for each, _ in found):
            raise reason
        sheet = f"the sheet {file.name!r}: it has no columns of posts."
        notes.append(f"Passing over {sheet}" if file.workbook else f"Passing over a file: {reason}")
    filled = [each for each in found if each[0].container != "parquet" or next(each[0].rows(each[0].columns[:1]), None)]
    return filled or found, notes


def _recognise(file: File, options: ReadOptions) -> _Recognised:
    opened = open_input(file, options.encoding, partial(familiarity, given=options.columns))
    try:
        return opened, _platform(opened, options) or as_platform(opened, options) or survey(opened, options)
    except EarshotError:
        refuse_by_name(opened.head(), file.name)
        raise


def _platform(opened: InputFile, options: ReadOptions) -> str | None:
    """The platform whose records the file holds; None if it is a table."""
    if opened.container in ("parquet", "delimited"):
        return None
    records = (raw for _, raw, problem in opened.records() if problem is None and not raw.isspace())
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
        first = next((row for _, row, _ in opened.rows() if isinstance(row, dict)), {})
        if all(name in first for name in options.columns.values() if name):
            return None
    return votes.most_common(1)[0][0]


def _format(opened: InputFile, known: str | Rebuilt | Survey) -> str:
    if isinstance(known, str):
        return known
    if opened.file.workbook:
        return "workbook"
    if opened.container == "delimited":
        return "tsv" if opened.dialect.separator == "\t" else "csv"
    return {"parquet": "parquet", "lines": "jsonl", "document": "json"}[opened.container]


def _cut(whole: Piece) -> list[Piece]:
    cuts = [(0, 0)]  # where a piece starts, and how many bytes lie before it
    if whole.opened.container == "parquet":
        passed = 0
        for group, size in enumerate(whole.opened.groups):
            if passed - cuts[-1][1] >= PARQUET_PIECE_BYTES:
                cuts.append((group, passed))
            passed += size
    elif whole.opened.cut_by_bytes:
        with files.open_bytes(whole.path) as file:
            for near in range(PIECE_BYTES, whole.size, PIECE_BYTES):
                file.seek(near)
                if file.readline(MAX_RECORD_BYTES).endswith(b"\n") and cuts[-1][0] < file.tell() < whole.size:
                    cuts.append((file.tell(), file.tell()))
    pieces = [replace(whole, start=a[0], stop=b[0], size=b[1] - a[1]) for a, b in pairwise(cuts)]
    return [*pieces, replace(whole, start=cuts[-1][0], size=whole.size - cuts[-1][1])]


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
