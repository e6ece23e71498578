"""Kill every part of a live study, and check that the run directory is still whole and true."""

import json
import math
import os
import random
import signal
import subprocess
import threading
import time
import urllib.request
from collections import Counter, defaultdict
from concurrent.futures import ThreadPoolExecutor
from contextlib import closing, contextmanager, suppress
from datetime import timedelta

import msgspec
import pyarrow.parquet as pq
import pytest

from pipeline.broker import clients
from pipeline.broker.jvm import free_ports, is_alive
from pipeline.broker.local import LocalBroker
from pipeline.broker.topics import ensure_topics
from pipeline.config.kafka import KafkaSettings
from pipeline.connectors.topics import PostsWriter, read_tail
from pipeline.store.checkpoints import checkpoint_paths
from pipeline.store.run import RunDirectory
from tests.pipeline.runs import command
from tests.pipeline.studies import (
    WINDOW_SECONDS,
    congress_recording,
    control_sets,
    edit,
    follow_sets,
    part_of,
    processes_of,
    read_topic,
    replay,
    rows_of,
    running,
    stopped_study,
    summary_of,
    topics_of,
    wait_for,
    windows_archived,
    write_study,
)
from tests.support import earshot, real_data
from transforms.loop import Loop
from transforms.windows.wire import RecordKey, Seal

pytestmark = pytest.mark.kafka

SETTINGS = {"keywords": ["covid", "court", "vote"], "k": 100, "policy": "cucbv", "discover": "active"}
PINNED = "senatedems"
WINDOW = timedelta(seconds=WINDOW_SECONDS)


def kill(process):
    process.kill()
    wait_for(lambda: not is_alive(process.pid), "the process to die")


def wait_until_capturing(run, since):
    """Until a window sealed after `since` has been archived, with accounts watched in it."""

    def is_capturing():
        progress = summary_of(run)["progress"] if windows_archived(run) else {}
        return progress.get("applied") and progress["sealed_at"] > since

    wait_for(is_capturing, "the study to recover")


def wait_until_in_charge(study, orphans):
    """The parts of a killed `up` take a moment to notice, and a kill that hit one of them would cause no outage."""
    wait_for(lambda: not any(is_alive(each.pid) for each in orphans), "the parts of the killed `up` to stop")
    return wait_for(lambda: all(processes := processes_of(study)) and processes, "`up` to start its own parts")


def now():
    return time.strftime("%Y-%m-%dT%H:%M:%S.999", time.gmtime())


def in_the_background():
    """As a shell starts a job that ends in &."""
    signal.signal(signal.SIGINT, signal.SIG_IGN)


@contextmanager
def a_reader(run):
    """Reads the run over and over, and fails if it ever sees a row twice."""
    done = threading.Event()

    def read():
        while not done.wait(1):
            if windows_archived(run):
                for table, key in (("posts", "id"), ("windows", "window_start")):
                    keys = pq.read_table(run / table, columns=[key])[key]
                    assert len(keys.unique()) == len(keys), table

    with ThreadPoolExecutor() as pool:
        reading = pool.submit(read)
        try:
            yield
        finally:
            done.set()
        reading.result()


@pytest.mark.timeout(3000)
@pytest.mark.parametrize("rounds", [2, pytest.param(20, marks=pytest.mark.soak)])
def test_nothing_is_lost_or_learned_twice_whatever_is_killed(rounds, java, tmp_path):
    stream, run, rng = real_data("streams/congress.parquet"), tmp_path / "run", random.Random(rounds)
    source = {"type": "recording", "files": [stream], "speed": 2 * WINDOW_SECONDS}
    study = write_study(tmp_path, None, source, name="faults", **SETTINGS)
    orphans, as_a_job = [], {"afresh": True, "preexec_fn": in_the_background}
    with a_reader(run):
        for number in range(rounds):
            with running("up", study, **({} if number else as_a_job)) as up:
                wait_until_in_charge(study, orphans)
                wait_until_capturing(run, now())
                if number == 0:
                    command("steer", study, "--pin", PINNED)
                    edit(study, "k = 100", "k = 90")
                    edit(study, '"vote"', '"vote", "ballot"')
                    command("amend", study)
                if number == 1:
                    forgotten = next(row["author"] for row in rows_of(run, "posts") if row["author"] != PINNED)
                    command("forget", study, forgotten)
                for victim in ["capture", "run", "archive", "kafka.Kafka"]:
                    time.sleep(rng.uniform(0, 1.5))
                    kill(part_of(study, victim))
                    wait_until_capturing(run, now())
                orphans = wait_until_in_charge(study, orphans)
                if number < rounds - 1:
                    up.kill()
                else:  # the log is read before `up` stops and trims it
                    up.send_signal(signal.SIGSTOP)
                    (connector := part_of(study, "capture")).terminate()
                    wait_for(lambda pid=connector.pid: not is_alive(pid), "the last seal")
                    kafka = LocalBroker(tmp_path / "faults.kafka").settings
                    last = read_tail(kafka, topics_of(study).posts, WINDOW_SECONDS).seal.window
                    wait_for(lambda last=last: summary_of(run)["last_window"] >= last, "the last window")
                    records = [(json.loads(each.key), each.value) for each in read_topic(kafka, topics_of(study).posts)]
                    sent = control_sets(kafka, study, without=forgotten)
                    up.terminate()
                    up.send_signal(signal.SIGCONT)
    assert up.returncode == 0
    assert not any(part_of(study, role) for role in ("capture", "run", "archive", "kafka.Kafka"))

    acknowledged = {
        post["id"]: post for key, value in records if key["type"] == "payload" for post in [json.loads(value)]
    }
    stored = Counter(post["id"] for post in rows_of(run, "posts"))
    assert set(stored.values()) == {1}
    assert len(stored) > 100
    assert all(forgotten in json.dumps(acknowledged[id]).lower() for id in acknowledged.keys() ^ stored.keys())
    assert not any(forgotten in (row["author"], row["target"]) for row in rows_of(run, "posts"))
    assert all(sent[window] == accounts for window, accounts in follow_sets(run).items())
    assert PINNED in sent[max(sent)]
    assert len(sent[max(sent)]) == 90
    assert len(list((run / "windows").iterdir())) < windows_archived(run) / 4
    assert_only_sets_in_force_are_exposed(run, sent)
    assert_each_window_was_learned_once(run)
    assert_each_outage_is_a_gap(run, rounds)
    assert_no_outage_counted_as_silence(run, stream)


def assert_only_sets_in_force_are_exposed(run, sent):
    """Those watched for a whole window belong to one set, which had been sent for that window or before."""
    watched = defaultdict(set)
    for row in rows_of(run, "exposure"):
        if row["seconds"] == WINDOW_SECONDS:
            watched[row["window_start"].timestamp() // WINDOW_SECONDS].add(row["account"])
    assert watched
    for window, accounts in watched.items():
        assert any(accounts <= chosen for since, chosen in sent.items() if since <= window)


def assert_each_window_was_learned_once(run):
    starts = [row["window_start"] for row in rows_of(run, "windows")]
    assert starts == [starts[0] + index * WINDOW for index in range(len(starts))]
    with open(checkpoint_paths(str(run))[-1], "rb") as file:
        loop = Loop.from_bytes(file.read())
    learned = [start for start in starts if start.timestamp() < loop.choice.window * WINDOW_SECONDS]
    assert loop.listener.policy.t == len(learned) + 1
    assert len(learned) > len(starts) - 10
    exposure = [row for row in rows_of(run, "exposure") if row["reward"] is not None]
    plays = Counter(row["account"] for row in exposure if row["window_start"] <= learned[-1])
    assert loop.listener.policy.plays.tolist() == [plays[account] for account in loop.listener.accounts.ids]
    assert math.isclose(summary_of(run)["total_reward"], sum(row["reward"] for row in rows_of(run, "windows")))


def assert_each_outage_is_a_gap(run, rounds):
    gaps = rows_of(run, "gaps")
    deaf = [gap for gap in gaps if gap["cause"] == "the connector was not running"]
    ends = {gap["end"] for gap in deaf}
    assert sum(gap["start"] not in ends for gap in deaf) >= rounds
    for words in ("the pipeline was down", "the archiver was down", "the broker did not answer"):
        assert sum(gap["cause"].startswith(words) for gap in gaps) >= rounds, words
    assert not any(gap["cause"].startswith("incomplete") for gap in gaps)


def assert_no_outage_counted_as_silence(run, stream):
    def window_of(moment):
        return moment.timestamp() // WINDOW_SECONDS

    truth = Counter((window_of(post["time"]), post["author"]) for post in pq.read_table(stream).to_pylist())
    deaf = Counter()
    for gap in rows_of(run, "gaps"):
        deaf[window_of(gap["start"])] += gap["lost"] * (gap["end"] - gap["start"]).total_seconds()
    exposure = rows_of(run, "exposure")
    for row in exposure:
        window = window_of(row["window_start"])
        assert row["seconds"] + deaf[window] <= WINDOW_SECONDS + 1e-3
        assert (row["reward"] is None) == (row["seconds"] < WINDOW_SECONDS / 2)
        if row["seconds"] == WINDOW_SECONDS:
            assert row["messages"] == truth[window, row["account"]]
    assert any(row["seconds"] == WINDOW_SECONDS and row["messages"] for row in exposure)
    assert any(deaf[window_of(row["window_start"])] == WINDOW_SECONDS for row in exposure)


def test_orders_reach_a_study_whose_connector_knows_nothing_of_them(broker, tmp_path):
    (tmp_path / "seeds.txt").write_text("ann\nbob\ncat\n")
    study = write_study(tmp_path, broker, {"type": "external"}, keywords=["flood"], k=1, seeds="seeds.txt")
    topics, run = topics_of(study), tmp_path / "run"
    ensure_topics(broker, topics)

    def seal(*windows):
        with closing(PostsWriter(broker, topics.posts, read_tail(broker, topics.posts))) as posts:
            for window in windows:
                posts.seal(window=window, window_seconds=WINDOW_SECONDS, opening=window == 100)
        wait_for(lambda: windows_archived(run) == windows[-1] - 100, "the windows")

    with running("up", study):
        seal(100, 101, 102, 103)
        before = control_sets(broker, study)
        command("steer", study, "--pin", "dan")
        wait_for(lambda: any(b"dan" in record.value for record in read_topic(broker, topics.posts)), "the order")
        assert read_tail(broker, topics.posts).orphans == 0
        seal(104)
        kill(part_of(study, "run"))  # it starts again from a state that is older than the order
        seal(105)
    sent = control_sets(broker, study)
    assert len(read_topic(broker, topics.control)) > len(sent)
    assert all(len(accounts) == 1 and "dan" not in accounts for accounts in before.values())
    assert sent == before | {105: {"dan"}, 106: {"dan"}}


@pytest.mark.parametrize("kafka_kept", [True, False], ids=["with its log", "with its log deleted"])
def test_a_study_that_the_first_release_stopped_resumes(kafka_kept, broker, tmp_path):
    study, run, name = stopped_study(tmp_path), tmp_path / "run", f"stopped-{kafka_kept}"
    edit(study, '"stopped"', f'"{name}"')
    edit(study, "[source]", f'[kafka]\nservers = "{broker.servers}"\n[source]')
    edit(run / "summary.json", '"stopped"', f'"{name}"')
    if kafka_kept:
        restore_topics(broker, topics_of(study), json.loads((tmp_path / "topics.json").read_text()))
    before = {table: RunDirectory(str(run)).read(table).to_pylist() for table in ("posts", "exposure", "windows")}
    edit(study, "k = 5", "k = 6")
    command("amend", study)
    earshot("up", study)

    for table, rows in before.items():
        assert rows_of(run, table)[: len(rows)] == rows
    sets = list(follow_sets(run).values())
    assert [len(accounts) for accounts in sets[len(before["windows"]) :]] == [5] + [6] * 46
    assert all("a0" in accounts for accounts in sets[len(before["windows"]) :])
    assert all(row["posts"] for row in rows_of(run, "windows")[-5:])
    assert_each_window_was_learned_once(run)


def test_a_study_stopped_at_the_second_format_resumes(broker, tmp_path):
    """It has a pilot, a stay and a budget, and was amended, steered and told to forget a7."""
    study, run = stopped_study(tmp_path, 2), tmp_path / "run"
    edit(study, "[kafka]", f'[kafka]\nservers = "{broker.servers}"')
    records = json.loads((tmp_path / "topics.json").read_text())
    del records["events"]  # only other programs read these
    restore_topics(broker, topics_of(study), records)
    before = {table: rows_of(run, table) for table in ("posts", "exposure", "windows", "amendments")}
    earshot("up", study)

    for table, rows in before.items():
        assert [{name: row[name] for name in rows[0]} for row in rows_of(run, table)[: len(rows)]] == rows
    sets = list(follow_sets(run).values())
    assert (len(before["windows"]), len(sets)) == (19, 60)
    assert all("a0" in accounts and "a7" not in accounts for accounts in sets[19:])
    earshot("verify", run)


def test_a_study_stopped_at_the_third_format_resumes(broker, tmp_path):
    """It has two named topics, one learned from answers, and was given a pin and a search. Its broker is gone."""
    study, run = stopped_study(tmp_path, 3), tmp_path / "run"
    edit(study, "speed = 2400\n", f'[kafka]\nservers = "{broker.servers}"\n')
    before = rows_of(run, "posts")
    earshot("up", study)

    posts, sets = rows_of(run, "posts"), list(follow_sets(run).values())
    assert posts[: len(before)] == before
    assert {topic for post in posts[len(before) :] for topic in post["topics"] or ()} == {"floods", "fires"}
    assert (len(sets), "a1" in sets[-1]) == (40, True)
    earshot("verify", run)


def restore_topics(broker, topics, records):
    ensure_topics(broker, topics)
    with closing(clients.producer(broker)) as writer:
        for topic, messages in records.items():
            for partition, timestamp, key, value in messages:
                value = value.replace('"run":"stopped"', f'"run":"{topics.study}"')
                writer.send(getattr(topics, topic), value.encode(), key.encode(), None, partition, timestamp)


def test_a_connector_that_was_succeeded_writes_nothing_more(broker, tmp_path):
    source = {"type": "recording", "files": [congress_recording(tmp_path)], "speed": WINDOW_SECONDS}
    study = write_study(tmp_path, broker, source, **SETTINGS)
    topics = topics_of(study)
    ensure_topics(broker, topics)

    def last_sealed():
        seal = read_tail(broker, topics.posts).seal
        return seal.window if seal and not seal.opening else 0

    with closing(clients.producer(broker)) as writer:
        writer.send(topics.control, json.dumps({"run": topics.study, "window": 0, "accounts": []}).encode(), b"key")
    with running("capture", study, stderr=subprocess.PIPE, text=True) as first:
        wait_for(last_sealed, "a window")
        first.send_signal(signal.SIGSTOP)
        with running("capture", study):
            paused_at = last_sealed()
            wait_for(lambda: last_sealed() > paused_at + 3, "the second connector")
            first.send_signal(signal.SIGCONT)
            assert "took over" in first.communicate()[1]
            seals = [json.loads(each.value) for each in read_topic(broker, topics.posts) if b'"seal"' in each.key]
    assert set(Counter((seal["window"], seal["partition"]) for seal in seals).values()) == {1}
    assert not any(seal["final"] for seal in seals)


@pytest.mark.parametrize(("window", "seconds"), [(8, 7), (10**9, WINDOW_SECONDS), (1, WINDOW_SECONDS)])
def test_one_stray_seal_does_not_move_the_connectors_place(window, seconds, broker, topics):
    with closing(PostsWriter(broker, topics.posts, read_tail(broker, topics.posts))) as posts:
        posts.seal(window=7, window_seconds=WINDOW_SECONDS)
    stray = Seal(window=window, window_seconds=seconds, partitions=3, sealed_at=0)
    with closing(clients.producer(broker)) as writer:
        key = msgspec.json.encode(RecordKey(type="seal", window=window))
        writer.send(topics.posts, msgspec.json.encode(stray), key, partition=1)
    assert read_tail(broker, topics.posts, WINDOW_SECONDS).seal.window == 7


def test_a_warm_started_study_serves_metrics_and_refuses_a_twin(broker, tmp_path):
    recording = congress_recording(tmp_path, windows=100)
    learned = replay(recording, tmp_path / "learned", **SETTINGS)
    (port,) = free_ports(1)
    source = {"type": "recording", "files": [real_data("streams/congress.parquet")], "speed": WINDOW_SECONDS}
    settings = SETTINGS | {"discover": "interactions", "warm_start": learned, "metrics_port": port}
    study, run = write_study(tmp_path, broker, source, **settings), tmp_path / "run"
    with running("up", study):
        wait_until_capturing(run, now())
        for role in ("capture", "run", "up"):
            assert "is already running" in earshot(role, study, expect=2).stderr
        with urllib.request.urlopen(f"http://127.0.0.1:{port}/metrics") as reply:
            metrics = dict(line.split() for line in reply.read().decode().splitlines() if line[0] != "#")
    assert float(metrics["earshot_windows_total"]) >= 1
    assert abs(float(metrics["earshot_last_seal_timestamp_seconds"]) - time.time()) < 600
    assert {"earshot_lag_seconds", "earshot_rejected_total", "earshot_gaps_total", "earshot_reward_total"} < set(
        metrics
    )
    assert rows_of(run, "windows")[0]["known"] >= summary_of(learned)["counts"]["accounts"] > 100

    other = tmp_path / "other"
    other.mkdir()
    unfit = write_study(other, broker, source, **settings | {"policy": "cucb"})
    assert "policy was cucbv and is now cucb" in earshot("up", unfit, expect=2).stderr


@pytest.fixture
def small_disk(tmp_path):
    disk = tmp_path / "disk"
    disk.mkdir()
    if os.geteuid() or subprocess.run(["mount", "-t", "tmpfs", "-o", "size=8m", "tmpfs", disk]).returncode:
        pytest.skip("filling a disk needs the right to mount a small one")
    yield disk
    subprocess.run(["umount", "--lazy", disk], check=True)


def test_a_full_disk_is_named_and_costs_nothing(broker, small_disk, tmp_path):
    recording, run = congress_recording(tmp_path, windows=60), small_disk / "run"
    study = write_study(tmp_path, broker, {"type": "recording", "files": [recording]}, out=run, **SETTINGS)
    with running("run", study), running("capture", study) as capture:
        assert capture.wait(240) == 0
    with suppress(OSError):
        (small_disk / "ballast").write_bytes(bytes(16 << 20))
    os.truncate(small_disk / "ballast", (small_disk / "ballast").stat().st_size - (16 << 10))  # room for a few files

    assert "No space left on device" in earshot("archive", study, expect=2).stderr
    assert all("window_start" in pq.read_table(run / table).column_names for table in ("posts", "exposure"))
    assert summary_of(run)["counts"]["windows"] == 0

    (small_disk / "ballast").unlink()
    earshot("up", study)
    assert rows_of(run, "exposure") == rows_of(replay(recording, tmp_path / "replayed", **SETTINGS), "exposure")


def test_an_unreachable_broker_is_named(tmp_path):
    nowhere = KafkaSettings(servers=f"127.0.0.1:{free_ports(1)[0]}")
    study = write_study(tmp_path, nowhere, {"type": "recording", "files": ["posts.jsonl"]}, **SETTINGS)
    assert f"Kafka at {nowhere.servers} is unreachable" in earshot("up", study, expect=2).stderr
    assert not (tmp_path / "run").exists()
