"""How a user says what is on topic, and what a run records of the model that then decided."""

import hashlib
from collections.abc import Collection, Iterator
from contextlib import contextmanager
from typing import Annotated, Literal, NamedTuple

import msgspec
from msgspec import Meta

from policy_state.errors import EarshotError

# These may name a file beside the study file. In `scorer`, the path is what comes before the last colon.
PATH_FIELDS = ("keywords_file", "model", "scorer", "examples", "embedding_model")
FITTED = ".fit.json"  # ends the name of what a run keeps in place of the examples
ENGLISH_MODEL = "Xenova/all-MiniLM-L6-v2"
MULTILINGUAL_MODEL = "sentence-transformers/paraphrase-multilingual-MiniLM-L12-v2"


class TopicSpec(msgspec.Struct, frozen=True, kw_only=True, forbid_unknown_fields=True):
    """What is on topic, as a user says it. Each field is a flag and a key of the study file."""

    keywords: Annotated[
        list[str], Meta(description="On topic if any of these words or phrases occurs. A leading - excludes.")
    ] = []
    keywords_file: Annotated[str | None, Meta(description="A file of keywords, one a line.")] = None
    match: Annotated[
        Literal["exact", "loose"],
        Meta(description="With loose, keywords also ignore accents, and match in #CamelCase and hyphenated forms."),
    ] = "exact"
    model: Annotated[
        str | None, Meta(description="A model from `earshot train`, for contexts and, with --topic, for classifying.")
    ] = None
    topic: Annotated[str | None, Meta(description="One of the model's topics or classes, such as politics.")] = None
    scorer: Annotated[
        str | None,
        Meta(description="Your function from a list of texts to their scores: FILE.py:FUNCTION or MODULE:FUNCTION."),
    ] = None
    describe: Annotated[str | None, Meta(description="The topic in one sentence, matched by sentence embeddings.")] = (
        None
    )
    examples: Annotated[
        str | None, Meta(description="A table of `text` and `label` (yes or no), learned from by sentence embeddings.")
    ] = None
    embedding_model: Annotated[
        str, Meta(description="For --describe and --examples: a Hugging Face name, or a folder with the model.")
    ] = ENGLISH_MODEL
    threshold: Annotated[
        float | None, Meta(description="The lowest score that is on topic. `earshot preview` shows the default.")
    ] = None
    topics: Annotated[
        "dict[str, TopicSpec]", Meta(description="Several named topics: a TOML file with a [topics.NAME] for each.")
    ] = {}

    def only(self, name: str | None) -> "TopicSpec":
        """One of the named topics, with the study's model if it names a class of that; or with None, the whole."""
        if name is None:
            return self
        if name not in self.topics:
            raise no_such_topic(name, self.topics)
        own = self.topics[name]
        return msgspec.structs.replace(own, model=own.model or (own.topic and self.model))

    @property
    def is_fitted(self) -> bool:
        """Whether `examples` names what a run learned from some, and not a table."""
        return (self.examples or "").endswith(FITTED)

    @property
    def looks_like_a_file(self) -> bool:
        """Whether the only keyword may be a path that was meant for --keywords-file."""
        return len(self.keywords) == 1 and self.keywords[0].endswith((".txt", ".csv"))

    @property
    def is_only_keywords(self) -> bool:
        """Whether applying it touches no file, model or code."""
        return self == TopicSpec(keywords=self.keywords, match=self.match) and not self.looks_like_a_file


def no_such_topic(name: str, names: Collection[str]) -> EarshotError:
    choices = f"The topics are: {', '.join(names)}." if names else "The study has no named topics."
    return EarshotError(f"There is no topic {name!r}. {choices}")


class Estimate(NamedTuple):
    """A share with its 95% interval. The value is None if there was nothing to divide by."""

    value: float | None
    low: float
    high: float


class Judge(msgspec.Struct, frozen=True, kw_only=True):
    """The model that scored a topic, as a reviewer would ask about it."""

    topic: str = ""  # its name, in a study of several
    model: str
    checksum: Annotated[str, Meta(description="SHA-256 of the model, or the fingerprint of a scorer's file.")]
    threshold: float
    answers: Annotated[int, Meta(description="The answers that it learned from.")] = 0
    tests: Annotated[int, Meta(description="Further answers, on posts drawn at random, that measure it.")] = 0
    precision: Estimate | None = None
    recall: Estimate | None = None


def digest(*parts: str | bytes) -> str:
    """A short fingerprint of these parts in this order."""
    hashes = (hashlib.sha256(part.encode() if isinstance(part, str) else part).digest() for part in parts)
    return hashlib.sha256(b"".join(hashes)).hexdigest()[:16]


@contextmanager
def naming_topic(name: str) -> Iterator[None]:
    """Say in an error which of a study's topics is at fault. A study's only topic has no name."""
    try:
        yield
    except EarshotError as error:
        if not name:
            raise
        raise EarshotError(f"The topic {name}: {error}") from None
