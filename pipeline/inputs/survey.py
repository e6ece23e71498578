"""Settle, before a table is read, the questions that no single row can answer."""

import json
import re
from collections.abc import Iterator, Sequence
from contextlib import suppress
from dataclasses import dataclass, field, replace
from datetime import UTC, tzinfo
from itertools import islice
from zoneinfo import ZoneInfo, ZoneInfoNotFoundError

from pipeline.config.settings import ReadOptions
from pipeline.inputs.containers import InputFile
from pipeline.inputs.roles import CANONICAL_ROLES, are_display_names, assign, cells_of, check_roles
from policy_state.errors import EarshotError
from transforms.parse.columns import USUAL_NAMES, Cells, matching, tool_of
from transforms.parse.layout import Layout, Row
from transforms.parse.platforms.common import Item
from transforms.parse.problems import NOT_UTF8, Unusable, quoted
from transforms.parse.records import read_items
from transforms.parse.times import DateOrder, readings, zone_of
from transforms.parse.values import Rounded, filled, handle, nested, owner_of, rounded_example
from transforms.posts import POSTS, Post

# A table qualifies if each pattern matches one of its columns. These are what the platform's reader needs to tell the
# kinds apart; a table that was pared down further is read by its columns' names.
_MARKS = {
    "twitter-v1": r"user(\.id|\.id_str)? retweeted_status(\.user(\..*)?)? in_reply_to_user_id(_str)?",
    "x-v2": r"author_id referenced_tweets entities(\.mentions)?",
    "mastodon": r"account(\.id)? content",
    "bluesky": r"(post\.)?author\.did|post|author (post\.)?record(\.text)?|post",
    "jetstream": r"did time_us commit(\.record(\..*)?)?",
}


@dataclass(frozen=True)
class Rebuilt:
    """Stands where a `Layout` would."""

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


def flattened_platform(names: Sequence[str]) -> Rebuilt | None:
    """The platform whose records a table with these columns may hold."""
    for platform, marks in _MARKS.items():
        if all(any(re.fullmatch(mark, name) for name in names) for mark in marks.split()):
            return Rebuilt(platform, list(names))
    return None


def fits(rebuilt: Rebuilt, sample: Sequence[Row]) -> bool:
    """Whether the platform's reader takes nearly all of these rows. It has no way round rounded ids, as a table has."""
    items = [item for row in sample for item in rebuilt.items(row)]
    posts = [item for item in items if isinstance(item, Post)]
    problems = [item for item in items if isinstance(item, Unusable)]
    if any(isinstance(problem, Rounded) for problem in problems):
        return False
    is_rounded = rounded_example(post.id for post in posts) or rounded_example(post.author for post in posts)
    return len(posts) > 9 * len(problems) and not is_rounded


_SAMPLE_ROWS = 2000
_MAX_COLUMNS = 5000
_ID_ROLES = "id author_id author original target target_id reposted_id replied_id parent root quoted".split()  # noqa: SIM905
_BY_CONTENT = "so rows are told apart by their author, time and text"


@dataclass
class Survey:
    """What is known of one table, while its questions are being settled."""

    opened: InputFile
    layout: Layout
    notes: list[str] = field(default_factory=list)  # what the user should know about how it is read
    numbered: bool = False  # its ids only count its own rows or messages, so another file's may be the same

    def distrust_ids(self, because: str) -> None:
        columns = dict(self.layout.columns)
        self.notes.append(f"{self.opened.file.name}: column {columns.pop('id')!r} {because}, {_BY_CONTENT}.")
        self.layout = replace(self.layout, columns=columns)

    def rows(self) -> Iterator[tuple[int, Cells]]:
        entries = self.opened.rows(self.layout.needed)
        return ((position, self.layout.cells(row)) for position, row, _ in entries if isinstance(row, dict))


def check_options(options: ReadOptions) -> tzinfo:
    """Refuse options that fit no file, and give the time zone."""
    check_roles(options.columns)
    try:
        return UTC if options.timezone.upper() == "UTC" else ZoneInfo(options.timezone)
    except (ZoneInfoNotFoundError, ValueError, OSError):
        raise EarshotError(f"--timezone {options.timezone!r} is unknown. Give one such as Europe/Paris.") from None


def as_platform(opened: InputFile, options: ReadOptions) -> Rebuilt | None:
    """How to read a table as a platform's records, if that is what it was flattened from."""
    if options.columns or not (found := flattened_platform(opened.columns)):
        return None
    if tool_of(opened.columns, is_text_file=opened.container == "delimited"):
        return None
    sample = [row for _, row, _ in islice(opened.rows(), _SAMPLE_ROWS // 4) if isinstance(row, dict)]
    return found if fits(found, sample) else None


def survey(opened: InputFile, options: ReadOptions) -> Survey:
    """Work out how one table is to be read."""
    names, sample = _sample(opened, options)
    tool = tool_of(names, is_text_file=opened.container == "delimited")
    layout = assign(opened.file.name, names, sample, options.columns, tool)
    columns = dict(layout.columns)
    if layout.canonical and not opened.columns:  # JSON may leave out what is null
        columns = {role: role for role in POSTS.names if role not in options.columns} | columns
    found = Survey(opened, replace(layout, columns=columns, date_order=options.date_order, zone=check_options(options)))
    _settle_rounding(found, sample)
    if "id" in columns and not layout.canonical and "id" not in found.layout.rounded:
        _check_ids(found, sample)
    cells = [found.layout.cells(row) for row in sample]
    if options.date_order is None and any(readings(row["time"]) for row in cells):
        found.layout = replace(found.layout, date_order=_date_order(found))
    _note_doubts(found, cells, options)
    return found


def _note_doubts(found: Survey, sample: list[Cells], options: ReadOptions) -> None:
    columns, name = found.layout.columns, found.opened.file.name
    zones = [zone for row in sample if (zone := filled(row.get("offset"))) is not None]
    if options.timezone == "UTC" and (unknown := [zone for zone in zones if not zone_of(zone)]):
        found.notes.append(
            f"{name}: column {columns['offset']!r} has an unknown or ambiguous time zone ({quoted(unknown[0])}), "
            "so those times are read as UTC. If they are local, name their zone with --timezone."
        )
    is_guessed = "author_id" not in columns and "author" not in options.columns and not found.layout.canonical
    if is_guessed and are_display_names(cells_of(sample, "author")):
        found.notes.append(
            f"{name}: column {columns['author']!r} seems to hold display names, which several accounts may share. "
            "If another column has handles or ids, name it with --columns author=NAME."
        )


def _sample(opened: InputFile, options: ReadOptions) -> tuple[list[str], list[Row]]:
    """A table's columns, and its first rows."""
    wishes = [name for usual in USUAL_NAMES.values() for name in usual] + list(options.columns.values())
    if tool := tool_of(opened.columns, is_text_file=True):
        wishes += tool.columns(opened.columns).values()
    entries = opened.rows(matching(opened.columns, filter(None, wishes)) if opened.columns else None)
    head = list(islice(entries, _SAMPLE_ROWS))
    sample: list[Row] = [row for _, row, _ in head if isinstance(row, dict)]
    problems = [(position, str(row)) for position, row, _ in head if isinstance(row, Unusable)]
    # A few stray bytes cost their rows; when most accents are wrong, the encoding is.
    garbled = [position for position, reason in problems if reason == NOT_UTF8]
    if len(garbled) > 1 and len(garbled) > sum(not str(row).isascii() for row in sample):
        raise EarshotError(f"{opened.place(garbled[0])}: {NOT_UTF8}.")
    if opened.columns:
        return list(opened.columns), sample
    if not sample:
        reason = f" {opened.place(problems[0][0])}: {problems[0][1]}." if problems else ""
        raise EarshotError(f"{opened.file.name} holds no posts.{reason}")
    names = dict.fromkeys(name for row in sample for name in row)
    if not names.keys() >= set(CANONICAL_ROLES):
        for _, row, _ in entries:  # a field may first appear at the first reply
            if isinstance(row, dict) and not row.keys() <= names.keys() and len(names) < _MAX_COLUMNS:
                names.update(dict.fromkeys(row))
                sample.append(row)
    return list(names), sample


def _settle_rounding(found: Survey, sample: list[Row]) -> None:
    """Do without the ids that a spreadsheet rounded, or refuse the table if its authors are among them."""
    columns, rounded = dict(found.layout.columns), set()
    for role in _ID_ROLES:
        example = rounded_example(cells_of(sample, columns[role])) if role in columns else None
        if example is None:
            continue
        fact = (
            f"{found.opened.file.name}: the ids in column {columns[role]!r} were rounded (one reads {quoted(example)})"
        )
        if role == "author" or (role == "author_id" and "author" not in columns):
            raise EarshotError(
                f"{fact}, as spreadsheets do, so accounts cannot be told apart. "
                "Export the data with that column as text, or name a column of handles with --columns author=NAME."
            )
        if role == "author_id":
            del columns[role]
            found.notes.append(f"{fact}, so accounts are known by their handles.")
        elif role == "id":
            found.notes.append(f"{fact}, {_BY_CONTENT}.")
        else:
            found.notes.append(f"{fact}, so they are not used.")
        rounded.add(role)
    found.layout = replace(found.layout, columns=columns, rounded=frozenset(rounded))


def _check_ids(found: Survey, sample: list[Row]) -> None:
    """Distrust ids that are not the posts' own: a column called `id` may hold accounts' ids or rows' numbers."""
    columns = found.layout.columns
    ids = [str(cell) for cell in cells_of(sample, columns["id"])]
    rows = [row for row in sample if cells_of([row], columns["id"])]
    # A second copy of a post may differ in its text or in its time, but not in both.
    versions = min(
        len({(str(row[columns["id"]]), str(row.get(columns[role]))) for row in rows}) for role in ("text", "time")
    )
    if versions > 1.05 * len(set(ids)):
        found.distrust_ids("gives the same id to different posts")
    else:
        counts = ids in ([str(n + start) for n in range(len(ids))] for start in (0, 1))
        found.numbered = counts or bool(found.layout.tool and found.layout.tool.local_ids)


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
                    f"The dates are not all in one order: {witness} but {found.opened.place(position)} has "
                    f"{quoted(cell)}. A spreadsheet may have rewritten some. Mend them, or choose with --date-order."
                )
            possible &= days.keys()
            witness = f"{found.opened.place(position)} has {quoted(cell)}"
        if not doubtful and len(set(days.values())) > 1:
            doubtful = f"{found.opened.place(position)}: the date {quoted(cell)}"
    if len(possible) > 1 and doubtful:
        raise EarshotError(
            f"{doubtful} can be read in more than one way, and no other date in the file settles it. "
            f"Add {' or '.join(f'--date-order {order}' for order in sorted(possible))} (d is day, m month, y year)."
        )
    return possible.pop() if len(possible) == 1 else None


def reconcile(surveys: Sequence[Survey]) -> None:
    """Settle the questions that span tables."""
    if len(numbered := [found for found in surveys if found.numbered]) > 1:
        for found in numbered:
            found.distrust_ids("numbers the rows, as another file's does")
    _link_accounts(surveys)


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
    return "author_id" not in found.layout.columns and any(
        owner_of(row.get("id")) for _, row in islice(found.rows(), 5)
    )
