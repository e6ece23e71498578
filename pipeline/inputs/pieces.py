"""Plan the reading of files as pieces that separate processes can take, and read one piece."""

import logging
import tempfile
from collections import Counter
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from functools import partial
from itertools import groupby, islice, pairwise

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from pipeline.config.reading import ReadOptions
from pipeline.inputs import parquet
from pipeline.inputs.paths import expand
from pipeline.inputs.roles import familiarity
from pipeline.inputs.sources import InputFile, open_source
from pipeline.inputs.survey import Survey, check_options, reconcile, survey
from pipeline.store import files
from policy_state.errors import EarshotError
from transforms.parse.layout import Layout
from transforms.parse.platforms.common import Item
from transforms.parse.problems import KEPT_CHARACTERS, MAX_RECORD_BYTES, MEGABYTE, Unusable
from transforms.parse.records import platforms_in, read_items
from transforms.posts import Block, Deletion, Loss, Post, Rejected, post_table

logger = logging.getLogger(__name__)

PIECE_BYTES = 32 * MEGABYTE
PARQUET_PIECE_BYTES = 4 * MEGABYTE  # about as many posts
_BLOCK_CHARACTERS = 64 * MEGABYTE  # ends a block early when its records are huge


@dataclass(frozen=True)
class Piece:
    path: str
    name: str  # of the file, as shown to users
    format: str
    size: int  # bytes on disk
    source: InputFile
    layout: Layout | None = None  # tables have one
    notes: tuple[str, ...] = ()
    start: int = 0  # a byte of JSON lines, or a row group of Parquet
    stop: int | None = None


def plan(paths: Sequence[str], options: ReadOptions, scratch: str) -> list[Piece]:
    """Recognise every file and cut the large ones. Keep `scratch` until the pieces are read."""
    check_options(options)
    sources = [
        open_source(file, options.encoding, partial(familiarity, given=options.columns))
        for file in expand(paths, scratch)
    ]
    found = [_platform(source, options) or survey(source, options) for source in sources]
    reconcile([table for table in found if isinstance(table, Survey)])
    pieces = []
    for source, known in zip(sources, found, strict=True):
        whole = Piece(source.file.path, source.file.name, _format(source, known), source.file.size, source)
        if isinstance(known, Survey):
            whole = replace(whole, layout=known.layout, notes=tuple(known.notes))
            for note in known.notes:
                logger.warning("%s", note if note.isprintable() else ascii(note))
        pieces += _cut(whole)
    return pieces


def _platform(source: InputFile, options: ReadOptions) -> str | None:
    """The platform whose records the file holds; None if it is a table."""
    if source.container in ("parquet", "delimited"):
        return None
    records = (raw for _, raw, problem in source.records() if problem is None and not raw.isspace())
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
        first = next((row for _, row, _ in source.rows() if isinstance(row, dict)), {})
        if all(name in first for name in options.columns.values() if name):
            return None
    return votes.most_common(1)[0][0]


def _format(source: InputFile, known: str | Survey) -> str:
    if isinstance(known, str):
        return known
    if source.container == "delimited":
        return "tsv" if source.dialect.separator == "\t" else "csv"
    return {"parquet": "parquet", "lines": "jsonl", "document": "json"}[source.container]


def _cut(whole: Piece) -> list[Piece]:
    cuts = [(0, 0)]  # where a piece starts, and how many bytes lie before it
    if whole.source.container == "parquet":
        passed = 0
        for group, size in enumerate(parquet.describe(whole.source.file)[1]):
            if passed - cuts[-1][1] >= PARQUET_PIECE_BYTES:
                cuts.append((group, passed))
            passed += size
    elif whole.source.cut_by_bytes:
        with files.open_bytes(whole.path) as file:
            for near in range(PIECE_BYTES, whole.size, PIECE_BYTES):
                file.seek(near)
                if file.readline(MAX_RECORD_BYTES).endswith(b"\n") and cuts[-1][0] < file.tell() < whole.size:
                    cuts.append((file.tell(), file.tell()))
    pieces = [replace(whole, start=a[0], stop=b[0], size=b[1] - a[1]) for a, b in pairwise(cuts)]
    return [*pieces, replace(whole, start=cuts[-1][0], size=whole.size - cuts[-1][1])]


def read_piece(piece: Piece, block_rows: int = 50_000) -> Iterator[Block]:
    """The piece's records in order, duplicates included."""
    if piece.layout and piece.source.container == "parquet":
        yield from _parquet_blocks(piece, piece.layout, block_rows)
    else:
        yield from _gather(
            piece.source, _row_items(piece, piece.layout) if piece.layout else _record_items(piece), block_rows
        )
    if piece.source.file.damage and piece.stop is None:
        yield Block(rejected=[Rejected(f"{piece.name}, the end", piece.source.file.damage, "")])


# Where a record is, one thing that it held (None if it held nothing), and what to show of it.
_Found = tuple[int, Item | None, object]


def _record_items(piece: Piece) -> Iterator[_Found]:
    for position, raw, problem in piece.source.records(piece.start, piece.stop):
        items: Sequence[Item | None] = [problem] if problem else read_items(raw, piece.format)
        for item in items or [None]:
            yield position, item, raw


def _row_items(piece: Piece, layout: Layout) -> Iterator[_Found]:
    for position, row, shown in piece.source.rows(layout.needed, piece.start, piece.stop):
        yield position, _post(layout, row) if isinstance(row, dict) else row, shown


def _post(layout: Layout, row: dict[str, object]) -> Post | Unusable:
    try:
        return layout.post(row)
    except Unusable as problem:
        return problem


def _gather(source: InputFile, found: Iterator[_Found], block_rows: int) -> Iterator[Block]:
    while True:
        block, posts = Block(), []
        count = characters = 0
        for position, item, shown in islice(found, block_rows):
            count += 1
            if isinstance(item, Post):
                posts.append(item)
                characters += len(item.text)
            elif isinstance(item, Unusable):
                block.rejected.append(_rejected(source, position, item, shown))
                characters += len(block.rejected[-1].record)
            elif isinstance(item, Deletion):
                block.deletions.append(item)
            elif isinstance(item, Loss):
                block.losses.append(item)
            else:
                block.skipped += 1
            if characters > _BLOCK_CHARACTERS:
                break
        if not count:
            return
        block.posts = post_table(posts)
        yield block


def _rejected(source: InputFile, position: int, problem: Unusable, shown: object) -> Rejected:
    record = shown[:KEPT_CHARACTERS].decode(errors="backslashreplace") if isinstance(shown, bytes) else str(shown)
    texts = (source.place(position), str(problem), record[:KEPT_CHARACTERS].rstrip("\r\n"))
    return Rejected(*(text.encode(errors="backslashreplace").decode() for text in texts))


def _parquet_blocks(piece: Piece, layout: Layout, block_rows: int) -> Iterator[Block]:
    source = piece.source
    for first, table in parquet.batches(source.file, layout.needed, block_rows, piece.start, piece.stop):
        if isinstance(table, Unusable):
            yield Block(rejected=[_rejected(source, first, table, "")])
            continue
        posts, plain = parquet.plain_posts(table, layout) or (None, pa.repeat(False, len(table)))
        if posts is not None and pc.all(plain).as_py():
            yield Block(posts)
            continue
        plain = np.asarray(plain)
        odd = np.flatnonzero(~plain)
        mended, rejected = {}, []
        for index, (row, shown) in zip(odd.tolist(), parquet.rows(table.take(odd)), strict=True):
            item = _post(layout, row) if isinstance(row, dict) else row
            if isinstance(item, Post):
                mended[index] = item
            else:
                rejected.append(_rejected(source, first + index, item, shown))
        kept = post_table(list(mended.values()))
        if posts is not None:
            order = np.argsort(np.concatenate([np.flatnonzero(plain), list(mended)]))
            kept = pa.concat_tables([posts.filter(plain), kept]).take(order)
        yield Block(kept, rejected)


def require_posts(name: str, posts: int, rest: Block) -> None:
    """Say why a file held nothing usable. `rest` needs only the first few of its rejected records."""
    if posts:
        return
    held = [
        f"{count:,} {what}"
        for count, what in [
            (len(rest.deletions), "deletion" + "s" * (len(rest.deletions) > 1)),
            (len(rest.losses), "notices of lost posts"),
            (rest.skipped, "skipped (empty rows, keep-alives, likes, errors)"),
        ]
        if count
    ]
    message = f"{name} holds no posts" + (f", only {' and '.join(held)}." if held else ".")
    if rest.rejected:
        reason = Counter(record.reason for record in rest.rejected).most_common(1)[0][0]
        place = next(record.place for record in rest.rejected if record.reason == reason)
        message += f" At {place.removeprefix(f'{name}, ')}: {reason}."
    raise EarshotError(message)


_REJECTS_TO_EXPLAIN = 20


def read_blocks(paths: Sequence[str], options: ReadOptions) -> Iterator[Block]:
    """Every block of every file, duplicates included. A file without a usable post is an error."""
    with tempfile.TemporaryDirectory(prefix="earshot-") as scratch:
        for _, block in read_pieces(plan(paths, options, scratch)):
            yield block


def read_pieces(pieces: Sequence[Piece]) -> Iterator[tuple[Piece, Block]]:
    for name, of_file in groupby(pieces, key=lambda piece: piece.name):
        posts, rest = 0, Block()
        for piece in of_file:
            for block in read_piece(piece):
                posts += len(block.posts)
                if not posts:
                    rest = Block.join([rest, block])
                    del rest.rejected[_REJECTS_TO_EXPLAIN:]
                yield piece, block
        require_posts(name, posts, rest)
