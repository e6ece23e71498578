"""See a study at work: the posts as they are captured, and the accounts being followed.

The run directory learns of a window only when it ends, which may be hours away. So while a study runs, these also look
at its Kafka topics. If its broker cannot be reached from here, they make do with the run directory.
"""

import logging
from collections.abc import Iterator
from contextlib import closing
from datetime import datetime
from time import sleep

import msgspec
import pyarrow as pa
import pyarrow.compute as pc

from pipeline.broker import clients
from pipeline.broker.local import reach
from pipeline.broker.topics import Topics
from pipeline.config.kafka import KafkaSettings
from pipeline.connectors.topics import ControlReader
from pipeline.results.kafka_copy import study_of
from pipeline.results.lookup import Opened
from pipeline.results.snapshot import Snapshot
from pipeline.results.status import Followed, FollowSet
from pipeline.store.erasure import without_forgotten
from pipeline.store.names import unforgotten
from pipeline.store.orders import forgotten_in, read_orders
from pipeline.store.tables import TABLES, conform
from pipeline.store.upgrade import topic_under
from policy_state.errors import EarshotError
from transforms.blocks import Classification, classify_posts
from transforms.classify.words import one_line
from transforms.windows.arrivals import parse_arrivals
from transforms.windows.orders import in_run

_log = logging.getLogger(__name__)

_POLL_SECONDS = 1.0
_LATE_WINDOWS = 12  # a late post is filed under the window that it happened in, so that many are read again
_IDS_REMEMBERED = 500_000
_COLUMNS = ["id", "author", "time", "kind", "on_topic", "text", "attached", "original", "window_start"]
_NO_POSTS = TABLES["posts"].empty_table().select(_COLUMNS)


class ShownPost(msgspec.Struct):
    """A line of `earshot tail`."""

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
        attached = f" [{one_line(self.attached)}]" if self.attached else ""
        mark = "*" if self.on_topic else " "
        return f"{self.time:%Y-%m-%d %H:%M:%S} {mark} {who}{kind}: {one_line(self.text)}{attached}"


def follow_set_of(opened: Opened) -> FollowSet:
    """The newest set that the pipeline has chosen, or else that of the last stored window."""
    name, window = opened.summary.name, next(iter(opened.windows[-1:]), None)
    accounts = opened.last_follow_set().filter(pc.field("reason") != "previous")["account"].to_pylist()
    if kafka := _broker(opened):
        try:
            with closing(ControlReader(kafka, Topics(name).control, name)) as control:
                if control.newest:
                    window, accounts = control.newest.window, control.newest.accounts
        except EarshotError as error:
            _log.warning("Showing the last stored set, since the current one is out of reach: %s", error)
    profiles, kept = opened.profiles, unforgotten(accounts, forgotten_in(opened.run.path))
    about = profiles.of(pa.array(kept, pa.string())).select(["account", "handle", "name", "url"]).to_pylist()
    return FollowSet(
        None if window is None else opened.start_of(window),
        [Followed(**each, withheld=each["account"] in profiles.opted_out) for each in about],
    )


def captured(opened: Opened, backlog: int, *, on_topic: bool) -> Iterator[ShownPost]:
    """The last `backlog` stored posts, and then each new one, once, until the run ends."""
    wanted = pc.field("on_topic") if on_topic else pc.scalar(True)
    snapshot, stored = Snapshot(opened.run, opened.summary), _latest(opened, backlog, wanted)
    yield from _shown(stored[max(0, len(stored) - backlog) :], snapshot)
    seen = dict.fromkeys(stored["id"].to_pylist())  # in order, so that the oldest can be dropped
    for posts in _arriving(opened):
        if (now := Snapshot.of(opened.run)).windows != snapshot.windows:
            recent = now.windows[max(0, len(snapshot.windows) - _LATE_WINDOWS) :]
            posts = pa.concat_tables([now.rows("posts", _COLUMNS, windows=recent), posts])
            snapshot, seen = now, dict.fromkeys(list(seen)[-_IDS_REMEMBERED:])
        for post in _shown(posts.filter(wanted).sort_by("time"), snapshot):
            if post.id not in seen:
                seen[post.id] = None
                yield post
        if now.summary.finished:
            return


def _broker(opened: Opened) -> KafkaSettings | None:
    """How to reach the broker of a study that is running."""
    if opened.summary.mode == "replay" or opened.summary.finished:
        return None
    study = opened.study or study_of(opened.run)
    return kafka if study and (kafka := reach(study.kafka, study.broker_folder)).servers else None


def _arriving(opened: Opened) -> Iterator[pa.Table]:
    """About once a second, the posts that have reached Kafka since the last stored window. There may be none."""
    summary = opened.summary
    if (kafka := _broker(opened)) and summary.progress:
        try:
            with closing(clients.consumer(kafka, Topics(summary.name).posts)) as reader, clients.explained(kafka):
                sealed = summary.progress.sealed_at
                since = int(sealed.timestamp() * 1000) if sealed else None
                for partition, offset in clients.offsets_since(reader, since).items():
                    reader.seek(partition, offset)
                while True:
                    polled = reader.poll(timeout_ms=1000 * _POLL_SECONDS).values()
                    yield _parsed(opened, [(record.key, record.value) for batch in polled for record in batch])
        except EarshotError as error:
            _log.warning("Posts will appear only as each window ends: %s", error)
    while not summary.finished:
        sleep(_POLL_SECONDS)
        yield _NO_POSTS


def _parsed(snapshot: Snapshot, records: list[tuple[bytes, bytes]]) -> pa.Table:
    """The posts in records of the posts topic, as far as the run will store them."""
    if not records:
        return _NO_POSTS
    run, summary = snapshot.run, snapshot.summary
    amended = [order.topic for order in read_orders(run.path).values() if order.topic]
    topic = in_run(amended[-1] if amended else topic_under(summary), run.path)
    posts = classify_posts(parse_arrivals(records).posts, Classification(topic=topic))
    is_kept = pc.field("on_topic") if summary.settings.get("keep_matches") else pc.scalar(False)
    posts = conform("posts", posts.filter((pc.field("why") != "matched") | is_kept))
    return without_forgotten({"posts": posts}, forgotten_in(run.path))["posts"].select(_COLUMNS)


def _latest(snapshot: Snapshot, count: int, wanted: pc.Expression) -> pa.Table:
    """At least `count` posts if there are so many, oldest first. It looks ever further back."""
    windows, reach = snapshot.windows, _LATE_WINDOWS
    while True:
        posts = snapshot.rows("posts", _COLUMNS, windows=windows[-reach:], where=wanted)
        if len(posts) >= count or reach >= len(windows):
            return posts.sort_by("time")
        reach *= 8


def _shown(posts: pa.Table, snapshot: Snapshot) -> Iterator[ShownPost]:
    return (ShownPost(**post) for post in snapshot.with_links(posts).select(ShownPost.__struct_fields__).to_pylist())
