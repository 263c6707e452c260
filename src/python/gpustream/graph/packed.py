"""Graphs whose nodes stay serialized, each of which is parsed when it is asked for.

Parsed, a small node takes 6 to 16 times its bytes, which leaves no room to work on the graph. A
packed message has the same bytes and fields as the usual one, but its lists of nodes hold `bytes`.
Code that takes both kinds reaches the nodes through `NodeDefs`.
"""

from __future__ import annotations

from collections.abc import Iterator
from typing import Any

from gpustream.graph.schema import GraphDef, NodeDef, Proto, packed_class

_LARGE_NODE_BYTES = 2000  # on average; weights take no more when parsed, and are slow to copy


class NodeDefs:
    """A graph's `node` or a function's `node_def`. To change a node, assign it back."""

    def __init__(self, field: Any) -> None:
        self._field = field

    def __len__(self) -> int:
        return len(self._field)

    def __iter__(self) -> Iterator[Proto]:
        return map(_parsed, self._field)

    def __getitem__(self, index: int) -> Proto:
        return _parsed(self._field[index])

    def __setitem__(self, index: int, node_def: Proto) -> None:
        old = self._field[index]
        if not isinstance(old, bytes):
            old.CopyFrom(node_def)
        elif (new := node_def.SerializeToString(deterministic=True)) != old:
            self._field[index] = new


def _parsed(item: Proto) -> Proto:
    return NodeDef.FromString(item) if isinstance(item, bytes) else item


def is_packed(message: Proto) -> bool:
    return message.DESCRIPTOR.file.pool is packed_class("GraphDef").DESCRIPTOR.file.pool


def node_lists(message: Proto) -> Iterator[NodeDefs]:
    """All those of a GraphDef, a MetaGraph or a SavedModel, with those of functions."""
    kind = message.DESCRIPTOR.name
    if kind == "GraphDef":
        yield NodeDefs(message.node)
        yield from (NodeDefs(function.node_def) for function in message.library.function)
    else:
        for meta_graph in message.meta_graphs if kind == "SavedModel" else [message]:
            yield from node_lists(meta_graph.graph_def)


def parse_packed(kind: str, data: bytes) -> Proto:
    """None unless packing pays. Raises for the same bytes as the usual class does."""
    message = packed_class(kind).FromString(data)
    if sum(map(len, node_lists(message))) * _LARGE_NODE_BYTES < len(data):
        return None
    for node_defs in node_lists(message):
        for _ in node_defs:
            pass
    return message


def unpacked(graph: Proto) -> Proto:
    return GraphDef.FromString(graph.SerializeToString()) if is_packed(graph) else graph


def serialized(message: Proto) -> bytes:
    """The same bytes whether it is packed or not, however its file had a node's attributes."""
    for node_defs in node_lists(message) if is_packed(message) else ():
        for index, node_def in enumerate(node_defs):
            node_defs[index] = node_def
    return bytes(message.SerializeToString(deterministic=True))
