"""Time a full replay (parse, clean, SVM, LDA, hidden-linucb, run directory) against its baselines, in one run.

    python benchmarks/replay.py MODEL FOLDER [--posts 1500000] [--format jsonl] [--rounds 3] [--texts A.parquet ...]

MODEL comes from `earshot train --labelled 20newsgroups --corpus ...`. Streams are kept in FOLDER for the next run.
All is timed at --posts and at ten times as many, except the obvious pipeline, which gets a sample. The contenders
take turns and each one's best round counts, because other work on a shared machine only ever slows a round down.
"""

import argparse
import json
import shutil
import sys
from pathlib import Path

import pyarrow.parquet as pq
from measuring import Cost, measure
from stream import read_texts, write_stream

from pipeline.config.reading import ReadOptions
from pipeline.inputs.pieces import read_blocks
from transforms.classify.analyser import load_analyser
from transforms.classify.spec import TopicSpec

SAMPLE = 10_000
BASELINES = [sys.executable, Path(__file__).with_name("baselines.py")]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("model")
    parser.add_argument("folder", type=Path)
    parser.add_argument("--posts", type=int, default=1_500_000)
    parser.add_argument("--format", choices=["jsonl", "parquet"], default="jsonl")
    parser.add_argument("--rounds", type=int, default=3)
    parser.add_argument("--texts", nargs="*", default=[])
    options = parser.parse_args()
    folder, posts = options.folder, options.posts
    folder.mkdir(exist_ok=True)

    def stream(count: int, suffix: str = options.format) -> Path:
        path = folder / f"{count}.{suffix}"
        if not path.exists():
            write_stream(count, str(path), read_texts(options.texts))
        return path

    def timed(name: str, count: int, command: list[object], cores: int) -> Cost:
        shutil.rmtree(folder / name, ignore_errors=True)
        cost = measure([*command, folder / name], cores)
        print(f"{name}: {count:,} posts, {cores} cores, {cost.wall:.1f} s, {cost.cpu:.1f} CPU s, {cost.peak_gb:.2f} GB")
        return cost

    def replay(count: int, cores: int) -> Cost:
        flags = ["--model", options.model, "--topic", "politics", "--policy", "hidden-linucb", "--k", 100]
        command = [sys.executable, "-m", "pipeline", "replay", stream(count), *flags, "--window", "100s", "--out"]
        return timed(f"replay-{cores}", count, command, cores)

    sample = stream(SAMPLE, "jsonl")
    analyser = load_analyser(TopicSpec(model=options.model, topic="politics"))
    blocks = read_blocks([str(sample)], ReadOptions())
    on_topic = sum(analyser.analyse(block.posts["text"])[0].sum() for block in blocks)

    def obvious() -> Cost:
        cost = timed("obvious", SAMPLE, [*BASELINES, "obvious", sample, options.model], 1)
        result = json.loads((folder / "obvious").read_text())
        print(f"  {result['seconds']:.1f} s after start-up; on topic: {result['on_topic']}, and batched: {on_topic}")
        return cost._replace(wall=result["seconds"])

    def beam_free(count: int) -> Cost:
        return timed("beam-free", count, [*BASELINES, "beam-free", stream(count), options.model], 1)

    def compare(count: int) -> Cost:
        rounds = [(obvious(), replay(count, 2), replay(count, 1), beam_free(count)) for _ in range(options.rounds)]
        naive, two, one, plain = (min(costs) for costs in zip(*rounds, strict=True))
        exposures = [pq.read_table(folder / name / "exposure") for name in ("beam-free", "replay-1", "replay-2")]
        print("The three chose and earned the same:", exposures[0] == exposures[1] == exposures[2])
        at_length = naive.wall / SAMPLE * count
        print(f"Against the obvious: {at_length / one.wall:.0f}x on one core, {at_length / two.wall:.0f}x on two")
        print(f"CPU against no Beam: {one.cpu / plain.cpu:.2f}x on one core, {two.cpu / plain.cpu:.2f}x on two")
        print(f"Speed on two cores against one: {one.wall / two.wall:.2f}x", flush=True)
        return two

    short, long = compare(posts), compare(10 * posts)
    print(f"Ten times the posts take {long.wall / short.wall:.1f}x the time, on two cores.")


if __name__ == "__main__":
    main()
