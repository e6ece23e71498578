"""The stateful DoFn that holds the policy.

For each window it emits the next follow set, then the window's rows, and now and then copies its state to the run
directory. Everything follows from the posts topic, so a crash anywhere costs only a repeat, which the connector
and the archiver recognise by its window and ignore.
"""

import time
from collections.abc import Iterator
from typing import Any

import apache_beam as beam
import msgspec
from apache_beam.coders import BytesCoder
from apache_beam.metrics import Metrics
from apache_beam.transforms.userstate import BagStateSpec, ReadModifyWriteStateSpec

from pipeline.store.checkpoints import load_checkpoint, save_checkpoint
from pipeline.store.ledger import Ledger
from pipeline.store.orders import read_orders, steering_for
from pipeline.store.tables import table_of
from policy_state.errors import EarshotError
from transforms.beam import cells
from transforms.classify.analyser import load_analyser
from transforms.classify.spec import TopicSpec
from transforms.loop import Loop
from transforms.posts import Rejected
from transforms.windows.arrivals import Arrivals, reject
from transforms.windows.closing import Closing
from transforms.windows.results import results_of
from transforms.windows.tally import Tally
from transforms.windows.wire import Control, Outcome

CONTROL, RESULTS = "control", "results"

# A restart takes the steps since the last snapshot again, so one is made after this long or this many.
_SNAPSHOT_SECONDS = 2 * 3600
_SNAPSHOT_STEPS = 100


class _Head(msgspec.Struct):
    tally: Tally
    version: cells.Version


class PolicyFn(beam.DoFn):
    """(key, encoded `Arrivals`) -> (key, JSON) pairs tagged `CONTROL` or `RESULTS`."""

    HEAD = ReadModifyWriteStateSpec("head", BytesCoder())
    PENDING = BagStateSpec("pending", BytesCoder())
    CELLS = BagStateSpec("loop", BytesCoder())

    def __init__(self, study: str, run: str, topic: TopicSpec) -> None:
        self._study, self._run, self._topic = study, run, topic
        self._cached: tuple[cells.Version, Loop] | None = None

    def process(
        self,
        element: tuple[bytes, bytes],
        stored_head: Any = beam.DoFn.StateParam(HEAD),  # noqa: B008
        pending: Any = beam.DoFn.StateParam(PENDING),  # noqa: B008
        bag: Any = beam.DoFn.StateParam(CELLS),  # noqa: B008
    ) -> Iterator[beam.TaggedOutput]:
        if encoded := stored_head.read():
            head = msgspec.json.decode(encoded, type=_Head)
        else:
            head, loop = self._resume(bag)
            if loop.choice:  # it may not have reached the connector before the last job ended
                yield self._control(loop)

        arrivals, tally = Arrivals.from_bytes(element[1]), head.tally
        open_from = tally.next_window or 0
        late = arrivals.where(lambda windows: (windows < open_from) & (windows >= tally.resumed_at))
        if strays := arrivals.strays + _as_strays(late):
            Metrics.counter("earshot", "rejected").inc(len(strays))
            yield from self._results(None, Outcome(), {"rejected": table_of("rejected", strays)})
        if current := arrivals.where(lambda windows: windows >= open_from):
            tally.note(current)
            pending.add(element[1])

        if tally.next_window is None and (first := tally.first_window()) is not None:
            yield from self._open(head, first, bag)
        if tally.due() is not None:
            yield from self._close_due(head, pending, bag)
        stored_head.write(msgspec.json.encode(head))

    def _resume(self, bag: Any) -> tuple[_Head, Loop]:
        loop = load_checkpoint(self._run)
        if loop is None:
            raise EarshotError(f"The pipeline's workers find no state in {self._run}. They must all reach that folder.")
        window = loop.choice.window if loop.choice else None
        head = _Head(Tally(window, window or 0), cells.store_snapshot(bag, loop.to_bytes()))
        self._cached = head.version, loop
        return head, loop

    def _take_loop(self, head: _Head, bag: Any) -> Loop:
        """A failed bundle rolls back Beam's state but not memory, so the copy is given up while it is being changed."""
        cached, self._cached = self._cached, None
        if cached and cached[0] == head.version:
            return cached[1]
        Metrics.counter("earshot", "restores").inc()
        return cells.restore(bag.read())

    def _open(self, head: _Head, window: int, bag: Any) -> Iterator[beam.TaggedOutput]:
        loop = self._take_loop(head, bag)
        ledger = Ledger(loop.rules.window_seconds)
        ledger.note_found(window, loop.open(window, steering_for(read_orders(self._run).values(), window)))
        yield self._control(loop)
        yield from self._results(window - 1, Outcome(opening=True), ledger.tables())
        head.tally.move_to(window)
        self._snapshot(head, loop, bag)
        self._cached = head.version, loop

    def _close_due(self, head: _Head, pending: Any, bag: Any) -> Iterator[beam.TaggedOutput]:
        loop, tally = self._take_loop(head, bag), head.tally
        batches = [Arrivals.from_bytes(encoded) for encoded in pending.read()]
        everything = Arrivals.join(batches)
        while (window := tally.due()) is not None:
            arrivals = everything.where(lambda windows: windows == window)
            if not tally.is_overtaken(window) and arrivals.records()[window] < arrivals.seals[0].count:
                break  # resent records made it look complete
            yield from self._close(head, loop, arrivals, window, bag)
            tally.move_to(window + 1)
        pending.clear()
        for batch in batches:
            if rest := batch.where(lambda windows: windows >= (tally.next_window or 0)):
                pending.add(rest.to_bytes())
        self._cached = head.version, loop

    def _close(self, head: _Head, loop: Loop, arrivals: Arrivals, window: int, bag: Any) -> Iterator[beam.TaggedOutput]:
        steering = steering_for(read_orders(self._run).values(), window + 1)
        closing = Closing(loop, arrivals, load_analyser(self._topic), steering)
        excluded = len(loop.listener.excluded)
        found = closing.step.take(loop)
        yield self._control(loop)

        tables = closing.tables(found)
        yield from self._results(window, closing.outcome(), tables)
        for name in ("windows", "posts", "gaps", "rejected"):
            Metrics.counter("earshot", name).inc(len(tables[name]))
        Metrics.counter("earshot", "reward_thousandths").inc(round(1000 * tables["windows"]["reward"][0].as_py()))
        Metrics.gauge("earshot", "last_window").set(window)
        Metrics.gauge("earshot", "last_seal_ms").set(loop.sealed_at)
        Metrics.gauge("earshot", "lag_ms").set(time.time_ns() // 1_000_000 - loop.sealed_at)

        steps = head.version.steps + 1
        is_old = steps >= _SNAPSHOT_STEPS or steps * loop.rules.window_seconds >= _SNAPSHOT_SECONDS
        if is_old or closing.is_final or len(loop.listener.excluded) > excluded:
            self._snapshot(head, loop, bag)
        else:
            head.version = cells.store_step(bag, head.version, closing.step)

    def _snapshot(self, head: _Head, loop: Loop, bag: Any) -> None:
        encoded = loop.to_bytes()
        head.version = cells.store_snapshot(bag, encoded)
        save_checkpoint(self._run, loop, encoded)

    def _control(self, loop: Loop) -> beam.TaggedOutput:
        assert loop.choice is not None
        return self._message(
            CONTROL, Control(run=self._study, window=loop.choice.window, accounts=loop.choice.accounts)
        )

    def _results(self, window: int | None, outcome: Outcome, tables: dict[str, Any]) -> Iterator[beam.TaggedOutput]:
        return (self._message(RESULTS, result) for result in results_of(self._study, window, outcome, tables))

    def _message(self, tag: str, message: msgspec.Struct) -> beam.TaggedOutput:
        return beam.TaggedOutput(tag, (self._study.encode(), msgspec.json.encode(message)))


def _as_strays(late: Arrivals) -> list[Rejected]:
    reason = "it reached the pipeline after its window had closed"
    posts = zip(late.posts["window"].to_pylist(), late.posts["raw"].to_pylist(), strict=True)
    records = [(window, raw.encode()) for window, raw in posts]
    records += [(note.window, msgspec.json.encode(note)) for note in late.notes]
    return [reject(f"posts topic, window {window}", reason, raw) for window, raw in records]
