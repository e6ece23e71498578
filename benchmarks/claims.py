"""Test the thesis's claims about real data on public streams, under the rules of `earshot replay`.

    python benchmarks/claims.py DATA WORK [CLAIM...] [--seeds N]

DATA holds 20news-bydate.tar.gz and streams/{congress,trolls,forum}.parquet. Two models are trained into WORK once.
Every policy is tuned alike: four values of its main parameter are played on the first fifth of the stream, and the
best is kept. A figure is the reward earned after that fifth, as mean ± standard error over the seeds.
"""

import argparse
import subprocess
import sys
from collections import Counter
from pathlib import Path

import numpy as np
import pyarrow as pa
from cases import CASES, row

from pipeline.config.rules import new_loop
from pipeline.config.settings import ReplayOptions, Settings
from pipeline.experiments.compare.prepared import prepare
from pipeline.experiments.simulation import standard_error
from policy_state.accounts import hash_texts, is_sampled
from policy_state.feedback import Steering
from transforms.classify.analyser import load_analyser
from transforms.messages import Messages
from transforms.windows.recorded import play

USUAL_K = {"congress": 50, "trolls": 20, "forum": 100}
CONTEXTS_FROM = {"congress": "trolls", "trolls": "congress", "forum": "congress"}  # never the stream replayed
SCALES = (1, 0.1, 0.01, 0.001)
# The parameter that sets how much each policy explores, and the values that are tried.
GRIDS = {
    "cucb": ("b", SCALES),
    "cucbv": ("c", SCALES),
    "ucb-delta": ("delta", (0.01, 0.05, 0.5, 0.99)),
    "moss": ("horizon", (10_000, 2880, 1000, 300)),
    "thompson": ("noise", (0.1, 0.01, 0.001, 0.0001)),
    "discounted-ucb": ("b", SCALES),
    "sliding-window-ucb": ("b", SCALES),
    "samp-linucb": ("c_alpha", (1, 0.25, 0.05, 0.01)),
    "hidden-linucb": ("noise", SCALES),
    "state-ts": ("sigma", (1, 0.3, 0.1, 0.03)),
}
FIXED = {"thompson": {"family": "gaussian"}}


class Stream:
    """One stream, classified once and played many times."""

    def __init__(self, arguments, name, window="1h", *, contexts=False, **topic):
        self.seeds = arguments.seeds
        if "keywords" not in topic:
            topic = {"model": str(trained_model(arguments, CONTEXTS_FROM[name])), "topic": "politics"} | topic
        self.settings = Settings.of(window=window, **{"k": USUAL_K[name]} | topic)
        path = arguments.data / "streams" / f"{name}.parquet"
        with prepare([str(path)], self.settings, ReplayOptions(), terms=contexts) as prepared:
            self.messages = Messages(pa.concat_tables(map(prepared.layout.block, prepared.layout.spans)))
        self.windows = prepared.layout.windows
        self.opening = len(self.windows) // 5

    def rewards(self, settings, windows, start_from=()):
        """The reward of each window, and how many accounts became known."""
        loop = new_loop(settings)
        loop.open(windows[0], Steering(seeds=start_from))
        played = play(loop, self.messages, windows, load_analyser(settings.topic))
        return np.array([earned(window.seen) for window in played]), len(loop.listener.accounts)

    def tuned(self, policy, start_from=(), **changes):
        """The policy's settings, with the value that earns most in the opening."""
        settings = self.settings.but(policy=policy, **changes | {"set": FIXED.get(policy, {}) | changes.get("set", {})})
        if policy not in GRIDS:
            return settings
        name, values = GRIDS[policy]
        tried = [settings.but(set=settings.rules.params | {name: value}) for value in values]
        return max(tried, key=lambda own: self.rewards(own, self.windows[: self.opening], start_from)[0].sum())

    def runs(self, settings, windows, start_from=()):
        """Each seed's rewards by window, and the mean number of accounts known at the end."""
        runs = [self.rewards(settings.but(seed=seed), windows, start_from) for seed in range(self.seeds)]
        return np.array([rewards for rewards, _ in runs]), np.mean([known for _, known in runs])

    def total(self, policy, start_from=(), **changes):
        settings = self.tuned(policy, start_from, **changes)
        chosen = f" ({settings.rules.params[GRIDS[policy][0]]})" if policy in GRIDS else ""
        return figure(self.runs(settings, self.windows, start_from)[0][:, self.opening :].sum(axis=1)) + chosen

    def most_answered(self):
        """The three accounts most reposted or answered in the opening, standing in for the thesis's news outlets."""
        opening = self.messages.window < self.windows[self.opening]
        counts = np.bincount(self.messages.target[opening], minlength=self.messages.nobody + 1)[:-1]
        return self.messages.accounts[np.argsort(-counts, kind="stable")[:3]].tolist()

    def sampled_panel(self, rate):
        """The thesis's static panel: the k best earners in a sample of the opening's messages."""
        messages = self.messages
        opening = np.flatnonzero(messages.window < self.windows[self.opening])
        shown = opening[is_sampled(hash_texts(messages.column("id", opening).to_pylist()), rate, 0, 0)]
        hits = shown[messages.on_topic(shown, load_analyser(self.settings.topic))]
        earners = np.where(messages.kind[hits] == 0, messages.author[hits], messages.target[hits])
        counts = Counter(messages.accounts[earners[earners != messages.nobody]].tolist())
        return [account for account, _ in counts.most_common(self.settings.rules.k)]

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


def indices(arguments):
    """CUCBV comes first at every k and on every topic, and every index policy beats random."""
    policies = ["cucbv", "cucb", "ucb-delta", "moss", "random"]
    row("Stream", "Topic", "k", *policies)
    for name, usual in USUAL_K.items():
        for topic in ("politics", "religion", "science"):
            stream = Stream(arguments, name, topic=topic)
            for k in (usual // 4, usual, usual * 4) if topic == "politics" else (usual,):
                row(name, topic, k, *(stream.total(policy, k=k) for policy in policies))


def contexts(arguments):
    """SampLinUCB beats CUCBV, HiddenLinUCB beats both, and both gain from a larger sample."""
    rates = (0, 0.1, 1)
    row("Stream", "cucbv", "Policy", *(f"p = {rate}" for rate in rates))
    for name in ("congress", "trolls"):  # the forum's texts are reduced to common words
        stream = Stream(arguments, name, contexts=True)
        baseline = stream.total("cucbv")
        for policy in ("samp-linucb", "hidden-linucb"):
            row(name, baseline, policy, *(stream.total(policy, sample_rate=rate) for rate in rates))


def discovery(arguments):
    """Starting from three accounts, CUCBV earns three times as much as random, and HiddenLinUCB twice CUCBV."""
    row("Stream", "Sample", "Policy", "By window 80", "By window 140", "At the end", "Accounts known")
    runs = [(0, "random"), (0, "cucbv"), (0.01, "static"), (0.01, "cucbv"), (0.01, "hidden-linucb")]
    for name in ("congress", "forum"):  # most of the trolls' reposts name no target
        stream = Stream(arguments, name, contexts=True)
        for rate, policy in runs:
            start_from = stream.sampled_panel(rate) if policy == "static" else stream.most_answered()
            changes = {"set": {"accounts": start_from}} if policy == "static" else {}
            changes |= {"discover": "interactions", "sample_rate": rate, "sample_unit": "message"}
            # The opening serves only to tune, and to pick the three accounts and the panel. All then start afresh.
            settings = stream.tuned(policy, start_from, **changes)
            rewards, known = stream.runs(settings, stream.windows[stream.opening :], start_from)
            totals = (figure(rewards[:, :end].sum(axis=1)) for end in (80, 140, None))
            row(name, str(rate), policy, *totals, f"{known:,.0f}")


def rhythms(arguments):
    """On 500 accounts, State TS wins when the reward is activity, but not when it is the topic."""
    baselines = ["cucb", "cucbv", "thompson", "discounted-ucb", "sliding-window-ucb"]
    row("Reward", "state-ts d = 5", "d = 10", "d = 20", *baselines)
    stream = Stream(arguments, "congress", "30m")
    for reward, dimensions in (("topic", (5,)), ("activity", (5, 10, 20))):
        options = {"start_from": stream.random_authors(500), "max_accounts": 500, "k": 50, "reward": reward}
        states = [stream.total("state-ts", set={"d": d}, **options) if d in dimensions else "" for d in (5, 10, 20)]
        row(reward, *states, *(stream.total(policy, **options) for policy in baselines))


def hybrid(arguments):
    """Earshot's default policy, which is not tuned, beside the published ones."""
    policies = ["hybrid", "cucbv", "cucb", "moss", "thompson", "discounted-ucb", "random"]
    row("Case", *policies)
    for name, case in CASES.items():
        if case.stream in USUAL_K:
            stream = Stream(arguments, case.stream, case.window, keywords=case.keywords.split(","), k=case.k)
            row(name, *map(stream.total, policies))


CLAIMS = {claim.__name__: claim for claim in (indices, contexts, discovery, rhythms, hybrid)}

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
