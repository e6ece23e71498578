"""A study's topics: their names, the settings that they must have, and how they are made on any Kafka."""

import logging
import re
from collections.abc import Mapping
from contextlib import closing
from dataclasses import dataclass
from datetime import timedelta
from typing import Any

import msgspec
from kafka import KafkaAdminClient, errors
from kafka.admin import ConfigResource

from pipeline.broker.clients import BrokerError, admin, confirm, explained, producer
from pipeline.config.kafka import MIN_MESSAGE_BYTES, RETENTION_DAYS, KafkaSettings

_log = logging.getLogger(__name__)

_HOUR_MS = 3_600_000
_DAY_MS = 24 * _HOUR_MS
# A seal names the accounts of two follow sets. Bluesky's ids, the longest, take 35 bytes each as JSON.
_SEAL_BYTES_PER_SLOT = 80
_FORBIDDEN = (errors.PolicyViolationError, errors.InvalidConfigurationError, errors.InvalidRequestError)

Properties = Mapping[str, str]


@dataclass(frozen=True)
class Topics:
    """The names of a study's topics."""

    study: str

    def __post_init__(self) -> None:
        if not re.fullmatch(r"[A-Za-z0-9._-]{1,200}", self.study):
            raise BrokerError(
                f"The study's name, {self.study!r}, goes into Kafka's topic names. "
                "Use at most 200 of a-z, A-Z, 0-9, dot, dash and underscore."
            )

    @property
    def posts(self) -> str:
        return f"earshot.{self.study}.posts"

    @property
    def control(self) -> str:
        return f"earshot.{self.study}.control"

    @property
    def results(self) -> str:
        return f"earshot.{self.study}.results"

    @property
    def leases(self) -> str:
        return f"earshot.{self.study}.leases"

    @property
    def events(self) -> str:
        return f"earshot.{self.study}.events"


@dataclass(frozen=True)
class _Plan:
    """One topic as the study wants it. A managed service may forbid what is `preferred`, which is then left out."""

    name: str
    partitions: int
    replication: int
    required: Properties
    preferred: Properties
    fixed_partitions: bool = True


def ensure_topics(kafka: KafkaSettings, topics: Topics, k: int = 1) -> KafkaSettings:
    """Create the missing topics, refuse any that would lose or reorder records, and return the settings to use.

    These are `kafka` with its message limit lowered to that of the topics.
    """
    return _settle(kafka, topics, k, create=list(_plans(kafka, topics)))[0]


def check_topics(kafka: KafkaSettings, topics: Topics, k: int = 1) -> list[str]:
    """Refuse whatever `ensure_topics` or a first write would. Returns what the user should be warned of.

    Only a write shows every right that is missing, so the leases topic is created, and no other.
    """
    warnings = _settle(kafka, topics, k, create=[topics.leases])[1]
    with closing(producer(kafka, max_block_ms=30_000)) as writer, explained(kafka):
        confirm(kafka, writer, [writer.send(topics.leases, None, b"check")])
    return warnings


def longest_stay(kafka: KafkaSettings, topics: Topics) -> timedelta | None:
    """How long the study's topics may keep a post that has been erased from its run. None is for ever."""
    plans = _plans(kafka, topics)
    with admin(kafka, bootstrap_timeout_ms=3000) as client:
        names = {topics.posts, topics.results, topics.events} & set(plans)
        found = _inspect(client, [plans[name] for name in names & set(client.list_topics())])
    stays = []
    for name in names:
        settings = {**plans[name].preferred, **found.get(name, {})}
        limit = settings["max.compaction.lag.ms" if name == topics.events else "retention.ms"]
        stays.append(_bound(limit) + int(settings.get("segment.ms", _DAY_MS)))
    return timedelta(milliseconds=max(stays)) if max(stays) < 36500 * _DAY_MS else None


def check_size(kafka: KafkaSettings, k: int) -> None:
    """Refuse a k whose follow sets and seals would not fit in one message."""
    if k > (most := kafka.max_message_bytes // _SEAL_BYTES_PER_SLOT):
        raise BrokerError(
            f"k is {k:,}, but Kafka's messages may have {kafka.max_message_bytes:,} bytes, enough for {most:,} "
            "accounts. Lower k, or raise kafka.max_message_bytes and the topics' max.message.bytes."
        )


def _settle(kafka: KafkaSettings, topics: Topics, k: int, *, create: list[str]) -> tuple[KafkaSettings, list[str]]:
    check_size(kafka, k)
    plans, warnings = _plans(kafka, topics), []

    def fit(found: Mapping[str, Properties]) -> KafkaSettings:
        limit = min(kafka.max_message_bytes, *(_check(plan, found[name]) for name, plan in plans.items()))
        fitted = msgspec.structs.replace(kafka, max_message_bytes=limit)
        check_size(fitted, k)
        return fitted

    with admin(kafka) as client:
        # Asking first lets a user who may not create topics work with ones that an administrator made.
        missing = {topic["name"] for topic in client.describe_topics(list(plans)) if topic["error_code"]}
        # Each is tried before any is made, so that a refused study leaves nothing behind.
        allowed = {name: _allowed(client, plans[name]) for name in sorted(missing)}
        found = {name: _values(_create(client, plans[name], allowed[name], trial=True)) for name in allowed}
        found |= _inspect(client, [plan for name, plan in plans.items() if name not in missing])
        fitted = fit(found)
        if made := missing.intersection(create):
            for name in sorted(made):
                _create(client, plans[name], allowed[name], trial=False)
            client.wait_for_topics(list(made), timeout_ms=30_000)
            # Another role may have made them first.
            fitted = fit(found | _inspect(client, [plans[name] for name in create]))
    if left_out := sorted({key for name in allowed for key in plans[name].preferred if key not in allowed[name]}):
        warnings.append(f"This Kafka forbids Earshot's {', '.join(left_out)}, so its own values apply.")
    if (limit := fitted.max_message_bytes) < kafka.max_message_bytes:
        warnings.append(
            f"Its messages may have {limit:,} bytes, so payloads over {fitted.max_payload_bytes:,} are cut."
        )
    if not all(found.values()):
        warnings.append("This Kafka does not tell its topics' settings. Compare them with docs/operations.md yourself.")
    return fitted, warnings


def _plans(kafka: KafkaSettings, topics: Topics) -> dict[str, _Plan]:
    def plan(name: str, partitions: int, policy: str, preferred: Mapping[str, int], **more: bool) -> _Plan:
        wishes = {"message.timestamp.type": "CreateTime", "max.message.bytes": kafka.max_message_bytes, **preferred}
        required = {"cleanup.policy": policy} | kafka.topic_settings
        wishes = {key: value for key, value in wishes.items() if key not in required}
        return _Plan(
            name, partitions, kafka.replication or -1, required, {k: str(v) for k, v in wishes.items()}, **more
        )

    retention_ms = round((kafka.retention_days or RETENTION_DAYS) * _DAY_MS)
    # Kafka deletes and compacts whole segments, so their age bounds how long a record outstays its time.
    log = {"retention.ms": retention_ms, "retention.bytes": -1, "segment.ms": _DAY_MS}
    # The lag lets a reader that keeps up see every message.
    compacted = {"min.compaction.lag.ms": _HOUR_MS, "segment.ms": _DAY_MS}
    plans = [
        plan(topics.posts, kafka.partitions, "delete", log),
        plan(topics.results, 1, "delete", log),
        plan(topics.control, 1, "compact", compacted),
        plan(topics.leases, 1, "compact", compacted | {"segment.ms": 4 * _HOUR_MS}),
    ]
    if kafka.events:
        # Compaction is what takes a deleted post out of Kafka, so it must not wait for the topic to fill.
        erasing = {"segment.ms": _DAY_MS, "max.compaction.lag.ms": 7 * _DAY_MS, "delete.retention.ms": 30 * _DAY_MS}
        plans.append(plan(topics.events, kafka.partitions, "compact", erasing, fixed_partitions=False))
    return {plan.name: plan for plan in plans}


def _allowed(client: KafkaAdminClient, plan: _Plan) -> Properties:
    """The required settings, with as many of the preferred ones as this Kafka accepts."""

    def accepts(properties: Properties) -> bool:
        try:
            _create(client, plan, {**plan.required, **properties}, trial=True)
        except _FORBIDDEN as refusal:
            _log.debug("%s", refusal)
            return False
        return True

    if accepts(plan.preferred):
        return {**plan.required, **plan.preferred}
    return {**plan.required, **{key: value for key, value in plan.preferred.items() if accepts({key: value})}}


def _create(client: KafkaAdminClient, plan: _Plan, properties: Properties, *, trial: bool) -> Mapping[str, Any]:
    """Make a topic, or only ask whether it could be made. Returns all its settings, if the broker tells them."""
    wanted = {"num_partitions": plan.partitions, "replication_factor": plan.replication, "configs": properties}
    (answer,) = client.create_topics({plan.name: wanted}, validate_only=trial, raise_errors=False)["topics"]
    failure = errors.for_code(answer["error_code"])
    if failure not in (errors.NoError, errors.TopicAlreadyExistsError):  # the roles of a study start together
        raise failure(f"creating {plan.name}: {answer['error_message']}")
    return answer.get("configs") or {}


def _inspect(client: KafkaAdminClient, plans: list[_Plan]) -> dict[str, Properties]:
    """The settings of existing topics, which must have the right partitions and be open to this user."""
    by_name = {plan.name: plan for plan in plans}
    if not plans:
        return {}
    for topic in client.describe_topics(list(by_name)):
        plan, partitions = by_name[topic["name"]], len(topic["partitions"])
        if plan.fixed_partitions and partitions != plan.partitions:
            raise BrokerError(
                f"The topic {plan.name} has {partitions} partitions, and the study needs {plan.partitions}. "
                "Only the posts topic has several: set kafka.partitions to its number, or give the study a new name."
            )
        rights = topic.get("authorized_operations")  # an old broker does not say
        if rights and (lacking := [right for right in ("READ", "WRITE", "DESCRIBE_CONFIGS") if right not in rights]):
            raise BrokerError(f"Not authorised on the topic {plan.name}. Ask for {' and '.join(lacking)} on it.")
    try:
        described = client.describe_configs([ConfigResource("topic", name) for name in by_name], config_filter="all")
    except errors.IncompatibleBrokerVersion:
        return {name: {} for name in by_name}
    return {name: _values(described["topic"][name]) for name in by_name}


def _values(entries: Mapping[str, Any]) -> Properties:
    return {key: entry["value"] for key, entry in entries.items() if entry["value"] is not None}


def _check(plan: _Plan, found: Properties) -> int:
    """Refuse a topic whose settings would lose records, and return the size of its largest message."""
    wanted = {**plan.preferred, **plan.required}
    found = {**wanted, **found}  # a managed service may keep some settings to itself
    unfit = [key for key in ("cleanup.policy", "message.timestamp.type") if found[key] != wanted[key]]
    if wanted["cleanup.policy"] == "delete":
        unfit += [key for key in ("retention.ms", "retention.bytes") if _bound(found[key]) < _bound(wanted[key])]
    differences = [f"{key} is {found[key]} and must be {wanted[key]}" for key in unfit]
    if (limit := int(found["max.message.bytes"])) < MIN_MESSAGE_BYTES:
        differences.append(f"max.message.bytes is {limit} and must be at least {MIN_MESSAGE_BYTES}")
    if not differences:
        return limit
    advice = "Alter it with kafka-configs."
    if "retention.ms" in unfit:
        advice += f" To accept that retention, set kafka.retention_days = {int(found['retention.ms']) / _DAY_MS:g}."
    if "retention.bytes" in unfit:
        advice += f' To accept that size, set "retention.bytes" = {found["retention.bytes"]} under [kafka.topic].'
    raise BrokerError(f"The topic {plan.name} does not fit: {'; '.join(differences)}. {advice}")


def _bound(value: str) -> float:
    return float("inf") if int(value) < 0 else int(value)
