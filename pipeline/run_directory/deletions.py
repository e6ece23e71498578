"""Apply the platform's deletions to the stored posts."""

import pyarrow as pa
import pyarrow.compute as pc

from pipeline.run_directory.store import RunDirectory


def apply_deletions(run: RunDirectory, deletions: pa.Table) -> None:
    """Remove deleted posts, deleted accounts' posts, and the reposts that carry their text."""
    if not len(deletions):
        return
    ids = deletions["id"].drop_null().combine_chunks()
    accounts = deletions.filter(pc.field("id").is_null())["account"].drop_null().combine_chunks()
    reposts_one = (pc.field("kind") == "repost") & pc.field("target").isin(accounts)
    deleted = (
        pc.field("id").isin(ids) | pc.field("original").isin(ids) | pc.field("author").isin(accounts) | reposts_one
    )
    for part in run.parts("posts"):
        if len(run.read_part("posts", part, ["id", "original", "author", "kind", "target"]).filter(deleted)):
            run.write_part("posts", part, run.read_part("posts", part).filter(~deleted))
