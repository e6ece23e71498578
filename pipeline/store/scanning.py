"""Go through a table that may outgrow memory, and may be growing meanwhile."""

from collections.abc import Iterable, Iterator, Sequence

import pyarrow as pa

from pipeline.store.run import RunDirectory, window_part
from pipeline.store.summary import Summary

_ROWS_AT_ONCE = {"posts": 100_000, "rejected": 10_000}
_NARROW_ROWS_AT_ONCE = 1_000_000


def committed_parts(run: RunDirectory, summary: Summary, table: str) -> list[str]:
    """The parts that the summary covers, so that all tables are read as of one moment."""
    last = window_part(summary.last_window or 0)
    return [part for part in run.parts(table) if summary.mode == "replay" or not part.isdecimal() or part <= last]


def batches(
    run: RunDirectory,
    summary: Summary,
    table: str,
    columns: Sequence[str] | None = None,
    *,
    windows: range | None = None,
) -> Iterator[pa.Table]:
    """Whole parts in time order. A live run has one for each window, so small ones are joined."""
    parts = (run.read_part(table, part, columns) for part in committed_parts(run, summary, table))
    return _joined(parts, _ROWS_AT_ONCE.get(table, _NARROW_ROWS_AT_ONCE))


def part_holding(parts: Sequence[str], window: int) -> str | None:
    """A part is named by its first window."""
    return max((part for part in parts if part <= window_part(window)), default=None)


def add_groups(total: pa.Table | None, rows: pa.Table, keys: list[str], how: dict[str, str]) -> pa.Table:
    """Fold more rows into a running total. `how` gives each other column's `sum`, `min` or `max`."""
    rows = rows.select([*keys, *how])
    joined = rows if total is None else pa.concat_tables([total.select(rows.column_names), rows])
    grouped = joined.group_by(keys, use_threads=False).aggregate(list(how.items()))
    return grouped.rename_columns({f"{name}_{function}": name for name, function in how.items()})


def _joined(parts: Iterable[pa.Table], rows: int) -> Iterator[pa.Table]:
    held, count = [], 0
    for part in parts:
        held.append(part)
        count += len(part)
        if count >= rows:
            yield pa.concat_tables(held).combine_chunks()
            held, count = [], 0
    if count:
        yield pa.concat_tables(held).combine_chunks()
