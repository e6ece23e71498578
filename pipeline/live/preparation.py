"""Get a live study ready: reach its broker, make its run directory, and check a restart against what is stored."""

from contextlib import closing
from hashlib import sha256

import msgspec

from pipeline.broker import clients
from pipeline.broker.local import running_broker
from pipeline.broker.topics import Topics, ensure_topics
from pipeline.config.kafka import KafkaSettings
from pipeline.config.rules import new_loop
from pipeline.config.study import Study
from pipeline.connectors.registry import source_of
from pipeline.inputs.lists import read_seeds
from pipeline.live.resuming import as_stored
from pipeline.store import files
from pipeline.store.checkpoints import load_checkpoint, save_checkpoint
from pipeline.store.orders import give_order
from pipeline.store.run import RunDirectory, new_summary
from pipeline.store.summary import Progress
from policy_state.errors import EarshotError
from policy_state.listener import Listener
from policy_state.registry import read_parameters
from transforms.loop import Loop

# What a policy has learned stays valid when these change, so a warm start may change them.
_FREE_AT_WARM_START = {"seed", "discover", "newcomers", "max_accounts", "known_limit", "sample_rate", "random_share"}


def connect(study: Study) -> KafkaSettings:
    """The study's broker, with its topics in place."""
    kafka = study.kafka
    if kafka.servers is None and (local := running_broker(study.broker_folder)):
        kafka = msgspec.structs.replace(kafka, servers=local.servers)
    ensure_topics(kafka, Topics(study.name))
    return kafka


def starting_state(study: Study) -> Loop:
    """The stored state if there is a run to resume, else a new or warm-started one. Changes nothing."""
    run, wanted = RunDirectory(study.out), new_loop(as_stored(study))
    if not run.has_summary():
        run.refuse_foreign_files()
        return _warm_started(wanted, study.warm_start) if study.warm_start else wanted
    summary = run.summary()
    if summary.mode != "live" or summary.name != study.name:
        raise EarshotError(f"{run.path} holds another run ({summary.mode}, {summary.name}). Choose another `out`.")
    stored = _stored_state(run.path)
    _require_fit(stored, wanted, f"the state in {run.path}", "Set it back, or start a study with a new name and `out`.")
    return stored


def prepare_run(study: Study, kafka: KafkaSettings) -> Loop:
    """Create the run directory if need be, and return the state that the pipeline will start from."""
    run, loop = RunDirectory(study.out), starting_state(study)
    if not run.has_summary():
        _require_unused_topics(study, kafka)
    _order_seeds(study, run)
    if not run.has_summary():
        summary = new_summary(study, "live", study.name)
        summary.progress = Progress()
        save_checkpoint(run.path, loop)
        run.create(summary)
    return loop


def seeds_of(study: Study) -> list[str]:
    """A warm start brings its own accounts, so it needs none."""
    return read_seeds(study) if study.seeds or not study.warm_start else []


def _order_seeds(study: Study, run: RunDirectory) -> None:
    """Resolving handles can cost money, so it is done again only when the list has changed."""
    seeds, receipt = seeds_of(study), run.file("connector", "seeds.sha256")
    checksum = sha256("\n".join(seeds).encode()).hexdigest().encode()
    if seeds and not (files.exists(receipt) and files.read(receipt) == checksum):
        with closing(source_of(study)) as source:
            accounts = source.resolve(seeds)
        give_order(run.path, "seed", accounts, (run.has_summary() and run.summary().last_window) or 0)
        files.write(receipt, checksum)


def _require_unused_topics(study: Study, kafka: KafkaSettings) -> None:
    with closing(clients.consumer(kafka, Topics(study.name).results)) as reader, clients.explained(kafka):
        if any(reader.end_offsets(list(reader.assignment())).values()):
            local = "" if study.kafka.servers else f", or delete {study.broker_folder}"
            raise EarshotError(
                f"Kafka holds an earlier study named {study.name}, but {study.out} does not hold its run. "
                f"Point `out` at that run, or give this study a new name{local}."
            )


def _stored_state(run: str) -> Loop:
    if (loop := load_checkpoint(run)) is None:
        raise EarshotError(f"{run} holds no policy state.")
    return loop


def _warm_started(wanted: Loop, replay: str) -> Loop:
    learned = _stored_state(replay)
    _require_fit(learned, wanted, f"the warm start {replay}", "Replay with this study's settings.", _FREE_AT_WARM_START)
    listener = Listener(wanted.rules)
    listener.accounts, listener.policy = learned.listener.accounts, learned.listener.policy
    listener.excluded = learned.listener.excluded
    return Loop(listener, wanted.topic)


def _require_fit(
    stored: Loop, wanted: Loop, what: str, mend: str, free: frozenset[str] | set[str] = frozenset()
) -> None:
    before, now = _comparable(stored), _comparable(wanted)
    changed = [name for name in now if name not in free and before.get(name) != now[name]]
    differences = [f"{name} was {before.get(name)} and is now {now[name]}" for name in changed]
    if stored.topic != wanted.topic:
        differences.append("the topic or its model has changed")
    if differences:
        raise EarshotError(f"The study's settings do not fit {what}: {'; '.join(differences)}. {mend}")


def _comparable(loop: Loop) -> dict[str, object]:
    rules = msgspec.structs.asdict(loop.rules)
    params = read_parameters(rules["policy"], rules.pop("params"))
    return rules | {f"set.{name}": value for name, value in msgspec.structs.asdict(params).items()}
