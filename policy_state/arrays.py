"""Names for the array types that pass between modules."""

from typing import Any

import msgspec
import numpy as np
from numpy.typing import NDArray

Floats = NDArray[np.float64]
Singles = NDArray[np.float32]
Ints = NDArray[np.int64]
Bools = NDArray[np.bool_]
Hashes = NDArray[np.uint64]
Rows = Ints  # positions in the account table


def no_rows() -> Rows:
    return np.empty(0, np.int64)


def no_floats() -> Floats:
    return np.empty(0)


def no_hashes() -> Hashes:
    return np.empty(0, np.uint64)


def as_builtins(value: Any) -> Any:
    """Plain data. Settings from a sweep over `np.logspace` arrive as NumPy's numbers, which msgspec refuses."""
    return msgspec.to_builtins(value, enc_hook=lambda odd: odd.tolist() if hasattr(odd, "tolist") else str(odd))
