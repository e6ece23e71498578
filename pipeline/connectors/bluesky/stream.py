"""An unbroken stream out of sessions that break: resume from the cursor, change host, and drop repeats.

A new follow set also takes a new session, in v1 too. An update on an open connection is not acknowledged, so
nobody could say from when it held; a cursor says so exactly.
"""

import logging
import queue
import threading
import time
from bisect import bisect_right
from collections.abc import Hashable, Iterable, Iterator, Sequence
from contextlib import contextmanager
from http import HTTPStatus
from typing import NamedTuple
from urllib.parse import urlencode

import msgspec
from websockets.exceptions import ConnectionClosed, InvalidStatus, WebSocketException
from websockets.sync.client import ClientConnection, connect

from pipeline.connectors.bluesky import BlueskySettings
from pipeline.connectors.bluesky.appview import COLLECTIONS
from pipeline.connectors.bluesky.frames import Frame, Signal, read_frame
from pipeline.connectors.remote import (
    LONGEST_REQUEST,
    BackOff,
    TransientError,
    batches,
    packed,
    present,
    span,
    wait_asked,
)
from transforms.parse.problems import MAX_RECORD_BYTES, Unusable, quoted
from transforms.posts import MICROSECONDS

_log = logging.getLogger(__name__)

_LONGEST_DETOUR = 3600 * MICROSECONDS  # an older number would bring more surplus than a time does
_QUEUED_FRAMES = 50_000  # over a minute of the whole network, which outlasts a call to a silent API
_SLOWEST_REPLAY = 10  # times real time; nothing tells when a quiet connection has caught up
# Reply settings hold no text. With the account events that always come too, they make a thin but steady stream.
_PULSE_COLLECTIONS = ("app.bsky.feed.threadgate",)
_MOST_ACCOUNTS = 10_000  # of one connection
_LONGEST_CURSOR = 10**16 - 1


def subscription(
    settings: BlueskySettings, host: str, cursor: int | None, collections: Sequence[str], accounts: Iterable[str] = ()
) -> tuple[str, str | None]:
    """The URL of a connection, and what to send first. With no accounts, it brings everyone's records.

    The cursor is a sequence number or a time; with none, the stream starts now.
    """
    start, dids = {} if cursor is None else {"cursor": cursor}, sorted(accounts)
    if settings.protocol == "v2":
        query = urlencode({**start, "collections": collections, "dids": dids}, doseq=True)
        return f"{host}/xrpc/network.bsky.jetstream.subscribeEvents?{query}", None
    url = f"{host}/subscribe?{urlencode({**start, 'wantedCollections': collections}, doseq=True)}"
    options = {"wantedCollections": collections, "wantedDids": dids, "maxMessageSizeBytes": 0}
    hello = msgspec.json.encode({"type": "options_update", "payload": options}).decode()
    return (f"{url}&requireHello=true", hello) if dids else (url, None)


def groups(settings: BlueskySettings, host: str, accounts: Iterable[str]) -> list[frozenset[str]]:
    """Spread accounts over as few connections as will hold them. Only v2 lists them in its URL."""
    fitting = [sorted(accounts)]
    if settings.protocol == "v2":
        room = settings.max_url_bytes - len(subscription(settings, host, _LONGEST_CURSOR, COLLECTIONS)[0])
        fitting = packed(fitting[0], lambda account: len("&" + urlencode({"dids": account})), room)
    return [frozenset(batch) for group in fitting for batch in batches(group, _MOST_ACCOUNTS)]


class Mark(NamedTuple):
    """An event's time, and its sequence number on one host."""

    time: int
    seq: int


class HostMarks:
    """One host's sequence numbers, noted `spacing` microseconds apart by the thread that reads its events.

    A host honours its own sequence numbers exactly. It answers a recent time with its whole open segment, up to an
    hour too much, and another host's numbers mean nothing to it. So a time is used only when no number is known.
    """

    def __init__(self, host: str, spacing: int) -> None:
        self.host, self._spacing = host, spacing
        self._marks: list[Mark] = []
        self._lock = threading.Lock()

    def note(self, moment: int, seq: int) -> None:
        with self._lock:
            if not self._marks or moment >= self._marks[-1].time + self._spacing:
                self._marks.append(Mark(moment, seq))

    def at(self, moment: int) -> int:
        """The cursor that brings everything from a moment on: a number if one is known, or else the moment."""
        with self._lock:
            count = self._count_until(moment)
            mark = self._marks[count - 1] if count else None
        return mark.seq if mark and moment - mark.time < _LONGEST_DETOUR else moment

    def keep_from(self, moment: int) -> Mark | None:
        """Forget what is not needed to resume at this moment or later, and return the mark that serves it."""
        with self._lock:
            if not (count := self._count_until(moment)):
                return None
            del self._marks[: count - 1]
            return self._marks[0]

    def _count_until(self, moment: int) -> int:
        return bisect_right(self._marks, moment, key=lambda mark: mark.time)


class _Dead(Exception):
    """Ends a connection. The message completes a sentence that begins with the host."""


class Session:
    """The connections that hear `accounts` from `start` on. With None it hears everyone, and is its own pulse.

    A few accounts are quiet for hours, and a stalled host still answers pings. So beside the filtered connections runs
    the pulse, a thin stream of which only the times are read. They show how far the host has got.

    A session never reconnects. With `replays` false it asks for no history, and hears from the pulse's first event.
    """

    def __init__(
        self,
        settings: BlueskySettings,
        cursors: HostMarks,
        accounts: frozenset[str] | None,
        start: int,
        *,
        replays: bool,
    ) -> None:
        self.settings, self.cursors, self.start, self.replays = settings, cursors, start, replays
        self.floor = start - span(settings.rewind)  # earlier events are surplus
        self.opened_at = present()
        self.closing = threading.Event()
        self.is_overrun = False  # its frames were not taken in time, so it has stopped reading
        self.frames: queue.Queue[Frame] = queue.Queue(_QUEUED_FRAMES)
        self.host, cursor = cursors.host, cursors.at(self.floor)
        self._by_number = replays and cursor != self.floor
        self._collections = COLLECTIONS if accounts is None else _PULSE_COLLECTIONS
        self.pulse = Connection(self, frozenset(), delivers=accounts is None)
        self.lines = [Connection(self, group, delivers=True) for group in groups(settings, self.host, accounts or ())]
        for line in (self.pulse, *self.lines):
            line.start()

    def request(self, accounts: frozenset[str]) -> tuple[str, str | None]:
        """How to open a connection. The pulse goes first, and so finds the sequence number for the others."""
        if not accounts:
            cursor = self.cursors.at(self.floor) if self.replays else None
            return subscription(self.settings, self.host, cursor, self._collections)
        moment = self.floor if self.replays else self.pulse.first or self.floor
        return subscription(self.settings, self.host, self.cursors.at(moment), COLLECTIONS, accounts)

    @property
    def is_misplaced(self) -> bool:
        """Whether the sequence number led elsewhere: it has expired, or another server now has this host's name."""
        starts_late = self.pulse.first is not None and self.pulse.first > self.start
        return self._by_number and (starts_late or self.pulse.status == HTTPStatus.BAD_REQUEST)

    @property
    def history_begins(self) -> int:
        """From when the host delivers: after `start` if it no longer holds that moment, which v1 does not say."""
        first = max(self.pulse.first or 0, self.start)
        is_late = not self.replays or self.pulse.outdated or first > self.start + span(self.settings.rewind)
        return first if is_late else self.start

    def take(self) -> list[Frame]:
        return [self.frames.get() for _ in range(self.frames.qsize())]

    def close(self) -> None:
        """End the connections, waiting a moment so that they do not count against a limit beside the next ones."""
        self.closing.set()
        deadline = time.monotonic() + 3 * self.settings.beat
        for line in (self.pulse, *self.lines):
            line.join(max(0, deadline - time.monotonic()))


class Connection(threading.Thread):
    """One connection. Everything before `reached` is in the session's queue."""

    def __init__(self, session: Session, accounts: frozenset[str], *, delivers: bool) -> None:
        super().__init__(daemon=True)
        self._session, self._delivers = session, delivers
        self._patience, self._beat = session.settings.patience, session.settings.beat
        self.accounts = accounts  # none for the pulse
        self.reached = session.start
        self.first: int | None = None  # the time of its first event, surplus or not
        self.has_arrived = False  # whether it is past the surplus
        self.status: int | None = None  # of a refusal
        self.outdated = False
        self.retry_after = 0.0
        self.failure: str | None = None

    def run(self) -> None:
        # Causes are stored, so they never repeat a URL or a server's free text, which may name accounts.
        cause = "could not be read"
        try:
            # The pulse goes first, so that it is not the one refused by a limit on connections.
            while self.accounts and not self._session.pulse.has_arrived:
                if self._session.closing.wait(self._beat / 10):
                    return
            if self._session.is_misplaced:
                return
            with _connected(self._session.settings, *self._session.request(self.accounts)) as socket:
                self._listen(socket)
        except queue.Full:
            self._session.is_overrun = True
        except _Dead as error:
            cause = str(error)
        except InvalidStatus as error:
            self.status, cause = error.response.status_code, _cause_of(error)
            headers = {name.lower(): value for name, value in error.response.headers.raw_items()}
            self.retry_after = wait_asked(self.status, headers)
        except (OSError, WebSocketException) as error:
            cause = _cause_of(error)
        finally:
            if not self._session.is_overrun:
                self.failure = f"{self._session.host} {cause}"

    def _listen(self, socket: ClientConnection) -> None:
        connected_at = heard_at = present()
        pong, vouched_for = None, 0
        while not self._session.closing.is_set():
            # Noted before the wait: only then does a timeout show that what came before the pong has been read.
            answered = pong is not None and pong.is_set()
            try:
                raw = socket.recv(self._beat, decode=False)
            except TimeoutError:
                if answered:
                    self.reached, heard_at, pong = max(self.reached, vouched_for), present(), None
                if present() - heard_at > span(self._patience):
                    raise _Dead(f"sent nothing for {self._patience:g}s") from None
                if self.accounts and pong is None:
                    replayed = self._session.start + _SLOWEST_REPLAY * (present() - connected_at)
                    vouched_for, pong = min(self._session.pulse.reached, replayed), socket.ping()
            else:
                self._receive(raw)
                heard_at = present()

    def _receive(self, raw: bytes) -> None:
        try:
            frame = read_frame(raw)
        except Unusable:
            if self.has_arrived or self.first is None:
                self._deliver(Frame(self.reached, raw))
            return
        if isinstance(frame, Signal):
            if frame.is_error:
                raise _Dead(f"closed the connection with {quoted(frame.name)}")
            self.outdated |= frame.name == "OutdatedCursor"
            return
        moment = min(frame.time, present())  # one absurd time must not close the windows to come
        if frame.seq and not self.accounts:
            self._session.cursors.note(moment, frame.seq)
        self.first = self.first or moment
        if moment < self._session.floor:  # a time cursor can bring an hour too much
            return
        self.has_arrived = True
        if frame.kind != "other":
            self._deliver(frame if frame.time < moment + span(self._patience) else frame._replace(time=moment))
        self.reached = max(self.reached, moment)

    def _deliver(self, frame: Frame) -> None:
        """Jetstream drops a client that keeps it waiting for five seconds, so this gives up before then."""
        if self._delivers:
            self._session.frames.put(frame, timeout=3 * self._beat)


@contextmanager
def _connected(settings: BlueskySettings, url: str, hello: str | None) -> Iterator[ClientConnection]:
    with connect(
        url, open_timeout=settings.patience, close_timeout=settings.beat, ping_interval=None, max_size=MAX_RECORD_BYTES
    ) as socket:
        if hello:
            socket.send(hello)
        yield socket


def _cause_of(error: OSError | WebSocketException) -> str:
    """Completes a sentence that begins with the host."""
    if isinstance(error, InvalidStatus):
        return f"refused the connection with HTTP {error.response.status_code}"
    if isinstance(error, ConnectionClosed):
        return f"closed the connection with code {error.rcvd.code}" if error.rcvd else "dropped the connection"
    return f"is unreachable ({getattr(error, 'strerror', None) or type(error).__name__})"


def time_at(settings: BlueskySettings, host: str) -> int:
    """The time that a host gives its next event."""
    try:
        with _connected(settings, *subscription(settings, host, None, _PULSE_COLLECTIONS)) as socket:
            frame = read_frame(socket.recv(settings.patience, decode=False))
    except TimeoutError:
        raise TransientError(f"{host} sent nothing for {settings.patience:g}s", "network") from None
    except (OSError, WebSocketException) as error:
        raise TransientError(f"{host} {_cause_of(error)}", "network") from None
    except Unusable:
        frame = None
    if not isinstance(frame, Frame):
        raise TransientError(f"{host} sent no event", "network")
    return frame.time


class Reach(NamedTuple):
    """How far the stream can be vouched for. Nothing was heard before `begins`."""

    begins: int
    until: int
    down: list[Connection]  # connections that are done without


class Stream:
    """Keeps one session open at a time. `cursors` says on which host."""

    def __init__(self, settings: BlueskySettings) -> None:
        self._settings = settings
        self.cursors = HostMarks(settings.servers[0], span(settings.rewind))
        self._session: Session | None = None
        self._waiting: list[Frame] = []
        self._seen: dict[Hashable, int] = {}
        # It is reset when a session makes progress with all its connections.
        self._back_off = BackOff(settings.beat, 64 * settings.beat)
        self._retry_at = 0
        self._broken: Connection | None = None
        self.failure: str | None = None

    @property
    def is_open(self) -> bool:
        return self._session is not None

    def turn_to(self, host: str) -> HostMarks:
        """Use this host for the next session, with none of its sequence numbers known."""
        self.cursors = HostMarks(host, span(self._settings.rewind))
        return self.cursors

    def open_if_due(self, accounts: frozenset[str] | None, start: int, *, replays: bool) -> None:
        """Start a session, unless one is open or a pause after a failure is still running."""
        if self._session is None and present() >= self._retry_at:
            self._session = Session(self._settings, self.cursors, accounts, start, replays=replays)

    def progress(self, now: int) -> Reach:
        """Collect what the session has heard, and tell how far that goes."""
        if (session := self._session) is None:
            return Reach(now, now, [])
        down = [line for line in session.lines if line.failure]
        # Do without some connections only once every host has been asked for all of them.
        bearable = self._back_off.failures >= len(self._settings.servers) and len(down) < len(session.lines)
        self._broken = session.pulse if session.pulse.failure else down[0] if down and not bearable else None
        if not bearable:
            down = []
        until = min(line.reached for line in (session.pulse, *session.lines) if line not in down)
        begins = session.history_begins
        if session.is_misplaced:  # asked last, so that it covers all that was read above
            self.close()
            self.turn_to(session.host)
            return Reach(now, now, [])
        self._waiting += session.take()
        if until > now and not self._broken:
            self.failure = None
            if not down:
                self._back_off.reset()
        return Reach(begins, until, down)

    def take_before(self, until: int) -> list[Frame]:
        """Hand over the frames up to a moment, in order of time and without any that was taken before."""
        due = sorted((frame for frame in self._waiting if frame.time < until), key=lambda frame: frame.time)
        self._waiting = [frame for frame in self._waiting if frame.time >= until]
        fresh = []
        for frame in due:
            if frame.key is None or frame.key not in self._seen:
                self._seen[frame.key] = frame.time
                fresh.append(frame)
        horizon = until - 3 * span(self._settings.rewind)
        self._seen = {key: moment for key, moment in self._seen.items() if moment >= horizon}
        return fresh

    def mend(self, progress: Reach) -> None:
        """End the session if it cannot go on, or if it is time to ask again for the connections that it lacks."""
        if self._session is None:
            return
        if self._session.is_overrun:  # no fault of the host's, whose cursor will bring the rest
            self.close()
        elif self._broken:
            self.fail(str(self._broken.failure), self._broken.retry_after)
        elif progress.down:
            asked = min(max(line.retry_after for line in progress.down), LONGEST_REQUEST)
            pause = max(2 * self._settings.patience, asked)
            if present() - self._session.opened_at > span(pause):
                self.close()

    def fail(self, cause: str, retry_after: float = 0) -> None:
        """End the session, and turn to the next host after a pause."""
        self.close()
        hosts, pause = self._settings.servers, self._back_off.pause(retry_after)
        if (host := hosts[(hosts.index(self.cursors.host) + 1) % len(hosts)]) != self.cursors.host:
            self.turn_to(host)
        self.failure, self._retry_at = cause, present() + span(pause)
        _log.warning("%s. Trying %s in %.1fs.", cause, host, pause)

    def close(self) -> None:
        if self._session:
            self._session.close()
        self._session, self._broken, self._waiting = None, None, []
