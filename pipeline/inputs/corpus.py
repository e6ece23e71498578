"""Recorded posts as a body of text, in which order and windows do not matter."""

import hashlib
import logging
from collections.abc import Iterator, Sequence

import numpy as np
import pyarrow as pa

from pipeline.config.reading import ReadOptions
from pipeline.inputs.pieces import read_blocks
from policy_state.arrays import Hashes, no_hashes
from transforms.posts import topic_text

log = logging.getLogger(__name__)


def distinct_posts(paths: Sequence[str], options: ReadOptions) -> Iterator[pa.Table]:
    """The first copy of each post, with the column `key`: a hash of its id. What is left out is logged."""
    seen = no_hashes()
    duplicates = rejected = 0
    for block in read_blocks(paths, options):
        keys, rows = np.unique(_keys(block.posts["id"].to_pylist()), return_index=True)
        places = np.searchsorted(seen, keys)
        new = places == np.searchsorted(seen, keys, side="right")
        seen = np.insert(seen, places[new], keys[new])
        duplicates += len(block.posts) - int(new.sum())
        rejected += len(block.rejected)
        yield block.posts.take(rows[new]).append_column("key", pa.array(keys[new]))
    if duplicates or rejected:
        log.warning("Left out %d duplicates and %d unusable records; see `earshot inspect`", duplicates, rejected)


def sample_posts(paths: Sequence[str], options: ReadOptions, limit: int) -> tuple[pa.Table, int]:
    """At most `limit` posts in a random order that is the same every time, and the number of posts in all.

    The table has `author`, and as `text` all that a topic is shown of the post.
    """
    sample = pa.schema({"key": pa.uint64(), "author": pa.string(), "text": pa.string()}).empty_table()
    total = 0
    for posts in distinct_posts(paths, options):
        total += len(posts)
        sample = pa.concat_tables(
            [sample, pa.table([posts["key"], posts["author"], topic_text(posts)], schema=sample.schema)]
        )
        sample = sample.take(np.argsort(sample["key"].to_numpy(), kind="stable")[:limit])
    return sample.drop_columns("key"), total


def _keys(ids: list[str]) -> Hashes:
    return np.frombuffer(b"".join(hashlib.blake2b(id_.encode(), digest_size=8).digest() for id_ in ids), "<u8")
