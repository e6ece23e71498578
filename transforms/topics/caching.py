"""Score each distinct text once. Reposts make up much of a stream."""

import hashlib
import threading
from collections import OrderedDict

import numpy as np
import pyarrow as pa

from policy_state.arrays import Floats
from transforms.topics.topic import Topic

_MAX_REMEMBERED = 200_000


def text_key(text: str) -> bytes:
    return hashlib.blake2b(text.encode(), digest_size=16).digest()


class Remembered:
    """A costly topic, with its latest scores kept in memory."""

    costly = True

    def __init__(self, topic: Topic) -> None:
        self._topic = topic
        self._scores: OrderedDict[bytes, float] = OrderedDict()
        self._lock = threading.Lock()  # a Beam worker's threads share one analyser
        self.threshold = topic.threshold
        self.fingerprint = topic.fingerprint

    def scores(self, texts: pa.Array) -> Floats:
        keys = [text_key(text) for text in texts.to_pylist()]
        with self._lock:
            if new := {key: row for row, key in enumerate(keys) if key not in self._scores}:
                self._scores.update(zip(new, self._topic.scores(texts.take(list(new.values()))).tolist(), strict=True))
            scores = np.array([self._scores[key] for key in keys], np.float64)
            while len(self._scores) > _MAX_REMEMBERED:
                self._scores.popitem(last=False)
        return scores
