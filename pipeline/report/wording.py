"""Times, lengths of time and counts, as every page and message words them."""

from datetime import UTC, datetime

_UNITS = (("d", 86400), ("h", 3600), ("min", 60), ("s", 1))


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
