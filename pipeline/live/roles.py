"""The three processes of a live study. Each holds a lease, so a second of its kind is refused."""

import logging
import signal
import threading
import time
from collections.abc import Sequence
from contextlib import ExitStack, closing

from pipeline.broker import clients
from pipeline.broker.lease import hold
from pipeline.broker.topics import Topics
from pipeline.config.study import Study
from pipeline.connectors.capture import Capture
from pipeline.connectors.posts_topic import PostsWriter, read_tail
from pipeline.connectors.registry import source_of
from pipeline.live.archiver import Archiver
from pipeline.live.metrics import serve_metrics
from pipeline.live.outages import noting_outages
from pipeline.live.preparation import connect, prepare_run
from pipeline.live.resuming import ForgetfulReader
from pipeline.results.report.page import Refresher
from pipeline.store.run import RunDirectory
from pipeline.store.summary import Summary
from policy_state.errors import EarshotError
from transforms.posts import MICROSECONDS

_log = logging.getLogger(__name__)

_COMMIT_SECONDS = 1.0  # windows that arrive faster than this share their files
_LOG_SECONDS = 10.0


def stop_flag() -> threading.Event:
    """Set by Ctrl-C, SIGTERM or the closing of the terminal. A second Ctrl-C interrupts as usual."""
    stop = threading.Event()

    def handle(number: int, _: object) -> None:
        if stop.is_set() and number == signal.SIGINT:
            raise KeyboardInterrupt
        stop.set()

    for number in (signal.SIGINT, signal.SIGTERM):
        signal.signal(number, handle)
    if signal.getsignal(signal.SIGHUP) != signal.SIG_IGN:  # as it is under nohup
        signal.signal(signal.SIGHUP, handle)
    return stop


def capture(study: Study) -> None:
    stop, kafka, topics = stop_flag(), connect(study), Topics(study.name)
    with hold(kafka, topics, "capture"), ExitStack() as stack:
        tail = read_tail(kafka, topics.posts)
        if tail.seal and tail.seal.window_seconds != study.window_seconds:
            raise EarshotError(f"The study {study.name} began with windows of {tail.seal.window_seconds}s. Keep them.")
        window = tail.seal.window + 1 if tail.seal else None
        resume_at = window and window * study.window_seconds * MICROSECONDS
        source = stack.enter_context(closing(source_of(study, resume_at)))
        posts = stack.enter_context(closing(PostsWriter(kafka, topics.posts, tail)))
        control = stack.enter_context(closing(ForgetfulReader(kafka, topics.control, study)))
        Capture(study, source, posts, control, window).run(stop)


def run(study: Study, beam_options: Sequence[str]) -> None:
    # Only this role needs Beam, which is slow to import.
    from pipeline.live.graph import add_live_loop
    from pipeline.runners import open_runner

    for number in (signal.SIGINT, signal.SIGTERM):
        signal.signal(number, signal.default_int_handler)
    kafka, topics = connect(study), Topics(study.name)
    with hold(kafka, topics, "run"), open_runner(beam_options, job=f"earshot-{study.name}", streaming=True) as runner:
        add_live_loop(runner, study, kafka, prepare_run(study, kafka))
        with noting_outages(RunDirectory(study.out), kafka, topics, "pipeline"):
            runner.run()


def archive(study: Study) -> None:
    stop, kafka, topics, run = stop_flag(), connect(study), Topics(study.name), RunDirectory(study.out)
    with hold(kafka, topics, "archive"), ExitStack() as stack:
        if not run.has_summary():
            _log.info("Waiting for `earshot run` to create %s.", run.path)
        while not run.has_summary():
            if stop.wait(0.2):
                return
        archiver, report = Archiver(run), Refresher(run)
        stack.enter_context(noting_outages(run, kafka, topics, "archiver"))
        if study.metrics_port:
            stack.enter_context(serve_metrics(run, study.metrics_host, study.metrics_port))
        reader = stack.enter_context(closing(clients.consumer(kafka, topics.results)))
        reader.seek(next(iter(reader.assignment())), archiver.offset)
        logged_at = 0.0
        while not stop.is_set():
            due = time.monotonic() + _COMMIT_SECONDS
            while time.monotonic() < due:
                with clients.explained(kafka):
                    batches = reader.poll(timeout_ms=200)
                for record in (record for batch in batches.values() for record in batch):
                    archiver.receive(record.offset, record.value or b"")
            if (summary := archiver.commit()) and time.monotonic() - logged_at > _LOG_SECONDS:
                logged_at = time.monotonic()
                _log.info("%s", progress_line(summary))
            archiver.apply_deletions()
            report.refresh()
        archiver.apply_deletions(now=True)


def progress_line(summary: Summary) -> str:
    counts = summary.counts
    return (
        f"{counts.windows:,} windows archived: {counts.posts:,} posts, {counts.on_topic:,} on topic, "
        f"reward {summary.total_reward:,.2f}, {counts.gaps:,} gaps, {counts.rejected:,} rejected."
    )
