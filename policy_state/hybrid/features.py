"""Turn memory into features. Arrays here hold an account in each column, so that a feature is contiguous."""

from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from policy_state.arrays import Rows
from policy_state.hybrid import memory as m

Singles = NDArray[np.float32]

# Each feature's weight before anything is learned, in the forecasts of paying messages written, of messages
# received, and of the share on topic. A rate is a log ratio: the lasting one to the population's, and each
# other to the next slower.
PRIOR = {
    "constant": (0, 0, 0),
    "writing, lasting": (-0.35, 0, 0),
    "receiving, lasting": (0, -0.2, 0),
    "on topic, lasting": (0, 0, 0.2),
    "writing, days": (0.8, 0, 0),
    "receiving, days": (0, 0.6, 0),
    "on topic, days": (0, 0, 0.6),
    "writing, hours": (0.3, 0.1, 0),
    "receiving, hours": (0, 0.4, 0),
    "on topic, hours": (0, 0, 0.4),
    "writing, now": (0.2, 0.1, 0),
    "receiving, now": (0, 0.5, 0),
    "on topic, now": (0, 0, 0.3),
    "overheard writing, lasting": (0, 0, 0),
    "overheard writing, days": (0.1, 0, 0),
    "overheard writing, hours": (0, 0, 0),
    "overheard writing, now": (0.7, 0.3, 0),
    "overheard receiving, lasting": (0, 0.3, 0),
    "overheard receiving, days": (0, 0.3, 0),
    "overheard receiving, hours": (0, 0, 0),
    "overheard receiving, now": (0, 0.6, 0),
    "just discovered": (0.3, 0.5, 0),
    "just watched": (-0.45, -0.1, 0),
    "just heard": (0.3, 0.5, 0),
    "just heard on topic": (0, 0, 0.2),
    "paying share": (0, 0, 0),
    "hour of day": (1.4, 0.5, 0),
    "silence": (-0.2, 0, 0),
    "unfamiliar": (-0.1, -0.2, 0),
    "discovered late": (-0.2, 0.15, 0),
    "discovered long ago": (0.15, 0.1, 0),
    "discovered last window": (0, 0, 0),
}

# A faster rate leaves the slower one only after about this many events, or this much exposure.
_EVENTS_TO_MOVE = np.array([[1.2], [0.6], [3.0]], np.float32)
_EXPOSURE_TO_MOVE = (1000, 50, 3)
_HOUR_PRIOR = 3.0  # messages
_OVERHEARD_AS_RECEIVED = 0.25


class Description(NamedTuple):
    features: Singles  # in the order of `PRIOR`
    baselines: Singles  # the three forecasts by lasting rates alone, as logarithms
    writing: Singles  # the lasting rate
    tallies: Singles  # by kind and scale
    since: Singles  # windows since each of the moments in `Memory.last`, from 1


def describe(memory: m.Memory, rows: Rows | slice, window: int) -> Description:
    tallies = np.ascontiguousarray(memory.tallies[rows].transpose(1, 2, 0))
    since = np.maximum(memory.t - memory.last[rows].T, 1).astype(np.float32, order="C")
    population = memory.population.astype(np.float32)[:, None]
    events, trials = tallies[m.EVENTS], tallies[m.TRIALS]
    events[m.RECEIVING, 0] += _OVERHEARD_AS_RECEIVED * tallies[m.OVERHEARD_RECEIVING, 0]

    prior_events = m.PRIOR_EVENTS.astype(np.float32)[:, None]
    lasting = (events[:, 0] + prior_events) / (trials[:, 0] + prior_events / population)
    ratios, rate = [lasting[: m.PAID] / population[: m.PAID]], lasting[: m.PAID]
    for scale, exposure in enumerate(_EXPOSURE_TO_MOVE, 1):
        inertia = 1 / (rate / _EVENTS_TO_MOVE + 1 / exposure)
        faster = (events[: m.PAID, scale] + inertia * rate) / (trials[: m.PAID, scale] + inertia)
        ratios.append(faster / rate)
        rate = faster

    writing = lasting[m.WRITING]
    exposure_at_hour, written_at_hour = memory.by_hour[rows, int(memory.hour_of(window))].T
    acquaintance = tallies[m.WRITTEN, 0] + tallies[m.RECEIVED, 0] + tallies[m.EXPOSURE, 0] * population[m.WRITING]
    unfamiliar = 1 / (1 + 0.25 * acquaintance)
    logs = np.log(lasting)
    features = np.vstack(
        [
            np.ones_like(writing),
            np.log(np.concatenate(ratios)),
            np.log(1 + 1.5 * np.concatenate(tallies[m.OVERHEARD_WRITING :])),
            1 / np.sqrt(since),
            logs[m.PAID] - np.log(population[m.PAID]),
            np.log((written_at_hour + _HOUR_PRIOR) / (exposure_at_hour * writing + _HOUR_PRIOR)),
            0.5 * np.log(1 + memory.silence[rows]),
            unfamiliar,
            unfamiliar * (memory.lateness[rows] - memory.log_elapsed),
            0.5 * np.log(since[m.DISCOVERED] / memory.t),
            1 / since[m.DISCOVERED],
        ]
    )
    logs[m.WRITING] += logs[m.PAID]
    return Description(features, logs[: m.PAID], writing, tallies, since)
