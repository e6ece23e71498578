"""Take apart the lists and objects that a table squeezes into one cell, or spreads over dotted columns."""

import ast
import json
import re
from collections.abc import Mapping
from typing import Any

from transforms.parse.identifiers import filled

_LONGEST_LITERAL = 1 << 20
_QUOTED = re.compile(r"""'([^']*)'|"([^"]*)\"""")
_BETWEEN_WORDS = re.compile(r"[\s,;|]+")
_BETWEEN_LINKS = re.compile(r"[\s|]+|[,;](?=\s|https?:)")
_FREE_TEXT = ("text", "full_text", "content", "spoiler_text", "description", "name")


class _WithoutCalls(ast.NodeTransformer):
    """Python prints a time as datetime.datetime(...), and a missing number as nan. Neither is a literal."""

    def visit_Call(self, node: ast.AST) -> ast.AST:
        return ast.Constant(None)

    visit_Name = visit_Call


def unpacked(cell: Any) -> Any:
    """The list or object that a cell spells as JSON or as Python prints it; otherwise the cell. Nothing is run."""
    if not (isinstance(cell, str) and cell.startswith(("[", "{")) and len(cell) < _LONGEST_LITERAL):
        return cell
    try:
        try:
            return json.loads(cell)
        except ValueError:
            return ast.literal_eval(_WithoutCalls().visit(ast.parse(cell, mode="eval")))
    except (ValueError, SyntaxError, TypeError, RecursionError, MemoryError):
        return cell


def links_in(cell: Any) -> list[str] | None:
    """The addresses that a cell lists, in any of the ways that tools write a list."""
    return _elements(cell, _BETWEEN_LINKS, ("unwound_url", "expanded_url", "url")) or None


def words_in(cell: Any) -> list[str] | None:
    """The hashtags or languages that a cell lists, without any #."""
    return [word.removeprefix("#") for word in _elements(cell, _BETWEEN_WORDS, ("tag", "text", "name"))] or None


def _elements(cell: Any, separator: re.Pattern[str], keys: tuple[str, ...]) -> list[str]:
    if filled(cell) is None:
        return []
    # NumPy prints ['a' 'b'], which Python would read as ['ab']. R prints c("a", "b"), or character(0) for none.
    if isinstance(cell, str) and cell.startswith(("['", "c(", "character(")):
        cell = [single or double for single, double in _QUOTED.findall(cell)]
    if isinstance(cell := unpacked(cell), str):
        cell = separator.split(cell.strip("[]"))
    if not isinstance(cell, list):
        return []
    found = (next(filter(None, map(part.get, keys)), None) if isinstance(part, dict) else part for part in cell)
    return list(dict.fromkeys(text for part in found if isinstance(part, str) and (text := storable(part))))


def storable(text: str) -> str:
    """A text without the half emoji that an escape within a cell can spell."""
    return text if text.isascii() else text.encode(errors="replace").decode()


def flattened(record: dict[str, Any], prefix: str = "", depth: int = 3) -> dict[str, Any]:
    """Nested fields under dotted names, as pandas names them."""
    flat: dict[str, Any] = {}
    for key, value in record.items():
        if isinstance(value, dict) and depth:
            flat.update(flattened(value, f"{prefix}{key}.", depth - 1))
        else:
            flat[prefix + key] = value
    return flat


def nested(row: Mapping[str, Any]) -> dict[str, Any]:
    """The record that a row was flattened from."""
    record: dict[str, Any] = {}
    for name, cell in row.items():
        *path, key = name.split(".", 20)
        if key not in _FREE_TEXT or not isinstance(cell, str):
            cell = unpacked(filled(cell))
        # An object that the record lacked must not come back with empty fields. Its own text may be empty.
        if cell is None or (path and key in _FREE_TEXT and filled(cell) is None):
            continue
        place = record
        for step in path:
            if not isinstance(place.get(step), dict):
                place[step] = {}
            place = place[step]
        place.setdefault(key, cell)
    return record
