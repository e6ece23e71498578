"""Describe how a run was collected: in a paragraph for a paper, and as the settings that would repeat it.

A setting that shapes the data carries its sentence in its own field (see `in_methods`), unless it has a place in
`templates/methods.txt`.
"""

import json
import shlex
from collections.abc import Iterator
from typing import Any

import msgspec

from pipeline.config.keys import as_keys, keys_of
from pipeline.config.settings import ReplayOptions
from pipeline.config.study import Study
from pipeline.connectors.registry import platform_of
from pipeline.results.coverage import gaps_of, missed_of, truth_of
from pipeline.results.protocol import FILE_SETTINGS, StudyProtocol, assignments, shown, topic_phrase
from pipeline.results.snapshot import Snapshot
from pipeline.results.templates import render
from pipeline.store.manifest import Input
from pipeline.wording import moment, percent
from transforms.classify.spec import ENGLISH_MODEL, TopicSpec
from transforms.windows.orders import Order


def methods_paragraph(snapshot: Snapshot, protocol: StudyProtocol, **of_export: Any) -> str:
    """A draft for the methods section of a paper. An export adds `left_out`, `pseudonyms` and `only`."""
    platform = platform_of(protocol.source.get("type"))
    lines = render(
        "methods.txt",
        protocol=protocol,
        held=snapshot.posts_held,
        platform=platform,
        source_sentences=_declared(platform, protocol.source),
        study_sentences=_declared(Study, protocol.settings),
        reading=assignments(_reading(protocol)),
        topic=topic_phrase(protocol.settings, matching=True),
        usual_model=ENGLISH_MODEL,
        steering=_steering(protocol),
        most_pinned=_most_pinned(protocol.orders),
        gaps=gaps_of(snapshot),
        truth=truth_of(snapshot),
        missed=missed_of(snapshot),
        **of_export,
    )
    return " ".join(filter(None, map(str.strip, lines.split("\n"))))


def _declared(struct: type[msgspec.Struct], values: dict[str, Any]) -> Iterator[str]:
    """The sentences that settings carry in their own fields, for those that are not at their default."""
    usual = {field.name: field.default for field in msgspec.structs.fields(struct)}
    for name, key in keys_of(struct).items():
        if key.methods and name in values and (key.holder or values[name] != usual[key.field]):
            sentence, value = key.methods, values[name]
            words = percent(value) if "{%}" in sentence else f"{value:,}" if type(value) is int else shown(value)
            yield sentence.replace("{%}", "{}").replace("{}", words)


def _steering(protocol: StudyProtocol) -> dict[str, tuple[list[Order], int]]:
    """By action, the orders that say more than the settings do, and how many accounts they name."""
    found = {}
    for action in {order.action for order in protocol.orders}:
        opening = set(protocol.seeds if action == "seed" else ())  # a live study's seeds come as an order too
        if orders := [each for each in protocol.orders if each.action == action and _is_news(each, opening)]:
            found[str(action)] = orders, len({account for order in orders for account in order.accounts} - opening)
    return found


def _is_news(order: Order, seeds: set[str]) -> bool:
    if order.search:  # a large one is filed in several parts
        return not (order.search.scheduled or order.search.part)
    return not (seeds and seeds.issuperset(order.accounts))


def _most_pinned(orders: list[Order]) -> int:
    pinned, most = set[str](), 0
    for order in orders:
        if order.action == "pin":
            pinned.update(order.accounts)
        elif order.action in ("unpin", "exclude"):
            pinned.difference_update(order.accounts)
        most = max(most, len(pinned))
    return most


def facts_of(protocol: StudyProtocol) -> dict[str, str]:
    """Every setting that bears on the result, under a label."""
    summary, settings = protocol.summary, dict(protocol.settings)
    topic = {name: settings.pop(name) for name in TopicSpec.__struct_fields__ if name in settings}
    facts = {
        "Source": assignments(protocol.source),
        "Replay of": _checksummed(summary.inputs),
        "Read with": assignments(_reading(protocol)),
        "Topic": assignments(topic) or "none",
        "Model checksum": summary.model_checksum or "",
        "Scored by": "; ".join(f"{judge.model}, checksum {judge.checksum}" for judge in protocol.judges_now),
        "Pilot": _checksummed(summary.pilot),
        "Seed accounts": f"{len(protocol.seeds):,}",
        "Parameters": assignments(settings.pop("set", {})),
        "Settings": assignments(settings),
        "Begun": moment(summary.created),
        "Software": ", ".join(f"{name} {version}" for name, version in summary.versions.items()),
    }
    return {label: value for label, value in facts.items() if value}


def _checksummed(inputs: list[Input]) -> str:
    return "; ".join(f"{each.name} ({each.format}, SHA-256 {each.sha256})" for each in inputs)


def files_unchecked(protocol: StudyProtocol) -> list[str]:
    """The files that the settings name, and of which the run has no checksum."""
    checked = {"model": protocol.summary.model_checksum, "pilot": protocol.summary.pilot}
    return [file for name in FILE_SETTINGS if (file := protocol.settings.get(name)) and not checked.get(name)]


def repeating(protocol: StudyProtocol) -> list[str]:
    """The lines of the study file with which a live study began, or the one command that plays a replay again."""
    seeds = {"seeds": "seeds.txt"} if protocol.seeds else {}
    if protocol.source:
        return [*as_toml(protocol.settings | seeds), "", "[source]", *as_toml(protocol.source)]
    flags = as_flags(protocol.settings | _reading(protocol) | seeds)
    return [shlex.join(["earshot", "replay", *(each.name for each in protocol.summary.inputs), "--out=again", *flags])]


def _reading(protocol: StudyProtocol) -> dict[str, Any]:
    """The options that changed what was read."""
    usual = as_keys(ReplayOptions())
    chosen = {name: value for name, value in protocol.summary.reading.items() if value != usual.get(name)}
    return {name: value for name, value in chosen.items() if name not in ("workers", "batch_size")}


def as_toml(keys: dict[str, Any]) -> list[str]:
    return [f"{name} = {_toml(value)}" for name, value in keys.items()]


def as_flags(keys: dict[str, Any]) -> list[str]:
    words = []
    for name, value in keys.items():
        flag = "--" + name.replace("_", "-")
        if name == "topics":
            words.append(f"{flag}={_toml(value)}")
        elif isinstance(value, dict):
            words += [f"{flag}={key}={_flag_value(item)}" for key, item in value.items() if item is not None]
        else:
            words.append(flag if value is True else f"{flag}={_flag_value(value)}")
    return words


def _flag_value(value: Any) -> str:
    if isinstance(value, list):
        return ",".join(map(str, value))
    return value if isinstance(value, str) else json.dumps(value)


def _toml(value: Any) -> str:
    if not isinstance(value, dict):
        return json.dumps(value, ensure_ascii=False)
    return "{ " + ", ".join(f"{_toml(key)} = {_toml(item)}" for key, item in value.items() if item is not None) + " }"
