"""How reading goes wrong, and the limits that keep it from going on for ever."""

from policy_state.errors import EarshotError

MEGABYTE = 1 << 20
MAX_RECORD_BYTES = 32 * MEGABYTE  # a page of 500 tweets with every expansion is about 2 MB
MAX_NESTING = 100  # a repost of a quote has about 10 levels
MAX_EXPANSION = 500  # real posts compress 5 to 20 times
FREE_EXPANSION_BYTES = 128 * MEGABYTE  # below this, any ratio is allowed
MAX_KEPT_EXPANSION = 50  # of the posts themselves, which must fit in memory, while the rest only streams past
FREE_KEPT_BYTES = 64 * MEGABYTE  # for all the files of one command together
LEAST_RECORD_BYTES = 128  # what any line or record counts for, as it takes time and memory however short it is
KEPT_CHARACTERS = 10_000  # of a rejected record

TOO_LONG = f"the record is over the limit of {MAX_RECORD_BYTES // MEGABYTE} MB"
TOO_DEEP = f"the JSON is nested over {MAX_NESTING} levels deep"
NOT_UTF8 = "the text is not UTF-8; if the file has another encoding, name it, as in --encoding cp1252"


class Unusable(Exception):
    """One record cannot be used. The message is the reason."""


class BrokenOff(Exception):
    """A file cannot be read past this point. The message is the reason."""


def weight(data: bytes) -> int:
    """The size that some text counts for, when it is compared with that of the file that it was packed in."""
    return max(len(data), LEAST_RECORD_BYTES * (len(data) - len(data.translate(None, b"\n\r{["))))


def check_expansion(name: str, produced: int, consumed: int) -> None:
    """Refuse a compressed file that would fill the memory or the disk."""
    if produced > max(FREE_EXPANSION_BYTES, MAX_EXPANSION * consumed):
        raise expands_too_far(name, MAX_EXPANSION)


def room_for_posts(size: float, files: int = 1) -> int:
    """How many bytes the posts may take of one of several files, given its size on the disk."""
    return int(FREE_KEPT_BYTES / files + MAX_KEPT_EXPANSION * size)


def expands_too_far(name: str, times: int = MAX_KEPT_EXPANSION) -> EarshotError:
    return EarshotError(
        f"{name} expands to over {times} times its size, far more than posts do. Look in it for blank "
        "lines or a repeated text. If it is as it should be, save it as uncompressed CSV or JSON lines."
    )


def quoted(value: object) -> str:
    """A user's value, short enough for a message."""
    text = str(value)
    return repr(text if len(text) <= 60 else text[:57] + "...")
