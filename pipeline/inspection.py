"""What `earshot inspect` and `earshot convert` do: read files, drop duplicates, and account for every record.

The posts wait on disk, so memory grows only by a hash and a time for each, and by the accounts.
"""

import hashlib
import os
import tempfile
import uuid
from collections import Counter
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from datetime import datetime
from pathlib import Path

import msgspec
import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
import pyarrow.parquet as pq
from numpy.typing import NDArray

from policy_state.errors import EarshotError
from transforms import files
from transforms.posts import KINDS, POSTS, Block
from transforms.readers.options import ReadOptions
from transforms.readers.pieces import Piece, plan
from transforms.readers.stream import read_pieces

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
    deleted_posts: int = 0  # of `posts`, those that a deletion names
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
    tables = (posts.filter(pc.invert(deleted)) if drop_deleted else posts for posts, deleted in found)
    with _replacing(out) as partial:
        (_write_parquet if out.lower().endswith(".parquet") else _write_lines)(tables, partial)
    return report


def _distinct(
    paths: Sequence[str], options: ReadOptions, report: Inspection, show: ShowProgress, *, with_text: bool
) -> Iterator[tuple[pa.Table, pa.ChunkedArray]]:
    """The earliest copy of each post, and which of them were deleted. Fills in `report` on the way."""
    schema = POSTS if with_text else POSTS.remove(POSTS.get_field_index("text"))
    keys = []
    deleted_ids: set[str] = set()
    deleted_accounts: set[str | None] = set()
    with tempfile.TemporaryDirectory(prefix="earshot-") as scratch:
        spill = os.path.join(scratch, "posts.arrow")
        with pa.ipc.new_stream(spill, schema) as writer:
            for block in _counted(plan(paths, options, scratch), report, show):
                writer.write_table(block.posts.select(schema.names).combine_chunks())
                keys.append(_keys(block.posts))
                deleted_ids.update(deletion.id for deletion in block.deletions if deletion.id)
                deleted_accounts.update(deletion.account for deletion in block.deletions if not deletion.id)
        keep = _earliest(keys)
        report.duplicates = int(len(keep) - keep.sum())
        gone_ids, gone_accounts = (pa.array(list(gone), pa.string()) for gone in (deleted_ids, deleted_accounts))
        authors: set[str] = set()
        with pa.OSFile(spill) as file:
            for batch in pa.ipc.open_stream(file):
                posts, keep = pa.Table.from_batches([batch]).filter(keep[: len(batch)]), keep[len(batch) :]
                if len(posts):
                    deleted = pc.or_(pc.is_in(posts["id"], gone_ids), pc.is_in(posts["author"], gone_accounts))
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


def _add_up(report: Inspection, posts: pa.Table, deleted: pa.ChunkedArray) -> None:
    report.posts += len(posts)
    report.deleted_posts += pc.sum(deleted).as_py()
    for kind, count in Counter(posts["kind"].to_pylist()).items():
        report.kinds[kind] += count
    report.without_target += posts.filter(pc.field("kind") != "post")["target"].null_count
    span = pc.min_max(posts["time"]).as_py()
    report.first = min(report.first or span["min"], span["min"])
    report.last = max(report.last or span["max"], span["max"])


def _write_parquet(tables: Iterator[pa.Table], path: str) -> None:
    with pq.ParquetWriter(path, POSTS, compression="zstd") as writer:
        for table in tables:
            writer.write_table(table)


def _write_lines(tables: Iterator[pa.Table], path: str) -> None:
    encoder = msgspec.json.Encoder()
    with open(path, "wb") as file:
        for table in tables:
            file.write(encoder.encode_lines(table.to_pylist()))


@contextmanager
def _replacing(out: str) -> Iterator[str]:
    """A local path to write, which becomes `out` only once it is whole."""
    remote = files.is_remote(out)
    folder = Path(tempfile.gettempdir()) if remote else Path(out).parent
    folder.mkdir(parents=True, exist_ok=True)
    partial = folder / f".earshot-{uuid.uuid4().hex}.tmp"
    try:
        yield str(partial)
        with partial.open("r+b") as file:
            if remote:
                files.write(out, file.read())
                return
            os.fsync(file.fileno())
        partial.replace(out)
    finally:
        partial.unlink(missing_ok=True)
