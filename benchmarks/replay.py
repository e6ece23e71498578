"""Measure the whole of `earshot replay` against a baseline, side by side in one run.

    python benchmarks/replay.py FOLDER duckdb|sparse|model|obvious|memory... [--against CHECKOUT] [--model MODEL] ...

duckdb:  keywords on tweets as JSON lines, against DuckDB doing the parsing, matching and summing alone.
sparse:  a real stream of many small windows (--sparse FILE).
model:   an SVM, LDA and hidden-linucb.
obvious: the same, against Beam with one element per post.
memory:  the same on ten times the posts, for its peak memory.

With --against, another checkout of Earshot runs each replay too. MODEL comes from `earshot train --labelled
20newsgroups --corpus ...`. Streams are kept in FOLDER for the next run. The contenders take turns and each one's best
round counts, because other work on a shared machine only ever slows a round down.
"""

import argparse
import json
import shutil
import sys
from pathlib import Path

from measuring import HERE, measure, python_of
from stream import read_texts, write_stream

KEYWORDS = "covid,covid19,coronavirus,pandemic,vaccine"
SAMPLE = 10_000
BASELINES = [sys.executable, Path(__file__).with_name("baselines.py")]


def stream(options, posts):
    path = options.folder / f"{posts}.jsonl"
    if not path.exists():
        write_stream(posts, str(path), read_texts(options.texts))
    return path


def replay(*arguments, checkout=HERE):
    return [*python_of(checkout), "-m", "pipeline", "replay", *arguments, "--out"]


def with_model(options, posts):
    policy = ["--policy", "hidden-linucb", "--k", 100, "--window", "100s"]
    return [stream(options, posts), "--model", options.model, "--topic", "politics", *policy]


def race(options, arguments, **rivals):
    """Show a replay's best round against each rival's. A command's last argument is added: where to write."""
    commands = {"earshot": replay(*arguments)} | rivals
    if options.against:
        commands["other"] = replay(*arguments, checkout=options.against.resolve())
    rounds = {name: [] for name in commands}
    for _ in range(options.rounds):
        for name, command in commands.items():
            shutil.rmtree(options.folder / name, ignore_errors=True)
            rounds[name].append(cost := measure([*command, options.folder / name], options.cores))
            print(f"  {name}: {cost}", flush=True)
    best = {name: (min(c.wall for c in own), min(c.cpu for c in own)) for name, own in rounds.items()}
    wall, cpu = best.pop("earshot")
    for name, (their_wall, their_cpu) in best.items():
        print(f"Against {name}: {wall / their_wall:.2f}x the time, {cpu / their_cpu:.2f}x the CPU")
    return wall


def duckdb(options):
    path = stream(options, options.posts)
    arguments = [path, "--keywords", KEYWORDS, "--k", 100, "--window", "100s"]
    race(
        options, arguments, one_worker=replay(*arguments, "--workers", 1), duckdb=[*BASELINES, "duckdb", path, KEYWORDS]
    )
    found = json.loads((options.folder / "earshot" / "summary.json").read_text())["counts"]["on_topic_in_stream"]
    print(f"On topic: {found:,}, and by DuckDB: {json.loads((options.folder / 'duckdb').read_text())['on_topic']:,}")


def sparse(options):
    race(options, [options.sparse, "--keywords", KEYWORDS, "--k", 50, "--window", "15m"])


def model(options):
    race(options, with_model(options, options.posts))


def obvious(options):
    baseline = [*BASELINES, "obvious", stream(options, SAMPLE), options.model]
    wall = race(options, with_model(options, options.posts), obvious=baseline)
    seconds = json.loads((options.folder / "obvious").read_text())["seconds"]
    print(f"Against the obvious pipeline: {seconds / SAMPLE * options.posts / wall:.0f}x the speed per post")


def memory(options):
    race(options, with_model(options, 10 * options.posts))


if __name__ == "__main__":
    questions = {question.__name__: question for question in (duckdb, sparse, model, obvious, memory)}
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("folder", type=Path)
    parser.add_argument("questions", nargs="+", choices=questions)
    for flag in ("--against", "--model", "--sparse"):
        parser.add_argument(flag, type=Path)
    parser.add_argument("--posts", type=int, default=1_500_000)
    parser.add_argument("--rounds", type=int, default=3)
    parser.add_argument("--cores", type=int, default=2)
    parser.add_argument("--texts", nargs="*", default=[])
    given = parser.parse_args()
    given.folder.mkdir(exist_ok=True)
    for question in given.questions:
        print(question)
        questions[question](given)
