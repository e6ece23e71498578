"""A topic by meaning, from a description or answers. A fast model sees every post, and a slow one those in doubt."""

from collections.abc import Sequence
from itertools import compress
from typing import Literal, NamedTuple

import msgspec
import numpy as np
import pyarrow as pa
from msgspec.structs import replace

from policy_state.arrays import Bools, Floats, one_thread
from policy_state.errors import EarshotError
from transforms.classify import reference
from transforms.classify.answers import Answer, are_unseen, load_answers
from transforms.classify.embedder import Embedder, Vectors, load_embedder, readable, unit
from transforms.classify.spec import ENGLISH_MODEL, MULTILINGUAL_MODEL, TopicSpec, digest
from transforms.parse.lists import read_file

MAX_EXAMPLES = 5000
_FOLDS = 5

# Thresholds are counted in spreads: the standard deviation of a model's cosines between unrelated texts.
_SUBJECT, _EVENT = 2.1, 5.0  # posts on a broad subject are far less like its description than those on one event
_SHARED_LANGUAGE = 1.0  # what texts gain just by being in one language that is not the reference's
_SLOPE = 0.87  # the log-odds of being on topic, for each spread by which a post passes the description's threshold
_FULL_VARIANCE, _FAST_VARIANCE, _OFFSET_VARIANCE = 15, 10, 2  # the priors of what answers may change
_LEANING = 0.6  # in log-odds: F1 is highest if posts are taken a little before they are likelier on topic than not
_DOUBT = (-2.0, 2.5)  # in log-odds
_GUESS_WORTH = 10  # answers of yes, in saying what the topic's posts resemble
_ENOUGH_YES = 40  # fewer answers of yes are weighted up, or a rare topic would accept almost nothing


class Line(msgspec.Struct, frozen=True):
    """A linear function of a text's vector."""

    weights: list[float]
    offset: float = 0.0


class Fit(msgspec.Struct, frozen=True, kw_only=True):
    """All that a topic by meaning needs to judge a post. It holds no text of its examples."""

    format_version: Literal[1] = 1
    model: str
    checksum: str  # of the model's files
    fingerprint: str
    full: Line
    fast: Line | None = None
    near: Line | None = None  # if this is negative, a post resembles no answer of yes, whatever `fast` makes of it
    doubt: tuple[float, float]  # the values of `fast` for which `full` is asked
    threshold: float
    is_log_odds: bool  # else the lines give cosines
    taught: list[str] = []  # `mark_of` each answer


def mark_of(text: str, label: bool) -> str:
    """A short hash of an answer, which tells a file that has only lost answers from one that was changed."""
    return digest(text, str(label))[:8]


class Meaning:
    """A topic that scores a text by a `Fit`: with a cosine or, once it has answers of no, from 0 to 1."""

    def __init__(self, fit: Fit) -> None:
        self.fit, self.threshold, self.fingerprint = fit, fit.threshold, fit.fingerprint
        self.embedder = load_embedder(fit.model)
        if self.embedder.checksum != fit.checksum:
            raise EarshotError(f"The files of {fit.model} here are not those that the topic learned with.")

    def scores(self, texts: pa.Array) -> Floats:
        bodies, (low, high) = list(map(readable, texts.to_pylist())), self.fit.doubt
        values = np.full(len(bodies), (low + high) / 2)
        if self.fit.fast and self.embedder.fast:
            values = _values(self.fit.fast, vectors := self.embedder.fast(bodies))
            if self.fit.near:
                values = np.where(_values(self.fit.near, vectors) < 0, values.clip(max=low), values)
        values[[row for row in np.flatnonzero(values > low) if self.embedder.is_foreign(bodies[row])]] = -np.inf
        in_doubt = np.flatnonzero((low < values) & (values < high))
        values[in_doubt] = _values(self.fit.full, self.embedder.both([bodies[row] for row in in_doubt], brief=True))
        return np.where(np.isfinite(values), _chance(values), -np.inf) if self.fit.is_log_odds else values


class Examples:
    """What defines a topic by meaning: its description and its answers, with the embedder that reads them."""

    def __init__(self, spec: TopicSpec) -> None:
        answers = _checked(spec.examples) if spec.examples else []
        # Sorted, so that the order of the rows does not matter.
        self.yes, self.no = (
            sorted({row.text for row in answers if row.label is label and not row.is_test}) for label in (True, False)
        )
        tests = [row for row in answers if row.is_test and row.label is not None]
        self.tests = list(compress(tests, are_unseen((row.text for row in tests), self.yes + self.no)))
        self.seen = [row.text for row in answers if row.label is not None]
        self._description = (spec.describe or "").strip()
        if not (self.yes or self._description):
            raise EarshotError(f"{spec.examples} has no example labelled yes.")
        self.embedder = _embedder_for(spec.embedding_model, self._description, self.yes)
        self.warnings = []
        if self.embedder.source != spec.embedding_model:
            self.warnings.append(f"The topic seems not to be in English, so it uses {MULTILINGUAL_MODEL}.")
        if foreign := sum(self.embedder.is_foreign(readable(text)) for text in self.yes):
            self.warnings.append(f"{foreign:,} examples of yes seem not to be in English, and were left out.")
        if unlabelled := len(answers) - len(self.seen):
            self.warnings.append(f"{spec.examples} has {unlabelled:,} rows with no label, which were left out.")

    def topic(self) -> Meaning:
        return Meaning(fit_topic(self.embedder, self._description, self.yes, self.no))

    def cross_validated(self, threshold: float | None) -> tuple[pa.Array, Bools, Bools] | None:
        """The examples, their labels, and the verdict on each of a topic fitted without it; None if too few."""
        if len(self.yes) < _FOLDS or 0 < len(self.no) < _FOLDS:
            return None
        texts = np.array(self.yes + self.no, object)
        truth = np.arange(len(texts)) < len(self.yes)
        # Dealt in turn, each fold has its share of both answers. The shuffle parts texts that merely sort together.
        rng = np.random.default_rng(0)
        folds = np.concatenate([rng.permutation(len(answers)) % _FOLDS for answers in (self.yes, self.no)])
        said = np.zeros(len(texts), bool)
        for held_out in (folds == fold for fold in range(_FOLDS)):
            yes, no = (texts[side & ~held_out].tolist() for side in (truth, ~truth))
            topic = Meaning(fit_topic(self.embedder, self._description, yes, no))
            scores = topic.scores(pa.array(texts[held_out], pa.string()))
            said[held_out] = scores >= (topic.threshold if threshold is None else threshold)
        return pa.array(texts, pa.string()), truth, said


def load_fit(path: str) -> Meaning:
    try:
        return Meaning(msgspec.json.decode(read_file(path, f"The run has lost {path}."), type=Fit))
    except msgspec.DecodeError as error:
        raise EarshotError(f"{path} is damaged, or is from a later Earshot: {error}.") from None


def _checked(path: str) -> list[Answer]:
    answers = load_answers(path)
    if len(answers) > MAX_EXAMPLES:
        raise EarshotError(f"{path} has {len(answers):,} examples; the limit is {MAX_EXAMPLES:,}. Use `earshot train`.")
    for number, row in enumerate(answers, 1):
        if not row.text:
            raise EarshotError(f"{path}: example {number} has no text.")
    return answers


def _embedder_for(model: str, description: str, yes: Sequence[str]) -> Embedder:
    """The default model gives way to a multilingual one if the description, or most examples, are not in English."""
    embedder = load_embedder(model)
    foreign = list(filter(embedder.is_foreign, map(readable, yes)))
    # Names alone, as in "Typhoon Haiyan Yolanda", are broken into pieces in any language.
    if not (description.istitle() and description.isascii()) and embedder.is_foreign(readable(description)):
        foreign = [description]
    elif 2 * len(foreign) <= len(yes):
        return embedder
    if model != ENGLISH_MODEL:
        raise EarshotError(
            f"--embedding-model {model} knows only English, and {foreign[0][:60]!r} seems to be in another language. "
            "It would score posts by their language and not their meaning. Drop the flag, for a multilingual model."
        )
    return load_embedder(MULTILINGUAL_MODEL)


def fit_topic(embedder: Embedder, description: str, yes: Sequence[str], no: Sequence[str]) -> Fit:
    """Fit a topic to a description, to answers, or to both. The order of the texts must be fixed."""
    fingerprint = digest("meaning", embedder.checksum, description, digest(*yes), digest(*no))
    taught = sorted(mark_of(text, label) for texts, label in [(yes, True), (no, False)] for text in texts)
    described = [readable(description)] if description else []
    yes, no = ([text for text in map(readable, texts) if text and not embedder.is_foreign(text)] for texts in (yes, no))
    if not any([*described, *yes]):
        raise EarshotError("The topic's description or examples hold no words once links and @mentions are removed.")
    subjects, posts = embedder.both(reference.SUBJECTS + reference.EVENTS), embedder.both(reference.POSTS)
    spread = float(np.einsum("sd,pd->sp", subjects, posts).std())
    strictness = _strictness(embedder, described[0]) if described and (no or not yes) else None

    is_yes = np.arange(len(yes) + len(no)) < len(yes)

    def guess_from(answers: Vectors, description: Vectors) -> _Guess:
        if strictness is None:
            return _like(np.vstack([answers[is_yes], description]).astype(np.float64), spread)
        return _Guess(description[0].astype(np.float64), strictness * spread, np.empty(0))

    answers = embedder.both(yes + no, brief=True)
    guess = guess_from(answers, embedder.both(described))
    fit = Fit(
        model=embedder.source,
        checksum=embedder.checksum,
        fingerprint=fingerprint,
        full=_learned(guess, answers, is_yes, spread, _FULL_VARIANCE) if no else Line(guess.direction.tolist()),
        doubt=_DOUBT if no else (guess.threshold / 2, guess.threshold + 4 * spread),
        threshold=0.5 if no else round(guess.threshold, 3),
        is_log_odds=bool(no),
        taught=taught,
    )
    if embedder.fast is None:
        return fit
    answers = embedder.fast(yes + no)
    rough = guess_from(answers, embedder.fast(described))
    if not no:  # its cosines may run higher or lower than the full ones, and must meet the same threshold
        return replace(fit, fast=Line(rough.direction.tolist(), guess.threshold - rough.threshold))
    # A regression takes "unlike every answer of no" for a sign of yes, so a stream of other subjects would be in doubt.
    near = Line(unit(answers[is_yes].sum(axis=0) + _GUESS_WORTH * rough.direction).tolist(), -_SUBJECT * spread)
    return replace(fit, fast=_learned(rough, answers, is_yes, spread, _FAST_VARIANCE), near=near)


class _Guess(NamedTuple):
    """Where the topic lies, before any answer of no."""

    direction: Floats
    threshold: float  # of the cosine with it
    left_out: Floats  # each example's cosine with the direction that the others give


def _strictness(embedder: Embedder, description: str) -> float:
    """A description's threshold in spreads, by how far it stands from the reference's subjects towards its events."""
    subjects, events = embedder.both(reference.SUBJECTS), embedder.both(reference.EVENTS)
    to_subject, to_event = subjects.mean(axis=0), events.mean(axis=0)
    # Where a subject and an event stand that did not help to place those two.
    subject = np.mean((to_event - _means_of_others(subjects)) * subjects, axis=0).sum()
    event = np.mean((_means_of_others(events) - to_subject) * events, axis=0).sum()
    place = np.sum(embedder.both([description])[0] * (to_event - to_subject))
    is_foreign = embedder.is_multilingual and not description.isascii()
    return float(np.interp(place, [subject, event], [_SUBJECT, _EVENT]) + _SHARED_LANGUAGE * is_foreign)


def _like(examples: Floats, spread: float) -> _Guess:
    """The examples' mean. The more alike they are, the nearer to it a post must be."""
    if len(examples) == 1:
        return _Guess(examples[0], _EVENT * spread, np.empty(0))
    others = _means_of_others(examples)
    left_out = np.sum(examples * others, axis=1) / np.linalg.norm(others, axis=1)
    return _Guess(unit(examples.mean(axis=0)), _SUBJECT * spread + max(0, float(np.median(left_out))) / 2, left_out)


def _learned(guess: _Guess, vectors: Vectors, is_yes: Bools, spread: float, variance: float) -> Line:
    """Logistic regression that starts from the guess, so that what no answer is near keeps the guess's verdict."""
    from scipy.optimize import minimize  # slow to import, and keywords have no need of it

    cosines, slope = np.sum(vectors * guess.direction, axis=1), _SLOPE / spread
    cosines[: len(guess.left_out)] = guess.left_out
    before = slope * (cosines - guess.threshold)
    yes, no = int(is_yes.sum()), int(np.sum(~is_yes))
    weights = np.where(is_yes, max(1, min(_ENOUGH_YES, no) / max(1, yes)), 1)
    scales = np.sqrt([variance] * vectors.shape[1] + [_OFFSET_VARIANCE])
    features = np.column_stack([vectors, np.ones(len(vectors))]) * scales

    def loss(change: Floats) -> tuple[float, Floats]:
        odds = before + features @ change
        value = weights @ (np.logaddexp(0, odds) - is_yes * odds) + change @ change / 2
        return value, (weights * (_chance(odds) - is_yes)) @ features + change

    with one_thread(guess):  # every process that fits this must get the same bits
        change = minimize(loss, np.zeros(len(scales)), jac=True, method="L-BFGS-B").x * scales
    offset = change[-1] - slope * guess.threshold + _LEANING
    return Line((slope * guess.direction + change[:-1]).tolist(), float(offset))


def _means_of_others(vectors: Floats | Vectors) -> Floats:
    return np.asarray((vectors.sum(axis=0) - vectors) / (len(vectors) - 1))


def _chance(log_odds: Floats) -> Floats:
    return np.asarray(np.exp(-np.logaddexp(0, -log_odds)))


def _values(line: Line, vectors: Vectors) -> Floats:
    """By plain sums, since BLAS rounds a row differently in batches of different sizes."""
    values = np.sum(vectors * np.array(line.weights, np.float32), axis=1).astype(np.float64) + line.offset
    return np.where(vectors.any(axis=1), values, -np.inf)
