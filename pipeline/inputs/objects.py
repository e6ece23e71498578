"""Read JSON objects that come one at a time, as from a Kafka topic, by the rules for a file of them."""

from collections.abc import Mapping
from typing import Any

from pipeline.inputs import roles
from policy_state.errors import EarshotError
from transforms.parse import json_text
from transforms.parse.columns import USUAL_NAMES, matching, plain
from transforms.parse.identifiers import filled
from transforms.parse.layout import FLAG_WORDS, KIND_WORDS, Layout, word
from transforms.parse.platforms.canonical import NOTICES
from transforms.parse.platforms.common import Item
from transforms.parse.problems import MAX_RECORD_BYTES, TOO_LONG, Unusable
from transforms.parse.records import platforms_in, read_items, usable
from transforms.parse.tools import tool_of
from transforms.posts import Deletion, Loss, Post, Profile

_LAYOUTS_KEPT = 1000
_USUAL = frozenset(plain(name) for names in USUAL_NAMES.values() for name in names)
_TEXTS = frozenset(plain(name) for role, names in USUAL_NAMES.items() if "text" in role for name in names)


class RecordReader:
    """Like `parse_record`, but an object of no known platform is read as a table's row.

    `columns` is as --columns, and may name nested fields, as in {"author": "by.name"}.
    """

    def __init__(self, columns: Mapping[str, str]) -> None:
        roles.check_roles(columns)
        self._given = dict(columns)
        self._layouts: dict[object, Layout] = {}

    def __call__(self, raw: bytes, time: int | None = None) -> list[Post | Deletion | Loss | Profile]:
        """`time`, in microseconds, is for an object that has no field for one. Raises `Unusable` with the reason."""
        return usable(self.items(raw, time))

    def items(self, raw: bytes, time: int | None = None) -> list[Item]:
        """Everything in a record, its failures and profiles included."""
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
        shape = tuple((name, _kind_of(name, cell)) for name, cell in row.items())
        if (layout := self._layouts.get(shape)) is None:
            try:
                layout = self._layout(row, has_fallback=time is not None)
            except EarshotError as error:
                return [Unusable(str(error).replace("--columns", "columns").rstrip("."))]
            if len(self._layouts) == _LAYOUTS_KEPT:
                self._layouts.clear()
            self._layouts[shape] = layout
        return layout.items({"time": time} | row)

    def _layout(self, row: dict[str, Any], *, has_fallback: bool) -> Layout:
        # JSON may leave out what is null, so a named field need not be in every object.
        names = [*row, *(name for name in self._given.values() if name and not matching(list(row), [name]))]
        if has_fallback and not self._given.get("time") and not matching(names, USUAL_NAMES["time"]):
            names.append("time")
        return roles.assign("the record", names, [row], self._given, tool_of(names, is_text_file=False))


def _is_notice(rows: list[Any]) -> bool:
    """Whether a record is one of Earshot's own notices, such as a deletion."""
    return all(isinstance(row, dict) and {name.partition(".")[0] for name in row} <= NOTICES for row in rows)


def _kind_of(name: str, cell: Any) -> object:
    """As much about a cell as can decide which role its column has."""
    if filled(cell) is None:
        return None
    text = word(cell)[:40]
    if plain(name) in _TEXTS:
        return text.isdecimal(), text.startswith("<p>")
    is_plain_name = plain(name) in _USUAL
    return (
        text.isdecimal(),
        text.startswith(("did:", "at:", "http")),
        is_plain_name and (text in KIND_WORDS, text in FLAG_WORDS),
    )
