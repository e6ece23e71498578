"""A live run stays compact, and is whole for every reader at every moment."""

import itertools
import json
import subprocess
import sys
import zipfile

import duckdb
import pandas as pd
import pyarrow as pa
import pyarrow.parquet as pq
import pytest

from pipeline.live.archiver import Archiver
from pipeline.store import changes, files
from pipeline.store.run import RunDirectory, batches
from pipeline.store.tables import TABLES
from pipeline.store.verifying import repair, verify
from tests.pipeline.runs import FIRST, Live, at, post, watch
from tests.pipeline.store.killing import Killed, killed_at
from tests.pipeline.studies import rows_of
from tests.support import ROOT

OLD_POST_COLUMNS = TABLES["posts"].names[:11]


@pytest.fixture
def small_files(monkeypatch):
    monkeypatch.setattr(changes, "FULL_ROWS", 10)


def ids_in(path):
    """As pandas and DuckDB find them."""
    by_pandas = sorted(pd.read_parquet(path / "posts")["id"])
    assert [
        row[0] for row in duckdb.sql(f"select id from '{path}/posts/*.parquet' order by id").fetchall()
    ] == by_pandas
    return by_pandas


def add_windows(live, count):
    for _ in range(count):
        live.window([post(f"{live.windows:03d}-{n}", "ann") for n in range(2)], [watch("ann", 0.5, messages=2)])


def test_files_grow_until_they_are_full(tmp_path, small_files):
    live = Live(tmp_path, ["ann"])
    add_windows(live, 12)
    sizes = [pq.read_metadata(path).num_rows for path in sorted((live.path / "posts").iterdir())]
    assert sizes == [0, 10, 10, 4]
    assert [row["id"] for row in rows_of(live.path, "posts")] == ids_in(live.path)
    assert len(ids_in(live.path)) == 24
    (rows,) = batches(live.run, live.run.summary(), "posts", ["id"], windows=range(FIRST + 6, FIRST + 7))
    assert rows["id"].to_pylist() == ids_in(live.path)[10:20]


def test_new_rows_leave_the_bytes_of_the_old_where_they_were(tmp_path, monkeypatch):
    monkeypatch.setattr(changes, "_MOST_GROUPS", 3)
    live, versions = Live(tmp_path, ["ann"]), []
    for _ in range(4):
        add_windows(live, 1)
        versions.append(max((live.path / "posts").iterdir()).read_bytes())
    footers = [pq.read_metadata(pa.BufferReader(version)) for version in versions]
    assert [footer.num_row_groups for footer in footers] == [1, 2, 3, 1]
    by_old_footer = pq.ParquetFile(pa.BufferReader(versions[2]), metadata=footers[1]).read()
    assert by_old_footer.equals(pq.read_table(pa.BufferReader(versions[1])))


def test_a_scan_goes_on_while_its_files_are_replaced_and_keeps_to_its_summary(tmp_path, small_files):
    live = Live(tmp_path, ["ann"])
    add_windows(live, 6)
    summary, scan = live.run.summary(), live.run.scan("posts")
    first = next(scan)
    add_windows(live, 1)
    assert [len(first), *map(len, scan)] == [10, 4]
    assert sum(map(len, batches(live.run, summary, "posts"))) == summary.counts.posts == 12


def test_a_kill_at_any_step_of_a_commit_leaves_all_of_it_or_none(tmp_path, small_files):
    for step in itertools.count():
        (folder := tmp_path / str(step)).mkdir()
        live = Live(folder, ["ann"]).window([post(f"a{n}", "ann") for n in range(10)], [watch("ann", 0.5)])
        before = ids_in(live.path)
        after = [*before[1:], "b"]

        def second_window(live=live):
            live.window([post("b", "ann"), post("a5", "ann")], [watch("ann", 0.5)], deletions=[{"id": "a0"}])

        try:
            with killed_at(step):
                second_window()
            break
        except Killed:
            pass
        assert sorted(live.run.read("posts")["id"].to_pylist()) in (before, after)
        assert len(set(found := ids_in(live.path))) == len(found)
        assert verify(live.run).faults == []

        live.archiver = Archiver(live.run)
        if live.run.summary().last_window == FIRST:
            second_window()
        counts = live.run.summary().counts
        assert (ids_in(live.path), counts.posts, counts.duplicates, counts.deletions) == (after, 11, 1, 1)
        assert len(rows_of(live.path, "exposure")) == 2
    assert step > 15


WRITER = """
import pathlib, sys
from pipeline.store import changes
from tests.pipeline.runs import Live, post
changes.FULL_ROWS = 60
live = Live(pathlib.Path(sys.argv[1]), ["ann"])
print(flush=True)
for window in range(25):
    live.window([post(f"{window:03d}-{n}", "ann") for n in range(5)])
"""


def test_readers_in_another_process_see_each_row_once_and_miss_none(tmp_path):
    run, glob = RunDirectory(str(tmp_path / "run")), f"{tmp_path}/run/posts/*.parquet"
    readers = [
        lambda: run.read("posts")["id"].to_pylist(),
        lambda: list(pd.read_parquet(run.file("posts"))["id"]),
        lambda: [row[0] for row in duckdb.sql(f"select * from '{glob}'").fetchall()],
    ]
    expected = [f"{window:03d}-{n}" for window in range(25) for n in range(5)]
    with subprocess.Popen([sys.executable, "-c", WRITER, tmp_path], cwd=ROOT, stdout=subprocess.PIPE) as writer:
        writer.stdout.readline()
        for read in itertools.cycle(readers):
            is_last, committed = writer.poll() is not None, run.summary().counts.posts
            ids = read()
            assert ids == expected[: max(len(ids), committed)]
            if is_last:
                break
    assert ids == expected


def as_format_1(live, windows):
    """Replace a new run's tables with the file for each window that format 1 wrote."""
    for name in ["files.json", "index", *TABLES]:
        files.delete(str(live.path / name))
    schemas = {"posts": pa.schema(map(TABLES["posts"].field, OLD_POST_COLUMNS)), "windows": TABLES["windows"]}
    for table, schema in schemas.items():
        (live.path / table).mkdir()
        pq.write_table(schema.empty_table(), live.path / table / "0.parquet")
    for window in range(windows + 1):  # the last was written, but never committed
        totals = {"known": 1, "followed": 0, "posts": 3, "on_topic": 3, "reward": 0.0}
        rows = {"posts": [post(f"{window:03d}-{n}", "ann", raw="{}") for n in range(3)], "windows": [totals]}
        for table, schema in schemas.items():
            dated = pa.Table.from_pylist([row | {"window_start": at(window)} for row in rows[table]], schema)
            pq.write_table(dated, live.path / table / f"{FIRST + window:012d}.parquet")
    summary = json.loads((live.path / "summary.json").read_text())
    summary |= {"format_version": 1, "last_window": FIRST + windows - 1}
    summary["counts"] |= {"windows": windows, "posts": 3 * windows}
    (live.path / "summary.json").write_text(json.dumps(summary))
    live.windows = windows


def test_a_live_run_of_format_1_is_compacted_on_resuming_wherever_that_is_killed(tmp_path, small_files):
    for step in itertools.count(0, 8):
        (folder := tmp_path / str(step)).mkdir()
        as_format_1(live := Live(folder, ["ann"]), windows=9)
        before = live.run.read("posts")
        try:
            with killed_at(step):
                live.archiver = Archiver(live.run)
            break
        except Killed:
            pass
        assert live.run.read("posts").equals(before)
        assert pd.read_parquet(live.path / "posts")["id"].is_unique
        Archiver(live.run)
        assert rows_of(live.path, "posts") == before.to_pylist()
    assert step > 30

    live.window([post("new", "ann", language="cy"), post("000-0", "ann")])
    assert rows_of(live.path, "posts")[:-1] == before.to_pylist()
    assert len(before) == 27
    assert pd.read_parquet(live.path / "posts")["language"].dropna().tolist() == ["cy"]
    assert len(ids_in(live.path)) == 28
    assert len(list((live.path / "posts").iterdir())) == 4


def test_a_stored_run_of_format_1_is_brought_up_to_date_with_no_row_changed(tmp_path):
    with zipfile.ZipFile(ROOT / "tests" / "stored" / "v1.zip") as archive:
        archive.extractall(tmp_path)
    path, run = tmp_path / "run", RunDirectory(str(tmp_path / "run"))
    before = {table: pq.read_table(path / table) for table in TABLES if (path / table).exists()}
    found = verify(run)
    assert (found.faults, found.absent, run.summary().format_version) == ([], {}, 1)
    repair(run, found)
    assert (verify(run).faults, run.summary().format_version) == ([], 3)
    for table, rows in before.items():
        after = pq.read_table(path / table)
        assert after.column_names == TABLES[table].names
        assert after.select(rows.column_names).to_pylist() == rows.to_pylist()


def test_a_missing_file_of_format_1_is_found_by_the_windows_that_it_held(tmp_path):
    as_format_1(live := Live(tmp_path, ["ann"]), windows=6)
    for window in (2, 3):
        (live.path / "posts" / f"{FIRST + window:012d}.parquet").unlink()
    found = verify(live.run)
    assert found.absent == {"posts": [range(FIRST + 2, FIRST + 4)]}
    repair(live.run, found)
    assert [gap["start"] for gap in rows_of(live.path, "gaps")] == [at(2), at(3)]
