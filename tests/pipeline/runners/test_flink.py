"""On real Flink and real Kafka, over a real stream, Earshot chooses what a local replay chooses."""

import shutil
import signal
import subprocess
import sys

import pytest

from pipeline.broker import jvm
from pipeline.runners import open_runner
from pipeline.runners.flink import LocalFlink, ask, parallelism_for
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
from tests.support import ROOT, earshot

pytestmark = pytest.mark.flink

SETTINGS = {"keywords": ["covid", "ginsburg", "court", "vote"], "k": 30, "discover": "active"}


@pytest.fixture(scope="class")
def cluster(java, tmp_path_factory):
    with LocalFlink(tmp_path_factory.mktemp("flink")) as flink:
        yield flink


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


class TestOnOneCluster:
    def test_the_closed_loop_equals_replay(self, cluster, broker, worker_pool, tmp_path):
        settings, recording = SETTINGS | {"policy": "cucbv"}, congress_recording(tmp_path)
        study = write_study(tmp_path, broker, {"type": "recording", "files": [recording]}, **settings)
        done = earshot("up", study, "--runner", "flink", "--flink_master", cluster.master, *worker_pool)
        assert "restarting" not in done.stderr
        assert_same_choices(broker, study, replay(recording, tmp_path / "replayed", **settings), 200)

        assert not jobs(cluster, "RUNNING")
        vertices = ask(cluster.master, f"/jobs/{jobs(cluster, 'CANCELED')[0]}")["vertices"]
        assert {vertex["parallelism"] for vertex in vertices} == {3}

    def test_a_killed_job_carries_on_from_its_checkpoint(self, cluster, broker, tmp_path):
        recording, run = congress_recording(tmp_path, windows=90), tmp_path / "run"
        study = write_study(tmp_path, broker, {"type": "recording", "files": [recording]}, **SETTINGS)
        options = ["--runner=flink", f"--flink_master={cluster.master}", "--checkpointing_interval=3000"]
        with running("up", study, *options) as process:
            wait_for(lambda: windows_archived(run) >= 10, "the first windows", 600)
            (job,) = jobs(cluster, "RUNNING")

            def checkpoints():
                return ask(cluster.master, f"/jobs/{job}/checkpoints")

            before = checkpoints()["counts"]["total"]
            wait_for(lambda: (checkpoints()["latest"]["completed"] or {"id": 0})["id"] > before, "a checkpoint")
            cluster.processes["taskmanager"].process.kill()
            killed_at = max(control_sets(broker, study))
            # With the run directory's copy of the state gone, only Flink's checkpoint can tell the job where it was.
            shutil.rmtree(run / "state")
            cluster.start_task_manager()
            assert process.wait(600) == 0

        assert checkpoints()["latest"]["restored"]["id"] > before
        assert summary_of(run)["last_window"] > killed_at + 5
        assert_same_choices(broker, study, replay(recording, tmp_path / "replayed", **SETTINGS), 80)

    @pytest.mark.soak
    def test_the_job_of_a_killed_launcher_is_cancelled_by_the_next(self, cluster, broker, worker_pool, topics):
        options = ["--runner=flink", f"--flink_master={cluster.master}", *worker_pool]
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


def test_batch_replay_on_the_deploy_script_equals_the_local_one(java, tmp_path):
    recording, (kafka_port, flink_port) = congress_recording(tmp_path), jvm.free_ports(2)
    command = [sys.executable, ROOT / "deploy/local.py", f"--kafka-port={kafka_port}", f"--flink-port={flink_port}"]
    with subprocess.Popen(command, cwd=tmp_path, stdout=subprocess.PIPE, text=True) as script:
        try:
            assert f"127.0.0.1:{kafka_port}" in script.stdout.readline()
            options = script.stdout.readline().partition(":  ")[2].split()
            on_flink = replay(recording, tmp_path / "on-flink", *options, **SETTINGS)
            assert [job["state"] for job in ask(options[-1], "/jobs/overview")["jobs"]] == ["FINISHED"]
            assert toy.listening(script.pid) == {"127.0.0.1"}
        finally:
            script.send_signal(signal.SIGINT)
    assert script.returncode == 0
    assert not any(map(jvm.is_listening, (kafka_port, flink_port)))

    local = replay(recording, tmp_path / "local", **SETTINGS)
    for table in ("exposure", "windows", "posts", "accounts", "rejected"):
        assert rows_of(on_flink, table) == rows_of(local, table) != []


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
