"""A table of texts that someone has labelled as on topic or not."""

from collections.abc import Sequence
from contextlib import suppress

from pipeline.inputs.tables import read_columns
from policy_state.errors import EarshotError

TEXT_COLUMNS = ["text", "tweet", "post", "message", "content"]
LABEL_COLUMNS = ["label", "class", "category", "topic", "on_topic"]
_YES, _NO = ("yes", "y", "true", "1", "1.0"), ("no", "n", "false", "0", "0.0")


def read_answers(
    path: str, encoding: str | None = None, also: Sequence[str] = ()
) -> tuple[list[bool | None], dict[str, list[str]]]:
    """Each row's answer, None if it has none yet, and the table's `text` with whichever of `also` it has."""
    wanted = {"text": TEXT_COLUMNS, "label": LABEL_COLUMNS}
    columns = read_columns(path, wanted, encoding)
    with suppress(EarshotError):
        columns = read_columns(path, wanted | {name: [name] for name in also}, encoding)
    for number, label in enumerate(columns["label"], 1):
        if label.lower() not in ("", *_YES, *_NO):
            raise EarshotError(f"{path}: example {number} has the label {label[:40]!r}. Write yes or no.")
    return [label.lower() in _YES if label else None for label in columns["label"]], columns
