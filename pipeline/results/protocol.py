"""What a study was set to do, from the run's own records: its settings, seeds, amendments and orders.

All of it may be published. So files appear by name alone, since their folders say who ran the study and where, and
hosts and logins are left out.
"""

import dataclasses
import json
from collections.abc import Callable
from datetime import datetime
from typing import Any, NamedTuple

import pyarrow.compute as pc
from msgspec.structs import replace

from pipeline.config.keys import as_keys, keys_of, stated_in
from pipeline.config.settings import Settings
from pipeline.connectors.registry import platform_of
from pipeline.results.snapshot import Snapshot, once
from pipeline.store.manifest import Summary
from pipeline.store.names import erased
from pipeline.store.orders import forgotten_in, read_orders
from pipeline.store.upgrade import hears_of
from pipeline.wording import listed, moment
from policy_state.feedback import MESSAGE_KINDS
from transforms.classify.spec import FITTED, Judge
from transforms.windows.orders import Order, amendments_from

FILE_SETTINGS = ("keywords_file", "model", "scorer", "examples", "pilot", "warm_start", "files", "decoder")
_ALWAYS_STATED = ("window", "k", "policy", "seed", "reward", "discover")
_SOURCE_TEXTS = ("type", "mode", "protocol", "files")  # any other without a sentence may be a host or a login
_OUR_OWN_WORDS = (*_ALWAYS_STATED, "type", "mode", "hears", "match")  # an account may be named like one of their values
_SCORING = {  # the settings by which a model judges posts, each in words that follow "posts"
    "topic": "on “{topic}” by the model {model}",
    "describe": "close in meaning to “{describe}”",
    "examples": "like the examples in {examples}",
    "scorer": "accepted by the function {scorer}",
}
_KEYWORDS_SHOWN = 20


class SettingChange(NamedTuple):
    """A row of `amendments`, with its values as a user would write them."""

    start: datetime  # of the first window under it
    setting: str
    before: Any
    after: Any

    def __str__(self) -> str:
        before, after = self.before or [], self.after or []
        if self.setting == "examples" and before == after:
            return f"the examples in {after} were revised"
        if self.setting == "topics":
            changed = {name: keys for name, keys in self.after.items() if keys != self.before.get(name)}
            told = [f"“{name}” took posts {topic_phrase(keys, matching=True)}" for name, keys in changed.items()]
            told += [f"“{name}” was dropped" for name in before if name not in after]
            return listed(told or ["a topic's examples were revised"])
        if self.setting != "keywords":
            return f"{self.setting} changed from {shown(self.before)} to {shown(self.after)}"
        added, removed = [word for word in after if word not in before], [word for word in before if word not in after]
        changes = (f"{verb} {_quoted(words)}" for verb, words in (("gained", added), ("lost", removed)) if words)
        return f"the keywords {' and '.join(changes) or 'were reordered'}"


@dataclasses.dataclass(frozen=True, kw_only=True)
class StudyProtocol:
    summary: Summary
    period: str  # as in "from ... to ..."
    settings: dict[str, Any]  # as it began; only the main ones, and those that differ from the defaults
    source: dict[str, Any]  # empty for a replay
    seeds: list[str]
    amendments: list[SettingChange]  # oldest first
    awaited: list[datetime]  # when each amendment that has not taken effect was given
    orders: list[Order]  # all the others
    judges_now: list[Judge]  # `summary` has those that it began with
    is_scored: bool

    @property
    def settings_now(self) -> dict[str, Any]:
        return self.settings | {change.setting: change.after for change in self.amendments}

    @property
    def hears_only_own(self) -> bool:
        return hears_of(self.settings | {"source": self.source}) == "own"

    def with_names_hidden(self, hide: Callable[[str], str]) -> "StudyProtocol":
        """A copy in which `hide` has been applied to all that the researcher wrote."""

        def hidden(value: Any, *fields: str) -> Any:
            """Every text within a value; but of a struct, or a list of them, only these fields."""
            if isinstance(value, dict):
                return {key: hidden(item) for key, item in value.items()}
            if isinstance(value, list):
                return [hidden(item, *fields) for item in value]
            if fields:
                return replace(value, **{name: hidden(getattr(value, name)) for name in fields})
            return hide(value) if isinstance(value, str) else value

        old = self.summary
        summary = replace(
            hidden(old, "name", "warnings", "topic_words", "methods"),
            inputs=hidden(old.inputs, "name"),
            pilot=hidden(old.pilot, "name"),
            judges=hidden(old.judges, "topic", "model"),
        )
        changes = [each._replace(before=hidden(each.before), after=hidden(each.after)) for each in self.amendments]
        settings, source = (
            {name: value if name in _OUR_OWN_WORDS else hidden(value) for name, value in table.items()}
            for table in (self.settings, self.source)
        )
        judges = hidden(self.judges_now, "topic", "model")
        return dataclasses.replace(
            self, summary=summary, settings=settings, source=source, amendments=changes, judges_now=judges
        )


@once
def protocol_of(snapshot: Snapshot) -> StudyProtocol:
    run, summary, windows = snapshot.run.path, snapshot.summary, snapshot.windows
    amendments = [
        SettingChange(row["window_start"], row["setting"], _as_written(row, "before"), _as_written(row, "after"))
        for row in snapshot.rows("amendments").sort_by("window_start").to_pylist()
    ]
    forgotten = forgotten_in(run)  # a `forget` that could not finish has not yet erased them from these files
    began = {change.setting: change.before for change in reversed(amendments)}
    given = erased(summary.settings | summary.topic | began, forgotten)
    usual = as_keys(Settings()) | {"warm_start": None}
    stated = {name: given.get(name, usual[name]) for name in usual if name != "seeds"}
    settings = {name: value for name, value in stated.items() if name in _ALWAYS_STATED or value != usual[name]}
    table = given.get("source", {})
    told = {name for name, key in keys_of(platform_of(table.get("type"))).items() if key.methods}.union(_SOURCE_TEXTS)
    source = {name: each for name, each in table.items() if (each and name in told) or isinstance(each, int | float)}

    # A live study may take its seeds in as its first window closes. Any later ones came by steering.
    seeds = snapshot.rows("accounts", windows=range((summary.first_window or 0) + 2), where=pc.field("how") == "seed")
    orders = read_orders(run).values()
    amended_to = amendments[-1].start.timestamp() // summary.window_seconds if amendments else -1
    in_force, later = amendments_from(orders, int(amended_to))
    inputs, pilot = ([replace(each, name=_file_name(each.name)) for each in f] for f in (summary.inputs, summary.pilot))
    start, end = (moment(snapshot.start_of(edge)) for edge in (windows.start, windows.stop))
    return StudyProtocol(
        summary=replace(summary, inputs=inputs, pilot=pilot),
        period=f"from {start} to {end}" if windows else "for no whole window yet",
        settings=_without_folders(settings),
        source=_without_folders(source),
        seeds=seeds["account"].to_pylist(),
        amendments=amendments,
        awaited=[order.time for order in later],
        orders=[replace(each, accounts=erased(each.accounts, forgotten)) for each in orders if each.action != "amend"],
        judges_now=in_force.judges if in_force else summary.judges,
        is_scored=is_scored(snapshot),
    )


def is_scored(snapshot: Snapshot) -> bool:
    """Whether a model, and not keywords alone, ever decided what was on topic."""
    changes, summary = snapshot.rows("amendments").to_pylist(), snapshot.summary
    stages = [{row["setting"]: json.loads(row[side])} for row in changes for side in ("before", "after")]
    stages.append(summary.settings | summary.topic)
    named = [keys for stage in stages for keys in (stage.get("topics") or {}).values()]
    return any(keys.get(name) for keys in stages + named for name in _SCORING)


def topic_phrase(settings: dict[str, Any], *, matching: bool = False) -> str | None:
    """What counts as on topic, in words that follow "posts". With `matching`, they also say how keywords match."""
    if named := settings.get("topics"):
        return f"on {listed([f'“{name}” ({topic_phrase(keys, matching=True)})' for name, keys in named.items()], 'or')}"
    keywords, parts = settings.get("keywords") or [], []
    if wanted := [word for word in keywords if not word.startswith("-")]:
        parts.append(f"matching {_quoted(wanted, 'or', _KEYWORDS_SHOWN)}")
    if settings.get("keywords_file"):
        parts.append(f"matching a keyword in {settings['keywords_file']}")
    if unwanted := [word[1:] for word in keywords if word.startswith("-")]:
        parts.append(f"without {_quoted(unwanted, 'or', _KEYWORDS_SHOWN)}")
    parts += [words.format_map({"model": None} | settings) for name, words in _SCORING.items() if settings.get(name)]
    if parts and matching and settings.get("match") == "loose":
        parts.append("ignoring accents and looking inside compound hashtags")
    return ", ".join(parts) or None


def shown(value: Any) -> str:
    """A setting's value, for a person to read."""
    if isinstance(value, dict):
        items = {key: f"({assignments(item)})" if isinstance(item, dict) else item for key, item in value.items()}
        return ", ".join(f"{key} {item}" for key, item in items.items()) or "none"
    if isinstance(value, list):
        return ", ".join(map(str, value))
    return "none" if value is None else value if isinstance(value, str) else json.dumps(value)


def assignments(settings: dict[str, Any]) -> str:
    return "; ".join(f"{name} = {shown(value)}" for name, value in settings.items() if value != "")


def _quoted(words: list[str], joining: str = "and", most: int | None = None) -> str:
    return listed([f"“{word}”" for word in words], joining, most)


def _as_written(amendment: dict[str, Any], side: str) -> Any:
    setting, value = amendment["setting"], json.loads(amendment[side])
    if setting == "weights" and isinstance(value, list):  # the pipeline holds a list, and a study file names the kinds
        return dict(zip(MESSAGE_KINDS, value, strict=True))
    return _without_folders({setting: value})[setting]


def _without_folders(settings: dict[str, Any]) -> dict[str, Any]:
    bare = dict(settings)
    for name, value in settings.items():
        if name == "topics":
            bare[name] = {topic: _without_folders(stated_in(keys)) for topic, keys in value.items()}
        # A model on Hugging Face is named with a slash too.
        elif value and (name in FILE_SETTINGS or (name == "embedding_model" and value.startswith(("/", ".", "~")))):
            bare[name] = [*map(_file_name, value)] if isinstance(value, list) else _file_name(value)
    return bare


def _file_name(path: str) -> str:
    return path.rstrip("/").rpartition("/")[2].removesuffix(FITTED)
