"""The Beam streaming pipeline of a study: posts topic in; control and results topics out."""

from collections.abc import Iterator, Mapping
from functools import partial
from hashlib import sha256

import apache_beam as beam
import msgspec
import pyarrow as pa

from pipeline.broker.topics import Topics
from pipeline.config.kafka import KafkaSettings
from pipeline.config.study import Study
from pipeline.runners import Runner
from pipeline.runners.base import KeyValue
from pipeline.store.checkpoints import load_checkpoint, save_checkpoint
from pipeline.store.tables import conform
from policy_state.errors import EarshotError
from transforms import ipc
from transforms.beam.steps import Choose, classify_lazily, parse_batch
from transforms.classify.analyser import Analyser
from transforms.loop import Loop
from transforms.windows.orders import in_run
from transforms.windows.sealed import ClosedRows, SealedChooser
from transforms.windows.state import Chosen, LoopKeeper
from transforms.windows.wire import Control, Result, WindowStats


def add_live_loop(runner: Runner, study: Study, kafka: KafkaSettings, start: Loop) -> None:
    """The labels are stable, because Flink and Dataflow match stored state to transforms by name."""
    topics = Topics(study.name)
    batches = runner.pipeline | "Read posts" >> runner.read(kafka, topics.posts, start.sealed_at or None)
    classify = classify_lazily(in_run(start.orders.topic or study.topic, study.out), terms=bool(start.rules.dimensions))
    choose = "ChooseAccounts" >> Choose(chooser_for(study.out, keep_matches=study.keep_matches))
    closed = batches | "Parse" >> beam.Map(parse_batch) | classify | choose

    control = closed.chosen | "Control" >> beam.Map(control_record, study.name).with_output_types(KeyValue)
    results = beam.FlatMap(result_records, study.name, kafka.max_message_bytes).with_output_types(KeyValue)
    _ = control | "Write control" >> runner.write(kafka, topics.control)
    plain = msgspec.structs.replace(kafka, compression="none")  # the tables are compressed already
    _ = closed.rows | "Results" >> results | "Write results" >> runner.write(plain, topics.results)


def chooser_for(run: str, *, keep_matches: bool = False) -> SealedChooser:
    """A chooser that starts from a run's oldest checkpoint, and leaves newer ones there."""
    keeper = LoopKeeper(partial(_resume, run), partial(save_checkpoint, run))
    return SealedChooser(keeper, keep_matches=keep_matches, run=run)


def control_record(chosen: Chosen, study: str) -> KeyValue:
    control = Control(run=study, window=chosen.window, accounts=chosen.accounts, amendment=chosen.amendment)
    return study.encode(), msgspec.json.encode(control)


def result_records(rows: ClosedRows, study: str, max_message_bytes: int) -> Iterator[KeyValue]:
    tables = {name: conform(name, table) for name, table in rows.tables.items() if len(table)}
    for result in results_of(study, rows.window, rows.outcome, tables, max_message_bytes):
        yield study.encode(), msgspec.json.encode(result)


def _resume(run: str, analyser: Analyser) -> Loop:
    if (loop := load_checkpoint(run)) is None:
        raise EarshotError(f"The pipeline's workers find no state in {run}. They must all reach that folder.")
    return loop


def results_of(
    run: str, window: int | None, outcome: WindowStats, tables: Mapping[str, pa.Table], max_message_bytes: int
) -> list[Result]:
    """Cut a window's tables into messages that fit the results topic."""
    room = max_message_bytes * 2 // 3  # base64 adds a third, and the rest of the message a little
    parts: list[dict[str, bytes]] = [{}]
    for name, table in tables.items():
        for encoded in _slices(table, room):
            if name in parts[-1] or (parts[-1] and sum(map(len, parts[-1].values())) + len(encoded) > room):
                parts.append({})
            parts[-1][name] = encoded
    attempt = sha256(msgspec.msgpack.encode(parts)).hexdigest()[:16]
    return [
        Result(run=run, window=window, attempt=attempt, part=index, parts=len(parts), outcome=outcome, tables=part)
        for index, part in enumerate(parts)
    ]


def _slices(table: pa.Table, room: int) -> Iterator[bytes]:
    """The table, encoded in pieces that fit. One that is far too large is halved without trying."""
    if table.nbytes <= 3 * room or len(table) == 1:
        encoded = ipc.to_bytes(table)
        if len(encoded) <= room or len(table) == 1:
            yield encoded
            return
    yield from _slices(table.slice(0, len(table) // 2), room)
    yield from _slices(table.slice(len(table) // 2), room)
