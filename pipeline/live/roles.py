"""The three processes of a live study. Each holds a lease, so a second of its kind is refused."""

import logging
import os
import signal
import threading
import time
from collections.abc import Iterator, Sequence
from contextlib import ExitStack, closing, contextmanager, nullcontext
from datetime import UTC, datetime

from pipeline.broker import clients
from pipeline.broker.lease import Lease, hold, steady_clock
from pipeline.broker.topics import Topics
from pipeline.config.kafka import KafkaSettings
from pipeline.config.study import Study
from pipeline.connectors.capture import Capture
from pipeline.connectors.registry import context_of, source_of
from pipeline.connectors.remote import CLOCK_TOLERANCE, BackOff, TransientError, present, span, wrong_clock
from pipeline.connectors.topics import OrderRelay, PostsWriter
from pipeline.live.amending import as_started, stored_state
from pipeline.live.archiver import Archiver
from pipeline.live.events import open_sink
from pipeline.live.monitoring import Alerts, serve_metrics
from pipeline.live.preparation import (
    ForgetfulReader,
    connect,
    noting_outages,
    prepare_run,
    resumed_tail,
    set_in_force,
)
from pipeline.live.service import Stop, in_charge, withdraw_stop
from pipeline.results.kafka_copy import TRIM_SECONDS, trim
from pipeline.results.report import Refresher
from pipeline.results.status import leave_sign, progress_line
from pipeline.store.run import RunDirectory
from pipeline.wording import duration, moment
from policy_state.errors import EarshotError
from transforms.posts import MICROSECONDS

_log = logging.getLogger(__name__)

SUPERVISED = "EARSHOT_SUPERVISED"  # set for a part that `up` starts
STOP_SECONDS = 60  # that a part may take to stop, before it is killed

_COMMIT_SECONDS = 1.0  # windows that arrive faster than this share their files
_LOG_SECONDS = 10.0
_TROUBLE_SECONDS = 10  # a source that is back sooner was only reconnecting
_LONGEST_PAUSE = 10


def capture(study: Study) -> None:
    """Run the connector."""
    stop, is_supervised = Stop(), SUPERVISED in os.environ
    if not is_supervised:
        withdraw_stop(study)
    with _holding(study, "capture") as (kafka, lease), nullcontext() if is_supervised else in_charge(study, stop):
        _capture(as_started(study), kafka, lease, stop)
    if stop.signal and is_supervised:  # `up` would take a status of 0 for the end of the source
        signal.signal(stop.signal, signal.SIG_DFL)
        signal.raise_signal(stop.signal)


def _capture(study: Study, kafka: KafkaSettings, lease: Lease, stop: Stop) -> None:
    topics, run, tail = Topics(study.name), RunDirectory(study.out), resumed_tail(study, kafka)
    resume_at = (tail.seal.window + 1) * study.rules.window_seconds * MICROSECONDS if tail.seal else None
    lookout = _Lookout(study, resume_at)
    if not lookout.wait_for_right_clock(stop):
        return
    in_force = set_in_force(run, tail.seal)
    context = context_of(study, resume_at=resume_at, in_force=in_force, holds_lease=lease.is_held)
    source = source_of(study, context)
    with ExitStack() as stack:
        # Closing saves the source's place and tidies the platform, and both are now the successor's.
        stack.callback(lambda: None if lease.lost else source.close())
        posts = stack.enter_context(closing(PostsWriter(kafka, topics.posts, tail, lease.confirm)))
        control = stack.enter_context(closing(ForgetfulReader(kafka, topics.control, study)))
        orders = stack.enter_context(closing(OrderRelay(kafka, topics.posts, run.path)))
        orders.send_new()
        Capture(study, context, source, posts, control, orders.send_new, lookout.note).run(stop)


def run(study: Study, beam_options: Sequence[str]) -> None:
    """Run the streaming pipeline."""
    # Only this role needs Beam, which is slow to import.
    from pipeline.live.graph import add_live_loop
    from pipeline.runners import open_runner

    for number in (signal.SIGINT, signal.SIGTERM):
        signal.signal(number, signal.default_int_handler)
    with (
        _holding(study, "run") as (kafka, _),
        open_runner(beam_options, job=f"earshot-{study.name}", streaming=True) as runner,
    ):
        # `up` has prepared the run, and an edit of the study file since then must not keep a part from restarting.
        start = stored_state(study) if SUPERVISED in os.environ else prepare_run(study, kafka)
        add_live_loop(runner, as_started(study), kafka, start)
        del start  # the pipeline loads its own copy, and this one may hold a gigabyte
        with noting_outages(study, kafka, "pipeline"):
            runner.run()


def archive(study: Study) -> None:
    """Run the archiver."""
    stop, topics, run = Stop(), Topics(study.name), RunDirectory(study.out)
    with _holding(study, "archive") as (kafka, lease), ExitStack() as stack:
        if not run.has_summary():
            _log.info("Waiting for `earshot run` to create %s.", run.path)
        while not run.has_summary():
            if stop.wait(0.2):
                return
        archiver, report = Archiver(run, stack.enter_context(open_sink(kafka, topics, run))), Refresher(run)
        stack.enter_context(noting_outages(study, kafka, "archiver"))
        if SUPERVISED not in os.environ:
            stack.enter_context(Alerts(study).watching())
        if study.metrics_port:
            stack.enter_context(serve_metrics(run, study.metrics_host, study.metrics_port))
        orders = None
        if study.source["type"] == "external":  # such a connector knows nothing of orders
            orders = stack.enter_context(closing(OrderRelay(kafka, topics.posts, run.path)))
        reader = stack.enter_context(closing(clients.consumer(kafka, topics.results)))
        reader.seek(next(iter(reader.assignment())), archiver.offset)
        logged_at, trim_at = 0.0, time.monotonic()
        while not stop.is_set():
            if orders:
                orders.send_new()
            due = time.monotonic() + _COMMIT_SECONDS
            while time.monotonic() < due:
                with clients.explained(kafka):
                    batches = reader.poll(timeout_ms=200)
                lease.confirm()
                for record in (record for batch in batches.values() for record in batch):
                    archiver.receive(record.offset, record.value or b"")
            if (summary := archiver.commit()) and time.monotonic() - logged_at > _LOG_SECONDS:
                logged_at = time.monotonic()
                _log.info("%s", progress_line(summary))
            archiver.sweep()
            if study.kafka.servers is None and time.monotonic() >= trim_at:
                trim(kafka, topics, run)
                trim_at = time.monotonic() + TRIM_SECONDS
            report.refresh()
        archiver.sweep(now=True)
        if SUPERVISED not in os.environ:  # `up` writes the last report itself
            report.refresh(now=True)


class _Lookout:
    """Keeps the source's sign true, and keeps a wrong clock from naming windows."""

    def __init__(self, study: Study, resume_at: int | None) -> None:
        self._study, self._run, self._resume_at = study, RunDirectory(study.out), resume_at
        self._signed: str | None = ""  # which no trouble is, so that an earlier connector's sign is replaced
        self._well_at, self._clock_offset = time.monotonic(), _clock_offset()
        self._platform_time: int | None = None

    def wait_for_right_clock(self, stop: Stop) -> bool:
        """Returns False if stopped first. Call it before opening the source, whose time begins then."""
        back_off = BackOff(1, _LONGEST_PAUSE)
        while trouble := self._clock_trouble():
            if trouble != self._signed:
                _log.warning("%s", trouble)
            self._sign(trouble)
            if stop.wait(back_off.pause()):
                return False
        self._well_at, self._clock_offset = time.monotonic(), _clock_offset()
        return True

    def _clock_trouble(self) -> str | None:
        try:
            with closing(source_of(self._study)) as source:
                self._platform_time = source.clock()
        except TransientError as failure:  # a study that has begun goes on, and lists the outage as a gap
            return None if self._resume_at else f"The source cannot be heard: {failure}."
        return wrong_clock(self._platform_time)

    def note(self, cause: str | None) -> None:
        """Called after each poll of the source, with the reason why nothing is being heard, if there is one."""
        if abs(jump := _clock_offset() - self._clock_offset) > CLOCK_TOLERANCE:
            raise EarshotError(f"This machine's clock has jumped by {duration(abs(jump))}. Start the connector again.")
        self._clock_offset += jump
        window = self._study.rules.window_seconds
        if self._platform_time and self._resume_at and self._resume_at > present() + span(window + CLOCK_TOLERANCE):
            due = moment(datetime.fromtimestamp(self._resume_at / MICROSECONDS, UTC))
            self._sign(f"Windows up to {due} were sealed by a clock that was fast. Until then, posts wait in Kafka.")
        elif cause is None:
            self._well_at = time.monotonic()
            self._sign(None)
        elif time.monotonic() - self._well_at >= min(window, _TROUBLE_SECONDS):
            self._sign(f"The source cannot be heard: {cause}.")

    def _sign(self, trouble: str | None) -> None:
        if trouble != self._signed and leave_sign(self._run, "source", trouble=trouble):
            self._signed = trouble


def _clock_offset() -> float:
    """Changes only when the clock is set, and not when the machine sleeps."""
    return time.time() - steady_clock()


@contextmanager
def _holding(study: Study, role: str) -> Iterator[tuple[KafkaSettings, Lease]]:
    """Connect and take a role. A part of `up` stops if that is killed, and so the next one's parts wait for it."""
    patience = 0
    if SUPERVISED in os.environ:
        threading.Thread(target=_stop_when_orphaned, daemon=True).start()
        patience = STOP_SECONDS + 10
    kafka = connect(study)
    with hold(kafka, Topics(study.name), role, patience=patience) as lease:
        yield kafka, lease


def _stop_when_orphaned() -> None:
    os.read(0, 1)  # returns once `up`, which holds the other end, has gone
    os.kill(os.getpid(), signal.SIGTERM)
    time.sleep(STOP_SECONDS)
    os.kill(os.getpid(), signal.SIGKILL)
