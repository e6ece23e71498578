"""Recognise what a file holds from its first bytes, and read a small table or list that is held whole in memory."""

import codecs
import csv
import io
import json
import re
import zipfile
from collections.abc import Collection, Iterator, Mapping, Sequence
from contextlib import suppress
from typing import IO, Any, Literal

import pyarrow as pa
import pyarrow.parquet as pq
from python_calamine import CalamineError, CalamineWorkbook

from policy_state.errors import EarshotError
from transforms.parse import delimited, json_text
from transforms.parse.columns import listed, matching
from transforms.parse.problems import MEGABYTE, Damaged, Unusable, check_expansion
from transforms.parse.values import flattened

Container = Literal["parquet", "delimited", "lines", "document"]

HEAD_BYTES = MEGABYTE
_OBJECT_LINE = re.compile(rb'\{\s*".*\}\s*|"\{\\".*\}"\s*')
_DOCUMENT = re.compile(rb'\s*(\[\s*[{\[\]"]|\{(.{0,150}[{\[])?[ \t]*\n)')  # an array, or an indented object
OLD_WORKBOOK = b"\xd0\xcf\x11\xe0"

_SAVE = "Save its table as CSV or Parquet."
ONE_ACCOUNT = "It holds the posts of one account, and Earshot chooses among many."
# The formats that are not read, by how their files begin.
_REFUSED = {
    rb"window\.YTD\.": f"part of a personal archive from X (Twitter). {ONE_ACCOUNT}",
    rb'\s*\{\s*"@context".{0,5000}?"orderedItems"': f"the outbox of a personal archive from Mastodon. {ONE_ACCOUNT}",
    rb".{1,3}\xa2eroots": f"a Bluesky repository (CAR). {ONE_ACCOUNT}",
    rb'\s*\{\s*"about"\s*:\s*"[^"]{0,2000}Telegram': "a whole Telegram account's export. Export each chat by itself.",
    rb'\s*\{[^\n]{0,2000}?"source_platform":\s*"(?!twitter\.com|x\.com)[^\n]{0,9000}?"data":': (
        "Zeeschuimer's capture of a site other than X. Load it into 4CAT, and download it as CSV."
    ),
    rb'\s*\{\s*"log"\s*:\s*\{\s*"version"': "a browser's HAR log. Capture the posts with Zeeschuimer.",
    rb"RD[AX][23]\n|X\n\0\0\0[\x02\x03]": f"R's own format (.rds or .RData). {_SAVE}",
    rb"\x80[\x02-\x05]": f"a Python pickle, which is not safe to open. {_SAVE}",
    rb"SQLite format 3\0": f"an SQLite database. {_SAVE}",
    rb"ARROW1\0\0|FEA1": f"a Feather (Arrow) file. {_SAVE}",
    rb"Obj\x01": f"an Avro file. {_SAVE}",
    rb"<stata_dta>|\$FL[23]@": f"a Stata or SPSS file. {_SAVE}",
    rb"WARC/\d": "a web archive (WARC). Extract its posts as JSON lines.",
    rb"%PDF-": "a PDF document.",
    rb"(?i)\s*<(!doctype html|html|\?xml)": "an HTML or XML page.",
    rb"7z\xbc\xaf|Rar!\x1a": "a 7z or RAR archive. Unpack it first.",
}


def refuse_by_name(head: bytes, name: str) -> None:
    """Say what a file is, if it is of a known format that is not read."""
    for start, what in _REFUSED.items():
        if re.match(start, head, re.DOTALL):
            raise EarshotError(f"{name} cannot be read: it is {what}")


def text_encoding(head: bytes, given: str | None) -> str:
    """A file's encoding: UTF-8, unless it is marked as another form of Unicode or the user names one."""
    marked = json.detect_encoding(head)
    if given is None or marked != "utf-8":
        return marked
    try:
        b"a".decode(given, "ignore")
    except (LookupError, UnicodeError):
        raise EarshotError(f"--encoding {given!r} is unknown. Windows spreadsheets usually write cp1252.") from None
    return codecs.lookup(given).name


def text_container(head: bytes, name: str) -> Container:
    """How the records of a file of text are laid out, from its first bytes in UTF-8."""
    lines = [line for line in head.splitlines()[:1000] if line.strip()][:20]
    if not lines and len(head) < HEAD_BYTES:
        raise EarshotError(f"{name} is empty.")
    start = b"\n".join(line[:200] for line in lines if not line.startswith((b"//", b"```")))
    if _DOCUMENT.match(start):
        return "document"
    if not lines or any(_OBJECT_LINE.fullmatch(line) for line in lines if len(line) < HEAD_BYTES // 2):
        return "lines"
    if start.lstrip(b"\x1e \t").startswith((b"{", b'"{\\"')):
        return "document"
    refuse_by_name(head, name)
    if len(re.findall(rb"[\0-\x08]", head[:1024])) > len(head[:1024]) / 50:
        raise EarshotError(f"{name} is not JSON, CSV or Parquet: it holds binary data of another kind.")
    return "delimited"


def is_workbook(file: IO[bytes], name: str) -> bool:
    """Whether a file is of an office program: .xls, or a zip file such as .xlsx and .ods."""
    if (start := file.read(4)) == b"PK\3\4":
        with suppress(zipfile.BadZipFile, OSError, ValueError, NotImplementedError), zipfile.ZipFile(file) as archive:
            check_expansion(name, sum(member.file_size for member in archive.infolist()), file.seek(0, io.SEEK_END))
            return not {"[Content_Types].xml", "mimetype"}.isdisjoint(archive.namelist())
    return start == OLD_WORKBOOK


def sheets_as_csv(data: bytes, name: str) -> dict[str, bytes]:
    """Each sheet of a workbook that has any cells, so that titles, headers and rounded ids are met as in any CSV."""
    try:
        book = CalamineWorkbook.from_filelike(io.BytesIO(data))
        sheets = {sheet: book.get_sheet_by_name(sheet).to_python(skip_empty_area=False) for sheet in book.sheet_names}
    except CalamineError as error:
        raise EarshotError(f"{name} is a document, or a damaged workbook ({error}). Save it as CSV (UTF-8).") from None
    found = {}
    for sheet, rows in sheets.items():
        if rows:
            text = io.StringIO()
            csv.writer(text).writerows([_as_typed(cell) for cell in row] for row in rows)
            found[sheet] = text.getvalue().encode()
    if not found:
        raise EarshotError(f"{name} is empty.")
    return found


def _as_typed(cell: Any) -> Any:
    """A whole number without its ".0". A workbook keeps 15 digits, so a longer one is shown to be rounded."""
    if isinstance(cell, float) and cell.is_integer():
        return int(cell) if abs(cell) < 1e15 else f"{cell:.13E}"
    return cell


def as_text(data: bytes, name: str) -> str:
    """The text of a list. Of a workbook it is the first sheet, as CSV."""
    if is_workbook(io.BytesIO(data), name):
        data = next(iter(sheets_as_csv(data, name).values()))
    return data.decode(json.detect_encoding(data), errors="replace")


def table_columns(
    data: bytes,
    name: str,
    wanted: Mapping[str, Sequence[str]],
    encoding: str | None = None,
    optional: Collection[str] = (),
) -> dict[str, list[str]]:
    """For each key of `wanted`, the cells of a table's first column that has one of its names. An empty cell is "".

    A key in `optional` is left out if there is no such column. Empty rows are passed over. A broken row is an error,
    since there is nowhere to count it.
    """
    names, rows = _whole_table(data, name, wanted, encoding)
    columns: dict[str, str] = {}
    for key, usual in wanted.items():
        candidates = [column for column in matching(names, [*usual, key]) if column not in columns.values()]
        if candidates and names.count(candidates[0]) > 1:
            raise EarshotError(f"{name} has two columns named {candidates[0]!r}. Rename or remove one.")
        if candidates:
            columns[key] = candidates[0]
        elif key not in optional:
            raise EarshotError(
                f"{name} has no column for {key}. Its columns are: {listed(names) or 'none'}. "
                f"Name one of them {' or '.join(list(usual)[:3] or [key])}."
            )
    found = [[_one_value(row.get(column), column, place) for column in columns.values()] for place, row in rows]
    return {key: [cells[index] for cells in found if any(cells)] for index, key in enumerate(columns)}


def _whole_table(
    data: bytes, name: str, wanted: Mapping[str, Sequence[str]], encoding: str | None
) -> tuple[list[str], list[tuple[str, dict[str, Any]]]]:
    """A table's columns, and each row with its place."""
    header: list[str] = []
    entries: list[tuple[str, Any]]
    if is_workbook(io.BytesIO(data), name):
        data, encoding = next(iter(sheets_as_csv(data, name).values())), None
    try:
        if data.startswith(b"PAR1"):
            table = pq.ParquetFile(pa.BufferReader(data)).read(use_threads=False)
            entries = [(f"{name}, row {n}", flattened(row)) for n, row in enumerate(table.to_pylist(), 1)]
        else:
            data = data.decode(text_encoding(data, encoding), "surrogateescape").encode(errors="surrogateescape")
            found: Iterator[tuple[int, Any, object]]
            if text_container(data[:HEAD_BYTES], name) == "delimited":
                dialect = delimited.find_dialect(
                    data[:HEAD_BYTES], lambda cells: sum(bool(matching(cells, [*wanted[key], key])) for key in wanted)
                )
                header, found = list(dialect.header), delimited.rows(delimited.lines_of(data), dialect)
            else:
                found = json_text.rows(json_text.values([data]))
            entries = [(f"{name}, line {line}", row) for line, row, _ in found if row]
    except (Damaged, UnicodeError, pa.ArrowException, OSError) as error:
        raise EarshotError(f"{name} cannot be read: {error}.") from None
    for place, row in entries:
        if isinstance(row, Unusable):
            raise EarshotError(f"{place}: {row}.")
    return header or list({column: None for _, row in entries for column in row}), entries


def _one_value(cell: Any, column: str, place: str) -> str:
    if isinstance(cell, list) and len(cell) == 1:
        cell = cell[0]
    if isinstance(cell, list | dict):
        raise EarshotError(f"{place}: {column!r} holds a list or an object, where one value is needed.")
    if cell is None or cell != cell:
        return ""
    if isinstance(cell, bytes):
        return cell.decode(errors="replace").strip()
    return str(int(cell) if isinstance(cell, float) and cell.is_integer() else cell).strip()
