"""A block is what moves between Beam steps: an Arrow table of posts, with labels in its metadata.

Labels carry what is true of the whole block, such as the topic that classified it. They survive filtering and
storage, so every step takes and gives this one shape.
"""

import functools
from typing import TypeVar

import msgspec
import pyarrow as pa

from transforms.classify.analyser import Analyser, forget_analysers, load_analyser
from transforms.classify.spec import TopicSpec
from transforms.posts import topic_text

Label = TypeVar("Label", bound=msgspec.Struct)


def labelled(block: pa.Table, label: msgspec.Struct) -> pa.Table:
    """The block with a label, in place of any other of that type."""
    labels = (block.schema.metadata or {}) | {type(label).__name__.encode(): msgspec.json.encode(label)}
    return block.replace_schema_metadata(labels)


def label_of(block: pa.Table, kind: type[Label]) -> Label | None:
    encoded = (block.schema.metadata or {}).get(kind.__name__.encode())
    return None if encoded is None else msgspec.json.decode(encoded, type=kind)


def with_column(block: pa.Table, name: str, values: pa.Array | pa.ChunkedArray) -> pa.Table:
    """The block with a column replaced, or added at the end."""
    index = block.schema.get_field_index(name)
    return block.append_column(name, values) if index < 0 else block.set_column(index, name, values)


class Classification(msgspec.Struct, frozen=True, kw_only=True):
    """How a block is classified, so that a later step can treat a post that it has changed in the same way."""

    topic: TopicSpec
    terms: bool = False  # also add `terms`, from which a policy's contexts are inferred
    lazy: bool = False  # leave a costly topic's verdicts null, to be settled only for the posts that a run sees
    fingerprint: str = ""  # of the topic, as the worker that classified the block found it
    job: str = ""  # a worker may outlive a job, so it reads the topic's files afresh for each one named here


def classify_posts(block: pa.Table, how: Classification) -> pa.Table:
    """Add `on_topic`, the `keywords` that each post matched, and the label that says how they were found."""
    if how.job:
        _begin(how.job)
    analyser, texts = load_analyser(how.topic), topic_text(block)
    columns = analyser.columns(texts, terms=how.terms)
    if analyser.costly and not how.lazy:
        columns["on_topic"] = pa.array(analyser.analyse(texts)[0], pa.bool_())
    for name, values in columns.items():
        block = with_column(block, name, values)
    return labelled(block, msgspec.structs.replace(how, fingerprint=analyser.fingerprint))


@functools.cache
def _begin(job: str) -> None:
    forget_analysers()


def classification_of(block: pa.Table) -> Classification:
    """A block that was classified by someone else has no topic of ours."""
    return label_of(block, Classification) or Classification(topic=TopicSpec())


def analyser_of(block: pa.Table) -> Analyser:
    return load_analyser(classification_of(block).topic)
