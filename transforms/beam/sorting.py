"""Put bounded input in window order. The steps are the plain functions of `transforms.windows.sorting`."""

from collections.abc import Callable, Sequence
from typing import Any

import apache_beam as beam
from apache_beam.pvalue import AsSingleton

from transforms.windows.sorting import SPAN_POSTS, Outline, Span, as_span, by_id, by_span, reconciled


class Shuffle(beam.PTransform):
    """Dicts of tables -> (key, that key's tables), through the runner's own shuffle, which keeps no order."""

    def __init__(self, *, in_order: bool) -> None:
        super().__init__()

    def expand(self, parts: beam.PCollection) -> beam.PCollection:
        return (
            parts | beam.FlatMap(lambda tables: tables.items()).with_output_types(tuple[int, Any]) | beam.GroupByKey()
        )


class SortByWindow(beam.PTransform):
    """Blocks -> one block for each span of windows, with each post once and in time order.

    `shuffle` makes the transform that groups tables. `check` may refuse the recording before any window is played.
    """

    def __init__(
        self,
        window_seconds: int,
        seeds: Sequence[str],
        *,
        buckets: int = 32,
        span_posts: int = SPAN_POSTS,
        shuffle: Callable[..., beam.PTransform] = Shuffle,
        check: Callable[[Outline], None] = lambda outline: None,
    ) -> None:
        super().__init__()
        self._window_seconds, self._seeds, self._span_posts = window_seconds, list(seeds), span_posts
        self._buckets, self._shuffle, self._check = buckets, shuffle, check

    def expand(self, blocks: beam.PCollection) -> beam.PCollection:
        length, seeds, span_posts, check = self._window_seconds, self._seeds, self._span_posts, self._check

        def plan(outline: Outline) -> list[Span]:
            check(outline)
            return outline.spans(length, seeds, span_posts)

        blocks = blocks | "Skip empty" >> beam.Filter(lambda block: block.num_rows)
        spans = AsSingleton(
            blocks
            | "Outline" >> beam.Map(lambda block: Outline.of(block, length, seeds))
            | "Join outlines" >> beam.CombineGlobally(lambda outlines: Outline.join(outlines))
            | "Plan spans" >> beam.Map(plan)
        )
        return (
            blocks
            | "Split by id" >> beam.Map(by_id, self._buckets)
            | "Group by id" >> self._shuffle(in_order=False)
            | "Reconcile" >> beam.MapTuple(lambda _, parts: reconciled(parts))
            | "Split by span" >> beam.Map(lambda posts, planned: by_span(posts, planned, length), spans)
            | "Group by span" >> self._shuffle(in_order=True)
            | "Sort spans" >> beam.Map(lambda group, planned: as_span(*group, planned), spans)
        )
