"""An unbroken stream out of sessions that break: resume from the cursor, change host, and drop repeats.

A new follow set also takes a new session, in v1 too. An update on an open connection is not acknowledged, so
nobody could say from when it held; a cursor says so exactly.
"""

import logging
from collections.abc import Hashable
from typing import NamedTuple

from pipeline.connectors.backoff import LONGEST_REQUEST, BackOff
from pipeline.connectors.bluesky.cursors import Cursors
from pipeline.connectors.bluesky.protocol import Frame
from pipeline.connectors.bluesky.session import Line, Session
from pipeline.connectors.bluesky.settings import BlueskySettings
from pipeline.connectors.timeline import present, span

_log = logging.getLogger(__name__)


class Reach(NamedTuple):
    """How far the stream can be vouched for. Nothing was heard before `begins`."""

    begins: int
    until: int
    down: list[Line]  # connections that are done without


class Stream:
    """Keeps one session open at a time. `cursors` says on which host."""

    def __init__(self, settings: BlueskySettings) -> None:
        self._settings = settings
        self.cursors = Cursors(settings.servers[0], span(settings.rewind))
        self._session: Session | None = None
        self._waiting: list[Frame] = []
        self._seen: dict[Hashable, int] = {}
        # It is reset when a session makes progress with all its connections.
        self._back_off = BackOff(settings.beat, 64 * settings.beat)
        self._retry_at = 0
        self._broken: Line | None = None
        self.failure: str | None = None

    @property
    def is_open(self) -> bool:
        return self._session is not None

    def turn_to(self, host: str) -> Cursors:
        """Use this host for the next session, with none of its sequence numbers known."""
        self.cursors = Cursors(host, span(self._settings.rewind))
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
        """End the session if it has failed, or if it is time to ask again for the connections that it lacks."""
        if self._session is None:
            return
        if self._broken:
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
