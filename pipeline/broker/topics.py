"""The four topics of a study, and the settings that they must have."""

import re
from dataclasses import dataclass
from typing import Any

from kafka import errors
from kafka.admin import ConfigResource

from pipeline.broker.clients import BrokerError, admin
from pipeline.config.kafka import MAX_MESSAGE_BYTES, KafkaSettings

_HOUR_MS = 3_600_000


@dataclass(frozen=True)
class Topics:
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


def ensure_topics(kafka: KafkaSettings, topics: Topics) -> None:
    """Create the topics that are missing, and refuse any whose settings would lose or reorder records."""
    wanted = _specifications(kafka, topics)
    with admin(kafka) as client:
        # Asking first lets a user who may not create topics work with ones that an administrator made.
        present = {topic["name"] for topic in client.describe_topics(list(wanted)) if not topic["error_code"]}
        if missing := {name: wanted[name] for name in wanted if name not in present}:
            for answer in client.create_topics(missing, raise_errors=False)["topics"]:
                failure = errors.for_code(answer["error_code"])
                if failure not in (errors.NoError, errors.TopicAlreadyExistsError):
                    raise failure(f"creating {answer['name']}: {answer['error_message']}")
        client.wait_for_topics(list(wanted), timeout_ms=30_000)
        resources = [ConfigResource("topic", name) for name in wanted]
        configs = client.describe_configs(resources, config_filter="all")["topic"]
        for topic in client.describe_topics(list(wanted)):
            found = {key: entry["value"] for key, entry in configs[topic["name"]].items()}
            _check(topic["name"], len(topic["partitions"]), found, wanted[topic["name"]])


def _specifications(kafka: KafkaSettings, topics: Topics) -> dict[str, dict[str, Any]]:
    def topic(partitions: int, configs: dict[str, int | str]) -> dict[str, Any]:
        configs = configs | {"message.timestamp.type": "CreateTime", "max.message.bytes": MAX_MESSAGE_BYTES}
        return {
            "num_partitions": partitions,
            "replication_factor": kafka.replication or -1,
            "configs": {key: str(value) for key, value in configs.items()},
        }

    retention_ms = -1 if kafka.retention_days is None else round(kafka.retention_days * 24 * _HOUR_MS)
    log: dict[str, int | str] = {"cleanup.policy": "delete", "retention.ms": retention_ms, "retention.bytes": -1}
    log["segment.ms"] = 24 * _HOUR_MS  # Kafka deletes whole segments, so this bounds how long a post outstays its time
    # Only closed segments are compacted, and the lag lets a reader that keeps up see every message.
    compacted: dict[str, int | str] = {"cleanup.policy": "compact", "min.compaction.lag.ms": _HOUR_MS}
    return {
        topics.posts: topic(kafka.partitions, log),
        topics.results: topic(1, log),
        topics.control: topic(1, compacted | {"segment.ms": 24 * _HOUR_MS}),
        topics.leases: topic(1, compacted | {"segment.ms": _HOUR_MS}),
    }


def _check(name: str, partitions: int, found: dict[str, str], wanted: dict[str, Any]) -> None:
    if partitions != wanted["num_partitions"]:
        raise BrokerError(
            f"The topic {name} has {partitions} partitions, and the study needs {wanted['num_partitions']}. "
            "Only the posts topic has several: set kafka.partitions to its number, or give the study a new name."
        )
    if not found:
        raise BrokerError(f"Not authorised to read the settings of the topic {name}. Ask for DescribeConfigs on it.")
    needed = wanted["configs"]
    unfit = [key for key in ("cleanup.policy", "message.timestamp.type") if found[key] != needed[key]]
    if int(found["max.message.bytes"]) < MAX_MESSAGE_BYTES:
        unfit.append("max.message.bytes")
    if "retention.ms" in needed and _lifetime(found) < _lifetime(needed):
        unfit.append("retention.ms")
    if unfit:
        differences = "; ".join(f"{key} is {found[key]} and must be {needed[key]}" for key in unfit)
        shorter = " To accept a shorter retention, set kafka.retention_days." if "retention.ms" in unfit else ""
        raise BrokerError(f"The topic {name} does not fit: {differences}. Alter it with kafka-configs.{shorter}")


def _lifetime(configs: dict[str, str]) -> float:
    return float("inf") if configs["retention.ms"] == "-1" else int(configs["retention.ms"])
