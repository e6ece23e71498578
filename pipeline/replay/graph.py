"""The Beam batch pipeline of a replay. Posts stay in the scratch folder; only their descriptions pass between steps.

pieces -> spill -> lay out -> corrections -> featurise shards -> play in order
"""

from collections.abc import Iterator, Sequence

import apache_beam as beam
from apache_beam.metrics import Metrics
from apache_beam.pvalue import AsList

from pipeline.replay.corrections import find_corrections
from pipeline.replay.job import Job
from pipeline.replay.shards import Layout, Shard, featurise_shard, lay_out
from pipeline.replay.spill import Receipt, spill_piece
from pipeline.replay.writing import describe_input, write_run
from pipeline.run_directory.store import RunDirectory
from pipeline.run_directory.summary import Input
from pipeline.settings import Settings
from transforms.topics.spec import TopicSpec


def add_featurising(pipeline: beam.Pipeline, job: Job, topic: TopicSpec, *, terms: bool) -> beam.PCollection:
    """Gives the one `Layout`, once every shard is featurised."""
    receipts = pipeline | "Pieces" >> beam.Create(range(len(job.pieces))) | "Spill" >> beam.Map(_spill, job)
    layout = receipts | "Gather" >> beam.combiners.ToList() | "Lay out" >> beam.Map(lambda all_: lay_out(job, all_))
    corrected = (
        layout
        | "Buckets" >> beam.FlatMap(lambda _: range(job.buckets))
        | "Spread buckets" >> beam.Reshuffle()
        | "Find corrections" >> beam.Map(lambda bucket: find_corrections(job, bucket))
    )
    featurised = (
        layout
        | "Shards" >> beam.FlatMap(_shards, AsList(corrected))
        | "Spread shards" >> beam.Reshuffle()
        | "Featurise"
        >> beam.MapTuple(lambda shard, share: featurise_shard(job, shard, topic, terms=terms, share=share))
    )
    return layout | "Await shards" >> beam.Map(lambda whole, _: whole, AsList(featurised))


def add_playing(
    layout: beam.PCollection, job: Job, settings: Settings, seeds: Sequence[str], run: RunDirectory
) -> None:
    def play(whole: Layout, inputs: list[Input]) -> None:
        write_run(job, whole, settings, seeds, inputs, run)

    one_per_file = list({piece.path: piece for piece in job.pieces}.values())
    inputs = layout.pipeline | "Files" >> beam.Create(one_per_file) | "Checksum" >> beam.Map(describe_input)
    _ = layout | "Play" >> beam.Map(play, AsList(inputs))


def _spill(index: int, job: Job) -> Receipt:
    receipt = spill_piece(job, index)
    Metrics.counter("earshot", "posts_read").inc(receipt.posts)
    return receipt


def _shards(layout: Layout, _corrected: list[None]) -> Iterator[tuple[Shard, float]]:
    return ((shard, 1 / len(layout.shards)) for shard in layout.shards)
