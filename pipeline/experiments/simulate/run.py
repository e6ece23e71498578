"""Find an experiment by name, and play every player of it on the same datasets."""

from collections.abc import Callable
from dataclasses import dataclass

import numpy as np

from pipeline.experiments.simulate import published
from pipeline.experiments.simulate.experiment import Experiment, Setting, outcomes
from policy_state.arrays import Floats
from policy_state.errors import EarshotError

EXPERIMENTS = {
    "noisy-profiles": published.NOISY_PROFILES,
    "hidden-contexts": published.HIDDEN_CONTEXTS,
    "relational": published.RELATIONAL,
    "relational-large": published.RELATIONAL_LARGE,
    "periodic": published.PERIODIC,
    "periodic-mixed": published.PERIODIC_MIXED,
    "periodic-small": published.PERIODIC_SMALL,
    "poisson": published.POISSON,
    "discovery": published.DISCOVERY,
}
_CURVE_POINTS = 200


@dataclass(frozen=True)
class Result:
    """One setting's cumulative outcomes at the windows `marks`, by player (best first), seed and mark."""

    setting: Setting
    marks: list[int]
    curves: dict[str, Floats]


def find_experiment(name: str) -> Experiment:
    if name not in EXPERIMENTS:
        raise EarshotError(f"There is no experiment named {name!r}. Choose from: {', '.join(EXPERIMENTS)}.")
    return EXPERIMENTS[name]


def run_setting(setting: Setting, measure: str, seeds: int, advance: Callable[[], None] = lambda: None) -> Result:
    marks = np.unique(np.linspace(setting.windows, 1, _CURVE_POINTS).astype(int))
    curves = {label: np.empty((seeds, len(marks))) for label in setting.players}
    for seed in range(seeds):
        world = setting.world(np.random.default_rng([seed, 0]), setting.windows)
        for label, player in setting.players.items():
            history = player(world, setting.k, np.random.default_rng([seed, 1]))
            curves[label][seed] = outcomes(world, setting.k, history, measure).cumsum()[marks - 1]
            advance()
    ranking = sorted(curves, key=lambda label: curves[label][:, -1].mean(), reverse=measure == "reward")
    return Result(setting, marks.tolist(), {label: curves[label] for label in ranking})
