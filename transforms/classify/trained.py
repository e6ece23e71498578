"""A model from `earshot train`: its classifier, its LDA contexts, its file, and its classes as a topic.

`pipeline/experiments/training.py` makes one with scikit-learn and gensim. This module applies it without them.
"""

import hashlib
import io
import json
import zipfile
import zlib
from dataclasses import dataclass
from functools import cached_property
from typing import Any

import numpy as np
import pyarrow as pa
from numpy.typing import NDArray
from Stemmer import Stemmer

from policy_state.arrays import Bools, Floats, Ints
from policy_state.errors import EarshotError
from transforms.classify.spec import digest
from transforms.classify.words import Bags, Encoder
from transforms.parse.lists import read_file


@dataclass(frozen=True)
class Classifier:
    """Sorts texts into the classes that `earshot train --labelled` learned, by TF-IDF and a linear SVM."""

    classes: list[str]
    groups: dict[str, list[str]]  # topics that are several classes
    words: list[str]
    idf: NDArray[np.float32]
    weights: NDArray[np.float32]  # words x classes
    intercepts: NDArray[np.float32]

    def decisions(self, bags: Bags) -> NDArray[np.float32]:
        """Each text's score for each class, from its words' positions in `words`."""
        matrix = bags.counts(len(self.words))
        matrix.data = (1 + np.log(matrix.data)) * self.idf[matrix.indices]
        lengths = np.sqrt(matrix.power(2) @ np.ones(len(self.words), np.float32))
        lengths[lengths == 0] = 1
        return np.asarray(matrix @ self.weights / lengths[:, None] + self.intercepts)

    def classes_of(self, topic: str) -> Bools:
        """Which classes a topic covers: one of `groups`, one class, or several of either between commas."""
        known = {name: [name] for name in self.classes} | self.groups
        known = {name.casefold(): members for name, members in known.items()} | known
        chosen = []
        for name in [topic] if topic.casefold() in known else map(str.strip, topic.split(",")):
            if name.casefold() not in known:
                choices = ", ".join([*self.groups, *self.classes])
                raise EarshotError(f"The model has no topic {name!r}. It has: {choices}.")
            chosen += known.get(name) or known[name.casefold()]
        inside = np.isin(self.classes, chosen)
        if inside.all():
            raise EarshotError(f"The topic {topic!r} covers every class of the model, so nothing would be off topic.")
        return inside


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


FORMAT_VERSION = 1
_PARTS = {"classifier": Classifier, "contexts": ContextModel}


@dataclass(frozen=True)
class Model:
    """What `earshot train` makes. Either part may be absent."""

    classifier: Classifier | None = None
    contexts: ContextModel | None = None

    @cached_property
    def checksum(self) -> str:
        return _checksum(_arrays(self))

    def to_bytes(self) -> bytes:
        """The model's file: a NumPy `.npz` of arrays and JSON, with a format version and a checksum."""
        buffer = io.BytesIO()
        np.savez_compressed(
            buffer, allow_pickle=False, format_version=FORMAT_VERSION, checksum=self.checksum, **_arrays(self)
        )
        return buffer.getvalue()


def load_model(path: str) -> Model:
    content = read_file(path, f"There is no model file at {path}. Make one with `earshot train`.")
    try:
        with np.lib.npyio.NpzFile(io.BytesIO(content), allow_pickle=False) as stored:
            version = stored["format_version"].item()
            if version != FORMAT_VERSION:
                raise EarshotError(
                    f"{path} is a model of format {version}, and this Earshot reads format {FORMAT_VERSION}. "
                    "Upgrade Earshot, or train the model again."
                )
            arrays = {name: stored[name] for name in stored.files if name not in ("format_version", "checksum")}
            if _checksum(arrays) != stored["checksum"].item():
                raise EarshotError(f"{path} does not match its checksum. Copy it again, or train it again.")
        parts = json.loads(arrays.pop("manifest").tobytes())
        for name, array in arrays.items():
            part, field = name.split(".")
            parts[part][field] = array
        return Model(**{name: _PARTS[name](**fields) for name, fields in parts.items()})
    except (zipfile.BadZipFile, zlib.error, AttributeError, EOFError, KeyError, TypeError, ValueError):
        raise EarshotError(f"{path} is damaged, or is not a model from `earshot train`.") from None


def _arrays(model: Model) -> dict[str, Any]:
    """Each array under the name PART.FIELD, and every other field in the JSON of `manifest`."""
    arrays: dict[str, Any] = {}
    manifest = {}
    for name in _PARTS:
        if (part := getattr(model, name)) is not None:
            fields = {field: getattr(part, field) for field in part.__dataclass_fields__}
            arrays |= {f"{name}.{field}": value for field, value in fields.items() if isinstance(value, np.ndarray)}
            manifest[name] = {field: value for field, value in fields.items() if not isinstance(value, np.ndarray)}
    return arrays | {"manifest": np.frombuffer(json.dumps(manifest, sort_keys=True).encode(), np.uint8)}


def _checksum(arrays: dict[str, Any]) -> str:
    total = hashlib.sha256()
    for name, array in sorted(arrays.items()):
        total.update(f"{name} {array.dtype.str} {array.shape}".encode())
        total.update(array.tobytes())
    return total.hexdigest()


class Vocabulary:
    """Finds the words and terms that a model knows in texts, reading each text only once for both."""

    def __init__(self, model: Model) -> None:
        self._words = {word: i for i, word in enumerate(model.classifier.words if model.classifier else [])}
        self._terms = {term: i for i, term in enumerate(model.contexts.terms if model.contexts else [])}
        self._stop_words = set(model.contexts.stop_words if model.contexts else [])
        self._stemmer = Stemmer("porter", 0)  # the encoder remembers words, so the stemmer need not
        self._encoder = Encoder(self._ids_of)

    def encode(self, texts: pa.Array) -> tuple[Bags, Bags]:
        """The classifier's words and the context model's terms in each text."""
        both = self._encoder.encode(texts)
        terms = both.where(both.ids < 0)
        return both.where(both.ids >= 0), Bags(terms.offsets, ~terms.ids)

    def _ids_of(self, word: str) -> list[int]:
        """A term travels beside the words as its bitwise complement, which is negative."""
        ids = [self._words[word]] if word in self._words else []
        if word not in self._stop_words and (term := self._terms.get(self._stemmer.stemWord(word))) is not None:
            ids.append(~term)
        return ids


class TrainedTopic:
    """A topic as some of a trained classifier's classes."""

    threshold = 0.0  # the class with the highest score is one of the topic's

    def __init__(self, model: Model, vocabulary: Vocabulary, name: str) -> None:
        if model.classifier is None:
            raise EarshotError("--topic needs a model with a classifier. Train one with `earshot train --labelled`.")
        self._classifier = model.classifier
        self._vocabulary = vocabulary
        self._inside = model.classifier.classes_of(name)
        self.fingerprint = digest("trained", model.checksum, self._inside.tobytes())

    def scores(self, texts: pa.Array) -> Floats:
        return self.scores_of_words(self._vocabulary.encode(texts)[0])

    def scores_of_words(self, words: Bags) -> Floats:
        """By how much the topic's best class beats the best other. A text with no known word has no class."""
        decisions = self._classifier.decisions(words)
        margins = decisions[:, self._inside].max(axis=1) - decisions[:, ~self._inside].max(axis=1)
        return np.where(np.diff(words.offsets) > 0, margins.astype(np.float64), -np.inf)
