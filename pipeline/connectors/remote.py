"""What the sources that talk to a platform share."""

import logging
import time
from collections.abc import Callable, Iterator, Sequence
from typing import Annotated, Literal, NamedTuple, TypeVar
from urllib.parse import urlsplit

from msgspec import Meta

from policy_state.errors import EarshotError
from transforms.parse.problems import quoted
from transforms.posts import Deletion, Profile

T = TypeVar("T")

_log = logging.getLogger(__name__)

USUAL_PATIENCE = 30.0
Patience = Annotated[
    float,
    Meta(ge=0.1, le=600, description="Seconds of silence after which a connection is dead. Other waits scale with it."),
]

RETRIES = 5  # of a call that a command cannot do without
_NAMES_SHOWN = 50


class TransientError(EarshotError):
    """A failure that waiting may mend. `wait` is the seconds that the server asked for, if it did."""

    def __init__(self, cause: str, kind: Literal["network", "http", "limit"], wait: float = 0) -> None:
        super().__init__(cause)
        self.kind, self.wait = kind, wait


class Findings(NamedTuple):
    """What a platform said when it was asked about some stored posts."""

    asked: int  # how many posts, counting those that they repost or quote
    gone: list[Deletion]
    unavailable: Sequence[Deletion] = ()  # posts of accounts that are deactivated or suspended, and may come back
    profiles: Sequence[Profile] = ()


def retrying(call: Callable[[], T], pause_after: Callable[[TransientError], float], retries: int) -> T:
    """Make a call, and try it again up to `retries` times while it fails in a way that waiting may mend."""
    for _ in range(retries):
        try:
            return call()
        except TransientError as failure:
            pause = pause_after(failure)
            _log.warning("%s. Trying again in %.1fs.", failure, pause)
            time.sleep(pause)
    return call()


def require_url(setting: str, url: str, scheme: str) -> None:
    """Refuse an address that is not a bare `scheme` URL. Its unencrypted form is allowed on loopback alone."""
    parts = urlsplit(url)
    local = parts.scheme == scheme[:-1] and parts.hostname in ("localhost", "127.0.0.1", "::1")
    bare = parts.hostname and parts.port != 0 and not (parts.query or parts.fragment or "@" in parts.netloc)
    if not (bare and (local or parts.scheme == scheme) and url.isascii() and url.isprintable() and " " not in url):
        raise ValueError(f"{setting} must read {scheme}://HOST, with no login or query ({scheme[:-1]}:// on loopback)")


def batches(items: Sequence[T], size: int) -> Iterator[Sequence[T]]:
    return (items[start : start + size] for start in range(0, len(items), size))


def require_found(platform: str, missing: Sequence[str]) -> None:
    """Name the accounts that a platform does not know, if there are any."""
    if missing:
        more = f" and {len(missing) - _NAMES_SHOWN:,} more" if len(missing) > _NAMES_SHOWN else ""
        names = ", ".join(map(quoted, missing[:_NAMES_SHOWN]))
        raise EarshotError(f"{platform} has no account named {names}{more}. Correct or remove each, or give its id.")
