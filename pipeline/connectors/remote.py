"""What Earshot's own sources are built from: a clock and a timeline, stored state, requests, and retries."""

import logging
import re
import threading
import time
from collections import deque
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from contextlib import closing, contextmanager, suppress
from datetime import datetime, timedelta
from functools import cached_property
from http import HTTPStatus
from typing import TYPE_CHECKING, Annotated, Any, Generic, Literal, Protocol, TypeVar, cast
from urllib.parse import urlsplit

import msgspec
from msgspec import Meta

from pipeline.connectors.source import Event, Interrupted, Payload, Tick, Watching
from pipeline.store import files
from pipeline.wording import duration
from policy_state.errors import EarshotError
from transforms.parse.problems import Unusable, quoted
from transforms.parse.times import parse_time
from transforms.polling import Request
from transforms.posts import MICROSECONDS

if TYPE_CHECKING:
    import httpx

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
BUSY = (HTTPStatus.TOO_MANY_REQUESTS, HTTPStatus.SERVICE_UNAVAILABLE)
UNREADABLE = (msgspec.DecodeError, UnicodeError, RecursionError)  # what decoding a stranger's JSON can raise
_NAMES_SHOWN = 50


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

    def interrupt(self, cause: str, paused: bool = False) -> None:
        self._change(Interrupted(self.now, cause, paused))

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


class StateFile(Generic[T]):
    """A source's own small file in connector/. Without the lease it is not written, as it may be a successor's."""

    def __init__(self, run: str, name: str, shape: type[T], holds_lease: Callable[[], bool] = lambda: True) -> None:
        self._path, self._shape, self._holds_lease = files.join(run, "connector", name), shape, holds_lease

    def read(self, advice: str | None = None) -> T | None:
        """What it holds, if it exists. A damaged one is an error with this advice, or without any is passed over."""
        try:
            return msgspec.json.decode(files.read(self._path), type=self._shape) if files.exists(self._path) else None
        except UNREADABLE:
            if advice:
                raise EarshotError(f"{self._path} is damaged. {advice}") from None
            return None

    def write(self, value: T) -> bool:
        """Returns whether it was written."""
        if is_held := self._holds_lease():
            files.write(self._path, msgspec.json.encode(value))
        return is_held


class TransientError(EarshotError):
    """A failure that waiting may mend. `wait` is the seconds that the server asked for, if it did."""

    def __init__(self, cause: str, kind: Literal["network", "http", "limit"], wait: float = 0) -> None:
        super().__init__(cause)
        self.kind, self.wait = kind, wait


class Refusal(TransientError):
    """An API understood a request and said no, so it is not repeated at once.

    Its `message` may name an account, and is kept out of the text.
    """

    def __init__(self, cause: str, error: str, message: str) -> None:
        super().__init__(cause, "http")
        self.error, self.message = error, message


class Pacing(Protocol):
    """How long to wait after each of a run of failures."""

    def after(self, failure: TransientError) -> float: ...
    def reset(self) -> None: ...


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

    def after(self, failure: TransientError) -> float:
        return self.pause(failure.wait)

    def reset(self) -> None:
        """Start again from the first pause, after a success."""
        self._next, self.failures = self._first, 0


def wait_asked(status: int, headers: Mapping[str, str]) -> float:
    """The seconds for which a reply asks to be left alone, if any. Headers are looked up in lower case."""
    if status in BUSY and "retry-after" in headers:
        return seconds_until(headers["retry-after"])
    for limit in ("ratelimit", "x-ratelimit", "x-rate-limit"):  # as Bluesky, Mastodon and X spell it
        # The time of the reset comes with every answer, but matters only once the calls have run out.
        is_spent = headers.get(f"{limit}-remaining", "0" if status in BUSY else "") in ("0", "0.0")
        if is_spent and f"{limit}-reset" in headers:
            return seconds_until(headers[f"{limit}-reset"])
    return 0


def seconds_until(written: str) -> float:
    """A header gives seconds or a time. It is 0 if that is past, or cannot be read."""
    if re.fullmatch(r"[0-9]{1,8}(\.[0-9]+)?", written):
        return float(written)
    with suppress(Unusable):
        return max(0, parse_time(written) / MICROSECONDS - time.time())
    return 0


class Api:
    """Makes requests to a platform's own API, which `name` stands for in messages. It connects when first used.

    A failure that waiting may mend is tried `retries` more times, and then raises `TransientError`.
    """

    def __init__(self, name: str, url: str, patience: float, pacing: Pacing, retries: int) -> None:
        self.name, self._url, self._patience, self._pacing, self._retries = name, url, patience, pacing, retries

    @cached_property
    def client(self) -> "httpx.Client":
        import httpx  # slow to import, and every report loads the sources' settings

        return httpx.Client(base_url=self._url, headers=self.credentials(), timeout=self._patience)

    def credentials(self) -> dict[str, str]:
        """The headers that say who is asking."""
        return {}

    def failure(self, response: "httpx.Response") -> EarshotError:
        """What to raise for an answer that is no success."""
        status = response.status_code
        return TransientError(f"{self.name} answered HTTP {status}", "http", wait_asked(status, response.headers))

    @contextmanager
    def open(self, method: str, path: str, **options: Any) -> "Iterator[httpx.Response]":
        """A successful response, not yet read. `path` may be a whole address; credentials go only to the API's own."""
        import httpx

        request, home = self.client.build_request(method, path, **options), self.client.base_url
        if is_foreign := (request.url.scheme, request.url.netloc) != (home.scheme, home.netloc):
            request.headers.pop("Authorization", None)
        try:
            with closing(self.client.send(request, stream=True)) as response:
                if response.is_success:
                    yield response
                elif is_foreign:
                    raise TransientError(f"{request.url.host} answered HTTP {response.status_code}", "http")
                else:
                    raise self.failure(response)
        except httpx.ReadTimeout:
            raise TransientError(f"{self.name} sent nothing for {self._patience:g}s", "network") from None
        except (httpx.ReadError, httpx.RemoteProtocolError):
            raise TransientError(f"{self.name} dropped the connection", "network") from None
        except httpx.RequestError as error:
            raise TransientError(f"{self._url} is unreachable ({type(error).__name__})", "network") from None

    def ask_once(self, method: str, path: str, shape: type[T], **options: Any) -> T:
        """A request's answer: JSON of this shape, or with `bytes` its body as it came."""
        with self.open(method, path, **options) as response, suppress(*UNREADABLE):
            return cast(T, response.read()) if shape is bytes else msgspec.json.decode(response.read(), type=shape)
        raise TransientError(f"{self._url} gave an answer that is not the platform's", "http")

    def ask(self, method: str, path: str, shape: type[T], **options: Any) -> T:
        """Like `ask_once`, with the retries."""
        self._pacing.reset()
        for _ in range(self._retries):
            try:
                return self.ask_once(method, path, shape, **options)
            except Refusal:
                raise
            except TransientError as failure:
                time.sleep(_announced_pause(failure, self._pacing))
        return self.ask_once(method, path, shape, **options)

    def close(self) -> None:
        if "client" in vars(self):
            self.client.close()


class Worker(threading.Thread):
    """Works beside the capture, in turns, until it is stopped. A turn that fails is tried again after a pause.

    An error that waiting cannot mend ends it, and is kept for the source to raise.
    """

    def __init__(self, pacing: Pacing) -> None:
        super().__init__(daemon=True)
        self.pacing, self.stopping = pacing, threading.Event()
        self.error: Exception | None = None

    def turn(self) -> float:
        """Do some work, and return the seconds to wait before the next turn. May raise `TransientError`."""
        raise NotImplementedError

    def failed(self, failure: TransientError) -> None:
        """Take note that a turn has failed."""

    def run(self) -> None:
        pause = 0.0
        while not (self.error or self.stopping.wait(pause)):
            try:
                pause = self.turn()
                self.pacing.reset()
            except TransientError as failure:
                if not self.stopping.is_set():
                    self.failed(failure)
                    pause = _announced_pause(failure, self.pacing)
            except Exception as error:
                self.error = error


def _announced_pause(failure: TransientError, pacing: Pacing) -> float:
    _log.warning("%s. Trying again in %.1fs.", failure, pause := pacing.after(failure))
    return pause


def drained(queue: deque[T]) -> list[T]:
    """Take what a worker has put in a queue so far."""
    return [queue.popleft() for _ in range(len(queue))]


def require_url(setting: str, url: str, scheme: str) -> None:
    """Refuse an address that is not a bare `scheme` URL. Its unencrypted form is allowed on loopback alone."""
    parts = urlsplit(url)
    local = parts.scheme == scheme[:-1] and parts.hostname in ("localhost", "127.0.0.1", "::1")
    bare = parts.hostname and parts.port != 0 and not (parts.query or parts.fragment or "@" in parts.netloc)
    if not (bare and (local or parts.scheme == scheme) and url.isascii() and url.isprintable() and " " not in url):
        raise ValueError(f"{setting} must read {scheme}://HOST, with no login or query ({scheme[:-1]}:// on loopback)")


def batches(items: Sequence[T], size: int) -> Iterator[Sequence[T]]:
    return (items[start : start + size] for start in range(0, len(items), size))


def packed(items: Iterable[T], size_of: Callable[[T], int], room: int) -> list[list[T]]:
    """Items in groups, in order, each of which takes as many as fit its room. One that is too large is alone.

    >>> packed(["ab", "c", "de", "fghi"], len, 3)
    [['ab', 'c'], ['de'], ['fghi']]
    """
    groups: list[list[T]] = []
    left = 0
    for item in items:
        if (size := size_of(item)) > left or not groups:
            groups.append([])
            left = room
        groups[-1].append(item)
        left -= size
    return groups


def require_found(platform: str, missing: Sequence[str]) -> None:
    """Name the accounts that a platform does not know, if there are any."""
    if missing:
        more = f" and {len(missing) - _NAMES_SHOWN:,} more" if len(missing) > _NAMES_SHOWN else ""
        names = ", ".join(map(quoted, missing[:_NAMES_SHOWN]))
        raise EarshotError(f"{platform} has no account named {names}{more}. Correct or remove each, or give its id.")
