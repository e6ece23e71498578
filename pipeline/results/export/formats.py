"""Turn rows into the bytes of CSV, JSON lines or bare ids."""

import io
import json
import re
from collections.abc import Iterable, Iterator

import msgspec
import pyarrow as pa
import pyarrow.compute as pc
import pyarrow.csv

from pipeline.config.wording import printable

# What a spreadsheet would run as a formula, or turn into a number or a date. It keeps a short whole number as it is.
_FORMULA = r"^[\s\p{Z}]*[=+\-@'＝＋－＠]|^[\t\r\n]"  # noqa: RUF001
_NUMBER_LIKE = r"(?i)^\s*(?:[$(.]?\d[\d\s.,:/%)+e-]*|true|false|\d*[ -]?(?:jan|feb|mar|apr|may|jun|jul|aug|sep|oct|nov|dec)[a-z]{0,6}[ -]?\d+)\s*$"  # noqa: E501
_SHORT_NUMBER = r"^(?:0|[1-9]\d{0,10})$"
# A control character is spelled as a code. So is the backslash of text that looks like one, so that it reads back.
_CODE = r"(?:x[0-9a-f]{2}|u[0-9a-f]{4})"
_CONTROLS = "[\\x00-\\x08\\x0b\\x0c\\x0e-\\x1f\\x7f-\\x9f\u202a-\u202e\u2066-\u2069]"
_SPELLED = re.compile(rf"{_CONTROLS}|\\(?={_CODE})")
_UTF8_MARK = b"\xef\xbb\xbf"  # without it Excel reads the file in a legacy encoding
_ROWS_AT_ONCE = 10_000


def as_csv(columns: list[str], batches: Iterable[pa.Table]) -> Iterator[bytes]:
    yield _UTF8_MARK + ",".join(columns).encode() + b"\n"
    for rows in batches:
        cells, buffer = pa.table([_cells(column) for column in rows.columns], names=columns), io.BytesIO()
        pyarrow.csv.write_csv(cells, buffer, pyarrow.csv.WriteOptions(include_header=False))
        yield buffer.getvalue()


def as_jsonl(columns: list[str], batches: Iterable[pa.Table]) -> Iterator[bytes]:
    encoder = msgspec.json.Encoder()
    for rows in batches:
        plain = pa.table([_with_iso_times(column) for column in rows.columns], names=columns)
        yield from (encoder.encode_lines(batch.to_pylist()) for batch in plain.to_batches(_ROWS_AT_ONCE))


def as_ids(columns: list[str], batches: Iterable[pa.Table]) -> Iterator[bytes]:
    for rows in batches:
        yield "".join(f"{printable(post)}\n" for post in rows[columns[0]].to_pylist()).encode()


def _with_iso_times(column: pa.ChunkedArray) -> pa.ChunkedArray:
    if not pa.types.is_timestamp(column.type):
        return column
    # Far faster than strftime. Without its zone, a time is still the UTC one.
    text = pc.replace_substring(column.cast(pa.timestamp("us")).cast(pa.string()), " ", "T")
    return pc.binary_join_element_wise(text, "Z", "")


def _cells(column: pa.ChunkedArray) -> pa.Array | pa.ChunkedArray:
    """A column's values as a spreadsheet can safely take them. A list becomes a JSON array."""
    if pa.types.is_list(column.type):
        arrays = (None if items is None else json.dumps(items, ensure_ascii=False) for items in column.to_pylist())
        column = pa.chunked_array([pa.array(arrays, pa.string())])
    if not pa.types.is_string(column.type):
        return _with_iso_times(column)
    texts = column.combine_chunks()
    has_codes = pc.match_substring_regex(texts, rf"{_CONTROLS}|\\{_CODE}").fill_null(False)
    spelled = [_SPELLED.sub(_code, text) for text in texts.filter(has_codes).to_pylist()]
    texts = pc.replace_with_mask(texts, has_codes, pa.array(spelled, pa.string()))
    formula, number_like, short = (
        pc.match_substring_regex(texts, each) for each in (_FORMULA, _NUMBER_LIKE, _SHORT_NUMBER)
    )
    at_risk = pc.or_(formula, pc.and_not(number_like, short))
    return pc.if_else(at_risk, pc.binary_join_element_wise("'", texts, ""), texts)


def _code(character: re.Match[str]) -> str:
    number = ord(character[0])
    return f"\\x{number:02x}" if number < 0x100 else f"\\u{number:04x}"
