"""The Beam streaming pipeline of a study: posts topic in; control and results topics out."""

from pipeline.broker.topics import Topics
from pipeline.config.kafka import KafkaSettings
from pipeline.config.study import Study
from pipeline.runners import Runner
from transforms.beam.live import CloseWindows
from transforms.beam.policy import CONTROL, RESULTS
from transforms.classify.spec import TopicSpec
from transforms.loop import Loop


def add_live_loop(runner: Runner, study: Study, kafka: KafkaSettings, start: Loop) -> None:
    """The labels are stable, because Flink and Dataflow match stored state to transforms by name."""
    topics = Topics(study.name)
    topic = TopicSpec(**{name: getattr(study, name) for name in TopicSpec.__struct_fields__})
    records = runner.pipeline | "Read posts" >> runner.read(kafka, topics.posts, start.sealed_at or None)
    closed = records | "Close windows" >> CloseWindows(study.name, study.out, topic, terms=bool(start.rules.dimensions))
    _ = closed[CONTROL] | "Write control" >> runner.write(kafka, topics.control)
    _ = closed[RESULTS] | "Write results" >> runner.write(kafka, topics.results)
