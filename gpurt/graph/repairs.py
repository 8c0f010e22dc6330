"""Repairs what ONNX forbids and onnxruntime tolerates, as onnxruntime reads it, and says what was done."""

from collections.abc import Sequence

import onnx
import onnx_ir as ir

_Type = onnx.AttributeProto
_CONSTANT_ATTRIBUTES = {
    _Type.TENSOR: "value",
    _Type.SPARSE_TENSOR: "sparse_value",
    **{
        kind: f"value_{_Type.AttributeType.Name(kind).lower()}"
        for kind in (_Type.FLOAT, _Type.FLOATS, _Type.INT, _Type.INTS, _Type.STRING, _Type.STRINGS)
    },
}


def repair_nodes(nodes: Sequence[onnx.NodeProto]) -> list[str]:
    """Fixes misnamed Constant attributes and node names that are not UTF-8. Returns warnings."""
    notes = []
    for node in nodes:
        if isinstance(name := node.name, bytes):  # protobuf's way of saying that it is not UTF-8
            node.name = name.decode(errors="replace")
        if _is_constant(node) and node.attribute:
            first, *others = node.attribute
            if (proper := _CONSTANT_ATTRIBUTES.get(first.type)) and (others or first.name != proper):
                notes.append(f"the Constant {node.output[0]!r} takes its value from {first.name!r}")
                first.name = proper
                del node.attribute[1:]
    return notes


def repair_declarations(model: onnx.ModelProto) -> None:
    """Normalizes the `ai.onnx` domain, and types each untyped output that is also an input."""
    for each in model.opset_import:
        each.domain = "" if each.domain == "ai.onnx" else each.domain
    types = {each.name: each.type for each in model.graph.input}
    for output in model.graph.output:
        if output.name in types and not output.type.WhichOneof("value"):
            output.type.CopyFrom(types[output.name])


def drop_redefined_constants(graph: onnx.GraphProto) -> list[str]:
    """Keeps the last definition of each weight, counting Constant nodes after the initializers."""
    constants = {node.output[0]: index for index, node in enumerate(graph.node) if _is_constant(node)}
    weights = {each.name: index for index, each in enumerate(graph.initializer) if each.name not in constants}
    names = []
    for index in reversed(range(len(graph.initializer))):
        if weights.get(graph.initializer[index].name) != index:
            names.append(graph.initializer.pop(index).name)
    inputs = {each.name for each in graph.input}
    for index, node in reversed(list(enumerate(graph.node))):
        if not _is_constant(node):
            continue
        name = node.output[0]
        if constants[name] != index:
            names.append(name)
            del graph.node[index]
        elif name in inputs and [each.name for each in node.attribute] == ["value"]:  # the input's default
            graph.initializer.append(node.attribute[0].t)
            graph.initializer[-1].name = name
            del graph.node[index]
    return [f"{name!r} is defined more than once, and the last is used" for name in sorted({*names})]


def import_missing_domains(model: ir.Model) -> list[str]:
    """Imports the newest opset of each standard domain that is used but missing. Returns warnings.

    A model with no import at all is left alone, since it is more likely a truncated file.
    """
    newest = {"": onnx.defs.onnx_opset_version(), "ai.onnx.ml": onnx.defs.onnx_ml_opset_version()}
    used = {node.domain for node in model.graph.all_nodes()} if model.opset_imports else set()
    missing = {each: newest[each] for each in newest if each in used and each not in model.opset_imports}
    model.opset_imports.update(missing)
    return [
        f"the model does not import {domain or 'ai.onnx'}, so its opset {version} is assumed"
        for domain, version in missing.items()
    ]


def _is_constant(node: onnx.NodeProto) -> bool:
    return node.op_type == "Constant" and node.domain in ("", "ai.onnx") and len(node.output) == 1
