"""Check a topic before a study relies on it: what it matches, what it nearly matches, and how often it is right."""

import csv
import io
import re
from collections import Counter
from collections.abc import Iterable, Sequence
from functools import cached_property
from typing import NamedTuple

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from pipeline.config.settings import ReadOptions
from pipeline.inputs.inspection import distinct_posts
from pipeline.store import files
from policy_state.accounts import hash_texts
from policy_state.arrays import Bools, Ints, no_hashes
from transforms.classify.analyser import Analyser
from transforms.classify.answers import FORMAT_VERSION, GROUPS, Answer, are_unseen
from transforms.classify.keywords import Keywords
from transforms.classify.suggestions import Suggestion, suggest
from transforms.posts import POSTS, credit, topic_text

_POSTS_FOR_SUGGESTIONS = 50_000
_OWNERS = ["id", "author", "kind", "target", "original", "quoted", "attached_from"]
_LABELS = {True: "yes", False: "no", None: ""}
_FORMULA = re.compile(r"\A(?=\s*+[=+\-@'\uff1d\uff0b\uff0d\uff20])")


def sample_posts(paths: Sequence[str], options: ReadOptions, limit: int) -> tuple[pa.Table, int]:
    """At most `limit` posts in a random order that is the same every time, and the number of posts in all."""
    sample, keys, total = shown_to_topic(POSTS.empty_table()), no_hashes(), 0
    for posts in distinct_posts(paths, options):
        total += len(posts)
        keys = np.concatenate([keys, hash_texts(posts["id"].to_pylist())])
        first = np.argsort(keys, kind="stable")[:limit]
        sample, keys = pa.concat_tables([sample, shown_to_topic(posts)]).take(first), keys[first]
    return sample, total


def shown_to_topic(posts: pa.Table) -> pa.Table:
    """As `text`, all that a topic is shown of each post, with the columns that say whose words those are."""
    return posts.select(_OWNERS).append_column("text", topic_text(posts))


class KeywordCount(NamedTuple):
    keyword: str
    posts: int
    alone: int  # the posts that no other keyword matched


class Preview:
    """A topic applied to some posts, as `sample_posts` gives them, in random order."""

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

    def draw(self, size: int, seen: Iterable[str], rng: np.random.Generator) -> list[Answer]:
        """Posts to be labelled, as many from each of `GROUPS` as it allows, and none that is among those `seen`."""
        group = np.where(self.on_topic, 0, 2)
        group[np.concatenate(list(self.near_misses.values()))] = 1
        group[~are_unseen(self.texts.to_pylist(), seen)] = len(GROUPS)
        sizes, drawn = np.bincount(group, minlength=len(GROUPS))[: len(GROUPS)], np.zeros(len(GROUPS), int)
        for place, number in enumerate(np.argsort(sizes)):  # what a small group cannot supply goes to the larger
            drawn[number] = min(sizes[number], (size - drawn.sum()) // (len(GROUPS) - place))
        rows = [rng.permutation(np.flatnonzero(group == number))[:count] for number, count in enumerate(drawn)]
        # Shuffled, the order tells the labeller nothing, and any first part is a fair sample too.
        return [
            self.question(row)._replace(drawn_from=GROUPS[group[row]], out_of=str(sizes[group[row]]))
            for row in rng.permutation(np.concatenate(rows)).tolist()
        ]

    def question(self, row: int) -> Answer:
        [post] = self._posts.slice(row, 1).to_pylist()
        reposted = post["target"] if post["kind"] == "repost" else None
        credits = credit(post["original"], reposted, [post["quoted"], *(post["attached_from"] or ())])
        return Answer(None, post["text"], post["id"], post["author"], credits="\n".join(credits or ()))


def write_answers(path: str, answers: Iterable[Answer]) -> None:
    """As CSV that a spreadsheet opens, and that `--labels` and `--examples` read back."""
    sheet = io.StringIO()
    writer = csv.writer(sheet)
    writer.writerow([*Answer._fields, "format_version"])
    for label, text, id_, author, *rest, credits in answers:
        # A spreadsheet would round a long number, or run a text as a formula, unless an apostrophe comes first.
        id_, author, credits = (name and f"'{name}" for name in (id_, author, credits))
        text, *rest = (_FORMULA.sub("'", cell) for cell in (text, *rest))
        writer.writerow([_LABELS[label], text, id_, author, *rest, credits, FORMAT_VERSION])
    files.write(path, sheet.getvalue().encode("utf-8-sig"))  # Excel needs the mark to know UTF-8
