"""Turn closed windows into rows. The columns are named as a run's tables name them, and times are microseconds."""

from collections.abc import Mapping, Sequence
from itertools import repeat
from typing import Any

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
from numpy.typing import NDArray

from policy_state.arrays import Bools, Ints
from policy_state.feedback import OWN, RECEIVED, Choice, Observation
from policy_state.listener import DAY
from transforms.blocks import with_column
from transforms.classify.analyser import Analyser
from transforms.loop import Found
from transforms.messages import Messages
from transforms.polling import SCROLLED_OFF, Request
from transforms.posts import MICROSECONDS, POSTS, topic_text

TRUTH_KEYS = ["day", "kind", "language", "keyword", "topic"]


def table_from_rows(names: Sequence[str], rows: Sequence[Sequence[object]]) -> pa.Table:
    return pa.table(list(zip(*rows, strict=True)) or [()] * len(names), names)


class Ledger:
    """Collects the `exposure`, `windows` and `accounts` rows of consecutive windows, and polled sources' `gaps`."""

    def __init__(self, window_seconds: int) -> None:
        self._length = window_seconds * MICROSECONDS
        self._accounts: list[str] = []
        self._reasons: list[str] = []
        self._numbers: list[NDArray[Any]] = []  # per window: seconds, reward, score and the three counts
        self._starts: list[int] = []
        self._chances: list[float] = []
        self._windows: list[tuple[object, ...]] = []
        self._found: list[tuple[object, ...]] = []
        self._failures: list[str | None] = []
        self._scrolled: list[tuple[object, ...]] = []

    def note_found(self, window: int, found: Found) -> None:
        self._found += [(window * self._length, account, how) for account, how in found]

    def note_window(
        self,
        choice: Choice,
        seen: Observation,
        on_topic: Bools,
        seconds: Mapping[str, float] | float,
        requests: Sequence[Request],
    ) -> None:
        """`on_topic` covers the messages stored. `seconds` is each account's time watched, or the whole choice's.

        Where sources are polled, an account counts as watched for the time that its request covered.
        """
        seconds = {each.account: each.seconds for each in requests} or seconds
        left_over = sorted(seconds.keys() - set(choice.accounts)) if isinstance(seconds, Mapping) else []
        accounts = choice.accounts + left_over
        position = dict(zip(seen.heard, range(len(seen.heard)), strict=True))
        heard_at = np.fromiter(map(position.get, accounts, repeat(-1)), np.int64, len(accounts))
        rows = np.flatnonzero(heard_at >= 0)
        heard_at = heard_at[rows]
        numbers = np.zeros((6, len(accounts)))
        watched, reward, score, messages, relevant, received = numbers
        watched[:] = [seconds.get(account, 0.0) for account in accounts] if isinstance(seconds, Mapping) else seconds
        reward[rows] = seen.rewards[heard_at]
        if len(seen.followed) < len(accounts):
            followed = set(seen.followed)
            reward[[account not in followed for account in accounts]] = np.nan
        score[: len(choice.scores)], score[len(choice.scores) :] = choice.scores, np.nan
        messages[rows] = seen.messages[heard_at, OWN].sum(axis=1)
        relevant[rows] = seen.on_topic[heard_at, OWN].sum(axis=1)
        received[rows] = seen.on_topic[heard_at, RECEIVED].sum(axis=1)
        start = seen.window * self._length
        self._accounts += accounts
        self._reasons += choice.reasons + ["previous"] * len(left_over)
        self._failures += map({each.account: each.failure for each in requests}.get, accounts)
        self._scrolled += [
            (each.scrolled_from, each.since, SCROLLED_OFF, True, False, each.account)
            for each in requests
            if each.scrolled_from is not None
        ]
        self._numbers.append(numbers)
        self._starts.append(start)
        self._chances.append(choice.chance)
        self._windows.append(
            (start, choice.known, len(seen.followed), len(on_topic), int(on_topic.sum()), float(np.nansum(reward)))
        )

    def tables(self) -> dict[str, pa.Table]:
        return {
            "exposure": self._exposure() if self._accounts else pa.table({}),
            "windows": table_from_rows(
                ["window_start", "known", "followed", "posts", "on_topic", "reward"], self._windows
            ),
            "accounts": table_from_rows(["window_start", "account", "how"], self._found),
            "gaps": table_from_rows(["start", "end", "cause", "lost", "paused", "account"], self._scrolled),
        }

    def _exposure(self) -> pa.Table:
        sizes = [numbers.shape[1] for numbers in self._numbers]
        seconds, reward, score, messages, on_topic, received = np.hstack(self._numbers)
        reasons = pa.array(self._reasons)
        return pa.table(
            {
                "window_start": np.repeat(self._starts, sizes),
                "account": self._accounts,
                "seconds": seconds,
                "reward": pa.array(reward, mask=np.isnan(reward)),
                "score": pa.array(score, mask=np.isnan(score)),
                "reason": reasons,
                "chance": pc.if_else(pc.equal(reasons, "random"), np.repeat(self._chances, sizes), None),
                "messages": messages.astype(np.int64),
                "on_topic": on_topic.astype(np.int64),
                "received": received.astype(np.int64),
                "failure": pa.array(self._failures, pa.string()),
            }
        )


def stored_posts(messages: Messages, positions: Ints, why: pa.Array, analyser: Analyser, length: int) -> pa.Table:
    """The `posts` rows of the messages at some ascending positions, in windows of `length` seconds."""
    posts = messages.table if len(positions) == len(messages) else messages.table.take(positions)
    columns = {
        "window_start": pc.multiply(posts["window"], length * MICROSECONDS),
        "on_topic": messages.on_topic(positions, analyser),
        "why": why,
        "late": posts["late"] if "late" in posts.column_names else pa.repeat(False, len(posts)),
    } | analyser.stored_columns(posts)
    return pa.table(
        {name: posts[name] for name in (*POSTS.names, "raw", "keywords") if name in posts.column_names} | columns
    )


def as_caught(posts: pa.Table, window_starts: Ints, caught: Ints) -> pa.Table:
    """Polled items are filed under the window of the request that brought them, and keep their own `time`."""
    return with_column(with_column(posts, "window_start", pa.array(window_starts)), "caught", pa.array(caught))


def truth(messages: Messages, on_topic: Ints, caught: Ints, analyser: Analyser) -> pa.Table:
    """The `truth` rows: on-topic messages, and those `caught`, by day, kind, language, keyword and named topic.

    A request may catch a message that earlier rows have already counted as on topic.
    """
    both = np.union1d(on_topic, caught)
    posts = messages.table.select(["time", "kind", "language", "keywords"]).take(both)
    day = DAY * MICROSECONDS
    every = pa.table(
        {
            "day": posts["time"].cast(pa.int64()).to_numpy() // day * day,
            "kind": posts["kind"],
            "language": posts["language"],
            "keyword": pa.nulls(len(posts), pa.string()),
            "topic": pa.nulls(len(posts), pa.string()),
            "on_topic": np.isin(both, on_topic).astype(np.int64),
            "caught": np.isin(both, caught).astype(np.int64),
        }
    )
    lists = {"keyword": posts["keywords"].combine_chunks()}
    if analyser.named:
        lists["topic"] = analyser.topics_of(topic_text(messages.table.take(both)))
    parts = (
        with_column(every.take(pc.list_parent_indices(each)), name, each.flatten()) for name, each in lists.items()
    )
    groups = pa.concat_tables([every, *parts]).group_by(TRUTH_KEYS, use_threads=False)
    totals = groups.aggregate([("on_topic", "sum"), ("caught", "sum")])
    return totals.rename_columns({"on_topic_sum": "on_topic", "caught_sum": "caught"})
