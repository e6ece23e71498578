"""Apply a model from `earshot train`: find its words in texts, and score them as a topic."""

import pyarrow as pa
from Stemmer import Stemmer

from policy_state.arrays import Floats
from policy_state.errors import EarshotError
from transforms.classify.encoding import Bags, Encoder
from transforms.classify.models.storage import Model
from transforms.classify.topics.topic import digest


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
    costly = False

    def __init__(self, model: Model, vocabulary: Vocabulary, name: str) -> None:
        if model.classifier is None:
            raise EarshotError("--topic needs a model with a classifier. Train one with `earshot train --labelled`.")
        self._classifier = model.classifier
        self._vocabulary = vocabulary
        self._inside = model.classifier.classes_of(name)
        self.fingerprint = digest("trained", model.checksum, self._inside.tobytes())

    def scores(self, texts: pa.Array) -> Floats:
        words, _ = self._vocabulary.encode(texts)
        return self.scores_of_words(words)

    def scores_of_words(self, words: Bags) -> Floats:
        return self._classifier.margins(words, self._inside)
