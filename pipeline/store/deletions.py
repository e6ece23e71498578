"""Apply the platform's deletions to the stored posts."""

import pyarrow as pa
import pyarrow.compute as pc

from pipeline.store.run import RunDirectory
from pipeline.store.summary import Summary
from pipeline.store.tables import TABLES


def deleted_by(deletions: pa.Table) -> pc.Expression:
    """Picks deleted posts, deleted accounts' posts, and the reposts that carry their text."""
    ids = deletions["id"].drop_null().combine_chunks()
    accounts = deletions.filter(pc.field("id").is_null())["account"].drop_null().combine_chunks()
    reposts_one = (pc.field("kind") == "repost") & pc.field("target").isin(accounts)
    return pc.field("id").isin(ids) | pc.field("original").isin(ids) | pc.field("author").isin(accounts) | reposts_one


def pending_deletions(run: RunDirectory, summary: Summary) -> pa.Table:
    """Those that posts/ may not reflect yet, which whatever shows or exports posts must apply itself."""
    applied = summary.progress.deletions_applied if summary.progress else ""
    parts = [part for part in run.parts("deletions") if part > applied]
    return pa.concat_tables([TABLES["deletions"].empty_table(), *(run.read_part("deletions", part) for part in parts)])


def apply_deletions(run: RunDirectory, deletions: pa.Table) -> None:
    if not len(deletions):
        return
    deleted = deleted_by(deletions)
    for part in run.parts("posts"):
        if len(run.read_part("posts", part, ["id", "original", "author", "kind", "target"]).filter(deleted)):
            run.write_part("posts", part, run.read_part("posts", part).filter(~deleted))
