"""How an export's cost grows with its posts, and with the accounts that ask not to be shown.

python benchmarks/withholding.py
"""

import random
import tempfile
import time
from itertools import product

import pyarrow as pa

from pipeline.config.settings import Settings
from pipeline.results.export import Exported, write_export
from pipeline.results.snapshot import Snapshot
from pipeline.store.run import RunDirectory, new_summary
from transforms.posts import NOT_IN_PUBLIC


def seconds_to_export(opted_out: int, posts: int, folder: str) -> float:
    """A tenth of the posts are by accounts that opt out, and a fiftieth mention one."""
    rng = random.Random(0)
    ids = [f"did:plc:{rng.randbytes(12).hex()}" for _ in range(opted_out)]
    handles = [f"{rng.randbytes(5).hex()}.bsky.social" for _ in ids]
    words = [rng.randbytes(3).hex() for _ in range(5000)]
    authors = [rng.choice(ids) if number % 10 == 0 else f"did:plc:shown{number % 5000}" for number in range(posts)]
    mentions = [f"@{rng.choice(handles)}" if number % 50 == 1 else "" for number in range(posts)]
    rows = {
        "id": [f"at://{author}/app.bsky.feed.post/{number}" for number, author in enumerate(authors)],
        "author": authors,
        "text": [" ".join([*rng.choices(words, k=25), mention]) for mention in mentions],
        "kind": ["post"] * posts,
    }
    profiles = {"account": ids, "handle": handles, "labels": [[NOT_IN_PUBLIC]] * opted_out}
    run = RunDirectory(f"{folder}/run")
    run.create(new_summary(Settings.of(keywords=["flood"]), "replay", "withholding"))
    run.append("rows", {"posts": pa.table(rows), "profiles": pa.table(profiles)})
    began = time.process_time()
    write_export(Exported(Snapshot.of(run)), "csv", f"{folder}/out")
    return time.process_time() - began


if __name__ == "__main__":
    for opted_out, posts in product([12_000, 1_000_000], [30_000, 120_000]):
        with tempfile.TemporaryDirectory() as folder:
            print(
                f"{opted_out:>9,} opted out, {posts:>7,} posts: {seconds_to_export(opted_out, posts, folder):.1f} CPU s"
            )
