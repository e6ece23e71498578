"""Change a run's tables and its summary at one stroke.

A change writes its new files to .staged/, then replaces files.json, and then moves the files into place. Replacing
files.json is the commit: a kill before it changes nothing, and after it the next holder of the lock does the moves.

A live table stays compact because its last file is replaced by one with the new rows added, until that file is full.
No row ever moves to another file, so a program that reads the folder as it is cannot meet a row twice.
"""

import logging
import time
import uuid
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import ExitStack, contextmanager, suppress
from hashlib import sha256
from itertools import accumulate

import msgspec
import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
import pyarrow.parquet as pq
from msgspec.structs import asdict

from pipeline.store import files, upgrade
from pipeline.store.index import INDEXED, keys_of, read_index
from pipeline.store.manifest import (
    FORMAT_VERSION,
    MANIFEST,
    SCHEMA_FILE,
    STAGED,
    SUMMARY,
    Damaged,
    ListedFile,
    Manifest,
    Part,
    Summary,
    read_manifest,
    read_part,
    read_summary,
)
from pipeline.store.orders import order_names
from pipeline.store.tables import TABLES, conform, in_batches
from policy_state.arrays import Bools, Hashes
from transforms.posts import MICROSECONDS

_log = logging.getLogger(__name__)

OUTBOX = "outbox"  # lists of the ids of posts that came, went or changed, until they are published as events
_EVENTS_MARKER = "connector/events.json"
# A file is full at either limit. They bound the cost of a commit and of a deletion, which each rewrite one file.
FULL_ROWS, FULL_BYTES = 50_000, 16 << 20
# New rows get a row group of their own, so the earlier ones keep their bytes. DuckDB opens a file once for its footer
# and again for its rows, and so survives a replacement in between. Small groups are slow, so now and then they join.
_MOST_GROUPS = 32


@contextmanager
def locked(run: str) -> Iterator[None]:
    """Hold the run's lock, having finished what a killed writer committed and dropped what it did not."""
    with files.hold_lock(files.join(run, ".lock")) as is_first:
        if is_first and files.names(files.join(run, STAGED), hidden=True):
            _finish(run, read_manifest(run) if files.exists(files.join(run, MANIFEST)) else None)
        yield


@contextmanager
def changing(run: str, manifest: Manifest | None = None) -> Iterator["Change"]:
    """Commit a change when the block ends well. `manifest` is for a run that is new, or has lost its own."""
    with locked(run):
        if manifest is None:
            manifest = read_manifest(run)
            # They differ only in a copy that was made during a commit, and the manifest is what lists the tables.
            if (summary := read_summary(run)).last_window == manifest.summary.last_window:
                manifest.summary = summary
        if manifest.format_version < FORMAT_VERSION:
            upgrade.to_today(Change(run, manifest))
        change = Change(run, manifest)
        with change.until_committed:
            yield change
            change.commit()


class Change:
    """The files that one commit writes and removes. What it reads includes its own writes."""

    def __init__(self, run: str, manifest: Manifest) -> None:
        self.run, self.manifest = run, manifest
        manifest.moves, manifest.removals = {}, []
        self.until_committed = ExitStack()
        self.removed_texts: list[str] = []  # of posts other than reposts
        self._touched: list[str] = []  # ids of posts

    @property
    def summary(self) -> Summary:
        return self.manifest.summary

    def read(self, part: Part, columns: Sequence[str] | None = None) -> pa.Table:
        return read_part(self.run, self.manifest, part, columns)

    def write(self, path: str, data: bytes) -> ListedFile:
        """Give any file of the run new content."""
        self.manifest.moves[path] = name = uuid.uuid4().hex
        files.write(files.join(self.run, STAGED, name), data)
        return ListedFile(path=path, size=len(data), sha256=sha256(data).hexdigest())

    def remove(self, path: str) -> None:
        self.manifest.removals.append(path)

    def write_schemas(self) -> None:
        for table, schema in TABLES.items():
            self.write(f"{table}/{SCHEMA_FILE}", _parquet(schema.empty_table(), [0]))

    def put(self, table: str, name: str, rows: pa.Table) -> None:
        """Store rows as a file of their own, in place of any of the same name."""
        rows = conform(table, rows)
        self._store(f"{table}/{name}.parquet", rows, self._index_of(table, rows))
        self.manifest.tables[table].sort(key=lambda part: part.path)

    def extend(self, table: str, rows: pa.Table, window: int | None = None, more_keys: Hashes | None = None) -> None:
        """Add rows at a table's end. If they begin a file, it is named after `window`."""
        if not (len(rows) or (more_keys is not None and len(more_keys))):
            return
        rows, parts = conform(table, rows), self.manifest.tables[table]
        index = self._index_of(table, rows)
        if index is not None and more_keys is not None:
            index = np.union1d(index, more_keys)
        if table == "posts":
            self._touched += rows["id"].to_pylist()
        # Adding rewrites the file, which does not pay if the file and the rows are each worth a file of their own.
        is_large = rows.nbytes >= FULL_BYTES // 4
        if parts and not (last := parts[-1]).is_full and not (is_large and 2 * (last.rows or 0) >= len(rows)):
            try:
                joined = pa.concat_tables([self.read(last), rows])
                index = None if index is None else np.union1d(index, read_index(self.run, self.manifest, last))
                groups = [*last.groups, len(rows)] if len(last.groups) < _MOST_GROUPS else None
                self._store(last.path, joined, index, groups=groups)
                return
            except Damaged as error:
                _log.warning("%s New rows go to another file.", error)
        self._store(self._new_path(table, window), rows, index)

    def refill(self, table: str, pieces: Iterable[pa.Table], window: int) -> None:
        """Store rows that the run already held in as few new files as will take them, at the table's end."""
        for rows in in_batches(pieces, FULL_ROWS, FULL_BYTES):
            self._store(self._new_path(table, window), rows, self._index_of(table, rows))

    def replace(self, part: Part, rows: pa.Table) -> None:
        """Give a file other rows, whether or not it can be read. Its index keeps the keys that it had."""
        index = self._index_of(part.table, rows)
        with suppress(Damaged):
            index = index if index is None else np.union1d(index, read_index(self.run, self.manifest, part))
        self._store(part.path, rows, index, replacing=part)

    def rewrite(self, part: Part, edit: Callable[[pa.Table], pa.Table]) -> tuple[pa.Table, int]:
        """Replace a file's rows by what `edit` leaves of them. Returns the rows removed, and how many were edited.

        `edit` must keep the rows in order, and pass on a column that it does not know.
        """
        before = self.read(part)
        after = edit(before.append_column("position", pa.array(np.arange(len(before)))))
        positions, after = after["position"].to_numpy(), after.drop_columns("position")
        removed = before.take(np.setdiff1d(np.arange(len(before)), positions))
        edited = after.filter(_differing(before.take(positions) if len(removed) else before, after))
        if len(removed) or len(edited):
            self._store(part.path, after, None, replacing=part)
            if part.table == "posts":
                self._touched += removed["id"].to_pylist() + edited["id"].to_pylist()
                self.removed_texts += removed.filter(pc.field("kind") != "repost")["text"].drop_null().to_pylist()
        return removed, len(edited)

    def reindex(self, part: Part) -> None:
        """Write a file's index again."""
        index = read_index(self.run, self.manifest, part)
        self._list(msgspec.structs.replace(part, index=self._write_index(part.path, index)))

    def commit(self) -> None:
        if self._touched and files.exists(files.join(self.run, _EVENTS_MARKER)):
            self.write(f"{OUTBOX}/{time.time_ns()}.v1.json", msgspec.json.encode(self._touched))
        self.manifest.orders = sorted({*self.manifest.orders, *order_names(self.run)})
        self.summary.format_version = max(self.summary.format_version, FORMAT_VERSION)
        self.write(SUMMARY, msgspec.json.format(msgspec.json.encode(self.summary)) + b"\n")
        files.confirm_lock(files.join(self.run, ".lock"))
        files.write(files.join(self.run, MANIFEST), msgspec.json.encode(self.manifest))
        _finish(self.run, self.manifest)

    def _store(
        self,
        path: str,
        rows: pa.Table,
        index: Hashes | None,
        *,
        groups: list[int] | None = None,
        replacing: Part | None = None,
    ) -> None:
        groups = groups or [len(rows)]
        first, last = _windows_of(rows, self.summary.window_seconds)
        is_full = len(rows) >= FULL_ROWS or rows.nbytes >= FULL_BYTES
        kept_index = replacing.index if replacing else None
        self._list(
            Part(
                **asdict(self.write(path, _parquet(rows, groups))),
                groups=groups,
                rows=len(rows),
                first_window=first,
                last_window=last,
                is_full=replacing.is_full if replacing else is_full,
                index=kept_index if index is None else self._write_index(path, index),
            )
        )

    def _list(self, part: Part) -> None:
        by_path = {each.path: each for each in [*self.manifest.tables[part.table], part]}
        self.manifest.tables[part.table] = list(by_path.values())

    def _index_of(self, table: str, rows: pa.Table) -> Hashes | None:
        """A replay has none: it has seen all its duplicates and deletions before it ends."""
        return keys_of(table, rows) if table in INDEXED and self.summary.mode == "live" else None

    def _write_index(self, path: str, index: Hashes) -> ListedFile:
        name = path.removesuffix(".parquet").replace("/", "-")
        return self.write(f"index/{name}.keys", index.astype("<u8").tobytes())

    def _new_path(self, table: str, window: int | None) -> str:
        """Names sort by time, and the number after the window tells apart files begun in the same one."""
        taken = {part.path for part in self.manifest.tables[table]} | set(self.manifest.removals)
        window = (self.summary.last_window or 0) if window is None else window
        paths = (f"{table}/{window:012d}_{number:04d}.parquet" for number in range(len(taken) + 1))
        return next(path for path in paths if path not in taken)


def _finish(run: str, manifest: Manifest | None) -> None:
    """Carry out the committed change, as far as it is still to be done, and empty .staged/."""
    staged = set(files.names(files.join(run, STAGED)))
    # The summary moves last, so once it has gone all is done.
    if manifest and manifest.moves.get(SUMMARY) in staged:
        for path in manifest.removals:  # first, so that rows that change files are never in both
            files.delete(files.join(run, path))
        for path, name in manifest.moves.items():
            if name in staged:
                files.move(files.join(run, STAGED, name), files.join(run, path))
    files.delete(files.join(run, STAGED))


def _windows_of(rows: pa.Table, window_seconds: int) -> tuple[int | None, int | None]:
    if "window_start" not in rows.column_names or rows["window_start"].null_count == len(rows):
        return None, None
    ends = pc.min_max(rows["window_start"])
    return ends["min"].value // (window_seconds * MICROSECONDS), ends["max"].value // (window_seconds * MICROSECONDS)


def _differing(before: pa.Table, after: pa.Table) -> Bools:
    differs = np.zeros(len(before), bool)
    for old, new in zip(before.columns, after.columns, strict=True):
        if not pa.types.is_floating(old.type) and not old.equals(new):  # a NaN would differ from itself
            if pa.types.is_list(old.type):
                old, new = pc.binary_join(old, "\n"), pc.binary_join(new, "\n")
            differs |= pc.coalesce(pc.not_equal(old, new), pc.xor(old.is_null(), new.is_null())).to_numpy()
    return differs


def _parquet(rows: pa.Table, groups: list[int]) -> bytes:
    buffer = pa.BufferOutputStream()
    # Statistics would copy ids and texts into the footer, where they are of no use.
    times = [field.name for field in rows.schema if pa.types.is_timestamp(field.type)]
    options = {"compression": "zstd", "write_statistics": times, "write_page_checksum": True}
    with pq.ParquetWriter(buffer, rows.schema, **options) as writer:
        for end, size in zip(accumulate(groups), groups, strict=True):
            writer.write_table(rows.slice(end - size, size).combine_chunks())
    return bytes(buffer.getvalue())
