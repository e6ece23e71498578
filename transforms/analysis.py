"""Everything that a run learns from text: which messages are on topic, and each account's context."""

import functools

import msgspec
import numpy as np
import pyarrow as pa

from policy_state.arrays import Bools, Floats, Ints
from policy_state.errors import EarshotError
from transforms.topics.keywords import Keywords, read_keywords
from transforms.topics.spec import TopicSpec


class Analyser:
    def __init__(self, spec: TopicSpec) -> None:
        if spec.model or spec.topic or spec.scorer or spec.describe or spec.examples:
            raise EarshotError("Only keywords can define a topic so far.")
        keywords = [*spec.keywords, *(read_keywords(spec.keywords_file) if spec.keywords_file else [])]
        self._topic = Keywords(keywords) if keywords else None
        self.has_topic = self._topic is not None
        self.dimensions = 0
        self.costly = False
        self.fingerprint = self._topic.fingerprint if self._topic else ""
        self.model_checksum: str | None = None

    def overlaps(self, first: int, last: int) -> bool:
        return False

    def topic_words(self) -> list[list[str]]:
        return []

    def analyse(
        self, texts: pa.Array, *, classify: bool = True, terms: bool = False
    ) -> tuple[Bools | None, pa.ListArray | None]:
        texts = texts.combine_chunks() if isinstance(texts, pa.ChunkedArray) else texts
        flags = None
        if classify:
            flags = self._topic.scores(texts) >= self._topic.threshold if self._topic else np.zeros(len(texts), bool)
        return flags, pa.array([[]] * len(texts), pa.list_(pa.int16())) if terms else None

    def contexts(self, terms: pa.ListArray, owners: Ints, count: int) -> Floats:
        return np.zeros((count, 0))


def load_analyser(spec: TopicSpec) -> Analyser:
    return _load(msgspec.json.encode({name: getattr(spec, name) for name in TopicSpec.__struct_fields__}))


@functools.lru_cache(maxsize=4)
def _load(spec: bytes) -> Analyser:
    return Analyser(msgspec.json.decode(spec, type=TopicSpec))
