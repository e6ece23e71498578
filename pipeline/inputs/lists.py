"""What a list of accounts may hold, as people type or save one."""

import re
from collections.abc import Sequence

from policy_state.errors import EarshotError
from transforms.parse.columns import USUAL_NAMES, listed, matching, plain
from transforms.parse.lists import Line, ListFile, ListTable, says_total
from transforms.parse.problems import Unusable, quoted
from transforms.parse.values import handle, identifier, rounded_example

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
_COMMENT = re.compile(r"(^|\s)(#|//|```).*")
_TABLE_COMMENT = re.compile(r"^[ \t]*#(?![,;\t]).*")  # a table's first column may be called #
_ACCOUNT = re.compile(r"\w([\w.:@%-]*[\w%-])?")
_MARKED = re.compile(r"^@|^/?u/|^\d+$|\w[.:@]\S")  # what only an account looks like, unlike a bare word
_HANDLE_LIKE = re.compile(r"[@_]|\w\.[a-z]|^[a-z]")
_INVISIBLE = re.compile("[\u200b-\u200f\u202a-\u202e\u2060-\u2069\ufeff]")
_BULLET = re.compile(r"^\s*([-*•]|\d{1,4}[.)])\s+")
_QUOTES = "\"'“”‘’[] \t\xa0"  # noqa: RUF001


def _is_group(text: str) -> bool:
    """Whether this is the address of a list, a starter pack or a feed."""
    return bool(_GROUP.fullmatch(text))


def read_accounts(path: str, *, groups: bool = False) -> list[str]:
    """The distinct accounts in order: handles in lower case without the @, and ids as typed.

    The address of a list is taken only with `groups`, as only a live source can turn it into its members.
    """
    file = ListFile.read(path, "account", 32).without(_INVISIBLE)
    if re.match(r"\s*(\[\s*)?\{", file.text[:1000]):
        raise EarshotError(f"{path} is not a plain list. Save it as text or CSV (UTF-8), one account a line.")
    table = file.without(_TABLE_COMMENT).table(lambda header: bool(_account_columns(header)))
    cells = _without_guards(_account_column(file, table) if table else _listed_accounts(file))
    for line, cell in cells:
        if says_total(cell):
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
    if not groups and (group := next(filter(_is_group, accounts), None)):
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
    platforms = {platform: name for name in names for platform in _PLATFORMS if _is_of(name, platform)}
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


def _without_guards(cells: list[Line]) -> list[Line]:
    """rtweet puts an x before every id. One such entry among others is a handle, unless it is too long for one."""
    digits = 3 if all(re.fullmatch(r"(x\d+)?", cell) for _, cell in cells) else 15
    return [(line, re.sub(rf"^x(?=\d{{{digits},}}$)", "", cell)) for line, cell in cells]


def _is_of(column: str, platform: str) -> bool:
    return re.split(r"[\W_]", column.casefold())[0] == platform


def _account_columns(header: Sequence[str]) -> list[str]:
    return [name for name in matching(header, _ACCOUNT_HEADERS) if not name.startswith("@")]


def _is_total(row: dict[str, str], account_columns: list[str]) -> bool:
    """Whether a row is a spreadsheet's sum: it says Total, has a number, and names no account."""
    others = {name: cell.strip() for name, cell in row.items() if not says_total(cell)}
    has_number = any(re.match(r"\d", cell) for cell in others.values())
    return len(others) < len(row) and has_number and not any(map(others.get, account_columns))


def _flaws(name: str, column: list[Line]) -> tuple[bool, bool, bool, int]:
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
    lines = [(n, words) for n, line in file.without(_COMMENT).without(_BULLET).lines() if (words := _words(line))]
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


def _words(line: str) -> list[str]:
    if re.fullmatch(r'\s*"\d{1,3}(,\d{3})+"\s*', line):  # one number, with thousands separators
        return [line.strip(_QUOTES)]
    found: list[str] = []
    for part in re.split(r"[;|\t\uff0c\u3001\u060c]|,(?!\d+E\+)", line):
        words = [part.strip()] if part.startswith('="') else part.strip(_QUOTES).split()
        # "@a @b" is two accounts, but "Jane Doe" is not.
        found += words if all(_MARKED.search(word) for word in words) else [" ".join(words)]
    return found


def _account(file: ListFile, line: int, cell: str) -> str | None:
    if _is_group(cell):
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
