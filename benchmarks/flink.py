"""What a live post costs on Flink, beside the local runner, on the same broker and the same posts.

    python benchmarks/flink.py FOLDER [--windows 10] [--posts 30000] [--runners local flink] [BEAM_OPTION...]

The posts are written ahead of the pipeline, so the rate is the most that `earshot run` holds. The CPU counted is that
of `earshot run`, its Java job server and Flink's two processes, after some windows that warm up Java's compiler. The
broker and this script, which plays the connector, are the same for both runners and are left out. The profile gives
the CPU of each kind of thread, by the names that Linux has for them.
"""

import argparse
import logging
import re
import subprocess
import sys
import time
from collections import Counter
from contextlib import ExitStack, closing, suppress
from pathlib import Path

import msgspec
import numpy as np
import psutil
from stream import read_texts

from pipeline.broker.local import LocalBroker
from pipeline.broker.topics import Topics
from pipeline.config.rules import new_loop
from pipeline.connectors.registry import load_study
from pipeline.connectors.topics import ControlReader, PostsWriter, read_tail
from pipeline.live.preparation import connect
from pipeline.runners.flink import LocalFlink
from pipeline.store.checkpoints import save_checkpoint
from transforms.windows.wire import Watched

WINDOW_SECONDS = 100
FIRST_WINDOW = 17_000_000
IDLE_SECONDS = 20
ACCOUNTS = [f"did:plc:{number:024d}" for number in range(1000)]
STUDY = f"""
keywords = ["trump", "clinton", "election", "covid"]
window = "{WINDOW_SECONDS}s"
k = {len(ACCOUNTS)}
warm_start = "known"
source = {{ type = "external" }}
"""


class Connector:
    """Writes windows of posts by followed accounts, and waits for the pipeline's answer to the last."""

    def __init__(self, posts: PostsWriter, control: ControlReader, run: subprocess.Popen, texts: list[str]) -> None:
        self._posts, self._control, self._run, self._texts = posts, control, run, texts
        self._window, self._rng = FIRST_WINDOW, np.random.default_rng(0)
        posts.seal(window=self._window - 1, window_seconds=WINDOW_SECONDS, opening=True)

    def play(self, windows: int, posts: int) -> None:
        for _ in range(windows):
            start, end = (window * WINDOW_SECONDS * 10**6 for window in (self._window, self._window + 1))
            draws = self._rng.integers([len(ACCOUNTS), len(self._texts)], size=(posts, 2)).tolist()
            for number, (author, text) in enumerate(draws):
                post = {"id": str(start + number), "author": ACCOUNTS[author], "text": self._texts[text]}
                raw = msgspec.json.encode(post | {"time": "2023-11-14T22:13:20Z"})
                self._posts.write(raw, type="payload", window=self._window, why="followed", time=start)
            watched = [Watched(ACCOUNTS, [(start, end)])]
            self._posts.seal(window=self._window, window_seconds=WINDOW_SECONDS, watched=watched)
            self._window += 1

    def wait(self) -> None:
        while (newest := self._control.newest) is None or newest.window < self._window:
            self._control.poll(0.05)
            if self._run.poll() is not None:
                raise SystemExit("earshot run has ended")


def cpu_seconds(processes: dict[str, psutil.Process]) -> Counter:
    """By process and kind of thread. Threads that have ended count as "other"."""
    seconds = Counter()
    for name, process in processes.items():
        seconds[f"{name}: other"] = sum(process.cpu_times()[:2])
        for thread in process.threads() if name == "taskmanager" else []:
            with suppress(OSError):
                kind = re.sub(r"[\d#-]", "", Path(f"/proc/{process.pid}/task/{thread.id}/comm").read_text()).strip()
                seconds[f"{name}: {kind}"] += thread.user_time + thread.system_time
                seconds[f"{name}: other"] -= thread.user_time + thread.system_time
    return seconds


def cpu_since(before: Counter, processes: dict[str, psutil.Process]) -> Counter:
    seconds = cpu_seconds(processes)
    seconds.subtract(before)
    return seconds


def measure(runner: str, broker: LocalBroker, options: argparse.Namespace, beam_options: list[str]) -> float:
    """Print a runner's figures, and return its CPU-seconds for each post."""
    path = options.folder / f"{runner}.toml"
    path.write_text(STUDY + f'kafka = {{ servers = "{broker.settings.servers}" }}\n')
    study = load_study(str(path))
    known = new_loop(study)
    known.listener.add(ACCOUNTS)
    save_checkpoint(study.warm_start, known)
    kafka, topics = connect(study), Topics(study.name)

    with ExitStack() as stack:
        command, processes = [sys.executable, "-m", "pipeline", "run", path], {}
        if runner == "flink":
            flink = stack.enter_context(LocalFlink(options.folder / "flink"))
            command += ["--runner=flink", f"--flink_master={flink.master}", *beam_options]
            processes = {name: psutil.Process(part.process.pid) for name, part in flink.processes.items()}
        run = stack.enter_context(subprocess.Popen(command))
        stack.callback(run.terminate)
        posts = stack.enter_context(closing(PostsWriter(kafka, topics.posts, read_tail(kafka, topics.posts))))
        control = stack.enter_context(closing(ControlReader(kafka, topics.control, study.name)))
        connector = Connector(posts, control, run, read_texts(options.texts).to_pylist())
        connector.wait()
        processes["python"] = psutil.Process(run.pid)
        if runner == "flink":
            (processes["job server"],) = processes["python"].children()
        connector.play(options.warm_up, options.posts)
        connector.wait()

        before, began = cpu_seconds(processes), time.monotonic()
        connector.play(options.windows, options.posts)
        connector.wait()
        busy, seconds = cpu_since(before, processes), time.monotonic() - began
        time.sleep(IDLE_SECONDS / 2)  # the last window's rows are still on their way
        before = cpu_seconds(processes)
        time.sleep(IDLE_SECONDS)
        idle = cpu_since(before, processes)

    count = options.windows * options.posts
    print(f"{runner}: {1e6 * busy.total() / count:.0f} µs of CPU a post, {count / seconds:,.0f} posts a second")
    print(f"  idle: {idle.total() / IDLE_SECONDS:.1%} of a core")
    for name, _ in (busy + idle).most_common(14):
        print(f"  {name}: {1e6 * busy[name] / count:.0f} µs a post, {idle[name] / IDLE_SECONDS:.1%} idle", flush=True)
    return busy.total() / count


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, allow_abbrev=False)
    parser.add_argument("folder", type=Path, help="A new folder.")
    for name, default in (("windows", 10), ("warm-up", 10), ("posts", 30_000)):
        parser.add_argument(f"--{name}", type=int, default=default)
    parser.add_argument("--runners", nargs="+", choices=["local", "flink"], default=["local", "flink"])
    parser.add_argument("--texts", nargs="*", default=[])
    options, beam_options = parser.parse_known_args()
    logging.getLogger("kafka").setLevel(logging.ERROR)
    options.folder.mkdir()
    with LocalBroker(options.folder / "kafka", login=False) as broker:
        costs = {runner: measure(runner, broker, options, beam_options) for runner in options.runners}
    if len(costs) == 2:
        print(f"Flink costs {costs['flink'] / costs['local']:.1f} times as much for each post.")


if __name__ == "__main__":
    main()
