"""What the capture loop lets into the log, whatever the source."""

import json
import threading

import pytest

from pipeline.config.settings import Settings
from pipeline.connectors.capture import Capture
from pipeline.connectors.source import Finished, Interrupted, Payload, Source, Tick, Watching, accounts_of
from pipeline.connectors.topics import Tail
from pipeline.live.preparation import set_in_force
from tests.pipeline import runs
from tests.pipeline.connectors.rig import Sealed, context_in, stored_bytes
from tests.transforms import test_conditions as conditions
from transforms.parse.platforms.canonical import as_record
from transforms.posts import MICROSECONDS, Deletion, Post
from transforms.windows.wire import MAX_PAYLOAD_BYTES, Control, Seal, Watched

HOUR = 3600 * MICROSECONDS
START = 20_000 * 24 * HOUR  # a midnight


def post(id, author, hour, text="lunch", **more):
    item = Post(id, author, text, START + round(hour * HOUR), **more)
    return Payload(item.time, as_record(item), accounts_of(item))


def deletion(id, author, hour):
    return Payload(START + round(hour * HOUR), as_record(Deletion(id, author)), subject=author)


class Script(Source):
    sees_everyone = True

    def __init__(self, payloads, start, end):
        self.batches = [[Tick(start)], [Watching(start, frozenset(["ann"])), *payloads, Finished(end)]]

    def poll(self, timeout):
        return self.batches.pop(0)

    def follow(self, accounts):
        pass


class Log(Sealed):
    """Stands where both topics would. The follow set is always ann."""

    max_payload_bytes, count = MAX_PAYLOAD_BYTES, 0
    newest = Control(run="study", window=0, accounts=["ann"])

    def __init__(self, folder, window="1h", **settings):
        super().__init__([])
        self.folder, self.records = folder, []
        self.settings = Settings.of(window=window, keywords=["flood"], **settings)

    def capture(self, payloads, since, until, unsealed=()):
        last, seconds = self.seals[-1] if self.seals else None, self.settings.rules.window_seconds
        self.tail = Tail(last, [], len(unsealed), 0, [payload.time for payload in unsealed])
        resume_at = last and (last.window + 1) * seconds * MICROSECONDS
        context = context_in(self.folder, resume_at=resume_at, rules=self.settings.rules)
        source = Script(payloads, START + round(since * HOUR), START + until * HOUR)
        Capture(self.settings, context, source, self, self).run(threading.Event())
        return self

    def sent(self):
        return {json.loads(raw)["id"]: key["why"] for key, raw in self.records if key["why"] != "notice"}

    def hours_watched(self):
        return [tuple(round((moment - START) / HOUR, 3) for moment in span) for span in self.spans()["ann"]]

    def poll(self, timeout):
        pass

    def write(self, value, **key):
        self.records.append((key, value))

    def seal(self, **fields):
        self.seals.append(Seal(partitions=1, sealed_at=0, **fields))


@pytest.mark.parametrize(("hears", "expected"), [("all", ["own", "received"]), ("own", ["own"])])
def test_a_study_that_hears_only_its_own_accounts_gets_no_replies(hears, expected, tmp_path):
    posts = [post("own", "ann", 0.1), post("received", "bob", 0.2, kind="reply", target="ann"), post("x", "bob", 0.3)]
    assert list(Log(tmp_path, hears=hears).capture(posts, 0, 1).sent()) == expected


def test_only_matches_and_the_panels_posts_leave_the_connector(tmp_path):
    log = Log(tmp_path, discover="topic").capture(
        [
            post("panel", "ann", 0.1),
            post("match", "bob", 0.2, "a flood"),
            post("card", "cat", 0.3, attached="Flood destroys 200 homes"),
            post("private", "stranger", 0.4),
            post("repost", "dan", 1.1, "", kind="repost", target="bob", original="match"),
            post("quote", "eve", 1.2, "look", quoted="match"),
            post("idle", "stranger", 1.3, "", kind="repost", target="ann2", original="private"),
        ],
        since=0,
        until=2,
    )
    assert log.sent() == {"panel": "followed"} | dict.fromkeys(["match", "card", "repost", "quote"], "matched")
    assert [key["text"] or key["attached"] for key, _ in log.records[-2:]] == ["a flood", "a flood"]

    log.records.clear()
    log.capture([deletion("match", "bob", 2.1), deletion("private", "stranger", 2.2)], since=2, until=3)
    assert [raw for _, raw in log.records] == [deletion("match", "bob", 0).raw]
    assert b"bob" not in stored_bytes(tmp_path)


def test_delivery_stops_with_the_budget_until_midnight_and_matches_go_on(tmp_path):
    hours = {"1": 1, "2": 20, "over": 21, "3": 24, "4": 26}
    posts = [post(id, "ann", hour) for id, hour in hours.items()]
    posts.insert(3, post("match", "ann", 22, "flood"))
    log = Log(tmp_path, window="2d", daily_posts=2, discover="topic").capture(posts, 0, 48)
    assert log.sent() == dict.fromkeys("1234", "followed") | {"match": "matched"}
    assert log.hours_watched() == [(0, 20), (24, 26)]
    assert log.failures() == {"the daily budget of 2 posts is spent"}


@pytest.mark.parametrize("paused", [False, True])
def test_a_sources_own_pause_is_no_fault_whatever_its_words(paused, tmp_path):
    log, source, troubles = Log(tmp_path), Script([], START, START), []
    log.tail = Tail(None, [], 0, 0)
    source.batches = [[Interrupted(START, "the quota is used up", paused)], [Finished(START + HOUR)]]
    context = context_in(tmp_path, rules=log.settings.rules)
    Capture(log.settings, context, source, log, log, after_poll=troubles.append).run(threading.Event())
    assert [gap.paused for gap in log.gaps("quota")] == [paused]
    assert troubles == [None if paused else "the quota is used up"]


def test_the_budget_holds_across_restarts(tmp_path):
    log = Log(tmp_path, daily_posts=3).capture([post("1", "ann", 0.5)], 0, 1)
    log.capture([post(id, "ann", 1.5) for id in "234"], 1, 2)
    log.capture([post("5", "ann", 2.5), post("6", "ann", 24.5)], 2, 25)
    assert list(log.sent()) == list("1236")
    assert log.hours_watched() == [(0, 1.5), (24, 25)]


@pytest.mark.parametrize(("since", "expected"), [(1, ["1", "2", "3"]), (1.4, ["3"])])
def test_what_a_killed_connector_wrote_is_paid_for_once(since, expected, tmp_path):
    """The source either repeats those posts, or takes up after them."""
    posts = [post(str(number), "ann", 1 + number / 6) for number in (1, 2, 3, 4)]
    offered = [payload for payload in posts if payload.time >= START + since * HOUR]
    log = Log(tmp_path, daily_posts=3).capture([], 0, 1).capture(offered, since, 2, unsealed=posts[:2])
    assert list(log.sent()) == expected
    assert log.seals[-1].delivered == 3


@pytest.mark.parametrize("keep", [False, True])
def test_a_late_post_keeps_the_reason_for_which_it_came(keep, tmp_path):
    posts = [post("now", "ann", 1.5), post("followed", "ann", 0.5), post("matched", "eve", 0.5, "flood")]
    log = Log(tmp_path, discover="topic", keep_matches=keep).capture(posts, 0, 2)
    assert log.sent() == {"now": "followed", "followed": "followed", "matched": "matched"}
    assert [key["late"] for key, _ in log.records] == [False, True, True]


@pytest.mark.parametrize("hears", ["all", "own"])
@pytest.mark.parametrize("unit", ["account", "message"])
def test_the_connector_passes_on_what_a_replay_hears(hears, unit, tmp_path):
    rules = {"hears": hears, "sample_unit": unit, "sample_rate": 0.1, "daily_posts": 40, "k": 1, "newcomers": 0}
    posts = [conditions.post(0, "ann"), *conditions.stream(accounts=10)]
    posts = [each._replace(author=each.author.replace("u0", "ann"), target=each.target and "ann") for each in posts]
    windows = conditions.played(conditions.opened(["ann"], window_seconds=5 * 3600, policy="cucb", **rules), posts, 12)
    payloads = [Payload(each.time, as_record(each), accounts_of(each)) for each in posts]
    log = Log(tmp_path, window="5h", discover="interactions", **rules).capture(payloads, 0, 60)
    assert log.sent() == {
        posts[position].id: "followed" if is_followed else "sampled"
        for window in windows
        for position, is_followed in zip(window.visible, window.is_followed, strict=True)
    }
    assert len(log.sent()) == 3 * 40
    shows = context_in(tmp_path, rules=log.settings.rules).shows
    first = [each.id for each in posts if shows(accounts_of(each), each.time, frozenset(["ann"]), each.id)][:40]
    assert first == list(log.sent())[:40]
    watched = [sum(end - start for group in seal.watched for start, end in group.spans) for seal in log.seals[1:]]
    assert [length / MICROSECONDS for length in watched] == [window.seconds for window in windows]


def test_the_run_tells_the_set_in_force_if_the_last_seal_names_nobody(tmp_path):
    live = runs.Live(tmp_path).window([], [runs.watch("ann")])
    live.window([], [runs.watch("bob"), runs.watch("ann", reason="previous")])

    def in_force(window, *watched):
        return set_in_force(
            live.run, Seal(window=window, window_seconds=900, partitions=1, sealed_at=0, watched=watched)
        )

    assert in_force(runs.FIRST + 1) == {"bob"}
    assert in_force(runs.FIRST + 1, Watched(["cy"], [(0, 1)])) == {"cy"}
    assert in_force(runs.FIRST + 2) == set()


def test_a_source_that_says_nothing_does_not_keep_the_connector_from_stopping(tmp_path):
    log, source, stop = Log(tmp_path), Script([], START, START), threading.Event()
    log.tail, source.batches = Tail(None, [], 0, 0), [[]] * 3
    stop.set()
    context = context_in(tmp_path, rules=log.settings.rules)
    Capture(log.settings, context, source, log, log).run(stop)
    assert not log.seals


def test_a_post_that_its_source_has_read_is_not_read_again(tmp_path, monkeypatch):
    payload = post("match", "eve", 0.5, "flood")
    payload = payload._replace(post=payload.items()[0])
    monkeypatch.delattr("pipeline.connectors.source.parse_record")
    assert Log(tmp_path, discover="topic").capture([payload], 0, 1).sent() == {"match": "matched"}
