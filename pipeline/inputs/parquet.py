"""Read Parquet tables: row by row in general, and a column at a time where they are already canonical."""

from collections.abc import Iterable, Iterator, Sequence
from contextlib import contextmanager
from datetime import UTC, datetime, timedelta
from typing import Any

import pyarrow as pa
import pyarrow.compute as pc
import pyarrow.parquet as pq

from pipeline.inputs.paths import File
from pipeline.store import files
from policy_state.errors import EarshotError
from transforms.parse.identifiers import MISSING
from transforms.parse.layout import Layout
from transforms.parse.problems import Unusable, check_expansion
from transforms.parse.times import EARLIEST, END
from transforms.posts import KINDS, POSTS, TEXTS, TIMESTAMP

_PER_SECOND = {"s": 1, "ms": 10**3, "us": 10**6, "ns": 10**9}
_YEAR_1, _YEAR_9999 = -62_135_000_000 * 10**6, 253_400_000_000 * 10**6
# The cells that `Layout` leaves as they are. A row with any other takes the slow way, which has the last word.
_ID = r"^(\w+|[A-Za-z@][!-~]*|\d+[-_:/][!-~]*)$"
_NO_ADDRESS = r"^(\w+|did:[!-~]+|[A-Za-z@][!-.0-~]*|\d+[-_:/][!-~]*)$"
_REFERENCE = rf"{_NO_ADDRESS}|^at://did:[!-~]+$"
_PLAIN = {"id": _ID, "author": _ID, "target": _NO_ADDRESS, "language": r"^[\w-]+$", "attached": r"\S"}
_PLAIN |= dict.fromkeys(["original", "parent", "root", "quoted"], _REFERENCE)
_ONLY_FOR = {"target": ["repost", "reply"], "original": ["repost"], "parent": ["reply"], "root": ["reply"]}


@contextmanager
def _opened(file: File) -> Iterator[pq.ParquetFile]:
    with files.open_bytes(file.path) as stream:
        try:
            table = pq.ParquetFile(stream, coerce_int96_timestamp_unit="us", buffer_size=1 << 20, pre_buffer=False)
        except (pa.ArrowException, OSError, ValueError) as error:
            raise EarshotError(f"{file.name} is Parquet that was cut off or never closed: {error}") from None
        yield table


def describe(file: File) -> tuple[list[str], list[int]]:
    """The columns, nested ones under dotted names, and the size on disk of each row group."""
    with _opened(file) as table:
        groups = [table.metadata.row_group(n) for n in range(table.num_row_groups)]
        check_expansion(file.name, sum(group.total_byte_size for group in groups), file.size)
        sizes = [sum(group.column(n).total_compressed_size for n in range(group.num_columns)) for group in groups]
        return _flat(table.schema_arrow.empty_table()).column_names, sizes


def batches(
    file: File, columns: Sequence[str], size: int, start: int = 0, stop: int | None = None
) -> Iterator[tuple[int, pa.Table | Unusable]]:
    """Slices of the row groups from `start` to `stop`, each with the number of its first row."""
    with _opened(file) as table:
        counts = [table.metadata.row_group(n).num_rows for n in range(table.num_row_groups)]
        for group in range(len(counts))[start:stop]:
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
    if _is_text(column.type) or column.type in (pa.binary(), pa.large_binary(), pa.binary_view()):
        try:
            return list(column.cast(pa.large_binary()).cast(pa.large_string()).to_pylist())
        except pa.ArrowInvalid:
            return map(_decoded, column.cast(pa.large_binary()).to_pylist())
    return list(column.to_pylist()) if pa.types.is_primitive(column.type) else map(_other, column)


def _other(cell: pa.Scalar) -> Any:
    try:
        return cell.as_py()
    except (ValueError, OverflowError):
        return b""


def _decoded(value: bytes | None) -> str | bytes | None:
    try:
        return None if value is None else value.decode()
    except UnicodeDecodeError:
        return value


def _is_text(kind: pa.DataType) -> bool:
    return kind in (pa.string(), pa.large_string(), pa.string_view())


def plain_posts(table: pa.Table, layout: Layout) -> tuple[pa.Table, pa.Array] | None:
    """The table in the canonical schema, and which of its rows need nothing more. None if its types do not allow it."""
    time = table[layout.columns["time"]]
    if not layout.canonical or layout.rounded or not pa.types.is_timestamp(time.type):
        return None
    if time.type.tz is None and (layout.zone != UTC or "offset" in layout.columns):
        return None
    found = {
        each.name: _column(table, layout.columns.get(each.name), each.type) for each in POSTS if each.name != "time"
    }
    if any(column is None for column in found.values()):
        return None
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
    return pa.table(found, schema=POSTS), plain


def _column(table: pa.Table, name: str | None, wanted: pa.DataType) -> Any:
    """A column as text, or as lists of texts; None if it holds something else."""
    if name is None or table[name].null_count == len(table):
        return pa.nulls(len(table), wanted)
    kind = table[name].type
    if (wanted == TEXTS) != (pa.types.is_list(kind) or pa.types.is_large_list(kind)):
        return None
    kind = kind.value_type if pa.types.is_dictionary(kind) or wanted == TEXTS else kind
    if not (_is_text(kind) or pa.types.is_integer(kind)):
        return None
    try:
        column = table[name].cast(wanted)
        column.validate(full=True)
    except pa.ArrowException:
        return None
    if wanted == TEXTS:
        return pc.if_else(pc.greater(pc.list_value_length(column), 0), column, pa.scalar(None, TEXTS))
    return column
