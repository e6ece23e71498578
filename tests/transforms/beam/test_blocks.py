"""The examples in the docs and docstrings: Earshot's transforms inside a user's own pipeline."""

import contextlib
import doctest
import json
import math
import re

import pytest

from tests.support import ROOT
from transforms import delivery
from transforms.beam import steps


def test_the_documented_pipeline_sums_rewards(tmp_path):
    example = re.search(r"```python\n(import json.*?)```", (ROOT / "docs" / "architecture.md").read_text(), re.DOTALL)[
        1
    ]
    common = {"time": "2024-03-01T00:05:00Z", "text": "the flood"}
    posts = [{"id": "1", "author": "ann"}] * 2 + [{"id": "2", "author": "bob", "kind": "repost", "target": "ann"}]
    (tmp_path / "posts.jsonl").write_text("\n".join([*(json.dumps(common | post) for post in posts), "{oops"]))
    with contextlib.chdir(tmp_path):
        exec(example, {})
    rows = [json.loads(line) for path in tmp_path.glob("rewards*") for line in path.read_text().splitlines()]
    assert {row["account"]: (row["own_post"], row["repost_received"], row["reward"]) for row in rows} == {
        "ann": (1, 1, pytest.approx(math.tanh(0.2))),
        "bob": (0, 0, 0),
    }
    (sets,) = tmp_path.glob("sets*")
    assert json.loads(sets.read_text()) == {"window_start": "2024-03-01 00:00:00+00:00", "accounts": []}


@pytest.mark.parametrize("module", [steps, delivery])
def test_the_examples_in_docstrings(module):
    failed, tried = doctest.testmod(module)
    assert tried
    assert not failed
