"""Beam measures blocks between the steps of a replay, and must not copy them to do so."""

import tracemalloc

import apache_beam as beam
import pyarrow as pa
import pytest

from transforms.beam import ClassifyPosts
from transforms.beam.sorting import SortByWindow

BLOCK = pa.table({"text": ["the flood " * 100] * 5000}, metadata={"label": "kept"})


@pytest.mark.parametrize("element", [BLOCK, {3: bytes(BLOCK.nbytes)}], ids=["block", "parts"])
def test_a_block_is_measured_without_a_copy(element):
    coder = beam.coders.registry.get_coder(pa.Table if element is BLOCK else dict[int, bytes])
    tracemalloc.start()
    size = coder.get_impl().estimate_size(element)
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    assert peak < BLOCK.nbytes / 10
    assert size == pytest.approx(len(coder.encode(element)), rel=0.01)
    assert coder.decode(coder.encode(element)) == element


def test_the_steps_declare_their_blocks():
    classified = beam.Pipeline() | beam.Create([BLOCK]) | ClassifyPosts(keywords=["flood"])
    assert classified.element_type is (classified | SortByWindow(60, [])).element_type is pa.Table
