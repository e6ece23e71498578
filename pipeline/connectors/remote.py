"""What the sources that talk to a platform share: waiting, retrying, and the clock of their events."""

import logging
import time
from collections.abc import Callable, Iterator, Sequence
from datetime import datetime, timedelta
from typing import Annotated, Literal, TypeVar
from urllib.parse import urlsplit

from msgspec import Meta

from pipeline.connectors.source import Event, Interrupted, Payload, Tick, Watching
from pipeline.wording import duration
from policy_state.errors import EarshotError
from transforms.parse.problems import quoted
from transforms.polling import Request
from transforms.posts import MICROSECONDS

T = TypeVar("T")

_log = logging.getLogger(__name__)

USUAL_PATIENCE = 30.0
Patience = Annotated[
    float,
    Meta(ge=0.1, le=600, description="Seconds of silence after which a connection is dead. Other waits scale with it."),
]

LONGEST_REQUEST = 3600.0  # a server's wish is honoured up to this, so that one wrong header cannot stop a study
CLOCK_TOLERANCE = 90.0  # seconds
RETRIES = 5  # of a call that a command cannot do without
_NAMES_SHOWN = 50


class BackOff:
    """Pauses that start at `first` seconds and double, or grow by `step`, up to `longest`."""

    def __init__(self, first: float, longest: float, step: float | None = None) -> None:
        self._first, self._longest, self._step = first, longest, step
        self._next, self.failures = first, 0

    def pause(self, at_least: float = 0) -> float:
        """Count a failure, and return the seconds to wait. `at_least` is what the server asked for."""
        pause = min(self._next, self._longest)
        self._next = pause + (self._step or pause)
        self.failures += 1
        return max(pause, min(at_least, LONGEST_REQUEST))

    def reset(self) -> None:
        """Start again from the first pause, after a success."""
        self._next, self.failures = self._first, 0


class TransientError(EarshotError):
    """A failure that waiting may mend. `wait` is the seconds that the server asked for, if it did."""

    def __init__(self, cause: str, kind: Literal["network", "http", "limit"], wait: float = 0) -> None:
        super().__init__(cause)
        self.kind, self.wait = kind, wait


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


def present() -> int:
    """This machine's time, in microseconds since the epoch."""
    return time.time_ns() // 1000


def wrong_clock(platform_time: int | None) -> str | None:
    """A sentence, if this machine's clock is too far from a platform's to name windows by it."""
    if platform_time is None or abs(ahead := (present() - platform_time) / MICROSECONDS) <= CLOCK_TOLERANCE:
        return None
    by = duration(round(abs(ahead) / 60) * 60)
    return (
        f"This machine's clock is {by} {'ahead of' if ahead > 0 else 'behind'} the platform's. "
        "The capture waits until it is set right, as by `timedatectl set-ntp true`."
    )


def iso_time(moment: int) -> str:
    """A time in microseconds as the platforms' APIs take it.

    >>> iso_time(86_400_000_000), iso_time(1_500_000)
    ('1970-01-02T00:00:00Z', '1970-01-01T00:00:01.500Z')
    """
    written = (datetime(1970, 1, 1) + timedelta(microseconds=moment)).isoformat(timespec="milliseconds")
    return written.removesuffix(".000") + "Z"


def span(seconds: float) -> int:
    """A length of time in microseconds."""
    return round(seconds * MICROSECONDS)


class Timeline:
    """Keeps a source's events in order of time until `poll` hands them over.

    `now` is the last moment that is accounted for. It never goes back, and changes of state take effect at it.
    """

    def __init__(self, resume_at: int | None) -> None:
        # After a clean stop, the last sealed window may not be over yet.
        self.now = min(resume_at or present(), present())
        self._state: Watching | Interrupted | None = None
        self._events: list[Event] = []

    def watch(self, accounts: frozenset[str], *troubles: str | None) -> None:
        self._change(Watching(self.now, accounts, "; ".join(filter(None, troubles)) or None))

    def interrupt(self, cause: str) -> None:
        self._change(Interrupted(self.now, cause))

    def add(self, event: Payload | Request) -> None:
        self._events.append(event)
        self.advance(event.time)

    def advance(self, moment: int) -> None:
        self.now = max(self.now, moment)

    def take(self) -> list[Event]:
        events, self._events = self._events, []
        return [*events, Tick(self.now)]

    def _change(self, state: Watching | Interrupted) -> None:
        if self._state and self._state._replace(time=state.time) == state:
            return
        before, after = _fault(self._state), _fault(state)
        if after and after != before:
            _log.warning("A gap begins: %s.", after)
        elif before and not after:
            _log.info("The gap has ended.")
        self._state = state
        self._events.append(state)


def _fault(state: Watching | Interrupted | None) -> str | None:
    if isinstance(state, Interrupted):
        return state.cause
    return state.trouble if state else None
