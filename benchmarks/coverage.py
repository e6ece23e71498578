"""How often the interval for missed activity covers the truth, on replays of a recorded stream.

    python benchmarks/coverage.py FILE... --keywords a,b [--window 1h] [--k 50] [--random-share 0.1] [--seeds 200]

Each seed is a whole replay. Its interval is checked after a tenth of the windows, when hits are few, and at the end.
A normal interval from the same sums stands beside it.
"""

import argparse
import math
from statistics import NormalDist

import numpy as np
import pyarrow as pa

from pipeline.config.rules import new_loop
from pipeline.config.settings import ReplayOptions, Settings
from pipeline.experiments.compare.prepared import prepare
from pipeline.results.coverage import LEVEL, RandomSlots
from policy_state.feedback import Steering
from transforms.classify.analyser import load_analyser
from transforms.messages import Messages
from transforms.windows.recorded import play


def on_topic_authors(messages, windows, analyser):
    """For each window, how many on-topic messages each account wrote."""
    for window in windows:
        positions = messages.in_window(window)
        codes, counts = np.unique(
            messages.author[positions[messages.on_topic(positions, analyser)]], return_counts=True
        )
        yield dict(zip(messages.accounts[codes].tolist(), counts.tolist(), strict=True))


def replay_once(settings, messages, windows, written, checks):
    """The sums and the truth after each number of windows in `checks`."""
    loop, known, truth, counts, chances = new_loop(settings), set(), 0, [], []
    loop.open(windows[0], Steering())
    for played, wrote in zip(play(loop, messages, windows, load_analyser(settings.topic)), written, strict=True):
        choice = played.choice
        heard = [wrote.get(account, 0) for account in choice.accounts]
        truth += sum(count for account, count in wrote.items() if account in known) - sum(heard)
        counts += heard
        chances += [choice.chance if reason == "random" else math.nan for reason in choice.reasons]
        known.update(account for account, _ in played.found)
        if choice.window + 1 - windows[0] in checks:
            slots = RandomSlots()
            slots.add(np.array(counts), np.array(chances))
            yield slots, truth


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("files", nargs="+")
    parser.add_argument("--keywords", required=True)
    parser.add_argument("--window", default="1h")
    parser.add_argument("--k", type=int, default=50)
    parser.add_argument("--policy", default="hybrid")
    parser.add_argument("--random-share", type=float, default=0.1)
    parser.add_argument("--seeds", type=int, default=200)
    options = vars(parser.parse_args())
    paths, seeds = options.pop("files"), options.pop("seeds")
    settings = Settings.of(**options | {"keywords": options["keywords"].split(",")})

    with prepare(paths, settings, ReplayOptions(workers=1), terms=False) as prepared:
        messages = Messages(pa.concat_tables(prepared.layout.block(span) for span in prepared.layout.spans))
    windows = prepared.layout.windows
    written = list(on_topic_authors(messages, windows, load_analyser(settings.topic)))
    checks = sorted({len(windows) // 10, len(windows)})
    runs = [list(replay_once(settings.but(seed=seed), messages, windows, written, checks)) for seed in range(seeds)]

    print(f"{seeds} seeds, stated level {LEVEL:.0%}")
    print("windows  median hits  estimate/truth  covered  median low..high/truth  normal interval covered")
    for check, results in zip(checks, zip(*runs, strict=True), strict=True):
        rows = [(*slots.missed()[:3], slots.hits, math.sqrt(slots.variance), truth) for slots, truth in results]
        estimate, low, high, hits, error, truth = np.array(rows).T
        covered = np.mean((low <= truth) & (truth <= high))
        normal = np.mean(abs(estimate - truth) <= NormalDist().inv_cdf((1 + LEVEL) / 2) * error)
        print(
            f"{check:7}  {np.median(hits):11.0f}  {estimate.sum() / truth.sum():14.2f}  {covered:7.1%}  "
            f"{np.median(low / truth):16.2f}..{np.median(high / truth):.2f}  {normal:23.1%}"
        )


if __name__ == "__main__":
    main()
