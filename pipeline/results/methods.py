"""Describe how a run was collected, from its own records: for a paper, and for whoever would repeat it.

A setting that shapes the data carries its sentence in its own field (see `in_methods`), unless it has a place in the
sentences here. Files appear by name alone, since their folders say who ran the study and where. Hosts and logins are
left out.
"""

import dataclasses
import json
import shlex
from collections.abc import Callable, Iterator
from datetime import datetime
from itertools import chain
from typing import Any, NamedTuple

import msgspec
import pyarrow.compute as pc
from msgspec.structs import replace

from pipeline.config.keys import as_keys, keys_of, stated_in
from pipeline.config.settings import ReplayOptions, Settings
from pipeline.config.study import Study
from pipeline.connectors.registry import platform_of
from pipeline.results.coverage import Gaps, Missed, Truth
from pipeline.results.snapshot import rows_of, stored_windows
from pipeline.store.manifest import Input, Summary
from pipeline.store.names import erased
from pipeline.store.orders import forgotten_in, read_orders
from pipeline.store.run import RunDirectory, batches
from pipeline.store.upgrade import hears_of
from pipeline.wording import counted, duration, listed, moment, percent, window_start
from policy_state.feedback import MESSAGE_KINDS
from transforms.classify.spec import FITTED, Judge, TopicSpec
from transforms.windows.orders import Order, amendments_from

SEEDS_FILE = "seeds.txt"

_ALWAYS_STATED = ("window", "k", "policy", "seed", "reward", "discover")
_PATHS = ("keywords_file", "model", "scorer", "examples", "pilot", "warm_start", "files", "decoder")
_SOURCE_TEXTS = ("type", "mode", "protocol", "files")  # any other without a sentence may be a host or a login
_OUR_OWN_WORDS = (*_ALWAYS_STATED, "type", "mode", "hears", "match")  # an account may be named like one of their values
_LOOSELY = ", ignoring accents and looking inside compound hashtags"
_KEYWORDS_SHOWN = 20
_DISCOVERY = {
    "active": "any account seen writing",
    "interactions": "accounts met in the reposts and replies heard",
    "topic": "the authors and targets of all on-topic posts in the stream",
}
_REWARDS = {
    "topic": "on-topic activity",
    "count": "the number of on-topic posts",
    "activity": "activity of any kind",
    "novelty": "new links and texts",
}
_ORDERS = {  # amendments are told from their table, which has the window and the values
    "seed": "we added {accounts} to the candidates",
    "pin": "we pinned {accounts}, which took up to {most:,} of the slots at a time from the policy",
    "unpin": "we unpinned {accounts}",
    "exclude": "we excluded {accounts} from being followed",
    "search": "we showed the policy who wrote on the topic, by a search of our own",
    "forget": "we erased all that was held of one or more accounts",
}


class SettingChange(NamedTuple):
    start: datetime  # of the first window under it
    setting: str
    before: Any
    after: Any

    def __str__(self) -> str:
        if self.setting == "examples" and self.before == self.after:
            return f"the examples in {self.after} were revised"
        if self.setting == "topics":
            changed = {name: keys for name, keys in self.after.items() if keys != self.before.get(name)}
            told = [f"“{name}” took posts {_named_phrase(keys)}" for name, keys in changed.items()]
            told += [f"“{name}” was dropped" for name in self.before if name not in self.after]
            return listed(told or ["a topic's examples were revised"])
        if self.setting != "keywords":
            return f"{self.setting} changed from {_shown(self.before)} to {_shown(self.after)}"
        before, after = self.before or [], self.after or []
        added, removed = [word for word in after if word not in before], [word for word in before if word not in after]
        changes = (f"{verb} {_quoted(words)}" for verb, words in (("gained", added), ("lost", removed)) if words)
        return f"the keywords {' and '.join(changes) or 'were reordered'}"


@dataclasses.dataclass(frozen=True)
class StudyProtocol:
    """What a study was set to do."""

    summary: Summary
    settings: dict[str, Any]  # as it began; only the main ones, and those that differ from the defaults
    source: dict[str, Any]  # empty for a replay
    seeds: list[str]
    amendments: list[SettingChange]
    awaited: list[datetime]  # when each amendment that has not taken effect was given
    orders: list[Order]  # all the others
    stored: int  # the posts that the run still holds
    judges_now: list[Judge]  # `summary` has those that it began with

    @property
    def is_scored(self) -> bool:
        """Whether a model, and not keywords alone, ever decided what was on topic."""
        stated = [*self.settings, *(change.setting for change in self.amendments)]
        return bool(self.summary.judges or self.judges_now or {"describe", "examples", "scorer", "topic"} & {*stated})

    @property
    def settings_now(self) -> dict[str, Any]:
        return self.settings | {change.setting: change.after for change in self.amendments}

    @property
    def hears_only_own(self) -> bool:
        return hears_of(self.settings | {"source": self.source}) == "own"

    @property
    def period(self) -> str:
        windows = stored_windows(self.summary)
        start, end = (moment(window_start(edge, self.summary.window_seconds)) for edge in (windows.start, windows.stop))
        return f"from {start} to {end}" if windows else "for no whole window yet"

    def with_names_hidden(self, hide: Callable[[str], str]) -> "StudyProtocol":
        """A copy in which `hide` has been applied to all that the researcher wrote."""

        def hidden(value: Any) -> Any:
            if isinstance(value, dict):
                return {key: hidden(item) for key, item in value.items()}
            return (
                [*map(hidden, value)] if isinstance(value, list) else hide(value) if isinstance(value, str) else value
            )

        def renamed(inputs: list[Input]) -> list[Input]:
            return [replace(each, name=hide(_file_name(each.name))) for each in inputs]

        def unnamed(judges: list[Judge]) -> list[Judge]:
            return [replace(each, topic=hide(each.topic), model=hide(each.model)) for each in judges]

        old = self.summary
        summary = replace(
            old,
            name=hide(old.name),
            inputs=renamed(old.inputs),
            pilot=renamed(old.pilot),
            warnings=hidden(old.warnings),
            topic_words=hidden(old.topic_words),
            methods=hide(old.methods),
            judges=unnamed(old.judges),
        )
        changes = [each._replace(before=hidden(each.before), after=hidden(each.after)) for each in self.amendments]
        settings, source = (
            {name: value if name in _OUR_OWN_WORDS else hidden(value) for name, value in table.items()}
            for table in (self.settings, self.source)
        )
        return dataclasses.replace(
            self,
            summary=summary,
            settings=settings,
            source=source,
            amendments=changes,
            judges_now=unnamed(self.judges_now),
        )


def protocol_of(run: RunDirectory, summary: Summary) -> StudyProtocol:
    amendments = amendments_of(run, summary)
    forgotten = forgotten_in(run.path)  # a `forget` that could not finish has not yet erased them from these files
    began = {change.setting: change.before for change in reversed(amendments)}
    given = erased(summary.settings | summary.topic | began, forgotten)
    usual = as_keys(Settings()) | {"warm_start": None}
    stated = {name: given.get(name, usual[name]) for name in usual if name != "seeds"}
    settings = {name: value for name, value in stated.items() if name in _ALWAYS_STATED or value != usual[name]}
    table = given.get("source", {})
    told = {name for name, key in keys_of(platform_of(table.get("type"))).items() if key.methods}.union(_SOURCE_TEXTS)
    source = {name: each for name, each in table.items() if (each and name in told) or isinstance(each, int | float)}
    # A live study may take its seeds in as its first window closes. Any later ones came by steering.
    opening = range((summary.first_window or 0) + 2)
    seeds = rows_of(run, summary, "accounts", windows=opening, where=pc.field("how") == "seed")["account"].to_pylist()
    orders = read_orders(run.path).values()
    amended_to = amendments[-1].start.timestamp() // summary.window_seconds if amendments else -1
    in_force, later = amendments_from(orders, int(amended_to))
    awaited, judges = [order.time for order in later], in_force.judges if in_force else summary.judges
    others = [replace(each, accounts=erased(each.accounts, forgotten)) for each in orders if each.action != "amend"]
    stored = sum(map(len, batches(run, summary, "posts", ["window_start"])))
    return StudyProtocol(
        summary,
        _without_folders(settings),
        _without_folders(source),
        seeds,
        amendments,
        awaited,
        others,
        stored,
        judges,
    )


def amendments_of(run: RunDirectory, summary: Summary) -> list[SettingChange]:
    """Oldest first."""
    found = []
    for row in rows_of(run, summary, "amendments").sort_by("window_start").to_pylist():
        before, after = (_as_typed(row["setting"], json.loads(row[side])) for side in ("before", "after"))
        found.append(SettingChange(row["window_start"], row["setting"], before, after))
    return found


def _as_typed(setting: str, value: Any) -> Any:
    """The pipeline holds the weights as a list, and a study file gives them by kind."""
    if setting == "weights" and isinstance(value, list):
        return dict(zip(MESSAGE_KINDS, value, strict=True))
    return _without_folder(setting, value)


def topic_phrase(settings: dict[str, Any]) -> str | None:
    """What counts as on topic, in words that follow "posts"."""
    if named := settings.get("topics"):
        return f"on {listed([f'“{name}” ({_named_phrase(keys)})' for name, keys in named.items()], 'or')}"
    keywords, parts = settings.get("keywords") or [], []
    wanted = [word for word in keywords if not word.startswith("-")]
    if wanted:
        parts.append(f"matching {_quoted(wanted, 'or', _KEYWORDS_SHOWN)}")
    if settings.get("keywords_file"):
        parts.append(f"matching a keyword in {settings['keywords_file']}")
    if unwanted := [word[1:] for word in keywords if word.startswith("-")]:
        parts.append(f"without {_quoted(unwanted, 'or', _KEYWORDS_SHOWN)}")
    by_meaning = {
        "topic": f"on “{settings.get('topic')}” by the model {settings.get('model')}",
        "describe": f"close in meaning to “{settings.get('describe')}”",
        "examples": f"like the examples in {settings.get('examples')}",
        "scorer": f"accepted by the function {settings.get('scorer')}",
    }
    parts += [words for name, words in by_meaning.items() if settings.get(name)]
    return ", ".join(parts) or None


def _named_phrase(keys: dict[str, Any]) -> str:
    return f"{topic_phrase(keys)}{_LOOSELY if keys.get('match') == 'loose' else ''}"


def methods_paragraph(protocol: StudyProtocol, gaps: Gaps, truth: Truth | None, missed: Missed | None) -> str:
    """A draft for the methods section of a paper."""
    summary = protocol.summary
    if summary.mode == "export":  # it lacks some of the records, so it has kept what they said
        since = summary.counts.exported - protocol.stored
        return summary.methods + (f" We have since removed {counted(since, 'more post')}." if since else "")
    parts = [_origin(protocol), _topic(protocol), _choosing(protocol), _steering(protocol)]
    return " ".join(chain(*parts, _outcome(protocol, gaps), _removals(protocol), _recall(protocol, truth, missed)))


def _origin(protocol: StudyProtocol) -> Iterator[str]:
    summary, source = protocol.summary, protocol.source
    tool = f"Earshot {summary.versions.get('earshot', '')}".strip()
    if source:
        platform = platform_of(source["type"])
        title = platform.title or f"a {source['type']} source"
        mode = f" in {source['mode']} mode" if "mode" in source else ""
        yield f"We collected posts with {tool} from {title}{mode}, {protocol.period}."
        yield from _declared(platform, source)
    else:
        names = listed([_file_name(each.name) for each in summary.inputs], most=3)
        yield f"We replayed {counted(summary.counts.read, 'post')} ({names}) through {tool}, {protocol.period}."
        if reading := _reading(summary):
            yield f"The files were read with {_assignments(reading)}."


def _topic(protocol: StudyProtocol) -> Iterator[str]:
    settings = protocol.settings
    if topic := topic_phrase(settings):
        loosely = _LOOSELY if settings.get("match") == "loose" else ""
        threshold = f", at a threshold of {settings['threshold']:g}" if "threshold" in settings else ""
        yield f"Posts {topic}{loosely}{threshold} counted as on topic."
    if len(settings.get("topics", ())) > 1:
        yield "Up to half of the slots were kept, in equal shares, for the accounts that lately wrote most on each."
    yield from map(_judge, protocol.summary.judges)
    if not protocol.summary.judges and (settings.get("describe") or settings.get("examples")):  # an older run
        model = settings.get("embedding_model", TopicSpec().embedding_model)
        yield f"Meaning was judged by the sentence embeddings of {model}."
    if settings.get("model") and not settings.get("topic"):
        yield f"The policy was offered each account's mixture of topics, by the model {settings['model']}."


def _judge(judge: Judge) -> str:
    """What a reviewer will ask of the model that scored a topic."""
    what = f"“{judge.topic}” was" if judge.topic else "Posts were"
    taught = f", taught by {counted(judge.answers, 'answer')}," if judge.answers else ""
    model = f"{judge.model} (checksum {judge.checksum[:16]})"
    how = f"{what} scored by {model}{taught} at a threshold of {judge.threshold:g}."
    if not (judge.precision and judge.recall):
        return f"{how} No posts were held out to measure its precision and recall."
    precision, recall = (
        "unknown" if value is None else f"{value:.2f} (95% interval: {low:.2f} to {high:.2f})"
        for value, low, high in (judge.precision, judge.recall)
    )
    tests = f"On {counted(judge.tests, 'labelled post')} that it never learned from"
    return f"{how} {tests}, its precision was {precision} and its recall {recall}."


def _choosing(protocol: StudyProtocol) -> Iterator[str]:
    summary, settings = protocol.summary, protocol.settings
    every, slots = duration(summary.window_seconds), f"up to {counted(settings['k'], 'account')}"
    policy = f"the policy “{settings['policy']}” (random seed {summary.seed})"
    reward = f"rewarded by {_in_words(_REWARDS, settings['reward'])}"
    taken = ["pinned"] if any(order.action == "pin" for order in protocol.orders) else []
    taken += ["drawn at random"] if "random_share" in settings | protocol.settings_now else []
    if taken:
        yield f"Every {every}, we chose {slots} to follow: {policy}, {reward}, chose those not {listed(taken, 'or')}."
    else:
        yield f"Every {every}, {policy} chose {slots} to follow, {reward}."
    candidates = [counted(len(protocol.seeds), "seed account")] if protocol.seeds else []
    candidates += [f"the accounts in {settings[name]}" for name in ("pilot", "warm_start") if name in settings]
    yield f"Its candidates were {listed([*candidates, _in_words(_DISCOVERY, settings['discover'])])}."
    received = "" if protocol.hears_only_own else ", and the reposts and replies that they received"
    if "page" in settings:
        yield "We captured what each account had written since it was last asked, as far back as its page reached."
    else:
        yield f"We captured what accounts wrote while they were followed{received}."
    if "sample_rate" in settings:
        unit = settings.get("sample_unit", "account")
        yield f"In each window we also sampled {percent(settings['sample_rate'])} of the other {unit}s."
    yield from _declared(Study, settings)


def _declared(struct: type[msgspec.Struct], values: dict[str, Any]) -> Iterator[str]:
    """The sentences that settings carry in their own fields, for those that are not at their default."""
    usual = {field.name: field.default for field in msgspec.structs.fields(struct)}
    for name, key in keys_of(struct).items():
        if key.methods and name in values and (key.holder or values[name] != usual[key.field]):
            sentence, value = key.methods, values[name]
            shown = percent(value) if "{%}" in sentence else f"{value:,}" if type(value) is int else _shown(value)
            yield sentence.replace("{%}", "{}").replace("{}", shown)


def _steering(protocol: StudyProtocol) -> Iterator[str]:
    for action, sentence in _ORDERS.items():
        opening = set(protocol.seeds if action == "seed" else ())  # a live study's seeds come as an order too
        orders = [each for each in protocol.orders if each.action == action and _is_news(each, opening)]
        if orders:
            accounts = {account for order in orders for account in order.accounts} - opening
            when = f"{'On' if len(orders) == 1 else f'In {len(orders):,} orders, from'} {moment(orders[0].time)}"
            is_due = action == "forget" or orders[0].window < (protocol.summary.last_window or 0)
            said = sentence.format(accounts=counted(len(accounts), "account"), most=_most_pinned(protocol.orders))
            yield f"{when}, {said}{'' if is_due else ' (this had yet to take effect)'}."
    for change in protocol.amendments:
        yield f"From {moment(change.start)}, {change}."
    for judge in protocol.judges_now:
        if judge not in protocol.summary.judges:
            yield f"As last amended: {_judge(judge)}"


def _is_news(order: Order, seeds: set[str]) -> bool:
    """Whether an order says more than the settings do, and than its own earlier parts."""
    if order.search:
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


def _in_words(meanings: dict[str, str], value: str) -> str:
    return meanings.get(value, value)  # `forget` may have erased a value that was also an account's name


def _outcome(protocol: StudyProtocol, gaps: Gaps) -> Iterator[str]:
    counts = protocol.summary.counts
    yield f"This gave {counted(counts.posts, 'post')}, {counts.on_topic:,} of them on topic."
    if counts.history:
        yield f"The accounts' histories added {counted(counts.history, 'post')}."
    if protocol.source or gaps.faults:
        yield f"The capture had {gaps}."


def _removals(protocol: StudyProtocol) -> Iterator[str]:
    summary, counts = protocol.summary, protocol.summary.counts
    if summary.rechecked or counts.rechecked:
        when = f", for the last time on {moment(summary.rechecked)}," if summary.rechecked else ""
        yield f"We asked the platform{when} which posts were gone, and removed {counts.rechecked:,}."
    if (others := counts.posts + counts.history - protocol.stored - counts.rechecked) > 0:
        why = "deleted or erased" if any(order.action == "forget" for order in protocol.orders) else "deleted"
        yield f"We removed {counted(others, 'other post' if counts.rechecked else 'post')} as {why}."
    if protocol.stored < counts.posts + counts.history:
        yield f"That left {counted(protocol.stored, 'post')}."


def _recall(protocol: StudyProtocol, truth: Truth | None, missed: Missed | None) -> Iterator[str]:
    if truth:
        total = truth.total
        caught = f"{total.caught:,} of the {counted(total.on_topic, 'on-topic post')} in the stream"
        if protocol.settings.get("keep_matches"):
            yield f"Following alone brought {caught} ({percent(total.recall)}), and the rest were kept as matches."
        else:
            yield f"Following caught {caught}, a recall of {percent(total.recall)}."
    elif missed and missed.heard:
        about, low, high = missed.recalls()
        firm, bound = f"about {about} (95% interval: {low} to {high})", f"at least {low} (a 95% interval's lower end)"
        share = firm if missed.is_firm else bound
        yield f"By the random slots, we heard {share} of what known accounts wrote on topic."
    if protocol.is_scored and (truth or (missed and missed.heard)):
        yield "That is a share of the posts that the model accepted, which are not all, or only, those on the topic."
    if protocol.settings.get("keep_matches"):
        yield "Posts that are not on topic come only from and to the accounts chosen, who are no random sample."
    else:
        yield "The sample favours accounts that often write on the topic, and is not representative of all posts on it."


def files_unchecked(protocol: StudyProtocol) -> list[str]:
    """The files that the settings name, and of which the run has no checksum."""
    summary, settings = protocol.summary, protocol.settings
    checked = {"model": summary.model_checksum, "pilot": summary.pilot}
    return [settings[name] for name in _PATHS if settings.get(name) and not checked.get(name)]


def facts_of(protocol: StudyProtocol) -> dict[str, str]:
    """Every setting that bears on the result, under a label."""
    summary, settings = protocol.summary, dict(protocol.settings)
    topic = {name: settings.pop(name) for name in TopicSpec.__struct_fields__ if name in settings}
    facts = {
        "Source": _assignments(protocol.source),
        "Replay of": _checksummed(summary.inputs),
        "Read with": _assignments(_reading(summary)),
        "Topic": _assignments(topic) or "none",
        "Model checksum": summary.model_checksum or "",
        "Scored by": "; ".join(f"{judge.model}, checksum {judge.checksum}" for judge in protocol.judges_now),
        "Pilot": _checksummed(summary.pilot),
        "Seed accounts": f"{len(protocol.seeds):,}",
        "Parameters": _assignments(settings.pop("set", {})),
        "Settings": _assignments(settings),
        "Begun": moment(summary.created),
        "Software": ", ".join(f"{name} {version}" for name, version in summary.versions.items()),
    }
    return {label: value for label, value in facts.items() if value}


def study_file(protocol: StudyProtocol) -> str:
    """The TOML with which a live study began."""
    settings = protocol.settings | ({"seeds": SEEDS_FILE} if protocol.seeds else {})
    return "\n".join([*as_toml(settings), "", "[source]", *as_toml(protocol.source)])


def as_toml(keys: dict[str, Any]) -> list[str]:
    return [f"{name} = {_toml(value)}" for name, value in keys.items()]


def replay_command(protocol: StudyProtocol) -> str:
    """The command that plays a replay again."""
    words = ["earshot", "replay", *(_file_name(each.name) for each in protocol.summary.inputs), "--out=again"]
    settings = protocol.settings | _reading(protocol.summary) | ({"seeds": SEEDS_FILE} if protocol.seeds else {})
    return shlex.join([*words, *as_flags(settings)])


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


def _reading(summary: Summary) -> dict[str, Any]:
    """The options that changed what was read."""
    usual = msgspec.to_builtins(ReplayOptions())
    chosen = {name: value for name, value in summary.reading.items() if value != usual.get(name)}
    return {name: value for name, value in chosen.items() if name not in ("workers", "batch_size")}


def _flag_value(value: Any) -> str:
    return (
        ",".join(map(str, value)) if isinstance(value, list) else value if isinstance(value, str) else json.dumps(value)
    )


def _toml(value: Any) -> str:
    if isinstance(value, dict):
        return (
            "{ " + ", ".join(f"{_toml(key)} = {_toml(item)}" for key, item in value.items() if item is not None) + " }"
        )
    return json.dumps(value, ensure_ascii=False)


def _assignments(values: dict[str, Any]) -> str:
    return "; ".join(f"{name} = {_shown(value)}" for name, value in values.items() if value != "")


def _shown(value: Any) -> str:
    if isinstance(value, dict):
        items = {key: f"({_assignments(item)})" if isinstance(item, dict) else item for key, item in value.items()}
        return ", ".join(f"{key} {item}" for key, item in items.items()) or "none"
    return ", ".join(map(str, value)) if isinstance(value, list) else "none" if value is None else _flag_value(value)


def _quoted(words: list[str], joining: str = "and", most: int | None = None) -> str:
    return listed([f"“{word}”" for word in words], joining, most)


def _checksummed(inputs: list[Input]) -> str:
    return "; ".join(f"{_file_name(each.name)} ({each.format}, SHA-256 {each.sha256})" for each in inputs)


def _without_folders(settings: dict[str, Any]) -> dict[str, Any]:
    return {name: _without_folder(name, value) for name, value in settings.items()}


def _without_folder(setting: str, value: Any) -> Any:
    if setting == "topics":
        return {name: _without_folders(stated_in(keys)) for name, keys in value.items()}
    # A model on Hugging Face is named with a slash too.
    if not value or not (setting in _PATHS or (setting == "embedding_model" and value.startswith(("/", ".", "~")))):
        return value
    return [*map(_file_name, value)] if isinstance(value, list) else _file_name(value)


def _file_name(path: str) -> str:
    return path.rstrip("/").rpartition("/")[2].removesuffix(FITTED)
