"""A live run's own copy of its topic, in state/topics, which later edits of the user's files cannot change."""

import hashlib
import logging
import os
import subprocess
import sys

import msgspec
from msgspec.structs import replace

from pipeline.store import files
from pipeline.store.names import ERASED
from pipeline.wording import counted
from transforms.classify.analyser import frozen, load_analyser
from transforms.classify.answers import load_answers
from transforms.classify.meaning import load_fit, mark_of
from transforms.classify.spec import FITTED, TopicSpec
from transforms.windows.orders import TOPIC_FILES

_log = logging.getLogger(__name__)


def kept_topic(spec: TopicSpec, run: str) -> TopicSpec:
    """The topic in a form that later edits cannot change: its keywords written in, and its files copied to the run."""
    topic = frozen(spec)
    named = {name: kept_topic(each, run) for name, each in topic.topics.items()}
    kept = replace(topic, model=topic.model and _copy(topic.model, run), topics=named)
    if topic.examples and (meaning := load_analyser(topic).meaning):
        # What was learned from them is enough, and the examples are people's words, which a run must be able to erase.
        kept = replace(kept, examples=_copy(topic.examples + FITTED, run, msgspec.json.encode(meaning.fit)))
    script, _, function = (topic.scorer or "").rpartition(":")
    if script.endswith(".py") and not files.is_remote(run):
        alone = replace(kept, scorer=f"{_copy(script, run)}:{function}")
        # One that needs the files beside it stays with them. The pipeline then refuses to run an edited version.
        return alone if _works_in_a_new_process(alone) else kept
    return kept


def as_taught(spec: TopicSpec, kept: TopicSpec) -> TopicSpec:
    """A study file's topic with the run's weights in place of its examples, if those have only lost answers since.

    Erasing takes answers from the file, and that must not keep the study from resuming.
    """
    named = {name: as_taught(each, kept.topics.get(name, each)) for name, each in spec.topics.items()}
    spec = replace(spec, topics=named)
    is_alike = (spec.describe, spec.embedding_model) == (kept.describe, kept.embedding_model)
    if not (is_alike and spec.examples and kept.examples and not spec.is_fitted and kept.is_fitted):
        return spec
    learned = (row for row in load_answers(spec.examples) if row.label is not None and not row.is_test)
    marks = {mark_of(row.text, bool(row.label)): row.text for row in learned}
    taught = set(load_fit(kept.examples).fit.taught)
    left = {mark for mark, text in marks.items() if mark in taught or ERASED not in text}
    if not left < taught:
        return spec
    lost = f"{spec.examples} has lost {counted(len(taught - left), 'answer')}"
    _log.warning("%s. Until `earshot amend`, the study judges as it was taught, by %s.", lost, kept.examples)
    return replace(spec, examples=kept.examples)


def _copy(path: str, run: str, content: bytes | None = None) -> str:
    """Copy a file, or put this content under its name, in a place that is named by the content."""
    content = content or files.read(path)
    copy = files.join(run, TOPIC_FILES, hashlib.sha256(content).hexdigest()[:16], os.path.basename(path))
    if not files.exists(copy):
        files.write(copy, content)
    return copy


def _works_in_a_new_process(topic: TopicSpec) -> bool:
    """This process has already imported whatever lay beside the original, so it cannot tell."""
    trial = (
        "import sys, pyarrow; from transforms.classify.scorer import Scorer;"
        "Scorer(sys.argv[1]).scores(pyarrow.array(['a trial']))"
    )
    command = [sys.executable, "-P", "-B", "-c", trial, str(topic.scorer)]
    return subprocess.run(command, stdin=subprocess.DEVNULL, capture_output=True).returncode == 0
