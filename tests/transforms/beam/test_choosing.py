"""`ChooseAccounts` and `ParsePosts` in a user's own pipeline, which has no scratch folder and no run."""

import json
import random
from datetime import UTC, datetime

import apache_beam as beam
import pytest
from apache_beam.runners.portability.fn_api_runner import FnApiRunner
from apache_beam.testing.util import assert_that, equal_to

from pipeline.config.settings import ReplayOptions, Settings
from pipeline.replay import launch
from pipeline.store.run import RunDirectory
from policy_state import EarshotError
from tests.pipeline.replay.test_replay import chatter, save
from tests.transforms.windows.test_sealed import FIRST, LENGTH, Job, a_stream
from transforms.beam import ChooseAccounts, ClassifyPosts, ParsePosts


@pytest.mark.parametrize("rules", [{}, {"policy": "cucbv", "seed": 3, "discover": "interactions", "reward": "count"}])
def test_bounded_input_gives_the_sets_of_a_replay(rules, tmp_path):
    posts, run = chatter(), RunDirectory(str(tmp_path / "run"))
    (tmp_path / "seeds.txt").write_text("A0\na1\n")
    settings = Settings.of(keywords=["flood"], window="10m", k=8, seeds=str(tmp_path / "seeds.txt"), **rules)
    launch.replay([str(save(tmp_path / "posts.jsonl", posts))], settings, ReplayOptions(), run)
    exposure = run.read("exposure").to_pylist()
    expected = [
        {"window_start": start, "accounts": [row["account"] for row in exposure if row["window_start"] == start]}
        for start in run.read("windows")["window_start"].to_pylist()
    ]
    assert len(expected) == 60

    lines = [json.dumps(post) for post in random.Random(0).sample(posts + posts[:200], len(posts) + 200)]
    with beam.Pipeline(FnApiRunner()) as pipeline:
        classified = (pipeline | beam.Create(lines) | ParsePosts()).posts | ClassifyPosts(keywords=["flood"])
        sets = classified | ChooseAccounts(window_seconds=600, k=8, seeds=["A0", "a1"], **rules)
        assert_that(sets, equal_to(expected))


def test_a_sealed_topic_gives_the_sets_of_a_study(tmp_path):
    expected = [
        {"window_start": datetime.fromtimestamp((FIRST + window) * LENGTH, UTC), "accounts": accounts}
        for window, accounts in Job(tmp_path).feed(a_stream()).controls.items()
    ]
    with beam.Pipeline(FnApiRunner()) as pipeline:
        parsed = pipeline | beam.Create(a_stream(), reshuffle=False) | ParsePosts(sealed=True)
        choose = ChooseAccounts(window_seconds=LENGTH, k=2, policy="cucb", seeds=["ann", "bob", "cat"], sealed=True)
        assert_that(parsed.posts | ClassifyPosts(keywords=["flood"]) | choose, equal_to(expected))


def test_deletions_and_losses_have_outputs_of_their_own():
    records = ['{"deleted": {"id": "7"}}', '{"lost": {"cause": "withheld", "time": "2024-03-01T00:00:00Z"}}', "{oops"]
    with beam.Pipeline(FnApiRunner()) as pipeline:
        parsed = pipeline | beam.Create(records) | ParsePosts()
        assert_that(parsed.deletions, equal_to([("7", None)]), label="deletions")
        assert_that(parsed.losses, equal_to([(1_709_251_200_000_000, "withheld")]), label="losses")
        assert_that(parsed.rejected | beam.Map(lambda record: record[2]), equal_to(["{oops"]), label="rejected")


@pytest.mark.parametrize("wrong", [{"k": 0}, {"policy": "cucbx"}, {"discover": "all"}])
def test_wrong_rules_are_refused_when_the_graph_is_built(wrong):
    with pytest.raises(EarshotError):
        ChooseAccounts(**{"window_seconds": 60, "k": 2} | wrong)
