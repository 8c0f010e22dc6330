"""Checks that a model is a graph that can be walked, and would still be one with its functions inlined."""

from collections.abc import Mapping
from graphlib import CycleError, TopologicalSorter
from typing import NamedTuple

import onnx_ir as ir

from gpurt import errors
from gpurt.graph import limits, scopes
from gpurt.graph.nodes import describe_node


class _InlinedSize(NamedTuple):
    """The depth and size that a node or a graph would have with its calls inlined."""

    nesting: int = 0
    call_depth: int = 0
    size: int = 0
    inlined_size: int = 0  # the part of `size` that comes from functions


def check_structure(model: ir.Model) -> None:
    """Sorts the nodes, and raises for cycles, undefined values, bad names or exceeded limits."""
    _check_names_are_utf8(model)
    for graph in scopes.top_level_graphs(model):
        _sort_topologically(graph)
        _check_values_are_defined(graph)
    functions = _function_sizes(model)
    inlined_size = 0
    for node in model.graph:
        if node.op_identifier() in functions or any(True for _ in scopes.subgraphs(node)):
            inlined, label = _node_size(node, functions), describe_node(node)
            inlined_size += inlined.inlined_size
            limits.check(f"{label}: the depth of its subgraphs", inlined.nesting, limits.MAX_NESTING)
            limits.check(f"{label}: the depth of its calls", inlined.call_depth, limits.MAX_CALL_DEPTH)
            limits.check(f"{label}: the size of the inlined calls", inlined_size, limits.MAX_INLINED_SIZE)


def _check_names_are_utf8(model: ir.Model) -> None:
    """Raises for a name that is not UTF-8, which protobuf returns as bytes."""
    names: list[object] = [*model.opset_imports]
    for graph in scopes.all_graphs(model):
        names += [*graph.initializers, *(value.name for value in graph.inputs)]
        for node in graph:
            names += [node.name, node.domain, node.op_type, *node.attributes]
            names += [value.name for value in node.outputs]
    if damaged := [name for name in names if isinstance(name, bytes)]:
        raise errors.InvalidGraph(f"the name {damaged[0]!r} is not valid text; is the file damaged?")


def _sort_topologically(graph: ir.Graph) -> None:
    try:
        graph.sort()
    except ValueError:
        sorter = TopologicalSorter({node: scopes.predecessors(node) for node in graph.all_nodes()})
        try:
            sorter.prepare()
        except CycleError as cycle:
            culprit = describe_node(cycle.args[1][0])
            raise errors.InvalidGraph(f"the {culprit} is in a cycle: it depends on its own result") from None
        raise


def _check_values_are_defined(graph: ir.Graph) -> None:
    def is_defined(value: ir.Value) -> bool:
        has_source = value.producer() is not None or value.is_graph_input() or value.is_initializer()
        return value.graph is graph and has_source

    for node in graph:
        for value in scopes.operands(node):
            if not is_defined(value):
                raise errors.InvalidGraph(
                    f"the {describe_node(node)} reads {value.name!r}, but no node, input or weight gives it"
                )
    for value in graph.outputs:
        if not is_defined(value):
            raise errors.InvalidGraph(f"{value.name!r} is an output, but no node, input or weight gives it")


def _function_sizes(model: ir.Model) -> dict[ir.OperatorIdentifier, _InlinedSize]:
    callees = {
        name: {node.op_identifier() for node in function.all_nodes()} & model.functions.keys()
        for name, function in model.functions.items()
    }
    sizes_by_function: dict[ir.OperatorIdentifier, _InlinedSize] = {}
    try:
        for name in TopologicalSorter(callees).static_order():
            sizes_by_function[name] = _graph_size(model.functions[name].graph, sizes_by_function)
    except CycleError as cycle:
        _, name, _ = cycle.args[1][0]
        raise errors.InvalidGraph(f"the function {name!r} is in a cyclic chain of calls") from None
    return sizes_by_function


def _graph_size(graph: ir.Graph, functions: Mapping[ir.OperatorIdentifier, _InlinedSize]) -> _InlinedSize:
    own = _InlinedSize(size=len(graph.inputs) + len(graph.outputs) + len(graph.initializers))
    return _combine_sizes([own, *(_node_size(node, functions) for node in graph)])


def _node_size(node: ir.Node, functions: Mapping[ir.OperatorIdentifier, _InlinedSize]) -> _InlinedSize:
    parts = [_InlinedSize(size=1 + len(node.inputs) + len(node.outputs))]
    for graph in scopes.subgraphs(node):
        inner = _graph_size(graph, functions)
        parts.append(inner._replace(nesting=inner.nesting + 1))
    if (callee := functions.get(node.op_identifier())) is not None:
        parts.append(callee._replace(call_depth=callee.call_depth + 1, inlined_size=callee.size))
    return _combine_sizes(parts)


def _combine_sizes(parts: list[_InlinedSize]) -> _InlinedSize:
    """Takes the greatest depths and sums the sizes, capped at 2^64 so that counting stays quick."""
    nestings, depths, sizes, inlined_sizes = zip(*parts, strict=True)
    return _InlinedSize(max(nestings), max(depths), min(sum(sizes), 2**64), min(sum(inlined_sizes), 2**64))
