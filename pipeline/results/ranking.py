"""Rank the accounts that a run followed by how often they write on its topic."""

from collections.abc import Iterable, Iterator

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from pipeline.results.coverage import FEWEST_HITS, gamma_interval
from pipeline.results.profiles import Withheld
from pipeline.results.snapshot import Snapshot, grouped, is_on
from pipeline.store.tables import window_numbers, with_values
from pipeline.wording import rate

RANKING_COLUMNS = {
    "rank": "Its place by `low`, so that one lucky window does not outrank a steady account.",
    "account": "An account that was watched for at least half of a window.",
    "handle": "Its handle, if known.",
    "name": "Its display name.",
    "followers": "How many accounts follow it on the platform.",
    "url": "Its page on the platform.",
    "hours": "Hours for which it was watched.",
    "messages": "Posts, reposts and replies that it wrote meanwhile.",
    "on_topic": "Those of them that were on topic.",
    "per_hour": "On-topic messages for each hour watched.",
    "low": "The lower end of that rate's 95% interval.",
    "high": "The upper end.",
    "received": "On-topic reposts and replies that it received.",
}

_TOTALS = dict.fromkeys(["windows", "seconds", "messages", "on_topic", "squares", "received"], "sum")
_ORDER = [(name, "descending") for name in ("low", "received", "messages")] + [("account", "ascending")]


def ranking_of(snapshot: Snapshot, only: str | None = None) -> pa.Table:
    """Best first, with `RANKING_COLUMNS`, `windows` watched and the last window in which it was on topic.

    With `only`, just the stored posts on that named topic count as on topic.
    """
    columns = ["window_start", "account", "reward", "seconds", "messages", "on_topic", "received"]
    exposure = snapshot.batches("exposure", columns)
    totals = account_totals(_recounted(exposure, snapshot, only) if only else exposure, snapshot.summary.window_seconds)
    return _ranked(_described(with_rates(totals.filter(pc.field("windows") > 0)).sort_by(_ORDER), snapshot))


def _recounted(exposure: Iterable[pa.Table], snapshot: Snapshot, topic: str) -> Iterator[pa.Table]:
    """Rows of `exposure` in which `on_topic` and `received` count only the posts on one named topic."""

    def counted() -> Iterator[pa.Table]:
        for posts in snapshot.batches("posts", ["window_start", "author", "target", "kind", "why", "late", "topics"]):
            posts = posts.filter(is_on(posts, topic)).filter((pc.field("why") != "matched") & ~pc.field("late"))
            answers = posts.filter((pc.field("kind") != "post") & (pc.field("target") != pc.field("author")))
            for rows, account, written in [(posts, "author", 1), (answers, "target", 0)]:
                counts = {"on_topic": np.full(len(rows), written), "received": np.full(len(rows), 1 - written)}
                yield pa.table({"window_start": rows["window_start"], "account": rows[account], **counts})

    keys, sums = ["window_start", "account"], {"on_topic": "sum", "received": "sum"}
    counts = grouped(counted(), keys, sums)
    for rows in exposure:
        rows = rows.drop_columns(list(sums)).join(counts, keys, use_threads=False)
        for name in sums:
            rows = with_values(rows, name, rows[name].fill_null(0))
        yield rows


def never_followed(snapshot: Snapshot, ranked: pa.Table, only: str | None = None) -> pa.Table:
    """The authors of stored on-topic posts who are not among the ranked, with the most such posts first.

    They have no rank and no rate. Their `messages` and `on_topic` count what the run holds by them.
    """

    def counted(posts: pa.Table) -> pa.Table:
        on_topic = (is_on(posts, only) if only else posts["on_topic"]).cast(pa.int64())
        return pa.table({"account": posts["author"], "messages": pa.repeat(1, len(posts)), "on_topic": on_topic})

    posts = snapshot.batches("posts", ["author", "on_topic", "topics"])
    totals = grouped(map(counted, posts), ["account"], {"messages": "sum", "on_topic": "sum"})
    authors = totals.filter((pc.field("on_topic") > 0) & ~pc.field("account").isin(ranked["account"].combine_chunks()))
    return _described(authors.sort_by([("on_topic", "descending"), ("account", "ascending")]), snapshot)


def _described(rows: pa.Table, snapshot: Snapshot) -> pa.Table:
    about = snapshot.profiles.of(rows["account"])
    for name in ("handle", "name", "followers", "url"):
        rows = rows.append_column(name, about[name])
    return rows


def without_withheld(ranking: pa.Table, withheld: Withheld) -> pa.Table:
    """The other accounts, ranked among themselves, so that no rank is skipped."""
    kept = ranking.filter(pa.array([account not in withheld for account in ranking["account"].to_pylist()], pa.bool_()))
    return _ranked(kept.drop_columns("rank"))


def _ranked(ranking: pa.Table) -> pa.Table:
    return ranking.append_column("rank", pa.array(np.arange(1, len(ranking) + 1)))


def rate_phrase(on_topic: int, per_hour: float, low: float, high: float) -> str:
    """A rate with its interval, or the interval alone if it rests on too few posts."""
    interval = f"{rate(low)} to {rate(high)}"
    return f"{rate(per_hour)} an hour ({interval})" if on_topic >= FEWEST_HITS else f"{interval} an hour"


def account_totals(exposure: Iterable[pa.Table], window_seconds: int) -> pa.Table:
    """Add up each account's rows of `exposure`. `windows` counts those in which it was watched for at least half."""

    def extended(rows: pa.Table) -> pa.Table:
        is_watched = rows["seconds"].to_numpy() > 0
        rows = rows if is_watched.all() else rows.filter(is_watched)
        on_topic = rows["on_topic"].to_numpy()
        rows = rows.append_column("windows", rows["reward"].is_valid().cast(pa.int64()))
        rows = rows.append_column("squares", pa.array(on_topic**2))
        return rows.append_column("last_on_topic", pa.array(window_numbers(rows, window_seconds), mask=on_topic == 0))

    return grouped(map(extended, exposure), ["account"], _TOTALS | {"last_on_topic": "max"})


def with_rates(totals: pa.Table) -> pa.Table:
    """Add each account's rate and its interval. A window's posts count as one burst, since threads come all at once."""
    hours, count, squares = (totals[name].to_numpy() for name in ("seconds", "on_topic", "squares"))
    hours = hours / 3600
    low, high = gamma_interval(count, squares, np.maximum(squares / np.maximum(count, 1), 1))
    for name, values in {"hours": hours, "per_hour": count / hours, "low": low / hours, "high": high / hours}.items():
        totals = totals.append_column(name, pa.array(values, pa.float64()))
    return totals
