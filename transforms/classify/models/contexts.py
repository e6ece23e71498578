"""LDA inference over topics that gensim trained: vectorised, and with no random start."""

from dataclasses import dataclass
from functools import cached_property

import numpy as np
from numpy.typing import NDArray

from policy_state.arrays import Floats, Ints

# A fixed number, because testing each document for convergence costs more than the steps that it saves.
STEPS = 16
_SAME_TOPIC = 0.95  # the cosine between two topics' words
_DOCUMENTS_AT_ONCE = 256  # so that the arrays of a step stay in the processor's cache


@dataclass(frozen=True)
class ContextModel:
    """Describes what an account writes about as a mixture of LDA topics, for the policies that take contexts."""

    terms: list[str]  # Porter stems
    spellings: list[str]  # the commonest word for each term, to show to people
    stop_words: list[str]
    weights: NDArray[np.float32]  # terms x topics: exp E[log beta]
    prior: NDArray[np.float32]  # alpha
    spans: Ints  # the times of the corpus's first and last posts on each of its days

    @property
    def dimensions(self) -> int:
        return len(self.prior)

    def topic_words(self, count: int = 8) -> list[list[str]]:
        """The most telling words of each topic."""
        # Weighing by how much of a term a topic holds keeps words common to all topics from heading every list.
        telling = self.weights**2 / self.weights.sum(axis=1, keepdims=True)
        best = np.argsort(-telling, axis=0, kind="stable")[:count]
        return [[self.spellings[term] for term in topic] for topic in best.T]

    def near_identical(self) -> list[int]:
        """The topics that have nearly the same words as another. They make a context longer but no more telling."""
        # A topic's weights sum to less than 1 by as much as it is still its prior, which is even over the terms.
        directions = self.weights + (1 - self.weights.sum(axis=0, dtype=np.float64)) / len(self.terms)
        directions /= np.linalg.norm(directions, axis=0)
        cosines = directions.T @ directions - np.eye(self.dimensions)
        return [int(topic) for topic in np.flatnonzero(cosines.max(axis=0) > _SAME_TOPIC)]

    def overlaps(self, first: int, last: int) -> bool:
        """Whether the corpus has posts from `first` until `last`, in microseconds."""
        return bool(np.any((self.spans[:, 0] < last) & (first <= self.spans[:, 1])))

    def mixtures(self, documents: Ints, terms: Ints, count: int) -> Floats:
        """The topic mixture of each of `count` documents, given each occurrence of a term and its document."""
        # Sorted and counted, a bag is the same whatever order its words came in.
        cells, counts = np.unique(documents * len(self.terms) + terms, return_counts=True)
        offsets = np.searchsorted(cells, np.arange(count + 1) * len(self.terms))
        gamma = np.empty((count, self.dimensions))
        for start in range(0, count, _DOCUMENTS_AT_ONCE):
            bounds = offsets[start : start + _DOCUMENTS_AT_ONCE + 1]
            part = slice(bounds[0], bounds[-1])
            gamma[start : start + _DOCUMENTS_AT_ONCE] = self._infer(
                bounds - bounds[0], cells[part] % len(self.terms), counts[part].astype(np.float32)
            )
        gamma /= gamma.sum(axis=1, keepdims=True)
        return gamma

    @cached_property
    def _scaled_weights(self) -> NDArray[np.float32]:
        """A term's scale cancels in inference, and with its largest weight at 1 nothing underflows."""
        return np.asarray(self.weights / self.weights.max(axis=1, keepdims=True))

    def _infer(self, offsets: Ints, terms: Ints, counts: NDArray[np.float32]) -> NDArray[np.float32]:
        """The variational E-step of Hoffman, Blei and Bach (2010). It avoids BLAS, whose sums vary with the batch."""
        from scipy.sparse import csr_array  # slow to import, and keywords have no need of it

        weights = self._scaled_weights[terms]
        lengths = np.diff(offsets)
        shares = csr_array((counts.copy(), np.arange(len(terms)), offsets), shape=(len(lengths), len(terms)))
        theta = np.ones((len(lengths), self.dimensions), np.float32)
        for _ in range(STEPS):
            np.divide(counts, np.einsum("nk,nk->n", theta.repeat(lengths, axis=0), weights), out=shares.data)
            gamma: NDArray[np.float32] = self.prior + theta * (shares @ weights)
            theta = exp_digamma(gamma)
        return gamma


def exp_digamma(x: NDArray[np.float32]) -> NDArray[np.float32]:
    """Several times as fast as SciPy's: the recurrence moves x up by 2, where a short series is good to 0.02%."""
    z = x + 1.5
    # The floor keeps products of small numbers from going subnormal, which is slow.
    return np.asarray((z + (1 / 24) / (z + 0.1537 / z)) * np.exp(np.maximum(-1 / x - 1 / (x + 1), -40)))
