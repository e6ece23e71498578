"""Write a stream shaped like the published study's: 5,000 accounts, 884 posts in each window of 100 s.

    python benchmarks/stream.py POSTS OUT.parquet|OUT.jsonl [TEXTS.parquet ...]

Texts are tiled from the given post tables, or from the demo's generator. Each account draws on one stretch of them,
sorted by author, so accounts differ in topic as real ones do. JSON lines have Twitter v1.1's shape.
"""

import sys
import time
from collections.abc import Iterator, Sequence

import msgspec
import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq

from pipeline.experiments.network import generate
from transforms.posts import KINDS, MICROSECONDS, TIMESTAMP

ACCOUNTS = 5000
POSTS_PER_SECOND = 8.84
START = 1_470_000_000
BLOCK = 100_000
TEXTS_PER_ACCOUNT = 2000


def read_texts(paths: Sequence[str]) -> pa.Array:
    tables = [pq.read_table(path, columns=["author", "text"]) for path in paths] or [generate()]
    return pa.concat_tables(tables).sort_by("author")["text"].cast(pa.string()).combine_chunks()


def blocks(posts: int, texts: pa.Array) -> Iterator[pa.Table]:
    rng = np.random.default_rng(0)
    activity = 1 / (np.arange(ACCOUNTS) + 20.0)
    activity /= activity.sum()
    names = pa.array([str(100_000_000 + number) for number in rng.permutation(ACCOUNTS)])
    stretch = rng.integers(len(texts), size=ACCOUNTS)
    for start in range(0, posts, BLOCK):
        numbers = np.arange(start, min(start + BLOCK, posts))
        authors, targets = rng.choice(ACCOUNTS, (2, len(numbers)), p=activity)
        kinds = rng.choice(len(KINDS), len(numbers), p=[0.55, 0.35, 0.1])
        voices = np.where(kinds == KINDS.index("repost"), targets, authors)
        yield pa.table(
            {
                "id": pa.array(760_000_000_000_000_000 + numbers).cast(pa.string()),
                "author": names.take(authors),
                "text": texts.take((stretch[voices] + rng.integers(TEXTS_PER_ACCOUNT, size=len(numbers))) % len(texts)),
                "time": pa.array((START + (numbers / POSTS_PER_SECOND).astype(np.int64)) * MICROSECONDS, TIMESTAMP),
                "kind": pa.array(KINDS).take(kinds),
                "target": names.take(pa.array(targets, mask=kinds == KINDS.index("post"))),
            }
        )


def tweets(block: pa.Table) -> Iterator[dict[str, object]]:
    seconds = (block["time"].cast(pa.int64()).to_numpy() // MICROSECONDS).tolist()
    for post, second in zip(block.drop_columns("time").to_pylist(), seconds, strict=True):
        tweet = {
            "created_at": time.strftime("%a %b %d %H:%M:%S +0000 %Y", time.gmtime(second)),
            "id_str": post["id"],
            "text": post["text"],
            "user": {"id_str": post["author"], "screen_name": f"u{post['author']}", "followers_count": 100},
            "in_reply_to_user_id_str": post["target"] if post["kind"] == "reply" else None,
            "lang": "en",
        }
        if post["kind"] == "repost":
            tweet["retweeted_status"] = {"id_str": "1", "text": post["text"], "user": {"id_str": post["target"]}}
            tweet["text"] = f"RT @u{post['target']}: {post['text']}"[:140]
        yield tweet


def write_stream(posts: int, path: str, texts: pa.Array) -> None:
    if path.endswith(".parquet"):
        with pq.ParquetWriter(path, next(blocks(1, texts)).schema, compression="zstd") as writer:
            for block in blocks(posts, texts):
                writer.write_table(block)
        return
    with open(path, "wb") as file:
        for block in blocks(posts, texts):
            file.write(msgspec.json.Encoder().encode_lines(tweets(block)))


if __name__ == "__main__":
    write_stream(int(sys.argv[1]), sys.argv[2], read_texts(sys.argv[3:]))
