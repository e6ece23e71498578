"""Read each piece of the input once, and spill its posts to disk sorted by window."""

from dataclasses import dataclass, field

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from pipeline.inputs.pieces import read_piece
from pipeline.inputs.sort import corrections, scratch
from pipeline.inputs.sort.job import SortJob
from pipeline.store.tables import table_of
from policy_state.arrays import Ints
from transforms.featurise import with_windows
from transforms.posts import Block

BATCH_ROWS = 2048  # the unit that a shard reads; small, so that shuffled input is not read many times over
_REJECTS_TO_EXPLAIN = 20


@dataclass(frozen=True)
class Spilled:
    """One block on disk, with the first window, last window and size of each of its record batches."""

    name: str
    firsts: Ints
    lasts: Ints
    sizes: Ints


@dataclass
class Receipt:
    """What one piece held."""

    piece: int
    blocks: list[Spilled] = field(default_factory=list)
    posts: int = 0
    outside: int = 0
    rest: Block = field(default_factory=Block)  # deletions, losses, the skipped, and only the first few rejects


def spill_piece(job: SortJob, index: int) -> Receipt:
    receipt = Receipt(index)
    for number, block in enumerate(read_piece(job.pieces[index], job.reading.batch_size)):
        name = f"{index:06d}-{number:06d}"
        posts = _within_period(job, block.posts)
        receipt.posts += len(block.posts)
        receipt.outside += len(block.posts) - len(posts)
        if len(posts):
            receipt.blocks.append(_spill(job, name, with_windows(posts, job.window_seconds)))
        if block.rejected:
            scratch.write_table(job.path("rejected", name), table_of("rejected", block.rejected))
        receipt.rest.rejected += block.rejected[: _REJECTS_TO_EXPLAIN - len(receipt.rest.rejected)]
        receipt.rest.deletions += block.deletions
        receipt.rest.losses += block.losses
        receipt.rest.skipped += block.skipped
    job.mark("reading", job.pieces[index].size / max(job.size, 1))
    return receipt


def _within_period(job: SortJob, posts: pa.Table) -> pa.Table:
    since, until = job.reading.period()
    if since:
        posts = posts.filter(pc.field("time") >= since)
    return posts.filter(pc.field("time") < until) if until else posts


def _spill(job: SortJob, name: str, posts: pa.Table) -> Spilled:
    windows = posts["window"].to_numpy()
    if (np.diff(windows) < 0).any():
        order = np.argsort(windows, kind="stable")
        posts, windows = posts.take(order), windows[order]
    posts = posts.combine_chunks()
    scratch.write_batches(job.path("blocks", name), posts.schema, posts.to_batches(BATCH_ROWS))
    corrections.index_block(job, name, posts)
    starts = np.arange(0, len(posts), BATCH_ROWS)
    ends = np.minimum(starts + BATCH_ROWS, len(posts))
    return Spilled(name, windows[starts], windows[ends - 1], ends - starts)
