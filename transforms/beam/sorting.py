"""Put bounded input in window order, with the plain functions of `transforms.windows.sorting` as Beam's steps."""

import pickle
from collections.abc import Callable, Iterable, Sequence
from typing import Any

import apache_beam as beam
import pyarrow as pa
from apache_beam.pvalue import AsSingleton

from transforms.windows.sorting import SPAN_POSTS, Outline, Span, as_span, by_id, by_span, reconciled


class BlockCoder(beam.coders.Coder):
    """Pickles as Beam would, but finds an element's size without doing so.

    Beam measures the first few elements that leave each step, even where nothing has to be encoded. Blocks are few and
    large, so that would copy most of a recording at every step.
    """

    def encode(self, value: Any) -> bytes:
        return pickle.dumps(value, protocol=5)

    def decode(self, encoded: bytes) -> Any:
        return pickle.loads(encoded)

    def estimate_size(self, value: Any) -> int:
        buffers: list[pickle.PickleBuffer] = []
        rest = pickle.dumps(value, protocol=5, buffer_callback=buffers.append)
        return len(rest) + sum(buffer.raw().nbytes for buffer in buffers)


beam.coders.registry.register_coder(pa.Table, BlockCoder)  # for each step that declares its output to be one


class Gather(beam.PTransform):
    """Bounded input -> one element, `whole` of the `part` of each; none if there was no input.

    `CombineGlobally` would do the same with ten steps, and each step adds to the start-up of every replay.
    """

    def __init__(self, part: Callable[[Any], Any], whole: Callable[[Any], Any]) -> None:
        super().__init__()
        self._part, self._whole = part, whole

    def expand(self, elements: beam.PCollection) -> beam.PCollection:
        part, whole = self._part, self._whole
        parts = elements | "Part" >> beam.Map(lambda element: (0, part(element))).with_output_types(tuple[int, Any])
        return parts | beam.GroupByKey() | "Whole" >> beam.Map(lambda group: whole(group[1]))


class Shuffle(beam.PTransform):
    """Dicts -> (key, that key's values), through the runner's own shuffle, which keeps no order."""

    def __init__(self, *, in_order: bool) -> None:
        super().__init__()

    def expand(self, parts: beam.PCollection) -> beam.PCollection:
        return (
            parts | beam.FlatMap(lambda values: values.items()).with_output_types(tuple[int, Any]) | beam.GroupByKey()
        )


class SortByWindow(beam.PTransform):
    """Blocks -> one block for each span of windows, with each post once and in time order.

    `shuffle` makes the transform that groups parts. `check` may refuse the recording before any window is played.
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

        def plan(outlines: Iterable[Outline]) -> list[Span]:
            check(outline := Outline.join(outlines))
            return outline.spans(length, seeds, span_posts)

        blocks = blocks | "Skip empty" >> beam.Filter(lambda block: block.num_rows)
        planned = blocks | "Plan spans" >> Gather(lambda block: Outline.of(block, length, seeds), plan)
        spans = AsSingleton(planned, default_value=[])
        return (
            blocks
            | "Split by id" >> beam.Map(by_id, self._buckets)
            | "Group by id" >> self._shuffle(in_order=False)
            | "Reconcile" >> beam.MapTuple(lambda _, parts: reconciled(parts)).with_output_types(pa.Table)
            | "Split by span" >> beam.Map(by_span, spans, length)
            | "Group by span" >> self._shuffle(in_order=True)
            | "Sort spans"
            >> beam.Map(lambda group, known: as_span(group[0], group[1], known), spans).with_output_types(pa.Table)
        )
