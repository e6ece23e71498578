"""compare.json: what a comparison found, and what follows from it."""

import math
import statistics
from collections.abc import Iterator, Sequence
from datetime import datetime
from typing import Any, Literal

import msgspec
import numpy as np

from pipeline.store.manifest import Input
from pipeline.wording import listed

FORMAT_VERSION = 1
BEST_FIXED, CEILING = "best fixed set", "clairvoyant"

WEEKLY = "7d"

Role = Literal["policy", "rival", "baseline", "hindsight"]
Measure = Literal["on_topic", "reward"]

_WORTHWHILE = 1.1  # a smaller gain does not repay a panel that keeps changing, or another window


class Trial(msgspec.Struct, kw_only=True):
    """One policy played once. The clairvoyant ceiling is computed, so it has only rewards."""

    k: int
    window: str | None = None  # if not the comparison's
    seed: int | None = None
    reward: float
    cumulative_reward: list[float]  # at each of `Comparison.times`
    cumulative_on_topic: list[int] = []
    messages: int | None = None  # delivered for a followed account
    on_topic: int | None = None  # under a deadline, only those caught in time
    late: int | None = None  # the other on-topic ones caught
    turnover: float | None = None  # the mean share of a window's accounts that the window before did not follow


class Entry(msgspec.Struct, kw_only=True):
    label: str
    role: Role
    policy: str | None = None
    params: dict[str, Any] = {}
    runs: list[Trial] = []  # at the comparison's k, one a seed
    other_k: list[Trial] = []  # with the first seed
    other_windows: list[Trial] = []  # with the first seed
    searching: list[Trial] = []  # with the first seed and a weekly search, if the comparison has none
    recall: float | None = None
    share_of_best_fixed: float | None = None
    failure: str | None = None  # why it could not run

    @property
    def rewards(self) -> list[float]:
        return self.values("reward")

    def values(self, field: str) -> list[float]:
        return [value for run in self.runs if (value := getattr(run, field)) is not None]

    def mean(self, field: str = "reward") -> float | None:
        return statistics.fmean(values) if (values := self.values(field)) else None


class Comparison(msgspec.Struct, kw_only=True):
    format_version: int = FORMAT_VERSION
    inputs: list[Input]
    settings: dict[str, Any]
    versions: dict[str, str]
    model_checksum: str | None
    repeats: int
    windows: int
    posts: int
    on_topic: int | None  # none without a topic
    duplicates: int
    rejected: int
    times: list[datetime]
    entries: list[Entry]  # the highest reward first
    verdicts: list[str] = []
    recommendation: list[str] = []
    command: str | None = None  # that replays the method recommended
    study_keys: list[str] = []  # its lines for a study file
    warnings: list[str]

    @property
    def measure(self) -> Measure:
        """What the entries are judged by: on-topic posts, unless the study is after activity or novelty."""
        return "on_topic" if self.settings["reward"] in ("topic", "count") else "reward"

    def ranked(self) -> list[Entry]:
        """The entries that have that measure, the best first."""
        measured = [entry for entry in self.entries if entry.values(self.measure)]
        return sorted(measured, key=lambda entry: -statistics.fmean(entry.values(self.measure)))


def verdicts(ranked: Sequence[Entry], measure: Measure) -> list[str]:
    """Who leads, and every policy that fails to beat a rival or a baseline."""
    played = [entry for entry in ranked if entry.role != "hindsight"]
    if len(played) < 2:
        return []
    (first, second), verb = played[:2], "catch" if measure == "on_topic" else "earn"
    if _clearly_ahead(first, second, measure):
        said = [f"{first.label} {'catches' if verb == 'catch' else 'earns'} the most."]
    else:
        said = [f"{first.label} and {second.label} {verb} the most, and are too close to tell apart."]
    others = [entry for entry in played if entry.role != "policy"]
    for entry in played:
        if entry.role == "policy":
            better = [other.label for other in others if _clearly_ahead(other, entry, measure)]
            level = [other.label for other in others if not _clearly_ahead(entry, other, measure)]
            level = [label for label in level if label not in better]
            phrases = [("loses to", better), ("is not clearly better than", level)]
            if clauses := [f"{phrase} {' and '.join(labels)}" for phrase, labels in phrases if labels]:
                said.append(f"{entry.label} {', and '.join(clauses)}.")
    return said


def recommended(comparison: Comparison) -> Entry | None:
    """The best policy, or a simpler method if that does nearly as well."""
    policy, simple = _best_of_each(comparison)
    if policy is None or simple is None:
        return policy or simple
    is_worthwhile = _mean(policy, comparison) >= _WORTHWHILE * _mean(simple, comparison)
    return policy if is_worthwhile and _clearly_ahead(policy, simple, comparison.measure) else simple


def recommendation(comparison: Comparison) -> Iterator[str]:
    """What to do, in plain words."""
    ranked, measure, settings = comparison.ranked(), comparison.measure, comparison.settings
    policy, simple = _best_of_each(comparison)
    if policy is None or simple is None:
        return
    unit = "on-topic posts" if measure == "on_topic" else "in reward"
    figures = f"{_mean(policy, comparison):,.0f} {unit}, against {_mean(simple, comparison):,.0f} for"
    if recommended(comparison) is policy:
        yield f"Use {policy.label}. It brought {figures} the best simple method, {simple.label}."
    else:
        yield f"A bandit does not pay here, so use {simple.label}. {policy.label} brought {figures} {simple.label}."
    for run in policy.searching:
        if (more := getattr(run, measure)) >= _WORTHWHILE * max(_mean(entry, comparison) for entry in (policy, simple)):
            yield f"If you can search every week, add --search-every {WEEKLY}: {policy.label} then brought {more:,.0f}."
    if policy.other_windows:
        best, usual = max(policy.other_windows, key=lambda run: getattr(run, measure)), getattr(policy.runs[0], measure)
        # A reward is counted window by window, so it cannot be compared between windows of different lengths.
        if measure == "on_topic" and best.on_topic and best.on_topic >= _WORTHWHILE * usual:
            yield f"With --window {best.window}, {policy.label} caught {best.on_topic:,}. Prefer that window."
    if measure == "reward":
        return
    if settings["page"]:
        budgets = (
            f"{run.on_topic:,} with {run.k:,}"
            for run in sorted(policy.runs[:1] + policy.other_k, key=lambda run: run.k)
        )
        in_time = f", each within {settings['deadline']}" if settings["deadline"] else ""
        caught = f"{policy.label} caught {listed([*budgets])} requests a window"
        yield f"Of {comparison.on_topic:,} on-topic posts, {caught}{in_time}."
        return
    if settings["reward"] == "topic":
        yield "The default reward favours original posts. If every on-topic message counts, try --reward count."
    cheapest = max((entry for entry in ranked if entry.role in ("policy", "rival")), key=_on_topic_share)
    if cheapest.role == "rival" and not settings["daily_posts"] and _on_topic_share(cheapest) > _on_topic_share(policy):
        yield (
            f"If you pay for each post, try --daily-posts: {_on_topic_share(cheapest):.0%} of what {cheapest.label} "
            f"delivered was on topic, and only {_on_topic_share(policy):.0%} for {policy.label}."
        )
    yield (
        f"If your source can filter its whole stream by topic, that catches all {comparison.on_topic:,} posts. "
        "Following accounts then adds only their other posts and the replies to them."
    )


def _best_of_each(comparison: Comparison) -> tuple[Entry | None, Entry | None]:
    """The best policy, and the best rival or baseline."""
    ranked = comparison.ranked()
    policy = next((entry for entry in ranked if entry.role == "policy"), None)
    return policy, next((entry for entry in ranked if entry.role in ("rival", "baseline")), None)


def _mean(entry: Entry, comparison: Comparison) -> float:
    return statistics.fmean(entry.values(comparison.measure))


def _on_topic_share(entry: Entry) -> float:
    return sum(entry.values("on_topic")) / max(1, sum(entry.values("messages")))


def _clearly_ahead(one: Entry, other: Entry, measure: Measure) -> bool:
    """By more than two standard errors of the difference.

    Luck comes from the seeds, and from the recording: on a rare topic, every seed may miss the same few posts. The
    second shows in how the lead varies between stretches of time.
    """
    both = (one.values(measure), other.values(measure))
    variance = sum(statistics.variance(values) / len(values) for values in both if len(values) > 1)
    ours, theirs = (
        np.mean([getattr(run, f"cumulative_{measure}") for run in entry.runs], axis=0) for entry in (one, other)
    )
    if len(leads := np.diff(ours - theirs)):
        variance = max(variance, len(leads) * leads.var())
    return statistics.fmean(both[0]) - statistics.fmean(both[1]) > 2 * math.sqrt(variance) + 1e-9
