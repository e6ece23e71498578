"""Read CSV and its relatives, as programs and spreadsheets write them.

The csv module splits the rows. Arrow's and pandas' readers are faster, but after a quote that is never closed they
lose the rest of the file, and they cannot say on which line a bad row began.
"""

import csv
import re
from collections import deque
from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import dataclass, replace
from itertools import islice

from transforms.parse.problems import MAX_RECORD_BYTES, NOT_UTF8, TOO_LONG, Unusable

_TITLE_ROWS = 30
_SAMPLE_LINES = 2000
_LINES_IN_A_CELL = 20_000
_STRAY_BYTE = re.compile("[\udc80-\udcff]")  # as surrogateescape decodes one


@dataclass(frozen=True)
class Dialect:
    separator: str
    quoting: str = "doubled"  # a quote in a cell is "doubled", follows a "backslash", or quotes mean "nothing"
    header: tuple[str, ...] = ()
    header_line: int = 0
    returns_end_rows: bool = False  # else a lone carriage return is text: pandas leaves it unquoted
    padded: bool = False  # a space follows each separator
    row_names: bool = False  # R's write.table leaves the first column out of the header


def find_dialect(head: bytes, familiarity: Callable[[Sequence[str]], int]) -> Dialect:
    """The separator and header row that give the most familiar names, then the quoting that fits the most rows."""
    sample = head.splitlines(keepends=True)[:_SAMPLE_LINES]
    returns = bool(re.match(rb"[^\r\n]*\r(?!\r*\n)", head))
    headers = [
        replace(plain, header=_names(cells), header_line=line, padded=all(c[:1] == " " for c in cells[1:] or "x"))
        for plain in (Dialect(separator, returns_end_rows=returns) for separator in ",\t;|")
        for line, cells, _ in islice(_split(sample[: 10 * _TITLE_ROWS], plain), _TITLE_ROWS)
        if isinstance(cells, list) and any(cells)
    ]
    if not headers:
        return Dialect(",")
    dialect = max(headers, key=lambda found: (familiarity(found.header), len(found.header) > 1, -found.header_line))
    candidates = [
        replace(dialect, quoting=quoting, row_names=row_names)
        for row_names in (False, True)
        for quoting in ("doubled", "backslash", "nothing")
        if quoting != "nothing" or dialect.separator != ","
    ]
    return min(candidates, key=lambda candidate: _misfits(sample, candidate))


def _names(cells: list[str]) -> tuple[str, ...]:
    return tuple(cell.strip('\ufeff \t\xa0"') for cell in cells)


def _misfits(sample: list[bytes], dialect: Dialect) -> float:
    """How many rows would be broken, or of the wrong width, in this dialect."""
    width = len(dialect.header) + dialect.row_names
    found = [cells for line, cells, _ in _split(sample, dialect) if line > dialect.header_line and cells]
    wrong = sum(isinstance(cells, Unusable) or len(cells) != width for cells in found)
    if dialect.row_names:
        return wrong if all(isinstance(cells, Unusable) or cells[0].isdigit() for cells in found) else float("inf")
    if dialect.quoting == "nothing":
        # A doubled quote, or a quoted header, says that quotes do mean something and the errors are the rows' own.
        wrong += sum('""' in cell for cells in found if isinstance(cells, list) for cell in cells if cell[:1] == '"')
        wrong += len(found) * (b'"' in sample[dialect.header_line - 1])
    return wrong


def rows(lines: Iterable[bytes], dialect: Dialect) -> Iterator[tuple[int, dict[str, str] | Unusable | None, str]]:
    """Each row's line, its cells by name (None if empty, a repeated header or a code fence) and its text."""
    header = dialect.header
    for line, cells, text in _split(lines, dialect):
        if line <= dialect.header_line:
            continue
        if isinstance(cells, Unusable):
            yield line, cells, text
            continue
        if "".join(cells).strip() in ("", "```") or (header[-1] in cells[-1] and _names(cells) == header):
            yield line, None, text
            continue
        cells = cells[dialect.row_names :]
        # Some writers leave out empty cells at a row's end, but a short last line was cut off.
        if "".join(cells[len(header) :]).strip() or (len(cells) < len(header) and not text.endswith(("\n", "\r"))):
            yield line, Unusable(f"the row has {len(cells)} cells and the header has {len(header)}"), text
        elif not text.isascii() and _STRAY_BYTE.search(text):
            yield line, Unusable(NOT_UTF8), text
        else:
            yield line, dict(zip(header, cells, strict=False)), text


def _ended_by_line_feeds(lines: Iterable[bytes]) -> Iterator[bytes]:
    """Join each line that ends in a lone carriage return to the next."""
    held = bytearray()
    for line in lines:
        if len(held) <= MAX_RECORD_BYTES:
            held += line
        if not line.endswith(b"\r"):
            yield bytes(held)
            held.clear()
    if held:
        yield bytes(held)


def _escaped(line: str, dialect: Dialect) -> str:
    """Mark a line's backslashes and inner carriage returns as text, with the csv module's escape character."""
    body = line.rstrip("\r\n")
    escaped = body.replace("\\", "\\\\").replace("\r", "\\\r")
    if dialect.quoting == "backslash":
        escaped = escaped.replace('\\\\"', '\\"')
    return escaped + (line[len(body) :] or "\n")


def _split(lines: Iterable[bytes], dialect: Dialect) -> Iterator[tuple[int, list[str] | Unusable, str]]:
    """Each row's line, cells and text. An unclosed quote costs only its line: those it swallowed are read again.

    Blank lines that follow each other are one empty row.
    """
    remaining = iter(lines) if dialect.returns_end_rows else _ended_by_line_feeds(lines)
    again: deque[str] = deque()
    used: list[str] = []
    size, line = 0, 1

    def feed() -> Iterator[str]:
        nonlocal size, line
        text = ""
        while True:
            if again:
                length, text = len(again[0]), again.popleft()
            elif found := next(remaining, None):
                if not used and text in ("\n", "\r\n", "\r") and found in (b"\n", b"\r\n", b"\r"):
                    line += 1
                    continue
                length, text = len(found), found.decode(errors="surrogateescape").removeprefix("\ufeff")
            else:
                return
            used.append(text)
            size += length
            if size > MAX_RECORD_BYTES or len(used) > _LINES_IN_A_CELL:
                raise Unusable(TOO_LONG if len(used) == 1 else "a quote is never closed")
            if size > csv.field_size_limit():  # the module has only this one limit, so few files should move it
                csv.field_size_limit(MAX_RECORD_BYTES)
            yield _escaped(text, dialect)

    while True:
        reader = csv.reader(
            feed(),
            delimiter=dialect.separator,
            quoting=csv.QUOTE_NONE if dialect.quoting == "nothing" else csv.QUOTE_MINIMAL,
            escapechar="\\",
            skipinitialspace=dialect.padded,
            strict=True,
        )
        try:
            for cells in reader:
                yield line, cells, "".join(used)
                line, size = line + len(used), 0
                used.clear()
            return
        except (csv.Error, Unusable) as error:
            problem = error if isinstance(error, Unusable) else Unusable("a quote is out of place or never closed")
            yield line, problem, used[0]
            again.extendleft(reversed(used[1:]))
            line, size = line + 1, 0
            used.clear()
