"""A file of keywords, as people type or save one: a list, a table or workbook with a header, or JSON."""

import csv
import functools
import json
import re
from collections.abc import Iterator

from policy_state.errors import EarshotError
from transforms.classify.files import read_file
from transforms.classify.keywords import MAX_KEYWORDS, parse_keyword
from transforms.parse.columns import says_total
from transforms.parse.tables import as_text

_MAX_BYTES = 2 << 20
_HEADER = re.compile(r"(?:key|search)[ _-]?(?:word|term|phrase)s?|(?:hashtag|term|phrase|word|tag)s?|query|queries")
_SURE_HEADER = re.compile(r"(?:key|search)[ _-]?(?:word|term|phrase)s?")
_EXCLUSIONS = re.compile(r"exclu|negat|^(?:not|include|use|active)$")
_COMMENT = re.compile(r"(?:^|\s)(?<!#)#++(?:\s.*|$)|^\s*+//.*|^sep=.$|^```.*")
_BULLET = re.compile(r"^\s*+[*\u2022]\s+")
_NUMBERING = re.compile(r"^\s*+\(?(\d{1,4})(?:[.):]\s*+|\s++)(?=\D)")
_LABEL = re.compile(rf"^\s*+(?:{_HEADER.pattern}):", re.IGNORECASE)
_COMMA = re.compile("[,\uff0c\u3001\u060c]")
_JSON = re.compile(r"\s*+(?:\{|\[\s*+[\"'{\[\]])")
_NUMBER = re.compile(r"[\d.]+")

_Line = tuple[int, str]  # with its number


def read_keywords(path: str) -> list[str]:
    """The keywords in a file, each as it could be given to --keywords."""
    return list(_keywords_in(read_file(path, f"--keywords-file: there is no file {path}."), path))


@functools.lru_cache(maxsize=4)
def _keywords_in(content: bytes, path: str) -> tuple[str, ...]:
    if content.startswith((b"PAR1", b"\x1f\x8b", b"{\\rtf")):
        raise EarshotError(f"{path} is not plain text. Save it as text or CSV (UTF-8), one keyword a line.")
    if len(content) > _MAX_BYTES:
        raise EarshotError(f"{path} is over {_MAX_BYTES >> 20} MB, the limit for a list of keywords.")
    text = as_text(content, path)
    if "\ufffd" in text:
        raise EarshotError(f"{path} is not UTF-8 text. Save it as UTF-8.")

    lines = [_COMMENT.sub("", line) for line in text.splitlines()]
    keywords: dict[str, None] = {}
    try:
        found = _in_json("\n".join(lines)) if _JSON.match("".join(lines)) else _in_lines(lines)
        for number, keyword in found:
            keywords[_checked(number, keyword)] = None
            if len(keywords) > MAX_KEYWORDS:
                raise EarshotError(f"line {number}: the limit is {MAX_KEYWORDS:,} keywords.")
    except EarshotError as error:
        raise EarshotError(f"{path}, {error}") from None
    if not keywords:
        raise EarshotError(f"{path} holds no keywords. Write one a line.")
    return tuple(keywords)


def _checked(number: int, keyword: str) -> str:
    try:
        parse_keyword(keyword)
    except EarshotError as error:
        raise EarshotError(f"line {number}: {error}") from None
    if keyword == "#NAME?":
        raise EarshotError(
            f"line {number}: a spreadsheet took -word for a formula and saved #NAME?. Type '-word there."
        )
    if re.search(r"\w:$", keyword):
        raise EarshotError(f"line {number}: {keyword!r} looks like a heading. Put # and a space before it.")
    if re.search(r"^\w++\s*+=\s*+[\[\"]|[\[(][\"']|[\"'][\])]$", keyword):
        raise EarshotError(f"line {number}: this looks like code. Write only the keywords, one a line.")
    return keyword


def _in_json(text: str) -> Iterator[_Line]:
    try:
        items = json.loads(text)
    except (json.JSONDecodeError, RecursionError) as error:
        raise EarshotError(f"line {getattr(error, 'lineno', 1)}: not valid JSON. Write one keyword a line.") from None
    if isinstance(items, dict) and len(items) == 1:
        [items] = items.values()
    if not isinstance(items, list) or not all(isinstance(item, str) for item in items):
        raise EarshotError('line 1: JSON must be one list of keywords, as in ["flood", "storm surge"].')
    for item in dict.fromkeys(items):
        yield text.count("\n", 0, max(0, text.find(item))) + 1, item


def _in_lines(all_lines: list[str]) -> Iterator[_Line]:
    lines = [(number, line) for number, line in enumerate(all_lines, 1) if line.strip(" \t\xa0,;")]
    for number, line in _unnumbered(_without_header(lines)):
        for part in _COMMA.split(_LABEL.sub("", _BULLET.sub("", line)).rstrip("; \t")):
            if part.strip().strip('"'):
                yield number, part.strip()


def _unnumbered(lines: list[_Line]) -> list[_Line]:
    """Numbers are dropped if they count the lines from 1. A lone "1. Mai" or "2024 election" is a keyword."""
    numbers = [int(found[1]) for _, line in lines if (found := _NUMBERING.match(line))]
    if len(numbers) > 1 and numbers[0] == 1 and 2 * len(numbers) > len(lines):
        return [(number, _NUMBERING.sub("", line)) for number, line in lines]
    return lines


def _without_header(lines: list[_Line]) -> list[_Line]:
    """The column that a table's header calls keywords, or else every line."""
    for index, (number, line) in enumerate(lines[:10]):
        separator = max(",;\t|", key=line.count)
        header = [cell.strip().lower() for cell in next(_rows([(number, line)], separator))[1]]
        if index and any(map(_SURE_HEADER.fullmatch, header)):
            raise EarshotError(f"line {number} looks like a header. Put # and a space before each line above it.")
        # On a file's only line, "tags" or "term" is a keyword.
        if not index and any(map((_HEADER if lines[1:] else _SURE_HEADER).fullmatch, header)):
            return lines[1:] if len(header) == 1 else _column(header, lines, separator)
    _refuse_unnamed_table(lines)
    return lines


def _column(header: list[str], lines: list[_Line], separator: str) -> list[_Line]:
    named = [name for name in header if _HEADER.fullmatch(name) or _EXCLUSIONS.search(name)]
    if len(named) > 1:
        raise EarshotError(
            f"line {lines[0][0]}: the columns {named[0]!r} and {named[1]!r} both bear on the keywords. "
            "Keep one column of them, with - before each that excludes."
        )
    column, found = header.index(named[0]), []
    for number, cells in _rows(lines[1:], separator):
        if any(cell.strip() for cell in cells[len(header) :]):
            raise EarshotError(f"line {number} has more columns than the header on line {lines[0][0]}.")
        found += [(number, part) for cell in cells[column : column + 1] for part in cell.splitlines()]
    # It may as well be the oil company, so it is not dropped in silence either.
    if len(found) > 1 and says_total(found[-1][1]) and any(re.match(r"[\d=]", cell) for cell in cells):
        raise EarshotError(f"line {found[-1][0]} looks like a total. Remove it or, if it is a keyword, move it up.")
    return found


def _rows(lines: list[_Line], separator: str) -> Iterator[tuple[int, list[str]]]:
    """Each row with the number of its last line; a quoted cell may span several."""
    reader = csv.reader((line + "\n" for _, line in lines), delimiter=separator, skipinitialspace=True)
    try:
        for cells in reader:
            yield lines[reader.line_num - 1][0], cells
    except csv.Error as error:
        raise EarshotError(f"line {lines[reader.line_num - 1][0]}: {error}.") from None


def _refuse_unnamed_table(lines: list[_Line]) -> None:
    """Lines of several keywords are a table if they are equally long, and a column holds numbers or repeats itself."""
    rows = [[cell.strip() for cell in line.rstrip(", \t").split(",")] for _, line in lines]
    if len(rows) < 2 or len(rows[0]) < 2 or len({len(row) for row in rows}) > 1:
        return
    for column in zip(*dict.fromkeys(map(tuple, rows)), strict=True):
        if len(set(column)) < len(column) or (column[1:] and all(map(_NUMBER.fullmatch, column[1:]))):
            raise EarshotError(f"line {lines[0][0]}: this looks like a table. Name one column keyword in a header.")
