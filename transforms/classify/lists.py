"""What the files that define a topic may hold: a list of keywords, or texts that are labelled as on topic or not."""

import functools
import json
import re
from collections.abc import Callable, Iterator, Sequence

from policy_state.errors import EarshotError
from transforms.classify.keywords import COMMA, MAX_KEYWORDS, check_new_keyword, parse_keyword
from transforms.classify.spec import TopicSpec, naming_topic
from transforms.parse.lists import Line, ListFile, ListTable, read_file, says_total, table_columns

_SURE_HEADER = re.compile(r"(?:key|search)[ _-]?(?:word|term|phrase)s?", re.IGNORECASE)
_HEADER = re.compile(rf"{_SURE_HEADER.pattern}|(?:hashtag|term|phrase|word|tag)s?|query|queries", re.IGNORECASE)
_EXCLUSIONS = re.compile(r"(?i)exclu|negat|^(?:not|include|use|active)$")
_COMMENT = re.compile(r"(?:^|\s)(?<!#)#++(?:\s.*|$)|^\s*+//.*|^sep=.$|^```.*")
_BULLET = re.compile(r"^\s*+[*\u2022]\s+")
_NUMBERING = re.compile(r"^\s*+\(?(\d{1,4})(?:[.):]\s*+|\s++)(?=\D)")
_LABEL = re.compile(rf"^\s*+(?:{_HEADER.pattern}):", re.IGNORECASE)
_JSON = re.compile(r"\s*+(?:\{|\[\s*+[\"'{\[\]])")
_NUMBER = re.compile(r"[\d.]+")


def check_new_keywords(spec: TopicSpec, earlier: TopicSpec | None = None) -> None:
    """Refuse what a user gives now and could never match. The keywords of a study's `earlier` topic may stay."""
    old = [earlier, *earlier.topics.values()] if earlier else []
    check = functools.partial(check_new_keyword, in_use={keyword for each in old for keyword in each.keywords})
    for name, each in [("", spec), *spec.topics.items()]:
        with naming_topic(name):
            for keyword in each.keywords:
                check(keyword)
            if each.keywords_file:
                read_keywords(each.keywords_file, check)


def read_keywords(path: str, check: Callable[[str], object] = parse_keyword) -> list[str]:
    """The keywords in a list, a table with a header, or JSON, each as it could be given to --keywords."""
    return list(_keywords_in(ListFile.read(path, "keyword", 2), check))


@functools.lru_cache(maxsize=4)
def _keywords_in(file: ListFile, check: Callable[[str], object]) -> tuple[str, ...]:
    if "\ufffd" in file.text:
        raise EarshotError(f"{file.name} is not UTF-8 text. Save it as UTF-8.")
    file = file.without(_COMMENT)
    keywords: dict[str, None] = {}
    for line, keyword in _in_json(file) if _JSON.match(file.text) else _in_lines(file):
        try:
            _refuse_stray_line(keyword)
            check(keyword)
            keywords[keyword] = None
        except EarshotError as error:
            raise file.error(line, str(error)) from None
        if len(keywords) > MAX_KEYWORDS:
            raise file.error(line, f"the limit is {MAX_KEYWORDS:,} keywords.")
    if not keywords:
        raise EarshotError(f"{file.name} holds no keywords. Write one a line.")
    return tuple(keywords)


def _refuse_stray_line(keyword: str) -> None:
    if keyword == "#NAME?":
        raise EarshotError("a spreadsheet took -word for a formula and saved #NAME?. Type '-word there.")
    if re.search(r"\w:$", keyword):
        raise EarshotError(f"{keyword!r} looks like a heading. Put # and a space before it.")
    if re.search(r"^\w++\s*+=\s*+[\[\"]|[\[(][\"']|[\"'][\])]$", keyword):
        raise EarshotError("this looks like code. Write only the keywords, one a line.")


def _in_json(file: ListFile) -> Iterator[Line]:
    try:
        items = json.loads(file.text)
    except (json.JSONDecodeError, RecursionError) as error:
        raise file.error(getattr(error, "lineno", 1), "not valid JSON. Write one keyword a line.") from None
    if isinstance(items, dict) and len(items) == 1:
        [items] = items.values()
    if not isinstance(items, list) or not all(isinstance(item, str) for item in items):
        raise file.error(1, 'JSON must be one list of keywords, as in ["flood", "storm surge"].')
    for item in dict.fromkeys(items):
        yield file.text.count("\n", 0, max(0, file.text.find(item))) + 1, item


def _in_lines(file: ListFile) -> Iterator[Line]:
    for number, line in _unnumbered(_without_header(file)):
        for part in COMMA.split(_LABEL.sub("", _BULLET.sub("", line)).rstrip("; \t")):
            if part.strip().strip('"'):
                yield number, part.strip()


def _unnumbered(lines: list[Line]) -> list[Line]:
    """Numbers are dropped if they count the lines from 1. A lone "1. Mai" or "2024 election" is a keyword."""
    numbers = [int(found[1]) for _, line in lines if (found := _NUMBERING.match(line))]
    if len(numbers) > 1 and numbers[0] == 1 and 2 * len(numbers) > len(lines):
        return [(number, _NUMBERING.sub("", line)) for number, line in lines]
    return lines


def _without_header(file: ListFile) -> list[Line]:
    """The column that a table's header calls keywords, or else every line."""
    lines = file.lines()
    for index, (number, line) in enumerate(lines[:10]):
        cells = [cell.strip(' "') for cell in re.split(r"[,;\t|]", line)]
        if index and any(map(_SURE_HEADER.fullmatch, cells)):
            raise file.error(number, "this looks like a header. Put # and a space before each line above it.")
        # On a file's only line, "tags" or "term" is a keyword.
        if not index and any(map((_HEADER if lines[1:] else _SURE_HEADER).fullmatch, cells)):
            table = file.table(lambda header: any(map(_HEADER.fullmatch, header))) if cells[1:] else None
            return _column(file, table) if table else lines[1:]
    _refuse_unnamed_table(file, lines)
    return lines


def _column(file: ListFile, table: ListTable) -> list[Line]:
    first, *others = (name for name in table.header if _HEADER.fullmatch(name) or _EXCLUSIONS.search(name))
    if others:
        raise file.error(
            table.line,
            f"the columns {first!r} and {others[0]!r} both bear on the keywords. "
            "Keep one column of them, with - before each that excludes.",
        )
    found = [(number, part) for number, cell in table.column(first) for part in cell.splitlines()]
    # It may as well be the oil company, so it is not dropped in silence either.
    if found[1:] and says_total(found[-1][1]) and any(re.match(r"\s*[\d=]", c) for c in table.rows[-1][1].values()):
        raise file.error(found[-1][0], "this looks like a total. Remove it or, if it is a keyword, move it up.")
    return found


def _refuse_unnamed_table(file: ListFile, lines: list[Line]) -> None:
    """Lines of several keywords are a table if they are equally long, and a column holds numbers or repeats itself."""
    rows = [[cell.strip() for cell in line.rstrip(", \t").split(",")] for _, line in lines]
    if len(rows) < 2 or len(rows[0]) < 2 or len({len(row) for row in rows}) > 1:
        return
    for column in zip(*dict.fromkeys(map(tuple, rows)), strict=True):
        if len(set(column)) < len(column) or (column[1:] and all(map(_NUMBER.fullmatch, column[1:]))):
            raise file.error(lines[0][0], "this looks like a table. Name one column keyword in a header.")


TEXT_COLUMNS = ["text", "tweet", "post", "message", "content"]
LABEL_COLUMNS = ["label", "class", "category", "topic", "on_topic"]
_YES, _NO = ("yes", "y", "true", "1", "1.0"), ("no", "n", "false", "0", "0.0")


def read_answers(
    path: str, encoding: str | None = None, also: Sequence[str] = ()
) -> tuple[list[bool | None], dict[str, list[str]]]:
    """Each row's answer, None if it has none yet, and the table's `text` with whichever of `also` it has."""
    content = read_file(path, f"There is no file of labelled texts at {path}.", unpack=True)
    wanted = {"text": TEXT_COLUMNS, "label": LABEL_COLUMNS} | {name: [name] for name in also}
    columns = table_columns(content, path, wanted, encoding, optional=also)
    for number, label in enumerate(columns["label"], 1):
        if label.lower() not in ("", *_YES, *_NO):
            raise EarshotError(f"{path}: example {number} has the label {label[:40]!r}. Write yes or no.")
    return [label.lower() in _YES if label else None for label in columns["label"]], columns
