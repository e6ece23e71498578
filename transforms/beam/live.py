"""The live loop as one transform, between a Kafka source and two Kafka sinks."""

from collections.abc import Iterator

import apache_beam as beam
from apache_beam.metrics import Metrics
from apache_beam.transforms.window import GlobalWindows
from apache_beam.utils.windowed_value import WindowedValue

from transforms.beam.policy import CONTROL, RESULTS, PolicyFn
from transforms.classify.analyser import load_analyser
from transforms.classify.spec import TopicSpec
from transforms.windows.arrivals import parse_arrivals

Record = tuple[bytes, bytes]

_BATCH_BYTES = 2 << 20  # a batch becomes one cell of state


class CloseWindows(beam.PTransform):
    """Records of the posts topic -> {CONTROL: records, RESULTS: records}."""

    def __init__(self, study: str, run: str, topic: TopicSpec, *, terms: bool) -> None:
        super().__init__()
        self._parse, self._policy = _ParseFn(topic, terms), PolicyFn(study, run, topic)

    def expand(self, records: beam.PCollection) -> dict[str, beam.PCollection]:
        batches = records | "Parse and classify" >> beam.ParDo(self._parse).with_output_types(Record)
        outputs = batches | "Policy" >> beam.ParDo(self._policy).with_outputs(CONTROL, RESULTS)
        # Tagged outputs carry no type, and Java's KafkaIO needs to be told that these are pairs of bytes.
        return {
            tag: outputs[tag] | f"Type {tag}" >> beam.Map(lambda record: record).with_output_types(Record)
            for tag in (CONTROL, RESULTS)
        }


class _ParseFn(beam.DoFn):
    """Batches within a bundle and keeps the order, so that a seal never overtakes its partition's records."""

    def __init__(self, topic: TopicSpec, terms: bool) -> None:
        self._topic, self._terms = topic, terms

    def start_bundle(self) -> None:
        self._records: list[Record] = []
        self._size = 0

    def process(self, record: Record) -> Iterator[WindowedValue]:
        self._records.append(record)
        self._size += len(record[0] or b"") + len(record[1] or b"")
        if self._size >= _BATCH_BYTES:
            yield self._flush()

    def finish_bundle(self) -> Iterator[WindowedValue]:
        if self._records:
            yield self._flush()

    def _flush(self) -> WindowedValue:
        arrivals = parse_arrivals(self._records, load_analyser(self._topic), terms=self._terms)
        Metrics.counter("earshot", "records").inc(len(self._records))
        self.start_bundle()
        return GlobalWindows.windowed_value((b"policy", arrivals.to_bytes()))
