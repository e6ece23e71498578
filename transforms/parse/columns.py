"""The roles that a table's columns can have, and the names that people and programs usually give them.

Names are compared without case, spaces or punctuation, so `user.screen_name` also covers `User Screen Name`.
A role's names come best first. A bar divides them into ranks: a name of a later rank is vaguer, and gives way to one
of an earlier rank without question. The layouts of particular tools are in `tools.py`.
"""

import re
from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass
from functools import lru_cache
from typing import Any

from transforms.parse.values import content_id, filled, post_reference

_TOTALS = {"total", "totals", "grand total", "subtotal", "sum", "average", "gesamt", "summe", "totale", "totaal"}
_NAMES = {
    "id": "tweet_id_str tweet_id status_id post_id comment_id | id_str | id | message_id | uri post_uri",
    "author_id": """author_id author_id_str user_id_str user_id from_user_id from_user_id_str user_did author_did
        | account_id from_id sender_id | did external_author_id""",
    "author": """user_screen_name screen_name author_screen_name author_username user_username author_handle
        user_handle handle twitter_handle account_acct acct | from_user_name from_user account_username
        | username author user account | author_name name""",
    "long_text": "extended_tweet.full_text note_tweet.text full_text raw_content",
    "text": """text full_text tweet_text raw_content content body tweet post_text record.text message status_text
        tweet_content | comment selftext post status tweets rendered_content | title""",
    "title": "title",
    "time": """time timestamp_utc unix_timestamp date_unixtime created_utc created_at timestamp datetime tweet_time
        tweet_created tweet_created_at created created_time created_date creation_date date_created publish_date
        published_at published posted_at posted post_date tweet_date tweet_timestamp timestamp_ms date_utc time_utc
        datetime_utc utc created_at_utc utc_time utc_timestamp unix_time epoch epoch_time date local_time
        | indexed_at | record.created_at""",
    "date": "date day",
    "offset": "timezone utc_offset tz",
    "kind": "kind tweet_type post_type type",
    "target_id": "target_id",
    "target": "target",
    "references": "referenced_tweets",
    "is_repost": "is_retweet is_repost is_reblog is_boost retweet",
    "original": """original retweeted_id retweet_id retweet_status_id retweeted_status_id retweeted_status.id_str
        referenced_tweets.retweeted.id retweeted_tweet.id retweet_tweetid retweet_or_quote_id repost_of reblog.id
        retweeted_status retweeted_tweet reblog""",
    "reposted_id": """retweeted_user_id retweet_user_id retweeted_status.user.id_str retweeted_status.user.id
        retweeted_tweet.user.id retweeted_author_id reposted_user_id retweet_or_quote_user_id user_rt_id
        reblog.account.id""",
    "reposted": """retweeted_username retweeted_user retweeted_screen_name retweet_screen_name retweet_username
        retweeted_status.user.screen_name retweeted_tweet.user.username retweet_or_quote_screen_name reposted_user
        reblog.account.acct""",
    "original_long_text": "retweeted_status.extended_tweet.full_text",
    "original_text": """retweeted_status.full_text retweeted_status.text retweet_text retweeted_text
        retweeted_tweet.raw_content retweeted_tweet.content reblog.content""",
    "is_reply": "is_reply",
    "parent": """in_reply_to_status_id in_reply_to_status_id_str in_reply_to_tweet_id referenced_tweets.replied_to.id
        reply_to_status_id reply_to_sid to_tweetid to_post_uri in_reply_to_id parent_id replied_to_post replied_to_id
        reply_to_id reply_to_message_id reply_to_msg_id reply_to.reply_to_msg_id record.reply.parent.uri
        reply.parent.uri reply_parent_uri reply_parent reply_to_uri parent_uri parent""",
    "replied_id": """in_reply_to_user_id_str in_reply_to_user_id reply_to_user_id reply_to_uid to_user_id to_user_did
        in_reply_to_account_id""",
    "replied": """in_reply_to_screen_name in_reply_to_username in_reply_to_user.username in_reply_to_user
        reply_to_screen_name reply_to_sn reply_to_user replied_user replied_to_user replied_author to_username to_user
        parent_author reply_to in_reply_to replied_to replying_to to""",
    "root": """root conversation_id_str conversation_id thread_id to_root_post_uri record.reply.root.uri reply.root.uri
        reply_root_uri reply_root root_uri in_reply_root""",
    "quoted": """quoted_status_id_str quoted_status_id quoted_status.id_str quoted_id quoted_tweet_id quoted_tweet.id
        referenced_tweets.quoted.id quoted_uri quoted_post""",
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
ID_ROLES = {"author": "author_id", "target": "target_id", "reposted": "reposted_id", "replied": "replied_id"}


@lru_cache(maxsize=4096)
def plain(name: str) -> str:
    """A column's name as it is compared."""
    return re.sub(r"[\W_]+", "", name).casefold()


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


def says_total(cell: str) -> bool:
    """Whether a cell is the label of a spreadsheet's row of sums."""
    return cell.strip(" :").casefold() in _TOTALS


Cells = dict[str, Any]  # a row's, by role

_SPELLED_OUT = re.compile(r"\\(x[0-9a-f]{2}|u[0-9a-f]{4})")
_BYLINE = re.compile(r"^@\w+\n·", re.MULTILINE)


@dataclass(frozen=True)
class Tool:
    name: str
    marks: str  # columns that together show this tool; a bar divides alternatives
    roles: str = ""  # as in --columns, where "role=" means that there is none; a bar divides alternatives
    mend: Callable[[Cells], None] | None = None  # undoes its quirks in one row. It may use roles of its own
    only_text_files: bool = False  # the quirks are those of its CSV writer
    local_ids: bool = False  # its ids are unique only within one file

    def columns(self, names: Sequence[str]) -> dict[str, str]:
        """The column for each stated role that the table has one for, and "" for each role to be left empty."""
        stated = dict(pair.split("=") for pair in self.roles.split())
        found = {role: matching(names, wishes.split("|")) if wishes else [""] for role, wishes in stated.items()}
        return {role: columns[0] for role, columns in found.items() if columns}


def _mend_export(cells: Cells) -> None:
    """An export guards cells against spreadsheets with an apostrophe, and spells out control characters."""
    for role, cell in cells.items():
        if isinstance(cell, str):
            cell = cell.removeprefix("'")
            # Exports from before the `language` column did not spell out backslashes, so theirs cannot be undone.
            cells[role] = _SPELLED_OUT.sub(_character, cell) if "language" in cells else cell


def _character(spelled: re.Match[str]) -> str:
    code = int(spelled[1][1:], 16)
    return spelled[0] if 0xD800 <= code < 0xE000 else chr(code)


def _mend_twarc_csv(cells: Cells) -> None:
    """It writes a line break as a backslash and an n."""
    for role in ("text", "long_text", "description"):
        if isinstance(cells.get(role), str):
            cells[role] = cells[role].replace("\\n", "\n")


def _mend_academictwitter(cells: Cells) -> None:
    """One set of columns describes the source tweet, whether that was retweeted or quoted."""
    source = {role: cells.get(role) for role in ("original", "reposted_id", "original_text")}
    if cells.get("source_type") != "retweeted":
        cells.update(dict.fromkeys(source))
    if cells.get("source_type") == "quoted":
        cells.update(quoted=source["original"], quoted_text=source["original_text"])


def _mend_rtweet(cells: Cells) -> None:
    """It writes an x before each id, so that spreadsheets do not round it."""
    for role in ("id", "author_id", "original", "reposted_id", "parent", "replied_id", "quoted"):
        if isinstance(cell := cells.get(role), str) and cell.startswith("x") and cell[1:].isdecimal():
            cells[role] = cell[1:]
        elif cell == "xNA":
            cells[role] = None


def _mend_minet_bluesky(cells: Cells) -> None:
    """A repost is a copy of the original's row, with the reposter in further columns."""
    if reposter := filled(cells.get("reposter_id")):
        cells.update(kind="repost", original=cells.get("id"), id=content_id(reposter, cells.get("id")))
        cells.update(reposted_id=cells.get("author_id"), reposted=cells.get("author"), time=cells.get("repost_time"))
        cells.update(author_id=reposter, author=cells.get("reposter"), name=None)


def _mend_4cat_bluesky(cells: Cells) -> None:
    """In place of a quoted post that is gone, it writes a word such as DELETED."""
    if not str(cells.get("quoted")).startswith("https://"):
        cells["quoted"] = None


def _mend_twint(cells: Cells) -> None:
    """A spreadsheet takes its offset of +0530 for the number 530."""
    if re.fullmatch(r"-?\d{1,4}", str(cells.get("offset"))):
        cells["offset"] = f"{int(cells['offset']):+05}"


def _mend_scweet(cells: Cells) -> None:
    """After a change to the site, its `Text` caught the byline and `Embedded_text` the tweet."""
    if "attached" in cells and (not filled(cells.get("text")) or _BYLINE.search(str(cells["text"]).replace("\r", ""))):
        cells.update(text=cells["attached"], attached=None)
    cells["id"] = post_reference(cells.get("id"))


def _mend_reddit(cells: Cells) -> None:
    """A comment has a `body` and a submission a `selftext`. A reference begins with its type, as in t3_."""
    texts = [cells.get("text"), cells.get("selftext")]
    if filled(cells.get("title")):
        texts = [text for text in texts if filled(text) not in (None, "[removed]")]
    cells["text"] = next((text for text in texts if text and text == text), "")
    for role in ("id", "parent", "root"):
        if isinstance(cells.get(role), str):
            cells[role] = re.sub(r"^t\d_", "", cells[role])
    if "/comments/" in str(cells.get("links")):  # a submission that links nowhere has its own address there
        cells["links"] = None


def _mend_telegram(cells: Cells) -> None:
    """A text with any markup is a list of its parts."""
    if isinstance(parts := cells.get("text"), list):
        cells["text"] = "".join(str(part.get("text", "") if isinstance(part, dict) else part) for part in parts)
        cells["links"] = [part.get("href") or part.get("text") for part in parts if _is_of(part, "link", "text_link")]
        cells["hashtags"] = [part.get("text") for part in parts if _is_of(part, "hashtag")]


def _is_of(part: object, *types: str) -> bool:
    return isinstance(part, dict) and part.get("type") in types


EXPORT = Tool("Earshot's export", "window_start on_topic why", mend=_mend_export, only_text_files=True)
TOOLS = (
    EXPORT,
    Tool(
        "twarc-csv",
        """__twarc.version | __twarc.url | __twarc.retrieved_at | referenced_tweets.retweeted.id
        | referenced_tweets.replied_to.id | referenced_tweets.quoted.id""",
        "time=created_at",
        _mend_twarc_csv,
        only_text_files=True,
    ),
    Tool("twarc's json2csv", "tweet_type retweet_or_quote_id", "time=created_at"),
    Tool(
        "academictwitteR",
        "sourcetweet_type sourcetweet_id",
        """source_type=sourcetweet_type original=sourcetweet_id original_text=sourcetweet_text
        reposted_id=sourcetweet_author_id""",
        _mend_academictwitter,
    ),
    Tool("rtweet", "status_id user_id | status_id screen_name", "name=name description=description", _mend_rtweet),
    Tool("atrrr", "uri author_handle in_reply_root", "parent=in_reply_to replied= quoted=quotes hashtags=tags"),
    Tool(
        "minet (Bluesky)",
        "uri user_did timestamp_utc",
        """id=uri author_id=user_did time=timestamp_utc name=user_display_name|user_diplay_name language=user_langs
        reposter_id=repost_by_user_did reposter=repost_by_user_handle repost_time=repost_timestamp_utc""",
        _mend_minet_bluesky,
    ),
    Tool("minet (Twitter)", "timestamp_utc local_time user_screen_name", "time=timestamp_utc"),
    Tool("4CAT (Bluesky)", "thread_id body replied_to_post", "time=created_at hashtags=tags", _mend_4cat_bluesky),
    Tool(
        "4CAT",
        "thread_id body author timestamp",
        """author=author text=body title=subject time=unix_timestamp|timestamp name=author_fullname
        language=language_guess quoted_text=quote_body""",
    ),
    Tool("TAGS", "id_str from_user created_at time", "time=created_at"),
    Tool("TCAT", "from_user_name from_user_id", "name=from_user_realname followers=from_user_followercount"),
    Tool("twint", "date timezone username tweet", "author=username name=name", _mend_twint),
    Tool("snscrape", "rendered_content date", "time=date"),
    Tool("GetOldTweets", "permalink username to favorites"),
    Tool(
        "Scweet",
        "UserScreenName UserName Timestamp Text Embedded_text | UserScreenName UserName Timestamp Text Emojis",
        "id=Tweet_URL author=UserName name=UserScreenName text=Text attached=Embedded_text",
        _mend_scweet,
    ),
    Tool(
        "Reddit",
        "selftext | subreddit created_utc | link_id parent_id | parent_id created_utc",
        """text=body|selftext|text|title selftext=selftext author=author time=created_utc root=link_id
        links=url kind= name=""",
        _mend_reddit,
    ),
    Tool(
        "Telegram Desktop",
        "from_id from date",
        "author_id=from_id author= name=from time=date_unixtime title= kind=",
        _mend_telegram,
        local_ids=True,
    ),
)


def tool_of(names: Sequence[str], *, is_text_file: bool) -> Tool | None:
    """The first tool whose marks are among a table's columns."""
    present = set(map(plain, names))
    for tool in TOOLS:
        marked = any(present.issuperset(map(plain, marks.split())) for marks in tool.marks.split("|"))
        # A run's own table, saved by pandas, has an export's columns and `raw`, but none of its guards.
        if marked and (is_text_file or not tool.only_text_files) and not (tool is EXPORT and "raw" in present):
            return tool
    return None
