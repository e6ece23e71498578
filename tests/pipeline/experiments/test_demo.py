import json

import numpy as np
import pytest

from pipeline.experiments.network import generate
from tests.support import earshot


@pytest.fixture(scope="module")
def posts():
    return generate(accounts=300, days=10, posts_per_day=2000).to_pandas()


def test_a_network_is_fixed_by_its_seed():
    one, again, other = (generate(accounts=20, days=1, posts_per_day=100, seed=seed) for seed in (0, 0, 1))
    assert one == again != other


def test_posts_are_distinct_ordered_and_as_many_as_asked(posts):
    assert posts.id.is_unique
    assert posts.time.is_monotonic_increasing
    assert len(posts) == pytest.approx(20_000, rel=0.05)
    assert (posts.target.isna() == (posts.kind == "post")).all()


def test_posts_are_varied_sentences(posts):
    own = posts[posts.kind == "post"].text
    assert own.str.fullmatch(r"[A-Z]\w*[,:]?( [\w]+[,:.]?){4,}.*[.!?]").all()
    assert own.nunique() > 0.75 * len(own)


def test_a_repost_follows_and_copies_its_original(posts):
    pairs = posts[posts.kind == "repost"].merge(posts, left_on="original", right_on="id", suffixes=("", "_of"))
    assert len(pairs) == (posts.kind == "repost").sum() > 0
    assert (pairs.time > pairs.time_of).all()
    assert (pairs.text == "RT @" + pairs.author_of + " " + pairs.text_of).all()


def test_activity_is_heavy_tailed_rhythmic_and_bursty(posts):
    own = posts[posts.kind == "post"]
    counts = own.author.value_counts()
    assert counts[:30].sum() > 0.4 * len(own)
    times = own[own.author.isin(counts.index[:10])].groupby("author").time
    assert np.median([abs(np.exp(2j * np.pi * each.dt.hour / 24).mean()) for _, each in times]) > 0.4
    daily = [each.dt.day.value_counts() for _, each in times]
    assert np.median([days.var() / days.mean() for days in daily]) > 3  # 1 without bursts


def test_the_demo_beats_random_and_prints_what_its_runs_hold(tmp_path, monkeypatch):
    monkeypatch.setattr("pipeline.experiments.demo.TRAINING_DAYS", 1)
    monkeypatch.setattr("pipeline.experiments.demo.REPLAYED_DAYS", 2)
    printed = earshot("demo", "--out", tmp_path).stdout
    learned, random = (json.loads((tmp_path / name / "summary.json").read_text()) for name in ("run", "random"))
    assert "synthetic" in printed
    assert learned["total_reward"] > 3 * random["total_reward"] > 0
    assert f"{learned['counts']['on_topic']:,}" in printed
    assert learned["warnings"] == []
    assert "--overwrite" in earshot("demo", "--out", tmp_path, expect=2).stderr


def test_the_demo_overwrites_nothing_but_a_demo(tmp_path):
    (tmp_path / "model.npz").write_text("precious")
    assert "no part of a demo" in earshot("demo", "--out", tmp_path, "--overwrite", expect=2).stderr
    assert (tmp_path / "model.npz").read_text() == "precious"
