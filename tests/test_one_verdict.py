"""A post is on topic or not alike in a notebook, a preview, a pipeline of one's own, the connector, replay and live."""

import json
from pathlib import Path

import apache_beam as beam
import msgspec
import pandas as pd
import pytest

import earshot
from pipeline.connectors.searching import Matcher
from pipeline.connectors.source import Payload
from tests import support
from tests.transforms.windows.test_sealed import OPENING, Job, payload, seals
from transforms.beam import ClassifyPosts, ParsePosts
from transforms.classify.analyser import load_analyser
from transforms.classify.spec import TopicSpec

FLOOD, SOUP = "The river burst its banks and a flood covers the town", "This soup needs more salt and pepper"
LOOK = "Look at this"
POSTS = [
    {"id": id_, "author": "ann", "time": "2024-03-01T12:20:00Z"} | fields
    for id_, fields in {
        "text": {"text": FLOOD},
        "card": {"text": LOOK, "attached": FLOOD},
        "link": {"text": LOOK, "links": ["https://floods.example/flood"]},
        "other": {"text": SOUP},
        "other card": {"text": LOOK, "attached": SOUP},
    }.items()
]
LINES = [json.dumps(post) for post in POSTS]
KINDS = {
    "keywords": ({"keywords": ["flood", "floods.example"]}, {"text", "card", "link"}),
    "scorer": ({"scorer": "mine.py:score"}, {"text", "card", "link"}),
    "sieved scorer": ({"keywords": ["river", "soup"], "scorer": "mine.py:score"}, {"text", "card"}),
    "trained": ({"model": "model.npz", "topic": "yes"}, {"text", "card"}),
    "description": ({"describe": "Floods and rivers"}, {"text", "card"}),
    "examples": ({"examples": "examples.csv"}, {"text", "card"}),
}


def write_scorer(word):
    Path("mine.py").write_text(f"score = lambda texts: [{word!r} in text for text in texts]\n")


def classified(settings):
    """By `ClassifyPosts`."""
    with beam.Pipeline("FnApiRunner") as pipeline:
        blocks = (pipeline | beam.Create(LINES) | ParsePosts()).posts | ClassifyPosts(**settings)
        ids = blocks | beam.FlatMap(lambda block: block.filter(block["on_topic"])["id"].to_pylist())
        _ = ids | beam.io.WriteToText("classified", shard_name_template="")
    return set(Path("classified").read_text().splitlines())


@pytest.fixture(autouse=True)
def folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    Path("posts.jsonl").write_text("\n".join(LINES))
    write_scorer("flood")
    yes = ["A flood hit the valley", "The river is over its banks", "Flood water covers the town centre"]
    no = ["Salt the soup well", "Pepper goes with pasta", "Look at this lovely cake", "Look at this"]
    rows = [*(f"{text},yes" for text in yes), *(f"{text},no" for text in no)]
    Path("examples.csv").write_text("\n".join(["text,label", *rows]))


@pytest.mark.parametrize("kind", KINDS)
def test_every_way_of_asking_gives_one_verdict(kind, tmp_path):
    settings, expected = KINDS[kind]
    if kind == "trained":
        support.earshot("train", "--labelled", "examples.csv", "--out", "model.npz")
    if kind in ("description", "examples"):
        pytest.importorskip("onnxruntime", reason="needs the embeddings extra")
    spec, frame = msgspec.convert(settings, TopicSpec), pd.DataFrame(POSTS)

    found = {"earshot.topic": set(frame["id"][earshot.topic(**settings)(frame)]), "ClassifyPosts": classified(settings)}
    payloads = [Payload(0, line.encode(), ("ann",)) for line in LINES]
    found["connector"] = {POSTS[place]["id"] for place in Matcher(load_analyser(spec)).matches(payloads)}

    earlier = {"id": "earlier", "author": "ann", "text": SOUP, "time": "2024-03-01T12:00:00Z"}
    run = earshot.replay(pd.DataFrame([earlier, *POSTS]), out="run", seeds=["ann"], k=1, **settings)
    found["replay"] = set(run.posts["id"][run.posts["on_topic"]])

    records = [(payload(0, serial)[0], line.encode()) for serial, line in enumerate(LINES)]
    live = Job(tmp_path / "live", topic=spec)
    live.how = msgspec.structs.replace(live.how, lazy=True)  # as a study's graph has it
    stored = live.feed([*OPENING, *records, *seals(0, len(records))]).rows("posts")
    found["live"] = {row["id"] for row in stored if row["on_topic"]}
    assert found == dict.fromkeys(found, expected)

    flags = [f"--{name}={value if isinstance(value, str) else ','.join(value)}" for name, value in settings.items()]
    assert support.earshot("preview", "posts.jsonl", *flags).stdout.startswith(f"On topic: {len(expected)} ")


def test_classify_posts_reads_an_edited_scorer():
    assert classified({"scorer": "mine.py:score"}) == {"text", "card", "link"}
    write_scorer("soup")
    assert classified({"scorer": "mine.py:score"}) == {"other", "other card"}
