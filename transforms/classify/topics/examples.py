"""A table of texts that someone has labelled as on topic or not."""

from collections.abc import Sequence

from policy_state.errors import EarshotError
from transforms.classify.files import read_file
from transforms.parse.lists import table_columns

TEXT_COLUMNS = ["text", "tweet", "post", "message", "content"]
LABEL_COLUMNS = ["label", "class", "category", "topic", "on_topic"]
_YES, _NO = ("yes", "y", "true", "1", "1.0"), ("no", "n", "false", "0", "0.0")


def read_answers(
    path: str, encoding: str | None = None, also: Sequence[str] = ()
) -> tuple[list[bool | None], dict[str, list[str]]]:
    """Each row's answer, None if it has none yet, and the table's `text` with whichever of `also` it has."""
    content = read_file(path, f"There is no file of labelled texts at {path}.", unpack=True)
    wanted = {"text": TEXT_COLUMNS, "label": LABEL_COLUMNS} | {name: [name] for name in also}
    columns = table_columns(content, path, wanted, encoding, optional=also)
    for number, label in enumerate(columns["label"], 1):
        if label.lower() not in ("", *_YES, *_NO):
            raise EarshotError(f"{path}: example {number} has the label {label[:40]!r}. Write yes or no.")
    return [label.lower() in _YES if label else None for label in columns["label"]], columns
