"""Accounts are shown by name, ranked fairly, and left out or hidden wherever they must be."""

import json
import re
from contextlib import closing
from itertools import islice

import msgspec
import numpy as np
import pandas as pd
import pyarrow as pa
import pytest

import earshot
from pipeline.broker import clients
from pipeline.broker.topics import ensure_topics
from pipeline.connectors.registry import links_for
from pipeline.results import watching
from pipeline.results.lookup import open_run
from pipeline.results.profiles import Profiles
from pipeline.results.pseudonyms import KEY_VARIABLE, Pseudonyms
from pipeline.results.ranking import with_rates
from pipeline.store.tables import TABLES
from tests.pipeline.runs import FIRST, Live, Page, at, command, gap, post, profile, watch
from tests.pipeline.studies import topics_of
from transforms.posts import NOT_IN_PUBLIC
from transforms.windows.wire import Control, RecordKey

HERON, OTTER, SHY, NAMELESS = (f"did:plc:{name}" for name in ("heron", "otter", "vole", "reed"))
KEY = "a key that is long enough"


def uri(account, key):
    return f"at://{account}/app.bsky.feed.post/{key}"


@pytest.fixture(scope="module")
def live(tmp_path_factory):
    made = Live(tmp_path_factory.mktemp("sources"), [HERON, OTTER, SHY, NAMELESS], k=4)
    thread = {"parent": uri(SHY, 1), "root": uri(SHY, 1), "quoted": uri(SHY, 1), "attached": "whispered"}
    posts = [
        post(uri(SHY, 1), SHY, "whispered"),
        post(uri(HERON, 1), HERON, "ask @otter.example.org", links=["https://heron.example.org/a"], hashtags=["weir"]),
        post(
            f"at://{OTTER}/app.bsky.feed.repost/1", OTTER, "whispered", kind="repost", target=SHY, original=uri(SHY, 1)
        ),
        post(uri(OTTER, 2), OTTER, "well said, @vole.example.org", kind="reply", target=SHY, raw=SHY, **thread),
    ]
    profiles = [
        profile(HERON, "egret.example.org"),
        profile(OTTER, "otter.example.org", name="<b>Otter</b> News", description="By @heron.example.org"),
        profile(SHY, "vole.example.org", name="Ratty", labels=[NOT_IN_PUBLIC]),
        profile(NAMELESS, "handle.invalid"),
        profile("did:plc:stranger", "stranger.example.org"),
    ]
    steady = [watch(HERON, 0.1, messages=2, on_topic=1), watch(SHY, 0.2, messages=2, on_topic=2), watch(NAMELESS)]
    lucky = watch(OTTER, 0.3, messages=3, on_topic=3)
    made.window(posts, [*steady, lucky], profiles=profiles, gaps=[gap(0, 0, 1, f"{SHY} was refused")])
    later = [
        profile(HERON, "heron.example.org", name="Heron Watch", followers=1234, fetched=at(1)),
        profile(SHY, "vole.example.org", labels=None, fetched=at(1)),
    ]
    made.window([], steady, profiles=later)
    for _ in range(18):
        made.window([], steady)
    command("steer", made.path, "--pin", SHY)
    return made.window([], steady, final=True)


def exported(live, folder, *flags):
    command("export", live.path, "--out", folder, *flags)
    return "".join(path.read_text() for path in folder.iterdir()).lower()


def test_a_steady_source_outranks_one_lucky_window(live):
    ranked = json.loads(command("sources", live.path, "--json"))
    assert [(row["handle"], row["hours"], row["per_hour"]) for row in ranked] == [
        ("heron.example.org", 5.25, 4),
        ("otter.example.org", 0.25, 12),
        (None, 5.25, 0),
    ]
    # With one post in a window, this is the exact Poisson interval for 21 events, and for none.
    assert [ranked[0]["low"] * 5.25, ranked[0]["high"] * 5.25] == pytest.approx([13.00, 32.10], abs=0.01)
    assert [ranked[2]["low"], ranked[2]["high"] * 5.25] == pytest.approx([0, 3.69], abs=0.01)
    assert f"@heron.example.org  Heron Watch  https://bsky.app/profile/{HERON}" in command("sources", live.path)


@pytest.mark.parametrize("windows", [10, 300])
def test_the_rates_interval_covers_bursts(windows):
    rng = np.random.default_rng(0)
    counts = (rng.random((2000, windows)) < 0.1) * rng.geometric(1 / 3, (2000, windows))
    sums = {"seconds": np.full(2000, 3600.0 * windows), "on_topic": counts.sum(1), "squares": (counts**2).sum(1)}
    rates = with_rates(pa.table(sums)).to_pandas()
    assert ((rates["low"] <= 0.3) & (rates["high"] >= 0.3)).mean() >= 0.94


def test_the_report_links_handles_and_posts(live):
    page = Page(live.path)
    assert {f"https://bsky.app/profile/{HERON}", f"https://bsky.app/profile/{HERON}/post/1"} <= page.links
    assert "@heron.example.org Heron Watch · 1,234 followers" in page.text
    assert "<b>Otter</b> News" in page.text
    assert NAMELESS in page.text


@pytest.mark.parametrize(
    ("account", "on_x", "url"),
    [
        ("12", True, "https://x.com/i/user/12"),
        ("jack", True, "https://x.com/jack"),
        ("12", False, None),
        ('did:plc:a"><script>', False, None),
        ("javascript:alert(1)", True, None),
        ("did:plc:a\n", False, None),
    ],
)
def test_only_a_well_formed_id_becomes_a_link(account, on_x, url):
    assert (
        Profiles(TABLES["profiles"].empty_table(), {}, links_for("x" if on_x else None, [])).named([account])[0].url
        == url
    )


def test_why_and_status_know_accounts_by_handle(live):
    for typed in ("@Heron.example.org", "egret.example.org", f"https://bsky.app/profile/{HERON}"):
        said = command("why", live.path, typed)
        assert said.startswith(f"@heron.example.org ({HERON}) is in the last follow set")
    assert "4.0 an hour (2.5 to 6.1), over 5 h 15 min" in said
    assert "asks not to be shown in public" in command("why", live.path, "vole.example.org")
    assert "  @heron.example.org  Heron Watch" in command("status", live.path, "--following")
    following = json.loads(command("status", live.path, "--following", "--json"))["following"]["accounts"]
    assert {each["account"]: each["withheld"] for each in following} == {HERON: False, SHY: True, NAMELESS: False}


def test_profiles_has_one_row_for_each_account_followed(live, tmp_path):
    command("export", live.path, "--table", "profiles", "--include-withheld", "--out", tmp_path / "profiles.csv")
    rows = pd.read_csv(tmp_path / "profiles.csv").set_index("account")
    assert sorted(rows.index) == sorted([HERON, OTTER, SHY, NAMELESS])
    assert rows.loc[HERON, ["handle", "followers", "withheld"]].tolist() == ["heron.example.org", 1234, False]
    assert (json.loads(rows.loc[SHY, "labels"]), rows.loc[SHY, "withheld"]) == ([NOT_IN_PUBLIC], True)


def test_an_account_that_asks_not_to_be_shown_is_not_named_or_quoted(live):
    page = Page(live.path)
    assert not re.search("vole|ratty|whispered", page.source + command("sources", live.path), re.IGNORECASE)
    assert "[withheld] It asks not to be shown in public. 8.0 an hour" in page.text


def test_leaving_it_out_skips_no_rank(live, tmp_path):
    everyone = json.loads(command("sources", live.path, "--json", "--include-withheld"))
    assert [(row["rank"], row["account"]) for row in everyone] == list(enumerate([SHY, HERON, OTTER, NAMELESS], 1))
    command("export", live.path, "--table", "sources", "--out", tmp_path / "sources.csv")
    printed = pd.DataFrame(json.loads(command("sources", live.path, "--json")))
    for shown in (printed, pd.read_csv(tmp_path / "sources.csv"), earshot.open(live.path).sources):
        assert shown[["rank", "account"]].to_numpy().tolist() == [[1, HERON], [2, OTTER], [3, NAMELESS]]


@pytest.mark.parametrize("form", ["csv", "jsonl", "ids", "graphml"])
def test_it_is_exported_only_when_asked_for(live, form, tmp_path):
    everything = exported(live, tmp_path / "usual", "--format", form)
    assert not re.findall(".{0,40}(?:vole|ratty|whispered)", everything)
    assert OTTER in everything
    assert SHY in exported(live, tmp_path / "all", "--format", form, "--include-withheld")


@pytest.mark.parametrize("form", ["csv", "jsonl", "graphml"])
def test_pseudonyms_cover_profiles_and_every_column(live, form, tmp_path, monkeypatch):
    monkeypatch.setenv(KEY_VARIABLE, KEY)
    everything = exported(live, tmp_path, "--format", form, "--pseudonyms", "--include-withheld")
    assert not re.findall(r"heron|egret|otter|vole|ratty|did:plc|bsky\.app|\b1234\b", everything)
    if form == "jsonl":
        posts, codes = pd.read_json(tmp_path / "posts.jsonl", lines=True), Pseudonyms(KEY.encode(), set())
        assert posts["text"][1] == f"ask @{codes.account(OTTER)}"
        assert posts["parent"][3] == posts["root"][3] == posts["quoted"][3] == posts["id"][0]
        assert posts["hashtags"].tolist() == [None, ["weir"], None, None]


def test_tail_ends_with_a_finished_run(live):
    said = command("tail", live.path, "-n", 3).splitlines()
    assert said[0] == "2027-01-15 08:00:01 * @heron.example.org: ask @otter.example.org"
    assert len(said) == 3


@pytest.mark.kafka
def test_a_running_study_is_seen_before_its_window_ends(broker, tmp_path):
    live = Live(tmp_path, ["a"], broker=broker).window([post("stored", "a")], [watch("a")])
    command("forget", live.path, "shrew")
    topics = topics_of(live.study)
    ensure_topics(broker, topics)
    arriving = [
        ("1", "b", "lunch", "followed"),
        ("2", "shrew", "climate", "followed"),
        ("3", "c", "climate", "matched"),
    ]
    with closing(clients.producer(broker)) as writer:
        chosen = Control(run=live.run.summary().name, window=FIRST + 1, accounts=["b", "shrew"])
        writer.send(topics.control, msgspec.json.encode(chosen), b"set")
        for serial, (id, author, text, why) in enumerate([*arriving, ("4", "b", "the climate", "followed")]):
            key = RecordKey(type="payload", window=FIRST + 1, serial=serial, why=why, time=0)
            record = {"id": id, "author": author, "text": text, "time": at(1, serial).isoformat()}
            writer.send(topics.posts, json.dumps(record).encode(), msgspec.json.encode(key), partition=0)
        writer.flush()

    following = json.loads(command("status", live.path, "--following", "--json"))["following"]
    assert [each["account"] for each in following["accounts"]] == ["b"]
    with closing(watching.captured(open_run(str(live.study)), 5, on_topic=False)) as posts:
        assert [(each.id, each.on_topic) for each in islice(posts, 3)] == [("stored", True), ("1", False), ("4", True)]
        live.window([post("1", "b"), post("4", "b"), post("5", "b")], [watch("b")], final=True)
        assert [each.id for each in posts] == ["5"]


def test_tail_gives_each_new_post_once_and_late_ones_too(tmp_path, monkeypatch):
    live = Live(tmp_path, ["a"]).window([post("old", "a"), post("last", "a")], [watch("a")])
    steps = iter(
        [
            lambda: live.window([post("new", "a"), post("aside", "a", on_topic=False)], [watch("a")]),
            lambda: None,
            lambda: live.window([post("late", "a", why="late", window_start=at(0))], [watch("a")], final=True),
        ]
    )
    monkeypatch.setattr(watching, "sleep", lambda _: next(steps)())
    assert [each.id for each in watching.captured(open_run(str(live.path)), 1, on_topic=True)] == [
        "last",
        "new",
        "late",
    ]
