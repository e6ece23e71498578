"""Turn rows into the bytes of CSV, JSON lines, Parquet, bare ids, or a GraphML of who reposted and replied to whom.

Each takes at least one batch of rows, which gives the columns' names and types.
"""

import io
import json
import re
from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass
from typing import Any
from xml.sax.saxutils import escape, quoteattr

import msgspec
import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
import pyarrow.csv
import pyarrow.parquet as pq

from pipeline.results.profiles import Profiles
from pipeline.results.snapshot import add_groups
from pipeline.store.tables import TABLES
from pipeline.wording import counted, printable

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
_NODE_COUNTS = {
    "posts": ("long", "Its messages among those captured."),
    "on_topic": ("long", "Those of them that were on topic."),
    "windows": ("long", "Windows in which it was watched. With 0, it was only overheard."),
    "reward": ("double", "What it earned in them."),
}
_EDGE_COUNTS = {
    "weight": ("long", "Reposts and replies by the source account to the target."),
    "reposts": ("long", "The reposts among them."),
    "replies": ("long", "The replies among them."),
    "on_topic": ("long", "Those of them that were on topic."),
}
_NODE_NAMES = {"label": ("string", "Its handle, if known."), "url": ("string", "Its page on the platform.")}
_NOT_IN_XML = {0xFFFE: "\\ufffe", 0xFFFF: "\\uffff"}


def as_csv(batches: Iterable[pa.Table]) -> Iterator[bytes]:
    for number, rows in enumerate(batches):
        if not number:
            yield _UTF8_MARK + ",".join(rows.column_names).encode() + b"\n"
        cells, buffer = pa.table([_cells(column) for column in rows.columns], rows.column_names), io.BytesIO()
        pyarrow.csv.write_csv(cells, buffer, pyarrow.csv.WriteOptions(include_header=False))
        yield buffer.getvalue()


def as_jsonl(batches: Iterable[pa.Table]) -> Iterator[bytes]:
    encoder = msgspec.json.Encoder()
    for rows in batches:
        plain = pa.table([_with_iso_times(column) for column in rows.columns], rows.column_names)
        yield from (encoder.encode_lines(batch.to_pylist()) for batch in plain.to_batches(_ROWS_AT_ONCE))


def as_parquet(batches: Iterable[pa.Table]) -> Iterator[bytes]:
    buffer, writer = io.BytesIO(), None
    for rows in batches:
        writer = writer or pq.ParquetWriter(buffer, rows.schema, compression="zstd")
        writer.write_table(rows)
        yield buffer.getvalue()
        buffer.truncate(buffer.seek(0))
    assert writer is not None
    writer.close()
    yield buffer.getvalue()


def as_ids(batches: Iterable[pa.Table]) -> Iterator[bytes]:
    for rows in batches:
        yield "".join(f"{printable(post)}\n" for post in rows[0].to_pylist()).encode()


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


@dataclass(frozen=True)
class Graph:
    """Who reposted and replied to whom."""

    nodes: pa.Table
    edges: pa.Table

    def __str__(self) -> str:
        return f"{counted(len(self.nodes), 'account')} and {counted(len(self.edges), 'directed edge')} as GraphML"

    @property
    def meanings(self) -> dict[str, str]:
        return {f"{element}: {name}": meaning for element, name, _, meaning in self._keys()}

    def as_graphml(self) -> Iterator[bytes]:
        return (f"{line}\n".encode() for line in self._lines())

    def _keys(self) -> Iterator[tuple[str, str, str, str]]:
        """Each value's element, name, type and meaning."""
        for element, values in (("node", _NODE_COUNTS | _NODE_NAMES), ("edge", _EDGE_COUNTS)):
            held = (self.nodes if element == "node" else self.edges).column_names
            yield from ((element, name, *values[name]) for name in values if name in held)

    def _lines(self) -> Iterator[str]:
        yield '<?xml version="1.0" encoding="UTF-8"?>'
        yield '<graphml xmlns="http://graphml.graphdrawing.org/xmlns">'
        for element, name, kind, _ in self._keys():
            yield f'<key id="{element}_{name}" for="{element}" attr.name="{name}" attr.type="{kind}"/>'
        yield '<graph edgedefault="directed">'
        for node in _rows(self.nodes):
            yield f"<node id={quoteattr(_legal(node.pop('account')))}>{_data('node', node)}</node>"
        for edge in _rows(self.edges):
            source, target = (quoteattr(_legal(edge.pop(end))) for end in ("author", "target"))
            yield f"<edge source={source} target={target}>{_data('edge', edge)}</edge>"
        yield "</graph>\n</graphml>"


def graph_of(read: Callable[[str, list[str]], Iterable[pa.Table]], profiles: Profiles | None) -> Graph:
    """`read` gives some columns of a table. Memory holds a row for each node and edge, however many posts there are."""
    nodes, edges = _nodes(pa.array([], pa.string())), _edges(TABLES["posts"].empty_table())
    node_sums, edge_sums = dict.fromkeys(_NODE_COUNTS, "sum"), dict.fromkeys(_EDGE_COUNTS, "sum")
    for rows in read("posts", ["author", "target", "kind", "on_topic"]):
        answers = rows.filter(pc.field("target").is_valid() & (pc.field("kind") != "post"))
        seen = [_nodes(rows["author"], posts=1, on_topic=rows["on_topic"].to_numpy()), _nodes(answers["target"])]
        nodes = add_groups(nodes, pa.concat_tables(seen), ["account"], node_sums)
        edges = add_groups(edges, _edges(answers), ["author", "target"], edge_sums)
    for rows in read("exposure", ["account", "reward"]):
        watched = rows.drop_null()
        earned = _nodes(watched["account"], windows=1, reward=watched["reward"].to_numpy())
        nodes = add_groups(nodes, earned, ["account"], node_sums)
    if profiles:
        about = profiles.of(nodes["account"])
        nodes = nodes.append_column("label", about["handle"]).append_column("url", about["url"])
    return Graph(nodes, edges)


def _nodes(accounts: pa.Array, **values: Any) -> pa.Table:
    columns = {
        name: np.full(len(accounts), values.get(name, 0), float if kind == "double" else np.int64)
        for name, (kind, _) in _NODE_COUNTS.items()
    }
    return pa.table({"account": accounts, **columns})


def _edges(answers: pa.Table) -> pa.Table:
    reposts = pc.equal(answers["kind"], "repost").to_numpy().astype(np.int64)
    counts = {"weight": np.ones_like(reposts), "reposts": reposts, "replies": 1 - reposts}
    on_topic = answers["on_topic"].cast(pa.int64())
    return pa.table({"author": answers["author"], "target": answers["target"], "on_topic": on_topic, **counts})


def _rows(table: pa.Table) -> Iterator[dict[str, Any]]:
    return (row for batch in table.to_batches(_ROWS_AT_ONCE) for row in batch.to_pylist())


def _data(element: str, values: dict[str, Any]) -> str:
    known = ((name, escape(_legal(str(value)))) for name, value in values.items() if value is not None)
    return "".join(f'<data key="{element}_{name}">{text}</data>' for name, text in known)


def _legal(text: str) -> str:
    return printable(text).translate(_NOT_IN_XML)
