"""Pick rows out of a run's tables, by window or by value, for a person to read."""

import html
import json
from collections import Counter
from collections.abc import Sequence

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from pipeline.store.manifest import Summary
from pipeline.store.run import RunDirectory, batches
from pipeline.store.tables import TABLES, window_numbers
from policy_state.arrays import Bools, Ints
from transforms.classify.spec import no_such_topic
from transforms.classify.words import ENTITY


def rows_of(
    run: RunDirectory,
    summary: Summary,
    table: str,
    columns: Sequence[str] | None = None,
    *,
    windows: range | None = None,
    where: pc.Expression | None = None,
) -> pa.Table:
    """The chosen rows as one table. `columns` must include those that `windows` and `where` look at."""
    found = batches(run, summary, table, columns, windows=windows)
    if windows is not None:
        found = (rows.filter(_within(windows, window_numbers(rows, summary.window_seconds))) for rows in found)
    if where is not None:
        found = (rows.filter(where) for rows in found)
    return pa.concat_tables([TABLES[table].empty_table().select(columns or TABLES[table].names), *found])


def _within(windows: range, numbers: Ints) -> Bools:
    return (numbers >= windows.start) & (numbers < windows.stop)


def stored_windows(summary: Summary) -> range:
    """The numbers of the windows that the run holds so far."""
    if summary.first_window is None or summary.last_window is None or not summary.counts.windows:
        return range(0)
    # A replay knows its last window from the start.
    unfinished = summary.mode == "replay" and not summary.finished
    return range(summary.first_window, summary.last_window + 1)[: summary.counts.windows if unfinished else None]


def readable(text: str) -> str:
    """A post's text on one line, and with `&amp;` and its like decoded, as the platform would show it."""
    return " ".join(ENTITY.sub(lambda entity: html.unescape(entity[0]), text).split())


def named_topics(run: RunDirectory, summary: Summary) -> list[str]:
    """Every name that the study has given a topic."""
    changes = rows_of(run, summary, "amendments", where=pc.field("setting") == "topics")["after"].to_pylist()
    return sorted({*summary.topic.get("topics", ()), *(name for after in changes for name in json.loads(after))})


def require_topic_name(run: RunDirectory, summary: Summary, name: str | None) -> None:
    if name is not None and name not in (names := named_topics(run, summary)):
        raise no_such_topic(name, names)


def is_on(posts: pa.Table, topic: str) -> pa.Array:
    """Which posts are on a named topic."""
    topics, found = posts["topics"].combine_chunks(), np.zeros(len(posts), bool)
    found[pc.list_parent_indices(topics).filter(pc.equal(topics.flatten(), topic)).to_numpy()] = True
    return pa.array(found)


def posts_by_topic(run: RunDirectory, summary: Summary) -> dict[str, int]:
    """How many stored posts are on each named topic."""
    counts = Counter(dict.fromkeys(named_topics(run, summary), 0))
    for posts in batches(run, summary, "posts", ["topics"]) if counts else ():
        counts.update({each["values"]: each["counts"] for each in pc.list_flatten(posts[0]).value_counts().to_pylist()})
    return dict(counts)
