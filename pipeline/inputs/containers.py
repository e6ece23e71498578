"""Open a file, whatever its container, and give its JSON records or its rows."""

import codecs
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, replace
from datetime import UTC, datetime, timedelta
from itertools import accumulate, repeat
from typing import Any

import pyarrow as pa
import pyarrow.compute as pc
import pyarrow.parquet as pq

from pipeline.inputs import content
from pipeline.inputs.paths import File
from pipeline.store import files
from policy_state.errors import EarshotError
from transforms.parse import delimited, json_text, tables
from transforms.parse.layout import Layout
from transforms.parse.platforms.canonical import PLAIN_ACCOUNT, PLAIN_ID, PLAIN_LANGUAGE, PLAIN_REFERENCE
from transforms.parse.problems import MAX_RECORD_BYTES, MEGABYTE, TOO_LONG, BrokenOff, Unusable
from transforms.parse.times import EARLIEST, END
from transforms.parse.values import MISSING
from transforms.posts import KINDS, POSTS, TEXTS, TIMESTAMP

LARGE_BYTES = 32 * MEGABYTE  # plain JSON lines above this size are read in parallel
_BLANK_RUN = 1000  # so many blank lines count as one, as each would take a record's time

RawRecord = tuple[int, bytes, Unusable | None]  # where it is, its JSON, and what is already known to be wrong with it
RawBatch = tuple[list[int], list[bytes], Unusable | None]
# Where it is, its cells by name (or why it has none; None if it is empty), and what to show of it.
Entry = tuple[int, dict[str, Any] | Unusable | None, object]


@dataclass(frozen=True)
class InputFile:
    file: File
    container: tables.Container
    compression: str | None = None
    encoding: str = "utf-8"
    dialect: delimited.Dialect = delimited.Dialect(",")  # noqa: RUF009
    columns: tuple[str, ...] = ()  # JSON declares none
    groups: tuple[int, ...] = ()  # of Parquet, each row group's size on disk

    @property
    def cut_by_bytes(self) -> bool:
        plain = self.compression is None and self.encoding in ("utf-8", "utf-8-sig")
        return self.container == "lines" and plain and self.file.size > LARGE_BYTES

    def place(self, position: int) -> str:
        """A reader that starts in the middle of a file cannot know the line."""
        unit = "row" if self.container == "parquet" else "byte" if self.cut_by_bytes else "line"
        return f"{self.file.name}, {unit} {position}"

    def chunks(self, start: int = 0, stop: int | None = None) -> Iterator[bytes]:
        found = content.chunks(self.file.path, self.file.name, self.compression, start, stop)
        return found if self.encoding == "utf-8" or self.cut_by_bytes else content.as_utf8(found, self.encoding)

    def records(self, start: int = 0, stop: int | None = None) -> Iterator[RawRecord]:
        """The JSON records, not yet decoded. Damage to the file comes last, as one more bad record."""
        for positions, raws, problem in self.batches(1000, start, stop):
            yield from zip(positions, raws, repeat(problem))

    def batches(self, most: int, start: int = 0, stop: int | None = None) -> Iterator[RawBatch]:
        """Like `records`, but several at a time. One that has a problem comes alone."""
        position = start if self.cut_by_bytes else 1
        try:
            if self.container == "document":
                for position, raw, problem in json_text.values(self.chunks()):
                    yield [position], [raw], problem
                return
            for lengths, lines in content.line_batches(self.chunks(start, stop)):
                *positions, position = accumulate(lengths if self.cut_by_bytes else [1] * len(lines), initial=position)
                step = most if max(lengths) <= MAX_RECORD_BYTES else 1
                for at in range(0, len(lines), step):
                    problem = Unusable(TOO_LONG) if lengths[at] > MAX_RECORD_BYTES else None
                    some = lines[at : at + step]
                    count = 1 if len(some) >= _BLANK_RUN and not any(map(bytes.strip, some)) else step
                    yield positions[at : at + count], some[:count], problem
        except BrokenOff as damage:
            yield [position], [b""], Unusable(str(damage))

    def rows(self, columns: Sequence[str] | None = None, start: int = 0, stop: int | None = None) -> Iterator[Entry]:
        """Rows with at least these columns, or with all."""
        if self.container == "parquet":
            for first, table in parquet_batches(self.file, columns or self.columns, 2000, start, stop):
                found = [(table, "")] if isinstance(table, Unusable) else parquet_rows(table)
                yield from ((position, row, shown) for position, (row, shown) in enumerate(found, first))
        elif self.container == "delimited":
            position = self.dialect.header_line
            try:
                for position, cells, text in delimited.rows(
                    content.lines(self.chunks(), unfinished=False), self.dialect
                ):
                    yield position, cells, text
            except BrokenOff as damage:
                yield position + 1, Unusable(str(damage)), ""
        else:
            dotted = columns is None or any("." in name for name in columns)
            yield from json_text.rows(self.records(start, stop), dotted=dotted)

    def head(self) -> bytes:
        """About the first megabyte, decompressed and in UTF-8."""
        head = bytearray()
        try:
            for chunk in self.chunks():
                head += chunk
                if len(head) >= tables.HEAD_BYTES:
                    break
        except BrokenOff as damage:
            if not head:
                raise EarshotError(f"{self.file.name} cannot be read: {damage}.") from None
        return bytes(head)


def open_input(file: File, encoding: str | None, familiarity: Callable[[Sequence[str]], int]) -> InputFile:
    """Recognise the container. `familiarity` says how much a row of cells looks like the header wanted."""
    opened = InputFile(file, "lines", content.compression_of(file.path))
    head = opened.head()
    if head.startswith(b"PAR1"):
        return _described(opened)
    opened = replace(opened, encoding=tables.text_encoding(head, None if file.workbook else encoding))
    if opened.encoding != "utf-8":
        head = opened.head().removeprefix(codecs.BOM_UTF8)
    if (container := tables.text_container(head, file.name)) != "delimited":
        return replace(opened, container=container)
    dialect = delimited.find_dialect(head, familiarity)
    return replace(opened, container=container, dialect=dialect, columns=dialect.header)


_BATCH_BYTES = 32 * MEGABYTE
_PER_SECOND = {"s": 1, "ms": 10**3, "us": 10**6, "ns": 10**9}
_YEAR_1, _YEAR_9999 = -62_135_000_000 * 10**6, 253_400_000_000 * 10**6
# The cells that `Layout` leaves as they are. A row with any other takes the slow way, which has the last word.
_PLAIN = {"id": PLAIN_ID, "author": PLAIN_ID, "target": PLAIN_ACCOUNT, "language": PLAIN_LANGUAGE}
_PLAIN |= dict.fromkeys(["original", "parent", "root", "quoted"], PLAIN_REFERENCE)
_PLAIN = {role: f"^({pattern})$" for role, pattern in _PLAIN.items()} | {"attached": r"\S"}
_ONLY_FOR = {"target": ["repost", "reply"], "original": ["repost"], "parent": ["reply"], "root": ["reply"]}


@contextmanager
def _opened(file: File) -> Iterator[pq.ParquetFile]:
    with files.open_bytes(file.path) as stream:
        try:
            table = pq.ParquetFile(stream, coerce_int96_timestamp_unit="us", buffer_size=1 << 20, pre_buffer=False)
        except (pa.ArrowException, OSError, ValueError) as error:
            raise EarshotError(f"{file.name} is Parquet that was cut off or never closed: {error}") from None
        yield table


def _described(opened: InputFile) -> InputFile:
    """A Parquet file with its columns, nested ones under dotted names, and its sizes."""
    with _opened(opened.file) as table, files.open_bytes(opened.file.path) as stream:
        row_bytes = 1 + tables.parquet_bytes(stream, opened.file.name) // max(table.metadata.num_rows, 1)
        groups = [table.metadata.row_group(n) for n in range(table.num_row_groups)]
        sizes = [sum(group.column(n).total_compressed_size for n in range(group.num_columns)) for group in groups]
        names = _flat(table.schema_arrow.empty_table()).column_names
    return InputFile(replace(opened.file, row_bytes=row_bytes), "parquet", columns=tuple(names), groups=tuple(sizes))


def parquet_batches(
    file: File, columns: Sequence[str], size: int, start: int = 0, stop: int | None = None
) -> Iterator[tuple[int, pa.Table | Unusable]]:
    """Slices of the row groups from `start` to `stop`, each with the number of its first row."""
    size = min(size, 1 + _BATCH_BYTES // file.row_bytes)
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


def parquet_rows(table: pa.Table) -> Iterator[tuple[dict[str, Any] | Unusable, object]]:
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
