"""The Beam streaming pipeline of a study: posts topic in; control and results topics out."""

from collections.abc import Iterator
from functools import partial

import apache_beam as beam
import msgspec

from pipeline.broker.topics import Topics
from pipeline.config.kafka import KafkaSettings
from pipeline.config.study import Study
from pipeline.runners import Runner
from pipeline.store.checkpoints import load_checkpoint, save_checkpoint
from pipeline.store.tables import conform
from policy_state.errors import EarshotError
from transforms.beam import ChooseAccounts, ClassifyPosts, ParsePosts
from transforms.classify.analyser import Analyser
from transforms.loop import Loop
from transforms.windows.orders import in_run
from transforms.windows.results import results_of
from transforms.windows.sealed import ClosedRows, SealedChooser
from transforms.windows.state import Chosen, LoopKeeper
from transforms.windows.wire import Control

Record = tuple[bytes, bytes]


def add_live_loop(runner: Runner, study: Study, kafka: KafkaSettings, start: Loop) -> None:
    """The labels are stable, because Flink and Dataflow match stored state to transforms by name."""
    topics = Topics(study.name)
    records = runner.pipeline | "Read posts" >> runner.read(kafka, topics.posts, start.sealed_at or None)
    classify = ClassifyPosts.for_run(in_run(start.orders.topic or study, study.out), terms=bool(start.rules.dimensions))
    choose = ChooseAccounts.for_run(chooser_for(study.out, keep_matches=study.keep_matches))
    closed = (records | ParsePosts(sealed=True)).posts | classify | choose

    control = closed.chosen | "Control" >> beam.Map(control_record, study.name).with_output_types(Record)
    results = beam.FlatMap(result_records, study.name, kafka.max_message_bytes).with_output_types(Record)
    _ = control | "Write control" >> runner.write(kafka, topics.control)
    _ = closed.rows | "Results" >> results | "Write results" >> runner.write(kafka, topics.results)


def chooser_for(run: str, *, keep_matches: bool = False) -> SealedChooser:
    """A chooser that starts from a run's oldest checkpoint, and leaves newer ones there."""
    keeper = LoopKeeper(partial(_resume, run), partial(save_checkpoint, run))
    return SealedChooser(keeper, keep_matches=keep_matches, run=run)


def control_record(chosen: Chosen, study: str) -> Record:
    control = Control(run=study, window=chosen.window, accounts=chosen.accounts, amendment=chosen.amendment)
    return study.encode(), msgspec.json.encode(control)


def result_records(rows: ClosedRows, study: str, max_message_bytes: int) -> Iterator[Record]:
    tables = {name: conform(name, table) for name, table in rows.tables.items() if len(table)}
    for result in results_of(study, rows.window, rows.outcome, tables, max_message_bytes):
        yield study.encode(), msgspec.json.encode(result)


def _resume(run: str, analyser: Analyser) -> Loop:
    if (loop := load_checkpoint(run)) is None:
        raise EarshotError(f"The pipeline's workers find no state in {run}. They must all reach that folder.")
    return loop
