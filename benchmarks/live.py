"""Drive the live loop through a real local broker, with the default policy and many known accounts.

    python benchmarks/live.py FOLDER --windows 100 --posts 70000 [--known 1000000] [--k 5000] [--texts A.parquet]

The connector, `earshot run` and `earshot archive` are the real ones. The platform gives each 100 s window's posts
as fast as they are taken and then waits for the next follow set, so the rate shown is the most that the whole loop
holds. Latency runs from the window's end to that set's arrival. With --settle a window ends only once the pipeline
is idle, as it would be if the same posts had been spread over the 100 s; without it, latency includes the backlog.
"""

import argparse
import subprocess
import sys
import threading
import time
from collections.abc import Sequence
from contextlib import ExitStack, closing
from pathlib import Path

import msgspec
import numpy as np
import psutil
from measuring import memory_gb
from stream import read_texts

from pipeline.allocation import tune_allocation
from pipeline.broker.local import LocalBroker
from pipeline.broker.topics import Topics
from pipeline.config.rules import new_loop
from pipeline.connectors.capture import Capture
from pipeline.connectors.registry import context_of, load_study
from pipeline.connectors.source import Event, Finished, Payload, Source, Tick, Watching
from pipeline.connectors.topics import ControlReader, PostsWriter, read_tail
from pipeline.live.preparation import connect
from pipeline.store.checkpoints import save_checkpoint
from pipeline.store.run import RunDirectory

WINDOW = 100_000_000
START = 17_000_000 * WINDOW
STUDY = """
keywords = ["trump", "clinton", "election", "covid"]
window = "100s"
k = {k}
newcomers = 0
warm_start = "known"
[source]
type = "external"
"""


class Firehose(Source):
    """Every post is by a followed account, and a third repost another known one."""

    lock_step = True

    def __init__(self, options: argparse.Namespace, pipeline: int) -> None:
        self._options, self._pipeline = options, pipeline
        self._texts = read_texts(options.texts).to_pylist()
        self._rng = np.random.default_rng(0)
        self._accounts: list[str] = []
        self._now, self._sent = START, 0
        self._events: list[Event] = []
        self.began = self._ended_at = self._cpu_at_end = 0.0
        self.latencies: list[float] = []
        self.busy: list[float] = []  # the pipeline's CPU seconds during each of those waits
        self.memory: list[float] = []

    def follow(self, accounts: frozenset[str]) -> None:
        if self._accounts:
            self.latencies.append(time.monotonic() - self._ended_at)
            self.busy.append(cpu_seconds(self._pipeline) - self._cpu_at_end)
            self.memory.append(memory_gb(self._pipeline))
        else:
            self.began = time.monotonic()
        self._accounts = sorted(accounts)
        self._events = [Watching(self._now, accounts)]

    def poll(self, timeout: float) -> Sequence[Event]:
        if not self._accounts:
            return [Tick(START)]
        count = min(2000, self._options.posts - self._sent)
        if not count:
            while self._options.settle and psutil.Process(self._pipeline).cpu_percent(0.3) > 10:
                pass
            self._now, self._sent, self._ended_at = self._now + WINDOW, 0, time.monotonic()
            self._cpu_at_end = cpu_seconds(self._pipeline)
            return [Finished(self._now) if self._now == START + self._options.windows * WINDOW else Tick(self._now)]
        events, self._events = self._events, []
        draws = self._rng.integers([len(self._accounts), len(self._texts), 3 * self._options.known], size=(count, 3))
        for number, (author, text, target) in enumerate(draws.tolist(), self._sent):
            post = {"id": str(self._now + number), "author": self._accounts[author], "text": self._texts[text]}
            post |= {"kind": "repost", "target": account(target)} if target < self._options.known else {}
            raw = msgspec.json.encode(post | {"time": "2023-11-14T22:13:20Z"})
            events.append(Payload(self._now, raw, (post["author"],)))
        self._sent += count
        return events


def account(number: int) -> str:
    return f"did:plc:{number:024d}"


def cpu_seconds(pid: int) -> float:
    return sum(psutil.Process(pid).cpu_times()[:2])


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("folder", type=Path, help="A new folder.")
    for name, default in (("windows", 100), ("posts", 70_000), ("known", 1_000_000), ("k", 5000)):
        parser.add_argument(f"--{name}", type=int, default=default)
    parser.add_argument("--settle", action="store_true")
    parser.add_argument("--texts", nargs="*", default=[])
    options = parser.parse_args()
    tune_allocation()
    options.folder.mkdir()
    path = options.folder / "benchmark.toml"
    path.write_text(STUDY.format(k=options.k))
    study = load_study(str(path))
    known = new_loop(study)
    known.listener.add([account(number) for number in range(options.known)])
    save_checkpoint(study.warm_start, known)
    del known

    with LocalBroker(study.broker_folder) as broker, ExitStack() as stack:
        kafka, topics, pids = connect(study), Topics(study.name), {"broker": broker.pid, "connector": None}
        for role in ("run", "archive"):
            process = stack.enter_context(subprocess.Popen([sys.executable, "-m", "pipeline", role, path]))
            stack.callback(process.terminate)
            pids[role] = process.pid
        source = Firehose(options, pids["run"])
        posts = stack.enter_context(closing(PostsWriter(kafka, topics.posts, read_tail(kafka, topics.posts))))
        control = stack.enter_context(closing(ControlReader(kafka, topics.control, study.name)))
        Capture(study, context_of(study), source, posts, control).run(threading.Event())
        while not (summary := RunDirectory(study.out).summary()).finished:
            time.sleep(0.1)
        seconds = time.monotonic() - source.began
        print("CPU seconds:", ", ".join(f"{role} {cpu_seconds(pid):.0f}" for role, pid in pids.items()))

    counts = summary.counts
    print(f"{counts.posts:,} of {options.posts * options.windows:,} posts archived, {counts.accounts:,} accounts known")
    print(f"{counts.posts / seconds:,.0f} posts a second, over {counts.windows:,} windows and {seconds:.0f} s")
    median, slow, worst = np.percentile(source.latencies, [50, 99, 100])
    print(f"Window's end to follow set: median {median:.2f} s, 99th percentile {slow:.2f} s, worst {worst:.2f} s")
    costliest = ", ".join(f"{source.busy[n]:.2f} in window {n + 1}" for n in np.argsort(source.busy)[::-1][:5])
    print(f"The pipeline's CPU seconds in that time: median {np.median(source.busy):.2f}; most: {costliest}")
    fifths = np.array_split(source.memory, min(5, len(source.memory)))
    print("Pipeline memory in each fifth of the run (median GB):", *(f"{np.median(part):.2f}" for part in fifths))


if __name__ == "__main__":
    main()
