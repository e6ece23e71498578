"""Decide which of a table's columns holds what, from their names and a sample of their cells."""

import re
from collections.abc import Mapping, Sequence
from typing import Any

from policy_state.errors import EarshotError
from transforms.parse.columns import ID_ROLES, USUAL_NAMES, listed, matching
from transforms.parse.identifiers import filled, rounded_example
from transforms.parse.kinds import FLAG_WORDS, KIND_WORDS, word
from transforms.parse.layout import Row
from transforms.parse.problems import Unusable
from transforms.parse.times import parse_time, readings
from transforms.posts import POSTS

CANONICAL_ROLES = ("id", "author", "text", "time", "kind")

_CLOCK = re.compile(r"\d\d?[:.]\d\d([:.]\d\d(\.\d+)?)?( ?[AaPp][Mm])?( ?(Z|[A-Z]{3,4}|[+-][\d:]+))?")
_OFFSET = re.compile(r"[+-]\d\d:?\d\d")
_ACCOUNT_ID = re.compile(r"\d+(\.0)?|did:.*|\d[.,]\d+[eE]\+\d+")
_COUNT = re.compile(r"\d+(\.0)?")
_LIST = re.compile(r"\[(?!deleted).*", re.DOTALL)
_SENTENCE = re.compile(r"[^{\d]\S* .*", re.DOTALL)


def familiarity(header: Sequence[str], given: Mapping[str, str]) -> int:
    """How many of a post's main parts these cells name."""
    roles = ("id", "author", "author_id", "text", "time")
    return sum(bool(matching(header, [given.get(role) or role, *USUAL_NAMES[role]])) for role in roles)


def cells_of(sample: Sequence[Row], column: str) -> list[Any]:
    return [cell for row in sample if (cell := filled(row.get(column))) is not None]


def assign(file: str, names: list[str], sample: Sequence[Row], given: Mapping[str, str]) -> tuple[dict[str, str], bool]:
    """The column for each role that has one, and whether they are Earshot's own. `given` is --columns."""
    own_names = all(matching(names, [role]) for role in CANONICAL_ROLES)
    columns = {}
    for role in USUAL_NAMES:
        if role in given:
            found = matching(names, [given[role]]) if given[role] else []
            if given[role] and not found:
                raise EarshotError(f"{file} has no column {given[role]!r}. Its columns are: {listed(names)}.")
        elif own_names and role in POSTS.names:
            found = matching(names, [role])
        else:
            found = _candidates(role, names, sample)
        if found:
            columns[role] = found[0]
    canonical = given.keys() <= set(POSTS.names) and all(
        matching([columns.get(role, "")], [role]) for role in CANONICAL_ROLES
    )
    _join_date_and_clock(columns, names, sample, given)
    if canonical:
        columns = {role: name for role, name in columns.items() if role in (*POSTS.names, "date", "offset")}
    else:
        _sort_out_accounts(columns, sample, given)
    missing = [role for role in ("author", "text", "time") if role not in columns and ID_ROLES.get(role) not in columns]
    if missing:
        raise EarshotError(
            f"{file} holds no posts that Earshot recognises: it has no column for {' or '.join(missing)}. "
            f"Its columns are: {listed(names)}. "
            f"If they are there under other names, add --columns {','.join(f'{role}=NAME' for role in missing)}."
        )
    if twice := [name for name in columns.values() if names.count(name) > 1]:
        raise EarshotError(f"{file} has two columns named {twice[0]!r}. Rename or remove one.")
    return columns, canonical


def _candidates(role: str, names: list[str], sample: Sequence[Row]) -> list[str]:
    cells = {name: cells_of(sample, name) for name in matching(names, USUAL_NAMES[role])}
    possible = [name for name in cells if _could_hold(role, cells[name])]
    return sorted(possible, key=lambda name: _fitness(role, cells[name]), reverse=True)


def _could_hold(role: str, cells: list[Any]) -> bool:
    """Names such as `type`, `retweet` and `tweets` are also used for other things."""
    if role == "kind":
        return 2 * sum(word(cell) in KIND_WORDS for cell in cells) > len(cells)
    if role.startswith("is_"):
        return all(word(cell) in FLAG_WORDS for cell in cells)
    if role == "offset":
        return _mostly(_OFFSET, cells)
    if "text" in role:
        return not (cells and all(isinstance(cell, list) for cell in cells)) and not _mostly(_COUNT, cells)
    if role in ("time", "date", "references"):
        return True
    return not _mostly(_LIST, cells) and (role in ("author", "id") or not _mostly(_SENTENCE, cells))


def _fitness(role: str, cells: list[Any]) -> tuple[bool, bool]:
    """Of several columns with a usual name, prefer one that is filled, exact and readable."""
    if role != "time":
        return bool(cells), "text" in role or rounded_example(cells) is None
    readable = 2 * sum(map(_is_time, cells[:50])) > len(cells[:50])
    return readable, any(len(str(cell)) > 10 or str(cell).isdigit() for cell in cells)  # more than a bare date


def _is_time(cell: object) -> bool:
    try:
        parse_time(cell, next(iter(readings(cell)), None))
    except Unusable:
        return False
    return True


def _mostly(pattern: re.Pattern[str], cells: list[Any]) -> bool:
    return bool(cells) and sum(bool(pattern.fullmatch(str(cell).strip())) for cell in cells) >= 0.9 * len(cells)


def _join_date_and_clock(
    columns: dict[str, str], names: list[str], sample: Sequence[Row], given: Mapping[str, str]
) -> None:
    """`date` and `offset` are kept only beside a `time` column that holds just the time of day."""
    clocks = [name for name in matching(names, [given.get("time", "time")]) if _mostly(_CLOCK, cells_of(sample, name))]
    if clocks and "date" in columns and columns.get("time") in (clocks[0], columns["date"]):
        columns["time"] = clocks[0]
    else:
        columns.pop("date", None)
        columns.pop("offset", None)


def _sort_out_accounts(columns: dict[str, str], sample: Sequence[Row], given: Mapping[str, str]) -> None:
    for role, preferred in [*ID_ROLES.items(), ("text", "long_text")]:
        if role in given and preferred not in given:
            columns.pop(preferred, None)  # the user's choice is not to be overruled
    # In labelled data sets, `target` is the label.
    if "target" in columns and "kind" not in columns and "target" not in given:
        authors = {word(row.get(columns.get(role))) for row in sample for role in ("author", "author_id")}
        if authors.isdisjoint(word(cell) for cell in cells_of(sample, columns["target"])):
            del columns["target"]
    if "author" in columns and "author_id" in columns and not cells_of(sample, columns["author_id"]):
        del columns["author_id"]
    for role, id_role in ID_ROLES.items():  # a column called `author` or `to` may hold ids rather than handles
        if role in columns and id_role not in columns and _mostly(_ACCOUNT_ID, cells_of(sample, columns[role])):
            columns[id_role] = columns.pop(role)
