"""Who was really being heard, and when nobody was: the truth that goes into each seal."""

from collections import defaultdict

from pipeline.connectors.source import Interrupted, Watching
from transforms.windows.wire import Gap, Watched

Span = tuple[int, int]


class Watch:
    def __init__(self, state: Watching | Interrupted) -> None:
        self._state = state
        self._spans: list[tuple[Span, frozenset[str]]] = []
        self._gaps: list[Gap] = []

    @property
    def accounts(self) -> frozenset[str]:
        return self._state.accounts if isinstance(self._state, Watching) else frozenset()

    def change(self, state: Watching | Interrupted) -> None:
        if state[1:] != self._state[1:]:
            self._record_until(state.time)
            self._state = state._replace(time=self._state.time)

    def note_delay(self, start: int, end: int, cause: str) -> None:
        self._gaps.append(Gap(start, end, cause, lost=False))

    def cut(self, end: int) -> tuple[list[Watched], list[Gap]]:
        """All that happened since the last cut. The present state carries on."""
        self._record_until(end)
        spans_of: dict[str, list[Span]] = defaultdict(list)
        for (start, stop), accounts in self._spans:
            for account in accounts:
                spans = spans_of[account]
                spans.append((spans.pop()[0] if spans and spans[-1][1] == start else start, stop))
        groups = defaultdict(list)
        for account in sorted(spans_of):
            groups[tuple(spans_of[account])].append(account)
        gaps, self._gaps, self._spans = self._gaps, [], []
        return [Watched(accounts, list(spans)) for spans, accounts in groups.items()], gaps

    def _record_until(self, end: int) -> None:
        state = self._state
        if end <= state.time:
            return
        if isinstance(state, Watching):
            self._spans.append(((state.time, end), state.accounts))
            if state.trouble:
                self._gaps.append(Gap(state.time, end, state.trouble))
        else:
            self._gaps.append(Gap(state.time, end, state.cause))
        self._state = state._replace(time=end)
