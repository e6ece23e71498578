"""What an account wrote before it was followed is stored if the study asks, and changes no count and no reward."""

import uuid

import pytest

from pipeline.store.run import RunDirectory
from tests.pipeline.connectors.bluesky.support import QUIET, STRANGER, table
from tests.pipeline.connectors.jetstream import POST, REPOST, iso, quoting
from tests.pipeline.connectors.rig import stored_bytes
from tests.pipeline.connectors.serving import now
from tests.pipeline.runs import Live, Page, files_holding, watch
from tests.pipeline.studies import running, summary_of, wait_for, write_study
from transforms.posts import MICROSECONDS

HOUR = 3600 * MICROSECONDS


def written(network, author, hours_ago, collection=POST, **record):
    """A record that only the API has."""
    uri = f"at://{author}/{collection}/{uuid.uuid4().hex[:13]}"
    network.api.add_record(uri, record | {"createdAt": iso(now() - int(hours_ago * HOUR))})
    return uri


def history_in(rig):
    return [post for post, key in rig.posts() if key.why == "history"]


def test_it_reaches_as_far_as_asked_and_is_fetched_once(network, rig):
    theirs = written(network, STRANGER, 99, text="a stranger's words")
    recent = {written(network, QUIET, 1 + number / 100, text="weir") for number in range(120)}
    recent.add(written(network, QUIET, 3, text="yes", reply={"root": {"uri": theirs}, "parent": {"uri": theirs}}))
    for number in range(200):
        written(network, QUIET, 25 + number, text="too old")
    network.api.refusals["getAuthorFeed"] = 502
    with rig.capturing(table(network, history="1d")):
        rig.hear(QUIET)
        live = network.create(QUIET, text="now", createdAt=iso(now()))
        network.api.refusals.clear()
        wait_for(lambda: len(history_in(rig)) == len(recent), "the history", 20)
        rig.hear()
        recent.add(network.create(QUIET, text="while it was out", createdAt=iso(now())))
        rig.hear(QUIET)
        wait_for(lambda: len(history_in(rig)) >= len(recent), "what it wrote meanwhile", 20)
    assert sorted(post.id for post in history_in(rig)) == sorted(recent)
    assert [key.why for post, key in rig.posts() if post.id == live] == ["followed"]
    assert not [raw for _, raw in rig.records if b"a stranger's words" in raw]
    assert not any("cursor" in call.query and call.query["cursor"] != ["100"] for call in network.api.calls)


@pytest.mark.parametrize("crash", [False, True])
def test_what_is_still_waiting_at_a_stop_is_fetched_after_it_or_counted(crash, network, rig):
    """Both have left the set by then, and only one is in the run."""
    Live(rig.folder, [QUIET]).window([], [watch(QUIET)])
    earlier = written(network, QUIET, 1, text="weir")
    network.api.refusals["getAuthorFeed"] = 502
    with rig.capturing(table(network, history="1d"), crash=crash):
        rig.hear(QUIET, STRANGER)
        rig.hear()
        rig.wait_until([])
    assert b"did:" not in stored_bytes(rig.run / "connector")
    network.api.refusals.clear()
    with rig.capturing(table(network, history="1d")):
        wait_for(lambda: history_in(rig), "the history", 10)
    with rig.capturing(table(network, history="1d")):
        rig.wait_until([])
    assert [post.id for post in history_in(rig)] == [earlier]
    assert sum("history of 1 account was not fetched" in notice for notice in rig.notices()) == 1


@pytest.mark.parametrize("is_earlier", [True, False])
def test_the_deletion_of_a_quoted_strangers_post_is_passed_on(is_earlier, network, rig):
    theirs = written(network, STRANGER, 99, text="regretted")
    written(network, QUIET, 1, text="see", **({"embed": quoting(theirs)} if is_earlier else {}))
    with rig.capturing(table(network, mode="unfiltered", history="1d")):
        rig.hear(QUIET)
        network.create(QUIET, text="see", **({} if is_earlier else {"embed": quoting(theirs)}))
        wait_for(lambda: len(rig.posts()) == 2, "both posts", 20)
        network.delete(theirs)
        wait_for(lambda: any('"delete"' in notice for notice in rig.notices()), "the deletion", 10)


@pytest.mark.kafka
def test_it_is_stored_and_erased_like_any_post_and_earns_nothing(network, broker, tmp_path):
    theirs = written(network, STRANGER, 99, text="a weir of regret")
    earlier = [written(network, QUIET, 2, text="weir"), written(network, QUIET, 1, REPOST, subject={"uri": theirs})]
    settings = {"keywords": ["weir"], "k": 1, "window": "1s", "discover": "topic"}
    study = write_study(tmp_path, broker, table(network, mode="unfiltered", history="1d"), **settings)
    run = RunDirectory(str(tmp_path / "run"))

    def stored():
        return {row["id"]: row for row in run.read("posts").to_pylist()} if run.has_summary() else {}

    with running("up", study):
        wait_for(lambda: run.has_summary() and run.summary().counts.windows > 1, "the stream")
        earlier.append(network.create(QUIET, text="the weir that got it chosen", createdAt=iso(now())))
        wait_for(lambda: stored().keys() == set(earlier), "the history", 60)
        assert {(row["why"], row["on_topic"]) for row in stored().values()} == {("history", True)}
        network.delete(theirs)
        wait_for(lambda: len(stored()) == 2, "the deletion", 60)
    summary = summary_of(tmp_path / "run")
    assert (summary["counts"]["history"], summary["counts"]["posts"], summary["total_reward"]) == (3, 0, 0)
    assert sum(run.read("truth")["caught"].to_pylist()) == 0
    assert files_holding(tmp_path / "run", "regret") == []
    assert "histories added 3 posts" in Page(tmp_path / "run").text
