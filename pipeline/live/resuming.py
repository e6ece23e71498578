"""Pick a study up where it stopped: find the end of its log, and note the outages that the log does not show."""

import logging
import time
from collections.abc import Iterable, Iterator
from contextlib import closing, contextmanager

import numpy as np
from msgspec.structs import replace

from pipeline.broker.topics import Topics
from pipeline.config.kafka import KafkaSettings
from pipeline.config.study import Study
from pipeline.connectors.control_topic import ControlReader
from pipeline.connectors.posts_topic import PostsWriter, Tail, read_tail
from pipeline.live.amending import stored_state
from pipeline.store import files
from pipeline.store.orders import forgotten_in
from pipeline.store.run import RunDirectory
from pipeline.store.tables import table_of
from policy_state.errors import EarshotError
from policy_state.listener import DAY
from policy_state.sampling import hash_texts
from transforms.posts import MICROSECONDS
from transforms.windows.wire import Control, Gap, Seal

_log = logging.getLogger(__name__)


def resumed_tail(study: Study, kafka: KafkaSettings) -> Tail:
    """The end of the posts topic. If Kafka has lost windows that the run holds, they are first sealed again."""
    run, topic, seconds = RunDirectory(study.out), Topics(study.name).posts, study.window_seconds
    archived = run.summary().last_window if run.has_summary() else None
    tail = read_tail(kafka, topic, seconds)
    if archived is None:
        if tail.seal is None and not run.has_summary() and (other := read_tail(kafka, topic).seal):
            raise EarshotError(f"The study {study.name} began with windows of {other.window_seconds}s. Keep them.")
        return tail
    if tail.seal and tail.seal.window >= archived:
        return tail
    _log.warning("Kafka no longer holds the study's log. The capture goes on after the last window in %s.", run.path)
    loop = stored_state(study)
    chosen = loop.choice.window if loop.choice else archived + 1
    # The pipeline must be led from its stored state to the end of the archive. It learns nothing on the way.
    with closing(PostsWriter(kafka, topic, tail)) as posts:
        for window in range(max(chosen - 1, tail.seal.window + 1 if tail.seal else 0), archived + 1):
            start, end = window * seconds, (window + 1) * seconds
            lost = Gap(start * MICROSECONDS, end * MICROSECONDS, "Kafka no longer held the window")
            delivered = loop.listener.spent((end - 1) // DAY)
            posts.seal(window=window, window_seconds=seconds, gaps=[lost], delivered=delivered, opening=not loop.choice)
    return read_tail(kafka, topic, seconds)


def last_watched(seal: Seal | None) -> list[str]:
    """The accounts that were being watched at the last moment of a window at which any were."""
    ends = [(max(end for _, end in group.spans), group) for group in seal.watched if group.spans] if seal else []
    last = max((end for end, _ in ends), default=0)
    return [account for end, group in ends if end == last for account in group.accounts]


def unforgotten(accounts: Iterable[str], run: RunDirectory) -> list[str]:
    """Kafka's messages may still name an account that has been forgotten since."""
    accounts = list(accounts)
    gone = np.isin(hash_texts(accounts), np.fromiter(forgotten_in(run.path), np.uint64))
    return [account for account, is_gone in zip(accounts, gone, strict=True) if not is_gone]


class ForgetfulReader(ControlReader):
    """Reads the newest follow set, and leaves out of it those who were forgotten after it was sent."""

    def __init__(self, kafka: KafkaSettings, topic: str, study: Study) -> None:
        super().__init__(kafka, topic, study.name)
        self._run = RunDirectory(study.out)
        self._checked: Control | None = None

    def poll(self, timeout: float) -> None:
        super().poll(timeout)
        if self.newest is not None and self.newest is not self._checked:
            self.newest = self._checked = replace(self.newest, accounts=unforgotten(self.newest.accounts, self._run))


def running_marker(run: RunDirectory, part: str) -> str:
    """The file that stands while a part runs. If one is left over, the part did not stop on purpose."""
    return run.file("state", f"{part}.running")


@contextmanager
def noting_outages(study: Study, kafka: KafkaSettings, part: str) -> Iterator[None]:
    """List an outage of the pipeline or the archiver. Posts wait in Kafka meanwhile, so it loses nothing."""
    run = RunDirectory(study.out)
    marker = running_marker(run, part)
    if files.exists(marker) and (seal := read_tail(kafka, Topics(study.name).posts, study.window_seconds).seal):
        length = study.window_seconds * MICROSECONDS
        start = min(run.summary().last_window or seal.window, seal.window) + 1
        gap = (start * length, (seal.window + 1) * length, f"the {part} was down, and caught up afterwards", False)
        run.append_once(f"outage-{files.read(marker).decode()}", {"gaps": table_of("gaps", [gap])})
    files.write(marker, str(time.time_ns()).encode())
    yield
    files.delete(marker)
