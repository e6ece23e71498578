"""Work out again, from a run's tables, what a repair finds lost: window totals, the summary and the policy's state."""

import dataclasses
from collections import defaultdict
from collections.abc import Iterator
from contextlib import suppress
from itertools import pairwise
from typing import Any

import msgspec
import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from pipeline.config.keys import as_keys, from_keys, known_keys
from pipeline.config.rules import new_loop
from pipeline.config.settings import Settings
from pipeline.store import files
from pipeline.store.changes import Change
from pipeline.store.checkpoints import load_checkpoint
from pipeline.store.manifest import Damaged, LiveProgress, Summary, listed_manifest, scan_readable
from pipeline.store.orders import read_orders
from pipeline.store.run import RunDirectory, add_up, new_summary
from pipeline.store.tables import TABLES, window_numbers
from policy_state.errors import EarshotError
from policy_state.feedback import OWN, RECEIVED, Observation
from transforms.classify.analyser import Analyser, frozen, load_analyser
from transforms.classify.spec import TopicSpec
from transforms.loop import Loop
from transforms.messages import Messages
from transforms.polling import Request
from transforms.posts import MICROSECONDS, topic_text
from transforms.windows.orders import in_run
from transforms.windows.sealed import apply_amendment

_WINDOWS_AT_ONCE = 2000


def windows_of(change: Change, span: range) -> pa.Table:
    """Rows of `windows`. They count what the run holds now, so posts that were deleted since are left out."""

    def totals(table: str, column: str | None = None, *, valid: bool = False, earlier: bool = False) -> np.ndarray:
        sums = np.zeros(len(span))
        for part in change.manifest.tables[table]:
            rows = change.read(part, ["window_start", *([column] if column else [])])
            values = np.ones(len(rows))
            if column:
                values = (rows[column].is_valid() if valid else rows[column].cast(pa.float64()).fill_null(0)).to_numpy()
            places = window_numbers(rows, change.summary.window_seconds) - span.start
            places = places.clip(0) if earlier else places
            within = (places >= 0) & (places < len(span))
            sums += np.bincount(places[within], values[within], len(span))
        return sums

    counts = [
        np.arange(span.start, span.stop) * change.summary.window_seconds * MICROSECONDS,
        totals("accounts", earlier=True).cumsum(),
        totals("exposure", "reward", valid=True),
        totals("posts"),
        totals("posts", "on_topic"),
    ]
    columns = [*(column.astype(np.int64) for column in counts), totals("exposure", "reward")]
    return pa.table(
        [pa.array(column, field.type) for column, field in zip(columns, TABLES["windows"], strict=True)],
        schema=TABLES["windows"],
    )


def summary_of(run: RunDirectory, study: Settings | None) -> Summary:
    """A summary for a run that has lost every copy. Without the study, its settings are those that the state gives."""
    loop = None
    with suppress(Damaged):
        loop = load_checkpoint(run.path)
    if study:
        summary = new_summary(study, "live", getattr(study, "name", ""))
        summary.progress = LiveProgress()
    elif loop and not loop.sealed_at and not files.names(run.file("connector")):
        settings = as_keys(Settings(rules=loop.rules))
        name, length = run.path.rstrip("/").rpartition("/")[2], loop.rules.window_seconds
        summary = Summary(mode="replay", name=name, window_seconds=length, seed=loop.rules.seed, settings=settings)
        summary.finished = True
    else:
        raise EarshotError(
            f"{run.path} has lost its settings. Name its study file in place of the folder or, if it is a replay, "
            "replay it again."
        )
    manifest = listed_manifest(run.path, msgspec.structs.replace(summary, mode="replay"))  # which takes every file
    for table in ("windows", "gaps", "rejected", "deletions", "truth"):
        for rows in scan_readable(run.path, manifest, table):
            add_up(summary, {table: rows})
            if table == "windows" and len(windows := window_numbers(rows, summary.window_seconds)):
                summary.first_window = summary.first_window or int(windows.min())
                summary.last_window = int(windows.max())
    summary.warnings.append("The summary was lost. It was rebuilt from the tables, without what only it had counted.")
    return summary


def state_of(run: RunDirectory) -> Loop:
    """The policy's state, by learning from each stored window again.

    A pilot, a warm start and matches that were not kept left no rows, so what they taught is not regained.
    """
    summary = run.summary()
    given = known_keys(Settings, summary.settings)
    if summary.topic:
        given |= msgspec.to_builtins(in_run(msgspec.convert(summary.topic, TopicSpec), run.path))
    settings = from_keys(Settings, given)
    loop, topic = new_loop(settings), frozen(settings.topic)
    loop.orders.add(read_orders(run.path).values())
    if summary.first_window is None or summary.last_window is None:
        return loop
    found = defaultdict(list)
    for rows in run.scan("accounts", ["window_start", "account"]):
        for window, account in zip(
            window_numbers(rows, summary.window_seconds).tolist(), rows["account"].to_pylist(), strict=True
        ):
            found[max(window, summary.first_window)].append(account)

    def open_window(window: int) -> None:
        due = loop.orders.take_due(window)
        for order in due:
            if order.action == "amend":
                with suppress(EarshotError):  # the pipeline refused it too
                    apply_amendment(loop, order, topic, run.path)
        loop.listener.add(found.pop(window, []))
        loop.obey(due, window)

    for window, posts, exposure in _windows(run, summary, range(summary.first_window, summary.last_window + 1)):
        open_window(window)
        analyser = load_analyser(in_run(loop.orders.topic or topic, run.path))
        seen = _observation(loop, window, posts, exposure, analyser, matches_kept=settings.keep_matches)
        loop.listener.add(seen.followed)
        loop.learn(dataclasses.replace(seen, active=found[window + 1]))
    open_window(summary.last_window + 1)
    if summary.progress and summary.progress.sealed_at:
        loop.sealed_at = round(summary.progress.sealed_at.timestamp() * 1000)
    return loop


def _windows(run: RunDirectory, summary: Summary, windows: range) -> Iterator[tuple[int, pa.Table, pa.Table]]:
    """Each window with its posts and its exposure."""

    def pieces(table: str, span: range) -> Iterator[pa.Table]:
        columns = [name for name in TABLES[table].names if name != "raw"]
        rows = pa.concat_tables([TABLES[table].empty_table().select(columns), *run.scan(table, columns, windows=span)])
        rows = rows.append_column("window", pa.array(window_numbers(rows, summary.window_seconds))).sort_by("window")
        edges = np.searchsorted(rows["window"].to_numpy(), np.arange(span.start, span.stop + 1))
        return (rows[start:stop] for start, stop in pairwise(edges))

    for start in windows[::_WINDOWS_AT_ONCE]:
        span = range(start, min(start + _WINDOWS_AT_ONCE, windows.stop))
        yield from zip(span, pieces("posts", span), pieces("exposure", span), strict=True)


def _observation(
    loop: Loop, window: int, posts: pa.Table, exposure: pa.Table, analyser: Analyser, *, matches_kept: bool
) -> Observation:
    if loop.rules.dimensions:
        posts = posts.append_column("terms", analyser.analyse(topic_text(posts), classify=False, terms=True)[1])
    watched = exposure.filter(exposure["reward"].is_valid()).to_pylist()
    why = np.array(pc.if_else(posts["late"].fill_null(False), None, posts["why"]).to_pylist(), object)
    end = (window + 1) * loop.rules.window_seconds * MICROSECONDS  # as near to each request's time as the rows tell
    requests = [
        Request(row["account"], end, since=end - round(row["seconds"] * MICROSECONDS), failure=row["failure"])
        for row in (exposure.to_pylist() if loop.rules.page else ())
        if row["seconds"] or row["failure"]
    ]
    seen = loop.summarise(
        Messages(posts),
        np.flatnonzero((why == "followed") | (why == "sampled")),
        analyser,
        window=window,
        followed=[row["account"] for row in watched],
        sample_rate=loop.rules.sample_rate if watched else 0.0,
        matched=np.flatnonzero(why == "matched"),
        complete=matches_kept and bool(watched),
        requests=requests,
    )
    return _as_recorded(seen, watched)


def _as_recorded(seen: Observation, watched: list[dict[str, Any]]) -> Observation:
    """Give the followed accounts the rewards and counts that `exposure` has, as their posts may be gone by now."""
    heard = list(dict.fromkeys([*seen.heard, *(row["account"] for row in watched if row["messages"] or row["reward"])]))

    def grown(rows: Any) -> Any:
        return np.concatenate([rows, np.zeros((len(heard) - len(seen.heard), *rows.shape[1:]), rows.dtype)])

    rewards, messages, on_topic = grown(seen.rewards), grown(seen.messages), grown(seen.on_topic)
    place = {account: position for position, account in enumerate(heard)}
    for row in watched:
        if (at := place.get(row["account"])) is not None:
            rewards[at] = row["reward"]
            for counts, kinds, name in [
                (messages, OWN, "messages"),
                (on_topic, OWN, "on_topic"),
                (on_topic, RECEIVED, "received"),
            ]:
                counts[at, kinds.start] += max(0, row[name] - counts[at, kinds].sum())
    return dataclasses.replace(
        seen,
        heard=heard,
        rewards=rewards,
        messages=np.maximum(messages, on_topic),
        on_topic=on_topic,
        contexts=grown(seen.contexts),
        matched=grown(seen.matched) if len(seen.matched) else seen.matched,
    )
