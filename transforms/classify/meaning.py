"""A topic among sentence embeddings, found from a description or from examples."""

from collections.abc import Callable

import numpy as np
import pyarrow as pa

from policy_state.arrays import Bools, Floats, one_thread
from policy_state.errors import EarshotError
from transforms.classify.embedder import Embedder
from transforms.classify.lists import read_answers
from transforms.classify.scored import Topic, digest
from transforms.classify.spec import TopicSpec

MAX_EXAMPLES = 5000
_FEWEST_TO_LEAVE_OUT = 3
_FOLDS = 5
MULTILINGUAL_MODEL = "sentence-transformers/paraphrase-multilingual-MiniLM-L12-v2"


class Similar:
    """The score is the cosine with the mean of some texts that are on topic."""

    costly = True

    def __init__(self, embedder: Embedder, texts: list[str]) -> None:
        self._embedder = embedder
        mean = embedder.embed(texts).mean(axis=0, dtype=np.float64)
        if not mean.any():
            raise EarshotError(
                "The topic's description or examples hold no words once links and @mentions are removed."
            )
        self._direction = mean / np.sqrt(np.square(mean).sum())
        # The mean of many posts resembles any post somewhat, as one sentence does not.
        self.threshold = 0.3 if len(texts) == 1 else 0.4
        self.fingerprint = digest("similar", embedder.checksum, *texts)

    def scores(self, texts: pa.Array) -> Floats:
        return _each(self._embedder, texts, lambda vector: float(np.sum(vector * self._direction)))


class Learned:
    """Kernel ridge regression of yes against no, with the two answers given equal weight in all."""

    threshold = 0.5
    costly = True

    def __init__(self, embedder: Embedder, yes: list[str], no: list[str]) -> None:
        self._embedder = embedder
        self._examples = embedder.embed(yes + no).astype(np.float64)
        sizes = np.array([len(yes), len(no)])
        targets = np.repeat([0.5, -0.5], sizes)
        ridge = np.diag(np.repeat(2 * sizes / sizes.sum(), sizes))  # the rarer answer is fitted more closely
        with one_thread(self):  # every worker fits this for itself, and all must get the same bits
            inverse = np.linalg.inv(_kernel(self._examples @ self._examples.T) + ridge)
            self._weights = inverse @ targets
        # A rare answer's new texts score far below its examples. So the more uneven the answers, the further the
        # threshold moves to where it best divides the examples, each scored as if left out of the fit.
        left_out = targets - self._weights / inverse.diagonal()
        cut = _best_cut(left_out, targets > 0) if sizes.min() >= _FEWEST_TO_LEAVE_OUT else 0
        self._offset = self.threshold - cut * np.ptp(sizes) / sizes.sum()
        self.fingerprint = digest("learned", embedder.checksum, digest(*yes), digest(*no))

    def scores(self, texts: pa.Array) -> Floats:
        return _each(self._embedder, texts, self._score)

    def _score(self, vector: Floats) -> float:
        return float(self._offset + np.sum(self._weights * _kernel(np.einsum("nd,d->n", self._examples, vector))))


class Examples:
    """The texts that define a topic, by --describe and --examples, with the embedder that will read them."""

    def __init__(self, spec: TopicSpec) -> None:
        self.yes, self.no, unlabelled = _read_examples(spec.examples) if spec.examples else ([], [], 0)
        self._description = [spec.describe.strip()] if spec.describe else []
        if not self.yes + self._description:
            raise EarshotError(f"{spec.examples} has no example labelled yes.")
        self._model = spec.embedding_model
        self._embedder = Embedder(spec.embedding_model)
        self.warnings = [
            *self.language_warnings("the description", self._description),
            *self.language_warnings("most of the examples", self.yes),
        ]
        if unlabelled:
            self.warnings.append(f"{spec.examples} has {unlabelled:,} rows with no label, which were left out.")

    def topic(self) -> Topic:
        return self._fit(self.yes, self.no)

    def _fit(self, yes: list[str], no: list[str]) -> Topic:
        yes = yes + self._description
        return Learned(self._embedder, yes, no) if no else Similar(self._embedder, yes)

    def cross_validated(self, threshold: float | None) -> tuple[pa.Array, Bools, Bools] | None:
        """The examples, their labels, and the verdict on each of a topic fitted without it; None if too few."""
        if len(self.yes) < _FOLDS or 0 < len(self.no) < _FOLDS:
            return None
        texts = np.array(self.yes + self.no, object)
        truth = np.arange(len(texts)) < len(self.yes)
        # Dealt in turn, each fold has its share of both answers. The shuffle parts texts that merely sort together.
        rng = np.random.default_rng(0)
        folds = np.concatenate([rng.permutation(len(answers)) % _FOLDS for answers in (self.yes, self.no)])
        said = np.zeros(len(texts), bool)
        for held_out in (folds == fold for fold in range(_FOLDS)):
            topic = self._fit(texts[truth & ~held_out].tolist(), texts[~truth & ~held_out].tolist())
            scores = topic.scores(pa.array(texts[held_out], pa.string()))
            said[held_out] = scores >= (topic.threshold if threshold is None else threshold)
        return pa.array(texts, pa.string()), truth, said

    def language_warnings(self, what: str, texts: list[str]) -> list[str]:
        """A model finds all texts in a language that it does not know alike, whatever they say."""
        if 2 * sum(map(self._embedder.is_foreign, texts)) <= len(texts):
            return []
        return [
            f"{self._model} knows only English, and {what} may be in another language. It would then score posts by "
            f"their language and not their meaning. For 50 languages, use --embedding-model {MULTILINGUAL_MODEL}."
        ]


def _read_examples(path: str) -> tuple[list[str], list[str], int]:
    """The texts labelled yes and no, sorted so that the order of rows does not matter, and how many have no label."""
    answers, columns = read_answers(path)
    if len(answers) > MAX_EXAMPLES:
        raise EarshotError(f"{path} has {len(answers):,} examples; the limit is {MAX_EXAMPLES:,}. Use `earshot train`.")
    texts: dict[bool | None, set[str]] = {True: set(), False: set(), None: set()}
    for number, (text, answer) in enumerate(zip(columns["text"], answers, strict=True), 1):
        if not text:
            raise EarshotError(f"{path}: example {number} has no text.")
        texts[answer].add(text)
    return sorted(texts[True]), sorted(texts[False]), answers.count(None)


def _best_cut(scores: Floats, is_yes: Bools) -> float:
    """The cut between two neighbouring scores that gives the highest F1."""
    order = np.argsort(-scores, kind="stable")
    f1 = 2 * is_yes[order].cumsum() / (np.arange(1, len(order) + 1) + is_yes.sum())
    best = f1[:-1].argmax()
    return float(scores[order[best : best + 2]].mean())


def _kernel(cosines: Floats) -> Floats:
    """Gaussian in the distance between unit vectors; the constant gives the regression an intercept."""
    return np.exp(2 * (cosines - 1)) + 1


def _each(embedder: Embedder, texts: pa.Array, score: Callable[[Floats], float]) -> Floats:
    """One text at a time, since BLAS rounds a row differently in batches of different sizes."""
    vectors = embedder.embed(texts.to_pylist())
    return np.array([score(vector.astype(np.float64)) if vector.any() else -np.inf for vector in vectors])
