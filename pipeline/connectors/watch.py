"""Who was really being heard, and when nobody was: the truth that goes into each seal."""

from collections import defaultdict

from pipeline.connectors.source import Interrupted, Watching
from transforms.windows.wire import Gap, Watched

Span = tuple[int, int]


class Watch:
    """Turns a source's changes of state into each window's watched spans and gaps."""

    def __init__(self, state: Watching | Interrupted) -> None:
        self._state = state
        self._recorded_until = state.time
        self._pause = Gap(0, 0, "")
        self._spans: list[tuple[Span, frozenset[str]]] = []
        self._gaps: list[Gap] = []

    @property
    def accounts(self) -> frozenset[str] | None:
        """Those that the source is delivering, or None while it is interrupted."""
        return self._state.accounts if isinstance(self._state, Watching) else None

    def change(self, state: Watching | Interrupted) -> None:
        if state._replace(time=0) != self._state._replace(time=0):
            self._record_until(state.time)
            self._state = state

    def pause(self, start: int, end: int, cause: str) -> None:
        """Count nobody as watched from `start` until `end`, though the source delivers. This ends an earlier pause."""
        self._record_until(start)
        self._pause = Gap(start, end, cause)

    def note_delay(self, start: int, end: int, cause: str) -> None:
        self._gaps.append(Gap(start, end, cause, lost=False))

    def cut(self, end: int) -> tuple[list[Watched], list[Gap]]:
        """Hand over all that happened since the last cut. The present state carries on."""
        self._record_until(end)
        spans_of: dict[str, list[Span]] = defaultdict(list)
        for (start, stop), accounts in self._spans:
            for account in accounts:
                spans = spans_of[account]
                if spans and spans[-1][1] == start:
                    spans[-1] = (spans[-1][0], stop)
                else:
                    spans.append((start, stop))
        groups = defaultdict(list)
        for account in sorted(spans_of):
            groups[tuple(spans_of[account])].append(account)
        gaps, self._gaps, self._spans = self._gaps, [], []
        return [Watched(accounts, list(spans)) for spans, accounts in groups.items()], gaps

    def _record_until(self, end: int) -> None:
        start, state = self._recorded_until, self._state
        self._recorded_until = max(start, end)
        if isinstance(state, Watching) and start < (paused_until := min(end, self._pause.end)):
            self._gaps.append(Gap(start, paused_until, self._pause.cause))
            start = paused_until
        if end <= start:
            return
        if isinstance(state, Watching):
            self._spans.append(((start, end), state.accounts))
            if state.trouble:
                self._gaps.append(Gap(start, end, state.trouble))
        else:
            self._gaps.append(Gap(start, end, state.cause))
