"""`earshot train`: from labelled texts and recorded posts to a model.

scikit-learn and gensim are slow to import, so a run never imports this.
`transforms/classify/trained.py` applies the model.
"""

import logging
import os
import tarfile
import warnings
import zlib
from collections import Counter, defaultdict
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass, field
from datetime import date
from pathlib import Path, PurePath

import numpy as np
import pyarrow as pa
from gensim.matutils import Sparse2Corpus
from gensim.models import LdaModel
from scipy import sparse
from sklearn.decomposition import NMF
from sklearn.exceptions import ConvergenceWarning
from sklearn.feature_extraction.text import ENGLISH_STOP_WORDS, TfidfTransformer, TfidfVectorizer
from sklearn.pipeline import Pipeline, make_pipeline
from sklearn.preprocessing import normalize
from sklearn.svm import LinearSVC
from Stemmer import Stemmer
from threadpoolctl import threadpool_limits

from pipeline.inputs.paths import expand
from pipeline.store import files
from policy_state.arrays import Floats, Ints
from policy_state.errors import EarshotError
from transforms.classify.trained import Classifier, ContextModel, Model, Vocabulary
from transforms.classify.words import Encoder, words_of
from transforms.parse.lists import LABEL_COLUMNS, TEXT_COLUMNS, read_columns

log = logging.getLogger(__name__)

# The marks of reposts and quotes, and what is left of contractions, say nothing of a topic either.
STOP_WORDS = ENGLISH_STOP_WORDS | {"rt", "qt", "ll", "ve", "don", "doesn", "didn", "isn", "aren", "wasn", "shouldn"}
_MAX_WORDS = 200_000

_NEWSGROUPS = "20newsgroups"
_MAX_CLASSES = 200
_GROUPS = {
    "politics": ("talk.politics.",),
    "religion": ("alt.atheism", "soc.religion.", "talk.religion."),
    "science": ("sci.",),
}
_HELD_OUT_ONE_IN = 5

Example = tuple[str, str]  # text, label


@dataclass(frozen=True)
class Labelled:
    """Texts with their classes, to learn from and to test on."""

    train: list[Example]
    test: list[Example]
    refit: bool  # the split is ours, so once accuracy is known the held-out texts are learned from too
    groups: dict[str, list[str]] = field(default_factory=dict)
    unused: int = 0  # rows that repeat another, or lack a text or a label


def read_labelled(
    source: str,
    text_column: str | None = None,
    label_column: str | None = None,
    seed: int = 0,
    encoding: str | None = None,
) -> Labelled:
    if source == _NEWSGROUPS and not os.path.exists(source):
        return _newsgroups(_download(), source)
    if not files.exists(source):
        raise EarshotError(f"--labelled {source}: no such file or folder. Give a table, or the name {_NEWSGROUPS}.")
    if os.path.isdir(source):
        paths = sorted(path for path in Path(source).glob("**/*/*/*") if path.is_file())
        return _newsgroups(_documents((path, path.read_bytes()) for path in paths), source)
    if source.lower().endswith((".tar", ".tar.gz", ".tgz")):
        return _newsgroups(_documents(_members(source)), source)
    return split_examples(_read_table(source, text_column, label_column, encoding), source, seed)


def _read_table(path: str, text_column: str | None, label_column: str | None, encoding: str | None) -> list[Example]:
    """Every row of a table, with an empty string for what it lacks."""
    wanted = {
        "text": [text_column] if text_column else TEXT_COLUMNS,
        "label": [label_column] if label_column else LABEL_COLUMNS,
    }
    # The reader falls back on a key as a name, which must not hide a misspelt choice.
    with files.scratch_folder() as scratch:
        columns = read_columns(expand([path], scratch), {names[0]: names for names in wanted.values()}, encoding)
    if len(columns) < 2:
        raise EarshotError("The text and the label must be different columns.")
    return list(zip(*columns.values(), strict=True))


def split_examples(rows: list[Example], path: str, seed: int) -> Labelled:
    """Hold out a fifth of each class."""
    # "Sport" and "sport" are one class, spelled as it first was.
    spelling = {label.casefold(): label for _, label in reversed(rows)}
    # A repeated row on both sides of the split would flatter the accuracy.
    examples = sorted({(text, spelling[label.casefold()]) for text, label in rows if text and label})
    classes = Counter(label for _, label in examples)
    if not 2 <= len(classes) <= _MAX_CLASSES:
        raise EarshotError(
            f"{path} has {len(classes):,} distinct labels, and a classifier needs from 2 to {_MAX_CLASSES}, counting "
            "one for texts on no topic of interest. Is --label-column the right column?"
        )
    train: list[Example] = []
    test: list[Example] = []
    seen: Counter[str] = Counter()
    for row in np.random.default_rng(seed).permutation(len(examples)):
        _, label = examples[row]
        seen[label] += 1
        (train if seen[label] % _HELD_OUT_ONE_IN else test).append(examples[row])
    return Labelled(train, test, refit=True, unused=len(rows) - len(examples))


def _newsgroups(parts: dict[str, list[Example]], source: str) -> Labelled:
    classes = sorted({label for _, label in parts["train"]})
    if len(classes) < 2 or not parts["test"]:
        raise EarshotError(
            f"{source} is not laid out as 20 Newsgroups is: 20news-bydate-train/GROUP/FILE and "
            "20news-bydate-test/GROUP/FILE. Give your own texts as a table of text and label."
        )
    groups = {topic: [name for name in classes if name.startswith(starts)] for topic, starts in _GROUPS.items()}
    groups = {topic: members for topic, members in groups.items() if members}
    # Sorted, the download, the archive and the folder give one and the same model.
    return Labelled(sorted(parts["train"]), sorted(parts["test"]), refit=False, groups=groups)


def _documents(contents: Iterator[tuple[PurePath, bytes]]) -> dict[str, list[Example]]:
    parts: dict[str, list[Example]] = {"train": [], "test": []}
    for path, content in contents:
        prefix, _, part = path.parent.parent.name.rpartition("-")
        if prefix == "20news-bydate" and part in parts and not path.name.startswith("."):
            parts[part].append((content.decode("latin-1"), path.parent.name))
    return parts


def _members(path: str) -> Iterator[tuple[PurePath, bytes]]:
    try:
        with files.open_bytes(path) as file, tarfile.open(fileobj=file) as archive:
            for member in archive:
                if member.isfile() and (content := archive.extractfile(member)):
                    yield PurePath(member.name), content.read()
    except (tarfile.TarError, zlib.error, EOFError):
        raise EarshotError(f"{path} is cut short, or is not a tar archive. Download it again.") from None


def _download() -> dict[str, list[Example]]:
    from sklearn.datasets import fetch_20newsgroups

    try:
        parts = {part: fetch_20newsgroups(subset=part) for part in ("train", "test")}
    except OSError as error:
        raise EarshotError(
            f"20 Newsgroups could not be downloaded: {error}. Give --labelled a copy of 20news-bydate.tar.gz."
        ) from None
    return {
        name: [(text, part.target_names[target]) for text, target in zip(part.data, part.target, strict=True)]
        for name, part in parts.items()
    }


@dataclass(frozen=True)
class HeldOut:
    """How the classifier did on texts that it had not learned from."""

    texts: int
    accuracy: float
    topics: dict[str, tuple[float, float]]  # precision and recall; NaN where there is nothing to divide by


def train_classifier(labelled: Labelled, seed: int = 0) -> tuple[Classifier, HeldOut | None]:
    def fit(examples: list[Example]) -> Classifier:
        with threadpool_limits(1):
            fitted = fit_svm([text for text, _ in examples], [label for _, label in examples], seed)
        return as_classifier(fitted, labelled.groups)

    log.info("Training the classifier on %s texts", f"{len(labelled.train):,}")
    classifier = fit(labelled.train)
    if not labelled.test:
        return classifier, None
    held_out = _evaluate(classifier, labelled.test)
    return fit(labelled.train + labelled.test) if labelled.refit else classifier, held_out


def _evaluate(classifier: Classifier, examples: Sequence[Example]) -> HeldOut:
    """By the code that a run uses, so the figure is that of the stored model."""
    words, _ = Vocabulary(Model(classifier)).encode(pa.array([text for text, _ in examples], pa.string()))
    best = np.array(classifier.classes)[classifier.decisions(words).argmax(axis=1)]
    predicted = np.where(np.diff(words.offsets) > 0, best, "")
    true = np.array([label for _, label in examples])
    topics = {}
    for topic, members in (classifier.groups or {name: [name] for name in classifier.classes}).items():
        said, were = np.isin(predicted, members), np.isin(true, members)
        topics[topic] = (were[said].mean() if said.any() else np.nan, said[were].mean() if were.any() else np.nan)
    return HeldOut(len(examples), float(np.mean(predicted == true)), topics)


def fit_svm(texts: list[str], labels: list[str], seed: int) -> Pipeline:
    if not any(map(_content_words, texts)):
        raise EarshotError("The labelled texts hold no words to learn from. Is --text-column the right column?")
    vectoriser = TfidfVectorizer(analyzer=_content_words, sublinear_tf=True, max_features=_MAX_WORDS)
    return make_pipeline(vectoriser, LinearSVC(C=1, random_state=seed)).fit(texts, labels)


def as_classifier(fitted: Pipeline, groups: dict[str, list[str]]) -> Classifier:
    vectoriser, svm = fitted[0], fitted[1]
    weights, intercepts = svm.coef_, svm.intercept_
    if len(svm.classes_) == 2:  # scikit-learn keeps only the second class's side
        weights, intercepts = np.vstack([-weights, weights]), np.hstack([-intercepts, intercepts])
    return Classifier(
        classes=svm.classes_.tolist(),
        groups=groups,
        words=vectoriser.get_feature_names_out().tolist(),
        idf=vectoriser.idf_.astype(np.float32),
        weights=np.ascontiguousarray(weights.T, np.float32),
        intercepts=intercepts.astype(np.float32),
    )


def _content_words(text: str) -> list[str]:
    return [word for word in words_of(text) if word not in STOP_WORDS]


def train_contexts(tables: Iterable[pa.Table], dimensions: int = 30, terms: int = 2000, seed: int = 0) -> ContextModel:
    corpus = Corpus(tables)
    stems, spellings, counts = corpus.best_terms(terms)
    log.info("Training LDA on %s posts by %s authors", f"{corpus.posts:,}", f"{counts.shape[0]:,}")
    # With more threads, BLAS would round differently from one machine to the next.
    with threadpool_limits(1):
        return as_context_model(fit_lda(counts, dimensions, seed), stems, spellings, corpus.spans)


class Corpus:
    """Messages pooled by author. Only counts are kept, so the posts need not fit in memory."""

    def __init__(self, tables: Iterable[pa.Table]) -> None:
        words: dict[str, int] = {}
        authors: dict[str, int] = {}
        encoder = Encoder(lambda word: [words.setdefault(word, len(words))] if _is_term(word) else [])
        counts = sparse.csr_array((0, 0))
        days: defaultdict[date, list[int]] = defaultdict(list)
        self.posts = 0
        for table in tables:
            bags = encoder.encode(table["text"].combine_chunks())
            owners = np.array([authors.setdefault(name, len(authors)) for name in table["author"].to_pylist()], int)
            counts.resize((len(authors), len(words)))
            cells = (owners.repeat(np.diff(bags.offsets)), bags.ids)
            counts += sparse.csr_array((np.ones(len(bags.ids)), cells), shape=counts.shape)
            times = pa.table({"day": table["time"].cast(pa.date32()), "time": table["time"].cast(pa.int64())})
            for row in times.group_by("day").aggregate([("time", "min"), ("time", "max")]).to_pylist():
                days[row["day"]] += [row["time_min"], row["time_max"]]
            self.posts += len(table)
        # In alphabetical order, the model does not depend on the order of the files.
        self.words = sorted(words)
        self.counts = counts[[authors[name] for name in sorted(authors)]][:, [words[word] for word in self.words]]
        self.spans: Ints = np.array([(min(ends), max(ends)) for _, ends in sorted(days.items())], np.int64)

    def best_terms(self, limit: int) -> tuple[list[str], list[str], sparse.csr_array]:
        """The stems with the highest total TF-IDF, the commonest spelling of each, and each author's counts."""
        if not self.words:
            raise EarshotError("The corpus holds no words to learn from, only links, mentions, numbers or stop words.")
        stems, stem_of = np.unique(np.array(Stemmer("porter", 0).stemWords(self.words), object), return_inverse=True)
        merge = sparse.csr_array((np.ones(len(self.words)), (np.arange(len(self.words)), stem_of)))
        counts = self.counts @ merge
        counts.sort_indices()
        totals = TfidfTransformer().fit_transform(counts).sum(axis=0)
        best = np.sort(np.argsort(-np.ravel(totals), kind="stable")[:limit])
        spelling = {stem_of[word]: self.words[word] for word in np.argsort(self.counts.sum(axis=0), kind="stable")}
        counts = counts[:, best]
        return stems[best].tolist(), [spelling[stem] for stem in best], counts[np.diff(counts.indptr) > 0]


def _is_term(word: str) -> bool:
    return word not in STOP_WORDS and not word.isdigit() and len(word) <= 40


def fit_lda(counts: sparse.csr_array, topics: int, seed: int) -> LdaModel:
    authors, terms = counts.shape
    if authors < 2:
        raise EarshotError("The corpus has words from only one author, and topics are learned from how authors differ.")
    # Online LDA weighs late documents most, and names that sort together are often alike.
    shuffled = counts[np.random.default_rng(seed).permutation(authors)]
    lda = LdaModel(
        num_topics=topics,
        id2word={term: str(term) for term in range(terms)},
        chunksize=500,
        passes=int(np.clip(12_000 // authors, 1, 12)),
        eval_every=None,
        random_state=seed,
    )
    lda.state.sstats += _first_topics(counts, topics, seed) * (counts.sum() / topics)
    lda.sync_state()
    lda.update(Sparse2Corpus(sparse.csr_matrix(shuffled), documents_columns=False))
    return lda


def _first_topics(counts: sparse.csr_array, topics: int, seed: int) -> Floats:
    """Distinct topics for LDA to start from, as distributions over the terms.

    gensim's own start is nearly uniform. A few prolific authors then draw all words into a few topics in the first
    step, and the topics left without any never recover. Factorising TF-IDF gives each author the same weight.
    """
    weighted = TfidfTransformer(sublinear_tf=True).fit_transform(counts)
    with warnings.catch_warnings(action="ignore", category=ConvergenceWarning):  # a rough start is enough
        return np.asarray(normalize(NMF(topics, max_iter=50, random_state=seed).fit(weighted).components_, "l1"))


def as_context_model(lda: LdaModel, terms: list[str], spellings: list[str], spans: Ints) -> ContextModel:
    weights = np.ascontiguousarray(lda.expElogbeta.T, np.float32)
    return ContextModel(terms, spellings, sorted(STOP_WORDS), weights, lda.alpha.astype(np.float32), spans)
