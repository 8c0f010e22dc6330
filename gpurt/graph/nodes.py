"""Naming a node in a message, recognising Constant nodes, and walking serialized nodes."""

from collections.abc import Iterable, Iterator

import onnx
import onnx_ir as ir

GRAPH_TYPES = (onnx.AttributeProto.GRAPH, onnx.AttributeProto.GRAPHS)


def describe_node(node: ir.Node) -> str:
    if node.name:
        return f"{node.op_type} node {node.name!r}"
    output = next((value.name for value in node.outputs if value.name), "")
    return f"{node.op_type} node that makes {output!r}"


def is_constant(node: ir.Node) -> bool:
    return (node.domain, node.op_type) == ("", "Constant")


def all_node_protos(nodes: Iterable[onnx.NodeProto]) -> Iterator[onnx.NodeProto]:
    """Yields each node, followed by those of its subgraphs at any depth."""
    for node in nodes:
        yield node
        for attribute in node.attribute:
            for graph in (attribute.g, *attribute.graphs) if attribute.type in GRAPH_TYPES else ():
                yield from all_node_protos(graph.node)
