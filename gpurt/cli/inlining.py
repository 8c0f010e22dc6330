"""Brings the nodes that one run executes into the main graph, where `gpurt check` can see their values."""

from collections.abc import Callable
from typing import Any

import onnx
import onnx_ir as ir
from onnx_ir.passes.common import InlinePass, NameFixPass


def inline_taken_paths(
    source: onnx.ModelProto, evaluate: Callable[[onnx.ModelProto, list[str]], list[Any]]
) -> tuple[onnx.ModelProto, dict[str, Any]]:
    """The model without functions, and with each If replaced by the branch that it takes.

    The conditions become outputs, and come back with the values that `evaluate` gave them.
    """
    model, conditions = InlinePass()(ir.from_proto(source)).model, dict[str, Any]()
    graph = model.graph
    graph.sort()
    while node := next((each for each in graph if (each.domain, each.op_type) == ("", "If")), None):
        condition = ir.node("Identity", node.inputs, name=f"condition {len(conditions)}")
        condition.outputs[0].name = name = f"{node.outputs[0].name}/condition"
        graph.insert_before(node, condition)
        graph.outputs.append(condition.outputs[0])
        (conditions[name],) = evaluate(ir.to_proto(model), [name])
        _inline(graph, node, node.attributes["then_branch" if conditions[name] else "else_branch"].as_graph())
        NameFixPass()(model)
    return ir.to_proto(model), conditions


def _inline(graph: ir.Graph, node: ir.Node, branch: ir.Graph) -> None:
    nodes, results, weights = list(branch), list(branch.outputs), list(branch.initializers.values())
    branch.outputs.clear()
    branch.initializers.clear()
    branch.remove(nodes)
    for weight in weights:
        weight.name = f"{node.outputs[0].name}/{weight.name}"
        graph.register_initializer(weight)
    copies = [ir.node("Identity", [result]) for result in results]
    ir.convenience.replace_nodes_and_values(
        graph, node, [node], [*nodes, *copies], node.outputs, [each.outputs[0] for each in copies]
    )
