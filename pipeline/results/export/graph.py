"""Who reposted and replied to whom, as GraphML."""

from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any
from xml.sax.saxutils import escape, quoteattr

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from pipeline.config.wording import printable
from pipeline.results.export.tables import Exported
from pipeline.store.scanning import add_groups
from pipeline.store.tables import TABLES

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


@dataclass(frozen=True)
class Graph:
    nodes: pa.Table
    edges: pa.Table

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


def graph_of(exported: Exported) -> Graph:
    """Memory holds a row for each node and edge, however many posts there are."""
    nodes, edges = _nodes(pa.array([], pa.string())), _edges(TABLES["posts"].empty_table())
    node_sums, edge_sums = dict.fromkeys(_NODE_COUNTS, "sum"), dict.fromkeys(_EDGE_COUNTS, "sum")
    for rows in exported.rows("posts", ["author", "target", "kind", "on_topic"]):
        answers = rows.filter(pc.field("target").is_valid() & (pc.field("kind") != "post"))
        seen = [_nodes(rows["author"], posts=1, on_topic=rows["on_topic"].to_numpy()), _nodes(answers["target"])]
        nodes = add_groups(nodes, pa.concat_tables(seen), ["account"], node_sums)
        edges = add_groups(edges, _edges(answers), ["author", "target"], edge_sums)
    for rows in exported.rows("exposure", ["account", "reward"]):
        watched = rows.drop_null()
        earned = _nodes(watched["account"], windows=1, reward=watched["reward"].to_numpy())
        nodes = add_groups(nodes, earned, ["account"], node_sums)
    if not exported.pseudonyms:
        about = exported.profiles.of(nodes["account"])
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
    return (row for batch in table.to_batches(10_000) for row in batch.to_pylist())


def _data(element: str, values: dict[str, Any]) -> str:
    known = ((name, escape(_legal(str(value)))) for name, value in values.items() if value is not None)
    return "".join(f'<data key="{element}_{name}">{text}</data>' for name, text in known)


def _legal(text: str) -> str:
    return printable(text).translate(_NOT_IN_XML)
