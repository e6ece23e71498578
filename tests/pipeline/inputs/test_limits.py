"""Small files that would take gigabytes if they were read as they ask."""

import bz2
import gzip
import io

import msgspec
import openpyxl
import pyarrow as pa
import pyarrow.parquet as pq
import pytest
import zstandard

from policy_state.errors import EarshotError
from tests.pipeline.inputs.test_pieces import LINES, zipped
from tests.transforms.parse.samples import NOON, columns_of, read, save
from transforms.parse import problems
from transforms.parse.compression import CHUNK_BYTES
from transforms.parse.containers import InputFile
from transforms.parse.lists import read_accounts, read_file

ROWS = 3000


def parquet(text, **options):
    """Rows that share one text, which is never spelled out for each."""
    others = {name: pa.repeat(value, len(text)) for name, value in [("user", "ann"), ("time", NOON), ("label", "y")]}
    table = pa.table({**others, "text": text})
    pq.write_table(table, file := io.BytesIO(), compression="zstd", store_schema=False, **options)
    return file.getvalue()


def shared(length):
    return pa.DictionaryArray.from_arrays(pa.repeat(0, ROWS).cast(pa.int32()), ["a" * length])


def workbook(cells):
    book = openpyxl.Workbook()
    for place, value in cells.items():
        book.active[place] = value
    book.save(file := io.BytesIO())
    return file.getvalue()


BLANK = LINES + b"\n" * 2**23
SMALL_BUT_HUGE = {
    "shared text": lambda: parquet(shared(2**20)),
    "shared in one list": lambda: parquet(pa.ListArray.from_arrays([0, ROWS], shared(2**20))),
    "shared in a struct": lambda: parquet(pa.StructArray.from_arrays([shared(2**20)], ["body"])),
    "shared prefixes": lambda: parquet(
        pa.repeat("a" * 2**14, ROWS), use_dictionary=False, column_encoding={"text": "DELTA_BYTE_ARRAY"}
    ),
    "millions of empty rows": lambda: parquet(pa.nulls(400_000, pa.string())),
    "gzip of blank lines": lambda: gzip.compress(BLANK),
    "bzip2 of returns": lambda: bz2.compress(BLANK.replace(b"\n", b"\r")),
    "zstd of empty objects": lambda: zstandard.compress(b"[" + b"{}," * 2**22),
    "zip of blank lines": lambda: zipped(posts=BLANK),
    "a cell in the far corner": lambda: workbook({"A1": "text", "CV900000": "x"}),
}


@pytest.mark.parametrize("case", SMALL_BUT_HUGE)
def test_a_small_file_that_would_fill_the_memory_is_refused(tmp_path, monkeypatch, case):
    monkeypatch.setattr(problems, "FREE_EXPANSION_BYTES", 8 * problems.MEGABYTE)
    monkeypatch.setattr(problems, "FREE_KEPT_BYTES", 4 * problems.MEGABYTE)
    path = save(tmp_path, SMALL_BUT_HUGE[case]())
    assert path.stat().st_size < 100_000
    for reader in (read, lambda path: columns_of(path, {"text": [], "label": []})):
        with pytest.raises(EarshotError, match=r"expands to over|MB of memory"):
            reader(path)


def long_posts(count, kind):
    rows = [{"id": f"p{n}", "user": f"u{n % 3}", "time": NOON, "text": "flood " * 10_000} for n in range(count)]
    if kind == "parquet":
        return parquet(pa.array([row["text"] for row in rows]))
    if kind == "json":
        return gzip.compress(msgspec.json.Encoder().encode_lines(rows))
    table = "\n".join(",".join(map(str, cells)) for cells in [rows[0], *map(dict.values, rows)]).encode()
    return zipped(posts=table) if kind == "zip" else gzip.compress(table)


@pytest.mark.parametrize("kind", ["json", "csv", "zip", "parquet"])
def test_posts_that_would_fill_the_memory_are_refused_in_one_file_or_in_many(tmp_path, monkeypatch, kind):
    monkeypatch.setattr(problems, "FREE_KEPT_BYTES", 2 * problems.MEGABYTE)
    (tmp_path / "many").mkdir()
    for number in range(5):
        few = save(tmp_path / "many", long_posts(20, kind), f"{number}.data")
    assert len(read(few).posts) == 20
    for path in (few.parent, save(tmp_path, long_posts(100, kind))):
        with pytest.raises(EarshotError, match="expands to over 50 times"):
            read(path)


def test_blank_lines_are_one_empty_row_and_keep_their_place_in_a_text_and_in_the_count_of_lines(tmp_path):
    blank = "\n" * 1000
    found = read(save(tmp_path, f'user,time,text\nann,{NOON},"a{blank}b"\n{blank}bob,never,c\nann,{NOON},d\n'))
    assert (found.posts["text"].to_pylist(), found.skipped) == ([f"a{blank}b", "d"], 1)
    assert found.rejected[0].place.endswith("line 2003")


def test_a_desert_of_blank_lines_in_json_is_crossed_a_thousand_at_a_step(tmp_path):
    found = read(save(tmp_path, LINES + b"\n" * 100_000 + b"{oops\n" + LINES))
    assert found.skipped < 2000
    assert found.rejected[0].place.endswith(f"line {len(LINES.splitlines()) + 100_001}")


def test_nor_can_a_list_fill_it(tmp_path):
    with pytest.raises(EarshotError, match="expands to over"):
        read_accounts(str(save(tmp_path, gzip.compress(BLANK), "seeds.txt.gz")))
    assert read_file(str(save(tmp_path, BLANK)), "") == BLANK


def test_one_long_text_among_short_ones_is_no_reason_to_refuse(tmp_path):
    assert len(read(save(tmp_path, parquet(pa.array(["a" * 2**20] + ["b"] * ROWS)))).posts) == ROWS + 1


def test_what_is_unpacked_comes_a_little_at_a_time():
    file = InputFile.in_memory("data", gzip.compress(b"a" * 20 * problems.MEGABYTE))
    assert max(map(len, file.chunks())) == CHUNK_BYTES
