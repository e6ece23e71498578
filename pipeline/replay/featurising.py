"""Share the shards out among workers, one of which also plays them in order as they become ready.

A worker claims a shard with an empty file. Claims only save work: if two race, both write the same result, and
nobody ever waits for another worker, who may not have been started or may have died.
"""

from collections.abc import Iterator
from dataclasses import dataclass

from pipeline.inputs.sort import scratch
from pipeline.inputs.sort.job import SortJob
from pipeline.inputs.sort.shards import Shard, SortedInput, load_shard
from pipeline.store import files
from transforms.classify.analyser import load_analyser
from transforms.classify.spec import TopicSpec
from transforms.featurise import analysed, distinct
from transforms.messages import Messages


@dataclass(frozen=True, kw_only=True)
class Featuriser:
    job: SortJob
    topic: TopicSpec
    terms: bool

    def work_from(self, layout: SortedInput, first: int) -> None:
        """Featurise every unclaimed shard from `first` on, unless another worker is already passing that way."""
        if not files.exists(self._claim_path(layout.shards[first])):
            for shard in self._claimed(layout.shards[first:]):
                self._featurise(layout, shard)

    def in_order(self, layout: SortedInput) -> Iterator[Shard]:
        """Each shard, once it is featurised. While the next is in other hands, this takes on a later one."""
        unclaimed = self._claimed(layout.shards)
        for shard in layout.shards:
            while not files.exists(featurised_path(self.job, shard)):
                self._featurise(layout, next(unclaimed, shard))
            yield shard

    def _claimed(self, shards: list[Shard]) -> Iterator[Shard]:
        for shard in shards:
            if not files.exists(path := self._claim_path(shard)):
                files.write(path, b"", durable=False)
                yield shard

    def _claim_path(self, shard: Shard) -> str:
        return self.job.path("claims", str(shard.start))

    def _featurise(self, layout: SortedInput, shard: Shard) -> None:
        posts = analysed(distinct(load_shard(self.job, shard)), load_analyser(self.topic), terms=self.terms)
        scratch.write_table(featurised_path(self.job, shard), posts)
        self.job.mark("classifying", 1 / len(layout.shards))


def featurised_path(job: SortJob, shard: Shard) -> str:
    return job.path("featurised", str(shard.start))


def read_messages(job: SortJob, shard: Shard) -> Messages:
    return Messages(scratch.read_table(featurised_path(job, shard)))
