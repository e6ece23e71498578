"""One attempt to hear a set of accounts on one host, from one moment on. It never reconnects.

A few accounts are quiet for hours, and a stalled host still answers pings. So beside the filtered connections runs
the pulse, a thin stream of which only the times are read. They show how far the host has got.
"""

import queue
import threading
import time
from contextlib import suppress

from websockets.exceptions import ConnectionClosed, InvalidStatus, WebSocketException
from websockets.sync.client import ClientConnection, connect

from pipeline.connectors.bluesky import protocol
from pipeline.connectors.bluesky.protocol import Frame, Request, Signal
from pipeline.connectors.bluesky.settings import BlueskySettings
from pipeline.connectors.timeline import present, span
from transforms.parse.problems import MAX_RECORD_BYTES, Unusable, quoted

_QUEUED_FRAMES = 20_000
_SLOWEST_REPLAY = 10  # times real time; nothing tells when a quiet connection has caught up
_LONGEST_RETRY_AFTER = 3600


class _Dead(Exception):
    """The message completes a sentence that begins with the host."""


class Session:
    """With `accounts` None it hears the whole network, and is its own pulse."""

    def __init__(self, settings: BlueskySettings, host: str, accounts: frozenset[str] | None, start: int) -> None:
        self.settings, self.host, self.start = settings, host, start
        self.opened_at = present()
        self.closing = threading.Event()
        self.frames: queue.Queue[Frame] = queue.Queue(_QUEUED_FRAMES)
        cursor = start - span(settings.rewind)
        collections = protocol.COLLECTIONS if accounts is None else protocol.PULSE_COLLECTIONS
        self.pulse = Line(self, protocol.unfiltered(settings, host, cursor, collections), delivers=accounts is None)
        requests = protocol.filtered(settings, host, cursor, accounts or frozenset())
        self.lines = [Line(self, request, delivers=True) for request in requests]
        for line in (self.pulse, *self.lines):
            line.start()

    @property
    def history_begins(self) -> int:
        """Later than `start` if the host no longer holds that moment. v1 does not say so; it only starts late."""
        first = self.pulse.first or self.start
        return first if self.pulse.outdated or first > self.start + span(self.settings.rewind) else self.start

    def take(self) -> list[Frame]:
        return [self.frames.get() for _ in range(self.frames.qsize())]

    def close(self) -> None:
        """Waits a moment, so that the next session's connections do not count against a limit beside these."""
        self.closing.set()
        deadline = time.monotonic() + 3 * self.settings.beat
        for line in (self.pulse, *self.lines):
            line.join(max(0, deadline - time.monotonic()))


class Line(threading.Thread):
    """One connection. Everything before `reached` is in the session's queue."""

    def __init__(self, session: Session, request: Request, *, delivers: bool) -> None:
        super().__init__(daemon=True)
        self._session, self._request, self._delivers = session, request, delivers
        self._patience, self._beat = session.settings.patience, session.settings.beat
        self.accounts = request.accounts
        self.reached = session.start
        self.first: int | None = None
        self.outdated = False
        self.retry_after = 0
        self.failure: str | None = None

    def run(self) -> None:
        # Causes are stored, so they never repeat a URL or a server's free text, which may name accounts.
        cause = "could not be read"
        try:
            # The pulse goes first, so that it is not the one refused by a limit on connections.
            while self.accounts and self._session.pulse.first is None:
                if self._session.closing.wait(self._beat / 10):
                    return
            with connect(
                self._request.url,
                open_timeout=self._patience,
                close_timeout=self._beat,
                ping_interval=None,
                max_size=MAX_RECORD_BYTES,
            ) as socket:
                if self._request.hello:
                    socket.send(self._request.hello)
                self._listen(socket)
        except _Dead as error:
            cause = str(error)
        except InvalidStatus as error:
            cause = f"refused the connection with HTTP {error.response.status_code}"
            with suppress(LookupError, ValueError):
                self.retry_after = min(int(error.response.headers["Retry-After"]), _LONGEST_RETRY_AFTER)
        except ConnectionClosed as error:
            cause = f"closed the connection with code {error.rcvd.code}" if error.rcvd else "dropped the connection"
        except (OSError, WebSocketException) as error:
            cause = f"is unreachable ({getattr(error, 'strerror', None) or type(error).__name__})"
        finally:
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
            frame = protocol.read_frame(raw)
        except Unusable:
            self._deliver(Frame(self.reached, raw))
            return
        if isinstance(frame, Signal):
            if frame.is_error:
                raise _Dead(f"closed the connection with {quoted(frame.name)}")
            self.outdated |= frame.name == "OutdatedCursor"
            return
        moment = min(frame.time, present())  # one absurd time must not close the windows to come
        self.first = self.first or moment
        if frame.kind != "other":
            self._deliver(frame if frame.time < moment + span(self._patience) else frame._replace(time=moment))
        self.reached = max(self.reached, moment)

    def _deliver(self, frame: Frame) -> None:
        while self._delivers and not self._session.closing.is_set():
            with suppress(queue.Full):
                self._session.frames.put(frame, timeout=self._beat)
                return
