"""Whether a table's row is a post, a repost or a reply."""

import re
from collections.abc import Mapping
from typing import Any

from transforms.parse.identifiers import filled
from transforms.parse.problems import Unusable, quoted
from transforms.posts import KINDS

KIND_WORDS = {
    spelling: kind
    for kind, spellings in {
        "post": "post tweet original status quote quoted quote_tweet quotetweet submission toot mention",
        "repost": "repost reposted retweet retweeted rt reblog boost share",
        "reply": "reply replied_to replies_to reply_to comment",
    }.items()
    for spelling in spellings.split()
}
FLAG_WORDS = {
    **dict.fromkeys(["true", "t", "yes", "y", "1", "1.0", "wahr", "vrai", "verdadero"], True),
    **dict.fromkeys(["false", "f", "no", "n", "0", "0.0", "falsch", "faux", "falso"], False),
}
# For each kind: the role that says yes or no, the roles that only this kind fills, and X's word for it.
_EVIDENCE = {
    "repost": ("is_repost", ("original", "reposted_id", "reposted"), re.compile(r"type\W+retweeted")),
    "reply": ("is_reply", ("parent", "replied_id", "replied"), re.compile(r"type\W+replied_to")),
}
# A handle may go on as @name@server or @name.example.org.
_LEADING = re.compile(r"\s*(RT ?)?@(\w+(?:@[\w.-]*\w|(?:-\w+)*(?:\.[a-z0-9-]+)*\.[a-z]{2,}\b)?)")


def word(value: object) -> str:
    return str(value).strip().lower().replace(" ", "_")


def named_kind(value: object) -> str | None:
    if value in KINDS:
        return str(value)
    if filled(value) is None:
        return None
    if word(value) not in KIND_WORDS:
        raise Unusable(f"the kind {quoted(value)} is not post, repost or reply")
    return KIND_WORDS[word(value)]


def written_as(text: str) -> tuple[str | None, str | None]:
    """The kind and handle that a leading "RT @name" or "@name" implies."""
    leading = _LEADING.match(text)
    return (None, None) if leading is None else ("repost" if leading[1] else "reply", leading[2])


def inferred_kind(cells: Mapping[str, Any], written: str | None) -> str:
    """`cells` is by role, None where empty. Columns are believed; the text speaks for a kind that none covers."""
    for kind, (flag, signs, reference) in _EVIDENCE.items():
        if cells.get(flag) is not None:
            found = FLAG_WORDS.get(word(cells[flag]), False)
        elif "references" in cells:
            found = bool(reference.search(str(cells["references"])))
        elif any(sign in cells for sign in signs):
            found = any(cells.get(sign) for sign in signs)
        else:
            found = written == kind
        if found:
            return kind
    return "reply" if "kind" not in cells and (cells.get("target") or cells.get("target_id")) else "post"
