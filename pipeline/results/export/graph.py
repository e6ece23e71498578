"""Who reposted and replied to whom, as GraphML."""

from collections.abc import Iterable, Iterator
from typing import Any, BinaryIO
from xml.sax.saxutils import quoteattr

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from pipeline.config.wording import printable
from pipeline.store.scanning import add_groups

POST_COLUMNS = ["author", "target", "kind", "on_topic"]
EXPOSURE_COLUMNS = ["account", "reward"]

NODE_VALUES = {
    "posts": ("long", "Its messages among those captured."),
    "on_topic": ("long", "Those of them that were on topic."),
    "windows": ("long", "Windows in which it was watched. With 0, it was only overheard."),
    "reward": ("double", "What it earned in them."),
}
EDGE_VALUES = {
    "weight": ("long", "Reposts and replies by the source account to the target."),
    "reposts": ("long", "The reposts among them."),
    "replies": ("long", "The replies among them."),
    "on_topic": ("long", "Those of them that were on topic."),
}
_NOT_IN_XML = {0xFFFE: "\\ufffe", 0xFFFF: "\\uffff"}


def write_graph(file: BinaryIO, posts: Iterable[pa.Table], exposure: Iterable[pa.Table]) -> tuple[int, int]:
    """Returns the numbers of nodes and edges. Memory holds a row for each, however many posts there are."""
    nodes, edges = _nodes(pa.array([], pa.string())), None
    node_sums, edge_sums = dict.fromkeys(NODE_VALUES, "sum"), dict.fromkeys(EDGE_VALUES, "sum")
    for rows in posts:
        answers = rows.filter(pc.field("target").is_valid() & (pc.field("kind") != "post"))
        seen = [_nodes(rows["author"], posts=1, on_topic=rows["on_topic"].to_numpy()), _nodes(answers["target"])]
        nodes = add_groups(nodes, pa.concat_tables(seen), ["account"], node_sums)
        edges = add_groups(edges, _edges(answers), ["author", "target"], edge_sums)
    for rows in exposure:
        watched = rows.drop_null()
        earned = _nodes(watched["account"], windows=1, reward=watched["reward"].to_numpy())
        nodes = add_groups(nodes, earned, ["account"], node_sums)
    file.writelines(f"{line}\n".encode() for line in _lines(nodes, edges))
    return len(nodes), len(edges or ())


def _nodes(accounts: pa.Array, **values: Any) -> pa.Table:
    columns = {
        name: np.full(len(accounts), values.get(name, 0), float if kind == "double" else np.int64)
        for name, (kind, _) in NODE_VALUES.items()
    }
    return pa.table({"account": accounts, **columns})


def _edges(answers: pa.Table) -> pa.Table:
    reposts = pc.equal(answers["kind"], "repost").to_numpy().astype(np.int64)
    counts = {"weight": np.ones_like(reposts), "reposts": reposts, "replies": 1 - reposts}
    on_topic = answers["on_topic"].cast(pa.int64())
    return pa.table({"author": answers["author"], "target": answers["target"], "on_topic": on_topic, **counts})


def _lines(nodes: pa.Table, edges: pa.Table | None) -> Iterator[str]:
    yield '<?xml version="1.0" encoding="UTF-8"?>'
    yield '<graphml xmlns="http://graphml.graphdrawing.org/xmlns">'
    for element, values in (("node", NODE_VALUES), ("edge", EDGE_VALUES)):
        for name, (kind, _) in values.items():
            yield f'<key id="{element}_{name}" for="{element}" attr.name="{name}" attr.type="{kind}"/>'
    yield '<graph edgedefault="directed">'
    for node in _rows(nodes):
        yield f"<node id={_quoted(node['account'])}>{_data('node', NODE_VALUES, node)}</node>"
    for edge in _rows(edges) if edges else ():
        ends = f"source={_quoted(edge['author'])} target={_quoted(edge['target'])}"
        yield f"<edge {ends}>{_data('edge', EDGE_VALUES, edge)}</edge>"
    yield "</graph>\n</graphml>"


def _rows(table: pa.Table) -> Iterator[dict[str, Any]]:
    return (row for batch in table.to_batches(10_000) for row in batch.to_pylist())


def _data(element: str, names: Iterable[str], row: dict[str, Any]) -> str:
    return "".join(f'<data key="{element}_{name}">{row[name]}</data>' for name in names)


def _quoted(account: str) -> str:
    return quoteattr(printable(account).translate(_NOT_IN_XML))
