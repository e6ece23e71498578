"""What `earshot inspect` and `earshot convert` do: read files, drop duplicates, and account for every record.

The posts wait on disk, so memory grows only by a hash and a time for each, and by the accounts.
"""

import hashlib
import os
import tempfile
from collections import Counter
from collections.abc import Callable, Iterator, Sequence
from datetime import datetime
from typing import BinaryIO

import msgspec
import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
import pyarrow.parquet as pq
from numpy.typing import NDArray

from pipeline.config.reading import ReadOptions
from pipeline.inputs.pieces import Piece, plan, read_pieces
from pipeline.store import files
from pipeline.store.deletions import deleted_by
from pipeline.store.tables import table_of
from policy_state.errors import EarshotError
from transforms.posts import KINDS, POSTS, Block, Deletion

ShowProgress = Callable[[dict[str, float]], None]

_EXAMPLES = 5


class FileReport(msgspec.Struct):
    name: str
    format: str
    columns: dict[str, str]  # for a table, the column taken for each part of a post
    notes: list[str]
    posts: int = 0  # duplicates included
    rejected: int = 0


class Example(msgspec.Struct):
    place: str
    reason: str


class Inspection(msgspec.Struct):
    format_version: int = 1
    format: str = ""  # several are joined by commas
    posts: int = 0  # distinct
    accounts: int = 0  # that wrote one
    duplicates: int = 0
    rejected: int = 0
    first: datetime | None = None
    last: datetime | None = None
    kinds: dict[str, int] = msgspec.field(default_factory=lambda: dict.fromkeys(KINDS, 0))
    without_target: int = 0  # reposts and replies that do not say of whom
    deletions: int = 0
    deleted_posts: int = 0  # of `posts`, those that a deletion names, and reposts of them
    losses: int = 0
    skipped: int = 0
    first_rejected: list[Example] = []
    files: list[FileReport] = []


def inspect(paths: Sequence[str], options: ReadOptions, show: ShowProgress = lambda done: None) -> Inspection:
    report = Inspection()
    for _ in _distinct(paths, options, report, show, with_text=False):
        pass
    return report


def convert(
    paths: Sequence[str],
    options: ReadOptions,
    out: str,
    *,
    overwrite: bool = False,
    drop_deleted: bool = False,
    show: ShowProgress = lambda done: None,
) -> Inspection:
    """Write the distinct posts, in the order read, as canonical Parquet or JSON lines."""
    if not out.lower().endswith((".parquet", ".jsonl")) or os.path.isdir(out):
        raise EarshotError(f"--out {out}: name a file that ends in .parquet or .jsonl.")
    if files.exists(out) and not overwrite:
        raise EarshotError(f"{out} already exists. Choose another --out, or pass --overwrite.")
    report = Inspection()
    found = _distinct(paths, options, report, show, with_text=True)
    tables = (posts.filter(~deleted) if drop_deleted else posts for posts, deleted in found)
    with files.replacing(out) as file:
        (_write_parquet if out.lower().endswith(".parquet") else _write_lines)(tables, file)
    return report


def _distinct(
    paths: Sequence[str], options: ReadOptions, report: Inspection, show: ShowProgress, *, with_text: bool
) -> Iterator[tuple[pa.Table, pc.Expression]]:
    """The earliest copy of each post, and what picks the deleted ones. Fills in `report` on the way."""
    schema = POSTS if with_text else POSTS.remove(POSTS.get_field_index("text"))
    keys = []
    deletions: list[Deletion] = []
    with tempfile.TemporaryDirectory(prefix="earshot-") as scratch:
        spill = os.path.join(scratch, "posts.arrow")
        with pa.ipc.new_stream(spill, schema) as writer:
            for block in _counted(plan(paths, options, scratch), report, show):
                writer.write_table(block.posts.select(schema.names).combine_chunks())
                keys.append(_keys(block.posts))
                deletions += block.deletions
        keep = _earliest(keys)
        report.duplicates = int(len(keep) - keep.sum())
        deleted = deleted_by(table_of("deletions", deletions))
        authors: set[str] = set()
        with pa.OSFile(spill) as file:
            for batch in pa.ipc.open_stream(file):
                posts, keep = pa.Table.from_batches([batch]).filter(keep[: len(batch)]), keep[len(batch) :]
                if len(posts):
                    authors.update(posts["author"].unique().to_pylist())
                    _add_up(report, posts, deleted)
                    yield posts, deleted
        report.accounts = len(authors)


def _counted(pieces: Sequence[Piece], report: Inspection, show: ShowProgress) -> Iterator[Block]:
    report.format = ",".join(sorted({piece.format for piece in pieces}))
    done, total, current = 0, sum(piece.size for piece in pieces), None
    for piece, block in read_pieces(pieces):
        if piece is not current:
            show({"reading": done / total})
            done, current = done + piece.size, piece
        if not report.files or report.files[-1].name != piece.name:
            columns = dict(piece.layout.columns) if piece.layout else {}
            report.files.append(FileReport(piece.name, piece.format, columns, list(piece.notes)))
        report.files[-1].posts += len(block.posts)
        report.files[-1].rejected += len(block.rejected)
        report.rejected += len(block.rejected)
        report.deletions += len(block.deletions)
        report.losses += len(block.losses)
        report.skipped += block.skipped
        room = _EXAMPLES - len(report.first_rejected)
        report.first_rejected += [Example(record.place, record.reason) for record in block.rejected[:room]]
        yield block


def _keys(posts: pa.Table) -> NDArray[np.int64]:
    """Each post's time, then its id as a hash of two words: too wide for two ids ever to share one."""
    ids = posts["id"].cast(pa.binary()).to_pylist()
    hashes = np.frombuffer(b"".join([hashlib.blake2s(post_id, digest_size=16).digest() for post_id in ids]), np.int64)
    return np.vstack([posts["time"].cast(pa.int64()).to_numpy(), hashes[::2], hashes[1::2]])


def _earliest(parts: list[NDArray[np.int64]]) -> NDArray[np.bool_]:
    keys = np.hstack(parts)
    parts.clear()
    order = np.lexsort(keys)
    keep = np.zeros(len(order), bool)
    keep[order[0]] = True
    for word in keys[1:]:
        keep[order[1:]] |= np.diff(word[order]) != 0
    return keep


def _add_up(report: Inspection, posts: pa.Table, deleted: pc.Expression) -> None:
    report.posts += len(posts)
    report.deleted_posts += len(posts.filter(deleted))
    for kind, count in Counter(posts["kind"].to_pylist()).items():
        report.kinds[kind] += count
    report.without_target += posts.filter(pc.field("kind") != "post")["target"].null_count
    span = pc.min_max(posts["time"]).as_py()
    report.first = min(report.first or span["min"], span["min"])
    report.last = max(report.last or span["max"], span["max"])


def _write_parquet(tables: Iterator[pa.Table], file: BinaryIO) -> None:
    with pq.ParquetWriter(file, POSTS, compression="zstd") as writer:
        for table in tables:
            writer.write_table(table)


def _write_lines(tables: Iterator[pa.Table], file: BinaryIO) -> None:
    encoder = msgspec.json.Encoder()
    for table in tables:
        file.write(encoder.encode_lines(table.to_pylist()))
