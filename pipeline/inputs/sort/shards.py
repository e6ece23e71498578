"""Cut the spilled posts into shards of consecutive windows, each small enough for memory."""

from collections import defaultdict
from collections.abc import Iterable
from dataclasses import dataclass
from datetime import UTC, datetime
from itertools import pairwise

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from pipeline.inputs.pieces import require_posts
from pipeline.inputs.sort import corrections, scratch
from pipeline.inputs.sort.job import SortJob
from pipeline.inputs.sort.spill import Receipt, spill_piece
from policy_state.errors import EarshotError
from transforms.posts import Block

MAX_WINDOWS = 1_000_000


@dataclass(frozen=True)
class Shard:
    """The windows from `start` up to `stop`, and the record batches of each block that may hold them."""

    start: int
    stop: int
    batches: dict[str, list[int]]


@dataclass(frozen=True)
class SortedInput:
    """The whole input, as read."""

    shards: list[Shard]
    posts: int  # within the period, duplicates included
    outside: int
    rest: Block

    @property
    def first_window(self) -> int:
        return self.shards[0].start

    @property
    def last_window(self) -> int:
        return self.shards[-1].stop - 1


def lay_out(job: SortJob, unordered: Iterable[Receipt]) -> SortedInput:
    receipts = sorted(unordered, key=lambda receipt: receipt.piece)
    _require_posts_in_each_file(job, receipts)
    blocks = [block for receipt in receipts for block in receipt.blocks]
    if not blocks:
        raise EarshotError("No post lies between --since and --until.")
    firsts = np.concatenate([block.firsts for block in blocks])
    sizes = np.concatenate([block.sizes for block in blocks])
    first, last = int(firsts.min()), max(int(block.lasts[-1]) for block in blocks)
    _require_few_enough_windows(first, last, job.window_seconds)

    # The batches' first windows are a sample of the posts', so equal shares of them make shards of equal size.
    order = np.argsort(firsts, kind="stable")
    shard_of_batch = (np.cumsum(sizes[order]) - sizes[order]) // job.reading.batch_size
    starts = np.unique(firsts[order][np.unique(shard_of_batch, return_index=True)[1]]).tolist()
    shards = []
    for start, stop in pairwise([*starts, last + 1]):
        overlaps = {block.name: np.flatnonzero((block.firsts < stop) & (block.lasts >= start)) for block in blocks}
        shards.append(Shard(start, stop, {name: found.tolist() for name, found in overlaps.items() if len(found)}))
    outside = sum(receipt.outside for receipt in receipts)
    return SortedInput(shards, int(sizes.sum()), outside, Block.join(receipt.rest for receipt in receipts))


def put_in_order(job: SortJob) -> SortedInput:
    """The reading stages in this process, without Beam."""
    layout = lay_out(job, [spill_piece(job, index) for index in range(len(job.pieces))])
    for bucket in range(job.buckets):
        corrections.find_corrections(job, bucket)
    return layout


def load_shard(job: SortJob, shard: Shard) -> pa.Table:
    """Its posts in no particular order. Duplicates within a window are still there."""
    inside = (pc.field("window") >= shard.start) & (pc.field("window") < shard.stop)
    parts = [scratch.read_table(job.path("blocks", name), batches) for name, batches in shard.batches.items()]
    return corrections.corrected(job, pa.concat_tables(parts).filter(inside), shard.start, shard.stop)


def _require_posts_in_each_file(job: SortJob, receipts: list[Receipt]) -> None:
    by_file = defaultdict(list)
    for receipt in receipts:
        by_file[job.pieces[receipt.piece].name].append(receipt)
    for name, own in by_file.items():
        require_posts(name, sum(receipt.posts for receipt in own), Block.join(receipt.rest for receipt in own))


def _require_few_enough_windows(first: int, last: int, window_seconds: int) -> None:
    if (count := last - first + 1) > MAX_WINDOWS:
        since, until = (f"{datetime.fromtimestamp(w * window_seconds, UTC):%Y-%m-%d}" for w in (first, last))
        raise EarshotError(
            f"The posts run from {since} to {until}, which makes {count:,} windows; the limit is {MAX_WINDOWS:,}. "
            "Use a longer --window, or leave stray dates out with --since and --until."
        )
