"""Between settings structs and the flat keys that users write: flags, a study file's lines and Python keywords.

Each field is a key, unless it is `HIDDEN`. A struct that another one holds with `FLAT` lends it its keys.
A rule whose name ends in `_seconds` is written as a length of time, under the rest of its name.
"""

import difflib
import re
from collections.abc import Callable, Mapping
from datetime import UTC, datetime
from functools import cache
from typing import Any, NamedTuple, TypeVar, get_args

import msgspec
from msgspec import Meta, Struct
from msgspec import inspect as types

from pipeline.config.toml import topic_tables
from pipeline.wording import listed
from policy_state.errors import EarshotError
from policy_state.feedback import MESSAGE_KINDS
from policy_state.registry import policy_names
from policy_state.rules import Rules, Setup
from transforms.classify.spec import TopicSpec, naming_topic

S = TypeVar("S", bound=Struct)

FLAT = Meta(extra={"flat": True})
HIDDEN = Meta(extra={"hidden": True})

_UNIT_SECONDS = {"d": 86400, "h": 3600, "m": 60, "s": 1}
_DURATION = re.compile(r"(\d+(?:\.\d+)?)\s*(s|secs?|seconds?|m|mins?|minutes?|h|hrs?|hours?|d|days?)", re.IGNORECASE)
LONGEST_SECONDS = 31 * _UNIT_SECONDS["d"]
_COMMAS = re.compile("[,\N{ARABIC COMMA}\N{FULLWIDTH COMMA}\N{IDEOGRAPHIC COMMA}]")


class Key(NamedTuple):
    """One setting, as users write it."""

    name: str
    description: str
    type: Any  # of the value as written
    holder: str | None  # the field of the struct that holds it, if it is not the outer struct's own
    field: str
    methods: str | None = None  # its sentence in a Methods paragraph
    read: Callable[[Any], Any] = lambda written: written
    write: Callable[[Any], Any] = msgspec.to_builtins

    @property
    def kind(self) -> types.Type:
        """The type without its description or its `| None`."""
        kind = types.type_info(self.type)
        while isinstance(kind, types.Metadata) or (isinstance(kind, types.UnionType) and _is_optional(kind)):
            kind = kind.type if isinstance(kind, types.Metadata) else kind.types[0]
        return kind

    def value_in(self, settings: Struct) -> Any:
        return self.write(getattr(getattr(settings, self.holder) if self.holder else settings, self.field))


@cache
def keys_of(struct: type[Struct]) -> dict[str, Key]:
    """A struct's keys by name, with those of the structs that it holds."""
    keys = []
    for field in msgspec.structs.fields(struct):
        kind = types.type_info(field.type)
        notes = (kind.extra or {}) | (kind.extra_json_schema or {}) if isinstance(kind, types.Metadata) else {}
        name = notes.get("key") or field.encode_name
        key = Key(name, notes.get("description", ""), field.type, None, field.name, notes.get("methods"))
        if notes.get("flat"):
            keys += [inner._replace(holder=field.name) for inner in keys_of(get_args(field.type)[0]).values()]
        elif struct is Rules:
            keys += [_as_written(key)] if key.description else []
        elif struct is TopicSpec and name == "topics":
            keys.append(key._replace(type=str | dict[str, Any], read=_named_topics, write=_topic_keys))
        elif not notes.get("hidden"):
            keys.append(key)
    return {key.name: key for key in keys}


def from_keys(struct: type[S], values: Mapping[str, Any], spell: Callable[[str], str] = "`{}`".format) -> S:
    """The struct that these keys describe, or an error that names the one at fault as `spell` does. None is unset."""
    usual = {field.name: field.default for field in msgspec.structs.fields(struct)}
    fields = _fields(struct, {name: value for name, value in values.items() if value is not None}, usual, spell)
    for field in msgspec.structs.fields(struct):
        if field.required and field.name not in fields:
            raise EarshotError(f"{spell(field.encode_name)} is missing.")
    try:
        return struct(**fields)
    except (TypeError, ValueError) as error:  # as a plug-in's own checks raise them
        raise EarshotError(str(error)) from None


def from_new_keys(struct: type[S], values: Mapping[str, Any], spell: Callable[[str], str] = "`{}`".format) -> S:
    """`from_keys` for what a user gives now, which must pass checks that a stored study need not."""
    from transforms.classify.keywords import check_new_keywords  # which is slow to import

    built = from_keys(struct, values, spell)
    if isinstance(topic := built if isinstance(built, TopicSpec) else getattr(built, "topic", None), TopicSpec):
        check_new_keywords(topic)
    return built


def with_keys(settings: S, values: Mapping[str, Any]) -> S:
    """A copy with these keys changed."""
    fields = _fields(type(settings), values, msgspec.structs.asdict(settings), "`{}`".format)
    return type(settings)(**msgspec.structs.asdict(settings) | fields)


def as_keys(settings: Struct) -> dict[str, Any]:
    """Every key with its value, as a user would write it. `from_keys` reads it back."""
    return {name: key.value_in(settings) for name, key in keys_of(type(settings)).items()}


def known_keys(struct: type[Struct], values: Mapping[str, Any]) -> dict[str, Any]:
    """Those of the values that are keys of this struct."""
    return {name: value for name, value in values.items() if name in keys_of(struct)}


def refuse_unknown(names: Mapping[str, Any], *structs: type[Struct]) -> None:
    known = [name for struct in structs for name in keys_of(struct)]
    for name in sorted(names.keys() - {*known, *(struct.__struct_config__.tag_field for struct in structs)}):
        close = difflib.get_close_matches(name, known, 1)
        hint = f"Did you mean `{close[0]}`?" if close else f"The settings are: {', '.join(known)}."
        raise EarshotError(f"There is no setting `{name}`. {hint}")


def split_list(text: str) -> list[str]:
    """The items of a list that was typed as one text, with the commas of any script."""
    return [item.strip() for item in _COMMAS.split(text) if item.strip()]


def seconds_in(length: str, setting: str = "window") -> int:
    """A length of time as people write it, such as 15m."""
    match = _DURATION.fullmatch(length.strip())
    if match is None:
        raise EarshotError(f"The {setting} {length!r} needs a number and a unit, as in 100s, 15m, 1h or 1d.")
    seconds = round(float(match[1]) * _UNIT_SECONDS[match[2][0].lower()], 6)
    if not (1 <= seconds <= LONGEST_SECONDS and seconds.is_integer()):
        raise EarshotError(f"The {setting} {length!r} must be a whole number of seconds, from 1s to 31d.")
    return int(seconds)


def moment_in(typed: str | None, setting: str) -> datetime | None:
    """A date or time in ISO 8601, which is UTC unless it names a zone."""
    if typed is None:
        return None
    try:
        moment = datetime.fromisoformat(typed.strip())
    except ValueError:
        raise EarshotError(f"{setting} takes a date or time such as 2030-05-31T18:00, not {typed!r}.") from None
    return moment if moment.tzinfo else moment.replace(tzinfo=UTC)


def written_length(seconds: int) -> str:
    """In the largest unit that divides it, as in 90m."""
    return next(f"{seconds // size}{unit}" for unit, size in _UNIT_SECONDS.items() if seconds % size == 0)


def _fields(
    struct: type[Struct], values: Mapping[str, Any], before: Mapping[str, Any], spell: Callable[[str], str]
) -> dict[str, Any]:
    """The struct's fields that these keys set. A held struct is the one in `before`, changed."""
    refuse_unknown(values, struct)
    fields: dict[str, Any] = {}
    held: dict[str, dict[str, Any]] = {}
    for name, value in known_keys(struct, values).items():
        key = keys_of(struct)[name]
        (held.setdefault(key.holder, {}) if key.holder else fields)[key.field] = key.read(_checked(key, value, spell))
    return fields | {
        name: type(before[name])(**msgspec.structs.asdict(before[name]) | changes) for name, changes in held.items()
    }


def _checked(key: Key, value: Any, spell: Callable[[str], str]) -> Any:
    kind = key.kind
    if isinstance(kind, types.LiteralType) and value is not None:
        allowed = {str(option).lower(): option for option in kind.values}
        if str(value).strip().lower() not in allowed:
            raise EarshotError(f"{spell(key.name)} is {value!r}; it must be {listed([*map(str, kind.values)], 'or')}.")
        return allowed[str(value).strip().lower()]
    if isinstance(kind, types.StructType) and isinstance(value, Mapping):
        return from_keys(kind.cls, value, lambda name: spell(f"{key.name}.{name}"))
    if isinstance(kind, types.ListType) and isinstance(value, str):
        value = split_list(value)
    if key.field.endswith("_seconds") and isinstance(kind, types.StrType) and isinstance(value, int | float):
        raise EarshotError(f'{key.name} needs a unit, as in "{value}s" or "15m".')
    try:
        return msgspec.convert(value, key.type, strict=False)
    except msgspec.ValidationError as error:
        raise EarshotError(f"{spell(key.name)} cannot be used: {error}.") from None  # the value may be a secret


def _is_optional(kind: types.UnionType) -> bool:
    return len(kind.types) == 2 and isinstance(kind.types[1], types.NoneType)


def _as_written(rule: Key) -> Key:
    """Some rules are not written as they are held."""
    if rule.name.endswith("_seconds"):
        name = rule.name.removesuffix("_seconds")
        return rule._replace(
            name=name,
            type=str | None,
            read=lambda length: 0 if length is None else seconds_in(length, name),
            write=lambda seconds: written_length(seconds) if seconds else None,
        )
    if rule.name == "weights":
        return rule._replace(type=dict[str, float], read=_weight_per_kind, write=_unusual_weights)
    if rule.name == "policy":
        return rule._replace(
            read=lambda typed: {name.lower(): name for name in policy_names()}.get(typed.lower(), typed)
        )
    return rule


def _named_topics(given: str | dict[str, Any]) -> dict[str, TopicSpec]:
    topics = {}
    for name, table in (topic_tables(given) if isinstance(given, str) else given).items():
        if not isinstance(table, Mapping):
            raise EarshotError(f"topics.{name} must be a table with a topic's keys, such as keywords or describe.")
        with naming_topic(name):
            topics[name] = from_keys(TopicSpec, table)
    return topics


def _topic_keys(topics: dict[str, TopicSpec]) -> dict[str, dict[str, Any]]:
    return {name: stated_in(msgspec.to_builtins(topic)) for name, topic in topics.items()}


def stated_in(topic: Mapping[str, Any]) -> dict[str, Any]:
    """Those of a topic's keys that are not at their default."""
    usual = msgspec.to_builtins(TopicSpec())
    return {name: value for name, value in topic.items() if value != usual.get(name)}


def _weight_per_kind(weights: dict[str, float]) -> tuple[float, ...]:
    for kind in sorted(weights.keys() - set(MESSAGE_KINDS)):
        raise EarshotError(f"weights: there is no kind {kind!r}. The kinds are {listed(MESSAGE_KINDS)}.")
    return tuple(weights.get(kind, usual) for kind, usual in zip(MESSAGE_KINDS, Setup.weights, strict=True))


def _unusual_weights(weights: tuple[float, ...]) -> dict[str, float]:
    return {kind: now for kind, now, usual in zip(MESSAGE_KINDS, weights, Setup.weights, strict=True) if now != usual}
