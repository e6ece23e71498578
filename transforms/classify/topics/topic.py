"""The interface that every kind of topic has, and two ways to make a costly one cheaper."""

import hashlib
import threading
from collections import OrderedDict
from typing import Protocol

import numpy as np
import pyarrow as pa

from policy_state.arrays import Floats


class Topic(Protocol):
    threshold: float  # the lowest score that is on topic, unless the user sets another
    costly: bool  # too slow to score every message of a stream
    fingerprint: str  # changes whenever the scores might

    def scores(self, texts: pa.Array) -> Floats:
        """A score for each text, which depends on that text alone. Minus infinity is "not even near"."""


def digest(*parts: str | bytes) -> str:
    """A short fingerprint of these parts in this order."""
    hashes = (hashlib.sha256(part.encode() if isinstance(part, str) else part).digest() for part in parts)
    return hashlib.sha256(b"".join(hashes)).hexdigest()[:16]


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


class Sieved:
    """A topic that scores only the texts that keywords let through. A text must satisfy both to be on topic."""

    def __init__(self, sieve: Topic, topic: Topic) -> None:
        self._sieve = sieve
        self._topic = topic
        self.costly = topic.costly
        self.threshold = topic.threshold
        self.fingerprint = digest("sieved", sieve.fingerprint, topic.fingerprint)

    def scores(self, texts: pa.Array) -> Floats:
        scores = np.full(len(texts), -np.inf)
        if len(passed := np.flatnonzero(self._sieve.scores(texts) >= self._sieve.threshold)):
            scores[passed] = self._topic.scores(texts.take(passed))
        return scores
