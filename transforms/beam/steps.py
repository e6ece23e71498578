"""The public Beam transforms: thin wrappers of plain functions, and of the choosers in `transforms.windows`."""

import time
import uuid
from collections.abc import Iterable, Iterator, Sequence
from datetime import UTC, datetime
from functools import partial
from typing import Any

import apache_beam as beam
import msgspec
import numpy as np
import pyarrow as pa
from apache_beam.coders import BytesCoder
from apache_beam.metrics import Metrics
from apache_beam.transforms.userstate import BagStateSpec, ReadModifyWriteStateSpec

from policy_state.feedback import MESSAGE_KINDS
from policy_state.listener import Listener
from policy_state.registry import policy_type, read_parameters
from policy_state.rules import Rules, Setup
from transforms.beam.sorting import SortByWindow
from transforms.blocks import Classification, classify_posts
from transforms.classify.analyser import Analyser, frozen
from transforms.classify.keywords import check_new_keywords
from transforms.classify.spec import TopicSpec
from transforms.loop import Loop
from transforms.messages import Messages, rewards_of, sum_per_account
from transforms.parse.records import BlockBuilder
from transforms.posts import Deletion
from transforms.windows.arrivals import Arrivals, parse_arrivals
from transforms.windows.recorded import RecordedChooser
from transforms.windows.sealed import ClosedRows, SealedChooser
from transforms.windows.sorting import with_windows, without_copies
from transforms.windows.state import Chosen, LoopKeeper, State

BATCH_BYTES = 2 << 20  # a live block becomes one piece of the policy's state
_OTHER_OUTPUTS = ("rejected", "deletions", "losses")


class ParsePosts(beam.PTransform):
    """Turn JSON records of any known platform, as bytes or str, into blocks of posts.

    The blocks are in `.posts`. All else that the records held is in `.rejected`, as (place, reason, record) tuples,
    `.deletions`, as (id, account), and `.losses`, as (time, cause). With `sealed=True` the records are the (key, value)
    pairs of a study's posts topic, and the blocks carry its seals.

    >>> line = '{"id": "7", "author": "ann", "text": "A flood", "time": "2024-03-01T12:00:00Z"}'
    >>> with beam.Pipeline("FnApiRunner") as pipeline:
    ...     parsed = pipeline | beam.Create([line]) | ParsePosts()
    ...     _ = parsed.posts | beam.Map(lambda block: print(block["text"].to_pylist()))
    ['A flood']
    """

    def __init__(self, label: str | None = None, *, sealed: bool = False) -> None:
        super().__init__(label)
        self._sealed = sealed

    def expand(self, records: beam.PCollection) -> Any:
        batch = in_batches() if self._sealed else beam.BatchElements(min_batch_size=1000, max_batch_size=10_000)
        parse = beam.FlatMap(_parse_sealed if self._sealed else _parse).with_outputs(*_OTHER_OUTPUTS, main="posts")
        return records | "Batch" >> batch | "Parse" >> parse


def in_batches() -> beam.PTransform:
    """(key, value) records -> lists of them. A list ends with its bundle, so a seal neither waits nor overtakes."""
    return beam.BatchElements(BATCH_BYTES, BATCH_BYTES, element_size_fn=_size, record_metrics=False)


def parse_batch(records: list[Any]) -> pa.Table:
    """A list of the posts topic's records as one block, which carries all else that they held."""
    Metrics.counter("earshot", "records").inc(len(records))
    return parse_arrivals(records).to_block()


class ClassifyPosts(beam.PTransform):
    """Say which posts are on topic, in each block's `on_topic`. It takes a study's topic settings, such as `keywords`.

    >>> line = '{"id": "7", "author": "ann", "text": "A flood", "time": "2024-03-01T12:00:00Z"}'
    >>> with beam.Pipeline("FnApiRunner") as pipeline:
    ...     blocks = (pipeline | beam.Create([line]) | ParsePosts()).posts | ClassifyPosts(keywords=["flood"])
    ...     _ = blocks | beam.Map(lambda block: print(block["on_topic"].to_pylist()))
    [True]
    """

    def __init__(self, **topic: Any) -> None:
        super().__init__()
        check_new_keywords(spec := msgspec.convert(topic, TopicSpec))
        self._how = Classification(topic=frozen(spec), job=uuid.uuid4().hex)

    def expand(self, blocks: beam.PCollection) -> beam.PCollection:
        return blocks | "Classify" >> beam.Map(classify_posts, self._how)


def classify_lazily(topic: TopicSpec, *, terms: bool) -> beam.PTransform:
    """`ClassifyPosts` for Earshot's own graphs, which ask a costly topic only about the posts that the policy sees."""
    return "Classify" >> beam.Map(classify_posts, Classification(topic=frozen(topic), terms=terms, lazy=True))


class SumRewards(beam.PTransform):
    """Work out what each account would have earned in each window, had it been followed.

    It takes classified blocks, which must be bounded or windowed by the caller, and drops duplicates within a window.
    Each dict has `window_start`, `account`, its on-topic messages of the five kinds, and its `reward`.

    >>> line = '{"id": "7", "author": "ann", "text": "A flood", "time": "2024-03-01T12:00:00Z"}'
    >>> with beam.Pipeline("FnApiRunner") as pipeline:
    ...     blocks = (pipeline | beam.Create([line]) | ParsePosts()).posts | ClassifyPosts(keywords=["flood"])
    ...     _ = blocks | SumRewards(window_seconds=900) | beam.Map(lambda row: print(row["account"], row["own_post"]))
    ann 1
    """

    def __init__(self, *, window_seconds: int, weights: Sequence[float] = Setup.weights) -> None:
        super().__init__()
        self._window_seconds, self._weights = window_seconds, weights

    def expand(self, blocks: beam.PCollection) -> beam.PCollection:
        return (
            blocks
            | "Split by window" >> beam.FlatMap(_by_window, self._window_seconds)
            | "Group" >> beam.GroupByKey()
            | "Sum" >> beam.FlatMap(_sum, self._window_seconds, self._weights)
        )


def _size(record: Any) -> int:
    return len(record[0] or b"") + len(record[1] or b"")


def _parse(records: list[Any]) -> Iterator[Any]:
    builder = BlockBuilder()
    builder.read(range(len(records)), [record.encode() if isinstance(record, str) else record for record in records])
    block = builder.block(lambda _: "input")
    for name in _OTHER_OUTPUTS:
        Metrics.counter("earshot", name).inc(len(getattr(block, name)))
        yield from (_tagged(name, item) for item in getattr(block, name))
    Metrics.counter("earshot", "skipped").inc(block.skipped)
    Metrics.counter("earshot", "posts").inc(len(block.posts))
    yield block.posts


def _tagged(name: str, item: tuple[Any, ...]) -> beam.TaggedOutput:
    return beam.TaggedOutput(name, item[:2] if isinstance(item, Deletion) else item)  # callers unpack (id, account)


def _parse_sealed(records: list[Any]) -> Iterator[Any]:
    yield (block := parse_batch(records))
    notices = Arrivals.of(block).notices
    notes = notices.notes
    rejected = [*notices.strays, *(note.rejected for note in notes if note.rejected)]
    yield from (beam.TaggedOutput("rejected", record) for record in rejected)
    yield from (_tagged("deletions", deletion) for note in notes for deletion in note.deletions)
    yield from (beam.TaggedOutput("losses", loss) for note in notes for loss in note.losses)


def _by_window(block: pa.Table, window_seconds: int) -> Iterator[tuple[int, Any]]:
    block = with_windows(block, window_seconds)
    windows = block["window"].to_numpy()
    return ((window, block.filter(windows == window)) for window in np.unique(windows).tolist())


def _sum(group: tuple[int, Iterable[Any]], window_seconds: int, weights: Sequence[float]) -> Iterator[dict[str, Any]]:
    window, blocks = group
    messages = Messages(without_copies(pa.concat_tables(blocks)))
    sums = sum_per_account(messages, np.arange(len(messages)), messages.table["on_topic"].to_numpy())
    start = datetime.fromtimestamp(window * window_seconds, UTC)
    for account, counts, reward in zip(sums.accounts, sums.on_topic, rewards_of(sums, "topic", weights), strict=True):
        kinds = dict(zip(MESSAGE_KINDS, counts.tolist(), strict=True))
        yield {"window_start": start, "account": account, **kinds, "reward": float(reward)}


class ChooseAccounts(beam.PTransform):
    """Run the bandit on classified blocks, and give each window's `window_start` and `accounts` to follow, as a dict.

    Bounded input may be in any order, and gives the sets that `earshot replay` would choose. With `sealed=True` the
    blocks come from `ParsePosts(sealed=True)`, and each set is given as soon as the window before it is sealed.
    Other keywords are fields of `policy_state.Rules`, such as `policy` and `seed`.

    >>> line = '{"id": "7", "author": "ann", "text": "A flood", "time": "2024-03-01T12:00:00Z"}'
    >>> with beam.Pipeline("FnApiRunner") as pipeline:
    ...     blocks = (pipeline | beam.Create([line]) | ParsePosts()).posts | ClassifyPosts(keywords=["flood"])
    ...     _ = blocks | ChooseAccounts(k=1, seeds=["ann"]) | beam.Map(lambda row: print(row["accounts"]))
    ['ann']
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
        self._window_seconds = window_seconds

    def expand(self, blocks: beam.PCollection) -> beam.PCollection:
        blocks = blocks | "Sort" >> self._sort if self._sort else blocks
        # Not a step within this one, since runners find the stored state by the steps' names.
        return Choose(self._chooser).expand(blocks).chosen | "As dicts" >> beam.Map(_as_dict, self._window_seconds)


class Choose(beam.PTransform):
    """Sorted or sealed blocks -> the follow sets, `.chosen`, and the run's `.rows`. Earshot's own graphs use it."""

    def __init__(self, chooser: RecordedChooser | SealedChooser) -> None:
        super().__init__()
        self._chooser = chooser

    def expand(self, blocks: beam.PCollection) -> Any:
        # One key, because each choice depends on the one before.
        keyed = blocks | "Key" >> beam.Map(lambda block: (b"policy", block)).with_output_types(tuple[bytes, pa.Table])
        return keyed | "Policy" >> beam.ParDo(ChooseFn(self._chooser)).with_outputs("rows", main="chosen")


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
