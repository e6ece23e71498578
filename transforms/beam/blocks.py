"""Earshot's transforms for a pipeline of your own. Posts move as blocks: Arrow tables of the canonical columns."""

from collections.abc import Iterable, Iterator, Sequence
from datetime import UTC, datetime
from typing import Any

import apache_beam as beam
import msgspec
import numpy as np
import pyarrow as pa
from apache_beam.metrics import Metrics

from policy_state.feedback import MESSAGE_KINDS
from policy_state.policy import Setup
from transforms.classify.analyser import load_analyser
from transforms.classify.spec import TopicSpec
from transforms.featurise import distinct, with_windows
from transforms.messages import Messages
from transforms.parse.records import Unusable, parse_record
from transforms.posts import Post, post_table
from transforms.rewards import sum_per_account, topic_rewards
from transforms.windows.arrivals import reject


class ParsePosts(beam.PTransform):
    """JSON records, as bytes or str -> `.posts`, blocks, and `.rejected`, (place, reason, record) tuples."""

    def expand(self, records: beam.PCollection) -> Any:
        batches = records | "Batch" >> beam.BatchElements(min_batch_size=1000, max_batch_size=10_000)
        return batches | "Parse" >> beam.FlatMap(_parse).with_outputs("rejected", main="posts")


class ClassifyPosts(beam.PTransform):
    """Blocks -> blocks with `on_topic`. The arguments are a study file's topic settings, such as `keywords`."""

    def __init__(self, **topic: Any) -> None:
        super().__init__()
        self._topic = msgspec.convert(topic, TopicSpec)

    def expand(self, blocks: beam.PCollection) -> beam.PCollection:
        return blocks | "Classify" >> beam.Map(_classify, self._topic)


class SumRewards(beam.PTransform):
    """Classified blocks -> a dict per window and account: its on-topic messages of the five kinds, and its reward.

    Duplicates within a window are dropped. The input must be bounded, or windowed by the caller.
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


def _parse(records: list[Any]) -> Iterator[Any]:
    posts = []
    for record in records:
        raw = record.encode() if isinstance(record, str) else record
        try:
            found = [item for item in parse_record(raw) if isinstance(item, Post)]
        except Unusable as error:
            Metrics.counter("earshot", "rejected").inc()
            yield beam.TaggedOutput("rejected", reject("input", str(error), raw))
            continue
        posts += found
        if not found:
            Metrics.counter("earshot", "skipped").inc()
    Metrics.counter("earshot", "posts").inc(len(posts))
    yield post_table(posts)


def _classify(block: pa.Table, topic: TopicSpec) -> pa.Table:
    on_topic, _ = load_analyser(topic).analyse(block["text"].combine_chunks())
    return block.append_column("on_topic", pa.array(on_topic, pa.bool_()))


def _by_window(block: pa.Table, window_seconds: int) -> Iterator[tuple[int, Any]]:
    block = with_windows(block, window_seconds)
    windows = block["window"].to_numpy()
    return ((window, block.filter(windows == window)) for window in np.unique(windows).tolist())


def _sum(group: tuple[int, Iterable[Any]], window_seconds: int, weights: Sequence[float]) -> Iterator[dict[str, Any]]:
    window, blocks = group
    messages = Messages(distinct(pa.concat_tables(blocks)))
    sums = sum_per_account(messages, np.arange(len(messages)), messages.table["on_topic"].to_numpy())
    start = datetime.fromtimestamp(window * window_seconds, UTC)
    for account, counts, reward in zip(
        sums.accounts, sums.on_topic, topic_rewards(sums.on_topic, weights), strict=True
    ):
        kinds = dict(zip(MESSAGE_KINDS, counts.tolist(), strict=True))
        yield {"window_start": start, "account": account, **kinds, "reward": float(reward)}
