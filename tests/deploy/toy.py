"""A small streaming job with the live graph's shape: read, batch by bundle, keep state, write.

Run as `python -m tests.deploy.toy KAFKA_JSON STUDY SINCE_MS [BEAM_OPTION...]`. For each record it answers with the
record's value and the number of records seen so far.
"""

import logging
import subprocess
import sys
import time
from contextlib import closing, contextmanager

import apache_beam as beam
import msgspec
import psutil
from apache_beam.transforms.userstate import ReadModifyWriteStateSpec
from apache_beam.transforms.window import GlobalWindows

from pipeline.broker.clients import consumer, producer
from pipeline.broker.topics import Topics
from pipeline.config.kafka import KafkaSettings
from pipeline.runners import open_runner
from policy_state.errors import EarshotError
from tests.support import ROOT


class Batch(beam.DoFn):
    def start_bundle(self):
        self.values = []

    def process(self, record):
        self.values.append(record[1])

    def finish_bundle(self):
        if self.values:
            yield GlobalWindows.windowed_value_at_end_of_window((0, self.values))


class Count(beam.DoFn):
    SEEN = ReadModifyWriteStateSpec("seen", beam.coders.VarIntCoder())

    def process(self, batch, seen=beam.DoFn.StateParam(SEEN)):  # noqa: B008
        count = seen.read() or 0
        for value in batch[1]:
            if value == b"fail":
                raise EarshotError("The toy was told to fail.\nTell it something else.")
            count += 1
            if not value.startswith(b"quiet"):
                yield value, b"%d" % count
        seen.write(count)


class Toy:
    """The test's side of a running job."""

    def __init__(self, process, topics, writer, reader):
        self.process, self.topics, self.writer, self.reader = process, topics, writer, reader

    def ask(self, value, partition=0):
        self.writer.send(self.topics.posts, value, partition=partition)
        self.writer.flush(60)
        deadline = time.monotonic() + 300
        while self.process.poll() is None and time.monotonic() < deadline:
            for batch in self.reader.poll(200).values():
                for record in batch:
                    if record.key == value:
                        return int(record.value)
        raise AssertionError(f"no answer to {value}; exit status {self.process.poll()}")


@contextmanager
def running(kafka, topics, *options, since_ms=None, **popen):
    command = [sys.executable, "-m", "tests.deploy.toy", msgspec.json.encode(kafka), topics.study, str(since_ms or 0)]
    with (
        closing(producer(kafka)) as writer,
        closing(consumer(kafka, topics.results)) as reader,
        subprocess.Popen([*command, *options], cwd=ROOT, text=True, **popen) as process,
    ):
        try:
            yield Toy(process, topics, writer, reader)
        finally:
            process.kill()


def listening(pid):
    """The addresses on which a process and its descendants accept connections."""
    process = psutil.Process(pid)
    connections = [c for member in (process, *process.children(recursive=True)) for c in member.net_connections()]
    return {c.laddr.ip.removeprefix("::ffff:") for c in connections if c.status == psutil.CONN_LISTEN}


def main(kafka_json, study, since_ms, *options):
    logging.basicConfig(level=logging.ERROR, force=True)
    logging.getLogger("pipeline").setLevel(logging.WARNING)
    logging.getLogger("kafka").setLevel(logging.CRITICAL)
    kafka, topics = msgspec.json.decode(kafka_json, type=KafkaSettings), Topics(study)
    try:
        with open_runner(options, job=study, streaming=True) as runner:
            _ = (
                runner.pipeline
                | "Read" >> runner.read(kafka, topics.posts, int(since_ms) or None)
                | beam.FlatMap()
                | beam.ParDo(Batch()).with_output_types(tuple[int, list[bytes]])
                | beam.ParDo(Count())
                | "Write" >> runner.write(kafka, topics.results)
            )
            runner.run()
    except EarshotError as error:
        sys.exit(f"Error: {error}")


if __name__ == "__main__":
    main(*sys.argv[1:])
