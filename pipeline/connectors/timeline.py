"""A live source's clock, and the events that it has yet to hand over."""

import logging
import time

from pipeline.connectors.source import Event, Interrupted, Payload, Tick, Watching
from transforms.posts import MICROSECONDS

_log = logging.getLogger(__name__)


def present() -> int:
    """This machine's time, in microseconds since the epoch."""
    return time.time_ns() // 1000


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

    def add(self, payload: Payload) -> None:
        self._events.append(payload)
        self.advance(payload.time)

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
