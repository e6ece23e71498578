"""The example in the docs: Earshot's transforms inside a user's own pipeline."""

import json
import math
import re
import subprocess
import sys

import pytest

from tests.support import ROOT


def test_the_documented_pipeline_sums_rewards(tmp_path):
    example = re.search(r"```python\n(import json.*?)```", (ROOT / "docs" / "architecture.md").read_text(), re.DOTALL)[
        1
    ]
    common = {"time": "2024-03-01T00:05:00Z", "text": "the flood"}
    posts = [{"id": "1", "author": "ann"}] * 2 + [{"id": "2", "author": "bob", "kind": "repost", "target": "ann"}]
    (tmp_path / "posts.jsonl").write_text("\n".join([*(json.dumps(common | post) for post in posts), "{oops"]))
    subprocess.run([sys.executable, "-c", example], cwd=tmp_path, check=True)
    rows = [json.loads(line) for path in tmp_path.glob("rewards*") for line in path.read_text().splitlines()]
    assert {row["account"]: (row["own_post"], row["repost_received"], row["reward"]) for row in rows} == {
        "ann": (1, 1, pytest.approx(math.tanh(0.2))),
        "bob": (0, 0, 0),
    }
    (sets,) = tmp_path.glob("sets*")
    assert json.loads(sets.read_text()) == {"window_start": "2024-03-01 00:00:00+00:00", "accounts": []}
