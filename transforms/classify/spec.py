"""How a user says what is on topic. Each field is a flag and a key of the study file."""

from typing import Annotated, Literal

import msgspec
from msgspec import Meta

# These may name a file beside the study file. In `scorer`, the path is what comes before the last colon.
PATH_FIELDS = ("keywords_file", "model", "scorer", "examples", "embedding_model")


class TopicSpec(msgspec.Struct, frozen=True, kw_only=True, forbid_unknown_fields=True):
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
        str, Meta(description="For --describe and --examples: a Hugging Face name, or a folder with an ONNX model.")
    ] = "Xenova/all-MiniLM-L6-v2"
    threshold: Annotated[
        float | None, Meta(description="The lowest score that is on topic. `earshot preview` shows the default.")
    ] = None

    @property
    def looks_like_a_file(self) -> bool:
        """Whether the only keyword may be a path that was meant for --keywords-file."""
        return len(self.keywords) == 1 and self.keywords[0].endswith((".txt", ".csv"))

    @property
    def is_only_keywords(self) -> bool:
        """Whether applying it touches no file, model or code."""
        return self == TopicSpec(keywords=self.keywords, match=self.match) and not self.looks_like_a_file
