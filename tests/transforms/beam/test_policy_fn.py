"""The stateful DoFn, driven by hand so that its state can be inspected, rolled back and handed to another worker."""

import copy
import json
import random
from collections import defaultdict

import msgspec
import numpy as np
import pyarrow as pa
import pytest

from pipeline.store.checkpoints import save_checkpoint
from pipeline.store.orders import give_order
from policy_state import EarshotError, Listener, Rules
from transforms import ipc
from transforms.beam import cells
from transforms.beam.policy import CONTROL, PolicyFn
from transforms.classify.analyser import load_analyser
from transforms.classify.spec import TopicSpec
from transforms.loop import Loop
from transforms.windows.arrivals import parse_arrivals
from transforms.windows.wire import Gap, RecordKey, Result, Seal, Watched

TOPIC = TopicSpec(keywords=["flood"])
LENGTH, SECOND, FIRST = 60, 1_000_000, 28_000_000


class Cell(list):
    """Stands for both of Beam's kinds of state: a bag, read whole, and a single value."""

    add = list.append

    def read(self):
        return list(reversed(self))  # a bag keeps no order


class Value(list):
    def read(self):
        return self[0] if self else None

    def write(self, value):
        self[:] = [value]


class Job:
    def __init__(self, run, policy="cucb"):
        self.run = str(run)
        save_checkpoint(self.run, Loop(Listener(Rules(k=2, policy=policy, window_seconds=LENGTH))))
        give_order(self.run, "seed", ["ann", "bob", "cat"], 0)
        self.state, self.worker = (Value(), Cell(), Cell()), PolicyFn("study", self.run, TOPIC)
        self.controls, self.results = {}, []

    def feed(self, records):
        batch = parse_arrivals(records, load_analyser(TOPIC), terms=False).to_bytes()
        for output in self.worker.process((b"policy", batch), *self.state):
            if output.tag == CONTROL:
                message = json.loads(output.value[1])
                self.controls[message["window"] - FIRST] = message["accounts"]
            else:
                self.results.append(msgspec.json.decode(output.value[1], type=Result))
        return self

    def rows(self, table):
        parts = [ipc.from_bytes(result.tables[table]) for result in self.results if table in result.tables]
        return pa.concat_tables(parts).to_pylist() if parts else []

    def plays(self):
        listener = cells.restore(self.state[2].read()).listener
        return dict(zip(listener.accounts.ids, listener.policy.plays.tolist(), strict=True))


def payload(window, serial, author="ann", text="flood", post_id=None, **mark):
    post = {"id": post_id or f"{window}-{serial}", "author": author, "text": text, "time": "2023-03-28T10:40:00Z"}
    key = RecordKey(type="payload", window=FIRST + window, serial=serial, **mark)
    return msgspec.json.encode(key), json.dumps(post).encode()


def seals(window, count=0, seconds=None, **fields):
    start = (FIRST + window) * LENGTH * SECOND
    seconds = {"ann": LENGTH, "bob": LENGTH} if seconds is None else seconds
    watched = [Watched([account], [(start, start + time * SECOND)]) for account, time in seconds.items()]
    fields = {"window": FIRST + window, "window_seconds": LENGTH, "partitions": 2, "sealed_at": 1} | fields
    key = msgspec.json.encode(RecordKey(type="seal", window=FIRST + window))
    return [(key, msgspec.json.encode(Seal(partition=p, count=count, watched=watched, **fields))) for p in range(2)]


OPENING = seals(-1, seconds={}, opening=True)


def a_stream(windows=12):
    rng, records = random.Random(0), list(OPENING)
    for window in range(windows):
        count = rng.randrange(4)
        records += [payload(window, serial, rng.choice(["ann", "bob", "dan"])) for serial in range(count)]
        records += seals(window, count)
    return records


def test_a_window_waits_for_every_seal_and_every_record(tmp_path):
    job = Job(tmp_path).feed([*OPENING, payload(0, 0), seals(0, 2)[0]])
    assert list(job.feed([seals(0, 2)[1]]).controls) == [0]
    assert list(job.feed([payload(0, 0)]).controls) == [0]  # a resent record is not the missing one
    assert list(job.feed([payload(0, 1, "bob", "cats")]).controls) == [0, 1]
    assert [row["id"] for row in job.rows("posts")] == ["0-0", "0-1"]


@pytest.mark.parametrize("seed", range(5))
def test_resends_local_disorder_and_batching_change_nothing(seed, tmp_path):
    rng, records = random.Random(seed), a_stream()
    expected = Job(tmp_path / "tidy").feed(records)
    by_window = defaultdict(list)
    for record in records:
        by_window[json.loads(record[0])["window"] // 2] += [record] * rng.choice([1, 1, 2])
    jumbled = [record for group in by_window.values() for record in rng.sample(group, len(group))]
    job = Job(tmp_path / "jumbled")
    while jumbled:
        size = rng.randint(1, 9)
        job.feed(jumbled[:size])
        del jumbled[:size]
    assert job.controls == expected.controls
    assert len(job.controls) == 13
    assert all(job.rows(table) == expected.rows(table) for table in ("exposure", "posts", "windows"))


def test_silence_is_learned_but_a_short_watch_is_not(tmp_path):
    start = FIRST * LENGTH * SECOND
    gaps = [Gap(start + 30 * SECOND, start + 60 * SECOND, "cut off")]
    job = Job(tmp_path).feed([*OPENING, payload(0, 0, "bob"), *seals(0, 1, {"ann": 30, "bob": 29}, gaps=gaps)])
    exposure = {row["account"]: (row["seconds"], row["reward"]) for row in job.rows("exposure") if row["seconds"]}
    assert exposure == {"ann": (30, 0), "bob": (29, None)}
    assert job.plays() == {"ann": 1, "bob": 0, "cat": 0}
    assert [row["cause"] for row in job.rows("gaps")] == ["cut off"]


def test_a_window_that_stays_short_closes_as_incomplete(tmp_path):
    job = Job(tmp_path).feed([*OPENING, payload(0, 0), *seals(0, 2), *seals(1), *seals(2)])
    assert not job.rows("windows")
    job.feed(seals(3))
    assert [row["followed"] for row in job.rows("windows")] == [0, 2, 2, 2]
    assert [row["cause"] for row in job.rows("gaps")] == [
        "incomplete: 1 of the window's 2 records reached the pipeline"
    ]
    assert len(job.rows("posts")) == 1
    job.feed([payload(0, 1), (b"not a mark", b"\xff")])
    assert ["after its window had closed" in row["reason"] for row in job.rows("rejected")] == [False, True]


def test_a_late_or_redelivered_post_earns_nothing(tmp_path):
    clock = FIRST * LENGTH * SECOND
    again, late = payload(1, 0, post_id="0-0"), payload(1, 1, why="late", time=clock)
    job = Job(tmp_path).feed([*OPENING, payload(0, 0), *seals(0, 1), again, late, *seals(1, 2)])
    assert [row["reward"] > 0 for row in job.rows("windows")] == [True, False]
    assert [(row["id"], row["window_start"].timestamp()) for row in job.rows("posts")] == [
        ("0-0", clock / SECOND),
        ("1-1", clock / SECOND),
    ]
    assert job.results[-1].outcome.duplicates == 1


def test_a_failed_bundle_or_a_new_worker_does_not_learn_twice(tmp_path):
    records = a_stream()
    expected = Job(tmp_path / "smooth", "hybrid").feed(records)
    job = Job(tmp_path / "rough", "hybrid").feed(records[:20])
    before = copy.deepcopy(job.state)
    job.feed(records[20:30])
    job.state = before  # Beam rolls its state back; the worker's memory has moved on
    job.feed(records[20:35])
    job.worker = PolicyFn("study", job.run, TOPIC)
    assert job.feed(records[35:]).controls == expected.controls
    assert cells.restore(job.state[2].read()).to_bytes() == cells.restore(expected.state[2].read()).to_bytes()


def test_seals_of_another_length_are_refused(tmp_path):
    with pytest.raises(EarshotError, match="windows of 30s"):
        Job(tmp_path).feed([*OPENING, *seals(0, window_seconds=30)])


def test_a_large_window_is_cut_into_messages_that_fit(tmp_path):
    rng = random.Random(0)
    records = [payload(0, serial, text=rng.randbytes(4000).hex()) for serial in range(1500)]
    job = Job(tmp_path).feed([*OPENING, *records, *seals(0, len(records))])
    assert job.results[-1].parts > 3
    assert max(len(msgspec.json.encode(result)) for result in job.results) < 8 << 20
    assert len(job.rows("posts")) == len(records)


def test_a_million_accounts_with_contexts_fit_in_small_cells():
    listener = Listener(Rules(k=5000, policy="hidden-linucb", dimensions=30))
    listener.add([f"did:plc:{number:024d}" for number in range(1_000_000)])
    rng = np.random.default_rng(0)
    followed = listener.choose(0).accounts
    contexts = dict(zip(followed, rng.dirichlet(np.ones(30), len(followed)), strict=True))
    listener.learn(0, dict(zip(followed, rng.random(len(followed)), strict=True)), contexts)
    bag = Cell()
    cells.store_snapshot(bag, Loop(listener).to_bytes())
    assert len(bag) > 50
    assert max(map(len, bag)) < 8_000_000
    restored, original = cells.restore(bag.read()).listener.choose(1), listener.choose(1)
    assert restored.accounts == original.accounts
    assert (restored.scores == original.scores).all()
