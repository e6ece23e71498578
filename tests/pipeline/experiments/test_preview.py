import csv
import json
import re

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
import pytest
from scipy import stats

from pipeline.config.settings import ReadOptions
from pipeline.experiments.preview import Preview, sample_posts
from policy_state.errors import EarshotError
from tests.support import earshot
from transforms.classify.analyser import Analyser
from transforms.classify.answers import load_answers, precision_and_recall
from transforms.classify.spec import TopicSpec
from transforms.classify.suggestions import suggest
from transforms.posts import Post, post_table

FLOOD = Analyser(TopicSpec(keywords=["flood"]))


def posts_file(folder, texts):
    rows = [{"id": n, "author": f"a{n}", "text": text, "time": "2024-01-01T00:00:00Z"} for n, text in enumerate(texts)]
    (folder / "posts.jsonl").write_text("\n".join(map(json.dumps, rows)))
    return folder / "posts.jsonl"


def check_labels(analyser, path):
    return analyser.accuracy(load_answers(path), path)


def label(path, answer):
    with open(path, encoding="utf-8-sig", newline="") as file:
        rows = list(csv.DictReader(file))
    with open(path, "w", newline="") as file:
        writer = csv.DictWriter(file, list(rows[0]), delimiter=";")
        writer.writeheader()
        writer.writerows(row | {"label": answer(row["text"])} for row in rows)
    return rows


def test_preview_counts_each_keyword_says_why_posts_miss_and_keeps_text_as_text(tmp_path):
    texts = ["[bold]Apple\x1b[2J fig", "apple pie", "pineapple", "#AppleDay", "plum", "pear"]
    shown = earshot("preview", posts_file(tmp_path, texts), "--keywords", "apple,fig,plum AND jam,-pie").stdout
    assert shown.split("\n\n") == [
        "On topic: 1 (16.7%) of 6 posts.",
        "    posts     alone  keyword\n"
        "        1         0  apple\n"
        "        1         0  fig\n"
        "        0         0  plum AND jam",
        "Matches, drawn at random\n  [bold]Apple\\x1b[2J fig",
        "Near misses: ruled out by an exclusion\n  apple pie",
        "Near misses: --match loose would find them\n  #AppleDay",
        "Near misses: some terms of a keyword, but not as it asks\n  plum",
        "Near misses: a keyword inside a longer word\n  pineapple\n",
    ]


def test_a_labelled_sample_gives_the_precision_and_recall_of_the_stream(tmp_path):
    # True: 90 matches and 60 near misses. So precision is 90/100 and recall 90/150, though the rest is thinly drawn.
    kinds = {"flood wet": 90, "flood of mail": 10, "flooded wet": 60, "floodlight": 20, "=1+1\ndry": 2000}
    posts = posts_file(tmp_path, [f"{text} {n}" for text, count in kinds.items() for n in range(count)])
    sample = tmp_path / "sample.csv"
    drawn = earshot("preview", posts, "--keywords", "flood", "--out", sample, "--size", 330).stdout
    assert "100 from matches, 80 from near misses, 150 from the rest" in drawn
    assert "--overwrite" in earshot("preview", posts, "--keywords", "flood", "--out", sample, expect=2).stderr
    with pytest.raises(EarshotError, match="no labels yet"):
        check_labels(FLOOD, str(sample))

    rows = label(sample, lambda text: "Yes" if "wet" in text else "no")
    assert sum(row["text"].startswith("'=1+1\n") for row in rows) == 150
    shown = earshot("preview", "--labels", sample, "--keywords", "flood").stdout
    assert re.findall(r"(\w+): (\S+) \(95%", shown) == [("Precision", "0.90"), ("Recall", "0.60")]

    wider = check_labels(Analyser(TopicSpec(keywords=["flood*"])), str(sample))
    assert (wider.precision.value, wider.recall.value) == pytest.approx((150 / 180, 1))
    assert wider.recall.low < 0.9  # no miss was seen, but the rest was sampled too thinly to be sure


@pytest.mark.parametrize(
    ("rows", "message"),
    [
        ("yes,flood,matches,5,1\n,dry,the rest,90,1", "no label yet on any row drawn from the rest"),
        ("yes,flood,matches,5,1\nno,flood,matches,6,1", "do not join two samples"),
        ("yes,flood,matches,5,2", "format 2"),
        ("maybe,flood,matches,5,1", "example 1 has the label 'maybe'"),
    ],
)
def test_a_sample_that_cannot_be_trusted_is_refused(tmp_path, rows, message):
    (tmp_path / "sample.csv").write_text(f"label,text,drawn_from,out_of,format_version\n{rows}\n")
    with pytest.raises(EarshotError, match=message):
        check_labels(FLOOD, str(tmp_path / "sample.csv"))


def test_neither_a_sample_nor_its_figures_use_the_topics_own_examples(tmp_path):
    pytest.importorskip("onnxruntime", reason="needs the embeddings extra")
    texts = [f"{text} {n}" for text in ("The river flooded street", "Add salt to soup") for n in range(15)]
    posts, first, second = (
        posts_file(tmp_path, [*texts, *(f"RT @ann: {text}" for text in texts)]),
        *(tmp_path / f"{n}.csv" for n in "ab"),
    )
    earshot("preview", posts, "--describe", "Floods", "--out", first, "--size", 12)
    taught = {row["text"].removeprefix("RT @ann: ") for row in label(first, lambda text: "river" in text)}
    earshot("preview", posts, "--examples", first, "--out", second)
    fresh = {row["text"].removeprefix("RT @ann: ") for row in label(second, lambda text: "river" in text)}
    assert fresh == set(texts) - taught

    (both := tmp_path / "both.csv").write_text(
        "text,label\n" + "".join(f"{text},{'river' in text}\n" for text in texts)
    )
    shown = earshot("preview", "--examples", first, "--labels", both).stdout
    assert f"By your {len(fresh)} labels" in shown
    assert f"{len(taught)} rows are among the topic's own examples" in shown
    (copy := tmp_path / "copy.csv").write_bytes(first.read_bytes())
    assert "learned from every post" in earshot("preview", "--examples", first, "--labels", copy, expect=2).stderr


def test_preview_shows_the_topic_what_a_run_would(tmp_path):
    post = Post("1", "ann", "look", 1_700_000_000_000_000, attached="Flood destroys homes")
    pq.write_table(post_table([post]), tmp_path / "posts.parquet")
    posts, _ = sample_posts([str(tmp_path / "posts.parquet")], ReadOptions(), 10)
    assert Preview(FLOOD, posts).on_topic.tolist() == [True]


def test_in_a_plain_sample_the_intervals_are_jeffreys():
    truth, said = np.repeat([[1, 0, 1, 0], [1, 1, 0, 0]], [30, 10, 20, 40], axis=1).astype(bool)
    precision, recall = precision_and_recall(truth, said)
    assert precision == pytest.approx((0.75, *stats.beta(30.5, 10.5).interval(0.95)), abs=0.005)
    assert recall == pytest.approx((0.6, *stats.beta(30.5, 20.5).interval(0.95)), abs=0.005)


def test_the_intervals_of_a_stratified_sample_hold_the_truth():
    rng, sizes, rates = np.random.default_rng(0), np.array([2000, 1000, 50_000]), np.array([0.85, 0.4, 0.01])
    groups, true_recall = np.repeat([0, 1, 2], 100), sizes[0] * rates[0] / (sizes @ rates)
    recalls = [
        precision_and_recall(rng.random(300) < rates[groups], groups == 0, groups, sizes[groups])[1] for _ in range(80)
    ]
    assert np.mean([recall.low <= true_recall <= recall.high for recall in recalls]) > 0.9
    assert np.mean([recall.high - recall.low for recall in recalls]) < 0.5


def test_suggestions_are_common_on_topic_and_rare_elsewhere():
    on = [f"Flood today, #RiverWatch! @desk http://a.org/levee {n}" for n in range(10)]
    off = [f"lunch today {n}" for n in range(200)] + ["#riverwatch @desk http://a.org/levee", "viral", "slogan"]
    texts = [*on, *off, *["flood viral"] * 9, *(f"flood slogan {n}" for n in range(9))]
    authors = [f"a{n}" for n in range(len(texts) - 9)] + ["one"] * 9
    seen = Preview(FLOOD, pa.table({"author": authors, "text": texts}))
    assert seen.suggestions == [("#riverwatch", 10, 1)]
    assert seen.near_misses["a suggested keyword"].tolist() == [210]

    posts = pa.table({"author": authors, "text": texts, "on_topic": seen.on_topic})
    assert suggest(posts, ["flood", "river*"]) == []
    assert suggest(posts[:10]) == suggest(posts[:0]) == []
