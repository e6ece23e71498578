"""What the files that define a topic may hold: a list of keywords, or texts that are labelled as on topic or not."""

import functools
from collections.abc import Callable, Sequence

from policy_state.errors import EarshotError
from transforms.classify.keywords import MAX_KEYWORDS, check_new_keyword, parse_keyword
from transforms.classify.spec import TopicSpec, naming_topic
from transforms.parse.lists import LABEL_COLUMNS, TEXT_COLUMNS, ListFile, keyword_entries, open_table, read_columns


def check_new_keywords(spec: TopicSpec, earlier: TopicSpec | None = None) -> None:
    """Refuse what a user gives now and could never match. The keywords of a study's `earlier` topic may stay."""
    old = [earlier, *earlier.topics.values()] if earlier else []
    check = functools.partial(check_new_keyword, in_use={keyword for each in old for keyword in each.keywords})
    for name, each in [("", spec), *spec.topics.items()]:
        with naming_topic(name):
            for keyword in each.keywords:
                check(keyword)
            if each.keywords_file:
                read_keywords(each.keywords_file, check)


def read_keywords(path: str, check: Callable[[str], object] = parse_keyword) -> list[str]:
    """The keywords in a list, a table with a header, or JSON, each as it could be given to --keywords."""
    return list(_keywords_in(ListFile.read(path, "keyword", 2), check))


@functools.lru_cache(maxsize=4)
def _keywords_in(file: ListFile, check: Callable[[str], object]) -> tuple[str, ...]:
    keywords: dict[str, None] = {}
    for line, keyword in keyword_entries(file):
        try:
            check(keyword)
            keywords[keyword] = None
        except EarshotError as error:
            raise file.error(line, str(error)) from None
        if len(keywords) > MAX_KEYWORDS:
            raise file.error(line, f"the limit is {MAX_KEYWORDS:,} keywords.")
    if not keywords:
        raise EarshotError(f"{file.name} holds no keywords. Write one a line.")
    return tuple(keywords)


_YES, _NO = ("yes", "y", "true", "1", "1.0"), ("no", "n", "false", "0", "0.0")


def read_answers(
    path: str, encoding: str | None = None, also: Sequence[str] = ()
) -> tuple[list[bool | None], dict[str, list[str]]]:
    """Each row's answer, None if it has none yet, and the table's `text` with whichever of `also` it has."""
    file = open_table(path, f"There is no file of labelled texts at {path}.")
    wanted = {"text": TEXT_COLUMNS, "label": LABEL_COLUMNS} | {name: [name] for name in also}
    columns = read_columns([file], wanted, encoding, optional=also)
    for number, label in enumerate(columns["label"], 1):
        if label.lower() not in ("", *_YES, *_NO):
            raise EarshotError(f"{path}: example {number} has the label {label[:40]!r}. Write yes or no.")
    return [label.lower() in _YES if label else None for label in columns["label"]], columns
