"""Everything that a run learns from text: which messages are on topic, and each account's context."""

import dataclasses
import functools
import math
import os
import re
from collections.abc import Iterator, Sequence
from itertools import compress, islice

import msgspec
import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
from msgspec.structs import replace

from policy_state.arrays import Bools, Floats, Ints
from policy_state.errors import EarshotError
from transforms.classify.answers import GROUPS, Accuracy, Answer, accuracy_on, are_unseen, wording
from transforms.classify.embedder import TEXTS_REMEMBERED
from transforms.classify.keywords import Keywords, read_keywords
from transforms.classify.meaning import Examples, Meaning, load_fit
from transforms.classify.scorer import Scorer
from transforms.classify.spec import Judge, TopicSpec, digest, naming_topic
from transforms.classify.trained import Model, TrainedTopic, Vocabulary, load_model
from transforms.posts import TEXTS, topic_text

_TERMS = pa.list_(pa.int16())
_MAX_TOPICS = 20
_ONE_CHECK_IN = 7
_SINCE_FAST_MODEL = "2-"  # begins the fingerprint of a topic by meaning, which up to 0.2.0 was judged another way


class Analyser:
    """Applies a topic and a model to texts. Get one from `load_analyser`, and give it `posts.topic_text`.

    A topic is keywords, a model that scores texts, both, or several named topics. Where it is both, the keywords are a
    sieve: only the texts that match one are scored. A score depends on its text alone.
    """

    def __init__(self, spec: TopicSpec) -> None:
        _check(spec)
        self._spec = spec = frozen(spec)
        model = load_model(spec.model) if spec.model else Model()
        self._contexts, self._vocabulary = model.contexts, Vocabulary(model)
        self.dimensions = model.contexts.dimensions if model.contexts else 0
        self.model_checksum = model.checksum if spec.model else None

        self.keywords = Keywords(spec.keywords, loose=spec.match == "loose") if spec.keywords else None
        self.examples = Examples(spec) if (spec.describe or spec.examples) and not spec.is_fitted else None
        learned = self.examples.topic() if self.examples else None
        self.meaning = load_fit(str(spec.examples)) if spec.is_fitted else learned
        self._scored: Meaning | TrainedTopic | Scorer | None = self.meaning
        if spec.topic:
            self._scored = TrainedTopic(model, self._vocabulary, spec.topic)
        elif spec.scorer:
            self._scored = Scorer(spec.scorer)
        self.named: dict[str, Analyser] = {name: _named(name, each) for name, each in spec.topics.items()}
        self.has_topic = bool(self.keywords or self._scored or self.named)
        if not self.has_topic and model.classifier and not model.contexts:
            raise EarshotError(f"{spec.model} only classifies. Say with --topic which of its classes you want.")

        self.has_scores = self._scored is not None  # else keywords alone decide
        self.sieved = bool(self.keywords and self._scored)
        self.costly: bool = bool(self.meaning or spec.scorer)  # it is asked only of the posts that a run sees
        self.is_slow: bool = self.costly and not (self.meaning and self.meaning.fit.fast)  # for a whole live stream
        self.warnings: list[str] = self.examples.warnings if self.examples else []
        for name, each in self.named.items():
            self.costly |= each.costly
            self.is_slow |= each.is_slow and not each.sieved
            self.warnings += [f"The topic {name}: {text}" for text in each.warnings]
        default = decider.threshold if (decider := self._scored or self.keywords) else 0.0
        self.threshold = default if spec.threshold is None else float(spec.threshold)
        self.fingerprint: str = self._fingerprint()

    def _fingerprint(self) -> str:
        """It changes whenever a verdict or a context might. Runs store it, so it must not change otherwise."""
        parts = [each.fingerprint for each in (self.keywords, self._scored) if each]
        topic = digest("sieved", *parts) if self.sieved else "".join(parts)
        if self.named:
            topic = digest("any of", *(part for name, each in self.named.items() for part in (name, each.fingerprint)))
        whole = digest(topic, repr(self.threshold), self.model_checksum or "")
        return _SINCE_FAST_MODEL + whole if self.meaning else whole

    def is_known_as(self, fingerprint: str) -> bool:
        """Whether a run's fingerprint is this topic's. One by meaning from 0.2.0 cannot be checked, and is trusted."""
        return fingerprint == self.fingerprint or (bool(self.meaning) and not fingerprint.startswith(_SINCE_FAST_MODEL))

    def judges(self) -> list[Judge]:
        """What a run records of the model that scores the topic; nothing if keywords alone decide."""
        if self._scored is None:
            return [replace(judge, topic=name) for name, each in self.named.items() for judge in each.judges()]
        if self.meaning:
            model, checksum = self.meaning.embedder.name, self.meaning.embedder.checksum
        else:
            model = os.path.basename(self._spec.scorer or str(self._spec.model))
            checksum = self._scored.fingerprint if self._spec.scorer else str(self.model_checksum)
        judge = Judge(model=model, checksum=checksum, threshold=self.threshold)
        if self.examples:
            judge = replace(judge, answers=len(self.examples.yes) + len(self.examples.no))
        if tested := self.tested():
            judge = replace(judge, tests=tested.labelled, precision=tested.precision, recall=tested.recall)
        return [judge]

    def tested(self) -> Accuracy | None:
        """Precision and recall by the rows of the examples that are marked as tests, if there are enough."""
        tests = self.examples.tests if self.examples else []
        # A sample that lacks a whole group would flatter the topic or wrong it.
        if {row.drawn_from.lower() for row in tests} not in ({""}, set(GROUPS)):
            return None
        return self.accuracy(tests, str(self._spec.examples))

    def accuracy(self, sample: Sequence[Answer], path: str) -> Accuracy:
        """Precision and recall by a labelled sample, less any of its posts that the topic learned from."""
        learned = self.examples.yes + self.examples.no if self.examples else []
        fresh = list(compress(sample, are_unseen((row.text for row in sample), learned)))
        if sample and not fresh:
            raise EarshotError(f"The topic learned from every post in {path}, so they cannot measure it.")
        said = self.scores(pa.array([row.text for row in fresh], pa.string())) >= self.threshold
        found = accuracy_on(fresh, said, path)
        if left_out := len(sample) - len(fresh):
            note = f"{left_out:,} rows are among the topic's own examples, and were left out."
            return dataclasses.replace(found, notes=[note, *found.notes])
        return found

    def to_label(self, texts: pa.Array, count: int, asked: Sequence[str] = ()) -> Ints:
        """The rows whose answers would teach most, with no text twice or already answered.

        Most are those nearest the threshold. A few are surer matches, or a wrong sense would never be asked about.
        """
        seen = set(map(wording, ["", *asked, *(self.examples.seen if self.examples else ())]))

        def fresh(rows: Ints) -> Iterator[int]:
            for row in rows.tolist():
                if (key := wording(texts[row].as_py() or "")) not in seen:
                    seen.add(key)
                    yield row

        margins, checks = self.scores(texts) - self.threshold, count // _ONE_CHECK_IN
        nearest = np.argsort(np.abs(margins), kind="stable")
        chosen = list(islice(fresh(nearest), count - checks))
        matches = nearest[(margins[nearest] >= 0) & ~np.isin(nearest, chosen)]
        parts = np.array_split(matches, checks) if checks else []
        chosen += [row for part in parts for row in islice(fresh(part[len(part) // 2 :]), 1)]
        return np.array([*chosen, *islice(fresh(nearest), count - len(chosen))], np.int64)

    def overlaps(self, first: int, last: int) -> bool:
        """Whether the context model learned from posts written from `first` until `last`, in microseconds."""
        return self._contexts is not None and self._contexts.overlaps(first, last)

    def topic_words(self) -> list[list[str]]:
        """The most telling words of each dimension of the contexts."""
        return self._contexts.topic_words() if self._contexts else []

    def scores(self, texts: pa.Array) -> Floats:
        """What is compared with `threshold`. Minus infinity is for a text that is not even near."""
        return np.concatenate([np.empty(0), *map(self._scores, _batches(texts))])

    def _scores(self, texts: pa.Array) -> Floats:
        if self.named:  # by how much a text passes the threshold that it passes most
            return np.asarray(np.max([each.scores(texts) - each.threshold for each in self.named.values()], axis=0))
        if not self.keywords:
            return self._scored.scores(texts) if self._scored else np.full(len(texts), -np.inf)
        scores = self.keywords.scores(texts)
        if self._scored and len(passed := np.flatnonzero(scores > 0)):
            scores[passed] = self._scored.scores(texts.take(passed))
        return scores

    def stored_columns(self, posts: pa.Table) -> dict[str, pa.Array]:
        """What a run records of each post's verdict besides `on_topic` and `keywords`."""
        if not (self.has_scores or self.named):
            return {}
        texts, best = topic_text(posts), np.full(len(posts), -np.inf)
        for each in self.named.values() or [self]:
            best = np.maximum(best, each.scores(texts)) if each.has_scores else best
        score = pa.array(best, mask=np.isneginf(best))
        return {"score": score, "topics": self.topics_of(texts)} if self.named else {"score": score}

    def topics_of(self, texts: pa.Array) -> pa.ListArray:
        """The named topics that each text is on."""
        verdicts = [each.scores(texts) >= each.threshold for each in self.named.values()]
        rows, places = np.array(verdicts, bool).reshape(len(verdicts), len(texts)).T.nonzero()
        return _lists(rows, pa.array(list(self.named), pa.string()).take(places), len(texts))

    def matched(self, texts: pa.Array) -> pa.ListArray:
        """The keywords that each text matched, in lower case; null if the topic has no keywords."""
        if found := [each.matched(texts) for each in self.named.values() if each.keywords]:
            pairs = [pa.table({"row": pc.list_parent_indices(each), "name": each.flatten()}) for each in found]
            distinct = pa.concat_tables(pairs).group_by(["row", "name"]).aggregate([])
            distinct = distinct.sort_by([("row", "ascending"), ("name", "ascending")])
            return _lists(distinct["row"].to_numpy(), distinct["name"].combine_chunks(), len(texts))
        if self.keywords is None:
            return pa.nulls(len(texts), TEXTS)
        return pa.concat_arrays([pa.array([], TEXTS), *map(self.keywords.matched, _batches(texts))])

    def columns(self, texts: pa.Array, *, terms: bool = False) -> dict[str, pa.Array]:
        """`on_topic`, `keywords` and, if asked, `terms`, at the cost of one pass.

        A costly topic leaves `on_topic` null wherever its keywords, if any, let the text through. `analyse` settles
        those later, for the few messages that a run gets to see.
        """
        keywords = self.matched(texts)
        passed = pc.list_value_length(keywords).to_numpy() > 0 if self.keywords else np.ones(len(texts), bool)
        on_topic, term_ids = self.analyse(texts, classify=not (self.costly or self.keywords), terms=terms)
        if on_topic is None:
            on_topic = passed.copy()
            if self.sieved and not self.costly:
                on_topic[passed] = self.scores(texts.filter(passed)) >= self.threshold
        columns = {"on_topic": pa.array(on_topic, mask=passed if self.costly else None), "keywords": keywords}
        return columns if term_ids is None else columns | {"terms": term_ids}

    def analyse(
        self, texts: pa.Array, *, classify: bool = True, terms: bool = False
    ) -> tuple[Bools | None, pa.ListArray | None]:
        """Which texts are on topic, and the ids of each one's terms for `contexts`; None for what is not asked."""
        if not terms:
            return self.scores(texts) >= self.threshold if classify else None, None
        scores, found = [np.empty(0)], [pa.array([], _TERMS)]
        for batch in _batches(texts):
            words, bags = self._vocabulary.encode(batch)
            found.append(pa.ListArray.from_arrays(bags.offsets, bags.ids.astype(np.int16)))
            if classify and isinstance(self._scored, TrainedTopic) and not self.keywords:
                scores.append(self._scored.scores_of_words(words))
            elif classify:
                scores.append(self.scores(batch))
        return np.concatenate(scores) >= self.threshold if classify else None, pa.concat_arrays(found)

    def contexts(self, terms: pa.ListArray, owners: Ints, count: int) -> Floats:
        """The LDA mixture of each of `count` owners' messages, pooled; zeros for an owner with no message."""
        contexts = np.zeros((count, self.dimensions))
        if self._contexts and len(owners):
            terms = _whole(terms)
            present, documents = np.unique(owners, return_inverse=True)
            lengths = np.diff(terms.offsets.to_numpy())
            ids = terms.flatten().to_numpy()
            contexts[present] = self._contexts.mixtures(documents.repeat(lengths), ids, len(present))
        return contexts


def _named(name: str, spec: TopicSpec) -> Analyser:
    with naming_topic(name):
        analyser = Analyser(spec)
    if not analyser.has_topic:
        raise EarshotError(f"The topic {name} needs keywords, describe, examples, scorer, or model with topic.")
    return analyser


def _lists(rows: Ints, values: pa.Array, count: int) -> pa.ListArray:
    """A list for each of `count` rows, from values in the order of their rows."""
    return pa.ListArray.from_arrays(np.searchsorted(rows, np.arange(count + 1)).astype(np.int32), values)


def load_analyser(spec: TopicSpec) -> Analyser:
    """The analyser for a spec.

    A process loads each once, so this is cheap to call for every block. Only a keywords file is read each time, so
    that an edit is noticed. A run must not notice one, and passes a `frozen` spec.
    """
    for threshold in (each.threshold for each in (spec, *spec.topics.values())):
        if threshold is not None and not math.isfinite(threshold):
            raise EarshotError(f"--threshold must be a finite number, not {threshold}.")
    return _load(msgspec.json.encode(frozen(spec)))


def frozen(spec: TopicSpec) -> TopicSpec:
    """A spec of the same topic and fingerprint, with the content of its keywords file written in."""
    keywords = [*spec.keywords, *read_keywords(spec.keywords_file)] if spec.keywords_file else spec.keywords
    named = {name: frozen(spec.only(name)) for name in sorted(spec.topics)}
    return replace(spec, keywords=keywords, keywords_file=None, topics=named)


def forget_analysers() -> None:
    """Have the next `load_analyser` read its model, examples and scorer afresh."""
    _load.cache_clear()


@functools.lru_cache(maxsize=4)
def _load(spec: bytes) -> Analyser:
    return Analyser(msgspec.json.decode(spec, type=TopicSpec))


def _check(spec: TopicSpec) -> None:
    ways = {
        "--topic": spec.topic,
        "--scorer": spec.scorer,
        "--examples" if spec.examples else "--describe": spec.examples or spec.describe,
    }
    given = [flag for flag, value in ways.items() if value]
    if spec.topics and spec != TopicSpec(topics=spec.topics, model=spec.model):
        raise EarshotError("With named topics, every setting of a topic but `model` belongs under one of the names.")
    if len(spec.topics) > _MAX_TOPICS:
        raise EarshotError(f"There are {len(spec.topics):,} named topics, and the limit is {_MAX_TOPICS}.")
    for name, each in spec.topics.items():
        if not re.fullmatch(r"\w[\w -]{0,39}", name) or each.topics:
            raise EarshotError(f"The topic {name!r} needs a name of at most 40 letters, and no topics within it.")
    if len(given) > 1:
        raise EarshotError(
            f"{' and '.join(given)} each define the topic. Keep one; only keywords combine with another."
        )
    if spec.looks_like_a_file and os.path.isfile(spec.keywords[0]):
        raise EarshotError(f"{spec.keywords[0]} is a file. Give it to --keywords-file.")
    if spec.topic and not spec.model:
        raise EarshotError("--topic names a class of a trained model. Add --model, or use --keywords or --describe.")
    if spec.threshold is not None and not given:
        raise EarshotError("--threshold applies only to --topic, --scorer, --describe and --examples.")


def _batches(texts: pa.Array | pa.ChunkedArray) -> Iterator[pa.Array]:
    """These bound the memory that tokens and vectors take, and let named topics share each text's vectors."""
    for start in range(0, len(texts), TEXTS_REMEMBERED):
        yield _whole(texts.slice(start, TEXTS_REMEMBERED)).cast(pa.string()).fill_null("")


def _whole(column: pa.Array | pa.ChunkedArray) -> pa.Array:
    return column.combine_chunks() if isinstance(column, pa.ChunkedArray) else column
