"""Every common spelling of a time, as microseconds since the epoch."""

import re
from contextlib import suppress
from datetime import UTC, date, datetime, timedelta, timezone, tzinfo
from decimal import Decimal
from functools import lru_cache
from typing import Literal
from zoneinfo import ZoneInfo, ZoneInfoNotFoundError

from dateutil import parser

from transforms.parse.problems import Unusable, quoted

DateOrder = Literal["dmy", "mdy", "ymd"]

_EPOCH = datetime(1970, 1, 1, tzinfo=UTC)
_MICROSECOND = timedelta(microseconds=1)
EARLIEST = (datetime(1990, 1, 1, tzinfo=UTC) - _EPOCH) // _MICROSECOND
END = (datetime(2101, 1, 1, tzinfo=UTC) - _EPOCH) // _MICROSECOND

_SPREADSHEET_EPOCH = datetime(1899, 12, 30)
_SPREADSHEET_DAYS = (32_874, 73_416)  # the same years
_MONTHS = {name: f"{n:02}" for n, name in enumerate("Jan Feb Mar Apr May Jun Jul Aug Sep Oct Nov Dec".split(), 1)}  # noqa: SIM905
# CST, IST and BST each name several zones, so they are read only when --timezone is one of those.
_ZONE_HOURS = {
    "UTC": 0, "UT": 0, "GMT": 0, "Z": 0, "WET": 0, "WEST": 1, "CET": 1, "CEST": 2, "EET": 2, "EEST": 3, "MSK": 3,
    "JST": 9, "KST": 9, "AEST": 10, "AEDT": 11, "NZST": 12, "NZDT": 13,
    "EST": -5, "EDT": -4, "CDT": -5, "MST": -7, "MDT": -6, "PST": -8, "PDT": -7,
}  # fmt: skip

_NUMBER = re.compile(r"-?\d+([.,]\d+)?([eE]\+?\d{1,2})?", re.ASCII)
_COMPACT = re.compile(r"(19|20)\d\d[01]\d[0-3]\d(\d{4}|\d{6})?", re.ASCII)
_TWITTER = re.compile(r"\w{3} (\w{3}) (\d\d) (\d\d:\d\d:\d\d) ([+-]\d{4}) (\d{4})")
_UNAMBIGUOUS = re.compile(rf"^\d{{4}}|\d{{4}}-\d\d-\d\d|{'|'.join(_MONTHS)}", re.IGNORECASE)
_NUMERIC_DATE = re.compile(r"(?<![\d:./-])(\d\d?)([./-]) ?(\d\d?)\2 ?(\d{4}|\d\d)(?![\d:])", re.ASCII)
_DOTTED_CLOCK = re.compile(r"(?<=[ T])(\d\d?)[.h](\d\d)(?:\.(\d\d))?(?=$| ?[AaPp][Mm]| [A-Z+-])")
# dateutil takes GMT+1 the POSIX way, as an hour behind; no export means that.
_BEFORE_OFFSET = re.compile(r"(GMT|UTC) ?(?=[+-]\d)")
_OFFSET = re.compile(r"(?:GMT|UTC)? ?([+-])(0?\d|1[0-4])(?::?([0-5]\d))?", re.ASCII)
_DECORATION = re.compile(r"\(.{6,}\)$|\[.*\]$|[·•@|]| - |(?<=[+-]\d{4}) [A-Z]{3,5}$")
# Quotes of any kind, a spreadsheet's ="...", and a program's Timestamp('...'), ISODate("...") or /Date(...)/.
_WRAPPED = re.compile(r"""(?:=|[\w.]+\()?['"\u201c]+(.+?)['"\u201d]+(?:\)|, .*\))?|/Date\((\d+)[+\d-]*\)/""")
_NAMED_PARTS = re.compile(r"^(\d{4})[年년] ?(\d\d?)[月월] ?(\d\d?)[日일]")


def parse_time(value: object, order: DateOrder | None = None, zone: tzinfo = UTC) -> int:
    """Read a time. `zone` is for one that names none, and `order` for a date that starts with no year or word."""
    if isinstance(value, str):
        moment = _from_text(value.strip(), order, zone)
    elif isinstance(value, int) and EARLIEST <= value < END:
        return value
    elif isinstance(value, datetime):
        moment = value
    elif isinstance(value, date):
        moment = datetime(value.year, value.month, value.day)
    elif isinstance(value, int | float | Decimal) and not isinstance(value, bool) and value == value:
        moment = _from_text(str(value), order, zone)
    else:
        raise Unusable("it has no time" if value is None else f"{quoted(value)} is not a time")
    if isinstance(moment, datetime):
        moment = ((moment if moment.tzinfo else moment.replace(tzinfo=zone)) - _EPOCH) // _MICROSECOND
    if not EARLIEST <= moment < END:
        raise Unusable(f"the time {quoted(value)} is outside the years 1990 to 2100")
    return moment


def zone_of(cell: object, given: tzinfo = UTC) -> tzinfo | None:
    """The zone that a cell names as +0530, Asia/Tokyo or EST; None for anything else. `given` settles CST or IST."""
    return _zone_of(cell.strip(), given) if isinstance(cell, str) and len(cell) < 40 else None


@lru_cache(maxsize=1024)
def _zone_of(name: str, given: tzinfo) -> tzinfo | None:
    if offset := _OFFSET.fullmatch(name):
        sign, hours, minutes = offset.groups()
        return timezone(timedelta(hours=int(sign + hours), minutes=int(sign + (minutes or "0"))))
    for season in (datetime(2020, 1, 1), datetime(2020, 7, 1)):
        if given.tzname(season) == name:
            return timezone(given.utcoffset(season) or timedelta())
    if name in _ZONE_HOURS:
        return timezone(timedelta(hours=_ZONE_HOURS[name]))
    with suppress(ZoneInfoNotFoundError, ValueError, OSError):
        return ZoneInfo(name) if "/" in name else None
    return None


def readings(value: object) -> dict[DateOrder, date]:
    """The day that a date such as 01/02/2024 means under each order that it allows; empty for other spellings."""
    match = _NUMERIC_DATE.search(value) if isinstance(value, str) and not _UNAMBIGUOUS.search(value) else None
    return _readings(*match.groups()) if match else {}


@lru_cache(maxsize=4096)
def _readings(first: str, separator: str, second: str, third: str) -> dict[DateOrder, date]:
    fields: dict[DateOrder, tuple[str, str, str]] = {"dmy": (third, second, first), "mdy": (third, first, second)}
    if separator == "-" and len(first) == len(third) == 2:
        fields["ymd"] = (first, second, third)
    found = {}
    for order, (year, month, day) in fields.items():
        century = 0 if len(year) == 4 else 1900 if int(year) >= 69 else 2000
        with suppress(ValueError):
            found[order] = date(century + int(year), int(month), int(day))
    return found


def _from_text(text: str, order: DateOrder | None, zone: tzinfo) -> datetime | int:
    if not text:
        raise Unusable("it has no time")
    try:
        if len(text) > 80:
            raise ValueError
        if text[4:5] != "-" and _NUMBER.fullmatch(text):
            return _from_number(text)
        if (tweeted := _TWITTER.fullmatch(text)) and tweeted[1] in _MONTHS:
            month, day, clock, offset, year = tweeted.groups()
            return datetime.fromisoformat(f"{year}-{_MONTHS[month]}-{day}T{clock}{offset}")
        if text[13:14] == ":":
            with suppress(ValueError):
                return datetime.fromisoformat(text)
        if wrapped := _WRAPPED.fullmatch(text):
            return _from_text((wrapped[1] or wrapped[2]).strip(), order, zone)
        return _from_words(_with_iso_date(_NAMED_PARTS.sub(r"\1-\2-\3 ", text), order), zone)
    except (ValueError, ArithmeticError):
        raise Unusable(f"{quoted(text)} is not a date and time") from None


def _from_number(text: str) -> datetime | int:
    """Within the years allowed, the size of a number tells its unit."""
    if _COMPACT.fullmatch(text):
        return datetime.strptime(text.ljust(14, "0"), "%Y%m%d%H%M%S")
    number = Decimal(text.replace(",", "."))
    if "e" in text.lower() and len(number.as_tuple().digits) <= 6:
        raise Unusable(f"a spreadsheet rounded the time {quoted(text)}")
    if _SPREADSHEET_DAYS[0] <= number < _SPREADSHEET_DAYS[1]:
        return _SPREADSHEET_EPOCH + timedelta(seconds=round(number * 86_400))
    scaled = (int(number * 1_000_000_000 / per_second) // 1000 for per_second in (1, 10**3, 10**6, 10**9))
    return next((time for time in scaled if EARLIEST <= time < END), 0)


def _with_iso_date(text: str, order: DateOrder | None) -> str:
    if _UNAMBIGUOUS.search(text):
        return text
    match = _NUMERIC_DATE.search(text)
    if match is None or not (days := _readings(*match.groups())):
        raise ValueError
    if order is None and len(set(days.values())) > 1:
        raise Unusable(f"the date {quoted(text)} could be day first or month first; say which with --date-order")
    if order is not None and order not in days:
        raise Unusable(f"the date {quoted(text)} is not in the order {order}")
    day = days[order or next(iter(days))]
    return f"{text[: match.start()]}{day.isoformat()}{text[match.end() :]}"


def _from_words(text: str, zone: tzinfo) -> datetime:
    text = _DECORATION.sub(" ", _BEFORE_OFFSET.sub("", text)).strip()
    text = " ".join(_DOTTED_CLOCK.sub(lambda clock: f"{clock[1]}:{clock[2]}:{clock[3] or '00'}", text).split())
    with suppress(ValueError):
        return datetime.fromisoformat(text)

    def named_zone(name: str | None, offset: int | None) -> tzinfo | None:
        if offset is not None:
            return timezone(timedelta(seconds=offset))
        if name is None:
            return None
        if (found := _zone_of(name, zone)) is None:
            raise Unusable(f"the time zone {quoted(name)} is unknown or ambiguous; name it with --timezone")
        return found

    # dateutil fills in what is missing from its default, so a whole date is one that ignores the default.
    first, second = (parser.parse(text, default=datetime(4 * n, n, n), tzinfos=named_zone) for n in (1, 3))
    if first != second:
        raise ValueError
    return first  # type: ignore[no-any-return]
