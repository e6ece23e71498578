"""Measure `hybrid` on public streams, under the conditions of real studies. cases.py defines the cases.

    python benchmarks/hybrid.py STREAMS EXPERIMENT [CASE or CONDITION]... [--unseen] [--seeds N] [--held-out WORK]

    rivals      recall beside that of what a researcher would do instead
    ablations   recall without each of hybrid's parts, relative to the whole
    stay        recall and turnover when accounts are kept for longer
    sampling    recall at rising sample rates

With --unseen, the cases are those that played no part in making `hybrid`.
With --held-out, each case is played by the network that fit_hybrid.py fitted, in WORK, without that case's stream.
"""

import argparse
from itertools import pairwise, product
from pathlib import Path

import numpy as np
from cases import CASES, CONDITIONS, UNSEEN, Study, judged, row

from policy_state.hybrid import forecaster
from policy_state.policies.hybrid import Hybrid


class Frozen(Hybrid):
    """learning in the study"""

    def correct(self, rows, window, observed, watched):
        pass


class Incurious(Hybrid):
    """curiosity"""

    def _curiosity(self, rows, inputs, logs):
        return 0


class Unprimed(Hybrid):
    """the pilot as evidence"""

    def prime(self, pilot):
        pass


class Deaf(Hybrid):
    """what is seen of unwatched accounts"""

    def remember(self, seen, window, scanned):
        watched = {name: value[: seen.watched] for name, value in seen._asdict().items() if name != "watched"}
        super().remember(seen._replace(**watched), window, scanned)


class Timeless(Hybrid):
    """the hour of day"""

    def hour_of(self, window):
        return 0 * window + 0.5


class Spendthrift(Hybrid):
    """a price on posts"""

    def _price(self, offer, window):
        return -100.0


def geometric_mean(values):
    return np.exp(np.log(np.maximum(values, 1e-3)).mean(axis=0))


def chosen_cases(options):
    for name in [name for name in options.cases if name in options.chosen] or options.cases:
        if options.held_out:
            path = options.held_out / f"without-{options.cases[name].stream}.npz"
            forecaster.fitted = dict(np.load(path)).copy
        yield name, options.cases[name]


def table(options, columns, measure):
    """A row for each case in each condition, and the condition's geometric means."""
    row("Condition", "Case", *columns)
    usual = [name for name, (_, rival) in CONDITIONS.items() if rival]
    for condition in [name for name in CONDITIONS if name in options.chosen] or usual:
        rows = []
        for name, case in chosen_cases(options):
            posts = judged(options.streams, case.stream, case.keywords, case.since)
            rows.append(measure(Study(posts, case, condition)))
            row(condition, name, *rows[-1])
        row(condition, "geometric mean", *geometric_mean(rows))


def recall(options, study, policy=None, **changes):
    return np.mean([study.recall(policy, seed=seed, **changes) for seed in range(options.seeds)])


def rivals(options):
    def measure(study):
        ours, theirs = recall(options, study), np.mean([study.rivals_recall(seed) for seed in range(options.seeds)])
        return ours, theirs, ours / theirs

    table(options, ["hybrid", "Rival", "Ratio"], measure)


def ablations(options):
    parts = [Deaf, Unprimed, Spendthrift, Incurious, Frozen, Timeless]

    def measure(study):
        whole = recall(options, study)
        idle = {Unprimed: not study.pilot, Spendthrift: not study.settings.rules.daily_posts}
        return [1.0 if idle.get(part) else recall(options, study, part) / whole for part in parts]

    table(options, [f"Without {part.__doc__}" for part in parts], measure)


def stay(options):
    stays = [None, "6h", "1d"]

    def measure(study):
        runs = [list(study.play(study.start(stay=length))) for length in stays]
        recalls = [study.recall_of(played) for played in runs]
        sets = [[set(one.choice.accounts) for one in played] for played in runs]
        return recalls + [np.mean([len(new - old) / len(new) for old, new in pairwise(own) if new]) for own in sets]

    table(options, [f"{what}, stay {length}" for what, length in product(("Recall", "Turnover"), stays)], measure)


def sampling(options):
    rates = (0, 0.02, 0.1, 0.5)
    table(options, rates, lambda study: [recall(options, study, sample_rate=rate) for rate in rates])


if __name__ == "__main__":
    experiments = {experiment.__name__: experiment for experiment in (rivals, ablations, stay, sampling)}
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("streams", type=Path)
    parser.add_argument("experiment", choices=experiments)
    parser.add_argument("chosen", nargs="*", metavar="CASE or CONDITION")
    parser.add_argument("--unseen", dest="cases", action="store_const", const=UNSEEN, default=CASES)
    parser.add_argument("--seeds", type=int, default=1)
    parser.add_argument("--held-out", type=Path)
    given = parser.parse_args()
    if unknown := set(given.chosen) - {*given.cases, *CONDITIONS}:
        parser.error(f"{', '.join(unknown)}: choose among {', '.join([*given.cases, *CONDITIONS])}")
    experiments[given.experiment](given)
