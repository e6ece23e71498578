"""Turn what a notebook holds, such as DataFrames, Paths and NumPy's numbers, into what the commands take."""

import os
import tempfile
from collections.abc import Iterable, Mapping
from datetime import date, timedelta
from typing import TYPE_CHECKING, Any

import msgspec
import numpy as np

from pipeline.config.keys import from_new_keys, known_keys, refuse_unknown
from policy_state import EarshotError

if TYPE_CHECKING:
    import pyarrow as pa


def as_paths(posts: Any, scratch: str) -> list[str]:
    """The files that hold `posts`: a path, a table, or a list of either. A table is saved in `scratch`."""
    items = posts if isinstance(posts, Iterable) and not isinstance(posts, str) and not is_table(posts) else [posts]
    paths = [_as_path(item, os.path.join(scratch, f"table-{number}.parquet")) for number, item in enumerate(items, 1)]
    if not paths:
        raise EarshotError("No posts were given: the list is empty.")
    return paths


def as_settings(given: Mapping[str, Any], scratch: str, *kinds: type[msgspec.Struct]) -> list[Any]:
    """One struct of each kind, filled from the keywords that name its fields and checked as the flags are."""
    refuse_unknown(given, *kinds)
    values = {name: _setting(name, value, scratch) for name, value in given.items() if value is not None}
    return [from_new_keys(kind, known_keys(kind, values)) for kind in kinds]


def is_table(value: Any) -> bool:
    """A pandas DataFrame, or an Arrow table or anything that converts to one, such as a frame of Polars."""
    return hasattr(value, "__arrow_c_stream__") and (hasattr(value, "columns") or hasattr(value, "schema"))


def as_arrow(table: Any) -> "pa.Table":
    import pandas as pd
    import pyarrow as pa

    if not isinstance(table, pd.DataFrame):
        return pa.table(table)
    # An index with a name, such as the posts' times, is a column like any other.
    indexes = [name for name in table.index.names if name is not None and name not in table.columns]
    frame = table.reset_index(indexes) if indexes else table
    columns = []
    for _, column in frame.items():
        try:
            columns.append(pa.array(column, from_pandas=True))
        except (pa.ArrowException, OverflowError):  # of mixed types, as when only some ids are numbers
            columns.append(pa.array(column.astype("string"), from_pandas=True))
    return pa.table(columns, names=list(map(str, frame.columns)))


def _as_path(value: Any, spare_path: str) -> str:
    if isinstance(value, str | os.PathLike):
        return os.path.expanduser(value)
    if not is_table(value):
        raise EarshotError(f"Expected a path, a DataFrame or an Arrow table, and got a {type(value).__name__}.")
    import pyarrow.parquet as pq

    pq.write_table(as_arrow(value), spare_path)
    return spare_path


def _setting(name: str, value: Any, scratch: str) -> Any:
    if name in ("pilot", "examples", "keywords_file", "model"):
        return _as_path(value, os.path.join(scratch, f"{name}.parquet"))
    if name == "topics" and isinstance(value, Mapping):
        return {
            topic: {key: _setting(key, item, tempfile.mkdtemp(dir=scratch)) for key, item in table.items()}
            if isinstance(table, Mapping)
            else table
            for topic, table in value.items()
        }
    if name == "seeds":
        return _seeds_file(value, os.path.join(scratch, "seeds.csv"))
    if name == "scorer" and callable(value):
        raise EarshotError('Workers must be able to import a scorer. Save it in a file, and give "FILE.py:FUNCTION".')
    return _plain(value)


def _seeds_file(seeds: Any, spare_path: str) -> str:
    if isinstance(seeds, str | os.PathLike):
        return os.path.expanduser(seeds)
    with open(spare_path, "w", encoding="utf-8") as file:
        if is_table(seeds):
            as_arrow(seeds).to_pandas(integer_object_nulls=True).to_csv(file, index=False)
        else:
            print("accounts", *_plain(seeds), sep="\n", file=file)  # under a heading, no account is taken for one
    return spare_path


def _plain(value: Any) -> Any:
    if isinstance(value, timedelta):
        return f"{value.total_seconds():f}s"
    if isinstance(value, date):
        return value.isoformat()
    if isinstance(value, os.PathLike):
        return os.fspath(value)
    if isinstance(value, np.generic):
        return value.item()
    if isinstance(value, Mapping):
        return {key: _plain(item) for key, item in value.items()}
    if isinstance(value, set | frozenset):
        return sorted(map(_plain, value))
    return list(map(_plain, value)) if isinstance(value, Iterable) and not isinstance(value, str) else value
