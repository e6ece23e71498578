"""`earshot train`: from labelled texts and recorded posts to a model."""

import logging
from collections.abc import Iterable, Sequence
from dataclasses import dataclass

import numpy as np
import pyarrow as pa
from threadpoolctl import threadpool_limits

from pipeline.experiments.labelled import Example, Labelled
from transforms.classify.fitting import Corpus, as_classifier, as_context_model, fit_lda, fit_svm
from transforms.classify.trained import Classifier, ContextModel, Model, Vocabulary

log = logging.getLogger(__name__)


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


def train_contexts(tables: Iterable[pa.Table], dimensions: int = 30, terms: int = 2000, seed: int = 0) -> ContextModel:
    corpus = Corpus(tables)
    stems, spellings, counts = corpus.best_terms(terms)
    log.info("Training LDA on %s posts by %s authors", f"{corpus.posts:,}", f"{counts.shape[0]:,}")
    # With more threads, BLAS would round differently from one machine to the next.
    with threadpool_limits(1):
        return as_context_model(fit_lda(counts, dimensions, seed), stems, spellings, corpus.spans)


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
