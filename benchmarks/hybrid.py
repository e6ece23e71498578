"""Measure the hybrid policy on public streams, as a share of what the best fixed set in hindsight earns.

    python benchmarks/hybrid.py STREAMS EXPERIMENT CASE_OR_GROUP... [--seeds N] [--model MODEL]

STREAMS is the folder of the files named in cases.py. The experiments:

    alone       hybrid
    baselines   hybrid beside greedy and a tuned CUCBV
    rivals      every other policy that needs no contexts or, with --model, every one that does
    ablations   hybrid without each of its parts
    sampling    hybrid at rising sample rates
    contexts    hybrid with and without LDA contexts; needs a --model trained on another stream
"""

import argparse
from pathlib import Path

import numpy as np
from cases import CASES, GROUPS, opened
from msgspec.structs import replace

from pipeline.config.rules import new_loop
from policy_state import EarshotError, PerAccount, policy_names
from policy_state.hybrid import memory
from policy_state.hybrid.features import PRIOR
from policy_state.policies.hybrid import Hybrid
from policy_state.registry import policy_type


def without_features(*words):
    dropped = [any(word in name for word in words) for name in PRIOR]

    class Ablated(Hybrid):
        def _describe(self, rows, window):
            accounts = super()._describe(rows, window)
            accounts.features[dropped] = 0
            return accounts

    return Ablated


class Deaf(Hybrid):
    def remember(self, seen, window, pace):
        watched = {name: value[: seen.watched] for name, value in seen._asdict().items() if name != "watched"}
        super().remember(seen._replace(**watched), window, pace)


class Frozen(Hybrid):
    def _fit(self, accounts, seen):
        pass


class Incurious(Hybrid):
    def _curiosity(self, accounts):
        return 0


class Steady(Hybrid):
    def pace(self, written, expected):
        return 1.0


class WithContexts(Hybrid):
    """Learns which LDA topics go with on-topic messages, and adds an account's leaning to them as a feature."""

    _features = PRIOR | {"leaning": (0, 0, 0.5)}
    leaning = PerAccount(shape=lambda policy: (2,))  # the sum of its windows' lifts, and their number

    def __init__(self, params, setup):
        super().__init__(params, setup)
        self.themes = np.zeros((2, setup.dimensions))  # relevant and judged messages, by LDA topic

    def see(self, rows, contexts):
        wrote = contexts.any(axis=1)
        rows, contexts = rows[wrote], contexts[wrote]
        relevant, judged = self.themes
        usual = (relevant.sum() + 1) / (judged.sum() + 10)
        lifts = contexts @ ((relevant + 1) / (judged * usual + 1))
        self.leaning[rows] = 0.98 * self.leaning[rows] + np.column_stack([lifts, np.ones(len(rows))])
        self.themes += self.tallies[rows][:, [memory.RELEVANT, memory.JUDGED], -1].T @ contexts

    def _describe(self, rows, window):
        accounts, (lifts, windows) = super()._describe(rows, window), self.leaning[rows].T
        leaning = np.log((lifts + 1) / (windows + 1)).astype(np.float32)
        return accounts._replace(features=np.vstack([accounts.features, leaning]))


def variants(experiment, model):
    """By label: changes to the case's settings, or a class that stands in for the hybrid policy."""
    if experiment == "rivals":
        names = [name for name in policy_names() if policy_type(name).needs_contexts == bool(model)]
        return {name: {"policy": name} for name in names if name != "hybrid"}
    others = {
        "alone": {},
        "baselines": {
            "greedy": {"policy": "epsilon-greedy", "set": {"c": 0}},
            "cucbv c=0.01": {"policy": "cucbv", "set": {"c": 0.01}},
        },
        "ablations": {
            "no learned weights": Frozen,
            "no curiosity": Incurious,
            "no overhearing": Deaf,
            "no pace": Steady,
            "no hour of day": without_features("hour of day"),
            "no recency": without_features(", days", ", hours", ", now", "just watched", "just heard", "silence"),
            "no time of discovery": without_features("discovered"),
        },
        "sampling": {f"sample rate {rate}": {"sample_rate": rate} for rate in (0.02, 0.1, 0.5)},
        "contexts": {"with contexts": WithContexts},
    }
    return {"hybrid": {}} | others[experiment]


def reward_of(variant, arena, settings):
    if isinstance(variant, dict):
        return arena.play(replace(settings, **variant)).reward
    # A listener passes contexts on only if its rules came from a policy that takes them.
    loop = new_loop(replace(settings, policy="linucb") if variant is WithContexts else settings)
    loop.listener.policy = variant(Hybrid.Params(), loop.listener.policy.setup)
    return arena.play(settings, loop).reward


def line(label, shares):
    error = f" ± {np.std(shares, ddof=1) / np.sqrt(len(shares)):.3f}" if len(shares) > 1 else ""
    return f"  {label:24}{np.mean(shares):.3f}{error}"


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("streams", type=Path)
    parser.add_argument("experiment", choices=["alone", "baselines", "rivals", "ablations", "sampling", "contexts"])
    parser.add_argument("cases", nargs="+", choices=[*GROUPS, *CASES], metavar="CASE_OR_GROUP")
    parser.add_argument("--seeds", type=int, default=3)
    parser.add_argument("--model")
    options = parser.parse_args()
    names = [name for given in options.cases for name in GROUPS.get(given, [given])]
    contenders = variants(options.experiment, options.model)
    shares = {label: [] for label in contenders}
    for name in names:
        print(name, flush=True)
        with opened(name, options.streams, options.model) as (arena, settings, best_fixed):
            for label, variant in contenders.items():
                try:
                    rewards = [reward_of(variant, arena, replace(settings, seed=seed)) for seed in range(options.seeds)]
                except EarshotError as error:
                    print(f"  {label:24}{error}")
                    continue
                shares[label].append(np.array(rewards) / best_fixed)
                print(line(label, shares[label][-1]), flush=True)
    print("mean of the cases, ± the standard error over seeds")
    for label, per_case in shares.items():
        if len(per_case) == len(names):
            print(line(label, np.mean(per_case, axis=0)))


if __name__ == "__main__":
    main()
