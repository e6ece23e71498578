"""Go through a table that may outgrow memory, and may be growing meanwhile."""

from collections.abc import Iterable, Iterator, Sequence

import pyarrow as pa
import pyarrow.compute as pc

from pipeline.store.run import RunDirectory
from pipeline.store.summary import Summary
from pipeline.store.tables import TABLES
from transforms.posts import MICROSECONDS, TIMESTAMP

_ROWS_AT_ONCE = {"posts": 100_000, "rejected": 10_000}
_NARROW_ROWS_AT_ONCE = 1_000_000
_WINDOWS_AHEAD = {"posts": 0, "exposure": 0, "windows": 0, "accounts": 1}  # an account is listed for the next window


def batches(
    run: RunDirectory,
    summary: Summary,
    table: str,
    columns: Sequence[str] | None = None,
    *,
    windows: range | None = None,
) -> Iterator[pa.Table]:
    """A table's rows as of `summary`, in order, so that all tables are read as of one moment.

    No window is split between batches. With `windows`, files that hold no row of those are passed over.
    """
    at_once = _ROWS_AT_ONCE.get(table, _NARROW_ROWS_AT_ONCE)
    if summary.mode == "replay" or table not in _WINDOWS_AHEAD:
        return _joined(run.scan(table, columns, windows=windows), at_once)
    last = (summary.last_window or 0) + _WINDOWS_AHEAD[table]
    is_covered = pc.field("window_start") <= pa.scalar(last * summary.window_seconds * MICROSECONDS, TIMESTAMP)
    wanted = list(columns or TABLES[table].names)
    parts = run.scan(table, list(dict.fromkeys([*wanted, "window_start"])), windows=windows)
    return _joined((rows.filter(is_covered).select(wanted) for rows in parts), at_once)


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
