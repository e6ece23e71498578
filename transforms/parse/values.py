"""What one field or cell holds, however a program or a spreadsheet spelled it: an id, a handle, a list or an object."""

import ast
import hashlib
import json
import re
import unicodedata
from collections.abc import Iterable, Mapping
from decimal import Decimal
from typing import Any

from transforms.parse.problems import Unusable, quoted

# How pandas, R, databases and spreadsheets write an empty or failed cell, and Reddit a lost author.
MISSING = frozenset(
    {"", "-", "NA", "<NA>", "N/A", "n/a", "NaN", "nan", "None", "null", "NULL", "\\N", "[deleted]"}
    | {"#N/A", "#DIV/0!", "#REF!", "#VALUE!", "#NAME?", "#NUM!"}
)

_EXACT_FLOATS = 2**53
_FLOAT = re.compile(r"\d+\.0+|\d([.,]\d+)?[eE]\+\d\d?|\d[.,]\d+[eE]\d\d?", re.ASCII)
# The ways of keeping a spreadsheet from rounding a number, and a number shown with thousands separators.
_GUARDED = re.compile(r"""="(\d+)"|'(\d+)'?|"(\d+)"|(\d{1,3}(?:(?:[, \xa0\u202f]\d{3})+|(?:\.\d{3}){2,}))""", re.ASCII)
_PROFILE = re.compile(
    r"""(?:https?://)?(?:\w+\.)?(?:
        (?:twitter|x)\.com/(?:i/user/|intent/user\?(?:user_id|screen_name)=|\#!/|@)?(\w+)
        | bsky\.app/profile/@?([\w.:-]+)
        | reddit\.com/u(?:ser)?/([\w-]+)
        | (?:t\.me/(?:s/)?|instagram\.com/|(?:threads\.(?:net|com)|tiktok\.com|youtube\.com)/@)([\w.-]+))
    | /?u/([\w-]+)
    | https?://[\w.-]+/@(\w+@[\w.-]+)
    | https?://(?P<server>[\w.-]+)/(?:@|users/)(?P<name>\w+)
    """,
    re.VERBOSE | re.IGNORECASE,
)
_X_POST = re.compile(r"https?://(?:\w+\.)?(?:twitter|x)\.com/(?:i/web|\w+)/status(?:es)?/(\d+)")
_BLUESKY_POST = re.compile(r"https://bsky\.app/profile/([^/]+)/post/(\w+)")


class Rounded(Unusable):
    """The id went through a floating-point number and lost digits."""

    def __init__(self, value: object) -> None:
        super().__init__(f"the id {quoted(value)} was rounded, as spreadsheets do to long numbers")


def filled(value: Any) -> Any:
    """A cell's value; None for any spelling of an empty cell."""
    if isinstance(value, str):
        return None if value.strip() in MISSING else value
    return value if value == value else None


def identifier(value: object) -> str | None:
    """An id as text; None for an empty cell."""
    if isinstance(value, str):
        text = value.strip()
        if text in MISSING:
            return None
        if text.isalnum():
            return text
        if guarded := _GUARDED.fullmatch(text):
            return re.sub(r"\D", "", guarded[0])
        if not _FLOAT.fullmatch(text):
            return text
        # A float this long is never printed in full, so the digits before its ".0" are the id's own.
        return digits if len(digits := text.partition(".")[0]) > 16 else _whole_number(text)
    if value is None or value != value:
        return None
    if isinstance(value, int | Decimal) and not isinstance(value, bool):
        return str(value)
    if isinstance(value, float) and value.is_integer():
        return _whole_number(repr(value))
    raise Unusable(f"{quoted(value)} is not an id")


def _whole_number(text: str) -> str:
    number = Decimal(text.replace(",", "."))
    # 1.23457E+11 is short of digits, though a float could have held them. R writes a true 100000 as 1e+05.
    short = number >= 10**11 and int(number.as_tuple().exponent) > 0
    if number >= _EXACT_FLOATS or short or number != int(number):
        raise Rounded(text)
    return str(int(number))


def handle(value: object) -> str | None:
    """A handle from its name or its profile's address, in lower case, since platforms ignore the case."""
    text = identifier(value)
    if text is None:
        return None
    text = text.strip("\"'")
    if not text.isalnum() and (profile := _PROFILE.match(text)):
        text = f"{profile['name']}@{profile['server']}" if profile["server"] else profile[profile.lastindex or 0]
    return unicodedata.normalize("NFKC", text).removeprefix("@").rstrip(".").lower() or None


def post_reference(value: object) -> str | None:
    """The id of a post that another refers to by id or web address. A bad one is None, and costs no post."""
    if value is None:
        return None
    try:
        text = identifier(value)
    except Unusable:
        return None
    if text is None or not text.startswith("http"):
        return text
    if found := _BLUESKY_POST.match(text):
        return f"at://{found[1]}/app.bsky.feed.post/{found[2]}"
    return found[1] if (found := _X_POST.match(text)) else text


def writer_of(address: object) -> str | None:
    """The handle in a post's web address, if it has one."""
    text = str(address)
    return handle(text) if (_X_POST.match(text) and "/i/" not in text) or _BLUESKY_POST.match(text) else None


def owner_of(address: object) -> str | None:
    """The DID in a Bluesky post's at:// address; None for anything else."""
    return address.split("/", 3)[2] if isinstance(address, str) and address.startswith("at://did:") else None


def content_id(*parts: str | int | None) -> str:
    """An id for a post that has no trustworthy one, such that only true repeats share it."""
    return "row-" + hashlib.blake2b("\0".join(map(str, parts)).encode(), digest_size=12).hexdigest()


def zero_filled(text: str) -> bool:
    """Whether this could be a long id whose last digits were replaced by zeros."""
    return len(text) >= 18 and text.endswith("00") and text.isdigit()


def rounded_example(values: Iterable[object]) -> str | None:
    """One of a column's ids, if the column was rounded. A true id may end in zeros, but not nearly all of them."""
    long_ids = set()
    for value in values:
        try:
            text = identifier(value)
        except Rounded:
            return str(value)
        except Unusable:
            continue
        if text and len(text) >= 18 and text.isdigit():
            long_ids.add(text)
    filled = [text for text in long_ids if zero_filled(text)]
    return min(filled) if len(filled) >= max(3, 0.9 * len(long_ids)) else None


_LONGEST_LITERAL = 1 << 20
_QUOTED = re.compile(r"""'([^']*)'|"([^"]*)\"""")
_BETWEEN_WORDS = re.compile(r"[\s,;|]+")
_BETWEEN_LINKS = re.compile(r"[\s|]+|[,;](?=\s|https?:)")
# An object as Python, its libraries or JavaScript print one, and each of its fields that holds one word.
_OBJECT = re.compile(r"""\{['"]|\[object |<[\w.]+ [^>]|[\w.]+\(\w+=""")
_FIELD = re.compile(r"""([\w$@]+)['"]?(?:: ?|=)['"]?(?!None\b|null\b)([\w@.:/-]+)(?=['",)}\s>])""")
_TYPE_TAGS = frozenset(["_", "_type", "__typename", "__class__", "__type__", "$type", "@type", "py_type", "className"])
_TYPED_VALUES = frozenset(["$date", "$numberLong", "$numberInt"])  # MongoDB's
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


def bare(value: Any) -> Any:
    """The one value in an object that only gives it a type; anything else as it is.

    >>> bare({"_": "PeerUser", "user_id": 7})
    7
    """
    if isinstance(value, dict) and len(value) <= 2:
        fields = [key for key in value if key not in _TYPE_TAGS]
        if len(fields) == 1 and (len(value) == 2 or fields[0] in _TYPED_VALUES):
            return bare(value[fields[0]])
    return value


def within(cell: Any, keys: Iterable[str]) -> Any:
    """Of a cell that holds an object, the first of these fields or else None; of a list, the first element.

    >>> within("Redditor(name='ann')", ["name"]), within("[object Object]", ["name"]), within("ann", ["name"])
    ('ann', None, 'ann')
    """
    if cell is None or (isinstance(cell, str) and cell.isalnum()):
        return cell
    if isinstance(cell, list) or (isinstance(cell, str) and cell.startswith(("['", '["', "[{"))):
        cell = next(iter(items), None) if isinstance(items := unpacked(cell), list) else cell
    if not (isinstance(cell, dict) or (isinstance(cell, str) and _OBJECT.match(cell))):
        return cell
    inner = unpacked(cell)
    fields = inner if isinstance(inner, dict) else {}
    if not isinstance(value := bare(fields), dict):
        return value
    if found := next(filter(None, map(fields.get, keys)), None):
        return found
    printed = dict(reversed(_FIELD.findall(str(cell))))  # the first of each name, at any depth
    # An `id` further in is something else's, whereas a `user_id` says what it is.
    return next((printed[key] for key in keys if key in printed and not (fields and key.startswith("id"))), None)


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
            if not isinstance(inner := bare(value), dict):
                flat[prefix + key] = inner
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
