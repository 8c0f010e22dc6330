"""What a node reads, counting the outer values that its subgraphs capture."""

from collections.abc import Iterable, Iterator

import onnx_ir as ir


def subgraphs(node: ir.Node) -> Iterator[ir.Graph]:
    for attribute in node.attributes.values():
        if attribute.type == ir.AttributeType.GRAPH:
            yield attribute.as_graph()
        elif attribute.type == ir.AttributeType.GRAPHS:
            yield from attribute.as_graphs()


def top_level_graphs(model: ir.Model) -> list[ir.Graph]:
    """Returns the main graph and the body of each function."""
    return [model.graph, *(function.graph for function in model.functions.values())]


def all_graphs(model: ir.Model) -> list[ir.Graph]:
    """Returns the top-level graphs and their subgraphs at any depth."""
    return [graph for root in top_level_graphs(model) for graph in (root, *root.subgraphs())]


def free_values(graph: ir.Graph) -> list[ir.Value]:
    """Returns the values that a graph uses and does not define, in the order of first use."""
    defined = {*graph.inputs, *graph.initializers.values(), *(v for node in graph for v in node.outputs)}
    used = dict.fromkeys([*(value for node in graph for value in operands(node)), *graph.outputs])
    return [value for value in used if value not in defined]


def captures(node: ir.Node) -> list[ir.Value]:
    """Returns the outer values that the node's subgraphs read."""
    return list(dict.fromkeys(value for graph in subgraphs(node) for value in free_values(graph)))


def operands(node: ir.Node) -> list[ir.Value]:
    """Returns all that a node reads: its inputs that are present, and then its subgraphs' captures."""
    present = [value for value in node.inputs if value is not None]
    return present + captures(node) if node.attributes else present


def predecessors(node: ir.Node) -> list[ir.Node]:
    return list(dict.fromkeys(maker for value in operands(node) if (maker := value.producer()) is not None))


def successors(nodes: Iterable[ir.Node]) -> dict[ir.Node, list[ir.Node]]:
    """Maps each of `nodes` to those of them that read its outputs."""
    readers: dict[ir.Node, list[ir.Node]] = {node: [] for node in nodes}
    for node in readers:
        for maker in predecessors(node):
            if maker in readers:
                readers[maker].append(node)
    return readers


def nested_nodes(node: ir.Node) -> Iterator[ir.Node]:
    """Yields the nodes of a node's subgraphs, at any depth."""
    for graph in subgraphs(node):
        yield from graph.all_nodes()
