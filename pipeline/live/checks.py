"""`earshot check`: try each part of a study without starting it, so that one pass names every mend."""

import os
import socket
from collections.abc import Callable, Iterator
from contextlib import closing, suppress
from pathlib import Path
from typing import Literal, NamedTuple

from pipeline.broker import jvm, local
from pipeline.broker.topics import Topics, check_size, check_topics, longest_stay
from pipeline.config.rules import new_loop
from pipeline.config.study import Study
from pipeline.connectors.registry import source_of
from pipeline.connectors.remote import TransientError, wrong_clock
from pipeline.inputs.pilot import prime
from pipeline.live.monitoring import Alerts
from pipeline.live.preparation import check_history, running_marker, seeds_of, starting_state
from pipeline.store import files
from pipeline.store.run import RunDirectory
from pipeline.wording import counted, duration
from policy_state.errors import EarshotError
from policy_state.registry import read_parameters
from transforms.classify.analyser import load_analyser

Verdict = Literal["ok", "warning", "problem", "skipped"]
_Results = Iterator[tuple[Verdict, str]]


class Finding(NamedTuple):
    part: str
    verdict: Verdict
    text: str


def check_study(study: Study) -> Iterator[Finding]:
    """What each part of the study would do if it were started. With no problem among these, `up` can start."""
    checks: dict[str, Callable[[Study], _Results]] = {
        "topic": _topic,
        "policy": _policy,
        "source": _source,
        "seeds": _seeds,
        "pilot": _pilot,
        "run": _run,
        "broker": _broker,
        "alerts": _alerts,
    }
    # Several parts may trip over one fault, which is reported only for the first.
    problems: dict[str, str] = {}
    for part, check in checks.items():
        try:
            yield from (Finding(part, *result) for result in check(study))
        except (EarshotError, OSError) as error:
            if (first := problems.setdefault(str(error), part)) == part:
                yield Finding(part, "problem", str(error))
            else:
                yield Finding(part, "skipped", f"Mend the {first} first.")


def _topic(study: Study) -> _Results:
    analyser = load_analyser(study.topic)
    if not analyser.has_topic and study.rules.reward != "activity":
        new_loop(study)  # refuses, in the words that every command uses
    contexts = (
        f", and the model gives contexts of {counted(analyser.dimensions, 'topic')}" if analyser.dimensions else ""
    )
    loads = f"It loads{contexts}. `earshot preview` shows what it matches."
    yield "ok", loads if analyser.has_topic else "None is needed."
    yield from (("warning", warning) for warning in analyser.warnings)
    if study.rules.discover == "topic" and analyser.is_slow and not analyser.sieved:
        yield "warning", "It must score every post of the stream, and may fall behind. Add keywords as a first sieve."


def _policy(study: Study) -> _Results:
    read_parameters(study.rules.policy, study.rules.params)
    rules = new_loop(study).rules
    yield "ok", f"{rules.policy} will choose {counted(rules.k, 'account')} every {duration(rules.window_seconds)}."


def _source(study: Study) -> _Results:
    with closing(source_of(study)) as source:
        with suppress(TransientError):  # `check` says more
            if wrong := wrong_clock(source.clock()):
                raise EarshotError(wrong)
        warnings = source.check()
    yield (
        "ok",
        "An external connector is not tried."
        if study.source["type"] == "external"
        else f"The {study.source['type']} source answers.",
    )
    yield from (("warning", warning) for warning in warnings)


def _seeds(study: Study) -> _Results:
    if not (seeds := seeds_of(study)):
        yield "ok", "None are needed."
        return
    with closing(source_of(study)) as source:
        accounts = list(dict.fromkeys(source.resolve(seeds)))
        warnings = source.check_accounts(accounts)
    yield "ok", f"{counted(len(accounts), 'account')} to start from."
    yield from (("warning", warning) for warning in warnings)
    if (
        len(accounts) < study.rules.k
        and study.rules.discover == "interactions"
        and not (study.pilot or study.warm_start)
    ):
        yield "warning", f"That is fewer than k, {study.rules.k:,}, so slots stay empty until more accounts are met."


def _pilot(study: Study) -> _Results:
    if study.pilot and not RunDirectory(study.out).has_summary() and (pilot := prime(loop := new_loop(study), study)):
        yield "ok", f"It names {counted(len(loop.listener.accounts), 'account')} to start from."
        yield from (("warning", warning) for warning in pilot.warnings)


def _run(study: Study) -> _Results:
    run = RunDirectory(study.out)
    _require_writable(run)
    starting_state(study)
    yield "ok", f"It will {'resume the run' if run.has_summary() else 'start a new run'} in {study.out}."
    if study.metrics_port:
        try:
            socket.create_server((study.metrics_host, study.metrics_port)).close()
        except OSError as error:
            cannot = f"Metrics cannot be served on port {study.metrics_port} ({error.strerror})."
            if files.exists(running_marker(run, "archiver")):
                yield "warning", f"{cannot} Unless the study is up, change metrics_port."
            else:
                yield "problem", f"{cannot} Change metrics_port."


def _require_writable(run: RunDirectory) -> None:
    if files.is_remote(run.path):  # only a write shows whether a store's keys allow one
        files.write(trial := run.file(".check"), b"")
        files.delete(trial)
        return
    nearest = next(folder for folder in [Path(run.path), *Path(run.path).parents] if folder.exists())
    if not (nearest.is_dir() and os.access(nearest, os.W_OK)):
        raise EarshotError(f"{nearest} is not a folder that you may write in. Choose another `out`.")


def _broker(study: Study) -> _Results:
    topics, kafka = Topics(study.name), local.reach(study.kafka, study.broker_folder)
    check_size(kafka, study.rules.k)
    warnings = check_topics(kafka, topics, k=study.rules.k) if kafka.servers else []
    if kafka.servers:
        check_history(study, kafka)
    if study.kafka.servers is None:
        jvm.java_command(local.POM, heap_mb=64)
        yield "ok", f"Java and Kafka's jars are here. `earshot up` will keep a broker in {study.broker_folder}."
    else:
        yield "ok", f"Kafka at {study.kafka.servers} answers."
    yield from (("warning", warning) for warning in warnings)
    if study.kafka.servers and longest_stay(kafka, topics) is None:
        yield "warning", f"Kafka keeps every post for ever, even deleted ones. Set retention.ms on {topics.posts}."


def _alerts(study: Study) -> _Results:
    if study.alerts.to_env or study.alerts.ping_env:
        Alerts(study)
        yield "ok", "The addresses can be used. Nothing was sent."
