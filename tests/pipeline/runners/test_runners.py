import errno
import gc
import os
import signal
import subprocess
import sys
import threading
import time
from contextlib import closing

import apache_beam as beam
import psutil
import pytest

from pipeline.broker import clients
from pipeline.broker.clients import producer
from pipeline.broker.local import LocalBroker
from pipeline.broker.topics import Topics, ensure_topics
from pipeline.runners import local_kafka, open_runner
from policy_state.errors import EarshotError
from tests.deploy import toy
from tests.support import ROOT


def run_batch(function, elements=(1,), workers=1):
    with open_runner([], job="test", streaming=False, workers=workers) as runner:
        _ = runner.pipeline | beam.Create(elements) | beam.Reshuffle() | beam.Map(function)
        runner.run()


@pytest.mark.parametrize("arguments", [[], ["--runner", "local"], ["--runner=DirectRunner"], ["--runner=FnApiRunner"]])
def test_the_local_runner_is_never_prism(arguments):
    with open_runner(arguments, job="My Study", streaming=False) as runner:
        assert (type(runner.pipeline.runner).__name__, runner.is_local) == ("FnApiRunner", True)


@pytest.mark.parametrize(
    ("arguments", "complaint"),
    [
        (["--polcy", "random"], "--polcy is not an option"),
        (["--temp-location=x"], "Did you mean Beam's --temp_location"),
        (["stray"], "stray is not an option"),
        (["--runner", "spark"], "does not run on spark"),
        (["--direct_num_workers", "many"], "invalid int value: 'many'"),
    ],
)
def test_mistyped_options_are_refused(arguments, complaint):
    with pytest.raises(EarshotError, match=complaint), open_runner(arguments, job="test", streaming=False):
        pass


@pytest.mark.parametrize("workers", [1, 2])
def test_our_failure_in_a_worker_arrives_as_its_message_alone(workers, caplog, capfd):
    def fail(_):
        raise EarshotError("posts.jsonl, line 3: no author.\nAdd one.")

    with pytest.raises(EarshotError) as raised:
        run_batch(fail, workers=workers)
    assert str(raised.value) == "posts.jsonl, line 3: no author.\nAdd one."
    assert "Traceback" not in caplog.text + capfd.readouterr().err


def test_a_full_disk_is_mendable_a_bug_is_not_and_an_interrupted_batch_is_no_success():
    def raising(error):
        def fail(_):
            raise error

        return fail

    with pytest.raises(EarshotError, match=r"^\[Errno 28\] No space left on device$"):
        run_batch(raising(OSError(errno.ENOSPC, "No space left on device")))
    with pytest.raises(ZeroDivisionError):
        run_batch(lambda number: number / 0)
    with pytest.raises(KeyboardInterrupt):
        run_batch(raising(KeyboardInterrupt()))


def test_workers_are_single_threaded_processes_served_on_loopback(tmp_path):
    def note(_):
        hosts = " ".join(toy.listening(os.getppid()))
        (tmp_path / str(os.getpid())).write_text(f"{os.environ['OPENBLAS_NUM_THREADS']} {hosts}")

    run_batch(note, range(100), workers=2)
    assert [file.read_text() for file in tmp_path.iterdir()] == ["1 127.0.0.1"] * 2


def test_ctrl_c_does_not_wait_for_busy_workers(capfd):
    def interrupt(_):
        os.kill(os.getppid(), signal.SIGINT)
        time.sleep(3600)

    before = psutil.Process().children()
    with pytest.raises(KeyboardInterrupt):
        run_batch(interrupt, workers=2)
    assert psutil.Process().children() == before
    assert "Traceback" not in capfd.readouterr().err


WITH_SPARE_WORKERS = """
import os, signal, sys
import psutil, pytest, threadpoolctl
from pipeline.runners.local import spare_workers
from policy_state.errors import EarshotError
from tests.pipeline.runners.test_runners import run_batch

def note(_):
    threads = {library["num_threads"] for library in threadpoolctl.threadpool_info()}
    os.write(1, f"{os.getpid() in spares} {threads}\\n".encode())

with spare_workers(5):
    spares = [child.pid for child in psutil.Process().children()]
    run_batch(note, workers=2)
    with pytest.raises(EarshotError, match="A worker process ended with status -9"):
        run_batch(lambda _: os.kill(os.getpid(), signal.SIGKILL), workers=2)
print(len(spares), psutil.Process().children())
with spare_workers(2):  # Beam has left threads behind
    print(psutil.Process().children())
"""


@pytest.mark.skipif(sys.platform != "linux", reason="Only Linux forks its workers.")
def test_forked_workers_serve_and_fail_as_others_do_and_none_is_left():
    printed = subprocess.check_output([sys.executable, "-c", WITH_SPARE_WORKERS], cwd=ROOT, text=True, timeout=200)
    assert printed.splitlines() == ["True {1}", "5 []", "[]"]


INTERRUPT_EACH_THREAD_START = """
import contextlib, itertools, threading
from tests.pipeline.runners.test_runners import run_batch

def start(thread, really=threading.Thread.start):
    really(thread)
    if next(starts) == unlucky:
        raise KeyboardInterrupt

threading.Thread.start = start
for unlucky in itertools.count():
    starts = itertools.count()
    with contextlib.suppress(KeyboardInterrupt):
        run_batch(str)
        break
print(unlucky)
"""


def test_the_process_ends_whichever_thread_was_starting_when_ctrl_c_came():
    command = [sys.executable, "-c", INTERRUPT_EACH_THREAD_START]
    interrupted = subprocess.run(command, cwd=ROOT, stdout=subprocess.PIPE, timeout=90, check=True).stdout
    assert int(interrupted) > 0


def test_a_killed_worker_fails_the_job():
    with pytest.raises(EarshotError, match="A worker process ended"):
        run_batch(lambda _: os.kill(os.getpid(), signal.SIGKILL), workers=2)


@pytest.mark.kafka
def test_a_stream_starts_at_a_time_keeps_state_and_ends_on_ctrl_c(broker, topics):
    with closing(producer(broker)) as writer:
        for partition, stamp in [(0, 10), (0, 20), (0, 15), (1, 10)]:
            writer.send(topics.posts, b"quiet", partition=partition, timestamp_ms=stamp)
    with toy.running(broker, topics, since_ms=20, stderr=subprocess.PIPE) as job:
        assert [job.ask(b"%d" % number, number % 3) for number in range(30)] == list(range(3, 33))
        job.process.send_signal(signal.SIGINT)
        assert "Traceback" not in job.process.communicate(timeout=60)[1]
        assert job.process.returncode == 0


@pytest.mark.kafka
def test_a_long_stream_keeps_order_and_holds_on_to_nothing(broker, topics, monkeypatch):
    monkeypatch.setattr(local_kafka, "BUNDLE_RECORDS", 2)
    with closing(producer(broker)) as writer:
        for number in range(1200):
            writer.send(topics.posts, b"%d" % number, partition=1)

    class Watch(beam.DoFn):
        expected = objects = 0

        def process(self, record):
            assert record == (b"", b"%d" % self.expected)
            self.expected += 1
            if self.expected in (200, 1200):
                gc.collect()
                before, self.objects = self.objects, len(gc.get_objects())
                if before:
                    raise EarshotError(str(self.objects - before))

    with open_runner([], job="test", streaming=True) as runner:
        _ = runner.pipeline | runner.read(broker, topics.posts, None) | beam.FlatMap() | beam.ParDo(Watch())
        with pytest.raises(EarshotError) as growth:
            runner.run()
    assert int(str(growth.value)) < 250  # over 500 bundles


@pytest.mark.kafka
def test_a_stream_outlasts_a_broker_restart_but_not_its_loss(java, tmp_path, monkeypatch):
    monkeypatch.setattr(local_kafka, "_CHECK_BROKER_SECONDS", 0)
    topics = Topics("study")

    def send(value):
        with closing(producer(kafka)) as writer:
            writer.send(topics.posts, value)

    def restart():
        local.stop()
        local.start()
        send(b"stop")

    def stop():
        monkeypatch.setattr(clients, "OUTAGE_SECONDS", 2)
        local.stop()

    # Called from the DoFn through a module, because a closure would be pickled.
    restarting = threading.Thread(target=restart)
    monkeypatch.setattr(toy, "orders", {b"restart": restarting.start, b"stop": stop}, raising=False)
    with LocalBroker(tmp_path) as local, open_runner([], job="test", streaming=True) as runner:
        kafka = local.settings
        ensure_topics(kafka, topics)
        send(b"restart")
        records = runner.pipeline | runner.read(kafka, topics.posts, None) | beam.FlatMap()
        _ = records | beam.Map(lambda record: toy.orders[record[1]]())
        with pytest.raises(EarshotError, match="is unreachable"):
            runner.run()
        assert clients.OUTAGE_SECONDS == 2  # so the record sent after the restart was read
        restarting.join()


@pytest.mark.kafka
def test_a_write_that_the_broker_refuses_fails_the_job(broker, topics):
    with open_runner([], job="test", streaming=False) as runner:
        _ = runner.pipeline | beam.Create([(b"", bytes(9 << 20))]) | runner.write(broker, topics.control)
        with pytest.raises(EarshotError, match="no message this large"):
            runner.run()
