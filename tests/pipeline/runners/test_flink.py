"""On real Flink and real Kafka, over a real stream, Earshot chooses what a local replay chooses."""

import shutil
import signal
import subprocess
import sys
from types import SimpleNamespace

import psutil
import pytest

from pipeline.broker import jvm
from pipeline.config.kafka import KafkaSettings
from pipeline.runners import open_runner
from pipeline.runners.flink import ask, parallelism_for
from policy_state.errors import EarshotError
from tests.deploy import toy
from tests.pipeline.studies import (
    congress_recording,
    control_sets,
    follow_sets,
    replay,
    rows_of,
    running,
    summary_of,
    wait_for,
    windows_archived,
    write_study,
)
from tests.support import ROOT

pytestmark = pytest.mark.flink

SETTINGS = {"keywords": ["covid", "ginsburg", "court", "vote"], "k": 30, "discover": "active"}
TASK_MANAGER = "org.apache.flink.runtime.taskexecutor.TaskManagerRunner"


@pytest.fixture(scope="module")
def cluster(java, tmp_path_factory):
    """The deploy script's Kafka and Flink, with the settings and options that it prints."""
    ports, folder = jvm.free_ports(2), tmp_path_factory.mktemp("cluster")
    command = [sys.executable, ROOT / "deploy/local.py", f"--kafka-port={ports[0]}", f"--flink-port={ports[1]}"]
    with subprocess.Popen(command, cwd=folder, stdout=subprocess.PIPE, text=True) as script:
        try:
            kafka = KafkaSettings(servers=f"127.0.0.1:{ports[0]}")
            assert kafka.servers in script.stdout.readline()
            options = script.stdout.readline().partition(":  ")[2].split()
            yield SimpleNamespace(pid=script.pid, kafka=kafka, options=options, master=options[-1])
        finally:
            script.send_signal(signal.SIGINT)
            script.wait()
    assert script.returncode == 0
    assert not any(map(jvm.is_listening, ports))


@pytest.fixture
def worker_pool():
    """Options for workers in a process of their own, as in Compose and Kubernetes."""
    (port,) = jvm.free_ports(1)
    with subprocess.Popen([sys.executable, "-m", "pipeline.runners.pool", str(port)]) as pool:
        yield ["--environment_type=EXTERNAL", f"--environment_config=localhost:{port}"]
        pool.kill()


def assert_same_choices(broker, study, replayed, windows):
    expected, sent, run = follow_sets(replayed), control_sets(broker, study), study.parent / "run"
    assert len(expected) >= windows
    assert {window: sent[window] for window in expected} == expected
    for table in ("exposure", "windows"):
        assert rows_of(run, table) == rows_of(replayed, table)
    assert [row["id"] for row in rows_of(run, "posts")] == [row["id"] for row in rows_of(replayed, "posts")]
    assert summary_of(run)["total_reward"] > 0


def jobs(flink, state):
    return [job["jid"] for job in ask(flink.master, "/jobs/overview")["jobs"] if job["state"] == state]


def test_batch_replay_equals_the_local_one(cluster, tmp_path):
    recording = congress_recording(tmp_path)
    on_flink = replay(recording, tmp_path / "on-flink", *cluster.options, **SETTINGS)
    assert len(jobs(cluster, "FINISHED")) == 1
    assert toy.listening(cluster.pid) == {"127.0.0.1"}

    local = replay(recording, tmp_path / "local", **SETTINGS)
    for table in ("exposure", "windows", "posts", "accounts", "rejected"):
        assert rows_of(on_flink, table) == rows_of(local, table) != []


@pytest.mark.parametrize(("policy", "minutes"), [("hybrid", 60), pytest.param("cucbv", 15, marks=pytest.mark.soak)])
def test_the_closed_loop_equals_replay_though_its_job_is_killed(policy, minutes, cluster, worker_pool, tmp_path):
    recording, settings = congress_recording(tmp_path), SETTINGS | {"policy": policy, "window": f"{minutes}m"}
    study = write_study(tmp_path, cluster.kafka, {"type": "recording", "files": [recording]}, **settings)
    run, log = tmp_path / "run", tmp_path / "up.log"
    options = [*cluster.options, *worker_pool, "--checkpointing_interval=2000"]
    with log.open("w") as output, running("up", study, *options, stderr=output) as process:
        wait_for(lambda: process.poll() is not None or windows_archived(run) >= 5, "the first windows", 600)
        assert process.poll() is None, log.read_text()
        (job,) = jobs(cluster, "RUNNING")

        def checkpoints():
            return ask(cluster.master, f"/jobs/{job}/checkpoints")

        before = checkpoints()["counts"]["total"]
        wait_for(lambda: (checkpoints()["latest"]["completed"] or {"id": 0})["id"] > before, "a checkpoint")
        assert "restarting" not in log.read_text()
        (task_manager,) = [each for each in psutil.Process(cluster.pid).children() if TASK_MANAGER in each.cmdline()]
        task_manager.kill()
        killed_at = max(control_sets(cluster.kafka, study))
        # With the run directory's copy of the state gone, only Flink's checkpoint can tell the job where it was.
        shutil.rmtree(run / "state")
        assert process.wait(600) == 0, log.read_text()

    assert "Traceback" not in log.read_text()
    assert checkpoints()["latest"]["restored"]["id"] > before
    assert summary_of(run)["last_window"] > killed_at + 5
    assert_same_choices(cluster.kafka, study, replay(recording, tmp_path / "replayed", **settings), 3000 // minutes)
    assert not jobs(cluster, "RUNNING")
    assert job in jobs(cluster, "CANCELED")
    assert {vertex["parallelism"] for vertex in ask(cluster.master, f"/jobs/{job}")["vertices"]} == {3}


@pytest.mark.soak
def test_the_job_of_a_killed_launcher_is_cancelled_by_the_next(cluster, broker, worker_pool, topics):
    options = [*cluster.options, *worker_pool]
    with toy.running(broker, topics, *options) as first:
        assert first.ask(b"first") == 1
    (orphan,) = jobs(cluster, "RUNNING")
    with toy.running(broker, topics, *options, stderr=subprocess.PIPE) as second:
        wait_for(lambda: jobs(cluster, "RUNNING") not in ([], [orphan]), "the second job")
        assert orphan in jobs(cluster, "CANCELED")
        assert second.ask(b"second") == 2
        second.writer.send(topics.posts, b"fail")
        assert second.process.communicate(timeout=120)[1].endswith("told to fail.\nTell it something else.\n")
    assert not jobs(cluster, "RUNNING")


def test_no_task_gets_two_readers():
    assert [parallelism_for([count], None) for count in (1, 2, 3, 4, 5, 9)] == [2, 2, 3, 2, 5, 3]
    assert [parallelism_for([], None), parallelism_for([3], 1), parallelism_for([3], 4)] == [2, 1, 4]
    with pytest.raises(EarshotError, match="Use 3"):
        parallelism_for([3], 2)


def test_a_mistyped_option_and_an_absent_cluster_are_refused(java):
    (port,) = jvm.free_ports(1)
    for option, complaint in [
        ("--checkpoint_interval=5", "Did you mean Beam's --checkpointing_interval"),
        (f"--flink_master=127.0.0.1:{port}", "Flink does not answer"),
    ]:
        with (
            pytest.raises(EarshotError, match=complaint),
            open_runner(["--runner=flink", option], job="a", streaming=True),
        ):
            pass
