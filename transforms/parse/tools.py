"""The tables that known tools write: how each is recognised, what its columns hold, and its quirks.

A tool states only the roles for which a usual name (`columns.py`) would be missing, wrong or in doubt.
"""

import re
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any

from transforms.parse.columns import matching, plain
from transforms.parse.identifiers import content_id, filled, post_reference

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
