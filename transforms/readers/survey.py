"""Settle, before a table is read, the questions that no single row can answer."""

import re
from collections.abc import Iterator, Sequence
from contextlib import suppress
from dataclasses import dataclass, field, replace
from datetime import UTC, tzinfo
from itertools import islice
from typing import Any
from zoneinfo import ZoneInfo, ZoneInfoNotFoundError

from policy_state.errors import EarshotError
from transforms.posts import POSTS
from transforms.readers.columns import ID_ROLES, USUAL_NAMES, listed, matching
from transforms.readers.identifiers import rounded_example
from transforms.readers.layout import KIND_WORDS, Layout, Row, filled, kind_word
from transforms.readers.options import DateOrder, ReadOptions
from transforms.readers.problems import NOT_UTF8, Unusable, quoted
from transforms.readers.sources import Source
from transforms.readers.times import parse_time, readings

_SAMPLE_ROWS = 2000
_MAX_COLUMNS = 5000
_CANONICAL = ("id", "author", "text", "time", "kind")
_CLOCK = re.compile(r"\d\d?[:.]\d\d([:.]\d\d(\.\d+)?)?( ?[AaPp][Mm])?( ?(Z|[A-Z]{3,4}|[+-][\d:]+))?")
_ACCOUNT_ID = re.compile(r"\d+(\.0)?|did:.*|\d[.,]\d+[eE]\+\d+")


@dataclass
class Survey:
    source: Source
    layout: Layout
    notes: list[str] = field(default_factory=list)  # what the user should know about how it is read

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


def familiarity(cells: Sequence[str], options: ReadOptions) -> int:
    """How many of a post's main parts these cells name."""
    roles = ("id", "author", "author_id", "text", "time")
    return sum(bool(matching(cells, [options.columns.get(role) or role, *USUAL_NAMES[role]])) for role in roles)


def survey(source: Source, options: ReadOptions) -> Survey:
    names, sample = _sample(source, options)
    columns = _choose(source, names, sample, options)
    canonical = all(matching([columns.get(role, "")], [role]) for role in _CANONICAL)
    if canonical and options.columns.keys() <= set(POSTS.names):
        columns = {role: name for role, name in columns.items() if role in POSTS.names}
        if not source.columns:  # JSON may leave out what is null
            columns = {role: role for role in POSTS.names if role not in options.columns} | columns
    else:
        canonical, columns = False, _with_id_roles(columns, sample)
    found = Survey(source, Layout(columns, options.date_order, check_options(options), canonical=canonical))
    _settle_rounding(found, sample)
    if options.date_order is None and any(readings(found.layout.time_cell(row)) for row in sample):
        found.layout = replace(found.layout, date_order=_date_order(found))
    return found


def _sample(source: Source, options: ReadOptions) -> tuple[list[str], list[Row]]:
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
    if not names.keys() >= set(_CANONICAL):
        for _, row, _ in entries:  # a field may first appear at the first reply
            if isinstance(row, dict) and not row.keys() <= names.keys() and len(names) < _MAX_COLUMNS:
                names.update(dict.fromkeys(row))
                sample.append(row)
    return list(names), sample


def _cells(sample: list[Row], name: str) -> list[Any]:
    return [cell for row in sample if (cell := filled(row.get(name))) is not None]


def _choose(source: Source, names: list[str], sample: list[Row], options: ReadOptions) -> dict[str, str]:
    canonical = all(matching(names, [role]) for role in _CANONICAL)
    columns = {}
    for role, usual in USUAL_NAMES.items():
        if role in options.columns:
            found = matching(names, [options.columns[role]]) if options.columns[role] else []
            if options.columns[role] and not found:
                raise EarshotError(
                    f"{source.file.name} has no column {options.columns[role]!r}. Its columns are: {listed(names)}."
                )
        elif canonical and role in POSTS.names:
            found = matching(names, [role])
        else:
            found = [name for name in matching(names, usual) if _could_hold(role, _cells(sample, name))]
            found.sort(key=lambda name: _fitness(role, _cells(sample, name)), reverse=True)
        if found:
            columns[role] = found[0]
    for role, id_role in [*ID_ROLES.items(), ("text", "long_text")]:
        if role in options.columns and id_role not in options.columns:
            columns.pop(id_role, None)  # the user's choice is not to be overruled
    clocks = [name for name in matching(names, [options.columns.get("time", "time")]) if _all(_CLOCK, sample, name)]
    if clocks and "date" in columns and (columns.get("time") in (clocks[0], columns["date"])):
        columns["time"] = clocks[0]
    else:
        columns.pop("date", None)
    missing = [role for role in ("author", "text", "time") if role not in columns and ID_ROLES.get(role) not in columns]
    if missing:
        raise EarshotError(
            f"{source.file.name} holds no posts that Earshot recognises: it has no column for {' or '.join(missing)}. "
            f"Its columns are: {listed(names)}. "
            f"If they are there under other names, add --columns {','.join(f'{role}=NAME' for role in missing)}."
        )
    if twice := [name for name in columns.values() if names.count(name) > 1]:
        raise EarshotError(f"{source.file.name} has two columns named {twice[0]!r}. Rename or remove one.")
    return columns


def _could_hold(role: str, cells: list[Any]) -> bool:
    """Names such as `type` and `reply_to` are also used for other things."""
    if role == "kind":
        return 2 * sum(kind_word(cell) in KIND_WORDS for cell in cells) > len(cells)
    lists = (isinstance(cell, list) or (role in ID_ROLES and str(cell).startswith("[")) for cell in cells)
    return 2 * sum(lists) <= len(cells)


def _fitness(role: str, cells: list[Any]) -> tuple[bool, ...]:
    """Of several columns with a usual name, prefer one that is filled, exact and readable."""
    if role == "time":
        # A bare date is the last resort.
        return 2 * sum(map(_is_time, cells[:50])) > len(cells[:50]), any(
            len(str(cell)) > 10 or str(cell).isdigit() for cell in cells
        )
    return bool(cells), "text" in role or rounded_example(cells) is None


def _is_time(cell: object) -> bool:
    with suppress(Unusable):
        parse_time(cell, next(iter(readings(cell)), None))
        return True
    return False


def _all(pattern: re.Pattern[str], sample: list[Row], name: str) -> bool:
    cells = _cells(sample, name)
    return bool(cells) and sum(bool(pattern.fullmatch(str(cell).strip())) for cell in cells) >= 0.9 * len(cells)


def _with_id_roles(columns: dict[str, str], sample: list[Row]) -> dict[str, str]:
    """A column called `author` or `to` may hold ids rather than handles."""
    for role, id_role in ID_ROLES.items():
        if role in columns and id_role not in columns and _all(_ACCOUNT_ID, sample, columns[role]):
            columns[id_role] = columns.pop(role)
    if "author_id" in columns and not _cells(sample, columns["author_id"]) and "author" in columns:
        del columns["author_id"]
    return columns


def _settle_rounding(found: Survey, sample: list[Row]) -> None:
    columns, rounded = dict(found.layout.columns), set()
    for role in ("id", "author_id", "author", "original", "target", "target_id", "reposted_id", "replied_id"):
        example = rounded_example(_cells(sample, columns[role])) if role in columns else None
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
            found.notes.append(f"{fact}, so rows are told apart by their author, time and text.")
        else:
            found.notes.append(f"{fact}, so they are not used.")
        rounded.add(role)
    found.layout = replace(found.layout, columns=columns, rounded=frozenset(rounded))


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


def link_accounts(surveys: Sequence[Survey]) -> None:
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
