"""Write rows as CSV, JSON lines or bare ids. Each writer returns how many it wrote."""

from collections.abc import Iterable
from typing import BinaryIO

import msgspec
import pyarrow as pa
import pyarrow.compute as pc
import pyarrow.csv

from pipeline.config.wording import printable

# What a spreadsheet would run as a formula, or turn into a number or a date. It keeps a short whole number as it is.
_FORMULA = r"^[\s\p{Z}]*[=+\-@'＝＋－＠]|^[\t\r\n]"  # noqa: RUF001
_NUMBER_LIKE = r"(?i)^\s*(?:[$(.]?\d[\d\s.,:/%)+e-]*|true|false|\d*[ -]?(?:jan|feb|mar|apr|may|jun|jul|aug|sep|oct|nov|dec)[a-z]{0,6}[ -]?\d+)\s*$"  # noqa: E501
_SHORT_NUMBER = r"^(?:0|[1-9]\d{0,10})$"
_CONTROLS = r"[\x00-\x08\x0b\x0c\x0e-\x1f\x7f-\x9f\x{202a}-\x{202e}\x{2066}-\x{2069}]"
_UTF8_MARK = b"\xef\xbb\xbf"  # without it Excel reads the file in a legacy encoding
_ROWS_AT_ONCE = 10_000


def write_csv(file: BinaryIO, columns: list[str], batches: Iterable[pa.Table]) -> int:
    file.write(_UTF8_MARK + ",".join(columns).encode() + b"\n")
    count = 0
    for rows in batches:
        cells = pa.table([_cells(column) for column in rows.columns], names=columns)
        pyarrow.csv.write_csv(cells, file, pyarrow.csv.WriteOptions(include_header=False))
        count += len(rows)
    return count


def write_jsonl(file: BinaryIO, columns: list[str], batches: Iterable[pa.Table]) -> int:
    count, encoder = 0, msgspec.json.Encoder()
    for rows in batches:
        plain = pa.table([_with_iso_times(column) for column in rows.columns], names=columns)
        file.writelines(encoder.encode_lines(batch.to_pylist()) for batch in plain.to_batches(_ROWS_AT_ONCE))
        count += len(rows)
    return count


def write_ids(file: BinaryIO, columns: list[str], batches: Iterable[pa.Table]) -> int:
    count = 0
    for rows in batches:
        file.write("".join(f"{printable(post)}\n" for post in rows[columns[0]].to_pylist()).encode())
        count += len(rows)
    return count


def _with_iso_times(column: pa.ChunkedArray) -> pa.ChunkedArray:
    if not pa.types.is_timestamp(column.type):
        return column
    # Far faster than strftime. Without its zone, a time is still the UTC one.
    text = pc.replace_substring(column.cast(pa.timestamp("us")).cast(pa.string()), " ", "T")
    return pc.binary_join_element_wise(text, "Z", "")


def _cells(column: pa.ChunkedArray) -> pa.Array | pa.ChunkedArray:
    if not pa.types.is_string(column.type):
        return _with_iso_times(column)
    texts = column.combine_chunks()
    has_controls = pc.match_substring_regex(texts, _CONTROLS).fill_null(False)
    spelled = [printable(text, keep_lines=True) for text in texts.filter(has_controls).to_pylist()]
    texts = pc.replace_with_mask(texts, has_controls, pa.array(spelled, pa.string()))
    formula, number_like, short = (
        pc.match_substring_regex(texts, each) for each in (_FORMULA, _NUMBER_LIKE, _SHORT_NUMBER)
    )
    at_risk = pc.or_(formula, pc.and_not(number_like, short))
    return pc.if_else(at_risk, pc.binary_join_element_wise("'", texts, ""), texts)
