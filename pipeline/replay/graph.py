"""The Beam batch pipeline of a replay. Posts stay in the scratch folder; only their descriptions pass between steps.

pieces -> spill -> lay out -> corrections -> featurise shards, and play them in order meanwhile
"""

from collections.abc import Callable, Iterator

import apache_beam as beam
from apache_beam.metrics import Metrics
from apache_beam.pvalue import AsList, AsSingleton

from pipeline.inputs.sort.corrections import find_corrections
from pipeline.inputs.sort.job import SortJob
from pipeline.inputs.sort.shards import Shard, SortedInput, lay_out
from pipeline.inputs.sort.spill import Receipt, spill_piece
from pipeline.replay.featurising import Featuriser

Player = Callable[[SortedInput, Iterator[Shard]], None]  # is given the featurised shards, in order


def add_replay(pipeline: beam.Pipeline, featuriser: Featuriser, play: Player) -> None:
    job = featuriser.job

    def featurise_or_play(index: int, whole: SortedInput) -> None:
        # A step of its own would start only once the last shard was featurised, and leave every other core idle.
        if index == 0:
            play(whole, featuriser.in_order(whole))
        else:
            featuriser.work_from(whole, index)

    receipts = pipeline | "Pieces" >> beam.Create(range(len(job.pieces))) | "Spill" >> beam.Map(_spill, job)
    layout = receipts | "Gather" >> beam.combiners.ToList() | "Lay out" >> beam.Map(lambda all_: lay_out(job, all_))
    corrected = (
        layout
        | "Buckets" >> beam.FlatMap(lambda _: range(job.buckets))
        | "Spread buckets" >> beam.Reshuffle()
        | "Find corrections" >> beam.Map(lambda bucket: find_corrections(job, bucket))
    )
    _ = (
        layout
        | "Shards" >> beam.FlatMap(lambda whole, _: range(len(whole.shards)), AsList(corrected))
        | "Spread shards" >> beam.Reshuffle()
        | "Featurise and play" >> beam.Map(featurise_or_play, AsSingleton(layout))
    )


def _spill(index: int, job: SortJob) -> Receipt:
    receipt = spill_piece(job, index)
    Metrics.counter("earshot", "posts_read").inc(receipt.posts)
    return receipt
