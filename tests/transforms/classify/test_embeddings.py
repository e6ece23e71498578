import sqlite3
from contextlib import closing
from pathlib import Path
from types import SimpleNamespace

import numpy as np
import pyarrow as pa
import pytest

from policy_state.errors import EarshotError
from transforms.classify import embedder
from transforms.classify.analyser import Analyser
from transforms.classify.meaning import Learned
from transforms.classify.spec import TopicSpec

SPACE = ["The rover landed on Mars", "A rocket launched three satellites into orbit", "Astronomers found a galaxy"]
OTHER = ["Bake the bread for an hour", "What a goal in the last minute!", "My landlord raised the rent again"]
UNSEEN = pa.array(["NASA's telescope photographed a distant planet", "This soup needs more salt", "@ann http://a.org"])


@pytest.fixture(scope="module")
def folder():
    """The default model, fetched by name as a user's is."""
    try:
        return str(Path(embedder.find_model(TopicSpec().embedding_model)[1]).parent)
    except (ImportError, EarshotError) as error:
        pytest.skip(f"needs the embeddings extra and its model: {error}")


@pytest.fixture(autouse=True)
def cache(tmp_path, monkeypatch):
    monkeypatch.setattr(embedder.platformdirs, "user_cache_path", lambda *_, **__: tmp_path)
    return tmp_path / embedder.CACHE_FILE


def examples(tmp_path, rows, name="examples.csv"):
    (tmp_path / name).write_text("Text,Label\n" + "".join(f"{text},{label}\n" for text, label in rows))
    return str(tmp_path / name)


def test_tags_and_names_become_prose():
    text = "RT @ann: @bob #ClimateChange &amp; @NASAEarth&#39;s #COP26 https://t.co/x#Frag"
    assert embedder.readable(text) == "Climate Change & NASA Earth's COP26"


def test_a_description_finds_its_topic_by_name_or_from_a_folder(folder):
    describe = "Space exploration and astronomy."
    by_name, by_folder = Analyser(TopicSpec(describe=describe)), TopicSpec(describe=describe, embedding_model=folder)
    assert by_name.costly
    assert by_name.analyse(UNSEEN)[0].tolist() == [True, False, False]
    assert Analyser(by_folder).fingerprint == by_name.fingerprint


def test_examples_find_their_topic_in_any_order_and_batch(folder, tmp_path):
    rows = [(text, "Yes") for text in SPACE] + [(text, "FALSE") for text in OTHER]
    one = Analyser(TopicSpec(examples=examples(tmp_path, rows)))
    other = Analyser(TopicSpec(examples=examples(tmp_path, rows[::-1], "reversed.csv")))
    assert one.analyse(UNSEEN)[0].tolist() == [True, False, False]
    assert one.fingerprint == other.fingerprint
    assert one.scores(UNSEEN).tolist() == [other.scores(UNSEEN[row : row + 1])[0] for row in range(3)]


def test_a_rare_topic_is_still_found_at_the_default_threshold():
    rng = np.random.default_rng(0)
    is_yes = np.arange(2200) % 20 == 0
    vectors = rng.normal(size=(2200, 384)) + np.outer(is_yes, 7 * np.eye(384)[0])
    vectors /= np.linalg.norm(vectors, axis=1, keepdims=True)
    table = SimpleNamespace(checksum="", embed=lambda rows: vectors[list(map(int, rows))])
    rows = np.arange(2200).astype(str)
    topic = Learned(table, rows[:200][is_yes[:200]].tolist(), rows[:200][~is_yes[:200]].tolist())
    found = topic.scores(pa.array(rows[200:])) >= topic.threshold
    assert found[is_yes[200:]].mean() > 0.7
    assert is_yes[200:][found].mean() > 0.7


def test_examples_may_all_be_on_topic(folder, tmp_path):
    scores = Analyser(TopicSpec(examples=examples(tmp_path, [(text, 1) for text in SPACE]))).scores(UNSEEN)
    assert scores[0] > scores[1] > scores[2]


def test_vectors_do_not_depend_on_the_batch_or_the_cache(folder, cache, monkeypatch):
    model, texts = embedder.Embedder(folder), [*SPACE, "word " * 2000, SPACE[0]]
    alone = np.vstack([model.embed([text]) for text in texts])
    cache.unlink()
    assert np.array_equal(model.embed(texts), alone)
    monkeypatch.setattr(model, "_session", None)
    assert np.array_equal(model.embed(texts), alone)


def test_the_cache_is_bounded_and_its_damage_is_explained(folder, cache, monkeypatch):
    monkeypatch.setattr(embedder, "MAX_CACHED", 2)
    model = embedder.Embedder(folder)
    model.embed(SPACE + OTHER)
    with closing(sqlite3.connect(cache)) as database:
        assert database.execute("SELECT count(*) FROM vectors").fetchone() == (2,)
    cache.write_bytes(b"rubbish" * 99)
    with pytest.raises(EarshotError, match="safe to delete"):
        model.embed(SPACE)


@pytest.mark.parametrize(
    ("rows", "message"),
    [
        ([("a", "yes"), ("b", "maybe")], "example 2 has the label 'maybe'"),
        ([("a", "yes"), ("", "no")], "example 2 has no text"),
        ([("a", "no"), ("b", "no")], "no example labelled yes"),
    ],
)
def test_bad_examples_are_explained(tmp_path, rows, message):
    with pytest.raises(EarshotError, match=message):
        Analyser(TopicSpec(examples=examples(tmp_path, rows)))


@pytest.mark.parametrize(
    ("describe", "warns"),
    [
        ("Выборы и политика", True),
        ("洪水と台風", True),
        ("Hochwasser und Überschwemmungen in Deutschland", True),
        ("Inundaciones y cambio climático", True),
        ("Floods, storms, evacuation orders", False),
        ("Cryptocurrency, bitcoin and blockchain", False),
        ("COVID vaccines", False),
    ],
)
def test_a_language_that_the_model_lacks_is_warned_of(folder, describe, warns):
    warnings = Analyser(TopicSpec(describe=describe)).warnings
    assert ["multilingual-MiniLM" in warning for warning in warnings] == [True] * warns


def test_cross_validation_is_not_fooled_by_labels_that_mean_nothing(folder, tmp_path):
    frames = ["I read that {}", "{} today", "Guess what: {}", "Breaking: {}"]
    texts = [frame.format(text) for text in SPACE + OTHER for frame in frames]

    def right(labels):
        spec = TopicSpec(examples=examples(tmp_path, [*zip(texts, labels, strict=True), ("unread", "")]))
        analyser = Analyser(spec)
        assert "1 rows with no label" in analyser.warnings[0]
        _, truth, said = analyser.examples.cross_validated(None)
        return np.mean(truth == said)

    assert right([1] * 12 + [0] * 12) == 1
    assert right([0, 1, 0, 1, 1, 0, 1, 0] * 3) < 0.6


def test_a_folder_without_a_model_is_explained(folder, tmp_path):
    with pytest.raises(EarshotError, match=r"must hold tokenizer\.json"):
        Analyser(TopicSpec(describe="space", embedding_model=str(tmp_path)))
