"""A topic as some of a trained classifier's classes."""

import pyarrow as pa

from policy_state.arrays import Floats
from policy_state.errors import EarshotError
from transforms.classify.encoding import Bags
from transforms.classify.models.storage import Model
from transforms.classify.models.vocabulary import Vocabulary
from transforms.classify.topics.topic import digest


class TrainedTopic:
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
