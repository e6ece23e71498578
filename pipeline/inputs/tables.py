"""A user's own table, such as texts and their labels, reduced to the columns wanted."""

import tempfile
from collections.abc import Mapping, Sequence
from typing import Any

from pipeline.inputs.paths import expand
from pipeline.inputs.sources import InputFile, open_source
from policy_state.errors import EarshotError
from transforms.parse.columns import listed, matching
from transforms.parse.problems import Unusable


def read_columns(path: str, wanted: Mapping[str, Sequence[str]], encoding: str | None = None) -> dict[str, list[str]]:
    """For each key of `wanted`, the cells of the first column that has one of its names. An empty cell is "".

    Empty rows are passed over. A broken row is an error, since there is nowhere to count it.
    """
    found: dict[str, list[str]] = {key: [] for key in wanted}

    def familiarity(cells: Sequence[str]) -> int:
        return sum(bool(matching(cells, [*names, key])) for key, names in wanted.items())

    with tempfile.TemporaryDirectory(prefix="earshot-") as scratch:
        for file in expand([path], scratch):
            if file.damage:
                raise EarshotError(f"{file.name}: {file.damage}.")
            source = open_source(file, encoding, familiarity)
            columns = _find(source, wanted)
            for position, row, _ in source.rows(list(dict.fromkeys(columns.values()))):
                try:
                    if isinstance(row, Unusable):
                        raise row
                    cells = {key: _text(row.get(name), name) for key, name in columns.items()} if row else {}
                except Unusable as problem:
                    raise EarshotError(f"{source.place(position)}: {problem}.") from None
                if any(cells.values()):
                    for key, cell in cells.items():
                        found[key].append(cell)
    return found


def _find(source: InputFile, wanted: Mapping[str, Sequence[str]]) -> dict[str, str]:
    names = list(source.columns)
    if source.container in ("lines", "document"):
        names = list({name: None for _, row, _ in source.rows() if isinstance(row, dict) for name in row})
    columns: dict[str, str] = {}
    for key, usual in wanted.items():
        candidates = [name for name in matching(names, [*usual, key]) if name not in columns.values()]
        if not candidates:
            raise EarshotError(
                f"{source.file.name} has no column for {key}. Its columns are: {listed(names) or 'none'}. "
                f"Name one of them {' or '.join(list(usual)[:3] or [key])}."
            )
        if names.count(candidates[0]) > 1:
            raise EarshotError(f"{source.file.name} has two columns named {candidates[0]!r}. Rename or remove one.")
        columns[key] = candidates[0]
    return columns


def _text(cell: Any, column: str) -> str:
    if isinstance(cell, list) and len(cell) == 1:
        cell = cell[0]
    if isinstance(cell, list | dict):
        raise Unusable(f"{column!r} holds a list or an object, where one value is needed")
    if cell is None or cell != cell:
        return ""
    return str(int(cell) if isinstance(cell, float) and cell.is_integer() else cell).strip()
