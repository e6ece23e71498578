"""How Beam encodes, and above all measures, the elements that hold Arrow tables."""

import pickle
from typing import Any

import apache_beam as beam
import pyarrow as pa

from transforms.windows.sorting import Parts


class TablesCoder(beam.coders.Coder):
    """Pickles as Beam would, but finds an element's size without doing so.

    Beam measures the first few elements that leave each step, even where nothing has to be encoded. Blocks are few and
    large, so that would copy most of a recording at every step.
    """

    def encode(self, value: Any) -> bytes:
        return pickle.dumps(value, protocol=5)

    def decode(self, encoded: bytes) -> Any:
        return pickle.loads(encoded)

    def estimate_size(self, value: Any) -> int:
        buffers: list[pickle.PickleBuffer] = []
        rest = pickle.dumps(value, protocol=5, buffer_callback=buffers.append)
        return len(rest) + sum(buffer.raw().nbytes for buffer in buffers)


def register_coders() -> None:
    """A step gets the coder if its output is declared as one of these types."""
    for kind in (pa.Table, Parts):
        beam.coders.registry.register_coder(kind, TablesCoder)
