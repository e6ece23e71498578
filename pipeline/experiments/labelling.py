"""`earshot label`: choose the posts to ask a person about, and keep the answers in the topic's file of examples."""

import os
import re
import time
from collections.abc import Callable, Iterable, Sequence
from contextlib import closing
from typing import NamedTuple

import numpy as np
import pyarrow as pa
from msgspec.structs import replace

from pipeline.config.study import Study
from pipeline.connectors.registry import context_of, open_source
from pipeline.connectors.source import Finished, Interrupted, Payload
from pipeline.experiments.preview import Preview, shown_to_topic, write_answers
from pipeline.store import files
from policy_state.errors import EarshotError
from transforms.classify.analyser import Analyser
from transforms.classify.answers import GROUPS, Answer, are_unseen, load_answers, wording
from transforms.classify.meaning import MAX_EXAMPLES
from transforms.classify.spec import TopicSpec
from transforms.posts import Deletion, Post, post_table, with_added_words

_ONE_TEST_IN = 4
_POLL_SECONDS = 0.2


class Lesson:
    """A topic that is being taught. Its file of examples holds every answer from the moment that it is given."""

    def __init__(self, spec: TopicSpec, path: str) -> None:
        if spec.scorer or spec.topic:
            raise EarshotError("Answers teach a topic by meaning, which cannot be combined with --scorer or --topic.")
        if not _is_ours(path):
            raise EarshotError(
                f"Answers are saved as CSV with the columns {', '.join(Answer._fields)}, and {path} would lose what "
                "else it holds. Name a new --examples FILE.csv, and give this file to --answers."
            )
        self._spec, self.path = spec, path
        self._asked: list[str] = []

    def answers(self) -> list[Answer]:
        return load_answers(self.path) if files.exists(self.path) else []

    def add(self, answers: Iterable[Answer]) -> None:
        """A new answer on a post takes the place of an earlier one."""
        new, old = list(answers), self.answers()
        kept = [row for row, keep in zip(old, are_unseen(_texts(old), _texts(new)), strict=True) if keep]
        if len(kept) + len(new) > MAX_EXAMPLES:
            raise EarshotError(f"{self.path} would pass the limit of {MAX_EXAMPLES:,} examples.")
        write_answers(self.path, [*kept, *new])

    def remove(self, unwanted: Callable[[Answer], bool]) -> int:
        old = self.answers()
        if len(kept := [row for row in old if not unwanted(row)]) < len(old):
            write_answers(self.path, kept)
        return len(old) - len(kept)

    def topic(self) -> Analyser:
        """As the answers so far define it. Until there is a yes or a description, keywords have to do."""
        answers = self.answers()
        if answers and (self._spec.describe or any(row.label and not row.is_test for row in answers)):
            return Analyser(replace(self._spec, examples=self.path))
        if not (self._spec.describe or self._spec.keywords or self._spec.keywords_file):
            raise EarshotError("Say roughly what is on topic with --describe, so that there is somewhere to start.")
        return Analyser(replace(self._spec, examples=None))

    def questions(self, topic: Analyser, posts: pa.Table, count: int) -> list[Answer]:
        """Posts not yet asked about: those that teach most and, unmarked among them, some drawn at random as tests."""
        seen = [*self._asked, *_texts(self.answers())]
        preview, rng = Preview(topic, posts), np.random.default_rng(len(seen))
        drawn = preview.draw(count // (_ONE_TEST_IN * len(GROUPS)) * len(GROUPS), seen, rng)
        tests = list({wording(row.text): row._replace(use="test") for row in drawn}.values())
        rows = topic.to_label(preview.texts, count - len(tests), [*seen, *_texts(tests)])
        chosen = [*tests, *(preview.question(row)._replace(use="learn") for row in rows.tolist())]
        self._asked += _texts(chosen)
        return [chosen[place] for place in rng.permutation(len(chosen))]


def _texts(answers: Iterable[Answer]) -> list[str]:
    return [row.text for row in answers]


def _is_ours(path: str) -> bool:
    """Whether writing the file afresh from its answers would lose nothing."""
    if not path.lower().endswith(".csv"):
        return False
    header = files.read(path).partition(b"\n")[0].decode(errors="replace") if files.exists(path) else ""
    return set(re.findall(r"\w+", header.lower())) <= {*Answer._fields, "format_version"}


class Agreement(NamedTuple):
    """Of two people, on the posts that both answered."""

    shared: int
    disputed: list[str]  # the texts on which they differ
    kappa: float | None  # Cohen's; None if both gave one and the same answer throughout


def joined(sheets: Sequence[list[Answer]]) -> tuple[list[Answer], Agreement | None]:
    """The answers in one or two people's sheets. Those that they dispute are left out."""
    first, *others = ({wording(row.text): row for row in sheet if row.label is not None} for sheet in sheets)
    if not others:
        return list(first.values()), None
    [second] = others
    if not (shared := [key for key in first if key in second]):
        raise EarshotError("The two sheets have no answered post in common, so there is no agreement to measure.")
    disputed = dict.fromkeys(key for key in shared if first[key].label != second[key].label)
    one, other = (float(np.mean([bool(sheet[key].label) for key in shared])) for sheet in (first, second))
    by_chance = one * (1 - other) + other * (1 - one)  # the share that they would dispute if each answered blindly
    kappa = 1 - len(disputed) / len(shared) / by_chance if by_chance else None
    answers = [row for key, row in (second | first).items() if key not in disputed]
    return answers, Agreement(len(shared), [first[key].text for key in disputed], kappa)


def listen(study: Study, seconds: float, limit: int) -> pa.Table:
    """The first posts of a study's own stream, as `sample_posts` would give them. None is written anywhere."""
    posts: dict[str, Post] = {}
    trouble, deadline = "", time.monotonic() + seconds
    with (
        files.scratch_folder() as scratch,  # for the source's notes of where it is, which are not the study's
        closing(open_source(study.source, context_of(replace(study, out=os.path.join(scratch, "run"))))) as source,
    ):
        if not source.sees_everyone:
            raise EarshotError("This study's source hears only followed accounts. Give its run, or a recording.")
        source.follow(frozenset())
        while len(posts) < limit and time.monotonic() < deadline:
            for event in source.poll(_POLL_SECONDS):
                if isinstance(event, Payload):
                    _note(event, posts)
                elif isinstance(event, Interrupted):
                    trouble = f": {event.cause}"
                elif isinstance(event, Finished):
                    deadline = 0
    if not posts:
        raise EarshotError(f"No post arrived{trouble}. Try `earshot check`, or a longer --listen.")
    return shown_to_topic(post_table(list(posts.values())[:limit]))


def _note(payload: Payload, posts: dict[str, Post]) -> None:
    for item in payload.items():
        if isinstance(item, Post) and (item.text or item.attached or payload.text):
            posts[item.id] = with_added_words(item, payload.text, payload.attached, payload.attached_from)
        elif isinstance(item, Deletion):
            for id_ in [item.id] if item.id else [id_ for id_, post in posts.items() if post.author == item.account]:
                posts.pop(id_, None)
