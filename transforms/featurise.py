"""From parsed posts to posts ready to be played: placed in windows, distinct, classified."""

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from transforms.classify.analyser import Analyser
from transforms.posts import MICROSECONDS

# Every column takes part, so that neither the order nor the copy kept depends on the order of arrival.
_ORDER = [(name, "ascending") for name in ("time", "id", "author", "text", "kind", "target")]


def with_windows(posts: pa.Table, window_seconds: int) -> pa.Table:
    return posts.append_column("window", pc.divide(posts["time"].cast(pa.int64()), window_seconds * MICROSECONDS))


def in_time_order(posts: pa.Table, then_by: str | None = None) -> pa.Table:
    return posts.sort_by([*_ORDER, (then_by, "ascending")] if then_by else _ORDER)


def distinct(posts: pa.Table, then_by: str | None = None) -> pa.Table:
    """The earliest copy of each id, in time order."""
    ordered = in_time_order(posts, then_by)
    ids = ordered["id"].combine_chunks()
    is_first = pc.index_in(ids, value_set=ids).to_numpy() == np.arange(len(ids))
    return ordered if is_first.all() else ordered.filter(is_first)


def analysed(posts: pa.Table, analyser: Analyser, *, terms: bool) -> pa.Table:
    """Add `on_topic` and, for a policy that takes contexts, `terms`.

    A costly topic leaves `on_topic` null, to be settled only for the messages that a run gets to see.
    """
    on_topic, term_ids = analyser.analyse(posts["text"].combine_chunks(), classify=not analyser.costly, terms=terms)
    flags = pa.nulls(len(posts), pa.bool_()) if on_topic is None else pa.array(on_topic, pa.bool_())
    posts = posts.append_column("on_topic", flags)
    return posts if term_ids is None else posts.append_column("terms", term_ids)
