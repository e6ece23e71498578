"""Check a topic before a study relies on it: what it matches, what it nearly matches, and how often it is right."""

import csv
import io
import re
from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass
from functools import cached_property
from typing import NamedTuple

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from pipeline.config.settings import ReadOptions
from pipeline.inputs.inspection import distinct_posts
from pipeline.store import files
from policy_state.accounts import hash_texts
from policy_state.arrays import Bools, Floats, Ints
from policy_state.errors import EarshotError
from transforms.classify.analyser import Analyser
from transforms.classify.keywords import Keywords
from transforms.classify.lists import read_answers
from transforms.classify.suggestions import Suggestion, suggest
from transforms.posts import topic_text

SAMPLE_FORMAT_VERSION = 1
GROUPS = ("matches", "near misses", "the rest")
_POSTS_FOR_SUGGESTIONS = 50_000
_DRAWS = 20_000
# A spreadsheet would run a text that starts so, unless an apostrophe comes first.
_FORMULA = re.compile(r"\A(?=\s*+[=+\-@'\uff1d\uff0b\uff0d\uff20])")


def sample_posts(paths: Sequence[str], options: ReadOptions, limit: int) -> tuple[pa.Table, int]:
    """At most `limit` posts in a random order that is the same every time, and the number of posts in all.

    The table has `author`, and as `text` all that a topic is shown of the post.
    """
    sample = pa.schema({"key": pa.uint64(), "author": pa.string(), "text": pa.string()}).empty_table()
    total = 0
    for posts in distinct_posts(paths, options):
        total += len(posts)
        columns = [hash_texts(posts["id"].to_pylist()), posts["author"], topic_text(posts)]
        sample = pa.concat_tables([sample, pa.table(columns, schema=sample.schema)])
        sample = sample.take(np.argsort(sample["key"].to_numpy(), kind="stable")[:limit])
    return sample.drop_columns("key"), total


class KeywordCount(NamedTuple):
    keyword: str
    posts: int
    alone: int  # the posts that no other keyword matched


class Preview:
    """A topic applied to some posts, which have `author` and `text` and are in random order."""

    def __init__(self, analyser: Analyser, posts: pa.Table) -> None:
        self._analyser = analyser
        self._posts = posts
        self.texts = posts["text"].combine_chunks()
        self.scores = analyser.scores(self.texts)
        self.on_topic: Bools = self.scores >= analyser.threshold

    def keyword_counts(self) -> list[KeywordCount]:
        """For each keyword, the on-topic posts that it matched; the commonest first."""
        if self._analyser.keywords is None:
            return []
        matched = self._analyser.matched(self.texts.filter(self.on_topic)).to_pylist()
        posts = Counter(name for names in matched for name in names)
        alone = Counter(names[0] for names in matched if len(names) == 1)
        counts = [KeywordCount(name, posts[name], alone[name]) for name in self._analyser.keywords.names]
        return sorted(counts, key=lambda count: -count.posts)

    @cached_property
    def suggestions(self) -> list[Suggestion]:
        posts = self._posts.append_column("on_topic", pa.array(self.on_topic))[:_POSTS_FOR_SUGGESTIONS]
        keywords = self._analyser.keywords
        return suggest(posts, keywords.names, loose=keywords.loose) if keywords else suggest(posts)

    @cached_property
    def near_misses(self) -> dict[str, Ints]:
        """The rows of posts that narrowly failed, by the reason. A post stands under the first reason that fits it."""
        near = {}
        if self._analyser.has_scores:
            below = np.flatnonzero(~self.on_topic & np.isfinite(self.scores))
            best_first = below[np.argsort(-self.scores[below], kind="stable")]
            near["just under the threshold"] = best_first[: max(self.on_topic.sum(), len(self.texts) // 20, 10)]
        if keywords := self._analyser.keywords:
            unmatched = ~np.isfinite(self.scores)
            for reason, wider in self._wider_keywords(keywords).items():
                found = pc.list_value_length(wider.matched(self.texts, exclude=False)).to_numpy() > 0
                near[reason] = np.flatnonzero(found & unmatched)
                unmatched &= ~found
        return near

    def _wider_keywords(self, keywords: Keywords) -> dict[str, Keywords]:
        wider = {"ruled out by an exclusion": keywords}
        if not keywords.loose:
            wider["--match loose would find them"] = keywords.widened(loose=True)
        wider["some terms of a keyword, but not as it asks"] = keywords.widened(apart=True)
        wider["a keyword inside a longer word"] = keywords.widened(apart=True, inside=True)
        if self.suggestions:
            wider["a suggested keyword"] = Keywords(suggestion.term for suggestion in self.suggestions)
        return wider

    def write_sample(self, path: str, size: int) -> dict[str, int]:
        """Write posts to be labelled, as many from each of `GROUPS` as it allows, and return how many that was."""
        group = np.where(self.on_topic, 0, 2)
        group[np.concatenate(list(self.near_misses.values()))] = 1
        sizes, drawn = np.bincount(group, minlength=len(GROUPS)), np.zeros(len(GROUPS), int)
        for place, number in enumerate(np.argsort(sizes)):  # what a small group cannot supply goes to the larger
            drawn[number] = min(sizes[number], (size - drawn.sum()) // (len(GROUPS) - place))
        rows = np.concatenate([np.flatnonzero(group == number)[:count] for number, count in enumerate(drawn)])
        # Shuffled, the order tells the labeller nothing, and any first part of the file is a fair sample too.
        rows = np.random.default_rng(0).permutation(rows)

        sheet = io.StringIO()
        writer = csv.writer(sheet)
        writer.writerow(["label", "text", "drawn_from", "out_of", "format_version"])
        for text, number in zip(self.texts.take(rows).to_pylist(), group[rows], strict=True):
            writer.writerow(["", _FORMULA.sub("'", text), GROUPS[number], sizes[number], SAMPLE_FORMAT_VERSION])
        files.write(path, sheet.getvalue().encode("utf-8-sig"))  # Excel needs the mark to know UTF-8
        return dict(zip(GROUPS, drawn.tolist(), strict=True))


class Estimate(NamedTuple):
    """A share with its 95% interval. The value is NaN if there was nothing to divide by."""

    value: float
    low: float
    high: float


@dataclass(frozen=True)
class Accuracy:
    """How a topic did on a labelled sample, with what a reader of the figures should know."""

    precision: Estimate
    recall: Estimate
    labelled: int
    notes: Sequence[str] = ()


def check_labels(analyser: Analyser, path: str, encoding: str | None = None) -> Accuracy:
    """The precision and recall of a topic, by a labelled sample. The topic need not be the one that drew the sample."""
    answers, columns = read_answers(path, encoding, also=("drawn_from", "out_of", "format_version"))
    if unknown := set(columns.get("format_version", ())) - {"", str(SAMPLE_FORMAT_VERSION)}:
        raise EarshotError(f"{path} is a sample of format {min(unknown)[:20]}. Upgrade Earshot, or draw a new one.")
    known = np.array([answer is not None for answer in answers], bool)
    if not known.any():
        raise EarshotError(f"{path} has no labels yet. Write yes or no in its column `label`.")
    notes = [] if known.all() else [f"{np.sum(~known):,} rows have no label yet, and were left out."]
    if "drawn_from" in columns and "out_of" in columns:
        groups, sizes = _groups(path, columns["drawn_from"], columns["out_of"], known)
    else:
        groups, sizes = np.zeros(len(known), int), np.ones(1)
        notes.append("The file lacks `drawn_from` or `out_of`, so these figures hold only if it is a random sample.")

    texts = pa.array([text.removeprefix("'") for text in columns["text"]], pa.string()).filter(known)
    truth = np.array([answer for answer in answers if answer is not None], bool)
    said = analyser.scores(texts) >= analyser.threshold
    precision, recall = precision_and_recall(truth, said, groups[known], sizes)
    if recall.high - recall.low > 0.3 and len(sizes) > 1:
        notes.append(
            f"Recall is uncertain, since one label stands for up to {(sizes / np.bincount(groups[known])).max():,.0f} "
            "posts. A larger --size narrows it."
        )
    return Accuracy(precision, recall, len(truth), notes)


def _groups(path: str, drawn_from: list[str], out_of: list[str], known: Bools) -> tuple[Ints, Floats]:
    """The group of each row, and the number of posts that each group was drawn from."""
    names, groups = np.unique([name.lower() for name in drawn_from], return_inverse=True)
    sizes = []
    for number, name in enumerate(names.tolist()):
        stated = {out_of[row] for row in np.flatnonzero(groups == number)}
        if name not in GROUPS or len(stated) > 1 or not min(stated).isdecimal() or not int(min(stated)):
            raise EarshotError(
                f"{path}: `drawn_from` or `out_of` is not as Earshot wrote it, in a row drawn from {name[:40]!r}. "
                "Change only the labels, and do not join two samples."
            )
        if not known[groups == number].any():
            raise EarshotError(f"{path} has no label yet on any row drawn from {name}. Label some of each.")
        sizes.append(int(min(stated)))
    return groups, np.array(sizes, float)


def precision_and_recall(
    truth: Bools, said: Bools, groups: Ints | None = None, sizes: Floats | None = None
) -> tuple[Estimate, Estimate]:
    """Estimate both from a stratified sample, whose group `g` was drawn at random from `sizes[g]` posts.

    The intervals come from Jeffreys' posterior for each group's share of yes, among the posts that the topic took and
    among those it left. Unlike a bootstrap, that allows for the misses that a sample happens to hold none of.
    """
    groups = np.zeros(len(truth), int) if groups is None else groups
    rng = np.random.default_rng(0)
    # By the topic's verdict and then the label: the posts in each cell, as counted and in each draw.
    counted, drawn = np.zeros((2, 2)), np.zeros((_DRAWS, 2, 2))
    for group, size in enumerate([1] if sizes is None else sizes):
        cells = np.bincount(2 * said[groups == group] + truth[groups == group], minlength=4).reshape(2, 2)
        counted += size * cells / cells.sum()
        weights = rng.gamma(cells + 0.5, size=drawn.shape) * cells.any(axis=1, keepdims=True)
        drawn += size * weights / weights.sum(axis=(1, 2), keepdims=True)
    return (
        _share(counted[1, 1], counted[1].sum(), drawn[:, 1, 1], drawn[:, 1].sum(axis=1)),
        _share(counted[1, 1], counted[:, 1].sum(), drawn[:, 1, 1], drawn[:, :, 1].sum(axis=1)),
    )


def _share(part: float, whole: float, parts: Floats, wholes: Floats) -> Estimate:
    if not whole:
        return Estimate(np.nan, 0, 1)
    low, high = np.quantile(parts / wholes, [0.025, 0.975])
    return Estimate(part / whole, min(low, part / whole), max(high, part / whole))
