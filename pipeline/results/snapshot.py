"""Read a run's tables as of one moment, so that the figures of a study that is still growing agree with each other."""

import json
from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import dataclass
from datetime import datetime
from functools import cached_property
from typing import Self, TypeVar
from weakref import WeakKeyDictionary

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from pipeline.results.profiles import Profiles, Withheld, profiles_of, withheld_in
from pipeline.store.manifest import Summary
from pipeline.store.run import RunDirectory, batches
from pipeline.store.tables import TABLES, window_numbers
from pipeline.wording import window_start
from transforms.classify.spec import no_such_topic

T = TypeVar("T")


@dataclass(frozen=True, eq=False)
class Snapshot:
    """A run as far as one reading of its summary reaches."""

    run: RunDirectory
    summary: Summary

    @classmethod
    def of(cls, run: RunDirectory) -> Self:
        return cls(run, run.summary())

    @property
    def windows(self) -> range:
        """The numbers of the windows that the run holds."""
        summary = self.summary
        if summary.first_window is None or summary.last_window is None or not summary.counts.windows:
            return range(0)
        # A replay knows its last window from the start.
        unfinished = summary.mode == "replay" and not summary.finished
        return range(summary.first_window, summary.last_window + 1)[: summary.counts.windows if unfinished else None]

    def start_of(self, window: int) -> datetime:
        return window_start(window, self.summary.window_seconds)

    def batches(
        self, table: str, columns: Sequence[str] | None = None, *, windows: range | None = None
    ) -> Iterator[pa.Table]:
        """A table that may outgrow memory, in at least one batch. With `windows`, ask for `window_start` too."""
        is_empty = True
        for rows in batches(self.run, self.summary, table, columns, windows=windows):
            if windows is not None:
                numbers = window_numbers(rows, self.summary.window_seconds)
                rows = rows.filter((numbers >= windows.start) & (numbers < windows.stop))
            is_empty = False
            yield rows
        if is_empty:
            yield TABLES[table].empty_table().select(columns or TABLES[table].names)

    def rows(
        self,
        table: str,
        columns: Sequence[str] | None = None,
        *,
        windows: range | None = None,
        where: pc.Expression | None = None,
    ) -> pa.Table:
        """The chosen rows as one table. `columns` must include those that `where` looks at."""
        found = self.batches(table, columns, windows=windows)
        return pa.concat_tables(rows if where is None else rows.filter(where) for rows in found)

    def distinct(self, table: str, column: str) -> set[str]:
        return {each for rows in self.batches(table, [column]) for each in rows[0].unique().drop_null().to_pylist()}

    @cached_property
    def posts_held(self) -> int:
        """The posts that the run still has. The summary counts all that were captured."""
        return sum(map(len, self.batches("posts", ["window_start"])))

    def last_follow_set(self) -> pa.Table:
        """The `exposure` rows of the last stored window."""
        return self.rows("exposure", windows=self.windows[-1:])

    @cached_property
    def profiles(self) -> Profiles:
        return profiles_of(self.run, self.summary)

    def withheld(self, posts: pa.Table | None = None) -> Withheld:
        """The accounts that must not be shown in public. A caller that shows only some `posts` gives them."""
        return withheld_in(self.run, self.summary, self.profiles, posts)

    def with_links(self, posts: pa.Table) -> pa.Table:
        """The posts, each with its author's `handle` and its own `url`."""
        posts = posts.append_column("handle", self.profiles.handles(posts["author"]))
        return posts.append_column("url", self.profiles.post_urls(posts))

    def topic_names(self) -> list[str]:
        """Every name that the study has given a topic."""
        changes = self.rows("amendments", where=pc.field("setting") == "topics")["after"].to_pylist()
        began = (self.summary.settings | self.summary.topic).get("topics", ())  # an export has only `settings`
        return sorted({*began, *(name for after in changes for name in json.loads(after))})

    def require_topic(self, name: str | None) -> None:
        if name is not None and name not in (names := self.topic_names()):
            raise no_such_topic(name, names)


def once(find: Callable[[Snapshot], T]) -> Callable[[Snapshot], T]:
    """Keep what a function finds for as long as the snapshot lives, so that one page reads a table only once."""
    found: WeakKeyDictionary[Snapshot, T] = WeakKeyDictionary()
    return lambda snapshot: found[snapshot] if snapshot in found else found.setdefault(snapshot, find(snapshot))


def add_groups(total: pa.Table | None, rows: pa.Table, keys: list[str], how: dict[str, str]) -> pa.Table:
    """Fold more rows into a running total. `how` gives each other column's `sum`, `min` or `max`."""
    rows = rows.select([*keys, *how])
    joined = rows if total is None else pa.concat_tables([total.select(rows.column_names), rows])
    grouped = joined.group_by(keys, use_threads=False).aggregate(list(how.items()))
    return grouped.rename_columns({f"{name}_{function}": name for name, function in how.items()})


def grouped(tables: Iterable[pa.Table], keys: list[str], how: dict[str, str]) -> pa.Table:
    """Group one or more tables as if they were one. `how` gives each other column's `sum`, `min` or `max`."""
    total = None
    for rows in tables:
        total = add_groups(total, rows, keys, how)
    return total


def is_on(posts: pa.Table, topic: str) -> pa.Array:
    """Which posts are on a named topic."""
    topics, found = posts["topics"].combine_chunks(), np.zeros(len(posts), bool)
    found[pc.list_parent_indices(topics).filter(pc.equal(topics.flatten(), topic)).to_numpy()] = True
    return pa.array(found)
