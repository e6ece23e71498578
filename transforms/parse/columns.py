"""The roles that a table's columns can have, and the names that people and programs usually give them.

Names are compared without case, spaces or punctuation, so `user.screen_name` also covers `User Screen Name`.
A role's names come best first. A bar divides them into ranks: a name of a later rank is vaguer, and gives way to one
of an earlier rank without question. The layouts of particular tools are in `tools.toml`.
"""

import re
from collections.abc import Callable, Iterable, Sequence
from functools import cache, lru_cache
from importlib.resources import files
from typing import Any

import msgspec
import numpy as np

from transforms.parse.values import content_id, filled, post_reference

Cells = dict[str, Any]  # a row's, by role

_NAMES = {
    "id": "tweet_id_str tweet_id status_id post_id comment_id | id_str | id | message_id | uri post_uri",
    "author_id": """author_id author_id_str user_id_str user_id from_user_id from_user_id_str user_did author_did
        | account_id from_id sender_id from_id.user_id sender_id.user_id | did external_author_id""",
    "author": """user_screen_name screen_name author_screen_name author_username user_username author_handle
        user_handle handle twitter_handle account_acct acct | from_user_name from_user account_username
        | username author user account | author_name name | sender_username sender""",
    "long_text": "extended_tweet.full_text note_tweet.text full_text raw_content",
    "text": """text full_text tweet_text raw_content content body tweet post_text record.text message status_text
        tweet_content | comment selftext post status tweets rendered_content | title""",
    "title": "title",
    "time": """time timestamp_utc unix_timestamp date_unixtime created_utc created_at timestamp datetime tweet_time
        tweet_created tweet_created_at created created_time created_date creation_date date_created publish_date
        published_at published posted_at posted post_date tweet_date tweet_timestamp timestamp_ms date_utc time_utc
        datetime_utc utc created_at_utc utc_time utc_timestamp unix_time epoch epoch_time date local_time
        | indexed_at | record.created_at""",
    "chat": "chat_id channel_id peer_id group_id chat channel chat_name channel_name channel_username chat_title",
    "date": "date day",
    "offset": "timezone utc_offset tz",
    "kind": "kind tweet_type post_type type",
    "target_id": "target_id",
    "target": "target",
    "references": "referenced_tweets",
    "is_repost": "is_retweet is_repost is_reblog is_boost retweet is_forward is_forwarded",
    "original": """original retweeted_id retweet_id retweet_status_id retweeted_status_id retweeted_status.id_str
        referenced_tweets.retweeted.id retweeted_tweet.id retweet_tweetid retweet_or_quote_id repost_of reblog.id
        retweeted_status retweeted_tweet reblog""",
    "reposted_id": """retweeted_user_id retweet_user_id retweeted_status.user.id_str retweeted_status.user.id
        retweeted_tweet.user.id retweeted_author_id reposted_user_id retweet_or_quote_user_id user_rt_id
        reblog.account.id retweet.author.id retweeted_tweet.author.id""",
    "reposted": """retweeted_username retweeted_user retweeted_screen_name retweet_screen_name retweet_username
        retweeted_status.user.screen_name retweeted_tweet.user.username retweet_or_quote_screen_name reposted_user
        reblog.account.acct retweet.author.username retweeted_tweet.author.username""",
    "original_long_text": "retweeted_status.extended_tweet.full_text",
    "original_text": """retweeted_status.full_text retweeted_status.text retweet_text retweeted_text
        retweeted_tweet.raw_content retweeted_tweet.content reblog.content retweeted_tweet.text""",
    "is_reply": "is_reply",
    "parent": """in_reply_to_status_id in_reply_to_status_id_str in_reply_to_tweet_id referenced_tweets.replied_to.id
        reply_to_status_id reply_to_sid to_tweetid to_post_uri in_reply_to_id parent_id replied_to_post replied_to_id
        reply_to_id reply_to_message_id reply_to_msg_id reply_to.reply_to_msg_id record.reply.parent.uri
        reply.parent.uri reply_parent_uri reply_parent reply_to_uri parent_uri parent
        reply_to_tweet_id parent_tweet_id parent_comment_id reference.message_id is_reply_to""",
    "replied_id": """in_reply_to_user_id_str in_reply_to_user_id reply_to_user_id reply_to_uid to_user_id to_user_did
        in_reply_to_account_id""",
    "replied": """in_reply_to_screen_name in_reply_to_username in_reply_to_user.username in_reply_to_user
        reply_to_screen_name reply_to_sn reply_to_user replied_user replied_to_user replied_author to_username to_user
        parent_author reply_to in_reply_to replied_to replying_to to in_reply_to_author is_reply_to_name""",
    "root": """root conversation_id_str conversation_id thread_id to_root_post_uri record.reply.root.uri reply.root.uri
        reply_root_uri reply_root root_uri in_reply_root""",
    "quoted": """quoted_status_id_str quoted_status_id quoted_status.id_str quoted_id quoted_tweet_id quoted_tweet.id
        referenced_tweets.quoted.id quoted_uri quoted_post""",
    "quoted_author_id": "quoted_status.user.id_str quoted_status.user.id quoted_user_id quoted_tweet.user.id",
    "quoted_author": "quoted_status.user.screen_name quoted_screen_name quoted_user quoted_tweet.user.username",
    "language": "language lang tweet_language langs languages record.langs",
    "links": "links urls outlinks entities.urls urls_expanded_url expanded_urls expanded_url",
    "hashtags": "hashtags entities.hashtags",
    "attached": "attached",
    "quoted_text": """quoted_status.extended_tweet.full_text quoted_status.full_text quoted_status.text quoted_text
        quoted_tweet.raw_content quoted_tweet.content""",
    "card_title": "card_title",
    "card_description": "card_description",
    "alt_text": "media_alt_texts alt_text ext_alt_text",
    "name": "display_name author_display_name user_display_name account_display_name author_name user_name",
    "description": "user_description author_description user_raw_description user_bio",
    "followers": """followers_count followers user_followers_count user_followers author_followers
        author.public_metrics.followers_count account_followers_count follower_count""",
}
RANKED_NAMES = {role: [rank.split() for rank in names.split("|")] for role, names in _NAMES.items()}
USUAL_NAMES = {role: names.replace("|", " ").split() for role, names in _NAMES.items()}

# Each role that holds handles, and the one that holds the same accounts' ids.
ID_ROLE_OF = {"author": "author_id", "target": "target_id", "reposted": "reposted_id", "replied": "replied_id"}


@lru_cache(maxsize=4096)
def plain(name: str) -> str:
    """A column's name as it is compared. `from_id._` is an object's type, and so is not `from_id`."""
    return re.sub(r"[\W_]+", "", re.sub(r"(?<=\w[./_])_$", "tag", name)).casefold()


def matching(names: Sequence[str], usual: Iterable[str]) -> list[str]:
    """The columns that have one of the usual names, best first; an exact spelling beats a loose one."""
    by_plain: dict[str, list[str]] = {}
    for name in names:
        by_plain.setdefault(plain(name), []).append(name)
    found = [name for wish in usual for name in sorted(by_plain.get(plain(wish), []), key=wish.__ne__)]
    return list(dict.fromkeys(found))


def listed(names: Sequence[str]) -> str:
    """Columns' names, short enough for a message."""
    return ", ".join(name[:40] for name in names[:40] if name) + (", ..." if len(names) > 40 else "")


class Quirk(msgspec.Struct, frozen=True, forbid_unknown_fields=True):
    """Undoes one of a tool's quirks in a row: if `when` holds, it does `set`, and then changes the `cells`."""

    when: dict[str, str] = {}  # for some roles, a pattern that the cell must hold; an empty cell is ""
    set: dict[str, str] = {}  # new cells, as "{root}_{id}"; of several divided by bars, the first that can be made
    cells: str = ""  # roles, or * for all
    replace: str = ""  # a pattern in those cells
    by: str = ""
    convert: str = ""  # or else, one of `_CONVERSIONS`

    def apply(self, cells: Cells) -> None:
        for role, pattern in self.when.items():
            if not re.search(pattern, "" if (cell := filled(cells.get(role))) is None else str(cell)):
                return
        cells.update({role: _made(template, cells) for role, template in self.set.items()})
        for role in list(cells) if self.cells == "*" else self.cells.split():
            if (cell := cells.get(role)) is None:
                continue
            if self.convert:
                cells[role] = _CONVERSIONS[self.convert](cell)
            elif isinstance(cell, str | int):
                changed, times = re.subn(self.replace, self.by, str(cell))
                cells[role] = changed if times else cell


class Tool(msgspec.Struct, frozen=True, forbid_unknown_fields=True):
    """The table that a known tool writes: how it is recognised, what its columns hold, and its quirks."""

    name: str
    marks: str  # columns that together show this tool; a bar divides alternatives
    lacks: str = ""  # a column that rules it out
    roles: str = ""  # as in --columns; a bar divides alternatives. It may make up further roles for its steps
    steps: list[Quirk] = []
    only_text_files: bool = False  # the quirks are those of its CSV writer
    canonical: bool = False  # it has Earshot's own columns

    def columns(self, names: Sequence[str]) -> dict[str, str]:
        """The column for each stated role that the table has one for, and "" for each role to be left empty."""
        stated = dict(pair.split("=") for pair in self.roles.split())
        found = {role: matching(names, wishes.split("|")) if wishes else [""] for role, wishes in stated.items()}
        return {role: columns[0] for role, columns in found.items() if columns}


def tool_of(names: Sequence[str], *, is_csv: bool) -> Tool | None:
    """The first tool whose marks are among a table's columns."""
    present = set(map(plain, names))
    for tool in _tools():
        marked = any(present.issuperset(map(plain, marks.split())) for marks in tool.marks.split("|"))
        if marked and (is_csv or not tool.only_text_files) and present.isdisjoint(tool.lacks.split()):
            return tool
    return None


@cache
def _tools() -> list[Tool]:
    text = files("transforms.parse").joinpath("tools.toml").read_bytes()
    return msgspec.toml.decode(text, type=dict[str, list[Tool]])["tool"]


def _made(templates: str, cells: Cells) -> Any:
    for template in templates.split("|"):
        parts = {role: cells.get(role) for role in re.findall(r"\{(\w+)\}", template)}
        if template and all(part not in (None, "") and part == part for part in parts.values()):
            return parts.get(template[1:-1]) or template.format_map(parts)  # a lone cell keeps its type
    return None


def _unescaped(cell: str) -> str:
    return re.sub(r"\\(x[0-9a-f]{2}|u(?!d[89a-f])[0-9a-f]{4})", lambda code: chr(int(code[1][1:], 16)), cell)


def _parts(cell: object, *types: str) -> list[str]:
    """Of a text that is a list of typed parts, the address or else the text of each that has one of the types."""
    parts = [part for part in cell if isinstance(part, dict)] if isinstance(cell, list) else []
    return [part.get("href") or part.get("text", "") for part in parts if part.get("type") in types]


def _joined(cell: object) -> object:
    if not isinstance(cell, list):
        return cell
    return "".join(str(part.get("text", "") if isinstance(part, dict) else part) for part in cell)


_CONVERSIONS: dict[str, Callable[[Any], Any]] = {
    "base36": lambda cell: np.base_repr(int(float(cell)), 36).lower(),
    "hashed": content_id,
    "post_id": post_reference,
    "unescaped": _unescaped,
    "joined_parts": _joined,
    "link_parts": lambda cell: _parts(cell, "link", "text_link"),
    "hashtag_parts": lambda cell: _parts(cell, "hashtag"),
}
