"""The interface that every kind of topic has."""

import hashlib
from typing import Protocol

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
