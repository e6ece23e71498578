"""How long to wait before trying again. Every part that reconnects or restarts uses this."""

LONGEST_REQUEST = 3600.0  # a server's wish is honoured up to this, so that one wrong header cannot stop a study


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
