"""A file whose container is known: how to get its records, or its rows if it is a table."""

import codecs
import json
import re
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, replace
from typing import Any, Literal

from pipeline.inputs import content, parquet
from pipeline.inputs.paths import File
from policy_state.errors import EarshotError
from transforms.parse import delimited, json_text
from transforms.parse.problems import MAX_RECORD_BYTES, MEGABYTE, TOO_LONG, Damaged, Unusable

LARGE_BYTES = 32 * MEGABYTE  # plain JSON lines above this size are read in parallel
_HEAD_BYTES = MEGABYTE
_OBJECT_LINE = re.compile(rb'\{\s*".*\}\s*')
_DOCUMENT = re.compile(rb'\s*(\[\s*[{\[\]"]|\{(.{0,150}[{\[])?[ \t]*\n)')  # an array, or an indented object

# Where it is, its cells by name (or why it has none; None if it is empty), and what to show of it.
Entry = tuple[int, dict[str, Any] | Unusable | None, object]


@dataclass(frozen=True)
class InputFile:
    file: File
    container: Literal["parquet", "delimited", "lines", "document"]
    compression: str | None = None
    encoding: str = "utf-8"
    dialect: delimited.Dialect = delimited.Dialect(",")  # noqa: RUF009
    columns: tuple[str, ...] = ()  # JSON declares none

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

    def records(self, start: int = 0, stop: int | None = None) -> Iterator[tuple[int, bytes, Unusable | None]]:
        """The JSON records, not yet decoded. Damage to the file comes last, as one more bad record."""
        by_bytes = self.cut_by_bytes
        position = start if by_bytes else 1
        try:
            if self.container == "document":
                for position, raw, problem in json_text.values(self.chunks()):
                    yield position, raw, problem
                return
            for length, line in content.lines(self.chunks(start, stop)):
                yield position, line, Unusable(TOO_LONG) if length > MAX_RECORD_BYTES else None
                position += length if by_bytes else 1
        except Damaged as damage:
            yield position, b"", Unusable(str(damage))

    def rows(self, columns: Sequence[str] | None = None, start: int = 0, stop: int | None = None) -> Iterator[Entry]:
        """Rows with at least these columns, or with all."""
        if self.container == "parquet":
            for first, table in parquet.batches(self.file, columns or self.columns, 2000, start, stop):
                found = [(table, "")] if isinstance(table, Unusable) else parquet.rows(table)
                yield from ((position, row, shown) for position, (row, shown) in enumerate(found, first))
        elif self.container == "delimited":
            position = self.dialect.header_line
            try:
                for position, cells, text in delimited.rows(
                    content.lines(self.chunks(), unfinished=False), self.dialect
                ):
                    yield position, cells, text
            except Damaged as damage:
                yield position + 1, Unusable(str(damage)), ""
        else:
            nested = columns is None or any("." in name for name in columns)
            for position, raw, problem in self.records(start, stop):
                for row in [problem] if problem else _json_rows(raw, nested):
                    yield position, row, raw


def _json_rows(raw: bytes, nested: bool) -> Sequence[dict[str, Any] | Unusable | None]:
    if raw.isspace():
        return [None]
    try:
        found = json_text.decoded(lambda text: json_text.rows_in(json_text.shallow(text)), raw)
    except Unusable as problem:
        return [problem]
    if not found:
        return [None]
    return [
        (json_text.flattened(row) if nested else row) if isinstance(row, dict) else Unusable("it is not a JSON object")
        for row in found
    ]


def open_source(file: File, encoding: str | None, familiarity: Callable[[Sequence[str]], int]) -> InputFile:
    """Recognise the container. `familiarity` says how much a row of cells looks like the header wanted."""
    source = InputFile(file, "lines", content.compression_of(file.path))
    head = _head(source)
    if head.startswith(b"PAR1"):
        return replace(source, container="parquet", columns=tuple(parquet.describe(file)[0]))
    if head.startswith(b"\xd0\xcf\x11\xe0"):
        raise EarshotError(f"{file.name} is a spreadsheet or document. Save it as CSV (UTF-8).")
    source = replace(source, encoding=text_encoding(head, encoding))
    head = _head(source).removeprefix(codecs.BOM_UTF8)
    lines = [line for line in head.splitlines()[:1000] if line.strip()][:20]
    if not lines and len(head) < _HEAD_BYTES:
        raise EarshotError(f"{file.name} is empty.")
    start = b"\n".join(line[:200] for line in lines if not line.startswith((b"//", b"```")))
    if _DOCUMENT.match(start):
        return replace(source, container="document")
    if not lines or any(_OBJECT_LINE.fullmatch(line) for line in lines if len(line) < _HEAD_BYTES // 2):
        return source
    if start.lstrip(b"\x1e \t").startswith(b"{"):
        return replace(source, container="document")
    if len(re.findall(rb"[\0-\x08]", head[:1024])) > len(head[:1024]) / 50:
        raise EarshotError(f"{file.name} is not JSON, CSV or Parquet: it holds binary data of another kind.")
    dialect = delimited.find_dialect(head, familiarity)
    return replace(source, container="delimited", dialect=dialect, columns=dialect.header)


def text_encoding(head: bytes, given: str | None) -> str:
    """UTF-8, unless the file is marked as another form of Unicode or the user names an encoding."""
    marked = json.detect_encoding(head)
    if given is None or marked != "utf-8":
        return marked
    try:
        b"a".decode(given, "ignore")
    except (LookupError, UnicodeError):
        raise EarshotError(f"--encoding {given!r} is unknown. Windows spreadsheets usually write cp1252.") from None
    return codecs.lookup(given).name


def _head(source: InputFile) -> bytes:
    head = bytearray()
    try:
        for chunk in source.chunks():
            head += chunk
            if len(head) >= _HEAD_BYTES:
                break
    except Damaged as damage:
        if not head:
            raise EarshotError(f"{source.file.name} cannot be read: {damage}.") from None
    return bytes(head)
