"""`earshot up`: keep a study's broker, connector, pipeline and archiver running on this machine."""

import logging
import math
import os
import signal
import subprocess
import sys
import time
from collections.abc import Callable, Iterator, Sequence
from contextlib import ExitStack, contextmanager, suppress

from pipeline.broker.lease import hold
from pipeline.broker.local import LocalBroker
from pipeline.broker.topics import Topics
from pipeline.config.kafka import KafkaSettings
from pipeline.config.study import Study
from pipeline.connectors.registry import source_of
from pipeline.connectors.remote import BackOff
from pipeline.connectors.topics import read_tail
from pipeline.live.monitoring import Alerts
from pipeline.live.preparation import connect, prepare_run, seeds_of, starting_state
from pipeline.live.roles import STOP_SECONDS, SUPERVISED
from pipeline.live.service import Stop, in_charge, mark_finished, withdraw_stop
from pipeline.results.kafka_copy import Scrubber, drop_log_ahead_of, erase_kafka_copy
from pipeline.results.report import write_report
from pipeline.results.status import full_disk, leave_sign
from pipeline.store.run import RunDirectory
from policy_state.errors import EarshotError
from transforms.classify.analyser import load_analyser

_log = logging.getLogger(__name__)

_SETTLING_SECONDS = 120  # a part that fails sooner at its first start needs mending, not restarting
_LONGEST_PAUSE = 60
_PATIENCE_SECONDS = 180  # for the last windows to be archived, counted from the last sign of progress


class _Child:
    """One child process. After a failure it is started again, with a pause that grows."""

    def __init__(self, role: str, arguments: Sequence[str]) -> None:
        self.role = role
        # -P keeps a user's own `pipeline` or `transforms` folder from shadowing ours.
        self._command = [sys.executable, "-P", "-m", "pipeline", role, *arguments]
        self._back_off = BackOff(1, _LONGEST_PAUSE)
        self._restart_at: float | None = None
        self.start()

    def start(self) -> None:
        # In a session of its own, so that Ctrl-C reaches only us, and we stop the parts in order.
        # Nothing is written to its input. That closes if we are killed, which tells the part to stop too.
        self.process = subprocess.Popen(
            self._command, stdin=subprocess.PIPE, env=os.environ | {SUPERVISED: "1"}, start_new_session=True
        )
        self._started, self._restart_at = time.monotonic(), None

    def keep_running(self, excused_at: float) -> str | None:
        """Returns what happened, if the part has just ended. A failure is excused by trouble since the part began."""
        status, now = self.process.poll(), time.monotonic()
        if status is None:
            return None
        if self._restart_at is None:
            self.stop()
            settled = now - self._started > _SETTLING_SECONDS or excused_at >= self._started
            if status > 0 and not (settled or self._back_off.failures):
                raise EarshotError(f"`earshot {self.role}` could not start; its message is above.")
            # Killed from outside, it is likely to work at once; failing by itself, it waits ever longer.
            if settled or status < 0:
                self._back_off.reset()
            pause = self._back_off.pause()
            _log.warning("`earshot %s` ended with status %d. Starting it again in %ds.", self.role, status, pause)
            self._restart_at = now + pause
            return f"`earshot {self.role}` ended with status {status}"
        if now >= self._restart_at:
            self.start()
        return None

    def stop(self) -> None:
        self.process.send_signal(signal.SIGTERM)
        with suppress(subprocess.TimeoutExpired, KeyboardInterrupt):
            self.process.wait(STOP_SECONDS)
        self.process.kill()
        self.process.wait()
        assert self.process.stdin is not None
        self.process.stdin.close()


class _Keeper:
    """Starts the broker and the parts again when they end, and waits while the disk is full."""

    def __init__(self, study: Study, stop: Stop, alerts: Alerts, broker: LocalBroker | None) -> None:
        self._run, self._stop, self._alerts, self._broker = RunDirectory(study.out), stop, alerts, broker
        self._folders = [study.out, *([study.broker_folder] if broker else [])]
        self._back_off, self._broker_at = BackOff(1, _LONGEST_PAUSE), 0.0
        self._excused_at = -math.inf
        self._full: str | None = None
        self._archived = self._run.summary().last_window

    def keep(self, parts: Sequence[_Child]) -> None:
        was_full, self._full = self._full, full_disk(self._folders)
        if self._full != was_full:
            _log.warning("%s", self._full or "There is room on the disk again.")
            self._alerts.wake()
        if self._full or (self._broker and self._broker.pid is None):
            self._excused_at = time.monotonic()
            if not self._full:
                self._restart_broker()
            return
        for part in parts:
            if part.process.poll() and self._run.summary().last_window != self._archived:
                self._excused_at = time.monotonic()  # the study has been capturing, so its settings are sound
            self._sign(part.keep_running(self._excused_at))

    @contextmanager
    def pausing(self, readers: Sequence[_Child]) -> Iterator[None]:
        """Stop the broker and the parts that read its log, for the length of the block. A connector waits for it."""
        assert self._broker is not None
        for part in reversed(readers):
            part.stop()
        self._broker.stop()
        try:
            yield
        finally:
            with suppress(EarshotError, OSError):  # `keep` tries again, and says why
                self._broker.start()
            for part in readers:
                part.start()
            self._excused_at = time.monotonic()

    def _restart_broker(self) -> None:
        if self._broker is None or time.monotonic() < self._broker_at:
            return
        _log.warning("Kafka has ended. Starting it again.")
        try:
            self._broker.start()
            self._back_off.reset()
        except (EarshotError, OSError) as error:
            _log.warning("%s", error)
            self._sign("Kafka did not start")
            self._broker_at = time.monotonic() + self._back_off.pause()

    def _sign(self, trouble: str | None) -> None:
        if trouble and not self._stop.is_set():
            leave_sign(self._run, "study", trouble=trouble)


def up(path: str, study: Study, beam_options: Sequence[str]) -> None:
    """Run the study until it is stopped or its source ends, and then archive what is left."""
    withdraw_stop(study)
    # These find most mistakes, and take less time than starting a broker.
    is_new = not RunDirectory(study.out).has_summary()  # otherwise the run has its own copy of the topic
    starting_state(study)
    seeds_of(study)
    source_of(study).close()
    for warning in load_analyser(study.topic).warnings if is_new else ():
        _log.warning("%s", warning)
    stop, run, alerts = Stop(), RunDirectory(study.out), Alerts(study)
    with ExitStack() as until_the_end:
        with ExitStack() as stack:
            broker = None
            if study.kafka.servers is None:
                _log.info("Starting Kafka in %s.", study.broker_folder)
                drop_log_ahead_of(run, study)
                broker = stack.enter_context(LocalBroker(study.broker_folder))
            kafka = connect(study)
            stack.enter_context(hold(kafka, Topics(study.name), "up"))
            prepare_run(study, kafka)
            until_the_end.enter_context(alerts.watching())
            until_the_end.enter_context(in_charge(study, stop))
            keeper, scrubber, downstream = _Keeper(study, stop, alerts, broker), Scrubber(study), list[_Child]()
            for role, arguments in (("archive", [path]), ("run", [path, *beam_options])):
                downstream.append(_Child(role, arguments))
                stack.callback(downstream[-1].stop)
            _log.info("Capturing into %s. Ctrl-C stops cleanly.", run.path)
            connectors = [] if study.source["type"] == "external" else [_Child("capture", [path])]
            try:
                # A connector ends with 0 when its source has no more to give.
                while not (stop.wait(0.2) or any(part.process.poll() == 0 for part in connectors)):
                    keeper.keep([*downstream, *connectors])
                    if broker:
                        scrubber.scrub_if_due(lambda: keeper.pausing(downstream))
            finally:
                for connector in connectors:
                    connector.stop()
            alerts.wake()
            _drain(study, kafka, lambda: keeper.keep(downstream))
        if broker:
            erase_kafka_copy(run, study)
        mark_finished(run)
    write_report(run)


def _drain(study: Study, kafka: KafkaSettings, keep_running: Callable[[], None]) -> None:
    """Wait until everything sealed is in the run directory."""
    _log.info("Archiving the last windows.")
    keep_running()
    run, seal = RunDirectory(study.out), read_tail(kafka, Topics(study.name).posts, study.rules.window_seconds).seal
    archived, deadline = None, time.monotonic() + _PATIENCE_SECONDS
    while seal and (latest := run.summary().last_window or 0) < seal.window:
        if latest != archived:
            archived, deadline = latest, time.monotonic() + _PATIENCE_SECONDS
        if time.monotonic() > deadline:
            raise EarshotError("The last windows were not archived. They wait in Kafka for the next `earshot up`.")
        keep_running()
        time.sleep(0.1)
