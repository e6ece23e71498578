"""Test the thesis's claims about real data on public streams, under the rules of `earshot replay`.

    python benchmarks/claims.py DATA WORK [CLAIM...] [--seeds N]

DATA holds 20news-bydate.tar.gz and streams/{congress,trolls,forum}.parquet. Two models are trained into WORK once.
Each figure is the total reward, as mean ± standard error over the seeds.
"""

import argparse
import subprocess
import sys
from pathlib import Path

import numpy as np
import pyarrow as pa
from msgspec.structs import replace

from pipeline.config.reading import ReplayOptions
from pipeline.config.rules import new_loop
from pipeline.config.settings import Settings
from pipeline.experiments.compare.prepared import prepare
from pipeline.experiments.simulate.output import standard_error
from policy_state.window import Steering
from transforms.classify.analyser import load_analyser
from transforms.messages import Messages
from transforms.windows.playing import play

USUAL_K = {"congress": 50, "trolls": 20, "forum": 100}
CONTEXTS_FROM = {"congress": "trolls", "trolls": "congress", "forum": "congress"}  # never the stream replayed


class Stream:
    """One stream, featurised once and played many times."""

    def __init__(self, arguments, name, window="1h"):
        self.seeds = arguments.seeds
        model = trained_model(arguments, CONTEXTS_FROM[name])
        self.settings = Settings(model=str(model), topic="politics", window=window, k=USUAL_K[name])
        path = arguments.data / "streams" / f"{name}.parquet"
        with prepare([str(path)], self.settings, ReplayOptions(workers=1), terms=True) as prepared:
            shards = [prepared.layout.block(span) for span in prepared.layout.spans]
        self.messages = Messages(pa.concat_tables(shards))
        self.windows = prepared.layout.windows

    def replay(self, policy, start_from=(), **changes):
        """Each seed's cumulative reward by window, and how many accounts it came to know."""
        curves, known = [], []
        for seed in range(self.seeds):
            settings = replace(self.settings, policy=policy, seed=seed, **changes)
            loop = new_loop(settings)
            loop.open(self.windows[0], Steering(seeds=start_from))
            played = play(loop, self.messages, self.windows, load_analyser(settings))
            curves.append(np.cumsum([earned(window.seen) for window in played]))
            known.append(len(loop.listener.accounts))
        return np.array(curves), np.mean(known)

    def total(self, policy, **options):
        return figure(self.replay(policy, **options)[0][:, -1])

    def most_answered(self):
        """The three accounts most reposted or answered in the first day, standing in for the thesis's news outlets."""
        first_day = self.messages.window < self.windows[0] + 86400 // self.settings.window_seconds
        counts = np.bincount(self.messages.target[first_day], minlength=self.messages.nobody + 1)[:-1]
        return self.messages.accounts[np.argsort(-counts, kind="stable")[:3]].tolist()

    def random_authors(self, count):
        authors = self.messages.authors(np.arange(len(self.messages)))
        return np.random.default_rng(0).choice(authors, count, replace=False).tolist()


def trained_model(arguments, corpus):
    path = arguments.work / f"{corpus}.model"
    if not path.exists():
        arguments.work.mkdir(parents=True, exist_ok=True)
        inputs = ["--labelled", arguments.data / "20news-bydate.tar.gz"]
        inputs += ["--corpus", arguments.data / "streams" / f"{corpus}.parquet"]
        subprocess.run([sys.executable, "-m", "pipeline", "train", *inputs, "--out", path], check=True, stdout=2)
    return path


def earned(seen):
    followed = set(seen.followed)
    return seen.rewards[[account in followed for account in seen.heard]].sum() if len(seen.heard) else 0.0


def figure(totals):
    return f"{totals.mean():,.0f} ± {standard_error(totals):,.0f}"


def row(*cells):
    print("|", " | ".join(map(str, cells)), "|", flush=True)


def indices(arguments):
    """CUCBV comes first at every k, and every index policy beats random."""
    policies = ["cucbv", "cucb", "ucb-delta", "moss", "random"]
    row("Stream", "k", *policies)
    for name, usual in USUAL_K.items():
        stream = Stream(arguments, name)
        params = {"moss": {"horizon": len(stream.windows)}}
        for k in (usual // 4, usual, usual * 4):
            row(name, k, *(stream.total(policy, k=k, set=params.get(policy, {})) for policy in policies))


def contexts(arguments):
    """SampLinUCB beats CUCBV, HiddenLinUCB beats both, and both gain from a larger sample."""
    rates = (0, 0.01, 0.1, 1)
    row("Stream", "cucbv", "Policy", *(f"p = {rate}" for rate in rates))
    for name in ("congress", "trolls"):  # the forum's texts are reduced to common words
        stream = Stream(arguments, name)
        baseline = stream.total("cucbv")
        for policy in ("samp-linucb", "hidden-linucb"):
            row(name, baseline, policy, *(stream.total(policy, sample_rate=rate) for rate in rates))


def discovery(arguments):
    """Starting from three accounts, CUCBV earns three times as much as random, and HiddenLinUCB twice CUCBV."""
    row("Stream", "Sample", "Policy", "By window 80", "By window 140", "At the end", "Accounts known")
    runs = [(0, "random"), (0, "cucbv"), (0.01, "static"), (0.01, "cucbv"), (0.01, "hidden-linucb")]
    for name in ("congress", "forum"):  # most of the trolls' reposts name no target
        stream = Stream(arguments, name)
        for rate, policy in runs:
            curves, known = stream.replay(policy, stream.most_answered(), discover="interactions", sample_rate=rate)
            row(name, rate, policy, *(figure(curves[:, at]) for at in (79, 139, -1)), f"{known:,.0f}")


def rhythms(arguments):
    """On 500 accounts, State TS wins when the reward is activity, but not when it is the topic."""
    baselines = {
        "cucb": {},
        "cucbv": {},
        "thompson": {"family": "gaussian", "noise": 0.01},
        "discounted-ucb": {},
        "sliding-window-ucb": {},
    }
    row("Reward", "state-ts d = 5", "d = 10", "d = 20", *baselines)
    stream = Stream(arguments, "congress", "30m")
    for reward, dimensions in (("topic", (5,)), ("activity", (5, 10, 20))):
        options = {"start_from": stream.random_authors(500), "max_accounts": 500, "k": 50, "reward": reward}
        states = [stream.total("state-ts", set={"d": d}, **options) if d in dimensions else "" for d in (5, 10, 20)]
        row(reward, *states, *(stream.total(policy, set=params, **options) for policy, params in baselines.items()))


CLAIMS = {claim.__name__: claim for claim in (indices, contexts, discovery, rhythms)}

if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("data", type=Path)
    parser.add_argument("work", type=Path)
    parser.add_argument("claims", nargs="*", help=f"any of {', '.join(CLAIMS)}; all by default")
    parser.add_argument("--seeds", type=int, default=2)
    given = parser.parse_args()
    if given.seeds < 2 or not set(given.claims) <= set(CLAIMS):
        parser.error(f"give at least 2 seeds, and claims among {', '.join(CLAIMS)}")
    for claim in given.claims or CLAIMS:
        print(f"\n{CLAIMS[claim].__doc__}")
        CLAIMS[claim](given)
