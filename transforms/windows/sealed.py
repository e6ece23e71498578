"""The chooser for a live study: blocks of the posts topic go in, and follow sets and rows come out.

Everything follows from that topic, orders included. So a crash anywhere costs only a repeat, which the connector and
the archiver recognise by its window and ignore.
"""

from collections.abc import Iterator, Sequence
from typing import NamedTuple

import msgspec
import pyarrow as pa

from policy_state.errors import EarshotError
from transforms import ipc
from transforms.blocks import Classification, classification_of, classify_posts
from transforms.classify.analyser import load_analyser
from transforms.classify.spec import TopicSpec
from transforms.loop import Found, Loop
from transforms.parse.lists import read_file
from transforms.posts import MICROSECONDS, Rejected
from transforms.windows.arrivals import Arrivals, Notices, reject
from transforms.windows.closing import close_window, seal_of
from transforms.windows.ledger import Ledger, table_from_rows
from transforms.windows.orders import Order, in_run
from transforms.windows.state import Chosen, LoopKeeper, Revision, State, require_topic
from transforms.windows.wire import WindowStats

# A restart takes the steps since the last snapshot again, so one is made after this long or this many.
_SNAPSHOT_SECONDS = 2 * 3600
_SNAPSHOT_STEPS = 100
# A short window is given up on once this many later ones are sealed everywhere. Runners reorder, but not this far.
# They are counted, so that one seal from the far future cannot close every window before it.
_PATIENCE = 3


class ClosedRows(NamedTuple):
    """The rows of one closed window or, with no window, of records that belong to none."""

    window: int | None
    outcome: WindowStats
    tables: dict[str, pa.Table]


Output = Chosen | ClosedRows


class _Count(msgspec.Struct):
    """One window's records so far, and what its seal says of them."""

    received: int = 0  # may count a resent record twice, so closing counts again
    expected: int = 0
    sealed_on: set[int] = set()
    partitions: int | None = None
    opening: bool = False

    @property
    def is_sealed(self) -> bool:
        return self.partitions is not None and len(self.sealed_on) >= self.partitions


class _Tally(msgspec.Struct):
    """What has arrived for the windows still open.

    Windows close on data, because a clock cannot tell a quiet account from a dead connector.
    """

    next_window: int | None  # unknown until a study's first seal
    resumed_at: int = 0  # windows before this were closed by an earlier job, and are read again only in passing
    windows: dict[int, _Count] = {}

    def note(self, arrivals: Arrivals) -> None:
        for window, records in arrivals.records().items():
            self.windows.setdefault(window, _Count()).received += records
        for seal in arrivals.notices.seals:
            count = self.windows.setdefault(seal.window, _Count())
            count.expected, count.partitions, count.opening = seal.count, seal.partitions, seal.opening
            count.sealed_on.add(seal.partition)

    def first_window(self) -> int | None:
        """Where a new study starts: after its opening seal or, if Kafka has dropped that, at what is left."""
        if openings := [window for window, count in self.windows.items() if count.opening]:
            return min(openings) + 1
        return min(self.windows) if self.windows and self.is_overtaken(min(self.windows)) else None

    def looks_complete(self, window: int) -> bool:
        count = self.windows.get(window)
        return count is not None and count.is_sealed and count.received >= count.expected

    def is_overtaken(self, window: int) -> bool:
        return sum(later > window and count.is_sealed for later, count in self.windows.items()) >= _PATIENCE

    def due(self) -> int | None:
        """The window to try closing now, if any."""
        window = self.next_window
        return window if window is not None and (self.looks_complete(window) or self.is_overtaken(window)) else None

    def move_to(self, window: int) -> None:
        self.next_window = window
        self.windows = {later: count for later, count in self.windows.items() if later >= window}


class _Head(msgspec.Struct):
    """The small part of the chooser's state, which is read and written for every block."""

    window_seconds: int
    tally: _Tally
    revision: Revision = msgspec.field(name="version")
    # An order belongs to the window of the next seal on its partition. That is fixed in the log, so it does not
    # depend on when the order is read, or on how far the other partitions are.
    unsealed_orders: list[Order] = []
    orders: list[tuple[int, Order]] = []


class _Opening(NamedTuple):
    """What came of obeying the orders that were due, and choosing the next set."""

    found: Found
    amendments: pa.Table
    refused: list[Rejected]
    had_orders: bool


class SealedChooser:
    """Closes windows as their seals arrive. It runs without Beam: give `receive` a new `State()`."""

    def __init__(self, keeper: LoopKeeper, *, keep_matches: bool = False, run: str = "") -> None:
        self._keeper, self._keep_matches, self._run = keeper, keep_matches, run

    def receive(self, block: pa.Table, state: State) -> Iterator[Output]:
        arrivals, how = Arrivals.of(block), classification_of(block)
        if stored := state.head.read():
            head = msgspec.json.decode(stored, type=_Head)
        else:
            loop = self._keeper.start(load_analyser(how.topic))
            window = loop.choice.window if loop.choice else None
            head = _Head(loop.rules.window_seconds, _Tally(window, window or 0), self._keeper.snapshot(state, loop))
            self._keeper.put_back(loop, head.revision)
            if loop.choice:  # it may not have reached the connector before the last job ended
                yield Chosen.by(loop)
        if strays := _admit(arrivals, head, state):
            yield ClosedRows(None, WindowStats(), {"rejected": table_from_rows(Rejected._fields, strays)})
        if head.tally.next_window is None and (first := head.tally.first_window()) is not None:
            yield from self._begin(head, state, first, how)
        if head.tally.due() is not None:
            yield from self._close_due(head, state, how)
        state.head.write(msgspec.json.encode(head))

    def _begin(self, head: _Head, state: State, window: int, how: Classification) -> Iterator[Output]:
        """Choose a new study's first set."""
        loop = self._keeper.take(state, head.revision)
        opening = _open(loop, head, window, how.topic, self._run)
        yield Chosen.by(loop)
        ledger = Ledger(head.window_seconds)
        ledger.note_found(window, loop.take_unlisted() + opening.found)
        yield from _with_orders(ClosedRows(window - 1, WindowStats(opening=True), ledger.tables()), opening)
        head.tally.move_to(window)
        head.revision = self._keeper.snapshot(state, loop, lasting=True)
        self._keeper.put_back(loop, head.revision)

    def _close_due(self, head: _Head, state: State, how: Classification) -> Iterator[Output]:
        """Close each window that is complete or given up on, and keep the later ones' records pending."""
        loop, tally = self._keeper.take(state, head.revision), head.tally
        batches = [Arrivals.of(ipc.from_bytes(encoded)) for encoded in state.pending.read()]
        while (window := tally.due()) is not None:
            topic = in_run(loop.orders.topic or how.topic, self._run)
            in_force = msgspec.structs.replace(how, topic=topic, terms=bool(loop.rules.dimensions))
            require_topic(loop, load_analyser(in_force.topic))
            arrivals = _of_window(batches, window, loop, in_force)
            seal = seal_of(arrivals)
            if seal and not tally.is_overtaken(window) and arrivals.records()[window] < seal.count:
                break  # resent records made it look complete
            yield from self._close(head, state, loop, arrivals, in_force)
            tally.move_to(window + 1)
        state.pending.clear()
        for batch in batches:
            if rest := batch.where(lambda windows: windows >= (tally.next_window or 0)):
                state.pending.add(ipc.to_bytes(rest.to_block(), compressed=False))
        self._keeper.put_back(loop, head.revision)

    def _close(
        self, head: _Head, state: State, loop: Loop, arrivals: Arrivals, how: Classification
    ) -> Iterator[Output]:
        closed = close_window(loop, arrivals, load_analyser(how.topic))
        found = closed.step.learn(loop)
        opening = _open(loop, head, closed.choice.window + 1, how.topic, self._run)
        yield Chosen.by(loop)
        tables = closed.tables(found + opening.found, keep_matches=self._keep_matches)
        yield from _with_orders(ClosedRows(closed.choice.window, closed.outcome, tables), opening)
        steps = head.revision.steps + 1
        is_old = steps >= _SNAPSHOT_STEPS or steps * head.window_seconds >= _SNAPSHOT_SECONDS
        if is_old or closed.outcome.final or opening.had_orders:
            head.revision = self._keeper.snapshot(state, loop, lasting=True)
        else:
            head.revision = self._keeper.add_step(state, head.revision, closed.step)


def _admit(arrivals: Arrivals, head: _Head, state: State) -> list[Rejected]:
    """Keep what belongs to an open window until it closes, and return the records that can be of no use."""
    notices, tally = arrivals.notices, head.tally
    strays, seals = list(notices.strays), []
    for number, seal in enumerate([*notices.seals, None]):
        head.unsealed_orders += [order for seals_before, order in notices.orders if seals_before == number]
        if seal is None:
            break
        if seal.window_seconds != head.window_seconds:
            reason = f"it seals a window of {seal.window_seconds}s, and the study's are {head.window_seconds}s"
            strays.append(reject("posts topic", reason, msgspec.json.encode(seal)))
            continue
        seals.append(seal)
        if seal.partition == 0:
            head.orders += [(seal.window, order) for order in head.unsealed_orders]
            head.unsealed_orders = []
    arrivals, open_from = Arrivals(arrivals.posts, Notices(notices.notes, seals)), tally.next_window or 0
    if current := arrivals.where(lambda windows: windows >= open_from):
        tally.note(current)
        state.pending.add(ipc.to_bytes(current.to_block(), compressed=False))  # so that closing copies nothing
    return strays + _as_strays(arrivals.where(lambda windows: (windows < open_from) & (windows >= tally.resumed_at)))


def _as_strays(late: Arrivals) -> list[Rejected]:
    reason = "it reached the pipeline after its window had closed"
    posts = zip(late.posts["window"].to_pylist(), late.posts["raw"].to_pylist(), strict=True)
    records = [(window, raw.encode()) for window, raw in posts]
    records += [(note.window, msgspec.json.encode(note)) for note in late.notices.notes]
    return [reject(f"posts topic, window {window}", reason, raw) for window, raw in records]


def _of_window(batches: Sequence[Arrivals], window: int, loop: Loop, in_force: Classification) -> Arrivals:
    """A window's arrivals, judged by the topic in force. Earlier steps know only the topic that the job began with."""
    parts = [batch.where(lambda windows: windows == window) for batch in batches]
    for part in parts:
        done = classification_of(part.posts)
        if (loop.topic and done.fingerprint != loop.topic) or (in_force.terms and not done.terms):
            part.posts = classify_posts(part.posts, in_force)
    return Arrivals.join(parts)


def _open(loop: Loop, head: _Head, window: int, topic: TopicSpec, run: str) -> _Opening:
    """Obey the orders that are due, and choose the window's set."""
    known = len(loop.orders.received)
    loop.orders.add(order for sealed, order in head.orders if sealed < window)
    head.orders = [(sealed, order) for sealed, order in head.orders if sealed >= window]
    due, changes, refused = loop.orders.take_due(window), [], []
    for order in due:
        try:
            changes += apply_amendment(loop, order, topic, run) if order.action == "amend" else []
        except (EarshotError, OSError, msgspec.DecodeError) as error:
            reason = f"the amendment cannot be applied: {error}"
            refused.append(reject(f"posts topic, window {window}", reason, msgspec.json.encode(order)))
    found = loop.obey(due, window)
    start = window * head.window_seconds * MICROSECONDS
    amendments = table_from_rows(
        ["window_start", "setting", "before", "after"], [(start, *change) for change in changes]
    )
    return _Opening(found, amendments, refused, had_orders=bool(due) or len(loop.orders.received) > known)


def apply_amendment(loop: Loop, order: Order, first_topic: TopicSpec, run: str) -> list[tuple[str, str, str]]:
    """Apply an amendment, and return each setting that it changed with its old and new value."""
    rules = order.applied_to(loop.rules)
    _require_filed(order, run)
    old_topic = in_run(loop.orders.topic or first_topic, run)
    topic = in_run(order.topic, run) if order.topic else old_topic
    if order.topic and not load_analyser(topic).is_known_as(order.fingerprint):
        raise EarshotError("the topic's files have changed since it was given.")
    before = msgspec.to_builtins(loop.rules) | msgspec.to_builtins(old_topic)
    loop.amend(rules, load_analyser(topic).fingerprint if order.topic else loop.topic)
    loop.orders.amendment, loop.orders.topic = order.id, topic
    after = msgspec.to_builtins(rules) | msgspec.to_builtins(topic)
    encoded = [(name, *(msgspec.json.encode(side[name]).decode() for side in (before, after))) for name in after]
    return [(name, old, new) for name, old, new in encoded if old != new]


def _require_filed(order: Order, run: str) -> None:
    """Whoever can write to the broker can send an order, but only the study's owner can file one in the run.

    So nothing that an order's topic names is opened, fetched or imported until the run is found to hold that order.
    """
    if order.topic is None or order.topic.is_only_keywords:
        return
    unfiled = "its topic is more than keywords, and `earshot amend` did not file it in the run."
    filed = run and read_file(f"{run.rstrip('/')}/steering/{order.id}.json", unfiled)
    if not filed or msgspec.json.decode(filed, type=Order).topic != order.topic:
        raise EarshotError(unfiled)


def _with_orders(rows: ClosedRows, opening: _Opening) -> Iterator[ClosedRows]:
    yield rows._replace(tables=rows.tables | {"amendments": opening.amendments})
    if opening.refused:
        yield ClosedRows(None, WindowStats(), {"rejected": table_from_rows(Rejected._fields, opening.refused)})
