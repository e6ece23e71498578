"""Times, counts and users' text, as every page and message shows them."""

import math
import re
from collections.abc import Sequence
from datetime import UTC, datetime

_UNITS = (("d", 86400), ("h", 3600), ("min", 60), ("s", 1))
# Control characters, the marks that reorder a line, and lone surrogates.
_UNPRINTABLE = re.compile("[\x00-\x1f\x7f-\x9f\u202a-\u202e\u2066-\u2069\ud800-\udfff]")


def window_start(window: int, window_seconds: int) -> datetime:
    return datetime.fromtimestamp(window * window_seconds, UTC)


def moment(time: datetime | None) -> str:
    return f"{time:%Y-%m-%d %H:%M:%S}".removesuffix(":00") + " UTC" if time else "unknown"


def duration(seconds: float) -> str:
    """The two largest units, as in `2 h 5 min`."""
    left = round(seconds)
    parts: list[str] = []
    for unit, size in _UNITS:
        count, left = divmod(left, size)
        if count or parts:
            parts.append(f"{count} {unit}" if count else "")
    return " ".join(parts[:2]).strip() or "0 s"


def counted(count: int, noun: str) -> str:
    return f"{count:,} {noun}{'' if count == 1 else 's'}"


def listed(items: Sequence[str], joining: str = "and", most: int | None = None) -> str:
    """As in `a, b and c`, or past `most` items, `a, b and 7 more`."""
    shown = [*items[:most], f"{len(items) - most:,} more"] if most and len(items) > most else items
    return f"{', '.join(shown[:-1])} {joining} {shown[-1]}" if len(shown) > 1 else "".join(shown)


def rate(value: float) -> str:
    """Two significant digits, or all those before the point, and never an exponent."""
    return f"{value:,.{max(0, 1 - math.floor(math.log10(value)))}f}" if value >= 0.001 else "0"


def percent(share: float) -> str:
    """A share that is neither none nor all is never rounded to 0% or 100%."""
    if 0 < share < 0.001:
        return "under 0.1%"
    return "over 99.9%" if 0.999 < share < 1 else f"{share:.1%}".replace(".0%", "%")


def printable(text: str, *, keep_lines: bool = False) -> str:
    """Spell out the characters that a terminal would obey."""
    return _UNPRINTABLE.sub(lambda match: match[0] if keep_lines and match[0] == "\n" else ascii(match[0])[1:-1], text)
