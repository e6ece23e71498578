"""Turn played windows into rows of the run directory's tables."""

from collections.abc import Mapping
from itertools import repeat
from typing import Any

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
from numpy.typing import NDArray

from pipeline.store.tables import TABLES, conform, table_of
from policy_state.arrays import Bools
from policy_state.window import Choice, Observation
from transforms.loop import Found
from transforms.posts import MICROSECONDS, TIMESTAMP
from transforms.rewards import OWN, RECEIVED


class Ledger:
    """Collects the `exposure`, `windows` and `accounts` rows of consecutive windows."""

    def __init__(self, window_seconds: int) -> None:
        self._window_seconds = window_seconds
        self._accounts: list[str] = []
        self._reasons: list[str] = []
        self._numbers: list[NDArray[Any]] = []  # per window: seconds, reward, score and the three counts
        self._starts: list[int] = []
        self._chances: list[float] = []
        self._windows: list[tuple[object, ...]] = []
        self._found: list[tuple[object, ...]] = []

    def __len__(self) -> int:
        return len(self._accounts)

    def note_found(self, window: int, found: Found) -> None:
        self._found += [(self._start(window), account, how) for account, how in found]

    def note_window(
        self, choice: Choice, seen: Observation, on_topic: Bools, seconds: Mapping[str, float] | None = None
    ) -> None:
        """`on_topic` covers the messages captured. Without `seconds`, the choice was watched throughout."""
        left_over = sorted(seconds.keys() - set(choice.accounts)) if seconds else []
        accounts = choice.accounts + left_over
        position = dict(zip(seen.heard, range(len(seen.heard)), strict=True))
        heard_at = np.fromiter(map(position.get, accounts, repeat(-1)), np.int64, len(accounts))
        rows = np.flatnonzero(heard_at >= 0)
        heard_at = heard_at[rows]

        numbers = np.zeros((6, len(accounts)))
        watched, reward, score, messages, relevant, received = numbers
        reward[rows] = seen.rewards[heard_at]
        score[:] = np.append(choice.scores, [np.nan] * len(left_over))
        messages[rows] = seen.messages[heard_at, OWN].sum(axis=1)
        relevant[rows] = seen.on_topic[heard_at, OWN].sum(axis=1)
        received[rows] = seen.on_topic[heard_at, RECEIVED].sum(axis=1)
        if seconds is None:
            watched[:] = self._window_seconds
        else:
            followed = set(seen.followed)
            watched[:] = [seconds.get(account, 0.0) for account in accounts]
            reward[[index for index, account in enumerate(accounts) if account not in followed]] = np.nan

        start = self._start(seen.window)
        self._accounts += accounts
        self._reasons += choice.reasons + ["previous"] * len(left_over)
        self._numbers.append(numbers)
        self._starts.append(start)
        self._chances.append(choice.chance)
        self._windows.append(
            (start, choice.known, len(seen.followed), len(on_topic), int(on_topic.sum()), float(np.nansum(reward)))
        )

    def tables(self) -> dict[str, pa.Table]:
        return {
            "exposure": self._exposure(),
            "windows": table_of("windows", self._windows),
            "accounts": table_of("accounts", self._found),
        }

    def _exposure(self) -> pa.Table:
        if not self._accounts:
            return TABLES["exposure"].empty_table()
        sizes = [numbers.shape[1] for numbers in self._numbers]
        seconds, reward, score, *counts = np.hstack(self._numbers)
        reasons = pa.array(self._reasons)
        columns = [
            pa.array(np.repeat(self._starts, sizes), TIMESTAMP),
            self._accounts,
            seconds,
            pa.array(reward, mask=np.isnan(reward)),
            pa.array(score, mask=np.isnan(score)),
            reasons,
            pc.if_else(pc.equal(reasons, "random"), np.repeat(self._chances, sizes), None),
            *(count.astype(np.int64) for count in counts),
        ]
        return pa.table(columns, schema=TABLES["exposure"])

    def _start(self, window: int) -> int:
        return window * self._window_seconds * MICROSECONDS


def captured_posts(posts: pa.Table, on_topic: Bools, window_seconds: int) -> pa.Table:
    """The `posts` rows of featurised posts that have a `why`, and in a live run a `raw`."""
    starts = pc.multiply(posts["window"], window_seconds * MICROSECONDS).cast(TIMESTAMP)
    posts = posts.set_column(posts.schema.get_field_index("on_topic"), "on_topic", pa.array(on_topic, pa.bool_()))
    return conform("posts", posts.append_column("window_start", starts))
