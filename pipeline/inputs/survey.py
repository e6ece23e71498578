"""Look over tables before they are read, to settle what no single row shows.

For one table, that is whether its ids were rounded, the order of its dates, and whether its columns make sense as a
whole. Across tables, it is whether their ids clash, and which handle belongs to which id.
"""

import json
import re
import zlib
from array import array
from collections.abc import Iterator, Sequence
from contextlib import suppress
from dataclasses import dataclass, field, replace
from datetime import UTC, tzinfo
from itertools import islice
from zoneinfo import ZoneInfo, ZoneInfoNotFoundError

import numpy as np

from pipeline.config.settings import ReadOptions
from pipeline.inputs.roles import (
    CANONICAL_ROLES,
    NoTexts,
    are_display_names,
    cells_of,
    check_roles,
    find_layout,
    kinds_in,
    may_be_kind,
)
from policy_state.errors import EarshotError
from transforms.parse.columns import USUAL_NAMES, Cells, matching, plain, tool_of
from transforms.parse.containers import Entry, InputFile
from transforms.parse.layout import FLAG_WORDS, NO_ID, Layout, Row, chat_of, word
from transforms.parse.platforms import Item
from transforms.parse.problems import NOT_UTF8, Unusable, quoted
from transforms.parse.records import read_items
from transforms.parse.times import DateOrder, readings, zone_of
from transforms.parse.values import Rounded, filled, handle, identifier, nested, owner_of, rounded_example
from transforms.posts import POSTS, Post

_SAMPLE_ROWS = 2000
_SAMPLE_CHARACTERS = 32_000_000
_MAX_COLUMNS = 5000
_ROLES_OF_IDS = "id author_id author original target target_id reposted_id replied_id parent root quoted".split()  # noqa: SIM905
_BY_CONTENT = "so rows are told apart by their author, time and text"
_SHORT_NUMBER = re.compile(r"\d{1,10}(\.0)?", re.ASCII)  # a platform that numbers all its posts has longer ids
_OWN_ID = re.compile(r"\d{15,}|at://\S+|https?://\S+/(status(es)?|post|comments)/\S+")
# What the name of a column that has no role may suggest, once it is plain.
_OF_ANOTHER_POST = re.compile(r"repl(y|ied)|parent|inresponse|retweet|repost|reblog|forward|fwd|^is(comment|rt|share)")
_SAYS_A_RELATION = re.compile(r"(?i)repl[yi]|comment|answer|respon|re-?(tweet|post|blog)|boost|share|forward|^rt$")
_NOTHING = NO_ID | {spelling for spelling, yes in FLAG_WORDS.items() if not yes}
_NAMES_ONE = re.compile(r"^is|parent|(to|of|from|by|id)$")
_NOT_A_RELATION = re.compile(r"(?<!ac)count|num|total|setting|allow|^can|abled|restrict|markup|forwards|replies|quote")
_OF_AN_AUTHOR = re.compile(r"(.*_)?(user|author|sender|from|poster|owner|by)(_?(id|name|username|handle))?", re.I)
# A table is a platform's records flattened if each pattern matches one of its columns. These are what the platform's
# reader needs to tell the kinds apart; a table that was pared down further is read by its columns' names.
_MARKS = {
    "twitter-v1": r"user(\.id|\.id_str)? retweeted_status(\.user(\..*)?)? in_reply_to_user_id(_str)?",
    "x-v2": r"author_id referenced_tweets entities(\.mentions)?",
    "mastodon": r"account(\.id)? content",
    "bluesky": r"(post\.)?author\.did|post|author (post\.)?record(\.text)?|post",
    "jetstream": r"did time_us commit(\.record(\..*)?)?",
}


@dataclass(frozen=True)
class FlattenedLayout:
    """Reads a flattened table in place of a `Layout`, by giving each row back to its platform's reader."""

    platform: str
    needed: list[str]
    columns: dict[str, str] = field(default_factory=dict)  # none has a role

    @property
    def name(self) -> str:
        return f"flattened {self.platform}"

    def items(self, row: Row) -> list[Item]:
        try:
            record = json.dumps(nested(row), default=str).encode()
        except (TypeError, RecursionError):
            return [Unusable("a cell holds an object that no platform writes")]
        return read_items(record, self.platform)


@dataclass
class Survey:
    """A table's layout so far, which each check may amend, and what its user should be told."""

    file: InputFile
    layout: Layout
    notes: list[str] = field(default_factory=list)
    numbered: bool = False  # its ids only count its rows, and say nothing of the posts
    short_ids: bool = False  # so they may count the messages of one chat, and another's may be the same

    def note(self, text: str) -> None:
        self.notes.append(f"{self.file.name}: {text}")

    def drop(self, role: str) -> None:
        self.layout = replace(self.layout, columns={r: name for r, name in self.layout.columns.items() if r != role})

    def distrust_ids(self, because: str) -> None:
        self.note(f"column {self.layout.columns['id']!r} {because}, {_BY_CONTENT}.")
        self.drop("id")
        self.short_ids = False

    def rows(self) -> Iterator[tuple[int, Cells]]:
        entries = self.file.rows(self.layout.needed)
        return ((position, self.layout.cells(row)) for position, row, _ in entries if isinstance(row, dict))


def check_options(options: ReadOptions) -> tzinfo:
    """Refuse options that fit no file, and give the time zone."""
    check_roles(options.columns)
    try:
        return UTC if options.timezone.upper() == "UTC" else ZoneInfo(options.timezone)
    except (ZoneInfoNotFoundError, ValueError, OSError):
        raise EarshotError(f"--timezone {options.timezone!r} is unknown. Give one such as Europe/Paris.") from None


def as_platform(file: InputFile, options: ReadOptions) -> FlattenedLayout | None:
    """How to read a table as a platform's records, if that is what it was flattened from."""
    if options.columns or tool_of(file.columns, is_csv=file.container == "delimited"):
        return None
    for platform, marks in _MARKS.items():
        if all(any(re.fullmatch(mark, name) for name in file.columns) for mark in marks.split()):
            found = FlattenedLayout(platform, list(file.columns))
            rows = (row for _, row, _ in _first(file.rows(), _SAMPLE_ROWS // 4) if isinstance(row, dict))
            return found if _are_sound([item for row in rows for item in found.items(row)]) else None
    return None


def _are_sound(items: list[Item]) -> bool:
    """Whether a platform's reader took nearly all rows. It has no way round rounded ids, as a `Layout` has."""
    posts = [item for item in items if isinstance(item, Post)]
    problems = [item for item in items if isinstance(item, Unusable)]
    if any(isinstance(problem, Rounded) for problem in problems):
        return False
    is_rounded = rounded_example(post.id for post in posts) or rounded_example(post.author for post in posts)
    return len(posts) > 9 * len(problems) and not is_rounded


def survey(file: InputFile, options: ReadOptions) -> Survey:
    """Work out how one table is to be read."""
    names, sample = _sample(file, options)
    layout = find_layout(file.name, names, sample, options.columns, is_csv=file.container == "delimited")
    columns = dict(layout.columns)
    if layout.canonical and not file.columns:  # JSON may leave out what is null
        columns = {role: role for role in POSTS.names if role not in options.columns} | columns
    found = Survey(file, replace(layout, columns=columns, date_order=options.date_order, zone=check_options(options)))
    _settle_rounding(found, sample)
    cells = [found.layout.cells(row) for row in sample]
    if options.date_order is None and any(readings(row["time"]) for row in cells):
        found.layout = replace(found.layout, date_order=_date_order(found))
    _check_zones(found, cells, options)
    if not layout.canonical:
        unused = [name for name in names if name not in columns.values()]
        if "id" in columns and "id" not in found.layout.rounded:
            _check_ids(found, cells, sample, [] if "id" in options.columns else unused)
        if options.columns.keys().isdisjoint(["author", "author_id"]):
            _check_authors(found, cells, sample, unused)
        _check_kinds(found, cells, sample, unused, options)
    return found


def _check_zones(found: Survey, cells: list[Cells], options: ReadOptions) -> None:
    if options.timezone == "UTC" and (unknown := [zone for zone in cells_of(cells, "offset") if not zone_of(zone)]):
        found.note(
            f"column {found.layout.columns['offset']!r} has an unknown or ambiguous time zone ({quoted(unknown[0])}), "
            "so those times are read as UTC. If they are local, name their zone with --timezone."
        )


def _check_authors(found: Survey, cells: list[Cells], sample: list[Row], unused: list[str]) -> None:
    """Distrust authors that are rows' numbers, posts' ids, display names, or one chat that many write in."""
    columns = found.layout.columns
    role = "author_id" if "author_id" in columns else "author"
    authors, handles = _texts(cells, role), set(_texts(cells, "author")) if role == "author_id" else set()
    if len(authors) >= 3 and len(set(authors)) == 1:
        flaw = f"is {quoted(authors[0])} in every row"
        others = [name for name in unused if _OF_AN_AUTHOR.fullmatch(re.sub(r"\W+", "_", name))]
        varied = [name for name in others if len(set(_texts(sample, name))) > 1 and not _names_another(name)]
        is_talk = found.short_ids and 3 * len(cells_of(cells, "parent")) > len(cells)
        is_certain, is_doubtful = len(handles) > 2, bool(varied) or len(handles) == 2 or is_talk
    else:
        flaw, varied = "only numbers the rows or the posts", []
        counts = _counts_rows(authors) or (authors == _texts(cells, "id") and len(set(authors)) == len(authors))
        is_certain = counts and len(authors) >= 3 and 0 < len(handles) < len(set(authors))
        is_doubtful = counts and len(authors) >= 5 and not handles
    if is_certain:
        found.note(f"column {columns[role]!r} {flaw}, so accounts are known by their handles.")
        found.drop(role)
    elif is_doubtful:
        better = varied[0] if varied else columns["author"] if handles else "NAME"
        found.note(
            f"column {columns[role]!r} is read as the author, but it {flaw}. "
            f"If another column says who wrote each post, name it with --columns author={better}."
        )
    elif role == "author" and are_display_names(authors):
        found.note(
            f"column {columns[role]!r} seems to hold display names, which several accounts may share. "
            "If another column has handles or ids, name it with --columns author=NAME."
        )


def _check_kinds(found: Survey, cells: list[Cells], sample: list[Row], unused: list[str], options: ReadOptions) -> None:
    """Warn of a column that has no role, but says that a post is a reply or a repost, or of whom."""
    posts, unaddressed = [], []
    for row, by_role in zip(sample, cells, strict=True):
        with suppress(Unusable):
            kind, *target = found.layout.relation(by_role)
            if kind == "post":
                posts.append(row)
            elif not any([*target, filled(by_role.get("parent")), filled(by_role.get("original"))]):
                unaddressed.append(row)
    for name in unused:
        if (role := _suggested_role(name, sample)) is None or role in options.columns:
            continue
        rows = posts if role == "kind" or role.startswith("is_") else posts + unaddressed
        says = _SAYS_A_RELATION.search if role == "kind" else lambda cell: word(cell) not in _NOTHING
        if example := next(filter(says, _texts(rows, name)), None):
            found.note(
                f"column {name!r} is not used, though it has {quoted(example)} in a row that is read with no target. "
                f"If it marks replies or reposts, add --columns {role}={name}; if not, --columns {role}= says so."
            )
            return


def _suggested_role(name: str, sample: list[Row]) -> str | None:
    """The role, of those about replies and reposts, that a column's name and cells suggest."""
    if may_be_kind(name) or None not in (kinds_in(sample[:200], name) or [None]):
        return "kind"
    if not _names_another(name):
        return None
    cells, is_repost = _texts(sample, name), re.search("retweet|repost|reblog|forward|fwd|isrt|share", plain(name))
    if all(word(cell) in FLAG_WORDS and (cell.isalpha() or plain(name).startswith("is")) for cell in cells):
        return "is_repost" if is_repost else "is_reply"
    if not _NAMES_ONE.search(plain(name)) and all(map(_SHORT_NUMBER.fullmatch, cells)):
        return None  # a count
    if re.search("user|author|name|account", plain(name)) or any("@" in cell[:3] for cell in cells):
        return "reposted" if is_repost else "replied"
    return "original" if is_repost else "parent"


def _names_another(name: str) -> bool:
    """Whether a column's name suggests that it is about a post that was answered or passed on."""
    return bool(_OF_ANOTHER_POST.search(plain(name))) and not _NOT_A_RELATION.search(plain(name))


def _texts(rows: Sequence[Row], column: str) -> list[str]:
    return [str(cell).strip() for cell in cells_of(rows, column)]


def _counts_rows(ids: list[str], starts: Sequence[int] = (0, 1)) -> bool:
    """Whether ids go up by one from row to row."""
    return any(ids == [str(start + n) for n in range(len(ids))] for start in starts)


def _first(entries: Iterator[Entry], most: int) -> Iterator[Entry]:
    """So many rows, or fewer if they are very long."""
    room = _SAMPLE_CHARACTERS
    for entry in islice(entries, most):
        yield entry
        if (room := room - len(str(entry[2]))) < 0:
            return


def _sample(file: InputFile, options: ReadOptions) -> tuple[list[str], list[Row]]:
    """A table's columns, and its first rows."""
    wishes = [name for usual in USUAL_NAMES.values() for name in usual] + list(options.columns.values())
    if tool := tool_of(file.columns, is_csv=True):
        wishes += tool.columns(file.columns).values()
    wishes += [name for name in file.columns if may_be_kind(name) or _names_another(name)]
    wishes += filter(_OF_AN_AUTHOR.fullmatch, file.columns)
    entries = file.rows(matching(file.columns, filter(None, wishes)) if file.columns else None)
    head = list(_first(entries, _SAMPLE_ROWS))
    sample: list[Row] = [row for _, row, _ in head if isinstance(row, dict)]
    problems = [(position, str(row)) for position, row, _ in head if isinstance(row, Unusable)]
    # A few stray bytes cost their rows; when most accents are wrong, the encoding is.
    garbled = [position for position, reason in problems if reason == NOT_UTF8]
    if len(garbled) > 1 and len(garbled) > sum(not str(row).isascii() for row in sample):
        raise EarshotError(f"{file.place(garbled[0])}: {NOT_UTF8}.")
    if file.columns:
        return list(file.columns), sample
    if not sample:
        reason = f" {file.place(problems[0][0])}: {problems[0][1]}." if problems else ""
        raise (EarshotError if problems else NoTexts)(f"{file.name} holds no posts.{reason}")
    names = dict.fromkeys(name for row in sample for name in row)
    if not names.keys() >= set(CANONICAL_ROLES):
        for _, row, _ in entries:  # a field may first appear at the first reply
            if isinstance(row, dict) and not row.keys() <= names.keys() and len(names) < _MAX_COLUMNS:
                names.update(dict.fromkeys(row))
                sample.append(row)
    return list(names), sample


def _settle_rounding(found: Survey, sample: list[Row]) -> None:
    """Do without the ids that a spreadsheet rounded, or refuse the table if its authors are among them."""
    columns = found.layout.columns
    for role in _ROLES_OF_IDS:
        if role not in columns or (example := rounded_example(cells_of(sample, columns[role]))) is None:
            continue
        fact = f"the ids in column {columns[role]!r} were rounded (one reads {quoted(example)})"
        if role == "author" or (role == "author_id" and "author" not in columns):
            raise EarshotError(
                f"{found.file.name}: {fact}, as spreadsheets do, so accounts cannot be told apart. "
                "Export the data with that column as text, or name a column of handles with --columns author=NAME."
            )
        if role == "author_id":
            found.drop(role)
            found.note(f"{fact}, so accounts are known by their handles.")
        else:
            found.note(f"{fact}, {_BY_CONTENT if role == 'id' else 'so they are not used'}.")
        found.layout = replace(found.layout, rounded=found.layout.rounded | {role})


def _check_ids(found: Survey, cells: list[Cells], sample: list[Row], unused: list[str]) -> None:
    """Distrust ids that are not the posts' own: a column called `id` may hold accounts' ids or rows' numbers."""
    rows = [row for row in cells if filled(row["id"]) is not None]
    ids, keys = _texts(rows, "id"), [(chat_of(row), str(row["id"])) for row in rows]
    # A second copy of a post may differ in its text or in its time, but not in both.
    versions = min(len(set(zip(keys, (str(row[role]) for row in rows), strict=True))) for role in ("text", "time"))
    if versions > 1.05 * len(set(keys)):
        found.distrust_ids("gives the same id to different posts")
        return
    found.short_ids = bool(ids) and all(map(_SHORT_NUMBER.fullmatch, ids))
    if not found.short_ids or not {text.removesuffix(".0") for text in _texts(cells, "parent")}.isdisjoint(ids):
        return
    found.numbered = _counts_rows(ids)
    if len(ids) >= 3 and _counts_rows(ids, [int(float(ids[0]))]):
        for name in filter(re.compile(r"(?i)id|ur[il]|link").search, unused):
            if len(own := set(_texts(sample, name))) > 0.9 * len(ids) and all(map(_OWN_ID.fullmatch, own)):
                found.note(
                    f"column {found.layout.columns['id']!r} is read as the id, but it only numbers the rows, so copies "
                    f"of a post are not found. If {name!r} has the posts' own ids, add --columns id={name}."
                )
                return


def _date_order(found: Survey) -> DateOrder | None:
    """The one order that every date allows; None if the order makes no difference."""
    possible: set[DateOrder] = {"dmy", "mdy", "ymd"}
    witness = doubtful = ""
    for position, row in found.rows():
        cell = row["time"]
        days = readings(cell)
        if days and not possible <= days.keys():
            if possible.isdisjoint(days):
                raise EarshotError(
                    f"The dates are not all in one order: {witness} but {found.file.place(position)} has "
                    f"{quoted(cell)}. A spreadsheet may have rewritten some. Mend them, or choose with --date-order."
                )
            possible &= days.keys()
            witness = f"{found.file.place(position)} has {quoted(cell)}"
        if not doubtful and len(set(days.values())) > 1:
            doubtful = f"{found.file.place(position)}: the date {quoted(cell)}"
    if len(possible) > 1 and doubtful:
        raise EarshotError(
            f"{doubtful} can be read in more than one way, and no other date in the file settles it. "
            f"Add {' or '.join(f'--date-order {order}' for order in sorted(possible))} (d is day, m month, y year)."
        )
    return possible.pop() if len(possible) == 1 else None


def settle_across(surveys: Sequence[Survey]) -> None:
    """Amend the tables' layouts by what they show together."""
    if len(numbered := [found for found in surveys if found.numbered]) > 1:
        for found in numbered:
            found.distrust_ids("numbers the rows, as another file's does")
    short = [found for found in surveys if found.short_ids]
    if len(short) > 1 or any("chat" in found.layout.columns for found in short):
        _keep_chats_apart(short)
    _link_accounts(surveys)


def _keep_chats_apart(surveys: Sequence[Survey]) -> None:
    """If an id stands for different posts, put its chat before every id, so that no reply finds another's parent.

    Where a table does not name the chat, each file is one, and files that share a post are the same one.
    """
    numbers = array("q")
    for index, found in enumerate(surveys):
        for _, cells in found.rows():
            with suppress(Unusable, ValueError, OverflowError):
                account_id, name = found.layout.author(cells)
                parts = (account_id or name, chat_of(cells)), str(cells["time"]), cells["text"]
                checksums = [zlib.crc32(ascii(part).encode()) for part in parts]
                numbers.extend([int(identifier(cells["id"]) or ""), *checksums, index])
    rows = np.frombuffer(numbers, np.int64).reshape(-1, 5)
    rows = rows[np.lexsort(rows.T[::-1])]
    same_id, same_writer, same_time, same_text = (rows[1:, :4] == rows[:-1, :4]).T
    is_copy = same_id & same_writer & (same_time | same_text)
    if not (same_id & ~is_copy).any():
        return
    chats = np.arange(len(surveys))
    for one, other in np.unique(np.column_stack([rows[:-1, 4], rows[1:, 4]])[is_copy], axis=0):
        chats[chats == chats[one]] = chats[other]
    names, firsts = np.unique(chats[rows[:, 4]], return_index=True)
    # A file's scope comes from its first post, so that neither its name nor its place in the command matters.
    scopes = {name: f"{zlib.crc32(rows[first, :4].tobytes()):08x}" for name, first in zip(names, firsts, strict=True)}
    for found, chat in zip(surveys, chats, strict=True):
        found.layout = replace(found.layout, scope=scopes.get(chat))


def _link_accounts(surveys: Sequence[Survey]) -> None:
    """Give each account one name, where some rows know it by its handle ("RT @name") and others by its id.

    That is its id, unless no table has its authors' ids and only the addresses of Bluesky posts do.
    """
    tables = [found for found in surveys if not found.layout.canonical]
    has_ids = any(found.layout.columns.keys() >= {"author", "author_id"} for found in tables)
    if not (has_ids or any(_has_addresses(found) for found in tables)):
        return
    ids: dict[str, str] = {}  # by handle
    wanted: list[set[str]] = [set() for _ in tables]
    for found, names in zip(tables, wanted, strict=True):
        for _, cells in found.rows():
            with suppress(Unusable):
                author_id, author = found.layout.author(cells)
                author_id = author_id or (None if has_ids else owner_of(cells.get("id")))
                for account_id, name in ((author_id, author), found.layout.relation(cells)[1:]):
                    if name and account_id:
                        ids[name] = min(account_id, ids.get(name, account_id))  # whatever the order of the rows
                    elif other := (name if has_ids else account_id):
                        names.add(other)
                if has_ids and str(cells.get("quoted")).startswith("https://bsky.app/"):
                    names.add(handle(cells["quoted"]) or "")
    known = ids if has_ids else {account_id: name for name, account_id in sorted(ids.items())}
    for found, names in zip(tables, wanted, strict=True):
        found.layout = replace(found.layout, accounts={name: known[name] for name in names & known.keys()})


def _has_addresses(found: Survey) -> bool:
    """Whether a table gives its authors' ids only within the at:// addresses of their posts."""
    return "author_id" not in found.layout.columns and any(
        owner_of(row.get("id")) for _, row in islice(found.rows(), 5)
    )
