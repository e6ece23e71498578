"""Read JSON as collectors leave it: indented, run together, wrapped in pages, cut off, or not quite to the standard.

msgspec decodes every record. In a file that is not one record a line, the json module first finds where each ends,
because streaming parsers such as ijson stop for good at the first broken record, and do not say on which line it is.
"""

import codecs
import json
import re
from collections.abc import Callable, Collection, Iterable, Iterator
from typing import Any, TypeVar

import msgspec

from transforms.parse.problems import MAX_NESTING, MAX_RECORD_BYTES, NOT_UTF8, TOO_DEEP, TOO_LONG, BrokenOff, Unusable
from transforms.parse.values import flattened

T = TypeVar("T")

_PAGE_KEYS = "statuses results tweets posts data items records rows messages comments feed".split()  # noqa: SIM905

_lenient = json.JSONDecoder(strict=False, parse_constant=lambda _: None)
_SURROGATE = re.compile("[\ud800-\udfff]")
_PAGE_START = re.compile(rf'\{{[^\[]{{0,10000}}?"({"|".join(_PAGE_KEYS)})"\s*:\s*(?=\[\s*\{{)')
_BETWEEN_RECORDS = re.compile(r"[\s,]*")
_BETWEEN_VALUES = re.compile(r"[\s,\[\]\ufeff\x1e\0]*")


def decoded(decode: Callable[[bytes], T], raw: bytes) -> T:
    """Apply a strict, fast decoder; if it refuses the JSON, apply it to a mended copy."""
    try:
        try:
            if raw.startswith(b'"{'):  # a collector wrote a string of JSON as JSON again
                raw = msgspec.json.decode(raw, type=str).encode()
            return decode(raw)
        except msgspec.ValidationError:
            raise
        except msgspec.DecodeError:
            return decode(_mended(raw))
    except UnicodeDecodeError:
        raise Unusable(NOT_UTF8) from None
    except RecursionError:
        raise Unusable(TOO_DEEP) from None
    except json.JSONDecodeError as error:
        raise Unusable(_complaint(error)) from None
    except (msgspec.DecodeError, ValueError) as error:
        raise Unusable(f"a field is not as its format requires: {error}") from None


def shallow(raw: bytes) -> Any:
    """Decode a whole record, unless it is too deep to be handled safely afterwards."""
    value = msgspec.json.decode(raw)
    if len(raw) > 2 * MAX_NESTING and raw.count(b"[") + raw.count(b"{") > MAX_NESTING:
        level = [value] if isinstance(value, dict | list) else []
        for _ in range(MAX_NESTING):
            containers = (part.values() if isinstance(part, dict) else part for part in level)
            level = [inner for container in containers for inner in container if isinstance(inner, dict | list)]
        if level:
            raise Unusable(TOO_DEEP)
    return value


def _mended(raw: bytes) -> bytes:
    """Without byte-order marks, NaN, raw control characters, or the half emoji that truncating a text leaves."""
    text, found = raw.decode().strip("\ufeff\x1e\0, \t\r\n"), []
    position = 0
    while position < len(text):  # a writer that forgot the line break leaves several values on a line
        value, end = _lenient.raw_decode(text, position)
        found.append(value)
        position = _BETWEEN_RECORDS.match(text, end).end()  # type: ignore[union-attr]
    value = found[0] if len(found) == 1 else found
    return _SURROGATE.sub("\ufffd", json.dumps(value, ensure_ascii=False)).encode()


def _complaint(error: json.JSONDecodeError) -> str:
    if error.msg.startswith("Unterminated") or error.pos >= len(error.doc.rstrip()):
        return "the JSON is cut off"
    return f"it is not valid JSON: {error.msg.removesuffix(' at').lower()}"


def values(chunks: Iterable[bytes]) -> Iterator[tuple[int, bytes, Unusable | None]]:
    """Each value outside or directly inside top-level arrays, with its line. An array of any size streams.

    After a broken value, reading resumes at the next line that opens a value and is indented no further.
    """
    text, in_page = _Text(chunks), False
    while text.skip(_BETWEEN_VALUES):
        line, problem = text.line, None
        if in_page and text.open_arrays <= 0:
            in_page, rest = False, text.take(text.next_opening(0)).encode(errors="surrogateescape")
            if rest.strip() != b"}":
                yield line, rest, Unusable("the page is broken or too large, so only its posts were read")
            continue
        try:
            end = text.end_of_value()
        except Unusable as error:
            # A page that is too large or broken to be one record is still an array of them.
            if not in_page and text.open_arrays <= 0 and text.enter(_PAGE_START):
                in_page = True
                continue
            problem, end, text.broken = error, text.next_opening(text.indent), True
        yield line, text.take(end).encode(errors="surrogateescape"), problem
    if text.damage:
        raise text.damage
    if text.open_arrays > 0 and not text.broken:
        raise BrokenOff("the array is never closed, so the file may be cut off")


class _Text:
    """A window on the text, which grows when a value runs past its edge."""

    def __init__(self, chunks: Iterable[bytes]) -> None:
        self._parts = codecs.iterdecode(chunks, "utf-8", "surrogateescape")
        self._text, self._at, self.indent, self._ended = "", 0, 0, False
        self.line, self.open_arrays, self.broken = 1, 0, False
        self.damage: BrokenOff | None = None

    def _grow(self) -> bool:
        """Double what lies ahead, so that a long value is scanned only a few times."""
        parts = [self._text[self._at :]]
        added = 0
        try:
            while not self._ended and added <= len(parts[0]):
                parts.append(next(self._parts))
                added += len(parts[-1])
        except StopIteration:
            self._ended = True
        except BrokenOff as damage:
            self._ended, self.damage = True, damage
        if added:
            self._text, self._at = "".join(parts), 0
        return added > 0

    def take(self, length: int) -> str:
        taken = self._text[self._at : self._at + length]
        self._at += length
        self.line += taken.count("\n")
        return taken

    def skip(self, pattern: re.Pattern[str]) -> bool:
        """Pass over what matches, and say whether anything follows."""
        while True:
            match = pattern.match(self._text, self._at)
            gap = self.take(len(match[0]) if match else 0)
            self.open_arrays += gap.count("[") - gap.count("]")
            self.indent = len(gap.rpartition("\n")[2]) if "\n" in gap else self.indent + len(gap)
            if self._at < len(self._text):
                return True
            if not self._grow():
                return False

    def end_of_value(self) -> int:
        """The length of the value that starts here."""
        while True:
            try:
                return _lenient.raw_decode(self._text, self._at)[1] - self._at
            except RecursionError:
                raise Unusable(TOO_DEEP) from None
            except json.JSONDecodeError as error:
                if len(self._text) - self._at > MAX_RECORD_BYTES:
                    raise Unusable(TOO_LONG) from None
                # An error at the window's edge may only mean that the value goes on.
                at_edge = error.msg.startswith("Unterminated") or error.pos > len(self._text) - 16
                if not (at_edge and self._grow()):
                    raise Unusable(_complaint(error)) from None
            except ValueError as error:
                raise Unusable(f"it is not valid JSON: {error}") from None

    def enter(self, opening: re.Pattern[str]) -> bool:
        match = opening.match(self._text, self._at)
        return bool(match and self.take(len(match[0])))

    def next_opening(self, indent: int) -> int:
        """How far it is to the next line that opens a value, and is indented no further than this."""
        opening = re.compile(rf"\n[ \t]{{0,{min(indent, 16)}}}[{{\[]")
        while not (match := opening.search(self._text, self._at)):
            if len(self._text) - self._at > MAX_RECORD_BYTES:
                raise BrokenOff(f"nothing from here on could be read: the JSON is broken, or {TOO_LONG}")
            if not self._grow():
                return len(self._text) - self._at
        return match.start() - self._at


def page_key(keys: Collection[str], holds_records: Callable[[str], bool]) -> str | None:
    """The field under which a page such as {"statuses": [...]} keeps its records; None if this is no page."""
    if "text" in keys or "author" in keys or ("id" in keys and "messages" not in keys):  # a chat has an id
        return None
    arrays = [key for key in keys if key != "errors" and holds_records(key)]
    usual = next((key for key in _PAGE_KEYS if key in arrays), None)
    return usual or (arrays[0] if len(arrays) == 1 and len(keys) <= 3 else None)


def rows(
    records: Iterable[tuple[int, bytes, Unusable | None]], *, dotted: bool = True
) -> Iterator[tuple[int, dict[str, Any] | Unusable | None, bytes]]:
    """Read records as a table: each row's place, its cells by name (None if the record has no rows), and its record."""
    for position, raw, problem in records:
        try:
            found = [problem] if problem else [] if raw.isspace() else _rows_in(decoded(shallow, raw))
        except Unusable as error:
            found = [error]
        if not found:
            yield position, None, raw
        for row in found:
            if isinstance(row, dict):
                yield position, flattened(row) if dotted else row, raw
            else:
                yield position, row if isinstance(row, Unusable) else Unusable("it is not a JSON object"), raw


def _rows_in(value: Any) -> list[Any]:
    """The rows of an array, a page, or a table in one of pandas' layouts; anything else is one row."""
    if isinstance(value, list):
        return [row for element in value for row in _rows_in(element)]
    if not isinstance(value, dict) or isinstance(value.get("text"), str):
        return [value]
    if value.keys() == {"kind", "data"} and isinstance(value["data"], dict):  # how Reddit's API wraps everything
        return (
            _rows_in(value["data"]["children"])
            if value["kind"] == "Listing" and "children" in value["data"]
            else [value["data"]]
        )
    if isinstance(value.get("columns"), list) and isinstance(value.get("data"), list):
        names = list(map(str, value["columns"]))
        return [dict(zip(names, row, strict=False)) if isinstance(row, list) else row for row in value["data"]]
    parts = list(value.values())
    if parts and all(isinstance(part, dict) for part in parts):
        if all(key.isdigit() for key in value):
            return parts
        if parts[0] and all(key.isdigit() for key in parts[0]):
            return [{name: column.get(index) for name, column in value.items()} for index in parts[0]]
    key = page_key(value, lambda key: isinstance(value[key], list) and all(isinstance(v, dict) for v in value[key][:1]))
    return [value] if key is None else list(value[key])
