"""A person's answers on whether posts are on topic: those that a topic learns from, and those that measure it."""

from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np

from policy_state.arrays import Bools, Floats, Ints
from policy_state.errors import EarshotError
from transforms.classify.embedder import readable
from transforms.classify.spec import Estimate
from transforms.parse.layout import FLAG_WORDS
from transforms.parse.lists import LABEL_COLUMNS, TEXT_COLUMNS, open_table, read_columns

FORMAT_VERSION = 1
GROUPS = ("matches", "near misses", "the rest")
_DRAWS = 20_000


class Answer(NamedTuple):
    """A row of a table of labels, with the columns that Earshot writes. Only the first two must be there."""

    label: bool | None  # None until it is answered
    text: str
    id: str = ""
    author: str = ""
    use: str = ""  # "test" for one that is never learned from
    drawn_from: str = ""  # one of GROUPS, for a post that was drawn at random
    out_of: str = ""  # the size of that group
    credits: str = ""  # the other posts whose words it holds, and their authors: what `credit` gives, one a line

    @property
    def is_test(self) -> bool:
        return self.use.lower() == "test"


def load_answers(path: str, encoding: str | None = None) -> list[Answer]:
    file = open_table(path, f"There is no file of labelled texts at {path}.")
    optional = {name: [name] for name in (*Answer._fields[2:], "format_version")}
    columns = read_columns([file], {"text": TEXT_COLUMNS, "label": LABEL_COLUMNS} | optional, encoding, optional)
    for number, label in enumerate(columns["label"], 1):
        if label and label.lower() not in FLAG_WORDS:
            raise EarshotError(f"{path}: example {number} has the label {label[:40]!r}. Write yes or no.")
    labels = [FLAG_WORDS.get(label.lower()) for label in columns["label"]]
    if unknown := set(columns.get("format_version", ())) - {"", str(FORMAT_VERSION)}:
        raise EarshotError(f"{path} is a sample of format {min(unknown)[:20]}. Upgrade Earshot, or draw a new one.")
    rows = zip(labels, *(columns.get(name, [""] * len(labels)) for name in Answer._fields[1:]), strict=True)
    return [Answer(label, *(cell.removeprefix("'") for cell in cells)) for label, *cells in rows]  # see `write_answers`


def wording(text: str) -> str:
    """A key that a text shares with its reposts and copies, so that a topic is never tested on what it learned from."""
    return readable(text).casefold()


def are_unseen(texts: Iterable[str], seen: Iterable[str]) -> Bools:
    """Which texts have a wording that none of those `seen` has."""
    wordings = set(map(wording, seen))
    return np.array([not wordings or wording(text) not in wordings for text in texts], bool)


@dataclass(frozen=True)
class Accuracy:
    """How a topic did on a labelled sample, with what a reader of the figures should know."""

    precision: Estimate
    recall: Estimate
    labelled: int
    notes: Sequence[str] = ()


def accuracy_on(sample: Sequence[Answer], said: Bools, path: str) -> Accuracy:
    """Precision and recall, given a topic's verdict on each row of a sample. Rows with no label are left out."""
    known = np.array([row.label is not None for row in sample], bool)
    if not known.any():
        raise EarshotError(f"{path} has no labels yet. Write yes or no in its column `label`.")
    notes = [] if known.all() else [f"{np.sum(~known):,} rows have no label yet, and were left out."]
    if any(row.drawn_from for row in sample) and any(row.out_of for row in sample):
        groups, sizes = _groups(path, sample, known)
    else:
        groups, sizes = np.zeros(len(sample), int), np.ones(len(sample))
        notes.append("The file lacks `drawn_from` or `out_of`, so these figures hold only if it is a random sample.")
    truth, groups, sizes = np.array([bool(row.label) for row in sample])[known], groups[known], sizes[known]
    precision, recall = precision_and_recall(truth, said[known], groups, sizes)
    if recall.high - recall.low > 0.3 and groups.any():
        most = np.max(sizes / np.bincount(groups)[groups])
        notes.append(f"Recall is uncertain, since one label stands for up to {most:,.0f} posts. More labels narrow it.")
    return Accuracy(precision, recall, len(truth), notes)


def _groups(path: str, sample: Sequence[Answer], known: Bools) -> tuple[Ints, Floats]:
    """The group of each row, and the number of posts that it was drawn from."""
    names, groups = np.unique([row.drawn_from.lower() for row in sample], return_inverse=True)
    for number, name in enumerate(names.tolist()):
        rows = [sample[row] for row in np.flatnonzero(groups == number).tolist()]
        stated = {row.out_of for row in rows}
        # `earshot label` draws its tests round by round, from groups that change as the topic learns.
        is_joined = len(stated) > 1 and not all(row.is_test for row in rows)
        if name not in GROUPS or is_joined or not all(size.isdecimal() and int(size) for size in stated):
            raise EarshotError(
                f"{path}: `drawn_from` or `out_of` is not as Earshot wrote it, in a row drawn from {name[:40]!r}. "
                "Change only the labels, and do not join two samples."
            )
        if not known[groups == number].any():
            raise EarshotError(f"{path} has no label yet on any row drawn from {name}. Label some of each.")
    return groups, np.array([float(row.out_of) for row in sample])


def precision_and_recall(
    truth: Bools, said: Bools, groups: Ints | None = None, sizes: Floats | None = None
) -> tuple[Estimate, Estimate]:
    """Estimate both from a stratified sample, whose row `i` was drawn at random from `sizes[i]` posts of its group.

    The intervals come from Jeffreys' posterior for each group's share of yes, among the posts that the topic took and
    among those it left. Unlike a bootstrap, that allows for the misses that a sample happens to hold none of.
    """
    groups = np.zeros(len(truth), int) if groups is None else groups
    sizes = np.ones(len(truth)) if sizes is None else sizes
    rng = np.random.default_rng(0)
    # By the topic's verdict and then the label: the posts in each cell, as counted and in each draw.
    counted, drawn = np.zeros((2, 2)), np.zeros((_DRAWS, 2, 2))
    for rows in (groups == group for group in np.unique(groups)):
        cell = 2 * said[rows] + truth[rows]
        cells, posts = (np.bincount(cell, weights, minlength=4).reshape(2, 2) for weights in (None, sizes[rows]))
        counted += posts / rows.sum()
        shares = rng.gamma(cells + 0.5, size=drawn.shape) * cells.any(axis=1, keepdims=True)
        size = np.where(cells, posts / cells.clip(1), sizes[rows].mean())
        drawn += size * shares / shares.sum(axis=(1, 2), keepdims=True)
    return (
        _share(counted[1, 1], counted[1].sum(), drawn[:, 1, 1], drawn[:, 1].sum(axis=1)),
        _share(counted[1, 1], counted[:, 1].sum(), drawn[:, 1, 1], drawn[:, :, 1].sum(axis=1)),
    )


def _share(part: float, whole: float, parts: Floats, wholes: Floats) -> Estimate:
    if not whole:
        return Estimate(None, 0, 1)
    low, high = np.quantile(parts / wholes, [0.025, 0.975]).tolist()
    value = float(part / whole)
    return Estimate(value, min(low, value), max(high, value))
