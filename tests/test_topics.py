"""Several named topics in one study: one stream, one follow set, and a share of the slots for each."""

import json
import re
import shlex
from collections import Counter
from datetime import UTC, datetime, timedelta

import pandas as pd
import pytest
from msgspec.structs import replace

import earshot as api
from pipeline.connectors.registry import load_study
from pipeline.results.methods import repeating
from pipeline.results.protocol import protocol_of
from pipeline.results.snapshot import Snapshot
from pipeline.store.orders import file_order, read_orders
from pipeline.store.run import RunDirectory
from policy_state import EarshotError, Listener, Rules
from policy_state.accounts import hash_texts
from policy_state.feedback import Steering
from tests.pipeline.live.test_live import assert_same_run
from tests.pipeline.runs import Live, Page
from tests.pipeline.studies import edit, replay, rows_of, write_study
from tests.support import earshot
from tests.transforms.windows.test_sealed import OPENING, Job, payload, record_of, seals
from transforms.classify import embedder
from transforms.classify.spec import TopicSpec

TOPICS = '[topics.Big-Match]\nkeywords = "goal, cup"\n[topics.floods]\nkeywords-file = "words.txt"\n'
SETTINGS = {"k": 8, "window": "1h", "discover": "topic", "reward": "count"}


def write_posts(path, hours=48):
    """Twenty accounts write on football three times an hour, and three on floods once in two hours."""
    rows = []
    for hour in range(hours):
        written = [(f"fan{number}", "What a goal in the cup final") for number in range(20)] * 3
        written += [(f"warden{number}", "The river flooded the town") for number in range(3) if hour % 2]
        written += [("fan0", "The cup tie is off as the pitch is flooded"), ("cook", "Soup again")]
        time = datetime(2024, 3, 1, tzinfo=UTC) + timedelta(hours=hour)
        rows += [{"author": author, "text": text, "time": time.isoformat()} for author, text in written]
    path.write_text("\n".join(json.dumps(row | {"id": str(number)}) for number, row in enumerate(rows)))
    return path


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    folder = tmp_path_factory.mktemp("topics")
    (folder / "topics.toml").write_text(TOPICS)
    (folder / "words.txt").write_text("flood*\n")
    replay(write_posts(folder / "posts.jsonl"), folder / "run", topics=folder / "topics.toml", **SETTINGS)
    return folder


def test_each_post_lists_its_topics_and_is_on_topic_if_it_has_any(folder):
    found = {
        (tuple(row["topics"]), tuple(row["keywords"]), row["on_topic"]) for row in rows_of(folder / "run", "posts")
    }
    assert found == {
        (("Big-Match",), ("cup", "goal"), True),
        (("floods",), ("flood*",), True),
        (("Big-Match", "floods"), ("cup", "flood*"), True),
    }
    topic = api.topic(topics={"a": {"keywords": "goal"}, "b": {"keywords": ["goal", "cup"]}})
    assert topic.topics(["goal", "cup", "soup"]) == [["a", "b"], ["b"], []]
    assert topic(["goal", "cup", "soup"]).tolist() == [True, True, False]


@pytest.mark.parametrize("more", [{}, {"policy": "cucb", "stay": "3h"}])
def test_a_small_topic_does_not_starve(folder, more, tmp_path):
    def replayed(**topic):
        return api.replay(folder / "posts.jsonl", out=tmp_path / "run", **topic, **SETTINGS | more)

    def wardens_caught(run):
        assert run.exposure.groupby("window_start").size().max() == SETTINGS["k"]
        return run.posts["author"].str.startswith("warden").sum()

    # The small topic's two slots go to fan0, who is on it every hour, and to one warden, who writes 24 times.
    assert wardens_caught(replayed(topics=folder / "topics.toml") if more else api.open(folder / "run")) >= 22
    if not more:
        assert wardens_caught(replayed(keywords="goal,cup,flood*")) <= 3


def test_leaders_outlast_a_restart_and_not_an_exclusion():
    listener = Listener(Rules(k=4, policy="random"))
    listener.add([*"abcdefgh"])
    listener.note_topics({"big": {"a": 9, "b": 8}, "small": {"g": 1, "h": 2, "stranger": 5}})

    def kept():
        choice = Listener.from_bytes(listener.to_bytes()).choose(0)
        return [account for account, why in zip(choice.accounts, choice.reasons, strict=True) if why == "topic"]

    assert kept() == ["a", "h"]
    listener.steer(Steering(excluded=hash_texts(["h"]).tolist()))
    assert kept() == ["a", "g"]
    assert listener.leaders.accounts() == {"a", "b", "g"}
    listener.note_topics({"big": {}, "small": {"c": 1}}, seconds=86400)
    assert kept() == ["a", "c"]


def test_every_command_shows_or_selects_each(folder, tmp_path):
    run, posts = folder / "run", rows_of(folder / "run", "posts")
    counts = Counter(name for row in posts for name in row["topics"])
    assert json.loads(earshot("status", run, "--json").stdout)["topics"] == counts
    assert f"{counts['floods']} on floods" in earshot("status", run).stdout
    assert api.open(run).summary["counts"]["on_topic_in_stream"] == 48 * 61 + 24 * 3

    page = Page(run).text
    assert f"{counts['floods']} posts on floods" in page
    assert re.search(f"By topic.* floods {counts['floods']} {48 + 24 * 3} ", page)
    assert "on “Big-Match” (matching “goal” or “cup”) or “floods” (matching “flood*”)" in page

    ranked = json.loads(earshot("sources", run, "--only", "floods", "--json").stdout)
    by_author = Counter(row["author"] for row in posts if "floods" in row["topics"])
    assert {row["account"]: row["on_topic"] for row in ranked if row["on_topic"]} == by_author

    earshot("export", run, "--only", "floods", "--out", tmp_path / "floods.csv")
    assert Counter(pd.read_csv(tmp_path / "floods.csv")["author"]) == by_author
    assert "The topics are: Big-Match, floods." in earshot("sources", run, "--only", "fire", expect=2).stderr

    preview = ["preview", folder / "posts.jsonl", "--topics", folder / "topics.toml"]
    assert re.match(r"(?s)On topic: 3,000 .*\nBig-Match: 2,928 .*\nfloods: 120 ", earshot(*preview).stdout)
    assert earshot(*preview, "--only", "floods").stdout.startswith("On topic: 120 ")


def test_an_export_keeps_its_topics_and_that_a_model_judged_one(tmp_path):
    (tmp_path / "mine.py").write_text("score = lambda texts: ['flood' in text for text in texts]\n")
    topics = {"football": {"keywords": "goal"}, "floods": {"scorer": f"{tmp_path}/mine.py:score"}}
    run = api.replay(write_posts(tmp_path / "posts.jsonl", 4), out=tmp_path / "run", topics=topics, **SETTINGS).path
    earshot("export", run, "--format", "parquet", "--out", shared := tmp_path / "shared")
    assert earshot("sources", shared, "--only", "floods").stdout == earshot("sources", run, "--only", "floods").stdout
    for each in (run, shared):
        assert re.search(r"(?s)\d on floods.* of the posts that the model accepted", earshot("status", each).stdout)
    assert "Caught against accepted" in Page(shared).text


def test_the_command_in_the_note_plays_it_again(folder):
    [command] = repeating(protocol_of(Snapshot.of(RunDirectory(str(folder / "run")))))
    earshot(*shlex.split(command)[1:], cwd=folder)
    assert rows_of(folder / "again", "posts") == rows_of(folder / "run", "posts")


@pytest.mark.parametrize(
    ("settings", "message"),
    [
        ({"topics": {"a": {"keywords": "x"}}, "keywords": "y"}, "belongs under one of the names"),
        ({"topics": {"a": {}}}, "The topic a needs keywords"),
        ({"topics": {"a": "flood"}}, "topics.a must be a table"),
        ({"topics": {"a": {"keyword": "x"}}}, "The topic a: .*Did you mean `keywords`"),
        ({"topics": {"a": {"keywords": "@nasa"}}}, "The topic a: .*can never match"),
        ({"topics": {"=a": {"keywords": "x"}}}, "needs a name"),
        ({"topics": "absent.toml"}, "no file of topics"),
    ],
)
def test_bad_topics_are_explained(settings, message):
    with pytest.raises(EarshotError, match=message):
        api.topic(**settings)


def test_amend_adds_a_topic(tmp_path):
    live = Live(tmp_path, match="loose").window()
    (tmp_path / "words.txt").write_text("flood*\n")
    edit(live.study, 'keywords = ["climate"]\n', "")
    edit(live.study, "[source]", f"{TOPICS}match = 'exact'\n[source]")
    assert [each.match for each in load_study(str(live.study)).topic.topics.values()] == ["loose", "exact"]
    earshot("amend", live.study)
    [order] = read_orders(live.run.path).values()
    (tmp_path / "words.txt").unlink()

    job, order = Job(tmp_path / "job", topic=TopicSpec(keywords=["climate"])), replace(order, window=0, changes={})
    file_order(job.run, order)
    job.feed([record_of(order), *OPENING, payload(0, 0, text="floods"), *seals(0, 1)])
    assert [row["topics"] for row in job.rows("posts")] == [["floods"]]
    assert "topics" in [row["setting"] for row in job.rows("amendments")]

    edit(live.study, "match = 'exact'", "k = 4")
    assert "[topics.floods]: move `k` up" in earshot("amend", live.study, expect=2).stderr


def test_topics_share_each_posts_embedding(monkeypatch):
    pytest.importorskip("onnxruntime", reason="needs the embeddings extra")
    topic = api.topic(
        topics={
            "strict": {"describe": "Lakes and rivers", "threshold": 0.9},
            "rivers": {"describe": "Rivers and lakes"},
        }
    )
    model, read = embedder.load_embedder(TopicSpec().embedding_model), []
    for part in (model.fast, model._encoder):
        monkeypatch.setattr(part, "_compute", lambda text, compute=part._compute: read.append(text) or compute(text))
    assert topic.topics(["We walked along the canal to the old mill"]) == [["rivers"]]
    assert len(read) == 2  # once by each model


@pytest.mark.kafka
def test_with_two_topics_one_of_them_scored_live_equals_replay(broker, folder, tmp_path):
    pytest.importorskip("onnxruntime", reason="needs the embeddings extra")
    study = write_study(tmp_path, broker, {"type": "recording", "files": [folder / "posts.jsonl"]}, **SETTINGS)
    edit(study, "[source]", '[topics.football]\nkeywords = ["goal"]\n[topics.floods]\ndescribe = "Floods"\n[source]')
    earshot("up", study)
    assert_same_run(tmp_path / "run", replay(folder / "posts.jsonl", tmp_path / "replayed", topics=study, **SETTINGS))
    posts = rows_of(tmp_path / "run", "posts")
    assert any(row["topics"] == ["floods"] and row["score"] > 0.3 for row in posts)
    assert "topic" in {row["reason"] for row in rows_of(tmp_path / "run", "exposure")}
    assert "“floods” was scored by" in Page(tmp_path / "run").text
