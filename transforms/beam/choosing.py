"""The bandit as a Beam transform: a stateful DoFn around one of the choosers in `transforms.windows`."""

import time
from collections.abc import Iterator, Sequence
from datetime import UTC, datetime
from functools import partial
from typing import Any, Self

import apache_beam as beam
import msgspec
import pyarrow as pa
from apache_beam.coders import BytesCoder
from apache_beam.metrics import Metrics
from apache_beam.transforms.userstate import BagStateSpec, ReadModifyWriteStateSpec

from policy_state.listener import Listener
from policy_state.registry import policy_type, read_parameters
from policy_state.rules import Rules
from transforms.beam.sorting import SortByWindow
from transforms.classify.analyser import Analyser
from transforms.loop import Loop
from transforms.windows.recorded import RecordedChooser
from transforms.windows.sealed import ClosedRows, SealedChooser
from transforms.windows.state import Chosen, LoopKeeper, State


class ChooseAccounts(beam.PTransform):
    """Classified blocks -> a dict for each window: its `window_start`, and the `accounts` to follow in it.

    Bounded input may be in any order, and gives the sets that `earshot replay` would choose. With `sealed=True` the
    blocks come from `ParsePosts(sealed=True)`, and each set is given as soon as the window before it is sealed.
    Other keywords are fields of `policy_state.Rules`, such as `policy` and `seed`.
    """

    def __init__(
        self, *, window_seconds: int = 900, k: int = 50, seeds: Sequence[str] = (), sealed: bool = False, **rules: Any
    ) -> None:
        super().__init__()
        checked = Rules(window_seconds=window_seconds, k=k, **rules)
        read_parameters(checked.policy, checked.params)
        keeper = LoopKeeper(partial(_new_loop, checked, seeds if sealed else ()))
        self._chooser = SealedChooser(keeper) if sealed else RecordedChooser(keeper)
        self._sort = None if sealed else SortByWindow(window_seconds, seeds)
        self._window_seconds: int | None = window_seconds

    @classmethod
    def for_run(cls, chooser: RecordedChooser | SealedChooser) -> Self:
        """For Earshot's own graphs, which bring their state: sorted or sealed blocks -> `.chosen` and `.rows`."""
        transform = cls()
        transform._chooser, transform._sort, transform._window_seconds = chooser, None, None
        return transform

    def expand(self, blocks: beam.PCollection) -> Any:
        blocks = blocks | "Sort" >> self._sort if self._sort else blocks
        # One key, because each choice depends on the one before.
        keyed = blocks | "Key" >> beam.Map(lambda block: (b"policy", block)).with_output_types(tuple[bytes, pa.Table])
        outputs = keyed | "Policy" >> beam.ParDo(ChooseFn(self._chooser)).with_outputs("rows", main="chosen")
        if self._window_seconds is None:
            return outputs
        return outputs.chosen | "As dicts" >> beam.Map(_as_dict, self._window_seconds)


class ChooseFn(beam.DoFn):
    """(key, block) -> `Chosen`, and the rows of the run under the tag "rows"."""

    HEAD = ReadModifyWriteStateSpec("head", BytesCoder())
    PENDING = BagStateSpec("pending", BytesCoder())
    LOOP = BagStateSpec("loop", BytesCoder())

    def __init__(self, chooser: RecordedChooser | SealedChooser) -> None:
        self._chooser = chooser

    def process(
        self,
        element: tuple[bytes, Any],
        head: Any = beam.DoFn.StateParam(HEAD),  # noqa: B008
        pending: Any = beam.DoFn.StateParam(PENDING),  # noqa: B008
        loop: Any = beam.DoFn.StateParam(LOOP),  # noqa: B008
    ) -> Iterator[Any]:
        for output in self._chooser.receive(element[1], State(head, pending, loop)):
            if isinstance(output, ClosedRows):
                _count(output)
            yield output if isinstance(output, Chosen) else beam.TaggedOutput("rows", output)


def _new_loop(rules: Rules, seeds: Sequence[str], analyser: Analyser) -> Loop:
    policy = policy_type(rules.policy)
    dimensions = analyser.dimensions if policy.needs_contexts or policy.uses_contexts else 0
    loop = Loop(Listener(msgspec.structs.replace(rules, dimensions=dimensions)), analyser.fingerprint)
    loop.unlisted = [(account, "seed") for account in loop.listener.add(seeds)]
    return loop


def _as_dict(chosen: Chosen, window_seconds: int) -> dict[str, Any]:
    return {"window_start": datetime.fromtimestamp(chosen.window * window_seconds, UTC), "accounts": chosen.accounts}


def _count(rows: ClosedRows) -> None:
    for name in ("windows", "posts", "gaps", "rejected"):
        Metrics.counter("earshot", name).inc(len(rows.tables.get(name, ())))
    if rows.window is not None and not rows.outcome.opening:
        reward = rows.tables["windows"]["reward"][0].as_py()
        Metrics.counter("earshot", "reward_thousandths").inc(round(1000 * reward))
        Metrics.gauge("earshot", "last_window").set(rows.window)
        Metrics.gauge("earshot", "last_seal_ms").set(rows.outcome.sealed_at)
        Metrics.gauge("earshot", "lag_ms").set(time.time_ns() // 1_000_000 - rows.outcome.sealed_at)
