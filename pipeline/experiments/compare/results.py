"""compare.json: what a comparison found, and what follows from it."""

import math
import statistics
from datetime import datetime
from typing import Any, Literal

import msgspec

from pipeline.store.summary import Input

FORMAT_VERSION = 1
BEST_FIXED, CEILING = "best fixed set", "clairvoyant"


class Run(msgspec.Struct, kw_only=True):
    """One policy played once. The clairvoyant ceiling is computed, so it has only rewards."""

    k: int
    seed: int | None = None
    reward: float
    cumulative_reward: list[float]  # at each of `Comparison.times`
    messages: int | None = None  # by or to a followed account
    on_topic: int | None = None
    turnover: float | None = None  # the mean share of a window's accounts that the window before did not follow


class Entry(msgspec.Struct, kw_only=True):
    label: str
    role: Literal["policy", "baseline", "hindsight"]
    policy: str | None = None
    params: dict[str, Any] = {}
    runs: list[Run] = []  # at the comparison's k, one a seed
    other_k: list[Run] = []  # with the first seed
    share_of_best_fixed: float | None = None
    failure: str | None = None  # why it could not run

    @property
    def rewards(self) -> list[float]:
        return [run.reward for run in self.runs]

    def mean(self, field: str = "reward") -> float | None:
        values = [value for run in self.runs if (value := getattr(run, field)) is not None]
        return statistics.fmean(values) if values else None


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
    verdicts: list[str]
    warnings: list[str]

    @property
    def caught(self) -> str:
        """The field of a run that counts the messages wanted."""
        return "messages" if self.on_topic is None else "on_topic"


def verdicts(entries: list[Entry]) -> list[str]:
    """Who leads, and every policy that fails to beat a baseline. `entries` are in order of reward."""
    played = [entry for entry in entries if entry.runs and entry.role != "hindsight"]
    if len(played) < 2:
        return []
    first, second = played[:2]
    if _clearly_ahead(first, second):
        said = [f"{first.label} earns the most: {first.share_of_best_fixed:.2f} of what the best fixed set does."]
    else:
        said = [f"{first.label} and {second.label} earn the most, and are too close to tell apart."]
    baselines = [entry for entry in played if entry.role == "baseline"]
    for entry in played:
        if entry.role == "policy":
            better = [other.label for other in baselines if _clearly_ahead(other, entry)]
            level = [other.label for other in baselines if not _clearly_ahead(entry, other)]
            level = [label for label in level if label not in better]
            phrases = [("loses to", better), ("is not clearly better than", level)]
            if clauses := [f"{verb} {' and '.join(labels)}" for verb, labels in phrases if labels]:
                said.append(f"{entry.label} {', and '.join(clauses)}.")
    return said


def _clearly_ahead(one: Entry, other: Entry) -> bool:
    """By more than two standard errors of the difference; with one seed, by anything."""
    both = (one.rewards, other.rewards)
    variance = sum(statistics.variance(rewards) / len(rewards) for rewards in both if len(rewards) > 1)
    return statistics.fmean(both[0]) - statistics.fmean(both[1]) > 2 * math.sqrt(variance) + 1e-9
