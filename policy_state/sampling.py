"""Which accounts the sample shows in a window: a pure function, so connector, pipeline and replay agree."""

from collections.abc import Iterable
from hashlib import sha256

import numpy as np

from policy_state.arrays import Bools, Floats, Hashes


def hash_texts(texts: Iterable[str]) -> Hashes:
    """The first 8 bytes of each text's SHA-256, read as a little-endian integer."""
    return np.frombuffer(b"".join([sha256(text.encode(errors="replace")).digest()[:8] for text in texts]), "<u8")


def lottery(hashes: Hashes, seed: int, window: int) -> Floats:
    """A uniform draw in [0, 1) for each account, by SplitMix64's finaliser."""
    mixed = hashes ^ hash_texts([f"{seed}/{window}"])
    mixed = (mixed ^ (mixed >> np.uint64(30))) * np.uint64(0xBF58476D1CE4E5B9)
    mixed = (mixed ^ (mixed >> np.uint64(27))) * np.uint64(0x94D049BB133111EB)
    mixed ^= mixed >> np.uint64(31)
    draws: Floats = (mixed >> np.uint64(11)) / 2.0**53
    return draws


def is_sampled(hashes: Hashes, rate: float, seed: int, window: int) -> Bools:
    return lottery(hashes, seed, window) < rate if rate else np.zeros(len(hashes), bool)
