"""Train a model's parts with scikit-learn and gensim. Both are slow to import, so a run never imports this."""

import warnings
from collections import defaultdict
from collections.abc import Iterable

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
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

from policy_state.arrays import Floats, Ints
from policy_state.errors import EarshotError
from transforms.classify.trained import Classifier, ContextModel
from transforms.classify.words import Encoder, words_of
from transforms.posts import MICROSECONDS

# The marks of reposts and quotes, and what is left of contractions, say nothing of a topic either.
STOP_WORDS = ENGLISH_STOP_WORDS | {"rt", "qt", "ll", "ve", "don", "doesn", "didn", "isn", "aren", "wasn", "shouldn"}
_MAX_WORDS = 200_000
_DAY = 86_400 * MICROSECONDS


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


class Corpus:
    """Messages pooled by author. Only counts are kept, so the posts need not fit in memory."""

    def __init__(self, tables: Iterable[pa.Table]) -> None:
        words: dict[str, int] = {}
        authors: dict[str, int] = {}
        encoder = Encoder(lambda word: [words.setdefault(word, len(words))] if _is_term(word) else [])
        counts = sparse.csr_array((0, 0))
        days: defaultdict[int, list[int]] = defaultdict(list)
        self.posts = 0
        for table in tables:
            bags = encoder.encode(table["text"].combine_chunks())
            owners = np.array([authors.setdefault(name, len(authors)) for name in table["author"].to_pylist()], int)
            counts.resize((len(authors), len(words)))
            cells = (owners.repeat(np.diff(bags.offsets)), bags.ids)
            counts += sparse.csr_array((np.ones(len(bags.ids)), cells), shape=counts.shape)
            times = np.sort(pc.cast(table["time"], pa.int64()).to_numpy())
            for day in np.split(times, np.flatnonzero(np.diff(times // _DAY)) + 1) if len(times) else []:
                days[day[0] // _DAY] += [day[0], day[-1]]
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
