"""Recognise a file's container by its first bytes, and give its JSON records or its rows."""

import codecs
import io
import json
import pickle
import re
import subprocess
import sys
import zipfile
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import suppress
from dataclasses import dataclass, replace
from functools import cached_property
from itertools import accumulate, repeat
from pathlib import Path
from typing import IO, Any, BinaryIO, Literal

import pyarrow as pa

from policy_state.errors import EarshotError
from transforms.parse import delimited, json_text, parquet
from transforms.parse.compression import CHUNK_BYTES, compression_of, decompressed
from transforms.parse.problems import MAX_RECORD_BYTES, MEGABYTE, TOO_LONG, BrokenOff, Unusable, check_expansion, weight

Container = Literal["parquet", "delimited", "lines", "document"]  # the last two are of JSON
RawRecord = tuple[int, bytes, Unusable | None]  # where it is, its JSON, and what is already known to be wrong with it
RawBatch = tuple[list[int], list[bytes], Unusable | None]
# Where it is, its cells by name (or why it has none; None if it is empty), and what to show of it.
Entry = tuple[int, dict[str, Any] | Unusable | None, object]

LARGE_BYTES = 32 * MEGABYTE  # plain JSON lines above this size are read in parallel
OLD_WORKBOOK = b"\xd0\xcf\x11\xe0"
_HEAD_BYTES = MEGABYTE
_BLANK_RUN = 1000  # so many blank lines count as one, as each would take a record's time
_WORKBOOK_MEMORY, _MORE_PER_BYTE = 900 * MEGABYTE, 200
_OBJECT_LINE = re.compile(rb'\{\s*".*\}\s*|"\{\\".*\}"\s*')
_DOCUMENT = re.compile(rb'\s*(\[\s*[{\[\]"]|\{(.{0,150}[{\[])?[ \t]*\n)')  # an array, or an indented object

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


@dataclass(frozen=True)
class InputFile:
    """A file that can be read any number of times. Its records and rows can be had once it is `recognised`.

    >>> file = InputFile.in_memory("posts.csv", b"By day\\nuser;text\\nann;hi\\n")
    >>> next(file.recognised(None, lambda header: "text" in header).rows())[:2]
    (3, {'user': 'ann', 'text': 'hi'})
    """

    path: str
    name: str  # as shown to users
    size: int
    opener: Callable[[str], BinaryIO]  # of the path
    among: str | None = None  # the folder, glob, archive or workbook in which it was found
    damage: str | None = None  # to the archive that held it, met at this file's end
    workbook: bool = False  # it is a sheet of one, as CSV
    room: int = sys.maxsize  # the bytes that its posts may take
    container: Container = "lines"
    encoding: str = "utf-8"
    dialect: delimited.Dialect = delimited.Dialect(",")  # noqa: RUF009
    columns: Sequence[str] = ()  # JSON declares none
    groups: Sequence[int] = ()  # of Parquet, each row group's size on disk
    batch_rows: int = 0  # of Parquet, how many rows fit in memory at once

    @classmethod
    def in_memory(cls, name: str, data: bytes) -> "InputFile":
        return cls(name, name, len(data), lambda _: io.BytesIO(data))

    def open(self) -> BinaryIO:
        return self.opener(self.path)

    def recognised(self, encoding: str | None, familiarity: Callable[[Sequence[str]], int]) -> "InputFile":
        """The file with its container and columns. `familiarity` says how much some cells look like its header."""
        if (head := self.head()).startswith(b"PAR1"):
            with self.open() as stream:
                columns, groups, batch_rows = parquet.describe(stream, self.name)
            return replace(self, container="parquet", columns=columns, groups=groups, batch_rows=batch_rows)
        file = replace(self, encoding=_text_encoding(head, None if self.workbook else encoding))
        if file.encoding != "utf-8":
            head = file.head().removeprefix(codecs.BOM_UTF8)
        if (container := _text_container(head, self.name)) != "delimited":
            return replace(file, container=container)
        return file.split_by(delimited.find_dialect(head, familiarity))

    def split_by(self, dialect: delimited.Dialect) -> "InputFile":
        return replace(self, container="delimited", dialect=dialect, columns=dialect.header)

    @cached_property
    def compression(self) -> str | None:
        with self.open() as stream:
            return compression_of(stream)

    @property
    def format(self) -> str:
        """What users call a table in this container."""
        if self.container == "delimited":
            return "workbook" if self.workbook else "tsv" if self.dialect.separator == "\t" else "csv"
        return {"parquet": "parquet", "lines": "jsonl", "document": "json"}[self.container]

    @property
    def cut_by_bytes(self) -> bool:
        """Whether it is read in several pieces, each from a given byte."""
        is_large = self.container == "lines" and self.size > LARGE_BYTES
        return is_large and self.encoding in ("utf-8", "utf-8-sig") and self.compression is None

    def place(self, position: int) -> str:
        """Where a record is, for a message. A reader that starts in the middle of a file cannot know the line."""
        unit = "row" if self.container == "parquet" else "byte" if self.cut_by_bytes else "line"
        return f"{self.name}, {unit} {position}"

    def chunks(self, start: int = 0, stop: int | None = None) -> Iterator[bytes]:
        """The content, decompressed and in UTF-8. Raises `BrokenOff` at any damage. Only a plain file takes a range."""
        with self.open() as stream:
            compression = None if start else compression_of(stream)
            stream.seek(start)
            end = sys.maxsize if stop is None else stop
            found: Iterator[bytes] = iter(lambda: stream.read(min(CHUNK_BYTES, end - stream.tell())), b"")
            if compression:
                found = decompressed(stream, self.name, compression)
            yield from found if self.encoding == "utf-8" or self.cut_by_bytes else _as_utf8(found, self.encoding)

    def head(self, size: int = _HEAD_BYTES) -> bytes:
        """The start of the content: at least so many bytes, if there are so many before any damage."""
        head = bytearray()
        try:
            for chunk in self.chunks():
                head += chunk
                if len(head) >= size:
                    break
        except BrokenOff as damage:
            if not head:
                raise EarshotError(f"{self.name} cannot be read: {damage}.") from None
        return bytes(head)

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
            for lengths, lines in line_batches(self.chunks(start, stop)):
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
            for first, table in self.tables(columns or self.columns, 2000, start, stop):
                found = [(table, "")] if isinstance(table, Unusable) else parquet.rows(table)
                yield from ((position, row, shown) for position, (row, shown) in enumerate(found, first))
        elif self.container == "delimited":
            position = self.dialect.header_line
            lines = (line for _, some in line_batches(self.chunks(), unfinished=False) for line in some)
            try:
                for position, cells, text in delimited.rows(lines, self.dialect):
                    yield position, cells, text
            except BrokenOff as damage:
                yield position + 1, Unusable(str(damage)), ""
        else:
            dotted = columns is None or any("." in name for name in columns)
            yield from json_text.rows(self.records(start, stop), dotted=dotted)

    def tables(
        self, columns: Sequence[str], most: int, start: int, stop: int | None
    ) -> Iterator[tuple[int, pa.Table | Unusable]]:
        """Parquet's row groups from `start` to `stop`, in batches, each after the number of its first row."""
        with self.open() as stream:
            yield from parquet.batches(stream, columns, min(most, self.batch_rows), slice(start, stop))


def refuse_by_name(head: bytes, name: str) -> None:
    """Say what a file is, if it is of a known format that is not read."""
    for start, what in _REFUSED.items():
        if re.match(start, head, re.DOTALL):
            raise EarshotError(f"{name} cannot be read: it is {what}")


def _text_encoding(head: bytes, given: str | None) -> str:
    """A file's encoding: UTF-8, unless it is marked as another form of Unicode or the user names one."""
    marked = json.detect_encoding(head)
    if given is None or marked != "utf-8":
        return marked
    try:
        b"a".decode(given, "ignore")
    except (LookupError, UnicodeError):
        raise EarshotError(f"--encoding {given!r} is unknown. Windows spreadsheets usually write cp1252.") from None
    return codecs.lookup(given).name


def _text_container(head: bytes, name: str) -> Container:
    """How the records of a file of text are laid out, from its first bytes in UTF-8."""
    lines = [line for line in head.splitlines()[:1000] if line.strip()][:20]
    if not lines and len(head) < _HEAD_BYTES:
        raise EarshotError(f"{name} is empty.")
    start = b"\n".join(line[:200] for line in lines if not line.startswith((b"//", b"```")))
    if _DOCUMENT.match(start):
        return "document"
    if not lines or any(_OBJECT_LINE.fullmatch(line) for line in lines if len(line) < _HEAD_BYTES // 2):
        return "lines"
    if start.lstrip(b"\x1e \t").startswith((b"{", b'"{\\"')):
        return "document"
    refuse_by_name(head, name)
    if len(re.findall(rb"[\0-\x08]", head[:1024])) > len(head[:1024]) / 50:
        raise EarshotError(f"{name} is not JSON, CSV or Parquet: it holds binary data of another kind.")
    return "delimited"


def _as_utf8(chunks: Iterable[bytes], encoding: str) -> Iterator[bytes]:
    try:
        for text in codecs.iterdecode(chunks, encoding, "surrogateescape"):
            yield text.encode(errors="surrogateescape")
    except UnicodeError:
        raise BrokenOff(f"the text is not {encoding} from about here on") from None


def line_batches(chunks: Iterable[bytes], *, unfinished: bool = True) -> Iterator[tuple[list[int], list[bytes]]]:
    """The lines' lengths, and the lines with their endings, a chunk's worth at a time. One over the limit is shortened.

    The line that damage interrupts is given only if `unfinished`: half a row of CSV can look whole.
    """
    held: list[bytes] = []  # the parts of a line that may go on
    length = 0
    try:
        for chunk in filter(None, chunks):
            # `readlines` is faster, but knows only line feeds.
            *whole, last = chunk.splitlines(keepends=True) if b"\r" in chunk else io.BytesIO(chunk).readlines()
            if held and held[-1].endswith((b"\n", b"\r")) and not (held[-1].endswith(b"\r") and chunk[:1] == b"\n"):
                yield [length], [b"".join(held)]
                held, length = [], 0
            if whole:
                lengths = list(map(len, whole))
                lengths[0], whole[0] = length + lengths[0], b"".join([*held, whole[0]])
                yield lengths, whole
                held, length = [], 0
            held.append(last if length <= MAX_RECORD_BYTES else last[-1:])  # so it stays over the limit
            length += len(last)
    except BrokenOff:
        if length and (unfinished or held[-1].endswith((b"\n", b"\r"))):
            yield [length], [b"".join(held)]
        raise
    if length:
        yield [length], [b"".join(held)]


def is_workbook(file: IO[bytes], name: str) -> bool:
    """Whether a file is of an office program: .xls, or a zip file such as .xlsx and .ods."""
    if (start := file.read(4)) == b"PK\3\4":
        with suppress(zipfile.BadZipFile, OSError, ValueError, NotImplementedError), zipfile.ZipFile(file) as archive:
            check_expansion(name, sum(member.file_size for member in archive.infolist()), file.seek(0, io.SEEK_END))
            return not {"[Content_Types].xml", "mimetype"}.isdisjoint(archive.namelist())
    return start == OLD_WORKBOOK


def sheets_as_csv(data: bytes, name: str) -> dict[str, bytes]:
    """Each sheet of a workbook that has any cells, so that titles, headers and rounded ids are met as in any CSV."""
    memory = _WORKBOOK_MEMORY + _MORE_PER_BYTE * len(data)
    program = [sys.executable, "-P", str(Path(__file__).with_name("sheets.py")), str(memory)]
    if (done := subprocess.run(program, input=data, capture_output=True)).returncode:
        raise EarshotError(
            f"{name} cannot be read within {memory // MEGABYTE:,} MB of memory: it is damaged, repeats long texts, or "
            "has a cell far from all the others. Save its table as CSV (UTF-8)."
        )
    found: dict[str, bytes] | str = pickle.loads(done.stdout)
    if isinstance(found, str):
        raise EarshotError(f"{name} is a document, or a damaged workbook ({found}). Save it as CSV (UTF-8).")
    if not found:
        raise EarshotError(f"{name} is empty.")
    check_expansion(name, sum(map(weight, found.values())), len(data))
    return found
