"""Run a whole comparison: the listed policies, the rivals that apply, two baselines and hindsight."""

import os
import shlex
from collections.abc import Callable, Iterator, Sequence
from concurrent.futures import ProcessPoolExecutor
from datetime import UTC, datetime
from multiprocessing import get_context
from typing import Any, Literal, NamedTuple

from pipeline.config.keys import as_keys, seconds_in, written_length
from pipeline.config.rules import new_loop, rules_for
from pipeline.config.settings import ReplayOptions, Settings
from pipeline.experiments.compare.comparison import (
    BEST_FIXED,
    CEILING,
    WEEKLY,
    Comparison,
    Entry,
    Role,
    Trial,
    recommendation,
    recommended,
    verdicts,
)
from pipeline.experiments.compare.prepared import PreparedReplay, prepare
from pipeline.results.methods import as_flags, as_toml
from pipeline.store.run import new_summary
from policy_state.errors import EarshotError
from policy_state.registry import policy_names, policy_type, read_parameters
from policy_state.rules import MAX_K
from transforms.classify.analyser import load_analyser
from transforms.posts import MICROSECONDS

BASELINES = ("greedy", "random")

_WORTH_PROCESSES = 50_000  # windows played in all; below this, starting workers costs more than they save
_MOST_WINDOWS_UNASKED = 25_000


class _Play(NamedTuple):
    label: str
    kind: Literal["runs", "other_k", "other_windows", "searching"]  # the field of the entry that takes its outcome
    prepared: PreparedReplay
    settings: Settings


def compare(
    paths: Sequence[str],
    settings: Settings,
    reading: ReplayOptions,
    *,
    policies: Sequence[str] = (),
    repeats: int = 3,
    other_k: Sequence[int] | None = None,
    other_window: Sequence[str] | None = None,
    show: Callable[[dict[str, float]], None] = lambda done: None,
) -> Comparison:
    """Play every contender on the recording, at several seeds, k and windows. `show` is told the progress."""
    field = contenders(policies, settings)
    summary, has_topic = new_summary(field["random"], "replay", "compare"), load_analyser(settings.topic).has_topic
    ks, asked = [settings.rules.k, *_other_ks(settings, other_k)], [settings.but(window=w) for w in other_window or ()]
    entries = {label: _entry(label, own) for label, own in field.items()}
    able = {label: own for label, own in field.items() if not entries[label].failure}

    with prepare(paths, settings, reading, terms=any(rules_for(own).dimensions for own in able.values())) as prepared:
        show({"reading": 1})
        hindsight = prepared.hindsight(settings, ks)
        if not hindsight.earnings:
            raise EarshotError(
                f"No policy could earn anything: {hindsight.on_topic:,} of {hindsight.posts:,} posts are on topic, in "
                f"{prepared.windows:,} windows, and an account earns only after the window in which it is first seen. "
                "Check the topic with `earshot preview`, or use a shorter --window."
            )
        # Hindsight's sets are no yardstick for requests, which also bring earlier windows' posts.
        fixed = [prepared.play_fixed(settings.but(k=k), hindsight.earnings) for k in ks if not settings.rules.page]
        plays = _plays(prepared, able, ks[1:], repeats)
        listed = {label: own for label, own in able.items() if entries[label].role == "policy"}
        if has_topic and _could_search(settings, prepared.windows):
            weekly = {label: own.but(search_every=WEEKLY) for label, own in listed.items()}
            plays += [_Play(label, "searching", prepared, own) for label, own in weekly.items()]
        for window in _other_windows(settings, None if other_window is None else asked, prepared.windows):
            again = prepared.with_window(settings.but(window=window).rules.window_seconds)
            plays += [_Play(label, "other_windows", again, own.but(window=window)) for label, own in listed.items()]
        for done, (play, outcome) in enumerate(zip(plays, _outcomes(plays, reading.workers), strict=True), 1):
            _record(entries[play.label], play, outcome)
            show({"reading": 1, "playing": done / len(plays)})
        inputs, layout = prepared.recording.inputs(), prepared.layout
        rejected = sum(len(rest.block.rejected) for rest in layout.rests())

    for label, runs in ((CEILING, hindsight.ceilings), (BEST_FIXED, fixed)) if fixed else ():
        entries[label] = Entry(label=label, role="hindsight", runs=runs[:1], other_k=runs[1:])
    for entry in entries.values():
        if (reward := entry.mean()) is not None and fixed and fixed[0].reward:
            entry.share_of_best_fixed = reward / fixed[0].reward
        if (caught := entry.mean("on_topic")) is not None and hindsight.on_topic:
            entry.recall = caught / hindsight.on_topic
    ends = ((layout.windows.start + prepared.marks) * settings.rules.window_seconds).tolist()
    comparison = Comparison(
        inputs=inputs,
        settings=as_keys(settings),
        versions=summary.versions,
        model_checksum=summary.model_checksum,
        repeats=repeats,
        windows=prepared.windows,
        posts=hindsight.posts,
        on_topic=hindsight.on_topic if has_topic else None,
        duplicates=sum(span.copies for span in layout.spans) - hindsight.posts,
        rejected=rejected,
        times=[datetime.fromtimestamp(end, UTC) for end in ends],
        entries=sorted(entries.values(), key=lambda entry: (not entry.runs, -(entry.mean() or 0))),
        warnings=[*(prepared.pilot.warnings if prepared.pilot else []), *_warnings(settings, ends, repeats, rejected)],
    )
    comparison.verdicts = verdicts(comparison.ranked(), comparison.measure)
    comparison.recommendation = list(recommendation(comparison))
    if best := recommended(comparison):
        comparison.command, comparison.study_keys = _how_to_run(paths, field[best.label], reading)
    return comparison


def contenders(listed: Sequence[str], settings: Settings) -> dict[str, Settings]:
    """The settings of each contender, by its label: those listed, the rivals that apply, and the baselines.

    An entry is NAME or NAME:PARAMETER=VALUE:..., or `all`. `settings.set` reaches every listed policy that has the
    parameter, and never a baseline.
    """
    labels = [label for entry in listed for label in (policy_names() if entry == "all" else [entry])]
    if not labels or settings.rules.policy != Settings().rules.policy:
        labels.insert(0, settings.rules.policy)
    found, unused = {}, set(settings.rules.params)
    for label in labels:
        if label not in BASELINES:
            name, own = _parse(label)
            fields = policy_type(name).Params.__struct_fields__
            shared = {key: value for key, value in settings.rules.params.items() if key in fields}
            unused -= shared.keys()
            read_parameters(name, shared | own)
            found[label] = settings.but(policy=name, set=shared | own)
    if unused:
        raise EarshotError(f"--set {min(unused)}: no listed policy has this parameter. See `earshot policies`.")
    rivals = {name: settings.but(policy=name, set={}) for name, applies in _rivals(settings).items() if applies}
    greedy = {} if settings.rules.page else {"greedy": settings.but(policy="epsilon-greedy", set={"c": 0})}
    return found | rivals | greedy | {"random": settings.but(policy="random", set={})}


def _rivals(settings: Settings) -> dict[str, bool]:
    """The simple methods, and whether a researcher in this study's conditions could use each."""
    rules, is_polled = settings.rules, bool(settings.rules.page)
    return {
        "latest-search": not is_polled and bool(settings.pilot or rules.search_every_seconds),
        "snowball": not is_polled and bool(settings.seeds) and rules.discover == "interactions",
        "recent-leaders": rules.discover == "topic",
        "round-robin": is_polled,
        "by-rate": is_polled,
    }


def _parse(label: str) -> tuple[str, dict[str, Any]]:
    name, *pairs = label.split(":")
    if "=" in name or not all("=" in pair for pair in pairs):
        raise EarshotError(f"--policies {label!r}: write NAME, or NAME:PARAMETER=VALUE as in cucbv:a=1:c=0.01.")
    return name, {key: value for key, _, value in (pair.partition("=") for pair in pairs)}


def _plays(prepared: PreparedReplay, field: dict[str, Settings], ks: list[int], repeats: int) -> list[_Play]:
    """Each contender at each seed, and at each of the other k."""
    plays = []
    for label, own in field.items():
        plays += [_Play(label, "runs", prepared, own.but(seed=own.rules.seed + more)) for more in range(repeats)]
        plays += [_Play(label, "other_k", prepared, own.but(k=k)) for k in ks]
    return plays


def _could_search(settings: Settings, windows: int) -> bool:
    """Whether a weekly search would show something that the study does not see already."""
    rules = settings.rules
    is_long = windows * rules.window_seconds > seconds_in(WEEKLY)
    return is_long and not rules.search_every_seconds and rules.discover != "topic" and not rules.page


def _how_to_run(paths: Sequence[str], settings: Settings, reading: ReplayOptions) -> tuple[str, list[str]]:
    """The command that replays a contender, and its lines for a study file."""
    usual = as_keys(Settings()) | as_keys(ReplayOptions()) | {"policy": None}
    keys, options = (
        {name: value for name, value in as_keys(given).items() if value != usual[name]} for given in (settings, reading)
    )
    return shlex.join(["earshot", "replay", *paths, *as_flags(keys | options), "--out=run"]), as_toml(keys)


def _other_windows(settings: Settings, asked: list[Settings] | None, windows: int) -> list[str]:
    """The other lengths to try: by default a quarter and four times, unless that makes too many or too few windows."""
    length = settings.rules.window_seconds
    if asked is not None:
        lengths = dict.fromkeys(own.rules.window_seconds for own in asked)
        return [written_length(seconds) for seconds in lengths if seconds != length]
    if settings.rules.page:  # another window would be another budget of requests
        return []
    shorter = [length // 4] if length % 4 == 0 and 4 * windows <= _MOST_WINDOWS_UNASKED else []
    longer = [4 * length] if windows >= 40 and 4 * length <= 7 * 86400 else []
    return [written_length(seconds) for seconds in shorter + longer]


def _other_ks(settings: Settings, asked: Sequence[int] | None) -> list[int]:
    largest = min(MAX_K, settings.rules.known_limit // 2)
    if asked is None:
        asked = [max(1, settings.rules.k // 4), min(largest, settings.rules.k * 4)]
    if not all(1 <= k <= largest for k in asked):
        raise EarshotError(f"--other-k takes numbers from 1 to {largest:,}.")
    return sorted(set(asked) - {settings.rules.k})


def _entry(label: str, settings: Settings) -> Entry:
    """A contender's row, as yet without runs. It notes why the policy cannot start, if so."""
    role: Role = "baseline" if label in BASELINES else "rival" if label in _rivals(settings) else "policy"
    entry = Entry(label=label, role=role, policy=settings.rules.policy)
    try:
        entry.params = new_loop(settings).rules.params
    except EarshotError as error:
        entry.failure = str(error)
    return entry


def _outcomes(plays: list[_Play], workers: int | None) -> Iterator[Trial | str]:
    if workers is None:
        workers = (os.cpu_count() or 1) if sum(play.prepared.windows for play in plays) > _WORTH_PROCESSES else 1
    if workers == 1:
        yield from map(_attempt, plays)
        return
    with ProcessPoolExecutor(min(workers, len(plays)), get_context("spawn")) as pool:
        yield from pool.map(_attempt, plays)


def _attempt(play: _Play) -> Trial | str:
    """A run, or why the policy refused."""
    try:
        return play.prepared.play(play.settings)
    except EarshotError as error:
        return str(error)


def _record(entry: Entry, play: _Play, outcome: Trial | str) -> None:
    if isinstance(outcome, str):
        if play.kind == "runs":  # the mean of the seeds that happened to finish would mislead
            entry.failure, entry.runs = outcome, []
    elif not entry.failure:
        outcome.window = as_keys(play.settings)["window"] if play.kind == "other_windows" else None
        getattr(entry, play.kind).append(outcome)


def _warnings(settings: Settings, ends: list[int], repeats: int, rejected: int) -> Iterator[str]:
    if load_analyser(settings.topic).overlaps(ends[0] * MICROSECONDS, ends[-1] * MICROSECONDS):
        yield "The model's corpus overlaps this stream in time, so policies that use it may be flattered."
    if rejected:
        yield f"{rejected:,} records could not be used; `earshot inspect` shows why."
    if repeats == 1:
        yield "With one seed, any difference may be luck. Raise --repeats."
    if settings.rules.reward == "novelty":
        yield (
            "What is new depends on what was captured before, so the ceiling is only an upper bound, "
            "and the fixed set is a good one rather than the best."
        )
