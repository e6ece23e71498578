"""`earshot demo`: the whole live loop on the synthetic network, or a replay of it beside random choice."""

import logging
from dataclasses import dataclass
from datetime import timedelta

import pyarrow as pa
import pyarrow.compute as pc
import pyarrow.parquet as pq

from pipeline.config.settings import ReplayOptions, Settings
from pipeline.connectors.registry import load_study
from pipeline.experiments.network import START, SUBJECTS, generate
from pipeline.experiments.training import split_examples, train_classifier, train_contexts
from pipeline.inputs.inspection import ShowProgress
from pipeline.live.supervisor import up
from pipeline.replay.launch import replay
from pipeline.store import files
from pipeline.store.manifest import Summary
from pipeline.store.run import RunDirectory
from policy_state.errors import EarshotError
from transforms.classify.trained import Model

log = logging.getLogger(__name__)

TRAINING_DAYS, REPLAYED_DAYS = 3, 11
STREAM, MODEL, RUN, BASELINE = "synthetic.parquet", "model.npz", "run", "random"

DAYS = 4
STUDY, _BROKER = "demo.toml", "demo.kafka"
_SETTINGS = f"""\
# A study that starts from its topic alone. It keeps every match, and the whole timelines of a changing panel.
keywords = ["climate", "emissions", "carbon", "warming", "solar"]
discover = "topic"
keep_matches = true
k = 30
window = "1h"
out = "{RUN}"

[source]
type = "recording"  # invented posts, played as fast as the loop takes them
files = "{STREAM}"
"""


@dataclass(frozen=True)
class ReplayedDemo:
    settings: Settings
    learned: Summary
    random: Summary


def run_demo(folder: str, *, overwrite: bool, seed: int, show: ShowProgress) -> ReplayedDemo:
    """Train on the first days, then replay the rest with the default policy and at random."""
    runs = [RunDirectory(files.join(folder, name)) for name in (RUN, BASELINE)]
    _require_room(folder, {STREAM, MODEL, RUN, BASELINE}, overwrite=overwrite)
    for run in runs:
        run.make_room(overwrite=overwrite)

    log.info("Generating a synthetic network")
    posts = generate(days=TRAINING_DAYS + REPLAYED_DAYS, seed=seed)
    is_early = pc.field("time") < START + timedelta(days=TRAINING_DAYS)
    stream, model = files.join(folder, STREAM), files.join(folder, MODEL)
    _record(posts.filter(~is_early), stream)
    _train(posts.filter(is_early), model, seed)

    settings = Settings.of(model=model, topic="climate", window="15m", k=30, seed=seed)
    for run, each in zip(runs, (settings, settings.but(policy="random")), strict=True):
        log.info("Replaying %d days with the policy %s", REPLAYED_DAYS, each.rules.policy)
        replay([stream], each, ReplayOptions(), run, show=show)
    return ReplayedDemo(settings, runs[0].summary(), runs[1].summary())


def _require_room(folder: str, ours: set[str], *, overwrite: bool) -> None:
    """Refuse a folder that holds anything but an earlier demo of the same kind, whose entries are `ours`."""
    present = set(files.names(folder))
    # The stream is written first, so without it even a folder called `run` is somebody else's.
    if foreign := present - ours if STREAM in present else present:
        raise EarshotError(
            f"{folder} holds {min(foreign)!r}, which is no part of a demo of this kind. Choose another --out."
        )
    if present and not overwrite:
        raise EarshotError(f"{folder} already holds a demo. Choose another --out, or pass --overwrite.")


def _record(posts: pa.Table, path: str) -> None:
    with files.replacing(path) as file:
        pq.write_table(posts.drop_columns("subject"), file)


def _train(posts: pa.Table, path: str, seed: int) -> None:
    # A repost copies its original, which would then stand on both sides of the split.
    written = posts.filter(pc.field("kind") != "repost")
    examples = list(zip(written["text"].to_pylist(), written["subject"].to_pylist(), strict=True))
    classifier, _ = train_classifier(split_examples(examples, "the synthetic network", seed), seed)
    files.write(path, Model(classifier, train_contexts([posts], len(SUBJECTS), seed=seed)).to_bytes())


def run_live_demo(folder: str, *, overwrite: bool, seed: int) -> RunDirectory:
    """Write the recording and a study file into a folder, and run `earshot up` on them."""
    _require_room(folder, {STREAM, STUDY, RUN, _BROKER}, overwrite=overwrite)
    for name in (RUN, _BROKER):
        files.delete(files.join(folder, name))
    _record(generate(days=DAYS, seed=seed), files.join(folder, STREAM))
    path = files.join(folder, STUDY)
    files.write(path, _SETTINGS.encode())
    study = load_study(path)
    up(path, study, [])
    return RunDirectory(study.out)
