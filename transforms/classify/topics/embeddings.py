"""A topic among sentence embeddings, found from a description or from examples."""

from collections.abc import Callable

import numpy as np
import pyarrow as pa
from threadpoolctl import threadpool_limits

from policy_state.arrays import Bools, Floats
from policy_state.errors import EarshotError
from transforms.classify.models.labelled import read_examples
from transforms.classify.spec import TopicSpec
from transforms.classify.topics.embedder import Embedder
from transforms.classify.topics.topic import Topic, digest

MAX_EXAMPLES = 5000
_FEWEST_TO_LEAVE_OUT = 3
_ANSWERS = dict.fromkeys(("yes", "y", "true", "1", "1.0"), True) | dict.fromkeys(
    ("no", "n", "false", "0", "0.0"), False
)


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
        with threadpool_limits(1):  # every worker fits this for itself, and all must get the same bits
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


def embedded_topic(spec: TopicSpec) -> Topic:
    yes, no = _read_answers(spec.examples) if spec.examples else ([], [])
    if spec.describe:
        yes.append(spec.describe.strip())
    if not yes:
        raise EarshotError(f"{spec.examples} has no example labelled yes.")
    embedder = Embedder(spec.embedding_model)
    return Learned(embedder, yes, no) if no else Similar(embedder, yes)


def _read_answers(path: str) -> tuple[list[str], list[str]]:
    """The texts that are on topic and those that are not, sorted so that the order of rows does not matter."""
    rows = read_examples(path)
    if len(rows) > MAX_EXAMPLES:
        raise EarshotError(f"{path} has {len(rows):,} examples; the limit is {MAX_EXAMPLES:,}. Use `earshot train`.")
    texts: dict[bool, set[str]] = {True: set(), False: set()}
    for number, (text, label) in enumerate(rows, 1):
        if not text and not label:
            continue
        if not text or label.lower() not in _ANSWERS:
            problem = f"has the label {label[:40]!r}. Write yes or no" if text else "has no text"
            raise EarshotError(f"{path}: example {number} {problem}.")
        texts[_ANSWERS[label.lower()]].add(text)
    return sorted(texts[True]), sorted(texts[False])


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
