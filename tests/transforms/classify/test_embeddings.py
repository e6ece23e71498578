import json
import re
from contextlib import nullcontext
from pathlib import Path

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
import pyarrow.parquet as pq
import pytest

from policy_state.errors import EarshotError
from tests.support import real_data
from transforms.classify import embedder
from transforms.classify.analyser import Analyser
from transforms.classify.spec import ENGLISH_MODEL, MULTILINGUAL_MODEL, TopicSpec

SPACE = ["The rover landed on Mars", "A rocket launched three satellites into orbit", "Astronomers found a galaxy"]
OTHER = ["Bake the bread for an hour", "What a goal in the last minute!", "My landlord raised the rent again"]
UNSEEN = pa.array(["NASA's telescope photographed a distant planet", "This soup needs more salt", "@ann http://a.org"])


def fetched(name):
    """A model's folder, fetched by name as a user's is."""
    try:
        return str(Path(embedder.find_model(name)[1]).parent)
    except (ImportError, EarshotError) as error:
        pytest.skip(f"needs the embeddings extra and its model: {error}")


@pytest.fixture(scope="module")
def folder():
    return fetched(ENGLISH_MODEL)


def verdicts(texts, **spec):
    return Analyser(TopicSpec(**spec)).analyse(pa.array(texts))[0].tolist()


def trolls(pattern, count):
    texts = pq.read_table(real_data("streams/trolls.parquet"), columns=["text"])["text"]
    return texts.filter(pc.match_substring_regex(texts, pattern)).unique().to_pandas().sample(count, random_state=0)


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


def test_a_rare_topic_is_still_found_at_the_default_threshold(folder, tmp_path):
    rows = json.loads(real_data("tweet-topics.json").read_text())
    texts = np.array([" ".join(re.findall(r"\w+", row["text"])) for row in rows], object)
    is_yes = np.array([row["label_name"] == "sports_&_gaming" for row in rows])
    given = [*zip(texts[is_yes][:10], [1] * 10, strict=True), *zip(texts[~is_yes][:190], [0] * 190, strict=True)]
    found = verdicts([*texts[is_yes][-30:], *texts[~is_yes][-570:]], examples=examples(tmp_path, given))
    assert sum(found[:30]) > 15
    assert sum(found[:30]) > sum(found[30:])


def test_the_slow_model_sees_only_the_posts_in_doubt(folder, monkeypatch):
    analyser, seen = Analyser(TopicSpec(describe="Spaceflight and astronomy")), []
    both = analyser.meaning.embedder.both
    monkeypatch.setattr(
        analyser.meaning.embedder, "both", lambda texts, **how: seen.extend(texts) or both(texts, **how)
    )
    assert analyser.analyse(pa.array(SPACE + OTHER))[0].tolist() == [True] * 3 + [False] * 3
    assert seen
    assert set(seen) <= set(SPACE)
    assert not analyser.is_slow


def test_a_single_event_asks_more_of_a_post_than_a_broad_subject(folder):
    subjects = ["Public health", "Artificial intelligence", "Music and film", "Posts about the economy"]
    events = ["The April 2015 earthquake in Nepal", "Boston Marathon bombing", "The 2013 floods in Alberta"]
    broad, narrow = ([Analyser(TopicSpec(describe=text)).threshold for text in texts] for texts in (subjects, events))
    assert 1.4 * max(broad) < min(narrow)


def test_examples_may_all_be_on_topic(folder, tmp_path):
    scores = Analyser(TopicSpec(examples=examples(tmp_path, [(text, 1) for text in SPACE]))).scores(UNSEEN)
    assert scores[0] > scores[1] > scores[2]


def test_scores_do_not_depend_on_the_batch_or_on_what_is_remembered(folder):
    spec, texts = TopicSpec(describe="Spaceflight"), pa.array([*SPACE, *OTHER, "orbit " * 2000, SPACE[0]])
    alone = [Analyser(spec).scores(texts[row : row + 1])[0] for row in range(len(texts))]
    embedder.load_embedder.cache_clear()
    assert Analyser(spec).scores(texts).tolist() == alone


def test_a_model_in_safetensors_agrees_with_its_onnx_copy(folder):
    ours, theirs = map(embedder.load_embedder, [fetched("sentence-transformers/all-MiniLM-L6-v2"), ENGLISH_MODEL])
    assert ours.checksum != theirs.checksum
    assert np.sum(ours.both(SPACE) * theirs.both(SPACE), axis=1).min() > 0.98


def test_a_model_whose_cosines_are_all_high_does_not_match_everything():
    model = fetched("intfloat/e5-small-v2")
    assert (
        verdicts(SPACE + OTHER, describe="Spaceflight and astronomy", embedding_model=model) == [True] * 3 + [False] * 3
    )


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
    ("describe", "is_foreign"),
    [
        ("Выборы и политика", True),
        ("洪水と台風", True),
        ("Hochwasser und Überschwemmungen in Deutschland", True),
        ("Inundaciones y cambio climático", True),
        ("Floods, storms, evacuation orders", False),
        ("Cryptocurrency, bitcoin and blockchain", False),
        ("COVID vaccines", False),
        ("Typhoon Haiyan Yolanda", False),
    ],
)
def test_an_english_model_refuses_a_description_in_another_language(folder, describe, is_foreign):
    with pytest.raises(EarshotError, match="knows only English") if is_foreign else nullcontext():
        Analyser(TopicSpec(describe=describe, embedding_model=folder))


def test_an_example_in_another_language_does_not_bring_in_that_whole_language(folder, tmp_path):
    foreign = [*trolls("[\u0430-\u044f]{4}", 101), *trolls(" und ", 101)]
    taught = [" ".join(re.findall(r"\w+", text)) for text in (foreign[0], foreign[-1])]
    path = examples(tmp_path, [(text, 1) for text in SPACE + taught] + [(text, 0) for text in OTHER])
    assert "2 examples of yes seem not to be in English" in Analyser(TopicSpec(examples=path)).warnings[0]
    assert np.mean(verdicts(foreign[1:-1], examples=path)) < 0.05


@pytest.mark.parametrize(
    ("describe", "language", "topic"),
    [
        ("Война в Сирии", "[\u0430-\u044f]{4}", "Сири|Алеппо"),
        ("Flüchtlinge und Asyl", " und | nicht | der | die ", "Flüchtling|Asyl"),
    ],
)
def test_a_description_in_another_language_gets_a_model_that_knows_it(describe, language, topic):
    fetched(MULTILINGUAL_MODEL)
    analyser, posts = Analyser(TopicSpec(describe=describe)), trolls(language, 800)
    assert MULTILINGUAL_MODEL in analyser.warnings[0]
    assert analyser.is_slow
    names_it = posts.str.contains(topic)
    on, off = (analyser.analyse(pa.array(posts[side].tolist()[:30]))[0].mean() for side in (names_it, ~names_it))
    assert on >= 0.6
    assert off <= 0.1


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
