"""How well each way of defining a topic ranks labelled tweets, and how fast text is analysed.

    python benchmarks/topics.py precision tweet-topics.json [--model MODEL]
    python benchmarks/topics.py speed POSTS.parquet --model MODEL
    python benchmarks/topics.py keywords POSTS.parquet --keywords A,B --release FOLDER

FOLDER is a checkout of release 0.1.0 (commit 8ad43b7).
MODEL is trained on 20 Newsgroups; for `speed`, with a corpus too.
"""

import argparse
import json
import os
import subprocess
import sys
import time
from collections.abc import Callable
from pathlib import Path
from unittest.mock import patch

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
from sklearn.metrics import average_precision_score, precision_recall_fscore_support
from threadpoolctl import threadpool_limits

from transforms.classify import trained as contexts
from transforms.classify.analyser import Analyser
from transforms.classify.embedder import Embedder
from transforms.classify.meaning import Learned, Similar
from transforms.classify.spec import TopicSpec

EXAMPLES, DRAWS = 200, 10
# Each label's description, and the nearest classes of 20 Newsgroups.
TOPICS = {
    "science_&_technology": ("Science and technology: research, software, gadgets and space.", "science"),
    "sports_&_gaming": (
        "Sports and gaming: matches, teams, players and video games.",
        "rec.sport.baseball,rec.sport.hockey",
    ),
    "business_&_entrepreneurs": ("Business and entrepreneurs: companies, markets, money and startups.", None),
}


def precision(path: str, model: str | None) -> None:
    tweets = json.loads(Path(path).read_text(encoding="utf-8"))
    texts = pa.array([tweet["text"] for tweet in tweets])
    embedder = Embedder(TopicSpec().embedding_model)
    print(f"{'':34} average precision (worst draw); precision and recall at the default threshold")
    for label, (description, classes) in TOPICS.items():
        truth = np.array([tweet["label_name"] == label for tweet in tweets])
        print(f"{label}: {truth.mean():.1%} of {len(truth):,} tweets")
        if model and classes:
            report("20 Newsgroups SVM", [measure(Analyser(TopicSpec(model=model, topic=classes)), texts, truth)])
        report("description", [measure(Similar(embedder, [description]), texts, truth)])
        for name, yes_count, no_count, extra in [
            ("50 yes alone", 50, 0, []),
            ("200 examples: 50 yes, 150 no", 50, 150, []),
            ("200 examples: 100 yes, 100 no", 100, 100, []),
            ("200 examples drawn at random", None, None, []),
            ("the same with the description", None, None, [description]),
        ]:
            results = []
            for seed in range(DRAWS):
                order = np.random.default_rng(seed).permutation(len(truth))
                order = order[:EXAMPLES] if yes_count is None else order
                yes, no = order[truth[order]][:yes_count], order[~truth[order]][:no_count]
                given = texts.take(yes).to_pylist() + extra, texts.take(no).to_pylist()
                topic = Learned(embedder, *given) if len(no) else Similar(embedder, given[0])
                # By text, so that a copy of an example is not tested on either.
                unseen = ~np.isin(texts.to_numpy(zero_copy_only=False), given[0] + given[1])
                results.append(measure(topic, texts.filter(unseen), truth[unseen]))
            report(name, results)


def measure(topic: Analyser | Learned | Similar, texts: pa.Array, truth: np.ndarray) -> tuple[float, ...]:
    scores = np.maximum(topic.scores(texts), -1e9)
    at_threshold = precision_recall_fscore_support(truth, scores >= topic.threshold, average="binary", zero_division=0)
    return average_precision_score(truth, scores), *at_threshold[:2]


def report(name: str, results: list[tuple[float, ...]]) -> None:
    average, precise, recalled = np.mean(results, axis=0)
    print(f"  {name:32} {average:.3f} ({min(results)[0]:.3f})  {precise:.2f}  {recalled:.2f}")


def speed(path: str, model: str) -> None:
    texts = pq.read_table(path, columns=["text"])["text"].combine_chunks()
    print(f"{len(texts):,} posts of {texts.nbytes / len(texts):.0f} bytes; posts per CPU-second:")
    trained = Analyser(TopicSpec(model=model, topic="politics"))
    for name in ("SVM and terms, first pass", "SVM and terms, second pass"):
        print(f"  {name:28} {len(texts) / seconds(lambda: trained.analyse(texts, terms=True)):9,.0f}")
    embedder, few = Embedder(TopicSpec().embedding_model), texts[:: len(texts) // 200 + 1].to_pylist()
    print(f"  {'embeddings, not cached':28} {len(few) / seconds(lambda: list(map(embedder.compute, few))):9,.0f}")

    _, terms = trained.analyse(texts[:10_000], terms=True)
    for size in (20, 100):
        parts = [terms[start : start + size] for start in range(0, len(terms) - size + 1, size)]
        spent = sum(seconds(lambda p=part: trained.contexts(p, np.arange(len(p)), len(p))) for part in parts)
        print(f"contexts of {size} one-post accounts: {1000 * spent / len(parts):.2f} ms")
    ours = trained.contexts(terms, np.arange(len(terms)), len(terms))
    with patch.object(contexts, "STEPS", 50):
        longer = trained.contexts(terms, np.arange(len(terms)), len(terms))
    print(f"50 steps would move {np.abs(ours - longer).sum(axis=1).mean() / 2:.1%} of a mixture's weight")


# Run in a process of its own, since the release's packages have the same names. It times one pass for each line read.
RELEASED = """
import sys, time, pyarrow.parquet as pq
from transforms.analysis import Analyser, TopicSpec
texts = pq.read_table(sys.argv[1], columns=["text"])["text"].combine_chunks()
analyser = Analyser(TopicSpec(keywords=sys.argv[2].split(",")))
for size in map(int, sys.stdin):
    start = time.process_time()
    found = sum(analyser.analyse(texts[at : at + size])[0].sum() for at in range(0, min(len(texts), 500 * size), size))
    print(time.process_time() - start, found, flush=True)
"""


def keywords(path: str, words: str, release: str) -> None:
    """The release and this code take turns, so that both meet the same load; each is given its best of nine."""
    texts = pq.read_table(path, columns=["text"])["text"].combine_chunks()
    exact, loose = (Analyser(TopicSpec(keywords=words.split(","), match=match)) for match in ("exact", "loose"))
    ways = {"exact": exact.analyse, "exact, naming the keywords": exact.columns, "loose": loose.analyse}
    command = [sys.executable, "-c", RELEASED, os.path.abspath(path), words]
    pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE, "text": True}
    with subprocess.Popen(command, cwd=release, env=os.environ | {"PYTHONPATH": release}, **pipes) as released:
        for size in (100_000, 20):
            batches = [texts[at : at + size] for at in range(0, min(len(texts), 500 * size), size)]
            best = dict.fromkeys(["release", *ways], np.inf)
            for _ in range(9):
                print(size, file=released.stdin, flush=True)
                spent, found = released.stdout.readline().split()
                best["release"] = min(best["release"], float(spent))
                for name, way in ways.items():
                    best[name] = min(best[name], seconds(lambda w=way, b=batches: list(map(w, b))))
            ours, posts = sum(exact.analyse(batch)[0].sum() for batch in batches), sum(map(len, batches))
            print(f"{posts:,} posts in batches of {size:,}; {ours:,} match, and {int(found):,} did in the release")
            for name, spent in best.items():
                print(f"  {name:28} {posts / spent:10,.0f} a CPU-second; {spent / best['release']:.2f} of its time")


def seconds(work: Callable[[], object]) -> float:
    start = time.process_time()
    work()
    return time.process_time() - start


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("what", choices=["precision", "speed", "keywords"])
    parser.add_argument("path")
    parser.add_argument("--model")
    parser.add_argument("--keywords", default="covid,election,essay,climate change")
    parser.add_argument("--release")
    arguments = parser.parse_args()
    if arguments.what == "speed" and not arguments.model:
        parser.error("speed needs --model")
    if arguments.what == "keywords" and not arguments.release:
        parser.error("keywords needs --release")
    with threadpool_limits(1):
        if arguments.what == "keywords":
            keywords(arguments.path, arguments.keywords, os.path.abspath(arguments.release))
        else:
            {"precision": precision, "speed": speed}[arguments.what](arguments.path, arguments.model)
