"""The tables of a run directory. The columns of those with a platform's data are declared in `transforms.posts`."""

import math
from collections.abc import Iterable, Iterator, Sequence
from typing import Any

import pyarrow as pa

from policy_state.arrays import Ints
from transforms.posts import (
    MICROSECONDS,
    TIMESTAMP,
    Column,
    Deletion,
    Holds,
    Post,
    Profile,
    Rejected,
    RunColumns,
    fields_of,
    rows_table,
)


def _field(name: str, kind: pa.DataType, meaning: str, holds: Holds | None = None) -> pa.Field:
    return Column(meaning, holds, kind).field(name, None)


def _schema(*columns: tuple[Any, ...]) -> pa.Schema:
    return pa.schema(_field(*column) for column in columns)


_MOST_GAP_ROWS = 100_000
_TEXT, _COUNT, _NUMBER = pa.string(), pa.int64(), pa.float64()
_WINDOW_START = ("window_start", TIMESTAMP, "Start of the window, in UTC.")
_OWN, _ADDED = fields_of(Post), fields_of(RunColumns)

TABLES = {
    "posts": pa.schema([*_OWN[:7], *_ADDED[:4], *_OWN[7:], *_ADDED[4:]]),  # the first eleven keep their places
    "exposure": _schema(
        _WINDOW_START,
        ("account", _TEXT, "An account that was asked for, or really watched, in the window.", Holds.OWNER),
        ("seconds", _NUMBER, "How long it was really watched, or the time that its request covered."),
        ("reward", _NUMBER, "What it earned. Empty if watched for under half the window: that is not silence."),
        ("score", _NUMBER, "The policy's score when choosing it."),
        (
            "reason",
            _TEXT,
            "policy, pinned, random, topic (a named one's share), or previous (an earlier set's).",
            Holds.NOTHING,
        ),
        ("chance", _NUMBER, "For a random slot, the probability with which it was drawn."),
        ("messages", _COUNT, "Messages heard from it."),
        ("on_topic", _COUNT, "Those of them that were on topic."),
        ("received", _COUNT, "On-topic reposts and replies that it received."),
        ("failure", _TEXT, "Where sources are polled, why its request brought nothing.", Holds.WORDS),
    ),
    "windows": _schema(
        _WINDOW_START,
        ("known", _COUNT, "Candidates when the follow set was chosen."),
        ("followed", _COUNT, "Accounts watched long enough to learn from."),
        ("posts", _COUNT, "Distinct messages captured."),
        ("on_topic", _COUNT, "Those of them that were on topic."),
        ("reward", _NUMBER, "The followed accounts' total reward."),
    ),
    "accounts": _schema(
        _WINDOW_START,
        ("account", _TEXT, "An account that became a candidate for this window and later ones.", Holds.OWNER),
        (
            "how",
            _TEXT,
            "seed, pilot, search, active (it wrote), interaction (met in a visible message) or topic.",
            Holds.NOTHING,
        ),
    ),
    "gaps": _schema(
        ("start", TIMESTAMP, "When the interruption began, in UTC."),
        ("end", TIMESTAMP, "When it ended, or the end of its window."),
        ("cause", _TEXT, "What happened.", Holds.WORDS),
        ("lost", pa.bool_(), "Whether posts may have been missed. If not, they were only delayed."),
        ("paused", pa.bool_(), "True if delivery was stopped on purpose, because the day's budget was spent."),
        (
            "account",
            _TEXT,
            "The polled source whose items scrolled off. Empty for a gap of the whole study.",
            Holds.OWNER,
        ),
    ),
    "rejected": pa.schema(fields_of(Rejected)),
    "deletions": pa.schema(fields_of(Deletion)),
    "profiles": pa.schema(fields_of(Profile)),
    "amendments": _schema(
        _WINDOW_START,
        ("setting", _TEXT, "A setting that changed from this window on.", Holds.NOTHING),
        ("before", _TEXT, "Its value until then, as JSON.", Holds.WORDS),
        ("after", _TEXT, "Its value from then on, as JSON.", Holds.WORDS),
    ),
    "truth": _schema(
        ("day", TIMESTAMP, "Start of a UTC day. Only a run that sees every on-topic message has these rows."),
        ("kind", _TEXT, "post, repost or reply.", Holds.NOTHING),
        ("language", _TEXT, "The messages' language, if known.", Holds.WORDS),
        ("keyword", _TEXT, "A keyword that they matched. Rows with none count every message once.", Holds.WORDS),
        ("on_topic", _COUNT, "On-topic messages in the stream. Add up rows that agree in the other columns."),
        ("caught", _COUNT, "Those of them that the follow set or the sample brought in."),
        ("topic", _TEXT, "A named topic that they are on. Rows with one repeat those with none.", Holds.WORDS),
    ),
}


def meanings(table: str) -> dict[str, str]:
    """A table's data dictionary. Credits serve only to erase by, so nothing that leaves the run has them."""
    described = {field.name: field.metadata[b"description"].decode() for field in TABLES[table]}
    return {name: text for name, text in described.items() if name not in holding(table, Holds.CREDITS)}


def holding(table: str, *kinds: Holds) -> list[str]:
    """The columns of a table whose text is of one of these kinds."""
    texts = (field for field in TABLES[table] if not pa.types.is_primitive(field.type))
    return [field.name for field in texts if field.metadata[b"holds"].decode() in kinds]


def conform(name: str, rows: pa.Table) -> pa.Table:
    """Give rows a table's columns of today, with those that they lack left empty."""
    schema, given = TABLES[name], set(rows.column_names)
    columns = [rows[field.name] if field.name in given else pa.nulls(len(rows), field.type) for field in schema]
    return pa.table(columns, schema=schema)


def with_values(rows: pa.Table, name: str, values: pa.Array) -> pa.Table:
    """Rows with other values in a column, which keeps its place and its description."""
    return rows.set_column(rows.schema.get_field_index(name), rows.schema.field(name), values)


def table_of(name: str, rows: Sequence[Sequence[object]]) -> pa.Table:
    """A table from rows, which may leave out its last columns."""
    return conform(name, rows_table(rows, pa.schema(list(TABLES[name])[: len(rows[0]) if rows else None])))


def in_batches(pieces: Iterable[pa.Table], rows: int, size: float = math.inf) -> Iterator[pa.Table]:
    """Join tables, in order, into batches that each reach this many rows or bytes."""
    held, count, used = [], 0, 0
    for piece in pieces:
        held.append(piece)
        count, used = count + len(piece), used + piece.nbytes
        if count >= rows or used >= size:
            yield pa.concat_tables(held).combine_chunks()
            held, count, used = [], 0, 0
    if count:
        yield pa.concat_tables(held).combine_chunks()


def lost_windows(windows: range, window_seconds: int, cause: str) -> pa.Table:
    """Rows of `gaps` for whole windows: one each, unless there are so many that they share one."""
    length, step = window_seconds * MICROSECONDS, 1 if len(windows) <= _MOST_GAP_ROWS else len(windows)
    rows = [(window * length, (window + step) * length, cause, True, False) for window in windows[::step]]
    return table_of("gaps", rows)


def window_numbers(rows: pa.Table, window_seconds: int) -> Ints:
    numbers: Ints = rows["window_start"].cast(pa.int64()).to_numpy() // (window_seconds * MICROSECONDS)
    return numbers
