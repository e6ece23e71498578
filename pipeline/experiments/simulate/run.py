"""Find an experiment by name, play every player of it on the same datasets, and write its table and plots."""

import csv
import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import NamedTuple

import msgspec
import numpy as np
from matplotlib import colormaps
from matplotlib.figure import Figure

from pipeline.experiments.simulate.experiment import Experiment, Setting, outcomes
from policy_state.arrays import Floats

_CURVE_POINTS = 200
FORMAT_VERSION = 1
FILES = TABLE, TOTALS, PLOT = "results.csv", "results.json", "curves.png"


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
    """`gap` is to the next best player. Players share datasets, so its error is that of paired differences."""

    setting: str
    policy: str
    mean: float
    standard_error: float
    gap: float | None
    gap_standard_error: float | None


def standard_error(values: Floats) -> Floats:
    """Of the mean over the first axis, which is seeds."""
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
