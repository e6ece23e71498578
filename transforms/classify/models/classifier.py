"""TF-IDF and a linear SVM, applied with sparse products."""

from dataclasses import dataclass

import numpy as np
from numpy.typing import NDArray

from policy_state.arrays import Bools, Floats
from policy_state.errors import EarshotError
from transforms.classify.encoding import Bags


@dataclass(frozen=True)
class Classifier:
    """Sorts texts into the classes that `earshot train --labelled` learned."""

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

    def margins(self, bags: Bags, inside: Bools) -> Floats:
        """By how much the best class `inside` beats the best one outside. A text with no known word has no class."""
        decisions = self.decisions(bags)
        margins = decisions[:, inside].max(axis=1) - decisions[:, ~inside].max(axis=1)
        return np.where(np.diff(bags.offsets) > 0, margins.astype(np.float64), -np.inf)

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
