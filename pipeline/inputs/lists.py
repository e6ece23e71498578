"""Lists of accounts, as people type or save them."""

import json
import re
from collections.abc import Sequence

from pipeline.config.settings import Settings
from pipeline.store import files
from policy_state.errors import EarshotError
from transforms.parse import delimited
from transforms.parse.columns import USUAL_NAMES, matching
from transforms.parse.identifiers import handle, identifier, rounded_example
from transforms.parse.problems import MAX_RECORD_BYTES, MEGABYTE, Unusable, quoted

_HEADERS = [
    *USUAL_NAMES["author_id"],
    *"id id_str ids user_ids dids".split(),  # noqa: SIM905
    *USUAL_NAMES["author"],
    *"accounts handles usernames screen_names users authors seed seeds profile profile_url url link".split(),  # noqa: SIM905
]
_COMMENT = re.compile(r"(^|\s)(#|//).*")
_ACCOUNT = re.compile(r"\w[\w.:@%-]*")
_INVISIBLE = re.compile("[\u200b-\u200f\u202a-\u202e\u2060-\u2069\ufeff]")
_BULLET = re.compile(r"^\s*([-*•]|\d{1,3}[.)])\s+")
_QUOTES = "\"'“”‘’[] \t\xa0"  # noqa: RUF001

_Cell = tuple[int, str]  # with its line


def read_accounts(path: str) -> list[str]:
    """The distinct accounts in their order: ids as they are, handles in lower case without the @."""
    text = _text(path)
    cells = _table_column(path, text) or _listed(path, text)
    if example := rounded_example(cell for _, cell in cells):
        line = next((n for n, cell in cells if example in cell), cells[0][0])
        raise EarshotError(
            f"{path}, line {line}: the ids were rounded (one reads {quoted(example)}), as spreadsheets do to long "
            "numbers. Export the list again with that column as text, or list handles."
        )
    accounts = list(dict.fromkeys(account for n, cell in cells if (account := _account(path, n, cell))))
    if not accounts:
        raise EarshotError(f"{path} lists no accounts. Write one handle or id a line.")
    return accounts


def _text(path: str) -> str:
    try:
        with files.open_bytes(path) as file:
            data = file.read(MAX_RECORD_BYTES + 1)
    except (FileNotFoundError, IsADirectoryError):
        raise EarshotError(f"{path}: there is no such file of accounts.") from None
    if len(data) > MAX_RECORD_BYTES:
        raise EarshotError(f"{path} is over {MAX_RECORD_BYTES // MEGABYTE} MB, the limit for a list of accounts.")
    if data.startswith((b"PK\3\4", b"\xd0\xcf\x11\xe0", b"PAR1", b"\x1f\x8b", b"{")):
        raise EarshotError(f"{path} is not a plain list. Save it as text or CSV (UTF-8), one account a line.")
    # A stray byte does no harm in a comment, and in an account it is refused below.
    return _INVISIBLE.sub("", data.decode(json.detect_encoding(data), errors="replace"))


def _table_column(path: str, text: str) -> list[_Cell]:
    """The accounts of a table with a header: its ids if they are whole, or else its handles."""
    data = re.sub(r"(?m)^\s*?#.*", "", text).encode()
    dialect = delimited.find_dialect(data, lambda header: bool(_account_columns(header)))
    names = _account_columns(dialect.header)
    if len(dialect.header) < 2 or not names:
        return []
    rows = []
    for line, row, _ in delimited.rows(((len(part), part) for part in (data + b"\n").splitlines(True)), dialect):
        if isinstance(row, Unusable):
            raise EarshotError(f"{path}, line {line}: {row}.")
        if row:
            rows.append((line, row))
    columns = [[(line, row.get(name, "").strip()) for line, row in rows] for name in names]
    return min(columns, key=_flaws) or [(0, "")]


def _account_columns(header: Sequence[str]) -> list[str]:
    return [name for name in matching(header, _HEADERS) if not name.startswith("@")]


def _flaws(column: list[_Cell]) -> tuple[bool, bool, int]:
    cells = [cell for _, cell in column]
    row_numbers = all(re.fullmatch(r"\d{0,4}", cell) for cell in cells)
    return rounded_example(cells) is not None, row_numbers, cells.count("")


def _listed(path: str, text: str) -> list[_Cell]:
    """The accounts of a plain list, which may have a title and a heading."""
    numbered = ((n, _words(_BULLET.sub("", _COMMENT.sub("", line)))) for n, line in enumerate(text.splitlines(), 1))
    lines = [(n, words) for n, words in numbered if words]
    for index, (_, words) in enumerate(lines):
        if len(words) == 1 and _account_columns(words):
            lines = lines[index + 1 :]
            break
        if not any(" " in word for word in words):  # further down, "user" is an account
            break
    shapes = {tuple(word.isdigit() for word in words) for _, words in lines}
    if len(lines) > 1 and len(shapes) == 1 and len(set(*shapes)) > 1:
        raise EarshotError(f"{path} looks like a table. Add a header that calls one column handle or user_id.")
    return [(n, word) for n, words in lines for word in words]


def _words(line: str) -> list[str]:
    if re.fullmatch(r'\s*"\d{1,3}(,\d{3})+"\s*', line):  # one number, with thousands separators
        return [line.strip(_QUOTES)]
    found: list[str] = []
    for part in re.split(r"[;|\t]|,(?!\d+E\+)", line):
        words = [part.strip()] if part.startswith('="') else part.strip(_QUOTES).split()
        # "@a @b" is two accounts, but "Jane Doe" is not.
        several = all(word[0] == "@" or re.search(r"^\d+$|\w[.:]\S", word) for word in words)
        found += words if several else [" ".join(words)]
    return found


def _account(path: str, line: int, cell: str) -> str | None:
    try:
        account = identifier(cell) if cell.startswith("did:") else handle(cell)
    except Unusable as problem:
        raise EarshotError(f"{path}, line {line}: {problem}.") from None
    if account is not None and not _ACCOUNT.fullmatch(account):
        raise EarshotError(
            f"{path}, line {line}: {quoted(cell)} is not a handle, an id or a profile's address. "
            "Write one account a line, and start comments with #."
        )
    return account


def read_seeds(settings: Settings) -> list[str]:
    if settings.seeds is not None:
        return read_accounts(settings.seeds)
    if settings.discover == "interactions" and not (settings.sample_rate or settings.pilot):
        raise EarshotError(
            "Discovery by interactions needs somewhere to start: give seeds, a file of accounts, or a pilot."
        )
    return []
