import subprocess
import sys
from types import SimpleNamespace

import numpy as np
import pyarrow as pa
import pytest
from scipy.special import digamma
from Stemmer import Stemmer

from pipeline.experiments import training
from pipeline.experiments.network import generate
from policy_state.errors import EarshotError
from transforms.classify.analyser import Analyser
from transforms.classify.spec import TopicSpec
from transforms.classify.trained import FORMAT_VERSION, STEPS, Model, Vocabulary, exp_digamma, load_model
from transforms.classify.words import words_of
from transforms.posts import Post, post_table

DAY = 86_400_000_000


@pytest.fixture(scope="module")
def trained(tmp_path_factory):
    posts = generate(accounts=60, days=2, posts_per_day=1000)
    svm = training.fit_svm(posts["text"].to_pylist(), posts["subject"].to_pylist(), 0)
    corpus = training.Corpus([posts])
    terms, spellings, counts = corpus.best_terms(120)
    lda = training.fit_lda(counts, 30, 0)
    model = Model(
        training.as_classifier(svm, {"leisure": ["football", "music"]}),
        training.as_context_model(lda, terms, spellings, corpus.spans),
    )
    path = tmp_path_factory.mktemp("model") / "model"
    path.write_bytes(model.to_bytes())
    unseen = generate(accounts=60, days=1, posts_per_day=700, seed=1)["text"].combine_chunks()
    return SimpleNamespace(svm=svm, lda=lda, model=model, path=path, texts=unseen)


def analyser(trained, topic="climate", **more):
    return Analyser(TopicSpec(model=str(trained.path), topic=topic, **more))


def test_decisions_are_scikit_learns(trained):
    model = load_model(str(trained.path))
    words, _ = Vocabulary(model).encode(trained.texts)
    expected = trained.svm.decision_function(trained.texts.to_pylist())
    np.testing.assert_allclose(model.classifier.decisions(words), expected, atol=1e-5)


@pytest.mark.parametrize(
    ("topic", "classes"),
    [("Food", ["food"]), ("leisure", ["football", "music"]), ("food, health", ["food", "health"])],
)
@pytest.mark.parametrize("terms", [False, True])
def test_a_message_is_on_topic_if_its_best_class_is(trained, topic, classes, terms):
    expected = np.isin(trained.svm.predict(trained.texts.to_pylist()), classes)
    assert 0 < expected.mean() < 1
    assert analyser(trained, topic).analyse(trained.texts, terms=terms)[0].tolist() == expected.tolist()


def test_a_message_with_no_known_word_has_no_class(trained):
    texts = pa.array(["", "zzz the", "http://a.org/solar @solar", None])
    for name in trained.model.classifier.classes:
        assert not analyser(trained, name, threshold=-99).analyse(texts)[0].any()


def test_two_classes_work_as_many_do():
    model = Model(training.as_classifier(training.fit_svm(["cat purrs", "dog barks"], ["cat", "dog"], 0), {}))
    words, _ = Vocabulary(model).encode(pa.array(["purrs", "barks"]))
    assert model.classifier.decisions(words).argmax(axis=1).tolist() == [0, 1]


def test_an_unusable_topic_is_explained(trained):
    with pytest.raises(EarshotError, match=r"no topic 'sport'\. It has: leisure, climate"):
        analyser(trained, "sport")
    with pytest.raises(EarshotError, match="every class"):
        analyser(trained, "leisure,climate,food,health,technology")


def test_contexts_are_gensims_from_a_constant_start(trained, monkeypatch):
    owners = np.arange(len(trained.texts)) % 300
    ids = {term: number for number, term in enumerate(trained.model.contexts.terms)}
    bags = np.zeros((300, len(ids)))
    for owner, text in zip(owners, trained.texts.to_pylist(), strict=True):
        stems = Stemmer("porter").stemWords([word for word in words_of(text) if word not in training.STOP_WORDS])
        np.add.at(bags[owner], [ids[stem] for stem in stems if stem in ids], 1)
    monkeypatch.setattr(trained.lda, "random_state", SimpleNamespace(gamma=lambda _, __, shape: np.ones(shape)))
    monkeypatch.setattr(trained.lda, "iterations", STEPS)
    monkeypatch.setattr(trained.lda, "gamma_threshold", 0)
    gamma, _ = trained.lda.inference([[(term, bag[term]) for term in np.flatnonzero(bag)] for bag in bags])

    ours = analyser(trained)
    found = ours.contexts(ours.analyse(trained.texts, terms=True)[1], owners, 300)
    np.testing.assert_allclose(found, gamma / gamma.sum(axis=1, keepdims=True), atol=2e-3)


def test_exp_digamma_is_scipys():
    x = np.geomspace(0.03, 1e6, 500, dtype=np.float32)
    np.testing.assert_allclose(exp_digamma(x), np.exp(digamma(x.astype(float))), rtol=2e-4)


def test_batch_and_order_change_no_bit(trained):
    ours, texts = analyser(trained), trained.texts
    rng = np.random.default_rng(0)
    owners, order = rng.integers(400, size=len(texts)), rng.permutation(len(texts))
    _, terms = ours.analyse(texts, terms=True)
    together = ours.contexts(terms, owners, 400)
    assert np.array_equal(ours.contexts(terms.take(order), owners[order], 400), together)
    for owner in range(400):
        own = terms.filter(owners == owner)
        assert np.array_equal(ours.contexts(own, np.zeros(len(own), int), 1)[0], together[owner])
    assert [ours.scores(texts[row : row + 1])[0] for row in range(50)] == ours.scores(texts)[:50].tolist()


def test_silence_is_zeros_and_unknown_words_are_the_prior(trained):
    ours = analyser(trained)
    _, terms = ours.analyse(pa.array(["solar", "zzz"]), classify=False, terms=True)
    np.testing.assert_allclose(ours.contexts(terms[1:], np.array([1]), 2), [[0] * 30, [1 / 30] * 30])


def test_a_run_imports_no_training_library(trained):
    script = f"""
import sys, numpy, pyarrow
from transforms.classify.analyser import TopicSpec, load_analyser
analyser = load_analyser(TopicSpec(model={str(trained.path)!r}, topic="food"))
analyser.contexts(analyser.analyse(pyarrow.array(["soup"]), terms=True)[1], numpy.array([0]), 1)
print(sys.modules.keys() & {{"sklearn", "gensim", "onnxruntime", "apache_beam"}})"""
    assert subprocess.check_output([sys.executable, "-c", script], text=True).strip() == "set()"


def test_terms_are_stems_and_do_not_depend_on_the_order_of_posts():
    texts = ["Running runs running the 2020", "run voters", "RT @x voter http://a.org rare"]
    tables = [post_table([Post(str(n), f"author{n}", text, 0)]) for n, text in enumerate(texts)]
    for ordered in (tables, [post_table([]), *tables[::-1]]):
        stems, spellings, counts = training.Corpus(ordered).best_terms(2)
        assert (stems, spellings[0]) == (["run", "voter"], "running")
        assert counts.toarray().tolist() == [[3, 0], [1, 1], [0, 1]]


def test_a_corpus_overlaps_only_the_times_of_its_posts(trained):
    corpus = training.Corpus(
        [post_table([Post("", "a", "word", time) for time in (5, 100 * DAY + 10, 100 * DAY + 20)])]
    )
    model = training.as_context_model(trained.lda, [], [], corpus.spans)
    assert model.overlaps(100 * DAY + 15, 200 * DAY)
    assert not model.overlaps(DAY, 100 * DAY + 10)
    assert not model.overlaps(100 * DAY + 21, 200 * DAY)


def test_the_fingerprint_follows_the_model_and_not_its_place(trained, tmp_path):
    (tmp_path / "moved").write_bytes(trained.path.read_bytes())
    (tmp_path / "other").write_bytes(Model(trained.model.classifier).to_bytes())
    moved, other = (Analyser(TopicSpec(model=str(tmp_path / name), topic="climate")) for name in ("moved", "other"))
    assert other.fingerprint != moved.fingerprint == analyser(trained).fingerprint
    assert analyser(trained, "food").fingerprint != moved.fingerprint
    assert (moved.model_checksum, moved.dimensions, other.dimensions) == (trained.model.checksum, 30, 0)


@pytest.mark.parametrize(
    "damage", [lambda data: data[:-50], lambda data: data[:900] + b"x" * 9 + data[909:], lambda data: b""]
)
def test_a_damaged_model_is_refused(trained, tmp_path, damage):
    (tmp_path / "model").write_bytes(damage(trained.path.read_bytes()))
    with pytest.raises(EarshotError, match="damaged"):
        load_model(str(tmp_path / "model"))


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"contexts.prior": np.ones(30, np.float32)}, "checksum"),
        ({"format_version": FORMAT_VERSION + 1}, "Upgrade"),
        ({"manifest": np.array([{}], object)}, "not a model"),
    ],
)
def test_an_altered_model_is_refused(trained, tmp_path, change, message):
    with np.load(trained.path) as stored:
        np.savez(tmp_path / "model.npz", **dict(stored) | change)
    with pytest.raises(EarshotError, match=message):
        load_model(str(tmp_path / "model.npz"))
