"""Kill every part of a live study, and check that the run directory is still whole and true."""

import json
import math
import os
import random
import subprocess
import time
import urllib.request
from collections import Counter
from contextlib import suppress
from datetime import timedelta

import psutil
import pyarrow.parquet as pq
import pytest

from pipeline.broker.jvm import free_ports
from pipeline.broker.local import LocalBroker
from pipeline.config.kafka import KafkaSettings
from pipeline.store.checkpoints import checkpoint_paths
from tests.pipeline.studies import (
    WINDOW_SECONDS,
    congress_recording,
    control_sets,
    follow_sets,
    read_topic,
    replay,
    rows_of,
    running,
    summary_of,
    topics_of,
    wait_for,
    windows_archived,
    write_study,
)
from tests.support import earshot, real_data
from transforms.loop import Loop

pytestmark = pytest.mark.kafka

SETTINGS = {"keywords": ["covid", "court", "vote"], "k": 100, "policy": "cucbv", "discover": "active"}
WINDOW = timedelta(seconds=WINDOW_SECONDS)


def part_of(up, role):
    for child in psutil.Process(up.pid).children():
        with suppress(psutil.Error):
            if role in child.cmdline():
                return child
    return None


def kill(process):
    process.kill()
    with suppress(psutil.NoSuchProcess):
        wait_for(lambda: process.status() == psutil.STATUS_ZOMBIE, "the process to die")


def wait_until_capturing(run, since):
    """Until a window sealed after `since` has been archived, with accounts watched in it."""

    def is_capturing():
        progress = summary_of(run)["progress"] if windows_archived(run) else {}
        return progress.get("applied") and progress["sealed_at"] > since

    wait_for(is_capturing, "the study to recover")


def now():
    return time.strftime("%Y-%m-%dT%H:%M:%S.999", time.gmtime())


@pytest.mark.timeout(3000)
@pytest.mark.parametrize("rounds", [5, pytest.param(25, marks=pytest.mark.soak)])
def test_nothing_is_lost_or_learned_twice_whatever_is_killed(rounds, java, tmp_path):
    stream, run, rng = real_data("streams/congress.parquet"), tmp_path / "run", random.Random(rounds)
    source = {"type": "recording", "files": [stream], "speed": 2 * WINDOW_SECONDS}
    study = write_study(tmp_path, None, source, name="faults", **SETTINGS)
    with running("up", study) as up:
        wait_until_capturing(run, now())
        for victim in ["capture", "run", "archive", "kafka.Kafka"] * rounds:
            time.sleep(rng.uniform(0, 1.5))
            kill(part_of(up, victim))
            wait_until_capturing(run, now())
    assert up.returncode == 0
    with LocalBroker(tmp_path / "faults.kafka") as broker:
        records = read_topic(broker.settings, topics_of(study).posts)
        sent = control_sets(broker.settings, study)

    acknowledged = {json.loads(record.value)["id"] for record in records if json.loads(record.key)["type"] == "payload"}
    assert Counter(post["id"] for post in rows_of(run, "posts")) == Counter(acknowledged)
    assert len(acknowledged) > 100
    assert all(sent[window] == accounts for window, accounts in follow_sets(run).items())
    assert_each_window_was_learned_once(run)
    assert_each_outage_is_a_gap(run, rounds)
    assert_no_outage_counted_as_silence(run, stream)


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
    assert math.isclose(summary_of(run)["total_reward"], sum(row["reward"] for row in exposure))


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


def test_a_warm_started_study_serves_metrics_and_refuses_a_twin(broker, tmp_path):
    recording = congress_recording(tmp_path, windows=100)
    learned = replay(recording, tmp_path / "learned", **SETTINGS)
    (port,) = free_ports(1)
    source = {"type": "recording", "files": [real_data("streams/congress.parquet")], "speed": WINDOW_SECONDS}
    settings = SETTINGS | {"discover": "interactions", "warm_start": learned, "metrics_port": port}
    study, run = write_study(tmp_path, broker, source, **settings), tmp_path / "run"
    with running("up", study):
        wait_until_capturing(run, now())
        for role in ("capture", "run"):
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
