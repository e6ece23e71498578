"""The names and labels that the Bluesky source fetches beside the stream."""

from itertools import pairwise

import msgspec
import pytest

from pipeline.connectors import bluesky
from pipeline.connectors.bluesky.fetchers import ProfileFetcher
from pipeline.store.orders import read_orders
from tests.pipeline.connectors.appview import HIDDEN
from tests.pipeline.connectors.bluesky.support import QUIET, STRANGER, A, B, C, D, table
from tests.pipeline.connectors.jetstream import did, quoting
from tests.pipeline.connectors.rig import Rig, also_through_up
from tests.pipeline.runs import Live, post, profile, watch
from tests.pipeline.studies import wait_for
from transforms.parse.records import parse_record
from transforms.posts import Profile


def profiles_in(rig):
    items = (item for notice in rig.notices() if '"profile"' in notice for item in parse_record(notice.encode()))
    return [item._replace(fetched=None) for item in items]


def test_profiles_are_fetched_once_and_in_batches(network, rig):
    crowd = [network.api.add_account(did(f"crowd{number}")) for number in range(60)]
    network.api.add_account(QUIET, "quiet.example.org", displayName="Quiet", description="Rivers", followersCount=7)
    network.api.add_account(STRANGER, "handle.invalid")
    network.api.labels[QUIET] = [HIDDEN]
    network.api.statuses[crowd[0]] = "deactivated"
    with rig.capturing(table(network)):
        rig.hear(QUIET, *crowd)
        rig.hear(QUIET, STRANGER)
        wait_for(lambda: len(profiles_in(rig)) == 61, "the profiles", 20)
    assert [len(batch) for batch in network.api.asked("getProfiles")] == [25, 25, 11, 1]
    assert Profile(QUIET, "quiet.example.org", "Quiet", "Rivers", 7, [HIDDEN]) in profiles_in(rig)
    assert Profile(STRANGER, None, None, None, 0, []) in profiles_in(rig)


@pytest.mark.parametrize("failure", [429, pytest.param(502, marks=also_through_up), "hang"])
def test_capture_goes_on_without_the_profile_service_and_names_arrive_later(failure, network, rig):
    network.api.refusals["*"], network.api.reset_seconds = failure, 1
    with rig.capturing(table(network)):
        rig.hear(A)
        rig.hear(B)
        assert not profiles_in(rig)
        network.api.refusals.clear()
        wait_for(lambda: len(profiles_in(rig)) == 2, "the names", 30)
    rig.assert_true(network.published)
    assert not rig.failures()
    assert {profile.handle for profile in profiles_in(rig)} == {"heron.example.org", "otter.example.org"}
    if failure == 429:
        assert all(later.time - earlier.time >= 1 for earlier, later in pairwise(network.api.calls))


@pytest.mark.parametrize("keep_matches", [True, False])
def test_everyone_in_a_stored_post_is_asked_about_and_nobody_else(keep_matches, network, tmp_path):
    rig = Rig(tmp_path, keywords=["weir"], discover="topic", keep_matches=keep_matches)
    replier, quoted, passer_by = (network.api.add_account(did(name)) for name in ("replier", "quoted", "passerby"))
    network.api.add_account(STRANGER, description="About me")
    network.api.labels[STRANGER] = [HIDDEN]
    with rig.capturing(table(network, mode="unfiltered", follow_hidden=False)):
        rig.hear(network.api.add_account(QUIET))
        network.create(passer_by, text="lunch")
        network.create(STRANGER, text="the weir")
        own = network.create(QUIET, text="see", embed=quoting(network.create(quoted, text="old news")))
        network.create(replier, text="yes", reply={"root": {"uri": own}, "parent": {"uri": own}})
        wait_for(lambda: replier in [each.account for each in profiles_in(rig)], "the profiles", 20)
    expected = {QUIET, replier, quoted, *([STRANGER] if keep_matches else [])}
    assert {account for batch in network.api.asked("getProfiles") for account in batch} == expected
    assert keep_matches == (Profile(STRANGER, "stranger.example.org", None, None, 0, [HIDDEN]) in profiles_in(rig))
    assert not read_orders(str(rig.run))  # it is excluded only if it is ever chosen


def test_a_restart_fetches_the_names_that_were_still_missing(network, tmp_path):
    live = Live(tmp_path, [A, B]).window([post("1", C)], [watch(A), watch(B)], profiles=[profile(A, "heron")])
    settings = msgspec.convert(table(network), bluesky.BlueskySettings)
    network.api.add_account(B)
    with settings.asking() as appview:
        fetcher = ProfileFetcher(settings, live.run, appview)
        fetcher.start()
        wait_for(lambda: fetcher.fetched, "the name", 20)
        fetcher.stopping.set()
    assert network.api.asked("getProfiles") == [sorted([B, C])]


@pytest.mark.parametrize("mode", ["filtered", pytest.param("unfiltered", marks=also_through_up)])
def test_a_study_can_leave_hidden_accounts_alone(mode, network, rig):
    network.api.labels = {B: [HIDDEN], D: [HIDDEN]}
    with rig.capturing(table(network, mode=mode, follow_hidden=False)):
        rig.follow(A, B)
        rig.wait_until([A])
        assert not rig.failures()
        network.api.refusals["*"] = 503
        rig.follow(A, C, D)
        rig.wait_for_gap("2 accounts unheard until a profile shows")
        network.api.refusals.clear()
        rig.wait_until([A, C])
    rig.assert_true(network.published)
    assert len(rig.spans()[A]) == 1
    assert {post.author for post, _ in rig.posts()} == {A, C}
    assert not any({B, D} & subscriber.dids for subscriber in network.subscriptions())
    orders = read_orders(str(rig.run)).values()
    assert [(order.action, order.accounts) for order in orders] == [("exclude", [B]), ("exclude", [D])]
