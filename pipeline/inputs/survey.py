"""Settle, before a table is read, the questions that no single row can answer."""

from collections.abc import Iterator, Sequence
from contextlib import suppress
from dataclasses import dataclass, field, replace
from datetime import UTC, tzinfo
from itertools import islice
from zoneinfo import ZoneInfo, ZoneInfoNotFoundError

from pipeline.config.reading import ReadOptions
from pipeline.inputs.roles import CANONICAL_ROLES, assign, cells_of
from pipeline.inputs.sources import InputFile
from policy_state.errors import EarshotError
from transforms.parse.columns import USUAL_NAMES, matching
from transforms.parse.identifiers import rounded_example
from transforms.parse.layout import Layout, Row
from transforms.parse.problems import NOT_UTF8, Unusable, quoted
from transforms.parse.times import DateOrder, readings
from transforms.posts import POSTS

_SAMPLE_ROWS = 2000
_MAX_COLUMNS = 5000
_BY_CONTENT = "so rows are told apart by their author, time and text"


@dataclass
class Survey:
    source: InputFile
    layout: Layout
    notes: list[str] = field(default_factory=list)  # what the user should know about how it is read
    numbered: bool = False  # its ids are just the numbers of its rows

    def distrust_ids(self, because: str) -> None:
        columns = dict(self.layout.columns)
        self.notes.append(f"{self.source.file.name}: column {columns.pop('id')!r} {because}, {_BY_CONTENT}.")
        self.layout = replace(self.layout, columns=columns)

    def rows(self) -> Iterator[tuple[int, Row]]:
        entries = self.source.rows(self.layout.needed)
        return ((position, row) for position, row, _ in entries if isinstance(row, dict))


def check_options(options: ReadOptions) -> tzinfo:
    """Refuse options that fit no file, and give the time zone."""
    if unknown := sorted(options.columns.keys() - USUAL_NAMES.keys()):
        raise EarshotError(f"--columns {unknown[0]}=...: left of = goes one of {', '.join(USUAL_NAMES)}.")
    try:
        return UTC if options.timezone.upper() == "UTC" else ZoneInfo(options.timezone)
    except (ZoneInfoNotFoundError, ValueError, OSError):
        raise EarshotError(f"--timezone {options.timezone!r} is unknown. Give one such as Europe/Paris.") from None


def survey(source: InputFile, options: ReadOptions) -> Survey:
    names, sample = _sample(source, options)
    columns, canonical = assign(source.file.name, names, sample, options.columns)
    if canonical and not source.columns:  # JSON may leave out what is null
        columns = {role: role for role in POSTS.names[:7] if role not in options.columns} | columns
    escaped = source.container == "delimited" and any(
        name.startswith(("__twarc", "referenced_tweets.")) for name in names
    )
    layout = Layout(columns, options.date_order, check_options(options), escaped_breaks=escaped, canonical=canonical)
    found = Survey(source, layout)
    _settle_rounding(found, sample)
    if "id" in columns and not canonical and "id" not in found.layout.rounded:
        _check_ids(found, sample)
    if options.date_order is None and any(readings(found.layout.time_cell(row)) for row in sample):
        found.layout = replace(found.layout, date_order=_date_order(found))
    return found


def _sample(source: InputFile, options: ReadOptions) -> tuple[list[str], list[Row]]:
    wishes = [name for usual in USUAL_NAMES.values() for name in usual] + list(options.columns.values())
    entries = source.rows(matching(source.columns, wishes) if source.columns else None)
    head = list(islice(entries, _SAMPLE_ROWS))
    sample: list[Row] = [row for _, row, _ in head if isinstance(row, dict)]
    problems = [(position, str(row)) for position, row, _ in head if isinstance(row, Unusable)]
    # A few stray bytes cost their rows; when most accents are wrong, the encoding is.
    garbled = [position for position, reason in problems if reason == NOT_UTF8]
    if len(garbled) > 1 and len(garbled) > sum(not str(row).isascii() for row in sample):
        raise EarshotError(f"{source.place(garbled[0])}: {NOT_UTF8}.")
    if source.columns:
        return list(source.columns), sample
    if not sample:
        reason = f" {source.place(problems[0][0])}: {problems[0][1]}." if problems else ""
        raise EarshotError(f"{source.file.name} holds no posts.{reason}")
    names = dict.fromkeys(name for row in sample for name in row)
    if not names.keys() >= set(CANONICAL_ROLES):
        for _, row, _ in entries:  # a field may first appear at the first reply
            if isinstance(row, dict) and not row.keys() <= names.keys() and len(names) < _MAX_COLUMNS:
                names.update(dict.fromkeys(row))
                sample.append(row)
    return list(names), sample


def _settle_rounding(found: Survey, sample: list[Row]) -> None:
    columns, rounded = dict(found.layout.columns), set()
    for role in ("id", "author_id", "author", "original", "target", "target_id", "reposted_id", "replied_id"):
        example = rounded_example(cells_of(sample, columns[role])) if role in columns else None
        if example is None:
            continue
        fact = (
            f"{found.source.file.name}: the ids in column {columns[role]!r} were rounded (one reads {quoted(example)})"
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
    """A column called `id` may hold an account's id, or the number of the row."""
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
        found.numbered = ids in ([str(n + start) for n in range(len(ids))] for start in (0, 1))


def _date_order(found: Survey) -> DateOrder | None:
    """The one order that every date allows; None if the order makes no difference."""
    possible: set[DateOrder] = {"dmy", "mdy", "ymd"}
    witness = doubtful = ""
    for position, row in found.rows():
        cell = found.layout.time_cell(row)
        days = readings(cell)
        if days and not possible <= days.keys():
            if possible.isdisjoint(days):
                raise EarshotError(
                    f"The dates are not all in one order: {witness} but {found.source.place(position)} has "
                    f"{quoted(cell)}. A spreadsheet may have rewritten some. Mend them, or choose with --date-order."
                )
            possible &= days.keys()
            witness = f"{found.source.place(position)} has {quoted(cell)}"
        if not doubtful and len(set(days.values())) > 1:
            doubtful = f"{found.source.place(position)}: the date {quoted(cell)}"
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
    """Where a row gives only a handle, as "RT @name" does, use the id that any of the tables gives for it."""
    tables = [found for found in surveys if not found.layout.canonical]
    if not any(found.layout.columns.keys() >= {"author", "author_id"} for found in tables):
        return
    ids: dict[str, str] = {}
    wanted: list[set[str]] = [set() for _ in tables]
    for found, handles in zip(tables, wanted, strict=True):
        for _, row in found.rows():
            with suppress(Unusable):
                for account_id, name in (found.layout.author(row), found.layout.relation(row)[1:]):
                    if name and account_id:
                        ids[name] = min(account_id, ids.get(name, account_id))  # whatever the order of the rows
                    elif name:
                        handles.add(name)
    for found, handles in zip(tables, wanted, strict=True):
        found.layout = replace(found.layout, account_ids={name: ids[name] for name in handles & ids.keys()})
