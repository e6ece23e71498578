"""Read Parquet: a canonical table a column at a time, any other row by row, and none that would fill the memory."""

from collections.abc import Iterable, Iterator, Sequence
from contextlib import suppress
from datetime import UTC, datetime, timedelta
from functools import partial
from io import SEEK_END
from typing import IO, Any

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
import pyarrow.parquet as pq

from policy_state.arrays import Bools
from policy_state.errors import EarshotError
from transforms.parse import problems
from transforms.parse.layout import Layout
from transforms.parse.platforms.canonical import PLAIN_ACCOUNT, PLAIN_ID, PLAIN_LANGUAGE, PLAIN_REFERENCE
from transforms.parse.problems import MEGABYTE, Unusable
from transforms.parse.times import EARLIEST, END
from transforms.parse.values import MISSING
from transforms.posts import KINDS, POSTS, TEXTS, TIMESTAMP

_BATCH_BYTES = 32 * MEGABYTE
_PER_SECOND = {"s": 1, "ms": 10**3, "us": 10**6, "ns": 10**9}
_YEAR_1, _YEAR_9999 = -62_135_000_000 * 10**6, 253_400_000_000 * 10**6
# The cells that `Layout` leaves as they are. A row with any other takes the slow way, which has the last word.
_PLAIN = {"id": PLAIN_ID, "author": PLAIN_ID, "target": PLAIN_ACCOUNT, "language": PLAIN_LANGUAGE}
_PLAIN |= dict.fromkeys(["original", "parent", "root", "quoted"], PLAIN_REFERENCE)
_PLAIN = {role: f"^({pattern})$" for role, pattern in _PLAIN.items()} | {"attached": r"\S"}
_ONLY_FOR = {"target": ["repost", "reply"], "original": ["repost"], "parent": ["reply"], "root": ["reply"]}


def _opened(file: IO[bytes], **options: Any) -> pq.ParquetFile:
    return pq.ParquetFile(file, coerce_int96_timestamp_unit="us", buffer_size=MEGABYTE, pre_buffer=False, **options)


def describe(file: IO[bytes], name: str) -> tuple[list[str], list[int], int]:
    """The columns (nested ones under dotted names), the row groups' sizes on disk, and the most rows in a batch."""
    try:
        table = _opened(file)
    except (pa.ArrowException, OSError, ValueError) as error:
        raise EarshotError(f"{name} is Parquet that was cut off or never closed: {error}") from None
    row_bytes = 1 + _bytes_once_read(file, name, table.metadata) // max(table.metadata.num_rows, 1)
    groups = map(table.metadata.row_group, range(table.num_row_groups))
    sizes = [sum(group.column(n).total_compressed_size for n in range(group.num_columns)) for group in groups]
    return _flat(table.schema_arrow.empty_table()).column_names, sizes, 1 + _BATCH_BYTES // row_bytes


def batches(
    file: IO[bytes], columns: Sequence[str], size: int, groups: slice
) -> Iterator[tuple[int, pa.Table | Unusable]]:
    """Some row groups, so many rows at a time, each batch after the number of its first row."""
    table = _opened(file)
    counts = [table.metadata.row_group(n).num_rows for n in range(table.num_row_groups)]
    for group in range(len(counts))[groups]:
        row, end = sum(counts[:group]) + 1, sum(counts[: group + 1])
        try:
            for batch in table.iter_batches(size, [group], list(columns), use_threads=False):
                yield row, _flat(pa.Table.from_batches([batch])).select(columns)
                row += batch.num_rows
        except (pa.ArrowException, OSError) as error:
            yield row, Unusable(f"rows {row} to {end} are damaged ({str(error).strip()})")


def _flat(table: pa.Table) -> pa.Table:
    while any(pa.types.is_struct(kind) for kind in table.schema.types):
        table = table.flatten()
    return table


def rows(table: pa.Table) -> Iterator[tuple[dict[str, Any] | Unusable, object]]:
    """Each row's cells by name, or why it has none; and the row to show for it."""
    for cells in zip(*map(_values, table.columns), strict=True):
        row = dict(zip(table.column_names, cells, strict=True))
        yield Unusable("the text is not UTF-8") if bytes in map(type, cells) else row, row


def _values(column: pa.ChunkedArray) -> Iterable[Any]:
    """A column's cells in Python. Arrow's own conversion fails a whole column for one absurd time or one stray byte."""
    if pa.types.is_dictionary(column.type):
        column = column.cast(column.type.value_type)
    if pa.types.is_date(column.type):
        column = column.cast(pa.timestamp("ms"))
    if pa.types.is_timestamp(column.type):
        epoch, per_second = datetime(1970, 1, 1, tzinfo=UTC if column.type.tz else None), _PER_SECOND[column.type.unit]
        return [
            None if n is None else epoch + timedelta(0, 0, min(max(n * 10**6 // per_second, _YEAR_1), _YEAR_9999))
            for n in column.cast(pa.int64()).to_pylist()
        ]
    if column.type in (pa.binary(), pa.large_binary(), pa.binary_view()):  # as older writers store text
        column = column.cast(pa.large_binary()).cast(pa.large_string(), safe=False)
    try:
        return list(column.to_pylist())
    except (ValueError, OverflowError):
        return map(_value, column)


def _value(cell: pa.Scalar) -> Any:
    """A cell in Python, or bytes if it cannot be one."""
    try:
        return cell.as_py()
    except (ValueError, OverflowError) as error:
        return getattr(error, "object", b"")


def plain_posts(table: pa.Table, layout: Layout) -> tuple[pa.Table, Bools]:
    """The rows of a canonical table that need no mending, as posts, and which rows those are."""
    time, fields = table[layout.columns["time"]], POSTS.remove(POSTS.get_field_index("time"))
    found = {each.name: _column(table, layout.columns.get(each.name), each.type) for each in fields}
    in_utc = layout.zone == UTC and "offset" not in layout.columns
    is_exact = pa.types.is_timestamp(time.type) and (time.type.tz or in_utc)
    if layout.rounded or not is_exact or any(column is None for column in found.values()):
        return POSTS.empty_table(), np.zeros(len(table), bool)
    ticks, per_second = time.cast(pa.int64()), _PER_SECOND[time.type.unit]
    plain = pc.and_(
        pc.greater_equal(ticks, EARLIEST // 10**6 * per_second), pc.less(ticks, END // 10**6 * per_second)
    ).fill_null(False)
    plain = pc.and_(plain, pc.is_in(found["kind"], pa.array(KINDS)))
    for role, pattern in _PLAIN.items():
        if role in ("id", "author") or found[role].null_count < len(table):
            fine = pc.and_not(pc.match_substring_regex(found[role], pattern), pc.is_in(found[role], pa.array(MISSING)))
            plain = pc.and_(plain, fine.fill_null(role not in ("id", "author")))
    found["time"] = time.cast(TIMESTAMP, safe=False)
    found["text"] = pc.fill_null(found["text"], "")
    for role, kinds in _ONLY_FOR.items():
        found[role] = pc.if_else(pc.is_in(found["kind"], pa.array(kinds)), found[role], pa.scalar(None, pa.string()))
    posts, is_plain = pa.table(found, schema=POSTS), np.asarray(plain)
    return posts if is_plain.all() else posts.filter(plain), is_plain


def _column(table: pa.Table, name: str | None, wanted: pa.DataType) -> Any:
    """A column as text, or as lists of texts; None if it holds something else."""
    if name is None or table[name].null_count == len(table):
        return pa.nulls(len(table), wanted)
    kind = table[name].type
    if (wanted == TEXTS) != (pa.types.is_list(kind) or pa.types.is_large_list(kind)):
        return None
    kind = kind.value_type if pa.types.is_dictionary(kind) or wanted == TEXTS else kind
    if not (kind in (pa.string(), pa.large_string(), pa.string_view()) or pa.types.is_integer(kind)):
        return None
    try:
        column = table[name].cast(wanted)
        column.validate(full=True)
    except pa.ArrowException:
        return None
    if wanted == TEXTS:
        return pc.if_else(pc.greater(pc.list_value_length(column), 0), column, pa.scalar(None, TEXTS))
    return column


def _bytes_once_read(file: IO[bytes], name: str, about: pq.FileMetaData) -> int:
    """At most how large a Parquet file is once it is read, or a refusal if that is far more than it is on disk.

    Its own account will not do, since that counts a text once however many rows share it.
    """
    size = file.seek(0, SEEK_END)
    groups = [about.row_group(n) for n in range(about.num_row_groups)]
    chunks = [(n, group.column(c), c) for n, group in enumerate(groups) for c in range(group.num_columns)]
    total = problems.LEAST_RECORD_BYTES * about.num_rows + sum(
        chunk.total_uncompressed_size + chunk.num_values * max(8, about.schema.column(c).length or 0)
        for _, chunk, c in chunks
    )
    problems.check_expansion(name, total, size)
    texts = [(n, chunk, c) for n, chunk, c in chunks if chunk.physical_type == "BYTE_ARRAY"]
    by_prefix = {c for _, chunk, c in texts if any("DELTA" in encoding for encoding in chunk.encodings)}
    shared = {c for _, _, c in texts} - by_prefix
    room = problems.room_for_posts(size)  # a batch is of so many rows, and could hold all the long texts
    table = _opened(file, metadata=about, read_dictionary=shared)
    for n, chunk, c in texts:
        read = partial(table.iter_batches, row_groups=[n], columns=[about.schema.column(c).path], use_threads=False)
        at_once = max(16, 64 * MEGABYTE // (1 + chunk.total_uncompressed_size))  # even if each fills the chunk
        with suppress(pa.ArrowException, OSError, StopIteration):  # damage is counted when the rows are read
            if c in shared:
                # The first row brings the whole dictionary, whose longest text usually settles the matter.
                first, at_once = _leaf(next(read(1))[0]), 65_536
                longest = pc.max(pc.binary_length(getattr(first, "dictionary", first))).as_py() or 0
                if longest * chunk.num_values < problems.MAX_KEPT_EXPANSION * chunk.total_compressed_size:
                    total += longest * chunk.num_values
                    continue
            for batch in read(at_once):
                length = _text_bytes(_leaf(batch[0]))
                total, room = total + length, room - length
                if room < 0:
                    raise problems.expands_too_far(name)
    return int(total)


def _leaf(values: Any) -> Any:
    """The values of a column that was read by its whole path, without the lists and structs around them."""
    while pa.types.is_nested(values.type):
        values = values.field(0) if pa.types.is_struct(values.type) else values.values
    return values


def _text_bytes(values: Any) -> int:
    if not pa.types.is_dictionary(values.type):
        return int(values.nbytes)
    return int(pc.sum(pc.binary_length(values.dictionary).take(values.indices), min_count=0).as_py())
