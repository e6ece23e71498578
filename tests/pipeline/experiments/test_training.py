import json
import re
import tarfile
from types import SimpleNamespace

import pyarrow.parquet as pq
import pytest

from pipeline.config.settings import ReadOptions
from pipeline.experiments.network import generate
from pipeline.experiments.preview import sample_posts
from pipeline.experiments.training import read_labelled, train_contexts
from policy_state.errors import EarshotError
from tests.support import earshot, real_data
from transforms.classify.trained import load_model
from transforms.posts import Post, post_table


@pytest.fixture(scope="module")
def data(tmp_path_factory):
    folder = tmp_path_factory.mktemp("data")
    posts = generate(accounts=40, days=2, posts_per_day=400)
    for name, part in {"all": posts, "early": posts[:500], "late": posts[300:]}.items():
        pq.write_table(part.drop_columns("subject"), folder / f"{name}.parquet")
    rows = posts.select(["text", "subject"]).to_pylist()
    (folder / "labels.jsonl").write_text("\n".join(map(json.dumps, rows)))
    return folder


def test_twenty_newsgroups_reaches_its_accuracy(tmp_path):
    printed = earshot("train", "--labelled", real_data("20news-bydate.tar.gz"), "--out", tmp_path / "model").stdout
    assert float(re.search(r"accuracy: (\S+) on 7,532", printed)[1]) >= 0.84
    model = load_model(str(tmp_path / "model"))
    assert model.contexts is None
    sizes = {topic: len(members) for topic, members in model.classifier.groups.items()}
    assert sizes == {"politics": 3, "religion": 3, "science": 4}


def test_a_table_and_a_corpus_train_a_model_that_preview_can_use(data, tmp_path):
    both, alone = tmp_path / "both", tmp_path / "alone"
    labelled = ["--labelled", data / "labels.jsonl", "--label-column", "subject"]
    corpus = ["--corpus", data / "late.parquet", data / "early.parquet"]
    done = earshot("train", *labelled, *corpus, "--dimensions", 4, "--out", both)
    assert float(re.search(r"accuracy: (\S+)", done.stdout)[1]) > 0.8
    assert len(re.findall(r"^ +\d  \w+( \w+){7}$", done.stdout, re.MULTILINE)) == 4
    assert "200 duplicates" in done.stderr
    assert "near-identical" not in done.stderr

    earshot("train", "--corpus", data / "all.parquet", "--dimensions", 4, "--out", alone)
    assert (load_model(str(alone)).contexts.weights == load_model(str(both)).contexts.weights).all()
    assert (
        "needs a model with a classifier" in earshot("preview", "x", "--model", alone, "--topic", "a", expect=2).stderr
    )

    shown = earshot("preview", data / "all.parquet", "--model", both, "--topic", "food", "--show", 3).stdout
    scores = [float(score) for score in re.findall(r"^ +(-?\d\.\d+)  ", shown, re.MULTILINE)]
    assert [score >= 0 for score in scores] == [True] * 6 + [False] * 3
    assert scores[6:] == sorted(scores[6:], reverse=True)


def test_more_topics_than_the_corpus_holds_are_warned_of(tmp_path):
    posts = [Post(str(n), f"author{n}", ["cats purr", "dogs bark"][n % 2], 1_700_000_000_000_000) for n in range(6)]
    pq.write_table(post_table(posts), tmp_path / "posts.parquet")
    done = earshot("train", "--corpus", tmp_path / "posts.parquet", "--dimensions", 8, "--out", tmp_path / "model")
    assert re.search(r"Warning: \d of the 8 LDA topics are near-identical", done.stderr)


def test_prolific_authors_leave_no_topic_empty():
    # From gensim's own start, several of these thirty topics end with no words, and so all alike.
    posts = pq.read_table(real_data("streams/trolls.parquet"))[:60_000]
    assert train_contexts([posts], terms=1000).near_identical() == []


def test_a_sample_does_not_depend_on_how_posts_are_filed(data):
    whole, total = sample_posts([str(data / "all.parquet")], ReadOptions(), 50)
    assert (len(whole), total) == (50, pq.read_metadata(data / "all.parquet").num_rows)
    assert sample_posts([str(data / "late.parquet"), str(data / "early.parquet")], ReadOptions(), 50) == (whole, total)


def test_train_refuses_before_it_works(tmp_path):
    (tmp_path / "old").write_text("precious")
    for arguments, message in [
        (["--out", "new"], "Give --labelled"),
        (["--corpus", "x", "--out", "old"], "--overwrite"),
        (["--corpus", "old", "--out", "old", "--overwrite"], "also an input"),
        (["--corpus", "x", "--out", "."], "is a folder"),
    ]:
        assert message in earshot("train", *arguments, expect=2, cwd=tmp_path).stderr
    assert (tmp_path / "old").read_text() == "precious"


def test_a_table_is_split_without_leaks_and_its_unused_rows_are_counted(tmp_path):
    rows = [f"text {n};{['Cats', 'dogs', 'cats ', 'Dogs'][n % 4]}" for n in range(20)]
    (tmp_path / "t.csv").write_text("\n".join(["Tweet;Category", *rows, *rows[:3], "no label;"]))
    labelled = read_labelled(str(tmp_path / "t.csv"))
    assert sorted(label for _, label in labelled.test) == ["Cats", "Cats", "dogs", "dogs"]
    assert (len(labelled.train), labelled.unused) == (16, 4)
    assert set(labelled.train).isdisjoint(labelled.test)
    with pytest.raises(EarshotError, match="no column for kind"):
        read_labelled(str(tmp_path / "t.csv"), label_column="kind")


def test_one_class_is_not_enough(tmp_path):
    (tmp_path / "t.csv").write_text("text,label\na cat,cats\nmore cats,cats\n")
    with pytest.raises(EarshotError, match="needs from 2"):
        read_labelled(str(tmp_path / "t.csv"))


def test_newsgroups_are_the_same_by_folder_archive_or_name(tmp_path, monkeypatch):
    groups = ["rec.autos", "sci.space"]
    for part in ("train", "test"):
        for group in groups:
            (folder := tmp_path / "news" / f"20news-bydate-{part}" / group).mkdir(parents=True)
            (folder / "1").write_bytes(f"{part} {group} café".encode("latin-1"))
    with tarfile.open(tmp_path / "news.tar.gz", "w:gz") as archive:
        archive.add(tmp_path / "news", ".")

    def fetch(subset):
        return SimpleNamespace(data=[f"{subset} {group} café" for group in groups], target=[0, 1], target_names=groups)

    monkeypatch.setattr("sklearn.datasets.fetch_20newsgroups", fetch)
    by_name = read_labelled("20newsgroups")
    assert by_name.groups == {"science": ["sci.space"]}
    assert read_labelled(str(tmp_path / "news")) == read_labelled(str(tmp_path / "news.tar.gz")) == by_name

    (tmp_path / "cut.tar.gz").write_bytes((tmp_path / "news.tar.gz").read_bytes()[:200])
    with pytest.raises(EarshotError, match="cut short"):
        read_labelled(str(tmp_path / "cut.tar.gz"))
    with pytest.raises(EarshotError, match="not laid out"):
        read_labelled(str(folder))
