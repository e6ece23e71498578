"""The live chooser, driven by hand so that its state can be inspected, rolled back and handed to another worker."""

import copy
import json
import random
from collections import defaultdict
from datetime import UTC, datetime

import msgspec
import numpy as np
import pyarrow as pa
import pytest
import zstandard

from pipeline.live.graph import chooser_for, result_records
from pipeline.store.checkpoints import load_checkpoint, prune_checkpoints, resume_point, save_checkpoint
from pipeline.store.tables import conform
from pipeline.store.upgrade import with_new_columns
from policy_state import EarshotError, Listener, Rules
from transforms import ipc
from transforms.blocks import Classification, classify_posts
from transforms.classify.analyser import load_analyser
from transforms.classify.spec import TopicSpec
from transforms.loop import Loop
from transforms.windows.arrivals import parse_arrivals
from transforms.windows.orders import Order
from transforms.windows.state import Chosen, LoopKeeper, State, restore
from transforms.windows.wire import Gap, RecordKey, Result, Seal, Watched

TOPIC = TopicSpec(keywords=["flood"])
LENGTH, SECOND, FIRST = 60, 1_000_000, 28_000_000


class Unordered(list):
    """Stands for one of Beam's bags, which keep no order."""

    add = list.append

    def read(self):
        return list(reversed(self))


def order(action, *accounts, window=0, second=0, **fields):
    time = datetime(2024, 3, 1, second=second, tzinfo=UTC)
    return Order(time=time, window=window and FIRST + window, action=action, accounts=list(accounts), **fields)


def record_of(given):
    return msgspec.json.encode(RecordKey(type="order", window=given.window)), msgspec.json.encode(given)


class Job:
    """A pipeline on a run. If the run has a checkpoint already, this is a restart."""

    def __init__(self, run, policy="cucb", topic=TOPIC, keep_matches=False, **rules):
        self.run, self.how = str(run), Classification(topic=topic)
        if load_checkpoint(self.run) is None:
            listener = Listener(Rules(**{"k": 2, "policy": policy, "window_seconds": LENGTH} | rules))
            loop = Loop(listener, load_analyser(topic).fingerprint)
            loop.orders.add([order("seed", "ann", "bob", "cat")])
            save_checkpoint(self.run, loop)
        self.state = State(pending=Unordered(), loop=Unordered())
        self.worker = chooser_for(self.run, keep_matches=keep_matches)
        self.controls, self.results = {}, []

    def feed(self, records, limit=8 << 20):
        block = classify_posts(parse_arrivals(records).to_block(), self.how)
        for output in self.worker.receive(block, self.state):
            if isinstance(output, Chosen):
                self.controls[output.window - FIRST] = output.accounts
            else:
                values = [value for _, value in result_records(output, "study", limit)]
                self.results += [msgspec.json.decode(value, type=Result) for value in values]
        return self

    def rows(self, table):
        parts = [ipc.from_bytes(result.tables[table]) for result in self.results if table in result.tables]
        return pa.concat_tables(parts).to_pylist() if parts else []

    def plays(self):
        listener = restore(self.state).listener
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


def test_a_payload_is_stored_whole_though_an_unread_field_is_not_utf8(tmp_path):
    tweet = b'{"id_str": "7", "text": "flood", "created_at": 1680000000, "user": {"id_str": "1"}, "source": "%b"}'
    records = [(payload(0, 0)[0], tweet % b"\xff"), payload(0, 1)]
    job = Job(tmp_path).feed([*OPENING, *records, *seals(0, 2)])
    assert {row["raw"].encode() for row in job.rows("posts")} == {tweet % rb"\xff", records[1][1]}


@pytest.mark.parametrize("mark", [{"late": True}, {"why": "late"}], ids=["as today", "as 0.2.0 wrote it"])
def test_a_late_or_redelivered_post_earns_nothing(mark, tmp_path):
    clock = FIRST * LENGTH * SECOND
    again, late = payload(1, 0, post_id="0-0"), payload(1, 1, time=clock, **mark)
    job = Job(tmp_path).feed([*OPENING, payload(0, 0), *seals(0, 1), again, late, *seals(1, 2)])
    assert [row["reward"] > 0 for row in job.rows("windows")] == [True, False]
    assert [(row["id"], row["window_start"].timestamp()) for row in job.rows("posts")] == [
        ("0-0", clock / SECOND),
        ("1-1", clock / SECOND),
    ]
    assert [(row["why"], row["late"]) for row in job.rows("posts")] == [
        ("followed", False),
        (mark.get("why", "followed"), True),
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
    job.worker = chooser_for(job.run)
    assert job.feed(records[35:]).controls == expected.controls
    assert restore(job.state).to_bytes() == restore(expected.state).to_bytes()


@pytest.mark.parametrize(
    "wrong",
    [
        seals(2, window_seconds=30),
        seals(FIRST, window_seconds=30),
        seals(10**9)[:1],
        seals(10**9, partitions=1)[:1],
        [payload(10**9, 0)],
        [(b'{"type": "seal", "window": 1}', b"[" * 5000)],
        [(b'{"type": "order", "window": 1}', b'{"action": "forget"}')],
        [record_of(order("amend", changes={"k": 0}))],
        [record_of(order("amend", changes={"window_seconds": 1}))],
        [record_of(order("amend", topic=TopicSpec(model="absent.npz", topic="water")))],
    ],
)
def test_no_single_record_stops_the_study_or_changes_a_choice(wrong, tmp_path):
    records = a_stream()
    expected = Job(tmp_path / "clean").feed(records)
    job = Job(tmp_path / "rough").feed(records[:6]).feed(wrong).feed(records[6:])
    assert job.controls == expected.controls
    assert job.rows("exposure") == expected.rows("exposure")
    assert bool(job.rows("rejected")) == (json.loads(wrong[0][0])["window"] != FIRST + 10**9)


def with_order(given, before_window):
    """The stream, with an order just ahead of a window's seal on partition 0."""
    records = a_stream()
    place = next(index for index, (key, _) in enumerate(records) if key == seals(before_window)[0][0])
    return [*records[:place], record_of(given), *records[place:]]


@pytest.mark.parametrize(("stated", "first"), [(0, 6), (9, 9)])
@pytest.mark.parametrize("size", [1, 7, 1000])
def test_an_order_takes_effect_at_one_window_however_the_log_is_read(stated, first, size, tmp_path):
    records = with_order(order("pin", "zed", window=stated, second=1), before_window=5)
    job = Job(tmp_path)
    for start in range(0, len(records), size):
        job.feed(records[start : start + size])
    assert [window for window, accounts in job.controls.items() if "zed" in accounts] == list(range(first, 13))
    assert Job(tmp_path).feed(records).controls == job.controls  # a restart from the first checkpoint
    prune_checkpoints(job.run, FIRST + 7)
    later = Job(tmp_path).feed(records).controls
    assert min(later) == 6
    assert later.items() <= job.controls.items()


def test_an_order_sent_again_is_not_obeyed_again(tmp_path):
    pin, unpin = (record_of(order(action, "zed", second=second)) for action, second in [("pin", 1), ("unpin", 2)])
    job = Job(tmp_path).feed([*OPENING, pin, *seals(0), unpin, *seals(1), pin, *seals(2), *seals(3)])
    assert [
        row["window_start"].timestamp() / LENGTH - FIRST for row in job.rows("exposure") if row["reason"] == "pinned"
    ] == [1]


def test_an_amendment_changes_k_and_the_topic_from_its_window(tmp_path):
    topic = TopicSpec(keywords=["flood", "storm"])
    fields = {"changes": {"k": 3}, "topic": topic, "fingerprint": load_analyser(topic).fingerprint}
    records = [*OPENING, record_of(order("amend", window=2, second=1, **fields))]
    for window in range(4):
        records += [payload(window, 0, text="storm"), *seals(window, 1)]
    job = Job(tmp_path, "hybrid").feed(records)
    assert [len(accounts) for accounts in job.controls.values()] == [2, 2, 3, 3, 3]
    assert [(row["on_topic"], row["keywords"]) for row in job.rows("posts")] == [(False, [])] * 2 + [
        (True, ["storm"])
    ] * 2
    assert [
        (row["window_start"].timestamp() / LENGTH - FIRST, *list(row.values())[1:]) for row in job.rows("amendments")
    ] == [
        (2, "k", "2", "3"),
        (2, "keywords", '["flood"]', '["flood","storm"]'),
    ]
    prune_checkpoints(job.run, FIRST + 2)
    assert Job(tmp_path, topic=topic).feed(records).controls.items() <= job.controls.items()


def test_a_worker_with_another_topic_is_refused(tmp_path):
    Job(tmp_path).feed(OPENING)
    with pytest.raises(EarshotError, match="another topic"):
        Job(tmp_path, topic=TopicSpec(keywords=["cats"])).feed(a_stream())


def test_another_authors_post_with_the_same_id_is_no_duplicate(tmp_path):
    first = [payload(0, 0, "ann", post_id="7"), payload(0, 1, "bob", post_id="7"), *seals(0, 2)]
    job = Job(tmp_path).feed([*OPENING, *first, payload(1, 0, "cy", post_id="7"), *seals(1, 1)])
    assert [row["author"] for row in job.rows("posts")] == ["ann", "bob", "cy"]


def test_a_post_delivered_again_many_windows_later_earns_nothing(tmp_path):
    records = [*OPENING, payload(0, 0), *seals(0, 1), *(seal for window in range(1, 5) for seal in seals(window))]
    job = Job(tmp_path).feed([*records, payload(5, 0, post_id="0-0"), *seals(5, 1)])
    assert [row["id"] for row in job.rows("posts")] == ["0-0"]
    assert (job.rows("windows")[-1]["reward"], job.results[-1].outcome.duplicates) == (0, 1)


@pytest.mark.parametrize("keep", [False, True])
def test_a_match_makes_a_candidate_and_is_stored_only_if_asked(keep, tmp_path):
    posts = [payload(0, 0), payload(0, 1, "eve", why="matched"), payload(0, 2, "fay", "cats", why="matched")]
    job = Job(tmp_path, discover="topic", keep_matches=keep).feed([*OPENING, *posts, *seals(0, 3)])
    assert [(row["author"], row["why"]) for row in job.rows("posts")] == [("ann", "followed"), ("eve", "matched")][
        : 1 + keep
    ]
    assert [row["account"] for row in job.rows("accounts") if row["how"] == "topic"] == ["eve"]
    assert [(row["keyword"], row["on_topic"], row["caught"]) for row in job.rows("truth")] == [
        (None, 2, 1),
        ("flood", 2, 1),
    ]


@pytest.mark.parametrize("keep", [False, True])
def test_a_late_match_is_not_caught(keep, tmp_path):
    clock = (FIRST - 1) * LENGTH * SECOND
    posts = [payload(0, 0, "eve", why="matched", late=True, time=clock), payload(0, 1, late=True, time=clock)]
    job = Job(tmp_path, discover="topic", keep_matches=keep).feed([*OPENING, *posts, *seals(0, 2)])
    assert {(row["on_topic"], row["caught"]) for row in job.rows("truth")} == {(2, 1)}
    assert [row["window_start"].timestamp() for row in job.rows("posts")] == [clock / SECOND] * (1 + keep)


def test_the_resume_point_is_that_of_the_oldest_checkpoint(tmp_path):
    job = Job(tmp_path)
    assert resume_point(job.run) is None
    job.feed([*OPENING, *seals(0, final=True, sealed_at=77)])
    prune_checkpoints(job.run, FIRST)
    assert resume_point(job.run) == (FIRST + 1, 77)


def test_rows_of_an_earlier_release_say_whether_they_are_late_or_paused():
    posts = conform("posts", pa.table({"why": ["late", "followed"]}))
    gaps = conform("gaps", pa.table({"cause": ["the daily budget of 2 posts is spent", "cut off"]}))
    assert with_new_columns("posts", posts)["late"].to_pylist() == [True, False]
    assert with_new_columns("gaps", gaps)["paused"].to_pylist() == [True, False]


def test_a_pause_is_known_by_its_field_or_as_it_was_first_marked():
    gaps = [{"cause": "spent", "paused": True}, {"cause": "the daily budget of 2 posts is spent"}, {"cause": "cut off"}]
    assert [msgspec.convert({"start": 0, "end": 1} | gap, Gap).paused for gap in gaps] == [True, True, False]


@pytest.mark.parametrize("limit", [8 << 20, 1_000_000])
def test_a_large_window_is_cut_into_messages_that_fit(limit, tmp_path):
    rng = random.Random(0)
    records = [payload(0, serial, text=rng.randbytes(4000).hex()) for serial in range(1500)]
    job = Job(tmp_path).feed([*OPENING, *records, *seals(0, len(records))], limit)
    assert job.results[-1].parts > 2
    assert max(len(msgspec.json.encode(result)) for result in job.results) < limit - 2048
    assert len(job.rows("posts")) == len(records)


def test_a_runner_may_hand_over_state_that_is_not_compressed(tmp_path):
    job = Job(tmp_path).feed([*OPENING, payload(0, 0), *seals(0, 1)])
    plays, head = job.plays(), json.loads(job.state.head.read())
    job.state.loop[:] = [piece[:8] + zstandard.decompress(piece[8:]) for piece in job.state.loop]
    assert (job.plays(), head["version"]["steps"]) == (plays, 1)


def test_a_million_accounts_with_contexts_fit_in_small_cells():
    listener = Listener(Rules(k=5000, policy="hidden-linucb", dimensions=30))
    listener.add([f"did:plc:{number:024d}" for number in range(1_000_000)])
    rng = np.random.default_rng(0)
    followed = listener.choose(0).accounts
    contexts = dict(zip(followed, rng.dirichlet(np.ones(30), len(followed)), strict=True))
    listener.learn(0, dict(zip(followed, rng.random(len(followed)), strict=True)), contexts)
    state = State(loop=(bag := Unordered()))
    LoopKeeper(start=None).snapshot(state, Loop(listener))
    assert len(bag) > 50
    assert max(map(len, bag)) < 8_000_000
    restored, original = restore(state).listener.choose(1), listener.choose(1)
    assert restored.accounts == original.accounts
    assert (restored.scores == original.scores).all()
