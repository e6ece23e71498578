"""Read the small files that a user writes by hand: lists of seeds or keywords, and tables of labelled texts.

Each may be text, CSV or a workbook, compressed or not. Nothing in one is passed over: what is wrong is refused with its
line, since there is nowhere to count it.
"""

import io
import json
import re
from collections.abc import Callable, Collection, Iterator, Mapping, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

import fsspec
import pyarrow as pa
import pyarrow.parquet as pq

from policy_state.errors import EarshotError
from transforms.parse import delimited, json_text, tables
from transforms.parse.columns import listed, matching
from transforms.parse.problems import MEGABYTE, BrokenOff, Unusable, check_expansion, weight
from transforms.parse.values import flattened

Line = tuple[int, str]  # a line or a cell, after the number of its line

_TOTALS = {"total", "totals", "grand total", "subtotal", "sum", "average", "gesamt", "summe", "totale", "totaal"}
_NOT_TEXT = (b"PK\3\4", b"PAR1", b"\x1f\x8b", b"{\\rtf")


def read_file(path: str, if_absent: str, *, unpack: bool = False) -> bytes:
    """A whole file, by path or URL. `if_absent` is the error if there is none; `unpack` undoes a .gz or the like."""
    try:
        system, name = fsspec.url_to_fs(path)
        with system.open(name, compression="infer" if unpack else None) as file:
            parts, produced, size = [], 0, system.size(name)
            while part := file.read(MEGABYTE):
                parts.append(part)
                check_expansion(path, produced := produced + weight(part), size)
    except (FileNotFoundError, IsADirectoryError, NotADirectoryError):
        raise EarshotError(if_absent) from None
    except EarshotError:
        raise
    except Exception as error:  # each file system and each decompressor has errors of its own
        raise EarshotError(f"Cannot read {path}: {error}") from None
    return b"".join(parts)


class ListTable(NamedTuple):
    """A table with a header."""

    line: int  # the header's
    header: list[str]
    rows: list[tuple[int, dict[str, Any]]]

    def column(self, name: str) -> list[Line]:
        return [(line, row.get(name, "").strip()) for line, row in self.rows]


@dataclass(frozen=True)
class ListFile:
    """A user's file as text, with any stray byte as U+FFFD.

    >>> ListFile("seeds.csv", "My list\\nhandle;note\\nann;the mayor").table(lambda header: "handle" in header).rows
    [(3, {'handle': 'ann', 'note': 'the mayor'})]
    """

    name: str
    text: str

    @classmethod
    def read(cls, path: str, item: str, megabytes: int) -> "ListFile":
        """Open a list whose every entry is an `item`, such as "keyword"."""
        data = read_file(path, f"There is no file {path}, for the list of {item}s.", unpack=True)
        if len(data) > megabytes * MEGABYTE:
            raise EarshotError(f"{path} is over {megabytes} MB, the limit for a list of {item}s.")
        if (data := _first_sheet(data, path) or data).startswith(_NOT_TEXT):
            raise EarshotError(f"{path} is not plain text. Save it as text or CSV (UTF-8), one {item} a line.")
        return cls(path, data.decode(json.detect_encoding(data), errors="replace"))

    def without(self, pattern: re.Pattern[str]) -> "ListFile":
        """The same lines, each without what matches, such as its comment."""
        return ListFile(self.name, "\n".join(pattern.sub("", line) for line in self.text.splitlines()))

    def lines(self) -> list[Line]:
        """Those that hold more than separators."""
        return [(number, line) for number, line in enumerate(self.text.splitlines(), 1) if line.strip(" \t\xa0,;")]

    def table(self, familiarity: Callable[[Sequence[str]], int]) -> ListTable | None:
        """The table under the most familiar header; None unless that is familiar and has several columns."""
        data = self.text.encode() + b"\n"
        dialect = delimited.find_dialect(data, familiarity)
        return _table(self.name, data, dialect) if len(dialect.header) > 1 and familiarity(dialect.header) else None

    def error(self, line: int, reason: str) -> EarshotError:
        return EarshotError(f"{self.name}, line {line}: {reason}")


def says_total(cell: str) -> bool:
    """Whether a cell is the label of a spreadsheet's row of sums."""
    return cell.strip(" :").casefold() in _TOTALS


def table_columns(
    data: bytes,
    name: str,
    wanted: Mapping[str, Sequence[str]],
    encoding: str | None = None,
    optional: Collection[str] = (),
) -> dict[str, list[str]]:
    """For each key of `wanted`, the cells of a table's first column that has one of its names. An empty cell is "".

    The table may also be JSON or Parquet. A key in `optional` is left out if there is no such column.
    """
    table = _any_table(data, name, wanted, encoding)
    columns: dict[str, str] = {}
    for key, usual in wanted.items():
        candidates = [column for column in matching(table.header, [*usual, key]) if column not in columns.values()]
        if candidates and table.header.count(candidates[0]) > 1:
            raise EarshotError(f"{name} has two columns named {candidates[0]!r}. Rename or remove one.")
        if candidates:
            columns[key] = candidates[0]
        elif key not in optional:
            raise EarshotError(
                f"{name} has no column for {key}. Its columns are: {listed(table.header) or 'none'}. "
                f"Name one of them {' or '.join(list(usual)[:3] or [key])}."
            )
    found = [[_one_value(row, column, f"{name}, line {n}") for column in columns.values()] for n, row in table.rows]
    return {key: [cells[index] for cells in found if any(cells)] for index, key in enumerate(columns)}


def _first_sheet(data: bytes, name: str) -> bytes | None:
    return next(iter(tables.sheets_as_csv(data, name).values())) if tables.is_workbook(io.BytesIO(data), name) else None


def _any_table(data: bytes, name: str, wanted: Mapping[str, Sequence[str]], encoding: str | None) -> ListTable:
    def familiarity(cells: Sequence[str]) -> int:
        return sum(bool(matching(cells, [*wanted[key], key])) for key in wanted)

    try:
        if data.startswith(b"PAR1"):
            tables.parquet_bytes(io.BytesIO(data), name)
            records = pq.ParquetFile(pa.BufferReader(data)).read(use_threads=False).to_pylist()
            rows = list(enumerate(map(flattened, records), 1))
        else:
            codec = tables.text_encoding(data, encoding)
            data = _first_sheet(data, name) or data.decode(codec, "surrogateescape").encode(errors="surrogateescape")
            if tables.text_container(head := data[: tables.HEAD_BYTES], name) == "delimited":
                return _table(name, data, delimited.find_dialect(head, familiarity))
            rows = _sound(name, json_text.rows(json_text.values([data])))
    except (BrokenOff, UnicodeError, pa.ArrowException, OSError) as error:
        raise EarshotError(f"{name} cannot be read: {error}.") from None
    return ListTable(0, list({column: None for _, row in rows for column in row}), rows)


def _table(name: str, data: bytes, dialect: delimited.Dialect) -> ListTable:
    rows = _sound(name, delimited.rows(delimited.lines_of(data), dialect))
    return ListTable(dialect.header_line, list(dialect.header), rows)


def _sound(name: str, entries: Iterator[tuple[int, Any, object]]) -> list[tuple[int, dict[str, Any]]]:
    """The rows that are not empty, unless one is broken."""
    rows = []
    for line, row, _ in entries:
        if isinstance(row, Unusable):
            raise EarshotError(f"{name}, line {line}: {row}.")
        rows += [(line, row)] if row else []
    return rows


def _one_value(row: Mapping[str, Any], column: str, place: str) -> str:
    if isinstance(cell := row.get(column), list) and len(cell) == 1:
        cell = cell[0]
    if isinstance(cell, list | dict):
        raise EarshotError(f"{place}: {column!r} holds a list or an object, where one value is needed.")
    if cell is None or cell != cell:
        return ""
    if isinstance(cell, bytes):
        return cell.decode(errors="replace").strip()
    return str(int(cell) if isinstance(cell, float) and cell.is_integer() else cell).strip()
