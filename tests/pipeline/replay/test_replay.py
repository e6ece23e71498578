"""The rules of replay, checked from the outside."""

import gzip
import json
import math
import random
import re
import subprocess
import sys
import tarfile
from collections import Counter
from datetime import UTC, datetime, timedelta
from itertools import islice

import pyarrow as pa
import pyarrow.parquet as pq
import pytest

from pipeline.config.settings import ReplayOptions, Settings
from pipeline.inputs.recording import Recording, put_in_order
from pipeline.replay import launch
from pipeline.store.run import RunDirectory
from policy_state import EarshotError
from tests.bucket import PREFIX, Bucket
from tests.pipeline.studies import follow_sets, rows_of, summary_of
from tests.support import earshot, real_data

START = datetime(2024, 3, 1, tzinfo=UTC)


def post(number, author, minute, text="hello", kind="post", target=None):
    time = (START + timedelta(minutes=minute)).isoformat()
    return {"id": str(number), "author": author, "text": text, "time": time, "kind": kind, "target": target}


def chatter(count=3000):
    rng, accounts = random.Random(1), [f"a{index}" for index in range(80)]
    words = ["flood", "river", "cats", "lunch", "music", "weir", "football", "rain"]
    posts = []
    for number in range(count):
        author, target = rng.choices(accounts, [1 / rank for rank in range(1, 81)], k=2)
        kind = rng.choice(["post", "post", "repost", "reply"])
        text = " ".join(rng.sample(words, 2))
        posts.append(post(number, author, rng.uniform(0, 600), text, kind, None if kind == "post" else target))
    return posts


def save(path, posts):
    path.write_text("".join(json.dumps(item) + "\n" for item in posts))
    return path


@pytest.fixture
def replay(tmp_path):
    """Replay files, or one list of posts, in this process."""
    numbers = iter(range(100))

    def run(*inputs, reading=None, **settings):
        out = tmp_path / f"run{next(numbers)}"
        paths = [str(save(out.with_suffix(".jsonl"), item) if isinstance(item, list) else item) for item in inputs]
        settings = Settings.of(**{"keywords": ["flood"], "window": "10m", "k": 8, "policy": "cucbv"} | settings)
        launch.replay(paths, settings, ReplayOptions(**reading or {}), RunDirectory(str(out)))
        return out

    return run


def test_rewards_follow_the_five_kinds(replay):
    posts = [
        post(1, "ann", 0),
        post(2, "bob", 1),
        post(3, "ann", 10, "flood"),
        post(4, "ann", 11, "Flood!", "reply", "ann"),  # a reply to oneself is not received
        post(5, "bob", 12, "flood", "repost", "ann"),
        post(6, "cat", 13, "flood", "reply", "ann"),
        post(7, "cat", 14, "floods @flood https://flood.example", "reply", "ann"),
        post(8, "cat", 15, "flood"),  # not yet known, so not seen
        post(9, "bob", 35, "flood"),
    ]
    run = replay(posts)
    rewards = [(row["window_start"].minute, row["account"], row["reward"]) for row in rows_of(run, "exposure")]
    assert rewards == [
        (10, "ann", pytest.approx(math.tanh(0.3))),
        (10, "bob", 0),
        *[(20, account, 0) for account in ("ann", "bob", "cat")],
        (30, "ann", 0),
        (30, "bob", pytest.approx(math.tanh(0.1))),
        (30, "cat", 0),
    ]
    assert [row["id"] for row in rows_of(run, "posts")] == ["3", "4", "5", "6", "7", "9"]

    weighted = replay(posts, weights={"own_repost": 1.0, "own_post": 0.0})
    assert summary_of(weighted)["total_reward"] == pytest.approx(math.tanh(1) + math.tanh(0.2))
    assert summary_of(replay(posts, keywords=[], reward="activity"))["total_reward"] == 3


def test_novelty_pays_for_an_item_once(replay):
    link = "flood https://news.example/1"
    posts = [post(1, "ann", 0), post(2, "bob", 0), post(3, "bob", 10, link), post(4, "ann", 11, f"see {link}")]
    posts += [
        post(5, "ann", 20, link),
        post(6, "ann", 21, "flood at the weir"),
        post(7, "bob", 30, "Flood at the weir"),
    ]
    earned = [
        (row["window_start"].minute, row["account"])
        for row in rows_of(replay(posts, reward="novelty"), "exposure")
        if row["reward"]
    ]
    assert earned == [(10, "bob"), (20, "ann")]


@pytest.mark.parametrize("policy", ["hybrid", "hidden-linucb", "good-ucb"])
@pytest.mark.parametrize("sample_rate", [0, 0.1])
def test_what_a_run_could_not_see_changes_nothing(policy, sample_rate, replay, model):
    posts, settings = chatter(), {"policy": policy, "sample_rate": sample_rate, "model": model}
    original = replay(posts, **settings)
    seen = {row["id"] for row in rows_of(original, "posts")}
    assert 0 < len(seen) < 0.9 * len(posts)

    def rewritten(ids):
        return [
            item | {"text": "cats" if "flood" in item["text"] else "flood"} if item["id"] in ids else item
            for item in posts
        ]

    assert rows_of(replay(rewritten({item["id"] for item in posts} - seen), **settings), "exposure") == rows_of(
        original, "exposure"
    )
    assert follow_sets(replay(rewritten(seen), **settings)) != follow_sets(original)


@pytest.fixture(scope="module")
def model(tmp_path_factory):
    folder = tmp_path_factory.mktemp("model")
    corpus = [item | {"time": "2023-01-01T00:00:00Z"} for item in chatter()]
    earshot("train", "--corpus", save(folder / "corpus.jsonl", corpus), "--out", folder / "model")
    return str(folder / "model")


@pytest.mark.parametrize("policy", ["hybrid", "hidden-linucb"])
def test_order_batches_and_processes_change_nothing(policy, replay, model, tmp_path):
    posts, settings = chatter(), {"policy": policy, "model": model, "sample_rate": 0.05}
    original = replay(sorted(posts, key=lambda item: item["time"]), **settings)
    again = [*posts, *posts[:100], *(item | {"time": "2024-03-01T09:59:59Z"} for item in posts[100:150])]
    random.Random(2).shuffle(again)
    first, second = save(tmp_path / "a.jsonl", again[:1000]), tmp_path / "b.jsonl.gz"
    second.write_bytes(gzip.compress(save(tmp_path / "b.jsonl", again[1000:]).read_bytes()))
    for reading in ({"batch_size": 97}, {"batch_size": 500, "workers": 2}):
        run = replay(second, first, reading=reading, **settings)
        assert all(rows_of(run, table) == rows_of(original, table) for table in ("exposure", "posts", "windows"))
        assert summary_of(run)["counts"]["duplicates"] == 150
        assert summary_of(run)["total_reward"] == summary_of(original)["total_reward"]


def test_interactions_admit_a_fifth_of_k_from_visible_messages(replay, tmp_path):
    (tmp_path / "seeds.txt").write_text("a0\n")
    run = replay(chatter(), discover="interactions", seeds=str(tmp_path / "seeds.txt"), k=10)
    found = rows_of(run, "accounts")
    assert (found[0]["account"], found[0]["how"]) == ("a0", "seed")
    assert max(Counter(row["window_start"] for row in found).values()) == 2
    met = {(row["window_start"], row[role]) for row in rows_of(run, "posts") for role in ("author", "target")}
    assert all((row["window_start"] - timedelta(minutes=10), row["account"]) in met for row in found[1:])


def test_seeds_match_whatever_their_case(replay, tmp_path):
    (tmp_path / "seeds.txt").write_text("@ANN\nnobody\n")
    run = replay([post(1, "Ann", 0, "flood")], discover="interactions", seeds=str(tmp_path / "seeds.txt"))
    assert [row["author"] for row in rows_of(run, "posts")] == ["Ann"]
    assert "1 of the seeds never appear" in summary_of(run)["warnings"][-1]


def test_the_sample_shows_accounts_at_its_rate_and_earns_nothing(replay):
    posts = [item for item in chatter(6000) if item["kind"] == "post"]
    run = replay(posts, sample_rate=0.3, k=1, policy="random")
    shown = {(row["window_start"], row["author"]) for row in rows_of(run, "posts") if row["why"] == "sampled"}
    wrote = {(item["time"][:15], item["author"]) for item in posts}
    assert len(shown) / len(wrote) == pytest.approx(0.3, abs=0.04)
    assert rows_of(run, "exposure") == rows_of(replay(posts, k=1, policy="random"), "exposure")


def test_known_accounts_stay_within_their_limits(replay):
    run = replay(chatter(), known_limit=40, k=5, policy="hybrid")
    assert max(row["known"] for row in rows_of(run, "windows")[1:]) < 40 + 30  # the limit, and one window's newcomers
    assert len(rows_of(run, "accounts")) > 80  # the evicted return when they write again
    assert summary_of(replay(chatter(), max_accounts=12))["counts"]["accounts"] == 12


def test_bad_records_are_kept_with_their_place(replay, tmp_path):
    path = save(tmp_path / "posts.jsonl", [post(1, "ann", 0), post(2, "ann", 15) | {"time": "0001-01-01T00:00:00Z"}])
    path.write_text(path.read_text() + "{oops\n" + json.dumps(post(3, "ann", 15)) + "\n")
    run = replay(path)
    assert [row["place"].rpartition(":")[2].split()[-1] for row in rows_of(run, "rejected")] == ["2", "3"]
    assert summary_of(run)["counts"] | {"rejected": 2, "read": 2, "windows": 2} == summary_of(run)["counts"]


@pytest.mark.parametrize(("year", "flag"), [(2021, "since"), (2027, "until")])
def test_a_stray_date_is_named_before_anything_is_played(year, flag, tmp_path):
    posts = [*chatter(300), post("lost", "ann", 0) | {"time": f"{year}-01-01T00:00:00Z"}]
    path = str(save(tmp_path / "posts.jsonl", posts))

    def windows(**period):
        return put_in_order(Recording.open([path], ReplayOptions(**period), str(tmp_path)), 600, str(tmp_path)).windows

    with pytest.raises(
        EarshotError, match=rf"1 post lie far .* 'lost' of {year}-01-01 .* --{flag} 2024-03-01"
    ) as refusal:
        windows()
    assert len(windows(**{flag: re.search(rf"--{flag} (\S+),", str(refusal.value))[1]})) == 60
    assert len(windows(since="2020-01-01", until="2030-01-01")) > 100_000


def test_a_pilot_is_evidence_and_must_end_before_the_stream(replay, tmp_path):
    posts = [post(number, author, 10 + number, "flood") for number, author in enumerate(["ann", "bob", "cat"] * 10)]
    pilot = [post(f"p{minute}", "bob", minute, "flood") for minute in range(5)] + [post("p", "ann", 5, "cats")]
    settings = {"pilot": str(save(tmp_path / "pilot.jsonl", pilot)), "discover": "interactions", "policy": "hybrid"}
    run = replay(posts, k=1, **settings)
    assert {row["account"]: row["how"] for row in rows_of(run, "accounts")} == {"ann": "pilot", "bob": "pilot"}
    assert rows_of(run, "exposure")[0]["account"] == "bob"
    assert summary_of(run)["recall"] == len(rows_of(run, "posts")) / 30
    with pytest.raises(EarshotError, match=r"pilot overlaps.*--since 2024-03-01T00:05:01"):
        replay([post("early", "ann", 3), *posts], **settings)


def test_recall_and_the_truth_match_a_count_made_here(replay):
    posts = chatter()
    on_topic = [item for item in posts if "flood" in item["text"]]
    run = replay(posts, discover="topic", keep_matches=True, reading={"batch_size": 700})
    stored = rows_of(run, "posts")
    assert {row["id"] for row in stored if row["on_topic"]} == {item["id"] for item in on_topic}
    assert summary_of(run)["recall"] == 1
    followed = Counter(row["kind"] for row in stored if row["on_topic"] and row["why"] == "followed")
    for kind, count in Counter(item["kind"] for item in on_topic).items():
        rows = [row for row in rows_of(run, "truth") if (row["kind"], row["keyword"]) == (kind, None)]
        assert (sum(row["on_topic"] for row in rows), sum(row["caught"] for row in rows)) == (count, followed[kind])


def test_too_many_windows_are_refused_with_the_mend(replay):
    posts = [post(1, "ann", 0) | {"time": "1999-01-01T00:00:00Z"}, post(2, "ann", 0), post(3, "ann", 15)]
    with pytest.raises(EarshotError, match=r"1999-01-01 to 2024-03-01.*--since"):
        replay(posts)
    assert summary_of(replay(posts, reading={"since": "2024-01-01"}))["counts"]["outside"] == 1


def test_a_bluesky_repost_takes_its_topic_from_the_original_and_deletions_apply(replay):
    def event(did, minute, collection, key, record=None):
        commit = {
            "operation": "create" if record else "delete",
            "collection": f"app.bsky.feed.{collection}",
            "rkey": key,
        }
        time_us = int((START + timedelta(minutes=minute)).timestamp() * 1e6)
        return {
            "did": did,
            "time_us": time_us,
            "kind": "commit",
            "commit": commit | ({"record": record} if record else {}),
        }

    events = [
        event("did:plc:ann", 0, "post", "1", {"text": "flood"}),
        event("did:plc:bob", 15, "repost", "2", {"subject": {"uri": "at://did:plc:ann/app.bsky.feed.post/1"}}),
        event("did:plc:ann", 16, "post", "3", {"text": "a typo"}),
        event("did:plc:ann", 17, "post", "3"),
    ]
    run = replay(events, reading={"batch_size": 1})
    assert [(row["kind"], row["text"], row["on_topic"]) for row in rows_of(run, "posts")] == [("repost", "flood", True)]


def test_the_run_may_be_a_url(replay, tmp_path):
    path, settings = (
        save(tmp_path / "posts.jsonl", chatter()),
        Settings.of(keywords=["flood"], window="10m", k=8, policy="cucbv"),
    )
    run = RunDirectory(f"{PREFIX}runs/first")
    for overwrite in (False, True):
        launch.replay([str(path)], settings, ReplayOptions(), run, overwrite=overwrite)
    assert run.read("exposure").to_pylist() == rows_of(replay(path), "exposure")
    assert run.file("report.html") in Bucket.objects
    assert not [name for name in Bucket.objects if name.endswith(".tmp") or "scratch" in name]


def test_a_model_of_newsgroups_and_congress_drives_hidden_linucb_on_trolls(replay, tmp_path):
    congress, trolls = (tmp_path / f"{name}.parquet" for name in ("congress", "trolls"))
    for path, rows in ((congress, 8000), (trolls, 25_000)):
        pq.write_table(pq.read_table(real_data(f"streams/{path.name}")).sort_by("time").slice(0, rows), path)
    newsgroups = tmp_path / "20news-bydate.tar.gz"
    with tarfile.open(real_data(newsgroups.name)) as whole, tarfile.open(newsgroups, "w:gz", compresslevel=1) as part:
        for member in islice(filter(tarfile.TarInfo.isfile, whole), 0, None, 8):
            part.addfile(member, whole.extractfile(member))
    corpora = ["--labelled", newsgroups, "--corpus", congress]
    earshot("train", *corpora, "--out", tmp_path / "model")
    settings = {"keywords": [], "model": str(tmp_path / "model"), "topic": "politics", "window": "1h", "k": 20}
    learned, chance = (summary_of(replay(trolls, policy=name, **settings)) for name in ("hidden-linucb", "random"))
    assert learned["total_reward"] > 2 * chance["total_reward"]
    assert learned["warnings"] == []
    assert "overlaps" in summary_of(replay(congress, **settings))["warnings"][0]


def test_a_run_is_never_overwritten_unasked(tmp_path):
    command = ["replay", save(tmp_path / "posts.jsonl", chatter(200)), "--keywords", "flood", "--out"]
    assert "no part of a run" in earshot(*command, tmp_path, "--overwrite", expect=2).stderr
    earshot(*command, tmp_path / "run", "--runner", "local")
    assert "--overwrite" in earshot(*command, tmp_path / "run", expect=2).stderr
    earshot(*command[:1], tmp_path / "absent.jsonl", *command[2:], tmp_path / "run", "--overwrite", expect=2)
    own_posts = [command[0], tmp_path / "run" / "posts", *command[2:], tmp_path / "run", "--overwrite"]
    assert "lies inside" in earshot(*own_posts, expect=2).stderr
    assert summary_of(tmp_path / "run")["finished"]

    (tmp_path / "mine" / "posts").mkdir(parents=True)
    kept = save(tmp_path / "mine" / "posts" / "may.jsonl", chatter(5))
    earshot(*command, tmp_path / "mine", "--overwrite", expect=2)
    assert kept.exists()


@pytest.mark.parametrize(
    ("case", "expected"),
    [("congress-covid", 0.19), ("congress-climate", 0.10), ("trolls-election", 0.08), ("forum-essays", 0.51)],
)
def test_an_independent_scorer_finds_no_fault(case, expected, tmp_path):
    scorer = [sys.executable, real_data("../score.py")]
    cases = {name: rest for name, *rest in map(str.split, subprocess.check_output(scorer, text=True).splitlines())}
    earshot("replay", *cases[case], "--policy", "cucbv", "--out", tmp_path / "run")
    score = json.loads(subprocess.check_output([*scorer, case, tmp_path / "run"]))
    assert score["faults"] == []
    assert score["reward"] == round(summary_of(tmp_path / "run")["total_reward"], 2)
    assert score["share_of_best_fixed"] == pytest.approx(expected, abs=0.03)


def test_raw_tweets_replay(replay):
    run = replay(real_data("streams/uk-election.jsonl.zst"), keywords=["miliband", "snp"], window="100s", k=100)
    assert summary_of(run)["counts"] | {"read": 19_988, "duplicates": 12, "rejected": 0} == summary_of(run)["counts"]
    assert summary_of(run)["total_reward"] > 0
    assert pq.read_table(run / "exposure").schema.field("window_start").type == pa.timestamp("us", "UTC")
