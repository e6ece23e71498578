"""The names that collectors, pandas, R and people give to each column, best first.

Names are compared without case, spaces or punctuation, so `user.screen_name` also covers `User Screen Name`.
"""

import re
from collections.abc import Iterable, Sequence

_NAMES = {
    "id": "tweet_id_str tweet_id status_id post_id id_str id comment_id message_id uri post_uri",
    "author_id": """author_id author_id_str user_id_str user_id from_user_id account_id user_did author_did did
        external_author_id""",
    "author": """user_screen_name screen_name author_screen_name author_username user_username author_handle
        user_handle handle from_user_name from_user account_acct acct username author user account author_name
        twitter_handle name""",
    "long_text": "extended_tweet.full_text note_tweet.text full_text raw_content",
    "text": """text full_text tweet_text raw_content content body tweet post_text record.text message status_text
        tweet_content comment selftext post status tweets rendered_content title""",
    "time": """time timestamp_utc unix_timestamp created_utc created_at timestamp datetime tweet_time tweet_created
        tweet_created_at created created_time created_date creation_date date_created publish_date published_at
        published posted_at posted post_date tweet_date tweet_timestamp timestamp_ms date_utc time_utc datetime_utc
        utc indexed_at record.created_at date local_time""",
    "date": "date day",
    "offset": "timezone utc_offset",
    "kind": "kind tweet_type post_type type",
    "target_id": "target_id",
    "target": "target",
    "references": "referenced_tweets",
    "is_repost": "is_retweet is_repost is_reblog retweet",
    "original": """original retweeted_id retweet_id retweet_status_id retweeted_status_id retweeted_status.id_str
        referenced_tweets.retweeted.id retweeted_tweet.id retweet_tweetid retweet_or_quote_id repost_of reblog.id""",
    "reposted_id": """retweeted_user_id retweet_user_id retweeted_status.user.id_str retweeted_status.user.id
        retweeted_tweet.user.id retweeted_author_id reposted_user_id retweet_or_quote_user_id user_rt_id
        reblog.account.id""",
    "reposted": """retweeted_username retweeted_user retweeted_screen_name retweet_screen_name retweet_username
        retweeted_status.user.screen_name retweeted_tweet.user.username retweet_or_quote_screen_name reposted_user
        reblog.account.acct""",
    "original_long_text": "retweeted_status.extended_tweet.full_text",
    "original_text": "retweeted_status.full_text retweeted_status.text retweet_text retweeted_tweet.raw_content",
    "is_reply": "is_reply",
    "parent": """in_reply_to_status_id in_reply_to_status_id_str in_reply_to_tweet_id referenced_tweets.replied_to.id
        reply_to_status_id reply_to_sid to_tweetid to_post_uri in_reply_to_id parent_id""",
    "replied_id": """in_reply_to_user_id_str in_reply_to_user_id reply_to_user_id reply_to_uid to_user_id to_user_did
        in_reply_to_account_id record.reply.parent.uri""",
    "replied": """in_reply_to_screen_name in_reply_to_username in_reply_to_user.username in_reply_to_user
        reply_to_screen_name reply_to_sn reply_to_user replied_user replied_author to_username to_user parent_author
        reply_to in_reply_to to""",
}
USUAL_NAMES = {role: names.split() for role, names in _NAMES.items()}

# Each role that holds handles, and the one that holds the same accounts' ids.
ID_ROLES = {"author": "author_id", "target": "target_id", "reposted": "reposted_id", "replied": "replied_id"}


def plain(name: str) -> str:
    return re.sub(r"[\W_]+", "", name).casefold()


def matching(names: Sequence[str], usual: Iterable[str]) -> list[str]:
    """The columns that have one of the usual names, best first; an exact spelling beats a loose one."""
    by_plain: dict[str, list[str]] = {}
    for name in names:
        by_plain.setdefault(plain(name), []).append(name)
    found = [name for wish in usual for name in sorted(by_plain.get(plain(wish), []), key=wish.__ne__)]
    return list(dict.fromkeys(found))


def listed(names: Sequence[str]) -> str:
    return ", ".join(name[:40] for name in names[:40] if name) + (", ..." if len(names) > 40 else "")
