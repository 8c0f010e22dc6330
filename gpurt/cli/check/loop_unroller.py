"""Unrolls a Loop or a Scan for the iterations of one run, so that `gpurt check` can see the values inside."""

from collections.abc import Callable, Sequence
from typing import Any, TypeAlias

import numpy as np
import onnx
import onnx_ir as ir

Evaluate: TypeAlias = Callable[[onnx.ModelProto, list[str]], list[Any]]

MAX_ITERATIONS = 256


def count_iterations(model: ir.Model, node: ir.Node, evaluate: Evaluate) -> int:
    """Runs the model to find how many iterations a Loop or a Scan makes."""
    proto, name = ir.to_proto(model), f"{node.outputs[0].name}/iterations"
    if node.op_type == "Scan":
        scanned = node.inputs[-(node.attributes.get_int("num_scan_inputs") or 1)]
        proto.graph.node.append(onnx.helper.make_node("Shape", [str(scanned and scanned.name)], [name]))
    else:  # one more scan output, which has a row for each iteration
        loop = proto.graph.node[list(model.graph).index(node)]
        body = onnx.helper.get_node_attr_value(loop, "body")
        body.node.append(onnx.helper.make_node("Identity", [body.input[0].name], [f"{name}/index"]))
        body.output.add(name=f"{name}/index")
        loop.output.append(f"{name}/indices")
        proto.graph.node.append(onnx.helper.make_node("Shape", [f"{name}/indices"], [name]))
    proto.graph.output.add(name=name)
    return int(evaluate(proto, [name])[0][_scan_attribute(node, "scan_input_axes", 0)])


def unroll(graph: ir.Graph, node: ir.Node, count: int) -> tuple[list[ir.Value], list[ir.Value]]:
    """Inserts `count` copies of the body before the node. Their values' names are not unique yet.

    Returns the node's results, and for a Loop its condition before each iteration and after the last.
    """

    def emit(op_type: str, *inputs: ir.Value | None, **attributes: Any) -> ir.Value:
        graph.insert_before(node, added := ir.node(op_type, inputs, attributes))
        return added.outputs[0]

    def constant(value: object) -> ir.Value:
        return emit("Constant", value=ir.tensor(np.asarray(value)))

    def iterate(*arguments: ir.Value | None) -> list[ir.Value]:
        copy = body.clone(allow_outer_scope_values=True)
        given = {formal: emit("Identity", each) for formal, each in zip(copy.inputs, arguments, strict=True)}
        nodes, results = list(copy), [given.get(value, value) for value in copy.outputs]
        copy.outputs.clear()
        ir.convenience.replace_all_uses_with(list(given), list(given.values()))
        copy.remove(nodes)
        graph.insert_before(node, nodes)
        return results

    def stack(rows: Sequence[ir.Value], index: int) -> ir.Value:
        axis = _scan_attribute(node, "scan_output_axes", index)
        rows = rows[::-1] if _scan_attribute(node, "scan_output_directions", index) else rows
        if graph.opset_imports[""] < 13:
            return emit("Concat", *(emit("Unsqueeze", row, axes=[axis]) for row in rows), axis=axis)
        return emit("Concat", *(emit("Unsqueeze", row, constant([axis])) for row in rows), axis=axis)

    body, steps, goes_on = node.attributes["body"].as_graph(), [], []
    if node.op_type == "Loop":
        limit, condition, *state = (*node.inputs, None)[: len(body.inputs)]
        limit, condition = limit or constant(np.iinfo(np.int64).max), condition or constant(True)
        for step in range(count + 1):
            goes_on.append(emit("Squeeze", emit("And", condition, emit("Less", constant(step), limit))))
            if step < count:
                condition, *results = iterate(constant(step), condition, *state)
                state[:], rows = results[: len(state)], results[len(state) :]
                steps.append(rows)
    else:
        carried = len(node.inputs) - (node.attributes.get_int("num_scan_inputs") or 1)
        state = list(node.inputs[:carried])
        for step in range(count):
            slices = []
            for index, scanned in enumerate(node.inputs[carried:]):
                position = count - 1 - step if _scan_attribute(node, "scan_input_directions", index) else step
                axis = _scan_attribute(node, "scan_input_axes", index)
                slices.append(emit("Gather", scanned, constant(position), axis=axis))
            results = iterate(*state, *slices)
            state[:], rows = results[:carried], results[carried:]
            steps.append(rows)
    stacked = [stack(rows, index) for index, rows in enumerate(zip(*steps, strict=True))]
    return [*filter(None, state), *stacked], goes_on


def _scan_attribute(node: ir.Node, name: str, index: int) -> int:
    """A Scan's axis or direction for one input or output."""
    values = node.attributes.get_ints(name)
    return values[index] if values else 0
