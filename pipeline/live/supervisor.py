"""`earshot up`: keep a study's broker, connector, pipeline and archiver running on this machine."""

import logging
import os
import signal
import subprocess
import sys
import time
from collections.abc import Sequence
from contextlib import ExitStack, suppress
from threading import Event

from pipeline.broker.lease import hold
from pipeline.broker.local import LocalBroker
from pipeline.broker.topics import Topics
from pipeline.config.kafka import KafkaSettings
from pipeline.config.study import Study
from pipeline.connectors.registry import source_of
from pipeline.connectors.remote import BackOff
from pipeline.connectors.topics import read_tail
from pipeline.live.preparation import connect, prepare_run, seeds_of, starting_state
from pipeline.live.roles import STOP_SECONDS, SUPERVISED, stop_flag
from pipeline.results.kafka_copy import drop_log_ahead_of, erase_kafka_copy
from pipeline.results.report.page import write_report
from pipeline.store.run import RunDirectory
from policy_state.errors import EarshotError
from transforms.classify.analyser import load_analyser

_log = logging.getLogger(__name__)

_SETTLING_SECONDS = 120  # a part that fails sooner at its first start needs mending, not restarting
_LONGEST_PAUSE = 60
_PATIENCE_SECONDS = 180  # for the last windows to be archived, counted from the last sign of progress


class _Part:
    """One child process. After a failure it is started again, with a pause that grows."""

    def __init__(self, role: str, arguments: Sequence[str]) -> None:
        self.role = role
        # -P keeps a user's own `pipeline` or `transforms` folder from shadowing ours.
        self._command = [sys.executable, "-P", "-m", "pipeline", role, *arguments]
        self._back_off = BackOff(1, _LONGEST_PAUSE)
        self._restart_at: float | None = None
        self._start()

    def _start(self) -> None:
        # In a session of its own, so that Ctrl-C reaches only us, and we stop the parts in order.
        # Nothing is written to its input. That closes if we are killed, which tells the part to stop too.
        self.process = subprocess.Popen(
            self._command, stdin=subprocess.PIPE, env=os.environ | {SUPERVISED: "1"}, start_new_session=True
        )
        self._started, self._restart_at = time.monotonic(), None

    def keep_running(self) -> None:
        status, now = self.process.poll(), time.monotonic()
        if status is None:
            return
        if self._restart_at is None:
            self.stop()
            settled = now - self._started > _SETTLING_SECONDS
            if status > 0 and not (settled or self._back_off.failures):
                raise EarshotError(f"`earshot {self.role}` could not start; its message is above.")
            # Killed from outside, it is likely to work at once; failing by itself, it waits ever longer.
            if settled or status < 0:
                self._back_off.reset()
            pause = self._back_off.pause()
            _log.warning("`earshot %s` ended with status %d. Starting it again in %ds.", self.role, status, pause)
            self._restart_at = now + pause
        if now >= self._restart_at:
            self._start()

    def stop(self) -> None:
        self.process.send_signal(signal.SIGTERM)
        with suppress(subprocess.TimeoutExpired, KeyboardInterrupt):
            self.process.wait(STOP_SECONDS)
        self.process.kill()
        self.process.wait()
        assert self.process.stdin is not None
        self.process.stdin.close()


def up(path: str, study: Study, beam_options: Sequence[str]) -> None:
    """Run the study until Ctrl-C or the end of its source, and then archive what is left."""
    # These find most mistakes, and take less time than starting a broker.
    starting_state(study)
    seeds_of(study)
    source_of(study).close()
    for warning in load_analyser(study.topic).warnings:
        _log.warning("%s", warning)
    stop, run = stop_flag(), RunDirectory(study.out)
    with ExitStack() as stack:
        broker = None
        if study.kafka.servers is None:
            _log.info("Starting Kafka in %s.", study.broker_folder)
            drop_log_ahead_of(run, study)
            broker = stack.enter_context(LocalBroker(study.broker_folder))
        kafka = connect(study)
        stack.enter_context(hold(kafka, Topics(study.name), "up"))
        prepare_run(study, kafka)
        downstream = []
        for role, arguments in (("archive", [path]), ("run", [path, *beam_options])):
            downstream.append(_Part(role, arguments))
            stack.callback(downstream[-1].stop)
        _log.info("Capturing into %s. Ctrl-C stops cleanly.", run.path)
        if study.source["type"] == "external":
            _supervise(downstream, None, broker, stop)
        else:
            connector = _Part("capture", [path])
            try:
                _supervise(downstream, connector, broker, stop)
            finally:
                connector.stop()
        _drain(study, kafka, downstream)
    if broker:
        erase_kafka_copy(run, study)
    with run.lock():
        summary = run.summary()
        summary.finished = True
        run.write_summary(summary)
    write_report(run)


def _supervise(downstream: list[_Part], connector: _Part | None, broker: LocalBroker | None, stop: Event) -> None:
    """Restart whatever ends, until asked to stop or the source has no more to give."""
    while not stop.wait(0.2) and not (connector and connector.process.poll() == 0):
        if broker and broker.pid is None:
            _log.warning("Kafka has ended. Starting it again.")
            try:
                broker.start()
            except EarshotError as error:
                _log.warning("%s", error)
                stop.wait(_LONGEST_PAUSE)
        for part in [*downstream, *([connector] if connector else [])]:
            part.keep_running()


def _drain(study: Study, kafka: KafkaSettings, downstream: list[_Part]) -> None:
    """Wait until everything sealed is in the run directory."""
    _log.info("Archiving the last windows.")
    run, seal = RunDirectory(study.out), read_tail(kafka, Topics(study.name).posts, study.rules.window_seconds).seal
    archived, deadline = None, time.monotonic() + _PATIENCE_SECONDS
    while seal and (latest := run.summary().last_window or 0) < seal.window:
        if latest != archived:
            archived, deadline = latest, time.monotonic() + _PATIENCE_SECONDS
        if time.monotonic() > deadline:
            raise EarshotError("The last windows were not archived. They wait in Kafka for the next `earshot up`.")
        for part in downstream:
            part.keep_running()
        time.sleep(0.1)
