"""Open a file, whatever its container, and give its JSON records or its rows."""

import codecs
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, replace
from itertools import accumulate, repeat
from typing import Any

from pipeline.inputs import content, parquet
from pipeline.inputs.paths import File
from policy_state.errors import EarshotError
from transforms.parse import delimited, json_text, tables
from transforms.parse.problems import MAX_RECORD_BYTES, MEGABYTE, TOO_LONG, Damaged, Unusable

LARGE_BYTES = 32 * MEGABYTE  # plain JSON lines above this size are read in parallel

Record = tuple[int, bytes, Unusable | None]  # where it is, its JSON, and what is already known to be wrong with it
Batch = tuple[list[int], list[bytes], Unusable | None]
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

    def records(self, start: int = 0, stop: int | None = None) -> Iterator[Record]:
        """The JSON records, not yet decoded. Damage to the file comes last, as one more bad record."""
        for positions, raws, problem in self.batches(1000, start, stop):
            yield from zip(positions, raws, repeat(problem))

    def batches(self, most: int, start: int = 0, stop: int | None = None) -> Iterator[Batch]:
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
                    yield positions[at : at + step], lines[at : at + step], problem
        except Damaged as damage:
            yield [position], [b""], Unusable(str(damage))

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
        except Damaged as damage:
            if not head:
                raise EarshotError(f"{self.file.name} cannot be read: {damage}.") from None
        return bytes(head)


def open_source(file: File, encoding: str | None, familiarity: Callable[[Sequence[str]], int]) -> InputFile:
    """Recognise the container. `familiarity` says how much a row of cells looks like the header wanted."""
    source = InputFile(file, "lines", content.compression_of(file.path))
    head = source.head()
    if head.startswith(b"PAR1"):
        return replace(source, container="parquet", columns=tuple(parquet.describe(file)[0]))
    source = replace(source, encoding=tables.text_encoding(head, None if file.workbook else encoding))
    if source.encoding != "utf-8":
        head = source.head().removeprefix(codecs.BOM_UTF8)
    if (container := tables.text_container(head, file.name)) != "delimited":
        return replace(source, container=container)
    dialect = delimited.find_dialect(head, familiarity)
    return replace(source, container=container, dialect=dialect, columns=dialect.header)
