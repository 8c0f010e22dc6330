"""Brings the nodes that one run executes into the main graph, where `gpurt check` can see their values."""

import math
from collections.abc import Sequence
from typing import Any

import numpy as np
import onnx
import onnx_ir as ir
from onnx_ir.passes.common import InlinePass, NameFixPass

from gpurt.cli.check.loop_unroller import MAX_ITERATIONS, Evaluate, count_iterations, unroll

CONTROL_FLOW = ("If", "Loop", "Scan")


def has_nested_nodes(model: onnx.ModelProto) -> bool:
    return bool(model.functions) or any(node.op_type in CONTROL_FLOW for node in model.graph.node)


def inline_taken_paths(
    source: onnx.ModelProto, evaluate: Evaluate, most_nodes: float = math.inf
) -> tuple[onnx.ModelProto, dict[str, Any]]:
    """Inlines functions, replaces each If with the branch that it takes, and unrolls loops.

    The conditions become outputs, and come back with the values that `evaluate` gave them. A loop stays if it
    would unroll into more than `most_nodes`.
    """
    model, conditions = InlinePass()(ir.from_proto(source)).model, dict[str, Any]()
    graph, seen, iterations = model.graph, set[ir.Node](), 0
    graph.sort()

    def is_pending(node: ir.Node) -> bool:
        is_batched = node.op_type == "Scan" and graph.opset_imports[""] < 9
        return node.domain == "" and node.op_type in CONTROL_FLOW and not is_batched and node not in seen

    def expose(node: ir.Node, condition: ir.Value | None) -> str:
        graph.insert_before(node, copy := ir.node("Identity", [condition]))
        copy.outputs[0].name = name = f"{node.outputs[0].name}/condition {len(conditions)}"
        graph.outputs.append(copy.outputs[0])
        return name

    while node := next(filter(is_pending, graph), None):
        seen.add(node)
        if node.op_type == "If":
            name = expose(node, node.inputs[0])
            (conditions[name],) = evaluate(ir.to_proto(model), [name])
            branch = node.attributes["then_branch" if conditions[name] else "else_branch"].as_graph()
            results = list(branch.outputs)
            branch.outputs.clear()
            _hoist(graph, node, branch, list(branch))
        else:
            count, body = count_iterations(model, node, evaluate), node.attributes["body"].as_graph()
            if not 0 < count <= MAX_ITERATIONS - iterations or count * len(body) > most_nodes:
                continue
            iterations += count
            _hoist_weights(graph, node, body)
            results, goes_on = unroll(graph, node, count)
            for step, condition in enumerate(goes_on):
                conditions[expose(node, condition)] = np.array(step < count)
        copies = [ir.node("Identity", [result]) for result in results]
        ir.convenience.replace_nodes_and_values(
            graph, node, [node], copies, node.outputs, [each.outputs[0] for each in copies]
        )
        NameFixPass()(model)
    return ir.to_proto(model), conditions


def _hoist_weights(graph: ir.Graph, node: ir.Node, body: ir.Graph) -> None:
    """Moves a loop body's constants into the main graph, so that the iterations share one copy."""
    for index, value in enumerate(body.outputs):
        body.append(copy := ir.node("Identity", [value]))
        body.outputs[index] = copy.outputs[0]
    _hoist(graph, node, body, [each for each in body if each.op_type == "Constant"])


def _hoist(graph: ir.Graph, node: ir.Node, subgraph: ir.Graph, nodes: Sequence[ir.Node]) -> None:
    """Moves these nodes, and all initializers, out of the node's subgraph."""
    weights = list(subgraph.initializers.values())
    subgraph.initializers.clear()
    subgraph.remove(nodes)
    graph.insert_before(node, nodes)
    for weight in weights:
        weight.name = f"{node.outputs[0].name}/{weight.name}"
        graph.register_initializer(weight)
