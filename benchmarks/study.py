"""Measure live capture in this checkout and, side by side in the same run, in another.

    python benchmarks/study.py FOLDER up|loop... [--against CHECKOUT] [--texts A.parquet ...]

up:   the CPU of a whole `earshot up`, from starting the broker to writing the report. The source is a recording whose
      5,000 accounts are all followed, so every post is delivered.
loop: the posts a second that the loop holds with a million known accounts, and the peak memory of all its processes.
      Each checkout runs its own live.py.

The checkouts take turns and each one's best round counts, because other work only ever slows a round down.
"""

import argparse
import json
import re
import shutil
from collections.abc import Callable
from pathlib import Path

import pyarrow.parquet as pq
from measuring import HERE, Cost, measure, python_of
from stream import ACCOUNTS, read_texts, write_stream

STUDY = f"""
keywords = ["trump", "clinton", "election", "covid"]
window = "15m"
k = {ACCOUNTS}
seeds = "../seeds.txt"
[source]
type = "recording"
files = "../stream.parquet"
"""
LOOP_WINDOWS = 3


def take_turns(options: argparse.Namespace, run: Callable[[Path, Path], Cost]) -> list[list[Cost]]:
    """Each checkout's rounds. `run` is given the checkout, and a folder that does not exist yet."""
    checkouts = [HERE, *([options.against.resolve()] if options.against else [])]
    rounds: list[list[Cost]] = [[] for _ in checkouts]
    for _ in range(options.rounds):
        for checkout, costs in zip(checkouts, rounds, strict=True):
            shutil.rmtree(options.folder / "study", ignore_errors=True)
            costs.append(run(checkout, options.folder / "study"))
            print(f"  {checkout}: {costs[-1]}", flush=True)
    return rounds


def up(options: argparse.Namespace) -> None:
    write_stream(options.posts, str(options.folder / "stream.parquet"), read_texts(options.texts))
    authors = pq.read_table(options.folder / "stream.parquet", columns=["author"])["author"].unique()
    (options.folder / "seeds.txt").write_text("\n".join(authors.to_pylist()))

    def run(checkout: Path, folder: Path) -> Cost:
        folder.mkdir()
        (folder / "study.toml").write_text(STUDY)
        cost = measure([*python_of(checkout), "-m", "pipeline", "up", folder / "study.toml"], options.cores)
        (summary,) = folder.glob("**/summary.json")
        if (stored := json.loads(summary.read_text())["counts"]["posts"]) != options.posts:
            raise SystemExit(f"{checkout} stored {stored:,} of the {options.posts:,} posts.")
        return cost

    ours, *theirs = (min(cost.cpu for cost in costs) for costs in take_turns(options, run))
    print(f"{1e6 * ours / options.posts:.0f} µs of CPU a post", *(f"({ours / cpu:.2f}x the other's)" for cpu in theirs))


def loop(options: argparse.Namespace) -> None:
    def run(checkout: Path, folder: Path) -> Cost:
        sizes = ["--windows", LOOP_WINDOWS, "--posts", options.window_posts, "--known", options.known]
        command = [*python_of(checkout), checkout / "benchmarks" / "live.py", folder, *sizes, "--texts", *options.texts]
        cost = measure(command, options.cores)
        print(cost.printed, end="")
        return cost

    def best(costs: list[Cost]) -> tuple[float, float]:
        rates = (re.search(r"([\d,]+) posts a second", cost.printed)[1].replace(",", "") for cost in costs)
        return max(map(float, rates)), max(cost.peak_gb for cost in costs)

    (rate, memory), *theirs = map(best, take_turns(options, run))
    print(f"{rate:,.0f} posts a second in {memory:.2f} GB")
    for their_rate, their_memory in theirs:
        print(f"Against the other: {rate / their_rate:.2f}x the rate, {memory / their_memory:.2f}x the memory")


if __name__ == "__main__":
    questions = {question.__name__: question for question in (up, loop)}
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("folder", type=Path)
    parser.add_argument("questions", nargs="+", choices=questions)
    parser.add_argument("--against", type=Path)
    parser.add_argument("--texts", nargs="*", default=[])
    for name, default in {"posts": 600_000, "window-posts": 300_000, "known": 10**6, "rounds": 1, "cores": 2}.items():
        parser.add_argument(f"--{name}", type=int, default=default)
    given = parser.parse_args()
    given.folder.mkdir(exist_ok=True)
    for question in given.questions:
        print(question)
        questions[question](given)
