"""Run a whole comparison."""

import os
from collections.abc import Callable, Iterator, Sequence
from concurrent.futures import ProcessPoolExecutor
from datetime import UTC, datetime
from functools import partial
from multiprocessing import get_context

import msgspec
from msgspec.structs import replace

from pipeline.config.reading import ReplayOptions
from pipeline.config.rules import new_loop, rules_for
from pipeline.config.settings import Settings
from pipeline.experiments.compare.contenders import BASELINES, contenders
from pipeline.experiments.compare.prepared import PreparedReplay, prepare
from pipeline.experiments.compare.results import BEST_FIXED, CEILING, Comparison, Entry, Run, verdicts
from pipeline.store.run import new_summary
from policy_state.errors import EarshotError
from policy_state.listener import MAX_K
from transforms.classify.analyser import load_analyser
from transforms.posts import MICROSECONDS

_WORTH_PROCESSES = 50_000  # windows played in all; below this, starting workers costs more than they save


def compare(
    paths: Sequence[str],
    settings: Settings,
    reading: ReplayOptions,
    *,
    policies: Sequence[str] = (),
    repeats: int = 3,
    other_k: Sequence[int] | None = None,
    show: Callable[[dict[str, float]], None] = lambda done: None,
) -> Comparison:
    field = contenders(policies, settings)
    summary = new_summary(field["random"], "replay", "compare")
    ks = [settings.k, *_other_ks(settings, other_k)]
    entries = {label: _entry(label, own) for label, own in field.items()}
    able = {label: own for label, own in field.items() if not entries[label].failure}
    terms = any(rules_for(own).dimensions for own in able.values())
    variations = [{"seed": settings.seed + repeat} for repeat in range(repeats)] + [{"k": k} for k in ks[1:]]
    plays = [(label, replace(own, **changes)) for label, own in able.items() for changes in variations]

    with prepare(paths, settings, reading, terms=terms) as prepared:
        layout = prepared.layout
        hindsight = prepared.hindsight(settings, ks)
        if not hindsight.earnings:
            raise EarshotError(
                f"No policy could earn anything: {hindsight.on_topic:,} of {hindsight.posts:,} posts are on topic, in "
                f"{prepared.windows:,} windows, and an account earns only after the window in which it is first seen. "
                "Check the topic with `earshot preview`, or use a shorter --window."
            )
        fixed = [prepared.play_fixed(replace(settings, k=k), hindsight.earnings) for k in ks]
        outcomes = _outcomes(prepared, [own for _, own in plays], reading.workers)
        for done, ((label, own), outcome) in enumerate(zip(plays, outcomes, strict=True), 1):
            _record(entries[label], outcome, is_main=own.k == settings.k)
            show({"reading": 1, "classifying": 1, "playing": done / len(plays)})
        inputs = prepared.recording.inputs()
        rejected = sum(len(rest.block.rejected) for rest in layout.rests())

    for label, runs in ((CEILING, hindsight.ceilings), (BEST_FIXED, fixed)):
        entries[label] = Entry(label=label, role="hindsight", runs=runs[:1], other_k=runs[1:])
    for entry in entries.values():
        if (mean := entry.mean()) is not None:
            entry.share_of_best_fixed = mean / fixed[0].reward
    ranked = sorted(entries.values(), key=lambda entry: (not entry.runs, -(entry.mean() or 0)))
    ends = (layout.windows.start + prepared.marks) * settings.window_seconds
    return Comparison(
        inputs=sorted(inputs, key=lambda entry: entry.name),
        settings=msgspec.to_builtins(settings) | {"discover": summary.settings["discover"]},
        versions=summary.versions,
        model_checksum=summary.model_checksum,
        repeats=repeats,
        windows=prepared.windows,
        posts=hindsight.posts,
        on_topic=hindsight.on_topic if load_analyser(settings).has_topic else None,
        duplicates=sum(span.copies for span in layout.spans) - hindsight.posts,
        rejected=rejected,
        times=[datetime.fromtimestamp(end, UTC) for end in ends.tolist()],
        entries=ranked,
        verdicts=verdicts(ranked),
        warnings=list(_warnings(settings, ends.tolist(), repeats, rejected)),
    )


def _other_ks(settings: Settings, asked: Sequence[int] | None) -> list[int]:
    largest = min(MAX_K, settings.known_limit // 2)
    if asked is None:
        asked = [max(1, settings.k // 4), min(largest, settings.k * 4)]
    if not all(1 <= k <= largest for k in asked):
        raise EarshotError(f"--other-k takes numbers from 1 to {largest:,}.")
    return sorted(set(asked) - {settings.k})


def _entry(label: str, settings: Settings) -> Entry:
    entry = Entry(label=label, role="baseline" if label in BASELINES else "policy", policy=settings.policy)
    try:
        entry.params = new_loop(settings).rules.params
    except EarshotError as error:
        entry.failure = str(error)
    return entry


def _outcomes(prepared: PreparedReplay, plays: list[Settings], workers: int | None) -> Iterator[Run | str]:
    if workers is None:
        workers = (os.cpu_count() or 1) if prepared.windows * len(plays) > _WORTH_PROCESSES else 1
    if workers == 1:
        yield from map(partial(_attempt, prepared), plays)
        return
    with ProcessPoolExecutor(min(workers, len(plays)), get_context("spawn")) as pool:
        yield from pool.map(partial(_attempt, prepared), plays)


def _attempt(prepared: PreparedReplay, settings: Settings) -> Run | str:
    """A run, or why the policy refused."""
    try:
        return prepared.play(settings)
    except EarshotError as error:
        return str(error)


def _record(entry: Entry, outcome: Run | str, *, is_main: bool) -> None:
    if isinstance(outcome, str):
        if is_main:  # the mean of the seeds that happened to finish would mislead
            entry.failure, entry.runs = outcome, []
    elif not entry.failure:
        (entry.runs if is_main else entry.other_k).append(outcome)


def _warnings(settings: Settings, ends: list[int], repeats: int, rejected: int) -> Iterator[str]:
    if load_analyser(settings).overlaps(ends[0] * MICROSECONDS, ends[-1] * MICROSECONDS):
        yield "The model's corpus overlaps this stream in time, so policies that use it may be flattered."
    if rejected:
        yield f"{rejected:,} records could not be used; `earshot inspect` shows why."
    if repeats == 1:
        yield "With one seed, any difference may be luck. Raise --repeats."
    if settings.reward == "novelty":
        yield (
            "What is new depends on what was captured before, so the ceiling is only an upper bound, "
            "and the fixed set is a good one rather than the best."
        )
