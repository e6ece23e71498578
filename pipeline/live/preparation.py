"""Get a live study ready: reach its broker, make or check its run directory, and find where it stopped."""

import logging
import time
from collections.abc import Iterator, Sequence
from contextlib import closing, contextmanager
from hashlib import sha256

import msgspec
import pyarrow.compute as pc
from msgspec.structs import replace

from pipeline.broker import clients
from pipeline.broker.local import reach
from pipeline.broker.topics import Topics, ensure_topics
from pipeline.config.kafka import KafkaSettings
from pipeline.config.rules import new_loop
from pipeline.config.study import Study
from pipeline.connectors.registry import as_heard, settings_in, source_of
from pipeline.connectors.topics import ControlReader, OrderRelay, PostsWriter, Tail, in_pieces, read_tail
from pipeline.inputs.pilot import PilotPosts, prime, read_seeds
from pipeline.live.amending import differences, require_unchanged, stored_state
from pipeline.results.snapshot import Snapshot
from pipeline.store import files
from pipeline.store.checkpoints import load_checkpoint, save_checkpoint
from pipeline.store.manifest import LiveProgress
from pipeline.store.names import unforgotten
from pipeline.store.orders import forgotten_in, give_order, read_orders
from pipeline.store.run import RunDirectory, new_summary
from pipeline.store.tables import table_of
from pipeline.store.topics import kept_topic
from pipeline.store.upgrade import topics_to_today
from policy_state.errors import EarshotError
from policy_state.listener import DAY
from policy_state.rules import Changes, changeable
from transforms.classify.keywords import check_new_keywords
from transforms.loop import Loop
from transforms.posts import MICROSECONDS, Profile
from transforms.windows.wire import Control, Gap, Seal

_log = logging.getLogger(__name__)


def connect(study: Study) -> KafkaSettings:
    """The study's broker, with its topics in place."""
    return ensure_topics(reach(study.kafka, study.broker_folder), Topics(study.name), k=study.rules.k)


def starting_state(study: Study) -> Loop:
    """The stored state if there is a run to resume, else a new or warm-started one. Changes nothing."""
    run = RunDirectory(study.out)
    if run.has_summary():
        stored = stored_state(study)
        require_unchanged(study, stored)
        return stored
    check_new_keywords(study.topic)
    wanted = new_loop(as_heard(study))
    run.refuse_foreign_files()
    return _warm_started(wanted, study.warm_start) if study.warm_start else wanted


def prepare_run(study: Study, kafka: KafkaSettings) -> Loop:
    """Create the run directory if need be, and return the state that the pipeline will start from."""
    run, loop = RunDirectory(study.out), starting_state(study)
    check_history(study, kafka)
    if run.has_summary():
        topics_to_today(run, study.topic, loop)
        _rewind_archive(study, kafka)
        profiles = _order_seeds(study, run)
    else:
        pilot = prime(loop, study)
        profiles = _order_seeds(study, run)
        _create(run, as_heard(study), loop, pilot)
    if study.source["type"] == "external":  # it may resume at any moment, and relays no orders itself
        with closing(OrderRelay(kafka, Topics(study.name).posts, run.path)) as orders:
            orders.send_new()
    if profiles:
        run.append_once(f"seeds-{_checksum(seeds_of(study))[:16]}", {"profiles": table_of("profiles", profiles)})
    return loop


def seeds_of(study: Study) -> list[str]:
    """The accounts in the study's file of seeds. A warm start or a pilot brings its own, so it needs none."""
    read = settings_in(study.source).read_seeds
    return read_seeds(study, read) if study.seeds or not (study.warm_start or study.pilot) else []


def check_history(study: Study, kafka: KafkaSettings) -> None:
    """Refuse to begin a run on topics that an earlier study has used."""
    if not RunDirectory(study.out).has_summary() and _results_written(study, kafka):
        local = "" if study.kafka.servers else f", or delete {study.broker_folder}"
        raise EarshotError(
            f"Kafka holds an earlier study named {study.name}, but {study.out} does not hold its run. "
            f"Point `out` at that run, or give this study a new name{local}."
        )


def _create(run: RunDirectory, study: Study, loop: Loop, pilot: PilotPosts | None) -> None:
    # The seeds go into the state, or the first follow set would depend on whether they reached the log before its seal.
    loop.orders.add(piece for order in read_orders(run.path).values() for piece in in_pieces(order))
    loop.orders.topic = kept_topic(study.topic, run.path)
    summary = new_summary(study, "live", study.name)
    summary.progress, summary.topic = LiveProgress(), msgspec.to_builtins(loop.orders.topic)
    if pilot:
        summary.pilot, summary.warnings = pilot.inputs, pilot.warnings
    save_checkpoint(run.path, loop)
    run.create(summary)


def _order_seeds(study: Study, run: RunDirectory) -> Sequence[Profile]:
    """File the seeds as an order, and return any profiles found. Look-ups can cost money, so a list is done once."""
    seeds, receipt = seeds_of(study), run.file("connector", "seeds.sha256")
    if not seeds or (files.exists(receipt) and files.read(receipt).decode() == _checksum(seeds)):
        return ()
    with closing(source_of(study)) as source:
        accounts = source.resolve(seeds)
    give_order(run.path, "seed", accounts, (run.has_summary() and run.summary().last_window) or 0)
    files.write(receipt, _checksum(seeds).encode())
    return source.resolved


def _checksum(seeds: list[str]) -> str:
    return sha256("\n".join(seeds).encode()).hexdigest()


def _results_written(study: Study, kafka: KafkaSettings) -> int:
    topic = Topics(study.name).results
    with clients.admin(kafka) as client:
        return clients.records_written(kafka, topic) if topic in client.list_topics() else 0


def _rewind_archive(study: Study, kafka: KafkaSettings) -> None:
    """If Kafka's data was deleted, the archiver's place in the old results topic means nothing in the new one."""
    run = RunDirectory(study.out)
    with run.lock():
        summary = run.summary()
        if summary.progress and summary.progress.results_offset > _results_written(study, kafka):
            summary.progress.results_offset = 0
            run.write_summary(summary)


def _warm_started(wanted: Loop, earlier: str) -> Loop:
    if (learned := load_checkpoint(earlier)) is None:
        raise EarshotError(f"The warm start {earlier} holds no policy state.")
    if changes := differences(learned.rules, learned.topic, wanted, ignoring=changeable(Changes.AT_WARM_START)):
        raise EarshotError(
            f"The study's settings do not fit the warm start {earlier}: {'; '.join(changes.values())}. "
            "Replay with this study's settings, or give that run as `pilot` instead."
        )
    listener = learned.listener
    listener.amend(wanted.rules)
    listener.pinned, listener.chosen_at, listener.spending = [], {}, (0, 0)
    return Loop(listener, wanted.topic)


def resumed_tail(study: Study, kafka: KafkaSettings) -> Tail:
    """The end of the posts topic. If Kafka has lost windows that the run holds, they are first sealed again."""
    run, topic, seconds = RunDirectory(study.out), Topics(study.name).posts, study.rules.window_seconds
    archived = run.summary().last_window if run.has_summary() else None
    tail = read_tail(kafka, topic, seconds, payloads=bool(study.rules.page))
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


def set_in_force(run: RunDirectory, seal: Seal | None) -> frozenset[str]:
    """The accounts for which a source makes up the time since the last seal.

    A seal names nobody if the day's budget was spent, or if it stands in for one that Kafka lost. The run then tells.
    """
    accounts = last_watched(seal)
    if seal and not accounts and run.has_summary():
        last, is_chosen = range(seal.window, seal.window + 1), pc.field("reason") != "previous"
        accounts = Snapshot.of(run).rows("exposure", windows=last, where=is_chosen)["account"].to_pylist()
    return frozenset(unforgotten(accounts, forgotten_in(run.path)))


def last_watched(seal: Seal | None) -> list[str]:
    """The accounts that were being watched at the last moment of a window at which any were."""
    ends = [(max(end for _, end in group.spans), group) for group in seal.watched if group.spans] if seal else []
    last = max((end for end, _ in ends), default=0)
    return [account for end, group in ends if end == last for account in group.accounts]


class ForgetfulReader(ControlReader):
    """Reads the newest follow set, and leaves out of it those who were forgotten after it was sent."""

    def __init__(self, kafka: KafkaSettings, topic: str, study: Study) -> None:
        super().__init__(kafka, topic, study.name)
        self._run = RunDirectory(study.out)
        self._checked: Control | None = None

    def poll(self, timeout: float) -> None:
        super().poll(timeout)
        if self.newest is not None and self.newest is not self._checked:
            accounts = unforgotten(self.newest.accounts, forgotten_in(self._run.path))
            self.newest = self._checked = replace(self.newest, accounts=accounts)


def running_marker(run: RunDirectory, part: str) -> str:
    """The file that stands while a part runs. If one is left over, the part did not stop on purpose."""
    return run.file("state", f"{part}.running")


@contextmanager
def noting_outages(study: Study, kafka: KafkaSettings, part: str) -> Iterator[None]:
    """List an outage of the pipeline or the archiver. Posts wait in Kafka meanwhile, so it loses nothing."""
    run = RunDirectory(study.out)
    marker = running_marker(run, part)
    if files.exists(marker) and (seal := read_tail(kafka, Topics(study.name).posts, study.rules.window_seconds).seal):
        length = study.rules.window_seconds * MICROSECONDS
        start = min(run.summary().last_window or seal.window, seal.window) + 1
        gap = (start * length, (seal.window + 1) * length, f"the {part} was down, and caught up afterwards", False)
        run.append_once(f"outage-{files.read(marker).decode()}", {"gaps": table_of("gaps", [gap])})
    files.write(marker, str(time.time_ns()).encode())
    yield
    files.delete(marker)
