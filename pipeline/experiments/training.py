"""`earshot train`: from labelled texts and recorded posts to a model."""

import logging
import os
import tarfile
import zlib
from collections import Counter
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass, field
from pathlib import Path, PurePath

import numpy as np
import pyarrow as pa
from threadpoolctl import threadpool_limits

from pipeline.inputs.lists import read_columns
from pipeline.store import files
from policy_state.errors import EarshotError
from transforms.classify.fitting import Corpus, as_classifier, as_context_model, fit_lda, fit_svm
from transforms.classify.lists import LABEL_COLUMNS, TEXT_COLUMNS
from transforms.classify.trained import Classifier, ContextModel, Model, Vocabulary

NEWSGROUPS = "20newsgroups"
MAX_CLASSES = 200
_GROUPS = {
    "politics": ("talk.politics.",),
    "religion": ("alt.atheism", "soc.religion.", "talk.religion."),
    "science": ("sci.",),
}
_HELD_OUT_ONE_IN = 5

Example = tuple[str, str]  # text, label


@dataclass(frozen=True)
class Labelled:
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
    if source == NEWSGROUPS and not os.path.exists(source):
        return _newsgroups(_download(), source)
    if not files.exists(source):
        raise EarshotError(f"--labelled {source}: no such file or folder. Give a table, or the name {NEWSGROUPS}.")
    if os.path.isdir(source):
        paths = sorted(path for path in Path(source).glob("**/*/*/*") if path.is_file())
        return _newsgroups(_documents((path, path.read_bytes()) for path in paths), source)
    if source.lower().endswith((".tar", ".tar.gz", ".tgz")):
        return _newsgroups(_documents(_members(source)), source)
    return split_examples(_read_table(source, text_column, label_column, encoding), source, seed)


def _read_table(
    path: str, text_column: str | None = None, label_column: str | None = None, encoding: str | None = None
) -> list[Example]:
    """Every row of a table, with an empty string for what it lacks."""
    wanted = {
        "text": [text_column] if text_column else TEXT_COLUMNS,
        "label": [label_column] if label_column else LABEL_COLUMNS,
    }
    # The reader falls back on a key as a name, which must not hide a misspelt choice.
    columns = read_columns(path, {names[0]: names for names in wanted.values()}, encoding)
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
    if not 2 <= len(classes) <= MAX_CLASSES:
        raise EarshotError(
            f"{path} has {len(classes):,} distinct labels, and a classifier needs from 2 to {MAX_CLASSES}, counting "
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
