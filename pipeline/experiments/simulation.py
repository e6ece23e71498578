"""`earshot simulate`: play every player of a synthetic experiment on the same datasets, and write a table and plots.

The players are the policies that run on real streams. `published.py` has the experiments.
"""

import csv
import math
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, Literal, NamedTuple

import msgspec
import numpy as np
from matplotlib import colormaps
from matplotlib.figure import Figure

from policy_state.arrays import Floats, Hashes, Rows, no_rows
from policy_state.feedback import Feedback
from policy_state.policy import Policy
from policy_state.registry import make_policy
from policy_state.rules import Setup

_CURVE_POINTS = 200
FORMAT_VERSION = 1
FILES = TABLE, TOTALS, PLOT = "results.csv", "results.json", "curves.png"


@dataclass(frozen=True, kw_only=True)
class World:
    """One dataset, which all players share. Arrays are by window, then account."""

    rewards: Floats
    expected: Floats  # what an oracle that knew the model would predict
    contexts: Floats = field(default_factory=lambda: np.empty((0, 0, 0)))
    items: Hashes | None = None  # if given, a reward is paid only for an item's first sighting


# Returns the accounts followed in each window, given the world and k.
Player = Callable[[World, int, np.random.Generator], Sequence[Rows]]


@dataclass(frozen=True, kw_only=True)
class Setting:
    """One panel of an experiment: a kind of world, and who plays in it."""

    label: str
    world: Callable[[np.random.Generator, int], World]  # given the number of windows
    windows: int
    k: int
    players: Mapping[str, Player]


@dataclass(frozen=True, kw_only=True)
class Experiment:
    title: str
    measure: Literal["regret", "reward"]
    seeds: int
    settings: Sequence[Setting]


def policy(name: str, *, shown: float = 0, sees_all_rewards: bool = False, **params: Any) -> Player:
    """A policy as a player. It is shown each context with the chance `shown` or, at 0, those that it just followed."""

    def play(world: World, k: int, rng: np.random.Generator) -> list[Rows]:
        windows, accounts = world.rewards.shape
        horizon = {"horizon": windows} if name == "moss" else {}
        player = make_policy(name, Setup(k=k, dimensions=world.contexts.shape[2]), params | horizon)
        player.add([str(row) for row in range(accounts)])
        history, followed = [], no_rows()
        for window in range(windows):
            if player.needs_contexts:
                seen = np.flatnonzero(rng.random(accounts) < shown) if shown else followed
                player.see(seen, world.contexts[window, seen])
            followed, _ = player.choose(k, window, rng)
            _teach(player, world, window, np.arange(accounts) if sees_all_rewards else followed, rng)
            history.append(followed)
        return history

    return play


def oracle(world: World, k: int, rng: np.random.Generator) -> list[Rows]:
    return list(np.argsort(-world.expected, axis=1, kind="stable")[:, :k])


def outcomes(world: World, k: int, history: Sequence[Rows], measure: str) -> Floats:
    """Each window's reward, or its pseudo-regret: the shortfall in expected reward from the best k."""
    windows = np.repeat(np.arange(len(history)), [len(rows) for rows in history])
    plays = windows, np.concatenate(history)
    earned = (world.expected if measure == "regret" else world.rewards)[plays]
    if world.items is not None:
        earned[np.setdiff1d(np.arange(len(earned)), np.unique(world.items[plays], return_index=True)[1])] = 0
    totals = np.bincount(windows, earned, len(history)).astype(float)
    return np.sort(world.expected, axis=1)[:, -k:].sum(axis=1) - totals if measure == "regret" else totals


def _teach(player: Policy, world: World, window: int, rows: Rows, rng: np.random.Generator) -> None:
    rewards = world.rewards[window, rows]
    found: dict[str, Any] = {}
    if world.items is not None:
        found = {"item_finders": rows[rewards > 0], "items": world.items[window, rows[rewards > 0]]}
    player.learn(Feedback(window=window, followed=rows, rewards=rewards, **found), rng)


@dataclass(frozen=True)
class Curves:
    """One setting's cumulative outcomes at the windows `marks`, by player (best first), seed and mark."""

    setting: Setting
    marks: list[int]
    curves: dict[str, Floats]


def run_setting(setting: Setting, measure: str, seeds: int, advance: Callable[[], None] = lambda: None) -> Curves:
    marks = np.unique(np.linspace(setting.windows, 1, _CURVE_POINTS).astype(int))
    curves = {label: np.empty((seeds, len(marks))) for label in setting.players}
    for seed in range(seeds):
        world = setting.world(np.random.default_rng([seed, 0]), setting.windows)
        for label, player in setting.players.items():
            history = player(world, setting.k, np.random.default_rng([seed, 1]))
            curves[label][seed] = outcomes(world, setting.k, history, measure).cumsum()[marks - 1]
            advance()
    ranking = sorted(curves, key=lambda label: curves[label][:, -1].mean(), reverse=measure == "reward")
    return Curves(setting, marks.tolist(), {label: curves[label] for label in ranking})


class Standing(NamedTuple):
    """A row of results.csv. `gap` is the lead over the next player; its error is that of paired differences."""

    setting: str
    policy: str
    mean: float
    standard_error: float
    gap: float | None
    gap_standard_error: float | None


def standard_error(values: Floats) -> Floats:
    """The standard error of the mean over the first axis, which is seeds."""
    error: Floats = values.std(axis=0, ddof=1) / math.sqrt(len(values))
    return error


def table_lines(result: Curves) -> list[Standing]:
    totals = np.array([curves[:, -1] for curves in result.curves.values()]).T
    gaps = np.diff(totals, axis=1)
    columns = (
        totals.mean(axis=0).tolist(),
        standard_error(totals).tolist(),
        [*np.abs(gaps.mean(axis=0)).tolist(), None],
        [*standard_error(gaps).tolist(), None],
    )
    return [Standing(result.setting.label, *values) for values in zip(result.curves, *columns, strict=True)]


def write_results(out: Path, experiment: Experiment, results: Sequence[Curves]) -> None:
    with (out / TABLE).open("w", newline="", encoding="utf-8") as file:
        csv.writer(file).writerows([Standing._fields, *(line for result in results for line in table_lines(result))])
    settings = [
        {
            "label": result.setting.label,
            "k": result.setting.k,
            "windows": result.setting.windows,
            "totals_by_seed": {label: curves[:, -1].tolist() for label, curves in result.curves.items()},
        }
        for result in results
    ]
    header = {"format_version": FORMAT_VERSION, "title": experiment.title, "measure": experiment.measure}
    (out / TOTALS).write_bytes(msgspec.json.format(msgspec.json.encode(header | {"settings": settings})))
    _plot(experiment, results).savefig(out / PLOT, dpi=110)


def _plot(experiment: Experiment, results: Sequence[Curves]) -> Figure:
    columns = min(2, len(results))
    rows = math.ceil(len(results) / columns)
    figure = Figure(figsize=(8.5 * columns, 4.2 * rows), layout="constrained")
    figure.suptitle(f"{experiment.title} (mean and standard error)")
    labels = list(dict.fromkeys(label for result in results for label in result.setting.players))
    for place, result in enumerate(results, 1):
        axes = figure.add_subplot(rows, columns, place)
        axes.set(title=result.setting.label, xlabel="window", ylabel=f"cumulative {experiment.measure}")
        for label, curves in result.curves.items():
            lap, shade = divmod(labels.index(label), 10)
            colour, mean, error = colormaps["tab10"](shade), curves.mean(axis=0), standard_error(curves)
            axes.plot(result.marks, mean, "--" if lap else "-", color=colour, label=label)
            axes.fill_between(result.marks, mean - error, mean + error, color=colour, alpha=0.15, linewidth=0)
        axes.legend(title="best first", loc="upper left", bbox_to_anchor=(1, 1), fontsize="small", frameon=False)
    return figure
