"""The tables of a run directory. Each column's description becomes the data dictionary of an export."""

from collections.abc import Sequence

import pyarrow as pa

from transforms.posts import MICROSECONDS, TIMESTAMP


def _schema(*columns: tuple[str, pa.DataType, str]) -> pa.Schema:
    return pa.schema([pa.field(name, kind, metadata={"description": text}) for name, kind, text in columns])


_MOST_GAP_ROWS = 100_000
_TEXTS = pa.list_(pa.string())
_WINDOW_START = ("window_start", TIMESTAMP, "Start of the window, in UTC.")

TABLES = {
    "posts": _schema(
        ("id", pa.string(), "The platform's id of the message."),
        ("author", pa.string(), "The account that wrote it."),
        ("text", pa.string(), "Its fullest text; for a repost, the original's."),
        ("time", TIMESTAMP, "When the platform received it, in UTC."),
        ("kind", pa.string(), "post, repost or reply; a quote is a post."),
        ("target", pa.string(), "The account reposted or replied to, if known."),
        ("original", pa.string(), "The id of the post reposted, if known."),
        _WINDOW_START,
        ("on_topic", pa.bool_(), "Whether the study's topic matched it."),
        ("why", pa.string(), "followed, sampled, matched (on topic, by anyone), or late (after its window's seal)."),
        ("raw", pa.string(), "The platform's payload, unchanged. Live runs only."),
        ("language", pa.string(), "The language that the platform or the author gave."),
        ("links", _TEXTS, "Its links, in full."),
        ("hashtags", _TEXTS, "Its hashtags, without the #."),
        ("parent", pa.string(), "The id of the post that it replies to."),
        ("root", pa.string(), "The id of the first post of its thread."),
        ("quoted", pa.string(), "The id of the post that it quotes."),
        ("attached", pa.string(), "Other text that the topic saw: link cards, alt text, tags and a quoted post."),
        ("keywords", _TEXTS, "The study's keywords that it matched."),
    ),
    "exposure": _schema(
        _WINDOW_START,
        ("account", pa.string(), "An account that was asked for, or really watched, in the window."),
        ("seconds", pa.float64(), "How long it was really watched."),
        ("reward", pa.float64(), "What it earned. Empty if watched for under half the window: that is not silence."),
        ("score", pa.float64(), "The policy's score when choosing it."),
        ("reason", pa.string(), "policy, pinned, random, or previous: still in force from an earlier set."),
        ("chance", pa.float64(), "For a random slot, the probability with which it was drawn."),
        ("messages", pa.int64(), "Messages heard from it."),
        ("on_topic", pa.int64(), "Those of them that were on topic."),
        ("received", pa.int64(), "On-topic reposts and replies that it received."),
    ),
    "windows": _schema(
        _WINDOW_START,
        ("known", pa.int64(), "Candidates when the follow set was chosen."),
        ("followed", pa.int64(), "Accounts watched long enough to learn from."),
        ("posts", pa.int64(), "Distinct messages captured."),
        ("on_topic", pa.int64(), "Those of them that were on topic."),
        ("reward", pa.float64(), "The followed accounts' total reward."),
    ),
    "accounts": _schema(
        _WINDOW_START,
        ("account", pa.string(), "An account that became a candidate for this window and later ones."),
        ("how", pa.string(), "seed, pilot, active (it wrote), interaction (met in a visible message) or topic."),
    ),
    "gaps": _schema(
        ("start", TIMESTAMP, "When the interruption began, in UTC."),
        ("end", TIMESTAMP, "When it ended, or the end of its window."),
        ("cause", pa.string(), "What happened."),
        ("lost", pa.bool_(), "Whether posts may have been missed. If not, they were only delayed."),
    ),
    "rejected": _schema(
        ("place", pa.string(), "Where the record came from."),
        ("reason", pa.string(), "Why it could not be used."),
        ("record", pa.string(), "The record."),
    ),
    "deletions": _schema(
        ("id", pa.string(), "A post that the platform reported deleted."),
        ("account", pa.string(), "Its author if known; with no id, an account deleted with all its posts."),
    ),
    "profiles": _schema(
        ("account", pa.string(), "An account that was followed. Of several rows for one, the latest holds."),
        ("handle", pa.string(), "Its handle."),
        ("name", pa.string(), "Its display name."),
        ("description", pa.string(), "What it says of itself."),
        ("followers", pa.int64(), "How many accounts follow it on the platform."),
        ("labels", _TEXTS, "The platform's labels on it, such as !no-unauthenticated."),
        ("fetched", TIMESTAMP, "When this was true, in UTC."),
    ),
    "amendments": _schema(
        _WINDOW_START,
        ("setting", pa.string(), "A setting that changed from this window on."),
        ("before", pa.string(), "Its value until then, as JSON."),
        ("after", pa.string(), "Its value from then on, as JSON."),
    ),
    "truth": _schema(
        ("day", TIMESTAMP, "Start of a UTC day. Only a run that sees every on-topic message has these rows."),
        ("kind", pa.string(), "post, repost or reply."),
        ("language", pa.string(), "The messages' language, if known."),
        ("keyword", pa.string(), "A keyword that they matched. Rows with none count every message once."),
        ("on_topic", pa.int64(), "On-topic messages in the stream. Add up rows that agree in the other columns."),
        ("caught", pa.int64(), "Those of them that the follow set or the sample brought in."),
    ),
}


def conform(name: str, rows: pa.Table) -> pa.Table:
    """Give rows a table's columns of today, with those that they lack left empty."""
    schema, given = TABLES[name], set(rows.column_names)
    columns = [rows[field.name] if field.name in given else pa.nulls(len(rows), field.type) for field in schema]
    return pa.table(columns, schema=schema)


def table_of(name: str, rows: Sequence[Sequence[object]]) -> pa.Table:
    schema = TABLES[name]
    return pa.table(list(zip(*rows, strict=True)), schema=schema) if rows else schema.empty_table()


def lost_windows(windows: range, window_seconds: int, cause: str) -> pa.Table:
    """Rows of `gaps` for whole windows: one each, unless there are so many that they share one."""
    length, step = window_seconds * MICROSECONDS, 1 if len(windows) <= _MOST_GAP_ROWS else len(windows)
    return table_of("gaps", [(window * length, (window + step) * length, cause, True) for window in windows[::step]])
