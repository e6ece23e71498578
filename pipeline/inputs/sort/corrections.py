"""The two things that need the whole input: an id seen in several windows, and a repost whose text is elsewhere.

Ids are split into buckets by checksum, and each bucket yields corrections: (id, window, text), where no text
means "drop this copy".
"""

from zlib import crc32

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from pipeline.inputs.sort import scratch
from pipeline.inputs.sort.job import SortJob
from pipeline.store import files

_CORRECTIONS = pa.schema([("id", pa.string()), ("window", pa.int64()), ("text", pa.string())])
_TEXTLESS_REPOSTS = "at://"  # only Bluesky's reposts come without their original's text


def index_block(job: SortJob, name: str, posts: pa.Table) -> None:
    _write_buckets(job, "ids", name, posts.select(["id", "window"]), "id")
    if not pc.any(is_bluesky := pc.starts_with(posts["id"], _TEXTLESS_REPOSTS)).as_py():
        return
    posts = posts.filter(is_bluesky)
    originals = posts.filter(pc.field("kind") != "repost").select(["id", "text"])
    textless = posts.filter(pc.field("original").is_valid() & (pc.field("text") == ""))
    _write_buckets(job, "originals", name, originals.rename_columns(["original", "text"]), "original")
    _write_buckets(job, "textless", name, textless.select(["id", "window", "original"]), "original")


def find_corrections(job: SortJob, bucket: int) -> None:
    found = [_CORRECTIONS.empty_table()]
    ids = _read_bucket(job, "ids", bucket)
    if ids is not None and pc.count_distinct(ids["id"]).as_py() < len(ids):
        earliest = ids.group_by("id").aggregate([("window", "min")])
        later = ids.join(earliest, "id").filter(pc.field("window") > pc.field("window_min"))
        found.append(pa.table([later["id"], later["window"], pa.nulls(len(later), pa.string())], schema=_CORRECTIONS))
    textless, originals = _read_bucket(job, "textless", bucket), _read_bucket(job, "originals", bucket)
    if textless is not None and originals is not None:
        texts = originals.group_by("original").aggregate([("text", "min")]).rename_columns({"text_min": "text"})
        found.append(textless.join(texts, "original", join_type="inner").select(_CORRECTIONS.names).cast(_CORRECTIONS))
    if len(corrections := pa.concat_tables(found)):
        scratch.write_table(job.path("corrections", str(bucket)), corrections)


def corrected(job: SortJob, posts: pa.Table, start: int, stop: int) -> pa.Table:
    """Apply the corrections to the posts of the windows from `start` up to `stop`."""
    here = (pc.field("window") >= start) & (pc.field("window") < stop)
    names = files.names(job.path("corrections"))
    if not names:
        return posts
    corrections = pa.concat_tables(scratch.read_table(job.path("corrections", name)).filter(here) for name in names)
    drops = corrections.filter(pc.field("text").is_null()).select(["id", "window"])
    rows = posts.select(["id", "window"]).append_column("row", pa.array(np.arange(len(posts))))
    posts = posts.take(rows.join(drops, ["id", "window"], join_type="left anti")["row"])
    texts = corrections.filter(pc.field("text").is_valid())
    text = pc.coalesce(texts["text"].take(pc.index_in(posts["id"], value_set=texts["id"])), posts["text"])
    return posts.set_column(posts.schema.get_field_index("text"), "text", text)


def _write_buckets(job: SortJob, folder: str, name: str, rows: pa.Table, key: str) -> None:
    buckets = np.zeros(len(rows), np.uint8)
    if job.buckets > 1:
        checksums = np.fromiter(map(crc32, rows[key].cast(pa.binary()).to_pylist()), np.int64, len(rows))
        buckets = (checksums % job.buckets).astype(np.uint8)
    ordered = rows.take(np.argsort(buckets, kind="stable"))
    batch = pa.record_batch([column.combine_chunks() for column in ordered.columns], schema=ordered.schema)
    sizes = np.bincount(buckets, minlength=job.buckets)
    slices = (batch.slice(end - size, size) for size, end in zip(sizes, np.cumsum(sizes), strict=True))
    scratch.write_batches(job.path(folder, name), batch.schema, slices)


def _read_bucket(job: SortJob, folder: str, bucket: int) -> pa.Table | None:
    tables = [scratch.read_table(job.path(folder, name), [bucket]) for name in files.names(job.path(folder))]
    return pa.concat_tables(tables) if tables else None
