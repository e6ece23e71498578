"""`earshot tail`: give a run's posts as they are stored."""

from collections.abc import Iterator
from datetime import datetime
from time import sleep

import msgspec
import pyarrow as pa
import pyarrow.compute as pc

from pipeline.results.lookup import Opened
from pipeline.results.profiles import Profiles, profiles_of
from pipeline.results.rows import readable, rows_of, stored_windows
from pipeline.store.run import RunDirectory
from pipeline.store.summary import Summary

_POLL_SECONDS = 1.0
_LATE_WINDOWS = 12  # a late post is filed under the window that it happened in, so that many are read again
_COLUMNS = ["id", "author", "time", "kind", "on_topic", "text", "attached", "original", "window_start"]


class Captured(msgspec.Struct):
    id: str
    author: str
    handle: str | None
    time: datetime
    kind: str
    on_topic: bool
    text: str
    attached: str | None
    url: str | None

    def __str__(self) -> str:
        who = f"@{self.handle}" if self.handle else self.author
        kind = "" if self.kind == "post" else f" ({self.kind})"
        attached = f" [{readable(self.attached)}]" if self.attached else ""
        mark = "*" if self.on_topic else " "
        return f"{self.time:%Y-%m-%d %H:%M:%S} {mark} {who}{kind}: {readable(self.text)}{attached}"


def captured(opened: Opened, backlog: int, *, on_topic: bool) -> Iterator[Captured]:
    """The last `backlog` posts, and then each new one until the run ends."""
    run, summary = opened.run, opened.summary
    wanted = pc.field("on_topic") if on_topic else None
    posts = _latest(run, summary, backlog, wanted)
    yield from _captured(posts[max(0, len(posts) - backlog) :], profiles_of(run, summary))
    while not summary.finished:
        sleep(_POLL_SECONDS)
        before, summary = stored_windows(summary), run.summary()
        if (now := stored_windows(summary)) != before:
            shown = posts["id"].combine_chunks()
            posts = rows_of(
                run, summary, "posts", _COLUMNS, windows=now[max(0, len(before) - _LATE_WINDOWS) :], where=wanted
            )
            yield from _captured(posts.filter(~pc.field("id").isin(shown)).sort_by("time"), profiles_of(run, summary))


def _latest(run: RunDirectory, summary: Summary, count: int, wanted: pc.Expression | None) -> pa.Table:
    """At least `count` posts if there are so many, oldest first. It looks ever further back."""
    windows, reach = stored_windows(summary), _LATE_WINDOWS
    while True:
        posts = rows_of(run, summary, "posts", _COLUMNS, windows=windows[-reach:], where=wanted)
        if len(posts) >= count or reach >= len(windows):
            return posts.sort_by("time")
        reach *= 8


def _captured(posts: pa.Table, profiles: Profiles) -> Iterator[Captured]:
    posts = posts.append_column("handle", profiles.handles(posts["author"]))
    posts = posts.append_column("url", profiles.post_urls(posts))
    return (Captured(**post) for post in posts.select(Captured.__struct_fields__).to_pylist())
