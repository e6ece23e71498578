"""Ids and handles, however a program or a spreadsheet spelled them."""

import hashlib
import re
import unicodedata
from collections.abc import Iterable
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
        | reddit\.com/u(?:ser)?/([\w-]+))
    | https?://[\w.-]+/@(\w+@[\w.-]+)
    | https?://(?P<server>[\w.-]+)/(?:@|users/)(?P<name>\w+)
    | \{.*?['"](?:username|screen_name)['"]:\ ?['"](\w+)  # a whole user, as pandas writes one into a cell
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
