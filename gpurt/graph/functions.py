"""Turns the function body in an operator's schema into a graph for one node."""

from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

import onnx
import onnx_ir as ir

from gpurt import errors
from gpurt.graph import scopes
from gpurt.graph.nodes import all_node_protos

INTERNAL_PREFIX = "__"  # ONNX lets any node have attributes with such names, for a tool's own use


class FunctionExpansion(NamedTuple):
    """An operator's function body, specialized for one node."""

    graph: ir.Graph  # takes `scopes.operands` of the node, and gives its outputs that have a name
    opsets: Mapping[str, int]


def depends_on_types(schema: onnx.defs.OpSchema) -> bool:
    """Returns whether the operator's function body is built from its input types."""
    return not schema.has_function  # type: ignore[attr-defined]


def check(node: ir.Node, schema: onnx.defs.OpSchema) -> None:
    """Raises unless the node fits its schema, which ONNX assumes when it builds a function body."""
    for name, attribute in node.attributes.items():
        if name.startswith(INTERNAL_PREFIX):
            continue
        if name not in schema.attributes:
            raise errors.InvalidGraph(f"{schema.name} has no attribute {name!r} in this opset")
        wanted = ir.AttributeType(int(schema.attributes[name].type))  # type: ignore[call-overload]
        if attribute.type != wanted:
            raise errors.InvalidGraph(f"the attribute {name!r} must be {wanted}")
    for name, declared in schema.attributes.items():
        if declared.required and name not in node.attributes:
            raise errors.InvalidGraph(f"the attribute {name!r} is required")
    for side, values, formals, most in (
        ("input", node.inputs, schema.inputs, schema.max_input),
        ("output", node.outputs, schema.outputs, schema.max_output),
    ):
        if len(values) > most:
            raise errors.InvalidGraph(f"{schema.name} has {most} {side}s, not {len(values)}")
        for index, formal in enumerate(formals):
            is_present = any(value is not None and value.name for value in values[index : index + 1])
            if formal.option == formal.option.Single and not is_present:
                raise errors.InvalidGraph(f"{side} {index} ({formal.name}) is required")


def expand(
    node: ir.Node, schema: onnx.defs.OpSchema, opsets: Mapping[str, int], types: Sequence[onnx.TypeProto]
) -> FunctionExpansion | None:
    """Returns the operator's function body for this node and its input types, or None if there is none."""
    call = ir.serde.serialize_node(node)
    # The body has names of its own, which those that the node's subgraphs capture must not meet.
    captured = {value.name or "": f"captured {index}" for index, value in enumerate(scopes.captures(node))}
    _, *nested = all_node_protos([call])
    for inner in nested:
        inner.input[:] = [captured.get(name, name) for name in inner.input]
    function = onnx.FunctionProto.FromString(_serialized_body(schema, opsets[node.domain], call, types))
    if not function.node:
        return None

    inputs = [name for name, given in zip(function.input, call.input, strict=False) if given]
    outputs = [name for name, wanted in zip(function.output, call.output, strict=False) if wanted]
    omitted = set(function.input) - set(inputs)
    attributes = {name: each.default_value for name, each in schema.attributes.items()}
    attributes |= {each.name: each for each in call.attribute}
    for inner in list(all_node_protos(function.node)):  # listed before the call's own subgraphs are put in
        inner.input[:] = ["" if name in omitted else name for name in inner.input]
        _resolve_references(inner, attributes)
    graph = onnx.helper.make_graph(
        function.node,
        schema.name,
        [onnx.ValueInfoProto(name=name) for name in (*inputs, *captured.values())],
        [onnx.ValueInfoProto(name=name) for name in outputs],
    )
    imports = {each.domain: each.version for each in function.opset_import}
    return FunctionExpansion(ir.serde.deserialize_graph(graph), {**opsets, **imports})


def _serialized_body(schema: Any, opset: int, call: onnx.NodeProto, types: Sequence[onnx.TypeProto]) -> Any:
    is_typed = depends_on_types(schema)
    versions = (
        schema.context_dependent_function_opset_versions if is_typed else schema.function_opset_versions
    )
    version = max((each for each in versions if each <= opset), default=min(versions))
    if not is_typed:
        return schema.get_function_with_opset_version(version)
    try:
        return schema.get_context_dependent_function_with_opset_version(
            version, call.SerializeToString(), [each.SerializeToString() for each in types]
        )
    except (onnx.shape_inference.InferenceError, RuntimeError, ValueError, IndexError) as error:
        raise errors.InvalidArgument(f"ONNX's definition refuses it: {error}") from None


def _resolve_references(node: onnx.NodeProto, values: Mapping[str, onnx.AttributeProto]) -> None:
    """Substitutes a function's attributes into a node, and drops those with no value or default."""
    for index in reversed(range(len(node.attribute))):
        attribute = node.attribute[index]
        if not attribute.ref_attr_name:
            continue
        name, value = attribute.name, values.get(attribute.ref_attr_name)
        if value is None or value.type == onnx.AttributeProto.UNDEFINED:
            del node.attribute[index]
        else:
            attribute.CopyFrom(value)
            attribute.name = name
