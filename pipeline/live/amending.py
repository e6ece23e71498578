"""Change a live study's settings through its log, and tell how a study file differs from the study as it stands."""

import math
from collections.abc import Collection
from datetime import UTC, datetime
from typing import Any, NamedTuple

import msgspec
from msgspec.structs import asdict, replace

from pipeline.broker.topics import check_size
from pipeline.config.keys import known_keys
from pipeline.config.rules import new_loop
from pipeline.config.settings import Settings
from pipeline.config.study import Study
from pipeline.connectors.registry import as_heard
from pipeline.results.lookup import Opened
from pipeline.results.steering import next_choice, pinned_accounts
from pipeline.store import upgrade
from pipeline.store.changes import changing
from pipeline.store.checkpoints import load_checkpoint
from pipeline.store.manifest import Summary
from pipeline.store.names import erased
from pipeline.store.orders import file_order, forgotten_in, read_orders
from pipeline.store.run import RunDirectory
from pipeline.store.topics import as_taught, kept_topic
from policy_state.errors import EarshotError
from policy_state.registry import read_parameters
from policy_state.rules import Rules
from transforms.classify.analyser import frozen, load_analyser
from transforms.classify.keywords import check_new_keywords
from transforms.classify.spec import TopicSpec
from transforms.loop import Loop
from transforms.windows.orders import AMENDABLE, Order, amendments_from, in_run

_LAST_YEAR = 2200
_TOPIC_CHANGED = "the topic or its model has changed"


class Amendment(NamedTuple):
    """What `amend` filed."""

    changes: list[str]  # in words; none if the file had not changed
    starts: datetime | None  # None for the next follow set


def amend(study: Study, since: datetime | None = None) -> Amendment:
    """File the study file's changes as an order, from the first window that begins at or after `since`.

    It replaces any amendment that was to begin later.
    """
    run = RunDirectory(study.out)
    if not run.has_summary():
        raise EarshotError(
            "The study has not begun, so there is nothing to amend. `earshot up` uses the file as it is."
        )
    stored = stored_state(study)
    upgrade.topics_to_today(run, study.topic, stored)
    wanted, window = _wanted(study, stored), _first_window(run, since)
    in_force, later = amendments_from(read_orders(run.path).values(), window)
    check_new_keywords(study.topic, upgrade.topic_under(run.summary(), in_force))
    changes = _changes(study, stored, in_force)
    _refuse_fixed(changes, run)
    withdrawn = [f"the amendment due at {_start_of(order.window, run.summary())} is withdrawn" for order in later]
    if not (changes or withdrawn):
        return Amendment([], None)
    _require_room(study, run, wanted)
    topic = kept_topic(study.topic, run.path)
    with run.lock():
        order = Order(
            time=datetime.now(UTC),
            window=window,
            action="amend",
            changes={name: getattr(wanted.rules, name) for name in AMENDABLE},
            topic=topic,
            fingerprint=wanted.topic,
            judges=load_analyser(study.topic).judges(),
        )
        if len(msgspec.json.encode(order)) > study.kafka.max_payload_bytes:
            raise EarshotError("These keywords do not fit in one message to Kafka. Use fewer.")
        file_order(run.path, order)
        _note_examples(run, study.topic)
    starts = None if since is None else datetime.fromtimestamp(order.window * study.rules.window_seconds, UTC)
    return Amendment([*changes.values(), *withdrawn], starts)


def stored_state(study: Study) -> Loop:
    """The state from which the study's run would resume."""
    summary = RunDirectory(study.out).summary()
    if summary.mode != "live" or summary.name != study.name:
        raise EarshotError(f"{study.out} holds another run ({summary.mode}, {summary.name}). Choose another `out`.")
    if (loop := load_checkpoint(study.out)) is None:
        raise EarshotError(f"{study.out} holds no policy state. Run `earshot verify {study.out} --repair`.")
    return loop


def require_unchanged(study: Study, stored: Loop) -> None:
    """Refuse to resume with a study file that differs from the study as amended."""
    run = RunDirectory(study.out)
    filed = [order for order in read_orders(run.path).values() if order.action == "amend"]
    latest = filed[-1] if filed else None
    taught = as_taught(study.topic, in_run(upgrade.topic_under(run.summary(), latest), run.path))
    changes = _changes(replace(study, topic=taught), stored, latest)
    for setting in upgrade.unrecorded(run.summary(), study.stated, is_amended=bool(filed)):
        changes.pop(setting, None)
    _refuse_fixed(changes, run)
    if changes:
        raise EarshotError(
            f"The study's settings do not fit the state in {study.out}: {'; '.join(changes.values())}. "
            "Set that back, or apply the change by running `earshot amend` on the study file."
        )


def _changes(study: Study, stored: Loop, amendment: Order | None) -> dict[str, str]:
    """How the file differs from the stored state under this amendment."""
    run, rules, topic = RunDirectory(study.out), stored.rules, stored.topic
    if amendment:
        rules, topic = amendment.applied_to(rules), amendment.fingerprint or topic
    topic = upgrade.fingerprint_today(topic, upgrade.topic_under(run.summary(), amendment), run.path)
    changes, began = differences(rules, topic, _wanted(study, stored)), run.summary().settings
    if study.keep_matches != began.get("keep_matches", False):
        changes["keep_matches"] = f"keep_matches is now {str(study.keep_matches).lower()}"
    if study.pilot and not began.get("pilot"):
        changes["pilot"] = "a pilot is read only when a study begins"
    return changes


def differences(rules: Rules, topic: str, wanted: Loop, ignoring: Collection[str] = ()) -> dict[str, str]:
    """Each setting in which `wanted` departs from these rules and this topic's fingerprint, with that in words."""
    before, now = _comparable(rules), _comparable(wanted.rules)
    changed = [name for name in now if name not in ignoring and before.get(name) != now[name]]
    found = {name: f"{name} was {_shown(before.get(name))} and is now {_shown(now[name])}" for name in changed}
    return found if topic == wanted.topic else found | {"topic": _TOPIC_CHANGED}


def as_started(study: Study) -> Study:
    """The study with the settings that it began with, for the parts that learn of amendments from the log."""
    run = RunDirectory(study.out)
    if not run.has_summary():
        return as_heard(study)
    summary = run.summary()
    if summary.window_seconds != study.rules.window_seconds:
        raise EarshotError(f"The study {study.name} began with windows of {summary.window_seconds}s. Keep them.")
    topic = in_run(msgspec.convert(summary.topic, TopicSpec), run.path) if summary.topic else frozen(study.topic)
    return replace(study.but(**known_keys(Settings, summary.settings)), topic=topic)


def _wanted(study: Study, stored: Loop) -> Loop:
    """A new loop from the study file, less what the stored one could not have taken from it."""
    run = RunDirectory(study.out)
    if "hears" in upgrade.unrecorded(run.summary(), study.stated):
        study = study.but(hears=stored.rules.hears)
    else:
        study = as_heard(study)
    return new_loop(study.but(set=erased(study.rules.params, forgotten_in(run.path))))


def _note_examples(run: RunDirectory, topic: TopicSpec) -> None:
    """The order names only what was learned from them, and a removal must find the files themselves."""
    if examples := {each.examples for each in (topic, *topic.topics.values()) if each.examples}:
        with changing(run.path) as change:
            change.summary.later_examples = sorted({*change.summary.later_examples, *examples})


def _refuse_fixed(changes: dict[str, str], run: RunDirectory) -> None:
    if fixed := [words for name, words in changes.items() if name not in (*AMENDABLE, "topic")]:
        raise EarshotError(
            f"The study's settings do not fit the state in {run.path}: {'; '.join(fixed)}. Set that back, or start "
            "a study with a new name and `out`, which can take this run as its pilot. `earshot amend` changes only "
            f"the topic, {', '.join(AMENDABLE[:-1])} and {AMENDABLE[-1]}."
        )


def _require_room(study: Study, run: RunDirectory, wanted: Loop) -> None:
    summary = run.summary()
    if wanted.rules.dimensions and load_analyser(study.topic).model_checksum != summary.model_checksum:
        raise EarshotError("What the policy has learned rests on its model's contexts, so the model cannot change.")
    if (pinned := len(pinned_accounts(Opened(run, summary)))) > study.rules.k:
        raise EarshotError(
            f"{pinned:,} accounts are pinned, which is more than k = {study.rules.k:,}. Unpin some first."
        )
    check_size(study.kafka, study.rules.k)


def _first_window(run: RunDirectory, since: datetime | None) -> int:
    summary = run.summary()
    window = earliest = next_choice(summary)
    if since is not None:
        window = math.ceil(since.timestamp() / summary.window_seconds)
    if since is not None and since.year > _LAST_YEAR:
        raise EarshotError(f"The year {since.year} is too far ahead. Check --from.")
    if window < earliest:
        raise EarshotError(f"That time has passed. The earliest is {_start_of(earliest, summary)}.")
    return window


def _start_of(window: int, summary: Summary) -> str:
    return f"{datetime.fromtimestamp(window * summary.window_seconds, UTC):%Y-%m-%dT%H:%M:%SZ}"


def _comparable(rules: Rules) -> dict[str, Any]:
    values = asdict(rules)
    params = read_parameters(rules.policy, values.pop("params"))
    return values | {f"set.{name}": value for name, value in asdict(params).items()}


def _shown(value: object) -> str:
    return "not set" if value is None else str(value)
