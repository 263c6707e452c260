"""A graph whose nodes stay serialized gives the same results as one that is parsed."""

import pytest
from google.protobuf import text_format

from gpustream import InputError
from gpustream.graph import place, strip_unused
from gpustream.graph.clearing import clear_graph
from gpustream.graph.packed import is_packed, serialized, unpacked
from gpustream.graph.reading import read_graph_file
from gpustream.graph.schema import GraphDef
from graph_builder import add, plan, recorded_graph


@pytest.mark.parametrize("name", ["while-loop", "calls", "resource-from-cpu"])
def test_placing_stripping_and_clearing_agree(name):
    graph = recorded_graph(name)
    packed = read_graph_file(graph.SerializeToString(), packed=True).graph
    assert is_packed(packed)
    ours, theirs = (place(each, plan(soft=True)) for each in (packed, graph))
    assert (ours, ours.reasons, ours.stored_bytes) == (theirs, theirs.reasons, theirs.stored_bytes)
    last = [graph.node[-1].name]
    assert unpacked(strip_unused(packed, [], last)) == strip_unused(graph, [], last)
    assert clear_graph(packed) == clear_graph(graph)
    assert serialized(packed) == serialized(graph)


def test_a_damaged_node_is_found_on_reading():
    data = recorded_graph("calls").SerializeToString() + b"\x0a\x02\x0a\x05"
    with pytest.raises(InputError, match="not a GraphDef"):
        read_graph_file(data, packed=True)


def test_a_large_text_graph_is_packed_even_at_the_limit_of_nesting():
    graph = GraphDef()
    for number in range(1001):
        add(graph, f"n{number}", "NoOp")
    deep = 'node { name: "deep" op: "NoOp" experimental_type {' + "args {" * 98 + "}" * 100
    text = (text_format.MessageToString(graph) + deep).encode()
    assert is_packed(read_graph_file(text, packed=True).graph)
    assert len(place(text, plan())) == 1002
