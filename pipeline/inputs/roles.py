"""Decide which of a table's columns holds what: as the user says, as its tool does, or by the usual names."""

import re
from collections.abc import Callable, Mapping, MutableMapping, Sequence
from contextlib import suppress
from datetime import UTC, timedelta, timezone, tzinfo
from typing import Any

from cachetools import FIFOCache

from policy_state.errors import EarshotError
from transforms.parse import json_text
from transforms.parse.columns import ID_ROLE_OF, RANKED_NAMES, USUAL_NAMES, Tool, listed, matching, plain, tool_of
from transforms.parse.layout import FLAG_WORDS, Layout, Row, kind_word, word
from transforms.parse.platforms import Item
from transforms.parse.platforms.canonical import NOTICES
from transforms.parse.problems import MAX_RECORD_BYTES, TOO_LONG, Unusable, quoted
from transforms.parse.records import platforms_in, read_items, usable
from transforms.parse.times import parse_time, readings
from transforms.parse.values import filled, handle, identifier, rounded_example
from transforms.posts import KINDS, MICROSECONDS, POSTS, Deletion, Loss, Post, Profile

CANONICAL_ROLES = ("id", "author", "text", "time", "kind")

_CLOCK = re.compile(r"\d\d?[:.]\d\d([:.]\d\d(\.\d+)?)?( ?[AaPp][Mm])?( ?(Z|[A-Z]{3,4}|[+-][\d:]+))?")
_ACCOUNT_ID = re.compile(r"\d+(\.0)?|did:.*|\d[.,]\d+[eE]\+\d+")
_KIND_NAME = re.compile(r"(?!.*(parent|root|media|quote|source|original)).*(type|kind|relation|action)")
_COUNT = re.compile(r"\d+(\.0)?")
_LIST = re.compile(r"\[(?!deleted).*", re.DOTALL)
_SENTENCE = re.compile(r"(?!\w+\(\w+=)[^{<\d]\S* .*", re.DOTALL)
# The name of a class, left where one of its objects should be. A handle may look like the second.
_SURE_TYPE = re.compile(r"(Peer|Input|[Mm]essage)\w*(User|Chat|Channel|Header)|User|<class .*")
_TYPE = re.compile(rf"{_SURE_TYPE.pattern}|([A-Z][a-z]+)*(User|Account|Chat|Channel|Peer|Header|Message|Object|Type)")
_PARAGRAPHS = re.compile(r"<p>.*</p>", re.DOTALL)
_NOT_WORDS = re.compile(r"^RT @\w+|https?://\S+|<[^<>]*>|&\w+;|\W")
# Any cell will do for these. The other roles hold ids and handles, or have a test of their own.
_FREE_ROLES = {"time", "date", "offset", "references", "title", "links", "hashtags", "language", "attached"}
_FREE_ROLES |= {"card_title", "card_description", "alt_text", "name", "description", "followers", "chat"}
_ROWS_COMPARED = 200
_MINUTE = 60 * MICROSECONDS
_ANOTHER_ZONE = timezone(timedelta(hours=1))
_LAYOUTS_KEPT = 1000
_USUAL = frozenset(plain(name) for names in USUAL_NAMES.values() for name in names)
_TEXTS = frozenset(plain(name) for role, names in USUAL_NAMES.items() if "text" in role for name in names)


class NoPosts(EarshotError):
    """A table lacks a column that every post needs."""


class NoTexts(NoPosts):
    """A table lacks even a column of texts, so it is about something else."""


def familiarity(header: Sequence[str], given: Mapping[str, str]) -> int:
    """How many of a post's main parts these cells name."""
    roles = ("id", "author", "author_id", "text", "time")
    return sum(bool(matching(header, [given.get(role) or role, *USUAL_NAMES[role]])) for role in roles)


def check_roles(given: Mapping[str, str]) -> None:
    """Refuse a --columns that names no role."""
    if unknown := sorted(given.keys() - USUAL_NAMES.keys()):
        raise EarshotError(f"--columns {unknown[0]}=...: left of = goes one of {', '.join(USUAL_NAMES)}.")


def cells_of(sample: Sequence[Row], column: str) -> list[Any]:
    """A column's cells that are not empty."""
    return [cell for row in sample if (cell := filled(row.get(column))) is not None]


def find_layout(
    file: str, names: list[str], sample: Sequence[Row], given: Mapping[str, str], *, is_csv: bool
) -> Layout:
    """Find the column for each role that has one, from a table's column names and first rows. `given` is --columns.

    >>> row = {"Screen Name": "ann", "Tweet": "hi", "date": "2024-03-01", "likes": "3"}
    >>> find_layout("posts.csv", list(row), [row], {}, is_csv=True).columns
    {'author': 'Screen Name', 'text': 'Tweet', 'time': 'date'}
    """
    tool = tool_of(names, is_csv=is_csv)
    stated = _stated(file, names, given, tool)
    has_own_names = all(plain(stated.get(role, "")) == role for role in CANONICAL_ROLES)
    canonical = has_own_names and given.keys() <= set(POSTS.names)
    open_roles = [role for role in (("date", "offset") if canonical else USUAL_NAMES) if role not in stated]
    free = [name for name in names if name not in stated.values()]
    candidates = {role: _candidates(role, free, sample) for role in open_roles}
    if "kind" in candidates:
        candidates["kind"] = _kind_columns(candidates["kind"], free, sample)
    chosen = {role: found[0] for role, found in candidates.items() if found} | stated
    columns = {role: chosen[role] for role in [*USUAL_NAMES, *stated] if chosen.get(role)}
    _join_date_and_clock(columns, names, sample, given)
    if canonical:
        _require_main_roles(file, names, columns)
        return Layout(columns, tool=tool if tool and tool.canonical else None, canonical=True)
    _correct_by_cells(columns, sample, given)
    _require_main_roles(file, names, columns)
    # Beside ids, a handle only names the account. A clock and a date are no rivals.
    decisive = ["id", "text", "author_id" if "author_id" in columns else "author"]
    for role in decisive if "date" in columns else [*decisive, "time"]:
        _refuse_rivals(file, role, candidates.get(role, []), sample)
    unnamed = frozenset(KINDS).difference(kinds_in(sample, columns.get("kind", "")))
    roots, ids = (set(map(str, cells_of(sample, columns.get(role, "")))) for role in ("root", "id"))
    html = _mostly(_PARAGRAPHS, cells_of(sample, columns["text"]))
    return Layout(columns, tool=tool, unnamed=unnamed, threaded="root" in columns and bool(roots & ids), html=html)


def kinds_in(sample: Sequence[Row], column: str) -> set[str | None]:
    """The kinds that a column's cells name, with None for any cell that names none."""
    return {kind_word(cell) for cell in cells_of(sample, column)}


def may_be_kind(name: str) -> bool:
    return bool(_KIND_NAME.match(plain(name)))


def _kind_columns(usual: list[str], names: list[str], sample: Sequence[Row]) -> list[str]:
    """Tools have many names for the kind, so a column is also known by its words. One that says more comes first."""
    kinds = {name: kinds_in(sample, name) for name in [*usual, *filter(may_be_kind, names)]}
    telling = [name for name in kinds if kinds[name] - {"post", None} and (name in usual or None not in kinds[name])]
    return telling or usual


def _stated(file: str, names: list[str], given: Mapping[str, str], tool: Tool | None) -> dict[str, str]:
    """The roles that need no search, since the user, the tool or Earshot's own names settle them. "" is no column."""
    if all(matching(names, [role]) for role in CANONICAL_ROLES):
        stated = {role: found[0] for role in POSTS.names if (found := matching(names, [role]))}
    else:
        stated = tool.columns(names) if tool else {}
    for role, name in given.items():
        if name and not matching(names, [name]):
            has_texts = matching(names, [given["text"]] if given.get("text") else USUAL_NAMES["text"])
            raise (NoPosts if has_texts else NoTexts)(
                f"{file} has no column {name!r}. Its columns are: {listed(names)}."
            )
        stated[role] = matching(names, [name])[0] if name else ""
    return stated


def _require_main_roles(file: str, names: list[str], columns: Mapping[str, str]) -> None:
    present = {*columns, "author"} if "author_id" in columns else columns
    if missing := [role for role in ("author", "text", "time") if role not in present]:
        raise (NoTexts if "text" in missing else NoPosts)(
            f"{file} holds no posts that Earshot recognises: it has no column for {' or '.join(missing)}. "
            f"Its columns are: {listed(names)}. "
            f"If they are there under other names, add --columns {','.join(f'{role}=NAME' for role in missing)}."
        )
    if twice := [
        name for role, name in columns.items() if names.count(name) > 1 and role not in _FREE_ROLES - {"time"}
    ]:
        raise EarshotError(f"{file} has two columns named {twice[0]!r}. Rename or remove one.")


def _candidates(role: str, names: list[str], sample: Sequence[Row]) -> list[str]:
    """The columns that have a usual name for a role and could hold it, best first."""
    cells = {name: cells_of(sample, name) for name in matching(names, USUAL_NAMES[role])}
    possible = [name for name in cells if _could_hold(role, cells[name])]
    return sorted(possible, key=lambda name: _fitness(role, name, cells[name]), reverse=True)


def _could_hold(role: str, cells: list[Any]) -> bool:
    """Whether cells suit a role, since names such as `type`, `retweet` and `tweets` are also used for other things."""
    if role == "kind":
        return 2 * sum(bool(kind_word(cell)) for cell in cells) > len(cells)
    if role.startswith("is_"):
        return all(word(cell) in FLAG_WORDS for cell in cells)
    if role in _FREE_ROLES:
        return True
    if role in ("replied", "reposted") and any(word(cell) in ("true", "yes") for cell in cells):
        return not all(word(cell) in FLAG_WORDS for cell in cells)
    if "text" in role:
        return not (cells and all(isinstance(cell, list) for cell in cells)) and not _mostly(_COUNT, cells)
    if _mostly(_SURE_TYPE if role in ID_ROLE_OF else _TYPE, cells):
        return False
    return not _mostly(_LIST, cells) and (role in ("author", "id") or not _mostly(_SENTENCE, cells))


def _fitness(role: str, name: str, cells: list[Any]) -> tuple[bool, ...]:
    """Rank columns that have a usual name: filled before empty, exact before rounded, handles before display names."""
    if role == "time":
        some = cells[:50]
        is_readable = 2 * sum(bool(_times(cell)) for cell in some) > len(some)
        return is_readable, any(map(_has_clock, cells)), "utc" in plain(name) or all(map(_is_exact, some))
    if role == "author":
        return bool(cells), rounded_example(cells) is None, not are_display_names(cells)
    return bool(cells), "text" in role or role in _FREE_ROLES or rounded_example(cells) is None


def are_display_names(cells: list[Any]) -> bool:
    """Whether many of these names have a space, which no handle has."""
    return 10 * sum(bool(_SENTENCE.fullmatch(str(cell).strip())) for cell in cells) > len(cells)


def _times(cell: object, zone: tzinfo = UTC) -> list[int]:
    """Each time that a cell could mean."""
    with suppress(Unusable):
        return [parse_time(cell, order, zone) for order in [*readings(cell)] or [None]]  # type: ignore[list-item]
    return []


def _has_clock(cell: object) -> bool:
    """Whether a time is more than a bare date."""
    return len(str(cell)) > 10 or str(cell).isdigit()


def _is_exact(cell: object) -> bool:
    """Whether a time is the same moment whatever zone it is read in."""
    return _times(cell) == _times(cell, _ANOTHER_ZONE)


def _refuse_rivals(file: str, role: str, candidates: list[str], sample: Sequence[Row]) -> None:
    """Refuse to choose between the best column for a role and another that is as likely but says something else."""
    if len(candidates) < 2:
        return
    best = candidates[0]
    rank = next(found for usual in RANKED_NAMES[role] if best in (found := matching(candidates, usual)))
    # For times only readability counts: an exact time may well be that of the collection.
    measures = 1 if role == "time" else None
    fitness = {name: _fitness(role, name, cells_of(sample, name))[:measures] for name in rank}
    for rival in rank:
        # `user_name` beside `username` is the display name.
        if fitness[rival] != fitness[best] or (plain(rival) == plain(best) and (rival == best or role == "author")):
            continue
        pairs = [(filled(row.get(best)), filled(row.get(rival))) for row in sample[:_ROWS_COMPARED]]
        pairs = [(ours, theirs) for ours, theirs in pairs if theirs is not None]
        differing = [(ours, theirs) for ours, theirs in pairs if ours is None or not _AGREE[role](ours, theirs)]
        if 5 * len(differing) > len(pairs):
            ours, theirs = differing[0]
            raise EarshotError(
                f"{file}: the columns {best!r} and {rival!r} could both be the {role.replace('_', ' ')}, and they "
                f"disagree ({quoted(ours or '')} and {quoted(theirs)}). "
                f"Choose with --columns {role}={best} or --columns {role}={rival}."
            )


def _same_id(ours: Any, theirs: Any) -> bool:
    with suppress(Unusable):
        return identifier(ours) == identifier(theirs)
    return True


def _same_account(ours: Any, theirs: Any) -> bool:
    """An id and a handle cannot be compared."""
    with suppress(Unusable):
        are_ids = {bool(_ACCOUNT_ID.fullmatch(str(cell))) for cell in (ours, theirs)}
        return len(are_ids) > 1 or handle(ours) == handle(theirs)
    return True


def _same_text(ours: Any, theirs: Any) -> bool:
    """One may be cut, or have lost its links, markup or punctuation."""
    short, long = sorted((_NOT_WORDS.sub("", str(text)[:2000]).casefold() for text in (ours, theirs)), key=len)
    return short[:20] in long


def _same_time(ours: Any, theirs: Any) -> bool:
    """One may be a bare date, or be local, which puts it a number of quarter hours away."""
    gaps = [abs(a - b) for a in _times(ours) for b in _times(theirs)]
    if not (_has_clock(ours) and _has_clock(theirs)):
        return min(gaps, default=0) < 38 * 60 * _MINUTE
    if _is_exact(ours) and not _is_exact(theirs):
        gaps = [abs((gap + _MINUTE) % (15 * _MINUTE) - _MINUTE) if gap < 15 * 60 * _MINUTE else gap for gap in gaps]
    return min(gaps, default=0) <= _MINUTE


_AGREE: dict[str, Callable[[Any, Any], bool]] = {
    "id": _same_id,
    "author_id": _same_id,
    "author": _same_account,
    "text": _same_text,
    "time": _same_time,
}


def _mostly(pattern: re.Pattern[str], cells: list[Any]) -> bool:
    return bool(cells) and sum(bool(pattern.fullmatch(str(cell).strip())) for cell in cells) >= 0.9 * len(cells)


def _join_date_and_clock(
    columns: dict[str, str], names: list[str], sample: Sequence[Row], given: Mapping[str, str]
) -> None:
    """Keep `date` only beside a `time` column that holds just the time of day, and `offset` only for local times."""
    clocks = [name for name in matching(names, [given.get("time", "time")]) if _mostly(_CLOCK, cells_of(sample, name))]
    if clocks and "date" in columns and columns.get("time") in (clocks[0], columns["date"]):
        columns["time"] = clocks[0]
        return
    columns.pop("date", None)
    time = columns.get("time", "")
    if "offset" not in given and _fitness("time", time, cells_of(sample, time))[-1]:
        columns.pop("offset", None)


def _correct_by_cells(columns: dict[str, str], sample: Sequence[Row], given: Mapping[str, str]) -> None:
    """Correct the roles that a name alone gets wrong."""

    def values(*roles: str) -> set[str]:
        return {word(cell) for role in roles for cell in cells_of(sample, columns.get(role, ""))}

    for role, preferred in [*ID_ROLE_OF.items(), ("text", "long_text"), ("text", "title"), ("text", "selftext")]:
        if role in given and preferred not in given:
            columns.pop(preferred, None)  # the user's choice is not to be overruled
    for role, main in [("title", "text"), ("name", "author")]:
        if role in columns and columns[role] == columns.get(main):
            del columns[role]
    # In labelled data sets, `target` is the label.
    is_guessed = "target" in columns and "kind" not in columns and "target" not in given
    if is_guessed and values("target").isdisjoint(values("author", "author_id")):
        del columns["target"]
    if "author" in columns and "author_id" in columns and not values("author_id"):
        del columns["author_id"]
    if "author" in columns and "author_id" in columns and are_display_names(cells_of(sample, columns["author"])):
        columns["name"] = columns.pop("author")
    # A column called `reply_to` may hold posts rather than accounts.
    if "replied" in columns and "replied" not in given and "parent" not in columns:
        replied = values("replied")
        are_addresses = any(value.startswith("at://") or re.search("/(post|status)/", value) for value in replied)
        if are_addresses:
            columns["parent"] = columns["replied"]
        elif len(replied & values("id")) > len(replied & values("author", "author_id")):
            columns["parent"] = columns.pop("replied")
    for role, id_role in ID_ROLE_OF.items():  # a column called `author` or `to` may hold ids rather than handles
        if role in columns and id_role not in columns and _mostly(_ACCOUNT_ID, cells_of(sample, columns[role])):
            columns[id_role] = columns.pop(role)


class RecordReader:
    """Reads a stream's JSON records one by one: a platform's as `parse_record` does, and any other as a table's row.

    `columns` is as --columns, and may name nested fields, as in {"author": "by.name"}.
    """

    def __init__(self, columns: Mapping[str, str]) -> None:
        check_roles(columns)
        self._given = dict(columns)
        self._layouts: MutableMapping[object, Layout] = FIFOCache(_LAYOUTS_KEPT)

    def __call__(self, raw: bytes, time: int | None = None) -> list[Post | Deletion | Loss | Profile]:
        """`time`, in microseconds, is for an object that has no field for one. Raises `Unusable` with the reason."""
        return usable(self._items(raw, time))

    def _items(self, raw: bytes, time: int | None) -> list[Item]:
        if len(raw) > MAX_RECORD_BYTES:
            return [Unusable(TOO_LONG)]
        if not self._given:
            items = read_items(raw)
            if not any(isinstance(item, Unusable) for item in items) or platforms_in(raw) != ["table"]:
                return items
        rows = [row for _, row, _ in json_text.rows([(0, raw, None)]) if row is not None]
        # As in a file, naming fields that a platform's record has asks for it to be read as a table.
        wanted = [name for name in self._given.values() if name]
        is_named = wanted and all(isinstance(row, dict) and all(name in row for name in wanted) for row in rows)
        if self._given and not is_named and (_is_notice(rows) or "table" not in platforms_in(raw)):
            return read_items(raw)
        return [item for row in rows for item in (self._row_items(row, time) if isinstance(row, dict) else [row])]

    def _row_items(self, row: dict[str, Any], time: int | None) -> list[Item]:
        shape = tuple((name, _shape_of(name, cell)) for name, cell in row.items())
        if (layout := self._layouts.get(shape)) is None:
            try:
                layout = self._layout(row, has_fallback=time is not None)
            except EarshotError as error:
                return [Unusable(str(error).replace("--columns", "columns").rstrip("."))]
            self._layouts[shape] = layout
        return layout.items({"time": time} | row)

    def _layout(self, row: dict[str, Any], *, has_fallback: bool) -> Layout:
        # JSON may leave out what is null, so a named field need not be in every object.
        names = [*row, *(name for name in self._given.values() if name and not matching(list(row), [name]))]
        if has_fallback and not self._given.get("time") and not matching(names, USUAL_NAMES["time"]):
            names.append("time")
        return find_layout("the record", names, [row], self._given, is_csv=False)


def _is_notice(rows: list[Any]) -> bool:
    """Whether a record is one of Earshot's own notices, such as a deletion."""
    return all(isinstance(row, dict) and {name.partition(".")[0] for name in row} <= NOTICES for row in rows)


def _shape_of(name: str, cell: Any) -> object:
    """All about a cell that can decide its column's role. Rows that agree in this share a layout."""
    if filled(cell) is None:
        return None
    text = word(cell)[:40]
    if plain(name) in _TEXTS:
        return text.isdecimal(), text.startswith("<p>")
    is_plain_name = plain(name) in _USUAL or may_be_kind(name)
    return (
        text.isdecimal(),
        text.startswith(("did:", "at:", "http")),
        is_plain_name and (kind_word(text), text in FLAG_WORDS),
    )
