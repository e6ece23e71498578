"""Read the small files that a user writes by hand: lists of keywords or accounts, and tables of labelled texts.

Each may be text, CSV or a workbook, compressed or not. Nothing in one is passed over: what is wrong is refused with its
line, since there is nowhere to count it.
"""

import io
import json
import re
from collections.abc import Callable, Collection, Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from itertools import chain, groupby
from typing import Any, NamedTuple

import fsspec

from policy_state.errors import EarshotError
from transforms.parse import delimited
from transforms.parse.columns import USUAL_NAMES, listed, matching, plain
from transforms.parse.containers import InputFile, is_workbook, sheets_as_csv
from transforms.parse.problems import MEGABYTE, Unusable, check_expansion, quoted, weight
from transforms.parse.values import handle, identifier, rounded_example

Line = tuple[int, str]  # a line or a cell, after the number of its line

_COMMA = re.compile("[,\uff0c\u3001\u060c]")  # also as Chinese, Japanese and Arabic write it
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
        is_table = len(dialect.header) > 1 and familiarity(dialect.header)
        return _table(InputFile.in_memory(self.name, data).split_by(dialect)) if is_table else None

    def error(self, line: int, reason: str) -> EarshotError:
        return EarshotError(f"{self.name}, line {line}: {reason}")


def _says_total(cell: str) -> bool:
    """Whether a cell is the label of a spreadsheet's row of sums."""
    return cell.strip(" :").casefold() in _TOTALS


def _first_sheet(data: bytes, name: str) -> bytes | None:
    return next(iter(sheets_as_csv(data, name).values())) if is_workbook(io.BytesIO(data), name) else None


def _table(file: InputFile, columns: Sequence[str] | None = None) -> ListTable:
    """The rows that are not empty, unless one is broken."""
    rows = []
    for line, row, _ in file.rows(columns):
        if isinstance(row, Unusable):
            raise EarshotError(f"{file.place(line)}: {row}.")
        rows += [(line, row)] if row else []
    header = list(file.columns or {column: None for _, row in rows for column in row})
    return ListTable(file.dialect.header_line, header, rows)


# Keywords

_SURE_HEADER = re.compile(r"(?:key|search)[ _-]?(?:word|term|phrase)s?", re.IGNORECASE)
_HEADER = re.compile(rf"{_SURE_HEADER.pattern}|(?:hashtag|term|phrase|word|tag)s?|query|queries", re.IGNORECASE)
_EXCLUSIONS = re.compile(r"(?i)exclu|negat|^(?:not|include|use|active)$")
_KEYWORD_COMMENT = re.compile(r"(?:^|\s)(?<!#)#++(?:\s.*|$)|^\s*+//.*|^sep=.$|^```.*")
_KEYWORD_BULLET = re.compile(r"^\s*+[*\u2022]\s+")
_NUMBERING = re.compile(r"^\s*+\(?(\d{1,4})(?:[.):]\s*+|\s++)(?=\D)")
_LABEL = re.compile(rf"^\s*+(?:{_HEADER.pattern}):", re.IGNORECASE)
_JSON = re.compile(r"\s*+(?:\{|\[\s*+[\"'{\[\]])")
_CODE = re.compile(r"^\w++\s*+=\s*+[\[\"]|[\[(][\"']|[\"'][\])]$")
_NUMBER = re.compile(r"[\d.]+")


def keyword_entries(file: ListFile) -> Iterator[Line]:
    """What a list, a table with a header, or JSON gives as keywords. Whether each is one is for the caller to say."""
    if "\ufffd" in file.text:
        raise EarshotError(f"{file.name} is not UTF-8 text. Save it as UTF-8.")
    file = file.without(_KEYWORD_COMMENT)
    for line, entry in _json_keywords(file) if _JSON.match(file.text) else _listed_keywords(file):
        if entry == "#NAME?":
            raise file.error(line, "a spreadsheet took -word for a formula and saved #NAME?. Type '-word there.")
        if re.search(r"\w:$", entry):
            raise file.error(line, f"{entry!r} looks like a heading. Put # and a space before it.")
        if _CODE.search(entry):
            raise file.error(line, "this looks like code. Write only the keywords, one a line.")
        yield line, entry


def _json_keywords(file: ListFile) -> Iterator[Line]:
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


def _listed_keywords(file: ListFile) -> Iterator[Line]:
    for number, line in _unnumbered(_keyword_lines(file)):
        for part in _COMMA.split(_LABEL.sub("", _KEYWORD_BULLET.sub("", line)).rstrip("; \t")):
            if part.strip().strip('"'):
                yield number, part.strip()


def _unnumbered(lines: list[Line]) -> list[Line]:
    """Numbers are dropped if they count the lines from 1. A lone "1. Mai" or "2024 election" is a keyword."""
    numbers = [int(found[1]) for _, line in lines if (found := _NUMBERING.match(line))]
    if len(numbers) > 1 and numbers[0] == 1 and 2 * len(numbers) > len(lines):
        return [(number, _NUMBERING.sub("", line)) for number, line in lines]
    return lines


def _keyword_lines(file: ListFile) -> list[Line]:
    """The column that a table's header calls keywords, or else every line."""
    lines = file.lines()
    for index, (number, line) in enumerate(lines[:10]):
        cells = [cell.strip(' "') for cell in re.split(r"[,;\t|]", line)]
        if index and any(map(_SURE_HEADER.fullmatch, cells)):
            raise file.error(number, "this looks like a header. Put # and a space before each line above it.")
        # On a file's only line, "tags" or "term" is a keyword.
        if not index and any(map((_HEADER if lines[1:] else _SURE_HEADER).fullmatch, cells)):
            table = file.table(lambda header: any(map(_HEADER.fullmatch, header))) if cells[1:] else None
            return _keyword_column(file, table) if table else lines[1:]
    _refuse_unnamed_table(file, lines)
    return lines


def _keyword_column(file: ListFile, table: ListTable) -> list[Line]:
    first, *others = (name for name in table.header if _HEADER.fullmatch(name) or _EXCLUSIONS.search(name))
    if others:
        raise file.error(
            table.line,
            f"the columns {first!r} and {others[0]!r} both bear on the keywords. "
            "Keep one column of them, with - before each that excludes.",
        )
    found = [(number, part) for number, cell in table.column(first) for part in cell.splitlines()]
    # It may as well be the oil company, so it is not dropped in silence either.
    if found[1:] and _says_total(found[-1][1]) and any(re.match(r"\s*[\d=]", c) for c in table.rows[-1][1].values()):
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


# Labelled texts

TEXT_COLUMNS = ["text", "tweet", "post", "message", "content"]
LABEL_COLUMNS = ["label", "class", "category", "topic", "on_topic"]


def open_table(path: str, if_absent: str) -> InputFile:
    """One file for `read_columns`; of a workbook, its first sheet."""
    sheet = _first_sheet(data := read_file(path, if_absent, unpack=True), path)
    return replace(InputFile.in_memory(path, sheet or data), workbook=bool(sheet))


def read_columns(
    files: Iterable[InputFile],
    wanted: Mapping[str, Sequence[str]],
    encoding: str | None = None,
    optional: Collection[str] = (),
) -> dict[str, list[str]]:
    """For each key of `wanted`, the cells of each table's first column that has one of its names. An empty one is "".

    A key in `optional` is left out if a table has no such column. Only a workbook's first sheet is read.

    >>> read_columns([InputFile.in_memory("a.csv", b"Tweet,n\\nhi,1\\n")], {"text": ["tweet"]})
    {'text': ['hi']}
    """
    books = groupby(files, lambda file: file.among if file.workbook else file)
    parts = [_columns(next(sheets), wanted, encoding, optional) for _, sheets in books]
    return {key: [cell for part in parts for cell in part[key]] for key in wanted if all(key in part for part in parts)}


def _columns(
    file: InputFile, wanted: Mapping[str, Sequence[str]], encoding: str | None, optional: Collection[str]
) -> dict[str, list[str]]:
    if file.damage:
        raise EarshotError(f"{file.name}: {file.damage}.")
    names = {key: [*usual, key] for key, usual in wanted.items()}
    file = file.recognised(encoding, lambda cells: sum(bool(matching(cells, usual)) for usual in names.values()))
    table, columns = _table(file, matching(file.columns, chain(*names.values())) or None), dict[str, str]()
    for key, usual in names.items():
        candidates = [column for column in matching(table.header, usual) if column not in columns.values()]
        if candidates and table.header.count(candidates[0]) > 1:
            raise EarshotError(f"{file.name} has two columns named {candidates[0]!r}. Rename or remove one.")
        if candidates:
            columns[key] = candidates[0]
        elif key not in optional:
            raise EarshotError(
                f"{file.name} has no column for {key}. Its columns are: {listed(table.header) or 'none'}. "
                f"Name one of them {' or '.join(wanted[key][:3] or [key])}."
            )
    found = [[_one_value(row, column, file.place(n)) for column in columns.values()] for n, row in table.rows]
    return {key: [cells[index] for cells in found if any(cells)] for index, key in enumerate(columns)}


def _one_value(row: Mapping[str, Any], column: str, place: str) -> str:
    if isinstance(cell := row.get(column), list) and len(cell) == 1:
        cell = cell[0]
    if isinstance(cell, list | dict):
        raise EarshotError(f"{place}: {column!r} holds a list or an object, where one value is needed.")
    if cell is None or cell != cell:
        return ""
    return str(int(cell) if isinstance(cell, float) and cell.is_integer() else cell).strip()


# Accounts

_PLATFORMS = "twitter x bluesky bsky mastodon reddit".split()  # noqa: SIM905
_WORDS = "handle username screen_name account user profile url link name".split()  # noqa: SIM905
_ACCOUNT_HEADERS = [  # best first: those of ids, then those of handles
    *USUAL_NAMES["author_id"],
    *(f"{platform}_{word}" for platform in _PLATFORMS for word in ("id", "ids", "user_id", "account_id", "did")),
    *"id id_str ids user_ids account_ids dids uid".split(),  # noqa: SIM905
    *(name for name in USUAL_NAMES["author"] if name not in ("author_name", "name")),
    *(f"{platform}_{word}{plural}" for platform in _PLATFORMS for word in _WORDS for plural in ("", "s")),
    *_PLATFORMS,
    *"account_address accounts handles usernames screen_names users authors seed seeds seed_accounts".split(),  # noqa: SIM905
    *"profile profile_url url link account_name author_name name names".split(),  # noqa: SIM905
]
_GROUP = re.compile(
    r"""(https?://)?(www\.|mobile\.)?(
          bsky\.app/(profile/[^/]+/(lists|feed)|starter-pack|starter-pack-short|start)/
        | go\.bsky\.app/
        | (twitter|x)\.com/(i/communities|\w+/lists)/ )\S+
    | at://[^/]+/app\.bsky\.(graph\.list|graph\.starterpack|feed\.generator)/\S+""",
    re.VERBOSE | re.IGNORECASE,
)
_ACCOUNT_COMMENT = re.compile(r"(^|\s)(#|//|```).*")
_TABLE_COMMENT = re.compile(r"^[ \t]*#(?![,;\t]).*")  # a table's first column may be called #
_ACCOUNT = re.compile(r"\w([\w.:@%-]*[\w%-])?")
_MARKED = re.compile(r"^@|^/?u/|^\d+$|\w[.:@]\S")  # what only an account looks like, unlike a bare word
_HANDLE_LIKE = re.compile(r"[@_]|\w\.[a-z]|^[a-z]")
_INVISIBLE = re.compile("[\u200b-\u200f\u202a-\u202e\u2060-\u2069\ufeff]")
_ACCOUNT_BULLET = re.compile(r"^\s*([-*•]|\d{1,4}[.)])\s+")
_QUOTES = "\"'“”‘’[] \t\xa0"  # noqa: RUF001


def read_accounts(path: str, *, groups: bool = False) -> list[str]:
    """The distinct accounts in order: handles in lower case without the @, and ids as typed.

    The address of a list is taken only with `groups`, as only a live source can turn it into its members.
    """
    file = ListFile.read(path, "account", 32).without(_INVISIBLE)
    if re.match(r"\s*(\[\s*)?\{", file.text[:1000]):
        raise EarshotError(f"{path} is not a plain list. Save it as text or CSV (UTF-8), one account a line.")
    table = file.without(_TABLE_COMMENT).table(lambda header: bool(_account_columns(header)))
    cells = _without_x(_account_column(file, table) if table else _listed_accounts(file))
    for line, cell in cells:
        if _says_total(cell):
            raise _not_an_account(file, line, cell)
    if example := rounded_example(cell for _, cell in cells):
        line = next((n for n, cell in cells if example in cell), cells[0][0])
        raise file.error(
            line,
            f"the ids were rounded (one reads {quoted(example)}), as spreadsheets do to long numbers. "
            "Export the list again with that column as text, or list handles.",
        )
    accounts = list(dict.fromkeys(account for n, cell in cells if (account := _account(file, n, cell))))
    if not accounts:
        raise EarshotError(f"{path} lists no accounts. Write one handle or id a line.")
    if not groups and (group := next(filter(_GROUP.fullmatch, accounts), None)):
        raise EarshotError(
            f"{path}: {quoted(group)} is a list of accounts, not an account. "
            "Run `earshot seeds ADDRESS` to list its members."
        )
    return accounts


def _account_column(file: ListFile, table: ListTable) -> list[Line]:
    """The accounts of a table with a header: its ids if they are whole, or else its handles."""
    names = _account_columns(table.header)
    while table.rows and _is_total(table.rows[-1][1], names):
        table.rows.pop()
    platforms = {first: name for name in names if (first := re.split(r"[\W_]", name.casefold())[0]) in _PLATFORMS}
    if len(platforms) > 1:
        mixed = listed(list(platforms.values()))
        raise file.error(table.line, f"the columns {mixed} hold accounts of different platforms. Keep only one.")
    best = min(names, key=lambda name: _flaws(name, table.column(name)))
    # A column of names or of small numbers is not to be taken while another may hold the accounts.
    is_doubtful = plain(best) in ("name", "names") or _flaws(best, table.column(best))[1]
    for name in table.header if is_doubtful else ():
        cells = [cell for _, cell in table.column(name)]
        if name != best and len(set(cells)) == len(cells) and any(map(_HANDLE_LIKE.search, cells)):
            raise file.error(
                table.line,
                f"the accounts could be in column {best!r} or in {name!r}. Call their column handle or user_id.",
            )
    return table.column(best)


def _without_x(cells: list[Line]) -> list[Line]:
    """rtweet puts an x before every id. One such entry among others is a handle, unless it is too long for one."""
    digits = 3 if all(re.fullmatch(r"(x\d+)?", cell) for _, cell in cells) else 15
    return [(line, re.sub(rf"^x(?=\d{{{digits},}}$)", "", cell)) for line, cell in cells]


def _account_columns(header: Sequence[str]) -> list[str]:
    return [name for name in matching(header, _ACCOUNT_HEADERS) if not name.startswith("@")]


def _is_total(row: dict[str, str], account_columns: list[str]) -> bool:
    """Whether a row is a spreadsheet's sum: it says Total, has a number, and names no account."""
    others = {name: cell.strip() for name, cell in row.items() if not _says_total(cell)}
    has_number = any(re.match(r"\d", cell) for cell in others.values())
    return len(others) < len(row) and has_number and not any(map(others.get, account_columns))


def _flaws(name: str, column: list[Line]) -> tuple[bool, bool, bool, int]:
    """What speaks against a column of accounts, worst first."""
    cells = [cell for _, cell in column]
    row_numbers = all(re.fullmatch(r"\d{0,4}", cell) for cell in cells)
    is_display_name = plain(name) in ("name", "names", "authorname") or any(" " in cell for cell in cells)
    return rounded_example(cells) is not None, row_numbers, is_display_name, cells.count("")


def _not_an_account(file: ListFile, line: int, word: str) -> EarshotError:
    return file.error(
        line,
        f"{quoted(word)} looks like a heading or a total. "
        "Remove it, or start the line with #. If it is an account, write an @ before it.",
    )


def _listed_accounts(file: ListFile) -> list[Line]:
    """The accounts of a plain list, which may have a title and a heading."""
    typed = file.without(_ACCOUNT_COMMENT).without(_ACCOUNT_BULLET).lines()
    lines = [(n, words) for n, line in typed if (words := _account_words(line))]
    for index, (_, words) in enumerate(lines):
        if len(words) == 1 and _account_columns(words):
            lines = lines[index + 1 :]
            break
        if not any(" " in word for word in words):  # further down, "user" is an account
            break
    cells = [(n, word) for n, words in lines for word in words]
    bare = [(n, word) for n, word in cells if not _MARKED.search(word)]
    is_grid = len(lines) > 1 and len({len(words) for _, words in lines}) == 1 and len(lines[0][1]) > 1
    if is_grid and (bare or len({word.isdigit() for _, word in cells}) > 1):
        raise file.error(
            lines[0][0],
            "this looks like a table. Give it a header that calls one column handle or user_id, "
            "or write one account a line.",
        )
    # Among accounts that are marked as such, a bare word with a capital is a party, a country or the like.
    headings = [(n, word) for n, word in bare if word[0].isupper() and _ACCOUNT.fullmatch(word)]
    if headings and 2 * len(bare) <= len(cells) and len(headings) == len(bare):
        raise _not_an_account(file, *headings[0])
    return cells


def _account_words(line: str) -> list[str]:
    """The entries on one line of a plain list."""
    if re.fullmatch(r'\s*"\d{1,3}(,\d{3})+"\s*', line):  # one number, with thousands separators
        return [line.strip(_QUOTES)]
    found: list[str] = []
    for part in re.split(r"[;|\t\uff0c\u3001\u060c]|,(?!\d+E\+)", line):
        words = [part.strip()] if part.startswith('="') else part.strip(_QUOTES).split()
        # "@a @b" is two accounts, but "Jane Doe" is not.
        found += words if all(_MARKED.search(word) for word in words) else [" ".join(words)]
    return found


def _account(file: ListFile, line: int, cell: str) -> str | None:
    if _GROUP.fullmatch(cell):
        return cell
    try:
        account = identifier(cell) if cell.startswith("did:") else handle(cell)
    except Unusable as problem:
        raise file.error(line, f"{problem}.") from None
    if account is not None and not _ACCOUNT.fullmatch(account):
        raise file.error(
            line,
            f"{quoted(cell)} is not a handle, an id or a profile's address. "
            "Write one account a line, and start comments with #.",
        )
    return account
