"""What the files that define a topic may hold: a list of keywords, or texts that are labelled as on topic or not."""

from collections.abc import Callable
from functools import lru_cache, partial

from policy_state.errors import EarshotError
from transforms.classify.keywords import MAX_KEYWORDS, check_new_keyword, parse_keyword
from transforms.classify.spec import TopicSpec, naming_topic
from transforms.parse.lists import ListFile, keyword_entries


def check_new_keywords(spec: TopicSpec, earlier: TopicSpec | None = None) -> None:
    """Refuse what a user gives now and could never match. The keywords of a study's `earlier` topic may stay."""
    old = [earlier, *earlier.topics.values()] if earlier else []
    check = partial(check_new_keyword, in_use={keyword for each in old for keyword in each.keywords})
    for name, each in [("", spec), *spec.topics.items()]:
        with naming_topic(name):
            for keyword in each.keywords:
                check(keyword)
            if each.keywords_file:
                read_keywords(each.keywords_file, check)


def read_keywords(path: str, check: Callable[[str], object] = parse_keyword) -> list[str]:
    """The keywords in a list, a table with a header, or JSON, each as it could be given to --keywords."""
    return list(_keywords_in(ListFile.read(path, "keyword", 2), check))


@lru_cache(maxsize=4)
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
