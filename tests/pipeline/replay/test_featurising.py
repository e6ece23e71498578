"""However the workers happen to interleave, every shard is played in order and little is done twice."""

import threading

import pytest

from pipeline.config.reading import ReplayOptions
from pipeline.inputs.sort.job import plan_job
from pipeline.inputs.sort.shards import put_in_order
from pipeline.replay.featurising import Featuriser, read_messages
from transforms.classify.spec import TopicSpec

POSTS = 12


@pytest.fixture
def work(tmp_path):
    """A featuriser, and a layout with one post in each shard."""
    rows = [f"{hour},ann,flood,2024-03-01T{hour:02d}:00:00Z" for hour in range(POSTS)]
    (tmp_path / "posts.csv").write_text("\n".join(["id,author,text,time", *rows]))
    job = plan_job([str(tmp_path / "posts.csv")], ReplayOptions(batch_size=1), 3600, str(tmp_path / "scratch"))
    return Featuriser(job=job, topic=TopicSpec(keywords=["flood"]), terms=False), put_in_order(job)


def played(featuriser, shards):
    return [int(id_) for shard in shards for id_ in read_messages(featuriser.job, shard).table["id"].to_pylist()]


@pytest.mark.parametrize("helpers", [[], [1], [7, 3], range(1, POSTS)])
def test_each_shard_is_featurised_once(work, helpers):
    featuriser, layout = work
    shards = featuriser.in_order(layout)
    first = next(shards)
    for index in helpers:
        featuriser.work_from(layout, index)
    assert played(featuriser, [first, *shards]) == list(range(POSTS))
    assert featuriser.job.progress()["classifying"] == pytest.approx(1, abs=0.001)


def test_a_stalled_worker_holds_nobody_up(work, monkeypatch):
    featuriser, layout = work
    featurise, stalled, released = Featuriser._featurise, threading.Event(), threading.Event()

    def stall_off_the_main_thread(*arguments):
        if threading.current_thread() is not threading.main_thread():
            stalled.set()
            released.wait()
        featurise(*arguments)

    monkeypatch.setattr(Featuriser, "_featurise", stall_off_the_main_thread)
    worker = threading.Thread(target=featuriser.work_from, args=(layout, 4))
    worker.start()
    try:
        assert stalled.wait(60)
        assert played(featuriser, featuriser.in_order(layout)) == list(range(POSTS))
    finally:
        released.set()
        worker.join()
    assert played(featuriser, layout.shards) == list(range(POSTS))
