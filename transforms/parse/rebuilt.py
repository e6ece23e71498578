"""Read a table that is only a platform's records flattened, by giving each row back to that platform's reader."""

import json
import re
from collections.abc import Sequence
from dataclasses import dataclass, field

from transforms.parse.cells import nested
from transforms.parse.identifiers import Rounded, rounded_example
from transforms.parse.layout import Row
from transforms.parse.platforms.common import Item
from transforms.parse.problems import Unusable
from transforms.parse.records import read_items
from transforms.posts import Post

# A table qualifies if each pattern matches one of its columns. These are what the platform's reader needs to tell the
# kinds apart; a table that was pared down further is read by its columns' names.
_MARKS = {
    "twitter-v1": r"user(\.id|\.id_str)? retweeted_status(\.user(\..*)?)? in_reply_to_user_id(_str)?",
    "x-v2": r"author_id referenced_tweets entities(\.mentions)?",
    "mastodon": r"account(\.id)? content",
    "bluesky": r"(post\.)?author\.did|post|author (post\.)?record(\.text)?|post",
    "jetstream": r"did time_us commit(\.record(\..*)?)?",
}


@dataclass(frozen=True)
class Rebuilt:
    """Stands where a `Layout` would."""

    platform: str
    needed: list[str]
    columns: dict[str, str] = field(default_factory=dict)  # none has a role

    @property
    def name(self) -> str:
        return f"flattened {self.platform}"

    def items(self, row: Row) -> list[Item]:
        try:
            record = json.dumps(nested(row), default=str).encode()
        except (TypeError, RecursionError):
            return [Unusable("a cell holds an object that no platform writes")]
        return read_items(record, self.platform)


def flattened_platform(names: Sequence[str]) -> Rebuilt | None:
    """The platform whose records a table with these columns may hold."""
    for platform, marks in _MARKS.items():
        if all(any(re.fullmatch(mark, name) for name in names) for mark in marks.split()):
            return Rebuilt(platform, list(names))
    return None


def fits(rebuilt: Rebuilt, sample: Sequence[Row]) -> bool:
    """Whether the platform's reader takes nearly all of these rows. It has no way round rounded ids, as a table has."""
    items = [item for row in sample for item in rebuilt.items(row)]
    posts = [item for item in items if isinstance(item, Post)]
    problems = [item for item in items if isinstance(item, Unusable)]
    if any(isinstance(problem, Rounded) for problem in problems):
        return False
    is_rounded = rounded_example(post.id for post in posts) or rounded_example(post.author for post in posts)
    return len(posts) > 9 * len(problems) and not is_rounded
