"""Store a month of a live study through the archiver, and measure what it then costs to use.

    python benchmarks/month.py FOLDER [--windows 26000]

The month has windows of 100 s, k = 50 and 20 posts a window, each with a payload shaped like Bluesky's. To build it
quickly, the rows of 100 windows share a commit. The last 100 windows are committed one at a time, as they are live.
Costs are CPU-seconds. Those of commands include starting Python. The study is left in FOLDER.
"""

import argparse
import json
import resource
import subprocess
import sys
import time
from collections.abc import Callable
from pathlib import Path

import msgspec
import numpy as np
import psutil
import pyarrow as pa

from pipeline.config.rules import new_loop
from pipeline.connectors.registry import load_study
from pipeline.live.archiver import Archiver
from pipeline.live.graph import results_of
from pipeline.results.report import Refresher
from pipeline.store.checkpoints import save_checkpoint
from pipeline.store.manifest import LiveProgress
from pipeline.store.run import RunDirectory, new_summary
from pipeline.store.tables import TABLES, conform
from policy_state.feedback import Steering
from transforms.posts import MICROSECONDS
from transforms.windows.wire import WindowStats

FIRST, LENGTH, K, POSTS, SHARED = 17_000_000, 100, 50, 20, 100
STUDY = f"""name = "month"
out = "run"
window = "{LENGTH}s"
k = {K}
keywords = ["climate"]
discover = "active"
[source]
type = "external"
"""
EARSHOT = [sys.executable, "-m", "pipeline"]


class Month:
    """Makes up a study's rows and sends them to a real archiver."""

    def __init__(self, folder: Path) -> None:
        self.rng = np.random.default_rng(0)
        self.accounts = np.array([f"did:plc:{self.rng.bytes(12).hex()}" for _ in range(5000)], object)
        self.words = np.array([self.rng.bytes(self.rng.integers(1, 5)).hex() for _ in range(20_000)], object)
        folder.mkdir(parents=True)
        (folder / "study.toml").write_text(STUDY)
        study = load_study(str(folder / "study.toml"))
        self.run, summary, loop = RunDirectory(study.out), new_summary(study, "live", study.name), new_loop(study)
        summary.progress = LiveProgress()
        self.run.create(summary)
        loop.open(FIRST, Steering(seeds=self.accounts.tolist()))
        save_checkpoint(self.run.path, loop)
        self.archiver, self.window = Archiver(self.run), FIRST
        seeds = {"account": self.accounts, "how": ["seed"] * len(self.accounts)}
        self.send(
            FIRST - 1, WindowStats(opening=True), {"accounts": table("accounts", [FIRST] * len(self.accounts), seeds)}
        )

    def send(self, window: int, outcome: WindowStats, tables: dict[str, pa.Table]) -> None:
        for result in results_of("month", window, outcome, tables, 1 << 20):
            self.archiver.receive(self.archiver.offset, msgspec.json.encode(result))

    def add(self, count: int, **more: pa.Table) -> float:
        """Store some windows in one commit, and return what that cost the archiver."""
        windows = np.arange(self.window, self.window + count)
        tables, self.window = self.rows(windows) | more, self.window + count
        outcome = WindowStats(sealed_at=int(time.time() * 1000), requested=K, applied=K)

        def store() -> None:
            for window in windows.tolist():
                self.send(window, outcome, tables if window == windows[-1] else {})
            assert self.archiver.commit()
            self.archiver.sweep()

        return cpu_of(store)

    def rows(self, windows: np.ndarray) -> dict[str, pa.Table]:
        """Forty accounts are followed throughout, and the other ten change with every window."""
        count, rng = len(windows), self.rng
        changing = 40 + (windows[:, None] * 10 + np.arange(10)) % (len(self.accounts) - 40)
        followed = self.accounts[np.hstack([np.tile(np.arange(40), (count, 1)), changing])]
        slots = np.repeat(np.arange(count) * K, POSTS) + rng.integers(0, K, count * POSTS)
        authors, on_topic = followed.ravel()[slots], rng.random(len(slots)) < 0.3
        texts = [" ".join(words) for words in self.words[rng.zipf(1.3, (len(slots), 25)) % len(self.words)].tolist()]
        noise = rng.bytes(36 * len(slots)).hex()
        keys = [noise[start : start + 72] for start in range(0, len(noise), 72)]
        posts = {
            "id": [f"at://{author}/app.bsky.feed.post/{key[:13]}" for author, key in zip(authors, keys, strict=True)],
            "author": authors,
            "text": texts,
            "time": np.repeat(windows, POSTS) * LENGTH * MICROSECONDS + 1,
            "kind": ["post"] * len(slots),
            "on_topic": on_topic,
            "why": ["followed"] * len(slots),
            "raw": list(map(payload, authors, keys, texts)),
        }
        messages, relevant = (np.bincount(each, minlength=count * K) for each in (slots, slots[on_topic]))
        exposure = {
            "account": followed.ravel(),
            "seconds": np.full(count * K, float(LENGTH)),
            "reward": relevant.astype(float),
            "score": rng.random(count * K),
            "reason": ["policy"] * (count * K),
            "messages": messages,
            "on_topic": relevant,
            "received": np.zeros(count * K, int),
        }
        earned = relevant.reshape(count, K).sum(axis=1)
        totals = {"known": [len(self.accounts)] * count, "followed": [K] * count, "posts": [POSTS] * count}
        return {
            "posts": table("posts", np.repeat(windows, POSTS), posts),
            "exposure": table("exposure", np.repeat(windows, K), exposure),
            "windows": table("windows", windows, totals | {"on_topic": earned, "reward": earned.astype(float)}),
        }


def payload(author: str, key: str, text: str) -> str:
    return (
        f'{{"did":"{author}","time_us":1700000000000000,"kind":"commit","commit":{{"rev":"{key[:13]}",'
        f'"operation":"create","collection":"app.bsky.feed.post","rkey":"{key[:13]}","record":{{'
        f'"$type":"app.bsky.feed.post","createdAt":"2023-11-14T22:13:20.000Z","langs":["en"],"text":"{text}"}},'
        f'"cid":"{key[13:]}"}}}}'
    )


def table(name: str, windows: object, columns: dict[str, object]) -> pa.Table:
    columns = columns | {"window_start": np.asarray(windows) * LENGTH * MICROSECONDS}
    return conform(name, pa.table({key: pa.array(each, TABLES[name].field(key).type) for key, each in columns.items()}))


def cpu_of(work: Callable[[], object]) -> float:
    def spent() -> float:
        usages = map(resource.getrusage, (resource.RUSAGE_SELF, resource.RUSAGE_CHILDREN))
        return sum(usage.ru_utime + usage.ru_stime for usage in usages)

    before = spent()
    work()
    return spent() - before


def command(*arguments: object) -> float:
    return cpu_of(lambda: subprocess.run(list(map(str, arguments)), check=True, stdout=subprocess.DEVNULL))


def show(name: str, value: object) -> None:
    print(f"{name}: {json.dumps(round(value, 3) if isinstance(value, float) else value)}", flush=True)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("folder", type=Path)
    parser.add_argument("--windows", type=int, default=26_000)
    arguments = parser.parse_args()
    month = Month(arguments.folder)
    run, memory = Path(month.run.path), []

    def stored() -> list[Path]:
        return [path for path in run.rglob("*") if path.is_file()]

    while month.window - FIRST < arguments.windows - SHARED:
        month.add(SHARED)
        memory.append(psutil.Process().memory_info().rss >> 20)
        if month.window - FIRST == 1500:
            show("files after 1,500 windows", len(stored()))
    commits = [month.add(1) for _ in range(SHARED)]
    show("files", len(stored()))
    show("megabytes", sum(path.stat().st_size for path in stored()) >> 20)
    show("archiver's peak MB in each fifth", [int(each.max()) for each in np.array_split(np.array(memory), 5)])
    show("one window's commit, mean", float(np.mean(commits)))

    show("the archiver's refresh of the report", cpu_of(lambda: Refresher(month.run).refresh(now=True)))
    assert (run / "report.html").exists()
    show("earshot report", command(*EARSHOT, "report", run))
    show("earshot why", command(*EARSHOT, "why", run, month.accounts[0]))
    show("exposure in pandas", command(sys.executable, "-c", f"import pandas; pandas.read_parquet('{run}/exposure')"))
    show("earshot verify", command(*EARSHOT, "verify", run))

    victim = next(month.run.scan("posts", ["id"]))["id"][0].as_py()
    show("a commit with a deletion", month.add(1, deletions=conform("deletions", pa.table({"id": [victim]}))))
    assert not len(month.run.posts_by_id([victim]))
    show("earshot forget, of an account in every file", command(*EARSHOT, "forget", run, month.accounts[1]))
    assert month.accounts[1] not in month.run.read("posts", ["author"])["author"].unique().to_pylist()


if __name__ == "__main__":
    main()
